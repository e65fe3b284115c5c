//! `Tx` on the store's side: the contract, a wrapper, a shared pool, and `once`.

use std::time::Duration;

use axum::{Router, extract::State, routing::post};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use idem_runtime::{
    Idempotency, Isolation, OnceError, PostgresStore, Store, StoreError, Tx, idempotent,
    store::{Begun, Entry, Hold, Put, RecordId, Source, TransactionalStore, Write},
    testing::check_transactions,
};
use idem_tests::eventually;
use sqlx::{PgPool, postgres::PgPoolOptions};

use super::bank::Bank;
use crate::harness::{Server, Shop, User, pool};

async fn insert(tx: &mut Tx) {
    sqlx::query("INSERT INTO ledger VALUES (NULL)").execute(&mut **tx).await.unwrap();
}

#[tokio::test]
async fn postgres_keeps_the_contract_at_every_level() {
    let bank = Bank::open(None).await;
    for level in [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable] {
        let store = PostgresStore::new(pool(&bank.url)).isolation(level);
        check_transactions(store, insert, async || bank.entries().await).await;
    }
}

/// A user's wrapper. A careless one takes no hold.
struct Wrapper {
    store: PostgresStore,
    is_careless: bool,
}

impl Store for Wrapper {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.store.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.store.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.store.remove(id, prefix).await
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Some(self)
    }
}

impl TransactionalStore for Wrapper {
    fn begin(
        &self,
        hold: Option<Hold>,
        lease: Duration,
    ) -> BoxFuture<'_, Result<Begun, StoreError>> {
        self.store.transactions().unwrap().begin(hold.filter(|_| !self.is_careless), lease)
    }
}

#[tokio::test]
async fn a_wrapped_store_lends_its_transactions() {
    let bank = Bank::open(None).await;
    let store = Wrapper { store: PostgresStore::new(pool(&bank.url)), is_careless: false };
    let server = bank.serve_on(Idempotency::new(store)).await;
    let first = server.post("/orders").await.ran(201);
    server.post("/orders").await.replays(&first);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
#[should_panic = "a live record must block a hold"]
async fn the_contract_names_the_rule_that_a_store_breaks() {
    let bank = Bank::open(None).await;
    let store = Wrapper { store: PostgresStore::new(pool(&bank.url)), is_careless: true };
    check_transactions(store, insert, async || bank.entries().await).await;
}

#[idempotent]
async fn greedy(State(pool): State<PgPool>, _: User, mut tx: Tx) {
    insert(&mut tx).await;
    sqlx::query("SELECT pg_sleep(0.01)").execute(&pool).await.unwrap();
}

fn pool_of(size: u32, url: &str) -> PgPool {
    let options = PgPoolOptions::new().acquire_timeout(Duration::from_secs(600));
    options.max_connections(size).connect_lazy(url).unwrap()
}

#[tokio::test]
async fn handlers_that_also_query_the_pool_do_not_deadlock() {
    let bank = Bank::open(None).await;
    let shared = pool_of(10, &bank.url);
    let routes = Router::new().route("/", post(greedy)).with_state(shared.clone());
    let server = Server::start(routes.layer(Idempotency::new(PostgresStore::new(shared)))).await;
    let calls = join_all((0..30).map(|key| server.post("/").key(key).until_answered()));
    assert!(calls.await.iter().all(|reply| reply.status == 200));
    assert_eq!(bank.entries().await, 30);
}

#[tokio::test]
async fn replays_go_on_while_transactions_hold_the_whole_pool_or_their_cap() {
    for (pool_size, cap) in [(3, 3), (10, 3)] {
        let bank = Bank::open(None).await;
        let store = PostgresStore::new(pool_of(pool_size, &bank.url)).max_transactions(cap);
        let idempotency = Idempotency::new(store);
        let plain = Shop::default().serve(idempotency.clone()).await;
        let server = bank.serve_on(idempotency).await;
        let (refund, order) = (plain.post("/refunds"), server.post("/orders"));
        let firsts = (refund.clone().await.ran(201), order.clone().await.ran(201));

        let holders = (0..cap).map(|key| order.clone().key(key).act("hold").until_answered());
        let meanwhile = async {
            bank.shop.started(1 + cap).await;
            refund.until_answered().await.replays(&firsts.0);
            order.clone().until_answered().await.replays(&firsts.1);
            let waiting = order.clone().key("new").spawn();
            tokio::time::sleep(Duration::from_millis(1500)).await;
            assert_eq!((waiting.is_finished(), bank.shop.runs()), (false, 1 + cap));
            bank.shop.open_gate();
            waiting.await.unwrap().ran(201);
        };
        let (held, ()) = tokio::join!(join_all(holders), meanwhile);
        assert!(held.iter().all(|reply| reply.status == 201));
    }
}

#[tokio::test]
async fn a_consumer_commits_its_writes_with_its_value() {
    let bank = Bank::open(None).await;
    let idempotency = bank.instance(&bank.url);
    let consume = |result: Result<u32, &'static str>| {
        idempotency.once("message", 7).run_with_tx(async move |mut tx: Tx| {
            insert(&mut tx).await;
            result
        })
    };
    assert_eq!(consume(Err("no stock")).await, Err(OnceError::Failed("no stock")));
    assert_eq!(bank.entries().await, 0);
    assert_eq!((consume(Ok(1)).await, consume(Ok(2)).await), (Ok(1), Ok(1)));
    assert_eq!(bank.entries().await, 1);
}

