//! The sale of the trials, with this release's recovery and undo functions.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Continue, Idempotency, Steps, idempotent};

use crate::trials::{Order, Services};

#[derive(Clone)]
struct Shop {
    services: Arc<Services>,
    has_receipts: bool,
}

pub fn shop(idempotency: Idempotency, services: &Arc<Services>, has_receipts: bool) -> Router {
    let shop = Shop { services: Arc::clone(services), has_receipts };
    let (recovering, undoing, after) = (shop.clone(), shop.clone(), Duration::from_secs(1));
    let idempotency = idempotency
        .recover(Method::POST, "/sales", after, move |steps| recover(recovering.clone(), steps))
        .undo(Method::POST, "/sales", move |steps| undo(undoing.clone(), steps));
    Router::new().route("/sales", post(sell)).with_state(shop).layer(idempotency)
}

#[idempotent(scope = "global")]
async fn sell(
    State(shop): State<Shop>,
    mut steps: Steps,
    Json(order): Json<Order>,
) -> Result<Response, StatusCode> {
    steps.run("order", async move |_| Ok::<_, StatusCode>(order)).await?;
    go_on(shop, steps, order).await
}

async fn recover(shop: Shop, steps: Steps) -> Result<Response, StatusCode> {
    let order = steps.recorded("order").await.unwrap();
    go_on(shop, steps, order).await
}

async fn go_on(shop: Shop, mut steps: Steps, order: Order) -> Result<Response, StatusCode> {
    let services = &*shop.services;
    steps.run("charge", async move |_| services.charge().await).await?;
    if order.is_sold_out {
        return Err(StatusCode::GONE);
    }
    if steps.is_continuing() {
        steps.run("receipt", async move |_| services.send_receipt().await).await?;
    }
    Ok(if shop.has_receipts { (Continue, ()).into_response() } else { ().into_response() })
}

async fn undo(shop: Shop, mut steps: Steps) -> Result<(), StatusCode> {
    let order = steps.recorded("order").await.unwrap();
    steps.run("refund", async move |_| shop.services.refund(order).await).await
}
