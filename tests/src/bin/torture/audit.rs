//! Holds what the clients saw and what the ledger says against each promise.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    ops::Range,
    time::Duration,
};

use idem_runtime::Idempotency;

use crate::{
    LEASE,
    clients::{Answer, History, Route},
    endings::Payment,
    faults::{Fault, Injected},
    ledger::{Event, Ledger, PaymentEvent, Run},
    provider::{Account, Effect},
    server::Listed,
    stores::Kind,
};

/// Waits longer than this break no promise, but show which route an overload holds up.
const SLOW: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Report {
    counts: BTreeMap<String, u64>,
    pub violations: Vec<(&'static str, String)>,
}

/// The ledger's lines on one operation. Those with a port say which server wrote them.
#[derive(Clone, Debug, Default)]
struct Lines<'a> {
    runs: Vec<Run>,
    silences: Vec<(u16, Range<Duration>)>,
    stored: Vec<(Option<Run>, Duration)>,
    decided: Option<Duration>,
    is_marked_as_alerted: bool,
    payment: Vec<&'a PaymentEvent>,
}

/// What all the operations of a round have in common.
struct Round<'a> {
    kind: Kind,
    committed: &'a HashSet<i64>,
    injected: &'a [Injected],
    /// The times when a whole server stood still.
    standstills: Vec<(u16, Range<Duration>)>,
}

pub fn audit(
    kind: Kind,
    histories: &[History],
    ledger: &Ledger,
    injected: &[Injected],
    listed: Result<Vec<Listed>, Vec<Listed>>,
) -> Report {
    let (lines, mut standstills) = sort_out(histories, ledger);
    // A server that is killed as it thaws has had no time to write its freeze down.
    let freezes = injected.iter().filter(|injected| injected.fault == Fault::Freeze);
    standstills.extend(freezes.filter_map(|freeze| Some((freeze.server?, freeze.during.clone()))));
    let round = Round { kind, committed: &ledger.committed, injected, standstills };
    let mut report = Report::default();
    for Injected { fault, .. } in injected {
        report.count("faults".into(), 1_u32);
        report.count(format!("faults: {fault:?}"), 1_u32);
    }
    let listed = listed.unwrap_or_else(|listed| {
        let unsettled: Vec<_> =
            listed.iter().filter(|it| !it.is_parked || it.is_attended).collect();
        let first = unsettled.first().map(|it| &lines[it.number as usize]);
        report.violations.push(("a payment stayed unfinished", format!("{unsettled:?} {first:?}")));
        listed
    });
    let no_account = Account::default();
    for (history, lines) in histories.iter().zip(&lines) {
        let History { operation, answers, requests, hang_ups, longest_wait } = history;
        let (route, last) = (operation.route, answers.last());
        report.count("operations".into(), 1_u32);
        report.count("requests".into(), *requests);
        report.count("requests: hung up".into(), *hang_ups);
        report.count(format!("{route:?}: operations"), 1_u32);
        report.count(format!("{route:?}: started more than once"), lines.runs.len() > 1);
        report.count(format!("{route:?}: waited over {SLOW:?}"), *longest_wait > SLOW);
        let is_confirmed = lines.stored.iter().any(|(run, _)| run.is_some());
        report.count("operations: response confirmed outside a transaction".into(), is_confirmed);
        let mut broken = round.broken_promises(history, lines);
        let account = ledger.books.get(&operation.number).unwrap_or(&no_account);
        if route == Route::Refuse {
            report.count("Refuse: outcome unknown".into(), last == Some(&Answer::OutcomeUnknown));
        } else if route.is_payment() {
            let payment = Payment {
                kind,
                history,
                events: &lines.payment,
                started: lines.runs.iter().map(|run| run.started).min(),
                starts: lines.runs.len(),
                decided: lines.decided,
                is_marked_as_alerted: lines.is_marked_as_alerted,
                parked_in: listed
                    .iter()
                    .find(|it| it.number == operation.number && it.is_parked)
                    .map(|it| it.method),
                account,
                committed: &ledger.committed,
            };
            report.count_payment(&payment);
            broken.extend(payment.broken_promises());
        }
        for promise in broken {
            let story = round.story(&lines.runs);
            report
                .violations
                .push((promise, format!("{operation:?} {answers:?} {lines:?} {account:?}{story}")));
        }
    }
    report
}

