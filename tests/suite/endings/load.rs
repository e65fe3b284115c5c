//! Recovery and undo among many operations, a full pool and a shutdown.

use std::io;

use axum::{Router, body::Body, http::Method, routing::post};
use futures_util::{future::join_all, stream};
use idem_runtime::{
    Idempotency, Operation, PostgresStore, Scope, idempotent,
    operations::{Filter, Stage},
};
use idem_tests::{AllUnfinished, eventually};
use metrics_util::debugging::DebuggingRecorder;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::{
    HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, Instance, request, send},
    on_sql_stores,
    spy::Spy,
};
use crate::{
    engine::operations::Metrics,
    harness::{Backend, Kind, User, pool},
};

on_sql_stores!(operations_end_in_each_way_through_a_pool_of_two);

async fn operations_end_in_each_way_through_a_pool_of_two(backend: Backend) {
    let app = App::on(&backend).await;
    let setup = app.instance(backend.idempotency().await).then("=order +paid");
    let shop = setup.undo("charge?refund +cancel").start();
    let endings = [("+paid", 200), ("409", 409), ("stumble +paid", 503), ("continue", 202)];
    let clients = endings.iter().cycle().take(40).enumerate().map(async |(user, (end, status))| {
        let plan = format!("+order charge {end}");
        let reply = shop.send_as(&user.to_string(), "/orders", &plan).await;
        if *status == 503 {
            reply.refused(503, "try_again")
        } else {
            reply.ran(*status)
        };
    });
    join_all(clients).await;
    shop.settles().await;
    assert_eq!((app.calls("charge"), app.calls("refund"), app.calls("paid")), (40, 10, 30));
    app.has_rows(80).await;
}

const PAUSING: &str = "order pause ship notify";

/// Each of them has its first try without a client in a minute.
async fn leave_unfinished(shop: &Instance, users: std::ops::Range<usize>) {
    for user in users {
        shop.send_as(&user.to_string(), "/orders", PAUSING).await.refused(503, "try_again");
    }
}

#[tokio::test(start_paused = true)]
async fn drain_starts_no_recovery_and_waits_for_those_that_run() {
    let app = App::default();
    let shop = app.instance(Idempotency::default().max_background_tries(16)).saga().start();
    app.set("ship", Act::Hangs);
    leave_unfinished(&shop, 0..320).await;
    sleep(2 * MINUTE).await;
    let release = async {
        sleep(MINUTE).await;
        app.set("ship", Act::Works);
    };
    let drain = async {
        shop.idempotency.drain().await;
        app.calls("notify")
    };
    assert_eq!(tokio::join!(drain, release).0, 16);
    sleep(2 * MINUTE).await;
    assert_eq!((app.calls("ship"), shop.idempotency.unfinished().await.unwrap().len()), (16, 304));
}

#[tokio::test(start_paused = true)]
async fn keys_that_cannot_be_read_hold_up_no_other() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    leave_unfinished(&shop, 0..300).await;
    for user in 0..300 {
        let it = Operation::request(Scope::user(user.to_string()), Method::POST, "/orders", "K");
        store.cut_off(shop.idempotency.record_id(&it).unwrap());
    }
    sleep(20 * SECOND).await;
    leave_unfinished(&shop, 300..320).await;
    sleep(3 * MINUTE).await;
    assert_eq!(app.calls("ship"), 20);
    let listed = shop.idempotency.list(&Filter::default().limit(5)).await.unwrap();
    assert_eq!(listed.operations.len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_answers_only_small_claims_has_its_backlog_worked_off() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).saga().start();
    store.fail_claims_of_more_than(4);
    leave_unfinished(&shop, 0..100).await;
    sleep(3 * MINUTE).await;
    assert_eq!(app.calls("ship"), 100);
}

