//! One operation: where it stands, its timeline, and the verbs that apply.

use std::time::SystemTime;

use axum::{
    Extension,
    extract::{Query, State, rejection::QueryRejection},
    response::Html,
};
use idem_runtime::{
    Idempotency, Inspection, Unfinished,
    operations::{History, Intervention, LastFailure, Stage, Summary},
    store::RecordId,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    layout::{Page, Section},
    parts::{self, notice},
    timeline,
    wording::{self, Tone},
};
use crate::{
    guard::Visit,
    lookup::{Found, Id},
    problem::Problem,
    verb::Verb,
};

/// What the operator has just done, if they come from a form.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Arrival {
    Acted,
    Repeated,
    TooLate,
}

#[derive(Default, Deserialize)]
pub(super) struct Parameters {
    after: Option<Arrival>,
    seen: Option<String>,
}

impl Arrival {
    pub(super) fn query(self) -> &'static str {
        match self {
            Self::Acted => "?after=acted",
            Self::Repeated => "?after=repeated",
            Self::TooLate => "?after=too_late",
        }
    }

    /// Anyone can write a link, so what this says of an action comes from the operation's record.
    fn notice(self, visit: &Visit, found: &Found) -> Markup {
        let own = found.interventions().pop().filter(|it| it.operator == visit.access.name);
        match (self, own) {
            (Self::TooLate, _) if !matches!(found, Found::Unfinished(_)) => {
                notice(Tone::Warning, "Nothing was done", "The operation had ended by then.")
            }
            (_, Some(own)) if matches!(found, Found::Unfinished(it) if has_failed_since(&it.summary, own)) => {
                notice(Tone::Bad, &format!("It has failed since your request to {}", own.verb), "")
            }
            (Self::Acted, Some(own)) => {
                notice(Tone::Neutral, &format!("Your request to {} is on record", own.verb), "")
            }
            (Self::Repeated, Some(own)) => notice(
                Tone::Neutral,
                &format!("Your first request to {} is on record", own.verb),
                "The form was sent again, and that changed nothing.",
            ),
            _ => html! {},
        }
    }
}

fn has_failed_since(operation: &Summary, verb: &Intervention) -> bool {
    let is_parked_again = verb.verb == "resume" && operation.stage == Stage::Parked;
    // Times are whole milliseconds, and the try that a verb sets off can fail within the same one. A crash
    // of that age is an earlier one, which the verb's own read has found.
    let is_later = |it: &LastFailure| it.at > verb.age || it.at == verb.age && it.status.is_some();
    is_parked_again || operation.last_failure.as_ref().is_some_and(is_later)
}

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    Id(id): Id,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Result<Html<String>, Problem> {
    let Parameters { after, seen } = parameters.map(|it| it.0).unwrap_or_default();
    let found = Found::load_as_seen(&idempotency, &visit.access, id, seen.as_deref()).await?;
    let (title, content) = match &found {
        Found::Unfinished(it) => (parts::name(&it.summary), unfinished(&visit, it)),
        Found::Ended(it, key) => (parts::name(&it.summary), ended(&visit, it, key.as_ref())),
        Found::Key(it) => (format!("Operation {id}"), key(&visit, id, it)),
    };
    let content =
        html! { @if let Some(after) = after { (after.notice(&visit, &found)) } (content) };
    Ok(Page::new(&title, Section::Operations).render(&visit, content))
}

/// A page that loaded itself again would take the keyboard's focus, so this one says how old it is.
fn unfinished(visit: &Visit, operation: &Unfinished) -> Markup {
    let summary = &operation.summary;
    html! {
        div.heading {
            h1 { (parts::name(summary)) } (parts::badge(summary))
            p.age {
                span.old { "This may be out of date. " }
                "As of " (parts::time(SystemTime::now())) " "
                a href=(visit.links.operation(summary.id)) { "Refresh" }
            }
        }
        p.lead { (wording::situation(summary)) }
        div.columns {
            div { (timeline::of_unfinished(visit, operation)) (facts(visit, summary, progress(summary))) }
            section.card { header { h2 { "Actions" } } (verbs(visit, operation)) }
        }
    }
}

