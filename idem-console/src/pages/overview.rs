//! The first page, which answers "is anything wrong?".

use std::collections::BTreeSet;

use axum::{
    Extension,
    extract::State,
    http::StatusCode,
    response::{Html, IntoResponse},
};
use idem_runtime::{
    Idempotency, StoreError,
    operations::{Groups, Overview, Stage},
};
use maud::{Markup, html};

use super::{
    layout::{Page, Section},
    parts::{self, notice},
    wording::{self, Tone},
};
use crate::{guard::Visit, links::Links, lookup::Search, problem::Problem};

const GROUPS_SHOWN: usize = 20;

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
) -> impl IntoResponse {
    let (readiness, overview, groups) =
        tokio::join!(idempotency.check_ready(), idempotency.overview(), idempotency.groups());
    let (status, content) = match overview.and_then(|overview| Ok((overview, groups?))) {
        Ok((overview, groups)) => {
            (StatusCode::OK, body(&visit, &overview, &groups, readiness.is_ok()))
        }
        Err(refusal) => {
            let problem = Problem::from(refusal);
            (problem.status, notice(Tone::Bad, problem.title, &problem.detail))
        }
    };
    (status, page(&visit, readiness, content))
}

fn page(visit: &Visit, readiness: Result<(), StoreError>, content: Markup) -> Html<String> {
    let content = html! {
        div.heading {
            h1 { "Overview" }
            @match &readiness {
                Ok(()) => span.badge.good { "The store is ready" },
                Err(_) => span.badge.bad { "The store is not ready" },
            }
        }
        @if let Err(error) = readiness {
            (notice(Tone::Bad, "New keys cannot be stored", format!("The check says: {error}.")))
        }
        (content)
    };
    Page::new("Overview", Section::Overview).render(visit, content)
}

fn count(overview: &Overview, stage: Stage, route: Option<&str>) -> u64 {
    let counts = overview.counts.iter().filter(|it| it.stage == stage);
    counts.filter(|it| route.is_none_or(|route| it.route == route)).map(|it| it.count).sum()
}

fn body(visit: &Visit, overview: &Overview, groups: &Groups, is_ready: bool) -> Markup {
    let links = &visit.links;
    html! {
        (verdict(overview, is_ready))
        div.tiles {
            @for &stage in Stage::ALL {
                @let (name, meaning, tone) = wording::stage(stage);
                @let count = count(overview, stage, None);
                a.card.tile.(if count > 0 { tone.class() } else { "none" }) href=(links.stage(stage, "")) {
                    span { (name) } b { (wording::number(count)) } small { (meaning) }
                }
            }
        }
        form.filters role="search" action=(links.list()) {
            (parts::search_field(""))
            button.primary { "Search" }
        }
        @if !groups.groups.is_empty() { (by_cause(visit, groups)) }
        @if !overview.counts.is_empty() { (by_route(links, overview)) }
        @if let Some(oldest) = &overview.oldest {
            section.card {
                header { h2 { "Oldest" } }
                (parts::table(links, std::slice::from_ref(oldest)))
            }
        }
    }
}

fn verdict(overview: &Overview, is_ready: bool) -> Markup {
    let waiting = count(overview, Stage::Waiting, None);
    let all = overview.counts.iter().map(|it| it.count).sum::<u64>() - waiting;
    match (count(overview, Stage::Parked, None), all) {
        (0, _) if !is_ready => html! {},
        (0, 0) if waiting > 0 => notice(
            Tone::Good,
            "Nothing is stuck",
            format!("{} waiting for something outside.", wording::operations(waiting)),
        ),
        (0, 0) => notice(
            Tone::Good,
            "Nothing is unfinished",
            "An operation shows here from its first step until it ends.",
        ),
        (0, all) => notice(
            Tone::Busy,
            &format!("{} unfinished, and none is parked", wording::operations(all)),
            "Each goes on by itself or with its client's retry, until its deadline.",
        ),
        (parked, _) => notice(
            Tone::Bad,
            &format!("{} parked", wording::operations(parked)),
            "A parked operation has its work half done, and cannot go on without a person.",
        ),
    }
}

fn by_cause(visit: &Visit, Groups { groups, is_complete, .. }: &Groups) -> Markup {
    html! {
        section.card {
            header {
                h2 { "Stuck, by cause" }
                span.muted {
                    @if groups.len() > GROUPS_SHOWN { "The first " (GROUPS_SHOWN) " of " (groups.len()) " causes. " }
                    @if !is_complete { "Only 10,000 operations were read." }
                }
            }
            ul.groups {
                @for group in groups.iter().take(GROUPS_SHOWN) {
                    @let it = &group.example;
                    @let search = Search { route: it.route.clone(), group: group.id.to_string(), ..Search::default() };
                    li {
                        div {
                            a href=(visit.links.search(&search)) { (wording::count(group.count as usize)) }
                            @if group.parked > 0 { " " span.badge.bad { (wording::number(group.parked)) " parked" } }
                            small { code { (it.route) } }
                        }
                        div {
                            @match &it.last_failure {
                                Some(last) => { (parts::failure(it, last)) small.brief { (last.message.as_deref().unwrap_or_default()) } }
                                None => { (it.cause.map_or("", wording::cause)) }
                            }
                        }
                        (parts::verbs_for_all(visit, &search, std::slice::from_ref(it)))
                    }
                }
            }
        }
    }
}

fn by_route(links: &Links, overview: &Overview) -> Markup {
    // The counts come with the parked ones first, and their routes keep that order.
    let mut known = BTreeSet::new();
    let routes = overview.counts.iter().map(|it| &it.route).filter(|route| known.insert(*route));
    html! {
        section.card {
            header { h2 { "By route" } }
            table.counts {
                thead {
                    tr {
                        th scope="col" { "Route" }
                        @for &stage in Stage::ALL { th scope="col" { (wording::stage(stage).0) } }
                    }
                }
                tbody {
                    @for route in routes {
                        tr {
                            th scope="row" { code { (route) } }
                            @for &stage in Stage::ALL {
                                td data-name=(wording::stage(stage).0) {
                                    @match count(overview, stage, Some(route)) {
                                        0 => span.muted { "0" },
                                        count => a href=(links.stage(stage, route)) { (wording::number(count)) },
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
