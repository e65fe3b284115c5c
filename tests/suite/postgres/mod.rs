//! PostgreSQL: start-up, upkeep and a pool that the app shares.

mod failover;
mod operations;
pub mod pooler;
mod schema;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, PostgresStore, Store, StoreError,
    store::{Condition, Priority, Put, RecordId, Source, Write},
};
use idem_tests::{Postgres, eventually, free_port};
use sqlx::{PgPool, migrate::Migrator, postgres::PgPoolOptions};

use crate::{
    harness::{Certificates, Logs, Shop, pool},
    redis::server::failure,
};

async fn migrated(pool: &PgPool) -> PostgresStore {
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    store
}

async fn fill(pool: &PgPool, rows: i32, seconds_left: i32) {
    let insert = "INSERT INTO idempotency_records
                  SELECT gen_random_uuid(), now() + $2 * interval '1s', '' FROM generate_series(1, $1)";
    sqlx::query(insert).bind(rows).bind(seconds_left).execute(pool).await.unwrap();
}

async fn number(pool: &PgPool, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(pool).await.unwrap()
}

#[tokio::test]
async fn eight_instances_migrate_at_once_beside_the_apps_migrations() {
    let (url, files) = (Postgres::shared_database().await, tempfile::tempdir().unwrap());
    let migrate_app = async |name: &str, sql: &str| {
        std::fs::write(files.path().join(name), sql).unwrap();
        Migrator::new(files.path()).await.unwrap().run(&pool(&url)).await.unwrap();
    };
    migrate_app("1_orders.sql", "CREATE TABLE orders ()").await;
    for started in join_all((0..8).map(|_| Idempotency::connect(&url))).await {
        started.unwrap();
    }
    migrate_app("2_refunds.sql", "CREATE TABLE refunds ()").await;
    assert_eq!(number(&pool(&url), "SELECT count(*) FROM _sqlx_migrations").await, 2);
}

#[tokio::test]
async fn a_missing_table_is_named_and_the_public_schema_makes_it() {
    let (logs, pool) = (Logs::capture(), pool(&Postgres::shared_database().await));
    let server = Shop::default().serve(Idempotency::new(PostgresStore::new(pool.clone()))).await;
    server.post("/orders").await.refused(503, "store_unavailable");
    logs.have(&["ERROR", "PostgresStore::migrate"]);
    // The store is not down, so `on_store_error = "run"` does not apply.
    server.post("/available").await.refused(503, "store_unavailable");
    sqlx::raw_sql(PostgresStore::SCHEMA).execute(&pool).await.unwrap();
    server.post("/orders").await.ran(201);
}

#[tokio::test]
async fn a_sweep_takes_expired_rows_and_waits_for_none() {
    let pool = pool(&Postgres::shared_database().await);
    let store = migrated(&pool).await;
    fill(&pool, 2500, -1).await;
    fill(&pool, 10, 600).await;
    let mut claim = pool.begin().await.unwrap();
    let lock = "SELECT FROM idempotency_records ORDER BY expires_at LIMIT 1 FOR UPDATE";
    sqlx::query(lock).execute(&mut *claim).await.unwrap();
    assert_eq!(store.sweep().await.unwrap(), 2499);
    claim.rollback().await.unwrap();
    assert_eq!(store.sweep().await.unwrap(), 1);
    assert_eq!(number(&pool, "SELECT count(*) FROM idempotency_records").await, 10);
}

/// Counts pages, not time. The plans are made while the table is small, as in a new deployment.
#[tokio::test]
async fn a_claim_touches_as_few_pages_among_a_million_rows_as_among_a_thousand() {
    let postgres = Postgres::start().await;
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&postgres.url()).unwrap();
    migrated(&pool).await;
    let store = PostgresStore::new(pool.clone());
    let prepare = "ALTER TABLE idempotency_records SET (autovacuum_enabled = false), SET UNLOGGED;
                   CREATE FUNCTION publish() RETURNS trigger LANGUAGE plpgsql
                   AS 'BEGIN PERFORM pg_stat_force_next_flush(); RETURN NULL; END';
                   CREATE TRIGGER publish AFTER DELETE ON idempotency_records
                   EXECUTE FUNCTION publish()";
    sqlx::raw_sql(prepare).execute(&pool).await.unwrap();
    let pages = async || {
        // Only the store's own session can publish its counts, and a removal makes it do so.
        assert!(!store.remove(RecordId::from_bytes([0; 16]), b"").await.unwrap());
        store.read(RecordId::from_bytes([0; 16]), Source::Any).await.unwrap();
        sqlx::query("SELECT pg_stat_force_next_flush()").execute(&pool).await.unwrap();
        let touched = "SELECT heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit
                       FROM pg_statio_user_tables WHERE relname = 'idempotency_records'";
        number(&pool, touched).await
    };
    let mut costs = Vec::new();
    for rows in [1000, 999_000] {
        fill(&pool, rows, 600).await;
        let before = pages().await;
        for _ in 0..100 {
            let (id, record) = (RecordId::from_bytes(rand::random()), Arc::from([1; 46]));
            let written = store.write(Put::new(id, &record, Duration::from_secs(60))).await;
            assert_eq!(written.unwrap(), Write::Done);
        }
        costs.push(pages().await - before);
    }
    // The indexes are one level deeper.
    assert!(costs[0] > 0 && costs[1] < 2 * costs[0], "{costs:?}");
}

