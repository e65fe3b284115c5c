//! Holds what the clients saw and what the ledger says against each promise.

use std::{collections::BTreeMap, fmt, time::Duration};

use crate::{
    LEASE,
    clients::{Answer, History, Operation, Route},
    faults::{Fault, Injected, Ledger},
    server::Run,
};

const RECONNECTING: Duration = LEASE.checked_div(6).unwrap();

#[derive(Default)]
pub struct Report {
    counts: BTreeMap<String, u64>,
    pub violations: Vec<(&'static str, String)>,
}

pub fn audit(histories: &[History], ledger: &Ledger, injected: &[Injected]) -> Report {
    let mut report = Report::default();
    let mut runs = vec![Vec::new(); histories.len()];
    for run in &ledger.runs {
        runs[run.operation as usize].push(*run);
    }
    for Injected { fault, .. } in injected {
        report.count(format!("faults: {fault:?}"), 1_u32);
    }
    for (history, runs) in histories.iter().zip(&runs) {
        let History { operation, answers, requests, hang_ups } = history;
        let route = operation.route;
        let unexcused =
            runs.iter().filter(|run| !may_lose_its_key(operation, run, injected)).count();
        report.count("requests".into(), *requests);
        report.count("requests: hung up".into(), *hang_ups);
        report.count(format!("{route:?}: operations"), 1_u32);
        report.count(format!("{route:?}: started more than once"), runs.len() > 1);
        match route {
            Route::Retry => {
                report.count("Retry: met no listed fault".into(), unexcused == runs.len())
            }
            Route::Refuse => {
                let unknown = answers.last() == Some(&Answer::OutcomeUnknown);
                report.count("Refuse: outcome unknown".into(), unknown);
            }
            Route::Tx => {}
        }
        for broken in broken_promises(history, runs, unexcused, ledger) {
            let story = story(runs, injected);
            report.violations.push((broken, format!("{operation:?} {answers:?}{story}")));
        }
    }
    report
}

fn broken_promises(
    History { operation, answers, .. }: &History,
    runs: &[Run],
    unexcused: usize,
    ledger: &Ledger,
) -> impl Iterator<Item = &'static str> {
    let (mut seen, mut replays) = (Vec::new(), Vec::new());
    for answer in answers {
        if let Answer::Fresh(run) | Answer::Replayed(run) = answer {
            seen.push(run);
        }
        if let Answer::Replayed(run) = answer {
            replays.push(run);
        }
    }
    let committed: Vec<_> = runs.iter().filter(|run| ledger.committed.contains(&run.id)).collect();
    let is = |route| operation.route == route;
    [
        (answers.contains(&Answer::Stuck), "a key was stuck"),
        (answers.iter().any(|a| matches!(a, Answer::Unexpected(_))), "a status was unexpected"),
        (seen.iter().any(|run| !runs.contains(run)), "a caller saw another's response"),
        (replays.iter().any(|run| *run != replays[0]), "two replays differed"),
        (is(Route::Tx) && committed.len() != 1, "a `Tx` did not commit exactly once"),
        (
            is(Route::Tx) && seen.iter().any(|run| !committed.contains(run)),
            "an answer was rolled back",
        ),
        (is(Route::Refuse) && runs.len() > 1, "a handler that refuses after a crash ran twice"),
        (is(Route::Retry) && unexcused > 1, "a handler ran again without a listed fault"),
        (
            // Whoever ran second took the key over, so the first may no longer write to it.
            is(Route::Retry) && runs.len() > 1 && replays.iter().any(|run| !run.is_retry),
            "a late owner replaced its successor's record",
        ),
    ]
    .into_iter()
    .filter_map(|(broken, promise)| broken.then_some(promise))
}

/// Each run, with the faults that came near it, in seconds from its start.
fn story(runs: &[Run], injected: &[Injected]) -> String {
    let mut story = String::new();
    for run in runs {
        story += &format!("\n{run:?}");
        for Injected { fault, server, during } in injected {
            let [from, to] = [during.start, during.end]
                .map(|time| time.as_secs_f64() - run.started.as_secs_f64());
            if server.is_none_or(|port| port == run.server) && from < 3.0 && to > -3.0 {
                story += &format!("\n    {fault:?} from {from:.2} to {to:.2}");
            }
        }
    }
    story
}

/// Whether the run's server crashed, or was frozen or cut off for long enough to miss its renewals.
///
/// That takes two thirds of a lease. `injected` is in the order that the faults began.
fn may_lose_its_key(operation: &Operation, run: &Run, injected: &[Injected]) -> bool {
    // A freeze can fall between the claim and the ledger's line.
    let (from, mut to) = (run.started - LEASE / 10, run.started + operation.work + LEASE / 2);
    let mut silence = Duration::ZERO;
    for Injected { fault, server, during } in injected {
        if server.is_none_or(|port| port == run.server) && during.start < to && from < during.end {
            match fault {
                Fault::Kill if during.end > run.started => return true,
                Fault::Kill | Fault::SlowLink | Fault::LoseReplyToWrite => {}
                _ => {
                    silence += during.end - during.start;
                    // The response cannot be stored meanwhile, so what follows at once counts too.
                    to = to.max(during.end + RECONNECTING);
                }
            }
        }
    }
    silence + RECONNECTING >= LEASE * 2 / 3
}

impl Report {
    fn count(&mut self, what: String, more: impl Into<u64>) {
        *self.counts.entry(what).or_default() += more.into();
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
