//! The contract of `Steps`.

use super::{Judge, Promise, require};
use crate::{
    engine::simulation::{
        history::{Effect, Run},
        ledger::{Saved, Step},
        link::LATENCY,
        operator::Choice,
        plan::{DETACHED_TIMEOUT, Handler, LEASE, NEVER},
    },
    record::status::{End, Phase},
};

impl Judge<'_> {
    pub(super) fn step(&self, number: usize, step: &Step) -> Result<(), Promise> {
        let (history, run) = (self.history, &self.history.runs[step.run]);
        let is_namesake =
            |other: usize| other != number && self.ledger.steps[other].name == step.name;
        let is_committed = |step| history.effects.contains(&Effect::Step(self.key, step));
        let was_returned = |step| self.ledger.reads.iter().any(|read| read.step == Some(step));
        let is_recorded = |step| is_committed(step) || was_returned(step);

        for (other, Step { name, provider_key, .. }) in self.ledger.steps.iter().enumerate() {
            let is_alike = provider_key.is_some() && *provider_key == step.provider_key;
            let should_be = step.provider_key.is_some() && *name == step.name;
            require(Promise::StepsRunOnce, is_alike == should_be)?;
            let is_second = is_namesake(other) && is_recorded(other) && is_recorded(number);
            require(Promise::StepsRunOnce, !is_second)?;
        }
        let is_resolved =
            self.ledger.reads.iter().any(|it| it.step.is_none() && it.name == step.name);
        require(Promise::StepsRunOnce, !(is_resolved && is_recorded(number)))?;
        let is_call = step.provider_key.is_some();
        let commits = !is_call && step.says_yes;
        require(Promise::StepsRunOnce, !was_returned(number) || is_committed(number) == commits)?;

        // A late owner may still start a `commit` step, which then cannot commit.
        let is_late = !is_call && self.fell_silent(run, step.started);
        let mut earlier_reads = self.ledger.reads.iter().filter(|read| read.at < step.started);
        require(Promise::StepsRunOnce, is_late || !earlier_reads.any(|it| it.name == step.name))?;

        for (later_number, later) in self.runs().filter(|(it, _)| *it > step.run) {
            // That one may itself be an earlier owner, which was slow to start.
            if self.fell_silent(later, later.started) {
                continue;
            }
            require(Promise::LateOwnersAreFenced, !is_call || step.started <= later.started)?;
            let is_in_time = step.succeeded.is_some_and(|at| at <= later.started);
            require(Promise::LateOwnersAreFenced, is_in_time || !is_recorded(number))?;
            let goes_back = later.method != run.method
                && (later.method == Phase::Forward || run.method == Phase::Undoing);
            require(Promise::TakesOneBranch, !goes_back)?;
            require(Promise::KeyStaysBound, later.saga_value == run.saga_value)?;
            let is_same = self.content_of(later_number) == self.content_of(step.run);
            require(Promise::KeyStaysBound, is_same || !(is_call || is_committed(number)))?;
        }
        Ok(())
    }

    /// No owner brings an operation back once its answer has been stored.
    pub(super) fn stays_finished(&self) -> Result<(), Promise> {
        let writes = self.history.writes.iter().filter(|it| it.key == self.key);
        let mut later = writes.skip_while(|it| !it.is_final());
        require(Promise::LateOwnersAreFenced, later.all(|it| it.is_final()))?;
        let has_ending = |saved: &Saved| matches!(saved.end, Some(End::Reached(_)));
        let mut later = self.ledger.saves.iter().skip_while(|it| !has_ending(it));
        require(Promise::LateOwnersAreFenced, later.all(has_ending))
    }

    /// A step has no effect while one of an earlier try, or an operator's value, lies unread.
    pub(super) fn retraces(&self, step: &Step) -> Result<(), Promise> {
        let (history, run) = (self.history, &self.history.runs[step.run]);
        let is_withdrawn = |since| {
            self.mends(Choice::Withdraw).any(|mend| (since..=step.started).contains(&mend.began))
        };
        let is_held_up = self.mends(Choice::Mistype).any(|mend| {
            let is_given = mend.is_done == Some(true) && mend.ended < step.started;
            // A name that already has a value from `run` means that value, in a later method too.
            let corrects_run = self.mends(Choice::Mistype).any(|it| {
                let is_earlier = it.method == Phase::Forward && mend.method != Phase::Forward;
                is_earlier && it.is_done != Some(false)
            });
            is_given && mend.method == run.method && !corrects_run && !is_withdrawn(mend.began)
        });
        require(Promise::Retraces, !is_held_up)?;
        if run.method != Phase::Forward {
            return Ok(());
        }
        let recorded =
            self.ledger.reads.iter().filter(|read| read.run < step.run).map(|it| it.name);
        let in_doubt = self.ledger.steps.iter().filter(|call| {
            let is_earlier = call.run < step.run && self.is_undisturbed(&history.runs[call.run]);
            is_earlier && call.provider_key.is_some() && call.name != step.name
        });
        let is_read = |name| {
            self.ledger
                .reads
                .iter()
                .any(|it| (it.run, it.name) == (step.run, name) && it.at <= step.started)
        };
        require(Promise::Retraces, recorded.chain(in_doubt.map(|call| call.name)).all(is_read))
    }

    /// Whether nothing kept the run's owner from storing how it ended.
    pub(super) fn is_undisturbed(&self, run: &Run) -> bool {
        let request = self.request_of(run);
        let during = request.sent..run.ended.saturating_add(DETACHED_TIMEOUT);
        self.troubles(request.process, &during).next().is_none()
            && !self.was_frozen(request.process, &during)
            && self.death(request.process) > during.end
    }

    /// Whether it is a call of a saga's method in the background.
    pub(super) fn is_recovery(&self, run: &Run) -> bool {
        !self.request_of(run).has_client()
    }

    pub(super) fn content_of(&self, run: usize) -> u8 {
        self.request_of(&self.history.runs[run]).content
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
            && (history.troubles.iter().any(|trouble| self.concerns(trouble))
                || plan.processes.iter().any(|process| !process.freeze.is_empty())
                || self.ledger.steps.iter().any(sat_idle)
                || history.runs.iter().any(is_slow))
    }
}
