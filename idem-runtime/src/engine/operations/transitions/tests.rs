//! Drives the status through its changes, and checks what is due after each.

use super::*;
use crate::{
    engine::operations::{
        schedule::{Line, NextAction},
        setup::Setup,
        state::place,
    },
    identity::{Digest, Masked, RecordId},
    record::{
        checkpoint::{Entry, ValueSource},
        doubt::Doubt,
        status::{Options, Origin},
    },
    store::operations::OperationId,
};

const NOW: Duration = Duration::ZERO;
const TICK: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
const DEADLINE: Duration = Duration::from_hours(3);

/// A saga that has just begun. Its pauses have no jitter.
fn saga() -> Status {
    let seed = Some(Masked { keyed: u128::from_be_bytes([128; 16]), masked: 0 });
    let (time_allowed, settle_time) = (DEADLINE, 2 * MINUTE);
    Status {
        route: "saga sale".into(),
        origin: Origin { seed, ..Origin::default() },
        options: Options {
            ttl: DAY,
            time_allowed,
            settle_time,
            history: 7 * DAY,
            key_recurs: true,
            has_on_parked: true,
            ..Options::default()
        },
        in_phase: InPhase { deadline: DEADLINE, ..InPhase::default() },
        ..Status::default()
    }
}

/// The log of a saga that has had an effect.
fn charged() -> Log {
    let (name, value) = ("charge".into(), Some("1".into()));
    [Ok(Entry::Step(Step { name, at: NOW, value, source: ValueSource::Ran }))].into_iter().collect()
}

fn next(status: &Status) -> Option<(NextAction, Duration)> {
    status.next_action(&Setup::default())
}

fn fail(status: &mut Status, at: Duration) {
    status.note_failure(FailedTry { step: None, status: Some(503), at, message: None }, &charged());
}

/// One try that finds a wait of a day still waiting. Says whether its answer is overruled.
fn check(status: &mut Status, at: Duration, meanwhile: impl FnOnce(&mut Status)) -> bool {
    status.take(1);
    status.start_check("paid".into(), DAY, at);
    status.note_not_yet(at, &charged());
    meanwhile(status);
    status.start_waiting(None, at);
    status.release(at)
}

#[test]
fn pauses_double_from_a_second_up_to_a_quarter_of_an_hour() {
    let pauses = |phase| {
        [0, 1, 2, 9, 11, u32::MAX].map(|tries| {
            let mut status = Status { phase, ..saga() };
            status.in_phase.tries = tries;
            fail(&mut status, HOUR);
            let Some((NextAction::Try, at)) = next(&status) else { panic!("{status:?}") };
            (at - HOUR).as_secs()
        })
    };
    assert_eq!(pauses(Phase::Forward), [1, 2, 4, 512, 900, 900]);
    assert_eq!(pauses(Phase::Continuing), [0, 1, 2, 256, 900, 900]);
    assert_eq!(pauses(Phase::Undoing), [0, 1, 2, 256, 900, 900]);
}

#[test]
fn a_pause_follows_the_time_since_the_last_step_however_many_tries_there_were() {
    let pause = |stalled_for| {
        let mut status = saga();
        status.in_phase.tries = 20;
        status.back_off(NOW + stalled_for, &charged()).as_millis()
    };
    assert_eq!([Duration::ZERO, 9 * SECOND, HOUR].map(pause), [1500, 15_000, 900_000]);
}

#[test]
fn the_shortest_pauses_that_jitter_gives_still_double() {
    let (mut status, mut now) = (saga(), NOW);
    status.origin.seed = Some(Masked { keyed: 0, masked: 0 });
    for tries in 0..10 {
        status.in_phase.tries = tries;
        let pause = status.back_off(now, &charged());
        assert_eq!(pause, SECOND * (1 << tries) * 3 / 4);
        now += pause;
    }
}

#[test]
fn jitter_moves_a_pause_by_up_to_a_quarter() {
    let pause = |byte| {
        let mut status = saga();
        status.origin.seed = Some(Masked { keyed: u128::from_be_bytes([byte; 16]), masked: 0 });
        status.back_off(NOW, &charged()).as_millis()
    };
    assert_eq!([0, 128, 255].map(pause), [750, 1000, 1248]);
}

