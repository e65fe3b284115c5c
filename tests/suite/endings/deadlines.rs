//! The deadline, parked operations, and what becomes of a key after its operation.

use idem_runtime::{Idempotency, KeyState, MemoryStore, Refusal, operations::Stage};
use idem_tests::{AllUnfinished, eventually};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tokio::time::{Instant, sleep};

use super::{
    DAY, HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, VALUE},
    spy::Spy,
};
use crate::harness::{Backend, Logs};

on_every_store! {
    a_deadline_of_a_second_parks_an_operation_that_is_no_saga,
    a_key_that_has_expired_or_was_forgotten_gets_new_provider_keys,
    an_unfinished_operation_outlasts_its_ttl,
}

async fn a_deadline_of_a_second_parks_an_operation_that_is_no_saga(backend: Backend) {
    let (app, logs) = (App::on(&backend).await, Logs::capture());
    let setup = app.instance(backend.idempotency().await).route("/hasty");
    let shop = setup.start();
    app.set("charge", Act::TimesOut);
    shop.send("charge +paid").await;
    app.called("alert", 1).await;
    app.set("charge", Act::Works);
    let other = app.instance(backend.idempotency().await).route("/hasty").start();
    other.send("charge +paid").await.refused(424, "parked");
    assert_eq!((&*app.effects(), app.calls("paid")), ("charge", 0));
    assert_eq!(other.stage().await, Some(Stage::Parked));
    logs.have(&["ERROR", "parked", "POST /hasty", "deadline"]);
}

async fn a_key_that_has_expired_or_was_forgotten_gets_new_provider_keys(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).start();
    for _ in 0..2 {
        shop.send("charge").await.ran(200);
        let state = shop.idempotency.inspect(&shop.operation()).await.unwrap().unwrap().state;
        assert_eq!(shop.idempotency.forget(&shop.operation(), state).await, Ok(true));
    }
    assert_eq!(app.take_effects(), "charge charge");

    let runs =
        async || Some(shop.send_as("ada", "/brief", "charge").await).filter(|it| !it.is_replay());
    for _ in 0..3 {
        eventually("the key has expired", runs).await.ran(200);
    }
    assert_eq!(app.effects(), "charge charge charge");
}

async fn an_unfinished_operation_outlasts_its_ttl(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).route("/brief").start();
    shop.send("+order charge 502").await.ran(502);
    let age =
        async || shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.age;
    eventually("`ttl` has passed", async || (age().await > SECOND + SOON).then_some(())).await;
    let forgotten = shop.idempotency.forget(&shop.operation(), KeyState::Released).await;
    assert_eq!(forgotten, Err(Refusal::Unfinished));
    shop.send("+order charge").await.ran(200);
    assert_eq!((app.calls("order"), app.calls("charge")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_comes_before_the_provider_forgets_a_key() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).undo("charge?refund").start();
    app.set("charge", Act::TimesOut);
    shop.send("order charge").await.refused(503, "try_again");
    sleep(3 * HOUR - SECOND).await;
    assert_eq!(shop.stage().await, Some(Stage::Forward));
    let tries = app.calls("charge");
    assert!((18..27).contains(&tries), "the pause doubles up to a quarter of an hour: {tries}");
    sleep(2 * SECOND).await;
    let tries = app.calls("charge");
    app.set("charge", Act::Works);
    sleep(5 * HOUR).await;
    shop.send("order charge").await.refused(410, "undone");
    assert_eq!((app.calls("charge"), &*app.effects()), (tries, "order charge refund"));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_counts_from_the_first_step_and_stops_a_running_handler() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/hasty").start();
    shop.send("502").await.ran(502);
    sleep(MINUTE).await;
    app.set("charge", Act::Hangs);
    let slow = tokio::spawn(shop.send("charge ship"));
    sleep(2 * SECOND).await;
    app.set("charge", Act::Works);
    slow.await.unwrap().refused(424, "parked");
    assert_eq!(app.effects(), "charge");
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_is_kept_without_a_saga() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/hasty").start();
    sleep(2 * SECOND).await;
    shop.send("charge 502").await.ran(502);
    sleep(SECOND + 2 * SOON).await;
    assert_eq!(shop.stage().await, Some(Stage::Parked));
}

