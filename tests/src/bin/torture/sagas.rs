//! The two sagas, and the routes that start them or make the same payment in the simple form.

use std::{marker::PhantomData, time::Duration};

use axum::{
    Extension, Router,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Attempt, Failure, Outcome, Refusal, Saga, Steps, idempotent};
use serde::{Deserialize, Serialize};

use crate::{
    checkouts,
    clients::Route,
    ledger::{PaymentEvent, Run},
    server::{Opened, Order, created},
    steps::{
        ABORTED, DECLINED, Database, NEVER_BEGAN, Owner, PROMISED, Purchase, SOLD_OUT, Shop,
        is_payment, number_of,
    },
};

const SETTLE_TIME: Duration = Duration::from_millis(300);

/// What a payment's client is told.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Checkout {
    Sold(Run),
    Promised,
    Declined,
    SoldOut,
    Aborted,
    NeverBegan,
}

impl IntoResponse for Checkout {
    fn into_response(self) -> Response {
        match self {
            Self::Sold(run) => return created(run, 0).into_response(),
            Self::Promised => PROMISED,
            Self::Declined => DECLINED,
            Self::SoldOut => SOLD_OUT,
            Self::Aborted => ABORTED,
            Self::NeverBegan => NEVER_BEGAN,
        }
        .into_response()
    }
}

/// It has no purchase if its request only asks how the payment has ended.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Sale<D>(Option<Purchase>, PhantomData<D>);

impl<D: Database> Saga for Sale<D> {
    const NAME: &'static str = "sale";
    type State = Shop;
    type Answer = Checkout;

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<Checkout>, Failure> {
        let Some(purchase) = self.0 else { return Ok(Outcome::Refused(Checkout::NeverBegan)) };
        Ok(match Owner::new(steps, shop, purchase).sell::<D>().await? {
            answer @ (Checkout::Sold(_) | Checkout::Promised) => Outcome::Finished(answer),
            answer => Outcome::Refused(answer),
        })
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        Owner::new(steps, shop, self.0.unwrap()).undo::<D>().await
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct SaleWithReceipt<D>(Sale<D>);

impl<D: Database> Saga for SaleWithReceipt<D> {
    const NAME: &'static str = "sale with receipt";
    type State = Shop;
    type Answer = Checkout;

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<Checkout>, Failure> {
        self.0.run(shop, steps).await
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        self.0.undo(shop, steps).await
    }

    async fn then(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        Owner::new(steps, shop, self.0.0.unwrap()).send_receipt().await
    }
}

pub fn add<D: Database>((idempotency, routes): Opened, shop: Option<&Shop>) -> Opened {
    let Some(shop) = shop else { return (idempotency, routes) };
    let own = shop.clone();
    let idempotency = idempotency
        .on_parked(move |it| {
            if is_payment(&it) {
                own.note(number_of(&it), PaymentEvent::Alerted)
            }
        })
        .settle_time(SETTLE_TIME)
        .saga::<Sale<D>>(shop.clone())
        .saga::<SaleWithReceipt<D>>(shop.clone())
        .saga::<checkouts::shop::Checkout<D>>(shop.clone());
    let payments = Router::new()
        .route(&Route::Steps.path(), post(pay_within_hours::<D>))
        .route(&Route::Brief.path(), post(pay_briefly::<D>))
        .route(&Route::Bare.path(), post(pay_without_a_saga::<D>));
    let routes = routes.merge(checkouts::shop::routes::<D>());
    (idempotency, routes.merge(payments.layer(Extension(shop.clone()))))
}

#[idempotent(scope = order.user(), lease = "1s")]
async fn pay_within_hours<D: Database>(
    order: Order,
    attempt: Attempt,
    steps: Steps,
) -> Result<Checkout, Refusal> {
    start::<D>(order, attempt, steps).await
}

#[idempotent(scope = order.user(), lease = "1s", deadline = "2s")]
async fn pay_briefly<D: Database>(
    order: Order,
    attempt: Attempt,
    steps: Steps,
) -> Result<Checkout, Refusal> {
    start::<D>(order, attempt, steps).await
}

async fn start<D: Database>(
    order: Order,
    attempt: Attempt,
    mut steps: Steps,
) -> Result<Checkout, Refusal> {
    let sale = Sale::<D>(purchase(&order, &attempt, &mut steps), PhantomData);
    match order.script().fate.has_receipt() {
        true => steps.start(SaleWithReceipt(sale)).await,
        false => steps.start(sale).await,
    }
}

#[idempotent(scope = order.user(), lease = "1s", deadline = "2s")]
async fn pay_without_a_saga<D: Database>(
    order: Order,
    Extension(shop): Extension<Shop>,
    attempt: Attempt,
    mut steps: Steps,
) -> Result<Checkout, StatusCode> {
    let purchase = purchase(&order, &attempt, &mut steps).ok_or(NEVER_BEGAN)?;
    let sold = Owner::new(&mut steps, &shop, purchase).sell::<D>().await;
    sold.or(Err(StatusCode::SERVICE_UNAVAILABLE))
}

/// `None` for the last request, which only asks how the payment has ended.
fn purchase(order: &Order, attempt: &Attempt, steps: &mut Steps) -> Option<Purchase> {
    if order.number("x-only-asks") == 1 {
        return None;
    }
    let (run, script) = (order.start(attempt), order.script());
    steps.label("number", run.operation);
    steps.label("attended", script.is_attended);
    let work = Duration::from_millis(order.number("x-work-ms").into());
    Some(Purchase { run, script, work, fails_at_first: order.number("x-fails") == 1 })
}
