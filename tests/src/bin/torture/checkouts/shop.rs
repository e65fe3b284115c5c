//! A server's side of a checkout: the saga, and the routes that start, wake and cancel it.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use axum::{Extension, Json, Router, extract::Path, http::StatusCode, routing::post};
use idem_runtime::{
    Failure, Idempotency, Operation, Outcome, Refusal, Saga, SagaState, Steps, idempotent,
};
use serde::{Deserialize, Serialize};

use super::{
    Commit, Tab,
    bank::{Call, Standing},
};
use crate::{
    ledger::Writer,
    server::Order,
    steps::{Database, Shop, Value},
};

pub const SOLD: StatusCode = StatusCode::CREATED;
pub const WAITING: StatusCode = StatusCode::ACCEPTED;
pub const DECLINED: StatusCode = StatusCode::PAYMENT_REQUIRED;
/// A limit that no run of the test reaches.
pub const LONG: Duration = Duration::from_hours(24);

/// A request's body.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cart {
    pub tab: Tab,
    /// How long the saga waits for the customer.
    pub limit: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Checkout<D>(Cart, PhantomData<D>);

impl<D: Database> Checkout<D> {
    async fn commit(&self, steps: &mut Steps, name: &str, step: Commit) -> Result<(), Failure> {
        let tab = self.0.tab;
        let _ = D::commit(steps, name, move || Ok(Value { execution: step.new_mark(tab) })).await?;
        Ok(())
    }

    /// Calls the bank about this tab's payment. Some replies are lost.
    fn ask(
        &self,
        shop: &Shop,
        steps: &Steps,
        call: Call,
    ) -> impl Future<Output = Result<Standing, StatusCode>> + use<D> {
        let (provider, request) =
            (shop.provider.clone(), (self.0.tab, steps.key("create").to_string(), call));
        async move {
            let standing = provider.post("/bank", request).await?;
            if rand::random_bool(0.03) { Err(StatusCode::BAD_GATEWAY) } else { Ok(standing) }
        }
    }
}

impl<D: Database> Saga for Checkout<D> {
    const NAME: &'static str = "checkout";
    type State = Shop;
    /// The response's status.
    type Answer = u16;

    fn subject(&self) -> Option<String> {
        Some(self.0.tab.order.to_string())
    }

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<u16>, Failure> {
        self.commit(steps, "reserve", Commit::Reserve).await?;
        let create = self.ask(shop, steps, Call::Create);
        steps.run("create", async move |_| create.await).await?;
        let look = self.ask(shop, steps, Call::Look);
        let check = async move || look.await.map(|it| (it != Standing::Open).then_some(it));
        Ok(match steps.wait("paid", self.0.limit, check).await? {
            None => Outcome::Waiting(WAITING.as_u16()),
            Some(Standing::Approved) => {
                self.commit(steps, "sell", Commit::Sell).await?;
                Outcome::Finished(SOLD.as_u16())
            }
            Some(_) => Outcome::Refused(DECLINED.as_u16()),
        })
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        // Without transactions these are calls, and an undo must ask for the key of one in doubt.
        for name in ["reserve", "sell"] {
            steps.key(name);
        }
        let void = self.ask(shop, steps, Call::Void);
        let standing = steps.run("void", async move |_| void.await).await?;
        if standing == Standing::Approved {
            let refund = self.ask(shop, steps, Call::Refund);
            steps.run("refund", async move |_| refund.await).await?;
            let look = self.ask(shop, steps, Call::Look);
            let check = async move || look.await.map(|it| (it == Standing::Refunded).then_some(it));
            if steps.wait("refunded", LONG, check).await?.is_none() {
                return Ok(());
            }
        }
        if steps.recorded::<crate::steps::Outcome>("reserve").await.is_some() {
            self.commit(steps, "release", Commit::Release).await?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Wake,
    Cancel,
    Status,
    /// A wake, but only of a saga that [is pausing](is_pausing).
    Hurry,
}

/// Where the last saga of an order stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Open,
    Finished,
    Undoing,
    Undone,
    /// It is parked or closed, for which no checkout has a cause.
    Stopped,
}

/// That state, with the id of the saga's key.
pub type Status = Option<(State, String)>;

pub fn routes<D: Database>() -> Router<Arc<Writer>> {
    Router::new()
        .route("/checkout", post(start::<D>))
        .route("/orders/{order}", post(act::<D>))
        .route("/examine/{id}", post(examine))
}

#[idempotent(scope = order.user(), lease = "1s")]
async fn start<D: Database>(
    order: Order,
    steps: Steps,
    Json(cart): Json<Cart>,
) -> Result<StatusCode, Refusal> {
    // The test is not over while a request has one.
    let _open = order;
    let status = steps.start(Checkout::<D>(cart, PhantomData)).await?;
    Ok(StatusCode::from_u16(status).unwrap())
}

async fn act<D: Database>(
    Extension(idempotency): Extension<Idempotency>,
    Path(order): Path<u32>,
    Json(verb): Json<Verb>,
) -> Result<Json<Status>, Refusal> {
    let subject = idempotency.subject::<Checkout<D>>(order);
    let status = match verb {
        Verb::Wake => subject.wake().await?,
        Verb::Cancel => subject.cancel().await?,
        Verb::Status => subject.status().await?,
        Verb::Hurry => match subject.status().await? {
            Some(it) if is_pausing(&idempotency, &Operation::with_id(it.id)).await? => {
                subject.wake().await?
            }
            status => status,
        },
    };
    Ok(Json(status.map(|status| {
        let state = match status.state {
            SagaState::Running | SagaState::Waiting => State::Open,
            SagaState::Finished => State::Finished,
            SagaState::Undoing => State::Undoing,
            SagaState::Undone => State::Undone,
            _ => State::Stopped,
        };
        (state, status.id.to_string())
    })))
}

/// Whether its next try is still to come, after a pause that its age explains. One that is overdue, hangs or
/// would never ask again is not pausing.
async fn is_pausing(idempotency: &Idempotency, saga: &Operation) -> Result<bool, Refusal> {
    Ok(idempotency.examine(saga).await?.is_some_and(|it| {
        it.summary.next_try_in.is_some_and(|pause| !pause.is_zero() && pause < 2 * it.summary.age)
    }))
}

async fn examine(
    Extension(idempotency): Extension<Idempotency>,
    Path(id): Path<String>,
) -> Result<String, Refusal> {
    Ok(format!("{:?}", idempotency.examine(&Operation::with_id(id.parse().unwrap())).await?))
}
