//! Runs several real engines on paused time against one faulty store, and checks the guarantees.
//!
//! A seed gives a [`Plan`]: the settings, the clients, and when machines freeze, die or lose the
//! store. [`world`] plays it out, [`link`] decides the fate of each call on its way to the
//! [`database`], and [`checks`] judges the [`History`] that results. The checks excuse a second
//! run only by the faults that were injected, and never by what the engine believed.
//!
//! A failure prints its seed and history. `IDEM_SEEDS=7..8` repeats that schedule exactly, and a
//! wider range makes a longer run.

mod bank;
mod checks;
mod customer;
mod database;
mod handler;
mod history;
mod inspection;
mod ledger;
mod link;
mod observer;
mod operator;
mod payment;
mod plan;
mod provider;
mod sabotage;
mod sagas;
mod situations;
mod table;
mod world;

use std::{
    cell::Cell,
    collections::BTreeSet,
    ops::Range,
    panic,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;

use self::{
    checks::{Promise, Violation},
    history::History,
    plan::Plan,
    sabotage::Sabotage,
};

/// Milliseconds since a schedule began, or a span of them.
type Time = u64;

const SEEDS: Range<u64> = 0..12_000;

thread_local!(static PANICKED: Cell<bool> = const { Cell::new(false) });

fn play(seed: u64, sabotage: Option<Sabotage>) -> (Plan, History) {
    // tokio swallows the panic of a background task. A handler's own panics bypass this hook.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICKED.set(true);
            print(panic);
        }));
    });
    let plan = Plan::new(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let history = runtime.block_on(world::play(plan.clone(), sabotage));
    assert!(!PANICKED.take(), "a task panicked with IDEM_SEEDS={seed}..{}", seed + 1);
    (plan, history)
}

/// Plays the seeds on every core, until `visit` has a finding.
fn search<T: Send>(seeds: Range<u64>, visit: impl Fn(u64) -> Option<T> + Sync) -> Option<T> {
    let (next, found) = (AtomicU64::new(seeds.start), Mutex::new(None));
    let take = || Some(next.fetch_add(1, Relaxed)).filter(|seed| *seed < seeds.end);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                if let Some(finding) = std::iter::from_fn(take).find_map(&visit) {
                    next.store(seeds.end, Relaxed);
                    found.lock().get_or_insert(finding);
                }
            });
        }
    });
    found.into_inner()
}

#[test]
fn every_schedule_keeps_the_guarantees() {
    let chosen = std::env::var("IDEM_SEEDS").ok().map(|range| {
        let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
        range.split_once("..").and_then(parse).expect("IDEM_SEEDS is a range, such as 0..100000")
    });
    let met = Mutex::new(BTreeSet::new());
    let failure = search(chosen.clone().unwrap_or(SEEDS), |seed| {
        let (plan, history) = play(seed, None);
        met.lock().extend(history.situations());
        let Violation { promise, key, detail } = checks::check(&plan, &history).pop()?;
        let (story, next) = (history.story(key), seed + 1);
        Some(format!("{plan}\n{story}\nIDEM_SEEDS={seed}..{next} broke {promise:?}: {detail}"))
    });
    if let Some(failure) = failure {
        panic!("{failure}");
    }
    // Schedules that never reach a situation would pass its checks for nothing.
    if chosen.is_none() {
        assert_eq!(met.into_inner(), situations::ALL.iter().copied().collect());
    }
}

#[test]
fn a_schedule_repeats_exactly_from_its_seed() {
    let history = |seed| play(seed, None).1;
    let differs = search(0..100, |seed| (history(seed) != history(seed)).then_some(seed));
    assert_eq!(differs, None);
    assert_ne!(history(0), history(1));
}

fn assert_caught(sabotage: Sabotage, promise: Promise) {
    let caught = search(SEEDS, |seed| {
        let (plan, history) = play(seed, Some(sabotage));
        checks::check(&plan, &history).iter().any(|broken| broken.promise == promise).then_some(())
    });
    assert!(caught.is_some(), "no schedule showed that {sabotage:?} breaks {promise:?}");
}

#[test]
fn it_catches_a_missing_owner_check() {
    assert_caught(Sabotage::IgnoresOwners, Promise::ReplaysAgree);
}

#[test]
fn it_catches_a_lease_that_is_not_renewed() {
    assert_caught(Sabotage::IgnoresRenewals, Promise::RunsOnce);
    assert_caught(Sabotage::RenewsNothing, Promise::HeedsItsFailures);
}

#[test]
fn it_catches_a_slow_claim_that_starts_on_a_spent_lease() {
    assert_caught(Sabotage::ConfirmsLostLeases, Promise::RunsOnce);
}

