//! A store of several shards, one of which loses the writes that its replica has not confirmed.

use std::sync::Arc;

use idem_runtime::{
    Store,
    store::{Put, Source},
};
use tokio::time::sleep;

use super::{MINUTE, app::App, spy::Spy};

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
    store.leave_unconfirmed(Some(b'a'));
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
