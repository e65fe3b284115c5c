//! What an annotated handler returns.

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;

use crate::web::request::{intake::Plan, upload::serve};

/// The future of an annotated handler. This is the last of the code that is generic over it.
#[must_use = "a handler does nothing until it is awaited"]
pub struct Guarded<F> {
    unstarted: Option<(Plan, Pin<Box<F>>)>,
    serving: Option<BoxFuture<'static, Response>>,
}

impl<F: Future> Guarded<F> {
    pub fn new(plan: Plan, body: F) -> Self {
        Self { unstarted: Some((plan, Box::pin(body))), serving: None }
    }
}

impl<F: Future<Output: IntoResponse> + Send + 'static> Future for Guarded<F> {
    type Output = Reply<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some((plan, body)) = this.unstarted.take() {
            this.serving = Some(serve(plan, body));
        }
        let serving = this.serving.as_mut().expect("set by the first poll");
        serving.as_mut().poll(context).map(|response| Reply(response, PhantomData))
    }
}

/// A response that remembers the handler's declared type `R`, from which aide infers its schema.
pub struct Reply<R>(Response, PhantomData<fn() -> R>);

impl<R> IntoResponse for Reply<R> {
    fn into_response(self) -> Response {
        self.0
    }
}

/// A handler's body, whatever it returns.
pub(crate) trait Respond: Send + 'static {
    fn poll_response(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Response>;
}

impl<F: Future<Output: IntoResponse> + Send + 'static> Respond for F {
    fn poll_response(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Response> {
        self.poll(context).map(IntoResponse::into_response)
    }
}
