//! `docs/guarantees.md` and the caps of `docs/operations.md`, as checks on a history.

mod endings;
mod promises;
mod replies;
mod steps;
mod subjects;
mod timing;
mod waits;

use std::ops::Range;

pub(super) use self::promises::Promise;
use super::{
    Time,
    history::{Effect, End, History, Reply, Request, Run, Trouble},
    ledger::Ledger,
    link::{Fate, LATENCY},
    plan::{
        DETACHED_TIMEOUT, Handler, LARGE, LEASE, MAX_RESPONSE_BYTES, NEVER, Plan, STORE_TIMEOUT,
    },
};
use crate::engine::policy::{Correction, OnCrash, OnStoreError};

/// The longest that the engine pauses between two tries at a renewal.
const RENEWAL_PAUSE: Time = LEASE / 10 + 2 * LATENCY;
/// The same for a withdrawal.
const WITHDRAWAL_PAUSE: Time = 500 + 2 * LATENCY;
/// The same for a pending write.
const WRITE_PAUSE: Time = 2_000 + 2 * LATENCY;

pub(super) struct Violation {
    pub(super) promise: Promise,
    pub(super) key: Option<usize>,
    pub(super) detail: String,
}

pub(super) fn check(plan: &Plan, history: &History) -> Vec<Violation> {
    let excess = |detail| Violation { promise: Promise::CapsHold, key: None, detail };
    let mut violations: Vec<_> = history.excesses.iter().cloned().map(excess).collect();
    for key in 0..plan.keys.len() {
        let judge = Judge {
            plan,
            history,
            ledger: &history.ledgers[key],
            key,
            handler: plan.keys[key].handler,
        };
        let mut report = |what, number, broken: Option<Promise>| {
            let detail = || format!("see {what} {number}");
            let violation = |promise| Violation { promise, key: Some(key), detail: detail() };
            violations.extend(broken.map(violation));
        };
        for (number, request) in judge.requests() {
            report("request", number, judge.reply(number, request).err());
        }
        for (number, run) in judge.runs() {
            report("run", number, judge.run(number, run).err());
        }
        if let Handler::Steps(route) = judge.handler {
            report("key", key, judge.stays_finished().err());
            report("key", key, judge.is_not_stranded(route).err());
            report("key", key, judge.books(route).err());
            report("key", key, judge.ends_on_values().err());
            report("key", key, judge.has_its_time(route).err());
            for (number, request) in judge.requests() {
                report("request", number, judge.tells_of_the_undo(request).err());
            }
            for (number, run) in judge.runs() {
                report("run", number, judge.is_heeded(number, run).err());
            }
            for (number, check) in judge.ledger.checks.iter().enumerate() {
                report("check", number, judge.check(check).err());
            }
            for (number, wake) in history.wakes.iter().enumerate() {
                report("wake", number, judge.hears(wake).err());
            }
            for (number, step) in judge.ledger.steps.iter().enumerate() {
                report("step", number, judge.step(number, step).err());
                report("step", number, judge.direction(step, route).err());
                report("step", number, judge.has_settled(step).err());
                if judge.effects().any(|it| std::ptr::eq(it, step)) {
                    report("step", number, judge.is_in_time(step, route).err());
                    report("step", number, judge.retraces(step).err());
                    report("step", number, judge.follows_its_wait(step, route).err());
                    report("step", number, judge.holds_the_subject(step).err());
                }
            }
        }
    }
    violations
}

fn require(promise: Promise, holds: bool) -> Result<(), Promise> {
    if holds { Ok(()) } else { Err(promise) }
}

fn overlaps(one: &Range<Time>, other: &Range<Time>) -> bool {
    one.start <= other.end && other.start <= one.end
}

/// Judges what happened to one key.
struct Judge<'a> {
    plan: &'a Plan,
    history: &'a History,
    ledger: &'a Ledger,
    key: usize,
    handler: Handler,
}

