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
    Idempotency, Inspection, KeyState, Operation,
    operations::{Cause, Ending, Event, Intervention, LastFailure, RecordedStep, Summary},
    store::RecordId,
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    guard::Visit,
    lookup::{Found, Id, KeyUse, Search},
    many::Plan,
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
        .route("/api/operations/{idem_id}/next_step", get(next_step))
        .route("/api/many/{idem_verb}", post(act_on_many))
}

async fn overview(State(idempotency): State<Idempotency>) -> Result<Json<Value>, Problem> {
    let (readiness, overview, groups) =
        tokio::join!(idempotency.check_ready(), idempotency.overview(), idempotency.groups());
    let (overview, groups) = (overview?, groups?);
    let counts = overview.counts.iter();
    let counts = counts
        .map(|it| json!({ "route": it.route, "stage": it.stage.as_str(), "count": it.count }));
    Ok(Json(json!({
        "is_ready": readiness.is_ok(),
        "store_error": readiness.err().map(|error| error.to_string()),
        "counts": counts.collect::<Value>(),
        "groups": groups.groups.iter().map(|it| json!({
            "id": it.id.to_string(),
            "count": it.count,
            "parked": it.parked,
            "stale_calls": it.stale_calls,
            "example": summary(&it.example, &[]),
        })).collect::<Value>(),
        "has_all_groups": groups.is_complete,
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

#[derive(Deserialize)]
struct Which {
    seen: Option<String>,
}

async fn operation(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    Id(id): Id,
    which: Result<Query<Which>, QueryRejection>,
) -> Result<Json<Details>, Problem> {
    let seen = which?.0.seen;
    let found = Found::load_as_seen(&idempotency, &visit.access, id, seen.as_deref()).await?;
    Ok(Json(Details::of(id, found)))
}

async fn next_step(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    Id(id): Id,
) -> Result<Json<Value>, Problem> {
    visit.access.check_acts()?;
    let operation = idempotency.examine(&Operation::with_id(id)).await?;
    let operation =
        operation.ok_or_else(|| Problem::not_found("No unfinished operation has this id."))?;
    let step = idempotency.next_step(operation.summary.seen).await?;
    Ok(Json(json!(
        step.map(|it| json!({ "name": it.name, "type": it.type_name, "shape": it.shape }))
    )))
}

async fn find(
    idempotency: State<Idempotency>,
    visit: Extension<Visit>,
    key: Result<Json<KeyUse>, JsonRejection>,
) -> Result<Json<Details>, Problem> {
    let id = key?.find(&idempotency).await?;
    Ok(Json(Details::of(id, Found::load(&idempotency, &visit.access, id).await?)))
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ActionOnMany {
    seen: Vec<String>,
    reason: String,
    #[serde(default)]
    include_stale_calls: bool,
}

async fn act_on_many(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    action: Result<Json<ActionOnMany>, JsonRejection>,
) -> Result<Json<Value>, Problem> {
    let Json(ActionOnMany { seen, reason, include_stale_calls: includes_stale_calls }) = action?;
    let plan = Plan { verb, operator: visit.access.name, reason, includes_stale_calls, seen };
    let outcomes = plan.carry_out(&idempotency, &plan.seen).await?;
    let done = outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).count();
    let skipped = outcomes.into_iter().filter_map(|(seen, outcome)| {
        let Problem { code, detail, .. } = outcome.err()?.into();
        Some(json!({ "id": seen.id(), "error": code, "detail": detail }))
    });
    Ok(Json(json!({ "done": done, "skipped": skipped.collect::<Value>() })))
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
        let interventions = found.interventions().into_iter().map(intervention).collect();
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
            Found::Ended(history, key) => {
                let mut summary = summary(&history.summary, &[]);
                key.iter().for_each(|key| add_key(&mut summary, key));
                let steps = history.events.into_iter().filter_map(|event| match event {
                    Event::Step { name, at, .. } => {
                        Some(Step { name, at_ms: Some(millis(at)), ..Step::default() })
                    }
                    _ => None,
                });
                Self { summary, value: None, steps: steps.collect(), interventions }
            }
            Found::Key(key) => {
                let mut summary = json!({
                    "id": id,
                    "ending": key.ending.map(Ending::as_str),
                    "cause": key.cause.map(cause),
                });
                add_key(&mut summary, &key);
                let steps = key.steps.into_iter().map(|name| Step { name, ..Step::default() });
                Self { summary, value: None, steps: steps.collect(), interventions }
            }
        }
    }
}

fn add_key(summary: &mut Value, key: &Inspection) {
    summary["state"] = state(key.state).into();
    summary["status"] = match key.state {
        KeyState::Done(status) | KeyState::NotStored(status) => status.as_u16().into(),
        _ => Value::Null,
    };
    summary["expires_in_ms"] = millis(key.expires_in).into();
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
        "subject": operation.subject,
        "traceparent": operation.traceparent,
        "began_at": time(operation.began_at),
        "age_ms": millis(operation.age),
        "deadline_ms": millis(operation.deadline),
        "next_try_in_ms": operation.next_try_in.map(millis),
        "recoveries": operation.recoveries,
        "last_failure": operation.last_failure.as_ref().map(failure),
        "failure_before_undo": operation.failure_before_undo.as_ref().map(failure),
        "group": operation.group.map(|group| group.to_string()),
        "wait": operation.wait.as_ref().map(|wait| json!({
            "step": wait.step,
            "since_ms": millis(wait.since),
            "asked_at_ms": millis(wait.asked_at),
            "gives_up_at_ms": millis(wait.gives_up_at),
        })),
        "ending": operation.ending.map(Ending::as_str),
        "ended_at_ms": operation.ended_at.map(millis),
        "cause": operation.cause.map(cause),
        "has_call_in_doubt": operation.has_call_in_doubt,
        "has_stale_call": operation.has_stale_call,
        "is_undo_requested": operation.is_undo_requested,
        "is_answered": operation.is_answered,
        "has_saga": operation.has_saga,
        "verbs": verbs.map(Verb::name).collect::<Value>(),
        "seen": operation.seen.to_string(),
    })
}

fn failure(it: &LastFailure) -> Value {
    json!({
        "step": it.step,
        "status": it.status.map(|status| status.as_u16()),
        "at_ms": millis(it.at),
        "message": it.message,
    })
}

fn intervention(it: &Intervention) -> Value {
    json!({
        "operator": it.operator,
        "at": time(it.at),
        "at_ms": millis(it.age),
        "verb": it.verb,
        "reason": it.reason,
    })
}

fn state(state: KeyState) -> &'static str {
    match state {
        KeyState::Running => "running",
        KeyState::Released => "released",
        KeyState::Crashed => "crashed",
        KeyState::Undoing => "undoing",
        KeyState::Continuing => "continuing",
        KeyState::Waiting => "waiting",
        KeyState::Ended => "ended",
        KeyState::Parked => "parked",
        KeyState::Done(_) => "done",
        KeyState::NotStored(_) => "not_stored",
        KeyState::Sealed => "sealed",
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
        Cause::WaitLimit => "wait_limit",
        Cause::Cancelled => "cancelled",
        _ => "unknown",
    }
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
