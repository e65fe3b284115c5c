//! Deploys that change an unfinished operation's code or its secrets.

use idem_runtime::{Idempotency, KeyState, Keyring, MemoryStore, Refusal, operations::Stage};
use idem_tests::eventually;
use tokio::time::sleep;

use super::{
    HOUR, MINUTE,
    app::{Act, App},
};
use crate::harness::{Backend, Logs};

on_every_store! {
    a_renamed_step_keeps_its_value_and_its_key,
    a_changed_type_is_logged_without_its_value_and_cannot_be_forgotten,
    a_retry_goes_on_after_a_recovery_has_failed,
}

async fn a_renamed_step_keeps_its_value_and_its_key(backend: Backend) {
    let (app, logs) = (App::on(&backend).await, Logs::capture());
    let shop = app.instance(backend.idempotency().await).start();
    let deploys = [
        ("charge 502", "charge>pay pay"),
        ("charge 502", "charge>bill bill>pay pay"),
        ("pay>charge charge 502", "pay>charge charge>pay pay"),
    ];
    for (before, deployed) in deploys {
        for (act, calls) in [(Act::Works, 0), (Act::TimesOut, 1)] {
            let user = format!("{deployed} {act:?}");
            app.set("charge", act);
            shop.send_as(&user, "/orders", before).await;
            shop.send_as(&user, "/orders", deployed).await.ran(200);
            assert_eq!((app.calls("pay"), &*app.take_effects()), (calls, "charge"), "{user}");
        }
    }
    assert!(!logs.text().contains("ERROR"), "{}", logs.text());

    app.set("charge", Act::Works);
    shop.send("charge 502").await.ran(502);
    shop.send("pay").await.refused(500, "misconfigured");
    assert_eq!((app.calls("pay"), &*app.effects()), (0, "charge"));
    logs.have(&["ERROR", r#""pay""#, r#""charge""#, "Steps::renamed"]);
    shop.send("charge>pay pay").await.ran(200);
    assert_eq!(app.effects(), "charge");
}

async fn a_changed_type_is_logged_without_its_value_and_cannot_be_forgotten(backend: Backend) {
    let (app, logs) = (App::on(&backend).await, Logs::capture());
    let shop = app.instance(backend.idempotency().await).start();
    shop.send("+order 502").await.ran(502);
    shop.send("\"order ship").await.refused(500, "misconfigured");
    logs.have(&["ERROR", r#""order""#, "invalid type, expected a string"]);
    assert!(!logs.text().contains("4242.5"));

    let refusal = shop.idempotency.forget(&shop.operation(), KeyState::Released).await.unwrap_err();
    assert!(refusal == Refusal::Unfinished && refusal.to_string().contains("operator"));
    shop.send("+order ship").await.ran(200);
    assert_eq!((app.calls("order"), &*app.effects()), (1, "ship"));
}

async fn a_retry_goes_on_after_a_recovery_has_failed(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).saga().start();
    app.set("quote", Act::Fails);
    shop.send("quote +order charge").await.refused(503, "try_again");
    let has_tried = async || {
        shop.idempotency
            .examine(&shop.operation())
            .await
            .unwrap()
            .filter(|it| it.summary.recoveries > 0)
    };
    eventually("recovery has had a try", has_tried).await;
    app.set("quote", Act::Works);
    let retry = async || Some(shop.send("quote +order charge").await).filter(|it| it.status != 409);
    assert_eq!(eventually("the key is free", retry).await.status, 200);
    assert_eq!(app.effects(), "quote charge");
}

#[tokio::test(start_paused = true)]
async fn rolling_back_a_deploy_that_cannot_read_a_value_mends_the_operation() {
    let (app, store) = (App::default(), MemoryStore::new());
    let deploy = |plan| app.instance(Idempotency::new(store.clone())).run(plan).start();
    deploy("order 502").send("").await.refused(503, "try_again");
    let bad = deploy("\"order ship");
    sleep(2 * HOUR).await;
    assert_eq!(bad.stage().await, Some(Stage::Forward));
    drop(bad);
    let good = deploy("=order ship");
    sleep(20 * MINUTE).await;
    assert_eq!((good.stage().await, &*app.effects()), (None, "order ship"));
}

#[tokio::test(start_paused = true)]
async fn an_undo_goes_on_under_a_new_encryption_key_and_a_new_secret() {
    let (app, store, [old, new]) = (App::default(), MemoryStore::new(), [[1; 32], [2; 32]]);
    let deploy = |idempotency| app.instance(idempotency).undo("charge?refund").start();
    let plain = || Idempotency::new(store.clone());
    app.set("refund", Act::Fails);
    let before = deploy(plain().encryption(Keyring::new(old)).fingerprint_secret(old));
    let refusal = before.send("charge 409").await.ran(409);
    app.called("refund", 1).await;
    drop(before);

    app.set("refund", Act::Works);
    let both = plain().encryption(Keyring::new(new).also_open(old));
    let after = deploy(both.fingerprint_secret(new).also_match_fingerprint_secret(old));
    after.settles().await;
    after.send("charge ship").await.replays(&refusal);
    assert_eq!(app.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn an_operation_whose_encryption_key_was_dropped_too_soon_is_reported() {
    let (app, store, logs) = (App::default(), MemoryStore::new(), Logs::capture());
    let sealed = |key| Idempotency::new(store.clone()).encryption(Keyring::new([key; 32]));
    app.instance(sealed(1)).saga().start().send("charge 502").await.refused(503, "try_again");
    let shop = app.instance(sealed(2)).saga().start();
    sleep(2 * HOUR).await;
    shop.send("charge ship").await.refused(503, "store_unavailable");
    logs.have(&["ERROR", "saga order", "also_open"]);
    assert!(logs.text().matches("also_open").count() <= 3);
}

#[tokio::test(start_paused = true)]
async fn resolving_a_new_name_does_not_replace_a_recorded_value() {
    let shop = App::default().instance(Idempotency::default()).start();
    shop.send("charge 502").await.ran(502);
    let seen = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.seen;
    shop.idempotency
        .operator("grace", "A mistake.")
        .resolve(seen, "pay", "no number")
        .await
        .unwrap();
    shop.send("charge>pay pay").await.ran(200);
}

#[tokio::test(start_paused = true)]
async fn an_operation_is_listed_under_its_new_route_alone() {
    let shop = App::default().instance(Idempotency::default()).start();
    shop.send("charge 502").await.ran(502);
    shop.send_as("ada", "/moved", "charge ship 502").await.ran(502);
    let counts = shop.idempotency.overview().await.unwrap().counts;
    assert_eq!(counts.iter().map(|it| &*it.route).collect::<Vec<_>>(), ["POST /moved"]);
}
