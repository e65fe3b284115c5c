//! Background work keeps up, and one kind of it never waits for another.

use std::time::Duration;

use idem_runtime::{
    Idempotency, MemoryStore,
    operations::{Filter, Stage},
};
use tokio::time::sleep;

use super::{
    MINUTE, SECOND, SOON,
    app::{Act, App, Instance},
};

/// Each of these sales is followed by its saga's `then`.
async fn sell(shop: &Instance, route: &str, users: std::ops::Range<usize>, pause: Duration) {
    for user in users {
        shop.send_as(&user.to_string(), route, "charge continue").await.ran(202);
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }
}

async fn count(shop: &Instance, stage: Stage) -> u64 {
    let counts = shop.idempotency.overview().await.unwrap().counts;
    counts.iter().filter(|it| it.stage == stage).map(|it| it.count).sum()
}

#[tokio::test(start_paused = true)]
async fn two_hundred_receipts_a_second_go_out_as_they_come() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).then("receipt").undo("refund").start();
    app.set("receipt", Act::Takes(SECOND / 2));
    sell(&shop, "/orders", 0..1000, SECOND / 200).await;
    assert_eq!(app.calls("receipt"), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_refund_and_an_operators_undo_do_not_wait_for_receipts() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).then("receipt").undo("refund").start();
    app.set("receipt", Act::FailsAfter(10 * SECOND));
    shop.send("charge pause ship").await.refused(503, "try_again");
    sell(&shop, "/orders", 0..856, Duration::ZERO).await;
    shop.send_as("bob", "/all", "charge 409").await.ran(409);
    shop.send_as("bob", "/orders", "charge 409").await.ran(409);
    shop.undo().await;
    sleep(SOON).await;
    assert_eq!((app.calls("receipt"), app.calls("refund")), (256, 3));
}

#[tokio::test(start_paused = true)]
async fn a_receipt_that_waits_for_its_turn_is_in_the_store_and_does_not_use_up_its_deadline() {
    let app = App::default();
    let shop = app.instance(Idempotency::default().max_background_tries(4)).then("receipt").start();
    app.set("receipt", Act::Takes(SECOND));
    sell(&shop, "/timely", 0..100, Duration::ZERO).await;
    sleep(SOON).await;
    let listed = shop.idempotency.list(&Filter::default().limit(100)).await.unwrap().operations;
    assert_eq!(listed.iter().filter(|it| it.next_try_in.is_some()).count(), 96);
    sleep(26 * SECOND).await;
    assert_eq!(
        (app.calls("receipt"), shop.idempotency.overview().await.unwrap().counts),
        (100, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_recovery_that_waits_for_its_turn_uses_up_its_deadline_only_with_a_call_in_doubt() {
    for (plan, undone) in [("order stumble ship", 0), ("order charge ship", 15)] {
        let app = App::default();
        let idempotency = Idempotency::default().max_background_tries(1).settle_time(SOON);
        let shop = app.instance(idempotency).undo("refund").start();
        app.set("charge", Act::TimesOut);
        app.set("ship", Act::Takes(SECOND * 9 / 10));
        for user in 0..20 {
            shop.send_as(&user.to_string(), "/timely", plan).await.refused(503, "try_again");
        }
        app.set("charge", Act::Works);
        sleep(MINUTE).await;
        assert_eq!((app.calls("ship"), app.calls("refund")), (20 - undone, undone), "{plan}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_an_outage_leaves_is_finished_at_four_hundred_a_second_and_none_is_undone() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).undo("refund").start();
    app.set("charge", Act::Fails);
    for user in 0..2000 {
        shop.send_as(&user.to_string(), "/patient", "charge").await.refused(503, "try_again");
    }
    app.set("charge", Act::Takes(3 * SOON));
    sleep(SECOND + 2000 * SECOND / 400).await;
    assert_eq!((app.calls("charge"), count(&shop, Stage::Forward).await), (4000, 0));
    assert_eq!((count(&shop, Stage::Undoing).await, app.calls("refund")), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn an_idle_instance_without_the_saga_leaves_its_backlog_alone() {
    // In the second case, each receipt keeps its turn for longer than the other instance would wait for a sign of life.
    for (receipts, takes) in [(600, SECOND), (6, 2 * MINUTE)] {
        let (app, store) = (App::default(), MemoryStore::new());
        let _idle = app.instance(Idempotency::new(store.clone())).start();
        let shop =
            app.instance(Idempotency::new(store).max_background_tries(2)).then("receipt").start();
        app.set("receipt", Act::Takes(takes));
        sell(&shop, "/timely", 0..receipts, Duration::ZERO).await;
        sleep(takes * receipts as u32 / 2 + 5 * SECOND).await;
        assert_eq!((app.calls("receipt"), app.alerts().len()), (receipts, 0));
        assert_eq!(shop.idempotency.overview().await.unwrap().counts, []);
    }
}

#[tokio::test(start_paused = true)]
async fn an_alert_goes_to_the_service_that_has_the_saga_or_the_route() {
    let (store, [with_saga, with_route, neither]) =
        (MemoryStore::new(), [(); 3].map(|()| App::default()));
    let sagas = with_saga.instance(Idempotency::new(store.clone())).then("502").start();
    let routes = with_route.instance(Idempotency::new(store.clone())).start();
    let _other = neither.instance(Idempotency::new(store)).start();
    sleep(MINUTE).await;
    sell(&sagas, "/timely", 0..100, SOON).await;
    for user in 0..100 {
        routes.send_as(&user.to_string(), "/hasty", "charge 502").await.ran(502);
        sleep(SOON).await;
    }
    sleep(5 * MINUTE).await;
    let sagas_and_others = |app: App| {
        let sagas = app.alerts().iter().filter(|it| it.summary.has_saga).count();
        (sagas, app.alerts().len() - sagas)
    };
    assert_eq!(
        [with_saga, with_route, neither].map(sagas_and_others),
        [(100, 0), (0, 100), (0, 0)]
    );
}
