//! Lets a handler outlive its client.
//!
//! axum drops a handler's future when the client hangs up or an outer timeout fires. So the future
//! is polled in place, which costs no task, and is handed to the runtime only if it is dropped.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::runtime::Handle;
use tracing::{Instrument, Span};

use super::{Engine, Task, Tried, Work, claim_and_run};
use crate::telemetry::Clientless;

/// One try at a key, which goes on to its end even if the caller leaves.
pub(super) fn try_key<W: Work>(
    engine: &Arc<Engine>,
    task: Task,
    work: W,
    span: Span,
) -> impl Future<Output = Tried<W>> + use<W> {
    // Counted from the start, since `drain` may be called just before the server drops it.
    let in_flight = engine.in_flight.token();
    let limit = engine.detached_timeout;
    let engine = Arc::clone(engine);
    let future = Box::pin(async move {
        let _in_flight = in_flight;
        claim_and_run(&engine, &task, work).await
    });
    Detachable { future: Some(future), span, limit, runtime: None }
}

struct Detachable<F: Future + Send + 'static> {
    future: Option<Pin<Box<F>>>,
    span: Span,
    limit: Duration,
    /// Where it was polled. It may be dropped on any thread.
    runtime: Option<Handle>,
}

impl<F: Future + Send + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.get_mut();
        let _entered = this.span.enter();
        // Taken out for the poll, so that a future that panicked is never resumed.
        let mut future = this.future.take().expect("polled after its end");
        let poll = future.as_mut().poll(context);
        if poll.is_pending() {
            this.future = Some(future);
            this.runtime = this.runtime.take().or_else(|| Handle::try_current().ok());
        }
        poll
    }
}

impl<F: Future + Send + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        let Some(future) = self.future.take() else { return };
        let limit = self.limit;
        let go_on = async move {
            let _counted = Clientless::start();
            if tokio::time::timeout(limit, future).await.is_err() {
                tracing::error!(?limit, "dropped a handler that ran too long without a client");
            }
        };
        let _entered = self.runtime.as_ref().map(Handle::enter);
        spawn(go_on.instrument(self.span.clone()));
    }
}

/// Outside a runtime the future is dropped, and the key's lease runs out as after a crash.
pub(super) fn spawn(future: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(future);
    }
}
