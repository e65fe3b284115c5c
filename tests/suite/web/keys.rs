//! Which requests count as copies of one another.

use std::time::Duration;

use axum::{
    Router,
    http::{Method, StatusCode},
    routing::post,
};
use idem_runtime::{Attempt, Idempotency, MemoryStore, idempotent};
use tokio::time::sleep;

use crate::harness::{Backend, Logs, Server, Shop, User};

const OTHER_ORDER: &str = r#"{"sku":"tea","quantity":2}"#;

on_every_store! {
    a_retry_that_was_serialized_again_is_a_replay,
    two_users_with_one_key_each_get_their_own_response,
    a_scope_decides_who_shares_a_key,
    a_key_belongs_to_one_namespace_method_and_path,
    a_bad_key_or_scope_is_refused,
    a_key_is_bound_to_its_request_while_running_released_or_done,
    a_renamed_handler_replays,
    an_extractor_rejects_first_and_stores_nothing,
    a_derived_key_lasts_for_its_window_and_a_given_one_for_its_ttl,
    a_key_can_come_from_an_expression_or_another_header,
    a_fingerprint_can_be_narrowed,
    a_downstream_key_is_stable_for_one_operation_only,
}

async fn a_retry_that_was_serialized_again_is_a_replay(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/orders?a=1&b=x%20y").await.ran(201);
    let again = server.post("/orders?b=x+y&a=1").key("\"K\"");
    let again = again.with("content-type", "application/json; charset=UTF-8");
    again.body(r#"{ "quantity": 1, "sku": "t\u0065a" }"#).await.replays(&first);
    assert_eq!(backend.shop.runs(), 1);
}

async fn two_users_with_one_key_each_get_their_own_response(backend: Backend) {
    let server = backend.serve().await;
    for user in ["ada", "bob"] {
        let first = server.post("/orders").user(user).await.ran(201);
        assert_eq!(first.json()["user"], user);
        server.post("/orders").user(user).await.replays(&first);
    }
    assert_eq!(backend.shop.runs(), 2);
}

async fn a_scope_decides_who_shares_a_key(backend: Backend) {
    let server = backend.serve().await;
    for (path, one, same, other) in [
        ("/tenant", "acme/ada", "acme/bob", Some("zeta/ada")),
        ("/initial", "ada", "alan", Some("bob")),
        ("/global", "ada", "bob", None),
    ] {
        let first = server.post(path).user(one).await.ran(201);
        server.post(path).user(same).await.replays(&first);
        if let Some(other) = other {
            server.post(path).user(other).await.ran(201);
        }
    }
}

async fn a_key_belongs_to_one_namespace_method_and_path(backend: Backend) {
    let (routes, idempotency) = (backend.shop.routes(), backend.idempotency().await);
    let nested = Router::new().nest("/v1", routes.clone()).nest("/v2", routes);
    let server = Server::start(nested.clone().layer(idempotency.clone())).await;
    let other_app = Server::start(nested.layer(idempotency.namespace("other"))).await;
    server.post("/v1/orders").await.ran(201);
    server.post("/v2/orders").await.ran(201);
    server.post("/v1/refunds").await.ran(201);
    server.post("/v1/orders").method(Method::PUT).await.ran(201);
    other_app.post("/v1/orders").await.ran(201);
}

async fn a_bad_key_or_scope_is_refused(backend: Backend) {
    let server = backend.serve().await;
    for _ in 0..2 {
        let missing = server.post("/orders").keyless().await.refused(400, "key_missing");
        assert!(missing.json()["detail"].to_string().contains("Idempotency-Key"));
    }
    for path in ["/orders", "/optional", "/derived"] {
        for key in ["", "\"open", &"k".repeat(256)] {
            server.post(path).key(key).await.refused(400, "key_invalid");
        }
    }
    let mut twice = server.post("/orders");
    twice.headers.append("idempotency-key", "L".parse().unwrap());
    twice.await.refused(400, "key_invalid");
    server.post("/orders").user("").await.refused(401, "scope_missing");
    server.post("/tenant").user("ada").await.refused(401, "scope_missing");
    assert_eq!(backend.shop.runs(), 0);
    server.post("/orders").key("k".repeat(255)).await.ran(201);
}

async fn a_key_is_bound_to_its_request_while_running_released_or_done(backend: Backend) {
    let server = backend.serve().await;
    let reuse = || server.post("/orders").body(OTHER_ORDER);
    let first = server.post("/orders").act("hold").status(503).spawn();
    backend.shop.started(1).await;
    reuse().await.refused(422, "key_reused");
    backend.shop.open_gate();
    first.await.unwrap().ran(503);
    reuse().await.refused(422, "key_reused");
    let done = server.post("/orders").await.ran(201);
    reuse().await.refused(422, "key_reused");
    server.post("/orders?coupon=1").await.refused(422, "key_reused");
    server.post("/orders").await.replays(&done);
}

async fn a_renamed_handler_replays(backend: Backend) {
    #[idempotent]
    async fn place_an_order(_: User) -> &'static str {
        "ran again"
    }

    let first = backend.serve().await.post("/orders").await.ran(201);
    let renamed = Router::new().route("/orders", post(place_an_order));
    let restarted = Server::start(renamed.layer(backend.idempotency().await)).await;
    restarted.post("/orders").await.replays(&first);
}

