//! Each change of an operation's status. Nothing here does I/O, and `now` is the operation's age.

use std::time::Duration;

use super::log::Log;
use crate::record::{
    Generation,
    checkpoint::Step,
    ending::{Cause, Ending},
    status::{
        End, Event, FailedTry, History, Hook, InPhase, LastOwner, Naming, Phase, Requests,
        Standing, Status, Told, Wait,
    },
};

/// For so long after a key has expired, its next operation gets other downstream keys.
pub(crate) const KEY_MEMORY: Duration = Duration::from_hours(7 * 24);

/// Owners, and how their tries end.
impl Status {
    pub(super) fn take(&mut self, token: u64) {
        self.owner = LastOwner::Holding(token);
        if let Standing::Active { is_asked_for, .. } = &mut self.standing {
            *is_asked_for = false;
            self.revision.tries = self.revision.tries.wrapping_add(1);
        }
    }

    /// The owner leaves, and what others have asked for meanwhile takes effect. Says whether that, or
    /// a wait's limit, has overruled what the try came to.
    pub(crate) fn release(&mut self, now: Duration) -> bool {
        let (LastOwner::Holding(token) | LastOwner::Left(token)) = self.owner;
        self.owner = LastOwner::Left(token);
        self.revision.tries = self.revision.tries.wrapping_add(self.is_active().into());
        let is_overruled = self.obey_undo_request(now);
        if std::mem::take(&mut self.requests.wake) {
            self.wake(now);
        }
        let is_over = self.is_active() && self.in_phase.wait.as_ref().is_some_and(|it| it.is_over);
        if is_over {
            self.give_up(Cause::WaitLimit, now);
        }
        is_overruled || is_over
    }

    /// If a cancelled try has parked its saga, the cancel waits until a person resumes that.
    pub(crate) fn must_undo(&self) -> bool {
        let is_due = |cause| cause != Cause::Cancelled || self.is_active();
        self.requests.undo.is_some_and(is_due) && self.phase != Phase::Undoing
    }

    /// Says whether there was a request that changes the operation's course.
    pub(crate) fn obey_undo_request(&mut self, now: Duration) -> bool {
        let must_undo = self.must_undo();
        let is_spent = must_undo || self.phase == Phase::Undoing;
        match self.requests.undo.take_if(|_| is_spent).filter(|_| must_undo) {
            Some(Cause::Cancelled) if self.in_phase.has_strayed => self.park(Cause::Cancelled, now),
            Some(cause) => {
                self.start_undo(cause, now);
                // A client that was told of success must now be told of the undo.
                self.told = Told::Nothing;
                self.ask_for_try(now);
            }
            None => {}
        }
        must_undo
    }

    pub(crate) fn note_failure(&mut self, failure: FailedTry, log: &Log) {
        let due_at = failure.at + self.back_off(failure.at, log);
        self.failure = Some(failure);
        self.set_due(due_at, false);
    }

    /// The owner has stopped at a moment that nobody knows, perhaps within a call.
    pub(crate) fn note_crash(&mut self, message: &str, now: Duration, log: &Log) {
        if !self.is_active() {
            return;
        }
        let has_effects = self.has_doubt() || log.has_effects();
        let InPhase { doubt, rolled_back, wait, .. } = &mut self.in_phase;
        // The status says so before a first call, so without that none can have been made. Nor can any
        // follow a wait that has no value.
        if has_effects && wait.is_none() {
            doubt.note_crash(now);
        }
        let waits = wait.as_ref().map(|wait| &wait.step);
        let step = doubt.steps().first().or(rolled_back.first()).or(waits).cloned();
        let message = Some(message.into());
        self.note_failure(FailedTry { step, status: None, at: now, message }, log);
    }

    /// The owner's lease has run out. That has been pause enough, so the next try is due now.
    pub(crate) fn note_lost_owner(&mut self, now: Duration, log: &Log) {
        self.note_crash("The process stopped, or lost its link to the store.", now, log);
        self.make_due(now);
        // If that owner is still there, it must not take this for its own last write.
        self.owner = LastOwner::default();
        // If it leaves after all, an operator who has seen this crash must look again.
        self.revision.tries = self.revision.tries.wrapping_add(1 << 16);
        self.release(now);
    }

    /// Checkpoints are written without the status, which may thus be behind them.
    pub(crate) fn catch_up_with(&mut self, log: &Log) {
        let InPhase { doubt, rolled_back, wait, .. } = &self.in_phase;
        let open = doubt.steps().iter().chain(rolled_back).chain(wait.iter().map(|it| &it.step));
        for step in open.filter_map(|name| log.step(name)).collect::<Vec<_>>() {
            self.note_checkpoint(&step.name, step, step.at);
        }
    }

    /// What has started under `name` has this checkpoint. An operator's value settles nothing until
    /// code has read it, since it can be withdrawn until then.
    pub(crate) fn note_checkpoint(&mut self, name: &str, checkpoint: &Step, now: Duration) {
        if checkpoint.is_given() {
            return;
        }
        if checkpoint.has_run() {
            self.in_phase.doubt.clear(name);
        }
        self.in_phase.rolled_back.remove(name);
        if self.in_phase.wait.as_ref().is_some_and(|wait| wait.step == name) {
            self.end_wait(now);
        }
    }

