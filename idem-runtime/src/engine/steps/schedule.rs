//! What is to happen next to an operation that nobody holds, and when. Nothing here does I/O.
//!
//! Instances differ, as during a deploy, or where a tool shares the store. So an instance that
//! lacks a saga or the alert leaves the entry due for a while, in case another has it.

use std::time::Duration;

use crate::record::status::{Parked, Phase, Status};

/// The pause between tries starts near the first of these, and doubles up to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(15);
const ALERT_PAUSE: Duration = Duration::from_secs(60);
/// A parked operation's records get more time once they have this much left.
const EXTENSION_LEAD: Duration = Duration::from_hours(60 * 24);
const EXTENSION_PAUSE: Duration = Duration::from_hours(1);
/// How long an entry stays due for the instances that can act on it.
const GRACE: Duration = Duration::from_secs(60);
/// How soon such an entry is due again, if it waits for its saga.
const SAGA_REMINDER: Duration = Duration::from_mins(5);

/// What an instance can do for a route.
#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    /// It has the route's saga, or one that takes the route over.
    pub(super) has_saga: bool,
    pub(super) can_alert: bool,
    pub(super) parked_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    /// Call the saga's method for the present phase.
    Try,
    /// Record the decision to undo.
    StartUndo,
    Park,
    Alert,
    /// Extend the lifetime of a parked operation's records.
    Extend,
    /// Drop a parked operation whose time is up.
    Drop,
}

/// The pause after a try that has failed.
pub(super) fn back_off(status: &Status) -> Duration {
    // Going forward, the first try was the client's, and is not counted.
    let failed = status.tries.saturating_add((status.phase == Phase::Forward).into());
    let Some(doublings) = failed.checked_sub(1) else { return Duration::ZERO };
    // Every instance must come to the same pause, so the jitter is made from the status.
    let jitter = (status.seed.keyed.rotate_right(doublings.wrapping_mul(8)) % 256) as u32;
    FIRST_PAUSE.saturating_mul(1 << doublings.min(31)).min(LONGEST_PAUSE) * (384 + jitter) / 512
}

impl Abilities {
    /// What some instance can do. One that has started a saga has it.
    pub(super) fn or_elsewhere(self, status: &Status) -> Self {
        Self { has_saga: self.has_saga || status.is_saga(), ..self }
    }

    pub(crate) fn can_undo(self, status: &Status) -> bool {
        self.or_elsewhere(status).has_saga
    }

    /// This instance's next duty to an operation of this `age`, and the age at which that is due.
    pub(super) fn next(self, status: &Status, age: Duration) -> (Duty, Duration) {
        if let Some(Parked { at, is_alerted }) = status.parked {
            let drop_at = self.parked_for.map_or(Duration::MAX, |limit| at + limit);
            let alert_pause = if status.is_urgent { Duration::ZERO } else { ALERT_PAUSE };
            let extend_at =
                status.span.saturating_sub(EXTENSION_LEAD).max(status.touched + EXTENSION_PAUSE);
            return if !is_alerted && self.can_alert && age < drop_at {
                (Duty::Alert, status.touched + alert_pause)
            } else if extend_at.max(age) < drop_at {
                (Duty::Extend, extend_at)
            } else {
                (Duty::Drop, drop_at)
            };
        }
        let pause = if status.is_urgent { Duration::ZERO } else { back_off(status) };
        let at = (status.touched + pause).max(status.retry_at).max(status.settles_at);
        if self.has_saga && at.max(age) < status.deadline {
            (Duty::Try, at)
        } else {
            (self.at_the_deadline(status), status.deadline)
        }
    }

