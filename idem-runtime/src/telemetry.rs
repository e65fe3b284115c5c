//! What operators see: the span, the log and the metrics. None holds a key, a user id or a body.

use std::{fmt::Display, sync::Arc};

use tracing::{Span, field::Empty};

use crate::refusal::Refusal;

/// Links a span to the trace that a `traceparent` names.
pub(crate) type LinkFn = Arc<dyn Fn(&Span, &str) + Send + Sync>;

/// Follows one request, or one call of `once`, to its outcome.
pub(crate) struct Observer {
    span: Span,
    #[cfg(feature = "metrics")]
    route: String,
}

impl Observer {
    /// `route` is a pattern or a fixed name, never a path that a client chose.
    pub(crate) fn new<'a>(route: impl Fn() -> &'a str) -> Self {
        Self {
            span: tracing::info_span!(
                "idempotency",
                route = route(),
                id = Empty,
                outcome = Empty,
                traceparent = Empty
            ),
            #[cfg(feature = "metrics")]
            route: route().to_owned(),
        }
    }

    /// The span to run in, which is the surrounding one if ours is filtered out.
    pub(crate) fn span(&self) -> Span {
        if self.span.is_disabled() { Span::current() } else { self.span.clone() }
    }

    pub(crate) fn identified(&self, id: impl Display) {
        if !self.span.is_disabled() {
            self.span.record("id", tracing::field::display(id));
        }
    }

    /// Ties work that has no client to the trace of the request that began it.
    pub(crate) fn follows(&self, traceparent: &str, link: Option<&LinkFn>) {
        self.span.record("traceparent", traceparent);
        if let Some(link) = link {
            link(&self.span, traceparent);
        }
    }

    pub(crate) fn ended(&self, outcome: &'static str) {
        if !self.span.is_disabled() {
            self.span.record("outcome", outcome);
        }
        #[cfg(feature = "metrics")]
        metrics::counter!(
            "idempotency_requests_total", "route" => self.route.clone(), "outcome" => outcome
        )
        .increment(1);
    }

    pub(crate) fn refused(&self, refusal: &Refusal) {
        self.ended(refusal.code().trim_start_matches("idempotency_"));
    }
}

/// Logs how to mend the set-up. The client is told nothing of it.
pub(crate) fn misconfigured(fix: impl Display) -> Refusal {
    tracing::error!("idempotency is misconfigured: {fix}");
    Refusal::Misconfigured
}

pub(crate) fn unavailable(id: impl Display, error: impl Display) -> Refusal {
    tracing::error!(%id, %error, "the idempotency store gave no usable answer");
    Refusal::StoreUnavailable
}

/// `cause` names the cap that was reached.
pub(crate) fn overloaded(cause: impl Display) -> Refusal {
    tracing::warn!("refused new work, because {cause}");
    Refusal::Overloaded
}

pub(crate) fn lease_lost(id: impl Display) {
    tracing::error!(%id, "the lease was lost to another copy, so the handler may have run twice");
    #[cfg(feature = "metrics")]
    metrics::counter!("idempotency_leases_lost_total").increment(1);
}

pub(crate) fn write_delayed(id: impl Display, error: impl Display) {
    tracing::warn!(%id, %error, "the outcome is not stored yet; trying on in the background");
    write_failed("delayed");
}

/// `noted` says that the store knows at least that the handler ran.
pub(crate) fn write_abandoned(id: impl Display, noted: bool) {
    let effect = if noted { "a retry gets 410" } else { "the key counts as crashed" };
    tracing::error!(%id, "the outcome was never stored, so {effect}");
    write_failed("abandoned");
}

pub(crate) fn commit_failed(error: impl Display) -> Refusal {
    tracing::error!(%error, "the handler's transaction failed to commit, or its reply was lost");
    write_failed("commit");
    Refusal::StoreUnavailable
}

