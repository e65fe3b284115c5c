use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use idem_runtime::FailureMessage;
use serde_json::json;

use super::{crash, orders::SoldOut, provider::Declined};

#[derive(Debug)]
pub enum Error {
    // A 4xx is final, and starts the undo.
    Declined,
    SoldOut,
    // A 5xx leaves the payment unfinished, for a retry or for recovery.
    Database(sqlx::Error),
    Provider(reqwest::Error),
    NoOrder,
}

impl From<Declined> for Error {
    fn from(_: Declined) -> Self {
        Self::Declined
    }
}

impl From<SoldOut> for Error {
    fn from(_: SoldOut) -> Self {
        Self::SoldOut
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        Self::Provider(error)
    }
}

impl Error {
    fn for_the_client(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Declined => (StatusCode::PAYMENT_REQUIRED, "The card was declined."),
            Self::SoldOut => (StatusCode::GONE, "It is sold out. The charge will be refunded."),
            Self::Database(_) | Self::NoOrder => {
                (StatusCode::INTERNAL_SERVER_ERROR, "The shop failed. Retry with the same key.")
            }
            Self::Provider(_) => {
                (StatusCode::BAD_GATEWAY, "The provider failed. Retry with the same key.")
            }
        }
    }

    fn for_an_operator(&self) -> String {
        match self {
            Self::Declined => "The card was declined.".into(),
            Self::SoldOut => "The item was sold out after the charge.".into(),
            Self::Database(error) => format!("The database failed: {error}"),
            Self::Provider(error) if error.is_timeout() => "The provider did not answer.".into(),
            Self::Provider(error) => format!("The provider failed: {error}"),
            Self::NoOrder => "The payment has no order.".into(),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        crash::at_response();
        let ((status, advice), cause) = (self.for_the_client(), self.for_an_operator());
        if status.is_server_error() {
            tracing::error!("{cause}");
        }
        (status, FailureMessage::new(cause), Json(json!({ "error": advice }))).into_response()
    }
}
