//! Pieces that several pages share.

use std::time::{Duration, SystemTime};

use idem_runtime::operations::{LastFailure, Summary};
use maud::{Markup, Render, html};

use super::wording::{self, Tone};
use crate::{guard::Visit, links::Links, lookup::Search, verb::Verb};

pub(super) fn badge(operation: &Summary) -> Markup {
    named_badge(wording::standing(operation.ending, operation.state))
}

pub(super) fn named_badge((name, tone): (&str, Tone)) -> Markup {
    html! { span.badge.(tone.class()) { (name) } }
}

pub(super) fn notice(tone: Tone, title: &str, content: impl Render) -> Markup {
    let role = if let Tone::Bad = tone { "alert" } else { "status" };
    html! { div.notice.(tone.class()) role=(role) { strong { (title) } div { (content) } } }
}

pub(super) fn time(time: SystemTime) -> Markup {
    let exact = humantime::format_rfc3339_seconds(time).to_string();
    html! { time datetime=(exact) { (exact.replace('T', " ").replace('Z', " UTC")) } }
}

/// The time at which the operation had or will have this `age`, and how far off that is.
pub(super) fn moment(operation: &Summary, age: Duration) -> Markup {
    html! {
        @match age.checked_sub(operation.age).filter(|left| !left.is_zero()) {
            Some(left) => { "In " (wording::duration(left)) }
            None => { (wording::duration(operation.age - age)) " ago" }
        }
        ", at " (time(operation.began_at + age))
    }
}

/// Its labels, or else its subject, or else its id.
pub(super) fn name(operation: &Summary) -> String {
    let labels: Vec<_> =
        operation.labels.iter().map(|(name, value)| format!("{name} {value}")).collect();
    if labels.is_empty() {
        operation.subject.clone().unwrap_or_else(|| format!("Operation {}", operation.id))
    } else {
        labels.join(" · ")
    }
}

pub(super) fn failure(operation: &Summary, failure: &LastFailure) -> Markup {
    html! {
        @match &failure.step {
            Some(step) => { code { (step) } " " }
            None => "A try ",
        }
        @match failure.status {
            // Idem gives every failure of a saga the same status, which would read as the provider's.
            Some(_) if operation.has_saga => "failed",
            Some(status) => { "failed with " (wording::status(status)) }
            None => "crashed",
        }
    }
}

/// On a narrow screen each row becomes a card, whose cells take their headings from `data-name`.
pub(super) fn table(links: &Links, operations: &[Summary]) -> Markup {
    html! {
        table.operations {
            thead {
                tr {
                    @for heading in ["Operation", "State", "Last failure", "Age", "Next try"] {
                        th scope="col" { (heading) }
                    }
                }
            }
            tbody {
                @for operation in operations {
                    tr {
                        th scope="row" {
                            a href=(links.of(operation)) { (name(operation)) }
                            small { code { (operation.route) } }
                        }
                        td data-name="State" {
                            div {
                                (badge(operation))
                                @if let Some(at) = operation.ended_at {
                                    small.tight { (wording::duration(operation.age.saturating_sub(at))) " ago" }
                                }
                            }
                        }
                        td data-name="Last failure" {
                            div {
                                @if let Some(last) = &operation.last_failure {
                                    (failure(operation, last))
                                    @if let Some(message) = &last.message { small.brief { (message) } }
                                } @else { span.muted { "None" } }
                                @if operation.has_stale_call { small { "Its call may have taken effect." } }
                                @if let Some(cause) = operation.cause {
                                    small { "First cause: " (wording::cause(cause)) }
                                }
                            }
                        }
                        td.tight data-name="Age" { (wording::duration(operation.age)) }
                        td.tight data-name="Next try" {
                            @match operation.next_try_in {
                                Some(wait) => (wording::soon(wait)),
                                None => span.muted { "None" },
                            }
                        }
                    }
                }
            }
        }
    }
}

pub(super) fn search_field(text: &str) -> Markup {
    html! {
        label.grow {
            span { "Subject, label or id" }
            input type="search" name="q" value=(text) spellcheck="false"
                placeholder="An order number, or an id from the log";
        }
    }
}

pub(super) fn reason_field(visit: &Visit, typed: &str) -> Markup {
    html! {
        label {
            span { "Reason" }
            input name="reason" value=(typed) required pattern=r".*\S.*" maxlength="2000" autocomplete="off";
            small { "It goes on record with your name, " (visit.access.name) ", and the time." }
        }
    }
}

/// Leads to the forms for all of a list, of which `some` are at hand.
pub(super) fn verbs_for_all(visit: &Visit, search: &Search, some: &[Summary]) -> Markup {
    let applies = |verb: &Verb| {
        visit.access.acts && some.iter().any(|it| Verb::offered(it, &[]).contains(verb))
    };
    html! {
        div.buttons {
            @for verb in [Verb::Resume, Verb::Undo].into_iter().filter(applies) {
                a.button href=(visit.links.many(verb, search)) { (wording::verb(verb)) " all" }
            }
        }
    }
}
