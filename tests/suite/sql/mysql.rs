//! MySQL and MariaDB: transactions that end by themselves, sessions, and servers that refuse.

#[path = "both.rs"]
mod both;
#[path = "ledger.rs"]
mod ledger;

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, Isolation, MySqlStore as DbStore, Store, StoreError,
    mysql::Tx,
    store::{Put, RecordId, Source},
    testing::{MySqlTestTx as TestTx, check_standby, check_transactions},
};
use idem_tests::{MySql, Proxy, eventually, free_port};
use sqlx::{AssertSqlSafe, Executor, MySql as Db, mysql::MySqlPoolOptions};

use self::ledger::{INSERT, Ledger, insert, routes};
use crate::{
    harness::{Kind, Logs, Server, Shop, pool_of},
    redis::server::failure,
};

const KIND: Kind = Kind::MySql;
const SLOW_QUERY: &str = "DO SLEEP(0.2)";
const REFUSE_LARGE_RECORDS: &str =
    "ALTER TABLE idempotency_records ADD CHECK (length(record) < 1000)";

#[tokio::test]
async fn each_level_applies_and_lets_unrelated_keys_commit_side_by_side() {
    let ledger = Ledger::open().await;
    ledger.run("CREATE TABLE rates (rate int PRIMARY KEY); CREATE TABLE seen (rates int)").await;
    // Only `SERIALIZABLE` locks what it reads, and only `READ COMMITTED` sees a later commit.
    for (key, level) in
        [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable]
            .into_iter()
            .enumerate()
    {
        check_transactions(ledger.store().isolation(level), insert, async || {
            ledger.entries().await
        })
        .await;

        let (shop, store) = (Shop::default(), DbStore::new(pool_of(9, &ledger.backend.url)));
        let server =
            Server::start(routes(&shop).layer(Idempotency::new(store.isolation(level)))).await;
        let calls = (0..8).map(|at| {
            let call = server.post(["/orders", "/charges"][at % 2]).key(format!("{key}-{at}"));
            let note = "SELECT count(*) INTO @n FROM rates;INSERT INTO seen VALUES (@n)";
            call.act("hold")
                .with("x-sql", "SELECT * FROM rates")
                .with("x-then", note)
                .until_answered()
        });
        let (replies, ()) = tokio::join!(join_all(calls), async {
            shop.started(8).await;
            let change = "SET innodb_lock_wait_timeout = 1; INSERT INTO rates VALUES (1)";
            let changed = sqlx::raw_sql(change).execute(&ledger.pool).await;
            assert_eq!(changed.is_err(), level == Isolation::Serializable);
            shop.open_gate();
        });
        assert!(replies.iter().all(|reply| reply.status == 201));
        assert_eq!(shop.runs(), 8);
        let saw_it = if level == Isolation::ReadCommitted { 8 } else { 0 };
        assert_eq!(ledger.count("seen WHERE rates = 1").await, saw_it);
        ledger.run("DELETE FROM rates; DELETE FROM seen").await;
    }
}

#[tokio::test]
async fn a_deadlock_commits_neither_earlier_nor_later_statements() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    ledger
        .run("CREATE TABLE seats (seat int PRIMARY KEY); INSERT INTO seats VALUES (1), (2)")
        .await;
    let servers = [ledger.serve().await, ledger.serve().await];
    let take = |seat| format!("SELECT * FROM seats WHERE seat = {seat} FOR UPDATE");
    let calls = [(1, 2), (2, 1)].map(|(first, second)| {
        let call = servers[first - 1].post("/orders").key(first).with("x-sql", take(first));
        call.act("hold").with("x-then", format!("{};{INSERT}", take(second)))
    });
    let replies = calls.clone().map(|call| call.spawn());
    ledger.backend.shop.started(2).await;
    ledger.backend.shop.open_gate();
    let mut statuses: Vec<_> =
        join_all(replies).await.into_iter().map(|reply| reply.unwrap().status).collect();
    statuses.sort();
    assert_eq!((statuses, ledger.entries().await), (vec![201, 503], 2));
    logs.have(&["ERROR", "as on a deadlock"]);
    for call in calls {
        assert_eq!(call.await.status, 201);
    }
    assert_eq!(ledger.entries().await, 4);
}

