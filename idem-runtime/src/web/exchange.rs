//! What the layer, the extractors and the engine share during one request.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed},
};

use axum::{
    extract::{FromRequestParts, OriginalUri},
    response::Response,
};
use http::{Extensions, HeaderMap, Method, Request, Uri, request::Parts};

use super::{
    idempotency::Idempotency,
    request::upload::Upload,
    response::{
        jar::Jar,
        problem::{self, Audience},
    },
};
use crate::{
    engine::{attempt::Attempt, steps::slot::StepsSlot, transaction::slot::TransactionSlot},
    refusal::Refusal,
    telemetry,
};

pub(crate) struct Exchange {
    pub(super) idempotency: Idempotency,
    /// The furthest [`Stage`] that it has reached, or zero.
    stage: AtomicU8,
    pub(super) attempt: OnceLock<Attempt>,
    /// The router layer sets `attempt` in any case, as it cannot see the handler's arguments.
    attempt_taken: AtomicBool,
    pub(super) transaction: OnceLock<Arc<TransactionSlot>>,
    pub(super) steps: OnceLock<Arc<StepsSlot>>,
    /// How much of the body has been read.
    body_bytes: AtomicUsize,
    /// Set if the body is not buffered.
    pub(super) upload: OnceLock<Upload>,
    /// Set if cookies are replayed.
    pub(super) jar: OnceLock<Jar>,
    /// Set if a refusal would be a page, and the request says where its form came from.
    pub(super) form_source: OnceLock<String>,
    /// Set if the app renders refusals by their requests.
    pub(super) head: OnceLock<Box<Parts>>,
}

/// Which of an annotated handler's extractors is about to run. A lone one is the last.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    First = 1,
    Last = 2,
}

/// The router layer's own exchange, under a type that an `Idempotency` layer further in does not
/// replace.
#[derive(Clone)]
pub(super) struct UnderRouterLayer(pub(super) Arc<Exchange>);

impl Exchange {
    pub(super) fn new(idempotency: Idempotency) -> Arc<Self> {
        Arc::new(Self {
            idempotency,
            stage: AtomicU8::new(0),
            attempt: OnceLock::new(),
            attempt_taken: AtomicBool::new(false),
            transaction: OnceLock::new(),
            steps: OnceLock::new(),
            body_bytes: AtomicUsize::new(0),
            upload: OnceLock::new(),
            jar: OnceLock::new(),
            form_source: OnceLock::new(),
            head: OnceLock::new(),
        })
    }

    /// Notes that the request has reached an annotated handler.
    pub(super) fn enter(extensions: &mut Extensions, stage: Stage) -> Option<&Arc<Self>> {
        let exchange = extensions.get_mut::<Arc<Self>>()?;
        // Middleware that copies a request's extensions must not make two handlers share one.
        if exchange.stage.fetch_max(stage as u8, Relaxed) >= stage as u8 {
            *exchange = Self::new(exchange.idempotency.clone());
            exchange.stage.store(stage as u8, Relaxed);
        }
        Some(exchange)
    }

    /// The exchange for `extractor`, which only an annotated handler may take.
    pub(super) fn for_extractor<'a>(
        parts: &'a Parts,
        extractor: &str,
    ) -> Result<&'a Self, Refusal> {
        match parts.extensions.get::<Arc<Self>>() {
            Some(exchange) if exchange.stage.load(Relaxed) > 0 => Ok(exchange),
            Some(_) => Err(telemetry::misconfigured(format_args!(
                "`{extractor}` was extracted outside an annotated handler: add `#[idempotent]`"
            ))),
            None => Err(missing_layer()),
        }
    }

    fn take_attempt(&self) -> Attempt {
        self.attempt_taken.store(true, Relaxed);
        self.attempt.get_or_init(Attempt::pending).clone()
    }

    pub(super) fn is_attempt_taken(&self) -> bool {
        self.attempt_taken.load(Relaxed)
    }

    pub(super) fn has_queue(&self) -> bool {
        self.idempotency.engine.store.admission().is_some()
    }

    pub(super) fn count_body(&self, bytes: usize) {
        self.body_bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.body_bytes.load(Relaxed)
    }

    /// Copies the request's head if a refusal may need it, since the extractors consume it first.
    /// The extensions stay out, because they hold this exchange.
    pub(super) fn keep_head(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) {
        if self.idempotency.settings().request_renderer.is_some() {
            self.head.get_or_init(|| {
                let (mut head, ()) = Request::new(()).into_parts();
                head.method = method.clone();
                head.uri = extensions.get().map_or(uri, |OriginalUri(uri)| uri).clone();
                head.headers = headers.clone();
                Box::new(head)
            });
        }
    }

    /// Renders a refusal as the app has asked, if its layer is there to say.
    pub(super) fn reject(parts: &Parts, refusal: &Refusal) -> Response {
        let exchange = parts.extensions.get::<Arc<Self>>().map(Arc::as_ref);
        if let Some(exchange) = exchange {
            exchange.keep_head(&parts.method, &parts.uri, &parts.headers, &parts.extensions);
        }
        problem::render(exchange, Audience::Program, refusal)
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
        if let Some(UnderRouterLayer(exchange)) = parts.extensions.get() {
            return Ok(exchange.take_attempt());
        }
        match Exchange::for_extractor(parts, "Attempt") {
            Ok(exchange) => Ok(exchange.take_attempt()),
            Err(refusal) => Err(Exchange::reject(parts, &refusal)),
        }
    }
}
