//! Payments that get stuck at their charge. An order's number is its key too.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{Method, StatusCode},
    routing::post,
};
use idem_runtime::{
    Failure, FailureMessage, Idempotency, KeyState, Operation, Outcome, Refusal, Saga, Scope,
    Steps, Unfinished, idempotent, operations::Operator, testing::pass_deadline,
};
use idem_tests::eventually;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::harness::{Backend, Call, Reply, Server, User};

/// It starts a saga.
pub const PAY: &str = "/pay";
/// It calls its steps itself, so it is parked at its deadline.
pub const RENT: &str = "/rent";

type Error = &'static str;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Down,
    Hangs,
    /// It charges, and then fails to send the receipt.
    HalfUp,
    Up,
}

#[derive(Default)]
pub struct Provider {
    mood: watch::Sender<Mood>,
    done: Mutex<Vec<&'static str>>,
}

impl Provider {
    pub fn set(&self, mood: Mood) {
        self.mood.send_replace(mood);
    }

    /// What has taken effect, in order.
    pub fn done(&self) -> String {
        self.done.lock().unwrap().join(" ")
    }

    async fn call(&self, what: &'static str, moods: &[Mood]) -> Result<String, Error> {
        let mood = *self.mood.subscribe().wait_for(|mood| *mood != Mood::Hangs).await.unwrap();
        if !moods.contains(&mood) {
            return Err("The provider is down.");
        }
        self.done.lock().unwrap().push(what);
        Ok(format!("{what}-1"))
    }
}

async fn charge_for(provider: &Provider, steps: &mut Steps, order: &str) -> Result<String, Error> {
    let order = steps.run("order", async move |_| Ok::<_, Error>(order.to_owned())).await?;
    let charge = async move |_| provider.call("charge", &[Mood::HalfUp, Mood::Up]).await;
    let charge = steps.run("charge", charge).await?;
    steps.run("receipt", async move |_| provider.call("receipt", &[Mood::Up]).await).await?;
    Ok(format!("{charge} for {}", order.replace("value", "response")))
}

/// With `IS_RENT`, it takes over the operations of [`RENT`].
#[derive(Serialize, Deserialize)]
struct Payment<const IS_RENT: bool>(String);

impl<const IS_RENT: bool> Saga for Payment<IS_RENT> {
    const NAME: &'static str = if IS_RENT { "rent" } else { "pay" };
    const TAKES_OVER: &'static [&'static str] = if IS_RENT { &["POST /rent"] } else { &[] };
    /// With the pause that a failure asks for, if it asks for one.
    type State = (Arc<Provider>, Option<Duration>);
    type Answer = String;

    async fn run(
        &self,
        (provider, pause): &Self::State,
        steps: &mut Steps,
    ) -> Result<Outcome<String>, Failure> {
        let charged = charge_for(provider, steps, &self.0).await;
        charged
            .map(Outcome::Finished)
            .map_err(|error| pause.map_or(error.into(), |pause| Failure::retry_after(pause, error)))
    }

    async fn undo(&self, (provider, _): &Self::State, _: &mut Steps) -> Result<(), Failure> {
        provider.done.lock().unwrap().push("refund");
        Ok(())
    }
}

/// Labels the operation, and gives the value of its order.
fn take_order(steps: &mut Steps, user: &User, order: &str) -> String {
    steps.label("order", order);
    steps.label("customer", format_args!("label-of-{}", user.0));
    format!("value-of-{}", user.0)
}

#[idempotent]
async fn pay(user: User, mut steps: Steps, order: String) -> Result<String, Refusal> {
    let order = take_order(&mut steps, &user, &order);
    steps.start(Payment::<false>(order)).await
}

#[idempotent]
async fn rent(
    State(provider): State<Arc<Provider>>,
    user: User,
    mut steps: Steps,
    order: String,
) -> Result<String, (StatusCode, FailureMessage, ())> {
    let order = take_order(&mut steps, &user, &order);
    let charged = charge_for(&provider, &mut steps, &order).await;
    charged.map_err(|error| (StatusCode::BAD_GATEWAY, FailureMessage::new(error), ()))
}