#[tokio::test]
async fn nothing_stays_in_the_session_whatever_the_handler_did() {
    let ledger = Ledger::open().await;
    let pool = pool_of(1, &ledger.backend.url);
    let server = ledger.serve_on(Idempotency::new(DbStore::new(pool.clone()))).await;
    let session = async || -> String {
        let state = "SELECT CAST(CONCAT_WS(' ', CONNECTION_ID(), DATABASE(), @@wait_timeout,
                     @@net_write_timeout, @@innodb_lock_wait_timeout, RELEASE_ALL_LOCKS()) AS CHAR)";
        sqlx::query_scalar(state).fetch_one(&pool).await.unwrap()
    };
    let before = session().await;
    for status in [201, 201, 402, 500] {
        let call = server.post("/orders").key(status).status(status);
        assert_eq!(call.with("x-sql", "USE information_schema").await.status, status);
        assert_eq!(session().await, before);
    }
    assert_eq!(ledger.entries().await, 1);
}

#[tokio::test]
async fn a_key_is_locked_only_in_its_own_database() {
    let (one, other) = (Ledger::open().await, Ledger::open().await);
    let server = one.serve().await;
    let held = server.post("/orders").act("hold").spawn();
    one.backend.shop.started(1).await;
    other.serve().await.post("/orders").await.ran(201);
    one.backend.shop.open_gate();
    held.await.unwrap().ran(201);
}

#[tokio::test]
async fn a_lost_commit_reply_gives_503_and_then_the_replay() {
    let ledger = Ledger::open().await;
    let url = &ledger.backend.url;
    let link = Proxy::to(reqwest::Url::parse(url).unwrap().port().unwrap()).await;
    let store = DbStore::new(pool_of(2, &link.reroute(url)));
    let server = ledger.serve_on(Idempotency::new(store)).await;
    link.lose_reply_to(b"XA COMMIT");
    server.post("/orders").await.refused(503, "store_unavailable");
    assert!(server.post("/orders").until_answered().await.is_replay());
    assert_eq!(ledger.entries().await, 1);
}

#[tokio::test]
async fn a_transaction_that_fails_to_begin_leaves_no_lock_in_the_pool() {
    let ledger = Ledger::open().await;
    // The app's pool leads to a database without the table, so the script fails with the lock held.
    let (pool, empty) = (pool_of(1, &ledger.backend.url), MySql::shared_database().await);
    let switch = format!("USE {}", &reqwest::Url::parse(&empty).unwrap().path()[1..]);
    pool.execute(AssertSqlSafe(switch)).await.unwrap();
    let server = ledger.serve_on(Idempotency::new(DbStore::new(pool))).await;
    server.post("/patient").await.refused(503, "store_unavailable");
    ledger.serve().await.post("/patient").await.ran(201);
}

#[tokio::test]
async fn a_pool_without_autocommit_is_refused() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    let options = MySqlPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async { connection.execute("SET autocommit = 0").await.map(drop) })
    });
    let store = DbStore::new(options.connect_lazy(&ledger.backend.url).unwrap());
    let server = ledger.serve_on(Idempotency::new(store)).await;
    for path in ["/orders", "/plain/available"] {
        server.post(path).await.refused(503, "store_unavailable");
    }
    logs.have(&["ERROR", "`autocommit` is off"]);
}

