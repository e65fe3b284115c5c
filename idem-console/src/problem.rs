//! Every reason for which the console refuses a request.

use std::fmt::Display;

use axum::{
    Extension, Json,
    extract::rejection::{FormRejection, JsonRejection, PathRejection, QueryRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use idem_runtime::{OnceError, Refusal, operations::MendError};
use serde_json::json;

/// As a response it is an RFC 9457 problem. The guard turns that into a page, except in the API.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    pub(crate) title: &'static str,
    pub(crate) detail: String,
}

impl Problem {
    fn new(status: StatusCode, code: &'static str, title: &'static str, why: impl Display) -> Self {
        Self { status, code, title, detail: why.to_string() }
    }

    pub(crate) fn not_signed_in() -> Self {
        let detail = "This console is for the service's staff. Sign in, then come back.";
        Self::new(StatusCode::UNAUTHORIZED, "not_signed_in", "You are not signed in", detail)
    }

    pub(crate) fn forbidden(name: &str, deed: &str) -> Self {
        let detail = format!("You are signed in as {name}, who may not {deed}.");
        Self::new(StatusCode::FORBIDDEN, "forbidden", "You may not do that", detail)
    }

    pub(crate) fn cross_site() -> Self {
        let detail = "The request came from another site, so nothing was done. If it was the \
                      console's own form, check that your proxy passes the Host header on.";
        Self::new(StatusCode::FORBIDDEN, "cross_site", "That came from another site", detail)
    }

    pub(crate) fn not_found(detail: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", "Nothing was found", detail)
    }

    pub(crate) fn invalid(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", "The request is not valid", detail)
    }

    /// The operation was not in the state that the operator had seen.
    pub(crate) fn is_conflict(&self) -> bool {
        self.status == StatusCode::CONFLICT
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::KeyMissing { .. } => Self::invalid("Give the key."),
            Refusal::ScopeMissing => Self::invalid("Give the caller's id."),
            Refusal::Misconfigured => {
                Self::new(refusal.status(), "misconfigured", "The set-up is faulty", refusal)
            }
            _ => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "store_unavailable",
                "The store cannot be read",
                "The store is down or overloaded, or holds a record that this instance cannot \
                 open. The app's log has the cause.",
            ),
        }
    }
}

impl From<MendError> for Problem {
    fn from(error: MendError) -> Self {
        let (status, code, title) = match error {
            MendError::Changed => (StatusCode::CONFLICT, "changed", "Nothing was done"),
            MendError::Running => (StatusCode::CONFLICT, "running", "Nothing was done"),
            MendError::StaleCall => (StatusCode::CONFLICT, "stale_call", "Nothing was done"),
            MendError::DoesNotFit(_) => {
                (StatusCode::BAD_REQUEST, "does_not_fit", "Nothing was done")
            }
            MendError::Invalid(_) => return Self::invalid(error),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", "The outcome is unknown"),
        };
        Self::new(status, code, title, error)
    }
}

impl From<OnceError<Self>> for Problem {
    fn from(error: OnceError<Self>) -> Self {
        match error {
            OnceError::Failed(problem) => problem,
            OnceError::Refused(refusal) => refusal.into(),
            _ => Refusal::StoreUnavailable.into(),
        }
    }
}

macro_rules! from_rejections {
    ($($rejection:ty),+) => {$(
        impl From<$rejection> for Problem {
            fn from(rejection: $rejection) -> Self {
                let status = match rejection.status() {
                    StatusCode::UNPROCESSABLE_ENTITY => StatusCode::BAD_REQUEST,
                    status => status,
                };
                Self { status, ..Self::invalid(rejection.body_text()) }
            }
        }
    )+};
}

from_rejections!(FormRejection, JsonRejection, PathRejection, QueryRejection);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, code, title, detail } = &self;
        let body =
            json!({ "error": code, "status": status.as_u16(), "title": title, "detail": detail });
        (*status, [(CONTENT_TYPE, "application/problem+json")], Extension(self), Json(body))
            .into_response()
    }
}
