//! Runs `app.rs` and `payments.rs` on the release 4a2913d, and prints all that they stored: the
//! text of `4a2913d.json`.
//!
//! `scripts/check-release --write` builds this inside that release's `tests` package.

mod app;
#[expect(dead_code, reason = "some of it is for the suite")]
mod payments;
mod writing;

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use axum::{Json, http::Method};
use idem_runtime::{Idempotency, MySqlStore, PostgresStore, SqliteStore};
use idem_tests::{MySql, Postgres, Redis, eventually};
use serde_json::{Value, json};
use sqlx::{MySqlPool, SqlitePool};

use crate::{
    app::Case,
    payments::{Build, Fate, Kind, Payment, RECOVERYS_STEPS, Setup, Shop},
    writing::{
        MYSQL_ROWS, SQLITE_ROWS, fill, journal, lines, postgres_rows, redis_index, redis_rows, with,
    },
};

#[tokio::main]
async fn main() {
    let written = json!({
        "redis": on_redis().await,
        "postgres": on_postgres().await,
        "mysql": on_mysql().await,
        "sqlite": on_sqlite().await,
        "journal": journal().await,
    });
    println!("{written:#}");
}

/// Runs both apps, and returns what their clients and their provider saw.
async fn run(kind: Kind, url: &str, more: &[Case]) -> Value {
    let idempotency =
        Idempotency::connect(url).await.unwrap().store_timeout(Duration::from_secs(60));
    let responses = fill(idempotency.clone(), more).await;
    let mut shops = BTreeMap::new();
    for setup in Setup::ALL {
        shops.insert(setup.name(), pay(kind, setup, idempotency.clone()).await);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    json!({ "responses": responses, "shops": shops, "written_at": now })
}

/// Every route has a recovery function. It starts after an hour, or at once for one payment.
fn register(idempotency: Idempotency, payment: Payment) -> Idempotency {
    let fate = payment.fate;
    let after = Duration::from_millis(if fate == Fate::Recovering { 200 } else { 3_600_000 });
    idempotency.recover(Method::POST, &fate.path(), after, move |mut steps| {
        let payment = payment.clone();
        async move { payment.take(&mut steps, &RECOVERYS_STEPS, true).await.map(Json) }
    })
}

async fn pay(kind: Kind, setup: Setup, idempotency: Idempotency) -> Value {
    let build = Build { name: payments::RELEASE, register, handle: Payment::handle };
    let shop = Shop::new(idempotency, kind, setup, build);
    let (status, _, receipt) = shop.send(Fate::Finished).await;
    assert_eq!(status, 200);
    assert_eq!(shop.correct("wrong").await.0, 422);
    for fate in Fate::UNFINISHED {
        let sent = tokio::spawn(shop.send(fate));
        match fate {
            Fate::Released | Fate::Recovering => assert_eq!(sent.await.unwrap().0, 502),
            Fate::Crashed => assert!(sent.await.unwrap_err().is_panic()),
            _ => {}
        }
        let last = fate.unfinished_step().unwrap();
        let is_reached = async || shop.calls(fate).iter().any(|call| call.0 == last).then_some(());
        eventually("the last step has begun", is_reached).await;
    }
    assert_eq!(shop.idempotency.unfinished().await.unwrap().len(), Fate::UNFINISHED.len());
    let keys = Fate::UNFINISHED.map(|fate| (fate.name(), BTreeMap::from_iter(shop.calls(fate))));
    json!({ "receipt": receipt, "keys": BTreeMap::from(keys) })
}

async fn on_redis() -> Value {
    let redis = Redis::start().await;
    let mut written = run(Kind::Redis, &redis.url(), &[]).await;
    written["records"] = json!(lines(redis_rows(&redis).await));
    written["index"] = redis_index(&redis).await;
    written
}

async fn on_postgres() -> Value {
    let postgres = Postgres::start().await;
    let written = run(Kind::Postgres, &postgres.url(), &[app::COMMITTED]).await;
    with(written, PostgresStore::SCHEMA, postgres_rows(&postgres.url()).await)
}

async fn on_mysql() -> Value {
    let mysql = MySql::start().await;
    let written = run(Kind::MySql, &mysql.url(), &[]).await;
    let rows = sqlx::query_as(MYSQL_ROWS);
    let pool = MySqlPool::connect(&mysql.url()).await.unwrap();
    with(written, MySqlStore::SCHEMA, rows.fetch_all(&pool).await.unwrap())
}

async fn on_sqlite() -> Value {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shop.db", directory.path().display());
    let written = run(Kind::Sqlite, &url, &[]).await;
    let rows = sqlx::query_as(SQLITE_ROWS);
    let pool = SqlitePool::connect(&url).await.unwrap();
    with(written, SqliteStore::SCHEMA, rows.fetch_all(&pool).await.unwrap())
}