#[test]
fn no_try_is_due_at_or_past_the_deadline_or_before_the_time_that_the_saga_asked_for() {
    let failed_at = |at, retry_at| {
        let mut status = saga();
        status.in_phase.retry_at = retry_at;
        fail(&mut status, at);
        next(&status).unwrap()
    };
    assert_eq!(failed_at(DEADLINE - SECOND - TICK, NOW), (NextAction::Try, DEADLINE - TICK));
    assert_eq!(failed_at(DEADLINE - SECOND, NOW), (NextAction::GiveUp, DEADLINE));
    assert_eq!(failed_at(NOW, MINUTE), (NextAction::Try, MINUTE));
    assert_eq!(failed_at(NOW, 2 * DEADLINE), (NextAction::GiveUp, DEADLINE));
    let no_saga = Status { route: "POST /pay".into(), ..saga() };
    assert_eq!(next(&no_saga), Some((NextAction::GiveUp, DEADLINE)));
}

#[test]
fn a_saga_that_gives_up_is_undone_unless_that_needs_a_person() {
    let is_undone = |change: fn(&mut Status)| {
        let mut status = saga();
        change(&mut status);
        status.give_up(Cause::Deadline, DEADLINE);
        status.is_active()
    };
    assert!(is_undone(|_| ()));
    assert!(!is_undone(|it| it.route = "POST /pay".into()));
    assert!(!is_undone(|it| it.told = Told::Promise));
    assert!(!is_undone(|it| it.in_phase.has_strayed = true));
    assert!(!is_undone(|it| it.start_continuing(NOW)));
    assert!(!is_undone(|it| it.start_undo(Cause::Refused, NOW)));
    assert!(!is_undone(|it| it.start_check("paid".into(), HOUR, NOW)));
}

#[test]
fn an_undo_has_the_whole_deadline_from_when_its_doubts_have_settled() {
    let starts = |note: fn(&mut Doubt, Duration), at| {
        let mut status = saga();
        note(&mut status.in_phase.doubt, at);
        status.request_undo(Cause::Operator, HOUR);
        let Some((NextAction::Try, at)) = next(&status) else { panic!("{status:?}") };
        assert_eq!(status.in_phase.deadline, at + DEADLINE);
        at
    };
    assert_eq!(starts(Doubt::end_call, HOUR), HOUR);
    assert_eq!(starts(Doubt::note_crash, HOUR - MINUTE), HOUR + MINUTE);
    assert_eq!(starts(Doubt::note_crash, HOUR - 3 * MINUTE), HOUR);
}

#[test]
fn the_first_cause_stands() {
    let mut status = saga();
    status.start_undo(Cause::Refused, HOUR);
    status.park(Cause::Deadline, 30 * HOUR);
    assert_eq!(status.cause, Some(Cause::Refused));
}

#[test]
fn time_in_a_queue_counts_only_while_a_call_is_in_doubt() {
    let mut status = saga();
    status.discount(HOUR);
    status.in_phase.doubt.start_call("charge".into());
    status.discount(HOUR);
    assert_eq!(status.in_phase.deadline, DEADLINE + HOUR);
}

#[test]
fn downtime_counts_only_towards_the_deadline_of_a_run_that_is_not_waiting() {
    let gains = |change: fn(&mut Status)| {
        let mut status = saga();
        change(&mut status);
        let deadline = status.in_phase.deadline;
        status.discount_delay(MINUTE, 2 * DAY);
        status.in_phase.deadline - deadline
    };
    assert_eq!(gains(|_| ()), MINUTE);
    assert_eq!(gains(|it| it.start_continuing(NOW)), 2 * DAY);
    assert_eq!(gains(|it| it.start_undo(Cause::Refused, NOW)), 2 * DAY);
    assert_eq!(gains(|it| it.start_check("paid".into(), HOUR, NOW)), 2 * DAY);
}