#[tokio::test]
async fn a_lease_outlasts_an_app_that_holds_the_whole_pool() {
    for acquire_timeout in [Duration::from_secs(30), Duration::from_millis(90)] {
        let (url, shop) = (Postgres::shared_database().await, Shop::default());
        let other = shop.serve(Idempotency::connect(&url).await.unwrap()).await;
        let options = PgPoolOptions::new().max_connections(2).min_connections(2);
        let shared = options.acquire_timeout(acquire_timeout).connect_lazy(&url).unwrap();
        let take = || eventually("a connection is free", async || shared.acquire().await.ok());
        drop((take().await, take().await));

        let server = shop.serve(Idempotency::new(PostgresStore::new(shared.clone()))).await;
        let first = server.post("/leased").act("hold").spawn();
        shop.started(1).await;
        let _held = (take().await, take().await);
        tokio::time::sleep(Duration::from_secs(2)).await;
        other.post("/leased").await.refused(409, "in_progress");
        shop.open_gate();
        let first = first.await.unwrap().ran(201);
        other.post("/leased").await.replays(&first);
    }
}

#[tokio::test]
async fn a_response_that_the_table_never_takes_is_noted_as_having_run() {
    let (logs, pool) = (Logs::capture(), pool(&Postgres::shared_database().await));
    let idempotency = Idempotency::new(migrated(&pool).await);
    let limit = "ALTER TABLE idempotency_records ADD CHECK (length(record) < 1000)";
    sqlx::raw_sql(limit).execute(&pool).await.unwrap();
    let server = Shop::default().serve(idempotency.detached_timeout(Duration::from_secs(2))).await;
    let large = server.post("/leased").act("sized").with("x-size", 5000);
    large.clone().await.ran(201);
    let retry = large.until_answered().await;
    assert_eq!(retry.json()["location"], "/orders/1");
    retry.refused(410, "response_not_stored");
    let logged = async || logs.text().contains("a retry gets 410").then_some(());
    eventually("the loss is logged", logged).await;
}

#[tokio::test]
async fn an_error_that_is_not_known_is_neither_an_outage_nor_lasting() {
    let pool = pool(&Postgres::shared_database().await);
    let store = migrated(&pool).await;
    let fail = "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN RAISE internal_error; END';
                CREATE TRIGGER fail AFTER INSERT ON idempotency_records EXECUTE FUNCTION fail()";
    sqlx::raw_sql(fail).execute(&pool).await.unwrap();
    let (id, record) = (RecordId::from_bytes([1; 16]), Arc::from([1; 46]));
    let written = store.write(Put::new(id, &record, Duration::from_secs(60))).await;
    assert!(matches!(written, Err(StoreError::Failed(_))), "{written:?}");
}

#[tokio::test]
async fn tls_and_passwords_work_and_a_wrong_url_fails_with_its_cause() {
    let (files, mut postgres) = (Certificates::new(), Postgres::start().await);
    let create = "CREATE USER app SUPERUSER PASSWORD 'hunter2'";
    sqlx::raw_sql(create).execute(&pool(&postgres.url())).await.unwrap();
    for (name, pem) in [("server.crt", "cert"), ("server.key", "key")] {
        postgres.write_file(name, &std::fs::read_to_string(files.path(pem)).unwrap());
    }
    postgres.write_file("postgresql.auto.conf", "ssl = on");
    let rules = "hostssl all app 127.0.0.1/32 scram-sha-256\nhost all idem 127.0.0.1/32 trust";
    postgres.write_file("pg_hba.conf", rules);
    postgres.restart().await;

    let port = postgres.port.to_string();
    let untrusted = format!("postgres://app:hunter2@127.0.0.1:{port}/postgres?sslmode=verify-full");
    let url = format!("{untrusted}&sslrootcert={}", files.path("ca"));
    let server = Shop::default().serve(Idempotency::connect(&url).await.unwrap()).await;
    let first = server.post("/orders").await.ran(201);
    let error = PostgresStore::new(pool(&untrusted)).check().await.unwrap_err();
    assert!(matches!(error, StoreError::Denied(_)), "{error}");
    for (url, cause) in [
        (untrusted, "certificate"),
        (url.replace("hunter2", "hunter2x"), "password authentication failed"),
        (url.replace("/postgres?", "/shop?"), "does not exist"),
        (url.replace(&port, &free_port().to_string()), "refused"),
        (url.replace(&port, "99999"), "port"),
    ] {
        let message = failure(&url).await;
        assert!(message.contains(cause), "{message}");
    }

    postgres.restart().await;
    let replayed = async || Some(server.post("/orders").await).filter(|reply| reply.status != 503);
    eventually("the store is back", replayed).await.replays(&first);
}

