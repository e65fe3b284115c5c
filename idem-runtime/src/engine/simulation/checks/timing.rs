//! When an operation's methods may run: their deadlines, their pauses and the settle time.

use std::ops::Range;

use super::{Judge, Promise, require};
use crate::{
    engine::simulation::{
        Time,
        history::{End, Run, Step},
        link::LATENCY,
        operator::Choice,
        plan::{Form, NEVER, Route, SETTLE_TIME},
    },
    record::status::{Phase, Stage},
};

/// Stored times are rounded to milliseconds, at each change of owner.
const ROUNDING: Time = 10;

impl Judge<'_> {
    /// No step has an effect past its method's deadline.
    pub(super) fn is_in_time(&self, step: &Step, route: Route) -> Result<(), Promise> {
        let began = match self.history.runs[step.run].method {
            Phase::Forward => self.effects().next().map(|first| first.started),
            method => self.runs_of(method).next().map(|first| first.started),
        };
        let is_resumed = self.mends(Choice::Resume).any(|mend| mend.began <= step.started);
        // A record that is written late makes its operation look younger by as much. A frozen
        // process sends its record when it thaws.
        let delays: Time =
            self.history.troubles.iter().map(|it| it.fate.delay()).max().unwrap_or(0);
        let is_thawed = |freeze: &&Range<Time>| {
            let thaw = freeze.end..=freeze.end + LATENCY;
            self.history.writes.iter().any(|it| it.key == self.key && thaw.contains(&it.at))
        };
        let freezes = self.plan.processes.iter().map(|process| &process.freeze).filter(is_thawed);
        let slack = 2 * delays + freezes.map(|it| it.end - it.start).sum::<Time>() + 100;
        let is_in_time = step.started <= began.unwrap_or(0) + route.deadline + slack;
        require(Promise::KeepsItsDeadline, is_in_time || is_resumed)
    }

    /// No step of an undo starts within the settle time of a call that has no value.
    pub(super) fn has_settled(&self, step: &Step) -> Result<(), Promise> {
        let is_undo = self.history.runs[step.run].method == Phase::Undoing;
        let is_early = is_undo && step.started + ROUNDING < self.settles_at(step.started);
        require(Promise::WaitsToSettle, !is_early)
    }

    /// When the calls of `run` and `then` have settled that have no value at the time `by`.
    fn settles_at(&self, by: Time) -> Time {
        let in_doubt = self.history.steps.iter().filter_map(|call| {
            let run = &self.history.runs[call.run];
            let is_in_doubt = call.provider_key.is_some()
                && run.method != Phase::Undoing
                && !self.has_value(call.name, by);
            // Of an owner that has crashed, the others know only when its lease ended.
            let ended = call.failed.filter(|_| self.is_undisturbed(run));
            is_in_doubt.then(|| ended.unwrap_or(call.started) + SETTLE_TIME)
        });
        in_doubt.max().unwrap_or(0)
    }

    /// An operation leaves its way only when asked to, or once its method has had the whole deadline.
    pub(super) fn has_its_time(&self, route: Route) -> Result<(), Promise> {
        let writes = self.history.writes.iter().filter(|it| it.key == self.key);
        let stages: Vec<_> = writes.filter_map(|it| Some((it.stage?, it.at))).collect();
        for (&(from, _), &(to, at)) in stages.iter().zip(stages.iter().skip(1)) {
            let has_ended = |method, ended: fn(End) -> bool| {
                self.runs_of(method).any(|run| run.ended <= at && ended(run.end))
            };
            let is_refused = has_ended(Phase::Forward, End::is_final_refusal);
            let is_promised =
                self.runs_of(Phase::Forward).any(|run| run.ended <= at && self.may_promise(run));
            let is_overdue = |method| {
                at + ROUNDING >= self.start_of(method, route).saturating_add(route.deadline)
            };
            let may_park = |method| {
                let is_stuck = match method {
                    Phase::Forward => {
                        route.form == Form::Simple || is_promised || self.may_stray(at)
                    }
                    _ => route.form == Form::Simple || self.may_have_failed(method),
                };
                has_ended(method, |end| end == End::Parked) || is_stuck && is_overdue(method)
            };
            let is_ordered = self.mends(Choice::Undo).any(|mend| mend.began <= at);
            let has_cause = match (from, to) {
                (Stage::Forward, Stage::Undoing) => {
                    is_refused || is_ordered || is_overdue(Phase::Forward)
                }
                (Stage::Continuing, Stage::Undoing) => is_ordered,
                (Stage::Forward, Stage::Parked) => {
                    may_park(Phase::Forward)
                        || is_refused && (is_promised || route.form == Form::Simple)
                }
                (Stage::Continuing, Stage::Parked) => may_park(Phase::Continuing),
                (Stage::Undoing, Stage::Parked) => may_park(Phase::Undoing),
                (Stage::Parked, _) if to != from => {
                    is_ordered || self.mends(Choice::Resume).any(|mend| mend.began <= at)
                }
                _ => true,
            };
            require(Promise::HasItsWholeDeadline, has_cause)?;
        }
        Ok(())
    }

    /// The earliest time from which the method's deadline can count.
    fn start_of(&self, method: Phase, route: Route) -> Time {
        let first_to = |ended: fn(End) -> bool| {
            let runs = self.runs_of(Phase::Forward).filter(|run| ended(run.end));
            runs.map(|run| run.ended).min().unwrap_or(NEVER)
        };
        match method {
            Phase::Forward => self.runs().next().map_or(NEVER, |(_, first)| first.started),
            Phase::Continuing => first_to(|end| matches!(end, End::Answered(_))),
            Phase::Undoing => {
                let overdue = self.start_of(Phase::Forward, route).saturating_add(route.deadline);
                let orders = self.mends(Choice::Undo).map(|mend| mend.began);
                let decided = orders.fold(first_to(End::is_final_refusal).min(overdue), Time::min);
                // Only an undo that has run shows which calls have a value.
                let is_known = self.history.steps.iter().any(|it| it.name.starts_with("undo/"));
                decided.max(if is_known { self.settles_at(NEVER) } else { 0 })
            }
        }
    }

    /// Whether anything can have kept `then` or `undo` from succeeding.
    fn may_have_failed(&self, method: Phase) -> bool {
        let has_faults = self.plan.processes.iter().any(|it| it.life.end != NEVER);
        has_faults
            || self.steps_may_stop()
            || self.plan.places.is_some()
            || self.runs_of(method).any(|run| !matches!(run.end, End::Answered(_)))
    }

    /// After `Failure::retry_after` or `Failure::park`, only an operator brings the next try forward.
    pub(super) fn is_heeded(&self, number: usize, run: &Run) -> Result<(), Promise> {
        let until = match run.end {
            End::Paused(pause) => run.ended + pause - ROUNDING,
            End::Parked => NEVER,
            _ => return Ok(()),
        };
        let is_early = |(later_number, later): (usize, &Run)| {
            let is_ordered = |choice| self.mends(choice).any(|mend| mend.began <= later.started);
            later_number > number
                && later.started < until
                && (later.method == run.method || run.end == End::Parked)
                && !(is_ordered(Choice::Resume) || is_ordered(Choice::Undo))
                // That one may itself be an earlier owner, which was slow to start.
                && !self.fell_silent(later, later.started)
        };
        require(Promise::HeedsItsFailures, !self.is_undisturbed(run) || !self.runs().any(is_early))
    }
}
