//! The saga ends the payments that began as a handler's own steps.

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{
    Idempotency, SqliteStore, Steps, idempotent,
    sqlite::Tx,
    testing::{crash_at_each_point, pass_deadline},
};
use idem_tests::eventually;
use tower_service::Service;

use super::{
    auth::User,
    orders::{self, Cart},
    paid,
    pay::Payment,
    provider::Provider,
    refunded,
    shop::{Shop, buy, payment},
};
use crate::support::STORE_TIMEOUT;

/// Records the steps that the route had before it was a saga, and stops short of its response.
#[idempotent(scope = "user", lease = "5s")]
async fn pay(
    State(provider): State<Provider>,
    user: User,
    mut steps: Steps,
    Json(Cart { item, card }): Json<Cart>,
) -> StatusCode {
    let payment = Payment { customer: user.name, item, card };
    let order = steps.commit("order", async |tx: &mut Tx| orders::insert(tx, &payment).await);
    let order = order.await.unwrap();
    let charge = steps.run("charge", async |key| provider.charge(key, &order).await);
    let Ok(Ok(charge)) = charge.await else { return StatusCode::BAD_GATEWAY };
    let sale = steps.try_commit("sale", async |tx: &mut Tx| orders::sell(tx, &order, charge).await);
    assert!(sale.await.is_ok());
    StatusCode::BAD_GATEWAY
}

/// That route, on the files of `shop`.
async fn before_the_saga(shop: &Shop) -> Router {
    let pool = orders::open(&shop.directory().join("payments.db")).await.unwrap();
    let routes = Router::new().route("/payments", post(pay)).with_state(shop.app.provider.clone());
    routes.layer(Idempotency::new(SqliteStore::new(pool)).store_timeout(STORE_TIMEOUT))
}

#[tokio::test]
async fn a_retry_finishes_such_a_payment_wherever_it_stopped() {
    let points = crash_at_each_point(async |crash| {
        let shop = Shop::open().await;
        crash.interrupt(&before_the_saga(&shop).await, buy("tea")).await;
        let retry = async || Some(shop.send(buy("tea")).await.status()).filter(|it| *it != 409);
        assert_eq!(eventually("it is answered", retry).await, 201, "{crash}");
        assert_eq!(shop.final_books().await, paid(), "{crash}");
    });
    assert_eq!(points.await, 6);
}

#[tokio::test]
async fn the_undo_finds_the_charge_of_such_a_payment() {
    let shop = Shop::open().await;
    shop.tell_provider("charges", "hang").await;
    let response = before_the_saga(&shop).await.call(buy("tea")).await.unwrap();
    assert_eq!(response.status(), StatusCode::BAD_GATEWAY);
    pass_deadline(&shop.app.idempotency, &payment()).await;
    assert_eq!(shop.final_books().await, refunded("tea"));
}
