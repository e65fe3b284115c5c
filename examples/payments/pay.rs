//! The payment itself. `docs/payments.md` starts with it.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use idem_runtime::{Failure, Outcome, Refusal, Saga, Steps, idempotent, sqlite::Tx};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    auth::User,
    orders::{self, Cart, Item, Order, Sale, SoldOut},
    provider::{Charge, Declined, Provider},
};

#[derive(Serialize, Deserialize)]
pub struct Payment {
    pub customer: String,
    pub item: Item,
    pub card: String,
}

#[derive(Serialize, Deserialize)]
pub enum Checkout {
    Paid(Sale),
    Declined,
    SoldOut,
}

impl Saga for Payment {
    const NAME: &'static str = "payment";
    const TAKES_OVER: &'static [&'static str] = &["POST /payments"];
    type State = Provider;
    type Answer = Checkout;

    async fn run(
        &self,
        provider: &Provider,
        steps: &mut Steps,
    ) -> Result<Outcome<Checkout>, Failure> {
        let insert = async move |tx: &mut Tx| orders::insert(tx, self).await;
        let order = &steps.commit("order", insert).await?;
        steps.label("order", order.id);

        let charge = async move |key| provider.charge(key, order).await;
        let Ok(charge) = steps.run("charge", charge).await? else {
            return Ok(Outcome::Refused(Checkout::Declined));
        };
        let sell = async move |tx: &mut Tx| orders::sell(tx, order, charge).await;
        Ok(match steps.try_commit("sale", sell).await? {
            Ok(sale) => Outcome::Finished(Checkout::Paid(sale)),
            Err(SoldOut) => Outcome::Refused(Checkout::SoldOut),
        })
    }

    async fn then(&self, provider: &Provider, steps: &mut Steps) -> Result<(), Failure> {
        let order = &steps.recorded::<Order>("order").await.ok_or("It has no order.")?;
        steps.run("receipt", async move |key| provider.send_receipt(key, order).await).await
    }

    async fn undo(&self, provider: &Provider, steps: &mut Steps) -> Result<(), Failure> {
        let order = &steps.recorded::<Order>("order").await.ok_or("It has no order.")?;
        let charge = match steps.recorded::<Result<Charge, Declined>>("charge").await {
            Some(charge) => charge.ok(),
            // A charge with no value may still have been made. Its key finds it.
            None => {
                let key = steps.key("charge");
                steps.run("lookup", async move |_| provider.find_charge(key).await).await?
            }
        };
        if let Some(charge) = charge {
            steps.run("refund", async move |key| provider.refund(key, order, charge).await).await?;
        }
        Ok(steps.commit("cancel", async move |tx: &mut Tx| orders::cancel(tx, order).await).await?)
    }
}

#[idempotent(scope = "user", lease = "5s")]
pub async fn pay(user: User, steps: Steps, Json(cart): Json<Cart>) -> Result<Checkout, Refusal> {
    steps.start(Payment { customer: user.name, item: cart.item, card: cart.card }).await
}

impl IntoResponse for Checkout {
    fn into_response(self) -> Response {
        let (status, error) = match self {
            Self::Paid(sale) => return (StatusCode::CREATED, Json(sale)).into_response(),
            Self::Declined => (StatusCode::PAYMENT_REQUIRED, "The card was declined."),
            Self::SoldOut => (StatusCode::GONE, "It is sold out. The charge will be refunded."),
        };
        (status, Json(json!({ "error": error }))).into_response()
    }
}
