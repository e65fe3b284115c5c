//! Lets a handler outlive its client.
//!
//! axum drops a request's future when the client hangs up or a timeout fires. So the future is
//! polled in place, which costs no task, and is handed to the runtime only if it is dropped.
//!
//! What is handed over depends on who drops it:
//!
//! - The layer wraps the request in a [`KeepRunning`]. If that is dropped, all that is inside goes
//!   on, so the handler stays within its middleware's task-locals, and the middleware finishes.
//! - Each try at a key is a [`Detachable`]. It goes on alone if something inside the layer drops
//!   it, such as a timeout, or if there is no layer, as for `once` in a queue consumer.
//!
//! Only a try whose work has started goes on. One that is still in the queue or at its claim is
//! dropped, with the request's body, and its claim is withdrawn.
//!
//! A request goes on while such a try is under way, and to its end once a handler has started. So a
//! waiter and an unprotected route stop at once. However a request comes apart, it counts once, and
//! its time runs from when it was first left.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::poll_fn;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::SetOnce,
    time::{Instant, timeout_at},
};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::{Engine, task_locals::Captured};
use crate::{background::Ticket, identity::Caller, telemetry::DetachedGauge};

tokio::task_local! {
    /// The request whose [`KeepRunning`] is being polled.
    static REQUEST: Arc<Mutex<Request>>;
    /// The innermost try that is being polled.
    static TRY: Arc<TryState>;
}

/// What a request's future and the tries inside it share.
#[derive(Default)]
struct Request {
    /// Those whose work has started.
    tries_under_way: usize,
    /// The one that the client waits for. A try within it has that work for its caller.
    outermost: Weak<TryState>,
    has_started_handler: bool,
    /// `Some` while the request is to go on without its client.
    allowance: Option<Allowance>,
    left_at: Option<Instant>,
    ticket: Weak<Ticket>,
    gauge: Weak<DetachedGauge>,
}

/// What a try's future shares with the code inside it.
struct TryState {
    allowance: Allowance,
    held_bytes: usize,
    stage: Mutex<Stage>,
    caller_left: SetOnce<()>,
}

enum Stage {
    Unstarted,
    /// It is `None` outside the layer, and once the try has gone on alone.
    Started(Option<UnderWay>),
}

/// How long a future may go on without its caller, and on whose account.
#[derive(Clone)]
struct Allowance {
    engine: Arc<Engine>,
    caller: Caller,
    span: Span,
    limit: Duration,
    /// Held from the start, since `drain` may be called just before the server drops the future.
    _in_flight: TaskTrackerToken,
}

/// Where and when a future was first left pending. It may be dropped on any thread, and outside
/// any task.
struct Origin {
    runtime: Option<Handle>,
    task_locals: Captured,
    span: Span,
    time: Instant,
}

impl Origin {
    fn here(engine: &Engine) -> Self {
        Self {
            runtime: Handle::try_current().ok(),
            task_locals: engine.task_locals.capture(),
            span: Span::current(),
            time: Instant::now(),
        }
    }

    /// The time on its runtime's clock.
    fn now(&self) -> Instant {
        let _entered = self.runtime.as_ref().map(Handle::enter);
        Instant::now()
    }
}

/// Says that the current try goes on from here, even if its caller leaves.
pub(super) fn work_starts() {
    let _ = TRY.try_with(|state| {
        let mut stage = state.stage.lock();
        if let Stage::Unstarted = *stage {
            let under_way = REQUEST.try_with(|request| UnderWay::begin(request, state));
            *stage = Stage::Started(under_way.ok());
        }
    });
}

/// Whether the current try goes on without its caller.
pub(super) fn caller_has_left() -> bool {
    TRY.try_with(|state| state.caller_left.initialized()).unwrap_or(false)
}

/// Returns once the current try goes on without its caller.
pub(super) async fn until_caller_leaves() {
    match TRY.try_with(Arc::clone) {
        Ok(state) => *state.caller_left.wait().await,
        Err(_) => std::future::pending().await,
    }
}

