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

/// The steps, and the response.
pub const STAGES: [&str; 8] =
    ["order", "charge", "sale", "response", "receipt", "lookup", "refund", "cancel"];

#[derive(Clone, Copy)]
enum Plan {
    Before(&'static str),
    After(&'static str),
    /// The chosen stage is over, so it has been recorded by the time that the next one starts.
    AtNextStage,
}

static PLAN: Mutex<Option<Plan>> = Mutex::new(None);

/// Does the work of the step `stage`.
pub async fn around<T>(stage: &str, work: impl Future<Output = T>) -> T {
    starting();
    let output = work.await;
    ending(stage);
    output
}

pub fn at_response() {
    starting();
    ending("response");
}

fn starting() {
    if let Some(Plan::AtNextStage) = *PLAN.lock() {
        die();
    }
}

fn ending(stage: &str) {
    let mut plan = PLAN.lock();
    match *plan {
        Some(Plan::Before(chosen)) if chosen == stage => die(),
        Some(Plan::After(chosen)) if chosen == stage => *plan = Some(Plan::AtNextStage),
        _ => {}
    }
}

fn die() -> ! {
    eprintln!("Crashing, as X-Crash has asked.");
    // No destructor runs, as under `kill -9`.
    std::process::exit(137)
}

pub fn add_to(router: Router) -> Router {
    router.layer(from_fn(choose))
}

async fn choose(request: Request, next: Next) -> Response {
    if let Some(point) = request.headers().get("x-crash") {
        let Some(plan) = point.to_str().ok().and_then(parse) else {
            let advice = format!(
                "X-Crash is before-STAGE-is-recorded or after-STAGE-is-recorded, with one of: {}\n",
                STAGES.join(", ")
            );
            return (StatusCode::BAD_REQUEST, advice).into_response();
        };
        *PLAN.lock() = Some(plan);
    }
    next.run(request).await
}

fn parse(point: &str) -> Option<Plan> {
    let point = point.to_ascii_lowercase();
    let (moment, named) = point.strip_suffix("-is-recorded")?.split_once('-')?;
    let stage = STAGES.into_iter().find(|stage| *stage == named)?;
    match moment {
        "before" => Some(Plan::Before(stage)),
        "after" => Some(Plan::After(stage)),
        _ => None,
    }
}
