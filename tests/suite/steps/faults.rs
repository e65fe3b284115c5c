//! Steps when the store fails, or the key gets a new owner.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{Method, Request},
    routing::post,
};
use idem_runtime::{
    Idempotency, Keyring, MemoryStore, Operation, Scope, Steps, StoreError, idempotent,
    store::Write, testing::crash_at_each_point,
};
use idem_tests::{AllUnfinished, Link};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::app::{App, call};
use crate::{
    engine::scripted::{DOWN, Fault, REJECTED, Scripted, Sent},
    harness::{Backend, User},
};

on_remote_stores!(an_owner_that_was_cut_off_records_nothing_after_its_successor);

async fn an_owner_that_was_cut_off_records_nothing_after_its_successor(backend: Backend) {
    let (app, (idempotency, link)) = (App::default(), backend.behind_proxy().await);
    let (late, other) =
        (app.serve(idempotency).await, app.serve(backend.idempotency().await).await);
    let cut_off = late.post("/leased").with("x-hold", "b").spawn();
    app.has_run("a b").await;
    link.set(Link::Cut);
    other.post("/leased").with("x-fail", "b").until_answered().await.ran(502);
    link.set(Link::Open);
    app.open_gate();
    cut_off.await.unwrap().refused(503, "store_unavailable");
    assert_eq!(other.post("/leased").await.ran(200).body, r#"["a1","b4","c5"]"#);
}

fn is_checkpoint(sent: &Sent, value: &str) -> bool {
    sent.is(b'K') && sent.record.ends_with(format!("{value}\"").as_bytes())
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_cannot_be_written_stops_the_handler() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency);
    store.on_writes(|sent| if is_checkpoint(sent, "b2") { DOWN } else { Fault::None });
    assert_eq!((call(&router, "/orders", &[]).await.0, &*app.ran()), (503, "a b"));
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b3","c4"]"#);
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_stops_before_its_first_call_has_not_begun() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency.clone());
    store.on_next(b'O', [REJECTED]);
    assert_eq!((call(&router, "/orders", &[]).await.0, &*app.ran()), (503, ""));
    assert_eq!(idempotency.unfinished().await.unwrap(), []);
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b2","c3"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_whose_reply_was_lost_is_recognized_by_its_resend() {
    let (store, idempotency) = Scripted::new();
    let router = App::default().routes().layer(idempotency);
    store.on_next(b'K', [Fault::LoseReply]);
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b2","c3"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_lands_after_its_owner_has_left_does_not_count() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency);
    store.on_writes(|sent| if is_checkpoint(sent, "b2") { Fault::Hold } else { Fault::None });
    assert_eq!(call(&router, "/orders", &[]).await.0, 503);
    store.heal();
    assert_eq!(store.deliver_held().await, [Write::Missing]);
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b3","c4"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_first_write_that_has_landed_without_a_reply_leaves_the_key_free_and_nothing_unfinished()
{
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency.clone());
    store.on_writes(|sent| if sent.is(b'O') { Fault::LoseReply } else { Fault::None });
    assert_eq!((call(&router, "/orders", &[]).await.0, &*app.ran()), (503, ""));
    assert_eq!(idempotency.unfinished().await.unwrap(), []);
    store.heal();
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b2","c3"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_takeover_that_has_landed_without_a_reply_is_given_back() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency);
    call(&router, "/orders", &[("x-fail", "b")]).await;
    store.on_takeovers(Fault::LoseReply);
    assert_eq!(call(&router, "/orders", &[]).await.0, 503);
    store.heal();
    sleep(Duration::from_millis(100)).await;
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b3","c4"]"#);
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_has_lost_its_key_starts_no_further_step() {
    #[idempotent(lease = "1s")]
    async fn slow(State(app): State<App>, _: User, mut steps: Steps) -> Result<String, ()> {
        steps.run("a", async |key| Ok::<_, ()>(app.step("a", key))).await?;
        app.pass_gate().await;
        steps.run("late", async |key| Ok(app.step("late", key))).await
    }

    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let late =
        Router::new().route("/leased", post(slow)).with_state(app.clone()).layer(idempotency);
    let other = app.routes().layer(store.healthy());
    let take_over = async {
        app.has_run("a").await;
        store.on_claims(DOWN);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(call(&other, "/leased", &[]).await.0, 200);
        store.heal();
        app.open_gate();
    };
    assert_eq!(tokio::join!(call(&late, "/leased", &[]), take_over).0.0, 503);
    assert_eq!(app.ran(), "a b c");
}