#[idempotent]
async fn rent_as_saga(user: User, mut steps: Steps, order: String) -> Result<String, Refusal> {
    let order = take_order(&mut steps, &user, &order);
    steps.start(Payment::<true>(order)).await
}

pub struct App {
    pub idempotency: Idempotency,
    pub provider: Arc<Provider>,
    server: Server,
}

impl App {
    pub async fn on(backend: &Backend) -> Self {
        Self::with(backend.idempotency().await).await
    }

    /// It makes no try without a client, so an operation stays as the test has left it.
    pub async fn with(idempotency: Idempotency) -> Self {
        let provider = Arc::<Provider>::default();
        let state = (Arc::clone(&provider), None);
        let idempotency = idempotency.settle_time(Duration::ZERO).saga::<Payment<false>>(state);
        idempotency.drain().await;
        let router = Router::new().route(PAY, post(pay)).route(RENT, post(rent));
        let router = router.with_state(Arc::clone(&provider)).layer(idempotency.clone());
        Self { idempotency, provider, server: Server::start(router).await }
    }

    /// Another instance, which takes the operations of [`PAY`] to their ends. After a try of its own
    /// has failed, the next waits for an operator.
    pub async fn worker(&self, backend: &Backend) -> Idempotency {
        backend.idempotency().await.saga::<Payment<false>>(self.workers_state())
    }

    /// The same for [`RENT`], which it serves too.
    pub async fn with_rent_as_saga(&self, backend: &Backend) -> Self {
        let idempotency = backend.idempotency().await.saga::<Payment<true>>(self.workers_state());
        let router = Router::new().route(RENT, post(rent_as_saga)).layer(idempotency.clone());
        Self {
            idempotency,
            provider: Arc::clone(&self.provider),
            server: Server::start(router).await,
        }
    }

    fn workers_state(&self) -> (Arc<Provider>, Option<Duration>) {
        (Arc::clone(&self.provider), Some(Duration::from_hours(1)))
    }

    pub fn order(&self, path: &str, order: &str) -> Call {
        self.server.post(path).key(order).body(order.to_owned())
    }

    pub async fn stuck(&self, path: &str, order: &str) -> Unfinished {
        let reply = self.order(path, order).await;
        if path == PAY {
            reply.refused(503, "try_again")
        } else {
            reply.ran(502)
        };
        self.examine(path, order).await.unwrap()
    }

    pub async fn parked(&self, order: &str) -> Unfinished {
        self.stuck(RENT, order).await;
        pass_deadline(&self.idempotency, &operation(RENT, order)).await;
        self.until(RENT, order, |it| it.summary.state == KeyState::Parked).await
    }

    pub async fn examine(&self, path: &str, order: &str) -> Option<Unfinished> {
        self.idempotency.examine(&operation(path, order)).await.unwrap()
    }

    pub async fn until(
        &self,
        path: &str,
        order: &str,
        is_so: impl Fn(&Unfinished) -> bool,
    ) -> Unfinished {
        eventually("it is so", async || self.examine(path, order).await.filter(&is_so)).await
    }

    /// What a late retry gets, once the operation has ended without it.
    pub async fn outcome(&self, path: &str, order: &str) -> Reply {
        eventually("it ends", async || self.examine(path, order).await.is_none().then_some(()))
            .await;
        let reply = self.order(path, order).await;
        assert!(reply.is_replay() || reply.status == 410, "{reply:?}");
        reply
    }

    pub fn operator(&self) -> Operator {
        self.idempotency.operator("grace", "Ticket 7")
    }
}

pub fn operation(path: &str, order: &str) -> Operation {
    Operation::request(Scope::user("ada"), Method::POST, path, order)
}
