//! The sales of `sales.rs` as a saga.
//!
//! `5ecb7d0.rs` builds this against that release, and the suite builds it against today's library.
//! After a change here, run `scripts/check-release --write 5ecb7d0`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Json, http::StatusCode, response::IntoResponse};
use idem_runtime::{Failure, Outcome, Saga, Steps, Tx, mysql, sqlite};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    payments::{Kind, RELEASE},
    sales::{AFTERWARDS, Code, FORWARD, Fate, Fate::*, Provider, UNDO},
};

/// `Released` fails once after its order, and the release finishes it without its client.
pub const FATES: [Fate; 19] = [
    Finished,
    Refunded,
    Undone,
    Released,
    InDoubt,
    FirstInDoubt,
    Crashed,
    Running,
    Resolved,
    Continuing,
    Refused,
    Expired,
    ParkedForward,
    ParkedContinuing,
    ParkedUndoing,
    OnceFinished,
    OnceInDoubt,
    OnceRefused,
    OnceParked,
];

pub const STARTS_THE_SAGA: Code = Code {
    handler: |_, fate, steps| {
        let status = if is_refused(fate) { StatusCode::PAYMENT_REQUIRED } else { StatusCode::OK };
        let respond = move |answer| (status, Json(answer));
        Box::pin(async move { steps.start(Sale(fate)).await.map(respond).into_response() })
    },
    consumer: |_, fate, steps| {
        Box::pin(async move { steps.start(Sale(fate)).await.map_err(|it| it.to_string()) })
    },
};

fn is_refused(fate: Fate) -> bool {
    matches!(fate, Refunded | Refused | ParkedUndoing | OnceRefused)
}

#[derive(Clone)]
pub struct Till {
    pub provider: Provider,
    kind: Kind,
    build: &'static str,
    /// By sale, the provider's key for each step, whether or not that step starts.
    pub keys: Arc<Mutex<BTreeMap<String, Value>>>,
}

impl Till {
    pub fn new(kind: Kind, build: &'static str) -> Self {
        Self { provider: Provider::new(kind, build), kind, build, keys: Arc::default() }
    }

    /// Says whether this is the sale's first try in this process.
    fn note_keys(&self, fate: Fate, steps: &Steps) -> bool {
        let mut keys = json!({});
        for (prefix, names) in [("", &FORWARD[..]), ("then/", &AFTERWARDS), ("undo/", &UNDO)] {
            for name in names {
                keys[name] = steps.key(&format!("{prefix}{name}")).to_string().into();
            }
        }
        self.keys.lock().unwrap().insert(fate.name(), keys).is_none()
    }

    /// A step that fails for good, and names the build that ran it.
    async fn redeem_coupon(&self, steps: &mut Steps) -> Result<Result<(), String>, StatusCode> {
        let spent = Ok(Err(self.build.to_owned()));
        match self.kind {
            Kind::Redis => steps.run("coupon", async move |_| spent).await,
            Kind::Postgres => steps.try_commit("coupon", async move |_: &mut Tx| spent).await,
            Kind::MySql => steps.try_commit("coupon", async move |_: &mut mysql::Tx| spent).await,
            Kind::Sqlite => steps.try_commit("coupon", async move |_: &mut sqlite::Tx| spent).await,
        }
    }
}

/// The pause is so long that the release makes no second try.
fn failure(fate: Fate, status: StatusCode) -> Failure {
    match fate {
        ParkedForward | ParkedContinuing | ParkedUndoing | OnceParked => Failure::park(status),
        _ => Failure::retry_after(Duration::from_secs(3600), status),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Sale(Fate);

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Till;
    type Answer = Value;

    async fn run(&self, till: &Till, steps: &mut Steps) -> Result<Outcome<Value>, Failure> {
        let (fate, fail) = (self.0, |status| failure(self.0, status));
        let is_first = till.note_keys(fate, steps);
        steps.label("fate", fate.name());
        let mut values = till.provider.take(steps, fate, &FORWARD[..1]).await.map_err(fail)?;
        let coupon = till.redeem_coupon(steps).await?;
        match (fate, is_first) {
            _ if till.build != RELEASE => {}
            (Released, true) => return Err("on purpose".into()),
            // It leaves the operator's value unread.
            (Resolved, false) => return Err(fail(StatusCode::BAD_GATEWAY)),
            _ => {}
        }
        let rest = &FORWARD[1..if is_refused(fate) { 2 } else { 3 }];
        values.extend(till.provider.take(steps, fate, rest).await.map_err(fail)?);
        let answer = json!({ "values": values, "coupon": coupon });
        Ok(if is_refused(fate) { Outcome::Refused(answer) } else { Outcome::Finished(answer) })
    }

    async fn then(&self, till: &Till, steps: &mut Steps) -> Result<(), Failure> {
        let taken = till.provider.take(steps, self.0, &AFTERWARDS).await;
        taken.map(drop).map_err(|status| failure(self.0, status))
    }

    async fn undo(&self, till: &Till, steps: &mut Steps) -> Result<(), Failure> {
        // An undo must ask for the key of each call in doubt.
        for name in FORWARD {
            steps.key(name);
        }
        till.provider.undo(steps, self.0).await.map_err(|status| failure(self.0, status))
    }
}
