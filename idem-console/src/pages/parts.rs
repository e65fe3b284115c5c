//! Pieces that several pages share.

use std::time::SystemTime;

use idem_runtime::{
    KeyState,
    operations::{LastFailure, Summary},
};
use maud::{Markup, Render, html};

use super::wording::{self, Tone};
use crate::links::Links;

pub(super) fn badge(state: KeyState) -> Markup {
    named_badge(wording::state(state))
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

/// Its labels, or else the start of its id.
pub(super) fn name(operation: &Summary) -> String {
    let labels: Vec<_> =
        operation.labels.iter().map(|(name, value)| format!("{name} {value}")).collect();
    if labels.is_empty() {
        format!("Operation {:.8}", operation.id.to_string())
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
                            a href=(links.operation(operation.id)) { (name(operation)) }
                            small { code { (operation.route) } }
                        }
                        td data-name="State" { (badge(operation.state)) }
                        td data-name="Last failure" {
                            div {
                                @if let Some(last) = &operation.last_failure {
                                    (failure(operation, last))
                                    @if let Some(message) = &last.message { small.brief { (message) } }
                                } @else { span.muted { "None" } }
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
            span { "Label or id" }
            input type="search" name="q" value=(text) spellcheck="false"
                placeholder="An order number, or an id from the log";
        }
    }
}
