//! The verbs' forms.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use idem_runtime::{KeyState, Unfinished};

use crate::shop::{BY_TRANSFER, FORM, OUT_OF_STOCK, Reply, Shop, page_of};
use crate::stores::Kind;

pub const WHY: (&str, &str) = ("reason", "Ticket 7");

pub async fn form(shop: &Shop, operation: &Unfinished, verb: &str) -> Reply {
    shop.click(&shop.get(&page_of(operation)).send().await, verb).await.shows(200, &[])
}

async fn resume_finishes_a_payment_and_goes_on_record(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    let form = form(&shop, &stuck, "Resume").await.lacks("may have forgotten");
    shop.provider.is_up.store(true, SeqCst);
    let page = shop.follow(shop.submit(&form, &[WHY]).send().await).await;
    page.shows(200, &["Your request to resume is on record", "<b>ada</b> resumed it", "Ticket 7"]);
    assert_eq!(shop.outcome("/pay", "1042").await, (200, "ch_1".into()));
}

async fn resuming_past_the_deadline_warns_and_offers_to_resolve_the_step(shop: Shop) {
    let parked = shop.parked("1042").await;
    let warning = form(&shop, &parked, "Resume")
        .await
        .shows(200, &["may have forgotten", "If <code>charge</code> took effect"]);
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
    let shop = Shop::on(Kind::Memory).await;
    shop.order("/pay", OUT_OF_STOCK).await.shows(424, &[]);
    tokio::time::sleep(Duration::from_hours(4)).await;
    let parked = shop.examine("/pay", OUT_OF_STOCK).await.unwrap();
    let form = form(&shop, &parked, "Resume").await.shows(200, &["gets a new deadline"]);
    form.lacks("may have forgotten");
}

