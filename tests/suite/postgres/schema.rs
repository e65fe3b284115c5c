//! The step from an earlier release's schema to today's, and the rights on what it adds.

use std::sync::Arc;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, PostgresStore, Store, StoreError,
    store::operations::{Next, Which},
    testing::probe::{Probe, state},
};
use idem_tests::Postgres;
use sqlx::{AssertSqlSafe, PgPool};

use super::operations::beginning_with;
use crate::harness::pool;

async fn run(pool: &PgPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
}

async fn number(pool: &PgPool, sql: &'static str) -> i64 {
    sqlx::query_scalar(sql).fetch_one(pool).await.unwrap()
}

async fn create_earlier_schema(pool: &PgPool) {
    let written = include_str!("../../released/87d5b05.json");
    let written: serde_json::Value = serde_json::from_str(written).unwrap();
    run(pool, written["postgres"]["schema"].as_str().unwrap()).await;
}

/// Stores `value` under a fixed key, and gives whatever was stored there first.
async fn once(url: &str, value: u8) -> u8 {
    let idempotency = Idempotency::connect(url).await.unwrap();
    idempotency.once("count", 1).run(async move { Ok::<_, String>(value) }).await.unwrap()
}

async fn use_operations(url: &str) {
    let store = PostgresStore::new(pool(url));
    store.check().await.unwrap();
    let probe = Probe::of(&Arc::new(store)).unwrap();
    let known = probe.start(beginning_with(Next::Idle)).await;
    probe.end(known.saving(state())).await;
}

#[tokio::test]
async fn an_app_that_cannot_migrate_keeps_its_records_and_gets_the_rights_to_what_is_added() {
    let postgres = Postgres::start().await;
    let (admin, app) = (pool(&postgres.url()), postgres.url().replace("idem@", "app@"));
    create_earlier_schema(&admin).await;
    // No login inherits this role, so a new table would lose a grant to it.
    let grant = "CREATE ROLE writer; CREATE USER app NOINHERIT IN ROLE writer;
                 ALTER ROLE app SET role = writer; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
                 GRANT SELECT, INSERT, UPDATE, DELETE ON idempotency_records TO writer";
    run(&admin, grant).await;

    let error = Idempotency::connect(&app).await.err().unwrap().to_string();
    assert!(error.contains("PostgresStore::SCHEMA"), "{error}");
    let store = PostgresStore::new(pool(&app));
    let unchecked = Idempotency::new(store.clone());
    assert_eq!(unchecked.once("count", 1).run(async { Ok::<u8, String>(1) }).await, Ok(1));
    assert_eq!(store.sweep().await.unwrap(), 0);
    let (operations, begin) = (store.operations().unwrap(), beginning_with(Next::Idle));
    let load = operations.load(Which::Id(begin.id), idem_runtime::store::Source::Primary);
    for refused in [load.await.map(drop), operations.begin(begin).await.map(drop)] {
        let Err(StoreError::Rejected(cause)) = refused else { panic!("{refused:?}") };
        assert!(cause.to_string().contains("PostgresStore::SCHEMA"), "{cause}");
    }

    for _ in 0..2 {
        run(&admin, PostgresStore::SCHEMA).await;
        use_operations(&app).await;
    }
    assert_eq!(once(&app, 2).await, 1);
}

#[tokio::test]
async fn instances_add_the_tables_at_once_beside_the_records_and_wait_for_no_open_write() {
    let url = Postgres::shared_database().await;
    create_earlier_schema(&pool(&url)).await;
    let (admin, url) = (pool(&url), format!("{url}&options=-csearch_path%3Dfirst,public"));
    run(&admin, "CREATE SCHEMA first").await;
    let mut writer = admin.begin().await.unwrap();
    let write = "INSERT INTO idempotency_records VALUES (gen_random_uuid(), now(), '')";
    sqlx::raw_sql(write).execute(&mut *writer).await.unwrap();

    for started in join_all((0..8).map(|_| Idempotency::connect(&url))).await {
        started.unwrap();
    }
    use_operations(&url).await;
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'";
    assert_eq!(number(&admin, tables).await, 4);
    let strays = "SELECT count(*) FROM pg_class WHERE relnamespace = 'first'::regnamespace";
    assert_eq!(number(&admin, strays).await, 0);
}

#[tokio::test]
async fn check_finds_each_right_that_is_missing() {
    let postgres = Postgres::start().await;
    let (admin, app) = (pool(&postgres.url()), postgres.url().replace("idem@", "app@"));
    run(&admin, PostgresStore::SCHEMA).await;
    let tables = ["operations", "checkpoints", "tags"].into_iter();
    let rights: Vec<_> = tables
        .flat_map(|table| {
            ["SELECT", "INSERT", "DELETE"].map(|it| format!("{it} ON idempotency_{table}"))
        })
        .chain(
            ["UPDATE ON idempotency_operations", "EXECUTE ON FUNCTION idempotency_change"]
                .map(String::from),
        )
        .collect();
    run(&admin, "CREATE USER app; GRANT ALL ON idempotency_records TO app").await;
    for right in &rights {
        run(&admin, &format!("GRANT {right} TO app")).await;
    }
    use_operations(&app).await;
    let store = PostgresStore::new(pool(&app));
    for right in &rights {
        run(&admin, &format!("REVOKE {right} FROM app")).await;
        store.migrate().await.unwrap();
        let error = store.check().await.expect_err(right).to_string();
        assert!(error.contains(right.rsplit(' ').next().unwrap()), "{right}: {error}");
        run(&admin, &format!("GRANT {right} TO app")).await;
    }
}

#[tokio::test]
async fn default_privileges_expose_no_operation_to_a_public_role() {
    let postgres = Postgres::start().await;
    let (admin, app) = (pool(&postgres.url()), postgres.url().replace("idem@", "app@"));
    let defaults = "
        CREATE ROLE anon; CREATE ROLE web; CREATE USER gateway NOINHERIT IN ROLE anon, web;
        CREATE ROLE writers; CREATE USER app IN ROLE writers;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC, anon, web, writers;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO anon, web";
    run(&admin, defaults).await;
    let exposed = "
        SELECT count(*) FROM unnest(ARRAY['anon', 'web', 'gateway']) AS role,
                             unnest(ARRAY['operations', 'checkpoints', 'tags']) AS name
        WHERE has_table_privilege(role, 'idempotency_' || name, 'SELECT, INSERT, UPDATE, DELETE')
           OR has_function_privilege(role, 'idempotency_change(json, bytea)', 'EXECUTE')";
    create_earlier_schema(&admin).await;
    run(&admin, "GRANT ALL ON idempotency_records TO PUBLIC, anon").await;
    run(&admin, PostgresStore::SCHEMA).await;
    assert_eq!(number(&admin, exposed).await, 0);
    use_operations(&app).await;

    run(&admin, "GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC, anon").await;
    PostgresStore::new(admin.clone()).migrate().await.unwrap();
    assert_eq!(number(&admin, exposed).await, 0);
}
