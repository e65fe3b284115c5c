//! The recipe in `docs/webhooks.md` for an event that is acknowledged before it is processed.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    http::{Method, StatusCode},
    response::IntoResponse,
    routing::post,
};
use idem_runtime::{Continue, Idempotency, Steps, idempotent};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct Paid {
    id: String,
    order: String,
}

#[idempotent(preset = "webhook", scope = "global", key = event.id)]
async fn receive(mut steps: Steps, Json(event): Json<Paid>) -> impl IntoResponse {
    let Ok(_) = steps.run("event", async |_| Ok::<_, Infallible>(event)).await;
    (StatusCode::ACCEPTED, Continue, ())
}

async fn process(courier: Courier, mut steps: Steps) -> Result<(), StatusCode> {
    let event: Paid = steps.recorded("event").await.ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    steps.run("ship", async |key| courier.book(key, &event.order).await).await
}

fn routes(courier: Courier, idempotency: Idempotency) -> Router {
    let (after, process) = (Duration::from_secs(10), move |steps| process(courier.clone(), steps));
    let idempotency = idempotency.namespace("shipping");
    let idempotency = idempotency.recover(Method::POST, "/webhooks", after, process);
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