async fn a_value_for_the_wrong_step_is_pointed_out_and_can_be_withdrawn(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    // An instance without the saga makes no dry run, so it cannot refuse such a slip.
    let operator = shop.store.connect().await.operator("ada", "why");
    let resolve = async |step| {
        let seen = shop.examine("/pay", "1042").await.unwrap().summary.seen;
        operator.resolve(seen, step, "ch_seen").await.unwrap();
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

async fn close_stores_the_response_for_a_late_retry(shop: Shop) {
    let form = form(&shop, &shop.stuck("1042").await, "Close").await;
    let fields = [("status", "410"), ("body", "Refunded"), ("content_type", "text/plain"), WHY];
    shop.follow(shop.submit(&form, &fields).send().await).await.shows(200, &["410 Gone"]);
    let retry = shop.order("/pay", "1042").await.shows(410, &["Refunded"]);
    assert_eq!(retry.headers["content-type"], "text/plain");
}

async fn a_double_click_acts_once_and_does_not_read_as_a_failure(shop: Shop) {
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

async fn a_stale_form_does_nothing_and_comes_back_with_what_was_typed(shop: Shop) {
    shop.provider.allows_retries.store(true, SeqCst);
    let stale = form(&shop, &shop.stuck("1042").await, "Close").await;
    shop.provider.allows_retries.store(false, SeqCst);
    shop.order("/pay", "1042").await;
    let is_at_rest = |it: &Unfinished| it.summary.next_try_in > Some(Duration::from_mins(1));
    shop.until("/pay", "1042", is_at_rest).await;
    let fresh = shop.submit(&stale, &[("status", "410"), WHY]).send().await;
    let fresh = fresh.shows(409, &["Nothing was done", "has changed", r#"value="Ticket 7""#]);
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().interventions, []);
    shop.submit(&fresh, &[("status", "410"), WHY]).send().await.shows(303, &[]);
    assert_eq!(shop.outcome("/pay", "1042").await.0, 410);
}

async fn a_form_for_a_payment_that_has_since_finished_does_nothing(shop: Shop) {
    let stale = form(&shop, &shop.stuck("1042").await, "Undo").await;
    shop.finish("1042").await;
    let page = shop.follow(shop.submit(&stale, &[WHY]).send().await).await;
    page.shows(200, &["Nothing was done", "It has finished"]);
    assert_eq!(shop.provider.refunds.load(SeqCst), 0);
}

async fn bad_input_is_explained_and_does_nothing(shop: Shop) {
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
    for seen in ["7".into(), other.summary.seen.to_string()] {
        let reply = shop.post(&undo, FORM, format!("reason=why&seen={seen}")).send().await;
        reply.shows(400, &["`seen`"]);
    }
    shop.post(&undo, "text/plain", "reason=why").send().await.shows(415, &["not valid"]);
    for order in ["1042", "1043"] {
        assert_eq!(shop.examine("/pay", order).await.unwrap().interventions, []);
    }
}

async fn a_running_payment_can_be_undone_and_goes_no_further(shop: Shop) {
    shop.provider.is_up.store(true, SeqCst);
    shop.provider.hangs.send_replace(true);
    let undo = async {
        // The operation shows as running a moment before its first step starts.
        let hangs = async || (shop.provider.hangs.receiver_count() > 0).then_some(());
        idem_tests::eventually("its first step hangs", hangs).await;
        let running = shop.until("/pay", "1042", |it| it.summary.state == KeyState::Running).await;
        let form = form(&shop, &running, "Undo").await.shows(200, &["No further one goes forward"]);
        let page = shop.follow(shop.submit(&form, &[WHY]).send().await).await;
        page.shows(200, &["Its undo has been asked for"]).lacks("/undo\"");
        shop.provider.hangs.send_replace(false);
    };
    let (reply, ()) = tokio::join!(shop.order("/pay", "1042"), undo);
    assert_ne!(reply.status, 200);
    assert_eq!(shop.outcome("/pay", "1042").await.0, 410);
    assert_eq!(shop.provider.calls.load(SeqCst), 0);
}

async fn a_client_that_keeps_retrying_cannot_keep_an_undo_off(shop: Shop) {
    shop.provider.allows_retries.store(true, SeqCst);
    let form = form(&shop, &shop.stuck("1042").await, "Undo").await;
    let calls = shop.provider.calls.load(SeqCst);
    while shop.provider.calls.load(SeqCst) < calls + 3 {
        shop.order("/pay", "1042").await;
    }
    shop.submit(&form, &[WHY]).send().await.shows(303, &[]);
    shop.provider.is_up.store(true, SeqCst);
    assert_eq!(shop.outcome("/pay", "1042").await.0, 410);
}

async fn a_resume_that_fails_again_says_so_and_the_page_says_its_age(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    let sent = shop.submit(&form(&shop, &stuck, "Resume").await, &[WHY]).send().await;
    let has_failed_again = |it: &Unfinished| it.summary.last_failure != stuck.summary.last_failure;
    let again = shop.until("/pay", "1042", has_failed_again).await;
    assert_eq!(again.interventions.len(), 1);
    let page = shop.follow(sent).await.lacks("notice good").lacks("http-equiv");
    page.shows(200, &["It has failed since your request to resume", "As of <time", "Refresh"]);
}

async fn a_wait_is_no_alarm_and_can_be_asked_now(shop: Shop) {
    assert_eq!(shop.order("/pay", BY_TRANSFER).await.text, "pending");
    let overview = shop.get("/console").send().await.lacks("Stuck, by cause").lacks("Oldest");
    let overview = overview.shows(200, &["Nothing is stuck", "1 operation is waiting"]);
    shop.click(&overview, "For something outside").await.shows(200, &["order 998"]);
    let texts =
        [r#"neutral">Waiting<"#, "<code>transfer", "Last asked", "Gives up</dt><dd>In 2 d 23 h"];
    let ask = async || {
        let page = shop.get(&page_of(&shop.examine("/pay", BY_TRANSFER).await?)).send().await;
        let form = shop.click(&page.shows(200, &texts[1..]), "Ask now").await;
        // One of its own checks may come between the form and its post.
        (shop.submit(&form, &[WHY]).send().await.status == 303).then_some(())
    };
    let waiting = shop.until("/pay", BY_TRANSFER, |it| it.summary.state == KeyState::Waiting).await;
    let shows_badge =
        async || shop.get(&page_of(&waiting)).send().await.text.contains(texts[0]).then_some(());
    idem_tests::eventually("it shows as waiting", shows_badge).await;
    idem_tests::eventually("it is asked", ask).await;
    shop.until("/pay", BY_TRANSFER, |it| {
        it.summary.wait.as_ref().is_some_and(|wait| wait.asked_at >= it.interventions[0].age)
    })
    .await;
}

on_every_store!(
    resume_finishes_a_payment_and_goes_on_record,
    resuming_past_the_deadline_warns_and_offers_to_resolve_the_step,
    a_value_for_the_wrong_step_is_pointed_out_and_can_be_withdrawn,
    close_stores_the_response_for_a_late_retry,
    a_double_click_acts_once_and_does_not_read_as_a_failure,
    a_stale_form_does_nothing_and_comes_back_with_what_was_typed,
    a_form_for_a_payment_that_has_since_finished_does_nothing,
    bad_input_is_explained_and_does_nothing,
    a_running_payment_can_be_undone_and_goes_no_further,
    a_client_that_keeps_retrying_cannot_keep_an_undo_off,
    a_resume_that_fails_again_says_so_and_the_page_says_its_age,
    a_wait_is_no_alarm_and_can_be_asked_now,
);
