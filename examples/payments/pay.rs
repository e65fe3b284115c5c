//! The payment itself, its recovery and its undo.

use axum::{Json, extract::State};
use idem_runtime::{Continue, Steps, idempotent, sqlite::Tx};

use super::{
    auth::User,
    error::Error,
    orders::{self, Cancelled, Cart, Order, Sale},
    provider::{Charge, Declined, Provider},
};

#[idempotent(scope = "user", lease = "5s")]
pub async fn pay(
    State(provider): State<Provider>,
    user: User,
    mut steps: Steps,
    Json(cart): Json<Cart>,
) -> Result<(Continue, Sale), Error> {
    let insert = async |tx: &mut Tx| orders::insert(tx, &user, cart).await;
    let order = steps.commit("order", insert).await?;
    Ok((Continue, sell(&provider, &mut steps, &order).await?))
}

async fn sell(provider: &Provider, steps: &mut Steps, order: &Order) -> Result<Sale, Error> {
    steps.label("order", order.id);
    // The first `?` is for what is worth another try. The second is for a recorded refusal.
    let charge = steps.run("charge", async move |key| provider.charge(key, order).await).await??;
    let take_stock = async move |tx: &mut Tx| orders::sell(tx, order, charge).await;
    Ok(steps.try_commit("sale", take_stock).await??)
}

/// Goes on where a payment stopped, and sends the receipt once the response is stored.
pub async fn recover(provider: Provider, mut steps: Steps) -> Result<(Continue, Sale), Error> {
    let order = steps.recorded("order").await.ok_or(Error::NoOrder)?;
    let sale = sell(&provider, &mut steps, &order).await?;
    if steps.is_continuing() {
        steps.run("receipt", async |key| provider.send_receipt(key, &order).await).await?;
    }
    Ok((Continue, sale))
}

/// Gives back whatever was charged, and cancels the order.
pub async fn undo(provider: Provider, mut steps: Steps) -> Result<Cancelled, Error> {
    let order: Order = steps.recorded("order").await.ok_or(Error::NoOrder)?;
    steps.label("order", order.id);
    let charge = match steps.recorded::<Result<Charge, Declined>>("charge").await {
        Some(outcome) => outcome.ok(),
        // A charge with no value may still have been made. Its key finds it.
        None => {
            let key = steps.key("charge");
            steps.run("lookup", async |_| provider.find_charge(key).await).await?
        }
    };
    if let Some(charge) = charge {
        steps.run("refund", async |key| provider.refund(key, &order, &charge).await).await?;
    }
    Ok(steps.commit("cancel", async |tx: &mut Tx| orders::cancel(tx, &order).await).await?)
}
