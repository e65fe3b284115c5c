//! Fails each step of a saga in turn.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, body::Body, response::Response};
use http::Request;

use super::crash::{buffered, call};
use crate::engine::steps::injector::{CrashInjector, Moment};

/// Calls `test` twice for each step of a [`Saga`](crate::Saga), and a last time with no failure. It
/// returns the number of failures.
///
/// A step fails once before it starts, and once after its closure has returned, as when a reply is
/// lost. The try then ends as it would after `?`. A step of `run` fails for good: the deadline passes,
/// and `undo` runs at once. So this tries your undo at each place where `run` can stop. A step of
/// `then` or `undo` fails once, and is tried again at once.
///
/// Give each call of `test` a new app, or at least a new key.
///
/// ```
/// # use std::sync::{Arc, atomic::{AtomicI32, Ordering::SeqCst}};
/// # use axum::{Router, http::Request, routing::post};
/// # use idem_runtime::{testing::fail_each_step, *};
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Sale;
/// # impl Saga for Sale {
/// #     const NAME: &'static str = "sale";
/// #     type State = Arc<AtomicI32>;
/// #     type Answer = ();
/// #     async fn run(&self, paid: &Self::State, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
/// #         steps.run("charge", async move |_| Ok::<_, Failure>(paid.store(5, SeqCst))).await?;
/// #         Ok(Outcome::Finished(()))
/// #     }
/// #     async fn undo(&self, paid: &Self::State, steps: &mut Steps) -> Result<(), Failure> {
/// #         steps.run("refund", async move |_| Ok(paid.store(0, SeqCst))).await
/// #     }
/// # }
/// # #[idempotent(scope = "global")]
/// # async fn pay(steps: Steps) -> Result<(), Refusal> { steps.start(Sale).await }
/// # fn app(paid: Arc<AtomicI32>) -> Router {
/// #     Router::new().route("/pay", post(pay)).layer(Idempotency::default().saga::<Sale>(paid))
/// # }
/// # #[tokio::main] async fn main() {
/// fail_each_step(async |failing| {
///     let paid = Arc::new(AtomicI32::new(0));
///     let request = Request::post("/pay").header("idempotency-key", "1").body(()).unwrap();
///     let response = failing.send(&app(paid.clone()), request).await;
///     let expected = if response.status().is_success() { 5 } else { 0 };
///     assert_eq!(paid.load(SeqCst), expected, "{failing}");
/// })
/// .await;
/// # }
/// ```
///
/// # Panics
///
/// If the request reaches no step at all.
pub async fn fail_each_step(mut test: impl AsyncFnMut(FailingStep)) -> usize {
    let mut point = 0;
    loop {
        let failing = FailingStep { point, struck: Arc::default() };
        test(failing.clone()).await;
        if failing.struck.get().is_none() {
            assert!(point > 0, "the request reached no step: was it refused or replayed?");
            return point;
        }
        point += 1;
    }
}

/// One failure of [`fail_each_step`]. Once it has happened, it displays as its place.
#[derive(Clone, Debug)]
pub struct FailingStep {
    point: usize,
    struck: Arc<OnceLock<(String, Moment)>>,
}

impl FailingStep {
    /// Sends `request`, fails its step, and takes the operation to its end. It returns the response to
    /// the client's retry after that.
    pub async fn send(&self, router: &Router, request: Request<impl Into<Body>>) -> Response {
        let (Self { point, struck }, reached) = (self.clone(), Arc::new(AtomicUsize::new(0)));
        let passed = Arc::clone(&reached);
        let strikes = Arc::new(move |step: &str, moment| {
            moment != Moment::AfterCheckpoint
                && passed.fetch_add(1, SeqCst) == point
                && struck.set((step.to_owned(), moment)).is_ok()
        });
        let retry = buffered(request).await;
        let mut first = retry.clone().map(Body::from);
        first.extensions_mut().insert(CrashInjector { strikes, is_for_good: true });
        let status = call(router, first).await.status();
        assert!(
            reached.load(SeqCst) >= point,
            "the request got {status} and skipped steps that it had reached before; if it was \
             replayed, give each round a new app or a new key"
        );
        call(router, retry.map(Body::from)).await
    }
}

impl fmt::Display for FailingStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.struck.get() {
            None => write!(f, "no failure"),
            Some((step, Moment::BeforeStart)) => write!(f, "{step:?} fails before it starts"),
            Some((step, _)) => write!(f, "{step:?} fails after its closure has returned"),
        }
    }
}
