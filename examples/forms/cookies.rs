//! The handler sets the login and the flash message as cookies of its own.

use axum::{
    Form, Router,
    extract::State,
    http::{
        HeaderMap,
        header::{COOKIE, SET_COOKIE},
    },
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::get,
};
use idem_runtime::{Idempotency, idempotent};

use crate::{
    club::{Application, Club},
    pages,
};

/// Add `Secure` where the site is served over HTTPS.
const ATTRIBUTES: &str = "Path=/cookies; HttpOnly; SameSite=Lax";

pub fn routes(idempotency: &Idempotency) -> Router<Club> {
    Router::new()
        .route("/", get(home))
        .route("/join", get(pages::blank_form).post(join))
        .layer(idempotency.clone().form_home("/cookies"))
}

// The scope is global because nobody is signed in yet. The random key keeps visitors apart.
#[idempotent(preset = "form", scope = "global", key = form.token)]
async fn join(State(club): State<Club>, Form(form): Form<Application>) -> Response {
    let secret = match club.admit(&form.name).await {
        Ok(secret) => secret,
        Err(fault) => return pages::rejected(&form, fault),
    };
    let cookies = AppendHeaders([
        (SET_COOKIE, format!("member={secret}; {ATTRIBUTES}")),
        (SET_COOKIE, format!("flash=joined; {ATTRIBUTES}")),
    ]);
    (cookies, Redirect::to("/cookies")).into_response()
}

async fn home(State(club): State<Club>, request: HeaderMap) -> impl IntoResponse {
    let cookie = |name| {
        let lines = request.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
        lines.flat_map(|line| line.split(';')).find_map(|pair| pair.trim().strip_prefix(name))
    };
    let page = pages::home("/cookies", &club, cookie("member="), cookie("flash=").is_some());
    ([(SET_COOKIE, format!("flash=; Max-Age=0; {ATTRIBUTES}"))], page)
}
