//! What a full set of schedules has to reach. One that never did would pass its checks for nothing.

use super::{
    history::{End, History, Reply, Request, Run},
    ledger::{Charge, Check, Ledger, Rest, Step},
    operator::Choice,
    plan::{DETACHED_TIMEOUT, NEVER},
};
use crate::record::{stage::Stage, status::Phase};

pub(super) const ALL: &[&str] = &[
    "ran",
    "replayed",
    "failed",
    "panicked",
    "hung up",
    "died",
    "committed",
    "ran again",
    "dropped",
    "recovered",
    "refunded",
    "skipped a step",
    "undid",
    "closed",
    "continued",
    "not rendered",
    "rendered",
    "paused run",
    "paused then",
    "paused undo",
    "parked run",
    "parked then",
    "parked undo",
    "panicked in run",
    "panicked in then",
    "panicked in undo",
    "hung in run",
    "hung in then",
    "hung in undo",
    "swallowed in run",
    "swallowed in then",
    "swallowed in undo",
    "refused with a call in doubt",
    "was refused its first commit",
    "refunded a charge that landed late",
    "withdrew",
    "idempotency_try_again",
    "idempotency_undone",
    "declined",
    "asked for a retry",
    "parked",
    "resolved",
    "mended",
    "was too late to mend",
    "idempotency_misconfigured",
    "idempotency_parked",
    "idempotency_in_progress",
    "idempotency_key_reused",
    "idempotency_outcome_unknown",
    "idempotency_overloaded",
    "idempotency_response_not_stored",
    "idempotency_store_unavailable",
    "waited in run",
    "waited in then",
    "waited in undo",
    "got the value that it waited for",
    "failed a check at the limit",
    "gave up a wait",
    "was woken during a check",
    "was woken early",
    "ignored a wait",
    "was cancelled",
    "was cancelled during a try",
    "was too late to cancel",
    "took over a subject",
    "idempotency_subject_taken",
];

