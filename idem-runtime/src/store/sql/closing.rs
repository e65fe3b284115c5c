//! Closes a pooled connection that is inside one of sqlx's transactions or futures.
//!
//! sqlx has no call for that. When such a value is dropped, it spawns a task that pings the server
//! and then returns the connection. On a dead link that task would keep its place in the pool until
//! TCP gives up, so after a failover no place might be left. A runtime that has shut down drops the
//! task instead of running it, which closes the socket and frees the place.

use std::{
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, ready},
};

use tokio::runtime::{Builder, Handle};

static ENDED_RUNTIME: LazyLock<Option<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().build().ok()?;
    let handle = runtime.handle().clone();
    runtime.shutdown_background();
    Some(handle)
});

/// Drops `holder`, and closes the connection of a sqlx pool that it holds.
///
/// This is for a [`Driver`](super::Driver) that is built on sqlx, of any version. Tasks that the
/// drop spawns never run, and one of those is how sqlx returns a connection to its pool.
pub fn close_now<T>(holder: T) {
    let _entered = ENDED_RUNTIME.as_ref().map(Handle::enter);
    drop(holder);
}

/// Wraps `future` so that [`close_now`] drops it if it is cancelled.
pub fn close_if_cancelled<F: Future>(future: F) -> impl Future<Output = F::Output> {
    Closing(Some(Box::pin(future)))
}

/// Wraps a `future` that drops its connection if it fails, so that this closes the connection. The
/// future must start no task and no timer.
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(super) async fn close_if_failed<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    let poll = |context: &mut Context<'_>| {
        let _entered = ENDED_RUNTIME.as_ref().map(Handle::enter);
        future.as_mut().poll(context)
    };
    std::future::poll_fn(poll).await
}

struct Closing<F>(Option<Pin<Box<F>>>);

impl<F: Future> Future for Closing<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let future = &mut self.get_mut().0;
        let output = ready!(future.as_mut().expect("polled after its end").as_mut().poll(context));
        *future = None;
        Poll::Ready(output)
    }
}

impl<F> Drop for Closing<F> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take() {
            close_now(future);
        }
    }
}
