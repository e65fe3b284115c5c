//! A handler and a saga whose steps the request's headers name. No header is part of the fingerprint.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, HeaderValue, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Failure, Idempotency, Outcome, Saga, Steps, idempotent};
use idem_tests::eventually;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uuid::Uuid;

use crate::harness::{Server, User};

tokio::task_local! {
    /// The headers of the request whose try of the saga this is.
    static REQUEST: HeaderMap;
}

/// Runs the steps that it names.
#[derive(Serialize, Deserialize)]
struct Order(String);

impl Saga for Order {
    const NAME: &'static str = "order";
    /// The headers stand for the request's in a try that has no client.
    type State = (App, HeaderMap);
    type Answer = Vec<String>;

    /// `x-pause` gives the milliseconds that a failure asks for.
    async fn run(
        &self,
        (app, alone): &Self::State,
        steps: &mut Steps,
    ) -> Result<Outcome<Vec<String>>, Failure> {
        let headers = REQUEST.try_with(HeaderMap::clone).unwrap_or_else(|_| alone.clone());
        let values = app.run_steps(steps, &self.0, &headers).await;
        values.map(Outcome::Finished).map_err(|status| match text(&headers, "x-pause") {
            Some(pause) => {
                Failure::retry_after(Duration::from_millis(pause.parse().unwrap()), status)
            }
            None => status.into(),
        })
    }

    async fn undo(&self, (app, _): &Self::State, steps: &mut Steps) -> Result<(), Failure> {
        app.run_steps(steps, "undo", &HeaderMap::new()).await?;
        Ok(())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap())
}

/// Notes each run of a step, with the key that it got.
#[derive(Clone, Default)]
pub struct App {
    starts_saga: bool,
    runs: Arc<watch::Sender<Vec<(String, Uuid)>>>,
    gate: Arc<watch::Sender<bool>>,
}

impl App {
    /// The names of the steps that have run, in order.
    pub fn ran(&self) -> String {
        self.runs.borrow().iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" ")
    }

    pub async fn has_run(&self, names: &str) {
        eventually(names, async || (self.ran() == names).then_some(())).await;
    }

    pub fn keys(&self, step: &str) -> Vec<Uuid> {
        self.runs.borrow().iter().filter(|(name, _)| name == step).map(|(_, key)| *key).collect()
    }

    pub fn open_gate(&self) {
        self.gate.send_replace(true);
    }

    pub async fn pass_gate(&self) {
        self.gate.subscribe().wait_for(|open| *open).await.unwrap();
    }

    /// Its value is its name and how many steps have run, such as `b2`.
    pub fn step(&self, name: &str, key: Uuid) -> String {
        self.runs.send_modify(|runs| runs.push((name.to_owned(), key)));
        format!("{name}{}", self.runs.borrow().len())
    }

    /// Runs the steps in `x-steps`, itself or in its saga.
    async fn handle(&self, mut steps: Steps, headers: &HeaderMap) -> Response {
        let names = text(headers, "x-steps").unwrap_or("a b c");
        if self.starts_saga {
            let started = REQUEST.scope(headers.clone(), steps.start(Order(names.into())));
            return started.await.map(Json).into_response();
        }
        self.run_steps(&mut steps, names, headers).await.map(Json).into_response()
    }

    /// `x-hold`, `x-fail` and `x-panic` each name a step. `?a` only asks for the value of `a`, and
    /// `502` gives that status.
    async fn run_steps(
        &self,
        steps: &mut Steps,
        names: &str,
        headers: &HeaderMap,
    ) -> Result<Vec<String>, StatusCode> {
        let text = |name| text(headers, name);
        let mut values = Vec::new();
        for name in names.split_whitespace() {
            if let Some(name) = name.strip_prefix('?') {
                steps.recorded::<String>(name).await;
                continue;
            } else if name == "502" {
                return Err(StatusCode::BAD_GATEWAY);
            }
            let step = async |key| {
                let value = self.step(name, key);
                if text("x-hold") == Some(name) {
                    self.pass_gate().await;
                }
                if text("x-panic") == Some(name) {
                    std::panic::resume_unwind(Box::new("told to"));
                }
                let status = text("x-status").map_or(Ok(StatusCode::BAD_GATEWAY), str::parse);
                if text("x-fail") == Some(name) { Err(status.unwrap()) } else { Ok(value) }
            };
            values.push(steps.run(name, step).await?);
        }
        Ok(values)
    }

    /// An app whose handler starts the saga and calls no step itself.
    pub fn with_saga() -> Self {
        Self { starts_saga: true, ..Self::default() }
    }

    /// The same app, whose handler calls its steps itself.
    pub fn without_saga(&self) -> Self {
        Self { starts_saga: false, ..self.clone() }
    }

    /// Registers the saga. Its tries without a client act as if they had these headers.
    pub fn recovering(
        &self,
        idempotency: Idempotency,
        headers: &[(&'static str, &'static str)],
    ) -> Idempotency {
        let header = |(name, value): &(&str, &'static str)| {
            (name.parse().unwrap(), HeaderValue::from_static(value))
        };
        idempotency.saga::<Order>((self.clone(), headers.iter().map(header).collect()))
    }

    pub async fn serve(&self, idempotency: Idempotency) -> Server {
        Server::start(self.routes().layer(idempotency)).await
    }
}

macro_rules! routes {
    ($($name:ident($($options:tt)*);)+) => {
        $(
            #[idempotent($($options)*)]
            async fn $name(app: State<App>, _: User, steps: Steps, headers: HeaderMap) -> Response {
                app.handle(steps, &headers).await
            }
        )+

        impl App {
            pub fn routes(&self) -> Router {
                Router::new()
                    $(.route(concat!("/", stringify!($name)), post($name)))+
                    .with_state(self.clone())
            }
        }
    };
}

routes! {
    orders();
    brief(ttl = "1s");
    leased(lease = "1s");
    optional(key = "optional");
    derived(key = "derived", window = "1s");
    form(correction = "allow");
    keeping(keep = "all");
    patient(wait = "60s");
    careful(on_crash = "refuse");
    available(on_store_error = "run");
}

/// Sends what `Server::post` does, without a socket, so that a test can pause the clock.
pub async fn call(router: &Router, path: &str, headers: &[(&str, &str)]) -> (u16, String) {
    let mut request = axum::http::Request::post(path).header("x-user", "ada");
    if !headers.iter().any(|(name, _)| *name == "idempotency-key") && path != "/derived" {
        request = request.header("idempotency-key", "K");
    }
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let request = request.body(axum::body::Body::empty()).unwrap();
    let (parts, body) =
        tower::ServiceExt::oneshot(router.clone(), request).await.unwrap().into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    (parts.status.as_u16(), String::from_utf8(body.into()).unwrap())
}