#[tokio::test(start_paused = true)]
async fn a_store_whose_claims_outlast_the_store_timeout_has_its_backlog_worked_off() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency().store_timeout(SECOND)).saga().start();
    store.delay_claims(3 * SECOND);
    leave_unfinished(&shop, 0..100).await;
    sleep(2 * MINUTE).await;
    assert_eq!(app.calls("ship"), 100);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_cannot_be_read_holds_up_no_other() {
    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).route("/hasty").start();
    for user in 0..2 {
        shop.send_as(&user.to_string(), "/hasty", "order 502").await.ran(502);
        sleep(MINUTE).await;
        store.cut_off_last_queue();
    }
    let second = Operation::request(Scope::user("1"), Method::POST, "/hasty", "K");
    assert_eq!(
        shop.idempotency.examine(&second).await.unwrap().unwrap().summary.stage,
        Stage::Parked
    );
    assert_eq!(app.alerts().len(), 1, "the queue of alerts is cut off");
}

#[tokio::test(start_paused = true)]
async fn recoveries_that_hang_hold_up_no_other_saga_and_take_turns_by_when_they_fell_due() {
    let app = App::default();
    let shop = app.instance(Idempotency::default().max_background_tries(16)).saga().start();
    app.set("ship", Act::Hangs);
    leave_unfinished(&shop, 0..40).await;
    sleep(2 * MINUTE).await;
    shop.send_as("ada", "/all", "order pause other continue").await.refused(503, "try_again");
    sleep(MINUTE + 15 * SECOND).await;
    assert_eq!((app.calls("ship"), app.calls("other")), (16, 1));

    // The forty are always waiting for another turn, and each keeps its turn for five minutes.
    sleep(HOUR / 2).await;
    shop.send(PAUSING).await.refused(503, "try_again");
    sleep(MINUTE + 10 * MINUTE).await;
    assert_eq!(
        shop.idempotency.examine(&shop.operation()).await.unwrap().unwrap().summary.recoveries,
        1
    );
}

