//! Copies that overlap, clients that leave, and time that passes.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::{Request, StatusCode},
};
use futures_util::{StreamExt, future::poll_immediate, stream::FuturesUnordered};
use idem_runtime::Idempotency;
use idem_tests::eventually;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_http::timeout::TimeoutLayer;

use crate::harness::{Backend, Logs, Server, Shop};

on_every_store! {
    fifty_copies_over_two_instances_run_once,
    a_handler_outlives_its_client_inside_its_span,
    a_handler_outlives_an_outer_timeout,
    a_handler_without_a_client_counts_as_a_crash_in_the_end,
    a_slow_handler_keeps_its_lease,
    a_panic_follows_on_crash_at_once,
    an_expired_key_is_as_new,
    waiters_get_the_first_response,
    one_waiter_takes_over_a_released_key,
}

async fn fifty_copies_over_two_instances_run_once(backend: Backend) {
    let servers = [backend.serve().await, backend.serve().await];
    let copy = |at: usize| servers[at % 2].post("/orders").act("hold").into_future();
    let mut copies: FuturesUnordered<_> = (0..50).map(copy).collect();
    // The winner is held until all the others have been answered, so they do overlap it.
    for _ in 0..49 {
        let reply = timeout(Duration::from_secs(60), copies.next()).await.expect("two copies run");
        reply.unwrap().refused(409, "in_progress");
    }
    backend.shop.open_gate();
    copies.next().await.unwrap().ran(201);
    assert_eq!(backend.shop.runs(), 1);
}

async fn a_handler_outlives_its_client_inside_its_span(backend: Backend) {
    let (logs, idempotency) = (Logs::capture(), backend.idempotency().await);
    let server = backend.shop.serve(idempotency.clone()).await;
    let client = server.post("/orders").act("hold").spawn();
    backend.shop.started(1).await;
    client.abort();
    eventually("the server notices", async || logs.text().contains("caller left").then_some(()))
        .await;

    let mut drain = Box::pin(idempotency.drain());
    assert_eq!(poll_immediate(&mut drain).await, None);
    backend.shop.open_gate();
    drain.await;
    assert!(server.post("/orders").await.is_replay());
    logs.have(&["idempotency{route=\"/orders\"", "past the gate"]);
}

async fn a_handler_outlives_an_outer_timeout(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let limit = Duration::from_secs(10);
    let timeout = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, limit);
    let hasty =
        Server::start(backend.shop.routes().layer(idempotency.clone()).layer(timeout)).await;
    let client = hasty.post("/orders").act("hold").spawn();
    // A request that timed out during its claim would start no handler.
    backend.shop.started(1).await;
    tokio::time::pause();
    tokio::time::advance(limit).await;
    tokio::time::resume();
    assert_eq!(client.await.unwrap().status, 408);
    backend.shop.open_gate();
    idempotency.drain().await;
    assert!(backend.serve().await.post("/orders").await.is_replay());
    assert_eq!(backend.shop.runs(), 1);
}

async fn a_handler_without_a_client_counts_as_a_crash_in_the_end(backend: Backend) {
    let idempotency = backend.idempotency().await.detached_timeout(Duration::from_millis(200));
    let server = backend.shop.serve(idempotency).await;
    let client = server.post("/careful").act("hold").spawn();
    backend.shop.started(1).await;
    client.abort();
    server.post("/careful").until_answered().await.refused(424, "outcome_unknown");
}

async fn a_slow_handler_keeps_its_lease(backend: Backend) {
    let (server, other) = (backend.serve().await, backend.serve().await);
    let first = server.post("/leased").act("hold").spawn();
    backend.shop.started(1).await;
    for _ in 0..2 {
        sleep(Duration::from_secs(2)).await;
        other.post("/leased").await.refused(409, "in_progress");
    }
    backend.shop.open_gate();
    let first = first.await.unwrap().ran(201);
    other.post("/leased").await.replays(&first);
}

async fn a_panic_follows_on_crash_at_once(backend: Backend) {
    let server = backend.serve().await;
    for path in ["/orders", "/careful"] {
        server.post(path).act("panic").send().await.unwrap_err();
    }
    assert_eq!(server.post("/orders").await.ran(201).json()["is_retry"], true);
    server.post("/careful").await.refused(424, "outcome_unknown");
}

async fn an_expired_key_is_as_new(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/brief").await.ran(201).json();
    sleep(Duration::from_millis(1100)).await;
    let next = server.post("/brief").body(r#"{"sku":"jam","quantity":1}"#).await.ran(201).json();
    assert_eq!(next["is_retry"], false);
    assert_ne!(next["charge"], first["charge"]);
}

async fn waiters_get_the_first_response(backend: Backend) {
    let (server, other) = (backend.serve().await, backend.serve().await);
    let first = server.post("/patient").act("hold").spawn();
    server.post("/impatient").act("hold").spawn();
    backend.shop.started(2).await;
    let waiters: Vec<_> = (0..10).map(|_| other.post("/patient").spawn()).collect();
    other.post("/impatient").await.refused(409, "in_progress");
    backend.shop.open_gate();
    let first = first.await.unwrap().ran(201);
    for waiter in waiters {
        waiter.await.unwrap().replays(&first);
    }
}

async fn one_waiter_takes_over_a_released_key(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/patient").act("hold").status(503).spawn();
    server.post("/impatient").act("hold").spawn();
    backend.shop.started(2).await;
    let waiters: Vec<_> = (0..10).map(|_| server.post("/patient").spawn()).collect();
    server.post("/impatient").await.refused(409, "in_progress");
    backend.shop.open_gate();
    first.await.unwrap().ran(503);
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().json()["run"], 3);
    }
}

fn request(path: &str, act: &str) -> Request<Body> {
    let request = Request::post(path).header("idempotency-key", "K").header("x-user", "ada");
    let request = request.header("content-type", "application/json").header("x-act", act);
    request.body(r#"{"sku":"tea","quantity":1}"#.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_waiter_stops_when_its_client_leaves() {
    let shop = Shop::default();
    let app = shop.routes().layer(Idempotency::default());
    let first = tokio::spawn(app.clone().oneshot(request("/patient", "hold never")));
    shop.started(1).await;
    let waiter = app.oneshot(request("/patient", ""));
    timeout(Duration::from_secs(1), waiter).await.unwrap_err();
    shop.open_gate();
    first.await.unwrap().unwrap();
    sleep(Duration::from_secs(5)).await;
    assert_eq!(shop.runs(), 1);
}

#[test]
fn a_running_handler_can_be_dropped_outside_a_runtime() {
    let held = Arc::new(());
    let work = {
        let held = Arc::clone(&held);
        async move {
            let _held = held;
            std::future::pending::<Result<(), ()>>().await
        }
    };
    let mut call = Box::pin(Idempotency::default().once("work", 1).run(work));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    assert!(runtime.block_on(poll_immediate(&mut call)).is_none());
    drop(runtime);
    drop(call);
    assert_eq!(Arc::strong_count(&held), 1);
}
