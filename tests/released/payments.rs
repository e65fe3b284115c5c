//! A shop whose payments have steps, and stop in each way that a payment can stop.
//!
//! `4a2913d.rs` builds this against that release, and the suite builds it against today's library.
//! After a change here, run `scripts/check-release --write`.

use std::{
    future::pending,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::State,
    http::{Request, StatusCode},
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{Idempotency, Keyring, Steps, Tx, idempotent, mysql, sqlite};
use serde_json::Value;
use tower::ServiceExt;

/// Which build ran a step. Only the release's steps fail, panic and hang.
pub const RELEASE: &str = "the release";
pub const TODAY: &str = "today";

pub const ENCRYPTION_KEY: [u8; 32] = [7; 32];
pub const HANDLERS_STEPS: [&str; 3] = ["order", "charge", "ship"];
pub const RECOVERYS_STEPS: [&str; 5] = ["order", "charge", "ship", "refund", "notify"];

/// The store. On a SQL store, the step `order` is a `commit`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Redis,
    Postgres,
    MySql,
    Sqlite,
}

/// How a shop is set up. Each has a namespace of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    Plain,
    Encryption,
    FingerprintSecret,
    DerivedKey,
}

impl Setup {
    pub const ALL: [Self; 4] =
        [Self::Plain, Self::Encryption, Self::FingerprintSecret, Self::DerivedKey];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn apply(self, idempotency: Idempotency) -> Idempotency {
        let idempotency = idempotency.namespace(self.name());
        match self {
            Self::Encryption => idempotency.encryption(Keyring::new(ENCRYPTION_KEY)),
            Self::FingerprintSecret => idempotency.fingerprint_secret([9; 32]),
            Self::Plain | Self::DerivedKey => idempotency,
        }
    }
}

/// What becomes of a payment under the release. Each has a route of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Finished,
    /// `ship` gives an error.
    Released,
    /// `ship` panics.
    Crashed,
    /// `ship` hangs, as in a process that has died.
    Running,
    /// The first step is a `run`, and hangs.
    Begun,
    /// `ship` gives an error. Recovery then ships and refunds, and hangs in `notify`.
    Recovering,
}

impl Fate {
    pub const UNFINISHED: [Self; 5] =
        [Self::Released, Self::Crashed, Self::Running, Self::Begun, Self::Recovering];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn path(self) -> String {
        format!("/{self:?}")
    }

    /// The step that the release began last. It recorded all the steps before this one.
    pub fn unfinished_step(self) -> Option<&'static str> {
        match self {
            Self::Finished => None,
            Self::Released | Self::Crashed | Self::Running => Some("ship"),
            Self::Begun => Some("order"),
            Self::Recovering => Some("notify"),
        }
    }
}

