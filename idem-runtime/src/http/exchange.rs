//! What the layer, the extractors and the engine share during one request.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::{extract::FromRequestParts, response::Response};
use http::{Extensions, request::Parts};

use super::problem;
use crate::{Attempt, Idempotency, Refusal, telemetry};

pub(crate) struct Exchange {
    pub(super) idempotency: Idempotency,
    /// Set before the first extractor of an annotated handler runs.
    annotated: AtomicBool,
    pub(super) attempt: OnceLock<Attempt>,
    #[cfg(feature = "postgres")]
    pub(super) loan: OnceLock<Arc<crate::engine::transaction::Loan>>,
}

/// Left in a request by the router layer. It is apart from the [`Exchange`], which an
/// `Idempotency` layer further in would replace.
#[derive(Clone)]
pub(super) struct UnderRouterLayer(pub(super) Attempt);

impl Exchange {
    pub(super) fn new(idempotency: Idempotency) -> Arc<Self> {
        Arc::new(Self {
            idempotency,
            annotated: AtomicBool::new(false),
            attempt: OnceLock::new(),
            #[cfg(feature = "postgres")]
            loan: OnceLock::new(),
        })
    }

    /// Notes that the request has reached an annotated handler.
    pub(super) fn enter(extensions: &Extensions) -> Option<&Arc<Self>> {
        extensions.get::<Arc<Self>>().inspect(|exchange| exchange.annotated.store(true, Relaxed))
    }

    /// The exchange for `extractor`, which only an annotated handler may take.
    pub(super) fn for_extractor<'a>(
        parts: &'a Parts,
        extractor: &str,
    ) -> Result<&'a Self, Refusal> {
        match parts.extensions.get::<Arc<Self>>() {
            Some(exchange) if exchange.annotated.load(Relaxed) => Ok(exchange),
            Some(_) => Err(telemetry::misconfigured(format_args!(
                "`{extractor}` was extracted outside an annotated handler: add `#[idempotent]`"
            ))),
            None => Err(missing_layer()),
        }
    }

    /// Renders a refusal as the app has asked, if its layer is there to say.
    pub(super) fn reject(parts: &Parts, refusal: &Refusal) -> Response {
        let exchange = parts.extensions.get::<Arc<Self>>();
        problem::render(exchange.map(|exchange| &exchange.idempotency), refusal)
    }
}

pub(super) fn missing_layer() -> Refusal {
    telemetry::misconfigured(
        "the route has no store: add `.layer(idempotency.clone())` to the router, after its routes",
    )
}

impl<S: Sync> FromRequestParts<S> for Attempt {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Response> {
        if let Some(UnderRouterLayer(attempt)) = parts.extensions.get() {
            return Ok(attempt.clone());
        }
        match Exchange::for_extractor(parts, "Attempt") {
            Ok(exchange) => Ok(exchange.attempt.get_or_init(Self::pending).clone()),
            Err(refusal) => Err(Exchange::reject(parts, &refusal)),
        }
    }
}
