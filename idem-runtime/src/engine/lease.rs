//! An owner's hold on its key: the running record, its renewals, and what it says of the steps.
//!
//! A renewal writes the whole record, and may land late. So each change to what the record says
//! takes a new revision, and a renewal replaces only its own revision.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{
    Engine, Mode, Task,
    claim::Vacant,
    pending_write::{LastRecord, Lifetime},
};
use crate::{
    background::Backoff,
    record::{Generation, OwnerPrefix, Progress, Token, Vacancy, status::Status},
    store::{Condition, Priority, Put, StoreError, Write},
    telemetry,
};

/// How many slow renewals in a row make an owner give up.
const CONFIRMATIONS: usize = 3;

/// An inherited key may stand for an unfinished operation of format 1, whatever its `ttl` is.
const INHERITED_TTL: Duration = Duration::from_hours(24);

pub(crate) struct Lease {
    pub(crate) engine: Arc<Engine>,
    pub(crate) task: Task,
    /// What its claim replaced.
    pub(crate) took_over: Option<Vacancy>,
    token: Token,
    state: Mutex<State>,
}

struct State {
    revision: u32,
    renewals: u32,
    /// This clock only paces renewals. Whether the lease holds is for the store to say.
    renew_at: Instant,
    /// After a renewal that failed, the next one waits until then.
    retry_at: Instant,
    pauses: Backoff,
    /// What the record of this revision says of the steps.
    progress: Progress,
    /// What the next revision says, until its write is confirmed. A release stores it, but a
    /// renewal must not: SQLite gives a waiting renewal's lifetime to the record that is there, and
    /// a status has a lifetime of months.
    next_progress: Option<Progress>,
    /// The operation's age, and when it was that old.
    age: (Duration, Instant),
    /// The age in a renewal that has had no reply, which the next one repeats. SQLite extends the
    /// stored record by a waiting renewal's lifetime, and a later age would leave no lease in that.
    age_in_renewal: Option<Duration>,
    /// How long the key lives without a status.
    ttl: Duration,
    /// A write found another record in the way, so no more renewals are sent.
    is_replaced: bool,
    is_loss_reported: bool,
}

impl Lease {
    /// The lease of a claim that is about to be sent.
    pub(super) fn new(
        engine: &Arc<Engine>,
        task: &Task,
        token: Token,
        revision: u32,
        replaces: Option<&Vacant>,
    ) -> Self {
        let earlier = replaces.filter(|vacant| vacant.vacancy != Vacancy::Open);
        let progress = match (task.mode, earlier) {
            (Mode::Steps, None) => {
                Progress::Unbegun { generation: Generation(rand::random()), is_inherited: false }
            }
            (Mode::Steps, Some(Vacant { progress: Progress::Plain, last_owner, .. })) => {
                Progress::Unbegun { generation: last_owner.generation(), is_inherited: true }
            }
            (Mode::Steps, Some(vacant)) => vacant.progress.clone(),
            _ => Progress::Plain,
        };
        let is_inherited = matches!(progress, Progress::Unbegun { is_inherited: true, .. });
        let now = Instant::now();
        let state = State {
            revision,
            renewals: 0,
            renew_at: now + task.policy.renewal_interval(),
            retry_at: now,
            pauses: first_pauses(task),
            progress,
            next_progress: None,
            age: (replaces.map_or(Duration::ZERO, |vacant| vacant.age), now),
            age_in_renewal: None,
            ttl: if is_inherited { task.policy.ttl.max(INHERITED_TTL) } else { task.policy.ttl },
            is_replaced: false,
            is_loss_reported: false,
        };
        let took_over = replaces.map(|vacant| vacant.vacancy);
        Self { engine: Arc::clone(engine), task: *task, took_over, token, state: Mutex::new(state) }
    }

    pub(super) fn prefix(&self) -> OwnerPrefix {
        self.engine.writer(&self.task).prefix(self.token, self.state.lock().revision)
    }

    pub(super) fn renew_at(&self) -> Instant {
        self.state.lock().renew_at
    }

    /// The time since the operation's first step.
    pub(crate) fn age(&self) -> Duration {
        self.state.lock().age()
    }

    pub(crate) fn progress(&self) -> Progress {
        self.state.lock().latest_progress()
    }

    /// The record that holds the key, and its lifetime.
    pub(super) fn running(&self) -> (Arc<[u8]>, Duration) {
        self.running_at(self.age())
    }

    fn running_at(&self, age: Duration) -> (Arc<[u8]>, Duration) {
        let state = &mut *self.state.lock();
        let (revision, progress) = (state.revision, state.progress.clone());
        self.running_with(state, revision, progress, age)
    }

    fn running_with(
        &self,
        state: &mut State,
        revision: u32,
        mut progress: Progress,
        age: Duration,
    ) -> (Arc<[u8]>, Duration) {
        let (writer, lease) = (self.engine.writer(&self.task), self.task.policy.lease);
        let ttl = match &mut progress {
            Progress::Begun(status) => {
                status.touched = age;
                status.span.saturating_sub(status.touched + lease).max(lease)
            }
            _ => state.ttl,
        };
        state.renewals = state.renewals.wrapping_add(1);
        (
            writer.running(&writer.prefix(self.token, revision), ttl, state.renewals, &progress),
            ttl + lease,
        )
    }

    /// The record that gives the key up, and says the latest of the steps.
    pub(super) fn vacant(&self, why: Vacancy) -> LastRecord {
        let (progress, ttl) = {
            let state = self.state.lock();
            (state.latest_progress(), state.ttl)
        };
        self.vacant_with(why, progress, ttl)
    }

