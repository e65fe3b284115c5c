//! Stands in for a payment provider, on a loopback port and with a file of its own.
//!
//! Like Stripe, it answers a known key with its first reply, even if that was a 500 or said
//! "pending". It refuses a key that is in use or whose parameters have changed, and forgets a key
//! after a time. It does not use Idem for that, so that it can judge Idem.
//!
//! The `payments` example calls it for charges that end at once. The `shop` example calls it under
//! `/v1`, as it would Stripe, for payments that wait for a customer or a bank.

mod bank;
mod intents;
mod ledger;
mod stripe_api;
mod webhooks;

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

pub use self::webhooks::{WEBHOOK_SECRET, signature};
use self::{
    ledger::{Ledger, error},
    webhooks::Webhooks,
};

/// It acts on a call as that arrives over loopback, and its search shows the effect within this
/// time. A real provider needs minutes here.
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

/// A kind of call, which has a mood of its own.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Charges,
    Refunds,
    Receipts,
    Intents,
    Confirmations,
    Cancellations,
}

/// The provider.
#[derive(Clone)]
pub struct StandIn {
    ledger: Ledger,
    webhooks: Webhooks,
    /// Where a browser finds the [`controls`](Self::controls).
    site: String,
}

impl StandIn {
    /// Keeps what it does in `file`.
    pub async fn open(file: &std::path::Path, keeps_keys_for: Duration) -> sqlx::Result<Self> {
        let ledger = Ledger::open(file, keeps_keys_for).await?;
        Ok(Self { ledger, webhooks: Webhooks::default(), site: String::new() })
    }

    /// Says at which URL its [`controls`](Self::controls) are served, and where its webhooks go.
    pub fn for_site(mut self, controls: String, webhooks: String) -> Self {
        (self.site, self.webhooks.url) = (controls, Some(webhooks));
        self
    }

    /// Starts to serve its [`api`](Self::api), and gives the URL.
    pub async fn start(&self) -> std::io::Result<String> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, self.api()).into_future());
        Ok(url)
    }

    /// What a shop's server calls.
    pub fn api(&self) -> Router {
        let router = Router::new().route("/{kind}", post(create).get(list));
        router.nest("/v1", stripe_api::routes()).with_state(self.clone())
    }

    /// What a person uses.
    ///
    /// - `/{kind}` takes one of the [`MOODS`] as the body, for one kind of call. That outlasts a restart.
    /// - `/webhooks` takes `once`, `early`, `twice` or `never`.
    /// - `/bank` has the bank's pages.
    pub fn controls(self) -> Router {
        Router::new()
            .route("/{kind}", post(set_mood))
            .route("/webhooks", get(delivery).post(set_delivery))
            .nest("/bank", bank::routes())
            .with_state(self)
    }

    /// Approves or declines an intent as its customer or bank would, and says whether it was still open.
    pub async fn decide(&self, intent: &str, approves: bool) -> sqlx::Result<bool> {
        let (status, Json(intent)) = self.ledger.decide(&json!(intent), approves).await?;
        if status.is_success() {
            self.webhooks.announce(&intent).await;
        }
        Ok(status.is_success())
    }

    /// The intents of one order of the `shop` example, oldest first, each with its `refunds`.
    pub async fn intents_of(&self, order: i64) -> sqlx::Result<Vec<Value>> {
        self.ledger.intents_of(&json!(order.to_string())).await
    }

    /// Answers a call that changes something, in the mood for its kind.
    async fn call(
        &self,
        kind: Kind,
        headers: &HeaderMap,
        parameters: Value,
    ) -> Result<Response, Broken> {
        let mood = self.ledger.mood(kind).await.map_err(broken)?;
        // These two come before the key is looked at, so they are not stored.
        match mood {
            Mood::Fail => return Ok(error(503, "unavailable").into_response()),
            Mood::Throttle => {
                return Ok(([(RETRY_AFTER, "4")], error(429, "rate_limit")).into_response());
            }
            _ => {}
        }
        let key = headers.get("idempotency-key").map(|key| key.as_bytes());
        let entered = self.ledger.enter(kind, mood, key, parameters).await.map_err(broken)?;
        if let Some(changed) = &entered.changed {
            self.webhooks.announce(changed).await;
        }
        Ok(match mood {
            Mood::Hang if entered.is_replay => error(409, "idempotency_key_in_use").into_response(),
            Mood::Hang => std::future::pending().await,
            _ => entered.reply.into_response(),
        })
    }
}

type Broken = (StatusCode, String);

fn broken(error: sqlx::Error) -> Broken {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

async fn create(
    State(stand_in): State<StandIn>,
    Path(kind): Path<Kind>,
    headers: HeaderMap,
    Json(parameters): Json<Map<String, Value>>,
) -> Result<Response, Broken> {
    stand_in.call(kind, &headers, parameters.into()).await
}

/// The entries that have the query's values for their parameters.
async fn list(
    State(StandIn { ledger, .. }): State<StandIn>,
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
    State(StandIn { ledger, .. }): State<StandIn>,
    Path(kind): Path<Kind>,
    name: String,
) -> Result<String, Broken> {
    let name = name.trim().to_lowercase();
    let unknown = |_| (StatusCode::BAD_REQUEST, format!("Send one of these:\n{MOODS}\n"));
    let mood = serde_json::from_value(json!(name)).map_err(unknown)?;
    ledger.set_mood(kind, mood).await.map_err(broken)?;
    Ok(format!("From now on those calls {name}.\n"))
}

async fn delivery(State(stand_in): State<StandIn>) -> String {
    json!(*stand_in.webhooks.delivery.lock()).as_str().unwrap_or_default().into()
}

async fn set_delivery(State(stand_in): State<StandIn>, name: String) -> Result<(), Broken> {
    let unknown = |_| (StatusCode::BAD_REQUEST, "Send once, early, twice or never.\n".into());
    *stand_in.webhooks.delivery.lock() = serde_json::from_value(json!(name)).map_err(unknown)?;
    Ok(())
}
