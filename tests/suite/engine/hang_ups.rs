//! Handlers whose clients have left: how many there may be, and what they keep.

use std::time::Duration;

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, Method},
    middleware::{Next, from_fn},
    response::Response,
    routing::post,
};
use futures_util::future::poll_immediate;
use idem_runtime::{Attempt, Idempotency, Tx, idempotent};
use tokio::time::{sleep, timeout};
use tower::{ServiceExt, limit::GlobalConcurrencyLimitLayer};

use crate::harness::{Backend, Kind, Shop, User};

fn request(path: &str, key: Option<usize>, act: &str) -> Request {
    let mut request = Request::post(path).header("x-user", "ada").header("x-act", act);
    if let Some(key) = key {
        request = request.header("idempotency-key", key);
    }
    let order = r#"{"sku":"tea","quantity":1}"#;
    request.header("content-type", "application/json").body(order.into()).unwrap()
}

async fn send(app: &Router, request: Request) -> (u16, String) {
    let response = app.clone().oneshot(request).await.unwrap();
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

/// Hangs up once the handler has started.
async fn abandon(app: &Router, shop: &Shop, request: Request) {
    let started = shop.started(shop.runs() + 1);
    tokio::select! {
        reply = send(app, request) => panic!("the handler was not held: {reply:?}"),
        () = started => {}
    }
}

on_every_store!(past_the_cap_new_keys_are_refused_and_replays_go_on);

async fn past_the_cap_new_keys_are_refused_and_replays_go_on(backend: Backend) {
    let idempotency = backend.idempotency().await.max_detached_handlers(2);
    let server = backend.shop.serve(idempotency.clone()).await;
    let answered = server.post("/orders").await.ran(201);
    let app = backend.shop.routes().layer(idempotency.clone());
    for key in 0..2 {
        abandon(&app, &backend.shop, request("/orders", Some(key), "hold")).await;
    }
    server.post("/orders").key("new").await.refused(503, "overloaded");
    server.post("/available").await.refused(503, "overloaded");
    server.post("/optional").keyless().await.refused(503, "overloaded");
    server.post("/orders").method(Method::GET).await.ran(201);
    server.post("/orders").key(0).await.refused(409, "in_progress");
    server.post("/orders").await.replays(&answered);
    let changed = r#"{"sku":"jam","quantity":1}"#;
    server.post("/orders").body(changed).await.refused(422, "key_reused");

    backend.shop.open_gate();
    idempotency.drain().await;
    assert!(server.post("/orders").key(1).await.is_replay());
    server.post("/orders").key("new").until_answered().await.ran(201);
}

#[tokio::test]
async fn the_cap_covers_handlers_that_take_a_transaction() {
    #[idempotent]
    async fn transfer(
        shop: State<Shop>,
        user: User,
        attempt: Attempt,
        headers: HeaderMap,
        tx: Tx,
    ) -> Response {
        let _held = tx;
        shop.handle(&user, &attempt, &headers).await
    }
    let backend = Backend::start(Kind::Postgres).await;
    let idempotency = backend.idempotency().await.max_detached_handlers(1);
    let app = Router::new().route("/", post(transfer)).with_state(backend.shop.clone());
    let app = app.layer(idempotency.clone());
    let answered = send(&app, request("/", Some(0), "")).await;
    abandon(&app, &backend.shop, request("/", Some(1), "hold")).await;
    let (status, body) = send(&app, request("/", Some(2), "")).await;
    assert!(status == 503 && body.contains("idempotency_overloaded"), "{body}");
    assert_eq!(send(&app, request("/", Some(0), "")).await, answered);
    backend.shop.open_gate();
    idempotency.drain().await;
    assert_eq!((send(&app, request("/", Some(1), "")).await.0, backend.shop.runs()), (201, 2));
}

#[tokio::test(start_paused = true)]
async fn clients_that_hang_up_do_not_get_around_a_concurrency_limit() {
    let (shop, idempotency) = (Shop::default(), Idempotency::default().max_detached_handlers(16));
    let app = shop.routes().layer(idempotency).layer(GlobalConcurrencyLimitLayer::new(8));
    let client = async |key: usize| {
        sleep(Duration::from_millis(key as u64)).await;
        timeout(Duration::from_millis(20), send(&app, request("/orders", Some(key), "hold"))).await
    };
    futures_util::future::join_all((0..320).map(client)).await;
    assert!((16..=16 + 8).contains(&shop.runs()), "{}", shop.runs());
}

#[tokio::test]
async fn a_request_without_a_key_outlives_its_client_unless_its_method_is_safe() {
    let (shop, idempotency) = (Shop::default(), Idempotency::default());
    let app = shop.routes().layer(idempotency.clone());
    let mut safe = request("/optional", None, "hold");
    *safe.method_mut() = Method::GET;
    abandon(&app, &shop, safe).await;
    assert_eq!(poll_immediate(idempotency.drain()).await, Some(()));

    let logs = crate::harness::Logs::capture();
    abandon(&app, &shop, request("/optional", None, "hold")).await;
    shop.open_gate();
    idempotency.drain().await;
    assert_eq!(logs.text().matches("past the gate").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_handler_keeps_the_task_locals_that_the_app_names() {
    tokio::task_local!(static TENANT: String);
    tokio::task_local!(static UNSET: u8);

    async fn set_tenant(request: Request, next: Next) -> Response {
        let tenant = request.headers()["x-tenant"].to_str().unwrap().to_owned();
        TENANT.scope(tenant, next.run(request)).await
    }
    #[idempotent(scope = "global")]
    async fn report() -> String {
        sleep(Duration::from_secs(2)).await;
        format!("{:?} {:?}", TENANT.try_with(String::clone).ok(), UNSET.try_with(|n| *n).ok())
    }
    let idempotency = Idempotency::default().keep_task_local(&TENANT).keep_task_local(&UNSET);
    let app = Router::new().route("/", post(report)).layer(idempotency.clone());
    let app = app.layer(from_fn(set_tenant));
    let call = |tenant: &str| {
        let request = Request::post("/").header("idempotency-key", tenant);
        send(&app, request.header("x-tenant", tenant).body(Body::empty()).unwrap())
    };
    for tenant in ["acme", "zenith"] {
        timeout(Duration::from_millis(100), call(tenant)).await.unwrap_err();
    }
    idempotency.drain().await;
    for tenant in ["acme", "zenith"] {
        let replay = timeout(Duration::from_secs(1), call(tenant)).await.unwrap();
        assert_eq!(replay, (200, format!("Some({tenant:?}) None")));
    }
}
