//! `Continue`: work that goes on after the response.

use axum::{Router, routing::post};
use idem_runtime::{
    Continue, Idempotency, Keyring, idempotent, operations::Stage, testing::crash_at_each_point,
};
use tokio::time::sleep;

use super::{
    HOUR, MINUTE, SECOND,
    app::{Act, App, request, send},
};
use crate::harness::{Backend, Logs, User};

on_every_store! {
    the_response_goes_first_and_is_replayed_throughout,
    the_rest_is_done_once_wherever_a_crash_falls,
}

async fn the_response_goes_first_and_is_replayed_throughout(backend: Backend) {
    let app = App::on(&backend).await;
    let setup = app.instance(backend.idempotency().await);
    let shop = setup.recover(HOUR, "=order receipt +sent 204").start();
    app.set("receipt", Act::Hangs);
    let accepted = shop.send("+order continue").await.ran(202);
    shop.send("+order ship").await.replays(&accepted);
    app.called("receipt", 1).await;
    shop.send("+order ship").await.replays(&accepted);
    assert_eq!(shop.stage().await, Some(Stage::Continuing));
    app.set("receipt", Act::Works);
    shop.settles().await;
    shop.send("+order ship").await.replays(&accepted);
    assert_eq!(app.effects(), "receipt");
    app.has_rows(2).await;
}

async fn the_rest_is_done_once_wherever_a_crash_falls(backend: Backend) {
    let (app, sealed) = (App::on(&backend).await, Keyring::new([1; 32]));
    let setup = app.instance(backend.idempotency().await.encryption(sealed));
    let (shop, mut users) = (setup.recover(HOUR, "=order receipt +sent").start(), 0);
    let points = crash_at_each_point(async |crash| {
        users += 1;
        let order = request(&users.to_string(), "/orders", "+order continue");
        assert_eq!(crash.send(&shop.router, order).await.status(), 202, "{crash}");
        shop.settles().await;
        assert_eq!(app.take_effects(), "receipt", "{crash}");
    });
    assert_eq!(points.await, 6);
    app.has_rows(2 * users).await;
}

#[tokio::test(start_paused = true)]
async fn it_is_never_undone_by_itself_and_is_parked_at_the_deadline() {
    let parked = Some(Stage::Parked);
    let cases = [(Some("502"), parked), (Some("429"), parked), (Some("409"), None), (None, parked)];
    for (recovery, stage) in cases {
        let app = App::default();
        let setup = app.instance(Idempotency::default()).route("/hasty").undo("refund");
        let shop = recovery.into_iter().fold(setup, |it, plan| it.recover(SECOND, plan)).start();
        let accepted = shop.send("charge continue").await.ran(202);
        sleep(MINUTE).await;
        assert_eq!((shop.stage().await, &*app.effects()), (stage, "charge"), "{recovery:?}");
        assert_eq!(app.alerts().len(), stage.iter().len());
        shop.send("charge ship").await.replays(&accepted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_webhook_may_be_acknowledged_before_any_step() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/hook").recover(MINUTE, "book").start();
    app.set("book", Act::Fails);
    let accepted = shop.send("continue").await.ran(202);
    sleep(SECOND).await;
    app.set("book", Act::Works);
    sleep(2 * MINUTE).await;
    shop.send("continue").await.replays(&accepted);
    assert_eq!((app.calls("book"), shop.stage().await), (2, None));
}

#[tokio::test]
async fn continue_without_steps_is_refused_and_names_its_fix() {
    #[idempotent]
    async fn plain(_: User) -> (Continue, &'static str) {
        (Continue, "accepted")
    }

    let logs = Logs::capture();
    let router = Router::new().route("/", post(plain)).layer(Idempotency::default());
    send(&router, request("ada", "/", "")).await.refused(500, "misconfigured");
    logs.have(&["`Continue` leaves work", "take `Steps`"]);
}
