//! What has happened to an operation, in order.

use std::time::Duration;

use idem_runtime::{
    Inspection, Unfinished,
    operations::{Event, History, Intervention, LastFailure, RecordedStep, Stage, Summary},
};
use maud::{Markup, html};

use super::{
    parts,
    wording::{self, Tone},
};
use crate::guard::Visit;

/// A value may have 4 MiB. The JSON has the rest of it.
const VALUE_BYTES_SHOWN: usize = 2000;

pub(super) fn of_unfinished(visit: &Visit, operation: &Unfinished) -> Markup {
    let summary = &operation.summary;
    let mut events: Vec<(Duration, Markup)> = Vec::new();
    let when = |age| html! { (parts::time(summary.began_at + age)) };
    for it in &operation.interventions {
        // An earlier release noted no age.
        let by_clock = || it.at.duration_since(summary.began_at).unwrap_or_default();
        events.push((if it.age.is_zero() { by_clock() } else { it.age }, intervention(it)));
    }
    for it in &operation.steps {
        events.push((it.at, step(visit, operation, it, when(it.at))));
    }
    events.extend(failures(summary));
    if let Some(wait) = &summary.wait {
        let what = html! { code { (wait.step) } " began to wait" };
        events.push((wait.since, event(Tone::Neutral, what, when(wait.since), html! {})));
    }
    if summary.deadline <= summary.age {
        let passed = html! {
            @if summary.resumes_as == Stage::Undoing { "The undo's deadline passed" }
            @else { "The deadline passed" }
        };
        let passed = event(Tone::Warning, passed, when(summary.deadline), html! {});
        events.push((summary.deadline, passed));
    }
    events.sort_by_key(|(age, _)| *age);
    let (start, saga) = match &operation.value {
        Some(json) => ("The saga started", value(visit, &operation.summary, json)),
        None => ("The first step began", html! {}),
    };
    card(html! {
        (event(Tone::Busy, html! { (start) }, when(Duration::ZERO), saga))
        @for (_, event) in events { (event) }
    })
}

pub(super) fn of_history(History { summary, events, .. }: &History) -> Markup {
    let when = |age| parts::time(summary.began_at + age);
    let (mut all, mut age) = (Vec::new(), Duration::ZERO);
    for it in events {
        let (at, markup) = match it {
            Event::Step { name, at, .. } => (
                *at,
                event(Tone::Good, html! { code { (name) } " was recorded" }, when(*at), html! {}),
            ),
            Event::Intervention(it) => (it.age, intervention(it)),
            _ => continue,
        };
        // These are in order, whatever their times say.
        age = age.max(at);
        all.push((age, markup));
    }
    all.extend(failures(summary));
    all.sort_by_key(|(age, _)| *age);
    let (_, tone) = wording::standing(summary.ending, summary.state);
    let ended = html! { (wording::ended(summary.ending).trim_end_matches('.')) };
    card(html! {
        (event(Tone::Busy, html! { "It began" }, when(Duration::ZERO), html! {}))
        @for (_, event) in all { (event) }
        (event(tone, ended, when(summary.ended_at.unwrap_or(age)), html! {}))
    })
}

/// Without its history, an operation's steps have no times.
pub(super) fn of_key(key: &Inspection) -> Markup {
    if key.steps.is_empty() && key.interventions.is_empty() {
        return html! {};
    }
    let steps = html! {
        @for (at, name) in key.steps.iter().enumerate() { @if at > 0 { ", " } code { (name) } }
    };
    card(html! {
        @if !key.steps.is_empty() {
            (event(Tone::Good, html! { "Recorded steps: " (steps) }, html! {}, html! {}))
        }
        @for it in &key.interventions { (intervention(it)) }
    })
}

fn card(events: Markup) -> Markup {
    html! { section.card { header { h2 { "Timeline" } } ol.timeline { (events) } } }
}

fn event(tone: Tone, what: Markup, when: Markup, details: Markup) -> Markup {
    html! { li.(tone.class()) { div.event { span { (what) } (when) } (details) } }
}

fn step(visit: &Visit, operation: &Unfinished, step: &RecordedStep, when: Markup) -> Markup {
    let what = html! {
        code { (step.name) }
        @if step.is_resolved { " was given a value, which no code has read yet" }
        @else { " was recorded" }
    };
    let details = html! {
        @match &step.json {
            Some(json) => (value(visit, &operation.summary, json)),
            None if visit.access.sees_values => {
                p.muted { "It ran, but its value could not be stored. Resolve it to give it one." }
            }
            None => p.muted { "You may not see its value." },
        }
    };
    event(Tone::Good, what, when, details)
}

fn value(visit: &Visit, operation: &Summary, json: &str) -> Markup {
    html! {
        pre { (json[..json.floor_char_boundary(VALUE_BYTES_SHOWN)]) }
        @if json.len() > VALUE_BYTES_SHOWN {
            a href=(visit.links.json(operation.id)) {
                "See all " (wording::number(json.len() as u64)) " bytes"
            }
        }
    }
}

/// The failure that led to an undo, and the last one.
fn failures(operation: &Summary) -> Vec<(Duration, Markup)> {
    let mut failures: Vec<_> =
        operation.failure_before_undo.iter().chain(&operation.last_failure).collect();
    failures.dedup();
    let failed = |it: &LastFailure| {
        let message = html! { @if let Some(message) = &it.message { p.quote { (message) } } };
        let when = parts::time(operation.began_at + it.at);
        (it.at, event(Tone::Bad, parts::failure(operation, it), when, message))
    };
    failures.into_iter().map(failed).collect()
}

fn intervention(it: &Intervention) -> Markup {
    let what = html! {
        b { (it.operator) }
        @match it.verb.split_once(' ').unwrap_or((&it.verb, "")) {
            ("resume", _) => " resumed it",
            ("undo", _) => " had it undone",
            ("close", _) => " closed it",
            ("resolve", step) => { " resolved " code { (step) } }
            ("withdraw", step) => { " withdrew the value of " code { (step) } }
            _ => { ": " (it.verb) }
        }
    };
    let reason = html! { @if !it.reason.is_empty() { p.quote { (it.reason) } } };
    event(Tone::Busy, what, parts::time(it.at), reason)
}
