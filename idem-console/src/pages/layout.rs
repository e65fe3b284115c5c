//! The frame around every page.

use axum::response::Html;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::{guard::Visit, problem::Problem};

pub(crate) const STYLE: &str = include_str!("style.css");

const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' \
                    viewBox='0 0 16 16'%3E%3Crect width='16' height='16' rx='4' fill='%234f46e5'/%3E\
                    %3Cpath d='M4 6h8M4 10h8' stroke='white' stroke-width='2'/%3E%3C/svg%3E";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Overview,
    Operations,
    Find,
}

pub(super) struct Page<'a> {
    pub(super) title: &'a str,
    pub(super) section: Option<Section>,
    /// The browser loads it again each second. That takes the focus, so such a page has no form.
    pub(super) reloads: bool,
}

impl<'a> Page<'a> {
    pub(super) fn new(title: &'a str, section: Section) -> Self {
        Self { title, section: Some(section), reloads: false }
    }

    pub(super) fn render(&self, visit: &Visit, content: Markup) -> Html<String> {
        self.frame(Some(visit), content)
    }

    fn frame(&self, visit: Option<&Visit>, content: Markup) -> Html<String> {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if self.reloads { meta http-equiv="refresh" content="1"; }
                    title { (self.title) " · Idem" }
                    link rel="icon" href=(ICON);
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    header.top {
                        span.brand { img src=(ICON) alt="" width="20" height="20"; "Idem" }
                        @if let Some(visit) = visit { (self.navigation(visit)) }
                    }
                    main #main { (content) }
                }
            }
        };
        Html(page.into_string())
    }

    fn navigation(&self, Visit { access, links }: &Visit) -> Markup {
        let sections = [
            (Section::Overview, "Overview", links.overview()),
            (Section::Operations, "Operations", links.list()),
            (Section::Find, "Find by key", links.find()),
        ];
        html! {
            nav aria-label="Console" {
                @for (section, name, link) in sections {
                    a href=(link) aria-current=[(self.section == Some(section)).then_some("page")] {
                        (name)
                    }
                }
            }
            div.who {
                span { (access.name) @if !access.acts { " · read only" } }
                @if let Some(path) = &access.sign_out {
                    form method="post" action=(path) { button { "Sign out" } }
                }
            }
        }
    }
}

pub(crate) fn problem(visit: Option<&Visit>, problem: &Problem) -> Html<String> {
    let content = html! {
        section.card.empty {
            h1 { (problem.title) }
            p { (problem.detail) }
            @if let Some(visit) = visit {
                a.button href=(visit.links.overview()) { "Go to the overview" }
            }
        }
    };
    Page { title: problem.title, section: None, reloads: false }.frame(visit, content)
}
