//! The JSON, as a script uses it.

use std::sync::atomic::Ordering::SeqCst;

use idem_runtime::Unfinished;
use serde_json::{Value, json};

use crate::shop::{CARD, Reply, Shop, json_of};

async fn act(shop: &Shop, operation: &Unfinished, verb: &str, mut body: Value) -> Reply {
    body["seen"] = shop.get(&json_of(operation)).send().await.json()["seen"].take();
    body["reason"] = "Ticket 7".into();
    shop.post_json(&format!("{}/{verb}", json_of(operation)), body).send().await
}

async fn it_has_the_data_of_the_pages(shop: Shop) {
    let (stuck, parked) = (shop.stuck("1041").await, shop.parked("1042").await);
    let get = async |path: &str| shop.get(path).send().await.shows(200, &[]).json();

    let overview = get("/console/api/overview").await;
    assert_eq!(overview["is_ready"], true);
    let counts = json!([
        { "route": "POST /rent", "stage": "parked", "count": 1 },
        { "route": "saga sale", "stage": "forward", "count": 1 },
    ]);
    assert_eq!(overview["counts"], counts);

    let first = get("/console/api/operations?limit=1").await;
    assert_eq!(first["operations"][0]["labels"], json!({ "order": "1041" }));
    let after = first["next"].as_str().unwrap();
    let second = get(&format!("/console/api/operations?limit=1&after={after}")).await;
    assert_eq!(second["operations"][0]["id"], json!(parked.summary.id));
    assert_eq!(second["operations"][0]["verbs"], json!(["resume", "resolve", "close"]));
    assert_eq!(second["next"], Value::Null);

    let one = get(&json_of(&stuck)).await;
    assert_eq!((&one["state"], &one["deadline_ms"]), (&json!("released"), &json!(10_800_000)));
    assert_eq!(one["value"], json!({ "order": "1041", "card": CARD }));
    assert_eq!([&one["has_saga"], &one["has_call_in_doubt"]], [true, true]);
    assert_eq!(
        [&one["cause"], &second["operations"][0]["cause"]],
        [&Value::Null, &json!("deadline")]
    );
    assert_eq!(one["steps"][0]["value"], json!(["1041", CARD]));
    assert_eq!(one["last_failure"]["step"], "charge");
    assert_eq!(one["last_failure"]["message"], "No answer on 1041");
    let key = json!({ "scope": "global", "route": "POST /pay", "key": "1041" });
    let found = shop.post_json("/console/api/find", key).send().await.json();
    assert_eq!([&found["seen"], &found["steps"]], [&one["seen"], &one["steps"]]);
}

async fn it_has_every_verb(shop: Shop) {
    let (resumed, undone, closed) =
        (shop.parked("1").await, shop.stuck("2").await, shop.stuck("3").await);
    let verbs = async || shop.get(&json_of(&resumed)).send().await.json()["verbs"].take();
    act(&shop, &resumed, "resolve", json!({ "step": "chrage", "value": 1 })).await.shows(204, &[]);
    assert_eq!(verbs().await, json!(["resume", "resolve", "withdraw", "close"]));
    act(&shop, &resumed, "withdraw", json!({ "step": "chrage" })).await.shows(204, &[]);
    assert_eq!(verbs().await, json!(["resume", "resolve", "close"]));
    let charge = json!({ "step": "charge", "value": "ch_seen" });
    act(&shop, &resumed, "resolve", charge).await.shows(204, &[]);
    act(&shop, &resumed, "resume", json!({})).await.shows(204, &[]);
    act(&shop, &undone, "undo", json!({})).await.shows(204, &[]);
    act(&shop, &closed, "close", json!({ "status": 201, "body": "{}" })).await.shows(204, &[]);

    assert_eq!(shop.order("/rent", "1").await.shows(200, &[]).text, "ch_seen");
    assert_eq!(shop.outcome("/pay", "2").await.0, 410);
    assert_eq!(shop.provider.refunds.load(SeqCst), 1);
    assert_eq!(shop.outcome("/pay", "3").await, (201, "{}".into()));
    assert_eq!(shop.provider.charges.load(SeqCst), 0);
    let ended = shop.get(&json_of(&closed)).send().await.json();
    assert_eq!((&ended["state"], &ended["status"]), (&json!("done"), &json!(201)));
    assert_eq!(ended["interventions"][0]["operator"], "ada");
    for (operation, ending, cause) in [
        (resumed, "finished", "deadline"),
        (undone, "undone", "operator"),
        (closed, "closed", "operator"),
    ] {
        let ended = shop.get(&json_of(&operation)).send().await.json();
        assert_eq!([&ended["ending"], &ended["cause"]], [ending, cause]);
    }
}

async fn a_value_keeps_every_digit_and_may_be_null(shop: Shop) {
    let stuck = shop.parked("1042").await;
    for value in ["123456789012345678901234567890", "null"] {
        let seen = shop.examine("/rent", "1042").await.unwrap().summary.seen;
        let body = format!(r#"{{"seen":"{seen}","reason":"why","step":"charge","value":{value}}}"#);
        shop.post_json(&format!("{}/resolve", json_of(&stuck)), body).send().await.shows(204, &[]);
        shop.get(&json_of(&stuck)).send().await.shows(200, &[&format!(r#""value":{value},"#)]);
    }
}

async fn a_refusal_is_a_problem_with_a_code(shop: Shop) {
    let stale = shop.stuck("1042").await;
    shop.idempotency
        .operator("grace", "why")
        .resolve(stale.summary.seen, "charge", "ch_0")
        .await
        .unwrap();
    act(&shop, &stale, "withdraw", json!({ "step": "charge" })).await.shows(204, &[]);
    let undo = |body: String| shop.post_json(&format!("{}/undo", json_of(&stale)), body).send();
    let seen = stale.summary.seen.to_string();
    let cases = [
        (undo(json!({ "seen": seen, "reason": "why" }).to_string()).await, 409, "changed"),
        (undo("{".into()).await, 400, "invalid"),
        (act(&shop, &stale, "resolve", json!({ "step": "charge" })).await, 400, "invalid"),
        (act(&shop, &stale, "withdraw", json!({ "step": "order" })).await, 400, "invalid"),
        (act(&shop, &stale, "withdraw", json!({ "step": "charge" })).await, 400, "invalid"),
        (act(&shop, &stale, "close", json!({ "status": 200, "bdy": "" })).await, 400, "invalid"),
        (act(&shop, &stale, "forget", json!({})).await, 404, "not_found"),
    ];
    for (reply, status, code) in cases {
        assert_eq!(reply.shows(status, &[]).json()["error"], code);
    }
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().interventions.len(), 2);
}

on_every_store!(
    it_has_the_data_of_the_pages,
    it_has_every_verb,
    a_value_keeps_every_digit_and_may_be_null,
    a_refusal_is_a_problem_with_a_code,
);