#[tokio::test(start_paused = true)]
async fn a_step_that_never_returns_does_not_hold_its_operation_for_ever() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/timely").undo("charge?refund").start();
    app.set("charge", Act::Hangs);
    let patient_client = tokio::spawn(shop.send("charge ship"));
    sleep(4 * MINUTE).await;
    assert_eq!(app.effects(), "charge", "the call gets `detached_timeout` to come back");
    assert_eq!(shop.stage().await, Some(Stage::Forward));
    sleep(2 * MINUTE).await;
    assert_eq!((shop.stage().await, &*app.effects()), (Some(Stage::Undoing), "charge"));
    sleep(2 * MINUTE).await;
    assert_eq!((shop.stage().await, &*app.effects()), (None, "charge refund"));
    patient_client.await.unwrap().refused(409, "in_progress");
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_nothing_can_finish_is_parked_with_its_values() {
    for (is_saga, down_for) in [(false, 0), (false, 25), (false, 89 * 24), (true, 0), (true, 25)] {
        let (app, store, logs) = (App::default(), MemoryStore::new(), Logs::capture());
        let setup = || app.instance(Idempotency::new(store.clone()));
        let before = if is_saga { setup().undo("refund") } else { setup() };
        before.start().send("order charge 502").await;
        sleep(down_for * HOUR).await;

        // This deploy lacks the saga, whose `run` and `undo` each wait three hours for it. Each of
        // those, and the alert, is left for a minute to an instance that may have the saga.
        let (shop, case) = (setup().start(), format!("{is_saga} {down_for}"));
        let phases = u32::from(down_for == 0) + u32::from(is_saga);
        sleep(phases * 3 * HOUR + 5 * MINUTE).await;
        shop.send("order charge ship").await.refused(424, "parked");
        logs.have(&["ERROR", "parked", if is_saga { "saga order" } else { "POST /orders" }]);
        for listed in [shop.idempotency.unfinished().await.unwrap(), app.alerts()] {
            let [parked] = &listed[..] else { panic!("{case}: {listed:?}") };
            assert_eq!((parked.summary.state, parked.steps.len()), (KeyState::Parked, 2), "{case}");
            assert_eq!(parked.steps[1].json, Some(VALUE.to_string()));
        }
        assert_eq!(app.effects(), "order charge", "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_saga_whose_app_was_down_past_its_deadline_is_undone_and_goes_no_further() {
    for down_for in [25 * HOUR, 89 * DAY] {
        let (app, store) = (App::default(), MemoryStore::new());
        let start = || app.instance(Idempotency::new(store.clone())).undo("=charge refund").start();
        start().send("order charge stumble ship").await.refused(503, "try_again");
        sleep(down_for).await;
        let shop = start();
        sleep(MINUTE).await;
        shop.send("order charge ship").await.refused(410, "undone");
        assert_eq!(app.effects(), "order charge refund");
    }
}

#[tokio::test(start_paused = true)]
async fn a_parked_operation_is_counted_and_is_dropped_only_at_a_limit_that_the_app_has_set() {
    for kept_for in [None, Some(2 * HOUR)] {
        let (logs, recorder) = (Logs::capture(), DebuggingRecorder::new());
        let _installed = metrics::set_default_local_recorder(&recorder);
        let gauge = || {
            let all = recorder.snapshotter().snapshot().into_vec().into_iter();
            let mut ours = all.filter(|it| it.0.key().name() == "idempotency_parked_operations");
            ours.next().map(|it| it.3)
        };
        let (app, store) = (App::default(), MemoryStore::new());
        let start = || {
            let idempotency = Idempotency::new(store.clone());
            let idempotency = kept_for.into_iter().fold(idempotency, Idempotency::keep_parked_for);
            app.instance(idempotency).route("/hasty").start()
        };
        let shop = start();
        shop.send("charge 502").await.ran(502);
        sleep(MINUTE).await;
        drop(shop);
        sleep(kept_for.unwrap_or(90 * DAY) - 3 * MINUTE).await;

        let shop = start();
        sleep(MINUTE).await;
        assert_eq!(shop.stage().await, Some(Stage::Parked));
        assert_eq!(gauge(), Some(DebugValue::Gauge(1.0.into())));
        assert!(!logs.text().contains("dropped"));
        sleep(2 * MINUTE).await;
        if kept_for.is_some() {
            assert_eq!(shop.idempotency.unfinished().await.unwrap(), []);
            logs.have(&["ERROR", "dropped", "POST /hasty"]);
        } else {
            shop.send("charge").await.refused(424, "parked");
        }
        assert_eq!(app.alerts().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn on_parked_is_called_until_it_has_worked() {
    for fault in [Act::Fails, Act::Panics, Act::Hangs] {
        let app = App::default();
        let shop = app.instance(Idempotency::default()).route("/hasty").start();
        app.set("alert", fault);
        shop.send("charge 502").await.ran(502);
        sleep(10 * MINUTE).await;
        assert!((2..=11).contains(&app.calls("alert")), "{fault:?}: {}", app.calls("alert"));
        app.set("alert", Act::Works);
        sleep(2 * MINUTE).await;
        let calls = app.calls("alert");
        sleep(HOUR).await;
        assert_eq!(app.calls("alert"), calls, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_whose_log_is_damaged_is_parked_without_a_busy_loop() {
    for is_saga in [false, true] {
        let (app, store) = (App::default(), Spy::default());
        let setup = app.instance(store.idempotency()).route("/hasty");
        let shop = if is_saga { setup.undo("refund") } else { setup }.start();
        shop.send("charge 502").await;
        store.damage_checkpoints_with("4242.5");
        sleep(4 * HOUR).await;
        assert_eq!((shop.stage().await, app.alerts().len()), (Some(Stage::Parked), 1));
        assert_eq!(app.effects(), "charge");
    }
}

#[tokio::test(start_paused = true)]
async fn provider_keys_change_for_a_week_after_a_key_ends_but_not_when_the_store_is_lost() {
    let app = App::default();
    app.set("charge", Act::TimesOut);
    let lost = app.instance(Idempotency::default()).route("/brief").start();
    lost.send("charge").await.ran(504);
    drop(lost);
    let store = Spy::default();
    let start = || app.instance(store.idempotency()).route("/brief").start();
    let shop = start();
    app.set("charge", Act::Works);
    shop.send("charge").await.ran(200);
    assert_eq!((app.calls("charge"), &*app.effects()), (2, "charge"));
    let first = app.keys();
    drop(shop);
    sleep(7 * DAY - MINUTE).await;
    start().send("charge").await.ran(200);
    assert!(app.keys().len() == 2 && app.keys()[1] != first[0]);
}

#[tokio::test(start_paused = true)]
async fn a_request_just_after_ttl_gets_new_provider_keys_on_a_slow_store() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).route("/brief").start();
    store.delay_writes(2 * SOON);
    shop.send("charge").await.ran(200);
    let answered = Instant::now();
    shop.idempotency.drain().await;
    store.delay_writes(Default::default());
    tokio::time::sleep_until(answered + SECOND + SOON / 10).await;
    shop.send("charge").await.ran(200);
    assert_eq!(app.effects(), "charge charge");
}

#[tokio::test(start_paused = true)]
async fn a_missing_saga_is_logged_only_for_an_operation_that_needs_one() {
    let (app, store, logs) = (App::default(), Spy::default(), Logs::capture());
    let without_saga = app.instance(store.idempotency()).start();
    without_saga.send_as("bob", "/orders", "order 502").await.ran(502);
    sleep(HOUR).await;
    assert!(!logs.text().contains("this instance lacks"), "{}", logs.text());

    app.set("refund", Act::Fails);
    app.instance(store.idempotency()).undo("refund").start().send("charge 409").await.ran(409);
    sleep(HOUR).await;
    assert_eq!(without_saga.stage().await, Some(Stage::Undoing));
    logs.have(&["WARN", "this instance lacks", "saga order"]);
}

#[tokio::test(start_paused = true)]
async fn step_values_and_a_sagas_own_go_no_later_than_their_key() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).route("/brief").saga().start();
    shop.send("order charge").await.ran(200);
    sleep(SECOND).await;
    for value in ["4242.5", "order charge"] {
        assert!(store.has_seen(value));
        assert!(!store.holds(value).await);
    }
}
