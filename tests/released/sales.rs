//! A shop whose sales stop in each phase: going forward, continuing, undoing and parked.
//!
//! `87d5b05.rs` builds this against that release, and the suite builds it against today's library.
//! After a change here, run `scripts/check-release --write`.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    http::{Method, Request, StatusCode},
    response::Response,
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{
    Idempotency, OnceError, Operation, Scope, Steps, Tx, idempotent, mysql, sqlite,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower::ServiceExt;

use super::payments::{Kind, RELEASE, Setup};

pub const SETUPS: [Setup; 3] = [Setup::Plain, Setup::Encryption, Setup::FingerprintSecret];

/// The steps before the response, those after it, and those of the undo.
pub const FORWARD: [&str; 3] = ["order", "charge", "ship"];
pub const AFTERWARDS: [&str; 2] = ["receipt", "notify"];
pub const UNDO: [&str; 2] = ["restock", "refund"];

macro_rules! fates {
    ($($(#[$doc:meta])* $fate:ident: $kind:literal,)+) => {
        /// What becomes of a sale under the release. Each has a route, or a name for `once`.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Fate {
            $($(#[$doc])* $fate,)+
        }

        impl Fate {
            pub const ALL: &[Self] = &[$(Self::$fate),+];
            pub const ROUTES: &[&str] = &[$(concat!($kind, stringify!($fate))),+];
        }
    };
}

fates! {
    Finished: "POST /",
    /// A 402 follows the charge, and the undo succeeds.
    Refunded: "POST /",
    /// `ship` fails until the deadline, and the undo succeeds.
    Undone: "POST /",
    /// A 502 follows the charge, with no step in doubt.
    Released: "POST /",
    /// `charge` gives an error.
    InDoubt: "POST /",
    /// The first step is a `run`, and gives an error.
    FirstInDoubt: "POST /",
    /// `ship` gives a 429, so the release leaves the sale to its client.
    ToldToWait: "POST /",
    /// `ship` panics.
    Crashed: "POST /",
    /// `ship` hangs, as in a process that has died.
    Running: "POST /",
    /// A 502 follows the order. Recovery then charges, and hangs in `ship`.
    Recovering: "POST /",
    /// `charge` gives an error, and an operator gives it a value that no code reads.
    Resolved: "POST /",
    /// It is answered with `Continue`, and `notify` gives an error.
    Continuing: "POST /",
    /// It is answered with `Continue` before any step, and `receipt` gives an error.
    Acknowledged: "POST /",
    /// A 402 follows the charge, and `refund` gives an error.
    Refused: "POST /",
    /// `charge` fails until the deadline, and then `refund` gives an error.
    Expired: "POST /",
    /// As `InDoubt`, `Continuing` and `Refused`, until they are parked.
    ParkedForward: "POST /",
    ParkedContinuing: "POST /",
    ParkedUndoing: "POST /",
    /// As `Finished`, `InDoubt`, `Refused`, `Expired` and `ParkedForward`, through `once`.
    OnceFinished: "once ",
    OnceInDoubt: "once ",
    OnceRefused: "once ",
    OnceExpired: "once ",
    OnceParked: "once ",
}

impl Fate {
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn route(self) -> &'static str {
        Self::ROUTES[self as usize]
    }

    pub fn path(self) -> String {
        format!("/{self:?}")
    }

    pub fn once_name(self) -> Option<&'static str> {
        self.route().strip_prefix("once ")
    }

    pub fn operation(self) -> Operation {
        match self.once_name() {
            Some(name) => Operation::once(Scope::global(), name, "K"),
            None => {
                Operation::request(Scope::custom(("user", "ada")), Method::POST, &self.path(), "K")
            }
        }
    }

    /// The steps that the release calls in vain.
    pub fn failing_steps(self) -> &'static [&'static str] {
        use Fate::*;
        match self {
            Finished | Refunded | Released | OnceFinished => &[],
            FirstInDoubt => &["order"],
            InDoubt | Resolved | ParkedForward | OnceInDoubt | OnceParked => &["charge"],
            Undone | ToldToWait | Crashed | Running | Recovering => &["ship"],
            Acknowledged => &["receipt"],
            Continuing | ParkedContinuing => &["notify"],
            Refused | ParkedUndoing | OnceRefused => &["refund"],
            Expired | OnceExpired => &["charge", "refund"],
        }
    }
}

/// The value of a step.
#[derive(Serialize, Deserialize)]
pub struct Done {
    pub fate: Fate,
    /// The build that ran it.
    pub by: String,
}

/// A step's name, and the key that it gave the provider. A `commit` has none.
pub type Call = (String, Option<String>);

#[derive(Clone)]
pub struct Provider {
    kind: Kind,
    build: &'static str,
    calls: Arc<Mutex<Vec<(Fate, Call)>>>,
}

impl Provider {
    pub fn new(kind: Kind, build: &'static str) -> Self {
        Self { kind, build, calls: Arc::default() }
    }

    /// The calls for one sale in this process, in order.
    pub fn calls(&self, fate: Fate) -> Vec<Call> {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|(of, _)| *of == fate).map(|(_, call)| call.clone()).collect()
    }

    pub async fn take(
        &self,
        steps: &mut Steps,
        fate: Fate,
        names: &[&str],
    ) -> Result<Vec<Done>, StatusCode> {
        let mut values = Vec::new();
        for name in names {
            values.push(self.step(steps, fate, name).await?);
        }
        Ok(values)
    }

    /// Looks the charge up by its key, and takes the steps of the undo.
    pub async fn undo(&self, steps: &mut Steps, fate: Fate) -> Result<(), StatusCode> {
        self.call(fate, "lookup", Some(steps.key("charge").to_string())).await?;
        self.take(steps, fate, &UNDO).await.map(drop)
    }

    pub fn commits(&self, fate: Fate, name: &str) -> bool {
        self.kind != Kind::Redis && name == "order" && fate != Fate::FirstInDoubt
    }

    async fn step(&self, steps: &mut Steps, fate: Fate, name: &str) -> Result<Done, StatusCode> {
        let call = |key: Option<String>| self.call(fate, name, key);
        match self.kind {
            _ if !self.commits(fate, name) => {
                steps.run(name, async |key| call(Some(key.to_string())).await).await
            }
            Kind::MySql => steps.commit(name, async |_: &mut mysql::Tx| call(None).await).await,
            Kind::Sqlite => steps.commit(name, async |_: &mut sqlite::Tx| call(None).await).await,
            _ => steps.commit(name, async |_: &mut Tx| call(None).await).await,
        }
    }

    async fn call(&self, fate: Fate, name: &str, key: Option<String>) -> Result<Done, StatusCode> {
        self.calls.lock().unwrap().push((fate, (name.to_owned(), key)));
        if self.build != RELEASE || !fate.failing_steps().contains(&name) {
            return Ok(Done { fate, by: self.build.to_owned() });
        }
        match fate {
            Fate::Crashed => std::panic::resume_unwind(Box::new("on purpose")),
            Fate::Running | Fate::Recovering => pending().await,
            Fate::ToldToWait => Err(StatusCode::TOO_MANY_REQUESTS),
            _ => Err(StatusCode::BAD_GATEWAY),
        }
    }
}

