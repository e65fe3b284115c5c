//! `docs/payments.md` quotes from these tests.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_util::future::join_all;
use idem_runtime::{
    KeyState, Outcome,
    testing::{TestSteps, crash_at_each_point, fail_each_step, pass_deadline},
};
use serde_json::{Value, json};

use super::{
    cancelled, declined, nothing, one,
    orders::Item,
    paid,
    pay::{Checkout, Payment},
    refunded,
    shop::{Shop, buy, buy_with, payment},
};
use crate::support::count;

#[tokio::test]
async fn a_sold_out_item_ends_in_one_refund_wherever_it_crashes() {
    let points = crash_at_each_point(async |crash| {
        let shop = Shop::open().await;
        let response = crash.send(&shop.app.router, buy("teapot")).await;
        assert_eq!(response.status(), StatusCode::GONE, "{crash}");
        assert_eq!(shop.books().await, refunded("teapot"), "{crash}");
    })
    .await;
    assert_eq!(points, 2 * ["order", "charge", "sale", "refund", "cancel"].len());
}

#[tokio::test]
async fn a_sale_or_a_decline_ends_as_it_should_wherever_it_crashes() {
    for (card, status, books, steps) in
        [("tok_visa", 201, paid(), 4), ("tok_declined", 402, declined(), 3)]
    {
        let points = crash_at_each_point(async |crash| {
            let shop = Shop::open().await;
            let response = crash.send(&shop.app.router, buy_with("tea", card)).await;
            assert_eq!(response.status(), status, "{crash}");
            assert_eq!(shop.books().await, books, "{crash}");
            assert_eq!(shop.unfinished().await, None, "{crash}");
        });
        assert_eq!(points.await, 2 * steps);
    }
}

#[tokio::test]
async fn a_step_that_fails_leaves_the_customer_with_the_item_or_the_money() {
    let failures = fail_each_step(async |failing| {
        let shop = Shop::open().await;
        let response = failing.send(&shop.app.router, buy("tea")).await;
        let (status, books) = match failing.to_string().split_once(" fails ") {
            Some((r#""order""#, _)) => (410, nothing()),
            Some((r#""charge""#, "before it starts")) => (410, cancelled("tea")),
            Some((r#""charge""# | r#""sale""#, _)) => (410, refunded("tea")),
            _ => (201, paid()),
        };
        assert_eq!((response.status().as_u16(), shop.books().await), (status, books), "{failing}");
    });
    assert_eq!(failures.await, 2 * ["order", "charge", "sale", "receipt"].len());
}

#[tokio::test]
async fn a_sold_out_item_is_never_paid_for_whichever_step_fails() {
    let failures = fail_each_step(async |failing| {
        let shop = Shop::open().await;
        failing.send(&shop.app.router, buy("teapot")).await;
        let books = shop.books().await;
        assert_eq!(count(&books["charges"]), count(&books["refunds"]), "{failing}");
    })
    .await;
    assert_eq!(failures, 2 * ["order", "charge", "sale", "refund", "cancel"].len());
}

#[tokio::test]
async fn a_provider_that_never_answers_is_refunded_at_the_deadline() {
    let shop = Shop::open().await;
    shop.tell_provider("charges", "hang").await;
    assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(shop.failed("charge", "The provider ").await.summary.labels["order"], "1");

    pass_deadline(&shop.app.idempotency, &payment()).await;
    assert_eq!(shop.books().await, refunded("tea"));
    assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::GONE);
}

#[tokio::test]
async fn a_crash_that_nobody_mends_by_the_deadline_leaves_nothing_charged() {
    crash_at_each_point(async |crash| {
        let shop = Shop::open().await;
        let start = Instant::now();
        crash.interrupt(&shop.app.router, buy("tea")).await;
        if shop.unfinished().await.is_some() {
            pass_deadline(&shop.app.idempotency, &payment()).await;
        }
        let (books, mut after_its_sale) = (shop.books().await, refunded("tea"));
        after_its_sale["orders"][0]["charge"] = json!("ch_1");
        let expected = match &*crash.to_string() {
            r#"a crash before "order" is recorded"# => nothing(),
            r#"a crash after "order" is recorded"# => cancelled("tea"),
            r#"a crash after "sale" is recorded"# => after_its_sale,
            place if place.contains("charge") || place.contains("sale") => refunded("tea"),
            _ => paid(),
        };
        // On a busy machine, Idem's own next try can come before the deadline is made to pass.
        let was_mended = start.elapsed() >= Duration::from_millis(750) && books == paid();
        assert!(books == expected || was_mended, "{crash}: {books}");
    })
    .await;
}

#[tokio::test]
async fn the_response_does_not_wait_for_the_receipt_and_is_never_undone_for_it() {
    let test = async |comes_back: bool| {
        let shop = Shop::open().await;
        shop.tell_provider("receipts", "fail").await;
        assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::CREATED);
        shop.failed("then/receipt", "503").await;
        let mut books = paid();
        if comes_back {
            shop.tell_provider("receipts", "work").await;
            shop.final_books().await;
        } else {
            pass_deadline(&shop.app.idempotency, &payment()).await;
            assert_eq!(shop.unfinished().await.unwrap().summary.state, KeyState::Parked);
            books["receipts"] = json!([]);
        }
        assert_eq!(shop.books().await, books);
        assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::CREATED);
    };
    join_all([test(true), test(false)]).await;
}

fn order() -> Value {
    json!({ "id": 1, "customer": "alice", "item": "tea", "cents": 450, "card": "tok_visa" })
}

fn tea() -> Payment {
    Payment { customer: "alice".into(), item: Item::Tea, card: "tok_visa".into() }
}

#[tokio::test]
async fn undo_refunds_the_charge_that_was_recorded() {
    let shop = Shop::open().await;
    let order_1 = serde_json::from_value(order()).unwrap();
    let charge = shop.app.provider.charge(uuid::Uuid::new_v4(), &order_1).await.unwrap();
    let steps = TestSteps::on(&shop.app.idempotency).with("order", order()).with("charge", charge);
    steps.undo(tea(), shop.app.provider.clone()).await.unwrap();
    assert_eq!(shop.books().await["refunds"], one("re_1", "succeeded"));
}

#[tokio::test]
async fn the_receipt_is_sent_by_then_and_not_by_run() {
    let shop = Shop::open().await;
    let steps = || TestSteps::on(&shop.app.idempotency).with("order", order());
    let outcome = steps().run(tea(), shop.app.provider.clone()).await.unwrap();
    assert!(matches!(outcome, Outcome::Finished(Checkout::Paid(_))));
    assert_eq!(shop.books().await["receipts"], json!([]));
    steps().then(tea(), shop.app.provider.clone()).await.unwrap();
    assert_eq!(shop.books().await["receipts"], one("rc_1", "succeeded"));
}