/// Each recovery keeps its turn for a minute, so a thousand of them are an hour's work.
fn shop_with_slow_recovery(app: &App) -> Instance {
    app.set("ship", Act::Hangs);
    let idempotency = Idempotency::default().detached_timeout(MINUTE).settle_time(SOON);
    app.instance(idempotency.max_background_tries(16)).undo("refund").start()
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_recoveries_does_not_starve_an_undo() {
    let app = App::default();
    let shop = shop_with_slow_recovery(&app);
    app.set("refund", Act::Fails);
    shop.send("charge 409").await.ran(409);
    leave_unfinished(&shop, 0..1000).await;
    sleep(2 * MINUTE).await;
    app.set("refund", Act::Works);
    sleep(3 * MINUTE).await;
    assert!(app.effects().contains("refund"));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_undos_does_not_hold_up_a_recovery() {
    let app = App::default();
    let shop = shop_with_slow_recovery(&app);
    app.set("refund", Act::Hangs);
    shop.send(PAUSING).await.refused(503, "try_again");
    sleep(30 * SECOND).await;
    for user in 0..1000 {
        shop.send_as(&user.to_string(), "/orders", "charge 409").await.ran(409);
    }
    sleep(31 * SECOND).await;
    assert_eq!((app.calls("refund"), app.calls("ship")), (16, 1));
}

#[tokio::test(start_paused = true)]
async fn a_user_who_abandons_a_thousand_streams_shuts_nobody_else_out() {
    #[idempotent(stream = "60s")]
    async fn streamed(_: User) -> Body {
        Body::from_stream(stream::pending::<io::Result<String>>())
    }

    let shop = App::default().instance(Idempotency::default()).start();
    let streams = Router::new().route("/", post(streamed)).layer(shop.idempotency.clone());
    let open = async |user: &str, key: usize| {
        let mut request = request(user, "/", "");
        request.headers_mut().insert("idempotency-key", key.into());
        let status = streams.clone().oneshot(request).await.unwrap().status();
        sleep(SOON / 100).await;
        status
    };
    let mut refused = 0;
    for key in 0..1030 {
        refused += usize::from(open("mallory", key).await == 503);
    }
    assert_eq!(refused, 6);
    assert_eq!(open("ada", 0).await, 200);
    send(&shop.router, request("bob", "/orders", "charge")).await.ran(200);
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_has_begun_goes_on_at_the_cap() {
    let app = App::default();
    let shop = app.instance(Idempotency::default().max_detached_handlers(1)).start();
    shop.send("charge 502").await.ran(502);
    app.set("slow", Act::Hangs);
    timeout(SECOND, shop.send_as("ada", "/all", "slow")).await.unwrap_err();
    shop.send_as("ada", "/success", "other").await.refused(503, "overloaded");
    shop.send("charge ship").await.ran(200);
}

#[tokio::test]
async fn a_new_operation_waits_behind_those_that_have_begun_and_is_measured() {
    let recorder = DebuggingRecorder::new();
    let mut metrics = Metrics::of(&recorder);
    let _installed = metrics::set_default_local_recorder(&recorder);
    let backend = Backend::start(Kind::Postgres).await;
    let (app, store) = (App::on(&backend).await, PostgresStore::new(pool(&backend.url)));
    store.migrate().await.unwrap();
    let shop = app.instance(Idempotency::new(store.max_transactions(1))).start();
    app.set("hold", Act::Hangs);
    let mut clients = vec![tokio::spawn(shop.send("+hold"))];
    app.called("hold", 1).await;
    let depth = "idempotency_queue_depth transactions";
    for (waiting, plan) in (1..).zip(["quote +paid", "quote +paid", "charge"]) {
        clients.push(tokio::spawn(shop.send_as(&waiting.to_string(), "/orders", plan)));
        eventually(depth, async || (metrics.get(depth) == f64::from(waiting)).then_some(())).await;
    }
    assert_eq!(app.calls("charge"), 0);
    app.set("hold", Act::Works);
    for reply in join_all(clients).await {
        reply.unwrap().ran(200);
    }
    assert_eq!(metrics.get(depth), 0.0);
    assert_eq!(metrics.get("idempotency_queue_seconds transactions"), 3.0);
}

#[tokio::test]
async fn the_wait_for_a_first_transaction_does_not_use_up_the_deadline() {
    let backend = Backend::start(Kind::Postgres).await;
    let (app, store) = (App::on(&backend).await, PostgresStore::new(pool(&backend.url)));
    store.migrate().await.unwrap();
    let shop = app.instance(Idempotency::new(store.max_transactions(1))).route("/hasty").start();
    app.set("hold", Act::Hangs);
    let holder = tokio::spawn(shop.send_as("bob", "/orders", "+hold"));
    app.called("hold", 1).await;
    let waiter = tokio::spawn(shop.send("+order 502"));
    let examine = async || shop.idempotency.examine(&shop.operation()).await.unwrap();
    let is_late = async || examine().await.filter(|it| it.summary.age > 2 * SECOND);
    eventually("the wait outlasts the deadline", is_late).await;
    app.set("hold", Act::Works);
    holder.await.unwrap().ran(200);
    waiter.await.unwrap().ran(502);
    app.has_rows(2).await;
    assert!(examine().await.unwrap().summary.deadline > 2 * SECOND);
}

#[tokio::test]
async fn a_receipt_waits_for_a_transaction_behind_a_new_operation() {
    let recorder = DebuggingRecorder::new();
    let mut metrics = Metrics::of(&recorder);
    let _installed = metrics::set_default_local_recorder(&recorder);
    let backend = Backend::start(Kind::Postgres).await;
    let (app, store) = (App::on(&backend).await, PostgresStore::new(pool(&backend.url)));
    store.migrate().await.unwrap();
    let shop = app.instance(Idempotency::new(store.max_transactions(1))).then("+receipt").start();
    app.set("hold", Act::Hangs);
    let mut clients = vec![tokio::spawn(shop.send("+hold"))];
    app.called("hold", 1).await;
    let depth = "idempotency_queue_depth transactions";
    for (waiting, plan) in (1..).zip(["charge continue", "+order"]) {
        clients.push(tokio::spawn(shop.send_as(&waiting.to_string(), "/orders", plan)));
        eventually(depth, async || (metrics.get(depth) == f64::from(waiting)).then_some(())).await;
    }
    app.set("receipt", Act::Hangs);
    app.set("hold", Act::Works);
    app.called("receipt", 1).await;
    assert_eq!(app.calls("order"), 1);
    app.set("receipt", Act::Works);
    for reply in join_all(clients).await {
        assert!(reply.unwrap().status < 300);
    }
}
