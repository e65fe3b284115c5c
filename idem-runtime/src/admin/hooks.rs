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

/// What an `on_parked` or `on_ended` function returns. Users never name this or its `Kind`, which only keeps
/// the two implementations from overlapping.
#[diagnostic::on_unimplemented(
    message = "a hook returns `()`, or a `Send` future of `()` or of a `Result`",
    note = "to return a `Result`, write the hook as `move |it| async move {{ .. }}`"
)]
pub trait HookReturn<Kind>: Send + 'static {
    /// Says whether the hook has succeeded.
    fn finish(self) -> BoxFuture<'static, bool>;
}

pub enum Immediate {}
pub enum Awaited {}

impl HookReturn<Immediate> for () {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async { true })
    }
}

impl<F: Future<Output: HookOutput> + Send + 'static> HookReturn<Awaited> for F {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async { self.await.has_succeeded() })
    }
}

#[diagnostic::on_unimplemented(
    message = "an async hook gives `()`, or a `Result` whose error implements `Display`"
)]
pub trait HookOutput {
    fn has_succeeded(self) -> bool;
}

impl HookOutput for () {
    fn has_succeeded(self) -> bool {
        true
    }
}

impl<T, E: fmt::Display> HookOutput for Result<T, E> {
    fn has_succeeded(self) -> bool {
        self.inspect_err(
            |error| tracing::warn!(%error, "`on_parked` or `on_ended` failed, and will be called again"),
        )
        .is_ok()
    }
}

/// Calls the app's `function` with the `view` that it has of an operation.
fn hook<V: 'static, R: HookReturn<Kind>, Kind>(
    view: fn(&Engine, &OperationState) -> Option<V>,
    function: impl Fn(V) -> R + Send + Sync + 'static,
) -> HookFn {
    Arc::new(move |engine, state| match view(engine, state) {
        Some(view) => function(view).finish(),
        None => ().finish(),
    })
}

impl Idempotency {
    /// Calls `function` for each operation that is parked, at least once and on one instance at a
    /// time. It returns `()`, or a future of `()` or of a `Result`. After a panic or an `Err` it is
    /// called again a minute later.
    ///
    /// ```
    /// # async fn page_someone(_: String) {}
    /// let idempotency = idem_runtime::Idempotency::default()
    ///     .on_parked(|parked| page_someone(format!("{} needs you", parked.summary.id)));
    /// ```
    #[must_use]
    pub fn on_parked<R: HookReturn<Kind>, Kind>(
        self,
        function: impl Fn(Unfinished) -> R + Send + Sync + 'static,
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
    pub fn on_ended<R: HookReturn<Kind>, Kind>(
        self,
        function: impl Fn(History) -> R + Send + Sync + 'static,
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
