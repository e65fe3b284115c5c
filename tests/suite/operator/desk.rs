//! A saga with a subject whose charge fails until the provider is up, called without a server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    http::{Method, Request},
    routing::post,
};
use idem_runtime::{
    Failure, Idempotency, Operation, Outcome, Refusal, Saga, Scope, Steps, idempotent,
    operations::{Filter, History, Seen, Summary},
};
use idem_tests::eventually;
use serde::{Deserialize, Serialize};
use tower::ServiceExt;

use crate::harness::User;

#[derive(Serialize, Deserialize)]
struct Charge {
    client: std::net::Ipv4Addr,
    cents: Option<u32>,
    tags: Vec<String>,
    card: (u16, String),
    origin: Origin,
}

#[derive(Serialize, Deserialize)]
enum Origin {
    Shop,
    Partner { fee: f64 },
    Other(serde_json::Value),
}

#[derive(Serialize, Deserialize)]
struct Sale(String);

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Arc<AtomicBool>;
    type Answer = ();

    fn subject(&self) -> Option<String> {
        Some(format!("cart-{}", self.0))
    }

    async fn run(&self, is_up: &Self::State, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        steps.label("order", &self.0);
        steps.label("shop", "north");
        steps.run("order", async move |_| Ok::<_, Failure>(())).await?;
        let charge = async move |_| match is_up.load(SeqCst) {
            true => Ok(Err::<Charge, _>(())),
            false => Err(Failure::park(format!("No answer on ch_{}", self.0))),
        };
        steps.run("charge", charge).await.map(|_| Outcome::Finished(()))
    }

    async fn undo(&self, _: &Self::State, _: &mut Steps) -> Result<(), Failure> {
        Ok(())
    }
}

#[idempotent]
async fn sell(_user: User, steps: Steps, order: String) -> Result<(), Refusal> {
    steps.start(Sale(order)).await
}

pub struct Desk {
    pub idempotency: Idempotency,
    pub is_up: Arc<AtomicBool>,
}

impl Desk {
    pub fn with(idempotency: Idempotency) -> Self {
        let is_up = Arc::<AtomicBool>::default();
        let idempotency = idempotency.settle_time(Duration::ZERO).saga::<Sale>(Arc::clone(&is_up));
        Self { idempotency, is_up }
    }

    /// Sends ada's order, whose number is its key too.
    pub async fn send(&self, order: &str, headers: &[(&str, &str)]) -> u16 {
        let mut request =
            Request::post("/").header("x-user", "ada").header("idempotency-key", order);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let router = Router::new().route("/", post(sell)).layer(self.idempotency.clone());
        router
            .oneshot(request.body(Body::from(order.to_owned())).unwrap())
            .await
            .unwrap()
            .status()
            .as_u16()
    }

    pub async fn parked(&self, order: &str) -> Seen {
        assert_eq!(self.send(order, &[]).await, 424);
        self.idempotency.examine(&key(order)).await.unwrap().unwrap().summary.seen
    }

    pub async fn history(&self, order: &str) -> History {
        eventually("it ends", async || self.idempotency.history(&key(order)).await.unwrap()).await
    }

    pub async fn search(&self, text: &str) -> Vec<Summary> {
        let filter = Filter::default().label(text).including_ended();
        self.idempotency.list(&filter).await.unwrap().operations
    }
}

pub fn key(order: &str) -> Operation {
    Operation::request(Scope::user("ada"), Method::POST, "/", order)
}
