//! Finds an operation by the key that its client sent.

use axum::{
    Extension, Form,
    extract::{State, rejection::FormRejection},
    response::{Html, IntoResponse, Redirect, Response},
};
use idem_runtime::Idempotency;
use maud::html;

use super::{
    layout::{Page, Section},
    parts::notice,
    wording::Tone,
};
use crate::{guard::Visit, lookup::KeyUse, problem::Problem};

pub(super) async fn show(Extension(visit): Extension<Visit>) -> Html<String> {
    page(&visit, &KeyUse::default(), None)
}

pub(super) async fn submit(
    State(idempotency): State<Idempotency>,
    Extension(visit): Extension<Visit>,
    key: Result<Form<KeyUse>, FormRejection>,
) -> Result<Response, Problem> {
    let Form(key) = key?;
    Ok(match key.find(&idempotency).await {
        Ok(id) => Redirect::to(&visit.links.operation(id)).into_response(),
        Err(problem) => (problem.status, page(&visit, &key, Some(&problem))).into_response(),
    })
}

fn page(visit: &Visit, typed: &KeyUse, problem: Option<&Problem>) -> Html<String> {
    let content = html! {
        div.heading { h1 { "Find by key" } }
        @if let Some(problem) = problem { (notice(Tone::Bad, problem.title, &problem.detail)) }
        form.card.fields.narrow method="post" action=(visit.links.find()) {
            p {
                "The store has only a hash of the key, the request and the caller, so it takes all "
                "three. This also finds operations that have ended."
            }
            label {
                span { "Idempotency key" }
                input name="key" value=(typed.key) required autocomplete="off" spellcheck="false";
            }
            label {
                span { "Request" }
                input name="route" value=(typed.route) required spellcheck="false"
                    placeholder="POST /orders/7/pay";
                small {
                    "The method and the path that the client sent. For a call to " code { "once" }
                    ", type " code { "once NAME" } "."
                }
            }
            label {
                span { "Scope" }
                select name="scope" {
                    @for scope in KeyUse::SCOPES { option selected[scope == typed.scope] { (scope) } }
                }
            }
            label {
                span { "Caller" }
                input name="caller" value=(typed.caller) spellcheck="false";
                small { "The id of the user or tenant. The global scope has none." }
            }
            div.buttons { button.primary { "Find" } }
        }
    };
    Page::new("Find by key", Section::Find).render(visit, content)
}