    /// What becomes of an operation that has run out of time.
    pub(super) fn at_the_deadline(self, status: &Status) -> Duty {
        let needs_a_person =
            status.phase != Phase::Forward || status.is_promised || status.has_strayed;
        if self.can_undo(status) && !needs_a_person { Duty::StartUndo } else { Duty::Park }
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

    /// `Some` if the operation waits for a saga or an alert that only another instance may have.
    fn longest_wait_for_others(self, status: &Status) -> Option<Duration> {
        match status.parked {
            Some(parked) => (!parked.is_alerted && !self.can_alert).then_some(Duration::MAX),
            None => (!self.has_saga).then_some(SAGA_REMINDER),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::Masked;

    const NOW: Duration = Duration::ZERO;
    const TICK: Duration = Duration::from_millis(1);
    const SECOND: Duration = Duration::from_secs(1);
    const MINUTE: Duration = Duration::from_mins(1);
    const HOUR: Duration = Duration::from_hours(1);
    const DEADLINE: Duration = Duration::from_hours(20);
    const PARKED_FOR: Duration = Duration::from_hours(1000);
    const PHASES: [Phase; 3] = [Phase::Forward, Phase::Continuing, Phase::Undoing];

    const ALL: Abilities =
        Abilities { has_saga: true, can_alert: true, parked_for: Some(PARKED_FOR) };
    const NONE: Abilities = Abilities { has_saga: false, can_alert: false, ..ALL };

    fn seed(byte: u8) -> Masked {
        Masked { keyed: u128::from_be_bytes([byte; 16]), masked: 0 }
    }

    /// Its pauses have no jitter.
    fn status(phase: Phase) -> Status {
        Status { phase, seed: seed(128), ..Status::just_begun() }
    }

    fn parked(is_alerted: bool) -> Status {
        let parked = Some(Parked { at: DEADLINE, is_alerted });
        Status { parked, touched: DEADLINE, span: 10 * PARKED_FOR, ..Status::just_begun() }
    }

    #[test]
    fn pauses_double_from_a_second_up_to_a_quarter_of_an_hour() {
        let pauses = |phase| {
            [0, 1, 2, 9, 11, u32::MAX].map(|tries| {
                let next = ALL.next(&Status { tries, touched: HOUR, ..status(phase) }, HOUR);
                assert_eq!(next.0, Duty::Try);
                (next.1 - HOUR).as_secs()
            })
        };
        assert_eq!(pauses(Phase::Forward), [1, 2, 4, 512, 900, 900]);
        assert_eq!(pauses(Phase::Continuing), [0, 1, 2, 256, 900, 900]);
        assert_eq!(pauses(Phase::Undoing), [0, 1, 2, 256, 900, 900]);
    }

    #[test]
    fn jitter_moves_a_pause_by_up_to_a_quarter() {
        let pause = |byte| back_off(&Status { seed: seed(byte), ..status(Phase::Forward) });
        assert_eq!([0, 128, 255].map(|byte| pause(byte).as_millis()), [750, 1000, 1248]);
    }

    #[test]
    fn an_urgent_try_skips_its_pause_but_not_the_settle_time() {
        let urgent = Status { is_urgent: true, tries: 5, touched: HOUR, ..status(Phase::Undoing) };
        assert_eq!(ALL.next(&urgent, HOUR), (Duty::Try, HOUR));
        let unsettled = Status { settles_at: HOUR + MINUTE, ..urgent };
        assert_eq!(ALL.next(&unsettled, HOUR), (Duty::Try, HOUR + MINUTE));
    }

    #[test]
    fn no_try_starts_before_the_time_that_the_saga_asked_for() {
        let asked = |retry_at| ALL.next(&Status { retry_at, ..status(Phase::Forward) }, NOW);
        assert_eq!(asked(MINUTE), (Duty::Try, MINUTE));
        assert_eq!(asked(2 * DEADLINE), (Duty::StartUndo, DEADLINE));
    }

    #[test]
    fn no_try_starts_at_or_past_the_deadline() {
        let due_at = |at| Status { touched: at - SECOND, ..status(Phase::Forward) };
        assert_eq!(ALL.next(&due_at(DEADLINE - TICK), NOW), (Duty::Try, DEADLINE - TICK));
        assert_eq!(ALL.next(&due_at(DEADLINE), NOW), (Duty::StartUndo, DEADLINE));
        assert_eq!(ALL.next(&due_at(HOUR), 100 * DEADLINE), (Duty::StartUndo, DEADLINE));
        for phase in [Phase::Continuing, Phase::Undoing] {
            assert_eq!(ALL.next(&status(phase), DEADLINE - TICK), (Duty::Try, NOW));
            assert_eq!(ALL.next(&status(phase), DEADLINE), (Duty::Park, DEADLINE));
        }
    }

    #[test]
    fn without_a_saga_it_is_parked_at_its_deadline() {
        for phase in PHASES {
            assert_eq!(NONE.next(&status(phase), NOW), (Duty::Park, DEADLINE));
        }
    }

    #[test]
    fn any_instance_starts_a_sagas_undo_unless_that_needs_a_person() {
        let saga = Status { route: "saga sale".into(), ..status(Phase::Forward) };
        assert_eq!(NONE.at_the_deadline(&saga), Duty::StartUndo);
        assert_eq!(ALL.at_the_deadline(&Status { is_promised: true, ..saga.clone() }), Duty::Park);
        assert_eq!(ALL.at_the_deadline(&Status { has_strayed: true, ..saga }), Duty::Park);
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
    fn without_a_limit_a_parked_operation_is_extended_before_it_expires() {
        let unlimited = Abilities { parked_for: None, ..ALL };
        let extend_at = parked(true).span - EXTENSION_LEAD;
        assert_eq!(unlimited.next(&parked(true), 2 * PARKED_FOR), (Duty::Extend, extend_at));
        let has_failed = Status { touched: extend_at, ..parked(true) };
        assert_eq!(unlimited.next(&has_failed, extend_at), (Duty::Extend, extend_at + HOUR));
    }

    #[test]
    fn an_entry_is_left_for_a_minute_to_instances_that_can_act_on_it() {
        let waiting = PHASES.map(status).into_iter().chain([parked(false)]);
        for (status, is_left) in waiting.map(|it| (it, true)).chain([(parked(true), false)]) {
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
        assert_eq!(waits(status(Phase::Forward)), [MINUTE, 5 * MINUTE]);
        assert_eq!(waits(parked(false)), [MINUTE, 2 * HOUR]);
        assert_eq!(waits(parked(true)), [PARKED_FOR - MINUTE, PARKED_FOR - 2 * HOUR]);
        assert_eq!(NONE.due_in(&status(Phase::Forward), DEADLINE - TICK), TICK);
    }
}
