//! What the payment makes of each answer that a real provider gives.

use std::time::Duration;

use axum::http::StatusCode;
use futures_util::future::join_all;
use idem_runtime::{KeyState, operations::Cause, testing::pass_deadline};
use idem_tests::eventually;
use serde_json::{Value, json};

use super::{
    cancelled, declined, one, paid, refunded,
    shop::{Shop, buy, buy_with, payment},
};

/// A shop whose provider has this mood for charges, and the status of its first response.
async fn tried(mood: &str, card: &str) -> (Shop, u16) {
    let shop = Shop::open().await;
    shop.tell_provider("charges", mood).await;
    let status = shop.send(buy_with("tea", card)).await.status().as_u16();
    (shop, status)
}

/// Calls the provider as someone other than the shop.
async fn call(shop: &Shop, kind: &str, key: &str, parameters: Value) -> (u16, Value) {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = client.post(format!("{}/{kind}", shop.app.provider.url)).json(&parameters);
    let response = request.header("idempotency-key", key).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

#[tokio::test]
async fn the_stand_in_replays_its_first_reply_unless_it_never_came_to_the_key() {
    let shop = Shop::open().await;
    for (mood, card, first, is_replayed) in [
        ("work", "tok_declined", 402, true),
        ("defer", "tok_visa", 200, true),
        ("break-early", "tok_visa", 500, true),
        ("break-late", "tok_visa", 500, true),
        ("throttle", "tok_visa", 429, false),
        ("fail", "tok_visa", 503, false),
    ] {
        shop.tell_provider("charges", mood).await;
        let reply = call(&shop, "charges", mood, json!({ "card": card })).await;
        assert_eq!(reply.0, first, "{mood}");
        shop.tell_provider("charges", "work").await;
        let retry = call(&shop, "charges", mood, json!({ "card": card })).await;
        assert_eq!(retry == reply, is_replayed, "{mood}");
    }
}

#[tokio::test]
async fn a_402_is_a_decline() {
    let (shop, status) = tried("work", "tok_declined").await;
    assert_eq!((status, shop.final_books().await), (402, declined()));
}

#[tokio::test]
async fn a_pending_charge_is_tried_again_until_it_has_gone_either_way() {
    let test = async |card, books: Value, answer: u16| {
        let (shop, status) = tried("defer", card).await;
        assert_eq!(status, 503);
        shop.failed("charge", "still pending").await;
        shop.tell_provider("charges", "work").await;
        assert_eq!(shop.final_books().await, books);
        assert_eq!(shop.send(buy_with("tea", card)).await.status(), answer);
    };
    join_all([test("tok_visa", paid(), 201), test("tok_declined", declined(), 402)]).await;
}

#[tokio::test]
async fn an_undo_waits_for_a_pending_charge_and_refunds_it_if_it_succeeds() {
    let test = async |card, books: Value| {
        let (shop, _) = tried("defer", card).await;
        pass_deadline(&shop.app.idempotency, &payment()).await;
        shop.failed("undo/lookup", "still pending").await;
        assert_eq!(shop.books().await["orders"][0]["state"], "pending");
        shop.tell_provider("charges", "work").await;
        assert_eq!(shop.final_books().await, books);
    };
    join_all([test("tok_visa", refunded("tea")), test("tok_declined", declined())]).await;
}

#[tokio::test]
async fn a_stored_500_that_hides_a_charge_finishes_the_payment() {
    let (shop, status) = tried("break-late", "tok_visa").await;
    assert_eq!((status, shop.final_books().await), (201, paid()));
}

#[tokio::test]
async fn a_stored_500_without_a_charge_is_cancelled_at_the_deadline() {
    let (shop, status) = tried("break-early", "tok_visa").await;
    assert_eq!(status, 503);
    shop.tell_provider("charges", "work").await;
    shop.failed("charge", "500").await;
    pass_deadline(&shop.app.idempotency, &payment()).await;
    assert_eq!(shop.final_books().await, cancelled("tea"));
}

#[tokio::test]
async fn a_stored_500_ends_an_undo_only_if_the_refund_was_made() {
    for (mood, is_made) in [("break-late", true), ("break-early", false)] {
        let shop = Shop::open().await;
        shop.tell_provider("refunds", mood).await;
        assert_eq!(shop.send(buy("teapot")).await.status(), StatusCode::GONE);
        if is_made {
            assert_eq!(shop.final_books().await, refunded("teapot"));
        } else {
            shop.failed("undo/refund", "500").await;
            pass_deadline(&shop.app.idempotency, &payment()).await;
            assert_eq!(shop.unfinished().await.unwrap().summary.state, KeyState::Parked);
        }
    }
}

#[tokio::test]
async fn a_charge_that_staff_have_refunded_already_counts_as_refunded() {
    let shop = Shop::open().await;
    shop.tell_provider("refunds", "fail").await;
    shop.send(buy("teapot")).await;
    shop.failed("undo/refund", "503").await;
    // Parked, it cannot come before the staff once the provider is back.
    pass_deadline(&shop.app.idempotency, &payment()).await;
    shop.tell_provider("refunds", "work").await;
    let by_hand = json!({ "charge": "ch_1", "order": 1, "customer": "alice" });
    assert_eq!(call(&shop, "refunds", "first", by_hand.clone()).await.0, 200);
    let (status, again) = call(&shop, "refunds", "second", by_hand).await;
    assert_eq!((status, &again["error"]["code"]), (400, &json!("charge_already_refunded")));

    let resume = async || {
        let seen = shop.unfinished().await?.summary.seen;
        shop.app.idempotency.operator("ada", "It is back.").resume(seen).await.ok()
    };
    eventually("the undo is resumed", resume).await;
    assert_eq!(shop.final_books().await, refunded("teapot"));
}

#[tokio::test]
async fn a_disputed_charge_parks_its_undo_at_once() {
    let shop = Shop::open().await;
    assert_eq!(shop.send(buy_with("teapot", "tok_disputed")).await.status(), StatusCode::GONE);
    let parked = shop.failed("undo/refund", "charge_disputed").await;
    assert_eq!(
        (parked.summary.stage.as_str(), parked.summary.cause),
        ("parked", Some(Cause::Refused))
    );
    assert_eq!(shop.books().await["refunds"], json!([]));
}

#[tokio::test]
async fn a_409_for_a_key_in_use_is_tried_again() {
    let (shop, status) = tried("hang", "tok_visa").await;
    assert_eq!(status, 503);
    shop.failed("charge", "409 Conflict: idempotency_key_in_use").await;
    assert_eq!(shop.books().await["charges"], one("ch_1", "succeeded"));
    shop.tell_provider("charges", "work").await;
    assert_eq!(shop.final_books().await, paid());
}

#[tokio::test]
async fn a_429_holds_off_every_try_for_its_retry_after() {
    let shop = Shop::open().await;
    shop.tell_provider("charges", "throttle").await;
    let start = tokio::time::Instant::now();
    let response = shop.send(buy("tea")).await;
    assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(response.headers()["retry-after"], "4");
    shop.tell_provider("charges", "work").await;
    shop.send(buy("tea")).await;
    assert_eq!(shop.final_books().await, paid());
    // The store's clock counts in milliseconds.
    assert!(start.elapsed() >= Duration::from_millis(3990));
}
