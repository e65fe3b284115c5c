//! Waits, and the wakes that make them ask again.

use std::ops::Range;

use super::{Judge, Promise, overlaps, require};
use crate::{
    engine::simulation::{
        Time,
        history::{End, Wake},
        ledger::{Check, Step},
        plan::{DETACHED_TIMEOUT, Handler, LEASE, NEVER, Route},
    },
    record::{stage::Stage, status::Phase},
};

/// The wait of a method, and the step that follows it there.
pub(super) fn wait_of(method: Phase) -> (&'static str, Option<&'static str>) {
    match method {
        Phase::Forward => ("approved", Some("paid")),
        Phase::Continuing => ("then/delivered", None),
        Phase::Undoing => ("undo/released", Some("undo/order")),
    }
}

/// How soon a try follows a wake when nothing is in its way. Without a wake it takes nearly four times
/// as long.
const PROMPTLY: Time = 1_100;

impl Judge<'_> {
    pub(super) fn checks_of(&self, method: Phase) -> impl Iterator<Item = &Check> {
        self.ledger.checks.iter().filter(move |check| check.name == wait_of(method).0)
    }

    /// A wait has one value, which a check has given, and is then not checked again.
    pub(super) fn check(&self, check: &Check) -> Result<(), Promise> {
        let run = &self.history.runs[check.run];
        let recorded = self.ledger.checkpoints.iter().filter(|(name, _)| name == check.name);
        require(Promise::StepsRunOnce, recorded.count() <= 1)?;
        let recorded_at = self.ledger.recorded_at(check.name).unwrap_or(NEVER);
        let is_late = self.fell_silent(run, check.started);
        require(Promise::StepsRunOnce, check.started <= recorded_at || is_late)?;
        let has_yes = self
            .checks_of(run.method)
            .any(|it| it.says_yes == Some(true) && it.ended <= recorded_at);
        require(Promise::WaitsForItsValue, recorded_at == NEVER || has_yes)?;
        if run.end != End::Waiting || check.says_yes != Some(false) || !self.is_undisturbed(run) {
            return Ok(());
        }
        let soon = run.ended..=run.ended + PROMPTLY;
        let has_left = self.ledger.saves.iter().any(|it| soon.contains(&it.at) && !it.has_owner);
        require(Promise::WaitsWithoutALease, has_left || self.plan.places.is_some())
    }

    /// The step that follows a wait has no effect before the wait has its value.
    pub(super) fn follows_its_wait(&self, step: &Step, route: Route) -> Result<(), Promise> {
        let (wait, next) = wait_of(self.history.runs[step.run].method);
        let has_value = self.ledger.recorded_at(wait).is_some_and(|at| at <= step.started);
        require(
            Promise::WaitsForItsValue,
            route.wait_limit.is_none() || next != Some(step.name) || has_value,
        )
    }

    /// The earliest time at which a method's wait can reach its limit.
    pub(super) fn limit_of(&self, method: Phase, route: Route) -> Time {
        let first = self.checks_of(method).next().map(|check| check.started);
        first.zip(route.wait_limit).map_or(NEVER, |(first, limit)| first + limit)
    }

    pub(super) fn may_have_waited_in_vain(&self, now: Time) -> bool {
        let Handler::Steps(route) = self.handler else { return false };
        [Phase::Forward, Phase::Continuing, Phase::Undoing]
            .iter()
            .any(|it| self.limit_of(*it, route) <= now)
    }

    /// Whether a method's wait may be given up at the time `at`. A check must have said "no" that
    /// began at the limit or later, and after each wake that the store had by then. So a wake that is
    /// lost changes nothing: the last check sees all that the bank has done in time.
    pub(super) fn wait_is_over(
        &self,
        method: Phase,
        route: Route,
        at: Time,
    ) -> Result<(), Promise> {
        let noes =
            || self.checks_of(method).filter(|it| it.says_yes == Some(false) && it.ended <= at);
        let last = noes().map(|check| check.started).max();
        let is_at_limit =
            |started: &Time| started + super::timing::ROUNDING >= self.limit_of(method, route);
        let last = last.filter(is_at_limit).ok_or(Promise::OnlyANoEndsAWait)?;
        let is_unheard = |wake: &Wake| wake.is_done && last < wake.began && wake.ended < at;
        require(Promise::WakesAreHeard, !self.history.wakes.iter().any(is_unheard))
    }

    /// When nothing is in the way, a saga that waits tries again soon after a wake, or soon after
    /// the try that the wake has met.
    pub(super) fn hears(&self, wake: &Wake) -> Result<(), Promise> {
        let runs = || self.runs().map(|(_, run)| run);
        let met = runs().filter(|run| run.started < wake.began && run.ended >= wake.began);
        let free_at = met.map(|run| run.ended).fold(wake.ended, Time::max);
        let last_run = runs().filter(|run| run.started < wake.began).last();
        let by = free_at.saturating_add(PROMPTLY);
        let waits = |at| {
            let saved = self.ledger.saved_at(at);
            saved.is_some_and(|it| it.waits && it.stage != Stage::Parked)
        };
        let is_calm = self.is_calm(&(wake.began.saturating_sub(LEASE + DETACHED_TIMEOUT)..by));
        let is_due = wake.is_done
            && is_calm
            && waits(by)
            && last_run.is_some_and(|it| it.end == End::Waiting);
        require(
            Promise::WakesAreHeard,
            !is_due || runs().any(|run| (wake.began..=by).contains(&run.started)),
        )
    }

    /// Whether every process had the store to itself, and nobody changed the operation's course.
    fn is_calm(&self, during: &Range<Time>) -> bool {
        let is_disturbed = |process| {
            self.troubles(process, during).next().is_some()
                || self.was_frozen(process, during)
                || self.death(process) <= during.end
        };
        self.plan.places.is_none()
            && !(0..self.plan.processes.len()).any(is_disturbed)
            && !self.orders_to_undo().any(|mend| overlaps(&(mend.began..mend.ended), during))
    }
}
