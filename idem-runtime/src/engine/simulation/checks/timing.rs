//! When an operation's methods may run: their deadlines, their pauses and the settle time.

use std::ops::Range;

use super::{Judge, Promise, require, waits::wait_of};
use crate::{
    engine::simulation::{
        Time,
        history::{End, Run},
        ledger::{Saved, Step},
        link::LATENCY,
        operator::Choice,
        plan::{DAY, Form, NEVER, PARKED_FOR, Route, SETTLE_TIME},
    },
    record::{stage::Stage, status::Phase},
};

/// Stored times are rounded to milliseconds, at each change of owner.
pub(super) const ROUNDING: Time = 10;

impl Judge<'_> {
    /// No step has an effect past its method's deadline.
    pub(super) fn is_in_time(&self, step: &Step, route: Route) -> Result<(), Promise> {
        let method = self.history.runs[step.run].method;
        let began = match method {
            Phase::Forward => self.effects().next().map(|first| first.started),
            method => self.runs_of(method).next().map(|first| first.started),
        };
        let began = self.end_of_wait(method, step.started).or(began).unwrap_or(0);
        let is_resumed = self.mends(Choice::Resume).any(|mend| mend.began <= step.started);
        // A record that is written late makes its operation look younger by as much. A frozen
        // process sends its record when it thaws.
        let delays: Time =
            self.history.troubles.iter().map(|it| it.fate.delay()).max().unwrap_or(0);
        let is_thawed = |freeze: &&Range<Time>| {
            let thaw = freeze.end..=freeze.end + LATENCY;
            self.ledger.saves.iter().any(|it| thaw.contains(&it.at))
        };
        let freezes = self.plan.processes.iter().map(|process| &process.freeze).filter(is_thawed);
        let slack = 2 * delays + freezes.map(|it| it.end - it.start).sum::<Time>() + 100;
        let in_queue = self.time_in_queue(method, began..step.started);
        let is_in_time = step.started <= began + route.deadline + in_queue + slack;
        require(Promise::KeepsItsDeadline, is_in_time || is_resumed)
    }

    /// When a method's wait got its value. Its deadline then starts anew.
    fn end_of_wait(&self, method: Phase, by: Time) -> Option<Time> {
        self.ledger.recorded_at(wait_of(method).0).filter(|at| *at <= by)
    }

    /// How long a try was due and had no turn, while none of its method's calls was in doubt.
    fn time_in_queue(&self, method: Phase, during: Range<Time>) -> Time {
        let is_in_doubt = |call: &Step, at| {
            call.provider_key.is_some()
                && self.history.runs[call.run].method == method
                && call.started < at
                && self.ledger.recorded_at(call.name).is_none_or(|recorded| recorded > at)
        };
        let is_turn = |before: &Saved, taken: &Saved| {
            !before.has_owner
                && taken.has_owner
                && taken.phase == method
                && (during.start..=during.end).contains(&taken.at)
                && !self.ledger.steps.iter().any(|call| is_in_doubt(call, taken.at))
        };
        let turns = self.ledger.saves.windows(2).filter(|it| is_turn(&it[0], &it[1]));
        turns.map(|it| it[1].at.saturating_sub(it[0].due)).sum()
    }

    /// No step of an undo starts within the settle time of a call that has no value.
    pub(super) fn has_settled(&self, step: &Step) -> Result<(), Promise> {
        let is_undo = self.history.runs[step.run].method == Phase::Undoing;
        let is_early = is_undo && step.started + ROUNDING < self.settles_at(step.started);
        require(Promise::WaitsToSettle, !is_early)
    }

    /// When the calls of `run` and `then` have settled that have no value at the time `by`.
    fn settles_at(&self, by: Time) -> Time {
        let in_doubt = self.ledger.steps.iter().filter_map(|call| {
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
        for (before, after) in self.ledger.saves.iter().zip(self.ledger.saves.iter().skip(1)) {
            let (from, to, at, method) = (before.stage, after.stage, after.at, before.phase);
            let has_ended = |method, ended: fn(End) -> bool| {
                self.runs_of(method).any(|run| run.ended <= at && ended(run.end))
            };
            let is_refused = has_ended(Phase::Forward, End::is_final_refusal);
            let is_promised =
                self.runs_of(Phase::Forward).any(|run| run.ended <= at && self.may_promise(run));
            let is_overdue = |method| {
                let anew =
                    self.checks_of(method).find(|it| it.says_yes == Some(true) && it.ended <= at);
                let has_waited =
                    self.ledger.saves.iter().any(|it| it.waits && it.phase == method && it.at < at);
                let start =
                    anew.filter(|_| has_waited).map_or(self.start_of(method, route), |it| it.ended);
                // An operator who resumes a parked wait ends it, so the deadline starts then.
                let resumes =
                    self.mends(Choice::Resume).filter(|it| has_waited && it.method == method);
                let start = resumes.map(|it| it.began).fold(start, Time::min);
                at + ROUNDING >= start.saturating_add(route.deadline)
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
            let is_cancelled = self.mends(Choice::Cancel).any(|mend| mend.began <= at);
            let has_value = self.ledger.recorded_at(wait_of(method).0).is_some_and(|it| it <= at);
            let (waits, wait_is_over) =
                (before.waits && !has_value, self.wait_is_over(method, route, at));
            // Its checks have failed from its limit on, for as long as a deadline.
            let has_no_answer =
                at + ROUNDING >= self.limit_of(method, route).saturating_add(route.deadline);
            let has_cause = match (from, to) {
                (Stage::Forward, Stage::Undoing) if is_refused || is_ordered || is_cancelled => {
                    true
                }
                (Stage::Forward, Stage::Undoing) if waits => wait_is_over.map(|()| true)?,
                (Stage::Forward, Stage::Undoing) => is_overdue(Phase::Forward),
                (Stage::Continuing, Stage::Undoing) => {
                    require(Promise::FinishedStaysFinished, is_ordered).map(|()| true)?
                }
                (_, Stage::Parked) if from != to && waits && has_no_answer => true,
                (Stage::Continuing | Stage::Undoing, Stage::Parked)
                    if waits && wait_is_over.is_ok() =>
                {
                    true
                }
                (Stage::Forward, Stage::Parked)
                    if waits && wait_is_over.is_ok() && (is_promised || self.may_stray(at)) =>
                {
                    true
                }
                (Stage::Forward, Stage::Parked) if is_cancelled && self.may_stray(at) => true,
                (Stage::Forward, Stage::Parked) => {
                    may_park(Phase::Forward)
                        || is_refused && (is_promised || route.form == Form::Simple)
                }
                (Stage::Continuing, Stage::Parked) => may_park(Phase::Continuing),
                (Stage::Undoing, Stage::Parked) => may_park(Phase::Undoing),
                (Stage::Parked, Stage::Ended) => {
                    let parked = self.ledger.saves.iter().find(|it| it.stage == Stage::Parked);
                    self.mends(Choice::Close).any(|mend| mend.began <= at)
                        || parked.is_some_and(|it| it.at + PARKED_FOR <= at + DAY)
                }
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
                let overdue = overdue.min(self.limit_of(Phase::Forward, route));
                let orders = self.orders_to_undo().map(|mend| mend.began);
                let decided = orders.fold(first_to(End::is_final_refusal).min(overdue), Time::min);
                // Only an undo that has run shows which calls have a value.
                let is_known = self.ledger.steps.iter().any(|it| it.name.starts_with("undo/"));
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
