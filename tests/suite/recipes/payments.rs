//! Code that follows `docs/payments.md`, which quotes parts of it. The page's saga is in the
//! `payments` example.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{Method, Request, StatusCode},
    routing::post,
};
use idem_runtime::{
    Failure, Idempotency, KeyState, MemoryStore, Operation, Outcome, Refusal, Saga, Scope, Steps,
    idempotent,
    testing::{crash_at_each_point, pass_deadline},
};
use serde::{Deserialize, Serialize, de::IgnoredAny};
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
async fn pay_with_a_fallback(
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
async fn top_up(State(provider): State<Service>, mut steps: Steps) -> Result<String, StatusCode> {
    let charge = steps.run("charge", async |key| provider.charge(key).await).await?;
    let charge = charge.map_err(|Declined| StatusCode::PAYMENT_REQUIRED)?;
    steps.run("notify", async |key| provider.send(key).await).await?;
    Ok(charge)
}

/// One saga, as each of its releases has it.
#[derive(Serialize, Deserialize)]
struct Sale<const RELEASE: u8> {}

const FIRST: u8 = 0;
const RENAMED: u8 = 1;
const CHECKED: u8 = 2;
const CARELESS: u8 = 3;

impl<const RELEASE: u8> Saga for Sale<RELEASE> {
    const NAME: &'static str = "sale";
    type State = Services;
    type Answer = ();

    async fn run(&self, services: &Services, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        let [provider, screening, _] = services;
        let charge = async move |key| provider.charge(key).await;
        match RELEASE {
            RENAMED => {
                steps.renamed("charge", "capture");
                steps.run("capture", charge).await?
            }
            CHECKED => {
                // This step is new, and comes before one that may have a value already.
                if steps.recorded::<IgnoredAny>("charge").await.is_none() {
                    steps.run("screen", async move |key| screening.send(key).await).await?;
                }
                steps.run("charge", charge).await?
            }
            CARELESS => steps.run("capture", charge).await?,
            _ => steps.run("charge", charge).await?,
        }
        .map_or(Ok(Outcome::Refused(())), |_| Ok(Outcome::Finished(())))
    }

    async fn undo(&self, _: &Services, _: &mut Steps) -> Result<(), Failure> {
        Err(Failure::park("These tests undo nothing."))
    }
}

fn release<const RELEASE: u8>(services: &Services, store: &MemoryStore) -> Router {
    #[idempotent(scope = "global")]
    async fn sell<const RELEASE: u8>(steps: Steps) -> Result<(), Refusal> {
        steps.start(Sale::<RELEASE> {}).await
    }
    let idempotency = Idempotency::new(store.clone()).saga::<Sale<RELEASE>>(services.clone());
    Router::new().route("/pay", post(sell::<RELEASE>)).layer(idempotency)
}

fn app(services: &Services, idempotency: &Idempotency) -> Router {
    let routes = Router::new().route("/pay", post(pay_with_a_fallback));
    routes.with_state(services.clone()).layer(idempotency.clone())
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
    assert_eq!(
        idempotency.examine(&payment).await.unwrap().unwrap().summary.state,
        KeyState::Parked
    );
    assert_eq!(status().await, StatusCode::FAILED_DEPENDENCY);
    assert_eq!(services.map(|service| service.effects()), [1, 0, 0]);
}

#[tokio::test]
async fn the_simple_form_goes_on_with_its_clients_retry() {
    crash_at_each_point(async |crash| {
        let provider = Service::default();
        let app = Router::new().route("/pay", post(top_up)).with_state(provider.clone());
        let response = crash.send(&app.layer(Idempotency::default()), request()).await;
        assert_eq!((response.status(), provider.effects()), (StatusCode::OK, 2), "{crash}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deploy_that_renames_or_adds_a_step_charges_once_wherever_it_falls() {
    for deployed in [release::<RENAMED>, release::<CHECKED>] {
        crash_at_each_point(async |crash| {
            let (services, store) = (Services::default(), MemoryStore::new());
            crash.interrupt(&release::<FIRST>(&services, &store), request()).await;
            let retry = deployed(&services, &store).oneshot(request()).await.unwrap();
            assert_eq!((retry.status(), services[0].effects()), (StatusCode::OK, 1), "{crash}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rename_that_is_not_declared_stops_before_a_second_charge() {
    crash_at_each_point(async |crash| {
        let (services, store) = (Services::default(), MemoryStore::new());
        if crash.interrupt(&release::<FIRST>(&services, &store), request()).await.is_none() {
            let retry = release::<CARELESS>(&services, &store).oneshot(request()).await.unwrap();
            assert_eq!((retry.status().as_u16(), services[0].effects()), (500, 1), "{crash}");
        }
    })
    .await;
}
