//! What is to happen next to an operation that nobody holds, and when. Nothing here does I/O.
//!
//! Instances differ, as during a deploy, or where a tool shares the store. So an instance that
//! lacks a function leaves the entry due for a while, in case another has it.

use std::time::Duration;

use crate::record::status::{Parked, Phase, Status};

/// How long past the deadline an undo may take. With the default deadline, that ends within the 24
/// hours for which providers keep a key.
pub(crate) const UNDO_TIME: Duration = Duration::from_hours(3);
/// The pause between tries doubles up to this, or stays at `after` if that is longer.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);
/// The first pause of a route that has no `after`.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const ALERT_PAUSE: Duration = Duration::from_secs(60);
/// How long an entry stays due for the instances that have its function.
const GRACE: Duration = Duration::from_secs(60);
/// How soon such an entry is due again, if it waits for an undo function.
const UNDO_REMINDER: Duration = Duration::from_mins(5);

/// What an instance can do for a route.
#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    /// `None` without a recovery function.
    pub(super) after: Option<Duration>,
    pub(super) can_undo: bool,
    pub(super) can_alert: bool,
    pub(super) parked_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    Recover,
    /// Record the decision to undo.
    StartUndo,
    Undo,
    Park,
    Alert,
    /// Drop a parked operation whose time is up.
    Drop,
}

/// The age from which no further step starts.
pub(super) fn time_limit(status: &Status) -> Duration {
    match status.phase {
        Phase::Forward | Phase::Continuing => status.deadline,
        Phase::Undoing => status.deadline + UNDO_TIME,
    }
}

impl Abilities {
    /// What some instance can do, going by the operation's earlier owners too.
    pub(super) fn or_elsewhere(self, status: &Status) -> Self {
        Self {
            after: self.after.or(status.options.after.map(Duration::from_millis)),
            can_undo: self.can_undo || status.options.has_undo,
            ..self
        }
    }

    /// This instance's next duty to an operation of this `age`, and the age at which that is due.
    pub(super) fn next(self, status: &Status, age: Duration) -> (Duty, Duration) {
        if let Some(Parked { at, is_alerted }) = status.parked {
            let pause = if status.is_urgent { Duration::ZERO } else { ALERT_PAUSE };
            return match !is_alerted && self.can_alert && age < at + self.parked_for {
                true => (Duty::Alert, status.touched + pause),
                false => (Duty::Drop, at + self.parked_for),
            };
        }
        let limit = time_limit(status);
        match self.next_try(status) {
            Some((duty, at)) if at.max(age) < limit => (duty, at),
            _ => (self.at_the_limit(status, age), limit),
        }
    }

    fn next_try(self, status: &Status) -> Option<(Duty, Duration)> {
        let (duty, first, doublings) = match status.phase {
            Phase::Forward if status.awaits_client => return None,
            Phase::Forward => (Duty::Recover, self.after?, Some(status.tries)),
            Phase::Continuing => (Duty::Recover, self.after?, status.tries.checked_sub(1)),
            Phase::Undoing if !self.can_undo => return None,
            Phase::Undoing => {
                (Duty::Undo, self.after.unwrap_or(FIRST_PAUSE), status.tries.checked_sub(1))
            }
        };
        let pause = doublings.filter(|_| !status.is_urgent).map_or(Duration::ZERO, |doublings| {
            first.saturating_mul(1 << doublings.min(31)).min(LONGEST_PAUSE.max(first))
        });
        Some((duty, status.touched + pause))
    }

    /// What becomes of an operation that has run out of time.
    pub(super) fn at_the_limit(self, status: &Status, age: Duration) -> Duty {
        let is_undone = status.phase == Phase::Forward
            && self.or_elsewhere(status).can_undo
            && age < status.deadline + UNDO_TIME;
        if is_undone { Duty::StartUndo } else { Duty::Park }
    }

    /// How long the operation's entry waits, if nobody holds it and nothing is due here.
    pub(super) fn due_in(self, status: &Status, age: Duration) -> Duration {
        let own = self.next(status, age).1.saturating_sub(age);
        let idle = age.saturating_sub(status.touched);
        self.longest_wait_for_others(status).map_or(own, |longest| own.min(idle).min(longest))
    }

    /// Whether to leave an entry as it is, which has been `overdue` for so long.
    pub(super) fn leaves_to_others(self, status: &Status, overdue: Duration) -> bool {
        self.longest_wait_for_others(status).is_some() && overdue < GRACE
    }

    /// `Some` if the operation waits for a function that only another instance may have.
    fn longest_wait_for_others(self, status: &Status) -> Option<Duration> {
        match (status.parked, status.phase) {
            (Some(parked), _) => (!parked.is_alerted && !self.can_alert).then_some(Duration::MAX),
            (None, Phase::Undoing) => (!self.can_undo).then_some(UNDO_REMINDER),
            (None, _) => (self.after.is_none() && !status.awaits_client).then_some(LONGEST_PAUSE),
        }
    }
}