    /// The time that it has `waited` for a turn or a connection does not count towards its deadline.
    /// It does while a call is in doubt, since the provider forgets that call's key meanwhile.
    pub(crate) fn discount(&mut self, waited: Duration) {
        if !self.in_phase.doubt.exists() {
            self.in_phase.deadline += waited;
        }
    }

    /// Discounts the time for which its try has been overdue. An instance has been up to make that try
    /// for the last `watched_for`.
    pub(super) fn discount_delay(&mut self, watched_for: Duration, now: Duration) {
        let Some(due_at) = self.try_at().filter(|at| *at < self.in_phase.deadline) else { return };
        let overdue = now.saturating_sub(due_at);
        // A receipt, a refund and a check are wanted however late. A charge after days of downtime is not.
        let may_charge = self.phase == Phase::Forward && self.in_phase.wait.is_none();
        self.discount(if may_charge { overdue.min(watched_for) } else { overdue });
        // An owner may leave without a try, and the next one must not discount the same delay again.
        if let Standing::Active { due_at, .. } = &mut self.standing
            && !self.in_phase.doubt.exists()
        {
            *due_at = now.max(*due_at);
        }
    }

    pub(crate) fn make_due(&mut self, now: Duration) {
        self.set_due(now, false);
    }

    fn set_due(&mut self, at: Duration, is_asked: bool) {
        if let Standing::Active { due_at, is_asked_for } = &mut self.standing {
            (*due_at, *is_asked_for) = (at, is_asked);
        }
    }

    fn ask_for_try(&mut self, now: Duration) {
        // A try that was due before the deadline stays one.
        let was_due = self.try_at().filter(|at| *at < now);
        self.set_due(was_due.unwrap_or(now), true);
    }
}

/// Phases.
impl Status {
    /// Starts the time of the saga's `then`.
    pub(crate) fn start_continuing(&mut self, now: Duration) {
        self.enter(Phase::Continuing, now);
    }

    /// Records the decision to undo. The undo starts once the calls in doubt have settled.
    pub(crate) fn start_undo(&mut self, cause: Cause, now: Duration) {
        self.left_in_doubt = Some(self.in_phase.doubt.clone()).filter(|doubt| doubt.exists());
        self.failure_before_undo = self.failure.clone();
        self.cause.get_or_insert(cause);
        self.enter(Phase::Undoing, now.max(self.settles_at()));
    }

    fn enter(&mut self, phase: Phase, starts_at: Duration) {
        let deadline = starts_at + self.options.time_allowed;
        (self.phase, self.in_phase) = (phase, InPhase { deadline, ..InPhase::default() });
        self.standing = Standing::Active { due_at: starts_at, is_asked_for: false };
        self.note_decision();
    }

    pub(crate) fn note_decision(&mut self) {
        self.revision.decisions = self.revision.decisions.wrapping_add(1);
    }

    /// Its time is up. It is undone if that is safe without a person, and parked if not.
    pub(crate) fn give_up(&mut self, cause: Cause, now: Duration) {
        // A check that fails is not a "no".
        let has_no_answer = self.in_phase.wait.as_ref().is_some_and(|wait| !wait.is_over);
        let needs_a_person = self.phase != Phase::Forward
            || self.told == Told::Promise
            || self.in_phase.has_strayed
            || has_no_answer;
        if self.is_saga() && !needs_a_person {
            self.start_undo(cause, now);
        } else {
            self.park(cause, now);
        }
    }

    pub(crate) fn park(&mut self, why: Cause, now: Duration) {
        let alert = if self.options.has_on_parked { Hook::DueAt(now) } else { Hook::Done };
        self.standing = Standing::Parked { at: now, why, alert };
        self.cause.get_or_insert(why);
    }

    /// Lets the present phase go on at once, with a new deadline if that has passed.
    pub(crate) fn resume(&mut self, now: Duration) {
        if !self.is_active() && self.phase != Phase::Forward {
            self.end_wait(now);
        }
        if self.in_phase.deadline <= now {
            self.in_phase.deadline = now + self.options.time_allowed;
        }
        // The pauses start short again, or the second try could fall past the new deadline.
        (self.in_phase.tries, self.in_phase.retry_at) = (0, Duration::ZERO);
        self.standing = Standing::Active { due_at: now, is_asked_for: true };
        self.in_phase.wait.iter_mut().for_each(|wait| wait.is_over = false);
    }

    /// Makes it an operation of the saga that has taken its route over.
    pub(crate) fn hand_to(&mut self, saga_route: &str) {
        self.route = saga_route.to_owned();
        self.naming.shared_with_run.get_or_insert(Phase::Continuing);
    }
}

