//! Runs `app.rs` and the writer's `open_shop` on each store, for the releases that write format 2.

use std::time::Duration;

use idem_runtime::{Idempotency, MySqlStore, PostgresStore, RedisStore, SqliteStore, Store};
use idem_tests::{MySql, Postgres, Redis};
use serde_json::{Value, json};
use sqlx::{MySqlPool, PgPool, SqlitePool};

use crate::{
    app::{self, Case},
    open_shop,
    payments::Kind,
    sales::SETUPS,
    writing::{self, fill, journal, lines, postgres_rows, redis_keys, redis_rows},
};

pub async fn written() -> Value {
    json!({
        "redis": on_redis().await,
        "postgres": on_postgres().await,
        "mysql": on_mysql().await,
        "sqlite": on_sqlite().await,
        "journal": journal().await,
    })
}

/// Runs both apps, and returns what they saw.
async fn run(kind: Kind, url: &str, store: impl Store, more: &[Case]) -> Value {
    let idempotency =
        Idempotency::connect(url).await.unwrap().store_timeout(Duration::from_secs(60));
    let mut written = json!({ "responses": fill(idempotency.clone(), more).await });
    for setup in SETUPS {
        written["shops"][setup.name()] = open_shop(kind, setup, idempotency.clone(), &store).await;
    }
    // The last writes to the index, and the clean-ups, are made in the background.
    tokio::time::sleep(Duration::from_secs(2)).await;
    written
}

async fn on_redis() -> Value {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let mut written = run(Kind::Redis, &redis.url(), store, &[]).await;
    written["records"] = json!(lines(redis_rows(&redis).await));
    written["index"] = writing::redis_index(&redis).await;
    let (now, _): (i64, i64) = redis.run("TIME").await.unwrap();
    for set in redis_keys(&redis, "zset").await {
        let set = String::from_utf8(set).unwrap();
        let times: Vec<(String, f64)> =
            redis.run(&format!("ZRANGE {set} 0 -1 WITHSCORES")).await.unwrap();
        for (member, due) in times {
            written["due_in"][&set][member] = (due as i64 / 1000 - now).into();
        }
    }
    written
}

async fn on_postgres() -> Value {
    let postgres = Postgres::start().await;
    let store = PostgresStore::new(PgPool::connect(&postgres.url()).await.unwrap());
    let written = run(Kind::Postgres, &postgres.url(), store, &[app::COMMITTED]).await;
    writing::with(written, PostgresStore::SCHEMA, postgres_rows(&postgres.url()).await)
}

async fn on_mysql() -> Value {
    let mysql = MySql::start().await;
    let pool = MySqlPool::connect(&mysql.url()).await.unwrap();
    let written = run(Kind::MySql, &mysql.url(), MySqlStore::new(pool.clone()), &[]).await;
    let rows = sqlx::query_as(writing::MYSQL_ROWS).fetch_all(&pool).await.unwrap();
    writing::with(written, MySqlStore::SCHEMA, rows)
}

async fn on_sqlite() -> Value {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shop.db", directory.path().display());
    let pool = SqlitePool::connect(&format!("{url}?mode=rwc")).await.unwrap();
    let written = run(Kind::Sqlite, &url, SqliteStore::new(pool.clone()), &[]).await;
    let rows = sqlx::query_as(writing::SQLITE_ROWS).fetch_all(&pool).await.unwrap();
    writing::with(written, SqliteStore::SCHEMA, rows)
}
