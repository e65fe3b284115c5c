//! The steps of a payment, and what its code makes of their errors.

use std::{future::pending, panic::resume_unwind, sync::Arc, time::Duration};

use axum::http::StatusCode;
use idem_runtime::{Failure, Steps, Unfinished};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{
    LEASE,
    clients::Route,
    ledger::{Event, Method, PaymentEvent, Run, StepEvent, Writer},
    now,
    provider::{self, Call, Effect},
    sagas::Checkout,
};

/// The steps of `run`, and then that of `then`.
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
/// For so long, a payment with a habit loses many replies. The pauses between its tries double, so
/// a longer time could outlast the test.
const BAD_SPELL: Duration = Duration::from_secs(5);

pub const DECLINED: StatusCode = StatusCode::PAYMENT_REQUIRED;
pub const SOLD_OUT: StatusCode = StatusCode::PRECONDITION_FAILED;
/// The code has refused while its charge had no value.
pub const ABORTED: StatusCode = StatusCode::EXPECTATION_FAILED;
/// The code has told of a success while its charge had no value.
pub const PROMISED: StatusCode = StatusCode::OK;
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

/// What a payment's code does about a call that fails, in whichever method.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Habit {
    PassesOn,
    Pauses,
    Parks,
    Panics,
    /// The call hangs, until a timer drops its step.
    Hangs,
    /// It returns a success.
    Swallows,
    /// `run` refuses, and the other methods return a success.
    Refuses,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Script {
    pub route: Route,
    pub fate: Fate,
    pub habit: Option<Habit>,
    /// Operators look after it. Otherwise it stays parked, if it comes to that.
    pub is_attended: bool,
}

/// All that a payment's code knows of its request.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Purchase {
    pub run: Run,
    pub script: Script,
    pub work: Duration,
    /// For half a lease, it fails between the charge and the sale.
    pub fails_at_first: bool,
}

/// What each step records.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Value {
    /// Tells one call of the step's closure from another.
    pub execution: i64,
}

/// The `Err` is a refusal that is recorded, or a lookup that found nothing.
pub type Outcome = Result<Value, Value>;

pub trait Database: Send + Sync + 'static {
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

/// A checkout is none, and has an audit of its own.
pub fn is_payment(operation: &Unfinished) -> bool {
    operation.summary.subject.is_none()
}

pub fn number_of(payment: &Unfinished) -> u32 {
    payment.summary.labels["number"].parse().unwrap()
}

/// One try of a saga's method, or of a handler in the simple form.
pub struct Owner<'a> {
    steps: &'a mut Steps,
    pen: Pen,
}

impl<'a> Owner<'a> {
    pub fn new(steps: &'a mut Steps, shop: &Shop, purchase: Purchase) -> Self {
        Self { steps, pen: Pen { shop: shop.clone(), since: now(), purchase } }
    }

    pub async fn sell<D: Database>(&mut self) -> Result<Checkout, Failure> {
        let Purchase { run, script, work, fails_at_first } = self.pen.purchase;
        let _ = self.commit::<D>("order", false).await?;
        match self.act("charge", Effect::Charge, work).await {
            Ok(Ok(_)) => {}
            Ok(Err(_)) => return Ok(Checkout::Declined),
            Err(error) => {
                self.mishandle(Method::Run, error)?;
                let refuses = script.habit == Some(Habit::Refuses);
                return Ok(if refuses { Checkout::Aborted } else { Checkout::Promised });
            }
        }
        if fails_at_first && self.pen.since < run.started + LEASE / 2 {
            return Err(TRY_AGAIN.into());
        }
        let sale = self.commit::<D>("sale", script.fate == Fate::Scarce && rand::random()).await?;
        Ok(if sale.is_ok() { Checkout::Sold(run) } else { Checkout::SoldOut })
    }

    pub async fn send_receipt(&mut self) -> Result<(), Failure> {
        let sent = self.act("receipt", Effect::Receipt, Duration::ZERO).await;
        sent.map(drop).or_else(|error| self.mishandle(Method::Then, error))
    }

