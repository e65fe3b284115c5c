//! What the stand-in provider has done, and what it has replied to each key.

use std::{
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use axum::{Json, http::StatusCode};
use serde_json::{Value, json};
use sqlx::{
    SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{Kind, Mood, intents};

pub(super) type Reply = (StatusCode, Json<Value>);

pub(super) fn reply(status: u16, body: Value) -> Reply {
    (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(body))
}

pub(super) fn error(status: u16, code: &str) -> Reply {
    reply(status, json!({ "error": { "code": code } }))
}

/// The Unix time, in seconds.
pub(super) fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// What has become of a call.
pub(super) struct Entered {
    pub(super) reply: Reply,
    /// Its key was known.
    pub(super) is_replay: bool,
    /// The intent that it has moved on, or the refund that it has made.
    pub(super) changed: Option<Value>,
}

impl Kind {
    /// How the ids of this kind start.
    fn prefix(self) -> &'static str {
        match self {
            Self::Charges => "ch",
            Self::Refunds => "re",
            Self::Receipts => "rc",
            Self::Intents => "pi",
            Self::Confirmations => "confirm",
            Self::Cancellations => "cancel",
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
        let options =
            options.synchronous(SqliteSynchronous::Off).journal_mode(SqliteJournalMode::Wal);
        // With one connection, calls take turns.
        let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
        let pool = pool.connect_with(options).await?;
        let create = "
            CREATE TABLE IF NOT EXISTS entries (kind TEXT, entry TEXT);
            CREATE TABLE IF NOT EXISTS replies (
                key BLOB, at REAL, parameters TEXT, status INTEGER, body TEXT
            );
            CREATE INDEX IF NOT EXISTS by_id ON entries (entry ->> 'id');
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

    pub(super) async fn entry(&self, kind: Kind, id: &Value) -> sqlx::Result<Option<Value>> {
        entry(&mut *self.pool.acquire().await?, kind, id).await
    }

    pub(super) async fn intents_of(&self, order: &Value) -> sqlx::Result<Vec<Value>> {
        let db = &mut *self.pool.acquire().await?;
        let mut intents = entries_with(db, Kind::Intents, "metadata.order", order).await?;
        for intent in &mut intents {
            let refunds = entries_with(db, Kind::Refunds, "payment_intent", &intent["id"]).await?;
            intent["refunds"] = refunds.into();
        }
        Ok(intents)
    }

    pub(super) async fn decide(&self, intent: &Value, approves: bool) -> sqlx::Result<Reply> {
        intents::decide(&mut *self.pool.acquire().await?, intent, approves).await
    }

    /// Acts on a call unless its key is known.
    pub(super) async fn enter(
        &self,
        kind: Kind,
        mood: Mood,
        key: Option<&[u8]>,
        parameters: Value,
    ) -> sqlx::Result<Entered> {
        let (mut tx, sent) = (self.pool.begin().await?, parameters.to_string());
        let (now, intent) = (now(), parameters["id"].clone());
        let known = sqlx::query_as::<_, (String, u16, String)>(
            "SELECT parameters, status, body FROM replies WHERE key = ? AND at > ?",
        );
        let known = known.bind(key).bind(now - self.keeps_keys_for.as_secs_f64());
        if let Some((first, status, body)) = known.fetch_optional(&mut *tx).await? {
            let replay = reply(status, body.parse().unwrap_or_default());
            let reply = if first == sent { replay } else { error(400, "parameters_changed") };
            return Ok(Entered { reply, is_replay: true, changed: None });
        }
        let done = match mood {
            Mood::BreakEarly => error(500, "internal"),
            _ => act(&mut tx, kind, mood, parameters).await?,
        };
        let changed = match (kind, done.0.as_u16()) {
            (Kind::Confirmations | Kind::Cancellations, 200 | 402) => {
                entry(&mut tx, Kind::Intents, &intent).await?
            }
            (Kind::Refunds, 200) => Some(done.1.0.clone()),
            _ => None,
        };
        let (status, body) = if mood == Mood::BreakLate { error(500, "internal") } else { done };
        let insert = sqlx::query("INSERT INTO replies VALUES (?, ?, ?, ?, ?)").bind(key).bind(now);
        insert.bind(sent).bind(status.as_u16()).bind(body.to_string()).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(Entered { reply: (status, body), is_replay: false, changed })
    }
}

async fn act(
    db: &mut SqliteConnection,
    kind: Kind,
    mood: Mood,
    mut entry: Value,
) -> sqlx::Result<Reply> {
    match kind {
        Kind::Intents => return intents::create(db, entry).await,
        Kind::Confirmations => return intents::confirm(db, entry).await,
        Kind::Cancellations => return intents::cancel(db, entry).await,
        Kind::Refunds if entry["payment_intent"].is_string() => {
            return intents::refund(db, mood, entry).await;
        }
        _ => {}
    }
    if kind == Kind::Refunds {
        let earlier = entries(db, kind).await?;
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
    let entry = insert(db, kind, entry).await?;
    Ok(if status == "failed" { error(402, "card_declined") } else { reply(200, entry) })
}

async fn entries(db: &mut SqliteConnection, kind: Kind) -> sqlx::Result<Vec<Value>> {
    let select = sqlx::query_scalar("SELECT entry FROM entries WHERE kind = ? ORDER BY rowid");
    let entries: Vec<String> = select.bind(kind.prefix()).fetch_all(db).await?;
    Ok(entries.iter().filter_map(|entry| entry.parse().ok()).collect())
}

/// The entries that have this text at a path such as `metadata.order`.
pub(super) async fn entries_with(
    db: &mut SqliteConnection,
    kind: Kind,
    path: &str,
    text: &Value,
) -> sqlx::Result<Vec<Value>> {
    let select = "SELECT entry FROM entries WHERE kind = ? AND entry ->> ? = ? ORDER BY rowid";
    let select = sqlx::query_scalar(select).bind(kind.prefix()).bind(format!("$.{path}"));
    let entries: Vec<String> = select.bind(text.as_str()).fetch_all(db).await?;
    Ok(entries.iter().filter_map(|entry| entry.parse().ok()).collect())
}

pub(super) async fn entry(
    db: &mut SqliteConnection,
    kind: Kind,
    id: &Value,
) -> sqlx::Result<Option<Value>> {
    let select = "SELECT entry FROM entries WHERE kind = ? AND entry ->> 'id' = ?";
    let select = sqlx::query_scalar(select).bind(kind.prefix()).bind(id.as_str());
    let entry: Option<String> = select.fetch_optional(db).await?;
    Ok(entry.and_then(|entry| entry.parse().ok()))
}

/// Gives the entry its id.
pub(super) async fn insert(
    db: &mut SqliteConnection,
    kind: Kind,
    mut entry: Value,
) -> sqlx::Result<Value> {
    let count = sqlx::query_scalar("SELECT count(*) FROM entries WHERE kind = ?");
    let earlier: i64 = count.bind(kind.prefix()).fetch_one(&mut *db).await?;
    entry["id"] = json!(format!("{}_{}", kind.prefix(), earlier + 1));
    let insert = sqlx::query("INSERT INTO entries (kind, entry) VALUES (?, ?)").bind(kind.prefix());
    insert.bind(entry.to_string()).execute(db).await?;
    Ok(entry)
}

pub(super) async fn update(db: &mut SqliteConnection, entry: &Value) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE entries SET entry = ? WHERE entry ->> 'id' = ?");
    update.bind(entry.to_string()).bind(entry["id"].as_str()).execute(db).await.map(drop)
}
