//! PostgreSQL: start-up, upkeep and a pool that the app shares.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, PostgresStore, Store,
    store::{RecordId, Write},
};
use idem_tests::{Link, Postgres, eventually, free_port};
use sqlx::{PgPool, migrate::Migrator, postgres::PgPoolOptions};

use crate::{
    harness::{Backend, Certificates, Kind, Logs, Shop, pool},
    redis_server::failure,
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
            let written = store.write(id, &record, Duration::from_secs(60), None).await;
            assert_eq!(written.unwrap(), Write::Done);
        }
        costs.push(pages().await - before);
    }
    // The indexes are one level deeper.
    assert!(costs[0] > 0 && costs[1] < 2 * costs[0], "{costs:?}");
}

#[tokio::test]
async fn a_lease_outlasts_an_app_that_holds_the_whole_pool() {
    let (url, shop) = (Postgres::shared_database().await, Shop::default());
    let shared = pool(&url);
    let server = shop.serve(Idempotency::new(migrated(&shared).await)).await;
    let other = shop.serve(Idempotency::connect(&url).await.unwrap()).await;
    let first = server.post("/leased").act("hold").spawn();
    shop.started(1).await;
    let _held = (shared.acquire().await.unwrap(), shared.acquire().await.unwrap());
    tokio::time::sleep(Duration::from_secs(2)).await;
    other.post("/leased").await.refused(409, "in_progress");
    shop.open_gate();
    let first = first.await.unwrap().ran(201);
    other.post("/leased").await.replays(&first);
}

/// Far more claims than the pool can serve in time, each sent again as soon as it is refused.
#[tokio::test]
async fn a_flood_of_retries_gets_through() {
    let (idempotency, link) = Backend::start(Kind::Postgres).await.behind_proxy().await;
    link.set(Link::Slow(Duration::from_millis(1)));
    let idempotency = idempotency.store_timeout(Duration::from_millis(500));
    let client = async |key: u64| {
        tokio::time::sleep(Duration::from_millis(key)).await;
        let call = || idempotency.once("flood", key).run(async move { Ok::<_, ()>(key) });
        eventually("the claim is served", async || call().await.ok()).await
    };
    assert_eq!(join_all((0..500).map(client)).await, Vec::from_iter(0..500));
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
