//! Operations whose clients never come back.

use std::time::Duration;

use axum::{body::Bytes, http::Response};
use futures_util::future::join_all;
use idem_runtime::{Idempotency, KeyState, Keyring, MemoryStore, Operation, Refusal, store::Entry};
use idem_tests::{AllUnfinished, Link, eventually};
use metrics_util::debugging::DebuggingRecorder;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::app::{App, call};
use crate::{
    engine::{
        operations::{Metrics, operation},
        scripted::{DOWN, REJECTED, Scripted},
    },
    harness::{Backend, Logs},
};

const MINUTE: Duration = Duration::from_secs(60);
/// The step `b` fails, and the saga asks for a minute's pause.
const PAUSING: &[(&str, &str)] = &[("x-fail", "b"), ("x-pause", "60000")];

on_every_store! {
    one_of_many_instances_recovers_each_operation,
    unfinished_operations_are_listed_until_they_end,
}

on_remote_stores!(an_operation_whose_owner_fell_silent_is_recovered);

async fn nothing_is_unfinished(idempotency: &Idempotency) {
    let is_done = async || idempotency.unfinished().await.ok().filter(Vec::is_empty);
    eventually("nothing is unfinished", is_done).await;
}

/// An instance that has the saga, and makes no try without a client.
async fn only_serving(app: &App, idempotency: Idempotency) -> Idempotency {
    let idempotency = app.recovering(idempotency, &[]);
    idempotency.drain().await;
    idempotency
}

async fn one_of_many_instances_recovers_each_operation(backend: Backend) {
    let app = App::with_saga();
    let sealing = async || backend.idempotency().await.encryption(Keyring::new([1; 32]));
    let server = app.serve(only_serving(&app, sealing().await).await).await;
    let orders = || (0..20).map(|key| server.post("/orders").key(key).with("x-fail", "b"));
    join_all(orders().map(async |order| {
        let has_failed =
            async || (order.clone().await.json()["error"] == "idempotency_try_again").then_some(());
        eventually("its step has failed", has_failed).await;
    }))
    .await;

    let workers = join_all([sealing(), sealing(), sealing()]).await;
    let workers = workers.into_iter().map(|worker| app.recovering(worker, &[]));
    nothing_is_unfinished(&workers.collect::<Vec<_>>()[0]).await;
    assert_eq!(["a", "b", "c"].map(|step| app.keys(step).len()), [20, 40, 20]);
    for late_retry in orders() {
        let reply = late_retry.await;
        assert!(reply.is_replay() && reply.json()[0].as_str().unwrap().starts_with('a'));
    }
}

async fn an_operation_whose_owner_fell_silent_is_recovered(backend: Backend) {
    let (app, (idempotency, link)) = (App::with_saga(), backend.behind_proxy().await);
    let worker = app.recovering(backend.idempotency().await, &[]);
    let server = app.serve(only_serving(&app, idempotency).await).await;
    let silent = server.post("/leased").with("x-hold", "b").spawn();
    app.has_run("a b").await;
    link.set(Link::Cut);
    nothing_is_unfinished(&worker).await;
    link.set(Link::Open);
    app.open_gate();
    silent.await.unwrap().refused(503, "store_unavailable");
    assert_eq!(server.post("/leased").until_answered().await.json(), json!(["a1", "b3", "c4"]));
    assert_eq!(app.ran(), "a b b c");
}

