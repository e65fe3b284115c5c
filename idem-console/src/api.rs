//! The console's data and verbs as JSON.

use std::time::{Duration, SystemTime};

use axum::{
    Extension, Json, Router,
    extract::{
        Query, State,
        rejection::{JsonRejection, QueryRejection},
    },
    http::StatusCode,
    routing::{get, post},
};
use idem_runtime::{
    Idempotency, KeyState,
    operations::{Cause, Ending, Intervention, RecordedStep, Summary},
    store::RecordId,
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    guard::Visit,
    lookup::{Found, Id, KeyUse, Search},
    problem::Problem,
    verb::{Arguments, Verb},
};

pub(crate) fn routes() -> Router<Idempotency> {
    Router::new()
        .route("/api/overview", get(overview))
        .route("/api/find", post(find))
        .route("/api/operations", get(list))
        .route("/api/operations/{idem_id}", get(operation))
        .route("/api/operations/{idem_id}/{idem_verb}", post(act))
}

async fn overview(State(idempotency): State<Idempotency>) -> Result<Json<Value>, Problem> {
    let (readiness, overview) = tokio::join!(idempotency.check_ready(), idempotency.overview());
    let overview = overview?;
    let counts = overview.counts.iter();
    let counts = counts
        .map(|it| json!({ "route": it.route, "stage": it.stage.as_str(), "count": it.count }));
    Ok(Json(json!({
        "is_ready": readiness.is_ok(),
        "store_error": readiness.err().map(|error| error.to_string()),
        "counts": counts.collect::<Value>(),
        "oldest": overview.oldest.as_ref().map(|it| summary(it, &[])),
    })))
}

async fn list(
    State(idempotency): State<Idempotency>,
    search: Result<Query<Search>, QueryRejection>,
) -> Result<Json<Value>, Problem> {
    let page = idempotency.list(&search?.filter()?).await?;
    Ok(Json(json!({
        "operations": page.operations.iter().map(|it| summary(it, &[])).collect::<Value>(),
        "next": page.next.map(|cursor| cursor.to_string()),
    })))
}

async fn operation(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    Id(id): Id,
) -> Result<Json<Details>, Problem> {
    Ok(Json(Details::of(id, Found::load(&idempotency, &visit.access, id).await?)))
}

async fn find(
    idempotency: State<Idempotency>,
    visit: Extension<Visit>,
    key: Result<Json<KeyUse>, JsonRejection>,
) -> Result<Json<Details>, Problem> {
    let id = key?.find(&idempotency).await?;
    operation(idempotency, visit, Id(id)).await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Action {
    seen: String,
    reason: String,
    step: String,
    /// `null` is a value, unlike a missing member.
    #[serde(deserialize_with = "as_text")]
    value: String,
    status: u16,
    content_type: String,
    body: String,
}

fn as_text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Box::<RawValue>::deserialize(from).map(|json| json.get().to_owned())
}

async fn act(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    Id(id): Id,
    action: Result<Json<Action>, JsonRejection>,
) -> Result<StatusCode, Problem> {
    let Json(Action { seen, reason, step, value, status, content_type, body }) = action?;
    Arguments { seen, reason, step, value, status: status.to_string(), content_type, body }
        .carry_out(&idempotency, &visit.access, id, verb)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The value of a saga or a step goes out as it was recorded, which a `Value` could not promise.
#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    summary: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    steps: Vec<Step>,
    interventions: Value,
}

#[derive(Default, Serialize)]
struct Step {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    at_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    is_resolved: bool,
}

impl Details {
    fn of(id: RecordId, found: Found) -> Self {
        let interventions = found.interventions().iter().map(intervention).collect();
        match found {
            Found::Unfinished(unfinished) => {
                let summary = summary(&unfinished.summary, &unfinished.steps);
                let raw = |json: Option<String>| RawValue::from_string(json?).ok();
                let steps = unfinished.steps.into_iter().map(|step| Step {
                    name: step.name,
                    at_ms: Some(millis(step.at)),
                    value: raw(step.json),
                    is_resolved: step.is_resolved,
                });
                Self {
                    summary,
                    value: raw(unfinished.value),
                    steps: steps.collect(),
                    interventions,
                }
            }
            Found::Key(key) => {
                let status = match key.state {
                    KeyState::Done(status) | KeyState::NotStored(status) => Some(status.as_u16()),
                    _ => None,
                };
                let summary = json!({
                    "id": id,
                    "state": state(key.state),
                    "status": status,
                    "ending": key.ending.map(ending),
                    "cause": key.cause.map(cause),
                    "expires_in_ms": millis(key.expires_in),
                });
                let steps = key.steps.into_iter().map(|name| Step { name, ..Step::default() });
                Self { summary, value: None, steps: steps.collect(), interventions }
            }
        }
    }
}

/// A list does not read the steps, so it never offers `withdraw`.
fn summary(operation: &Summary, steps: &[RecordedStep]) -> Value {
    let verbs = Verb::offered(operation, steps).into_iter();
    json!({
        "id": operation.id,
        "route": operation.route,
        "state": state(operation.state),
        "stage": operation.stage.as_str(),
        "resumes_as": operation.resumes_as.as_str(),
        "labels": operation.labels,
        "began_at": time(operation.began_at),
        "age_ms": millis(operation.age),
        "deadline_ms": millis(operation.deadline),
        "next_try_in_ms": operation.next_try_in.map(millis),
        "recoveries": operation.recoveries,
        "last_failure": operation.last_failure.as_ref().map(|failure| json!({
            "step": failure.step,
            "status": failure.status.map(|status| status.as_u16()),
            "at_ms": millis(failure.at),
            "message": failure.message,
        })),
        "cause": operation.cause.map(cause),
        "has_call_in_doubt": operation.has_call_in_doubt,
        "is_answered": operation.is_answered,
        "has_saga": operation.has_saga,
        "verbs": verbs.map(Verb::name).collect::<Value>(),
        "seen": operation.seen.to_string(),
    })
}

fn intervention(it: &Intervention) -> Value {
    json!({ "operator": it.operator, "at": time(it.at), "verb": it.verb, "reason": it.reason })
}

fn state(state: KeyState) -> &'static str {
    match state {
        KeyState::Running => "running",
        KeyState::Released => "released",
        KeyState::Crashed => "crashed",
        KeyState::Undoing => "undoing",
        KeyState::Continuing => "continuing",
        KeyState::Parked => "parked",
        KeyState::Done(_) => "done",
        KeyState::NotStored(_) => "not_stored",
        KeyState::Sealed => "sealed",
        _ => "unknown",
    }
}

fn ending(ending: Ending) -> &'static str {
    match ending {
        Ending::Finished => "finished",
        Ending::Undone => "undone",
        Ending::Closed => "closed",
        _ => "unknown",
    }
}

fn cause(cause: Cause) -> &'static str {
    match cause {
        Cause::Refused => "refused",
        Cause::Deadline => "deadline",
        Cause::Operator => "operator",
        Cause::Failure => "failure",
        Cause::LostKey => "lost_key",
        _ => "unknown",
    }
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