/// How much memory the current try holds while it waits.
pub(super) fn held_bytes() -> usize {
    TRY.try_with(|state| state.held_bytes).unwrap_or(0)
}

/// Says that a handler starts, so its request goes on to the end even after the handler has
/// returned. It does nothing outside a try, as for a safe method.
pub(crate) fn handler_starts() {
    work_starts();
    let _ = REQUEST.try_with(|request| {
        let mut request = request.lock();
        request.has_started_handler |= request.tries_under_way > 0;
    });
}

/// The future of a request that has passed the [`Idempotency`](crate::Idempotency) layer. Once a
/// protected handler has started, dropping it moves it to a task of its own.
#[must_use = "a request does nothing until it is awaited"]
pub struct KeepRunning<F: Future + Send + 'static> {
    running: Option<Running<F>>,
}

struct Running<F> {
    future: Pin<Box<F>>,
    /// Made by the first poll, unless that is inside another layer, which then looks after it.
    request: Option<Arc<Mutex<Request>>>,
    origin: Option<Origin>,
}

impl<F: Future + Send + 'static> KeepRunning<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { running: Some(Running { future: Box::pin(future), request: None, origin: None }) }
    }
}

impl<F: Future + Send + 'static> Future for KeepRunning<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out for the poll, so that a future that panicked is never resumed.
        let mut running = self.running.take().expect("polled after its end");
        if running.request.is_none() && REQUEST.try_with(|_| ()).is_err() {
            running.request = Some(Arc::default());
        }
        let mut poll = || running.future.as_mut().poll(context);
        let poll = match &running.request {
            Some(request) => REQUEST.sync_scope(Arc::clone(request), poll),
            None => poll(),
        };
        if poll.is_pending() {
            if let (Some(request), None) = (&running.request, &running.origin) {
                let engine = request.lock().allowance.as_ref().map(|it| Arc::clone(&it.engine));
                running.origin = engine.as_deref().map(Origin::here);
            }
            self.running = Some(running);
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for KeepRunning<F> {
    fn drop(&mut self) {
        let Some(Running { mut future, request: Some(request), origin: Some(origin) }) =
            self.running.take()
        else {
            return;
        };
        let Some(allowance) = request.lock().allowance.clone() else { return };
        request.lock().left_at = Some(origin.now());
        let outermost = request.lock().outermost.upgrade();
        outermost.inspect(|state| _ = state.caller_left.set(()));
        let shared = Arc::clone(&request);
        let while_needed = poll_fn(move |context| {
            let poll = REQUEST.sync_scope(Arc::clone(&shared), || future.as_mut().poll(context));
            if poll.is_ready() || shared.lock().allowance.is_none() {
                return Poll::Ready(());
            }
            Poll::Pending
        });
        detach(Box::pin(while_needed), &request, allowance, origin);
    }
}

impl<F: Future + Send + 'static> fmt::Debug for KeepRunning<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeepRunning").finish_non_exhaustive()
    }
}

/// Once `future` has called [`work_starts`], it goes on even if the caller leaves: for
/// `detached_timeout`, plus `extra`. Until then it is dropped with its caller. It keeps `held_bytes` of a
/// request's body in memory.
pub(super) fn detachable_once_started<F: Future + Send + 'static>(
    engine: &Arc<Engine>,
    caller: Caller,
    span: Span,
    extra: Duration,
    held_bytes: usize,
    future: Pin<Box<F>>,
) -> impl Future<Output = F::Output> + use<F> {
    let allowance = Allowance {
        engine: Arc::clone(engine),
        caller,
        span,
        limit: engine.detached_timeout + extra,
        _in_flight: engine.jobs.in_flight.token(),
    };
    let (stage, caller_left) = (Mutex::new(Stage::Unstarted), SetOnce::new());
    let state = Arc::new(TryState { allowance, held_bytes, stage, caller_left });
    Detachable(Some(Try { future, state, origin: None }))
}

