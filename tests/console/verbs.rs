//! The verbs' forms.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use idem_runtime::Unfinished;

use crate::shop::{FORM, OUT_OF_STOCK, Reply, Shop, page_of};

const WHY: (&str, &str) = ("reason", "Ticket 7");

async fn form(shop: &Shop, operation: &Unfinished, verb: &str) -> Reply {
    shop.click(&shop.get(&page_of(operation)).send().await, verb).await.shows(200, &[])
}

#[tokio::test(start_paused = true)]
async fn resume_finishes_a_payment_and_goes_on_record() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let form = form(&shop, &stuck, "Resume").await.lacks("may have forgotten");
    shop.provider.is_up.store(true, SeqCst);
    let page = shop.follow(shop.submit(&form, &[WHY]).send().await).await;
    page.shows(200, &["Your request to resume is on record", "<b>ada</b> resumed it", "Ticket 7"]);
    assert_eq!(shop.outcome("/pay", "1042").await, (200, "ch_1".into()));
}

#[tokio::test(start_paused = true)]
async fn resuming_past_the_deadline_warns_and_offers_to_resolve_the_step() {
    let shop = Shop::new();
    let parked = shop.parked("1042").await;
    let warning = form(&shop, &parked, "Resume").await.shows(200, &["may have forgotten"]);
    let resolve = shop.click(&warning, "resolve the step first").await;
    let resolve = resolve.shows(200, &[r#"name="step" value="charge""#]);
    let fields = [("step", "charge"), ("value", r#""ch_seen""#), WHY];
    let page = shop.follow(shop.submit(&resolve, &fields).send().await).await;
    let page = page.shows(200, &["Parked", "no code has read yet", "ch_seen"]);

    shop.provider.is_up.store(true, SeqCst);
    let resume = shop.click(&page, "Resume").await.shows(200, &["until its client retries"]);
    shop.submit(&resume.lacks("may have forgotten"), &[WHY]).send().await.shows(303, &[]);
    assert_eq!(shop.order("/rent", "1042").await.shows(200, &[]).text, "ch_seen");
    assert_eq!(shop.provider.charges.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn resuming_past_the_deadline_does_not_warn_unless_a_call_is_in_doubt() {
    let shop = Shop::new();
    shop.order("/pay", OUT_OF_STOCK).await.shows(424, &[]);
    tokio::time::sleep(Duration::from_hours(4)).await;
    let parked = shop.examine("/pay", OUT_OF_STOCK).await.unwrap();
    let form = form(&shop, &parked, "Resume").await.shows(200, &["gets a new deadline"]);
    form.lacks("may have forgotten");
}

#[tokio::test(start_paused = true)]
async fn a_value_for_the_wrong_step_is_pointed_out_and_can_be_withdrawn() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let resolve = async |step| {
        let fields = [("step", step), ("value", r#""ch_seen""#), WHY];
        shop.submit(&form(&shop, &stuck, "Resolve").await, &fields).send().await.shows(303, &[]);
        form(&shop, &stuck, "Resume").await
    };
    let warning = resolve("chrage").await.shows(200, &["<code>charge</code> has none"]);
    let withdraw = shop.click(&warning, "Withdraw the value").await;
    let withdraw = withdraw.shows(200, &[r#"<option value="chrage">"#]).lacks(r#"value="order""#);
    let page = shop.follow(shop.submit(&withdraw, &[("step", "chrage"), WHY]).send().await).await;
    page.shows(200, &["withdrew the value of <code>chrage"]).lacks("ch_seen").lacks("/withdraw");

    shop.provider.is_up.store(true, SeqCst);
    let resume = resolve("charge").await.lacks("still has no value");
    shop.submit(&resume, &[WHY]).send().await.shows(303, &[]);
    assert_eq!(shop.outcome("/pay", "1042").await, (200, "ch_seen".into()));
    assert_eq!(shop.provider.charges.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn close_stores_the_response_for_a_late_retry() {
    let shop = Shop::new();
    let form = form(&shop, &shop.stuck("1042").await, "Close").await;
    let fields = [("status", "410"), ("body", "Refunded"), ("content_type", "text/plain"), WHY];
    shop.follow(shop.submit(&form, &fields).send().await).await.shows(200, &["410 Gone"]);
    let retry = shop.order("/pay", "1042").await.shows(410, &["Refunded"]);
    assert_eq!(retry.headers["content-type"], "text/plain");
}

#[tokio::test(start_paused = true)]
async fn a_double_click_acts_once_and_does_not_read_as_a_failure() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let form = form(&shop, &stuck, "Undo").await;
    let click = async || shop.follow(shop.submit(&form, &[WHY]).send().await).await;
    let (first, second) = tokio::join!(click(), click());
    first.shows(200, &["request to undo is on record"]);
    second.shows(200, &["request to undo is on record"]);
    assert_eq!(shop.outcome("/pay", "1042").await.0, 410);
    let third = click().await.shows(200, &["sent again, and that changed nothing"]);
    assert_eq!(third.text.matches("had it undone").count(), 1);
    assert_eq!(shop.provider.refunds.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stale_form_does_nothing_and_comes_back_with_what_was_typed() {
    let shop = Shop::new();
    let stale = form(&shop, &shop.stuck("1042").await, "Undo").await;
    shop.stuck("1042").await;
    let fresh = shop.submit(&stale, &[WHY]).send().await;
    let fresh = fresh.shows(409, &["Nothing was done", "has changed", r#"value="Ticket 7""#]);
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().interventions, []);
    shop.submit(&fresh, &[WHY]).send().await.shows(303, &[]);
    assert_eq!(shop.outcome("/pay", "1042").await.0, 410);
}

#[tokio::test(start_paused = true)]
async fn a_form_for_a_payment_that_has_since_finished_does_nothing() {
    let shop = Shop::new();
    let stale = form(&shop, &shop.stuck("1042").await, "Undo").await;
    shop.provider.is_up.store(true, SeqCst);
    shop.order("/pay", "1042").await.shows(200, &[]);
    let page = shop.follow(shop.submit(&stale, &[WHY]).send().await).await;
    page.shows(200, &["Nothing was done", "It has finished"]);
    assert_eq!(shop.provider.refunds.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn bad_input_is_explained_and_does_nothing() {
    let shop = Shop::new();
    let (stuck, other) = (shop.stuck("1042").await, shop.stuck("1043").await);
    let long = "é".repeat(1001);
    let cases: [(_, &[_], _); 10] = [
        ("Resume", &[("reason", " ")], "Give a reason"),
        ("Undo", &[("reason", &*long)], "2,000 bytes"),
        ("Resolve", &[("step", "charge"), ("value", "ch_1"), WHY], "needs its quotes"),
        ("Resolve", &[("value", "1"), WHY], "1 to 255 bytes"),
        ("Resolve", &[("step", "order"), ("value", "1"), WHY], "cannot be changed"),
        ("Close", &[WHY], "from 200 to 599"),
        ("Close", &[("status", "101"), WHY], "from 200 to 599"),
        ("Close", &[("status", "70000"), WHY], "from 200 to 599"),
        ("Close", &[("status", "200"), ("body", "{"), WHY], "body is not JSON"),
        ("Close", &[("status", "200"), ("body", "1"), ("content_type", "a\nb"), WHY], "header"),
    ];
    for (verb, fields, text) in cases {
        let reply = shop.submit(&form(&shop, &stuck, verb).await, fields).send().await;
        reply.shows(400, &[text, "<form"]);
    }
    let undo = format!("{}/undo", page_of(&stuck));
    for seen in ["7".into(), other.seen.to_string()] {
        let reply = shop.post(&undo, FORM, format!("reason=why&seen={seen}")).send().await;
        reply.shows(400, &["`seen`"]);
    }
    shop.post(&undo, "text/plain", "reason=why").send().await.shows(415, &["not valid"]);
    for order in ["1042", "1043"] {
        assert_eq!(shop.examine("/pay", order).await.unwrap().interventions, []);
    }
}
