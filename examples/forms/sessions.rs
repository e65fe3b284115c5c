//! The login and the flash message are in a session, which tower-sessions saves after the handler.

use axum::{
    Form, Router,
    extract::State,
    http::StatusCode,
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use idem_runtime::{Idempotency, idempotent};
use tower_sessions::{MemoryStore, Session, SessionManagerLayer, session};

use crate::{
    club::{Application, Club},
    pages,
};

pub fn routes(idempotency: &Idempotency) -> Router<Club> {
    // Not secure only because this example is served over plain HTTP.
    let sessions = SessionManagerLayer::new(MemoryStore::default()).with_secure(false);
    Router::new()
        .route("/", get(home))
        .route("/join", get(pages::blank_form).post(join))
        .layer(sessions)
        .layer(idempotency.clone().form_home("/sessions").cookie_layer())
}

#[idempotent(preset = "form", scope = "global", key = form.token)]
async fn join(
    State(club): State<Club>,
    session: Session,
    Form(form): Form<Application>,
) -> Result<Response, StatusCode> {
    let secret = match club.admit(&form.name).await {
        Ok(secret) => secret,
        Err(fault) => return Ok(pages::rejected(&form, fault)),
    };
    session.cycle_id().await.map_err(failed)?;
    session.insert("member", secret).await.map_err(failed)?;
    session.insert("flash", true).await.map_err(failed)?;
    Ok(Redirect::to("/sessions").into_response())
}

async fn home(State(club): State<Club>, session: Session) -> Result<Html<String>, StatusCode> {
    let secret: Option<String> = session.get("member").await.map_err(failed)?;
    let flash: Option<bool> = session.remove("flash").await.map_err(failed)?;
    Ok(pages::home("/sessions", &club, secret.as_deref(), flash.is_some()))
}

fn failed(error: session::Error) -> StatusCode {
    tracing::error!(%error, "the session could not be used");
    StatusCode::INTERNAL_SERVER_ERROR
}
