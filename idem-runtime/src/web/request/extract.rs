//! The wrappers that the attribute puts around a handler's first and last arguments.

use std::marker::PhantomData;

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;

use super::intake::Intake;
use crate::web::{
    exchange::{Exchange, Stage},
    options::declared::Declared,
};

/// Tells the `Tx` and `Attempt` extractors after it that their handler is annotated.
pub struct First<T>(pub T);

impl<S, T: FromRequestParts<S>> FromRequestParts<S> for First<T> {
    type Rejection = T::Rejection;

    fn from_request_parts(
        parts: &mut Parts,
        state: &S,
    ) -> impl Future<Output = Result<Self, T::Rejection>> + Send {
        Exchange::enter(&mut parts.extensions, Stage::First);
        let extract = T::from_request_parts(parts, state);
        async { extract.await.map(Self) }
    }
}

/// Reads the request, then hands it on to the last argument, be that of either kind of extractor.
pub struct Last<T, D>(pub T, pub Intake, pub PhantomData<fn() -> D>);

/// Keeps the implementation below apart from axum's blanket one.
pub struct Via<M>(PhantomData<M>);

impl<S: Sync, M, T: FromRequest<S, M>, D: Declared> FromRequest<S, Via<M>> for Last<T, D> {
    type Rejection = T::Rejection;

    #[allow(clippy::manual_async_fn, reason = "that would hold a second copy of the request")]
    fn from_request(
        mut request: Request,
        state: &S,
    ) -> impl Future<Output = Result<Self, T::Rejection>> + Send {
        async move {
            let mut intake = Intake::of_head(&mut request, D::RULES);
            intake.read_body(&mut request).await;
            Ok(Self(T::from_request(request, state).await?, intake, PhantomData))
        }
    }
}
