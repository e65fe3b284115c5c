//! SQLite: one writer, several processes, and files that cannot be used.

#[path = "both.rs"]
mod both;
#[path = "ledger.rs"]
mod ledger;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, Inspection, KeyState, Operation, Scope, SqliteStore as DbStore, Steps, Store,
    StoreError,
    sqlite::Tx,
    store::{Condition, Priority, Put, RecordId, Write},
    testing::SqliteTestTx as TestTx,
};
use idem_tests::eventually;
use sqlx::{
    Sqlite as Db,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tokio::{sync::Barrier, task::JoinSet, time::sleep};

use self::ledger::{INSERT, Ledger};
use crate::{
    harness::{Kind, Logs, Shop, pool_of},
    redis::server::failure,
};

const KIND: Kind = Kind::Sqlite;
const LEASE: Duration = Duration::from_secs(2);
const SLOW_QUERY: &str = "
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000)
    SELECT count(*) FROM n";
const REFUSE_LARGE_RECORDS: &str =
    "ALTER TABLE idempotency_records ADD unused int CHECK (length(record) < 1000)";

/// Two leases of a second wait for three, one of them with its response. Their duplicates come
/// from another instance all the while, and are first in line when the lock is free.
async fn leases_outlast(ledger: &Ledger, block: impl AsyncFnOnce() -> JoinSet<()>) {
    let (logs, slow, finished) = (Logs::capture(), Shop::default(), Shop::default());
    let owner = Idempotency::new(ledger.store());
    let servers = [slow.serve(owner.clone()).await, finished.serve(owner.clone()).await];
    let running = servers[0].post("/careful").act("hold").spawn();
    let answering = servers[1].post("/leased").act("hold").spawn();
    slow.started(1).await;
    finished.started(1).await;
    let blocker = block().await;
    finished.open_gate();

    let rival = Shop::default();
    let other = rival.serve(Idempotency::new(ledger.store())).await;
    let duplicates = ["/careful", "/leased"].map(|path| other.post(path).until_answered());
    let (duplicates, ()) = tokio::join!(join_all(duplicates), async {
        blocker.join_all().await;
        slow.open_gate();
    });
    for (first, duplicate) in [running, answering].into_iter().zip(duplicates) {
        duplicate.replays(&first.await.unwrap().ran(201));
    }
    assert_eq!(rival.runs(), 0);
    assert!(!logs.text().contains("lease was lost"), "{}", logs.text());
}

#[tokio::test]
async fn a_transaction_costs_no_neighbour_its_lease() {
    let ledger = Ledger::open().await;
    let (server, shop) = (ledger.serve().await, ledger.backend.shop.clone());
    leases_outlast(&ledger, async || {
        let holder = server.post("/orders").act("hold").spawn();
        shop.started(1).await;
        JoinSet::from_iter([async move {
            sleep(Duration::from_secs(3)).await;
            shop.open_gate();
            holder.await.unwrap().ran(201);
        }])
    })
    .await;
}

#[tokio::test]
async fn the_apps_own_transaction_costs_no_lease_either() {
    let ledger = Ledger::open().await;
    leases_outlast(&ledger, async || {
        let import = ledger.pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
        JoinSet::from_iter([async {
            sleep(Duration::from_secs(3)).await;
            import.commit().await.unwrap();
        }])
    })
    .await;
}

/// Which of an operation's writes finds the file locked.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    FirstStatus,
    Checkpoint,
    Answer,
}

/// What others see of the key once that write has waited for longer than a lease.
async fn seen_after_a_long_wait(waiting: Waiting) -> Inspection {
    let ledger = Ledger::open().await;
    let (pause, owner) = (Arc::new(Barrier::new(2)), Idempotency::new(ledger.store()));
    let (own_pause, once) = (Arc::clone(&pause), owner.once("pay", 1));
    let work = once.lease(LEASE).run_with_steps(async move |mut steps: Steps| {
        let pause_before = async |write| {
            if write == waiting {
                own_pause.wait().await;
                own_pause.wait().await;
            }
        };
        pause_before(Waiting::FirstStatus).await;
        let charge = async |_| {
            pause_before(Waiting::Checkpoint).await;
            Ok::<_, String>(())
        };
        let charged = steps.run("charge", charge).await;
        pause_before(Waiting::Answer).await;
        charged
    });
    let look = async {
        pause.wait().await;
        let import = ledger.pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
        pause.wait().await;
        sleep(Duration::from_secs(3)).await;
        let key = Operation::once(Scope::global(), "pay", 1);
        let seen = Idempotency::new(ledger.store()).inspect(&key).await;
        import.commit().await.unwrap();
        seen.unwrap().unwrap()
    };
    let (paid, seen) = tokio::join!(work, look);
    paid.unwrap();
    seen
}

