//! Payments that get stuck at their charge. An order's number is its key too.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{Method, StatusCode},
    routing::post,
};
use idem_runtime::{
    FailureMessage, Idempotency, KeyState, Operation, Scope, Steps, Unfinished, idempotent,
    operations::Operator, testing::pass_deadline,
};
use idem_tests::eventually;
use tokio::sync::watch;

use crate::harness::{Backend, Call, Reply, Server, User};

/// It has a recovery function and an undo function.
pub const PAY: &str = "/pay";
/// It has no undo function, so it is parked at its deadline.
pub const RENT: &str = "/rent";

type Failure = (StatusCode, FailureMessage, ());

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Down,
    Hangs,
    /// It charges, and then fails to send the receipt.
    HalfUp,
    Up,
}

#[derive(Default)]
pub struct Provider {
    mood: watch::Sender<Mood>,
    done: Mutex<Vec<&'static str>>,
}

impl Provider {
    pub fn set(&self, mood: Mood) {
        self.mood.send_replace(mood);
    }

    /// What has taken effect, in order.
    pub fn done(&self) -> String {
        self.done.lock().unwrap().join(" ")
    }

    async fn call(&self, what: &'static str, moods: &[Mood]) -> Result<String, Failure> {
        let mood = *self.mood.subscribe().wait_for(|mood| *mood != Mood::Hangs).await.unwrap();
        if !moods.contains(&mood) {
            return Err((
                StatusCode::BAD_GATEWAY,
                FailureMessage::new("The provider is down."),
                (),
            ));
        }
        self.done.lock().unwrap().push(what);
        Ok(format!("{what}-1"))
    }
}

#[idempotent]
async fn pay(
    State(provider): State<Arc<Provider>>,
    user: User,
    mut steps: Steps,
    order: String,
) -> Result<String, Failure> {
    steps.label("order", order);
    steps.label("customer", format_args!("label-of-{}", user.0));
    steps.run("order", async |_| Ok::<_, Failure>(format!("value-of-{}", user.0))).await?;
    finish(provider, steps).await
}

async fn finish(provider: Arc<Provider>, mut steps: Steps) -> Result<String, Failure> {
    let order: String = steps.recorded("order").await.unwrap();
    let charge = async |_| provider.call("charge", &[Mood::HalfUp, Mood::Up]).await;
    let charge = steps.run("charge", charge).await?;
    steps.run("receipt", async |_| provider.call("receipt", &[Mood::Up]).await).await?;
    Ok(format!("{charge} for {}", order.replace("value", "response")))
}

pub struct App {
    pub idempotency: Idempotency,
    pub provider: Arc<Provider>,
    server: Server,
}

impl App {
    pub async fn on(backend: &Backend) -> Self {
        Self::with(backend.idempotency().await).await
    }

    /// Recovery does not start during a test unless an operator asks for it.
    pub async fn with(idempotency: Idempotency) -> Self {
        let (provider, after) = (Arc::<Provider>::default(), Duration::from_secs(3600));
        let (recovering, undoing) = (Arc::clone(&provider), Arc::clone(&provider));
        let recover = move |steps| finish(Arc::clone(&recovering), steps);
        let idempotency = idempotency
            .recover(Method::POST, PAY, after, recover.clone())
            .recover(Method::POST, RENT, after, recover)
            .undo(Method::POST, PAY, move |_| {
                undoing.done.lock().unwrap().push("refund");
                async { (StatusCode::GONE, "refunded") }
            });
        let router = Router::new().route(PAY, post(pay)).route(RENT, post(pay));
        let router = router.with_state(Arc::clone(&provider)).layer(idempotency.clone());
        Self { idempotency, provider, server: Server::start(router).await }
    }

    pub fn order(&self, path: &str, order: &str) -> Call {
        self.server.post(path).key(order).body(order.to_owned())
    }

    pub async fn stuck(&self, path: &str, order: &str) -> Unfinished {
        self.order(path, order).await.ran(502);
        self.examine(path, order).await.unwrap()
    }

    pub async fn parked(&self, order: &str) -> Unfinished {
        self.stuck(RENT, order).await;
        pass_deadline(&self.idempotency, &operation(RENT, order)).await;
        self.until(RENT, order, |it| it.state == KeyState::Parked).await
    }

    pub async fn examine(&self, path: &str, order: &str) -> Option<Unfinished> {
        self.idempotency.examine(&operation(path, order)).await.unwrap()
    }

    pub async fn until(
        &self,
        path: &str,
        order: &str,
        is_so: impl Fn(&Unfinished) -> bool,
    ) -> Unfinished {
        eventually("it is so", async || self.examine(path, order).await.filter(&is_so)).await
    }

    /// What a late retry gets, once the operation has ended without it.
    pub async fn outcome(&self, path: &str, order: &str) -> Reply {
        eventually("it ends", async || self.examine(path, order).await.is_none().then_some(()))
            .await;
        let reply = self.order(path, order).await;
        assert!(reply.is_replay(), "{reply:?}");
        reply
    }

    pub fn operator(&self) -> Operator {
        self.idempotency.operator("grace", "Ticket 7")
    }
}

pub fn operation(path: &str, order: &str) -> Operation {
    Operation::request(Scope::user("ada"), Method::POST, path, order)
}