impl History {
    pub(super) fn situations(&self) -> impl Iterator<Item = &'static str> {
        let replies = self.requests.iter().map(|request| match &request.reply {
            Some(Reply::Ran(_)) => "ran",
            Some(Reply::Replayed(_)) => "replayed",
            Some(Reply::Failed) => "failed",
            Some(Reply::Panicked) => "panicked",
            Some(Reply::Refused(refusal)) => refusal.code(),
            Some(Reply::HungUp) => "hung up",
            Some(Reply::NotRendered) => "not rendered",
            Some(Reply::NoClient) => "recovered",
            Some(Reply::Closed) => "closed",
            None => "died",
        });
        let any_run = |test: fn(&Run) -> bool| self.runs.iter().any(test);
        let is_rendered = |request: &Request| {
            matches!(request.reply, Some(Reply::Replayed(run))
                if !self.requests[self.runs[run].request].has_client())
        };
        let mishaps = self.runs.iter().filter(|run| run.saga_value.is_some()).filter_map(|run| {
            let [in_run, in_then, in_undo] = match run.end {
                End::Paused(_) => ["paused run", "paused then", "paused undo"],
                End::Waiting => ["waited in run", "waited in then", "waited in undo"],
                End::Parked => ["parked run", "parked then", "parked undo"],
                End::Panicked => ["panicked in run", "panicked in then", "panicked in undo"],
                End::Swallowed => ["swallowed in run", "swallowed in then", "swallowed in undo"],
                End::Unfinished
                    if (run.started + DETACHED_TIMEOUT - 100..NEVER).contains(&run.ended) =>
                {
                    ["hung in run", "hung in then", "hung in undo"]
                }
                _ => return None,
            };
            Some(match run.method {
                Phase::Forward => in_run,
                Phase::Continuing => in_then,
                Phase::Undoing => in_undo,
            })
        });
        let others = [
            any_run(|run| run.method == Phase::Continuing).then_some("continued"),
            any_run(|run| run.method == Phase::Undoing).then_some("undid"),
            self.requests.iter().any(is_rendered).then_some("rendered"),
            any_run(|run| run.end.is_final_refusal()).then_some("declined"),
            any_run(|run| run.end == End::Declined(429)).then_some("asked for a retry"),
            (!self.effects.is_empty()).then_some("committed"),
            any_run(|run| run.is_retry).then_some("ran again"),
            any_run(|run| run.end == End::Unfinished && run.ended != NEVER).then_some("dropped"),
            self.ledgers.iter().all(|it| !it.charges.is_empty()).then_some("took over a subject"),
        ];
        let payments =
            self.ledgers.iter().flat_map(|it| self.of_payment(it).chain(self.of_waits(it)));
        replies.chain(mishaps).chain(others.into_iter().flatten()).chain(payments)
    }

    fn of_payment(&self, ledger: &Ledger) -> impl Iterator<Item = &'static str> {
        let Ledger { steps, reads, charges, mends, rest, .. } = ledger;
        let values = || reads.iter().filter_map(|read| read.step);
        let is_reused = |value| values().filter(|it| *it == value).count() > 1;
        let is_in_doubt = |step: &Step| step.provider_key.is_some() && step.succeeded.is_none();
        let is_late = |charge: &Charge| steps.iter().all(|step| step.started != charge.at);
        let verbs = || mends.iter().filter(|it| it.choice != Choice::Cancel);
        let met = [
            values().any(is_reused).then_some("skipped a step"),
            charges.iter().any(|charge| charge.is_refunded).then_some("refunded"),
            (steps.iter().any(|it| is_in_doubt(it) && self.runs[it.run].end.is_final_refusal()))
                .then_some("refused with a call in doubt"),
            (values().any(|it| steps[it].name == "order" && !steps[it].says_yes))
                .then_some("was refused its first commit"),
            (charges.iter().any(|charge| charge.is_refunded && is_late(charge)))
                .then_some("refunded a charge that landed late"),
            (verbs().any(|it| (it.choice, it.is_done) == (Choice::Withdraw, Some(true))))
                .then_some("withdrew"),
            (*rest == Rest::Parked).then_some("parked"),
            reads.iter().any(|read| read.step.is_none()).then_some("resolved"),
            verbs().any(|it| it.is_done == Some(true)).then_some("mended"),
            verbs().any(|it| it.is_done == Some(false)).then_some("was too late to mend"),
        ];
        met.into_iter().flatten()
    }

    fn of_waits(&self, ledger: &Ledger) -> impl Iterator<Item = &'static str> {
        let Ledger { checks, saves, mends, approvals, .. } = ledger;
        let cancels = |is_done| {
            mends
                .iter()
                .filter(move |it| (it.choice, it.is_done) == (Choice::Cancel, Some(is_done)))
        };
        let is_woken = |check: &Check| {
            self.wakes
                .iter()
                .any(|it| it.is_done && check.started < it.began && it.ended < check.ended)
        };
        let has_waited = |check: &Check| {
            checks.iter().any(|it| it.name == check.name && it.says_yes == Some(false))
        };
        let ends_wait = |stage| {
            saves.windows(2).any(|it| it[0].waits && it[0].stage != stage && it[1].stage == stage)
        };
        let is_finished = |at| ledger.saved_at(at).is_some_and(|it| it.stage == Stage::Continuing);
        let met = [
            (checks.iter().any(|it| it.says_yes == Some(true) && has_waited(it)))
                .then_some("got the value that it waited for"),
            (ends_wait(Stage::Parked) && checks.last().is_some_and(|it| it.says_yes.is_none()))
                .then_some("failed a check at the limit"),
            (ends_wait(Stage::Undoing) && mends.is_empty()).then_some("gave up a wait"),
            checks.iter().any(is_woken).then_some("was woken during a check"),
            (approvals.first().is_some_and(|(_, at)| self.wakes.iter().any(|it| it.ended < *at)))
                .then_some("was woken early"),
            checks.iter().any(|it| it.is_ignored).then_some("ignored a wait"),
            cancels(true).next().map(|_| "was cancelled"),
            (cancels(true).any(|it| ledger.saved_at(it.ended).is_some_and(|it| it.has_owner)))
                .then_some("was cancelled during a try"),
            cancels(false).any(|it| is_finished(it.began)).then_some("was too late to cancel"),
        ];
        met.into_iter().flatten()
    }
}