/// Returns the lines of each operation, and the standstills.
fn sort_out<'a>(
    histories: &[History],
    ledger: &'a Ledger,
) -> (Vec<Lines<'a>>, Vec<(u16, Range<Duration>)>) {
    let namer = Idempotency::default();
    let records = histories.iter().map(|history| history.operation.record(&namer));
    // Checkouts have other records, which this audit has no use for.
    let numbers: HashMap<_, usize> = records.zip(0..).collect();
    let (mut lines, mut standstills) = (vec![Lines::default(); histories.len()], Vec::new());
    for run in &ledger.runs {
        lines[run.operation as usize].runs.push(*run);
    }
    for (server, event) in &ledger.events {
        match event {
            Event::Silence { record: None, during } => standstills.push((*server, during.clone())),
            Event::Silence { record: Some(record), during } => {
                if let Some(number) = numbers.get(record) {
                    lines[*number].silences.push((*server, during.clone()));
                }
            }
            Event::Stored { record, run, at } => {
                if let Some(number) = numbers.get(record) {
                    lines[*number].stored.push((*run, *at));
                }
            }
            Event::Saved { record, is_undoing, is_alerted, at } => {
                let Some(number) = numbers.get(record) else { continue };
                let lines = &mut lines[*number];
                lines.decided = lines.decided.into_iter().chain(is_undoing.then_some(*at)).min();
                lines.is_marked_as_alerted |= is_alerted;
            }
            Event::Payment { operation, event } => lines[*operation as usize].payment.push(event),
        }
    }
    (lines, standstills)
}

