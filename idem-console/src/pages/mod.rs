//! The pages. `maud` escapes all that they show, except the style sheet.

mod action;
mod find;
mod job;
mod layout;
mod list;
mod many;
mod operation;
mod overview;
mod parts;
mod timeline;
mod wording;

use axum::{Router, routing::get};
use idem_runtime::Idempotency;

pub(crate) use self::layout::{STYLE, problem};

pub(crate) fn routes() -> Router<Idempotency> {
    Router::new()
        .route("/", get(overview::show))
        .route("/overview", get(overview::show))
        .route("/find", get(find::show).post(find::submit))
        .route("/operations", get(list::show))
        .route("/operations/{idem_id}", get(operation::show))
        .route("/operations/{idem_id}/{idem_verb}", get(action::show).post(action::submit))
        .route("/many/{idem_verb}", get(many::show).post(many::submit))
        .route("/jobs/{idem_job}", get(job::show).post(job::go_on))
}
