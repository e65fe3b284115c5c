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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::status::Options;

    const NOW: Duration = Duration::ZERO;
    const TICK: Duration = Duration::from_millis(1);
    const MINUTE: Duration = Duration::from_mins(1);
    const HOUR: Duration = Duration::from_hours(1);
    const DEADLINE: Duration = Duration::from_hours(20);
    const LAST_UNDO: Duration = Duration::from_hours(23);
    const PARKED_FOR: Duration = Duration::from_hours(1000);

    const ALL: Abilities =
        Abilities { after: Some(MINUTE), can_undo: true, can_alert: true, parked_for: PARKED_FOR };
    const NONE: Abilities = Abilities { after: None, can_undo: false, can_alert: false, ..ALL };

    fn status(phase: Phase) -> Status {
        Status { phase, ..Status::just_begun() }
    }

    fn parked(is_alerted: bool) -> Status {
        let parked = Some(Parked { at: DEADLINE, is_alerted });
        Status { parked, touched: DEADLINE, ..Status::just_begun() }
    }

    #[test]
    fn pauses_double_up_to_an_hour_or_to_after() {
        let pauses = |abilities: Abilities, phase, duty| {
            [0, 1, 2, 6, 7, u32::MAX].map(|tries| {
                let next = abilities.next(&Status { tries, touched: HOUR, ..status(phase) }, HOUR);
                assert_eq!(next.0, duty);
                (next.1 - HOUR).as_secs()
            })
        };
        assert_eq!(pauses(ALL, Phase::Forward, Duty::Recover), [60, 120, 240, 3600, 3600, 3600]);
        assert_eq!(pauses(ALL, Phase::Continuing, Duty::Recover), [0, 60, 120, 1920, 3600, 3600]);
        assert_eq!(pauses(ALL, Phase::Undoing, Duty::Undo), [0, 60, 120, 1920, 3600, 3600]);
        let only_undo = Abilities { after: None, ..ALL };
        assert_eq!(pauses(only_undo, Phase::Undoing, Duty::Undo), [0, 1, 2, 32, 64, 3600]);
        let slow = Abilities { after: Some(2 * HOUR), ..ALL };
        assert_eq!(pauses(slow, Phase::Forward, Duty::Recover), [7200; 6]);
    }

    #[test]
    fn an_urgent_try_has_no_pause() {
        let urgent = Status { is_urgent: true, tries: 5, touched: HOUR, ..status(Phase::Forward) };
        assert_eq!(ALL.next(&urgent, HOUR), (Duty::Recover, HOUR));
    }

    #[test]
    fn no_try_starts_at_or_past_the_limit() {
        let due_at = |at| Status { touched: at - MINUTE, ..status(Phase::Forward) };
        assert_eq!(ALL.next(&due_at(DEADLINE - TICK), NOW), (Duty::Recover, DEADLINE - TICK));
        assert_eq!(ALL.next(&due_at(DEADLINE), NOW), (Duty::StartUndo, DEADLINE));
        assert_eq!(ALL.next(&due_at(HOUR), DEADLINE), (Duty::StartUndo, DEADLINE));
        assert_eq!(ALL.next(&status(Phase::Continuing), DEADLINE), (Duty::Park, DEADLINE));
        assert_eq!(ALL.next(&status(Phase::Undoing), LAST_UNDO - TICK), (Duty::Undo, NOW));
        assert_eq!(ALL.next(&status(Phase::Undoing), LAST_UNDO), (Duty::Park, LAST_UNDO));
    }

    #[test]
    fn without_a_try_to_make_the_limit_comes_next() {
        let awaiting = Status { awaits_client: true, ..status(Phase::Forward) };
        assert_eq!(ALL.next(&awaiting, NOW), (Duty::StartUndo, DEADLINE));
        assert_eq!(NONE.next(&status(Phase::Forward), NOW), (Duty::Park, DEADLINE));
        assert_eq!(NONE.next(&status(Phase::Undoing), NOW), (Duty::Park, LAST_UNDO));
    }

    #[test]
    fn an_undo_starts_if_any_instance_has_the_function_and_there_is_time() {
        let forward = status(Phase::Forward);
        let options = Options { has_undo: true, ..forward.options };
        let known_elsewhere = Status { options, ..forward.clone() };
        assert_eq!(NONE.at_the_limit(&known_elsewhere, DEADLINE), Duty::StartUndo);
        assert_eq!(ALL.at_the_limit(&forward, LAST_UNDO - TICK), Duty::StartUndo);
        assert_eq!(ALL.at_the_limit(&forward, LAST_UNDO), Duty::Park);
    }

    #[test]
    fn an_earlier_owners_recovery_function_counts_where_this_instance_has_none() {
        let mut status = status(Phase::Forward);
        status.options.after = Some(1);
        assert_eq!([NONE, ALL].map(|it| it.or_elsewhere(&status).after), [TICK, MINUTE].map(Some));
    }

    #[test]
    fn a_parked_operation_is_alerted_until_it_is_dropped() {
        let end = DEADLINE + PARKED_FOR;
        let urgent = Status { is_urgent: true, ..parked(false) };
        assert_eq!(ALL.next(&urgent, DEADLINE), (Duty::Alert, DEADLINE));
        assert_eq!(ALL.next(&parked(false), end - TICK), (Duty::Alert, DEADLINE + MINUTE));
        assert_eq!(ALL.next(&parked(false), end), (Duty::Drop, end));
        assert_eq!(ALL.next(&parked(true), DEADLINE), (Duty::Drop, end));
        assert_eq!(NONE.next(&parked(false), DEADLINE), (Duty::Drop, end));
    }

    #[test]
    fn an_entry_is_left_for_a_minute_to_instances_that_have_its_function() {
        let awaiting = Status { awaits_client: true, ..status(Phase::Forward) };
        let needs_a_function = [
            (status(Phase::Forward), true),
            (status(Phase::Continuing), true),
            (status(Phase::Undoing), true),
            (parked(false), true),
            (parked(true), false),
            (awaiting, false),
        ];
        for (status, is_left) in needs_a_function {
            assert_eq!(NONE.leaves_to_others(&status, MINUTE - TICK), is_left, "{status:?}");
            assert!(!NONE.leaves_to_others(&status, MINUTE), "{status:?}");
            assert!(!ALL.leaves_to_others(&status, NOW), "{status:?}");
        }
    }

    #[test]
    fn an_entry_that_waits_for_others_falls_due_again_at_growing_intervals() {
        let waits = |status: Status| {
            [MINUTE, 2 * HOUR].map(|idle| NONE.due_in(&status, status.touched + idle))
        };
        assert_eq!(waits(status(Phase::Forward)), [MINUTE, HOUR]);
        assert_eq!(waits(status(Phase::Undoing)), [MINUTE, 5 * MINUTE]);
        assert_eq!(waits(parked(false)), [MINUTE, 2 * HOUR]);
        assert_eq!(waits(parked(true)), [PARKED_FOR - MINUTE, PARKED_FOR - 2 * HOUR]);
        assert_eq!(NONE.due_in(&status(Phase::Forward), DEADLINE - TICK), TICK);
    }
}
