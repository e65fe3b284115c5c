//! How an owner that has steps keeps its key.

use std::{collections::HashSet, time::Duration};

use axum::Router;
use tokio::{task::JoinHandle, time::sleep};

use super::app::{App, call};
use crate::engine::scripted::{DENIED, DOWN, Scripted};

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

/// A takeover names the bytes that it saw, so it would succeed against a renewal that repeats them.
#[tokio::test(start_paused = true)]
async fn no_two_renewals_of_a_retry_write_the_same_bytes() {
    let (store, idempotency) = Scripted::new();
    let router = App::default().routes().layer(idempotency);
    call(&router, "/orders", &[("x-fail", "b")]).await;
    held(router).await;
    sleep(MINUTE).await;
    let running = store.sent(b'r');
    let distinct: HashSet<_> = running.iter().map(|sent| &sent.record).collect();
    assert!(running.len() > 6);
    assert_eq!(distinct.len(), running.len());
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