#[test]
fn a_delay_is_discounted_once_however_many_owners_leave_without_a_try() {
    let mut status = saga();
    status.start_undo(Cause::Refused, NOW);
    for taken_at in [DAY, DAY + HOUR, 2 * DAY] {
        status.discount_delay(MINUTE, taken_at);
        status.take(1);
        status.release(taken_at);
        assert_eq!(status.in_phase.deadline, taken_at + DEADLINE);
        assert_eq!(next(&status), Some((NextAction::Try, taken_at)));
    }
}

#[test]
fn each_kind_of_work_has_its_own_queue() {
    let line = |change: fn(&mut Status)| {
        let mut status = saga();
        change(&mut status);
        status.line(&Setup::default())
    };
    assert_eq!(line(|_| ()), Line::Routine);
    assert_eq!(line(|it| it.wake(NOW)), Line::Asked);
    assert_eq!(line(|it| it.resume(NOW)), Line::Asked);
    assert_eq!(line(|it| it.start_continuing(NOW)), Line::Then);
    assert_eq!(line(|it| it.start_undo(Cause::Refused, NOW)), Line::Undo);
    assert_eq!(line(|it| it.park(Cause::Failure, NOW)), Line::OnParked);
}

#[test]
fn a_request_to_undo_waits_for_the_owner_and_overrules_its_answer() {
    let mut status = saga();
    status.take(1);
    status.request_undo(Cause::Cancelled, NOW);
    assert_eq!((status.phase, status.must_undo()), (Phase::Forward, true));
    status.start_continuing(SECOND);
    status.told = Told::Response;
    assert!(status.release(SECOND));
    assert_eq!(
        (status.phase, status.told, status.cause),
        (Phase::Undoing, Told::Nothing, Some(Cause::Cancelled))
    );
}

#[test]
fn a_wait_is_checked_at_growing_intervals_and_once_more_at_its_limit() {
    let (mut status, mut checks) = (saga(), vec![NOW]);
    while !check(&mut status, checks[checks.len() - 1], |_| ()) {
        let Some((NextAction::Try, at)) = next(&status) else { panic!("{status:?}") };
        checks.push(at);
    }
    assert_eq!(checks[..5], [0, 5000, 10_000, 15_000, 22_500].map(Duration::from_millis));
    assert_eq!((checks.len(), checks.last()), (26, Some(&DAY)));
    assert_eq!((status.phase, status.cause), (Phase::Undoing, Some(Cause::WaitLimit)));
}

#[test]
fn a_wake_during_the_last_check_causes_another_whose_failure_is_no_answer() {
    let mut status = saga();
    check(&mut status, NOW, |_| ());
    assert!(!check(&mut status, DAY, |it| it.wake(DAY)));
    assert_eq!(next(&status), Some((NextAction::Try, DAY)));
    status.take(2);
    fail(&mut status, DAY);
    assert!(!status.release(DAY));
    assert_eq!((status.phase, status.in_phase.deadline), (Phase::Forward, DAY + DEADLINE));
}

#[test]
fn the_deadline_starts_anew_after_a_wait() {
    let mut status = saga();
    check(&mut status, HOUR, |_| ());
    status.end_wait(9 * HOUR);
    assert_eq!(status.in_phase.deadline, 9 * HOUR + DEADLINE);
}

#[test]
fn a_parked_operation_is_alerted_until_it_is_dropped() {
    let (mut status, setup) = (saga(), Setup { parked_for: Some(DAY), ..Setup::default() });
    status.park(Cause::Failure, HOUR);
    assert_eq!(status.next_action(&setup), Some((NextAction::CallHook, HOUR)));
    status.set_hook(Hook::DueAt(HOUR + DAY));
    assert_eq!(status.next_action(&setup), Some((NextAction::Drop, HOUR + DAY)));
    status.set_hook(Hook::Done);
    assert_eq!(next(&status), None);
}

