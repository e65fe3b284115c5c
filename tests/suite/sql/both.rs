//! What holds on SQLite and on MySQL alike.

use std::{
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use axum::{Router, extract::State, http::Request, routing::post};
use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, Store, idempotent,
    store::{Put, RecordId},
    testing::{check_store, check_transactions, crash_at_each_point},
};
use idem_tests::{Process, eventually, free_port};
use tokio::time::sleep;

use super::{
    Db, DbStore, KIND, REFUSE_LARGE_RECORDS, TestTx, Tx,
    ledger::{INSERT, Ledger, insert, routes},
};
use crate::harness::{Backend, Logs, Server, Shop, pool_of};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_keeps_both_contracts() {
    let ledger = Ledger::open().await;
    check_store(ledger.store()).await;
    check_transactions(ledger.store(), insert, async || ledger.entries().await).await;
}

#[tokio::test]
async fn the_response_decides_what_commits() {
    let ledger = Ledger::open().await;
    let server = ledger.serve().await;
    let cases = [
        (201, "", true, true),
        (502, "always", true, true),
        (402, "", false, true),
        (500, "", false, false),
        (402, "never", false, false),
        (303, "roll-back", false, false),
    ];
    for (key, (status, act, committed, stored)) in cases.into_iter().enumerate() {
        let keyed = server.post("/optional").key(key);
        for (call, is_stored) in [(keyed.clone().keyless(), false), (keyed, stored)] {
            let before = ledger.entries().await;
            let first = call.clone().status(status).act(act).await.ran(status);
            assert_eq!(ledger.entries().await - before, i64::from(committed), "case {key}");
            match is_stored {
                true => call.await.replays(&first),
                false => call.body("other").await.ran(201),
            };
        }
    }
    let before = ledger.entries().await;
    server.post("/orders").act("panic").send().await.unwrap_err();
    server.post("/orders").act("never").await.refused(500, "misconfigured");
    assert_eq!(ledger.entries().await, before);
    server.post("/orders").with("x-tx", "savepoint").await.ran(201);
    assert_eq!(ledger.entries().await, before + 1);
}

#[tokio::test]
async fn no_statement_of_a_handler_commits_outside_its_transaction() {
    let ledger = Ledger::open().await;
    let server = ledger.serve().await;
    let failing = server.post("/orders").status(500).with("x-then", format!("{INSERT};{INSERT}"));
    for sql in ["COMMIT", "ROLLBACK", "BEGIN", "CREATE TABLE other (entry int)"] {
        failing.clone().with("x-sql", sql).await.ran(500);
        assert_eq!(ledger.entries().await, 0, "{sql}");
    }
    failing.with("x-tx", "cancelled savepoint").await.ran(500);
    assert_eq!(ledger.entries().await, 0);
    server.post("/orders").until_answered().await.ran(201);
    assert_eq!(ledger.entries().await, 1);
}

#[tokio::test]
async fn a_commit_whose_record_is_refused_gives_503_and_leaves_nothing() {
    let ledger = Ledger::open().await;
    let server = ledger.serve().await;
    ledger.run(REFUSE_LARGE_RECORDS).await;
    let large = server.post("/orders").act("sized").with("x-size", 5000);
    large.await.refused(503, "store_unavailable");
    assert_eq!(ledger.entries().await, 0);
    server.post("/orders").await.ran(201);
}

#[tokio::test]
async fn copies_at_once_commit_once_and_replays_refuse_nobody() {
    let ledger = Ledger::open().await;
    // The copies queue for two connections, and how fast they get through is not the point.
    let instance = || Idempotency::new(ledger.store()).store_timeout(Duration::from_secs(60));
    let servers = [ledger.serve_on(instance()).await, ledger.serve_on(instance()).await];
    let wave = |path: &str, key: fn(usize) -> usize| {
        join_all((0..40).map(|at| servers[at % 2].post(path).key(key(at)).into_future()))
    };
    assert!(wave("/orders", |_| 99).await.iter().all(|reply| [201, 409].contains(&reply.status)));
    assert!(wave("/orders", |_| 99).await.iter().all(|reply| reply.is_replay()));
    assert!(wave("/patient", |_| 99).await.iter().all(|reply| reply.status == 201));
    for path in ["/orders", "/charges"] {
        assert!(wave(path, |at| at).await.iter().all(|reply| reply.status == 201));
    }
    assert_eq!((ledger.entries().await, ledger.backend.shop.runs()), (82, 82));
}

