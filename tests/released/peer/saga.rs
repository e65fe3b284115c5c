//! The same payment as a saga, which each build goes on with by itself.

use axum::{Router, routing::post};
use idem_runtime::{Failure, Outcome, Refusal, Saga, Steps, idempotent};
use serde::{Deserialize, Serialize};

use super::{plain::Shop, steps::pay};

pub fn routes() -> Router<Shop> {
    Router::new().route("/saga", post(start))
}

#[idempotent(scope = ("user", "ada"), lease = "10m")]
async fn start(steps: Steps, order: String) -> Result<String, Refusal> {
    steps.start(Payment(order)).await
}

#[derive(Serialize, Deserialize)]
pub struct Payment(String);

impl Saga for Payment {
    const NAME: &'static str = "payment";
    type State = Shop;
    type Answer = String;

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<String>, Failure> {
        Ok(Outcome::Finished(pay(shop, steps, &self.0).await?))
    }

    async fn undo(&self, _: &Shop, _: &mut Steps) -> Result<(), Failure> {
        Err(Failure::park("No test undoes a payment."))
    }
}
