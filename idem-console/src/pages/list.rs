//! The list of operations, and its search.

use std::collections::BTreeSet;

use axum::{
    Extension,
    extract::{Query, State, rejection::QueryRejection},
    response::{IntoResponse, Redirect, Response},
};
use idem_runtime::{
    Idempotency, KeyState, Operation,
    operations::{Ending, Listed, Stage},
};
use maud::{Markup, html};

use super::{
    layout::{Page, Section},
    parts, wording,
};
use crate::{
    guard::Visit,
    links::Links,
    lookup::{Search, exists},
    problem::Problem,
};

pub(super) async fn show(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    search: Result<Query<Search>, QueryRejection>,
) -> Result<Response, Problem> {
    let (Query(search), links) = (search?, &visit.links);
    // A label may be a UUID too, so a text that only looks like an id is searched for.
    if let Ok(id) = search.q.trim().trim_start_matches("Operation ").parse()
        && exists(&idempotency, &Operation::with_id(id)).await?
    {
        return Ok(Redirect::to(&links.operation(id)).into_response());
    }
    let (filter, is_for_label) = (search.filter()?, !search.q.trim().is_empty());
    // Whoever has an order's number does not know whether it has ended.
    let filter =
        if is_for_label && search.stage.is_empty() { filter.including_ended() } else { filter };
    let heading = match (search.is_narrowed(), search.group.is_empty()) {
        (_, false) => "Operations with one cause",
        (true, _) => "Operations",
        (false, _) => "Unfinished operations",
    };
    let (page, routes) = tokio::try_join!(idempotency.list(&filter), idempotency.routes())?;
    let content = html! {
        div.heading.spread { h1 { (heading) } @if search.is_narrowed() { (parts::verbs_for_all(&visit, &search, &page.operations)) } }
        (filters(links, &search, &routes))
        (results(links, &search, &page))
    };
    Ok(Page::new("Operations", Section::Operations).render(&visit, content).into_response())
}

fn filters(links: &Links, search: &Search, routes: &[String]) -> Markup {
    let routes: BTreeSet<_> =
        routes.iter().chain([&search.route]).filter(|route| !route.is_empty()).collect();
    html! {
        form.filters role="search" action=(links.list()) {
            (parts::search_field(&search.q))
            label {
                span { "Route" }
                select name="route" {
                    option value="" { "All routes" }
                    @for route in routes {
                        option value=(route) selected[*route == search.route] { (route) }
                    }
                }
            }
            label {
                span { "Stage" }
                select name="stage" {
                    option value="" { "Any stage" }
                    @for &stage in Stage::ALL {
                        option value=(stage.as_str()) selected[stage.as_str() == search.stage] {
                            (wording::stage(stage).0)
                        }
                    }
                    option value="ended" selected[search.stage == "ended"] { "Ended" }
                    @for &ending in Ending::ALL {
                        option value=(ending.as_str()) selected[ending.as_str() == search.stage] {
                            "Ended: " (wording::standing(Some(ending), KeyState::Ended).0)
                        }
                    }
                }
            }
            button.primary { "Search" }
        }
    }
}

fn results(links: &Links, search: &Search, page: &Listed) -> Markup {
    let from = |after| links.search(&Search { after, ..search.clone() });
    html! {
        @if !page.operations.is_empty() {
            section.card { (parts::table(links, &page.operations)) }
        } @else if page.next.is_some() || search.after.is_some() {
            section.card.empty { h2 { "Those on this page have ended or moved" } }
        } @else if search.is_narrowed() {
            section.card.empty {
                h2 { "No operation matches" }
                p {
                    "A search matches a whole subject or a label's whole value, such as " code { "1042" }
                    " or " code { "order=1042" } ". If its history is gone, or it began no step, try to "
                    a href=(links.find()) { "find it by its key" } "."
                }
                a.button href=(links.list()) { "Show all" }
            }
        } @else {
            section.card.empty {
                h2 { "Nothing is unfinished" }
                p { "An operation shows here from its first step until it ends." }
            }
        }
        @if search.after.is_some() || page.next.is_some() {
            nav.buttons aria-label="Pages" {
                @if search.after.is_some() { a.button href=(from(None)) { "First page" } }
                @if let Some(next) = page.next {
                    a.button rel="next" href=(from(Some(next.to_string()))) { "Next page" }
                }
            }
        }
    }
}