fn ended(visit: &Visit, history: &History, key: Option<&Inspection>) -> Markup {
    let operation = &history.summary;
    let rows = html! {
        @if let Some(at) = operation.ended_at { dt { "Ended" } dd { (parts::moment(operation, at)) } }
        @if let Some(key) = key { dt { "Key expires" } dd { (wording::soon(key.expires_in)) } }
    };
    html! {
        div.heading { h1 { (parts::name(operation)) } (parts::badge(operation)) }
        p.lead {
            @match key {
                Some(key) => { (wording::outcome(key)) }
                None => { (wording::ended(operation.ending)) " Its key no longer has its response." }
            }
        }
        (timeline::of_history(history))
        (facts(visit, operation, rows))
    }
}

fn verbs(visit: &Visit, operation: &Unfinished) -> Markup {
    if !visit.access.acts {
        return html! { p.padded.muted { "You may read this operation, but not act on it." } };
    }
    let is_resolved = operation.steps.iter().any(|step| step.is_resolved);
    html! {
        ul.verbs {
            @for verb in Verb::offered(&operation.summary, &operation.steps) {
                @let (name, when) = match verb {
                    Verb::Resume if operation.summary.stage == Stage::Waiting => ("Ask now", "Do not wait for its next check."),
                    Verb::Resume if is_resolved => ("Resume", "Go on now, with the value that was given."),
                    Verb::Resume => ("Resume", "The cause is fixed, so try again now."),
                    Verb::Resolve => ("Resolve", "A step did take effect, and you know its result."),
                    Verb::Withdraw => ("Withdraw", "A value was given by mistake, so take it back."),
                    Verb::Undo => ("Undo", "Give up, and have its saga reverse what was done."),
                    Verb::Close => ("Close", "You have settled it by hand, so run nothing more."),
                };
                li { a.button href=(visit.links.verb(operation.summary.id, verb)) { (name) } span { (when) } }
            }
        }
    }
}

fn facts(visit: &Visit, operation: &Summary, more: Markup) -> Markup {
    let json = format!("{}?seen={}", visit.links.json(operation.id), operation.seen);
    html! {
        section.card {
            header { h2 { "Details" } a href=(json) { "JSON" } }
            dl {
                dt { "Route" } dd { code { (operation.route) } }
                dt { "Id" } dd { code { (operation.id) } }
                @if let Some(subject) = &operation.subject { dt { "Subject" } dd { code { (subject) } } }
                @if let Some(trace) = &operation.traceparent { dt { "Trace" } dd { code { (trace) } } }
                @if let Some(cause) = operation.cause {
                    dt { "First cause" } dd { (wording::cause(cause)) }
                }
                (more)
            }
        }
    }
}

fn progress(operation: &Summary) -> Markup {
    let before_undo = operation.failure_before_undo.as_ref();
    html! {
        @if let Some(it) = before_undo {
            dt { "Before the undo" } dd { (parts::failure(operation, it)) }
        }
        @if let Some(it) = operation.last_failure.as_ref().filter(|it| Some(*it) != before_undo) {
            dt { "Last failure" } dd { (parts::failure(operation, it)) }
        }
        dt { "Age" } dd { (wording::duration(operation.age)) }
        @if let Some(wait) = &operation.wait {
            dt { "Waits for" } dd { code { (wait.step) } }
            dt { "Last asked" } dd { (parts::moment(operation, wait.asked_at)) }
            dt { "Gives up" } dd { (parts::moment(operation, wait.gives_up_at)) }
        } @else {
            dt { @if operation.stage == Stage::Undoing { "The undo gives up" } @else { "Deadline" } }
            dd { (parts::moment(operation, operation.deadline)) }
        }
        dt { "Next try" }
        dd { (operation.next_try_in.map_or_else(|| "None".into(), wording::soon)) }
        dt { "Automatic tries" } dd { (operation.recoveries) }
        dt { "Response" }
        dd { @if operation.is_answered { "Stored for retries" } @else { "None for retries yet" } }
    }
}

fn key(visit: &Visit, id: RecordId, key: &Inspection) -> Markup {
    html! {
        div.heading { h1 { "Operation " (id) } (parts::named_badge(wording::standing(key.ending, key.state))) }
        p.lead { (wording::outcome(key)) }
        (timeline::of_key(key))
        section.card {
            header { h2 { "Details" } a href=(visit.links.json(id)) { "JSON" } }
            dl {
                dt { "Id" } dd { code { (id) } }
                @if let Some(cause) = key.cause {
                    dt { "First cause" } dd { (wording::cause(cause)) }
                }
                @if !key.expires_in.is_zero() {
                    dt { "Key expires" } dd { (wording::soon(key.expires_in)) }
                }
            }
        }
    }
}
