//! A client that was not written for Idem: Stripe's Node SDK.

use std::sync::Arc;

use axum::{Form, Json, Router, extract::State, routing::post};
use idem_runtime::{Idempotency, idempotent};
use idem_tests::Proxy;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{node, serve};

type Charges = Arc<Mutex<Vec<u32>>>;

#[derive(Deserialize)]
struct NewCharge {
    amount: u32,
}

#[idempotent(scope = "global")]
async fn charge(State(charges): State<Charges>, Form(new): Form<NewCharge>) -> Json<Value> {
    let mut charges = charges.lock();
    charges.push(new.amount);
    Json(json!({ "id": format!("ch_{}", charges.len()), "object": "charge", "amount": new.amount }))
}

#[tokio::test]
async fn the_sdk_charges_once_after_a_lost_response_and_throws_on_a_reused_key() {
    let charges = Charges::default();
    let router = Router::new().route("/v1/charges", post(charge)).layer(Idempotency::default());
    let proxy = Proxy::to(serve(router.with_state(charges.clone())).await).await;
    proxy.lose_reply_to(b"POST /v1/charges");

    node("stripe.test.js", &[("SERVER_PORT", &proxy.port.to_string())]).await;
    assert_eq!(proxy.lost_replies(), 1);
    assert_eq!(*charges.lock(), [2000, 500]);
}
