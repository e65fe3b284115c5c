//! Crashes a handler at each of its checkpoints in turn.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, body::Body, response::Response};
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use tower_service::Service;

use crate::engine::steps::injector::{CrashInjector, Moment};

/// Calls `test` once for each point at which a handler with [`Steps`](crate::Steps) could crash,
/// and a last time with no crash. It returns the number of points.
///
/// There are two for each step: when its closure has returned, and when its checkpoint is written.
/// The steps of a saga's `then` and `undo` count too. Those methods run before the response is
/// returned, and again at once if it was crashed, so the test can check its end.
/// Give each call of `test` a new app, or at least a new key.
///
/// ```
/// # use std::{collections::HashSet, sync::{Arc, Mutex}};
/// # use axum::{Router, extract::State, http::{Request, StatusCode}, routing::post};
/// # use idem_runtime::{Idempotency, Steps, idempotent, testing::crash_at_each_point};
/// # type Charges = Arc<Mutex<HashSet<String>>>;
/// # #[idempotent(scope = "global")]
/// # async fn pay(State(charges): State<Charges>, mut steps: Steps) -> Result<(), ()> {
/// #     let charge = async |key: _| Ok(charges.lock().unwrap().insert(format!("{key}")));
/// #     steps.run("charge", charge).await.map(drop)
/// # }
/// # fn app(charges: Charges) -> Router {
/// #     Router::new().route("/pay", post(pay)).with_state(charges).layer(Idempotency::default())
/// # }
/// # #[tokio::main] async fn main() {
/// crash_at_each_point(async |crash| {
///     let charges = Charges::default();
///     let request = Request::post("/pay").header("idempotency-key", "1").body(()).unwrap();
///     let response = crash.send(&app(charges.clone()), request).await;
///     assert_eq!(response.status(), StatusCode::OK, "{crash}");
///     assert_eq!(charges.lock().unwrap().len(), 1, "{crash}");
/// })
/// .await;
/// # }
/// ```
///
/// # Panics
///
/// If the request reaches no checkpoint at all, or fewer than in the round before. The test would
/// then check less than it seems to.
pub async fn crash_at_each_point(mut test: impl AsyncFnMut(Crash)) -> usize {
    let mut point = 0;
    loop {
        let crash = Crash { point, struck: Arc::default() };
        test(crash.clone()).await;
        if crash.struck.get().is_none() {
            assert!(point > 0, "the request reached no checkpoint: was it refused or replayed?");
            return point;
        }
        point += 1;
    }
}

/// One crash of [`crash_at_each_point`]. Once it has happened, it displays as its place.
///
/// The handler is dropped and an open transaction rolls back, as in a real crash. The key is
/// released at once, so the test need not wait for a lease.
#[derive(Clone, Debug)]
pub struct Crash {
    point: usize,
    struck: Arc<OnceLock<(String, Moment)>>,
}

impl Crash {
    /// Sends `request`, crashes its handler, and returns the response to the client's retry.
    pub async fn send(&self, router: &Router, request: Request<impl Into<Body>>) -> Response {
        let request = buffered(request).await;
        match self.interrupt(router, request.clone()).await {
            Some(response) => response,
            None => {
                let mut retry = request.map(Body::from);
                retry
                    .extensions_mut()
                    .insert(CrashInjector { strikes: Arc::new(|_, _| false), is_for_good: false });
                call(router, retry).await
            }
        }
    }

    /// Sends `request` and crashes its handler, with no retry. Use it to test recovery.
    ///
    /// There is a response only in the last round, which has no crash.
    pub async fn interrupt(
        &self,
        router: &Router,
        request: Request<impl Into<Body>>,
    ) -> Option<Response> {
        let (Self { point, struck }, reached) = (self.clone(), Arc::new(AtomicUsize::new(0)));
        let passed = Arc::clone(&reached);
        let mut request = request.map(Into::into);
        let strikes = Arc::new(move |step: &str, moment| {
            moment != Moment::BeforeStart
                && passed.fetch_add(1, SeqCst) == point
                && struck.set((step.to_owned(), moment)).is_ok()
        });
        request.extensions_mut().insert(CrashInjector { strikes, is_for_good: false });
        let response = call(router, request).await;
        if self.struck.get().is_some() {
            return None;
        }
        assert!(
            reached.load(SeqCst) == point,
            "the request got {} and skipped checkpoints that it had reached before; if it was \
             replayed, give each round a new app or a new key",
            response.status()
        );
        Some(response)
    }
}

/// The request with its whole body, so that it can be sent twice.
pub(super) async fn buffered(request: Request<impl Into<Body>>) -> Request<Bytes> {
    let (parts, body) = request.into_parts();
    let body = body.into().collect().await.expect("the request's body failed").to_bytes();
    Request::from_parts(parts, body)
}

pub(super) async fn call(router: &Router, request: Request<Body>) -> Response {
    // A router is always ready, and never fails.
    let Ok(response) = router.clone().call(request).await;
    response
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.struck.get() {
            None => write!(f, "no crash"),
            Some((step, Moment::AfterCheckpoint)) => {
                write!(f, "a crash after {step:?} is recorded")
            }
            Some((step, _)) => write!(f, "a crash before {step:?} is recorded"),
        }
    }
}