struct Detachable<F: Future + Send + 'static>(Option<Try<F>>);

struct Try<F> {
    future: Pin<Box<F>>,
    state: Arc<TryState>,
    origin: Option<Origin>,
}

impl<F: Future + Send + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out for the poll, so that a future that panicked is never resumed.
        let mut running = self.0.take().expect("polled after its end");
        let Try { future, state, origin } = &mut running;
        let poll = state.allowance.span.in_scope(|| {
            let poll = TRY.sync_scope(Arc::clone(state), || future.as_mut().poll(context));
            if poll.is_pending() {
                origin.get_or_insert_with(|| Origin::here(&state.allowance.engine));
            }
            poll
        });
        if poll.is_pending() {
            self.0 = Some(running);
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        let Some(Try { future, state, origin: Some(origin) }) = self.0.take() else { return };
        let stage = std::mem::replace(&mut *state.stage.lock(), Stage::Started(None));
        let Stage::Started(under_way) = stage else {
            // A claim that is in flight needs the runtime for its withdrawal.
            let _entered = origin.runtime.as_ref().map(Handle::enter);
            return origin.span.in_scope(|| drop(future));
        };
        let request = under_way.map(|under_way| Arc::clone(&under_way.0)).unwrap_or_default();
        let (allowance, _) = (state.allowance.clone(), state.caller_left.set(()));
        detach(Box::pin(TRY.scope(state, future)), &request, allowance, origin);
    }
}

/// Tells a request that a try is under way inside it, until this is dropped.
struct UnderWay(Arc<Mutex<Request>>);

impl UnderWay {
    fn begin(request: &Arc<Mutex<Request>>, of: &Arc<TryState>) -> Self {
        let mut state = request.lock();
        state.tries_under_way += 1;
        if state.allowance.is_none() {
            (state.allowance, state.outermost) = (Some(of.allowance.clone()), Arc::downgrade(of));
        }
        Self(Arc::clone(request))
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        let mut request = self.0.lock();
        request.tries_under_way -= 1;
        if request.tries_under_way == 0 && !request.has_started_handler {
            request.allowance = None;
        }
    }
}

/// Runs `future` on a task of its own, for as long as `allowance` says.
fn detach<F: Future + Send + 'static>(
    mut future: Pin<Box<F>>,
    request: &Mutex<Request>,
    allowance: Allowance,
    origin: Origin,
) {
    let (now, left_at) = (origin.now(), request.lock().left_at);
    // A try that was dropped with its request, because that ran out of time, gets no more.
    let deadline = left_at.map_or(now, |left_at| left_at.max(origin.time)) + allowance.limit;
    if left_at.is_some() && deadline <= now {
        return drop(future);
    }
    let (ticket, gauge) = allowance.span.in_scope(|| {
        let request = &mut *request.lock();
        let admit =
            || allowance.engine.jobs.detached_handlers.admit().charged_to(allowance.caller.0);
        (shared(&mut request.ticket, admit), shared(&mut request.gauge, DetachedGauge::start))
    });
    let go_on = async move {
        if timeout_at(deadline, &mut future).await.is_err() {
            let Allowance { span, limit, .. } = &allowance;
            let _entered = span.enter();
            tracing::error!(?limit, "dropped a handler that ran too long without a client");
        }
        // The future goes first, so that `drain` sees the write that its drop may start.
        drop((future, gauge, allowance));
    };
    let job = origin.task_locals.around(Box::pin(go_on.instrument(origin.span)));
    let _entered = origin.runtime.as_ref().map(Handle::enter);
    ticket.spawn_shared(job);
}

/// The value that another part of the request still holds, or else a new one.
fn shared<T>(place: &mut Weak<T>, make: impl FnOnce() -> T) -> Arc<T> {
    let value = place.upgrade().unwrap_or_else(|| Arc::new(make()));
    *place = Arc::downgrade(&value);
    value
}
