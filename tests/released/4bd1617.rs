//! Runs `app.rs` on the release 4bd1617, and prints all that it stored: the text of `4bd1617.json`.
//!
//! `scripts/check-release --write` builds this inside that release's `tests` package.

mod app;
#[expect(dead_code, reason = "some of it is for later releases")]
mod writing;

use idem_runtime::{Idempotency, PostgresStore};
use idem_tests::{Postgres, Redis};
use serde_json::json;

use crate::writing::{fill, journal, lines, postgres_rows, redis_rows};

#[tokio::main]
async fn main() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let connect = async |url: String| Idempotency::connect(&url).await.unwrap();
    let written = json!({
        "redis": {
            "responses": fill(connect(redis.url()).await, &[]).await,
            "records": lines(redis_rows(&redis).await),
        },
        "postgres": {
            "schema": PostgresStore::SCHEMA,
            "responses": fill(connect(postgres.url()).await, &[app::COMMITTED]).await,
            "records": lines(postgres_rows(&postgres.url()).await),
        },
        "journal": journal().await,
    });
    println!("{written:#}");
}
