//! The one owner of the engine's background work, and its caps.
//!
//! | Job | At its cap |
//! |---|---|
//! | A handler that had started when its client left | No new handler starts. |
//! | A pending write, by count | No new key is claimed. |
//! | A pending write, by bytes | A note that the handler ran takes the answer's place. |
//! | A withdrawal | The claim is left in doubt. |
//! | A try without a client, in each of a saga's queues | The operation waits in the store for its turn. |
//!
//! A handler that has started is never dropped, and neither is its outcome. So the first two counts
//! can pass their caps, by the handlers that were running when the cap was reached. At those
//! two caps, only the callers who hold more than their share are refused.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    background::{Budget, Load},
    identity::Caller,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Caps {
    pub(super) detached_handlers: usize,
    /// Only answers count towards the bytes. The other records are about as small as their tasks.
    pub(super) pending_writes: Load,
    pub(super) withdrawals: usize,
}

impl Caps {
    pub(super) const DEFAULT: Self = Self {
        detached_handlers: 1024,
        pending_writes: Load { jobs: 10_000, bytes: 64 << 20 },
        withdrawals: 65_536,
    };
}

/// How many withdrawals call the store at once, so that the end of an outage does not flood it.
const WITHDRAWALS_AT_ONCE: usize = 64;

/// Clones share their accounts.
#[derive(Clone)]
pub(crate) struct Jobs {
    pub(crate) max_detached_handlers: usize,
    max_pending_writes: usize,
    pub(super) detached_handlers: Budget,
    pub(super) pending_writes: Budget,
    pub(super) withdrawals: Budget,
    pub(super) withdrawal_turns: Arc<Semaphore>,
    pub(super) recoveries: Budget,
    /// Responses that are recorded while their clients read them. Open requests bound these.
    pub(crate) recordings: Budget,
    /// What `drain` waits for.
    pub(super) in_flight: TaskTracker,
    is_draining: Arc<AtomicBool>,
}

impl Jobs {
    pub(super) fn new(caps: Caps) -> Self {
        let in_flight = TaskTracker::new();
        // A closed tracker still takes work. Closing only lets `wait` return when there is none.
        in_flight.close();
        let budget = |kind, jobs, bytes| Budget::new(kind, Load { jobs, bytes });
        Self {
            max_detached_handlers: caps.detached_handlers,
            max_pending_writes: caps.pending_writes.jobs,
            detached_handlers: budget("detached_handler", usize::MAX, 0),
            pending_writes: budget("pending_write", usize::MAX, caps.pending_writes.bytes),
            withdrawals: budget("withdrawal", caps.withdrawals, 0),
            withdrawal_turns: Arc::new(Semaphore::new(WITHDRAWALS_AT_ONCE)),
            recoveries: budget("recovery", usize::MAX, 0),
            recordings: budget("recording", usize::MAX, 0),
            in_flight,
            is_draining: Arc::default(),
        }
    }

    /// Why no handler of this caller may start now, for the log.
    pub(super) fn too_many_detached(&self, caller: Caller) -> Option<&'static str> {
        (self.detached_handlers.is_spent_for(caller.0, self.max_detached_handlers))
            .then_some("as many handlers run without a client as `max_detached_handlers` allows")
    }

    /// Why this caller may claim no key now, for the log.
    pub(super) fn overload(&self, caller: Caller) -> Option<&'static str> {
        self.too_many_detached(caller).or_else(|| {
            (self.pending_writes.is_spent_for(caller.0, self.max_pending_writes))
                .then_some("too many outcomes wait for the store")
        })
    }

    /// Lets a try without a client start, which `drain` then waits for. None starts once that has
    /// been called.
    pub(super) fn admit_recovery(&self) -> Option<TaskTrackerToken> {
        Some(self.in_flight.token()).filter(|_| !self.is_draining.load(SeqCst))
    }

    /// Starts such a try. `turn` is what has let it in, and is given back when it ends.
    pub(super) fn spawn_recovery(
        &self,
        turn: impl Send + 'static,
        job: impl Future<Output = ()> + Send + 'static,
    ) {
        self.recoveries.admit().spawn(async move {
            let _turn = turn;
            job.await;
        });
    }

    pub(super) async fn drain(&self, limit: Duration) {
        self.is_draining.store(true, SeqCst);
        if timeout(limit, self.in_flight.wait()).await.is_err() {
            tracing::warn!(unfinished = self.in_flight.len(), "stopped waiting for handlers");
        }
    }
}
