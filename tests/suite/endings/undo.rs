//! A saga's `undo`: when it runs, what the client gets, and that nothing goes forward after it.

use axum::{Router, extract::State, response::Response, routing::post};
use futures_util::future::poll_immediate;
use idem_runtime::{
    Idempotency, Keyring, MemoryStore, Steps, idempotent,
    operations::Stage,
    testing::{crash_at_each_point, pass_deadline},
};
use metrics_util::debugging::DebuggingRecorder;
use tokio::time::sleep;

use super::{
    HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, request, send},
};
use crate::{
    engine::operations::Metrics,
    harness::{Backend, Logs, User},
};

on_every_store! {
    the_client_gets_its_4xx_at_once_and_while_the_undo_runs,
    after_a_deadline_or_an_operators_undo_a_retry_gets_410,
    a_refusal_ends_in_one_refund_wherever_a_crash_falls,
    a_refusal_is_undone_after_its_client_has_hung_up,
}

const REFUND: &str = "+cancel charge?refund";

async fn the_client_gets_its_4xx_at_once_and_while_the_undo_runs(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).undo(REFUND).start();
    app.set("refund", Act::Hangs);
    let refusal = shop.send("+order charge 409").await.ran(409);
    shop.send("+order charge ship").await.replays(&refusal);
    app.called("refund", 1).await;
    shop.send("+order charge ship").await.replays(&refusal);
    app.set("refund", Act::Works);
    shop.settles().await;
    shop.send("+order charge ship").await.replays(&refusal);
    assert_eq!(app.effects(), "charge refund");
    app.has_rows(2).await;
}

async fn after_a_deadline_or_an_operators_undo_a_retry_gets_410(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await.settle_time(SOON)).undo(REFUND).start();
    for path in ["/timely", "/orders"] {
        // The charge has no value, so only its key can find it.
        app.set("charge", Act::TimesOut);
        app.set("refund", Act::Hangs);
        shop.send_as("ada", path, "charge ship").await.refused(503, "try_again");
        if path == "/orders" {
            shop.undo().await;
        }
        app.called("refund", 1).await;
        app.set("charge", Act::Works);
        shop.send_as("ada", path, "charge ship").await.refused(409, "in_progress");
        app.set("refund", Act::Works);
        shop.settles().await;
        shop.send_as("ada", path, "charge ship").await.refused(410, "undone");
        assert_eq!(app.take_effects(), "charge refund");
    }
}

async fn a_refusal_ends_in_one_refund_wherever_a_crash_falls(backend: Backend) {
    let (app, sealed) = (App::on(&backend).await, Keyring::new([1; 32]));
    let shop = app.instance(backend.idempotency().await.encryption(sealed)).undo(REFUND).start();
    let mut users = 0;
    let points = crash_at_each_point(async |crash| {
        users += 1;
        let order = request(&users.to_string(), "/orders", "+order charge 409");
        assert_eq!(crash.send(&shop.router, order).await.status(), 409, "{crash}");
        shop.settles().await;
        assert_eq!(app.take_effects(), "charge refund", "{crash}");
    });
    assert_eq!(points.await, 8);
    app.has_rows(2 * users).await;
}

async fn a_refusal_is_undone_after_its_client_has_hung_up(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).undo(REFUND).start();
    app.set("charge", Act::Hangs);
    let client = tokio::spawn(shop.send("+order charge 403"));
    app.called("charge", 1).await;
    client.abort();
    client.await.unwrap_err();
    app.set("charge", Act::Works);
    shop.settles().await;
    assert_eq!((shop.send("ship").await.status, &*app.effects()), (403, "charge refund"));
}

