//! A saga's `then`: work that goes on after the response.

use idem_runtime::{
    Idempotency, Keyring, MemoryStore, operations::Stage, testing::crash_at_each_point,
};
use tokio::time::sleep;

use super::{
    MINUTE, SECOND,
    app::{Act, App, request},
};
use crate::harness::Backend;

on_every_store! {
    the_response_goes_first_and_is_replayed_throughout,
    the_rest_is_done_once_wherever_a_crash_falls,
}

async fn the_response_goes_first_and_is_replayed_throughout(backend: Backend) {
    let app = App::on(&backend).await;
    let setup = app.instance(backend.idempotency().await);
    let shop = setup.then("=order receipt +sent").start();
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
    let (shop, mut users) = (setup.then("=order receipt +sent").start(), 0);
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
    for (then, has_saga) in [("502", true), ("receipt", true), ("~receipt", true), ("502", false)] {
        let (app, store) = (App::default(), MemoryStore::new());
        let setup = || app.instance(Idempotency::new(store.clone())).route("/hasty");
        let mut shop = setup().then(then).undo("refund").start();
        app.set("receipt", Act::Fails);
        let accepted = shop.send("charge continue").await.ran(202);
        if !has_saga {
            shop = setup().start();
        }
        // An instance without the saga leaves the try, and then the alert, to others for a minute.
        sleep(if has_saga { MINUTE } else { 3 * MINUTE }).await;
        let ending = (shop.stage().await, app.effects(), app.alerts().len());
        assert_eq!(ending, (Some(Stage::Parked), "charge".into(), 1), "{then} {has_saga}");
        shop.send("charge ship").await.replays(&accepted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_webhook_may_be_acknowledged_before_any_step() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/hook").then("book").start();
    app.set("book", Act::Fails);
    let accepted = shop.send("continue").await.ran(202);
    sleep(SECOND / 2).await;
    app.set("book", Act::Works);
    sleep(2 * MINUTE).await;
    shop.send("continue").await.replays(&accepted);
    assert_eq!((app.calls("book"), shop.stage().await), (2, None));
}
