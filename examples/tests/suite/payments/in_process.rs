//! `docs/payments.md` quotes from these tests.

use std::time::Duration;

use axum::{
    body::{Body, to_bytes},
    http::{Method, Request, StatusCode},
    response::Response,
};
use futures_util::future::join_all;
use idem_runtime::{
    KeyState, Operation, Scope, Unfinished,
    testing::{TestSteps, crash_at_each_point, pass_deadline},
};
use idem_tests::eventually;
use serde_json::{Value, json};
use tempfile::TempDir;
use tower_service::Service;

use super::{app::App, cancelled, cart, declined, one, paid, pay, refunded};

struct Shop {
    app: App,
    _directory: TempDir,
}

fn buy_with(item: &str, card: &str) -> Request<String> {
    let request = Request::post("/payments").header("authorization", "Bearer alice");
    let request =
        request.header("idempotency-key", "k1").header("content-type", "application/json");
    request.body(cart(item, card).to_string()).unwrap()
}

fn buy(item: &str) -> Request<String> {
    buy_with(item, "tok_visa")
}

fn payment() -> Operation {
    Operation::request(Scope::user("alice"), Method::POST, "/payments", "k1")
}

impl Shop {
    async fn open() -> Self {
        let directory = TempDir::new().unwrap();
        let app = App::open(directory.path(), Duration::from_secs(3600)).await.unwrap();
        Self { app, _directory: directory }
    }

    async fn send(&self, request: Request<String>) -> Response {
        self.app.router.clone().call(request.map(Body::from)).await.unwrap()
    }

    async fn tell_provider(&self, kind: &str, mood: &str) {
        let request = Request::post(format!("/provider/{kind}")).body(mood.into()).unwrap();
        assert_eq!(self.send(request).await.status(), StatusCode::OK);
    }

    async fn books(&self) -> Value {
        let request = Request::get("/books").header("authorization", "Bearer alice");
        let response = self.send(request.body(String::new()).unwrap()).await;
        serde_json::from_slice(&to_bytes(response.into_body(), 1 << 20).await.unwrap()).unwrap()
    }

    async fn unfinished(&self) -> Option<Unfinished> {
        self.app.idempotency.examine(&payment()).await.unwrap()
    }
}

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
async fn a_provider_that_never_answers_is_refunded_at_the_deadline() {
    let shop = Shop::open().await;
    shop.tell_provider("charges", "hang").await;
    assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::BAD_GATEWAY);
    let stuck = shop.unfinished().await.unwrap();
    assert_eq!(stuck.labels["order"], "1");
    let failure = stuck.last_failure.as_ref().unwrap();
    assert_eq!(failure.step.as_deref(), Some("charge"));
    assert_eq!(failure.message.as_deref(), Some("The provider did not answer."));

    pass_deadline(&shop.app.idempotency, &payment()).await;
    assert_eq!(shop.books().await, refunded("tea"));
    assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::GONE);
}

#[tokio::test]
async fn a_crash_that_nobody_mends_by_the_deadline_leaves_nothing_charged() {
    crash_at_each_point(async |crash| {
        let shop = Shop::open().await;
        crash.interrupt(&shop.app.router, buy("tea")).await;
        if shop.unfinished().await.is_some() {
            pass_deadline(&shop.app.idempotency, &payment()).await;
        }
        let (books, mut after_its_sale) = (shop.books().await, refunded("tea"));
        after_its_sale["orders"][0]["charge"] = json!("ch_1");
        let expected = match &*crash.to_string() {
            r#"a crash before "order" is recorded"# => {
                json!({ "orders": [], "charges": [], "refunds": [], "receipts": [] })
            }
            r#"a crash after "order" is recorded"# => cancelled("tea"),
            r#"a crash after "sale" is recorded"# => after_its_sale,
            place if place.contains("charge") || place.contains("sale") => refunded("tea"),
            _ => paid(),
        };
        assert_eq!(books, expected, "{crash}");
    })
    .await;
}

#[tokio::test]
async fn the_response_does_not_wait_for_the_receipt_and_is_never_undone_for_it() {
    let test = async |comes_back: bool| {
        let shop = Shop::open().await;
        shop.tell_provider("receipts", "fail").await;
        assert_eq!(shop.send(buy("tea")).await.status(), StatusCode::CREATED);
        let has_failed = async || shop.unfinished().await?.last_failure.clone();
        let failure = eventually("the receipt has failed", has_failed).await;
        assert_eq!(failure.step.as_deref(), Some("receipt"));
        let mut books = paid();
        if comes_back {
            shop.tell_provider("receipts", "work").await;
            let has_ended = async || shop.unfinished().await.is_none().then_some(());
            eventually("the payment has ended", has_ended).await;
        } else {
            pass_deadline(&shop.app.idempotency, &payment()).await;
            assert_eq!(shop.unfinished().await.unwrap().state, KeyState::Parked);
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

#[tokio::test]
async fn undo_refunds_the_charge_that_was_recorded() {
    let shop = Shop::open().await;
    let provider = shop.app.provider.clone();
    let steps = TestSteps::on(&shop.app.idempotency)
        .with("order", order())
        .with("charge", json!({ "Ok": { "id": "ch_1" } }));
    steps.call(|steps| pay::undo(provider, steps)).await.unwrap().unwrap();
    assert_eq!(shop.books().await["refunds"], one("re_1", "succeeded"));
}

#[tokio::test]
async fn recovery_sends_the_receipt_only_once_the_response_is_stored() {
    let shop = Shop::open().await;
    let sold = || {
        TestSteps::on(&shop.app.idempotency)
            .with("order", order())
            .with("charge", json!({ "Ok": { "id": "ch_1" } }))
            .with("sale", json!({ "Ok": { "order": 1, "charge": "ch_1" } }))
    };
    for (steps, receipts) in [(sold(), json!([])), (sold().continuing(), one("rc_1", "succeeded"))]
    {
        let provider = shop.app.provider.clone();
        steps.call(|steps| pay::recover(provider, steps)).await.unwrap().unwrap();
        assert_eq!(shop.books().await["receipts"], receipts);
    }
}