/// The code that a request or a message runs.
#[derive(Clone, Copy)]
pub struct Code {
    pub handler: fn(Provider, Fate, Steps) -> BoxFuture<'static, Response>,
    pub consumer: fn(Provider, Fate, Steps) -> BoxFuture<'static, Result<Value, String>>,
}

#[idempotent(scope = ("user", "ada"), lease = "10m", ttl = "30d")]
async fn sell(
    State((code, provider, fate)): State<(Code, Provider, Fate)>,
    steps: Steps,
) -> Response {
    (code.handler)(provider, fate, steps).await
}

/// A status and its JSON. For `once`, a value has the status 200.
pub type Reply = (u16, Value);

#[derive(Clone)]
pub struct Shop {
    pub idempotency: Idempotency,
    pub provider: Provider,
    pub code: Code,
}

impl Shop {
    pub async fn send(self, fate: Fate) -> Reply {
        let Self { idempotency, provider, code } = self;
        if let Some(name) = fate.once_name() {
            let once = idempotency.once(name, "K").ttl(Duration::from_secs(30 * 24 * 3600));
            let consume = move |steps| (code.consumer)(provider, fate, steps);
            return match once.run_with_steps(consume).await {
                Ok(value) => (200, value),
                Err(OnceError::Refused(refusal)) => (refusal.status().as_u16(), Value::Null),
                Err(_) => (502, Value::Null),
            };
        }
        let router = Router::new().route(&fate.path(), post(sell));
        let router = router.with_state((code, provider, fate)).layer(idempotency);
        let request = Request::post(fate.path()).header("idempotency-key", "K");
        let response = router.oneshot(request.body(Body::from("tea")).unwrap()).await.unwrap();
        let (head, body) = response.into_parts();
        let body = serde_json::from_slice(&to_bytes(body, usize::MAX).await.unwrap());
        (head.status.as_u16(), body.unwrap_or_default())
    }
}
