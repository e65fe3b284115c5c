//! How an operation ends, and what its provider's books then say.

use super::{Judge, Promise, require};
use crate::{
    engine::simulation::{
        Time,
        history::{Effect, End, Reply, Request, Run},
        ledger::{Check, Mend, Rest, Step},
        link::Fate,
        operator::Choice,
        plan::{DEPLOYED, Form, Handler, NEVER, QUIET_FROM, Route},
    },
    record::{ending::Ending, status::Phase},
};

impl Judge<'_> {
    pub(super) fn is_not_stranded(&self, route: Route) -> Result<(), Promise> {
        // A saga's value is recorded before its first step, so it goes on even if that rolls back.
        let has_saga = route.form != Form::Simple
            && self.ledger.steps.iter().any(|it| it.started < QUIET_FROM);
        let is_at_rest = match self.ledger.rest {
            Rest::Answered(_) => true,
            Rest::Parked => self.ledger.alerts > 0,
            Rest::Unbegun => self.has_had_no_effect() && !has_saga,
            Rest::Unfinished => false,
        };
        require(Promise::NothingIsStranded, is_at_rest)
    }

    pub(super) fn books(&self, route: Route) -> Result<(), Promise> {
        if self.has_had_no_effect() {
            return Ok(());
        }
        // An operator who resumes is told that the provider may have forgotten its key.
        let may_charge_again = self.mends(Choice::Resume).next().is_some();
        require(Promise::BooksBalance, self.ledger.charges.len() <= 1 || may_charge_again)?;
        let is_committed = |name| self.effects().any(|step| step.name == name);
        let refunds = self.ledger.charges.iter().filter(|it| it.is_refunded).count();
        let is_balanced = match self.ledger.rest {
            Rest::Answered(Some(Ending::Closed)) => self.mends(Choice::Close).next().is_some(),
            Rest::Answered(Some(Ending::Undone)) => {
                refunds == self.ledger.charges.len() && is_committed("undo/order")
            }
            Rest::Answered(Some(Ending::Finished)) => {
                require(Promise::CancelsAreObeyed, self.cancelled_at() == NEVER)?;
                require(Promise::TakesOneBranch, self.done_at(Choice::Undo).next().is_none())?;
                let was_refused = route.form == Form::Simple
                    && self.runs().any(|(_, run)| run.end.is_final_refusal());
                let is_paid = is_committed("paid") && !self.ledger.charges.is_empty();
                let has_receipt = self.has_value("then/receipt", NEVER);
                self.runs_of(Phase::Undoing).next().is_none()
                    && (is_paid || was_refused)
                    && has_receipt == (route.form == Form::SagaWithThen)
            }
            Rest::Answered(None) => false,
            Rest::Parked | Rest::Unbegun | Rest::Unfinished => true,
        };
        require(Promise::BooksBalance, is_balanced)
    }

    /// A call without a value is left behind only for an undo or a person to look into.
    pub(super) fn ends_on_values(&self) -> Result<(), Promise> {
        let history = self.history;
        let is_swallowed = |run: usize| history.runs[run].end == End::Swallowed;
        require(Promise::EndsOnValues, !self.replays().any(is_swallowed))?;
        let is_undone = match self.ledger.rest {
            Rest::Answered(Some(Ending::Closed)) => return Ok(()),
            Rest::Answered(_) => self.runs_of(Phase::Undoing).next().is_some(),
            _ => return Ok(()),
        };
        let mut checks = self.ledger.checks.iter();
        let is_answered = |check: &Check| {
            (history.runs[check.run].method == Phase::Undoing) != is_undone
                || self.ledger.recorded_at(check.name).is_some()
        };
        require(Promise::WaitsForItsValue, checks.all(is_answered))?;
        let counts = |step: &&Step| {
            let run = &history.runs[step.run];
            // Code that lacks a step learns of its call only if that call's owner could say so.
            let is_known = step.name != "screen" || self.is_undisturbed(run);
            (run.method == Phase::Undoing) == is_undone && is_known
        };
        let mut calls =
            self.ledger.steps.iter().filter(|it| it.provider_key.is_some()).filter(counts);
        require(
            Promise::EndsOnValues,
            calls.all(|call| self.ledger.recorded_at(call.name).is_some()),
        )
    }

    /// A request that comes after the decision to undo is told of no success.
    pub(super) fn tells_of_the_undo(&self, request: &Request) -> Result<(), Promise> {
        let is_success = matches!(
            request.reply,
            Some(Reply::Ran(run) | Reply::Replayed(run)) if self.history.runs[run].end.is_success()
        );
        let is_stale = self
            .troubles(request.process, &(request.sent..request.ended))
            .any(|trouble| matches!(trouble.fate, Fate::Standby(_)));
        let is_late = request.sent > self.decided_to_undo();
        require(Promise::UndoneIsNoSuccess, !(is_success && is_late) || is_stale)
    }

    fn decided_to_undo(&self) -> Time {
        let undos = self.runs_of(Phase::Undoing).map(|run| run.started);
        undos.chain(self.done_at(Choice::Undo)).fold(self.cancelled_at(), Time::min)
    }

    /// Its first step can only have been a `commit` that rolled back, or a call never sent.
    pub(super) fn has_had_no_effect(&self) -> bool {
        self.effects().all(|step| step.started >= QUIET_FROM)
    }

    /// Whether the step was allowed to start, given what came before it.
    pub(super) fn direction(&self, step: &Step, route: Route) -> Result<(), Promise> {
        require(Promise::TakesOneBranch, step.name != "fallback")?;
        // A late owner may still start a `commit` step, which then cannot commit.
        if !self.effects().any(|it| std::ptr::eq(it, step)) {
            return Ok(());
        }
        let closed = self.done_at(Choice::Close).min().unwrap_or(NEVER);
        require(Promise::TakesOneBranch, step.started <= closed)?;
        let earlier = || self.runs_of(Phase::Forward).filter(|run| run.ended <= step.started);
        let method = self.history.runs[step.run].method;
        if method == Phase::Undoing {
            let was_asked = self.mends(Choice::Undo).any(|mend| mend.began <= step.started);
            let was_told =
                self.first_reply(|run| run.end.is_success() && !self.may_promise(run)) < NEVER;
            let was_promised = self.first_reply(|run| self.may_promise(run)) < NEVER;
            let is_taken_back =
                earlier().any(|run| run.end.is_final_refusal() && !self.is_recovery(run));
            let was_cancelled = self.mends(Choice::Cancel).any(|mend| mend.began <= step.started);
            require(Promise::FinishedStaysFinished, was_asked || !(was_told && was_cancelled))?;
            let may_undo = was_asked || !was_told && (!was_promised || is_taken_back);
            require(Promise::TakesOneBranch, may_undo)?;
            // A first call may have been about to start, and an operator's value stands for an effect.
            let may_have_effects = route.starts_with_call
                || self.effects().any(|it| it.name == "order")
                || self.mends(Choice::Mistype).next().is_some();
            return require(Promise::UndoesOnlyEffects, may_have_effects);
        }
        let has_finished = earlier().any(|run| matches!(run.end, End::Answered(_)));
        require(Promise::TakesOneBranch, method == Phase::Forward || has_finished)?;
        let undos = self.runs_of(Phase::Undoing).map(|run| run.started);
        let decided = undos.fold(self.first_reply(|run| run.end.is_final_refusal()), Time::min);
        require(Promise::TakesOneBranch, step.started <= decided)?;
        let obeys = |asked| step.started <= asked || self.was_under_way(step, asked);
        require(Promise::TakesOneBranch, self.done_at(Choice::Undo).all(obeys))?;
        require(Promise::CancelsAreObeyed, obeys(self.cancelled_at()))
    }

    /// Whether the engine had a reason to stop the run between two steps.
    pub(super) fn is_stopped_on_purpose(&self, run: &Run) -> bool {
        let Handler::Steps(_) = self.handler else { return false };
        let is_turned_away =
            self.plan.places.is_some() && self.effects().all(|it| it.started > run.ended);
        self.may_be_overdue(run.ended)
            || self.branches_on_failure(run)
            || self.may_stray(run.ended)
            || is_turned_away
            || self.orders_to_undo().any(|mend| mend.began <= run.ended)
            || self.may_find_subject_taken(self.request_of(run))
    }

    pub(super) fn may_be_overdue(&self, now: Time) -> bool {
        let Handler::Steps(route) = self.handler else { return false };
        self.runs().next().is_some_and(|(_, first)| now >= first.started + route.deadline)
    }

    /// Whether a try may have found a step that its code does not have.
    pub(super) fn may_stray(&self, now: Time) -> bool {
        let Handler::Steps(route) = self.handler else { return false };
        let has_run = |is_deployed| {
            let mut runs = self.runs_of(Phase::Forward).filter(|run| run.started <= now);
            runs.any(|run| (self.request_of(run).process == DEPLOYED) == is_deployed)
        };
        let is_given = |choice| self.mends(choice).any(|mend| mend.began <= now);
        is_given(Choice::Mistype)
            || route.drifts && has_run(true) && (has_run(false) || is_given(Choice::Resolve))
    }

    /// Whether the run's success may be sent without being stored. After a crash, that goes for one
    /// that leaves a step unread too.
    pub(super) fn may_promise(&self, run: &Run) -> bool {
        let is_own = |number: usize| std::ptr::eq(&self.history.runs[number], run);
        let has_read = |name| self.ledger.reads.iter().any(|it| is_own(it.run) && it.name == name);
        let is_given = self.mends(Choice::Mistype).any(|mend| mend.began <= run.ended);
        let has_skipped =
            is_given || self.ledger.recorded_at("screen").is_some() && !has_read("screen");
        (run.end == End::Swallowed || run.end.is_success() && has_skipped)
            && !self.swallows_a_check(run)
    }

    /// Whether the run has claimed success after a check that failed. That counts as a failure.
    pub(super) fn swallows_a_check(&self, run: &Run) -> bool {
        let is_own = |it: &&Check| std::ptr::eq(&self.history.runs[it.run], run);
        run.end == End::Swallowed
            && self.ledger.checks.iter().filter(is_own).any(|it| it.says_yes.is_none())
    }

    pub(super) fn branches_on_failure(&self, run: &Run) -> bool {
        let is_own = |step: &&Step| std::ptr::eq(&self.history.runs[step.run], run);
        let last = self.ledger.steps.iter().rfind(is_own);
        let has_failed = last.is_some_and(|step| step.name == "charge" && step.succeeded.is_none());
        let ignores_a_wait =
            |it: &Check| it.is_ignored && std::ptr::eq(&self.history.runs[it.run], run);
        // A timer may drop the step before its call, or after.
        self.ledger.checks.iter().any(ignores_a_wait)
            || matches!(self.handler, Handler::Steps(it) if it.branches && (has_failed || it.is_careless))
    }

    /// The steps that have had an effect.
    pub(super) fn effects(&self) -> impl Iterator<Item = &Step> {
        let steps = self.ledger.steps.iter().enumerate();
        let has_effect = |(number, step): &(usize, &Step)| {
            step.provider_key.is_some()
                || self.history.effects.contains(&Effect::Step(self.key, *number))
        };
        steps.filter(has_effect).map(|(_, step)| step)
    }

    /// Whether any code has got a value for the step by this time.
    pub(super) fn has_value(&self, name: &str, by: Time) -> bool {
        self.ledger.reads.iter().any(|read| read.name == name && read.at <= by)
    }

    /// When a client was first given the response of a run that ended in this way.
    fn first_reply(&self, ended: impl Fn(&Run) -> bool) -> Time {
        let told = self.requests().filter(|(_, request)| match request.reply {
            Some(Reply::Ran(run) | Reply::Replayed(run)) => ended(&self.history.runs[run]),
            _ => false,
        });
        told.map(|(_, request)| request.ended).min().unwrap_or(NEVER)
    }

    /// The verbs of this kind that may have taken effect.
    pub(super) fn mends(&self, choice: Choice) -> impl Iterator<Item = &Mend> {
        self.ledger.mends.iter().filter(move |it| it.choice == choice && it.is_done != Some(false))
    }

    /// The operators' undos and the cancels that may have taken effect.
    pub(super) fn orders_to_undo(&self) -> impl Iterator<Item = &Mend> {
        self.mends(Choice::Undo).chain(self.mends(Choice::Cancel))
    }

    /// When each verb of this kind was known to have taken effect.
    fn done_at(&self, choice: Choice) -> impl Iterator<Item = Time> {
        self.mends(choice).filter(|mend| mend.is_done == Some(true)).map(|mend| mend.ended)
    }

    pub(super) fn runs_of(&self, method: Phase) -> impl Iterator<Item = &Run> {
        self.runs().map(|(_, run)| run).filter(move |run| run.method == method)
    }
}