async fn unfinished_operations_are_listed_until_they_end(backend: Backend) {
    let (app, admin) = (App::default(), backend.idempotency().await);
    let server = app.serve(backend.idempotency().await).await;
    server.post("/orders").key("finished").await.ran(200);
    server.post("/orders").key("declined").with("x-fail", "b").status(402).await.ran(402);
    sleep(Duration::from_millis(5)).await;
    server.post("/orders").with("x-fail", "b").await.ran(502);
    sleep(Duration::from_millis(5)).await;
    server.post("/optional").keyless().with("x-panic", "c").send().await.unwrap_err();
    sleep(Duration::from_millis(5)).await;
    let running = server.post("/patient").with("x-hold", "a").spawn();
    app.has_run("a b c a b a b a b c a").await;

    let listed = admin.unfinished().await.unwrap();
    let seen: Vec<_> =
        listed.iter().map(|it| (it.summary.route.as_str(), it.summary.state)).collect();
    let expected = [
        // Its step that gave the 402 may have had an effect.
        ("POST /orders", KeyState::Parked),
        ("POST /orders", KeyState::Released),
        ("POST /optional", KeyState::Crashed),
        ("POST /patient", KeyState::Running),
    ];
    assert_eq!(seen, expected);
    assert!(admin.clone().namespace("other").unfinished().await.unwrap().is_empty());

    let keyless = Operation::with_id(listed[2].summary.id);
    assert_eq!(admin.inspect(&keyless).await.unwrap().unwrap().steps, ["a", "b"]);
    assert_eq!(admin.forget(&keyless, KeyState::Crashed).await, Err(Refusal::Unfinished));
    let operator = admin.operator("ada", "settled by hand");
    for settled in [&listed[0], &listed[2]] {
        operator.close(settled.summary.seen, Response::new("")).await.unwrap();
    }
    server.post("/orders").await.ran(200);
    app.open_gate();
    running.await.unwrap().ran(200);
    assert!(admin.unfinished().await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn recovery_waits_for_its_time_and_outlives_a_short_ttl() {
    let app = App::with_saga();
    let idempotency = app.recovering(Idempotency::default(), &[]);
    let router = app.routes().layer(idempotency);
    let slow =
        call(&router, "/derived", &[("x-hold", "b"), ("x-fail", "b"), ("x-pause", "600000")]);
    let open = async {
        sleep(30 * MINUTE).await;
        app.open_gate();
    };
    tokio::join!(slow, open);
    sleep(9 * MINUTE).await;
    assert_eq!(app.ran(), "a b");
    sleep(2 * MINUTE).await;
    assert_eq!(app.ran(), "a b b c");
    // The answer has lasted only for the route's own window.
    assert_eq!(call(&router, "/derived", &[]).await.1, r#"["a5","b6","c7"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_first_step_that_never_finished_is_recovered_with_its_key() {
    let app = App::with_saga();
    let idempotency = app.recovering(Idempotency::default().fingerprint_secret([1; 32]), &[]);
    let router = app.routes().layer(idempotency);
    assert_eq!(call(&router, "/orders", &[("x-fail", "a")]).await.0, 503);
    sleep(2 * MINUTE).await;
    assert_eq!(app.ran(), "a a b c");
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a2","b3","c4"]"#);
    assert_eq!(app.keys("a")[0], app.keys("a")[1]);
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_and_only_the_saga_can_serve_a_late_retry() {
    for fault in ["x-fail", "x-panic"] {
        let (app, store, logs) = (App::with_saga(), MemoryStore::new(), Logs::capture());
        let idempotency = app.recovering(Idempotency::new(store.clone()), &[(fault, "b")]);
        let (router, start) = (app.routes().layer(idempotency.clone()), Instant::now());
        call(&router, "/orders", &[("x-fail", "b")]).await;
        // The tries come near 1, 3, 7, 15 and 31 seconds, each give or take a quarter.
        for (tries, millis) in (0..).zip([700, 2_000, 4_500, 10_000, 21_000, 45_000]) {
            sleep_until(start + Duration::from_millis(millis)).await;
            assert_eq!(app.keys("b").len(), 1 + tries, "{fault} {millis}");
        }
        assert_eq!(idempotency.unfinished().await.unwrap()[0].summary.recoveries, 5);
        logs.have(&["WARN", "a saga's try has failed"]);

        let ran = app.ran();
        let without_saga = app.without_saga().routes().layer(Idempotency::new(store));
        assert_eq!((call(&without_saga, "/orders", &[]).await.0, app.ran()), (500, ran));
        assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b8","c9"]"#);
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_and_the_log_show_what_is_left_unfinished() {
    let (logs, recorder) = (Logs::capture(), DebuggingRecorder::new());
    let mut metrics = Metrics::of(&recorder);
    let _installed = metrics::set_default_local_recorder(&recorder);
    let app = App::with_saga();
    let idempotency = app.recovering(Idempotency::default().namespace("shop"), &[]);
    for (app, path) in [(app.without_saga(), "/leased"), (app, "/orders")] {
        call(&app.routes().layer(idempotency.clone()), path, PAUSING).await;
    }
    // An age is read off the wall clock, which cannot be paused.
    std::thread::sleep(Duration::from_millis(20));
    sleep(MINUTE / 4).await;
    assert_eq!(metrics.get("idempotency_unfinished_operations shop"), 2.0);
    assert!(metrics.get("idempotency_oldest_unfinished_seconds shop") >= 0.019);
    logs.have(&["WARN", "a saga's try has failed", r#"step="b""#]);
    sleep(MINUTE).await;
    assert_eq!(metrics.get("idempotency_recoveries_total order finished"), 1.0);
}

#[tokio::test]
async fn steps_on_a_store_without_an_index_are_refused() {
    let (logs, app, (store, idempotency)) = (Logs::capture(), App::default(), Scripted::new());
    store.hide_index();
    let router = app.routes().layer(idempotency);
    assert_eq!((call(&router, "/orders", &[]).await.0, &*app.ran()), (500, ""));
    logs.have(&["ERROR", "`Store::index`"]);
}

#[tokio::test(start_paused = true)]
async fn a_stale_read_takes_no_operation_off_the_list() {
    let (app, (store, idempotency)) = (App::with_saga(), Scripted::new());
    let router = app.routes().layer(app.recovering(idempotency, &[]));
    call(&router, "/orders", PAUSING).await;
    store.answer_reads_with(Entry::new(Bytes::from_static(b"\x01a an older answer"), MINUTE));
    sleep(2 * MINUTE).await;
    store.heal();
    sleep(MINUTE).await;
    assert_eq!(app.ran(), "a b b c");
}

#[tokio::test(start_paused = true)]
async fn a_late_retry_does_not_make_a_failed_recovery_final() {
    let app = App::with_saga();
    let router = app.routes().layer(app.recovering(Idempotency::default(), &[("x-fail", "b")]));
    let crashing = router.clone();
    let crash = async move { call(&crashing, "/keeping", &[("x-panic", "b")]).await };
    tokio::spawn(crash).await.unwrap_err();
    sleep(2 * MINUTE).await;
    assert_eq!(call(&router, "/keeping", &[("x-fail", "b")]).await.0, 503);
    sleep(10 * MINUTE).await;
    assert_eq!(call(&router, "/keeping", &[]).await.0, 200);
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_key_outlasts_its_ttl_and_its_time_parked() {
    let idempotency = Idempotency::default();
    call(&App::default().routes().layer(idempotency.clone()), "/brief", &[("x-fail", "b")]).await;
    let found = idempotency.inspect(&operation("/brief")).await.unwrap().unwrap();
    assert!(found.expires_in > Duration::from_hours(2 * 3 + 90 * 24), "{found:?}");
}

#[tokio::test(start_paused = true)]
async fn the_wait_after_a_crash_counts_from_the_owners_last_write() {
    let (app, (store, idempotency)) = (App::with_saga(), Scripted::new());
    let _worker = app.recovering(store.healthy(), &[]);
    let router = app.routes().layer(only_serving(&app, idempotency).await);
    tokio::spawn(async move { call(&router, "/orders", &[("x-hold", "b")]).await });
    app.has_run("a b").await;
    store.on_writes(|_| DOWN);
    sleep(Duration::from_secs(29)).await;
    assert_eq!(app.ran(), "a b");
    // Its pause is over by the time that its lease is.
    sleep(Duration::from_millis(2_200)).await;
    assert_eq!(app.ran(), "a b b c");
}

#[tokio::test(start_paused = true)]
async fn no_step_runs_until_the_key_says_that_it_has_begun() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency.clone());
    store.on_next(b'O', [REJECTED]);
    assert_eq!((call(&router, "/orders", &[]).await.0, &*app.ran()), (503, ""));
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b2","c3"]"#);
    assert!(idempotency.unfinished().await.unwrap().is_empty());
}

/// Its tries without a client wait for the gate in the step `a`.
fn repeating_a(app: &App, idempotency: Idempotency) -> Idempotency {
    app.recovering(idempotency, &[("x-hold", "a")])
}

#[tokio::test(start_paused = true)]
async fn recovery_has_the_downstream_keys_of_a_request_with_a_derived_key() {
    let app = App::with_saga();
    let router = app.routes().layer(repeating_a(&app, Idempotency::default()));
    call(&router, "/derived", &[("x-fail", "a")]).await;
    sleep(2 * MINUTE).await;
    assert_eq!(app.keys("a")[0], app.keys("a")[1]);
}

#[tokio::test(start_paused = true)]
async fn a_recovery_that_falls_silent_holds_the_key_for_the_routes_lease() {
    let (app, (store, idempotency)) = (App::with_saga(), Scripted::new());
    let router = app.routes().layer(repeating_a(&app, idempotency));
    call(&router, "/leased", &[("x-fail", "a")]).await;
    sleep(2 * MINUTE).await;
    let state = async || store.healthy().unfinished().await.unwrap()[0].summary.state;
    assert_eq!(state().await, KeyState::Running);
    store.on_writes(|_| DOWN);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(state().await, KeyState::Crashed);
}

#[tokio::test(start_paused = true)]
async fn a_late_recovery_does_not_bring_back_an_operation_that_has_finished_and_expired() {
    let (app, (store, idempotency)) = (App::with_saga(), Scripted::new());
    let router = app.routes().layer(repeating_a(&app, idempotency));
    call(&router, "/brief", &[("x-fail", "a")]).await;
    sleep(2 * MINUTE).await;
    store.on_writes(|_| DOWN);
    let other = app.recovering(store.healthy(), &[]);
    sleep(2 * MINUTE).await;
    assert_eq!(app.ran(), "a a a b c");
    store.heal();
    sleep(Duration::from_secs(10)).await;
    assert_eq!(other.inspect(&operation("/brief")).await, Ok(None));
}
