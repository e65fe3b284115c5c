//! Handlers whose clients have left: how many there may be, and what they keep.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
    routing::post,
};
use futures_util::future::poll_immediate;
use idem_runtime::{
    Attempt, Idempotency, KeyState, OnceError, Operation, Refusal, Scope, Tx, idempotent,
};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};
use tower::{ServiceExt, limit::GlobalConcurrencyLimitLayer};

use super::scripted::answer;
use crate::harness::{Backend, Kind, Shop, User};

const SECOND: Duration = Duration::from_secs(1);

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

tokio::task_local!(static REGION: &'static str);

/// Sets `REGION`, and counts the responses that come back through it.
async fn in_europe(finished: State<Arc<AtomicUsize>>, request: Request, next: Next) -> Response {
    let response = REGION.scope("eu", next.run(request)).await;
    sleep(SECOND).await;
    finished.fetch_add(1, Relaxed);
    response
}

async fn region() -> String {
    sleep(10 * SECOND).await;
    REGION.try_with(|region| *region).unwrap_or("fallback").to_owned()
}

/// Routes that answer with `REGION` after ten seconds, inside the middleware that sets it.
fn regional(idempotency: &Idempotency) -> (Router, Arc<AtomicUsize>) {
    #[idempotent(scope = "global", wait = "1h")]
    async fn plain() -> String {
        region().await
    }
    #[idempotent(scope = "global", cookies = "replay")]
    async fn baked() -> String {
        region().await
    }
    #[idempotent(scope = "global", stream = "5s")]
    async fn streamed() -> String {
        region().await
    }
    let layer = idempotency.router_layer(|_| Scope::global());
    let once = async |idempotency: State<Idempotency>| {
        idempotency.once("region", 1).run(async { Ok::<_, ()>(region().await) }).await.unwrap()
    };
    let finished = Arc::<AtomicUsize>::default();
    let routes = Router::new()
        .route("/plain", post(plain))
        .route("/baked", post(baked))
        .route("/streamed", post(streamed))
        .route("/layered", post(region).route_layer(layer))
        .route("/once", post(once))
        .route("/unprotected", post(region))
        .layer(from_fn_with_state(Arc::clone(&finished), in_europe));
    (routes.with_state(idempotency.clone()), finished)
}

async fn hang_up(app: &Router, path: &str, key: usize, after: Duration) {
    timeout(after, send(app, request(path, Some(key), ""))).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_handler_keeps_the_task_locals_of_the_middleware_inside_the_layer() {
    for path in ["/plain", "/baked", "/streamed", "/layered", "/once"] {
        let layers: [fn(Router, &Idempotency) -> Router; 3] = [
            |routes, idempotency| routes.layer(idempotency.clone()),
            |routes, idempotency| routes.layer(idempotency.cookie_layer()),
            |routes, idempotency| routes.layer(idempotency.clone()).layer(Idempotency::default()),
        ];
        for layer in layers {
            let idempotency = Idempotency::default();
            let (routes, finished) = regional(&idempotency);
            let app = layer(routes, &idempotency);
            hang_up(&app, path, 1, SECOND).await;
            idempotency.drain().await;
            // An unprotected handler goes on only for as long as its call of `once`.
            assert_eq!(finished.load(Relaxed), usize::from(path != "/once"), "{path}");
            let replay = timeout(2 * SECOND, send(&app, request(path, Some(1), ""))).await;
            assert_eq!(replay.unwrap(), (200, "eu".into()), "{path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn middleware_finishes_if_the_client_leaves_after_the_handler_has_returned() {
    let idempotency = Idempotency::default();
    let (routes, finished) = regional(&idempotency);
    hang_up(&routes.layer(idempotency.clone()), "/plain", 1, 10 * SECOND + SECOND / 2).await;
    idempotency.drain().await;
    assert_eq!(finished.load(Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_and_an_unprotected_request_stop_when_their_clients_leave() {
    let idempotency = Idempotency::default().max_detached_handlers(2);
    let (routes, finished) = regional(&idempotency);
    let app = routes.layer(idempotency.clone());
    for path in ["/plain", "/plain", "/plain", "/unprotected"] {
        hang_up(&app, path, 1, SECOND).await;
    }
    assert_eq!(send(&app, request("/plain", Some(2), "")).await.0, 200, "only the first counts");
    sleep(60 * SECOND).await;
    assert_eq!(finished.load(Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn a_request_counts_once_although_a_timeout_inside_the_layer_takes_it_apart() {
    async fn impatient(request: Request, next: Next) -> Response {
        let response = timeout(2 * SECOND, next.run(request)).await;
        sleep(5 * SECOND).await;
        response.unwrap_or_default()
    }
    let idempotency = Idempotency::default().max_detached_handlers(2);
    let routes = regional(&idempotency).0.layer(from_fn(impatient));
    let app = routes.layer(idempotency.cookie_layer());
    hang_up(&app, "/baked", 1, SECOND).await;
    sleep(2 * SECOND).await;
    let probe = Router::new().route("/", post(async || ()));
    let probe = probe.route_layer(idempotency.router_layer(|_| Scope::global()));
    assert_eq!(send(&probe, request("/", Some(1), "")).await.0, 200);
    hang_up(&app, "/baked", 2, SECOND).await;
    assert_eq!(send(&probe, request("/", Some(2), "")).await.0, 503);
}

#[tokio::test(start_paused = true)]
async fn a_request_gets_its_detached_timeout_once_and_its_stream_on_top() {
    for (path, is_stored) in [("/plain", false), ("/baked", false), ("/streamed", true)] {
        let idempotency = Idempotency::default().detached_timeout(6 * SECOND);
        let app = regional(&idempotency).0.layer(idempotency.cookie_layer());
        hang_up(&app, path, 1, SECOND).await;
        sleep(60 * SECOND).await;
        let operation = Operation::request(Scope::global(), Method::POST, path, "1");
        let state = idempotency.inspect(&operation).await.unwrap().unwrap().state;
        assert_eq!(
            state,
            if is_stored { KeyState::Done(StatusCode::OK) } else { KeyState::Crashed }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_holds_no_detached_handler_is_served_however_many_others_do() {
    let idempotency = Idempotency::default();
    let once = |user: usize, key: u8| idempotency.once("work", key).scope(Scope::user(user));
    let mut gates = Vec::new();
    for user in 0..1100 {
        let (gate, opened) = oneshot::channel::<()>();
        gates.push(gate);
        let call = timeout(SECOND / 100, once(user, 1).run(opened)).await;
        assert!(call.is_err(), "the user {user} got {call:?}");
    }
    assert_eq!(answer(once(5000, 1), "served").await, Ok("served".into()));
    let more = once(0, 2).run(async { Ok::<_, ()>(()) }).await;
    assert_eq!(more, Err(OnceError::Refused(Refusal::Overloaded)));
}
