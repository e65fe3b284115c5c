//! What the stand-in provider has done, and what it has replied to each key.

use std::{
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use axum::{Json, http::StatusCode};
use serde_json::{Value, json};
use sqlx::{
    SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};

use super::{Kind, Mood};

pub(super) type Reply = (StatusCode, Json<Value>);

fn reply(status: u16, body: Value) -> Reply {
    (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(body))
}

pub(super) fn error(status: u16, code: &str) -> Reply {
    reply(status, json!({ "error": { "code": code } }))
}

impl Kind {
    /// How the ids of this kind start.
    fn prefix(self) -> &'static str {
        match self {
            Self::Charges => "ch",
            Self::Refunds => "re",
            Self::Receipts => "rc",
        }
    }
}

#[derive(Clone)]
pub(super) struct Ledger {
    pool: SqlitePool,
    keeps_keys_for: Duration,
}

impl Ledger {
    pub(super) async fn open(file: &Path, keeps_keys_for: Duration) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
        // It has to outlast a kill, and no power cut.
        let options = options.synchronous(SqliteSynchronous::Off);
        // With one connection, calls take turns.
        let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await?;
        let create = "
            CREATE TABLE IF NOT EXISTS entries (kind TEXT, entry TEXT);
            CREATE TABLE IF NOT EXISTS replies (
                key BLOB, at REAL, parameters TEXT, status INTEGER, body TEXT
            );
            CREATE TABLE IF NOT EXISTS moods (kind TEXT PRIMARY KEY, mood TEXT);";
        sqlx::raw_sql(create).execute(&pool).await?;
        // An earlier version's file has each key beside its entry. A payment may still need it.
        let has_keys = sqlx::query("SELECT 1 FROM pragma_table_info('entries') WHERE name = 'key'");
        if has_keys.fetch_optional(&pool).await?.is_some() {
            let copy = r#"
                UPDATE entries SET entry = replace(entry, '"declined"', '"failed"');
                INSERT INTO replies SELECT key, at, parameters, 200, entry FROM entries;
                ALTER TABLE entries DROP COLUMN key;"#;
            sqlx::raw_sql(copy).execute(&pool).await?;
        }
        Ok(Self { pool, keeps_keys_for })
    }

    pub(super) async fn mood(&self, kind: Kind) -> sqlx::Result<Mood> {
        let select =
            sqlx::query_scalar("SELECT mood FROM moods WHERE kind = ?").bind(kind.prefix());
        let name: Option<String> = select.fetch_optional(&self.pool).await?;
        Ok(serde_json::from_value(json!(name)).unwrap_or_default())
    }

    /// This also settles the entries of that kind which are pending, unless the mood is `Defer`.
    pub(super) async fn set_mood(&self, kind: Kind, mood: Mood) -> sqlx::Result<()> {
        let mut tx = self.pool.begin().await?;
        let set = sqlx::query("INSERT OR REPLACE INTO moods VALUES (?, ?)").bind(kind.prefix());
        set.bind(json!(mood).as_str()).execute(&mut *tx).await?;
        if mood != Mood::Defer {
            let settle = sqlx::query(
                "UPDATE entries SET entry = json_set(entry, '$.status',
                     iif(entry ->> 'card' = 'tok_declined', 'failed', 'succeeded'))
                 WHERE kind = ? AND entry ->> 'status' = 'pending'",
            );
            settle.bind(kind.prefix()).execute(&mut *tx).await?;
        }
        tx.commit().await
    }

    pub(super) async fn entries(&self, kind: Kind) -> sqlx::Result<Vec<Value>> {
        entries(&mut *self.pool.acquire().await?, kind).await
    }

    /// Acts on a call unless its key is known. Gives the reply, and says whether the key was known.
    pub(super) async fn enter(
        &self,
        kind: Kind,
        mood: Mood,
        key: Option<&[u8]>,
        parameters: Value,
    ) -> sqlx::Result<(Reply, bool)> {
        let (mut tx, sent) = (self.pool.begin().await?, parameters.to_string());
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let known = sqlx::query_as::<_, (String, u16, String)>(
            "SELECT parameters, status, body FROM replies WHERE key = ? AND at > ?",
        );
        let known = known.bind(key).bind(now - self.keeps_keys_for.as_secs_f64());
        if let Some((first, status, body)) = known.fetch_optional(&mut *tx).await? {
            let replay = reply(status, body.parse().unwrap_or_default());
            return Ok((
                if first == sent { replay } else { error(400, "parameters_changed") },
                true,
            ));
        }
        let (status, body) = match mood {
            Mood::BreakEarly => error(500, "internal"),
            Mood::BreakLate => {
                act(&mut tx, kind, mood, parameters).await.map(|_| error(500, "internal"))?
            }
            _ => act(&mut tx, kind, mood, parameters).await?,
        };
        let insert = sqlx::query("INSERT INTO replies VALUES (?, ?, ?, ?, ?)").bind(key).bind(now);
        insert.bind(sent).bind(status.as_u16()).bind(body.to_string()).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(((status, body), false))
    }
}

async fn act(
    db: &mut SqliteConnection,
    kind: Kind,
    mood: Mood,
    mut entry: Value,
) -> sqlx::Result<Reply> {
    let earlier = entries(db, kind).await?;
    if kind == Kind::Refunds {
        let charges = entries(db, Kind::Charges).await?;
        match charges.iter().find(|charge| charge["id"] == entry["charge"]) {
            None => return Ok(error(404, "resource_missing")),
            Some(it) if it["status"] != "succeeded" => {
                return Ok(error(400, "charge_not_refundable"));
            }
            Some(it) if it["card"] == "tok_disputed" => return Ok(error(400, "charge_disputed")),
            Some(it) if earlier.iter().any(|refund| refund["charge"] == it["id"]) => {
                return Ok(error(400, "charge_already_refunded"));
            }
            Some(_) => {}
        }
    }
    let status = match mood {
        Mood::Defer => "pending",
        _ if entry["card"] == "tok_declined" => "failed",
        _ => "succeeded",
    };
    entry["status"] = json!(status);
    entry["id"] = json!(format!("{}_{}", kind.prefix(), earlier.len() + 1));
    let insert = sqlx::query("INSERT INTO entries (kind, entry) VALUES (?, ?)").bind(kind.prefix());
    insert.bind(entry.to_string()).execute(db).await?;
    Ok(if status == "failed" { error(402, "card_declined") } else { reply(200, entry) })
}

async fn entries(db: &mut SqliteConnection, kind: Kind) -> sqlx::Result<Vec<Value>> {
    let select = sqlx::query_scalar("SELECT entry FROM entries WHERE kind = ? ORDER BY rowid");
    let entries: Vec<String> = select.bind(kind.prefix()).fetch_all(db).await?;
    Ok(entries.iter().filter_map(|entry| entry.parse().ok()).collect())
}