#[test]
fn it_catches_a_late_owner_of_steps_that_goes_on_unchecked() {
    assert_caught(Sabotage::ConfirmsLostOperations, Promise::LateOwnersAreFenced);
    assert_caught(Sabotage::IgnoresAbsence, Promise::LateOwnersAreFenced);
}

#[test]
fn it_catches_a_claim_that_is_not_withdrawn() {
    assert_caught(Sabotage::NeverRemoves, Promise::RefusalsHaveACause);
}

#[test]
fn it_catches_a_commit_that_leaves_out_its_record() {
    assert_caught(Sabotage::CommitsNoRecord, Promise::CommitsOnce);
    assert_caught(Sabotage::CommitsNoRecord, Promise::StepsRunOnce);
}

#[test]
fn it_catches_an_operation_that_is_never_recovered() {
    assert_caught(Sabotage::HasNothingDue, Promise::NothingIsStranded);
    assert_caught(Sabotage::ClaimsForGood, Promise::NothingIsStranded);
}

#[test]
fn it_catches_a_charge_that_is_sent_after_the_provider_has_forgotten_its_key() {
    assert_caught(Sabotage::IgnoresDeadlines, Promise::KeepsItsDeadline);
    assert_caught(Sabotage::IgnoresDeadlines, Promise::BooksBalance);
}

#[test]
fn it_catches_a_decision_to_undo_that_is_not_recorded() {
    assert_caught(Sabotage::IgnoresReleases, Promise::TakesOneBranch);
}

#[test]
fn it_catches_an_operation_that_ends_on_a_step_without_a_value() {
    assert_caught(Sabotage::HidesErrors, Promise::EndsOnValues);
}

#[test]
fn it_catches_a_try_that_does_not_retrace_the_last_one() {
    assert_caught(Sabotage::ExcusesUnreadSteps, Promise::Retraces);
}

#[test]
fn it_catches_an_undo_that_does_not_wait_for_a_charge_on_its_way() {
    assert_caught(Sabotage::NeverSettles, Promise::WaitsToSettle);
    assert_caught(Sabotage::NeverSettles, Promise::BooksBalance);
}

#[test]
fn it_catches_a_method_that_gets_less_than_its_deadline() {
    assert_caught(Sabotage::HalvesDeadlines, Promise::HasItsWholeDeadline);
}

#[test]
fn it_catches_a_success_that_is_replayed_after_its_undo() {
    assert_caught(Sabotage::DropsCancelsDuringTries, Promise::UndoneIsNoSuccess);
}

#[test]
fn it_catches_an_operation_that_is_begun_twice() {
    assert_caught(Sabotage::BeginsOverAnything, Promise::StepsRunOnce);
}

#[test]
fn it_catches_a_checkpoint_that_is_confirmed_and_not_stored() {
    assert_caught(Sabotage::ConfirmsLostAppends, Promise::LateOwnersAreFenced);
}

#[test]
fn it_catches_a_save_that_overwrites_another() {
    assert_caught(Sabotage::SavesOverAnyVersion, Promise::LateOwnersAreFenced);
}

#[test]
fn it_catches_a_takeover_without_a_fence() {
    assert_caught(Sabotage::IgnoresFences, Promise::StepsRunOnce);
}

#[test]
fn it_catches_a_finish_that_does_only_a_part() {
    assert_caught(Sabotage::FinishesWithoutItsRecord, Promise::NothingIsStranded);
    assert_caught(Sabotage::FinishesWithItsValues, Promise::CapsHold);
}

#[test]
fn it_catches_a_load_that_misses_a_checkpoint() {
    assert_caught(Sabotage::LoadsTooLittle, Promise::StepsRunOnce);
}

#[test]
fn it_catches_a_parked_operation_that_nobody_finds() {
    assert_caught(Sabotage::FindsNothing, Promise::NothingIsStranded);
}

#[test]
fn it_catches_two_payments_for_one_subject() {
    assert_caught(Sabotage::SharesSubjects, Promise::OneHoldsASubject);
}

#[test]
fn it_catches_a_wait_that_ends_without_a_no_at_its_limit() {
    assert_caught(Sabotage::TakesFailuresForNo, Promise::OnlyANoEndsAWait);
    assert_caught(Sabotage::HalvesWaits, Promise::OnlyANoEndsAWait);
}

#[test]
fn it_catches_a_wake_that_is_lost_during_a_check() {
    assert_caught(Sabotage::DropsWakesDuringTries, Promise::WakesAreHeard);
}

#[test]
fn it_catches_a_payment_that_goes_on_after_its_cancel() {
    assert_caught(Sabotage::DropsCancelsDuringTries, Promise::CancelsAreObeyed);
}

#[test]
fn it_catches_a_cancel_that_undoes_a_finished_saga() {
    assert_caught(Sabotage::CancelsAsAnOperator, Promise::FinishedStaysFinished);
}
