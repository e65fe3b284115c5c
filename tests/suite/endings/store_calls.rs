//! What an operation asks of its store, and what a lost record or a late write does to it.

use idem_runtime::operations::{Filter, Stage};
use tokio::time::sleep;

use super::{
    DAY, MINUTE, SECOND,
    app::{Act, App},
    spy::Spy,
};
use crate::harness::Logs;

#[tokio::test(start_paused = true)]
async fn three_steps_take_six_calls_and_a_replay_one() {
    for is_saga in [false, true] {
        let (app, store) = (App::default(), Spy::default());
        let setup = app.instance(store.idempotency());
        let shop = if is_saga { setup.saga() } else { setup }.start();
        let first = shop.send("order charge ship").await.ran(200);
        sleep(MINUTE).await;
        assert_eq!(store.take_calls(), "write begin append append append finish");
        shop.send("order charge ship").await.replays(&first);
        assert_eq!(store.take_calls(), "write");
    }
}

#[tokio::test(start_paused = true)]
async fn a_takeover_takes_three_calls_however_many_steps_there_are() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    app.set("ship", Act::Hangs);
    shop.send("a b c d e f pause ship").await.refused(503, "try_again");
    store.take_calls();
    sleep(MINUTE + SECOND).await;
    assert_eq!((app.calls("ship"), &*store.take_calls()), (1, "claim load save"));

    shop.send_as("bob", "/orders", "a b c d e f stumble ship").await.refused(503, "try_again");
    store.take_calls();
    let _retry = tokio::spawn(shop.send_as("bob", "/orders", ""));
    app.called("ship", 2).await;
    assert_eq!(store.take_calls(), "write load save");
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_changes_its_stage_while_the_lists_are_read_is_listed() {
    for moment in 0..12 {
        let (app, store) = (App::default(), Spy::default());
        let shop = app.instance(store.idempotency()).undo("refund").start();
        app.set("refund", Act::Hangs);
        shop.send("charge pause ship").await.refused(503, "try_again");
        store.spread_finds(SECOND / 100);
        let undo = async {
            sleep(SECOND / 200 + moment * SECOND / 100).await;
            shop.undo().await;
        };
        let filter = Filter::default();
        let (listed, ()) = tokio::join!(shop.idempotency.list(&filter), undo);
        assert_eq!(listed.unwrap().operations.len(), 1, "{moment}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_whose_answer_is_lost_after_its_end_does_not_run_again() {
    let (app, store, logs) = (App::default(), Spy::default(), Logs::capture());
    let shop = app.instance(store.idempotency()).start();
    shop.send("order charge").await.ran(200);
    store.lose(shop.idempotency.record_id(&shop.operation()).unwrap()).await;
    for _ in 0..2 {
        shop.send("order charge").await.refused(410, "response_not_stored");
        sleep(DAY / 3).await;
    }
    logs.have(&["ERROR", "has lost the answer"]);
    assert_eq!((app.calls("order"), app.calls("charge")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_saga_whose_key_is_lost_goes_on_to_its_end_and_its_answer() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    shop.send("charge pause ship").await.refused(503, "try_again");
    store.lose(shop.idempotency.record_id(&shop.operation()).unwrap()).await;
    sleep(2 * MINUTE).await;
    assert_eq!(shop.send("charge ship").await.status, 200);
    assert_eq!((app.calls("charge"), &*app.effects()), (1, "charge ship"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_writes_the_lost_key_of_a_parked_operation_again_however_late() {
    let (app, store, logs) = (App::default(), Spy::default(), Logs::capture());
    let start = || app.instance(store.idempotency()).route("/hasty").start();
    let shop = start();
    shop.send("charge 502").await.ran(502);
    sleep(MINUTE).await;
    store.lose(shop.idempotency.record_id(&shop.operation()).unwrap()).await;
    drop(shop);
    sleep(400 * DAY).await;
    let shop = start();
    let parked = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap();
    assert_eq!((parked.summary.stage, &*parked.steps[0].name), (Stage::Parked, "charge"));
    shop.send("charge").await.refused(409, "in_progress");
    shop.send("charge").await.refused(424, "parked");
    logs.have(&["ERROR", "has lost the key"]);
    assert_eq!(app.calls("charge"), 1);
}

#[tokio::test(start_paused = true)]
async fn late_copies_of_its_writes_change_nothing_about_an_operation() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).route("/hasty").start();
    shop.send("charge 502").await.ran(502);
    sleep(MINUTE).await;
    let parked = shop.idempotency.examine(&shop.operation()).await.unwrap();
    store.deliver_late_copies().await;
    assert_eq!(shop.idempotency.examine(&shop.operation()).await.unwrap(), parked);

    let operator = shop.idempotency.operator("grace", "Refunded by hand.");
    operator
        .close(parked.unwrap().summary.seen, axum::http::Response::new("closed"))
        .await
        .unwrap();
    store.deliver_late_copies().await;
    assert_eq!(shop.idempotency.overview().await.unwrap().counts, []);
    assert_eq!(
        (shop.send("charge").await.body, store.holds("4242.5").await),
        ("closed".into(), false)
    );
}
