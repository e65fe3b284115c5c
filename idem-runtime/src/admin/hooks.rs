//! How the app hears of an operation that is parked or has ended, and how long those are kept.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::summary::{History, Unfinished};
use crate::{
    engine::{
        Engine,
        operations::{setup::HookFn, state::OperationState},
        policy,
    },
    web::idempotency::Idempotency,
};

/// What an [`on_parked`](Idempotency::on_parked) or [`on_ended`](Idempotency::on_ended) function may
/// return: `()`, or a future of `()` or of a `Result`. `M` only tells those apart.
pub trait Alerting<M>: Send + 'static {
    /// Says whether the alert has gone out.
    #[doc(hidden)]
    fn finish(self) -> BoxFuture<'static, bool>;
}

impl Alerting<()> for () {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async { true })
    }
}

impl<F: Future<Output = ()> + Send + 'static> Alerting<[(); 1]> for F {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async {
            self.await;
            true
        })
    }
}

impl<F: Future<Output = Result<T, E>> + Send + 'static, T, E: fmt::Display> Alerting<[(); 2]>
    for F
{
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async {
            self.await
                .inspect_err(
                    |error| tracing::warn!(%error, "`on_parked` or `on_ended` failed, and will be called again"),
                )
                .is_ok()
        })
    }
}

/// Calls the app's `function` with the `view` that it has of an operation.
fn hook<V: 'static, A: Alerting<M>, M>(
    view: fn(&Engine, &OperationState) -> Option<V>,
    function: impl Fn(V) -> A + Send + Sync + 'static,
) -> HookFn {
    Arc::new(move |engine, state| match view(engine, state) {
        Some(view) => function(view).finish(),
        None => ().finish(),
    })
}

impl Idempotency {
    /// Calls `function` for each operation that is parked, at least once and on one instance at a
    /// time. After a panic or an `Err` it is called again a minute later.
    ///
    /// ```
    /// # async fn page_someone(_: String) {}
    /// let idempotency = idem_runtime::Idempotency::default()
    ///     .on_parked(|parked| page_someone(format!("{} needs you", parked.summary.id)));
    /// ```
    #[must_use]
    pub fn on_parked<A: Alerting<M>, M>(
        self,
        function: impl Fn(Unfinished) -> A + Send + Sync + 'static,
    ) -> Self {
        self.with(|engine| engine.setup.on_parked = Some(hook(Unfinished::of, function)))
    }

    /// Calls `function` for each operation that is finished, undone or closed, so that the app's own
    /// tables can follow. It is called as [`on_parked`](Self::on_parked) is: in the background, at least
    /// once, and again after a panic or an `Err`. If no instance has the function any more, the call is
    /// given up when the operation's history runs out.
    ///
    /// ```
    /// use idem_runtime::operations::Ending;
    /// # async fn mark_settled_by_hand(_: Option<String>) -> std::io::Result<()> { Ok(()) }
    ///
    /// let idempotency = idem_runtime::Idempotency::default().on_ended(async |history| {
    ///     match history.summary.ending {
    ///         Some(Ending::Closed) => mark_settled_by_hand(history.summary.subject).await,
    ///         _ => Ok(()),
    ///     }
    /// });
    /// ```
    #[must_use]
    pub fn on_ended<A: Alerting<M>, M>(
        self,
        function: impl Fn(History) -> A + Send + Sync + 'static,
    ) -> Self {
        self.with(|engine| engine.setup.on_ended = Some(hook(History::of, function)))
    }

    /// Calls `link` with the span of each try that has no client, before that is entered, and with the W3C
    /// `traceparent` header of the request that began the operation. It is not called if that had none.
    ///
    /// The span has the header as its field `traceparent` in any case. Use this to add a link that your
    /// tracing backend can follow, as with `add_link` of `tracing-opentelemetry`.
    #[must_use]
    pub fn link_traces(self, link: impl Fn(&tracing::Span, &str) + Send + Sync + 'static) -> Self {
        self.with(|engine| engine.setup.link_traces = Some(Arc::new(link)))
    }

    /// How long an operation that has ended can be found, counted from the end of its `ttl`: seven days
    /// by default. Its labels and its subject are kept for that long, and a finished saga holds that
    /// subject. It applies to the operations that begin from now on.
    ///
    /// A shorter time saves little space if the client chose the key. The operation then stays for the
    /// seven days without its history, so that a new use of that key gets new downstream keys.
    #[must_use]
    pub fn keep_history_for(self, time: Duration) -> Self {
        self.with(|engine| engine.setup.history = time.min(policy::LONGEST))
    }

    /// Limits how long a parked operation is kept. By default, it stays until it is settled.
    ///
    /// Past the limit it is dropped, an error is logged, and its key is as new. Give every instance
    /// that shares the namespace the same value. One that was parked under a longer limit, or under
    /// none, may stay for that long.
    ///
    /// # Panics
    ///
    /// If `time` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn keep_parked_for(self, time: Duration) -> Self {
        let time = policy::checked("keep_parked_for", time);
        self.with(|engine| engine.setup.parked_for = Some(time))
    }
}
