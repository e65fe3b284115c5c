//! How an owner leaves an operation: with its answer, or released for a retry, recovery or a person.

use std::{panic::resume_unwind, pin::Pin, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join};
use tokio::time::timeout;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::{
    index::EntryKey,
    log::Log,
    method,
    schedule::Duty,
    session::Session,
    slot::{CrashInjector, Stop},
};
use crate::{
    background::Ticket,
    engine::{
        decide,
        owner::{Owner, hold_while},
        pending_write::{LastRecord, Lifetime},
        policy::SHORTEST,
    },
    record::{
        Progress, Vacancy,
        ending::Cause,
        status::{Phase, Status},
    },
    refusal::Refusal,
    store::Priority,
    telemetry,
};

/// A test that crashes an operation runs its undo itself, so recovery keeps off for this long.
const LEFT_TO_THE_TEST: Duration = Duration::from_secs(60);
/// What was due is still due if the log could not be taken over, and must not be tried at once.
const UNREADABLE_LOG_PAUSE: Duration = Duration::from_secs(10);
const HUNG: &str = "It hung, and was dropped.";

pub(super) enum Exit {
    /// The operation has ended, and this is its key's last record.
    Answer(Arc<[u8]>),
    /// `may_have_effects` is for what the handler did outside its steps.
    Release {
        may_have_effects: bool,
    },
    /// The answer is stored, and this owner goes on to the next phase in the background.
    GoOn((Ticket, TaskTrackerToken)),
    Crash,
    /// A parked operation's time is up.
    Drop,
}

impl Exit {
    pub(super) const RELEASE: Self = Self::Release { may_have_effects: true };
}

/// Holds the key while `turn` runs, and then leaves it as that says. Also says whether the store is
/// known to have that.
///
/// `turn` is boxed because a debug build copies a future onto the stack in each caller that holds it.
pub(super) async fn hold_and_leave<T>(
    mut owner: Owner,
    session: &Arc<Session>,
    turn: Pin<Box<impl Future<Output = (Exit, T)>>>,
) -> (T, bool) {
    let turn = async {
        let (exit, value) = turn.await;
        if let Exit::Release { .. } = exit {
            // If this fails for an operation that has just been parked, recovery does it later.
            let _ = session.outlast_its_needs().await;
        }
        (exit, value)
    };
    let hanging = NoteHang(session);
    let turned = hold_while(&session.lease, turn).await;
    std::mem::forget(hanging);
    let (exit, value) = match turned {
        Ok((Exit::GoOn((ticket, in_flight)), value)) => {
            ticket.spawn(go_on(owner, Arc::clone(session), in_flight).in_current_span());
            return (value, true);
        }
        Ok((exit, value)) => (exit, Ok(value)),
        Err(panic) => {
            session.note_failure(None, Some("It panicked.".into()));
            (Exit::Crash, Err(panic))
        }
    };
    session.change(|status| status.changes += 1);
    let goes_on = matches!(exit, Exit::Release { .. } | Exit::Crash) && session.has_begun();
    let last = session.last_record(exit);
    let key_left = last.lifetime.left();
    let is_written = owner.settle(last, session.engine().patience(Priority::Outcome)).await;
    drop(owner);
    // Otherwise its entry falls due as it would after a crash.
    match session.status().filter(|_| is_written) {
        Some(status) if goes_on => _ = session.schedule(status).await,
        Some(status) => session.clean_up_later(status, key_left).await,
        None => {}
    }
    (value.unwrap_or_else(|panic| resume_unwind(panic)), is_written)
}

/// Makes the first try of `then` or `undo`, under the lease that `run` had.
fn go_on(
    owner: Owner,
    session: Arc<Session>,
    in_flight: TaskTrackerToken,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let turn = async {
            // They are chosen before the try, which may move the operation to an entry that it lacks yet.
            let earlier = session.earlier_entries();
            let (tried, _) =
                join(Box::pin(method::try_alone(&session)), session.unlist(earlier)).await;
            (session.exit_of(tried), ())
        };
        within_detached_timeout(&session, hold_and_leave(owner, &session, Box::pin(turn))).await;
        drop(in_flight);
    })
}

/// Drops an owner without a client that has run for too long.
pub(super) async fn within_detached_timeout<T>(
    session: &Session,
    own: impl Future<Output = T>,
) -> Option<T> {
    let (id, limit) = (session.id(), session.engine().detached_timeout);
    let owned = timeout(limit, own).await.ok();
    if owned.is_none() {
        tracing::error!(%id, ?limit, "dropped a try of a saga that ran too long");
    }
    owned
}

