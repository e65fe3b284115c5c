//! What a lease on a key and a lease on an operation have in common: renewals, and one last write.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{
    Engine, Task,
    pending_write::{LastRecord, Sending},
    policy::Policy,
};
use crate::{
    background::Backoff,
    store::{StoreError, Write},
    telemetry,
};

/// How many slow renewals in a row make an owner give up.
const CONFIRMATIONS: usize = 3;

/// Something that has a lease in the store.
pub(crate) trait Holder: Send + Sync + 'static {
    /// What it needs to leave, beside its key's last record.
    type Intent: Copy + Send + Sync;

    fn engine(&self) -> &Arc<Engine>;

    fn task(&self) -> &Task;

    fn pace(&self) -> &Pace;

    /// Renews the lease, and says whether that is still ours.
    fn renew(&self) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Sends the last write once.
    fn send(self: &Arc<Self>, last: &LastRecord<Self::Intent>) -> Sending;

    /// The reply to [`send`](Self::send), if that can be had without a future. Otherwise nothing is sent.
    fn send_at_once(&self, _: &LastRecord<Self::Intent>) -> Option<Result<Write, StoreError>> {
        None
    }

    /// The last write of an owner that is dropped in the middle of its work.
    fn abandon(&self) -> LastRecord<Self::Intent>;
}

/// Times the renewals of one lease. Whether the lease holds is for the store to say.
pub(crate) struct Pace(Mutex<Times>);

struct Times {
    renew_at: Instant,
    /// After a renewal that failed, the next one waits until then.
    retry_at: Instant,
    pauses: Backoff,
    /// Another owner is in the way, so no more renewals are sent.
    is_lost: bool,
    reports_loss: bool,
}

impl Pace {
    pub(crate) fn new(policy: &Policy, renew_at: Instant) -> Self {
        let (retry_at, pauses) = (renew_at, first_pauses(policy));
        Self(Mutex::new(Times { renew_at, retry_at, pauses, is_lost: false, reports_loss: true }))
    }

    pub(crate) fn renew_at(&self) -> Instant {
        self.0.lock().renew_at
    }

    /// Notes a write that was `sent` at that time, and has renewed the lease.
    pub(crate) fn note_renewal(&self, policy: &Policy, sent: Instant) {
        let times = &mut *self.0.lock();
        times.renew_at = times.renew_at.max(sent + policy.renewal_interval());
    }

    /// For a lease under which nothing has run.
    pub(crate) fn ignore_loss(&self) {
        self.0.lock().reports_loss = false;
    }
}

/// The pauses stay far below the lease, so that little of it is lost once the store is back.
fn first_pauses(policy: &Policy) -> Backoff {
    Backoff::new(Duration::from_millis(50), policy.lease / 10)
}

async fn renew(holder: &impl Holder) -> Result<(), StoreError> {
    let sent = Instant::now();
    match holder.renew().await? {
        true => holder.pace().note_renewal(&holder.task().policy, sent),
        false => holder.pace().0.lock().is_lost = true,
    }
    Ok(())
}

/// Makes sure that much of the lease is left, and says whether it is still ours. A slow reply or a
/// frozen process may have used the lease up, and that holds for a renewal too.
pub(crate) async fn confirm(holder: &impl Holder) -> Result<bool, StoreError> {
    let mut margin = Duration::ZERO;
    for _ in 0..CONFIRMATIONS {
        let is_lost = holder.pace().0.lock().is_lost;
        if is_lost || Instant::now() < holder.pace().renew_at() + margin {
            return Ok(!is_lost);
        }
        renew(holder).await?;
        margin = holder.task().policy.renewal_interval();
    }
    Err(StoreError::Interrupted("its replies take most of the lease".into()))
}

/// Renews until another owner is in the way. It may be dropped and called again.
pub(crate) async fn keep_alive(holder: &impl Holder) {
    let (pace, task) = (holder.pace(), holder.task());
    while !pace.0.lock().is_lost {
        let not_before = pace.0.lock().retry_at;
        sleep_until(pace.renew_at().max(not_before)).await;
        if Instant::now() < pace.renew_at() {
            continue;
        }
        let renewed = Box::pin(renew(holder)).await;
        let times = &mut *pace.0.lock();
        match renewed {
            Ok(()) => times.pauses = first_pauses(&task.policy),
            Err(error) => {
                tracing::warn!(id = %task.id(), %error, "could not renew the lease; trying again");
                times.retry_at = Instant::now() + times.pauses.pause();
            }
        }
    }
}

pub(crate) fn report_loss(holder: &impl Holder) {
    if std::mem::take(&mut holder.pace().0.lock().reports_loss) {
        telemetry::lease_lost(holder.task().id());
    }
}
