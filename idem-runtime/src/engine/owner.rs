//! Holds a key while the handler runs, and settles it whatever happens.

use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
};

use futures_util::{FutureExt, future::poll_immediate};
use tokio::task::coop::unconstrained;

use super::{
    Engine, Output, Task, Work, decide,
    lease::Lease,
    pending_write::{self, PendingWrite},
};
use crate::{
    engine::attempt::Start,
    record::{self, Vacancy},
    refusal::Refusal,
    store::Write,
    telemetry,
};

/// The right to run the handler. If it is dropped early, it settles the key in the background.
pub(super) struct Owner<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) task: &'a Task,
    pub(super) lease: Lease,
    /// What its claim replaced.
    took_over: Option<Vacancy>,
    phase: Phase,
}

pub(super) struct Settled<O> {
    pub(super) output: O,
    pub(super) is_kept: bool,
    /// The store is known to have the key's last record.
    pub(super) is_written: bool,
}

enum Phase {
    Running,
    Writing(Box<PendingWrite>),
    Settled,
}

impl<'a> Owner<'a> {
    pub(super) fn new(
        engine: &'a Arc<Engine>,
        task: &'a Task,
        lease: Lease,
        took_over: Option<Vacancy>,
    ) -> Self {
        Self { engine, task, lease, took_over, phase: Phase::Running }
    }

    /// The error is for an output that the store withholds until it has been written.
    pub(super) fn run<W: Work>(self, work: W) -> impl Future<Output = Result<W::Output, Refusal>> {
        let Self { engine, task, .. } = self;
        self.run_and_settle(work).map(move |Settled { output, is_kept, is_written }| {
            if is_kept && !is_written && engine.store.withholds_unstored_responses() {
                return Err(telemetry::unavailable(
                    task.id,
                    "the response is withheld until stored",
                ));
            }
            Ok(output)
        })
    }

    pub(super) async fn run_and_settle<W: Work>(mut self, work: W) -> Settled<W::Output> {
        let Self { engine, task, took_over, .. } = self;
        let token = self.lease.token;
        let finish = async {
            let mut output = work.run(Start::keyed(task, took_over.is_some())).await;
            let is_kept = output.ending(task.policy.keep).is_stored();
            let record = if is_kept {
                let plain = output.capture(task.fingerprint, engine.max_response_bytes).await;
                engine.seal(task.id, plain)
            } else {
                let vacancy = decide::release(task, took_over, output.may_have_effects());
                record::vacant(vacancy, token, task.fingerprint)
            };
            (output, is_kept, record)
        };
        let finished = tokio::select! {
            biased;
            finished = AssertUnwindSafe(finish).catch_unwind() => finished,
            // Opt out of tokio's cooperative budget, or a busy handler would starve its own
            // lease renewal.
            never = unconstrained(self.hold()) => match never {},
        };
        let (output, is_kept, record) = match finished {
            Ok((output, is_kept, record)) => (Ok(output), is_kept, record),
            Err(panic) => (Err(panic), false, self.crashed()),
        };
        let is_written = self.settle(record).await;
        Settled { output: output.unwrap_or_else(|panic| resume_unwind(panic)), is_kept, is_written }
    }

    async fn hold(&mut self) -> Infallible {
        self.lease.keep_alive(self.engine, self.task).await;
        self.lease.report_loss(self.task);
        std::future::pending().await
    }

    /// Replaces the running record with the last one, and says whether that is known to be done.
    async fn settle(&mut self, record: Arc<[u8]>) -> bool {
        let mut first = pending_write::send(self.engine, self.task, self.lease.token, &record);
        // A store that answers at once costs no timer.
        let sending = Some(match poll_immediate(&mut first).await {
            Some(Ok(Write::Done)) => {
                self.phase = Phase::Settled;
                return true;
            }
            Some(reply) => Box::pin(std::future::ready(reply)),
            None => first,
        });
        let write = PendingWrite::new(self.engine, self.task, self.lease, record);
        self.phase = Phase::Writing(Box::new(write.sent(sending)));
        let Phase::Writing(write) = &mut self.phase else { return false };
        match write.in_foreground().await {
            Ok(is_written) => {
                self.phase = Phase::Settled;
                is_written
            }
            Err(error) => {
                telemetry::write_delayed(self.task.id, &error);
                false
            }
        }
    }

    fn crashed(&self) -> Arc<[u8]> {
        record::vacant(Vacancy::Crashed, self.lease.token, self.task.fingerprint)
    }
}

impl Drop for Owner<'_> {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.phase, Phase::Settled) {
            Phase::Running => {
                PendingWrite::new(self.engine, self.task, self.lease, self.crashed()).detach();
            }
            Phase::Writing(write) => write.detach(),
            Phase::Settled => {}
        }
    }
}
