//! What the writers of all releases share.

use std::{collections::BTreeMap, fs, sync::Arc};

use idem_runtime::{
    Idempotency,
    client::{FileJournal, Journal},
};
use idem_tests::Redis;
use serde_json::{Value, json};
use sqlx::PgPool;

use crate::app::{self, App, Build, Case};

/// Leaves a record of every kind, and returns the first response to each request that got one.
pub async fn fill(idempotency: Idempotency, more: &[Case]) -> BTreeMap<&'static str, Value> {
    let build = Build { is_release: true, hanging: Arc::default() };
    let app = App::new(idempotency, build.clone());
    let mut responses = BTreeMap::new();
    for case in [&app::ANSWERED[..], &app::UNSTORED, &[app::RELEASED], more].concat() {
        responses.insert(case.0, app.send(case).await);
    }
    app.once("from the release").await.unwrap();
    assert!(tokio::spawn(app.send(app::CRASHED)).await.unwrap_err().is_panic());
    tokio::spawn(app.send(app::RUNNING));
    build.hanging.notified().await;
    responses
}

/// A record's id, its remaining seconds and its bytes.
pub type Row = (Vec<u8>, i64, Vec<u8>);

/// Gives each record one line: `"id": "seconds bytes"`.
pub fn lines(rows: Vec<Row>) -> BTreeMap<String, String> {
    let line =
        |(id, seconds, bytes)| (hex::encode(id), format!("{seconds} {}", hex::encode(bytes)));
    rows.into_iter().map(line).collect()
}

/// Adds a SQL store's schema and rows.
pub fn with(mut written: Value, schema: &str, rows: Vec<Row>) -> Value {
    written["schema"] = schema.into();
    written["records"] = json!(lines(rows));
    written
}

pub const MYSQL_ROWS: &str = "SELECT id, TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(6), expires_at), record FROM idempotency_records";
pub const SQLITE_ROWS: &str =
    "SELECT id, expires_at / 1000 - unixepoch(), record FROM idempotency_records";

pub async fn redis_keys(redis: &Redis, kind: &str) -> Vec<Vec<u8>> {
    let scan = format!("SCAN 0 COUNT 100000 TYPE {kind}");
    let (cursor, keys): (u64, _) = redis.run(&scan).await.unwrap();
    assert_eq!(cursor, 0);
    keys
}

pub async fn redis_rows(redis: &Redis) -> Vec<Row> {
    let mut rows = Vec::new();
    for key in redis_keys(redis, "string").await {
        let bytes = redis.query(redis::cmd("GET").arg(&key)).await.unwrap();
        let seconds = redis.query(redis::cmd("TTL").arg(&key)).await.unwrap();
        rows.push((key, seconds, bytes));
    }
    rows
}

/// The entries of each hash.
pub async fn redis_index(redis: &Redis) -> Value {
    let mut index = json!({});
    for hash in redis_keys(redis, "hash").await {
        let hash = String::from_utf8(hash).unwrap();
        assert_eq!(redis.run::<i64>(&format!("TTL {hash}")).await.unwrap(), -1);
        let entries: Vec<(String, Vec<u8>)> = redis.run(&format!("HGETALL {hash}")).await.unwrap();
        for (field, entry) in entries {
            index[&hash][field] = hex::encode(entry).into();
        }
    }
    index
}

pub async fn postgres_rows(url: &str) -> Vec<Row> {
    let rows = sqlx::query_as(
        "SELECT uuid_send(id), extract(epoch FROM expires_at - now())::bigint, record
         FROM idempotency_records",
    );
    rows.fetch_all(&PgPool::connect(url).await.unwrap()).await.unwrap()
}

pub async fn journal() -> Value {
    let directory = tempfile::tempdir().unwrap();
    let journal = FileJournal::open(directory.path()).await.unwrap();
    let key = journal.key(app::OPERATION).await.unwrap();
    let files: BTreeMap<_, _> = fs::read_dir(directory.path())
        .unwrap()
        .map(Result::unwrap)
        .map(|file| {
            (file.file_name().into_string().unwrap(), fs::read_to_string(file.path()).unwrap())
        })
        .collect();
    json!({ "key": key.as_str(), "files": files })
}
