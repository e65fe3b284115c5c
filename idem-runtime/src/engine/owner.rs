//! Holds a key while the handler runs, and settles it whatever happens.

use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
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
    holder::{self, Holder},
    lease::Lease,
    pending_write::{LastRecord, PendingWrite},
};
use crate::{record::Vacancy, refusal::Refusal, store::Write, telemetry};

/// The right to run the handler. If it is dropped early, it leaves in the background.
pub(crate) struct Owner<H: Holder> {
    pub(crate) holder: Arc<H>,
    phase: Phase<H>,
}

enum Phase<H: Holder> {
    Running,
    Writing(Box<PendingWrite<H>>),
    Settled,
}

impl Owner<Lease> {
    /// Runs a plain handler. The error is for an output that the store withholds until it has
    /// been written.
    pub(super) async fn run<W: Work>(mut self, work: W) -> Result<W::Output, Refusal> {
        let lease = &*self.holder;
        let Lease { engine, task, took_over, .. } = lease;
        // Pinned here, or `hold_while` would copy it into its own future, twice.
        let finished = hold_while(
            lease,
            pin!(async {
                let mut output = work.run(Start::keyed(task, took_over.is_some())).await;
                let is_kept = output.ending(task.policy.keep).is_stored();
                let last = if is_kept {
                    let bytes = output.capture(engine.writer(task)).await;
                    LastRecord { bytes, lifetime: task.policy.ttl, intent: () }
                } else {
                    lease.vacant(decide::release(task, *took_over, output.may_have_effects()))
                };
                (output, is_kept, last)
            }),
        )
        .await;
        let (output, is_kept, last) = match finished {
            Ok((output, is_kept, last)) => (Ok(output), is_kept, last),
            Err(panic) => (Err(panic), false, lease.vacant(Vacancy::Crashed)),
        };
        let is_written = self.settle(last, Duration::ZERO).await;
        let output = output.unwrap_or_else(|panic| resume_unwind(panic));
        if is_kept && !is_written && self.holder.engine.store.withholds_unstored_responses() {
            return Err(withheld(&*self.holder));
        }
        Ok(output)
    }
}

impl<H: Holder> Owner<H> {
    pub(crate) fn new(holder: Arc<H>) -> Self {
        Self { holder, phase: Phase::Running }
    }

    /// Passes the duty to leave on to a holder that is made of this one.
    pub(crate) fn pass_to<N: Holder>(mut self, next: impl FnOnce(Arc<H>) -> N) -> Owner<N> {
        self.phase = Phase::Settled;
        Owner::new(Arc::new(next(Arc::clone(&self.holder))))
    }

    /// Leaves without waiting for the store.
    pub(crate) fn settle_in_background(mut self, last: LastRecord<H::Intent>) {
        self.phase = Phase::Writing(Box::new(PendingWrite::new(&self.holder, last, None)));
    }

    /// Sends the last write, and says whether that is known to be done.
    /// If not, the write goes on in the background once the owner is dropped.
    pub(crate) async fn settle(&mut self, last: LastRecord<H::Intent>, patience: Duration) -> bool {
        // A store that answers at once costs no timer.
        let first = match self.holder.send_at_once(&last) {
            Some(reply) => Ok(reply),
            None => {
                let mut sending = self.holder.send(&last);
                poll_immediate(&mut sending).await.ok_or(sending)
            }
        };
        let sending = match first {
            Ok(Ok(Write::Done)) => {
                self.phase = Phase::Settled;
                return true;
            }
            Ok(reply) => Box::pin(std::future::ready(reply)),
            Err(under_way) => under_way,
        };
        self.phase = Phase::Writing(Box::new(PendingWrite::new(&self.holder, last, Some(sending))));
        let Phase::Writing(write) = &mut self.phase else { return false };
        match write.in_foreground(patience).await {
            Ok(is_written) => {
                self.phase = Phase::Settled;
                is_written
            }
            Err(error) => {
                telemetry::write_delayed(self.holder.task().id(), &error);
                false
            }
        }
    }
}

/// Renews the lease until `work` has ended or panicked.
pub(super) async fn hold_while<T>(
    holder: &impl Holder,
    work: impl Future<Output = T>,
) -> thread::Result<T> {
    let hold = async {
        holder::keep_alive(holder).await;
        holder::report_loss(holder);
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        biased;
        finished = AssertUnwindSafe(work).catch_unwind() => finished,
        // Opt out of tokio's cooperative budget, or a busy handler would starve its own renewal.
        never = unconstrained(hold) => match never {},
    }
}

pub(super) fn withheld(holder: &impl Holder) -> Refusal {
    telemetry::unavailable(holder.task().id(), "the response is withheld until stored")
}

impl<H: Holder> Drop for Owner<H> {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.phase, Phase::Settled) {
            Phase::Running => {
                PendingWrite::new(&self.holder, self.holder.abandon(), None).detach();
            }
            Phase::Writing(write) => write.detach(),
            Phase::Settled => {}
        }
    }
}
