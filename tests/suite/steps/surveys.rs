//! How often the index is looked at, and what that costs.

use std::time::Duration;

use axum::Router;
use tokio::time::sleep;

use super::app::{App, call};
use crate::{engine::scripted::Scripted, harness::Logs};

const SECOND: Duration = Duration::from_secs(1);

/// Leaves a saga that has failed, and has asked for `pause` if that is given.
async fn abandon(app: &App, pause: Option<Duration>) -> (Scripted, Router) {
    let (store, idempotency) = Scripted::new();
    let router = app.routes().layer(app.recovering(idempotency, &[]));
    let pause = pause.map(|pause| pause.as_millis().to_string());
    let mut headers = vec![("x-fail", "b")];
    headers.extend(pause.as_deref().map(|pause| ("x-pause", pause)));
    assert_eq!(call(&router, "/orders", &headers).await.0, 503);
    (store, router)
}

#[tokio::test(start_paused = true)]
async fn recovery_is_late_by_a_quarter_of_its_wait_at_most() {
    for pause in [None, Some(4 * SECOND)] {
        let app = App::with_saga();
        let _instance = abandon(&app, pause).await;
        sleep(pause.unwrap_or(SECOND) * 5 / 4 + SECOND / 10).await;
        assert_eq!(app.ran(), "a b b c", "{pause:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_is_not_due_costs_no_read() {
    let (store, _router) = abandon(&App::with_saga(), Some(3600 * SECOND)).await;
    let before = store.reads();
    sleep(3000 * SECOND).await;
    assert_eq!(store.reads(), before);
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_of_an_operation_that_is_due_is_not_sent_again() {
    let (store, _router) = abandon(&App::with_saga(), Some(2 * SECOND)).await;
    store.delay_reads(5 * SECOND / 2);
    let before = store.reads();
    sleep(4 * SECOND + SECOND / 4).await;
    assert_eq!(store.reads(), before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_saga_that_an_instance_lacks_is_logged_once() {
    let logs = Logs::capture();
    let (store, _) = abandon(&App::with_saga(), None).await;
    let without_saga = App::default().routes().layer(store.healthy());
    assert_eq!(call(&without_saga, "/leased", &[]).await.0, 200);
    sleep(600 * SECOND).await;
    assert_eq!(logs.text().matches("a saga that this instance lacks").count(), 1);
}
