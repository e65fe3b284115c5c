//! `Tx`: the claim, the handler's writes and the response in one commit.

pub mod bank;
mod scripted;
mod stores;

use std::time::Duration;

use axum::http::Method;
use futures_util::future::join_all;
use idem_runtime::{Idempotency, Tx, idempotent, testing::TestTx};
use idem_tests::{Proxy, eventually};

use self::bank::Bank;
use crate::harness::{Logs, User};

macro_rules! at_every_level {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            at_every_level!(@one $test read_committed ReadCommitted);
            at_every_level!(@one $test repeatable_read RepeatableRead);
            at_every_level!(@one $test serializable Serializable);
        }
    )+};
    (@one $test:ident $name:ident $level:ident) => {
        #[tokio::test]
        async fn $name() {
            super::$test(super::Bank::open(Some(idem_runtime::Isolation::$level)).await).await;
        }
    };
}

at_every_level! {
    the_response_decides_what_commits,
    success_is_never_reported_for_writes_that_did_not_commit,
    the_record_commits_whatever_role_or_search_path_the_handler_set,
    a_deferred_trigger_sees_the_handlers_settings,
    a_write_after_a_cancelled_savepoint_never_commits_by_itself,
    a_rollback_frees_the_key_unless_the_handler_took_an_attempt,
    a_handler_can_undo_its_writes_and_still_redirect,
    copies_at_once_commit_once_and_replays_refuse_nobody,
    a_key_is_bound_until_it_expires,
    a_lost_commit_reply_gives_503_and_then_the_replay,
    a_silent_transaction_ends_with_its_lease,
}

async fn the_response_decides_what_commits(bank: Bank) {
    let server = bank.serve().await;
    for (key, (status, act, sql, committed, stored)) in [
        (201, "", "", true, true),
        (502, "always", "", true, true),
        (402, "", "", false, true),
        (409, "", "SELECT 1/0", false, true),
        (500, "", "", false, false),
        (402, "never", "", false, false),
    ]
    .into_iter()
    .enumerate()
    {
        for keyed in [false, true] {
            let before = bank.entries().await;
            let call = server.post("/optional").key(key);
            let call = if keyed { call } else { call.keyless() };
            let first = call.clone().status(status).act(act).with("x-sql", sql).await.ran(status);
            assert_eq!(bank.entries().await - before, i64::from(committed), "case {key}");
            match keyed && stored {
                true => call.await.replays(&first),
                false => call.await.ran(201),
            };
        }
    }
    let before = bank.entries().await;
    server.post("/orders").act("panic").send().await.unwrap_err();
    assert_eq!(bank.entries().await, before);
    server.post("/orders").with("x-tx", "savepoint").await.ran(201);
    server.post("/orders").method(Method::GET).await.ran(201);
    assert_eq!(bank.entries().await, before + 2);
}

async fn success_is_never_reported_for_writes_that_did_not_commit(bank: Bank) {
    let server = bank.serve().await;
    for call in [server.post("/optional"), server.post("/optional").keyless()] {
        for (header, trouble, status) in [
            ("x-sql", "SELECT 1/0", 503),
            ("x-sql", "INSERT INTO ledger VALUES (1), (1)", 500),
            ("x-sql", "ROLLBACK", 503),
            ("x-sql", "COMMIT", 503),
            ("x-tx", "cancelled inner savepoint", 503),
            ("x-sql", "SELECT pg_terminate_backend(pg_backend_pid())", 503),
            ("x-tx", "cancelled savepoint", 503),
            ("x-act", "never", 500),
        ] {
            assert_eq!(call.clone().with(header, trouble).await.status, status, "{trouble}");
        }
    }
    assert_eq!(bank.entries().await, 0);
}

async fn the_record_commits_whatever_role_or_search_path_the_handler_set(bank: Bank) {
    let server = bank.serve().await;
    let decoy = "CREATE SCHEMA t; CREATE TABLE t.idempotency_records \
                 (LIKE idempotency_records INCLUDING ALL); SET LOCAL search_path = t";
    let temporary = "CREATE TEMPORARY TABLE idempotency_records \
                     (LIKE idempotency_records INCLUDING ALL) ON COMMIT DROP";
    // This built-in role has no right on the store's table.
    for sql in [decoy, temporary, "SET LOCAL search_path TO acme", "SET LOCAL ROLE pg_monitor"] {
        let first = server.post("/orders").key(sql).with("x-sql", sql).await.ran(201);
        server.post("/orders").key(sql).await.replays(&first);
    }
    assert_eq!(bank.entries().await, 4);
}

async fn a_deferred_trigger_sees_the_handlers_settings(bank: Bank) {
    let trigger = "CREATE FUNCTION only_acme() RETURNS trigger LANGUAGE plpgsql AS
                   $$BEGIN ASSERT current_setting('search_path') = 'acme'; RETURN NULL; END$$;
                   CREATE CONSTRAINT TRIGGER only_acme AFTER INSERT ON ledger
                   INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION only_acme()";
    sqlx::raw_sql(trigger).execute(&bank.pool).await.unwrap();
    let server = bank.serve().await;
    server.post("/orders").await.refused(503, "store_unavailable");
    server.post("/orders").with("x-sql", "SET LOCAL search_path TO acme").await.ran(201);
}

