//! Lets a handler outlive its client.
//!
//! axum drops a handler's future when the client hangs up or an outer timeout fires. So the future
//! is polled in place, which costs no task, and is handed to the runtime only if it is dropped.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{runtime::Handle, time::timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::{Engine, task_locals::Captured};
use crate::telemetry::DetachedGauge;

/// Once it has been polled, `future` goes on even if the caller leaves: for `detached_timeout`,
/// plus `extra`.
pub(crate) fn detachable<F: Future<Output: Send> + Send + 'static>(
    engine: &Engine,
    span: Span,
    extra: Duration,
    future: Pin<Box<F>>,
) -> impl Future<Output = F::Output> {
    // Counted from the start, since `drain` may be called just before the server drops it.
    let in_flight = engine.jobs.in_flight.token();
    Detachable { running: Some((future, in_flight)), engine, span, extra, origin: None }
}

struct Detachable<'a, F: Future + Send + 'static> {
    running: Option<(Pin<Box<F>>, TaskTrackerToken)>,
    engine: &'a Engine,
    span: Span,
    extra: Duration,
    /// Noted at the first poll that leaves the future pending.
    origin: Option<Origin>,
}

/// Where the future was polled. It may be dropped on any thread, and outside any task.
struct Origin {
    runtime: Option<Handle>,
    task_locals: Captured,
}

impl<F: Future + Send + 'static> Future for Detachable<'_, F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.get_mut();
        let _entered = this.span.enter();
        // Taken out for the poll, so that a future that panicked is never resumed.
        let mut running = this.running.take().expect("polled after its end");
        let poll = running.0.as_mut().poll(context);
        if poll.is_pending() {
            this.running = Some(running);
            this.origin.get_or_insert_with(|| Origin {
                runtime: Handle::try_current().ok(),
                task_locals: this.engine.task_locals.capture(),
            });
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for Detachable<'_, F> {
    fn drop(&mut self) {
        let Some((mut running, origin)) = self.running.take().zip(self.origin.take()) else {
            return;
        };
        let limit = self.engine.detached_timeout + self.extra;
        let go_on = async move {
            let _counted = DetachedGauge::start();
            if timeout(limit, &mut running.0).await.is_err() {
                tracing::error!(?limit, "dropped a handler that ran too long without a client");
            }
            // The future goes first, so that `drain` sees the write that its drop may start.
            drop(running);
        };
        let job = origin.task_locals.around(Box::pin(go_on.instrument(self.span.clone())));
        let _entered = origin.runtime.as_ref().map(Handle::enter);
        self.engine.jobs.detached_handlers.admit().spawn(job);
    }
}
