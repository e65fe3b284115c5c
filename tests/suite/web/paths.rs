//! `path`, and requests whose `key` expression gives nothing.

use axum::{Router, extract::Path, routing::post};
use idem_runtime::{Idempotency, OnMissingKey, Scope, idempotent};

use crate::{
    harness::{Backend, Logs, Server, User},
    transactions::bank::Bank,
};

const EVENT: &str = r#"{"sku":"tea","quantity":1,"id":"evt_1"}"#;

on_every_store!(a_renamed_route_finds_its_records, a_request_without_a_key_can_be_let_through);

async fn a_renamed_route_finds_its_records(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/orders").await.ran(201);
    server.post("/renamed").await.replays(&first);

    let failed = server.post("/orders").key("L").status(500).await.ran(500);
    let retry = server.post("/renamed").key("L").await.ran(201);
    assert_eq!(retry.json()["charge"], failed.json()["charge"]);
}

#[tokio::test]
async fn a_path_with_parameters_keeps_resources_apart_in_the_attribute_and_the_layer() {
    #[idempotent(path = format!("/v1/orders/{id}"))]
    async fn refund(_: User, Path(id): Path<String>) -> String {
        id
    }

    let idempotency = Idempotency::default();
    let layer = idempotency.router_layer(|_| Scope::user("ada"));
    let layer = layer.path_from(|request| request.uri.path().replacen("/v3", "/v1", 1));
    let router = Router::new()
        .route("/v1/orders/{id}", post(refund))
        .route("/v2/orders/{id}", post(refund))
        .route("/v3/orders/{id}", post(async || "layered").route_layer(layer));
    let server = Server::start(router.layer(idempotency)).await;
    for id in ["7", "caf%C3%A9"] {
        let first = server.post(&format!("/v1/orders/{id}")).await.ran(200);
        server.post(&format!("/v2/orders/{id}")).await.replays(&first);
        server.post(&format!("/v3/orders/{id}")).await.replays(&first);
    }
}

async fn a_request_without_a_key_can_be_let_through(backend: Backend) {
    let server = backend.serve().await;
    server.post("/event").await.refused(400, "key_missing");
    server.post("/check").await.ran(201);
    server.post("/check").await.ran(201);
    let first = server.post("/check").body(EVENT).await.ran(201);
    server.post("/check").body(EVENT).await.replays(&first);
    let long = server.post("/check").body(EVENT.replace("evt_1", &"x".repeat(300)));
    let first = long.clone().await.ran(201);
    long.await.replays(&first);
}

#[tokio::test]
async fn a_request_that_is_let_through_outlives_its_client_and_commits_its_tx() {
    let bank = Bank::open(None).await;
    let idempotency = bank.instance(&bank.url);
    let server = bank.serve_on(idempotency.clone()).await;
    let first = server.post("/check").act("hold").spawn();
    bank.shop.started(1).await;
    first.abort();
    server.post("/check").status(500).await.ran(500);
    bank.shop.open_gate();
    idempotency.drain().await;
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn the_router_layer_lets_it_through_only_with_a_computed_key() {
    let logs = Logs::capture();
    let layer = Idempotency::default().router_layer(|_| Scope::global());
    let layer = layer.on_missing_key(OnMissingKey::Run);
    let router = Router::new()
        .route("/header", post(async || {}).route_layer(layer.clone()))
        .route("/computed", post(async || {}).route_layer(layer.key_from(|_| None::<u8>)));
    let server = Server::start(router).await;
    server.post("/computed").await.ran(200);
    server.post("/computed").await.ran(200);
    server.post("/header").await.refused(500, "misconfigured");
    logs.have(&["ERROR", "`on_missing_key` is for a `key` expression"]);
}
