//! Stands in for a payment provider, on a loopback port and with a file of its own.
//!
//! Like Stripe, it answers a known key with its first reply, even if that was a 500 or said
//! "pending". It refuses a key that is in use or whose parameters have changed, and forgets a key
//! after a time. It does not use Idem for that, so that it can judge Idem.

mod ledger;

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::post,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use self::ledger::{Ledger, error};

/// It acts on a call as that arrives over loopback, and its search shows the effect at once. A real
/// provider needs minutes here.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);

/// What each kind of call can be told to do.
pub const MOODS: &str = "\
work         succeed
fail         answer 503, with no effect
throttle     answer 429 with Retry-After: 4, with no effect
hang         take effect and never answer, while a retry gets 409
defer        stay pending until it is told something else
break-early  answer 500 for that key from now on, with no effect
break-late   take effect, and answer 500 for that key from now on";

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mood {
    #[default]
    Work,
    Fail,
    Throttle,
    Hang,
    Defer,
    BreakEarly,
    BreakLate,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Charges,
    Refunds,
    Receipts,
}

/// The provider.
#[derive(Clone)]
pub struct StandIn(Ledger);

impl StandIn {
    /// Keeps what it does in `file`.
    pub async fn open(file: &std::path::Path, keeps_keys_for: Duration) -> sqlx::Result<Self> {
        Ledger::open(file, keeps_keys_for).await.map(Self)
    }

    /// Starts to serve, and gives the URL.
    pub async fn start(&self) -> std::io::Result<String> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let router = Router::new().route("/{kind}", post(create).get(list));
        tokio::spawn(axum::serve(listener, router.with_state(self.0.clone())).into_future());
        Ok(url)
    }

    /// Takes one of the [`MOODS`] as the body, for one kind of call. That outlasts a restart.
    pub fn controls(self) -> Router {
        Router::new().route("/{kind}", post(set_mood)).with_state(self.0)
    }
}

type Broken = (StatusCode, String);

fn broken(error: sqlx::Error) -> Broken {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

async fn create(
    State(ledger): State<Ledger>,
    Path(kind): Path<Kind>,
    headers: HeaderMap,
    Json(parameters): Json<Map<String, Value>>,
) -> Result<Response, Broken> {
    let mood = ledger.mood(kind).await.map_err(broken)?;
    // These two come before the key is looked at, so they are not stored.
    match mood {
        Mood::Fail => return Ok(error(503, "unavailable").into_response()),
        Mood::Throttle => {
            return Ok(([(RETRY_AFTER, "4")], error(429, "rate_limit")).into_response());
        }
        _ => {}
    }
    let key = headers.get("idempotency-key").map(|key| key.as_bytes());
    let (reply, is_replay) =
        ledger.enter(kind, mood, key, parameters.into()).await.map_err(broken)?;
    Ok(match mood {
        Mood::Hang if is_replay => error(409, "idempotency_key_in_use").into_response(),
        Mood::Hang => std::future::pending().await,
        _ => reply.into_response(),
    })
}

/// The entries that have the query's values for their parameters.
async fn list(
    State(ledger): State<Ledger>,
    Path(kind): Path<Kind>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Vec<Value>>, Broken> {
    let mut found = ledger.entries(kind).await.map_err(broken)?;
    for (name, text) in query {
        let number = text.parse::<i64>();
        found.retain(|it| it[&name] == text || number.as_ref().is_ok_and(|id| it[&name] == *id));
    }
    Ok(Json(found))
}

async fn set_mood(
    State(ledger): State<Ledger>,
    Path(kind): Path<Kind>,
    name: String,
) -> Result<String, Broken> {
    let name = name.trim().to_lowercase();
    let unknown = |_| (StatusCode::BAD_REQUEST, format!("Send one of these:\n{MOODS}\n"));
    let mood = serde_json::from_value(json!(name)).map_err(unknown)?;
    ledger.set_mood(kind, mood).await.map_err(broken)?;
    Ok(format!("From now on those calls {name}.\n"))
}