#[tokio::test]
async fn a_duplicate_of_a_running_transaction_gets_409_and_replays_go_on() {
    let ledger = Ledger::open().await;
    let servers = [ledger.serve().await, ledger.serve().await];
    let mut done = Vec::new();
    for path in ["/orders", "/plain/refunds"] {
        done.push((path, servers[0].post(path).key("done").await.ran(201)));
    }
    let client = servers[0].post("/orders").act("hold").spawn();
    ledger.backend.shop.started(3).await;
    client.abort();
    for server in &servers {
        server.post("/orders").await.refused(409, "in_progress");
        for (path, first) in &done {
            server.post(path).key("done").await.replays(first);
        }
    }
    ledger.backend.shop.open_gate();
    assert!(servers[1].post("/orders").until_answered().await.is_replay());
    assert_eq!(ledger.entries().await, 2);
}

#[tokio::test]
async fn a_key_is_bound_until_it_expires_and_after_a_rollback_with_an_attempt() {
    let ledger = Ledger::open().await;
    let server = ledger.serve().await;
    server.post("/orders").await.ran(201);
    server.post("/orders").body("other").await.refused(422, "key_reused");
    server.post("/charges").act("panic").send().await.unwrap_err();
    server.post("/charges").body("other").await.refused(422, "key_reused");
    server.post("/charges").await.ran(201);
    server.post("/brief").await.ran(201);
    sleep(Duration::from_millis(1100)).await;
    server.post("/brief").body("other").await.ran(201);
    assert_eq!(ledger.entries().await, 4);
}

#[tokio::test]
async fn a_silent_transaction_ends_with_its_lease() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    let (server, other) = (ledger.serve().await, ledger.serve().await);
    let silent = server.post("/leased").act("hold").spawn();
    ledger.backend.shop.started(1).await;
    let successor = other.post("/leased").until_answered().await.ran(201);
    ledger.backend.shop.open_gate();
    silent.await.unwrap().refused(503, "store_unavailable");
    logs.have(&["ERROR", "raise `lease`"]);
    server.post("/leased").await.replays(&successor);
    assert_eq!(ledger.entries().await, 1);
}

#[tokio::test]
async fn a_process_that_is_killed_in_a_transaction_commits_once() {
    // The process to kill is this test, started again as a server.
    const DOOMED: &str = "IDEM_TEST_DOOMED";
    if let Some((port, url)) = std::env::var(DOOMED).ok().as_ref().and_then(|to| to.split_once(' '))
    {
        let shop = Shop::default();
        let counter = shop.clone();
        let runs = post(async move || counter.runs().to_string());
        let idempotency = Idempotency::connect(url).await.unwrap();
        let router = routes(&shop).route("/runs", runs).layer(idempotency);
        let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
        return axum::serve(listener, router).await.unwrap();
    }
    let (ledger, port) = (Ledger::open().await, free_port());
    let module = module_path!().split_once("::").unwrap().1;
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(format!("{module}::a_process_that_is_killed")).stdout(Stdio::null());
    command.env(DOOMED, format!("{port} {}", ledger.backend.url));
    let (process, doomed) = (Process::listening(&mut command, port).await, Server::at(port));
    let survivor = ledger.serve().await;

    let finished = doomed.post("/orders").key("finished").await.ran(201);
    tokio::spawn(doomed.post("/orders").act("hold").send());
    eventually("it runs", async || (doomed.post("/runs").await.body == "2").then_some(())).await;
    survivor.post("/orders").await.refused(409, "in_progress");
    drop(process);

    survivor.post("/orders").key("finished").await.replays(&finished);
    survivor.post("/orders").until_answered().await.ran(201);
    assert_eq!(ledger.entries().await, 2);
}

#[tokio::test]
async fn a_consumer_commits_its_writes_with_its_value() {
    let ledger = Ledger::open().await;
    let idempotency = Idempotency::new(ledger.store());
    for value in [1, 2] {
        let consumed = idempotency.once("message", 7).run_with_tx(async move |mut tx: Tx| {
            insert(&mut tx).await;
            Ok::<u8, ()>(value)
        });
        assert_eq!((consumed.await, ledger.entries().await), (Ok(1), 1));
    }
}

#[tokio::test]
async fn a_lease_and_replays_outlast_an_app_that_holds_the_whole_pool() {
    let ledger = Ledger::open().await;
    let (shared, other) = (pool_of(1, &ledger.backend.url), ledger.serve().await);
    let server = ledger.serve_on(Idempotency::new(DbStore::new(shared.clone()))).await;
    let done = server.post("/orders").await.ran(201);
    let first = server.post("/plain/leased").act("hold").spawn();
    ledger.backend.shop.started(2).await;
    let _held = shared.acquire().await.unwrap();
    sleep(Duration::from_secs(2)).await;
    other.post("/plain/leased").await.refused(409, "in_progress");
    server.post("/orders").until_answered().await.replays(&done);
    ledger.backend.shop.open_gate();
    let first = first.await.unwrap().ran(201);
    other.post("/plain/leased").until_answered().await.replays(&first);
}

