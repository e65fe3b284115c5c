//! Renews an owner's hold on its key.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{Engine, Task};
use crate::{
    background::Backoff,
    record::{self, Token},
    store::{Priority, Put, StoreError, Write},
    telemetry,
};

/// How many slow renewals in a row make a claim give up.
const CONFIRMATIONS: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub(super) token: Token,
    renewals: u32,
    /// This clock only paces renewals. Whether the lease holds is for the store to say.
    pub(super) renew_at: Instant,
    /// A renewal found another record in the way, so no more are sent.
    is_over: bool,
    loss_reported: bool,
}

impl Lease {
    /// The lease of a claim that was sent at `sent`.
    pub(super) fn new(task: &Task, token: Token, sent: Instant) -> Self {
        let renew_at = sent + task.policy.renewal_interval();
        Self { token, renewals: 0, renew_at, is_over: false, loss_reported: false }
    }

    /// A copy that can renew beside this one, and never writes the same bytes.
    pub(super) fn fork(self) -> Self {
        Self { renewals: self.renewals ^ 1 << 31, ..self }
    }

    pub(super) fn is_due(&self) -> bool {
        Instant::now() >= self.renew_at
    }

    /// Makes sure that most of the lease is left, and says whether the key is still ours. A slow
    /// reply or a frozen process may have used the lease up, and that holds for a renewal too.
    pub(super) async fn confirm(
        &mut self,
        engine: &Engine,
        task: &Task,
    ) -> Result<bool, StoreError> {
        if !self.is_due() {
            return Ok(true);
        }
        for _ in 0..CONFIRMATIONS {
            let sent = Instant::now();
            if !self.renew(engine, task).await? {
                return Ok(false);
            }
            if sent.elapsed() < task.policy.lease - task.policy.renewal_interval() {
                return Ok(true);
            }
        }
        Err(StoreError::Interrupted("its replies take most of the lease".into()))
    }

    /// Starts the lease anew, and says whether the key is still ours.
    pub(super) async fn renew(&mut self, engine: &Engine, task: &Task) -> Result<bool, StoreError> {
        let Task { id, fingerprint, policy, .. } = *task;
        self.renewals = self.renewals.wrapping_add(1);
        let running = record::running(self.token, fingerprint, policy.ttl, self.renewals);
        let sent = Instant::now();
        let (put, claim) = (Put::new(id, &running, policy.ttl + policy.lease), self.token.prefix());
        let put = put.condition(task.owned_by(&claim)).priority(Priority::Renewal);
        let written = engine.write(put).await?;
        self.renew_at = sent + policy.renewal_interval();
        Ok(written == Write::Done)
    }

    /// Renews until another record is in the way. It may be dropped and called again.
    pub(super) async fn keep_alive(&mut self, engine: &Engine, task: &Task) {
        // The pauses stay far below the lease, so that little of it is lost once the store is back.
        let retries = Backoff::new(Duration::from_millis(50), task.policy.lease / 10);
        let mut backoff = retries;
        while !self.is_over {
            sleep_until(self.renew_at).await;
            match Box::pin(self.renew(engine, task)).await {
                Ok(is_ours) => (self.is_over, backoff) = (!is_ours, retries),
                Err(error) => {
                    tracing::warn!(id = %task.id, %error, "could not renew the lease; trying again");
                    self.renew_at = Instant::now() + backoff.pause();
                }
            }
        }
    }

    pub(super) fn report_loss(&mut self, task: &Task) {
        if !std::mem::replace(&mut self.loss_reported, true) {
            telemetry::lease_lost(task.id);
        }
    }
}
