//! A payment in steps, with the functions that recover it and undo it.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Attempt, Continue, Steps, Unfinished, idempotent};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::{
    LEASE,
    clients::Route,
    ledger::{Event, PaymentEvent, Run, StepEvent, Writer},
    now,
    provider::{self, Call, Effect},
    server::{Opened, Order, created},
};

pub const FORWARD: [&str; 4] = ["order", "charge", "sale", "receipt"];
pub const UNDO: [&str; 3] = ["lookup", "refund", "cancel"];
/// These are transactions on a SQL store.
pub const COMMITS: [&str; 3] = ["order", "sale", "cancel"];

/// That of [`Route::Brief`] and [`Route::Bare`].
pub const DEADLINE: Duration = Duration::from_secs(2);
/// The provider keeps a key for so long past that deadline. An operation's clock loses the time
/// that each owner's last write takes to reach the store.
pub const MARGIN: Duration = Duration::from_secs(15);
const A_DAY: Duration = Duration::from_hours(24);

pub const DECLINED: StatusCode = StatusCode::PAYMENT_REQUIRED;
pub const SOLD_OUT: StatusCode = StatusCode::PRECONDITION_FAILED;
pub const CANCELLED: StatusCode = StatusCode::GONE;
pub const NEVER_BEGAN: StatusCode = StatusCode::NOT_FOUND;
const TRY_AGAIN: StatusCode = StatusCode::SERVICE_UNAVAILABLE;

/// What is in store for a payment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Sold,
    /// It is sold, and its receipt follows the response.
    Continued,
    Declined,
    /// Each try of the sale tosses a coin for whether the item is sold out.
    Scarce,
    /// The provider takes the charge, and never says so.
    ChargeHangs,
    /// The same for the receipt.
    ReceiptHangs,
}

impl Fate {
    pub fn has_receipt(self) -> bool {
        matches!(self, Self::Continued | Self::ReceiptHangs)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Script {
    pub route: Route,
    pub fate: Fate,
    /// Operators look after it. Otherwise it stays parked, if it comes to that.
    pub is_attended: bool,
}

/// What each step records.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Value {
    /// Tells one call of the step's closure from another.
    pub execution: i64,
    pub run: Run,
    script: Script,
}

/// The `Err` is a refusal that is recorded, or a lookup that found nothing.
pub type Outcome = Result<Value, Value>;

pub trait Database: Send + 'static {
    fn commit(
        steps: &mut Steps,
        name: &str,
        execute: impl FnOnce() -> Outcome + Send,
    ) -> impl Future<Output = Result<Outcome, StatusCode>> + Send;
}

pub struct NoTransactions;

impl Database for NoTransactions {
    async fn commit(
        steps: &mut Steps,
        name: &str,
        execute: impl FnOnce() -> Outcome + Send,
    ) -> Result<Outcome, StatusCode> {
        steps.run(name, async move |_| Ok(execute())).await
    }
}

/// What a payment needs beside its steps.
#[derive(Clone)]
pub struct Shop {
    pub ledger: Arc<Writer>,
    pub provider: provider::Client,
}

impl Shop {
    pub fn note(&self, operation: u32, event: PaymentEvent) {
        self.ledger.event(Event::Payment { operation, event });
    }
}

pub fn number_of(payment: &Unfinished) -> u32 {
    payment.labels["number"].parse().unwrap()
}

