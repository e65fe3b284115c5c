//! The sale of the trials. `released` has the same for each earlier release.

use std::sync::Arc;

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{Failure, Idempotency, Outcome, Refusal, Saga, Steps, idempotent};
use serde::{Deserialize, Serialize};

use crate::trials::{Order, Services};

pub fn shop(idempotency: Idempotency, services: &Arc<Services>, has_receipts: bool) -> Router {
    let idempotency = idempotency.saga::<Sale>(Arc::clone(services));
    Router::new().route("/sales", post(sell)).with_state(has_receipts).layer(idempotency)
}

#[idempotent(scope = "global")]
async fn sell(
    State(has_receipt): State<bool>,
    steps: Steps,
    Json(order): Json<Order>,
) -> Result<StatusCode, Refusal> {
    let is_sold = steps.start(Sale { order, has_receipt }).await?;
    Ok(if is_sold { StatusCode::OK } else { StatusCode::GONE })
}

#[derive(Deserialize, Serialize)]
struct Sale {
    order: Order,
    has_receipt: bool,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Arc<Services>;
    type Answer = bool;

    async fn run(
        &self,
        services: &Self::State,
        steps: &mut Steps,
    ) -> Result<Outcome<bool>, Failure> {
        let order = self.order;
        steps.run("order", async move |_| Ok::<_, Failure>(order)).await?;
        steps.run("charge", async move |_| services.charge().await).await?;
        Ok(if order.is_sold_out { Outcome::Refused(false) } else { Outcome::Finished(true) })
    }

    async fn undo(&self, services: &Self::State, steps: &mut Steps) -> Result<(), Failure> {
        let order = self.order;
        Ok(steps.run("refund", async move |_| services.refund(order).await).await?)
    }

    async fn then(&self, services: &Self::State, steps: &mut Steps) -> Result<(), Failure> {
        if self.has_receipt {
            steps.run("receipt", async move |_| services.send_receipt().await).await?;
        }
        Ok(())
    }
}