impl Judge<'_> {
    fn run(&self, number: usize, run: &Run) -> Result<(), Promise> {
        let request = self.request_of(run);
        let was_dropped = run.end == End::Unfinished && run.ended < self.death(request.process);
        let may_be_dropped =
            self.timed_out(run) || self.steps_may_stop() || self.is_stopped_on_purpose(run);
        require(Promise::HandlersFinish, !was_dropped || may_be_dropped)?;
        // A waiter tries again later, when the cap may have lifted.
        let may_wait = self.plan.keys[self.key].wait > 0;
        // An operation that has begun is not refused for load.
        let has_begun = matches!(self.handler, Handler::Steps(_))
            && self.runs().any(|(earlier, _)| earlier < number);
        require(Promise::CapsHold, !request.met_cap || may_wait || has_begun)?;
        let was_left = request.reply == Some(Reply::HungUp) && request.ended < run.started;
        require(Promise::LeavesWithItsClient, !was_left || has_begun)?;
        // A handler with steps may start any number of times. Its steps are judged instead.
        if self.may_be_unprotected(run) || matches!(self.handler, Handler::Steps(_)) {
            return Ok(());
        }
        for (earlier_number, earlier) in self.runs().take_while(|(it, _)| *it < number) {
            if self.may_be_unprotected(earlier) {
                continue;
            }
            let stays_bound = match self.request_of(earlier).content == request.content {
                true => earlier.downstream_key == run.downstream_key,
                false => self.may_be_corrected(earlier, run),
            };
            require(Promise::KeyStaysBound, stays_bound)?;
            match self.handler {
                Handler::Plain(on_crash, _) => {
                    require(Promise::RunsOnce, self.may_follow(earlier, run, on_crash))?;
                }
                _ => require(
                    Promise::CommitsOnce,
                    !(self.committed(earlier_number) && self.committed(number)),
                )?,
            }
        }
        let has_committed = self.committed(number);
        require(Promise::CommitsOnce, !has_committed || matches!(run.end, End::Answered(_)))
    }

    fn may_be_corrected(&self, earlier: &Run, later: &Run) -> bool {
        let is_allowed = self.plan.keys[self.key].correction == Correction::Allow;
        let had_no_effect =
            earlier.end == End::Failed { cleanly: true } && earlier.ended <= later.started;
        // Such a `Tx` leaves no trace unless it commits.
        self.handler == Handler::Tx { binds: false } || is_allowed && had_no_effect
    }

    /// The list in "When a plain handler can run again".
    fn may_follow(&self, earlier: &Run, later: &Run, on_crash: OnCrash) -> bool {
        let was_released =
            matches!(earlier.end, End::Failed { .. }) && earlier.ended <= later.started;
        if on_crash == OnCrash::Refuse {
            return was_released && later.is_retry;
        }
        let is_in_turn = later.is_retry && self.settled().is_none_or(|at| later.started <= at);
        is_in_turn && (was_released || self.crashed(earlier, later.started))
    }

    /// Whether the run's key may count as crashed at the time `by`.
    fn crashed(&self, run: &Run, by: Time) -> bool {
        let process = self.request_of(run).process;
        let gave_up = run.ended.saturating_add(DETACHED_TIMEOUT);
        run.ended <= by && (run.end == End::Panicked || self.timed_out(run))
            || self.death(process) <= by
            || gave_up <= by && self.write_timed_out(run)
            || self.fell_silent(run, by)
    }

    fn timed_out(&self, run: &Run) -> bool {
        let request = self.request_of(run);
        run.end == End::Unfinished
            && request.reply == Some(Reply::HungUp)
            && run.ended >= request.ended + DETACHED_TIMEOUT
    }

    /// Whether the last try at the run's outcome before `detached_timeout` may have failed.
    fn write_timed_out(&self, run: &Run) -> bool {
        let last_tries = run.ended.saturating_add(DETACHED_TIMEOUT - WRITE_PAUSE)..NEVER;
        let process = self.request_of(run).process;
        self.troubles(process, &last_tries).next().is_some()
            || self.was_frozen(process, &last_tries)
    }

    fn fell_silent(&self, run: &Run, by: Time) -> bool {
        let request = self.request_of(run);
        let silence = self.longest_silence(request.process, request.sent..by, RENEWAL_PAUSE);
        silence + RENEWAL_PAUSE >= LEASE * 2 / 3
    }

    fn may_be_unprotected(&self, run: &Run) -> bool {
        let request = self.request_of(run);
        let claiming = request.sent..run.started;
        let is_outage = |trouble: &Trouble| {
            trouble.fate.leaves_doubt() || matches!(trouble.fate, Fate::Unreachable | Fate::Full)
        };
        matches!(self.handler, Handler::Plain(_, OnStoreError::Run))
            && (self.troubles(request.process, &claiming).any(is_outage)
                || self.was_frozen(request.process, &claiming))
    }

    fn was_rejected(&self, process: usize, during: &Range<Time>) -> bool {
        self.troubles(process, during).any(|it| matches!(it.fate, Fate::Rejected | Fate::TooLarge))
    }

    fn may_be_unstored(&self, run: &Run) -> bool {
        let (process, writing) = (self.request_of(run).process, run.ended..NEVER);
        let End::Answered(padding) = run.end else {
            return run.end.is_final_refusal() && self.was_rejected(process, &writing);
        };
        let was_delayed =
            self.troubles(process, &writing).next().is_some() || self.was_frozen(process, &writing);
        let may_meet_cap = self.plan.caps.pending_writes.bytes <= 2 * LARGE && was_delayed;
        padding >= MAX_RESPONSE_BYTES
            || self.was_rejected(process, &writing)
            || self.write_timed_out(run)
            || may_meet_cap
    }

    /// Whether a claim of this request may count as a crash at the time `by`, although nothing ran.
    fn may_leave_claim(&self, request: &Request, by: Time) -> bool {
        let (process, since) = (request.process, request.sent..by);
        let is_stray = |trouble: &Trouble| match trouble.fate {
            Fate::LateCall(delay) if delay >= LEASE => true,
            Fate::Echoed(_) => true,
            fate => fate.leaves_doubt() && self.plan.caps.withdrawals == 1,
        };
        self.death(process) <= by
            || self.troubles(process, &since).any(is_stray)
            || self.longest_silence(process, since, WITHDRAWAL_PAUSE) >= LEASE / 3
    }

    /// The longest stretch that ends by `during.end` in which the process could not count on the
    /// store. Faults that are no more than a `pause` apart make one stretch.
    fn longest_silence(&self, process: usize, during: Range<Time>, pause: Time) -> Time {
        let troubles = self.troubles(process, &during);
        let troubles = troubles.filter(|it| !matches!(it.fate, Fate::Resent | Fate::Echoed(_)));
        let mut spans: Vec<_> = troubles.map(|it| it.from..it.until).collect();
        if self.was_frozen(process, &during) {
            spans.push(self.plan.processes[process].freeze.clone());
        }
        spans.sort_by_key(|span| span.start);
        let (mut longest, mut stretch) = (0, None::<Range<Time>>);
        for span in spans {
            let joined = match stretch.filter(|it| span.start <= it.end.saturating_add(pause)) {
                Some(before) => before.start..before.end.max(span.end),
                None => span,
            };
            longest = longest.max(joined.end.min(during.end) - joined.start);
            stretch = Some(joined);
        }
        longest
    }

    fn was_troubled(&self, request: &Request) -> bool {
        let during = request.sent.saturating_sub(STORE_TIMEOUT)..request.ended;
        self.troubles(request.process, &during).next().is_some()
            || self.was_frozen(request.process, &during)
    }

    fn was_frozen(&self, process: usize, during: &Range<Time>) -> bool {
        let freeze = &self.plan.processes[process].freeze;
        !freeze.is_empty() && overlaps(freeze, during)
    }

    fn death(&self, process: usize) -> Time {
        self.plan.processes[process].life.end
    }

    fn troubles(&self, process: usize, during: &Range<Time>) -> impl Iterator<Item = &Trouble> {
        self.history.troubles.iter().filter(move |it| {
            // In a queue, the calls of one key wait for those of another.
            let is_felt = self.concerns(it) || self.plan.places.is_some();
            it.process == process && is_felt && overlaps(&(it.from..it.until), during)
        })
    }

    fn concerns(&self, trouble: &Trouble) -> bool {
        trouble.key.map_or(matches!(self.handler, Handler::Steps(_)), |key| key == self.key)
    }

    /// When the store first had the key's answer, or the note in its place.
    fn settled(&self) -> Option<Time> {
        self.history.writes.iter().find(|it| it.key == self.key && it.is_final()).map(|it| it.at)
    }

    fn committed(&self, run: usize) -> bool {
        self.history.effects.contains(&Effect::Run(run))
    }

    fn replays_agree(&self, run: usize) -> bool {
        self.replays().all(|it| it == run)
    }

    fn replays(&self) -> impl Iterator<Item = usize> {
        self.requests().filter_map(|(_, request)| match request.reply {
            Some(Reply::Replayed(run)) => Some(run),
            _ => None,
        })
    }

    fn requests(&self) -> impl Iterator<Item = (usize, &Request)> {
        self.history.requests.iter().enumerate().filter(|(_, request)| request.key == self.key)
    }

    fn runs(&self) -> impl Iterator<Item = (usize, &Run)> {
        self.history.runs.iter().enumerate().filter(|(_, run)| self.request_of(run).key == self.key)
    }

    fn request_of(&self, run: &Run) -> &Request {
        &self.history.requests[run.request]
    }
}
