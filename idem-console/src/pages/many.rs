//! The form that resumes or undoes all of a list.

use std::{collections::BTreeSet, time::SystemTime};

use axum::{
    Extension, Form,
    extract::{
        Query, State,
        rejection::{FormRejection, QueryRejection},
    },
    response::{Html, Redirect},
};
use idem_runtime::{Idempotency, operations::Summary};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    layout::{Page, Section},
    parts::{self, notice},
    wording::{self, Tone},
};
use crate::{
    guard::Visit,
    lookup::Search,
    many::{Job, MOST, Plan},
    problem::Problem,
    verb::Verb,
};

const STEPS_SHOWN: usize = 10;

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    search: Result<Query<Search>, QueryRejection>,
) -> Result<Html<String>, Problem> {
    let (verb, search) = (verb.for_many()?, search?.0.whole());
    let (mut filter, mut operations) = (search.filter()?.limit(usize::MAX), Vec::new());
    let (mut read, mut unfit) = (0, 0);
    let has_more = loop {
        let page = idempotency.list(&filter).await?;
        read += page.operations.len();
        for operation in page.operations {
            match Verb::offered(&operation, &[]).contains(&verb) {
                true => operations.push(operation),
                false => unfit += 1,
            }
        }
        match page.next {
            Some(next) if read < MOST => filter = filter.after(next),
            next => break next.is_some(),
        }
    };
    let title = format!("{} {}", wording::verb(verb), wording::count(operations.len()));
    let content = html! {
        div.heading { h1 { (title) } }
        @if has_more {
            (notice(Tone::Warning, "These are the oldest 5,000 of the list", "Come back for the rest."))
        }
        @if unfit > 0 { p.lead { "This does not apply to " (wording::count(unfit)) " of the list." } }
        @if operations.is_empty() {
            div.buttons { a.button href=(visit.links.search(&search)) { "Back to the list" } }
        } @else {
            (form(&visit, verb, &search, &operations))
            details.card {
                summary { "The " (wording::count(operations.len())) }
                (parts::table(&visit.links, &operations))
            }
        }
    };
    Ok(Page::new(&title, Section::Operations).render(&visit, content))
}

fn form(visit: &Visit, verb: Verb, search: &Search, operations: &[Summary]) -> Markup {
    let count = |is_so: fn(&Summary) -> bool| operations.iter().filter(|it| is_so(it)).count();
    let (stale, answered) = (count(|it| it.has_stale_call), count(|it| it.is_answered));
    let seen: Vec<_> = operations.iter().map(|it| it.seen.to_string()).collect();
    let stale_steps: BTreeSet<_> = (operations.iter().filter(|it| it.has_stale_call))
        .map(|it| it.last_failure.as_ref().and_then(|failure| failure.step.as_deref()))
        .collect();
    let made_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    html! {
        form.card.fields.narrow method="post" action=(visit.links.many(verb, &Search::default())) {
            input type="hidden" name="seen" value=(seen.join(" "));
            input type="hidden" name="form" value=(made_at);
            p {
                @if verb == Verb::Undo {
                    "The saga of each reverses what has been done. " b { "None can go forward again." }
                } @else { "Each goes on now, with a new deadline if its own has passed." }
                " One that changes before you send this form is skipped."
            }
            @if verb == Verb::Undo && answered > 0 {
                (notice(Tone::Warning, &format!("{} told a client of success", wording::count(answered)), "Nothing tells them of the undo unless they retry, or the saga's undo does."))
            }
            @if stale > 0 {
                (notice(Tone::Warning, &format!("{} of them may have had an effect", wording::number(stale as u64)), html! {
                    p {
                        "Each of those has a call in doubt whose key the provider may have forgotten, so "
                        @if verb == Verb::Undo { "its undo could miss that call. " }
                        @else { "a resume could repeat that call. " }
                        "They are left out unless you include them."
                    }
                    ul {
                        @for step in stale_steps.iter().take(STEPS_SHOWN) {
                            li { @match step { Some(step) => code { (step) }, None => "A call that a crash has cut off" } }
                        }
                        @if stale_steps.len() > STEPS_SHOWN { li { "Others" } }
                    }
                    label.choice {
                        input type="checkbox" name="include_stale_calls" value="true";
                        span { "Include them. I have checked the provider's records." }
                    }
                }))
            } @else {
                p { "None has a call in doubt whose key the provider may have forgotten." }
            }
            (parts::reason_field(visit, ""))
            div.buttons {
                button.primary.danger[verb == Verb::Undo] { (wording::verb(verb)) " them" }
                a.button href=(visit.links.search(search)) { "Cancel" }
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Typed {
    seen: String,
    form: String,
    reason: String,
    include_stale_calls: bool,
}

pub(super) async fn submit(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    verb: Verb,
    typed: Result<Form<Typed>, FormRejection>,
) -> Result<Redirect, Problem> {
    let Form(typed) = typed?;
    let plan = Plan {
        verb,
        operator: visit.access.name,
        reason: typed.reason,
        includes_stale_calls: typed.include_stale_calls,
        seen: typed.seen.split_whitespace().map(str::to_owned).collect(),
    };
    let job = Job::create(idempotency, plan, &typed.form).await?;
    job.run().await?;
    Ok(Redirect::to(&visit.links.job(&job.id)))
}