#[tokio::test]
async fn a_server_that_refuses_names_its_cause_and_records_outlive_its_crash() {
    let mut mysql = MySql::start().await;
    let (root, port) = (mysql.url(), mysql.port.to_string());
    let admin = pool_of::<Db>(1, &root);
    let run = async |sql: &str| admin.execute(AssertSqlSafe(sql)).await.unwrap();
    run("CREATE TABLE ledger (entry int); CREATE USER app, reader;
         GRANT SELECT ON idem.* TO reader; GRANT SELECT, INSERT, UPDATE, DELETE ON idem.* TO app")
    .await;
    let shop = Shop::default();
    let serve = async |url: &str| {
        let idempotency = Idempotency::connect(url).await.unwrap();
        Server::start(routes(&shop).layer(idempotency.store_timeout(Duration::from_secs(1)))).await
    };
    let url = root.replace("root@", "app@");
    let servers = [serve(&root).await, serve(&url.replace("mysql:", "MariaDB:")).await];
    let mut done = Vec::new();
    for path in ["/orders", "/plain/available"] {
        done.push((path, servers[1].post(path).until_answered().await.ran(201)));
    }
    for (url, cause) in [
        // MySQL takes a password only over TLS, and has a certificate of its own.
        (url.replace("app@", "app:hunter2@").replace("=disabled", "=preferred"), "Access denied"),
        (url.replace("app@", "reader@"), "command denied to user 'reader'"),
        (root.replace("/idem?", "/shop?"), "Unknown database"),
        (root.replace("/idem?", "?"), "No database selected"),
        (url.replace(&port, &free_port().to_string()), "refused"),
        (url.replace(&port, "99999"), "port"),
    ] {
        let message = failure(&url).await;
        assert!(message.contains(cause), "{url}: {message}");
    }

    // The server would let `root` write all the same.
    servers[0].post("/plain/orders").status(500).await.ran(500);
    run("SET GLOBAL read_only = ON").await;
    assert!(failure(&root).await.contains("read-only"));
    for (server, (path, first)) in
        servers.iter().flat_map(|server| done.iter().map(move |done| (server, done)))
    {
        server.post(path).key("new").await.refused(503, "store_unavailable");
        server.post(path).until_answered().await.replays(first);
    }

    servers[0].post("/plain/orders").await.refused(503, "store_unavailable");

    mysql.restart().await;
    for (path, first) in &done {
        servers[1].post(path).until_answered().await.replays(first);
    }
    run("DROP USER app").await;
    mysql.restart().await;
    let logs = Logs::capture();
    eventually("the login is refused", async || {
        servers[1].post("/plain/available").await.refused(503, "store_unavailable");
        logs.text().contains("refused the login").then_some(())
    })
    .await;
    assert_eq!(shop.runs(), 3);
}

async fn assert_login_is_refused(url: &str) {
    let error = DbStore::new(pool_of(1, url)).migrate().await.unwrap_err();
    assert!(matches!(error, StoreError::Denied(_)), "{url}: {error}");
}

#[tokio::test]
async fn an_unknown_user_is_a_refused_login() {
    let url = MySql::shared_database().await;
    // MySQL gives each unknown name one of three login methods at random, and each fails its own way.
    for name in 0..40 {
        assert_login_is_refused(&url.replace("root@", &format!("unknown{name}@"))).await;
    }
}

#[tokio::test]
async fn a_login_method_that_the_driver_lacks_is_a_refused_login() {
    let mysql = MySql::start().await;
    let admin = pool_of::<Db>(1, &mysql.url());
    let version: String = sqlx::query_scalar("SELECT version()").fetch_one(&admin).await.unwrap();
    let create = if version.contains("MariaDB") {
        "INSTALL SONAME 'auth_ed25519'; CREATE USER app IDENTIFIED VIA ed25519 USING PASSWORD('p')"
    } else {
        "CREATE USER app IDENTIFIED WITH sha256_password BY 'p'"
    };
    admin.execute(create).await.unwrap();
    admin.execute("GRANT ALL ON idem.* TO app").await.unwrap();
    assert_login_is_refused(&mysql.url().replace("root@", "app:p@")).await;
}

#[tokio::test]
async fn a_transaction_that_stops_reading_a_large_result_frees_its_key() {
    let ledger = Ledger::open().await;
    let (server, other) = (ledger.serve().await, ledger.serve().await);
    let large = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100) \
                 SELECT REPEAT('x', 1000000) FROM n";
    let _silent = server.post("/leased").with("x-unread", large).act("hold").spawn();
    ledger.backend.shop.started(1).await;
    // The server's own timeout is a minute on MariaDB and on MySQL.
    let retry =
        tokio::time::timeout(Duration::from_secs(10), other.post("/leased").until_answered());
    retry.await.unwrap().ran(201);
}

#[tokio::test]
async fn a_claim_does_not_vanish_in_a_transaction_that_sqlx_leaked() {
    let ledger = Ledger::open().await;
    let shared = pool_of::<Db>(1, &ledger.backend.url);
    let leak = async || {
        let mut connection = shared.acquire().await.unwrap();
        // The runtime turns, so that the next poll gets as far as sending `BEGIN`.
        tokio::time::sleep(Duration::from_millis(5)).await;
        futures_util::future::poll_immediate(sqlx::Connection::begin(&mut *connection)).await;
        drop(connection);
        let before = ledger.entries().await;
        sqlx::query(INSERT).execute(&shared).await.unwrap();
        (ledger.entries().await == before).then_some(())
    };
    eventually("sqlx leaks a transaction", leak).await;

    let server = ledger.serve_on(Idempotency::new(DbStore::new(shared))).await;
    let first = server.post("/plain/orders").await.ran(201);
    ledger.serve().await.post("/plain/orders").await.replays(&first);
}

