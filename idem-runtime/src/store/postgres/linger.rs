//! Lets a step of sqlx's finish although its caller has given up.
//!
//! A step that is dropped midway costs its connection. If deadlines did that to a slow server, it
//! would spend all its time on opening new connections, and never catch up.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{runtime::Handle, sync::Semaphore, time::timeout};

/// Past this, the link is taken for dead.
const GRACE: Duration = Duration::from_secs(5);

/// The right to go on without a caller.
pub(super) struct Lingerers(Arc<Semaphore>);

impl Lingerers {
    /// One connection is left out. It is free to find a server that has come back, while the others
    /// wait on a dead link or in sqlx's growing pauses.
    pub(super) fn for_pool_of(connections: usize) -> Self {
        Self(Arc::new(Semaphore::new(connections.saturating_sub(1))))
    }

    pub(super) fn admit<F: Future + Send + 'static>(&self, step: F) -> Lingering<'_, F> {
        Lingering { step: Some(Box::pin(step)), lingerers: self }
    }
}

pub(super) struct Lingering<'a, F: Future + Send + 'static> {
    step: Option<Pin<Box<F>>>,
    lingerers: &'a Lingerers,
}

impl<F: Future + Send + 'static> Future for Lingering<'_, F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let step = &mut self.get_mut().step;
        let output = ready!(step.as_mut().expect("polled after its end").as_mut().poll(context));
        *step = None;
        Poll::Ready(output)
    }
}

impl<F: Future + Send + 'static> Drop for Lingering<'_, F> {
    fn drop(&mut self) {
        if let Some(step) = self.step.take()
            && let Ok(runtime) = Handle::try_current()
            && let Ok(permit) = Arc::clone(&self.lingerers.0).try_acquire_owned()
        {
            runtime.spawn(async move {
                drop(timeout(GRACE, step).await);
                drop(permit);
            });
        }
    }
}