#[tokio::test]
async fn a_sweep_of_a_partitioned_table_takes_only_expired_rows() {
    let pool = pool(&Postgres::shared_database().await);
    let create = "
        CREATE TABLE idempotency_records (id uuid PRIMARY KEY, expires_at timestamptz, record bytea)
            PARTITION BY HASH (id);
        CREATE TABLE a PARTITION OF idempotency_records FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE b PARTITION OF idempotency_records FOR VALUES WITH (MODULUS 2, REMAINDER 1)";
    sqlx::raw_sql(create).execute(&pool).await.unwrap();
    for _ in 0..100 {
        fill(&pool, 1, 600).await;
        fill(&pool, 1, -1).await;
    }
    assert_eq!(migrated(&pool).await.sweep().await.unwrap(), 100);
    let live = "SELECT count(*) FROM idempotency_records WHERE expires_at > now()";
    assert_eq!(number(&pool, live).await, 100);
}

#[tokio::test]
async fn default_privileges_expose_no_record_to_a_public_role() {
    let postgres = Postgres::start().await;
    let admin = pool(&postgres.url());
    let run = async |sql| sqlx::raw_sql(sql).execute(&admin).await.unwrap();
    run("CREATE ROLE anon; CREATE ROLE web; CREATE USER gateway NOINHERIT IN ROLE anon, web;
         CREATE ROLE writers; CREATE USER app IN ROLE writers;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC, anon, web, writers")
    .await;
    let exposed = "SELECT count(*) FROM unnest(ARRAY['anon', 'web', 'gateway']) AS role
                   WHERE has_table_privilege(role, 'idempotency_records', 'SELECT, DELETE')";
    let app_url = postgres.url().replace("idem@", "app@");
    migrated(&admin).await;
    assert_eq!(number(&admin, exposed).await, 0);

    // A table that is there already may have those grants, and only its owner can revoke them.
    run("GRANT ALL ON idempotency_records TO PUBLIC, anon").await;
    Idempotency::connect(&app_url).await.unwrap();
    migrated(&admin).await;
    assert_eq!(number(&admin, exposed).await, 0);
    let server = Shop::default().serve(Idempotency::connect(&app_url).await.unwrap()).await;
    server.post("/orders").await.ran(201);
}

#[tokio::test]
async fn the_store_keeps_to_its_own_connections_and_a_renewal_passes_those_that_are_stuck() {
    let url = Postgres::shared_database().await;
    let (admin, unused) = (pool(&url), pool(&format!("{url}&application_name=store")));
    let store = PostgresStore::new(unused.clone()).own_connections(3);
    store.migrate().await.unwrap();
    let (record, large) = (Arc::from([1; 46]), Arc::from([1; 100_000]));
    let put =
        |id, record| Put::new(RecordId::from_bytes([id; 16]), record, Duration::from_secs(60));
    let own = Condition::Prefix(&[1]);
    for id in 0..=10 {
        store.write(put(id, &record)).await.unwrap();
    }
    // A locked row would stop no write, so a trigger holds up the large ones.
    let hold_up = "
        CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END $$;
        CREATE TRIGGER hold_up BEFORE UPDATE ON idempotency_records FOR EACH ROW
            WHEN (length(NEW.record) > 1000) EXECUTE FUNCTION hold_up()";
    sqlx::raw_sql(hold_up).execute(&admin).await.unwrap();
    let mut locker = admin.begin().await.unwrap();
    sqlx::query("SELECT pg_advisory_xact_lock(1)").execute(&mut *locker).await.unwrap();

    let stuck = join_all((0..10).map(|id| store.write(put(id, &large).condition(own))));
    let renew = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("two wait", async || (number(&admin, waiting).await == 2).then_some(())).await;
        let renewal = put(10, &record).condition(own).priority(Priority::Renewal);
        assert_eq!(store.write(renewal).await.unwrap(), Write::Done);
        locker.rollback().await.unwrap();
    };
    assert!(tokio::join!(stuck, renew).0.iter().all(Result::is_ok));
    let sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'store'";
    assert_eq!((number(&admin, sessions).await, unused.size()), (3, 0));
}