async fn a_write_after_a_cancelled_savepoint_never_commits_by_itself(bank: Bank) {
    let server = bank.serve().await;
    let first = server.post("/orders").with("x-tx", "cancelled savepoint").await;
    first.refused(503, "store_unavailable");
    assert_eq!(bank.entries().await, 0);
    server.post("/orders").until_answered().await.ran(201);
    assert_eq!(bank.entries().await, 1);
}

async fn a_rollback_frees_the_key_unless_the_handler_took_an_attempt(bank: Bank) {
    let server = bank.serve().await;
    server.post("/bare").status(500).await.ran(500);
    server.post("/bare").body("other").await.ran(201);

    // Its call to another service may stand, and another request would get other downstream keys.
    server.post("/orders").act("panic").send().await.unwrap_err();
    server.post("/orders").body("other").await.refused(422, "key_reused");
    let failed = server.post("/orders").status(500).await.ran(500);
    server.post("/orders").body("other").await.refused(422, "key_reused");
    let retry = server.post("/orders").await.ran(201);
    assert_eq!(retry.json()["charge"], failed.json()["charge"]);
    assert_eq!(bank.entries().await, 2);
}

async fn a_handler_can_undo_its_writes_and_still_redirect(bank: Bank) {
    let server = bank.serve().await;
    for call in [server.post("/optional"), server.post("/optional").keyless()] {
        let before = bank.entries().await;
        call.clone().status(303).act("roll-back").await.ran(303);
        assert_eq!(bank.entries().await, before);
        call.await.ran(201);
        assert_eq!(bank.entries().await, before + 1);
    }
}

async fn copies_at_once_commit_once_and_replays_refuse_nobody(bank: Bank) {
    // The copies queue for two connections, and how fast they get through is not the point.
    let serve = || bank.serve_on(bank.instance(&bank.url).store_timeout(Duration::from_secs(60)));
    let servers = [serve().await, serve().await];
    let wave = || join_all((0..50).map(|at| servers[at % 2].post("/orders").into_future()));
    for reply in wave().await {
        match reply.status {
            201 => assert_eq!(reply.json()["run"], 1),
            _ => drop(reply.refused(409, "in_progress")),
        }
    }
    assert!(wave().await.iter().all(|reply| reply.is_replay()));
    let distinct = (0..50).map(|key| servers[key % 2].post("/orders").key(key).into_future());
    assert!(join_all(distinct).await.iter().all(|reply| reply.status == 201));
    assert_eq!((bank.entries().await, bank.shop.runs()), (51, 51));
}

#[tokio::test]
async fn holding_a_key_takes_no_predicate_lock() {
    let bank = Bank::open(Some(idem_runtime::Isolation::Serializable)).await;
    let fails_on_a_lock = "SELECT 1 / (count(*) = 0)::int FROM pg_locks \
                           WHERE mode = 'SIReadLock' AND pid = pg_backend_pid()";
    bank.serve().await.post("/orders").with("x-sql", fails_on_a_lock).await.ran(201);
}

async fn a_key_is_bound_until_it_expires(bank: Bank) {
    let server = bank.serve().await;
    server.post("/orders").await.ran(201);
    server.post("/orders").body("other").await.refused(422, "key_reused");
    server.post("/brief").await.ran(201);
    tokio::time::sleep(Duration::from_millis(1100)).await;
    server.post("/brief").body("other").await.ran(201);
}

async fn a_lost_commit_reply_gives_503_and_then_the_replay(bank: Bank) {
    let link = Proxy::to(reqwest::Url::parse(&bank.url).unwrap().port().unwrap()).await;
    let server = bank.serve_on(bank.instance(&link.reroute(&bank.url))).await;
    link.lose_reply_to(b"COMMIT AND CHAIN");
    server.post("/orders").await.refused(503, "store_unavailable");
    assert!(server.post("/orders").await.is_replay());
    assert_eq!(bank.entries().await, 1);
}