/// A step's name, and the key that it gave the provider. That of a `commit` is empty.
pub type Call = (&'static str, String);

/// The value of each step, which says who ran it and with which key.
pub type Values = Vec<(String, String)>;
pub type Receipt = Result<Json<Values>, StatusCode>;

/// What differs between the release and a deploy of today's library.
#[derive(Clone, Copy)]
pub struct Build {
    /// [`RELEASE`] or [`TODAY`].
    pub name: &'static str,
    /// Adds what goes on with the payment when it has no client.
    pub register: fn(Idempotency, Payment) -> Idempotency,
    pub handle: fn(Payment, Steps) -> BoxFuture<'static, Receipt>,
}

#[derive(Clone)]
pub struct Payment {
    kind: Kind,
    pub fate: Fate,
    build: Build,
    calls: Arc<Mutex<Vec<(Fate, Call)>>>,
}

impl Payment {
    /// The handler that calls its steps itself.
    pub fn handle(self, mut steps: Steps) -> BoxFuture<'static, Receipt> {
        Box::pin(async move { self.take(&mut steps, &HANDLERS_STEPS, false).await.map(Json) })
    }

    pub async fn take(
        &self,
        steps: &mut Steps,
        names: &[&'static str],
        is_recovery: bool,
    ) -> Result<Values, StatusCode> {
        let mut values = Vec::new();
        for name in names {
            values.push(self.step(steps, name, is_recovery).await?);
        }
        Ok(values)
    }

    async fn step(
        &self,
        steps: &mut Steps,
        name: &'static str,
        is_recovery: bool,
    ) -> Result<(String, String), StatusCode> {
        let call = |key: String| self.call(name, key, is_recovery);
        let commits = name == "order" && self.fate != Fate::Begun;
        match self.kind {
            Kind::Postgres if commits => {
                steps.commit(name, async |_: &mut Tx| call(String::new()).await).await
            }
            Kind::MySql if commits => {
                steps.commit(name, async |_: &mut mysql::Tx| call(String::new()).await).await
            }
            Kind::Sqlite if commits => {
                steps.commit(name, async |_: &mut sqlite::Tx| call(String::new()).await).await
            }
            _ => steps.run(name, async |key| call(key.to_string()).await).await,
        }
    }

    pub async fn call(
        &self,
        name: &'static str,
        key: String,
        is_recovery: bool,
    ) -> Result<(String, String), StatusCode> {
        self.calls.lock().unwrap().push((self.fate, (name, key.clone())));
        if self.build.name == RELEASE {
            match (self.fate, name) {
                (Fate::Released | Fate::Recovering, "ship") if !is_recovery => {
                    return Err(StatusCode::BAD_GATEWAY);
                }
                (Fate::Crashed, "ship") => std::panic::resume_unwind(Box::new("on purpose")),
                (fate, name) if fate.unfinished_step() == Some(name) => pending().await,
                _ => {}
            }
        }
        Ok((self.build.name.to_owned(), key))
    }
}

#[idempotent(scope = ("user", "ada"), lease = "10m")]
async fn with_key(State(payment): State<Payment>, steps: Steps, _: Json<Value>) -> Receipt {
    (payment.build.handle)(payment, steps).await
}

#[idempotent(scope = ("user", "ada"), lease = "10m", key = "derived", window = "1h", wait = "0s")]
async fn derived(State(payment): State<Payment>, steps: Steps, _: Json<Value>) -> Receipt {
    (payment.build.handle)(payment, steps).await
}

#[idempotent(scope = ("user", "ada"), correction = "allow")]
async fn corrected(Json(entry): Json<String>) -> StatusCode {
    if entry == "wrong" { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK }
}

/// A response's status, whether it is a replay, and its JSON.
pub type Reply = (u16, bool, Value);

pub struct Shop {
    pub idempotency: Idempotency,
    setup: Setup,
    router: Router,
    calls: Arc<Mutex<Vec<(Fate, Call)>>>,
}

impl Shop {
    pub fn new(idempotency: Idempotency, kind: Kind, setup: Setup, build: Build) -> Self {
        let mut idempotency = setup.apply(idempotency);
        let calls = Arc::default();
        let mut router = Router::new().route("/corrected", post(corrected));
        for fate in Fate::UNFINISHED.into_iter().chain([Fate::Finished]) {
            let payment = Payment { kind, fate, build, calls: Arc::clone(&calls) };
            let handler = if setup == Setup::DerivedKey { post(derived) } else { post(with_key) };
            router = router.route(&fate.path(), handler.with_state(payment.clone()));
            idempotency = (build.register)(idempotency, payment);
        }
        Self { router: router.layer(idempotency.clone()), idempotency, setup, calls }
    }

    /// The steps of one payment that have run in this process, in order.
    pub fn calls(&self, fate: Fate) -> Vec<Call> {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|(of, _)| *of == fate).map(|(_, call)| call.clone()).collect()
    }

    pub fn send(&self, fate: Fate) -> impl Future<Output = Reply> + use<> {
        self.post(&fate.path(), r#"{"cents":500}"#.into(), self.setup != Setup::DerivedKey)
    }

    /// Sends an entry to the route that allows corrections, always under the same key.
    pub async fn correct(&self, entry: &str) -> Reply {
        self.post("/corrected", format!("{entry:?}"), true).await
    }

    pub fn post(
        &self,
        path: &str,
        body: String,
        has_key: bool,
    ) -> impl Future<Output = Reply> + use<> {
        let request = Request::post(path).header("content-type", "application/json");
        let request = if has_key { request.header("idempotency-key", "K") } else { request };
        let response = self.router.clone().oneshot(request.body(Body::from(body)).unwrap());
        async {
            let (head, body) = response.await.unwrap().into_parts();
            let body = serde_json::from_slice(&to_bytes(body, usize::MAX).await.unwrap());
            let is_replay = head.headers.contains_key("idempotent-replayed");
            (head.status.as_u16(), is_replay, body.unwrap_or_default())
        }
    }
}