/// A client can leave while its transaction begins. If that cost a connection, a busy server would
/// spend its time on opening new ones.
#[tokio::test]
async fn a_transaction_that_is_given_up_as_it_begins_keeps_its_connection() {
    let bank = Bank::open(None).await;
    // A quick server could otherwise let a transaction begin within one poll.
    let options = PgPoolOptions::new().max_connections(4);
    let options =
        options.before_acquire(|_, _| tokio::task::yield_now().map(|()| Ok(true)).boxed());
    let shared = options.connect_lazy(&bank.url).unwrap();
    let store = PostgresStore::new(shared.clone());
    let begin = || store.transactions().unwrap().begin(None, Duration::from_secs(60));
    let at_rest = || {
        let size = async || Some(shared.size()).filter(|size| shared.num_idle() == *size as usize);
        eventually("every connection is idle", size)
    };
    let Ok(Begun::Open(first)) = begin().await else { panic!("no transaction began") };
    first.rollback().await.unwrap();
    let connections = at_rest().await;

    assert!(begin().now_or_never().is_none());
    assert!(shared.num_idle() < connections as usize);
    assert_eq!(at_rest().await, connections);
}

#[tokio::test]
async fn a_transaction_sheds_a_connection_that_is_read_only() {
    let bank = Bank::open(None).await;
    let shared = pool_of(1, &bank.url);
    // The session stays so, as does one with a primary that has become a standby.
    sqlx::raw_sql("SET default_transaction_read_only = on").execute(&shared).await.unwrap();
    let server = bank.serve_on(Idempotency::new(PostgresStore::new(shared))).await;
    server.post("/bare").until_answered().await.ran(201);
    assert_eq!((bank.shop.runs(), bank.entries().await), (1, 1));
}

#[tokio::test]
async fn a_transaction_without_a_key_sheds_a_read_only_connection_too() {
    let bank = Bank::open(None).await;
    let shared = pool_of(1, &bank.url);
    sqlx::raw_sql("SET default_transaction_read_only = on").execute(&shared).await.unwrap();
    let server = bank.serve_on(Idempotency::new(PostgresStore::new(shared))).await;
    server.post("/optional").keyless().until_answered().await.ran(201);
    assert_eq!((bank.shop.runs(), bank.entries().await), (1, 1));
}

/// The server logs the text of a script that fails, and shows it to other sessions while it runs.
#[tokio::test]
async fn the_script_that_commits_has_no_response_in_its_text() {
    let bank = Bank::open(None).await;
    let spy = "CREATE TABLE scripts (text text);
               CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS
               $$BEGIN INSERT INTO scripts VALUES (current_query()); RETURN NULL; END$$;
               CREATE TRIGGER spy AFTER INSERT ON idempotency_records EXECUTE FUNCTION spy()";
    sqlx::raw_sql(spy).execute(&bank.pool).await.unwrap();
    // The trigger must still find its table.
    let server = bank.serve().await;
    let call = server.post("/optional").with("x-sql", "SET LOCAL search_path TO acme");
    call.act("sized").with("x-size", 5000).await.ran(201);
    let script = sqlx::query_scalar("SELECT text FROM scripts WHERE text LIKE '%COMMIT%'");
    let script: String = script.fetch_one(&bank.pool).await.unwrap();
    assert!(script.len() < 2500, "{script}");
}