#[tokio::test(start_paused = true)]
async fn a_late_owner_does_not_bring_back_an_operation_that_has_finished_and_expired() {
    // Its first write afterwards is a renewal, or else its release.
    for wakes_first in [false, true] {
        let (app, (store, idempotency)) = (App::default(), Scripted::new());
        let (late, other) = (app.routes().layer(idempotency), app.routes().layer(store.healthy()));
        let take_over = async {
            app.has_run("a b").await;
            store.on_writes(|_| DOWN);
            sleep(Duration::from_millis(30_500)).await;
            assert_eq!(call(&other, "/derived", &[]).await.1, r#"["a1","b3","c4"]"#);
            if wakes_first {
                app.open_gate();
            }
            sleep(Duration::from_secs(10)).await;
            store.heal();
            sleep(Duration::from_secs(3)).await;
            app.open_gate();
        };
        let (late, ()) = tokio::join!(call(&late, "/derived", &[("x-hold", "b")]), take_over);
        assert_eq!(late.0, 503);
        assert_eq!(call(&other, "/derived", &[]).await.1, r#"["a5","b6","c7"]"#);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_is_not_stored_is_withheld() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency);
    store.on_writes(|sent| if sent.record.starts_with(b"\x02e") { DOWN } else { Fault::None });
    assert_eq!(call(&router, "/orders", &[]).await.0, 503);
    store.heal();
    sleep(Duration::from_secs(10)).await;
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b2","c3"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_around_a_step_allows_another_try_unless_its_checkpoint_is_in_doubt() {
    #[idempotent]
    async fn impatient(State(app): State<App>, _: User, mut steps: Steps) -> Result<String, ()> {
        for pause in [1000, 0, 0] {
            let step = steps.run("a", async |key| {
                let value = app.step("a", key);
                sleep(Duration::from_millis(pause)).await;
                Ok(value)
            });
            if let Ok(value) = timeout(Duration::from_millis(100), step).await {
                return value;
            }
        }
        Err(())
    }

    for (fault, status) in [(Fault::None, 200), (Fault::Hold, 503)] {
        let (app, (store, idempotency)) = (App::default(), Scripted::new());
        let router = Router::new().route("/", post(impatient)).with_state(app.clone());
        store.on_writes(move |sent| if is_checkpoint(sent, "a2") { fault } else { Fault::None });
        assert_eq!(call(&router.layer(idempotency), "/", &[]).await.0, status);
        assert_eq!(app.ran(), "a a");
    }
}

fn request(key: &str) -> Request<()> {
    Request::post("/orders")
        .header("x-user", "ada")
        .header("idempotency-key", key)
        .body(())
        .unwrap()
}

#[tokio::test]
async fn the_test_helper_crashes_before_and_after_each_checkpoint() {
    let mut seen = Vec::new();
    let points = crash_at_each_point(async |crash| {
        let app = App::default();
        let response = crash.send(&app.routes().layer(Idempotency::default()), request("K")).await;
        assert_eq!(response.status(), 200);
        seen.push(format!("{crash}: {}", app.ran()));
    });
    assert_eq!(points.await, 6);
    let expected = [
        r#"a crash before "a" is recorded: a a b c"#,
        r#"a crash after "a" is recorded: a b c"#,
        r#"a crash before "b" is recorded: a b b c"#,
        r#"a crash after "b" is recorded: a b c"#,
        r#"a crash before "c" is recorded: a b c c"#,
        r#"a crash after "c" is recorded: a b c"#,
        "no crash: a b c",
    ];
    assert_eq!(seen, expected);
}

#[tokio::test]
#[should_panic = "reached no checkpoint"]
async fn the_test_helper_fails_if_it_crashed_nothing() {
    let router = App::default().routes().layer(Idempotency::default());
    crash_at_each_point(async |crash| drop(crash.send(&router, request("")).await)).await;
}

#[tokio::test]
#[should_panic = "was replayed"]
async fn the_test_helper_fails_if_a_round_reuses_a_finished_key() {
    let router = App::default().routes().layer(Idempotency::default());
    crash_at_each_point(async |crash| drop(crash.send(&router, request("K")).await)).await;
}

#[tokio::test(start_paused = true)]
async fn steps_last_for_as_long_as_a_stream_holds_their_key() {
    #[idempotent(ttl = "5m", stream = "1h")]
    async fn answer(State(app): State<App>, _: User, mut steps: Steps) -> Result<Body, ()> {
        steps.run("debit", async |key| Ok::<_, ()>(app.step("debit", key))).await?;
        Ok(Body::from_stream(futures_util::stream::once(crash_after_half_an_hour())))
    }

    async fn crash_after_half_an_hour() -> std::io::Result<String> {
        sleep(Duration::from_secs(30 * 60)).await;
        std::panic::resume_unwind(Box::new("told to"))
    }

    let app = App::default();
    let router = Router::new().route("/orders", post(answer)).with_state(app.clone());
    let router = router.layer(Idempotency::default());
    for _ in 0..2 {
        let response = router.clone().oneshot(request("K").map(Body::from)).await.unwrap();
        assert_eq!(response.status(), 200);
        axum::body::to_bytes(response.into_body(), 100).await.unwrap_err();
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(app.ran(), "debit");
}

#[tokio::test]
async fn steps_that_were_sealed_with_a_retired_key_do_not_run_again() {
    let (app, store) = (App::default(), MemoryStore::new());
    let router = |keys| app.routes().layer(Idempotency::new(store.clone()).encryption(keys));
    let (old, new) = ([1; 32], [2; 32]);
    call(&router(Keyring::new(old)), "/orders", &[("x-fail", "b")]).await;
    call(&router(Keyring::new(new).also_open(old)), "/orders", &[("x-fail", "b")]).await;
    assert_eq!(
        (call(&router(Keyring::new(new)), "/orders", &[]).await.0, &*app.ran()),
        (503, "a b b")
    );
    let both = router(Keyring::new(new).also_open(old));
    assert_eq!(call(&both, "/orders", &[]).await.1, r#"["a1","b4","c5"]"#);
}

#[tokio::test]
async fn retries_that_get_nowhere_do_not_overfill_the_store() {
    let (app, store) = (App::default(), MemoryStore::with_capacity(10_000));
    let router = app.routes().layer(Idempotency::new(store.clone()));
    for _ in 0..500 {
        call(&router, "/orders", &[("x-fail", "b")]).await;
    }
    assert!(store.used_bytes() <= 10_000, "{}", store.used_bytes());
    assert_eq!(app.keys("a").len(), 1);
}

#[tokio::test]
async fn forget_removes_a_key_only_after_it_has_erased_the_steps() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency.clone());
    call(&router, "/orders", &[]).await;
    let operation = Operation::request(Scope::user("ada"), Method::POST, "/orders", "K");
    let state = idempotency.inspect(&operation).await.unwrap().unwrap().state;
    store.on_writes(|_| Fault::Fail(|| StoreError::Rejected("no".into())));
    idempotency.forget(&operation, state).await.unwrap_err();
    assert_eq!(store.removals(), 0);
    store.heal();
    assert_eq!(idempotency.forget(&operation, state).await, Ok(true));
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a4","b5","c6"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_follows_progress_goes_on_in_a_store_that_takes_only_owners_writes() {
    let (store, idempotency) = Scripted::new();
    let router = App::default().routes().layer(idempotency);
    call(&router, "/orders", &[("x-fail", "b")]).await;
    let is_new = |sent: &Sent| sent.priority == idem_runtime::store::Priority::New;
    let full = Fault::Fail(|| StoreError::Full);
    store.on_writes(move |sent| if is_new(sent) { full } else { Fault::None });
    assert_eq!(call(&router, "/orders", &[]).await.1, r#"["a1","b3","c4"]"#);
}

#[tokio::test]
async fn the_fences_of_retries_do_not_count_towards_the_limit_on_steps() {
    let router = App::default().routes().layer(Idempotency::default());
    let names = |count| (0..count).map(|at| format!("s{at}")).collect::<Vec<_>>().join(" ");
    for count in (1..10).chain([10_000]) {
        let (names, last) = (names(count), format!("s{}", count - 1));
        let failing = [("x-steps", &*names), ("x-fail", &last)];
        assert_eq!(call(&router, "/orders", &failing).await.0, 502);
    }
    assert_eq!(call(&router, "/orders", &[("x-steps", &names(10_000))]).await.0, 200);
}