#[tokio::test(start_paused = true)]
async fn a_recovery_that_refuses_is_undone_and_one_that_fails_is_not() {
    let cases = [("charge stumble 402", 402, "charge refund"), ("charge ship", 200, "charge ship")];
    for (plan, status, effects) in cases {
        let app = App::default();
        let shop = app.instance(Idempotency::default()).undo(REFUND).start();
        app.set("ship", Act::Fails);
        shop.send(plan).await.refused(503, "try_again");
        sleep(HOUR).await;
        assert_eq!(shop.stage().await, (status == 200).then_some(Stage::Forward));
        app.set("ship", Act::Works);
        assert_eq!((shop.send(plan).await.status, &*app.effects()), (status, effects));
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_has_asked_for_a_pause_is_undone_at_the_deadline() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).undo(REFUND).start();
    shop.send("charge pause ship").await.refused(503, "try_again");
    pass_deadline(&shop.idempotency, &shop.operation()).await;
    assert_eq!((shop.send("charge ship").await.status, &*app.effects()), (410, "charge refund"));
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_returns_after_a_failed_step_is_tried_again_and_then_parked() {
    for (undo, is_mended) in [("refund", true), ("~refund", true), ("~refund", false)] {
        let app = App::default();
        let shop = app.instance(Idempotency::default()).undo(undo).start();
        app.set("refund", Act::Fails);
        let refusal = shop.send("charge 409").await.ran(409);
        sleep(MINUTE).await;
        assert_eq!(shop.stage().await, Some(Stage::Undoing), "{undo}");
        if is_mended {
            app.set("refund", Act::Works);
        }
        sleep(3 * HOUR).await;
        let expected =
            if is_mended { (None, "charge refund", 0) } else { (Some(Stage::Parked), "charge", 1) };
        assert_eq!((shop.stage().await, &*app.effects(), app.alerts().len()), expected, "{undo}");
        shop.send("charge 409").await.replays(&refusal);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_undo_backs_off_and_is_parked_at_its_own_deadline() {
    for fault in [Act::Fails, Act::Panics] {
        let (app, logs) = (App::default(), Logs::capture());
        let shop = app.instance(Idempotency::default()).undo("release refund").start();
        app.set("refund", fault);
        shop.send("charge 502").await.refused(503, "try_again");
        sleep(3 * HOUR - SECOND).await;
        app.called("refund", 1).await;
        // The pauses are near one, two, four and eight seconds.
        sleep(10 * SECOND).await;
        assert_eq!(app.calls("refund"), 4, "{fault:?}");
        sleep(3 * HOUR - MINUTE).await;
        shop.send("charge ship").await.refused(409, "in_progress");
        sleep(2 * MINUTE).await;
        shop.send("charge ship").await.refused(424, "parked");
        logs.have(&["ERROR", "parked", "its undo"]);

        let tries = app.calls("refund");
        sleep(2 * HOUR).await;
        assert_eq!((app.calls("refund"), app.calls("release"), app.alerts().len()), (tries, 1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_owner_goes_no_further_once_its_operation_is_undone() {
    let (app, store) = (App::default(), MemoryStore::new());
    let setup = || app.instance(Idempotency::new(store.clone())).route("/timely").undo(REFUND);
    let (frozen, other) = (setup().start(), setup().start());
    app.set("charge", Act::Hangs);
    let mut request = frozen.send("charge ship");
    while app.calls("charge") == 0 {
        assert!(poll_immediate(&mut request).await.is_none());
        tokio::task::yield_now().await;
    }
    sleep(4 * MINUTE).await;
    app.set("charge", Act::Works);
    request.await.refused(503, "store_unavailable");
    assert_eq!((other.send("charge ship").await.status, &*app.effects()), (410, "charge refund"));
}

#[tokio::test(start_paused = true)]
async fn steps_that_moved_to_a_task_stop_when_their_handler_is_dropped() {
    #[idempotent]
    async fn spawns(State(app): State<App>, _: User, steps: Steps) -> Response {
        tokio::spawn(app.follow(steps, "charge ship")).await.unwrap()
    }

    let app = App::default();
    let idempotency = Idempotency::default().detached_timeout(SECOND);
    let shop = app.instance(idempotency).start();
    let router = Router::new().route("/", post(spawns)).with_state(app.clone());
    app.set("charge", Act::Hangs);
    let router = router.layer(shop.idempotency.clone());
    let client = tokio::spawn(send(&router, request("ada", "/", "")));
    app.called("charge", 1).await;
    client.abort();
    sleep(SECOND + SOON).await;
    // The key is free by now, so another owner could have decided to undo.
    app.set("charge", Act::Works);
    sleep(SECOND).await;
    assert_eq!(app.effects(), "charge");
}

#[tokio::test(start_paused = true)]
async fn an_undo_is_counted() {
    let recorder = DebuggingRecorder::new();
    let mut metrics = Metrics::of(&recorder);
    let _installed = metrics::set_default_local_recorder(&recorder);
    let shop = App::default().instance(Idempotency::default()).undo("charge?refund").start();
    shop.send("charge 409").await.ran(409);
    shop.settles().await;
    assert_eq!(metrics.get("idempotency_undos_total order finished"), 1.0);
}
