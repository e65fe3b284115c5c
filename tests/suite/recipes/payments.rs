//! Samples of `docs/payments.md`. The page's others are in the `payments` example and its tests.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{Method, Request, StatusCode},
    routing::post,
};
use idem_runtime::{
    Idempotency, KeyState, Operation, Scope, Steps, idempotent,
    testing::{crash_at_each_point, pass_deadline},
};
use serde::{Deserialize, Serialize};
use tower::ServiceExt;
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct Declined;

/// A service that acts once for each key.
#[derive(Clone, Default)]
struct Service {
    keys: Arc<Mutex<Vec<Uuid>>>,
    declines: bool,
    is_down: bool,
}

impl Service {
    async fn charge(&self, key: Uuid) -> Result<Result<String, Declined>, StatusCode> {
        if self.declines {
            return Ok(Err(Declined));
        }
        self.send(key).await.map(|()| Ok("ch_1".into()))
    }

    async fn send(&self, key: Uuid) -> Result<(), StatusCode> {
        let mut keys = self.keys.lock().unwrap();
        if !keys.contains(&key) {
            keys.push(key);
        }
        if self.is_down { Err(StatusCode::GATEWAY_TIMEOUT) } else { Ok(()) }
    }

    fn effects(&self) -> usize {
        self.keys.lock().unwrap().len()
    }
}

type Services = [Service; 3];

#[idempotent(scope = "global", deadline = "15m")]
async fn pay(
    State([first, second, sms]): State<Services>,
    mut steps: Steps,
) -> Result<String, StatusCode> {
    // A decline is a value. A timeout is an `Err`, since the card may have been charged.
    let mut charge = steps.run("charge", async |key| first.charge(key).await).await?;
    if charge.is_err() {
        charge = steps.run("fallback", async |key| second.charge(key).await).await?;
    }
    let charge = charge.map_err(|Declined| StatusCode::PAYMENT_REQUIRED)?;
    // Best effort: whether it worked is the value.
    steps.run("sms", async |key| Ok::<_, StatusCode>(sms.send(key).await.is_ok())).await?;
    Ok(charge)
}

#[idempotent(scope = "global")]
async fn pay_after_a_deploy(
    State([provider, ..]): State<Services>,
    mut steps: Steps,
) -> Result<String, StatusCode> {
    steps.renamed("charge", "capture");
    let charge = steps.run("capture", async |key| provider.charge(key).await).await?;
    charge.map_err(|Declined| StatusCode::PAYMENT_REQUIRED)
}

fn app(services: &Services, idempotency: &Idempotency) -> Router {
    Router::new().route("/pay", post(pay)).with_state(services.clone()).layer(idempotency.clone())
}

fn request() -> Request<Body> {
    Request::post("/pay").header("idempotency-key", "1").body(Body::empty()).unwrap()
}

#[tokio::test]
async fn a_decline_falls_back_and_a_failed_message_stops_nothing_wherever_it_crashes() {
    let points = crash_at_each_point(async |crash| {
        let mut services = Services::default();
        (services[0].declines, services[2].is_down) = (true, true);
        let response = crash.send(&app(&services, &Idempotency::default()), request()).await;
        assert_eq!(response.status(), StatusCode::OK, "{crash}");
        assert_eq!(services.map(|service| service.effects()), [0, 1, 1], "{crash}");
    });
    assert_eq!(points.await, 6);
}

#[tokio::test]
async fn a_timeout_does_not_fall_back_and_is_parked_at_the_deadline() {
    let (mut services, idempotency) = (Services::default(), Idempotency::default());
    services[0].is_down = true;
    let status = async || app(&services, &idempotency).oneshot(request()).await.unwrap().status();
    assert_eq!(status().await, StatusCode::GATEWAY_TIMEOUT);
    let payment = Operation::request(Scope::global(), Method::POST, "/pay", "1");
    pass_deadline(&idempotency, &payment).await;
    assert_eq!(idempotency.examine(&payment).await.unwrap().unwrap().state, KeyState::Parked);
    assert_eq!(status().await, StatusCode::FAILED_DEPENDENCY);
    assert_eq!(services.map(|service| service.effects()), [1, 0, 0]);
}

#[tokio::test]
async fn a_renamed_step_charges_once_wherever_the_deploy_falls() {
    crash_at_each_point(async |crash| {
        let (services, idempotency) = (Services::default(), Idempotency::default());
        crash.interrupt(&app(&services, &idempotency), request()).await;
        let deployed = Router::new().route("/pay", post(pay_after_a_deploy));
        let deployed = deployed.with_state(services.clone()).layer(idempotency);
        assert_eq!(deployed.oneshot(request()).await.unwrap().status(), StatusCode::OK, "{crash}");
        assert_eq!(services[0].effects(), 1, "{crash}");
    })
    .await;
}