pub fn add<D: Database>((idempotency, routes): Opened, shop: Option<&Shop>) -> Opened {
    let Some(shop) = shop else { return (idempotency, routes) };
    let own = shop.clone();
    let mut idempotency =
        idempotency.on_parked(move |it| own.note(number_of(&it), PaymentEvent::Alerted));
    for route in [Route::Steps, Route::Brief, Route::Bare] {
        let (path, own) = (route.path(), shop.clone());
        let recovery = move |steps| recover::<D>(steps, own.clone());
        idempotency = idempotency.recover(Method::POST, &path, LEASE, recovery);
        if route != Route::Bare {
            let own = shop.clone();
            idempotency =
                idempotency.undo(Method::POST, &path, move |steps| undo::<D>(steps, own.clone()));
        }
    }
    let payments = Router::new()
        .route(&Route::Steps.path(), post(pay_within_a_day::<D>))
        .route(&Route::Brief.path(), post(pay_briefly::<D>))
        .route(&Route::Bare.path(), post(pay_briefly::<D>));
    (idempotency, routes.merge(payments.layer(Extension(shop.clone()))))
}

type Answer = Result<Response, StatusCode>;

#[idempotent(scope = order.user(), lease = "1s")]
async fn pay_within_a_day<D: Database>(
    order: Order,
    Extension(shop): Extension<Shop>,
    attempt: Attempt,
    steps: Steps,
) -> Answer {
    pay::<D>(order, shop, attempt, steps).await
}

#[idempotent(scope = order.user(), lease = "1s", deadline = "2s")]
async fn pay_briefly<D: Database>(
    order: Order,
    Extension(shop): Extension<Shop>,
    attempt: Attempt,
    steps: Steps,
) -> Answer {
    pay::<D>(order, shop, attempt, steps).await
}

async fn pay<D: Database>(order: Order, shop: Shop, attempt: Attempt, mut steps: Steps) -> Answer {
    // The last request only asks how the payment has ended.
    if order.number("x-only-asks") == 1 {
        return Err(NEVER_BEGAN);
    }
    let (run, script) = (order.start(&attempt), order.script());
    steps.label("number", run.operation);
    steps.label("attended", script.is_attended);
    let mut owner = Owner { steps, pen: Pen { shop, since: run.started, run, script } };
    let work = Duration::from_millis(order.number("x-work-ms").into());
    owner.sell::<D>(work, order.number("x-fails") == 1).await
}

async fn recover<D: Database>(steps: Steps, shop: Shop) -> Answer {
    let mut owner = Owner::of_order(steps, shop).await?;
    let response = owner.sell::<D>(Duration::ZERO, false).await?;
    if owner.steps.is_continuing() {
        let _ = owner.act("receipt", Effect::Receipt, Duration::ZERO).await?;
    }
    Ok(response)
}

async fn undo<D: Database>(steps: Steps, shop: Shop) -> Answer {
    let mut owner = Owner::of_order(steps, shop).await?;
    let (mut saw, mut is_charged) = (Vec::new(), None);
    for name in FORWARD {
        if let Some(outcome) = owner.steps.recorded::<Outcome>(name).await {
            owner.pen.returned(name, outcome);
            saw.push(name.to_owned());
            is_charged = is_charged.or((name == "charge").then_some(outcome.is_ok()));
        }
    }
    let Pen { shop, since, run, .. } = &owner.pen;
    shop.note(run.operation, PaymentEvent::UndoStarted { at: *since, saw });
    let is_charged = match is_charged {
        Some(is_charged) => is_charged,
        None => owner.look_up_the_charge().await?.is_ok(),
    };
    if is_charged {
        let _ = owner.act("refund", Effect::Refund, Duration::ZERO).await?;
    }
    let _ = owner.commit::<D>("cancel", false).await?;
    Err(CANCELLED)
}

/// A handler, a recovery or an undo.
struct Owner {
    steps: Steps,
    pen: Pen,
}

impl Owner {
    async fn of_order(steps: Steps, shop: Shop) -> Result<Self, StatusCode> {
        let since = now();
        // Without an order, nothing has been charged.
        let order = steps.recorded::<Outcome>("order").await.and_then(Result::ok);
        let Value { run, script, .. } = order.ok_or(CANCELLED)?;
        Ok(Self { steps, pen: Pen { shop, since, run, script } })
    }

