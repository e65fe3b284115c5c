//! An operator's verbs, at moments that take a paused clock to reach.

use idem_runtime::{
    Idempotency, KeyState,
    operations::{MendError, Stage},
};
use tokio::time::sleep;

use super::{
    MINUTE, SECOND,
    app::{Act, App},
};
use crate::engine::scripted::{DENIED, Scripted};

#[tokio::test(start_paused = true)]
async fn an_undo_that_has_begun_is_not_begun_again() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).undo("refund").start();
    app.set("refund", Act::Fails);
    shop.send("charge 409").await.ran(409);
    sleep(MINUTE).await;
    let undoing = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap();
    assert_eq!(undoing.summary.stage, Stage::Undoing);
    let refused = shop.idempotency.operator("grace", "Again.").undo(undoing.summary.seen).await;
    assert!(matches!(refused, Err(MendError::Invalid(why)) if why.contains("Resume it")));
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_seemed_to_have_crashed_changes_the_operation_by_leaving_it() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let shop = app.instance(idempotency).start();
    app.set("charge", Act::Hangs);
    let cut_off = tokio::spawn(shop.send("charge 502"));
    sleep(SECOND).await;
    store.on_writes(|_| DENIED);
    sleep(MINUTE).await;
    let crashed = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap();
    assert_eq!(crashed.summary.state, KeyState::Crashed);

    store.heal();
    app.set("charge", Act::Works);
    cut_off.await.unwrap().ran(502);
    let resumed =
        shop.idempotency.operator("grace", "It crashed.").resume(crashed.summary.seen).await;
    assert_eq!(resumed, Err(MendError::Changed));
}
