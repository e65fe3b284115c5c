//! How an operation ends, and what its provider's books then say.

use super::{Judge, Promise, require};
use crate::engine::simulation::{
    Time,
    history::{Effect, End, Mend, Reply, Rest, Run, Step},
    operator::Choice,
    plan::{Handler, NEVER, QUIET_FROM, Route},
};

impl Judge<'_> {
    pub(super) fn ending(&self, route: Route) -> Result<(), Promise> {
        let history = self.history;
        if self.has_had_no_effect() {
            return Ok(());
        }
        require(Promise::NothingIsStranded, matches!(history.rest, Rest::Answered | Rest::Parked))?;
        require(Promise::NothingIsStranded, history.rest != Rest::Parked || history.alerts > 0)?;
        // With an undo function, only work that follows a response is ever parked.
        let has_continued = self.runs().any(|(_, run)| run.end == End::Continued);
        require(
            Promise::NothingIsStranded,
            history.rest != Rest::Parked || !route.undoes || has_continued,
        )?;

        // An operator who resumes is told that the provider may have forgotten its key.
        let may_charge_again = self.mends(Choice::Resume).next().is_some();
        require(Promise::BooksBalance, history.charges.len() <= 1 || may_charge_again)?;
        if history.rest == Rest::Parked || self.mends(Choice::Close).next().is_some() {
            return Ok(());
        }
        let is_committed = |name| self.effects().any(|step| step.name == name);
        let refunds = history.charges.iter().filter(|it| it.is_refunded).count();
        if self.runs().any(|(_, run)| self.is_undo(run)) {
            return require(
                Promise::BooksBalance,
                refunds == history.charges.len() && is_committed("cancelled"),
            );
        }
        let was_refused = !route.undoes && self.runs().any(|(_, run)| run.end.is_final_refusal());
        let is_paid = is_committed("paid") && !history.charges.is_empty();
        require(Promise::BooksBalance, refunds == 0 && (is_paid || was_refused))
    }

    /// Its first step can only have been a `commit` that rolled back, or a call never sent.
    pub(super) fn has_had_no_effect(&self) -> bool {
        self.effects().all(|step| step.started >= QUIET_FROM)
    }

    /// Whether the step was allowed to start, given what came before it.
    pub(super) fn direction(&self, step: &Step, route: Route) -> Result<(), Promise> {
        let run = &self.history.runs[step.run];
        require(Promise::TakesOneBranch, step.name != "fallback")?;
        if self.is_undo(run) {
            let was_asked = self.mends(Choice::Undo).any(|mend| mend.began <= step.started);
            let was_told = self.first_reply(|end| end == End::Continued) < NEVER;
            return require(Promise::TakesOneBranch, was_asked || !was_told);
        }
        // A late owner may still start a `commit` step, which then cannot commit.
        if !self.effects().any(|it| std::ptr::eq(it, step)) {
            return Ok(());
        }
        let undos = self.runs().filter(|(_, run)| self.is_undo(run)).map(|(_, run)| run.started);
        let orders = self.mends(Choice::Undo).chain(self.mends(Choice::Close));
        let orders = orders.filter(|mend| mend.is_done == Some(true)).map(|mend| mend.ended);
        let decided = undos.chain(orders).fold(self.first_reply(End::is_final_refusal), Time::min);
        require(Promise::TakesOneBranch, step.started <= decided)?;

        let began = self.effects().next().map_or(0, |first| first.started);
        let is_resumed = self.mends(Choice::Resume).any(|mend| mend.began <= step.started);
        // A record that is written late makes its operation look younger by as much.
        let delays: Time =
            self.history.troubles.iter().map(|it| it.fate.delay()).max().unwrap_or(0);
        let is_in_time = step.started <= began + route.deadline + 2 * delays + 100;
        require(Promise::KeepsItsDeadline, is_in_time || is_resumed)
    }

    /// After a 4xx that asks for a retry, recovery waits for a client or an operator.
    pub(super) fn awaits_its_client(&self, run: &Run) -> Result<(), Promise> {
        let request = self.request_of(run);
        let asks_for_retry = |reply: &Reply| match reply {
            Reply::Ran(run) => {
                matches!(self.history.runs[*run].end, End::Declined(408 | 425 | 429))
            }
            _ => false,
        };
        let clients = self
            .requests()
            .map(|(_, it)| it)
            .filter(|it| it.has_client() && it.sent <= run.started);
        let Some(last) = clients.max_by_key(|it| it.ended) else { return Ok(()) };
        let is_last = |it: &Run| it.started <= last.ended || it.started >= run.started;
        let waits = request.reply == Some(Reply::Recovery)
            && last.reply.as_ref().is_some_and(asks_for_retry)
            && last.ended < run.started
            && self.runs().all(|(_, it)| is_last(it))
            && !self.fell_silent(run, run.started);
        require(Promise::TakesOneBranch, !waits || self.mends(Choice::Resume).next().is_some())
    }

    /// Whether the engine had a reason to stop the run between two steps.
    pub(super) fn is_stopped_on_purpose(&self, run: &Run) -> bool {
        let Handler::Steps(_) = self.handler else { return false };
        let is_turned_away =
            self.plan.places.is_some() && self.effects().all(|it| it.started > run.ended);
        self.may_be_overdue(run.ended) || self.branches_on_failure(run) || is_turned_away
    }

    pub(super) fn may_be_overdue(&self, now: Time) -> bool {
        let Handler::Steps(route) = self.handler else { return false };
        self.runs().next().is_some_and(|(_, first)| now >= first.started + route.deadline)
    }

    pub(super) fn branches_on_failure(&self, run: &Run) -> bool {
        let is_own = |step: &&Step| std::ptr::eq(&self.history.runs[step.run], run);
        let last = self.history.steps.iter().rfind(is_own);
        matches!(self.handler, Handler::Steps(route) if route.branches)
            && last.is_some_and(|step| step.name == "charge" && step.succeeded.is_none())
    }

    /// The steps that have had an effect.
    pub(super) fn effects(&self) -> impl Iterator<Item = &Step> {
        let steps = self.history.steps.iter().enumerate();
        let has_effect = |(number, step): &(usize, &Step)| {
            step.provider_key.is_some() || self.history.effects.contains(&Effect::Step(*number))
        };
        steps.filter(has_effect).map(|(_, step)| step)
    }

    /// When a client was first given the response of a run that ended in this way.
    fn first_reply(&self, ended: impl Fn(End) -> bool) -> Time {
        let told = self.requests().filter(|(_, request)| match request.reply {
            Some(Reply::Ran(run) | Reply::Replayed(run)) => ended(self.history.runs[run].end),
            _ => false,
        });
        told.map(|(_, request)| request.ended).min().unwrap_or(NEVER)
    }

    /// The verbs of this kind that may have taken effect.
    pub(super) fn mends(&self, choice: Choice) -> impl Iterator<Item = &Mend> {
        self.history.mends.iter().filter(move |it| it.choice == choice && it.is_done != Some(false))
    }

    pub(super) fn is_undo(&self, run: &Run) -> bool {
        self.request_of(run).reply == Some(Reply::Undo)
    }
}
