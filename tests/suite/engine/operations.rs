//! What support staff and operators see.

use std::time::Duration;

use axum::http::{Method, StatusCode};
use idem_runtime::{Idempotency, KeyState, Operation, Refusal, Scope};
use idem_tests::{Link, eventually};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};

use crate::harness::{Backend, Kind, Logs, Shop};

/// What `Server::post` sends unless it is told otherwise.
pub fn operation(path: &str) -> Operation {
    Operation::request(Scope::user("ada"), Method::POST, path, "K")
}

on_every_store! {
    inspect_follows_a_key_through_its_states,
    forget_settles_an_unknown_outcome,
    forget_spares_a_key_that_runs_or_has_moved_on,
}

async fn inspect_follows_a_key_through_its_states(backend: Backend) {
    let (server, support) = (backend.serve().await, backend.idempotency().await);
    let state = async |path| Some(support.inspect(&operation(path)).await.unwrap()?.state);
    assert_eq!(state("/orders").await, None);
    let first = server.post("/orders").act("hold").status(503).spawn();
    backend.shop.started(1).await;
    assert_eq!(state("/orders").await, Some(KeyState::Running));
    backend.shop.open_gate();
    first.await.unwrap();
    assert_eq!(state("/orders").await, Some(KeyState::Released));
    server.post("/orders").await.ran(201);
    assert_eq!(state("/orders?a=1").await, Some(KeyState::Done(StatusCode::CREATED)));
    server.post("/refunds").act("sized").with("x-size", 4 << 20).await.ran(201);
    assert_eq!(state("/refunds").await, Some(KeyState::NotStored(StatusCode::CREATED)));

    let expires_in = support.inspect(&operation("/orders")).await.unwrap().unwrap().expires_in;
    assert!((Duration::from_hours(23)..=Duration::from_hours(24)).contains(&expires_in));
}

async fn forget_settles_an_unknown_outcome(backend: Backend) {
    let (server, support) = (backend.serve().await, backend.idempotency().await);
    server.post("/careful").act("panic").send().await.unwrap_err();
    server.post("/careful").await.refused(424, "outcome_unknown");
    assert_eq!(support.forget(&operation("/careful"), KeyState::Crashed).await, Ok(true));
    assert_eq!(support.forget(&operation("/careful"), KeyState::Crashed).await, Ok(false));
    server.post("/careful").await.ran(201);
}

async fn forget_spares_a_key_that_runs_or_has_moved_on(backend: Backend) {
    let (server, support) = (backend.serve().await, backend.idempotency().await);
    let order = operation("/orders");
    server.post("/orders").act("panic").send().await.unwrap_err();
    let retry = server.post("/orders").act("hold").spawn();
    backend.shop.started(2).await;
    for seen in [KeyState::Crashed, KeyState::Running] {
        assert_eq!(support.forget(&order, seen).await, Err(Refusal::InProgress));
    }
    backend.shop.open_gate();
    let retry = retry.await.unwrap().ran(201);
    assert_eq!(support.forget(&order, KeyState::Crashed).await, Ok(false));
    server.post("/orders").await.replays(&retry);
}

#[tokio::test]
async fn the_span_has_the_outcome_and_no_log_has_a_secret() {
    let (logs, idempotency) = (Logs::capture(), Idempotency::default());
    let server = Shop::default().serve(idempotency.clone()).await;
    let call = || server.post("/orders").user("secret-user").key("secret-key");
    let order = r#"{"sku":"secret-sku","quantity":1}"#;
    call().body(order).await.ran(201);
    call().body(order).await;
    call().await.refused(422, "key_reused");
    call().key("\"secret-key").await.refused(400, "key_invalid");
    let named =
        Operation::request(Scope::user("secret-user"), Method::POST, "/orders", "secret-key");
    let id = idempotency.record_id(&named).unwrap().to_string();
    idempotency.forget(&named, KeyState::Done(StatusCode::CREATED)).await.unwrap();

    for outcome in ["\"ran\"", "\"replayed\"", "\"key_reused\""] {
        logs.have(&["route=\"/orders\"", &id, outcome]);
    }
    logs.have(&["outcome=\"key_invalid\""]);
    assert!(!format!("{} {named:?}", logs.text()).contains("secret"), "{}", logs.text());
}

/// Sums up snapshots, since taking one resets the values.
pub struct Metrics(Snapshotter, std::collections::HashMap<String, f64>);

impl Metrics {
    pub fn of(recorder: &DebuggingRecorder) -> Self {
        Self(recorder.snapshotter(), Default::default())
    }

    pub fn get(&mut self, name: &str) -> f64 {
        for (key, _, _, value) in self.0.snapshot().into_vec() {
            let labels = key.key().labels().map(|label| format!(" {}", label.value()));
            let name = key.key().name().to_owned() + &labels.collect::<String>();
            *self.1.entry(name).or_default() += match value {
                DebugValue::Counter(count) => count as f64,
                DebugValue::Gauge(level) => level.0,
                DebugValue::Histogram(samples) => samples.len() as f64,
            };
        }
        self.1.get(name).copied().unwrap_or_default()
    }
}

#[tokio::test]
async fn metrics_count_outcomes_by_pattern_and_what_went_wrong() {
    let recorder = DebuggingRecorder::new();
    let mut metrics = Metrics::of(&recorder);
    let _installed = metrics::set_default_local_recorder(&recorder);
    let backend = Backend::start(Kind::Redis).await;
    let (idempotency, link) = backend.behind_proxy().await;
    let idempotency = idempotency.store_timeout(Duration::from_millis(300));
    let nested = axum::Router::new().nest("/{shop}", backend.shop.routes());
    let server = crate::harness::Server::start(nested.clone().layer(idempotency.clone())).await;
    let other = crate::harness::Server::start(nested.layer(backend.idempotency().await)).await;

    for path in ["/a/orders", "/b/orders", "/b/orders"] {
        server.post(path).until_answered().await;
    }
    assert_eq!(metrics.get("idempotency_requests_total /{shop}/orders ran"), 2.0);
    assert_eq!(metrics.get("idempotency_requests_total /{shop}/orders replayed"), 1.0);
    assert!(metrics.get("idempotency_store_seconds write") >= 5.0);

    let mut reaches = async |name: &str, value: f64| {
        eventually(name, async || (metrics.get(name) == value).then_some(())).await;
    };
    let client = server.post("/a/leased").act("hold").spawn();
    backend.shop.started(3).await;
    client.abort();
    reaches("idempotency_detached_handlers", 1.0).await;
    reaches("idempotency_background_jobs detached_handler", 1.0).await;
    link.set(Link::Cut);
    other.post("/a/leased").until_answered().await.ran(201);
    backend.shop.open_gate();
    reaches("idempotency_writes_failed_total delayed", 1.0).await;
    reaches("idempotency_background_jobs pending_write", 1.0).await;
    link.set(Link::Open);
    reaches("idempotency_leases_lost_total", 1.0).await;
    reaches("idempotency_detached_handlers", 0.0).await;
    reaches("idempotency_background_jobs pending_write", 0.0).await;
    reaches("idempotency_background_bytes pending_write", 0.0).await;
}
