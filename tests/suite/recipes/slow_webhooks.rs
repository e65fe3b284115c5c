//! The recipe in `docs/webhooks.md` for an event that is acknowledged before it is processed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Json, Router, http::StatusCode, routing::post};
use idem_runtime::{Failure, Idempotency, Outcome, Refusal, Saga, Steps, idempotent};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct Paid {
    id: String,
    order: String,
}

impl Saga for Paid {
    const NAME: &'static str = "paid";
    type State = Courier;
    type Answer = ();

    async fn run(&self, _: &Courier, _: &mut Steps) -> Result<Outcome<()>, Failure> {
        Ok(Outcome::Finished(()))
    }

    async fn then(&self, courier: &Courier, steps: &mut Steps) -> Result<(), Failure> {
        Ok(steps.run("ship", async move |key| courier.book(key, &self.order).await).await?)
    }

    async fn undo(&self, _: &Courier, _: &mut Steps) -> Result<(), Failure> {
        Err(Failure::park("Cancel the parcel with the courier, and then close this."))
    }
}

#[idempotent(preset = "webhook", scope = "global", key = event.id)]
async fn receive(steps: Steps, Json(event): Json<Paid>) -> Result<StatusCode, Refusal> {
    steps.start(event).await.map(|()| StatusCode::ACCEPTED)
}

fn routes(courier: Courier, idempotency: Idempotency) -> Router {
    let idempotency = idempotency.namespace("shipping").saga::<Paid>(courier);
    Router::new().route("/webhooks", post(receive)).layer(idempotency)
}

/// Notes each call. It is slow, and fails the first.
#[derive(Clone, Default)]
struct Courier(Arc<Mutex<Vec<(Uuid, String)>>>);

impl Courier {
    async fn book(&self, key: Uuid, order: &str) -> Result<(), StatusCode> {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let mut calls = self.0.lock().unwrap();
        calls.push((key, order.to_owned()));
        if calls.len() == 1 { Err(StatusCode::BAD_GATEWAY) } else { Ok(()) }
    }
}

mod tests {
    use axum::{body::Body, http::Request};
    use tokio::time::sleep;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_event_is_acknowledged_at_once_and_processed_until_that_succeeds() {
        let courier = Courier::default();
        let app = routes(courier.clone(), Idempotency::default());
        let deliver = async || {
            let request = Request::post("/webhooks").header("content-type", "application/json");
            let request = request.body(Body::from(r#"{"id":"evt_1","order":"1042"}"#)).unwrap();
            let response = app.clone().oneshot(request).await.unwrap();
            (response.status().as_u16(), response.headers().contains_key("idempotent-replayed"))
        };
        let calls = || courier.0.lock().unwrap().clone();

        assert_eq!(deliver().await, (202, false));
        assert_eq!(calls(), []);
        // A copy comes while the courier is busy, after it has failed, and after it has succeeded.
        for (seconds, count) in [(1, 0), (6, 1), (60, 2), (600, 2)] {
            sleep(Duration::from_secs(seconds)).await;
            assert_eq!(deliver().await, (202, true));
            assert_eq!(calls().len(), count);
        }
        assert_eq!(calls(), vec![(calls()[0].0, "1042".to_owned()); 2]);
    }
}