#[tokio::test]
async fn a_replica_of_a_primary_that_logs_statements_keeps_the_contract() {
    let (primary, replica) = MySql::with_replica().await;
    let [store, stale] = [&primary, &replica].map(|server| DbStore::new(pool_of(1, &server.url())));
    store.migrate().await.unwrap();
    store.check().await.unwrap();
    let (id, record) = (RecordId::from_bytes([1; 16]), [1].into());
    store.write(Put::new(id, &record, Duration::from_millis(1))).await.unwrap();
    eventually("it is swept", async || (store.sweep().await.unwrap() == 1).then_some(())).await;

    let shop = Shop::default();
    let server = shop.serve(Idempotency::new(store.clone())).await;
    let running = server.post("/careful").act("hold").spawn();
    shop.started(1).await;
    eventually("the table is there", async || stale.read(id, Source::Any).await.ok()).await;
    check_standby(store, stale.clone(), async || replica.run("STOP REPLICA").await).await;
    assert!(matches!(stale.sweep().await, Err(StoreError::ReadOnly(_))));

    // On the replica, the operation's lease runs out and it never finishes.
    shop.open_gate();
    running.await.unwrap().ran(201);
    tokio::time::sleep(Duration::from_millis(1100)).await;
    let lagging = shop.serve(Idempotency::new(stale)).await;
    lagging.post("/careful").await.refused(503, "store_unavailable");
}

#[tokio::test]
async fn an_error_that_is_not_known_costs_no_response() {
    let (logs, ledger) = (Logs::capture(), Ledger::open().await);
    let server = ledger.serve().await;
    let running = server.post("/plain/available").act("hold").spawn();
    ledger.backend.shop.started(1).await;
    let fail = "CREATE TRIGGER not_ready BEFORE UPDATE ON idempotency_records FOR EACH ROW
                SIGNAL SQLSTATE '08S01' SET MYSQL_ERRNO = 1047, MESSAGE_TEXT = 'not yet prepared'";
    ledger.run(fail).await;
    ledger.backend.shop.open_gate();
    let first = running.await.unwrap().ran(201);
    logs.have(&["not yet prepared"]);
    ledger.run("DROP TRIGGER not_ready").await;
    server.post("/plain/available").until_answered().await.replays(&first);
}

/// Counts the pages that each sweep reads, while a snapshot keeps every deleted row in it.
#[tokio::test]
async fn a_sweep_does_not_go_back_over_the_rows_that_it_has_deleted() {
    let mysql = MySql::start().await;
    let pool = pool_of::<Db>(2, &mysql.url());
    let store = DbStore::new(pool.clone());
    store.migrate().await.unwrap();
    let pages = async || -> u64 {
        let show = sqlx::query_as("SHOW GLOBAL STATUS LIKE 'Innodb_buffer_pool_read_requests'");
        let (_, count): (String, String) = show.fetch_one(&pool).await.unwrap();
        count.parse().unwrap()
    };
    let mut costs = Vec::new();
    for thousands in [2, 30] {
        let fill = format!(
            "INSERT INTO idempotency_records
             WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
             SELECT UNHEX(MD5(CONCAT_WS(' ', {thousands}, a.i, b.i))), '2001-01-01' - INTERVAL {thousands} DAY, ''
             FROM n AS a JOIN n AS b ON b.i <= {thousands}"
        );
        pool.execute(AssertSqlSafe(fill)).await.unwrap();
        let snapshot = pool.begin_with("START TRANSACTION WITH CONSISTENT SNAPSHOT").await.unwrap();
        let before = pages().await;
        assert_eq!(store.sweep().await.unwrap(), thousands * 1000);
        costs.push((pages().await - before) / thousands);
        snapshot.rollback().await.unwrap();
    }
    assert!(costs[0] > 0 && costs[1] < 2 * costs[0], "pages for a thousand rows: {costs:?}");
}

#[tokio::test]
async fn a_sweep_skips_an_expired_row_that_is_locked() {
    let pool = pool_of::<Db>(2, &MySql::shared_database().await);
    let store = DbStore::new(pool.clone());
    store.migrate().await.unwrap();
    let fill = "INSERT INTO idempotency_records
        VALUES (UNHEX(MD5('locked')), '2001-01-01', ''), (UNHEX(MD5('free')), '2001-01-02', '')";
    pool.execute(fill).await.unwrap();
    let mut other = pool.begin().await.unwrap();
    let lock = "SELECT id FROM idempotency_records WHERE id = UNHEX(MD5('locked')) FOR UPDATE";
    other.execute(lock).await.unwrap();
    assert_eq!(store.sweep().await.unwrap(), 1);
    other.rollback().await.unwrap();
    assert_eq!(store.sweep().await.unwrap(), 1);
}
