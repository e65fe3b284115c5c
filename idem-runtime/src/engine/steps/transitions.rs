//! The changes of an operation's phase. Nothing here does I/O, and `now` is the operation's age.

use std::time::Duration;

use crate::record::{
    ending::Cause,
    status::{Doubt, Parked, Phase, Status},
};

impl Status {
    /// Starts the time of the saga's `then`.
    pub(super) fn start_continuing(&mut self, now: Duration) {
        self.enter(Phase::Continuing, now);
    }

    /// Records the decision to undo. The undo starts once the calls in doubt have settled.
    pub(super) fn start_undo(&mut self, cause: Cause, now: Duration) {
        if self.doubt.exists() {
            self.settles_at = self.doubt.at + self.options.settle_time;
            self.left_in_doubt = Some(self.doubt.clone());
        }
        self.cause.get_or_insert(cause);
        self.enter(Phase::Undoing, now.max(self.settles_at));
    }

    fn enter(&mut self, phase: Phase, starts_at: Duration) {
        (self.phase, self.deadline) = (phase, starts_at + self.options.time_allowed);
        (self.parked, self.tries, self.retry_at) = (None, 0, Duration::ZERO);
        (self.doubt, self.has_strayed) = (Doubt::default(), false);
        self.rolled_back.clear();
    }

    pub(super) fn park(&mut self, cause: Cause, now: Duration) {
        self.parked = Some(Parked { at: now, is_alerted: !self.options.has_alert });
        self.cause.get_or_insert(cause);
        self.is_urgent = true;
    }

    /// Lets the present phase go on at once, with a new deadline if that has passed.
    pub(super) fn resume(&mut self, now: Duration) {
        if self.deadline <= now {
            self.deadline = now + self.options.time_allowed;
        }
        (self.parked, self.retry_at, self.is_urgent) = (None, Duration::ZERO, true);
        // The pauses start short again, or the second try could fall past the new deadline.
        self.tries = 0;
    }

    /// Makes it an operation of the saga that has taken its route over.
    pub(super) fn hand_to(&mut self, saga_route: &str) {
        self.route = saga_route.to_owned();
        self.shares_names.get_or_insert(Phase::Continuing);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_mins(1);
    const HOUR: Duration = Duration::from_hours(1);

    #[test]
    fn an_undo_has_the_whole_deadline_from_when_its_doubts_have_settled() {
        let starts = |doubt: Doubt| {
            let mut status = Status { doubt, ..Status::just_begun() };
            status.start_undo(Cause::Operator, HOUR);
            status.deadline - status.options.time_allowed
        };
        let crash = |at| Doubt { is_unnamed: true, at, ..Doubt::default() };
        assert_eq!(starts(Doubt { at: HOUR, ..Doubt::default() }), HOUR);
        assert_eq!(starts(crash(HOUR - MINUTE)), HOUR + MINUTE);
        assert_eq!(starts(crash(HOUR - 3 * MINUTE)), HOUR);
    }

    #[test]
    fn the_first_cause_stands() {
        let mut status = Status::just_begun();
        status.start_undo(Cause::Refused, HOUR);
        status.park(Cause::Deadline, 30 * HOUR);
        assert_eq!(status.cause, Some(Cause::Refused));
    }
}