async fn a_silent_transaction_ends_with_its_lease(bank: Bank) {
    let logs = Logs::capture();
    let (server, other) = (bank.serve().await, bank.serve().await);
    let silent = server.post("/leased").act("hold").spawn();
    bank.shop.started(1).await;
    let successor = other.post("/leased").until_answered().await.ran(201);
    bank.shop.open_gate();
    silent.await.unwrap().refused(503, "store_unavailable");
    logs.have(&["ERROR", "raise `lease`"]);
    server.post("/leased").await.replays(&successor);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn a_client_that_falls_silent_in_a_large_result_frees_its_key() {
    let bank = Bank::open(None).await;
    let link = Proxy::to(reqwest::Url::parse(&bank.url).unwrap().port().unwrap()).await;
    let silent = bank.serve_on(bank.instance(&link.reroute(&bank.url))).await;
    link.stall_after(b"repeat(");
    let large = "SELECT repeat('x', 1000000) FROM generate_series(1, 200)";
    let _stuck = silent.post("/leased").with("x-sql", large).spawn();
    let blocked = "SELECT FROM pg_stat_activity
                   WHERE datname = current_database() AND wait_event = 'ClientWrite'";
    let is_blocked = async || sqlx::query(blocked).fetch_optional(&bank.pool).await.unwrap();
    eventually("the server waits to send", is_blocked).await;
    let retry = bank.serve().await;
    let retry =
        tokio::time::timeout(Duration::from_secs(10), retry.post("/leased").until_answered());
    retry.await.expect("the key stayed locked for ten leases").ran(201);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn waiters_hold_no_connection_and_a_handler_outlives_its_client() {
    let bank = Bank::open(None).await;
    let server = bank.serve().await;
    let client = server.post("/patient").act("hold").spawn();
    bank.shop.started(1).await;
    client.abort();
    let waiters: Vec<_> = (0..20).map(|_| server.post("/patient").spawn()).collect();
    server.post("/orders").await.ran(201);
    bank.shop.open_gate();
    for waiter in waiters {
        assert!(waiter.await.unwrap().is_replay());
    }
    assert_eq!(bank.entries().await, 2);
}

#[tokio::test]
async fn a_route_can_move_between_plain_and_tx_during_a_deploy() {
    let bank = Bank::open(None).await;
    let (new, old) = (bank.serve().await, bank.shop.serve(bank.instance(&bank.url)).await);
    let failing = old.post("/orders").act("hold").status(500).spawn();
    bank.shop.started(1).await;
    new.post("/orders").await.refused(409, "in_progress");

    // A plain handler does not see the lock, so here it is the commit that finds the conflict.
    let overtaken = new.post("/orders").key("L").act("hold").spawn();
    bank.shop.started(2).await;
    old.post("/orders").key("L").await.ran(201);
    bank.shop.open_gate();
    overtaken.await.unwrap().refused(503, "store_unavailable");

    failing.await.unwrap().ran(500);
    let retry = new.post("/orders").await.ran(201);
    assert_eq!(retry.json()["is_retry"], true);
    old.post("/orders").await.replays(&retry);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn each_misconfiguration_commits_nothing_and_names_its_fix() {
    let (logs, bank) = (Logs::capture(), Bank::open(None).await);
    let (server, in_memory) = (bank.serve().await, bank.serve_on(Idempotency::default()).await);
    for (call, fix) in [
        (server.post("/careful"), "remove `on_crash"),
        (server.post("/available"), "remove `on_store_error"),
        (server.post("/plain"), "add `#[idempotent]`"),
        (server.post("/twice"), "extracted twice"),
        (server.post("/orders").with("x-tx", "kept"), "past the handler's end"),
        (in_memory.post("/orders"), "needs PostgreSQL"),
    ] {
        call.await.refused(500, "misconfigured");
        logs.have(&["ERROR", fix]);
    }
    server.post("/orders").until_answered().await.ran(201);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn the_chosen_level_applies_and_nothing_stays_in_the_session() {
    #[idempotent]
    async fn level(_: User, mut tx: Tx) -> String {
        sqlx::query_scalar("SHOW transaction_isolation").fetch_one(&mut *tx).await.unwrap()
    }

    let bank = Bank::open(None).await;
    let pool =
        sqlx::postgres::PgPoolOptions::new().max_connections(1).connect_lazy(&bank.url).unwrap();
    let session = async || -> Vec<String> {
        let state =
            "SELECT name || setting FROM pg_settings UNION ALL SELECT locktype FROM pg_locks
                     WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
        sqlx::query_scalar(state).fetch_all(&pool).await.unwrap()
    };
    // PL/pgSQL adds settings of its own to the list when a session first uses it.
    sqlx::raw_sql("DO 'BEGIN END'").execute(&pool).await.unwrap();
    let before = session().await;
    let store = idem_runtime::PostgresStore::new(pool.clone());
    let store = store.isolation(idem_runtime::Isolation::Serializable);
    let routes = axum::Router::new().route("/", axum::routing::post(level));
    let server = crate::harness::Server::start(routes.layer(Idempotency::new(store))).await;
    assert_eq!(server.post("/").await.body, "serializable");
    assert_eq!(session().await, before);
}

#[tokio::test]
async fn a_test_lends_a_transaction_to_inner() {
    #[idempotent(scope = "global", inner = write_inner)]
    async fn write(mut tx: Tx) {
        sqlx::query("INSERT INTO ledger VALUES (1)").execute(&mut *tx).await.unwrap();
    }

    let _ = write;
    let bank = Bank::open(None).await;
    let test = TestTx::begin(&bank.pool).await.unwrap();
    write_inner(test.tx()).await;
    let seen = sqlx::query_scalar::<_, i32>("SELECT entry FROM ledger");
    assert_eq!(seen.fetch_one(&mut *test.tx()).await.unwrap(), 1);
    drop(test);
    eventually("it has rolled back", async || (bank.pool.num_idle() > 0).then_some(())).await;
    assert_eq!(bank.entries().await, 0);
}
