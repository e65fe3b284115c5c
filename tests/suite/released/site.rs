//! Plants what a release stored, with each server's own commands and none of Idem's code.

use std::time::{Duration, SystemTime};

use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use idem_runtime::{Idempotency, store::RecordId};
use idem_tests::{MySql, Postgres, Redis};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Database, Executor, MySqlPool, PgPool, Pool, SqlitePool};
use tempfile::TempDir;

use super::payments::{ENCRYPTION_KEY, Kind};
use crate::harness::pool_of;

/// A store that has the release's schema.
pub struct Site {
    /// The part of the release's file that is about this store.
    pub written: Value,
    pub url: String,
    server: Server,
}

enum Server {
    Redis(Redis),
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite { pool: SqlitePool, _directory: TempDir },
}

impl Site {
    pub async fn new(release: &str, kind: Kind) -> Self {
        let written = super::written(release, &format!("{kind:?}").to_lowercase());
        let (url, server) = match kind {
            Kind::Redis => {
                let redis = Redis::start().await;
                (redis.url(), Server::Redis(redis))
            }
            Kind::Postgres => {
                let url = Postgres::shared_database().await;
                (url.clone(), Server::Postgres(with_schema(&url, &written).await))
            }
            Kind::MySql => {
                let url = MySql::shared_database().await;
                (url.clone(), Server::MySql(with_schema(&url, &written).await))
            }
            Kind::Sqlite => {
                let directory = TempDir::new().unwrap();
                let url = format!("sqlite://{}/shop.db", directory.path().display());
                let pool = with_schema(&format!("{url}?mode=rwc"), &written).await;
                (url, Server::Sqlite { pool, _directory: directory })
            }
        };
        Self { written, url, server }
    }

    /// Starts today's library on the store, which migrates it.
    pub async fn connect(&self) -> Idempotency {
        Idempotency::connect(&self.url).await.unwrap().store_timeout(Duration::from_secs(60))
    }

    /// Removes one record, as a store does that loses it.
    pub async fn lose(&self, id: RecordId) {
        if let Server::Redis(redis) = &self.server {
            let key = [&b"idempotency:"[..], id.as_bytes()].concat();
            return assert_eq!(redis.query(redis::cmd("DEL").arg(key)).await, Ok(1));
        }
        let prefix = if matches!(self.server, Server::Postgres(_)) { "" } else { "x" };
        let deleted =
            self.execute(format!("DELETE FROM idempotency_records WHERE id = {prefix}'{id}'"));
        assert_eq!(deleted.await, Some(1));
    }

    pub async fn add_table_of_shipments(&self) {
        self.execute("CREATE TABLE shipped (name text)".into()).await;
    }

    /// Removes an order's rows from that table, and counts them. Redis has no such table.
    pub async fn take_shipments(&self, order: &str) -> Option<u64> {
        self.execute(format!("DELETE FROM shipped WHERE name = '{order}'")).await
    }

    /// On a SQL store, says how many rows the statement has changed.
    async fn execute(&self, sql: String) -> Option<u64> {
        let sql = sqlx::raw_sql(AssertSqlSafe(sql));
        Some(match &self.server {
            Server::Redis(_) => return None,
            Server::Postgres(pool) => sql.execute(pool).await.unwrap().rows_affected(),
            Server::MySql(pool) => sql.execute(pool).await.unwrap().rows_affected(),
            Server::Sqlite { pool, .. } => sql.execute(pool).await.unwrap().rows_affected(),
        })
    }

