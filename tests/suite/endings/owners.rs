//! An owner keeps its operation while it works, and learns how its last write has fared.

use std::time::Duration;

use axum::{Router, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, Steps, idempotent, operations::Stage, sqlite};
use tokio::time::sleep;

use super::{
    MINUTE, SECOND, SOON,
    app::{Act, App, request, send},
    faulty::{Faulty, unreachable},
};
use crate::harness::{Backend, Logs, User};

const LOST: &str = "the lease was lost";

#[tokio::test(start_paused = true)]
async fn short_steps_that_together_outlast_the_lease_each_run_once() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).saga().start();
    let plan = "a b c d e f g h i j k l";
    plan.split(' ').for_each(|step| app.set(step, Act::Takes(4 * SECOND)));
    shop.send(plan).await.ran(200);
    assert!(plan.split(' ').all(|step| app.calls(step) == 1));
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_overtakes_the_last_write_is_obeyed() {
    let (app, store) = (App::default(), Faulty::default());
    let shop = app.instance(store.idempotency()).undo("refund").start();
    store.faults().finish_delay = Some(2 * SOON);
    let client = tokio::spawn(shop.send("charge"));
    sleep(SOON).await;
    shop.undo().await;
    assert_ne!(client.await.unwrap().status, 200);
    shop.settles().await;
    assert_eq!(app.effects(), "charge refund");
    shop.send("charge").await.refused(410, "undone");
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_release_has_landed_without_a_reply_reports_no_lost_lease() {
    let (app, store, logs) = (App::default(), Faulty::default(), Logs::capture());
    let shop = app.instance(store.idempotency()).start();
    store.faults().lost_save_reply = Some(2 * SOON);
    let client = tokio::spawn(shop.send("charge 502"));
    sleep(SOON).await;
    // After this write, the store cannot tell that the release is sent for the second time.
    let seen = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.seen;
    shop.idempotency.operator("grace", "Sent by hand.").resolve(seen, "ship", &1.0).await.unwrap();
    client.await.unwrap().ran(502);
    sleep(MINUTE).await;
    assert!(!logs.text().contains(LOST), "{}", logs.text());
    shop.send("charge ship").await.ran(200);
    assert_eq!(app.effects(), "charge");
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_successor_has_come_and_gone_reports_its_lost_lease() {
    let (app, store, logs) = (App::default(), Faulty::default(), Logs::capture());
    let cut_off = app.instance(store.idempotency()).start();
    let other = app.instance(Idempotency::new(store.memory.clone())).start();
    store.faults().finish_delay = Some(2 * SOON);
    let _client = tokio::spawn(cut_off.send("charge"));
    sleep(SOON).await;
    store.faults().error = Some(unreachable);
    sleep(MINUTE).await;
    other.send("charge 502").await.ran(502);
    assert!(!logs.text().contains(LOST));
    store.faults().error = None;
    sleep(MINUTE).await;
    logs.have(&["ERROR", LOST]);
    assert_eq!(other.stage().await, Some(Stage::Forward));
}

on_stores!([sqlite: Sqlite] a_process_that_was_frozen_for_long_does_not_commit_its_step);

/// By then, the fence that a successor has put in the way of the commit may be gone.
async fn a_process_that_was_frozen_for_long_does_not_commit_its_step(backend: Backend) {
    #[idempotent(lease = "1s")]
    async fn freezes(_: User, mut steps: Steps) -> Result<(), StatusCode> {
        let write = async |tx: &mut sqlite::Tx| {
            sqlx::query("INSERT INTO entries VALUES (1)").execute(&mut **tx).await.unwrap();
            std::thread::sleep(Duration::from_millis(1500));
            Ok(())
        };
        steps.commit("order", write).await
    }

    let app = App::on(&backend).await;
    let idempotency = backend.idempotency().await.detached_timeout(SOON);
    let router = Router::new().route("/", post(freezes)).layer(idempotency);
    assert_eq!(send(&router, request("ada", "/", "")).await.status, 503);
    app.has_rows(0).await;
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_on_although_a_standby_lacks_its_operation_or_has_it_as_parked() {
    let (app, store) = (App::default(), Faulty::default());
    let shop = app.instance(store.idempotency()).route("/hasty").start();
    shop.send("charge 502").await.ran(502);
    store.faults().standby = Some(None);
    shop.send("charge ship 502").await.ran(502);

    sleep(MINUTE).await;
    store.freeze_standby(shop.idempotency.record_id(&shop.operation()).unwrap()).await;
    shop.send("charge ship").await.refused(424, "parked");
    let seen = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.seen;
    shop.idempotency.operator("grace", "It is back.").resume(seen).await.unwrap();
    shop.send("charge ship").await.ran(200);
    assert_eq!((app.calls("charge"), app.calls("ship")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_whose_operation_the_store_has_lost_is_refused_and_logged() {
    let (app, store, logs) = (App::default(), Faulty::default(), Logs::capture());
    let shop = app.instance(store.idempotency()).start();
    shop.send("charge 502").await.ran(502);
    store.faults().has_lost_operations = true;
    shop.send("charge").await.refused(503, "store_unavailable");
    logs.have(&["has lost the key's operation"]);
    assert_eq!(app.calls("charge"), 1);
}
