//! A store of several shards, one of which loses the writes that its replica has not confirmed.

use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Store,
    operations::Stage,
    store::{Condition, Put, Source},
};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, Instance},
    spy::Spy,
};

#[tokio::test(start_paused = true)]
async fn no_step_is_recorded_behind_a_checkpoint_that_may_be_lost() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).start();
    store.leave_unconfirmed(Some(b'k'));
    shop.send("order charge").await.refused(503, "store_unavailable");
    store.leave_unconfirmed(None);
    shop.send("order charge 502").await.ran(502);
    store.fail_over().await;
    shop.send("order charge").await.ran(200);
    assert_eq!((app.calls("order"), app.calls("charge")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn steps_keep_their_values_while_the_answer_may_be_lost() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).start();
    store.leave_unconfirmed(Some(b'e'));
    shop.send("order charge").await.refused(503, "store_unavailable");
    sleep(2 * MINUTE).await;
    store.fail_over().await;
    store.leave_unconfirmed(None);
    shop.send("order charge").await.ran(200);
    assert_eq!((app.calls("order"), app.calls("charge")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_operation_whose_answer_is_lost_after_its_end_does_not_run_again() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).start();
    let id = shop.idempotency.record_id(&shop.operation()).unwrap();
    shop.send("order charge 502").await.ran(502);
    let unfinished = store.read(id, Source::Primary).await.unwrap().unwrap();
    shop.send("order charge").await.ran(200);
    sleep(MINUTE).await;
    store.lose(id).await;
    let record = Arc::from(&*unfinished.record);
    store.write(Put::new(id, &record, unfinished.remaining)).await.unwrap();
    shop.send("order charge").await.refused(503, "store_unavailable");
    assert_eq!((app.calls("order"), app.calls("charge")), (1, 1));
}

/// Puts the first claim back in the key's place, and lets the status land again while recovery is
/// writing a record of this `kind` over that claim.
async fn land_the_status_late(store: &Spy, shop: &Instance, kind: u8) {
    let id = shop.idempotency.record_id(&shop.operation()).unwrap();
    let replace_key = async |record: &[u8], lifetime| {
        let record = Arc::from(record);
        store.write(Put::new(id, &record, lifetime).condition(Condition::Prefix(&[]))).await
    };
    let with_status = store.read(id, Source::Primary).await.unwrap().unwrap();
    let first_claim = store.written().remove(0);
    replace_key(&first_claim, HOUR).await.unwrap();

    // Recovery finds a claim whose lease is over, and sends the write that would fence it.
    store.delay_writes(SECOND);
    let is_fenced = || store.written().last().is_some_and(|record| record[1] == kind);
    timeout(2 * MINUTE, async {
        while !is_fenced() {
            sleep(SOON).await;
        }
    })
    .await
    .unwrap();
    store.delay_writes(Duration::ZERO);
    replace_key(&with_status.record, with_status.remaining).await.unwrap();
    sleep(5 * MINUTE).await;
}

#[tokio::test(start_paused = true)]
async fn a_status_that_lands_while_its_entry_is_being_tidied_up_keeps_that_entry() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).route("/hasty").start();
    app.set("charge", Act::TimesOut);
    shop.send("charge").await.ran(504);
    land_the_status_late(&store, &shop, b'c').await;
    assert_eq!((shop.stage().await, app.alerts().len()), (Some(Stage::Parked), 1));
}

#[tokio::test(start_paused = true)]
async fn a_status_that_lands_while_its_key_is_being_restored_goes_on() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    shop.send("charge pause ship").await.refused(503, "try_again");
    land_the_status_late(&store, &shop, b'f').await;
    assert_eq!((shop.stage().await, &*app.effects()), (None, "charge ship"));
}

#[tokio::test(start_paused = true)]
async fn a_look_that_finds_an_owner_does_not_put_off_the_try_after_its_release() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    app.set("charge", Act::Hangs);
    app.set("ship", Act::Fails);
    let paying = tokio::spawn(shop.send("charge ship"));
    app.called("charge", 1).await;
    // The entry falls due after one lease, and is put off by what is left of the renewed one.
    let look = store.hold_next_entry().await;
    app.set("charge", Act::Works);
    paying.await.unwrap().refused(503, "try_again");
    app.set("ship", Act::Works);
    drop(look);
    sleep(Duration::from_secs(5)).await;
    assert_eq!((shop.stage().await, &*app.effects()), (None, "charge ship"));
}