    pub async fn undo<D: Database>(&mut self) -> Result<(), Failure> {
        let (mut saw, mut is_charged) = (Vec::new(), None);
        for name in FORWARD {
            if let Some(outcome) = self.steps.recorded::<Outcome>(name).await {
                self.pen.returned(name, outcome);
                saw.push(name.to_owned());
                is_charged = is_charged.or((name == "charge").then_some(outcome.is_ok()));
            }
        }
        // An undo must ask for the key of each call that it finds no value for. Only the charge's
        // is of use here.
        for name in ["order", "charge", "sale", "then/receipt"] {
            self.steps.key(name);
        }
        let has_order = !saw.is_empty();
        self.pen.note(PaymentEvent::UndoStarted { at: self.pen.since, saw });
        // Without an order, nothing has been charged.
        if !has_order {
            return Ok(());
        }
        let is_charged = match is_charged {
            Some(is_charged) => is_charged,
            None => self.look_up_the_charge().await?.is_ok(),
        };
        if is_charged && let Err(error) = self.act("refund", Effect::Refund, Duration::ZERO).await {
            return self.mishandle(Method::Undo, error);
        }
        let _ = self.commit::<D>("cancel", false).await?;
        Ok(())
    }

    /// `Ok` if the code swallows the error.
    fn mishandle(&self, method: Method, error: StatusCode) -> Result<(), Failure> {
        let habit = self.pen.purchase.script.habit.unwrap_or(Habit::PassesOn);
        self.pen.note(PaymentEvent::Failed { method, habit });
        match habit {
            Habit::PassesOn | Habit::Hangs => Err(error.into()),
            Habit::Pauses => Err(Failure::retry_after(LEASE / 3, error)),
            Habit::Parks => Err(Failure::park(error)),
            // Unlike `panic!`, this prints nothing.
            Habit::Panics => resume_unwind(Box::new(error)),
            Habit::Swallows | Habit::Refuses => Ok(()),
        }
    }

    async fn commit<D: Database>(
        &mut self,
        name: &'static str,
        refuses: bool,
    ) -> Result<Outcome, StatusCode> {
        let (pen, reached) = (self.pen.clone(), now());
        let execute = move || outcome(pen.ran(name, None, reached), !refuses);
        let outcome = D::commit(self.steps, name, execute).await?;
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
        let Purchase { run, script: Script { route, fate, habit, .. }, .. } = pen.purchase;
        let step = self.steps.run(name, async move |key| {
            let key = key.to_string();
            let value = pen.ran(name, Some(key.clone()), reached);
            if fate == Fate::Declined {
                return Ok(Err(value));
            }
            // No operator looks for a refund before they resume its undo.
            let is_brief = route != Route::Steps && effect != Effect::Refund;
            let keeps_key_for = if is_brief { DEADLINE + MARGIN } else { A_DAY };
            let call = Call::Act { effect, key, reached, keeps_key_for };
            let is_done = pen.shop.provider.call(run.operation, call).await?;
            sleep(work).await;
            let hangs = matches!(
                (fate, effect),
                (Fate::ChargeHangs, Effect::Charge) | (Fate::ReceiptHangs, Effect::Receipt)
            );
            let is_unlucky = habit.is_some() && reached < run.started + BAD_SPELL;
            let loses_reply = hangs || rand::random_bool(if is_unlucky { 0.4 } else { 0.03 });
            if loses_reply && habit == Some(Habit::Hangs) {
                pending::<()>().await;
            }
            if is_done && !loses_reply { Ok(Ok(value)) } else { Err(TRY_AGAIN) }
        });
        let outcome = match habit {
            Some(Habit::Hangs) => timeout(work + LEASE / 2, step).await.or(Err(TRY_AGAIN))??,
            _ => step.await?,
        };
        self.pen.returned(name, outcome);
        Ok(outcome)
    }

    async fn look_up_the_charge(&mut self) -> Result<Outcome, StatusCode> {
        let (pen, reached) = (self.pen.clone(), now());
        let call =
            Call::Find { effect: Effect::Charge, key: Some(self.steps.key("charge").into()) };
        let step = self.steps.run("lookup", async move |key| {
            let value = pen.ran("lookup", Some(key.into()), reached);
            pen.shop
                .provider
                .call(pen.purchase.run.operation, call)
                .await
                .map(|it| outcome(value, it))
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
    purchase: Purchase,
}

impl Pen {
    fn ran(&self, name: &str, provider_key: Option<String>, reached: Duration) -> Value {
        let (execution, owner_since, run) = (rand::random(), self.since, self.purchase.run.id);
        self.note_step(name, StepEvent::Ran { execution, provider_key, owner_since, reached, run });
        Value { execution }
    }

    fn returned(&self, name: &str, outcome: Outcome) {
        let (Ok(Value { execution }) | Err(Value { execution })) = outcome;
        self.note_step(name, StepEvent::Returned { execution, is_ok: outcome.is_ok(), at: now() });
    }

    fn note_step(&self, name: &str, event: StepEvent) {
        self.note(PaymentEvent::Step { name: name.into(), event });
    }

    fn note(&self, event: PaymentEvent) {
        self.shop.note(self.purchase.run.operation, event);
    }
}
