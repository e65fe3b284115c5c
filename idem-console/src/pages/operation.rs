//! One operation: where it stands, its timeline, and the verbs that apply.

use axum::{
    Extension,
    extract::{Query, State, rejection::QueryRejection},
    response::Html,
};
use idem_runtime::{Idempotency, Inspection, KeyState, Unfinished, store::RecordId};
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

#[derive(Deserialize)]
pub(super) struct Parameters {
    after: Option<Arrival>,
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
        let own = found.interventions().last().filter(|it| it.operator == visit.access.name);
        match (self, own) {
            (Self::TooLate, _) if matches!(found, Found::Key(_)) => {
                notice(Tone::Warning, "Nothing was done", "The operation had ended by then.")
            }
            (Self::Acted, Some(own)) => {
                notice(Tone::Good, &format!("Your request to {} is on record", own.verb), "")
            }
            (Self::Repeated, Some(own)) => notice(
                Tone::Good,
                &format!("Your first request to {} is on record", own.verb),
                "The form was sent again, and that changed nothing.",
            ),
            _ => html! {},
        }
    }
}

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    Id(id): Id,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Result<Html<String>, Problem> {
    let arrival = parameters.ok().and_then(|parameters| parameters.after);
    let found = Found::load(&idempotency, &visit.access, id).await?;
    let notice = arrival.map(|arrival| arrival.notice(&visit, &found)).unwrap_or_default();
    Ok(match &found {
        Found::Unfinished(operation) => {
            let is_moving = operation.state == KeyState::Running
                || operation.next_try_in.is_some_and(|wait| wait.as_secs() == 0);
            let (title, reloads) = (parts::name(operation), arrival.is_some() && is_moving);
            Page { reloads, ..Page::new(&title, Section::Operations) }
                .render(&visit, unfinished(&visit, operation, notice))
        }
        Found::Key(inspection) => {
            let title = format!("Operation {:.8}", id.to_string());
            Page::new(&title, Section::Operations)
                .render(&visit, key(&visit, id, &title, inspection, notice))
        }
    })
}

fn unfinished(visit: &Visit, operation: &Unfinished, notice: Markup) -> Markup {
    html! {
        (notice)
        div.heading { h1 { (parts::name(operation)) } (parts::badge(operation.state)) }
        p.lead { (wording::situation(operation)) }
        div.columns {
            div { (timeline::of_unfinished(visit, operation)) (facts(visit, operation)) }
            section.card { header { h2 { "Actions" } } (verbs(visit, operation)) }
        }
    }
}

fn verbs(visit: &Visit, operation: &Unfinished) -> Markup {
    if !visit.access.acts {
        return html! { p.padded.muted { "You may read this operation, but not act on it." } };
    }
    let is_resolved = operation.steps.iter().any(|step| step.is_resolved);
    html! {
        ul.verbs {
            @for verb in Verb::offered(operation, &operation.steps) {
                @let (name, when) = match verb {
                    Verb::Resume if is_resolved => ("Resume", "Go on now, with the value that was given."),
                    Verb::Resume => ("Resume", "The cause is fixed, so try again now."),
                    Verb::Resolve => ("Resolve", "A step did take effect, and you know its result."),
                    Verb::Withdraw => ("Withdraw", "A value was given by mistake, so take it back."),
                    Verb::Undo => ("Undo", "Give up, and have its saga reverse what was done."),
                    Verb::Close => ("Close", "You have settled it by hand, so run nothing more."),
                };
                li { a.button href=(visit.links.verb(operation.id, verb)) { (name) } span { (when) } }
            }
        }
    }
}

fn facts(visit: &Visit, operation: &Unfinished) -> Markup {
    html! {
        section.card {
            header { h2 { "Details" } a href=(visit.links.json(operation.id)) { "JSON" } }
            dl {
                dt { "Route" } dd { code { (operation.route) } }
                dt { "Id" } dd { code { (operation.id) } }
                @if let Some(cause) = operation.cause {
                    dt { "First cause" } dd { (wording::cause(cause)) }
                }
                @if let Some(last) = &operation.last_failure {
                    dt { "Last failure" } dd { (parts::failure(operation, last)) }
                }
                dt { "Age" } dd { (wording::duration(operation.age)) }
                dt { "Deadline" }
                dd {
                    @match operation.deadline.checked_sub(operation.age).filter(|left| !left.is_zero()) {
                        Some(left) => { "In " (wording::duration(left)) }
                        None => { "Passed " (wording::duration(operation.age - operation.deadline)) " ago" }
                    }
                }
                dt { "Next try" }
                dd { (operation.next_try_in.map_or_else(|| "None".into(), wording::soon)) }
                dt { "Automatic tries" } dd { (operation.recoveries) }
                dt { "Response" }
                dd { @if operation.is_answered { "Stored for retries" } @else { "None for retries yet" } }
            }
        }
    }
}

fn key(visit: &Visit, id: RecordId, title: &str, key: &Inspection, notice: Markup) -> Markup {
    html! {
        (notice)
        div.heading { h1 { (title) } (parts::named_badge(wording::ending(key))) }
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
