//! Lets a query finish in the background although its caller has given up.
//!
//! A query that is dropped midway costs its connection. If deadlines did that to a slow server, it
//! would spend all its time on opening new connections, and never catch up.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::timeout;

use crate::background::{Budget, Load};

/// Past this, the link is taken for dead.
const GRACE: Duration = Duration::from_secs(5);

/// Caps the queries that go on without a caller. Getting a connection counts as a query.
pub(super) struct AbandonedQueries(Budget);

impl AbandonedQueries {
    /// One connection is left out. While the others wait on a dead link, it is free to find a
    /// server that has come back.
    pub(super) fn for_pool_of(connections: usize) -> Self {
        Self(Budget::new("query", Load { jobs: connections.saturating_sub(1), bytes: 0 }))
    }

    /// Wraps `query` so that, if it is dropped, it goes on in the background where there is room.
    pub(super) fn finish<F: Future + Send + 'static>(&self, query: F) -> Finishing<F> {
        Finishing { query: Some(Box::pin(query)), budget: self.0.clone() }
    }
}

pub(super) struct Finishing<F: Future + Send + 'static> {
    query: Option<Pin<Box<F>>>,
    budget: Budget,
}

impl<F: Future + Send + 'static> Future for Finishing<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let query = &mut self.get_mut().query;
        let output = ready!(query.as_mut().expect("polled after its end").as_mut().poll(context));
        *query = None;
        Poll::Ready(output)
    }
}

impl<F: Future + Send + 'static> Drop for Finishing<F> {
    fn drop(&mut self) {
        if let Some(query) = self.query.take()
            && let Some(ticket) = self.budget.try_admit(0)
        {
            ticket.spawn(async move { drop(timeout(GRACE, query).await) });
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::oneshot, time::sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn queries_go_on_for_a_while_on_all_connections_but_one() {
        let abandoned = AbandonedQueries::for_pool_of(3);
        let abandon = |millis| {
            let (end, ended) = oneshot::channel();
            drop(abandoned.finish(async move {
                sleep(Duration::from_millis(millis)).await;
                end.send(())
            }));
            async { ended.await.is_ok() }
        };
        let ended = futures_util::future::join_all([2000, 6000, 2000].map(abandon)).await;
        assert_eq!(ended, [true, false, false]);
    }
}
