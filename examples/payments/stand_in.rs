//! Stands in for a payment provider, on a loopback port and with a file of its own.
//!
//! Like Stripe, it answers a known key with its first response, refuses a known key whose
//! parameters have changed, and forgets a key after a time. It does not use Idem for that, so that
//! it can judge Idem.

use std::{
    net::Ipv4Addr,
    time::{Duration, UNIX_EPOCH},
};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::net::TcpListener;

#[derive(Clone)]
pub struct StandIn {
    pool: SqlitePool,
    keeps_keys_for: Duration,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Charges,
    Refunds,
    Receipts,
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

type Failure = (StatusCode, String);

fn broken(error: sqlx::Error) -> Failure {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

impl StandIn {
    pub async fn open(file: &std::path::Path, keeps_keys_for: Duration) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
        // It has to outlast a kill, and no power cut.
        let options = options.synchronous(SqliteSynchronous::Off);
        // With one connection, calls take turns.
        let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await?;
        let create = "
            CREATE TABLE IF NOT EXISTS entries (
                kind TEXT, key BLOB, at REAL, parameters TEXT, entry TEXT
            );
            CREATE TABLE IF NOT EXISTS moods (kind TEXT PRIMARY KEY, mood TEXT);";
        sqlx::raw_sql(create).execute(&pool).await?;
        Ok(Self { pool, keeps_keys_for })
    }

    /// Starts to serve, and gives the URL.
    pub async fn start(&self) -> std::io::Result<String> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let router = Router::new().route("/{kind}", post(create).get(list));
        tokio::spawn(axum::serve(listener, router.with_state(self.clone())).into_future());
        Ok(url)
    }

    /// Takes `hang`, `fail` or `work` as the body, for one kind of call. That outlasts a restart.
    pub fn controls(self) -> Router {
        Router::new().route("/{kind}", post(set_mood)).with_state(self)
    }

    /// Gives the entry of a known key, or makes one. `None` if the parameters have changed.
    async fn enter(
        &self,
        kind: Kind,
        key: Option<&[u8]>,
        parameters: Value,
    ) -> sqlx::Result<Option<Value>> {
        let (mut db, sent) = (self.pool.acquire().await?, parameters.to_string());
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let known = sqlx::query_as::<_, (String, String)>(
            "SELECT parameters, entry FROM entries WHERE key = ? AND at > ?",
        );
        let known = known.bind(key).bind(now - self.keeps_keys_for.as_secs_f64());
        if let Some((first, entry)) = known.fetch_optional(&mut *db).await? {
            return Ok(entry.parse().ok().filter(|_| first == sent));
        }
        let (earlier, mut entry) = (entries(&mut db, kind).await?, parameters);
        let is_refunded = || earlier.iter().any(|refund| refund["charge"] == entry["charge"]);
        entry["status"] = json!(match kind {
            Kind::Charges if entry["card"] == "tok_declined" => "declined",
            Kind::Refunds if is_refunded() => "already_refunded",
            _ => "succeeded",
        });
        entry["id"] = json!(format!("{}_{}", kind.prefix(), earlier.len() + 1));
        let insert = sqlx::query("INSERT INTO entries VALUES (?, ?, ?, ?, ?)").bind(kind.prefix());
        insert.bind(key).bind(now).bind(sent).bind(entry.to_string()).execute(&mut *db).await?;
        Ok(Some(entry))
    }
}

async fn entries(db: &mut sqlx::SqliteConnection, kind: Kind) -> sqlx::Result<Vec<Value>> {
    let select = sqlx::query_scalar("SELECT entry FROM entries WHERE kind = ? ORDER BY rowid");
    let entries: Vec<String> = select.bind(kind.prefix()).fetch_all(db).await?;
    Ok(entries.iter().filter_map(|entry| entry.parse().ok()).collect())
}

/// A call that fails has no effect. One that hangs has its effect, and then gets no answer.
async fn create(
    State(stand_in): State<StandIn>,
    Path(kind): Path<Kind>,
    headers: HeaderMap,
    Json(parameters): Json<serde_json::Map<String, Value>>,
) -> Result<Json<Value>, Failure> {
    let mood = sqlx::query_scalar("SELECT mood FROM moods WHERE kind = ?").bind(kind.prefix());
    let mood: Option<String> = mood.fetch_optional(&stand_in.pool).await.map_err(broken)?;
    if mood.as_deref() == Some("fail") {
        return Err((StatusCode::SERVICE_UNAVAILABLE, "It was told to fail.".into()));
    }
    let key = headers.get("idempotency-key").map(|key| key.as_bytes());
    let entry = stand_in.enter(kind, key, parameters.into()).await.map_err(broken)?;
    if mood.as_deref() == Some("hang") {
        std::future::pending::<()>().await;
    }
    let changed = "This key was used with other parameters.";
    entry.map(Json).ok_or((StatusCode::BAD_REQUEST, changed.into()))
}

#[derive(Deserialize)]
struct Search {
    reference: Option<String>,
}

async fn list(
    State(stand_in): State<StandIn>,
    Path(kind): Path<Kind>,
    Query(Search { reference }): Query<Search>,
) -> Result<Json<Vec<Value>>, Failure> {
    let mut db = stand_in.pool.acquire().await.map_err(broken)?;
    let mut found = entries(&mut db, kind).await.map_err(broken)?;
    found.retain(|entry| reference.as_ref().is_none_or(|wanted| entry["reference"] == *wanted));
    Ok(Json(found))
}

async fn set_mood(
    State(stand_in): State<StandIn>,
    Path(kind): Path<Kind>,
    mood: String,
) -> Result<String, Failure> {
    let mood = mood.trim().to_lowercase();
    if !["hang", "fail", "work"].contains(&&*mood) {
        return Err((StatusCode::BAD_REQUEST, "Send hang, fail or work.\n".into()));
    }
    let set = sqlx::query("INSERT OR REPLACE INTO moods VALUES (?, ?)").bind(kind.prefix());
    set.bind(&mood).execute(&stand_in.pool).await.map_err(broken)?;
    Ok(format!("From now on those calls {mood}.\n"))
}
