//! PostgreSQL as a standby, in a switchover, and when it refuses the login.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use idem_runtime::{Idempotency, PostgresStore, StoreError, testing::check_standby};
use idem_tests::{Postgres, Proxy};
use sqlx::{PgPool, postgres::PgPoolOptions};

use crate::{
    harness::{Logs, Shop, pool, pool_of},
    redis::server::failure,
    transactions::bank::Bank,
};

#[tokio::test]
async fn no_handler_starts_on_a_standby_and_service_follows_the_name() {
    let mut old = Postgres::start().await;
    let (new, name) = (old.standby().await, Proxy::to(old.port).await);
    let bank = Bank::at(name.reroute(&old.url()), None).await;
    // The app keeps its own pool full, so idle connections to the standby are left in it.
    let shared: PgPool = pool_of(10, &bank.url);
    let idempotency = Idempotency::new(PostgresStore::new(shared.clone()));
    let (with_tx, plain) =
        (bank.serve_on(idempotency.clone()).await, bank.shop.serve(idempotency).await);
    let calls = [with_tx.post("/orders"), with_tx.post("/bare"), plain.post("/refunds")];
    let firsts = join_all(calls.clone().map(|call| call.until_answered())).await;

    old.switch_over_to(&new).await;
    for (call, first) in calls.iter().zip(&firsts) {
        call.clone().until_answered().await.replays(first);
        call.clone().key("new").await.refused(503, "store_unavailable");
    }
    with_tx.post("/optional").keyless().await.refused(503, "store_unavailable");
    plain.post("/available").await.refused(503, "store_unavailable");
    assert_eq!(bank.shop.runs(), 3);

    // Only `Tx` is in use at first, so that it must shed the standby's connections by itself.
    drop(join_all((0..10).map(|_| shared.acquire())).await);
    name.retarget(new.port);
    let moved = Instant::now();
    for key in 0..20 {
        with_tx.post("/bare").key(key).until_answered().await.ran(201);
    }
    assert!(moved.elapsed() < Duration::from_secs(5), "{:?}", moved.elapsed());
    for (call, first) in calls.iter().zip(&firsts) {
        call.clone().key("new").until_answered().await.ran(201);
        call.clone().await.replays(first);
    }
    assert_eq!(bank.shop.runs(), 26);
}

#[tokio::test]
async fn service_follows_the_name_when_the_old_primary_is_frozen() {
    let old = Postgres::start().await;
    let name = Proxy::to(old.port).await;
    let bank = Bank::at(name.reroute(&old.url()), None).await;
    // The app's pool waits this long on each connection that it has to the frozen server.
    let shared = PgPoolOptions::new().acquire_timeout(Duration::from_secs(3));
    let store = PostgresStore::new(shared.connect_lazy(&bank.url).unwrap());
    let server = bank.serve_on(Idempotency::new(store)).await;
    let first = server.post("/orders").await.ran(201);
    let new = old.standby().await;
    old.process().freeze();
    server.post("/orders").key("new").await.refused(503, "store_unavailable");
    new.promote().await;
    name.retarget(new.port);
    server.post("/orders").key("new").until_answered().await.ran(201);
    server.post("/orders").until_answered().await.replays(&first);
}

#[tokio::test]
async fn connect_names_a_standby_or_a_missing_right() {
    let primary = Postgres::start().await;
    Idempotency::connect(&primary.url()).await.unwrap();
    sqlx::raw_sql("CREATE USER guest").execute(&pool(&primary.url())).await.unwrap();
    let (standby, guest) = (primary.standby().await, primary.url().replace("idem@", "guest@"));
    for (url, cause) in [(standby.url(), "read-only"), (guest, "permission denied for table")] {
        let message = failure(&url).await;
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn a_changed_password_is_no_outage() {
    let (mut postgres, shop) = (Postgres::start().await, Shop::default());
    let admin = pool(&postgres.url());
    sqlx::raw_sql("CREATE USER app SUPERUSER PASSWORD 'old'").execute(&admin).await.unwrap();
    let rules = "host all app 127.0.0.1/32 scram-sha-256\nhost all idem 127.0.0.1/32 trust";
    postgres.write_file("pg_hba.conf", rules);
    postgres.restart().await;
    let (logs, url) = (Logs::capture(), postgres.url().replace("idem@", "app:old@"));
    // Unoptimized, a SCRAM login takes seconds on a busy machine, and a timeout is an outage.
    let patient = Idempotency::connect(&url).await.unwrap().store_timeout(Duration::from_secs(30));
    let server = shop.serve(patient).await;
    server.post("/available").await.ran(201);
    let shared = pool(&url);
    let store = PostgresStore::new(shared.clone());

    let change = "BEGIN; ALTER USER app PASSWORD 'new'; COMMIT;
                  SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'app'";
    sqlx::raw_sql(change).execute(&admin).await.unwrap();
    server.post("/available").await.refused(503, "store_unavailable");
    logs.have(&["ERROR", "refused the login"]);
    assert_eq!(shop.runs(), 1);

    assert!(matches!(store.check().await, Err(StoreError::Denied(_))));
    shared.set_connect_options(url.replace("app:old@", "app:new@").parse().unwrap());
    store.check().await.unwrap();
}

#[tokio::test]
async fn a_secret_in_the_url_stays_out_of_the_log() {
    let written = tempfile::NamedTempFile::new().unwrap();
    let all = tracing_subscriber::fmt().with_writer(written.reopen().unwrap());
    let _installed = tracing::subscriber::set_default(all.finish());
    let url = format!("{}&sslpassword=hunter2", Postgres::shared_database().await);
    Idempotency::connect(&url).await.unwrap();
    let log = std::fs::read_to_string(written.path()).unwrap();
    assert!(log.contains("sslpassword") && !log.contains("hunter2"), "{log}");
}

#[tokio::test]
async fn a_stale_standby_keeps_the_contract() {
    let primary = Postgres::start().await;
    let store = PostgresStore::new(pool(&primary.url()));
    store.migrate().await.unwrap();
    let standby = primary.standby().await;
    let stale = PostgresStore::new(pool(&standby.url()));
    check_standby(store, stale, async || standby.pause_replay(true).await).await;
}

/// sqlx's pool retries this refusal until its timeout, and a timeout would pass for an outage.
#[tokio::test]
async fn a_server_with_no_connection_to_give_is_no_outage() {
    let url = Postgres::shared_database().await;
    let role = url.rsplit('/').next().unwrap().split('?').next().unwrap();
    let create = sqlx::AssertSqlSafe(format!("CREATE USER {role} CONNECTION LIMIT 0"));
    sqlx::raw_sql(create).execute(&pool(&url)).await.unwrap();
    let store = PostgresStore::new(pool(&url.replace("idem@", &format!("{role}@"))));
    let error = store.check().await.unwrap_err();
    assert!(matches!(error, StoreError::Denied(_)), "{error}");
}