    /// `ttl` counts only if `progress` has no status.
    pub(crate) fn vacant_with(
        &self,
        why: Vacancy,
        mut progress: Progress,
        ttl: Duration,
    ) -> LastRecord {
        let lifetime = match &mut progress {
            Progress::Begun(status) => {
                status.touched = self.age();
                Lifetime::Until(Instant::now() + status.span.saturating_sub(status.touched))
            }
            _ => Lifetime::For(ttl),
        };
        LastRecord {
            bytes: self.engine.writer(&self.task).vacant(why, self.token, &progress),
            lifetime,
        }
    }

    /// Starts the operation's clock at `age`.
    pub(crate) fn set_age(&self, age: Duration) {
        self.state.lock().age = (age, Instant::now());
    }

    /// Lets the release store `status`, for an owner that is dropped before it can save that.
    pub(crate) fn release_with(&self, status: Status) {
        self.state.lock().next_progress = Some(Progress::Begun(Box::new(status)));
    }

    /// Writes `status` into the running record, and says whether the key is still ours. After an
    /// error the stored revision is unknown, so the owner must stop. Its release stores `status`.
    pub(crate) async fn save(
        &self,
        status: Status,
        priority: Priority,
    ) -> Result<bool, StoreError> {
        let (old, progress, sent) =
            (self.prefix(), Progress::Begun(Box::new(status)), Instant::now());
        let (revision, (record, lifetime)) = {
            let state = &mut *self.state.lock();
            state.next_progress = Some(progress.clone());
            let (revision, age) = (state.revision + 1, state.age());
            (revision, self.running_with(state, revision, progress.clone(), age))
        };
        let put = Put::new(self.task.id(), &record, lifetime)
            .condition(Condition::Prefix(old.this_revision()));
        let is_ours = match self.engine.calls(priority, self.task.caller()).write(put).await? {
            Write::Done => true,
            Write::Blocked(found) => *found == *record,
            Write::Missing => false,
        };
        let state = &mut *self.state.lock();
        (state.revision, state.progress, state.next_progress) = (revision, progress, None);
        (state.is_replaced, state.age_in_renewal) = (!is_ours, None);
        state.renew_at = state.renew_at.max(sent + self.task.policy.renewal_interval());
        Ok(is_ours)
    }

    /// Makes sure that much of the lease is left, and says whether the key is still ours. A slow
    /// reply or a frozen process may have used the lease up, and that holds for a renewal too.
    pub(crate) async fn confirm(&self) -> Result<bool, StoreError> {
        let mut margin = Duration::ZERO;
        for _ in 0..CONFIRMATIONS {
            let (renew_at, is_replaced) = {
                let state = self.state.lock();
                (state.renew_at, state.is_replaced)
            };
            if is_replaced || Instant::now() < renew_at + margin {
                return Ok(!is_replaced);
            }
            self.renew().await?;
            margin = self.task.policy.renewal_interval();
        }
        Err(StoreError::Interrupted("its replies take most of the lease".into()))
    }

    async fn renew(&self) -> Result<(), StoreError> {
        let Self { engine, task, .. } = self;
        let age = self.state.lock().begin_renewal();
        let (prefix, sent) = (self.prefix(), Instant::now());
        let (record, lifetime) = self.running_at(age);
        let put =
            Put::new(task.id(), &record, lifetime).condition(task.owned_by(prefix.this_revision()));
        let written = engine.calls(Priority::Renewal, task.caller()).write(put).await;
        let state = &mut *self.state.lock();
        state.age_in_renewal = None;
        match written? {
            Write::Done => {
                state.renew_at = state.renew_at.max(sent + task.policy.renewal_interval())
            }
            // It has met the next revision, whose own write has renewed the lease.
            Write::Blocked(found) if found.starts_with(prefix.any_revision()) => {
                return Err(StoreError::Failed("a renewal was overtaken by its own owner".into()));
            }
            _ => state.is_replaced = true,
        }
        Ok(())
    }

    /// Renews until another record is in the way. It may be dropped and called again.
    pub(super) async fn keep_alive(&self) {
        while !self.state.lock().is_replaced {
            let not_before = self.state.lock().retry_at;
            sleep_until(self.renew_at().max(not_before)).await;
            if Instant::now() < self.renew_at() {
                continue;
            }
            let renewed = Box::pin(self.renew()).await;
            let state = &mut *self.state.lock();
            match renewed {
                Ok(()) => state.pauses = first_pauses(&self.task),
                Err(error) => {
                    tracing::warn!(id = %self.task.id(), %error, "could not renew the lease; trying again");
                    state.retry_at = Instant::now() + state.pauses.pause();
                }
            }
        }
    }

    pub(super) fn report_loss(&self) {
        if !std::mem::replace(&mut self.state.lock().is_loss_reported, true) {
            telemetry::lease_lost(self.task.id());
        }
    }
}

/// The pauses stay far below the lease, so that little of it is lost once the store is back.
fn first_pauses(task: &Task) -> Backoff {
    Backoff::new(Duration::from_millis(50), task.policy.lease / 10)
}

impl State {
    /// Returns the age that the renewal states.
    fn begin_renewal(&mut self) -> Duration {
        let age = self.age();
        *self.age_in_renewal.get_or_insert(age)
    }

    fn latest_progress(&self) -> Progress {
        self.next_progress.as_ref().unwrap_or(&self.progress).clone()
    }

    fn age(&self) -> Duration {
        self.age.0 + self.age.1.elapsed()
    }
}
