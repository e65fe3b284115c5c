//! A checkout whose payment, receipt and refund each may have to wait for the bank.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Path,
    http::{Request, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{
    Failure, Idempotency, Outcome, Refusal, Saga, SagaState, Steps, Subject, Unfinished,
    idempotent,
    operations::{Filter, Operator, Seen},
};
use idem_tests::{AllUnfinished, eventually};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tower::ServiceExt;

use super::DAY;
use crate::harness::Reply;

/// Calls and checks go by their names. A name in `not_yet` says so, one in `failing` fails, and one in
/// `held` waits until it is let go.
#[derive(Clone, Default)]
pub struct Bank(Arc<watch::Sender<Rules>>, Arc<Mutex<Vec<&'static str>>>);

#[derive(Default)]
pub struct Rules {
    pub not_yet: HashSet<&'static str>,
    pub failing: HashSet<&'static str>,
    pub held: HashSet<&'static str>,
}

impl Bank {
    /// The customer has yet to approve the payment.
    pub fn pending() -> Self {
        let bank = Self::default();
        bank.set(|rules| rules.not_yet.insert("paid"));
        bank
    }

    pub fn set(&self, change: impl FnOnce(&mut Rules) -> bool) {
        self.0.send_modify(|rules| _ = change(rules));
    }

    pub fn approve(&self) {
        self.set(|rules| rules.not_yet.remove("paid"));
    }

    pub fn count(&self, name: &str) -> usize {
        self.1.lock().unwrap().iter().filter(|it| **it == name).count()
    }

    pub async fn has_had(&self, name: &str, times: usize) {
        eventually(name, async || (self.count(name) >= times).then_some(())).await;
    }

    /// The calls that have effects, in order.
    pub fn effects(&self) -> String {
        let mut calls = self.1.lock().unwrap().clone();
        calls.retain(|name| !["paid", "refunded", "settled"].contains(name));
        calls.join(" ")
    }

    /// What it says is decided when it is asked, however long the reply takes.
    pub async fn ask(&self, name: &'static str) -> Result<Option<()>, &'static str> {
        self.1.lock().unwrap().push(name);
        let mut rules = self.0.subscribe();
        let reply = match &*rules.borrow() {
            rules if rules.failing.contains(name) => Err("the bank is down"),
            rules => Ok((!rules.not_yet.contains(name)).then_some(())),
        };
        let _ = rules.wait_for(|rules| !rules.held.contains(name)).await;
        reply
    }

    pub async fn call(&self, steps: &mut Steps, name: &'static str) -> Result<(), Failure> {
        Ok(steps.run(name, async move |_| self.ask(name).await.map(drop)).await?)
    }

    /// Says whether it has happened.
    pub async fn wait(&self, steps: &mut Steps, name: &'static str) -> Result<bool, Failure> {
        Ok(steps.wait(name, 5 * DAY, async move || self.ask(name).await).await?.is_some())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Sale {
    order: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Checkout {
    Authenticate,
    Paid,
    Declined,
}

pub type Run =
    for<'a> fn(&'a Bank, &'a mut Steps) -> BoxFuture<'a, Result<Outcome<Checkout>, Failure>>;

pub const CAREFUL: Run = |bank, steps| {
    Box::pin(async move {
        bank.call(steps, "intent").await?;
        if !bank.wait(steps, "paid").await? {
            return Ok(Outcome::Waiting(Checkout::Authenticate));
        }
        bank.call(steps, "ship").await?;
        Ok(Outcome::Finished(Checkout::Paid))
    })
};

/// It finishes although its call has failed, so its client gets a success that is not stored.
pub const PROMISES: Run = |bank, steps| {
    Box::pin(async move {
        let _ = bank.call(steps, "intent").await;
        Ok(Outcome::Finished(Checkout::Paid))
    })
};

/// Its code does not fit what is recorded, since it says that it waits without any wait.
pub const STRAYS: Run = |bank, steps| {
    Box::pin(async move {
        bank.call(steps, "intent").await?;
        Ok(Outcome::Waiting(Checkout::Authenticate))
    })
};

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = (Bank, Run);
    type Answer = Checkout;

    fn subject(&self) -> Option<String> {
        Some(self.order.clone())
    }

    async fn run(
        &self,
        (bank, run): &(Bank, Run),
        steps: &mut Steps,
    ) -> Result<Outcome<Checkout>, Failure> {
        run(bank, steps).await
    }

    async fn then(&self, (bank, _): &(Bank, Run), steps: &mut Steps) -> Result<(), Failure> {
        match bank.wait(steps, "settled").await? {
            true => bank.call(steps, "receipt").await,
            false => Ok(()),
        }
    }

    async fn undo(&self, (bank, _): &(Bank, Run), steps: &mut Steps) -> Result<(), Failure> {
        bank.call(steps, "refund").await?;
        bank.wait(steps, "refunded").await.map(drop)
    }
}

#[idempotent(scope = "global")]
async fn pay(Path(order): Path<String>, steps: Steps) -> Result<Response, Refusal> {
    sell(order, steps).await
}

#[idempotent(scope = "global", ttl = "1h", deadline = "1m", lease = "3s")]
async fn pay_briefly(steps: Steps, order: String) -> Result<Response, Refusal> {
    sell(order, steps).await
}

#[idempotent(scope = order, key = "derived", window = "1s", lease = "3s")]
async fn pay_without_key(steps: Steps, order: String) -> Result<Response, Refusal> {
    sell(order, steps).await
}

async fn sell(order: String, steps: Steps) -> Result<Response, Refusal> {
    let answer = steps.start(Sale { order }).await?;
    let status = match answer {
        Checkout::Authenticate => StatusCode::ACCEPTED,
        Checkout::Paid => StatusCode::CREATED,
        Checkout::Declined => StatusCode::PAYMENT_REQUIRED,
    };
    Ok((status, format!("{answer:?}")).into_response())
}

/// One instance. Dropping it stops its background work.
pub struct Shop {
    pub idempotency: Idempotency,
    router: Router,
}

impl Shop {
    pub fn open(idempotency: Idempotency, bank: &Bank) -> Self {
        Self::with(idempotency, bank, CAREFUL)
    }

    pub fn with(idempotency: Idempotency, bank: &Bank, run: Run) -> Self {
        let idempotency = idempotency.saga::<Sale>((bank.clone(), run));
        let router = Router::new()
            .route("/orders/{order}", post(pay))
            .route("/brief", post(pay_briefly))
            .route("/keyless", post(pay_without_key))
            .layer(idempotency.clone());
        Self { idempotency, router }
    }

    /// Pays for order 7 from the tab that has this key.
    pub fn pay(&self, key: &str) -> BoxFuture<'static, Reply> {
        self.pay_for("7", key)
    }

    pub fn pay_for(&self, order: &str, key: &str) -> BoxFuture<'static, Reply> {
        let request = Request::post(format!("/orders/{order}")).header("idempotency-key", key);
        self.send(request.body(Body::empty()).unwrap())
    }

    /// On a route with a `ttl` of an hour, a `deadline` of a minute and a `lease` of three seconds. All
    /// orders have the same path there.
    pub fn pay_briefly(&self, order: &str, key: &str) -> BoxFuture<'static, Reply> {
        let request = Request::post("/brief").header("idempotency-key", key);
        self.send(request.body(order.to_owned().into()).unwrap())
    }

    /// Pays for order 7 under a derived key, with a `window` of a second and a `lease` of three.
    pub fn pay_without_key(&self) -> BoxFuture<'static, Reply> {
        self.send(Request::post("/keyless").body("7".into()).unwrap())
    }

    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Reply> {
        let response = self.router.clone().oneshot(request);
        Box::pin(async {
            let (head, body) = response.await.unwrap().into_parts();
            let body = to_bytes(body, usize::MAX).await.unwrap();
            Reply { status: head.status.as_u16(), headers: head.headers, body }
        })
    }

    pub fn order(&self) -> Subject<Sale> {
        self.idempotency.subject::<Sale>(7)
    }

    pub async fn status(&self) -> Option<(SagaState, Option<Checkout>)> {
        self.order().status().await.unwrap().map(|status| (status.state, status.answer))
    }

    pub async fn state(&self) -> SagaState {
        self.status().await.unwrap().0
    }

    /// Waits until nothing is unfinished.
    pub async fn settles(&self) {
        let is_done = async || self.idempotency.unfinished().await.ok().filter(Vec::is_empty);
        eventually("nothing is unfinished", is_done).await;
    }

    pub fn operator(&self) -> Operator {
        self.idempotency.operator("grace", "Ticket 7")
    }

    pub async fn seen(&self) -> Seen {
        self.unfinished().await.summary.seen
    }

    pub async fn unfinished(&self) -> Unfinished {
        let listed = self.idempotency.list(&Filter::default().label("7")).await.unwrap();
        self.idempotency.examine(&listed.operations[0].seen.into()).await.unwrap().unwrap()
    }
}
