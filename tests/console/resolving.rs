//! Resolve, which a slip must not be able to turn into a second charge.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::{
    shop::{Shop, json_of},
    verbs::{WHY, form},
};

async fn it_offers_the_step_and_refuses_what_does_not_fit(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    let texts = [r#"name="step" value="charge""#, r#"String">text</code>"#];
    let form = form(&shop, &stuck, "Resolve").await.shows(200, &texts).lacks("unchecked");
    let next = shop.get(&format!("{}/next_step", json_of(&stuck))).send().await.json();
    assert_eq!([&next["name"], &next["shape"]], ["charge", "text"]);
    let resolve = |step, value| shop.submit(&form, &[("step", step), ("value", value), WHY]).send();
    for slip in ["Charge", "charge ", "receipt"] {
        resolve(slip, r#""ch_seen""#).await.shows(400, &["stands at the step &quot;charge&quot;"]);
    }
    resolve("charge", r#"{"id":7}"#)
        .await
        .shows(400, &["cannot read that value", "Its shape is text"]);
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().summary.seen, stuck.summary.seen);

    resolve("charge", r#""ch_seen""#).await.shows(303, &[]);
    shop.finish("1042").await;
    assert_eq!(shop.outcome("/pay", "1042").await, (200, "ch_seen".into()));
    assert_eq!(shop.provider.calls.load(SeqCst), 1);
}

async fn an_undo_takes_a_value_for_its_own_step_or_for_the_call_in_doubt(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    shop.provider.disputes.store(true, SeqCst);
    shop.run_out("1042").await;
    let cases = [
        ("charge", "7", 400),
        ("charge", r#""ch_1""#, 303),
        ("refund", "[]", 400),
        ("undo/refund", "7", 303),
    ];
    for (step, value, status) in cases {
        let form = form(&shop, &stuck, "Resolve")
            .await
            .shows(200, &[r#"value="undo/refund""#, ">integer<"]);
        shop.submit(&form, &[("step", step), ("value", value), WHY])
            .send()
            .await
            .shows(status, &[]);
    }
}

async fn it_says_where_it_cannot_check(shop: Shop) {
    let parked = shop.parked("1042").await;
    form(&shop, &parked, "Resolve")
        .await
        .shows(200, &["unchecked", "It is no saga", r#"value="charge""#]);

    let stuck = shop.stuck("1043").await;
    let mut other = shop.another(|it| it).await;
    let console = idem_console::router(shop.store.connect().await, crate::shop::authorize);
    other.router = axum::Router::new().nest("/console", console);
    form(&other, &stuck, "Resolve").await.shows(200, &["unchecked", "on this instance"]);
}

async fn json_that_is_nested_too_deep_is_refused(shop: Shop) {
    let parked = shop.parked("1042").await;
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let brackets_in_a_text = json!(format!("\"{}", nested(200))).to_string();
    for (value, status) in
        [(nested(100_000), 400), (nested(101), 400), (brackets_in_a_text, 204), (nested(100), 204)]
    {
        let seen = shop.examine("/rent", "1042").await.unwrap().summary.seen;
        let body = format!(r#"{{"seen":"{seen}","reason":"why","step":"charge","value":{value}}}"#);
        let reply = shop.post_json(&format!("{}/resolve", json_of(&parked)), body).send().await;
        reply.shows(status, if status == 400 { &["100 levels"] } else { &[] });
    }
    assert!(shop.get(&json_of(&parked)).send().await.json()["steps"][0]["value"].is_array());
}

on_every_store!(
    it_offers_the_step_and_refuses_what_does_not_fit,
    an_undo_takes_a_value_for_its_own_step_or_for_the_call_in_doubt,
    it_says_where_it_cannot_check,
    json_that_is_nested_too_deep_is_refused,
);
