//! What customers and webhooks can do to a shop that stays up.

use std::time::{Duration, UNIX_EPOCH};

use axum::extract::Request;
use futures_util::future::join_all;
use idem_examples::stand_in::{WEBHOOK_SECRET, signature};
use idem_runtime::Idempotency;
use serde_json::json;

use super::{
    orders::Orders,
    routes::App,
    sale::Shop,
    world::{APPROVAL, DEBIT, VISA, Visit, ask, books, call, pay},
};

#[tokio::test]
async fn an_approval_sells_the_seat_however_its_webhooks_come() {
    let test = async |delivery| {
        let visit = Visit::new().await;
        visit.world.tell_provider("webhooks", delivery).await;
        let waiting = json!({ "is": "authenticate", "bank_page": "/provider/bank/pi_1" });
        assert_eq!(visit.pay("k", APPROVAL).await, (202, waiting.clone()));
        assert_eq!(visit.ask("").await, json!({ "state": "waiting", "answer": waiting }));
        assert!(visit.world.decide(visit.order.id, true).await);
        assert_eq!(visit.until("paid").await, books(Some("sold"), &["succeeded"]), "{delivery}");
        assert_eq!(visit.pay("k", APPROVAL).await, (200, json!({ "is": "paid" })));
    };
    join_all(["once", "early", "twice", "never"].map(test)).await;
}

#[tokio::test]
async fn a_card_that_needs_no_approval_is_answered_at_once() {
    for (method, status, state, expected) in [
        (VISA, 200, "paid", books(Some("sold"), &["succeeded"])),
        ("pm_card_chargeDeclined", 402, "unpaid", books(None, &["canceled"])),
        ("no such method", 402, "unpaid", books(None, &[])),
    ] {
        let visit = Visit::new().await;
        visit.world.tell_provider("webhooks", "early").await;
        assert_eq!(visit.pay("k", method).await.0, status);
        assert_eq!(visit.until(state).await, expected);
    }
}

#[tokio::test]
async fn a_debit_outlasts_the_time_to_approve() {
    for (clears, state, expected) in [
        (true, "paid", books(Some("sold"), &["succeeded"])),
        (false, "unpaid", books(None, &["canceled"])),
    ] {
        let visit = Visit::with(|shop| Shop { time_to_approve: Duration::ZERO, ..shop }).await;
        assert_eq!(visit.pay("k", DEBIT).await, (202, json!({ "is": "processing" })));
        assert_eq!(visit.until("waiting").await, books(Some("held"), &["processing"]));
        visit.world.decide(visit.order.id, clears).await;
        assert_eq!(visit.until(state).await, expected);
    }
}

#[tokio::test]
async fn another_card_can_pay_once_the_first_is_cancelled() {
    let visit = Visit::new().await;
    assert_eq!(visit.pay("first", APPROVAL).await.0, 202);
    assert_eq!(visit.pay("second", VISA).await.1["error"], "idempotency_subject_taken");
    visit.ask("/cancel").await;
    assert_eq!(visit.until("unpaid").await, books(None, &["canceled"]));
    assert_eq!(visit.pay("second", VISA).await.0, 200);
    assert_eq!(visit.pay("first", APPROVAL).await.0, 410);
    assert_eq!(visit.ask("/cancel").await["state"], "paid");
    assert_eq!(visit.until("paid").await, books(Some("sold"), &["canceled", "succeeded"]));
}

#[tokio::test]
async fn a_cancelled_debit_frees_its_seat_at_once_and_is_refunded_if_it_clears() {
    for (clears, fate) in [(true, "refund succeeded"), (false, "canceled")] {
        let visit = Visit::new().await;
        visit.pay("k", DEBIT).await;
        assert_eq!(visit.ask("/cancel").await["state"], "undoing");
        visit.until_books(None, &["processing"]).await;
        assert_eq!(visit.pay("another", VISA).await.0, 409);
        visit.world.decide(visit.order.id, clears).await;
        assert_eq!(visit.until("unpaid").await, books(None, &[fate]));
    }
}

#[tokio::test]
async fn a_waiting_sale_keeps_the_last_seat_from_another_order() {
    let visit = Visit::new().await;
    visit.pay("k", APPROVAL).await;
    let other = visit.world.orders.create("alice").await.unwrap();
    assert_eq!(visit.send(pay(other.id, "k", VISA)).await, (410, json!({ "is": "no_seat" })));
    assert_eq!(visit.world.books(&other).await, books(None, &[]));
}

#[tokio::test]
async fn an_order_stays_paid_once_idem_has_forgotten_its_sale() {
    let visit = Visit::new().await;
    assert_eq!(visit.pay("k", VISA).await.0, 200);
    let mut shop = visit.app.shop.clone();
    shop.orders = Orders::open(visit.world.pool.clone(), 100).await.unwrap();
    let later = App::new(Idempotency::default(), shop, WEBHOOK_SECRET).router();
    assert_eq!(call(later.clone(), ask(visit.order.id, "")).await.1["state"], "paid");
    assert_eq!(call(later, pay(visit.order.id, "again", VISA)).await.0, 410);
    assert_eq!(visit.until("paid").await, books(Some("sold"), &["succeeded"]));
}

#[tokio::test]
async fn nobody_else_can_see_pay_or_cancel_an_order() {
    let (visit, id) = (Visit::new().await, 1);
    visit.pay("k", APPROVAL).await;
    for (authorization, status) in [("Bearer mallory", 404), ("", 401)] {
        for mut request in [ask(id, ""), ask(id, "/check"), ask(id, "/cancel"), pay(id, "k", VISA)]
        {
            request.headers_mut().insert("authorization", authorization.parse().unwrap());
            assert_eq!(visit.send(request).await, (status, json!(null)));
        }
    }
    assert_eq!(visit.until("waiting").await, books(Some("held"), &["requires_action"]));
}

#[tokio::test]
async fn a_webhook_needs_a_fresh_signature_and_even_then_pays_nothing() {
    let visit = Visit::new().await;
    visit.pay("k", APPROVAL).await;
    let intent = json!({ "id": "pi_1", "status": "succeeded", "metadata": { "order": "1" } });
    let event = json!({ "type": "payment_intent.succeeded", "data": { "object": intent } });
    let (event, now) = (event.to_string(), UNIX_EPOCH.elapsed().unwrap().as_secs());
    for (header, status) in [
        (String::new(), 401),
        (signature("{}", now), 401),
        (signature(&event, now - 600), 401),
        (signature(&event, now).replace("v1=", "v0="), 401),
        (signature(&event, now), 200),
        (signature(&event, now).replace("v1=", "v1=00,v1="), 200),
    ] {
        let request = Request::post("/webhooks/stripe").header("stripe-signature", &header);
        let reply = visit.send(request.body(event.clone().into()).unwrap()).await;
        assert_eq!(reply.0, status, "{header}");
    }
    assert_eq!(visit.ask("/check").await["state"], "waiting");
    assert_eq!(visit.until("waiting").await, books(Some("held"), &["requires_action"]));
}