    async fn sell<D: Database>(&mut self, work: Duration, fails: bool) -> Answer {
        let fate = self.pen.script.fate;
        let _ = self.commit::<D>("order", false).await?;
        self.act("charge", Effect::Charge, work).await?.or(Err(DECLINED))?;
        if fails {
            return Err(TRY_AGAIN);
        }
        self.commit::<D>("sale", fate == Fate::Scarce && rand::random())
            .await?
            .or(Err(SOLD_OUT))?;
        Ok((fate.has_receipt().then_some(Continue), created(self.pen.run, 0)).into_response())
    }

    async fn commit<D: Database>(
        &mut self,
        name: &'static str,
        refuses: bool,
    ) -> Result<Outcome, StatusCode> {
        let (pen, reached) = (self.pen.clone(), now());
        let execute = move || outcome(pen.ran(name, None, reached), !refuses);
        let outcome = D::commit(&mut self.steps, name, execute).await?;
        self.pen.returned(name, outcome);
        Ok(outcome)
    }

    async fn act(
        &mut self,
        name: &'static str,
        effect: Effect,
        work: Duration,
    ) -> Result<Outcome, StatusCode> {
        let (pen, reached) = (self.pen.clone(), now());
        let step = self.steps.run(name, async move |key| {
            let (Script { route, fate, .. }, key) = (pen.script, key.to_string());
            let value = pen.ran(name, Some(key.clone()), reached);
            if fate == Fate::Declined {
                return Ok(Err(value));
            }
            // An undo has three hours more, whatever the deadline is.
            let is_brief = route != Route::Steps && effect != Effect::Refund;
            let keeps_key_for = if is_brief { DEADLINE + MARGIN } else { A_DAY };
            let call = Call::Act { effect, key, reached, keeps_key_for };
            let is_done = pen.shop.provider.call(pen.run.operation, call).await?;
            sleep(work).await;
            let hangs = matches!(
                (fate, effect),
                (Fate::ChargeHangs, Effect::Charge) | (Fate::ReceiptHangs, Effect::Receipt)
            );
            let loses_reply = hangs || rand::random_bool(0.03);
            if is_done && !loses_reply { Ok(Ok(value)) } else { Err(TRY_AGAIN) }
        });
        let outcome = step.await?;
        self.pen.returned(name, outcome);
        Ok(outcome)
    }

    async fn look_up_the_charge(&mut self) -> Result<Outcome, StatusCode> {
        let (pen, reached) = (self.pen.clone(), now());
        let call =
            Call::Find { effect: Effect::Charge, key: Some(self.steps.key("charge").into()) };
        let step = self.steps.run("lookup", async move |key| {
            let value = pen.ran("lookup", Some(key.into()), reached);
            pen.shop.provider.call(pen.run.operation, call).await.map(|it| outcome(value, it))
        });
        let outcome = step.await?;
        self.pen.returned("lookup", outcome);
        Ok(outcome)
    }
}

fn outcome(value: Value, is_ok: bool) -> Outcome {
    if is_ok { Ok(value) } else { Err(value) }
}

/// Writes down what becomes of one owner's steps.
#[derive(Clone)]
struct Pen {
    shop: Shop,
    since: Duration,
    run: Run,
    script: Script,
}

impl Pen {
    fn ran(&self, name: &str, provider_key: Option<String>, reached: Duration) -> Value {
        let execution = rand::random();
        self.note(
            name,
            StepEvent::Ran { execution, provider_key, owner_since: self.since, reached },
        );
        Value { execution, run: self.run, script: self.script }
    }

    fn returned(&self, name: &str, outcome: Outcome) {
        let (Ok(Value { execution, .. }) | Err(Value { execution, .. })) = outcome;
        self.note(name, StepEvent::Returned { execution, is_ok: outcome.is_ok(), at: now() });
    }

    fn note(&self, name: &str, event: StepEvent) {
        self.shop.note(self.run.operation, PaymentEvent::Step { name: name.into(), event });
    }
}
