//! Kills the process at the point that a request's `X-Crash` header names. No real app has this.
//!
//! Some points come after the response, so the choice holds until any payment gets there.

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use tracing::{Subscriber, span};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

pub const POINTS: &str = "before-STEP-starts, before-STEP-is-recorded or after-STEP-is-recorded";
pub const STEPS: [&str; 7] = ["order", "charge", "sale", "receipt", "lookup", "refund", "cancel"];

#[derive(Clone, Copy, PartialEq)]
enum Plan {
    BeforeStart(&'static str),
    BeforeCheckpoint(&'static str),
    AfterCheckpoint(&'static str),
    /// The work of the chosen step is over, and Idem is recording it.
    AtEndOfStep,
}

static PLAN: Mutex<Option<Plan>> = Mutex::new(None);

/// Does the work of `step`.
pub async fn around<T>(step: &'static str, work: impl Future<Output = T>) -> T {
    die_at(Plan::BeforeStart(step));
    let output = work.await;
    die_at(Plan::BeforeCheckpoint(step));
    if let Some(plan) = PLAN.lock().as_mut().filter(|it| **it == Plan::AfterCheckpoint(step)) {
        *plan = Plan::AtEndOfStep;
    }
    output
}

/// Watches Idem's `step` spans, each of which closes once its step is recorded.
pub struct EndOfStep;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for EndOfStep {
    fn on_close(&self, id: span::Id, context: Context<'_, S>) {
        if context.metadata(&id).is_some_and(|span| span.name() == "step") {
            die_at(Plan::AtEndOfStep);
        }
    }
}

fn die_at(point: Plan) {
    if *PLAN.lock() == Some(point) {
        eprintln!("Crashing, as X-Crash has asked.");
        // No destructor runs, as under `kill -9`.
        std::process::exit(137)
    }
}

pub fn add_to(router: Router) -> Router {
    router.layer(from_fn(choose))
}

async fn choose(request: Request, next: Next) -> Response {
    if let Some(point) = request.headers().get("x-crash") {
        let Some(plan) = point.to_str().ok().and_then(parse) else {
            let advice = format!("X-Crash is {POINTS}, with one of: {}\n", STEPS.join(", "));
            return (StatusCode::BAD_REQUEST, advice).into_response();
        };
        *PLAN.lock() = Some(plan);
    }
    next.run(request).await
}

fn parse(point: &str) -> Option<Plan> {
    let point = point.to_ascii_lowercase();
    let (side, rest) = point.split_once('-')?;
    let (named, event) = rest.split_once('-')?;
    let step = STEPS.into_iter().find(|step| *step == named)?;
    match (side, event) {
        ("before", "starts") => Some(Plan::BeforeStart(step)),
        ("before", "is-recorded") => Some(Plan::BeforeCheckpoint(step)),
        ("after", "is-recorded") => Some(Plan::AfterCheckpoint(step)),
        _ => None,
    }
}
