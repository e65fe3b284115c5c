//! How an owner leaves an operation: with its answer, or released for a retry, recovery or a person.

use std::{panic::resume_unwind, sync::Arc, time::Duration};

use tracing::Instrument;

use super::{log::Log, schedule::Duty, session::Session, slot::StepsSlot};
use crate::{
    engine::{
        decide,
        owner::{Owner, hold_while},
        pending_write::{LastRecord, Lifetime},
        policy::SHORTEST,
    },
    record::{
        Progress, Vacancy,
        status::{Parked, Phase, Status},
    },
    refusal::Refusal,
    store::Priority,
    telemetry,
};

/// A test that crashes an operation runs its undo itself, so recovery keeps off for this long.
const LEFT_TO_THE_TEST: Duration = Duration::from_secs(60);
/// What was due is still due if the log could not be taken over, and must not be tried at once.
const UNREADABLE_LOG_PAUSE: Duration = Duration::from_secs(10);

pub(super) enum Exit {
    /// The operation has ended, and this is its key's last record.
    Answer(Arc<[u8]>),
    /// `may_have_effects` is for what the handler did outside its steps.
    Release {
        may_have_effects: bool,
    },
    Crash,
    /// A parked operation's time is up.
    Drop,
}

impl Exit {
    pub(super) const RELEASE: Self = Self::Release { may_have_effects: true };
}

/// Holds the key while `turn` runs, and then leaves it as that says. Also says whether the store is
/// known to have that.
pub(super) async fn hold_and_leave<T>(
    mut owner: Owner,
    slot: &StepsSlot,
    turn: impl Future<Output = (Exit, T)>,
) -> (T, bool) {
    let session = slot.session();
    // If this future is dropped, the key is released, so a `Steps` in another task must stop too.
    let open = slot.close_on_drop();
    let (exit, value) = match hold_while(&session.lease, turn).await {
        Ok((exit, value)) => (exit, Ok(value)),
        Err(panic) => {
            session.note_failure(None, Some("It panicked.".into()));
            (Exit::Crash, Err(panic))
        }
    };
    drop(open);
    session.change(|status| status.changes += 1);
    let goes_on = matches!(exit, Exit::Release { .. } | Exit::Crash) && session.has_effects();
    let last = session.last_record(exit);
    let key_left = last.lifetime.left();
    let is_written = owner.settle(last, session.engine().patience(Priority::Outcome)).await;
    drop(owner);
    // Otherwise its entry falls due as it would after a crash.
    match session.status().filter(|_| is_written) {
        Some(status) if goes_on => _ = session.schedule(status, slot.saboteur.is_some()).await,
        Some(status) => session.clean_up_later(status, key_left).await,
        None => {}
    }
    (value.unwrap_or_else(|panic| resume_unwind(panic)), is_written)
}

impl Session {
    fn last_record(&self, exit: Exit) -> LastRecord {
        let (lease, task) = (&self.lease, &self.lease.task);
        let vacancy = match exit {
            Exit::Answer(bytes) => {
                return LastRecord { bytes, lifetime: Lifetime::For(task.policy.ttl) };
            }
            Exit::Drop => return lease.vacant_with(Vacancy::Open, Progress::Plain, SHORTEST),
            Exit::Crash => Vacancy::Crashed,
            Exit::Release { may_have_effects } => {
                decide::release(task, lease.took_over, may_have_effects || self.has_effects())
            }
        };
        let progress = match (self.status(), self.has_effects()) {
            (Some(status), true) => Progress::Begun(Box::new(status)),
            // Its first step was a `commit` that rolled back, so it is left to its client.
            (Some(Status { generation, is_inherited, .. }), false) => {
                Progress::Unbegun { generation, is_inherited }
            }
            (None, true) => return lease.vacant(vacancy),
            (None, false) => lease.progress(),
        };
        lease.vacant_with(vacancy, progress, task.policy.ttl)
    }

    /// Makes the operation's entry due when something is next to be done.
    async fn schedule(&self, mut status: Status, is_under_test: bool) -> Result<(), Refusal> {
        let (age, own) = (self.lease.age(), self.engine().entry_of(&status));
        status.touched = age;
        let held_back = if is_under_test && status.phase != Phase::Forward {
            LEFT_TO_THE_TEST
        } else if self.state.lock().is_log_unreadable {
            UNREADABLE_LOG_PAUSE
        } else {
            Duration::ZERO
        };
        self.calls()
            .list(self.id(), &status, age, self.abilities().due_in(&status, age).max(held_back))
            .await?;
        let entries = self.state.lock().entries.clone();
        for earlier in entries.into_iter().filter(|entry| *entry != own) {
            self.calls().unlist(earlier).await?;
        }
        Ok(())
    }

    async fn clean_up_later(&self, status: Status, key_left: Duration) {
        let (engine, id, caller) = (Arc::clone(self.engine()), self.id(), self.lease.task.caller());
        let Some(ticket) = engine.jobs.cleanups.try_admit(0) else { return };
        let log = std::mem::replace(&mut *self.log.lock().await, Log::new(id, status.log));
        let (entries, in_flight) =
            (self.state.lock().entries.clone(), engine.jobs.in_flight.token());
        let job = async move {
            let calls = engine.calls(Priority::Begun, caller);
            let _ = calls.clean_up(id, &status, &log, Some(key_left), &entries).await;
            drop(in_flight);
        };
        ticket.spawn(job.in_current_span());
    }

    /// Moves the operation to `phase`, whose function starts at once.
    pub(super) fn enter(&self, phase: Phase) {
        self.change(|status| {
            (status.phase, status.parked, status.tries) = (phase, None, 0);
            status.awaits_client = false;
        });
    }

    /// Ends the time of an operation that has run out of it, and gives what its client is told.
    pub(super) fn expire(&self) -> Refusal {
        let (id, age) = (self.id(), self.lease.age());
        let Some(status) = self.status().filter(|_| self.has_effects()) else {
            return telemetry::overloaded("the deadline passed before the first step could start");
        };
        if self.abilities().at_the_limit(&status, age) == Duty::StartUndo {
            tracing::warn!(%id, route = status.route, "the deadline has passed, so the operation is undone");
            self.enter(Phase::Undoing);
            return Refusal::InProgress;
        }
        telemetry::parked(id, &status.route, status.phase == Phase::Undoing);
        self.change(|status| {
            status.parked = Some(Parked { at: age, is_alerted: !status.options.has_alert });
            status.is_urgent = true;
        });
        Refusal::Parked
    }
}
