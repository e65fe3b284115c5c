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
    faults::{Fault, Injected},
    ledger::{Event, Ledger, Run, StepEvent},
    steps::NAMES,
    stores::Kind,
};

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
    steps: Vec<(&'a str, &'a StepEvent)>,
}

/// What all the operations of a round have in common.
struct Round<'a> {
    kind: Kind,
    committed: &'a HashSet<i64>,
    injected: &'a [Injected],
    /// The times when a whole server stood still.
    standstills: Vec<(u16, Range<Duration>)>,
    /// When the store listed nothing as unfinished.
    recovered: Option<Duration>,
}

pub fn audit(
    kind: Kind,
    histories: &[History],
    ledger: &Ledger,
    injected: &[Injected],
    recovered: Option<Duration>,
) -> Report {
    let (lines, mut standstills) = sort_out(histories, ledger);
    // A server that is killed as it thaws has had no time to write its freeze down.
    let freezes = injected.iter().filter(|injected| injected.fault == Fault::Freeze);
    standstills.extend(freezes.filter_map(|freeze| Some((freeze.server?, freeze.during.clone()))));
    let round = Round { kind, committed: &ledger.committed, injected, standstills, recovered };
    let mut report = Report::default();
    for Injected { fault, .. } in injected {
        report.count("faults".into(), 1_u32);
        report.count(format!("faults: {fault:?}"), 1_u32);
    }
    if recovered.is_none() {
        report.violations.push(("an operation stayed listed as unfinished", String::new()));
    }
    for (history, lines) in histories.iter().zip(&lines) {
        let History { operation, answers, requests, hang_ups } = history;
        let (route, last) = (operation.route, answers.last());
        report.count("operations".into(), 1_u32);
        report.count("requests".into(), *requests);
        report.count("requests: hung up".into(), *hang_ups);
        report.count(format!("{route:?}: operations"), 1_u32);
        report.count(format!("{route:?}: started more than once"), lines.runs.len() > 1);
        let is_confirmed = lines.stored.iter().any(|(run, _)| run.is_some());
        report.count("operations: response confirmed outside a transaction".into(), is_confirmed);
        let mut broken = round.broken_promises(history, lines);
        match route {
            Route::Refuse => {
                report
                    .count("Refuse: outcome unknown".into(), last == Some(&Answer::OutcomeUnknown));
            }
            Route::Steps => {
                let is_recovered =
                    operation.is_abandoned && matches!(last, Some(Answer::Replayed(_)));
                report.count("Steps: abandoned, and finished by recovery".into(), is_recovered);
                report
                    .count("Steps: cancelled by recovery".into(), last == Some(&Answer::Cancelled));
                broken.extend(round.broken_steps(history, lines));
            }
            Route::Retry | Route::Tx => {}
        }
        for promise in broken {
            let story = round.story(&lines.runs);
            report
                .violations
                .push((promise, format!("{operation:?} {answers:?} {lines:?}{story}")));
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
    // The checkpoints of steps have other records, which the audit has no use for.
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
            Event::Stored { record, run, at } => lines[numbers[record]].stored.push((*run, *at)),
            Event::Step { operation, name, event } => {
                lines[*operation as usize].steps.push((name, event));
            }
        }
    }
    (lines, standstills)
}

fn those_that_hold<const N: usize>(checks: [(bool, &'static str); N]) -> Vec<&'static str> {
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

    fn broken_steps(
        &self,
        History { answers, .. }: &History,
        lines: &Lines<'_>,
    ) -> Vec<&'static str> {
        let (mut broken, last) = (Vec::new(), answers.last());
        let is_finished = matches!(last, Some(Answer::Fresh(_) | Answer::Replayed(_)));
        for name in NAMES {
            let (mut ran, mut keys, mut returned) = (Vec::new(), HashSet::new(), Vec::new());
            for (_, event) in lines.steps.iter().filter(|(step, _)| *step == name) {
                match event {
                    StepEvent::Ran { execution, provider_key, owner_since } => {
                        ran.push((execution, owner_since));
                        keys.insert(provider_key);
                    }
                    StepEvent::Returned { execution, at } => returned.push((execution, *at)),
                }
            }
            let recorded_at = returned.iter().map(|(_, at)| *at).min();
            let mut commits =
                ran.iter().map(|(id, _)| *id).filter(|id| self.committed.contains(id));
            let recorded = returned.first().map(|(execution, _)| *execution);
            let is_commit = self.kind.is_sql() && name != NAMES[1];
            broken.extend(those_that_hold([
                (keys.len() > 1, "a step had two provider keys"),
                (returned.iter().any(|(id, _)| Some(*id) != recorded), "a step had two values"),
                (
                    recorded_at.is_some_and(|at| ran.iter().any(|(_, since)| **since > at)),
                    "a recorded step ran again",
                ),
                (
                    is_commit && (commits.next(), commits.next()) != (recorded, None),
                    "a `commit` step did not commit exactly once, with its recorded value",
                ),
                (is_finished != recorded.is_some(), "a response did not agree with its steps"),
                (
                    // The last request came after that time, so it must have had nothing to do.
                    recorded_at.zip(self.recovered).is_some_and(|(at, recovered)| at < recovered)
                        && !matches!(last, Some(Answer::Replayed(_))),
                    "an operation was left unfinished",
                ),
            ]));
        }
        broken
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
    fn count(&mut self, what: String, more: impl Into<u64>) {
        *self.counts.entry(what).or_default() += more.into();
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
