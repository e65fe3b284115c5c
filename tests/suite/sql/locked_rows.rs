//! Another session locks rows of the store's table. That holds up only their own keys.

use std::time::Duration;

use axum::{Router, extract::State, http::HeaderMap, response::Response, routing::post};
use futures_util::future::join_all;
use idem_runtime::{
    Attempt, Idempotency, Isolation, Store, StoreError, idempotent,
    store::{Condition, Put, RecordId, Write},
};
use idem_tests::eventually;
use sqlx::AssertSqlSafe;
use tokio::time::{sleep, timeout};

use crate::harness::{Server, Shop, User, pool_of};

const LONG: Duration = Duration::from_secs(600);
/// Only a call that waits for the lock takes this long.
const HANG: Duration = Duration::from_secs(20);
/// More than the store has connections.
const LOCKED: u8 = 12;

fn id(number: u8) -> RecordId {
    RecordId::from_bytes([number; 16])
}

async fn write(
    store: &impl Store,
    number: u8,
    condition: Condition<'_>,
    lifetime: Duration,
) -> Result<Write, StoreError> {
    let record = b"record"[..].into();
    let write = store.write(Put::new(id(number), &record, lifetime).condition(condition));
    timeout(HANG, write).await.expect("the write waits for the lock")
}

/// Resends as the engine does.
async fn write_unlocked(store: &impl Store, number: u8, lifetime: Duration) {
    let send = async || match write(store, number, Condition::AbsentOrPrefix(b""), lifetime).await {
        Err(StoreError::Busy(_)) => None,
        answer => Some(answer.unwrap()),
    };
    assert_eq!(eventually("the write is answered", send).await, Write::Done);
}

macro_rules! on_database {
    ($name:ident: $db:ident, $store:ident, $tx:ty, ids: $ids:literal, id: $id:literal, waits: $waits:literal) => {
        mod $name {
            use idem_runtime::$store;

            use super::*;

            type Pool = sqlx::Pool<sqlx::$db>;

            async fn open() -> ($store, Pool) {
                let url = idem_tests::$db::shared_database().await;
                let store = $store::new(pool_of(3, &url));
                store.migrate().await.unwrap();
                (store, pool_of(2, &url))
            }

            /// Locks each row by its key, so that no gap between them is locked.
            async fn lock_all(admin: &Pool) -> sqlx::Transaction<'static, sqlx::$db> {
                let ids: Vec<String> = sqlx::query_scalar($ids).fetch_all(admin).await.unwrap();
                let mut locker = admin.begin().await.unwrap();
                for id in ids {
                    let id = format!($id, id);
                    let lock =
                        format!("SELECT 1 FROM idempotency_records WHERE id = {id} FOR UPDATE");
                    sqlx::raw_sql(AssertSqlSafe(lock)).execute(&mut *locker).await.unwrap();
                }
                locker
            }

            async fn waiting_sessions(admin: &Pool) -> i64 {
                sqlx::query_scalar($waits).fetch_one(admin).await.unwrap()
            }

            #[tokio::test]
            async fn each_call_that_needs_a_locked_row_is_busy() {
                let (store, admin) = open().await;
                write_unlocked(&store, 0, Duration::from_millis(1)).await;
                join_all((1..=LOCKED).map(|at| write_unlocked(&store, at, LONG))).await;
                sleep(Duration::from_millis(5)).await;
                let locker = lock_all(&admin).await;

                let is_busy = |error| matches!(error, StoreError::Busy(_));
                assert!(write(&store, 0, Condition::Absent, LONG).await.is_err_and(is_busy));
                let locked = (1..=LOCKED).map(async |at| {
                    for condition in [Condition::Prefix(b"rec"), Condition::AbsentOrPrefix(b"rec")]
                    {
                        assert!(write(&store, at, condition, LONG).await.is_err_and(is_busy));
                    }
                    let removal = timeout(HANG, store.remove(id(at), b"rec")).await.unwrap();
                    assert!(removal.is_err_and(is_busy));
                    let duplicate = write(&store, at, Condition::Absent, LONG).await.unwrap();
                    assert_eq!(duplicate, Write::Blocked("record".into()));
                });
                let others = (100..140).map(|at| write_unlocked(&store, at, LONG));
                tokio::join!(join_all(locked), join_all(others));
                assert_eq!(waiting_sessions(&admin).await, 0);

                locker.rollback().await.unwrap();
                join_all((0..=LOCKED).map(|at| write_unlocked(&store, at, LONG))).await;
            }

            #[tokio::test]
            async fn unrelated_keys_are_served_while_running_ones_are_locked() {
                let (store, admin) = open().await;
                serves_unrelated_keys(store, &admin).await;
            }

            pub(super) async fn serves_unrelated_keys(store: $store, admin: &Pool) {
                let shop = Shop::default();
                let server = shop.serve(Idempotency::new(store).store_timeout(HANG)).await;
                let call = |key: u8| server.post("/leased").key(key);
                let running: Vec<_> =
                    (0..LOCKED).map(|key| call(key).act("hold").spawn()).collect();
                shop.started(LOCKED.into()).await;
                let locker = lock_all(admin).await;

                // First the renewals meet the locks, and then the responses do too.
                for keys in [100..120, 120..140] {
                    sleep(Duration::from_secs(1)).await;
                    assert_eq!(waiting_sessions(admin).await, 0);
                    for key in keys {
                        let first = server.post("/orders").key(key).await.ran(201);
                        server.post("/orders").key(key).await.replays(&first);
                    }
                    shop.open_gate();
                }

                locker.rollback().await.unwrap();
                for (key, reply) in (0..).zip(join_all(running).await) {
                    call(key).until_answered().await.replays(&reply.unwrap().ran(201));
                }
                assert_eq!(shop.runs(), usize::from(LOCKED) + 40);
            }

            #[idempotent]
            async fn in_tx(
                shop: State<Shop>,
                user: User,
                _tx: $tx,
                attempt: Attempt,
                headers: HeaderMap,
            ) -> Response {
                shop.handle(&user, &attempt, &headers).await
            }

            #[tokio::test]
            async fn a_tx_whose_row_is_locked_gives_its_connection_back() {
                for level in [Isolation::ReadCommitted, Isolation::Serializable] {
                    let ((store, admin), shop) = (open().await, Shop::default());
                    let idempotency = Idempotency::new(store.isolation(level)).store_timeout(HANG);
                    let routes = Router::new().route("/", post(in_tx)).with_state(shop.clone());
                    let server = Server::start(routes.layer(idempotency)).await;
                    let call = |key: u8| server.post("/").key(key);
                    // These take every connection that transactions may have.
                    let running = [0, 1].map(|key| call(key).act("hold").spawn());
                    shop.started(2).await;
                    let locker = lock_all(&admin).await;
                    shop.open_gate();

                    for reply in timeout(HANG, join_all(running)).await.unwrap() {
                        assert_eq!(reply.unwrap().status, 503);
                    }
                    assert_eq!(waiting_sessions(&admin).await, 0);
                    let retry = timeout(HANG, call(0).into_future()).await.unwrap();
                    assert!([409, 503].contains(&retry.status), "{retry:?}");
                    call(2).await.ran(201);
                    locker.rollback().await.unwrap();
                    call(0).until_answered().await.ran(201);
                }
            }
        }
    };
}

