//! `Steps` as an extractor, the response parts that go with it, and the functions of routes.

use std::{convert::Infallible, fmt::Display, sync::Arc, time::Duration};

use axum::{
    extract::{FromRequestParts, MatchedPath},
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use http::{Method, request::Parts};

use super::{exchange::Exchange, idempotency::Idempotency, response::capture};
use crate::{
    engine::{
        policy,
        steps::{functions::Function, handle::Steps, slot::StepsSlot},
    },
    telemetry,
};

/// Each route is watched for as long as the app runs, so a client must not be able to make up more.
fn route(method: &Method, pattern: &str) -> Arc<str> {
    const KNOWN: [&str; 10] =
        ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS", "TRACE", "CONNECT", "QUERY"];
    let method = KNOWN.into_iter().find(|known| method == known).unwrap_or("OTHER");
    format!("{method} {pattern}").into()
}

#[track_caller]
fn declared_route(method: &Method, pattern: &str) -> Arc<str> {
    assert!(pattern.starts_with('/'), "a route starts with `/`, unlike {pattern:?}");
    route(method, pattern)
}

impl<S: Sync> FromRequestParts<S> for Steps {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Response> {
        let steps = Exchange::for_extractor(parts, "Steps").and_then(|exchange| {
            let pattern = parts.extensions.get().map_or("", MatchedPath::as_str);
            let slot =
                || StepsSlot::new(route(&parts.method, pattern), parts.extensions.get().cloned());
            exchange.steps.get_or_init(slot).lend().ok_or_else(|| {
                telemetry::misconfigured("`Steps` was extracted twice: take one, and lend it out")
            })
        });
        steps.map_err(|refusal| Exchange::reject(parts, &refusal))
    }
}

#[cfg(feature = "aide")]
impl aide::OperationInput for Steps {}

/// A response part that stores and sends the response, and leaves the rest of the work to the
/// route's [recovery function](Idempotency::recover), which starts at once.
///
/// ```
/// # use axum::{Json, http::StatusCode, response::IntoResponse};
/// # use idem_runtime::{Continue, Steps, idempotent};
/// #[idempotent(scope = "global")]
/// async fn order(mut steps: Steps, Json(email): Json<String>) -> Result<impl IntoResponse, StatusCode> {
///     let email = steps.run("order", async |_| Ok::<_, StatusCode>(email)).await?;
///     Ok((StatusCode::ACCEPTED, Continue, Json(email)))
/// }
/// ```
///
/// Retries replay that response throughout. The function's own response only says whether it has
/// finished: after a 5xx, 408, 425 or 429 it is called again. The operation is never undone by
/// itself, and is parked at its deadline. With a status of 400 or more this part is ignored, and in
/// a handler without [`Steps`] it gives 500.
#[derive(Clone, Copy, Debug)]
pub struct Continue;

/// A response part that tells an operator why a try with [`Steps`] has failed. The client never
/// sees it. It is stored with the operation, up to 1 KiB of it.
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

impl IntoResponseParts for Continue {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

impl IntoResponseParts for FailureMessage {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

impl Idempotency {
    /// Finishes a route's operations that have begun their [`Steps`] and then lain unfinished for
    /// `after`, as when the process died and the client never came back.
    ///
    /// One instance takes the key and calls `function`. That reads what the handler
    /// [`recorded`](Steps::recorded), goes on in further steps, and returns the response that a late
    /// retry will get. It has no request, so the handler must record what it needs in its first step.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use axum::http::{Method, StatusCode};
    /// # use idem_runtime::{Idempotency, Steps};
    /// # async fn charge(_: String, _: u32) -> Result<String, StatusCode> { Ok("ch_1".into()) }
    /// async fn finish(mut steps: Steps) -> Result<String, StatusCode> {
    ///     let cents = steps.recorded("order").await.ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    ///     steps.run("charge", async |key| charge(key.to_string(), cents).await).await
    /// }
    ///
    /// let after = Duration::from_secs(10);
    /// let idempotency = Idempotency::default().recover(Method::POST, "/buy", after, finish);
    /// ```
    ///
    /// - `pattern` is the route as the router has it, with the prefix of any `nest`.
    /// - A panic, a 5xx, 408, 425 or 429 is a failure. The pause before the next try doubles from
    ///   `after`, up to an hour, until the deadline. Any other 4xx is a final refusal.
    /// - Once `function` has begun a step, a late retry runs it too, and never the handler.
    /// - It also does the work that a handler leaves with [`Continue`].
    ///
    /// # Panics
    ///
    /// If `pattern` does not start with `/`, or `after` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn recover<F>(
        self,
        method: Method,
        pattern: &str,
        after: Duration,
        function: impl Fn(Steps) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let (route, recover) =
            (declared_route(&method, pattern), (policy::checked("after", after), erased(function)));
        self.with(|engine| {
            engine.functions.routes.entry(route).or_default().recover = Some(recover)
        })
    }

    /// Undoes a route's operations that have begun their [`Steps`] and then ended with a final 4xx,
    /// or passed their deadline, or that an operator has asked to undo.
    ///
    /// The decision is recorded first, and from then on nothing goes forward. `function` takes
    /// `Steps` as a recovery function does, and its own steps are recorded and resumed alike.
    ///
    /// ```
    /// # use axum::http::{Method, StatusCode};
    /// # use idem_runtime::{Idempotency, Steps};
    /// # async fn find_charge(_: String) -> Result<Option<String>, StatusCode> { Ok(None) }
    /// # async fn refund_charge(_: String, _: &str) -> Result<(), StatusCode> { Ok(()) }
    /// async fn refund(mut steps: Steps) -> Result<StatusCode, StatusCode> {
    ///     // A charge that is not recorded may still have happened. Its key finds it.
    ///     let key = steps.key("charge").to_string();
    ///     if let Some(charge) = steps.run("find", async |_| find_charge(key).await).await? {
    ///         steps.run("refund", async |key| refund_charge(key.to_string(), &charge).await).await?;
    ///     }
    ///     Ok(StatusCode::GONE)
    /// }
    ///
    /// let idempotency = Idempotency::default().undo(Method::POST, "/buy", refund);
    /// ```
    ///
    /// - After a 4xx, the client gets that at once and on every retry. Otherwise a retry gets 409
    ///   until the undo has ended, and then the response of `function`.
    /// - Any response but a 5xx finishes it. After a failure, the pause doubles from the route's
    ///   `after`, or from a second. Three hours past the deadline, the operation is parked.
    ///
    /// # Panics
    ///
    /// If `pattern` does not start with `/`.
    #[must_use]
    #[track_caller]
    pub fn undo<F>(
        self,
        method: Method,
        pattern: &str,
        function: impl Fn(Steps) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let (route, undo) = (declared_route(&method, pattern), erased(function));
        self.with(|engine| engine.functions.routes.entry(route).or_default().undo = Some(undo))
    }
}

fn erased<F>(function: impl Fn(Steps) -> F + Send + Sync + 'static) -> Function
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    Arc::new(move |steps, limit| {
        let running = function(steps);
        Box::pin(async move {
            let response = running.await.into_response();
            capture::returned(response, limit).await
        })
    })
}
