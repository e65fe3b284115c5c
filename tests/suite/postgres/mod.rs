//! PostgreSQL: start-up, upkeep and a pool that the app shares.

mod failover;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, PostgresStore, Store, StoreError,
    store::{Put, RecordId, Write},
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
    let store = migrated(&pool).await;
    let prepare = "ALTER TABLE idempotency_records SET (autovacuum_enabled = false), SET UNLOGGED";
    sqlx::raw_sql(prepare).execute(&pool).await.unwrap();
    let pages = async || {
        sqlx::query("SELECT pg_stat_force_next_flush()").execute(&pool).await.unwrap();
        let touched = "SELECT heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit
                       FROM pg_statio_user_tables";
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
async fn an_internal_error_leaves_a_write_in_doubt() {
    let pool = pool(&Postgres::shared_database().await);
    let store = migrated(&pool).await;
    let fail = "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN RAISE internal_error; END';
                CREATE TRIGGER fail AFTER INSERT ON idempotency_records EXECUTE FUNCTION fail()";
    sqlx::raw_sql(fail).execute(&pool).await.unwrap();
    let (id, record) = (RecordId::from_bytes([1; 16]), Arc::from([1; 46]));
    let written = store.write(Put::new(id, &record, Duration::from_secs(60))).await;
    assert!(matches!(written, Err(StoreError::Interrupted(_))), "{written:?}");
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