#[tokio::test]
async fn no_write_commits_if_a_trigger_drops_the_record() {
    let bank = Bank::open(None).await;
    let drop = "CREATE FUNCTION drop_row() RETURNS trigger LANGUAGE plpgsql AS
                $$BEGIN RETURN NULL; END$$;
                CREATE TRIGGER drop_row BEFORE INSERT ON idempotency_records
                FOR EACH ROW EXECUTE FUNCTION drop_row()";
    sqlx::raw_sql(drop).execute(&bank.pool).await.unwrap();
    bank.serve().await.post("/bare").await.refused(503, "store_unavailable");
    assert_eq!(bank.entries().await, 0);
}

/// After a new key, the next request tries its transaction before it reads.
#[tokio::test]
async fn a_replay_that_follows_a_new_key_needs_no_connection_of_the_apps() {
    let bank = Bank::open(None).await;
    let shared = pool_of(1, &bank.url);
    let server = bank.serve_on(Idempotency::new(PostgresStore::new(shared.clone()))).await;
    let first = server.post("/bare").await.ran(201);
    let held = shared.acquire().await.unwrap();
    server.post("/bare").await.replays(&first);
    drop(held);

    let second = server.post("/bare").key(2).await.ran(201);
    sqlx::raw_sql("SET default_transaction_read_only = on").execute(&shared).await.unwrap();
    server.post("/bare").key(2).await.replays(&second);
    assert_eq!(bank.entries().await, 2);
}

#[tokio::test]
async fn a_new_key_whose_transaction_is_slow_to_begin_runs_once() {
    let bank = Bank::open(None).await;
    let shared = PgPoolOptions::new().max_connections(1).before_acquire(|_, _| {
        tokio::time::sleep(Duration::from_millis(100)).map(|()| Ok(true)).boxed()
    });
    let store = PostgresStore::new(shared.connect_lazy(&bank.url).unwrap());
    let server = bank.serve_on(Idempotency::new(store)).await;
    for key in 0..3 {
        server.post("/bare").key(key).await.ran(201);
    }
    assert_eq!((bank.shop.runs(), bank.entries().await), (3, 3));
}

#[tokio::test]
async fn a_handlers_role_needs_no_right_on_the_stores_schema() {
    let bank = Bank::open(None).await;
    let create = r#"CREATE SCHEMA "it's \ private""#;
    sqlx::raw_sql(create).execute(&bank.pool).await.unwrap();
    let own = PgPoolOptions::new().after_connect(|connection, _| {
        let set = sqlx::raw_sql(r#"SET search_path TO "it's \ private", public"#);
        sqlx::Executor::execute(connection, set).map(|done| done.map(drop)).boxed()
    });
    let hide = "ALTER TABLE idempotency_records RENAME TO unused_records";
    sqlx::raw_sql(hide).execute(&bank.pool).await.unwrap();
    let own = own.connect_lazy(&bank.url).unwrap();
    sqlx::raw_sql(PostgresStore::SCHEMA).execute(&own).await.unwrap();
    let server = bank.serve_on(Idempotency::new(PostgresStore::new(own))).await;
    let first = server.post("/orders").with("x-sql", "SET LOCAL ROLE pg_monitor").await.ran(201);
    server.post("/orders").await.replays(&first);
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn a_schema_without_the_procedures_fails_at_start_up_until_it_is_migrated() {
    let bank = Bank::open(None).await;
    for name in ["begin", "write_record", "write_checkpoint"] {
        let drop = sqlx::AssertSqlSafe(format!("DROP PROCEDURE idempotency_{name}"));
        sqlx::raw_sql(drop).execute(&bank.pool).await.unwrap();
        let store = PostgresStore::new(pool(&bank.url));
        let error = store.check().await.unwrap_err().to_string();
        assert!(error.contains("PostgresStore::SCHEMA"), "{error}");
        store.migrate().await.unwrap();
        store.check().await.unwrap();
        bank.serve_on(Idempotency::new(store)).await.post("/bare").key(name).await.ran(201);
    }
}