    /// Replaces the store's records with the release's, as they are once `age` has passed.
    pub async fn plant(&self, age: Duration) {
        let written_at = self.written["written_at"].as_i64().unwrap_or_default();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        let shift = (now - age).as_millis() as i64 - written_at;
        let rows = members(&self.written["records"]).filter_map(|(id, line)| {
            let (seconds, bytes) = line.as_str().unwrap().split_once(' ').unwrap();
            let (id, mut bytes) = (hex::decode(id).unwrap(), hex::decode(bytes).unwrap());
            let seconds = seconds.parse::<i64>().unwrap() - age.as_secs() as i64;
            // In SQL, an index entry follows its key, which is also the end of the row's id.
            let start = if bytes.starts_with(&id[id.len() - 8..]) { 8 } else { 0 };
            move_origin(&id[id.len() - 16..], &mut bytes[start..], shift);
            (seconds > 0).then_some((id, seconds, bytes))
        });
        macro_rules! insert {
            ($pool:expr, $values:literal) => {{
                let mut tx = $pool.begin().await.unwrap();
                tx.execute("DELETE FROM idempotency_records").await.unwrap();
                for (id, seconds, bytes) in rows {
                    let insert = sqlx::query(concat!(
                        "INSERT INTO idempotency_records (id, expires_at, record) VALUES ",
                        $values
                    ));
                    insert.bind(id).bind(seconds).bind(bytes).execute(&mut *tx).await.unwrap();
                }
                tx.commit().await.unwrap();
            }};
        }
        match &self.server {
            Server::Postgres(pool) => {
                insert!(pool, "(encode($1, 'hex')::uuid, now() + $2 * interval '1 second', $3)");
            }
            Server::MySql(pool) => insert!(pool, "(?, UTC_TIMESTAMP(6) + INTERVAL ? SECOND, ?)"),
            Server::Sqlite { pool, .. } => insert!(pool, "(?, (unixepoch() + ?) * 1000, ?)"),
            Server::Redis(redis) => {
                let mut commands = redis::pipe();
                commands.cmd("FLUSHDB");
                for row in rows {
                    commands.cmd("SETEX").arg(row);
                }
                for (hash, entries) in members(&self.written["index"]) {
                    for (field, entry) in members(entries) {
                        let mut entry = hex::decode(entry.as_str().unwrap()).unwrap();
                        move_origin(&[], &mut entry, shift);
                        commands.cmd("HSET").arg((hash, field, entry));
                    }
                }
                for (set, times) in members(&self.written["due_in"]) {
                    for (member, seconds) in members(times) {
                        let due = (now - age).as_millis() as i64 + seconds.as_i64().unwrap() * 1000;
                        commands.cmd("ZADD").arg((set, due, member));
                    }
                }
                commands.exec_async(&mut redis.connection().await.unwrap()).await.unwrap();
            }
        }
    }
}

async fn with_schema<DB: Database>(url: &str, written: &Value) -> Pool<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let (pool, schema) = (pool_of(1, url), written["schema"].as_str().unwrap());
    sqlx::raw_sql(AssertSqlSafe(schema.trim_end())).execute(&pool).await.unwrap();
    pool
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// In format 1, steps and index entries hold the time at which their operation began. This adds `shift`
/// milliseconds to it, so that the operations do not grow older as the files do.
fn move_origin(id: &[u8], record: &mut [u8], shift: i64) {
    let offset = match record[1] {
        _ if record[0] != 1 => return,
        b'k' | b'b' => 26,
        b'i' => 66,
        b's' => {
            let cipher = XChaCha20Poly1305::new(&ENCRYPTION_KEY.into());
            let (header, rest) = record.split_at_mut(20);
            let (nonce, sealed) = rest.split_first_chunk_mut::<24>().unwrap();
            let (nonce, aad) = (&(*nonce).into(), &[header, id].concat());
            let mut plain = cipher.decrypt(nonce, Payload { msg: sealed, aad }).unwrap();
            move_origin(id, &mut plain, shift);
            return sealed
                .copy_from_slice(&cipher.encrypt(nonce, Payload { msg: &plain, aad }).unwrap());
        }
        _ => return,
    };
    let time = record[offset..].first_chunk_mut().unwrap();
    *time = (i64::from_be_bytes(*time) + shift).to_be_bytes();
}
