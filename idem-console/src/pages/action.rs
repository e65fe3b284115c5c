//! A verb's form, which says what the verb will do and asks for a reason.

use std::time::Duration;

use axum::{
    Extension, Form,
    extract::{
        Query, State,
        rejection::{FormRejection, QueryRejection},
    },
    response::{Html, IntoResponse, Redirect, Response},
};
use idem_runtime::{
    Idempotency, KeyState, Operation, Unfinished,
    operations::{NextStep, Stage, Summary},
    store::RecordId,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    layout::{Page, Section},
    operation::Arrival,
    parts::{self, notice},
    timeline,
    wording::{self, Tone},
};
use crate::{
    guard::Visit,
    lookup::{Found, Id},
    problem::Problem,
    verb::{Arguments, JSON, Verb},
};

/// After a verb, its page waits this often, and this long, for the try that follows.
const LOOKS: u32 = 25;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
pub(super) struct Shown {
    /// How many interventions the operation had when the form was made.
    interventions: Option<usize>,
}

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    Id(id): Id,
) -> Result<Response, Problem> {
    Ok(match Found::load(&idempotency, &visit.access, id).await? {
        Found::Unfinished(operation)
            if Verb::offered(&operation.summary, &operation.steps).contains(&verb) =>
        {
            let next = next_step(&idempotency, verb, &operation.summary).await?;
            let step = next.as_ref().map(|it| it.name.as_str());
            let step = step.or(step_in_doubt(&operation)).or(resolved_step(&operation));
            let typed = Arguments { step: step.unwrap_or_default().into(), ..Arguments::default() };
            page(&visit, verb, &operation, next, &typed, None).into_response()
        }
        _ => Redirect::to(&visit.links.operation(id)).into_response(),
    })
}

pub(super) async fn submit(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    Id(id): Id,
    shown: Result<Query<Shown>, QueryRejection>,
    typed: Result<Form<Arguments>, FormRejection>,
) -> Result<Response, Problem> {
    let (Query(shown), Form(typed)) = (shown?, typed?);
    let Err(problem) = typed.carry_out(&idempotency, &visit.access, id, verb).await else {
        if matches!(verb, Verb::Resume | Verb::Undo) {
            wait_for_try(&idempotency, id).await;
        }
        return Ok(back(&visit, id, Arrival::Acted));
    };
    let is_repeat = |found: &Found| {
        let next = shown.interventions.and_then(|count| found.interventions().get(count).copied());
        next.is_some_and(|it| {
            it.operator == visit.access.name.trim()
                && it.verb.split(' ').next() == Some(verb.name())
                && it.reason == typed.reason.trim()
        })
    };
    match Found::load(&idempotency, &visit.access, id).await {
        Ok(found) if problem.is_conflict() && is_repeat(&found) => {
            Ok(back(&visit, id, Arrival::Repeated))
        }
        Ok(Found::Unfinished(operation)) => {
            let next = next_step(&idempotency, verb, &operation.summary).await?;
            let page = page(&visit, verb, &operation, next, &typed, Some(&problem));
            Ok((problem.status, page).into_response())
        }
        Ok(_) if problem.is_conflict() => Ok(back(&visit, id, Arrival::TooLate)),
        _ => Err(problem),
    }
}

/// Only the forms that name the step have a dry run made.
async fn next_step(
    idempotency: &Idempotency,
    verb: Verb,
    operation: &Summary,
) -> Result<Option<NextStep>, Problem> {
    let is_named = verb == Verb::Resolve || verb == Verb::Resume && operation.has_stale_call;
    Ok(if is_named { idempotency.next_step(operation.seen).await? } else { None })
}

