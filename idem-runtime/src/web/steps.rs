//! `Steps` as an extractor, and the response part that goes with it.

use std::{convert::Infallible, fmt::Display, sync::Arc};

use axum::{
    extract::{FromRequestParts, MatchedPath},
    response::{IntoResponseParts, Response, ResponseParts},
};
use http::{Method, request::Parts};

use super::{exchange::Exchange, trace::traceparent};
use crate::{
    engine::steps::{handle::Steps, slot::StepsSlot},
    telemetry,
};

/// Each route is watched for as long as the app runs, so a client must not be able to make up more.
fn route(method: &Method, pattern: &str) -> Arc<str> {
    const KNOWN: [&str; 10] =
        ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS", "TRACE", "CONNECT", "QUERY"];
    let method = KNOWN.into_iter().find(|known| method == known).unwrap_or("OTHER");
    format!("{method} {pattern}").into()
}

impl<S: Sync> FromRequestParts<S> for Steps {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Response> {
        let steps = Exchange::for_extractor(parts, "Steps").and_then(|exchange| {
            let pattern = parts.extensions.get().map_or("", MatchedPath::as_str);
            let slot = || {
                let slot =
                    StepsSlot::new(route(&parts.method, pattern), parts.extensions.get().cloned());
                *slot.traceparent.lock() = traceparent(&parts.headers);
                slot
            };
            exchange.steps.get_or_init(slot).lend().ok_or_else(|| {
                telemetry::misconfigured("`Steps` was extracted twice: take one, and lend it out")
            })
        });
        steps.map_err(|refusal| Exchange::reject(parts, &refusal))
    }
}

#[cfg(feature = "aide")]
impl aide::OperationInput for Steps {}

/// A response part that tells an operator why a handler that calls [`Steps`] itself has failed. The
/// client never sees it. It is stored with the operation, up to 1 KiB of it. A saga has
/// [`Failure`](crate::Failure) for this.
///
/// ```
/// # use axum::{http::StatusCode, response::IntoResponse};
/// # use idem_runtime::FailureMessage;
/// fn provider_failed(error: std::io::Error) -> impl IntoResponse {
///     (StatusCode::BAD_GATEWAY, FailureMessage::new(error), "Retry with the same key.")
/// }
/// ```
#[derive(Clone, Debug)]
pub struct FailureMessage(pub(super) String);

impl FailureMessage {
    /// A message with this text.
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

impl IntoResponseParts for FailureMessage {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
