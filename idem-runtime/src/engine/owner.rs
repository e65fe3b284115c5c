//! Holds a key while the handler runs, and settles it whatever happens.

use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    thread,
    time::Duration,
};

use futures_util::{FutureExt, future::poll_immediate};
use tokio::task::coop::unconstrained;

use super::{
    Output, Work,
    attempt::Start,
    decide,
    lease::Lease,
    pending_write::{self, LastRecord, Lifetime, PendingWrite},
};
use crate::{record::Vacancy, refusal::Refusal, store::Write, telemetry};

/// The right to run the handler. If it is dropped early, it settles the key in the background.
pub(crate) struct Owner {
    pub(crate) lease: Arc<Lease>,
    phase: Phase,
}

enum Phase {
    Running,
    Writing(Box<PendingWrite>),
    Settled,
}

impl Owner {
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        Self { lease, phase: Phase::Running }
    }

    /// Runs a plain handler. The error is for an output that the store withholds until it has
    /// been written.
    pub(super) async fn run<W: Work>(mut self, work: W) -> Result<W::Output, Refusal> {
        let lease = &*self.lease;
        let Lease { engine, task, took_over, .. } = lease;
        let finish = async {
            let mut output = work.run(Start::keyed(task, took_over.is_some())).await;
            let is_kept = output.ending(task.policy.keep).is_stored();
            let last = if is_kept {
                let bytes = output.capture(engine.writer(task)).await;
                LastRecord { bytes, lifetime: Lifetime::For(task.policy.ttl) }
            } else {
                lease.vacant(decide::release(task, *took_over, output.may_have_effects()))
            };
            (output, is_kept, last)
        };
        let (output, is_kept, last) = match hold_while(lease, finish).await {
            Ok((output, is_kept, last)) => (Ok(output), is_kept, last),
            Err(panic) => (Err(panic), false, lease.vacant(Vacancy::Crashed)),
        };
        let is_written = self.settle(last, Duration::ZERO).await;
        let output = output.unwrap_or_else(|panic| resume_unwind(panic));
        if is_kept && !is_written && self.lease.engine.store.withholds_unstored_responses() {
            return Err(withheld(&self.lease));
        }
        Ok(output)
    }

    /// Replaces the running record with the last one, and says whether that is known to be done.
    /// If not, the write goes on in the background once the owner is dropped.
    pub(crate) async fn settle(&mut self, last: LastRecord, patience: Duration) -> bool {
        let mut first = pending_write::send(&self.lease, &last);
        // A store that answers at once costs no timer.
        let sending = match poll_immediate(&mut first).await {
            Some(Ok(Write::Done)) => {
                self.phase = Phase::Settled;
                return true;
            }
            Some(reply) => Box::pin(std::future::ready(reply)),
            None => first,
        };
        self.phase = Phase::Writing(Box::new(PendingWrite::new(&self.lease, last, Some(sending))));
        let Phase::Writing(write) = &mut self.phase else { return false };
        match write.in_foreground(patience).await {
            Ok(is_written) => {
                self.phase = Phase::Settled;
                is_written
            }
            Err(error) => {
                telemetry::write_delayed(self.lease.task.id(), &error);
                false
            }
        }
    }
}

/// Renews the lease until `work` has ended or panicked.
pub(super) async fn hold_while<T>(
    lease: &Lease,
    work: impl Future<Output = T>,
) -> thread::Result<T> {
    let hold = async {
        lease.keep_alive().await;
        lease.report_loss();
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        biased;
        finished = AssertUnwindSafe(work).catch_unwind() => finished,
        // Opt out of tokio's cooperative budget, or a busy handler would starve its own renewal.
        never = unconstrained(hold) => match never {},
    }
}

pub(super) fn withheld(lease: &Lease) -> Refusal {
    telemetry::unavailable(lease.task.id(), "the response is withheld until stored")
}

impl Drop for Owner {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.phase, Phase::Settled) {
            Phase::Running => {
                PendingWrite::new(&self.lease, self.lease.vacant(Vacancy::Crashed), None).detach();
            }
            Phase::Writing(write) => write.detach(),
            Phase::Settled => {}
        }
    }
}