pub(crate) fn writes_rejected(cause: impl Display) -> Refusal {
    tracing::error!(%cause, "the handler's writes break a constraint, so nothing was committed");
    write_failed("commit");
    Refusal::WritesRejected
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn write_failed(kind: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("idempotency_writes_failed_total", "kind" => kind).increment(1);
}

/// Times a store call, retries included, until it is dropped.
pub(crate) struct StoreTimer {
    #[cfg(feature = "metrics")]
    started: (&'static str, tokio::time::Instant),
}

impl StoreTimer {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn start(call: &'static str) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            started: (call, tokio::time::Instant::now()),
        }
    }
}

#[cfg(feature = "metrics")]
impl Drop for StoreTimer {
    fn drop(&mut self) {
        let (call, at) = self.started;
        metrics::histogram!("idempotency_store_seconds", "call" => call).record(at.elapsed());
    }
}

/// Counts a handler that runs without a client, until it is dropped.
pub(crate) struct DetachedGauge(());

impl DetachedGauge {
    pub(crate) fn start() -> Self {
        tracing::debug!("the caller left; the handler goes on");
        #[cfg(feature = "metrics")]
        metrics::gauge!("idempotency_detached_handlers").increment(1);
        Self(())
    }
}

#[cfg(feature = "metrics")]
impl Drop for DetachedGauge {
    fn drop(&mut self) {
        metrics::gauge!("idempotency_detached_handlers").decrement(1);
    }
}

/// Adds to the gauges of one kind of background job.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn background_changed(kind: &'static str, jobs: f64, bytes: f64) {
    #[cfg(feature = "metrics")]
    {
        metrics::gauge!("idempotency_background_jobs", "kind" => kind).increment(jobs);
        metrics::gauge!("idempotency_background_bytes", "kind" => kind).increment(bytes);
    }
}

/// A namespace's operations that have not ended.
#[cfg(feature = "metrics")]
pub(crate) struct Unfinished {
    /// Those that are not waiting.
    pub(crate) count: u64,
    pub(crate) parked: u64,
    pub(crate) waiting: u64,
    /// The age of the oldest that is not waiting.
    pub(crate) oldest: std::time::Duration,
}

#[cfg(feature = "metrics")]
impl Unfinished {
    pub(crate) fn report(self, namespace: &str) {
        let labels = [("namespace", namespace.to_owned())];
        metrics::gauge!("idempotency_unfinished_operations", &labels).set(self.count as f64);
        metrics::gauge!("idempotency_parked_operations", &labels).set(self.parked as f64);
        metrics::gauge!("idempotency_waiting_operations", &labels).set(self.waiting as f64);
        metrics::gauge!("idempotency_oldest_unfinished_seconds", &labels).set(self.oldest);
    }
}

pub(crate) fn parked(id: impl Display, route: &str, cause: &str) {
    tracing::error!(%id, route, "parked an operation for a person to settle, because {cause}");
}

/// The failure's text is for the console, since it may quote a customer's data.
pub(crate) fn try_failed(id: impl Display, step: Option<&str>) {
    tracing::warn!(%id, step, "a saga's try has failed, and it will be tried again; the console and `examine` have the error");
}

pub(crate) fn dropped(id: impl Display, route: &str) {
    tracing::error!(%id, route, "dropped an unfinished operation that nobody has settled");
}

/// Reports one try of a saga that has no client, when it is dropped.
pub(crate) struct RecoveryCounter {
    saga: String,
    is_undo: bool,
    /// `failed`, `waiting` or `finished`.
    pub(crate) outcome: &'static str,
    /// Whether `run` has returned `Outcome::Refused`.
    pub(crate) is_refused: bool,
}

impl RecoveryCounter {
    /// `route` starts with `saga`, which the report leaves out.
    pub(crate) fn start(route: &str, is_undo: bool) -> Self {
        let saga = route.split_once(' ').map_or(route, |(_, name)| name).to_owned();
        Self { saga, is_undo, outcome: "failed", is_refused: false }
    }
}

impl Drop for RecoveryCounter {
    fn drop(&mut self) {
        let Self { saga: ref route, is_undo, outcome, is_refused } = *self;
        if is_refused {
            tracing::info!(route, "a saga's try without a client has ended in a refusal");
        } else if outcome == "finished" {
            tracing::info!(route, is_undo, "a saga's try without a client has succeeded");
        }
        #[cfg(feature = "metrics")]
        metrics::counter!(
            if is_undo { "idempotency_undos_total" } else { "idempotency_recoveries_total" },
            "route" => route.clone(),
            "outcome" => outcome
        )
        .increment(1);
    }
}

/// Counts a waiter in an admission queue, and times its wait, until it is dropped.
pub(crate) struct Queued {
    #[cfg(feature = "metrics")]
    since: (&'static str, tokio::time::Instant),
}

impl Queued {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn start(queue: &'static str) -> Self {
        #[cfg(feature = "metrics")]
        metrics::gauge!("idempotency_queue_depth", "queue" => queue).increment(1);
        Self {
            #[cfg(feature = "metrics")]
            since: (queue, tokio::time::Instant::now()),
        }
    }
}

#[cfg(feature = "metrics")]
impl Drop for Queued {
    fn drop(&mut self) {
        let (queue, since) = self.since;
        metrics::gauge!("idempotency_queue_depth", "queue" => queue).decrement(1);
        metrics::histogram!("idempotency_queue_seconds", "queue" => queue).record(since.elapsed());
    }
}