on_database!(
    postgres: Postgres, PostgresStore, idem_runtime::Tx,
    ids: "SELECT id::text FROM idempotency_records",
    id: "'{}'",
    waits: "SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event_type = 'Lock'"
);
// The list of lock waits is a cached one, so this counts the statements that take long.
on_database!(
    mysql: MySql, MySqlStore, idem_runtime::mysql::Tx,
    ids: "SELECT HEX(id) FROM idempotency_records",
    id: "X'{}'",
    waits: "SELECT count(*) FROM information_schema.processlist
            WHERE db = DATABASE() AND command <> 'Sleep' AND time > 1"
);

#[tokio::test]
async fn on_postgres_deferred_triggers_keep_the_lock_timeout_of_their_handler() {
    let pool: sqlx::PgPool = pool_of(2, &idem_tests::Postgres::shared_database().await);
    let store = idem_runtime::PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let schema = "
        CREATE TABLE ledger (entry int); CREATE TABLE seen (timeout text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN INSERT INTO seen VALUES (current_setting('lock_timeout')); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER note AFTER INSERT ON ledger INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()";
    sqlx::raw_sql(schema).execute(&pool).await.unwrap();
    let work = async |mut tx: idem_runtime::Tx| {
        sqlx::query("SET LOCAL lock_timeout = '7s'").execute(&mut *tx).await?;
        sqlx::query("INSERT INTO ledger VALUES (1)").execute(&mut *tx).await.map(drop)
    };
    Idempotency::new(store).once("work", 1).run_with_tx(work).await.unwrap();
    let seen: String = sqlx::query_scalar("SELECT * FROM seen").fetch_one(&pool).await.unwrap();
    assert_eq!(seen, "7s");
}

#[tokio::test]
async fn unrelated_keys_are_served_on_postgres_behind_a_pooler() {
    let url = idem_tests::Postgres::shared_database().await;
    let pooler = crate::postgres::pooler::supported(&url, 4).await;
    let store = idem_runtime::PostgresStore::new(pool_of(1, &pooler.url));
    store.migrate().await.unwrap();
    postgres::serves_unrelated_keys(store, &pool_of(2, &url)).await;
}