#[tokio::test]
async fn an_operation_with_steps_keeps_its_lease_while_the_file_is_locked() {
    let seen = join_all([Waiting::Checkpoint, Waiting::Answer].map(seen_after_a_long_wait)).await;
    assert_eq!([seen[0].state, seen[1].state], [KeyState::Running; 2]);
}

#[tokio::test]
async fn a_crash_while_the_first_step_waits_would_hold_the_key_for_one_lease_only() {
    let seen = seen_after_a_long_wait(Waiting::FirstStatus).await;
    assert!(seen.expires_in <= Duration::from_hours(24) + LEASE, "{seen:?}");
}

#[tokio::test]
async fn a_record_whose_renewal_waits_neither_expires_nor_is_swept() {
    let ledger = Ledger::open().await;
    let (owner, other) = (ledger.store(), ledger.store());
    let (id, record, lifetime) =
        (RecordId::from_bytes([1; 16]), Arc::from(*b"ab"), Duration::from_secs(1));
    eventually("it is written", async || owner.write(Put::new(id, &record, lifetime)).await.ok())
        .await;
    let import = ledger.pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
    let renewal = Put::new(id, &record, Duration::from_secs(60)).condition(Condition::Prefix(b"a"));
    let renewal = owner.write(renewal.priority(Priority::Renewal));
    assert!(matches!(renewal.await, Err(StoreError::Busy(_))));
    sleep(lifetime).await;
    import.rollback().await.unwrap();

    assert_eq!(other.sweep().await.unwrap(), 0);
    let claim = async || other.write(Put::new(id, &Arc::from(*b"c"), lifetime)).await.ok();
    assert_eq!(eventually("it is answered", claim).await, Write::Blocked("ab".into()));
}

#[tokio::test]
async fn a_busy_file_is_no_outage_and_does_not_stop_a_start() {
    let ledger = Ledger::open().await;
    let options: SqliteConnectOptions = ledger.backend.url.parse().unwrap();
    let pool = |busy_timeout| {
        let pool = SqlitePoolOptions::new().acquire_timeout(Duration::from_secs(4));
        pool.connect_lazy_with(options.clone().busy_timeout(busy_timeout))
    };
    let import = ledger.pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
    Idempotency::connect(&ledger.backend.url).await.unwrap();
    let servers = [
        ledger.serve_on(Idempotency::new(DbStore::new(pool(Duration::from_secs(5))))).await,
        ledger.serve_on(Idempotency::new(DbStore::new(pool(Duration::ZERO)))).await,
    ];
    let calls = servers.iter().flat_map(|server| {
        ["/plain/available", "/orders"].map(|path| server.post(path).key(&server.url))
    });
    for reply in join_all(calls.clone().map(IntoFuture::into_future)).await {
        reply.refused(503, "overloaded");
    }
    assert_eq!(ledger.backend.shop.runs(), 0);
    import.rollback().await.unwrap();
    for call in calls {
        call.until_answered().await.ran(201);
    }
}

#[tokio::test]
async fn a_transaction_that_sqlite_rolled_back_reports_no_success() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    let server = ledger.serve().await;
    for call in [server.post("/optional"), server.post("/optional").keyless()] {
        let call = call.with("x-then", INSERT);
        for (header, trouble) in [
            ("x-sql", "INSERT OR ROLLBACK INTO ledger VALUES (1), (1)"),
            ("x-sql", "COMMIT"),
            ("x-sql", "ROLLBACK;BEGIN"),
            ("x-tx", "cancelled savepoint"),
        ] {
            call.clone().with(header, trouble).await.refused(503, "store_unavailable");
        }
    }
    logs.have(&["ERROR", "the transaction was rolled back"]);
    assert_eq!(ledger.entries().await, 0);

    let decoy = "CREATE TEMP TABLE idempotency_records (id PRIMARY KEY, expires_at, record)";
    let first = server.post("/optional").with("x-sql", decoy).await.ran(201);
    ledger.serve().await.post("/optional").await.replays(&first);
}