pub fn those_that_hold<const N: usize>(checks: [(bool, &'static str); N]) -> Vec<&'static str> {
    checks.into_iter().filter_map(|(is_broken, promise)| is_broken.then_some(promise)).collect()
}

impl Round<'_> {
    fn broken_promises(&self, history: &History, lines: &Lines<'_>) -> Vec<&'static str> {
        let (History { operation, answers, .. }, Lines { runs, stored, .. }) = (history, lines);
        let (mut seen, mut replays) = (Vec::new(), Vec::new());
        for answer in answers {
            if let Answer::Fresh(run) | Answer::Replayed(run) = answer {
                seen.push(run);
            }
            // A replay does not wait for the replicas, so a failover may undo one that is unconfirmed.
            if let Answer::Replayed(run) = answer
                && (!self.kind.is_replicated() || stored.iter().any(|(by, _)| *by == Some(*run)))
            {
                replays.push(run);
            }
        }
        let committed: Vec<_> =
            runs.iter().filter(|run| self.committed.contains(&run.id)).collect();
        let unexcused = || runs.iter().filter(|run| !self.may_lose_its_key(run, lines)).count();
        let is = |route| operation.route == route;
        those_that_hold([
            (answers.contains(&Answer::Stuck), "a key was stuck"),
            (answers.iter().any(|a| matches!(a, Answer::Unexpected(_))), "a status was unexpected"),
            (seen.iter().any(|run| !runs.contains(run)), "a caller saw another's response"),
            (replays.iter().any(|run| *run != replays[0]), "two replays differed"),
            (
                stored.iter().any(|(_, at)| runs.iter().any(|run| run.arrived > *at)),
                "a handler ran again after its response was stored",
            ),
            (is(Route::Tx) && committed.len() != 1, "a `Tx` did not commit exactly once"),
            (
                is(Route::Tx) && seen.iter().any(|run| !committed.contains(run)),
                "an answer was rolled back",
            ),
            (is(Route::Refuse) && runs.len() > 1, "a handler that refuses after a crash ran twice"),
            (
                is(Route::Retry) && runs.len() > 1 && unexcused() > 1,
                "a handler ran again without a crash or a silence",
            ),
            (
                // Whoever ran second took the key over, so the first may no longer write to it.
                is(Route::Retry) && runs.len() > 1 && replays.iter().any(|run| !run.is_retry),
                "a late owner replaced its successor's record",
            ),
        ])
    }

    /// Whether the run's server crashed before another run started, or was silent for long enough
    /// to miss its renewals. That takes two thirds of a lease, some of it in delays too short to note.
    fn may_lose_its_key(&self, run: &Run, lines: &Lines<'_>) -> bool {
        let others = lines.runs.iter().filter(|other| other.id != run.id);
        let (from, to) = (run.arrived, others.map(|other| other.started).max().unwrap_or_default());
        let is_killed = self.injected.iter().any(|Injected { fault, server, during }| {
            (*fault, *server) == (Fault::Kill, Some(run.server))
                && during.start < to
                && from < during.end
        });
        let silences = lines.silences.iter().chain(&self.standstills);
        let mut silences: Vec<_> = silences
            .filter(|(server, during)| {
                *server == run.server && during.start < to && from < during.end
            })
            .map(|(_, during)| (during.start, during.end.min(to)))
            .collect();
        silences.sort();
        let (mut silence, mut counted_to) = (Duration::ZERO, from);
        for (start, end) in silences {
            silence += end.saturating_sub(start.max(counted_to));
            counted_to = counted_to.max(end);
        }
        is_killed || silence >= LEASE / 2
    }

    /// Each run, with the faults that came near it, in seconds from its start.
    fn story(&self, runs: &[Run]) -> String {
        let mut story = String::new();
        for run in runs {
            story += &format!("\n{run:?}");
            for Injected { fault, server, during } in self.injected {
                let [from, to] = [during.start, during.end]
                    .map(|time| time.as_secs_f64() - run.started.as_secs_f64());
                if server.is_none_or(|port| port == run.server) && from < 3.0 && to > -3.0 {
                    story += &format!("\n    {fault:?} from {from:.2} to {to:.2}");
                }
            }
        }
        story
    }
}

impl Report {
    pub fn count(&mut self, what: String, more: impl Into<u64>) {
        *self.counts.entry(what).or_default() += more.into();
    }

    fn count_payment(&mut self, payment: &Payment<'_>) {
        self.count("payments".into(), 1_u32);
        for ending in payment.endings() {
            self.count(format!("payments: {ending:?}"), 1_u32);
        }
        for (what, holds) in [
            ("abandoned by their clients", payment.history.operation.is_abandoned),
            ("decision to undo confirmed", payment.decided.is_some()),
            ("alerted", payment.is_marked_as_alerted),
            ("went forward over a second past the deadline", payment.overrun() > LEASE),
        ] {
            self.count(format!("payments: {what}"), holds);
        }
        for (method, habit) in payment.failures() {
            self.count(format!("failed calls: {method:?} {habit:?}"), 1_u32);
        }
        for (verb, ..) in payment.verbs() {
            self.count(format!("operators: {verb:?}"), 1_u32);
        }
        for effect in [Effect::Charge, Effect::Refund, Effect::Receipt] {
            self.count(format!("provider: {effect:?}"), payment.account.count(effect) as u64);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        other.counts.into_iter().for_each(|(what, more)| self.count(what, more));
        self.violations.extend(other.violations);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, count) in &self.counts {
            writeln!(f, "{count:>9}  {what}")?;
        }
        writeln!(f, "{:>9}  violations", self.violations.len())?;
        let mut by_promise = BTreeMap::<_, Vec<_>>::new();
        for (promise, evidence) in &self.violations {
            by_promise.entry(promise).or_default().push(evidence);
        }
        for (promise, cases) in by_promise {
            writeln!(f, "{:>9}  BROKEN: {promise}. The first: {}", cases.len(), cases[0])?;
        }
        Ok(())
    }
}
