//! How an owner that has steps keeps its key.

use std::time::Duration;

use axum::Router;
use idem_runtime::store::Write;
use tokio::{task::JoinHandle, time::sleep};

use super::app::{App, call};
use crate::engine::scripted::{DENIED, DOWN, Fault, Scripted};

const MINUTE: Duration = Duration::from_secs(60);

/// Sends a request, and returns once it waits for the gate in the step `b`.
async fn held(router: Router) -> JoinHandle<(u16, String)> {
    let request = tokio::spawn(async move { call(&router, "/orders", &[("x-hold", "b")]).await });
    sleep(Duration::from_secs(1)).await;
    request
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_lease_lapsed_goes_on_if_nobody_took_the_key() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let request = held(app.routes().layer(idempotency)).await;
    store.on_writes(|_| DOWN);
    sleep(MINUTE).await;
    store.heal();
    app.open_gate();
    assert_eq!(request.await.unwrap().1, r#"["a1","b2","c3"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_in_time_costs_one_write() {
    let (store, idempotency) = Scripted::new();
    held(App::default().routes().layer(idempotency)).await;
    let before = store.writes_of(0);
    sleep(MINUTE).await;
    assert_eq!(store.writes_of(0) - before, 6);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_lands_after_a_retry_has_read_the_operation_voids_its_takeover() {
    let (store, idempotency) = Scripted::new();
    held(App::default().routes().layer(idempotency)).await;
    store.on_writes(|_| Fault::Hold);
    sleep(MINUTE / 2 + Duration::from_millis(1)).await;
    let (other, app) = (Scripted::around(store.inner()), App::default());
    other.on_takeovers(Fault::Hold);
    let router = app.routes().layer(idem_runtime::Idempotency::new(other.clone()));
    let _retry = tokio::spawn(async move { call(&router, "/orders", &[]).await });
    sleep(Duration::from_millis(1)).await;
    assert!(store.deliver_held().await.contains(&Write::Done));
    assert_eq!(other.deliver_held().await, [Write::Missing]);
}

#[tokio::test(start_paused = true)]
async fn an_outcome_that_waits_past_the_lease_still_backs_off() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let request = held(app.routes().layer(idempotency)).await;
    store.on_writes(|_| DENIED);
    app.open_gate();
    assert_eq!(request.await.unwrap().0, 503);
    sleep(MINUTE).await;
    assert!(store.writes_of(0) < 100, "{}", store.writes_of(0));
}
