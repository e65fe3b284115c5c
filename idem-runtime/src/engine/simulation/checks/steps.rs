//! The contract of `Steps` and of recovery.

use super::{Judge, Promise, require};
use crate::engine::simulation::{
    history::{Effect, Run, Step},
    link::LATENCY,
    plan::{Handler, LEASE, NEVER},
};

impl Judge<'_> {
    pub(super) fn step(&self, number: usize, step: &Step) -> Result<(), Promise> {
        let (history, run) = (self.history, &self.history.runs[step.run]);
        let is_namesake = |other: usize| other != number && history.steps[other].name == step.name;
        let is_committed = |step| history.effects.contains(&Effect::Step(step));
        let was_returned = |step| history.step_values.iter().any(|(_, value)| *value == step);
        let is_recorded = |step| is_committed(step) || was_returned(step);

        for (other, Step { name, provider_key, .. }) in history.steps.iter().enumerate() {
            let is_alike = provider_key.is_some() && *provider_key == step.provider_key;
            let should_be = step.provider_key.is_some() && *name == step.name;
            require(Promise::StepsRunOnce, is_alike == should_be)?;
            let is_second = is_namesake(other) && is_recorded(other) && is_recorded(number);
            require(Promise::StepsRunOnce, !is_second)?;
        }
        let is_resolved = history.resolved_values.iter().any(|(_, name)| *name == step.name);
        require(Promise::StepsRunOnce, !(is_resolved && is_recorded(number)))?;
        let is_call = step.provider_key.is_some();
        require(Promise::StepsRunOnce, is_call || is_committed(number) || !was_returned(number))?;

        // A late owner may still start a `commit` step, which then cannot commit.
        let is_late = !is_call && self.fell_silent(run, step.started);
        let mut earlier_values = history.step_values.iter().filter(|(at, _)| *at < step.started);
        require(Promise::StepsRunOnce, is_late || !earlier_values.any(|(_, it)| is_namesake(*it)))?;

        for (later_number, later) in self.runs().filter(|(it, _)| *it > step.run) {
            // That one may itself be an earlier owner, which was slow to start.
            if self.fell_silent(later, later.started) {
                continue;
            }
            require(Promise::LateOwnersAreFenced, !is_call || step.started <= later.started)?;
            let is_in_time = step.succeeded.is_some_and(|at| at <= later.started);
            require(Promise::LateOwnersAreFenced, is_in_time || !is_recorded(number))?;
            // A function that has begun a step may have taken another way than the handler would.
            let has_diverged = self.is_recovery(run) && (is_call || is_committed(number));
            require(Promise::LateOwnersAreFenced, self.is_recovery(later) || !has_diverged)?;
            require(Promise::TakesOneBranch, self.is_undo(later) || !self.is_undo(run))?;
            let is_same = self.content_of(later_number) == self.content_of(step.run);
            require(Promise::KeyStaysBound, is_same || !(is_call || is_committed(number)))?;
        }
        Ok(())
    }

    /// No owner brings an operation back once its answer has been stored.
    pub(super) fn stays_finished(&self) -> Result<(), Promise> {
        let writes = self.history.writes.iter().filter(|it| it.key == self.key);
        let mut later = writes.skip_while(|it| !it.is_final());
        require(Promise::LateOwnersAreFenced, later.all(|it| it.is_final()))
    }

    /// Whether it is a run of the recovery function or of the undo function.
    pub(super) fn is_recovery(&self, run: &Run) -> bool {
        !self.request_of(run).has_client()
    }

    /// A recovery works for the request whose steps it finds.
    pub(super) fn content_of(&self, run: usize) -> u8 {
        let Self { history, .. } = self;
        let has_effect = |(number, step): &(usize, &Step)| {
            step.provider_key.is_some() || history.effects.contains(&Effect::Step(*number))
        };
        let begun_by = || {
            let steps = history.steps.iter().enumerate().filter(has_effect);
            let runs = steps.map(|(_, step)| &history.runs[step.run]);
            let latest = history.runs[..run].iter().rev();
            let mut handlers = runs.chain(latest).map(|it| self.request_of(it));
            handlers.find(|it| it.key == self.key && it.has_client())
        };
        let own = &history.runs[run];
        let request = self.is_recovery(own).then(begun_by).flatten();
        request.unwrap_or(self.request_of(own)).content
    }

    /// Steps stop when a checkpoint fails, and a fault of any owner can make one fail.
    pub(super) fn steps_may_stop(&self) -> bool {
        let Self { history, plan, .. } = self;
        let sat_idle = |step: &Step| {
            let end = step.succeeded.unwrap_or(history.runs[step.run].ended);
            end == NEVER || end - step.started + 4 * LATENCY >= LEASE
        };
        let is_slow = |run: &Run| self.is_recovery(run) && run.ended - run.started >= LEASE;
        matches!(self.handler, Handler::Steps(_))
            && (history.troubles.iter().any(|trouble| trouble.key == self.key)
                || plan.processes.iter().any(|process| !process.freeze.is_empty())
                || history.steps.iter().any(sat_idle)
                || history.runs.iter().any(is_slow))
    }
}
