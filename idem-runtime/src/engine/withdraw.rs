//! Takes back a claim that ended in doubt. It may have landed, or may land yet, and would then
//! hold a key that nobody runs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::{Engine, Task};
use crate::{
    background::Backoff,
    record::{self, Token, Vacancy},
    store::{Condition, Priority, Put, StoreError, Write},
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// While the store gives no answer. The key stays blocked for up to this long after its return.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

struct Withdrawal {
    engine: Arc<Engine>,
    task: Task,
    token: Token,
    /// What the claim was to replace.
    vacancy: Option<Vacancy>,
    /// The key has been seen absent, so its vacancy was forgotten or has expired.
    is_forgotten: AtomicBool,
}

/// Puts the key back as it was: absent, or with its `vacancy`.
pub(super) fn withdraw(engine: &Arc<Engine>, task: &Task, token: Token, vacancy: Option<Vacancy>) {
    let Some(ticket) = engine.jobs.withdrawals.try_admit(0) else {
        tracing::warn!(id = %task.id, "too many claims in doubt; this one may count as a crash");
        return;
    };
    let in_flight = engine.jobs.in_flight.token();
    let (engine, task) = (Arc::clone(engine), *task);
    let withdrawal = Withdrawal { engine, task, token, vacancy, is_forgotten: false.into() };
    ticket.spawn(withdrawal.run(in_flight).in_current_span());
}

impl Withdrawal {
    /// Tries until the store answers, then again at growing intervals for one lease, in case the
    /// claim lands late.
    async fn run(self, in_flight: TaskTrackerToken) {
        let lease = self.task.policy.lease;
        let give_up_at = Instant::now() + self.engine.detached_timeout.max(lease);
        let mut in_flight = Some(in_flight);
        let mut watch_until = None;
        let mut retries = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let mut checks = Backoff::new(FIRST_PAUSE, lease);
        loop {
            let sent = Instant::now();
            let answered = Box::pin(self.try_once()).await;
            // Shutdown waits for the first try only. The store may well stay down.
            drop(in_flight.take());
            let next = if answered {
                let until = *watch_until.get_or_insert(Instant::now() + lease);
                if sent >= until {
                    return;
                }
                until.min(Instant::now() + checks.pause())
            } else if Instant::now() < give_up_at {
                Instant::now() + retries.pause()
            } else {
                let id = self.task.id;
                return tracing::warn!(%id, "gave up on a claim in doubt; it may count as a crash");
            };
            sleep_until(next).await;
        }
    }

    async fn try_once(&self) -> bool {
        let Self { engine, task, token, .. } = self;
        let turn = timeout(engine.store_timeout, engine.jobs.withdrawal_turns.acquire());
        let Ok(_turn) = turn.await else { return false };
        match self.vacancy.filter(|_| !self.is_forgotten.load(Relaxed)) {
            Some(vacancy) => engine.call("write", || self.restore(vacancy)).await.is_ok(),
            None => engine.remove(task.id, &token.prefix()).await.is_ok(),
        }
    }

    async fn restore(&self, vacancy: Vacancy) -> Result<(), StoreError> {
        let Task { id, fingerprint, policy, .. } = self.task;
        let (claim, vacant) =
            (self.token.prefix(), record::vacant(vacancy, self.token, fingerprint));
        let put = Put::new(id, &vacant, policy.ttl).priority(Priority::Outcome);
        if self.engine.store.write(put.condition(Condition::Prefix(&claim))).await?
            == Write::Missing
        {
            self.is_forgotten.store(true, Relaxed);
        }
        Ok(())
    }
}
