//! An app whose saga and handler run whatever code a test gives them.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    http::{Method, Request, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{
    Failure, Idempotency, Inspection, Operation, Outcome, Refusal, Saga, Scope, Steps, Unfinished,
    idempotent,
    operations::{Cause, Ending, MendError, Operator, Seen, Stage},
};
use idem_tests::eventually;
use serde::{Deserialize, Serialize};
use tower::ServiceExt;

use super::bank::Bank;
use crate::harness::Reply;

pub type Work<T> = for<'a> fn(&'a Bank, &'a mut Steps) -> BoxFuture<'a, Result<T, Failure>>;
pub type Handler = fn(Bank, Steps) -> BoxFuture<'static, Response>;

/// The body of one of a saga's methods.
macro_rules! method {
    (|$bank:pat_param, $steps:pat_param| $body:expr) => {
        |$bank, $steps| Box::pin(async move { $body })
    };
}

/// The body of a handler that returns this type.
macro_rules! handler {
    (|$bank:pat_param, $steps:pat_param| -> $output:ty $body:block) => {
        |$bank, $steps| {
            Box::pin(async move {
                let output: $output = async move { $body }.await;
                axum::response::IntoResponse::into_response(output)
            })
        }
    };
}

/// One deploy's code. By default it charges and ships, refunds what it finds, and sends a receipt.
#[derive(Clone, Copy)]
pub struct Code {
    pub handler: Handler,
    pub run: Work<Outcome<Checkout>>,
    pub undo: Work<()>,
    pub then: Work<()>,
}

pub const CAREFUL: Code = Code {
    handler: handler!(|_, steps| -> Result<Checkout, Refusal> {
        steps.start(Sale::default()).await
    }),
    run: method!(|bank, steps| {
        step(bank, steps, "charge").await?;
        step(bank, steps, "ship").await?;
        Ok(PAID)
    }),
    undo: method!(|bank, steps| {
        let key = steps.key("charge");
        if steps.run("find", async move |_| bank.finds(key)).await? {
            step(bank, steps, "refund").await?;
        }
        Ok(())
    }),
    then: method!(|bank, steps| Ok(step(bank, steps, "receipt").await.map(drop)?)),
};

/// It refuses after the charge.
pub const SELLS_OUT: Code = Code {
    run: method!(|bank, steps| {
        step(bank, steps, "charge").await?;
        Ok(SOLD_OUT)
    }),
    ..CAREFUL
};

pub const PAID: Outcome<Checkout> = Outcome::Finished(Checkout::Paid);
pub const SOLD_OUT: Outcome<Checkout> = Outcome::Refused(Checkout::SoldOut);

