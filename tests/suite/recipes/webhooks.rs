use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, idempotent};
use serde::Deserialize;

/// The cents paid on each invoice. It stands in for your database.
type Invoices = Arc<Mutex<HashMap<String, u64>>>;

#[derive(Deserialize)]
struct Event {
    id: String,
    invoice: String,
    cents: u64,
}

#[idempotent(preset = "webhook", scope = "global", key = event.id)]
async fn payment(State(invoices): State<Invoices>, Json(event): Json<Event>) -> StatusCode {
    match invoices.lock().unwrap().get_mut(&event.invoice) {
        Some(paid) => *paid += event.cents,
        // The event came before its invoice, so ask for it again.
        None => return StatusCode::SERVICE_UNAVAILABLE,
    }
    StatusCode::NO_CONTENT
}

fn routes(invoices: Invoices, idempotency: Idempotency) -> Router {
    let idempotency = idempotency.namespace("billing");
    Router::new().route("/webhooks", post(payment)).layer(idempotency).with_state(invoices)
}

mod tests {
    use super::*;
    use crate::harness::Server;

    #[tokio::test]
    async fn an_event_that_comes_early_and_then_twice_is_booked_once() {
        let invoices = Invoices::default();
        let server = Server::start(routes(invoices.clone(), Idempotency::default())).await;
        let deliver = |at: u8| {
            let event = format!(r#"{{"id":"evt_1","invoice":"in_1","cents":500,"at":{at}}}"#);
            server.post("/webhooks").keyless().body(event)
        };
        deliver(1).await.ran(503);
        invoices.lock().unwrap().insert("in_1".into(), 0);
        let handled = deliver(2).await.ran(204);
        deliver(3).await.replays(&handled);
        assert_eq!(invoices.lock().unwrap()["in_1"], 500);
    }

    #[tokio::test]
    async fn another_service_on_the_store_does_not_swallow_the_event() {
        let idempotency = Idempotency::default();
        let invoices = || Invoices::new(Mutex::new([("in_1".into(), 0)].into()));
        let other = Router::new().route("/webhooks", post(payment)).layer(idempotency.clone());
        for service in [other.with_state(invoices()), routes(invoices(), idempotency)] {
            let server = Server::start(service).await;
            let event = r#"{"id":"evt_1","invoice":"in_1","cents":500}"#;
            server.post("/webhooks").keyless().body(event).await.ran(204);
        }
    }
}
