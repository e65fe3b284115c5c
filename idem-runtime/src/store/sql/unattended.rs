//! Lets a query finish in the background although its caller has given up.
//!
//! A query that is dropped midway costs its connection. If deadlines did that to a slow server, it
//! would spend all its time on opening new connections, and never catch up.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::background::{Budget, Load};

/// Past this, the link is taken for dead.
const GRACE: Duration = Duration::from_secs(5);

/// If none of a pool's queries ends for this long, its link may be dead and not just slow.
const SILENCE: Duration = Duration::from_millis(500);

/// Caps the queries that go on without a caller. Getting a connection counts as a query.
pub(super) struct BackgroundQueries(Arc<Shared>);

struct Shared {
    /// These go on through a silence. One connection is left out. It is free to find a server that
    /// has come back, while the others wait on a dead link or in the driver's growing pauses.
    patient: Budget,
    /// These go on only while the server answers. There are more of them than connections, since
    /// most are waiting for one.
    further: Budget,
    last_end: Mutex<Instant>,
}

impl BackgroundQueries {
    pub(super) fn for_pool_of(connections: usize) -> Self {
        let budget = |jobs| Budget::new("query", Load { jobs, bytes: 0 });
        let all_but_one = connections.saturating_sub(1);
        Self(Arc::new(Shared {
            patient: budget(all_but_one),
            further: budget(3 * all_but_one),
            last_end: Mutex::new(Instant::now()),
        }))
    }

    /// Wraps `query` so that, if it is dropped, it goes on in the background where there is room.
    pub(super) fn finish<F: Future + Send + 'static>(&self, query: F) -> Finishing<F> {
        Finishing { query: Some(Box::pin(query)), shared: Arc::clone(&self.0) }
    }
}

impl Shared {
    fn note_end(&self) {
        *self.last_end.lock() = Instant::now();
    }

    async fn silence(&self) {
        let deadline = || *self.last_end.lock() + SILENCE;
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    }
}

pub(super) struct Finishing<F: Future + Send + 'static> {
    query: Option<Pin<Box<F>>>,
    shared: Arc<Shared>,
}

impl<F: Future + Send + 'static> Future for Finishing<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let Self { query, shared } = self.get_mut();
        let output = ready!(query.as_mut().expect("polled after its end").as_mut().poll(context));
        *query = None;
        shared.note_end();
        Poll::Ready(output)
    }
}

impl<F: Future + Send + 'static> Drop for Finishing<F> {
    fn drop(&mut self) {
        let Some(query) = self.query.take() else { return };
        let shared = Arc::clone(&self.shared);
        let patient = shared.patient.try_admit(0);
        let is_patient = patient.is_some();
        let Some(ticket) = patient.or_else(|| shared.further.try_admit(0)) else { return };
        ticket.spawn(async move {
            tokio::select! {
                biased;
                () = shared.silence(), if !is_patient => {}
                ended = timeout(GRACE, query) => if ended.is_ok() {
                    shared.note_end();
                },
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::oneshot, time::sleep};

    use super::*;

    /// Gives up a query for each of `millis`, on a pool of three, and says which ran to their end.
    async fn abandon(millis: &[u64]) -> Vec<bool> {
        let background = BackgroundQueries::for_pool_of(3);
        let start = |millis: &u64| {
            let ((end, ended), length) = (oneshot::channel(), Duration::from_millis(*millis));
            drop(background.finish(async move {
                sleep(length).await;
                end.send(())
            }));
            async { ended.await.is_ok() }
        };
        futures_util::future::join_all(millis.iter().map(start)).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_server_finishes_a_query_on_every_connection() {
        assert_eq!(abandon(&[400, 800, 1200, 1600, 2000]).await, [true; 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_server_keeps_all_connections_but_one_and_only_for_a_while() {
        assert_eq!(abandon(&[2000, 6000, 2000]).await, [true, false, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn queries_without_a_caller_do_not_pile_up() {
        assert_eq!(abandon(&[1; 100]).await.iter().filter(|ended| **ended).count(), 8);
    }
}
