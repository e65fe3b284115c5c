//! Takes back a claim that ended in doubt, or whose client has left. It may have landed, or may land
//! yet, and would then hold a key that nobody runs.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::lease::Lease;
use crate::{
    background::Backoff,
    store::{Condition, Priority, Put},
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// While the store gives no answer. The key stays blocked for up to this long after its return.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Puts the key back as it was before the claim: absent, or vacant.
pub(super) fn withdraw(claim: Arc<Lease>) {
    let jobs = &claim.engine.jobs;
    let Some(ticket) = jobs.withdrawals.try_admit(0) else {
        tracing::warn!(id = %claim.task.id(), "too many claims in doubt; this one may count as a crash");
        return;
    };
    let in_flight = jobs.in_flight.token();
    ticket.spawn(keep_withdrawing(claim, in_flight).in_current_span());
}

/// The same for a claim that has had its reply, and so cannot land late.
pub(super) async fn withdraw_answered(claim: Arc<Lease>) {
    if !try_once(&claim).await {
        withdraw(claim);
    }
}

/// Tries until the store answers, then again at growing intervals for one lease, in case the claim
/// lands late.
async fn keep_withdrawing(claim: Arc<Lease>, in_flight: TaskTrackerToken) {
    let lease = claim.task.policy.lease;
    let give_up_at = Instant::now() + claim.engine.detached_timeout.max(lease);
    let mut in_flight = Some(in_flight);
    let mut watch_until = None;
    let mut retries = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    let mut checks = Backoff::new(FIRST_PAUSE, lease);
    loop {
        let sent = Instant::now();
        let answered = Box::pin(try_once(&claim)).await;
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
            let id = claim.task.id();
            return tracing::warn!(%id, "gave up on a claim in doubt; it may count as a crash");
        };
        sleep_until(next).await;
    }
}

async fn try_once(claim: &Lease) -> bool {
    let Lease { engine, task, .. } = claim;
    let turn = timeout(engine.store_timeout, engine.jobs.withdrawal_turns.acquire());
    let Ok(_turn) = turn.await else { return false };
    let (calls, prefix) = (engine.calls(Priority::Begun, task.caller()), claim.prefix());
    let Some(vacancy) = claim.took_over else {
        return calls.remove(task.id(), prefix.this_revision()).await.is_ok();
    };
    let vacant = claim.vacant(vacancy);
    let put = Put::new(task.id(), &vacant.bytes, vacant.lifetime);
    calls.write(put.condition(Condition::Prefix(prefix.this_revision()))).await.is_ok()
}
