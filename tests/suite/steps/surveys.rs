//! How often the index is looked at, and what that costs.

use std::time::Duration;

use axum::Router;
use tokio::time::sleep;

use super::app::{App, call};
use crate::{engine::scripted::Scripted, harness::Logs};

const SECOND: Duration = Duration::from_secs(1);

/// Leaves an operation on `path` unfinished, on an instance that recovers only `/orders`.
async fn abandon(app: &App, path: &str, after: Duration) -> (Scripted, Router) {
    let (store, idempotency) = Scripted::new();
    let router = app.routes().layer(app.recovering(idempotency, "/orders", after));
    assert_eq!(call(&router, path, &[("x-fail", "b")]).await.0, 502);
    (store, router)
}

#[tokio::test(start_paused = true)]
async fn recovery_is_late_by_a_quarter_of_its_wait_at_most() {
    let app = App::default();
    let _instance = abandon(&app, "/orders", 4 * SECOND).await;
    sleep(5 * SECOND + SECOND / 10).await;
    assert_eq!(app.ran(), "a b undo");
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_is_not_due_costs_no_read() {
    let (store, _router) = abandon(&App::default(), "/orders", 3600 * SECOND).await;
    let before = store.reads();
    sleep(3000 * SECOND).await;
    assert_eq!(store.reads(), before);
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_of_an_operation_that_is_due_is_not_sent_again() {
    let (store, _router) = abandon(&App::default(), "/orders", SECOND / 10).await;
    store.delay_reads(SECOND);
    let before = store.reads();
    sleep(SECOND).await;
    assert_eq!(store.reads(), before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_route_without_a_recovery_function_is_logged_once() {
    let logs = Logs::capture();
    let _instance = abandon(&App::default(), "/leased", SECOND).await;
    sleep(5 * SECOND).await;
    assert_eq!(logs.text().matches("has no recovery function").count(), 1);
}