#[tokio::test]
async fn a_full_file_refuses_new_keys_and_replays_old_ones() {
    let ledger = Ledger::open().await;
    let options: SqliteConnectOptions = ledger.backend.url.parse().unwrap();
    let store = DbStore::new(sqlx::Pool::connect_lazy_with(options.pragma("max_page_count", "8")));
    let server = ledger.serve_on(Idempotency::new(store.clone())).await;
    let first = server.post("/plain/orders").await.ran(201);
    let (id, large) = (RecordId::from_bytes([1; 16]), Arc::from([0; 100_000]));
    let put = Put::new(id, &large, Duration::from_secs(60));
    let written = store.write(put.condition(Condition::AbsentOrPrefix(b"x"))).await;
    assert!(matches!(written, Err(StoreError::Full)), "{written:?}");
    server.post("/plain/orders").await.replays(&first);
}

#[tokio::test]
async fn a_database_in_memory_serves_an_apps_tests() {
    for url in ["sqlite::memory:", "sqlite://?mode=memory&cache=private"] {
        serves_an_app(pool_of(1, url)).await;
    }
}

async fn serves_an_app(pool: sqlx::Pool<Db>) {
    let store = DbStore::new(pool.clone());
    store.migrate().await.unwrap();
    sqlx::query("CREATE TABLE ledger (entry int)").execute(&pool).await.unwrap();
    let server = Ledger::open().await.serve_on(Idempotency::new(store)).await;
    for path in ["/orders", "/plain/orders"] {
        let first = server.post(path).await.ran(201);
        server.post(path).await.replays(&first);
    }
}

#[tokio::test]
async fn every_spelling_of_a_url_opens_one_file_and_a_bad_one_fails_with_its_cause() {
    let files = tempfile::tempdir().unwrap();
    let (shop, root) = (Shop::default(), files.path().display());
    for url in ["sqlite://{}/a b.db", " SQLite://{}/a%20b.db?mode=rwc\n", "sqlite:{}/./a b.db"] {
        let idempotency = Idempotency::connect(&url.replace("{}", &root.to_string())).await;
        assert_eq!(shop.serve(idempotency.unwrap()).await.post("/orders").await.status, 201);
    }
    assert_eq!(shop.runs(), 1);

    std::fs::write(files.path().join("notes"), "not a database".repeat(100)).unwrap();
    std::fs::write(files.path().join("crowded.db-idem"), "").unwrap();
    for (url, cause) in [
        (format!("sqlite://{root}/missing/idem.db"), "missing/idem.db: "),
        (format!("sqlite://{root}/new.db?mode=rw"), "No such file"),
        (format!("sqlite://{root}"), "Is a directory"),
        (format!("sqlite://{root}/notes"), "not a database"),
        (format!("sqlite://{root}/a b.db?mode=ro"), "readonly"),
        (format!("sqlite://{root}/crowded.db"), "cannot write in"),
        (format!("sqlite://{root}/new.db?wal=1"), "unknown query parameter"),
        ("sqlite://".into(), "name a file"),
        ("sqlite::memory:".into(), "memory://"),
    ] {
        let message = failure(&url).await;
        assert!(message.contains(cause), "{url}: {message}");
    }
}

#[tokio::test]
async fn a_deferred_constraint_is_a_violation() {
    let ledger = Ledger::open().await;
    let lines =
        "CREATE TABLE lines (entry int REFERENCES ledger (entry) DEFERRABLE INITIALLY DEFERRED)";
    ledger.run(lines).await;
    let server = ledger.serve().await;
    let reply = server.post("/orders").with("x-sql", "INSERT INTO lines VALUES (7)").await;
    assert_eq!((reply.status, ledger.entries().await), (500, 0));
    server.post("/orders").await.ran(201);
}
