use std::task::{Context, Poll};

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use super::{exchange::Exchange, idempotency::Idempotency};
use crate::engine::detach::KeepRunning;

impl<S> Layer<S> for Idempotency {
    type Service = IdempotencyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotencyService { idempotency: self.clone(), inner }
    }
}

/// The service that [`Idempotency`] makes as a layer.
#[derive(Clone, Debug)]
pub struct IdempotencyService<S> {
    idempotency: Idempotency,
    inner: S,
}

impl<S: Service<Request<B>, Future: Send + 'static>, B> Service<Request<B>>
    for IdempotencyService<S>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = KeepRunning<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        // The value may have been built outside a runtime.
        self.idempotency.engine.watch();
        self.idempotency.engine.follow_up_erasures();
        request.extensions_mut().insert(Exchange::new(self.idempotency.clone()));
        KeepRunning::new(self.inner.call(request))
    }
}