#[tokio::test]
async fn eight_instances_start_at_once() {
    let backend = Backend::start(KIND).await;
    for started in join_all((0..8).map(|_| Idempotency::connect(&backend.url))).await {
        backend.shop.serve(started.unwrap()).await.post("/orders").until_answered().await;
    }
    assert_eq!(backend.shop.runs(), 1);
}

#[tokio::test]
async fn a_missing_table_is_named_and_the_public_schema_makes_it() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    ledger.run("DROP TABLE idempotency_records").await;
    let server = ledger.serve().await;
    for path in ["/orders", "/plain/available"] {
        server.post(path).await.refused(503, "store_unavailable");
    }
    logs.have(&["ERROR", "Store::migrate"]);
    ledger.run(DbStore::SCHEMA).await;
    server.post("/orders").await.ran(201);
}

#[tokio::test]
async fn a_sweep_takes_only_expired_rows() {
    let ledger = Ledger::open().await;
    let (store, record) = (ledger.store(), Arc::from([1; 46]));
    for (rows, lifetime) in [(1010, Duration::from_millis(1)), (5, Duration::from_secs(600))] {
        for _ in 0..rows {
            let id = RecordId::from_bytes(rand::random());
            eventually("it is written", async || {
                store.write(Put::new(id, &record, lifetime)).await.ok()
            })
            .await;
        }
    }
    sleep(Duration::from_millis(5)).await;
    assert_eq!(store.sweep().await.unwrap(), 1010);
    assert_eq!(ledger.count("idempotency_records").await, 5);
}

#[tokio::test]
async fn a_test_lends_a_transaction_that_never_commits() {
    let ledger = Ledger::open().await;
    let test = TestTx::begin(&ledger.pool).await.unwrap();
    insert(&mut test.tx()).await;
    sqlx::query("SELECT 1 FROM ledger").fetch_one(&mut *test.tx()).await.unwrap();
    drop(test);
    ledger.run(INSERT).await;
    assert_eq!(ledger.entries().await, 1);
}

#[tokio::test]
async fn each_step_commits_once_at_each_crash_point() {
    let ledger = Ledger::open().await;
    let router = routes(&ledger.backend.shop).layer(Idempotency::new(ledger.store()));
    let mut payments = 0;
    let points = crash_at_each_point(async |crash| {
        payments += 1;
        let request = Request::post("/steps").header("x-user", "ada");
        let request = request.header("idempotency-key", payments).body(()).unwrap();
        assert_eq!(crash.send(&router, request).await.status(), 200, "{crash}");
        assert_eq!(ledger.entries().await, 2 * payments, "{crash}");
    });
    assert_eq!(points.await, 4);
}

#[tokio::test]
async fn a_silent_step_ends_with_its_lease_and_the_retry_repeats_only_that_step() {
    let ledger = Ledger::open().await;
    let (server, other) = (ledger.serve().await, ledger.serve().await);
    let silent = server.post("/steps").act("hold").spawn();
    ledger.backend.shop.started(1).await;
    sleep(Duration::from_millis(2500)).await;
    other.post("/orders").await.ran(201);
    ledger.backend.shop.open_gate();
    silent.await.unwrap().refused(503, "store_unavailable");
    other.post("/steps").until_answered().await.ran(200);
    assert_eq!(ledger.entries().await, 3);
}

#[tokio::test]
async fn handlers_that_also_read_through_the_pool_do_not_deadlock() {
    #[idempotent(scope = "global")]
    async fn greedy(State(pool): State<sqlx::Pool<Db>>, mut tx: Tx) {
        insert(&mut tx).await;
        sqlx::query("SELECT count(*) FROM ledger").execute(&pool).await.unwrap();
    }

    let ledger = Ledger::open().await;
    let shared = pool_of(10, &ledger.backend.url);
    let routes = Router::new().route("/", post(greedy)).with_state(shared.clone());
    let server = Server::start(routes.layer(Idempotency::new(DbStore::new(shared)))).await;
    let replies = join_all((0..30).map(|key| server.post("/").key(key).until_answered())).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
    assert_eq!(ledger.entries().await, 30);
}