/// Waits.
impl Status {
    /// A check of `step` starts. The first one starts the wait, whatever it comes to.
    pub(crate) fn start_check(&mut self, step: String, limit: Duration, now: Duration) {
        if self.in_phase.wait.is_none() {
            let (since, asked_at, gives_up_at) = (now, now, now + limit);
            // The time past the limit is for checks that fail.
            self.in_phase.deadline = gives_up_at + self.options.time_allowed;
            self.in_phase.wait =
                Some(Wait { step, since, asked_at, gives_up_at, is_over: false, answer: None });
        }
    }

    /// The check that began at `asked_at` has said "not yet".
    pub(crate) fn note_not_yet(&mut self, asked_at: Duration, log: &Log) {
        if let Some(wait) = &mut self.in_phase.wait {
            (wait.asked_at, wait.is_over) = (asked_at, asked_at >= wait.gives_up_at);
        }
        // A first call that an earlier release has stored has no name, and a deploy may have put this
        // wait before it. Its doubt is then the only sign that there is anything to undo.
        if log.has_effects() {
            self.in_phase.doubt.note_retraced();
        }
    }

    /// The try has returned, to wait for its next check.
    pub(crate) fn start_waiting(&mut self, answer: Option<&[u8]>, now: Duration) {
        let next_check = self.next_check(now);
        // Only a look-up by its subject reads the answer.
        let answer = answer.filter(|_| self.origin.subject.is_some());
        let answer = answer.map(|json| String::from_utf8_lossy(json).into_owned());
        self.in_phase.wait.iter_mut().for_each(|wait| wait.answer.clone_from(&answer));
        (self.in_phase.tries, self.failure) = (0, None);
        self.set_due(next_check, false);
    }

    /// The phase's time starts anew after a wait.
    pub(crate) fn end_wait(&mut self, at: Duration) {
        if self.in_phase.wait.take().is_some() {
            self.in_phase.deadline = at + self.options.time_allowed;
        }
    }

    /// Asks for a try now, or for another after the one that is running.
    pub(crate) fn wake(&mut self, now: Duration) {
        match self.owner {
            _ if !self.is_active() => {}
            LastOwner::Holding(_) => self.requests.wake = true,
            LastOwner::Left(_) => {
                self.in_phase.wait.iter_mut().for_each(|wait| wait.is_over = false);
                self.ask_for_try(now);
            }
        }
    }

    /// Decides to undo it. If a try is running, that happens when its owner leaves.
    pub(crate) fn request_undo(&mut self, cause: Cause, now: Duration) {
        self.requests.undo = Some(cause);
        if let LastOwner::Left(_) = self.owner {
            self.obey_undo_request(now);
        }
    }
}

/// Endings.
impl Status {
    /// Keeps only its history, for `at_least` so long.
    pub(super) fn end(&mut self, end: End, events: Vec<Event>, now: Duration, at_least: Duration) {
        let options = self.options;
        let has_ending = matches!(end, End::Reached(_));
        let answer_until = if has_ending { now + options.ttl } else { now };
        let key_memory = if options.key_recurs { KEY_MEMORY } else { Duration::ZERO };
        let kept_until = match end {
            End::Discarded => now,
            _ => answer_until + options.history.max(key_memory),
        };
        self.standing = Standing::Ended(History {
            end,
            at: now,
            answer_until,
            kept_until: kept_until.max(now + at_least),
            events: Some(events),
            holds_subject: !matches!(end, End::Discarded | End::Reached(Ending::Undone)),
            hook: if has_ending && options.has_on_ended { Hook::DueAt(now) } else { Hook::Done },
        });
        (self.origin.seed, self.origin.generation) = (None, Generation::default());
        (self.in_phase, self.requests, self.naming) =
            (InPhase::default(), Requests::default(), Naming::default());
        self.left_in_doubt = None;
        self.release(now);
        if !has_ending {
            self.erase_history();
        }
    }

    /// Removes all that says what an ended operation was about. It still holds its subject.
    pub(crate) fn erase_history(&mut self) {
        if let Standing::Ended(history) = &mut self.standing {
            history.events = None;
            (self.origin.subject, self.failure, self.failure_before_undo) = (None, None, None);
            self.origin.traceparent = None;
            self.labels.clear();
        }
    }

    /// Removes as much as [`erase_history`](Self::erase_history), but leaves the operation in its list.
    pub(crate) fn empty_history(&mut self) {
        self.erase_history();
        if let Standing::Ended(history) = &mut self.standing {
            history.events = Some(Vec::new());
        }
    }

    /// Lets another operation begin with the subject of this one, which has ended.
    pub(crate) fn free_subject(&mut self) {
        if let Standing::Ended(history) = &mut self.standing {
            history.holds_subject = false;
        }
    }

    /// The call of `on_parked` or `on_ended` that goes with its standing.
    pub(super) fn set_hook(&mut self, to: Hook) {
        if let Standing::Parked { alert: hook, .. } | Standing::Ended(History { hook, .. }) =
            &mut self.standing
        {
            *hook = to;
        }
    }
}

#[cfg(test)]
mod tests;
