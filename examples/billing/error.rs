//! The API's own errors.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

pub enum Error {
    Unauthorized,
    Invalid(&'static str),
    NoPostgres,
    Database(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, code, detail) = match self {
            Self::Unauthorized => {
                (StatusCode::UNAUTHORIZED, "unauthorized", "Send X-API-Key, such as key_acme.")
            }
            Self::Invalid(detail) => (StatusCode::UNPROCESSABLE_ENTITY, "invalid", detail),
            Self::NoPostgres => {
                (StatusCode::NOT_IMPLEMENTED, "no_postgres", crate::balance::NEEDS_POSTGRES)
            }
            Self::Database(error) => {
                tracing::error!(%error, "the database failed");
                (StatusCode::INTERNAL_SERVER_ERROR, "database", "Retry with the same key.")
            }
        };
        (status, Json(json!({ "error": code, "detail": detail }))).into_response()
    }
}