async fn an_extractor_rejects_first_and_stores_nothing(backend: Backend) {
    let server = backend.serve().await;
    server.post("/orders").body(r#"{"sku":"tea"}"#).await.ran(422);
    server.post("/orders").body("{").keyless().await.ran(400);
    server.post("/orders").await.ran(201);
    assert_eq!(server.post("/orders").with("x-revoked", 1).await.ran(401).body, "sign in");
    assert_eq!(backend.shop.runs(), 1);
}

async fn a_derived_key_lasts_for_its_window_and_a_given_one_for_its_ttl(backend: Backend) {
    let server = backend.serve().await;
    let keyed = server.post("/derived").await.ran(201);
    let keyless = || server.post("/derived").keyless();
    let double_click = [keyless().act("hold").spawn(), keyless().act("hold").spawn()];
    backend.shop.started(2).await;
    keyless().body(OTHER_ORDER).await.ran(201);
    keyless().user("bob").await.ran(201);
    backend.shop.open_gate();
    let [one, other] = double_click;
    let (one, other) = (one.await.unwrap(), other.await.unwrap());
    assert_eq!((one.status, &one.body), (201, &other.body));

    sleep(Duration::from_millis(1100)).await;
    assert_ne!(keyless().await.ran(201).json()["charge"], one.json()["charge"]);
    server.post("/derived").await.replays(&keyed);
}

async fn a_key_can_come_from_an_expression_or_another_header(backend: Backend) {
    let server = backend.serve().await;
    let event =
        |id: &str| server.post("/event").body(format!(r#"{{"sku":"","quantity":1,"id":{id}}}"#));
    let first = event("\"évt\"").await.ran(201);
    event("\"évt\"").key("ignored").await.replays(&first);
    event("\"next\"").await.ran(201);
    event("null").await.refused(400, "key_missing");
    event("\"\"").await.refused(400, "key_missing");
    let long = event(&format!("\"{}\"", "k".repeat(300)));
    let first = long.clone().await.ran(201);
    long.await.replays(&first);

    let missing = server.post("/webhook").await.refused(400, "key_missing");
    assert!(missing.json()["detail"].to_string().contains("the Webhook-Id header"));
    let first = server.post("/webhook").with("webhook-id", 1).await.ran(201);
    server.post("/webhook").with("webhook-id", 1).keyless().await.replays(&first);
}

async fn a_fingerprint_can_be_narrowed(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/loose").await.ran(201);
    server.post("/loose").body(OTHER_ORDER).await.replays(&first);
    let first = server.post("/partial").await.ran(201);
    server.post("/partial").body(r#"{"sku":"tea","quantity":1,"at":5}"#).await.replays(&first);
    server.post("/partial").body(OTHER_ORDER).await.refused(422, "key_reused");
}

async fn a_downstream_key_is_stable_for_one_operation_only(backend: Backend) {
    let server = backend.serve().await;
    let failed = server.post("/unread").status(500).await.ran(500).json();
    server.post("/unread").act("panic").send().await.unwrap_err();
    let retry = server.post("/unread").await.ran(201).json();
    assert_eq!((&failed["is_retry"], &retry["is_retry"]), (&false.into(), &true.into()));
    assert_eq!(failed["charge"], retry["charge"]);

    let mut keys = vec![retry["charge"].to_string(), retry["refund"].to_string()];
    for call in [
        server.post("/unread").user("bob"),
        server.post("/unread").key("L"),
        server.post("/optional").keyless(),
        server.post("/optional").keyless(),
    ] {
        keys.push(call.await.ran(201).json()["charge"].to_string());
    }
    assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), 6);
}

#[tokio::test]
async fn a_request_that_needs_no_key_leaves_the_store_untouched() {
    let (shop, store) = (Shop::default(), MemoryStore::new());
    let server = shop.serve(Idempotency::new(store.clone())).await;
    for _ in 0..2 {
        server.post("/optional").keyless().await.ran(201);
        for method in [Method::GET, Method::HEAD, Method::OPTIONS, Method::TRACE] {
            server.post("/unread").method(method).key("").await.ran(201);
        }
    }
    assert_eq!((shop.runs(), store.used_bytes()), (10, 0));
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_whoever_reads_it() {
    let shop = Shop::default();
    let server = shop.serve(Idempotency::default()).await;
    let too_large = |path| server.post(path).body(vec![b' '; (2 << 20) + 1]);
    too_large("/raw").await.ran(413);
    too_large("/unread").await.refused(413, "body_too_large");
    too_large("/unread").without("x-user").await.ran(401);
    assert_eq!(shop.runs(), 0);
    server.post("/raw").body(vec![b' '; 2 << 20]).await.ran(201);
}

#[tokio::test]
async fn a_missing_layer_or_attribute_is_named_in_the_log() {
    #[idempotent]
    async fn annotated(_: User) {}

    let logs = Logs::capture();
    let routes = Router::new().route("/plain", post(async |_: Attempt| {}));
    let routes = routes.layer(Idempotency::default()).route("/annotated", post(annotated));
    let server = Server::start(routes).await;
    server.post("/annotated").await.refused(500, "misconfigured");
    logs.have(&["ERROR", ".layer(idempotency.clone())"]);
    server.post("/plain").await.refused(500, "misconfigured");
    logs.have(&["ERROR", "add `#[idempotent]`"]);
}

#[tokio::test]
async fn a_derived_key_keeps_its_downstream_keys_within_its_window() {
    #[idempotent(key = "derived", window = "3650d")]
    async fn failing(_: User, attempt: Attempt) -> (StatusCode, String) {
        (StatusCode::BAD_GATEWAY, attempt.downstream_key("charge").to_string())
    }

    let router = Router::new().route("/", post(failing)).layer(Idempotency::default());
    let server = Server::start(router).await;
    let first = server.post("/").keyless().await.ran(502);
    // The window is read off the wall clock, which cannot be paused.
    std::thread::sleep(Duration::from_millis(2));
    assert_eq!(server.post("/").keyless().await.ran(502).body, first.body);
}
