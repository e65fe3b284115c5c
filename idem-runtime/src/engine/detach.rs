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
//! A request goes on while a try is under way, and to its end once a handler has started. So a
//! waiter stops between two tries, and an unprotected route stops at once. However a request comes
//! apart, it counts once, and its time runs from when it was first left.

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
    time::{Instant, timeout_at},
};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::{Engine, task_locals::Captured};
use crate::{background::Ticket, identity::Caller, telemetry::DetachedGauge};

tokio::task_local! {
    /// The request whose [`KeepRunning`] is being polled.
    static REQUEST: Arc<Mutex<Request>>;
}

/// What a request's future and the tries inside it share.
#[derive(Default)]
struct Request {
    tries_under_way: usize,
    has_started_handler: bool,
    /// `Some` while the request is to go on without its client.
    allowance: Option<Allowance>,
    left_at: Option<Instant>,
    ticket: Weak<Ticket>,
    gauge: Weak<DetachedGauge>,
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

/// Says that a handler starts, so its request goes on to the end even after the handler has
/// returned. It does nothing outside a try, as for a safe method.
pub(crate) fn handler_starts() {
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

/// Once it has been polled, `future` goes on even if the caller leaves: for `detached_timeout`,
/// plus `extra`.
pub(crate) fn detachable<F: Future + Send + 'static>(
    engine: &Arc<Engine>,
    caller: Caller,
    span: Span,
    extra: Duration,
    future: Pin<Box<F>>,
) -> impl Future<Output = F::Output> + use<F> {
    let allowance = Allowance {
        engine: Arc::clone(engine),
        caller,
        span,
        limit: engine.detached_timeout + extra,
        _in_flight: engine.jobs.in_flight.token(),
    };
    let under_way = REQUEST.try_with(|request| UnderWay::begin(request, &allowance)).ok();
    Detachable(Some(Try { future, allowance, under_way, origin: None }))
}

struct Detachable<F: Future + Send + 'static>(Option<Try<F>>);

struct Try<F> {
    future: Pin<Box<F>>,
    allowance: Allowance,
    under_way: Option<UnderWay>,
    origin: Option<Origin>,
}

impl<F: Future + Send + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out for the poll, so that a future that panicked is never resumed.
        let mut running = self.0.take().expect("polled after its end");
        let poll = running.allowance.span.in_scope(|| {
            let poll = running.future.as_mut().poll(context);
            if poll.is_pending() {
                running.origin.get_or_insert_with(|| Origin::here(&running.allowance.engine));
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
        if let Some(Try { future, allowance, under_way, origin: Some(origin) }) = self.0.take() {
            let request = under_way.map(|under_way| Arc::clone(&under_way.0)).unwrap_or_default();
            detach(future, &request, allowance, origin);
        }
    }
}

/// Tells a request that a try is under way inside it, until this is dropped.
struct UnderWay(Arc<Mutex<Request>>);

impl UnderWay {
    fn begin(request: &Arc<Mutex<Request>>, allowance: &Allowance) -> Self {
        let mut state = request.lock();
        state.tries_under_way += 1;
        state.allowance.get_or_insert_with(|| allowance.clone());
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
