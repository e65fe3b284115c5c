//! Replays the cookies that middleware sets, such as a session's.
//!
//! A session layer saves and sets its cookie after the handler has returned. This layer stands
//! outside it:
//!
//! 1. The response passes through the middleware [before it is recorded](super::early).
//! 2. This layer reports the cookies that it sees, and holds the response until it is stored.

use std::{
    convert::Infallible,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, header::SET_COOKIE};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    early::Settled,
    jar::{self, Jar},
};
use crate::{
    engine::detach::KeepRunning,
    refusal::Refusal,
    web::{idempotency::Idempotency, layer::IdempotencyService},
};

/// How long a record waits for the middleware's cookies.
const MIDDLEWARE_TIME: Duration = Duration::from_secs(10);

impl Idempotency {
    /// A layer to use in place of this one, outside middleware that sets cookies, such as a
    /// session layer.
    ///
    /// On a route that [replays cookies](crate::Cookies), that middleware's cookies are then
    /// stored with the response. Other routes are served as by the plain layer.
    ///
    /// ```
    /// # use axum::{Extension, Router, routing::post};
    /// # let (idempotency, sessions) = (idem_runtime::Idempotency::default(), Extension(()));
    /// # async fn sign_in() {}
    /// let router: Router = Router::new()
    ///     .route("/sign-in", post(sign_in))
    ///     .layer(sessions)
    ///     .layer(idempotency.cookie_layer());
    /// ```
    pub fn cookie_layer(&self) -> CookieLayer {
        CookieLayer(self.clone())
    }
}

/// The layer that [`Idempotency::cookie_layer`] makes.
#[derive(Clone, Debug)]
#[must_use]
pub struct CookieLayer(Idempotency);

impl<S> Layer<S> for CookieLayer {
    type Service = CookieService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CookieService { inner: self.0.layer(inner) }
    }
}

/// The service that [`CookieLayer`] makes.
#[derive(Clone, Debug)]
pub struct CookieService<S> {
    inner: IdempotencyService<S>,
}

impl<S> Service<Request> for CookieService<S>
where
    S: Service<Request, Error = Infallible, Response: IntoResponse, Future: Send + 'static>,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<Request>::poll_ready(&mut self.inner, context)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let relay =
            Relay(Arc::new(Shared { jar: Jar::of(request.headers()), ..Shared::default() }));
        request.extensions_mut().insert(relay.clone());
        let inner = self.inner.call(request);
        Box::pin(KeepRunning::new(async move {
            let response = inner.await.into_response();
            Ok(relay.finish(response).await)
        }))
    }
}

/// What the layer and the route tell each other during one request.
#[derive(Clone)]
pub(crate) struct Relay(Arc<Shared>);

#[derive(Default)]
struct Shared {
    jar: Jar,
    /// The response has come out of the middleware.
    passed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    settled: Option<oneshot::Receiver<Settled>>,
    replayed: Vec<HeaderValue>,
    seen: Vec<HeaderValue>,
}

impl Relay {
    pub(crate) fn jar(&self) -> Jar {
        self.0.jar.clone()
    }

    pub(crate) fn hold_until(&self, settled: oneshot::Receiver<Settled>) {
        self.0.state.lock().settled = Some(settled);
    }

    /// Takes a replay's cookies out, to be set after the middleware's. The second click still
    /// carries the old session id, and a session layer that finds it gone deletes the cookie.
    pub(crate) fn set_last(&self, replay: &mut HeaderMap) {
        self.0.state.lock().replayed = jar::take_cookies(replay);
    }

    /// Adds to `headers` the cookies that the middleware sets on the response that was handed out.
    pub(crate) async fn add_cookies(&self, headers: &mut HeaderMap) {
        if timeout(MIDDLEWARE_TIME, self.0.passed.notified()).await.is_err() {
            tracing::warn!("middleware held a response too long, so its cookies are not stored");
        }
        for cookie in mem::take(&mut self.0.state.lock().seen) {
            let cookie = self.0.jar.mark(&cookie);
            if !headers.get_all(SET_COOKIE).iter().any(|own| *own == cookie) {
                let _ = headers.try_append(SET_COOKIE, cookie);
            }
        }
    }

    async fn finish(self, mut response: Response) -> Response {
        let seen = response.headers().get_all(SET_COOKIE).iter().cloned().collect();
        let State { settled, replayed, .. } =
            mem::replace(&mut *self.0.state.lock(), State { seen, ..State::default() });
        self.0.passed.notify_one();
        let replayed = replayed.into_iter().filter_map(|cookie| self.0.jar.admit(cookie));
        jar::add_cookies(response.headers_mut(), replayed);
        let Some(settled) = settled else { return response };
        match settled.await {
            Ok(Settled::Answered(_)) => response,
            Ok(Settled::Refused(refusal)) => refusal,
            // The engine's task was stopped, so a `Tx` may not have committed.
            Err(_) => Refusal::StoreUnavailable.into_response(),
        }
    }
}