/// Calls the bank in a step of the same name.
pub async fn step(
    bank: &Bank,
    steps: &mut Steps,
    name: &'static str,
) -> Result<String, StatusCode> {
    steps.run(name, async move |key| bank.call(name, key).await).await
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sale {
    pub card: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Checkout {
    Paid,
    SoldOut,
}

impl IntoResponse for Checkout {
    fn into_response(self) -> Response {
        match self {
            Self::Paid => (StatusCode::CREATED, "paid").into_response(),
            Self::SoldOut => (StatusCode::CONFLICT, "sold out").into_response(),
        }
    }
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = (Bank, Code);
    type Answer = Checkout;

    async fn run(
        &self,
        (bank, code): &(Bank, Code),
        steps: &mut Steps,
    ) -> Result<Outcome<Checkout>, Failure> {
        (code.run)(bank, steps).await
    }

    async fn undo(&self, (bank, code): &(Bank, Code), steps: &mut Steps) -> Result<(), Failure> {
        (code.undo)(bank, steps).await
    }

    async fn then(&self, (bank, code): &(Bank, Code), steps: &mut Steps) -> Result<(), Failure> {
        (code.then)(bank, steps).await
    }
}

#[idempotent(scope = "global")]
async fn pay(State((bank, handler)): State<(Bank, Handler)>, steps: Steps) -> Response {
    handler(bank, steps).await
}

#[idempotent(preset = "webhook", scope = "global", key = "evt_1".to_owned())]
async fn hook(State((bank, handler)): State<(Bank, Handler)>, steps: Steps) -> Response {
    handler(bank, steps).await
}

/// One instance. Dropping it stops its recovery.
pub struct Shop {
    pub idempotency: Idempotency,
    pub router: Router,
    alerts: Arc<Mutex<Vec<Unfinished>>>,
}

impl Shop {
    pub fn open(idempotency: Idempotency, bank: &Bank, code: Code) -> Self {
        Self::without_saga(idempotency.saga::<Sale>((bank.clone(), code)), bank, code.handler)
    }

    pub fn without_saga(idempotency: Idempotency, bank: &Bank, handler: Handler) -> Self {
        let alerts = Arc::<Mutex<Vec<_>>>::default();
        let noted = Arc::clone(&alerts);
        let idempotency = idempotency.on_parked(move |it| noted.lock().unwrap().push(it));
        let router = Router::new().route("/pay", post(pay)).route("/hook", post(hook));
        let router = router.with_state((bank.clone(), handler)).layer(idempotency.clone());
        Self { idempotency, router, alerts }
    }

    pub async fn pay(&self) -> Reply {
        self.post("/pay").await
    }

    /// Retries while the operation has an owner, as when recovery is making a try.
    pub async fn retry(&self) -> Reply {
        let is_busy = |it: &Reply| it.status == 409 && it.headers.contains_key("retry-after");
        eventually("the key is free", async || Some(self.pay().await).filter(|it| !is_busy(it)))
            .await
    }

    /// It uses no socket, so that a test can pause the clock.
    pub async fn post(&self, path: &str) -> Reply {
        let (head, body) = self.router.clone().oneshot(request(path)).await.unwrap().into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub async fn unfinished(&self) -> Option<Unfinished> {
        self.idempotency.examine(&payment()).await.unwrap()
    }

    pub async fn inspect(&self) -> Inspection {
        self.idempotency.inspect(&payment()).await.unwrap().unwrap()
    }

    /// Waits for the payment's end.
    pub async fn ending(&self) -> (Ending, Option<Cause>) {
        let ended = async || {
            let Inspection { ending, cause, .. } = self.inspect().await;
            Some((ending?, cause))
        };
        eventually("the payment has ended", ended).await
    }

    /// Waits until a person has been told of the payment.
    pub async fn parked(&self) -> Unfinished {
        eventually("there is an alert", async || self.alerts.lock().unwrap().last().cloned()).await;
        let parked = self.unfinished().await.unwrap();
        assert_eq!(parked.summary.stage, Stage::Parked);
        parked
    }

    /// Waits until the last failure's message has `text`.
    pub async fn failure(&self, text: &str) -> Unfinished {
        let has_text = |it: &Unfinished| {
            it.summary
                .last_failure
                .as_ref()
                .and_then(|it| it.message.as_ref())
                .is_some_and(|it| it.contains(text))
        };
        eventually(text, async || self.unfinished().await.filter(has_text)).await
    }

    /// Uses a verb, between two tries of recovery.
    pub async fn mend(&self, verb: impl AsyncFn(&Operator, Seen) -> Result<(), MendError>) {
        let operator = self.idempotency.operator("grace", "The customer has called.");
        let mended =
            async || match verb(&operator, self.unfinished().await.unwrap().summary.seen).await {
                Err(MendError::Changed | MendError::Running) => None,
                mended => Some(mended),
            };
        eventually("the verb has acted", mended).await.unwrap();
    }
}

pub fn request(path: &str) -> Request<Body> {
    Request::post(path).header("idempotency-key", "K").body(Body::empty()).unwrap()
}

pub fn payment() -> Operation {
    Operation::request(Scope::global(), Method::POST, "/pay", "K")
}