/// Waits a little, so that the next page most often shows what the verb has come to.
async fn wait_for_try(idempotency: &Idempotency, id: RecordId) {
    for _ in 0..LOOKS {
        let Ok(Some(it)) = idempotency.examine(&Operation::with_id(id)).await else { return };
        let is_due =
            it.summary.recoveries == 0 && it.summary.next_try_in.is_some_and(|wait| wait < PAUSE);
        if it.summary.state != KeyState::Running && !is_due {
            return;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

fn back(visit: &Visit, id: RecordId, arrival: Arrival) -> Response {
    Redirect::to(&(visit.links.operation(id) + arrival.query())).into_response()
}

/// The step that failed last, unless it has a value by now.
fn step_in_doubt(operation: &Unfinished) -> Option<&str> {
    let failed = operation.summary.last_failure.as_ref()?.step.as_deref()?;
    operation.steps.iter().all(|step| step.name != failed).then_some(failed)
}

fn resolved_step(operation: &Unfinished) -> Option<&str> {
    operation.steps.iter().rfind(|step| step.is_resolved).map(|step| step.name.as_str())
}

/// The timeline stands beside the form, so the operator sees the state that the form acts on.
fn page(
    visit: &Visit,
    verb: Verb,
    operation: &Unfinished,
    next: Option<NextStep>,
    typed: &Arguments,
    problem: Option<&Problem>,
) -> Html<String> {
    let summary = &operation.summary;
    let (links, id) = (&visit.links, summary.id);
    let (heading, button) = match verb {
        Verb::Resume if summary.stage == Stage::Waiting => ("Ask now for", "Ask now"),
        Verb::Resume => ("Resume", "Resume now"),
        Verb::Undo => ("Undo", "Undo it"),
        Verb::Resolve => ("Resolve a step of", "Record the value"),
        Verb::Withdraw => ("Withdraw a value of", "Withdraw it"),
        Verb::Close => ("Close", "Close it for good"),
    };
    let title = format!("{heading} {}", parts::name(summary));
    let target =
        format!("{}?interventions={}", links.verb(id, verb), operation.interventions.len());
    let content = html! {
        div.heading { h1 { (title) } (parts::badge(summary)) }
        p.lead { (wording::situation(summary)) }
        @if let Some(problem) = problem {
            (notice(Tone::Bad, problem.title, &problem.detail))
        } @else if summary.state == KeyState::Running {
            (notice(Tone::Warning, "It is running", match verb {
                Verb::Undo => "The step that is running may still take effect. No further one goes forward.",
                _ => "Until this try has stopped, it can only be undone.",
            }))
        }
        div.columns.even {
            form.card.fields method="post" action=(target) {
                input type="hidden" name="seen" value=(summary.seen);
                @match verb {
                    Verb::Resume => (resume(visit, operation, next.as_ref())),
                    Verb::Undo => (undo(&operation.summary)),
                    Verb::Resolve => (resolve(&operation.summary, next.as_ref(), typed)),
                    Verb::Withdraw => (withdraw(operation, typed)),
                    Verb::Close => (close(&operation.summary, typed)),
                }
                (parts::reason_field(visit, &typed.reason))
                div.buttons {
                    button.primary.danger[matches!(verb, Verb::Undo | Verb::Close)] { (button) }
                    a.button href=(links.operation(id)) { "Cancel" }
                }
            }
            (timeline::of_unfinished(visit, operation))
        }
    };
    Page::new(&title, Section::Operations).render(visit, content)
}

fn resume(visit: &Visit, operation: &Unfinished, next: Option<&NextStep>) -> Markup {
    let summary = &operation.summary;
    let is_late = summary.age >= summary.deadline;
    let warning = html! {
        p {
            "The provider may have forgotten this operation's key by now. If "
            @match next.map(|it| it.name.as_str()).or(step_in_doubt(operation)) {
                Some(step) => code { (step) },
                None => "a step with no value",
            }
            " took effect after all, running it again would repeat that. "
            "Check the provider's records."
        }
        a href=(visit.links.verb(summary.id, Verb::Resolve)) { "It took effect: resolve the step first" }
    };
    html! {
        p {
            @match summary.resumes_as {
                _ if summary.stage == Stage::Waiting => "Its saga checks now, and waits on if nothing has happened.",
                Stage::Forward if !summary.has_saga => "It is no saga, so nothing runs until its client retries.",
                _ if !summary.has_saga => "It is no saga, so nothing runs until one takes its route over.",
                Stage::Undoing => "Its saga goes on with the undo.",
                Stage::Continuing => "Its saga goes on now with the work after the answer.",
                _ => "Its saga goes on now.",
            }
            " Steps that have a value are skipped, and the others run."
            @if is_late { " The operation gets a new deadline." }
        }
        @if let Some((given, failed)) = resolved_step(operation).zip(step_in_doubt(operation)) {
            (notice(Tone::Warning, "The step that failed still has no value", html! {
                code { (given) } " was given a value, but " code { (failed) } " has none. If that is "
                "a slip of the name, no step can start until you withdraw the value. "
                a href=(visit.links.verb(summary.id, Verb::Withdraw)) { "Withdraw the value" }
            }))
        }
        @if summary.has_stale_call {
            (notice(Tone::Warning, "Its deadline has passed", warning))
        }
    }
}

fn undo(operation: &Summary) -> Markup {
    html! {
        p {
            "Its saga reverses what has been done, as with a refund. "
            @if operation.has_call_in_doubt { "It first waits for the call that has no value to settle. " }
            b { "The operation can never go forward again." }
            " A later retry gets 410."
        }
        @if operation.is_answered {
            (notice(Tone::Warning, "Its client has been told that it succeeded", "Nothing tells them of the undo unless they retry, or the saga's undo does."))
        }
    }
}

fn resolve(operation: &Summary, next: Option<&NextStep>, typed: &Arguments) -> Markup {
    html! {
        p {
            "The step gets this value and " b { "does not run" } ". Do this only if its effect has "
            "taken place, as when the provider's dashboard shows the charge. "
            @if operation.next_try_in.is_some() { "The operation goes on at its next try." }
            @else { "Then resume the operation, since no try is due." }
        }
        @if next.is_none() {
            (notice(Tone::Warning, "The name and the value may go unchecked", html! {
                @if operation.has_saga { "A dry run of its saga on this instance came to no step without a value. " }
                @else { "It is no saga, so only its client's retry can tell which step is next. " }
                "No other step starts until the code has read your value, and until then you can withdraw it."
            }))
        }
        label {
            span { "Step" }
            input name="step" value=(typed.step) required autocomplete="off" spellcheck="false";
            small {
                @match next {
                    Some(next) => { "The operation stands at " code { (next.name) } "." }
                    None => "Its name, exactly as the code has it.",
                }
            }
        }
        label {
            span { "Value" }
            textarea name="value" rows="3" required spellcheck="false" { (typed.value) }
            small {
                "What the step would have returned, as JSON. A text needs its quotes."
                @if let Some(next) = next {
                    " It is checked against this shape: " code.shape title=(next.type_name) { (next.shape) }
                }
            }
        }
    }
}

fn withdraw(operation: &Unfinished, typed: &Arguments) -> Markup {
    html! {
        p {
            "The step loses the value that it was given, and " b { "can run again" } ". If its "
            "effect has taken place, resolve it with the right value instead."
        }
        label {
            span { "Step" }
            select name="step" {
                @for step in operation.steps.iter().filter(|step| step.is_resolved) {
                    option value=(step.name) selected[step.name == typed.step] { (step.name) }
                }
            }
        }
    }
}

fn close(operation: &Summary, typed: &Arguments) -> Markup {
    html! {
        p {
            "The operation ends now. " b { "No step runs and nothing is undone" } ", so settle it by "
            "hand first. Its values are dropped, and a late retry gets this response"
            @if operation.is_answered { ", in place of the one that its client has had" } "."
        }
        label {
            span { "Status" }
            input name="status" value=(typed.status) type="number" min="200" max="599" required;
            small { "Such as 200 if you have finished the work, or 410 if you have reversed it." }
        }
        label {
            span { "Body" }
            textarea name="body" rows="3" spellcheck="false" { (typed.body) }
            small {
                @if operation.route.starts_with("once ") {
                    "With a 2xx status, the value that a later call gets, as JSON."
                } @else { "It may be empty." }
            }
        }
        label {
            span { "Content type" }
            select name="content_type" {
                @for it in [JSON, "text/plain; charset=utf-8"] {
                    option selected[it == typed.content_type] { (it) }
                }
            }
        }
    }
}
