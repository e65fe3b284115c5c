//! What a request may be told, and the causes that each refusal may have.

use super::{Judge, Promise, require};
use crate::{
    engine::{
        jobs::Caps,
        policy::OnCrash,
        simulation::{
            history::{End, Reply, Request, Run},
            link::{Fate, LATENCY},
            operator::Choice,
            plan::{Form, Handler, LEASE, NEVER},
        },
    },
    refusal::Refusal,
};

impl Judge<'_> {
    pub(super) fn reply(&self, number: usize, request: &Request) -> Result<(), Promise> {
        let Some(reply) = &request.reply else {
            return require(Promise::HandlersFinish, self.death(request.process) != NEVER);
        };
        let during = request.sent..request.ended;
        let is_tx = matches!(self.handler, Handler::Tx { .. });
        match *reply {
            Reply::Ran(run) => {
                let own = &self.history.runs[run];
                require(Promise::ReplaysAgree, own.request == number)?;
                require(Promise::WaitsForItsValue, !self.swallows_a_check(own))?;
                require(Promise::CommitsOnce, !is_tx || self.committed(run))?;
                let goes_on = own.end.is_final_refusal()
                    || matches!(self.handler, Handler::Steps(it) if it.form == Form::SagaWithThen);
                let is_stored = self.replays_agree(run) && (goes_on || self.settled().is_some());
                let withholds = self.plan.withholds || matches!(self.handler, Handler::Steps(_));
                let is_exempt = !withholds
                    || matches!(own.end, End::Declined(408 | 425 | 429) | End::Waiting)
                    || self.may_promise(own)
                    || self.may_be_unprotected(own);
                require(Promise::ReplaysAgree, is_stored || is_exempt)?;
            }
            Reply::Replayed(run) => {
                require(Promise::WaitsForItsValue, self.history.runs[run].end != End::Waiting)?;
                let key = self.request_of(&self.history.runs[run]).key;
                let is_same = (key, self.content_of(run)) == (request.key, request.content);
                require(Promise::ReplaysAgree, is_same && self.replays_agree(run))?;
                require(Promise::CommitsOnce, !is_tx || self.committed(run))?;
            }
            Reply::Refused(ref refusal) => {
                require(Promise::RefusalsHaveACause, self.has_cause(request, refusal))?;
            }
            Reply::Failed | Reply::Panicked | Reply::NotRendered | Reply::HungUp => {}
            Reply::Closed => {
                require(Promise::ReplaysAgree, self.mends(Choice::Close).next().is_some())?
            }
            Reply::NoClient => return Ok(()),
        }
        let reads_work = !self.was_frozen(request.process, &during)
            && self.troubles(request.process, &during).all(|trouble| {
                matches!(trouble.fate, Fate::ReadOnly | Fate::Full | Fate::Resent | Fate::Echoed(_))
            });
        let is_final = match reply {
            Reply::Refused(refusal) => !refusal.is_temporary(),
            reply => matches!(
                reply,
                Reply::Replayed(_) | Reply::NotRendered | Reply::Closed | Reply::HungUp
            ),
        };
        let is_settled = self.settled().is_some_and(|at| at < request.sent);
        require(Promise::ReplaysGoOn, is_final || !(is_settled && reads_work))
    }

    fn has_cause(&self, request: &Request, refusal: &Refusal) -> bool {
        let (process, now) = (request.process, request.ended);
        let earlier = || self.requests().map(|(_, it)| it).filter(|it| it.sent <= now);
        let runs = || self.runs().map(|(_, run)| run).filter(|run| run.started <= now);
        match refusal {
            Refusal::KeyReused => {
                earlier().any(|other| other.content != request.content && other.has_client())
            }
            Refusal::ResponseNotStored { .. } => {
                runs().any(|run| self.may_be_unstored(run))
                    || self
                        .mends(Choice::Close)
                        .any(|close| self.was_rejected(close.process, &(close.began..now)))
            }
            Refusal::OutcomeUnknown => {
                matches!(self.handler, Handler::Plain(OnCrash::Refuse, _))
                    && (runs().any(|run| self.crashed(run, now))
                        || earlier().any(|other| self.may_leave_claim(other, now)))
            }
            Refusal::Parked => {
                let is_taken_back = runs().any(|run| self.may_promise(run))
                    && runs().any(|it| it.end.is_final_refusal());
                self.may_be_overdue(now)
                    || runs().any(|run| run.end == End::Parked)
                    || is_taken_back
                    || self.may_have_waited_in_vain(now)
                    || self.may_stray(now) && self.mends(Choice::Cancel).next().is_some()
            }
            Refusal::Undone => {
                self.may_be_overdue(now)
                    || self.may_have_waited_in_vain(now)
                    || self.orders_to_undo().next().is_some()
                    || runs().any(|run| run.end.is_final_refusal() && self.may_be_unstored(run))
            }
            Refusal::SubjectTaken => {
                let is_own =
                    |run: usize| std::ptr::eq(self.request_of(&self.history.runs[run]), request);
                self.may_find_subject_taken(request) && !self.effects().any(|it| is_own(it.run))
            }
            // No key is stuck once the faults are over.
            _ if process == self.plan.inspector() => false,
            Refusal::InProgress => {
                earlier().count() > 1
                    || self.was_troubled(request)
                    || self.may_be_overdue(now)
                    || self.may_have_waited_in_vain(now)
                    || self.orders_to_undo().any(|it| it.began <= now)
            }
            // Work that has had an effect is never refused for load.
            Refusal::Overloaded => {
                let is_own = |run: &Run| std::ptr::eq(self.request_of(run), request);
                let has_begun = match self.handler {
                    Handler::Steps(_) => {
                        self.effects().any(|it| is_own(&self.history.runs[it.run]))
                    }
                    _ => runs().any(is_own),
                };
                let is_tight = self.plan.caps != Caps::DEFAULT || self.plan.places.is_some();
                !has_begun && (is_tight || self.may_be_overdue(now))
            }
            Refusal::TryAgain { .. } => runs().any(|run| {
                run.saga_value.is_some() && matches!(run.end, End::Failed { .. } | End::Paused(_))
                    || self.swallows_a_check(run)
            }),
            Refusal::Misconfigured => {
                runs().any(|run| self.branches_on_failure(run)) || self.may_stray(now)
            }
            Refusal::StoreUnavailable => {
                let own_run = runs().find(|run| std::ptr::eq(self.request_of(run), request));
                let sat_idle = |run: &Run| run.ended - run.started + 4 * LATENCY >= LEASE;
                self.was_troubled(request)
                    || self.steps_may_stop()
                    || matches!(self.handler, Handler::Tx { .. }) && own_run.is_some_and(sat_idle)
            }
            _ => false,
        }
    }
}