/// Tells an operator where a try stood, if its owner is dropped in the middle of it.
struct NoteHang<'a>(&'a Session);

impl Drop for NoteHang<'_> {
    fn drop(&mut self) {
        self.0.note_failure(None, Some(HUNG.into()));
        if let Some(status) = self.0.status().filter(|_| self.0.has_begun()) {
            self.0.lease.release_with(status);
        }
    }
}

impl Session {
    fn last_record(&self, exit: Exit) -> LastRecord {
        let (lease, task) = (&self.lease, &self.lease.task);
        let vacancy = match exit {
            Exit::Answer(bytes) => {
                return LastRecord { bytes, lifetime: Lifetime::For(task.policy.ttl) };
            }
            Exit::Drop => return lease.vacant_with(Vacancy::Open, Progress::Plain, SHORTEST),
            Exit::Crash | Exit::GoOn(_) => Vacancy::Crashed,
            Exit::Release { may_have_effects } => {
                decide::release(task, lease.took_over, may_have_effects || self.has_begun())
            }
        };
        let progress = match (self.status(), self.has_begun()) {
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
    async fn schedule(&self, mut status: Status) -> Result<(), Refusal> {
        let age = self.lease.age();
        status.touched = age;
        let is_tests = |it: &CrashInjector| it.is_for_good || status.phase != Phase::Forward;
        let held_back = if self.injector.as_ref().is_some_and(is_tests) && status.parked.is_none() {
            LEFT_TO_THE_TEST
        } else if self.state.lock().is_log_unreadable {
            UNREADABLE_LOG_PAUSE
        } else {
            Duration::ZERO
        };
        let due_in = self.abilities(&status).due_in(&status, age).max(held_back);
        self.calls().list(self.id(), &status, age, due_in).await?;
        self.unlist(self.earlier_entries()).await
    }

    fn earlier_entries(&self) -> Vec<EntryKey> {
        let own = self.status().map(|status| self.engine().entry_of(&status));
        self.state.lock().entries.iter().copied().filter(|entry| Some(*entry) != own).collect()
    }

    async fn unlist(&self, entries: Vec<EntryKey>) -> Result<(), Refusal> {
        for earlier in entries {
            self.calls().unlist(earlier).await?;
            self.state.lock().entries.retain(|entry| *entry != earlier);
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

    pub(super) fn exit_of(&self, tried: Result<Exit, Stop>) -> Exit {
        tried.unwrap_or_else(|stop| {
            self.stopped(stop);
            Exit::RELEASE
        })
    }

    /// Notes why the steps could not go on, and gives what the client is told.
    pub(super) fn stopped(&self, stop: Stop) -> Refusal {
        match stop {
            Stop::OutOfTime => self.expire(),
            Stop::Hung => {
                self.note_failure(None, Some(HUNG.into()));
                self.expire()
            }
            Stop::Failed(refusal) => {
                self.note_failure(Some(refusal.status().as_u16()), Some(refusal.to_string()));
                refusal
            }
        }
    }

    /// Ends the time of an operation that has run out of it, and gives what its client is told.
    pub(super) fn expire(&self) -> Refusal {
        let (id, age) = (self.id(), self.lease.age());
        let Some(status) = self.status().filter(|_| self.has_begun()) else {
            return telemetry::overloaded("the deadline passed before the first step could start");
        };
        if self.abilities(&status).at_the_deadline(&status) == Duty::Park {
            return self.park(
                Cause::Deadline,
                match status.phase {
                    Phase::Undoing => "its undo has not succeeded in time",
                    Phase::Forward if status.is_promised => {
                        "its deadline has passed, and its client was told of success"
                    }
                    Phase::Forward if status.has_strayed => {
                        "its deadline has passed, and its last try did not fit what is recorded"
                    }
                    Phase::Forward | Phase::Continuing => "its deadline has passed",
                },
            );
        }
        tracing::warn!(%id, route = status.route, "the deadline has passed, so the operation is undone");
        self.change(|status| status.start_undo(Cause::Deadline, age));
        Refusal::InProgress
    }

    /// `reason` ends a sentence in the log.
    pub(super) fn park(&self, cause: Cause, reason: &str) -> Refusal {
        let age = self.lease.age();
        self.change(|status| {
            telemetry::parked(self.id(), &status.route, reason);
            status.park(cause, age);
        });
        Refusal::Parked
    }
}
