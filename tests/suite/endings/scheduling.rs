//! What is due is found and done in time, by an instance that has the code for it.

use idem_runtime::{
    Failure, Idempotency, MemoryStore, Outcome, Saga, Steps, StoreError,
    operations::{MendError, Stage},
};
use metrics_util::debugging::DebuggingRecorder;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    DAY, MINUTE, SECOND, SOON,
    app::{Act, App},
    faulty::{Faulty, unreachable},
    sagas::{Booking, Order, Plans},
};
use crate::{engine::operations::Metrics, harness::Logs};

#[tokio::test(start_paused = true)]
async fn an_operation_is_parked_at_its_deadline_although_a_later_one_was_left_first() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).route("/timely").start();
    app.set("charge", Act::Takes(3 * SECOND));
    let first = tokio::spawn(shop.send("charge 502"));
    sleep(2 * SECOND).await;
    shop.send_as("bob", "/timely", "order 502").await.ran(502);
    first.await.unwrap().ran(502);
    sleep(2 * SECOND + SOON).await;
    assert_eq!((shop.stage().await, app.alerts().len()), (Some(Stage::Parked), 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_instance_at_once_parks_what_has_passed_its_deadline() {
    let (app, store) = (App::default(), MemoryStore::new());
    let start = || app.instance(Idempotency::new(store.clone())).route("/hasty").start();
    start().send("charge 502").await.ran(502);
    sleep(MINUTE).await;
    let shop = start();
    assert_eq!(shop.stage().await, Some(Stage::Forward));
    sleep(SECOND).await;
    assert_eq!(shop.stage().await, Some(Stage::Parked));
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_started_on_an_empty_store_soon_finds_a_new_route() {
    let (app, store) = (App::default(), MemoryStore::new());
    let setup = || app.instance(Idempotency::new(store.clone())).route("/hasty");
    let worker = setup().saga().start();
    sleep(SECOND).await;
    setup().start().send("charge 502").await.ran(502);
    sleep(MINUTE).await;
    assert_eq!(worker.stage().await, Some(Stage::Parked));
}

#[tokio::test(start_paused = true)]
async fn a_route_whose_name_the_store_has_lost_is_listed_again() {
    let store = Faulty::default();
    let shop = App::default().instance(store.idempotency()).start();
    for route in ["/all", "/orders"] {
        shop.send_as("ada", route, "charge 502").await.ran(502);
    }
    store.lose_last_index_entry().await;
    assert_eq!(shop.idempotency.routes().await.unwrap(), ["POST /all"]);
    sleep(MINUTE).await;
    assert_eq!(shop.idempotency.routes().await.unwrap(), ["POST /all", "POST /orders"]);
}

/// It ships an order, and then waits for a delivery that never comes.
#[derive(Serialize, Deserialize)]
struct Heir(f64);

impl Saga for Heir {
    const NAME: &'static str = "heir";
    const TAKES_OVER: &'static [&'static str] = &["POST /orders"];
    type State = App;
    type Answer = ();

    async fn run(&self, app: &App, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        app.each_word(steps, "order ship").await?;
        steps.wait("delivered", DAY, async || Ok::<Option<()>, Failure>(None)).await?;
        Ok(Outcome::Waiting(()))
    }

    async fn undo(&self, _: &App, _: &mut Steps) -> Result<(), Failure> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_saga_that_takes_a_route_over_goes_on_with_all_of_its_operations_at_once() {
    let (app, store) = (App::default(), MemoryStore::new());
    let before = app.instance(Idempotency::new(store.clone())).start();
    for user in 0..300 {
        before.send_as(&user.to_string(), "/orders", "order 502").await.ran(502);
    }
    drop(before);
    let _after = Idempotency::new(store).saga::<Heir>(app.clone());
    sleep(3 * SECOND).await;
    assert_eq!((app.calls("order"), app.calls("ship")), (300, 300));
}

#[tokio::test(start_paused = true)]
async fn the_gauges_follow_the_operations_and_count_those_that_wait_apart() {
    let recorder = DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let app = App::default();
    let shop =
        app.instance(Idempotency::default().namespace("shop").saga::<Heir>(app.clone())).start();
    let gauges = async || {
        sleep(MINUTE).await;
        let mut metrics = Metrics::of(&recorder);
        ["unfinished", "waiting"]
            .map(|it| metrics.get(&format!("idempotency_{it}_operations shop")))
    };
    shop.send_as("ada", "/success", "order 502").await.ran(502);
    assert_eq!(gauges().await, [1.0, 0.0]);
    shop.send("order 502").await.ran(502);
    assert_eq!(gauges().await, [1.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_without_a_saga_does_not_keep_its_try_from_one_that_has_it() {
    let (app, store) = (App::default(), MemoryStore::new());
    let setup = || app.instance(Idempotency::new(store.clone()));
    setup().saga().start().send("order pause ship").await.refused(503, "try_again");
    let _without = setup().start();
    sleep(MINUTE + 5 * SECOND).await;
    let _with = setup().saga().start();
    sleep(SECOND).await;
    assert_eq!(app.effects(), "order ship");
}

#[tokio::test(start_paused = true)]
async fn an_instance_without_a_saga_does_not_claim_its_backlog_over_and_over() {
    let (app, store, logs) = (App::default(), Faulty::default(), Logs::capture());
    let with_saga = || app.instance(Idempotency::new(store.memory.clone())).saga().start();
    let before = with_saga();
    for user in 0..25 {
        let reply = before.send_as(&user.to_string(), "/orders", "order pause ship").await;
        reply.refused(503, "try_again");
        sleep(SOON).await;
    }
    drop(before);

    // Its first claims run out before it could get through the backlog.
    store.faults().load_delay = Some(SECOND / 2);
    let _without = app.instance(store.idempotency().max_background_tries(1)).start();
    let steps_in = async {
        while !logs.text().contains("waits for a saga that this instance lacks") {
            sleep(SECOND).await;
        }
    };
    timeout(5 * MINUTE, steps_in).await.unwrap();
    sleep(16 * SECOND).await;
    let _after = with_saga();
    sleep(SECOND).await;
    assert_eq!(app.calls("ship"), 25);
}

#[tokio::test(start_paused = true)]
async fn an_instance_without_the_hooks_leaves_their_calls_to_one_that_has_them() {
    // The calls are due again after a minute, and an instance without hooks steps in after an hour.
    for absence in [MINUTE + 5 * SECOND, 95 * MINUTE] {
        let (app, store) = (App::default(), MemoryStore::new());
        let plain = || Idempotency::new(store.clone()).keep_parked_for(DAY);
        let (heard, ends) = std::sync::mpsc::channel();
        let with_hooks = |result: Result<(), &'static str>| {
            let heard = heard.clone();
            let hooked = plain().on_ended(move |_| {
                heard.send(()).unwrap();
                std::future::ready(result)
            });
            app.instance(hooked).then("502").start()
        };
        app.set("alert", Act::Fails);
        let shop = with_hooks(Err("down"));
        shop.send("charge").await.ran(200);
        shop.send_as("bob", "/hasty", "charge continue").await.ran(202);
        sleep(3 * SECOND).await;
        assert_eq!((app.alerts().len(), ends.try_iter().count()), (1, 1));
        drop(shop);

        let _without = plain().saga::<Order>(Plans::default()).saga::<Booking>(Plans::default());
        sleep(absence - 3 * SECOND).await;
        let _shop = with_hooks(Ok(()));
        sleep(SECOND).await;
        assert_eq!((app.alerts().len(), ends.try_iter().count()), (2, 1), "{absence:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_uses_up_a_deadline_and_a_busy_store_does_not() {
    let busy: fn() -> StoreError = || StoreError::Busy("no connection is free".into());
    for (error, effects) in [(busy, "order ship"), (unreachable, "order refund")] {
        let (app, store) = (App::default(), Faulty::default());
        let shop = app.instance(store.idempotency()).route("/timely").undo("refund").start();
        shop.send("order stumble ship").await.refused(503, "try_again");
        store.faults().error = Some(error);
        sleep(MINUTE).await;
        store.faults().error = None;
        sleep(MINUTE).await;
        assert_eq!(app.effects(), effects);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_goes_through_a_single_turn_without_pauses() {
    let app = App::default();
    let shop = app.instance(Idempotency::default().max_background_tries(1)).saga().start();
    for user in 0..200 {
        shop.send_as(&user.to_string(), "/orders", "order pause ship").await;
    }
    sleep(MINUTE + SECOND).await;
    assert_eq!(app.calls("ship"), 200);
}

#[tokio::test(start_paused = true)]
async fn a_verb_for_many_gives_up_on_a_store_that_stays_down() {
    let store = Faulty::default();
    let shop = App::default().instance(store.idempotency()).saga().start();
    shop.send("order pause ship").await.refused(503, "try_again");
    let seen = shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.seen;
    store.faults().error = Some(unreachable);
    let operator = shop.idempotency.operator("grace", "Out of stock.");
    let outcomes = timeout(MINUTE, operator.many([seen]).undo()).await.unwrap().unwrap();
    assert!(matches!(outcomes[..], [(_, Err(MendError::Store(_)))]), "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_short_history_is_erased_in_time_and_its_key_still_gets_new_provider_keys() {
    for (plan, status, effects) in [("charge", 200, "charge"), ("charge 409", 409, "charge refund")]
    {
        let app = App::default();
        let setup = app.instance(Idempotency::default().keep_history_for(MINUTE));
        let shop = setup.route("/brief").undo("refund").start();
        let has_history =
            async || shop.idempotency.history(&shop.operation()).await.unwrap().is_some();
        shop.send(plan).await.ran(status);
        sleep(MINUTE / 2).await;
        assert!(has_history().await, "{plan}");
        sleep(MINUTE).await;
        assert!(!has_history().await, "{plan}");
        shop.send("charge").await.ran(200);
        assert_eq!(app.effects(), format!("{effects} charge"));
    }
}
