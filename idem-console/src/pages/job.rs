//! How far a verb for many has got, and what it has skipped.

use axum::{
    Extension,
    extract::{FromRequestParts, Path},
    http::request::Parts,
    response::{Html, Redirect},
};
use idem_runtime::{Idempotency, Operation, operations::Seen};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    layout::{Page, Section},
    parts::{self, notice},
    wording::{self, Tone},
};
use crate::{
    guard::Visit,
    many::{Job, Skipped},
    problem::Problem,
    verb::Verb,
};

/// Each name takes a read, so the skipped operations past these go by their ids.
const NAMES_SHOWN: usize = 100;

impl FromRequestParts<Idempotency> for Job {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &Idempotency) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct Parameters {
            idem_job: String,
        }
        let Path(Parameters { idem_job }) = Path::from_request_parts(parts, state).await?;
        Ok(Self { idempotency: state.clone(), id: idem_job })
    }
}

pub(super) async fn show(
    Extension(visit): Extension<Visit>,
    job: Job,
) -> Result<Html<String>, Problem> {
    let plan = job.plan().await?;
    let (progress, all) = (job.progress(&plan).await?, plan.seen.len());
    let title = format!("{} {}", wording::verb(plan.verb), wording::count(all));
    let (is_done, skipped) = (progress.reached == all, progress.skipped.len());
    let reloads = !is_done && progress.is_running;
    let badge = match (is_done, reloads) {
        (true, _) if skipped == all => ("All skipped", Tone::Warning),
        (true, _) if skipped > 0 => ("Done in part", Tone::Warning),
        (true, _) => ("Done", Tone::Good),
        (_, true) => ("Running", Tone::Busy),
        _ => ("Stopped", Tone::Bad),
    };
    let mut rows = Vec::new();
    for (at, it) in progress.skipped.iter().enumerate() {
        rows.push(row(&job.idempotency, &visit, it, !reloads && at < NAMES_SHOWN).await);
    }
    let content = html! {
        div.heading { h1 { (title) } (parts::named_badge(badge)) }
        p.lead { b { (plan.operator) } " has asked for this: " (plan.reason) }
        section.card.fields {
            progress max=(all) value=(progress.reached) aria-label="Progress" {}
            p {
                (wording::number((progress.reached - skipped) as u64))
                @if plan.verb == Verb::Undo { " set to be undone, " } @else { " resumed, " }
                (wording::number(skipped as u64)) " skipped, "
                (wording::number((all - progress.reached) as u64)) " to go."
            }
            @if is_done {
                p { a href=(visit.links.overview()) { "The overview" } " shows any that fail again." }
            } @else if !reloads {
                (notice(Tone::Bad, "Nobody is working on it", "Its instance has stopped, or the store has failed."))
                @if visit.access.acts {
                    form method="post" action=(visit.links.job(&job.id)) { button.primary { "Go on" } }
                }
            }
        }
        @if skipped > 0 {
            section.card {
                header { h2 { "Skipped" } }
                table.operations {
                    thead { tr { th scope="col" { "Operation" } th scope="col" { "Why" } } }
                    tbody { @for row in rows { (row) } }
                }
            }
        }
    };
    Ok(Page { reloads, ..Page::new(&title, Section::Operations) }.render(&visit, content))
}

async fn row(
    idempotency: &Idempotency,
    visit: &Visit,
    skipped: &Skipped,
    is_named: bool,
) -> Markup {
    let Ok(seen) = skipped.seen.parse::<Seen>() else { return html! {} };
    let (operation, mut name) = (Operation::from(seen), format!("Operation {}", seen.id()));
    if is_named {
        if let Ok(Some(unfinished)) = idempotency.examine(&operation).await {
            name = parts::name(&unfinished.summary);
        } else if let Ok(Some(history)) = idempotency.history(&operation).await {
            name = parts::name(&history.summary);
        }
    }
    html! {
        tr {
            th scope="row" { a href=(visit.links.operation(seen.id())) { (name) } }
            td data-name="Why" { (skipped.why) }
        }
    }
}

pub(super) async fn go_on(
    Extension(visit): Extension<Visit>,
    job: Job,
) -> Result<Redirect, Problem> {
    visit.access.check_acts()?;
    job.run().await?;
    Ok(Redirect::to(&visit.links.job(&job.id)))
}