#[test]
fn a_short_history_is_erased_while_the_key_is_still_remembered() {
    let ended = |history| {
        let mut status = saga();
        status.options.history = history;
        status.end(End::Reached(Ending::Finished), Vec::new(), HOUR, NOW);
        (next(&status), status.history().unwrap().kept_until - HOUR - DAY)
    };
    assert_eq!(ended(HOUR), (Some((NextAction::ForgetHistory, 2 * HOUR + DAY)), KEY_MEMORY));
    assert_eq!(ended(30 * DAY), (None, 30 * DAY));
}

#[test]
fn a_cancel_outlasts_a_try_that_parks_its_saga() {
    let mut status = saga();
    status.take(1);
    status.request_undo(Cause::Cancelled, NOW);
    status.park(Cause::Failure, NOW);
    assert!(!status.release(NOW) && !status.is_active());
    status.resume(HOUR);
    assert!(status.must_undo());
}

#[test]
fn a_crash_within_a_check_leaves_no_call_in_doubt() {
    let mut status = saga();
    check(&mut status, NOW, |_| ());
    status.note_lost_owner(MINUTE, &charged());
    assert!(!status.in_phase.doubt.exists());
    status.end_wait(MINUTE);
    status.note_lost_owner(HOUR, &charged());
    assert!(status.in_phase.doubt.exists());
}

#[test]
fn a_withdrawn_value_leaves_its_call_in_doubt_and_its_log_with_an_effect() {
    let (mut status, mut log) = (saga(), Log::default());
    status.in_phase.doubt.start_call("charge".into());
    for value in [Some("1".into()), None] {
        log.push(Entry::Step(Step {
            name: "charge".into(),
            at: NOW,
            value,
            source: ValueSource::Given,
        }));
        status.catch_up_with(&log);
        assert!(status.has_doubt() && log.has_effects());
    }
    status.catch_up_with(&charged());
    assert!(!status.has_doubt());
}

#[test]
fn a_withdrawal_brings_back_only_the_steps_own_checkpoint() {
    let step = |name: &str, value: Option<&'static str>, source| Step {
        name: name.into(),
        at: NOW,
        value: value.map(Into::into),
        source,
    };
    let (mut log, too_large) = (charged(), step("receipt", None, ValueSource::Ran));
    log.push(Entry::Step(too_large.clone()));
    for name in ["receipt", "ship"] {
        log.push(Entry::Step(step(name, Some("2"), ValueSource::Given)));
        log.push(Entry::Step(step(name, None, ValueSource::Given)));
    }
    assert_eq!((log.step("receipt"), log.step("ship")), (Some(&too_large), None));
}

#[test]
fn a_recorded_failure_is_a_value_although_it_is_no_effect() {
    let (name, value) = ("book".into(), Some("1".into()));
    let mut log = Log::default();
    assert!(!log.has_values());
    log.push(Entry::Step(Step { name, at: NOW, value, source: ValueSource::RolledBack }));
    assert!(log.has_values() && !log.has_effects());
}

#[test]
fn an_operation_without_an_effect_is_kept_only_for_as_long_as_its_fence_is_needed() {
    for fence_time in [Duration::ZERO, MINUTE] {
        let mut status = saga();
        status.end(End::Discarded, Vec::new(), HOUR, fence_time);
        assert_eq!(status.history().unwrap().kept_until, HOUR + fence_time);
    }
}

#[test]
fn a_wake_leaves_a_parked_saga_as_it_is_even_while_its_hook_is_called() {
    let mut status = saga();
    status.park(Cause::Failure, NOW);
    status.take(1);
    let before = status.clone();
    status.wake(HOUR);
    assert_eq!(status, before);
}

/// What has been sealed opens only with these, which `docs/format.md` gives.
#[test]
fn a_status_and_its_checkpoints_are_bound_to_the_places_of_the_stored_format() {
    let id = OperationId { key: RecordId::from_bytes([7; 16]), number: 2 };
    for (position, count) in [(None, 0), (Some(0), 1), (Some(5), 6)] {
        let mut digest = Digest::new();
        digest.part("operation").part([7; 16]).part([0, 0, 0, 2]).count(count);
        assert_eq!(place(id, position), RecordId::from_bytes(digest.finish()));
    }
}
