//! Attends to an entry that is due: recovers, undoes, parks, or tidies up.
//!
//! Recovery takes a key as a retry would, so only one instance gets it, and an earlier owner is
//! fenced in the same way.

use std::{sync::Arc, time::Duration};

use tracing::Instrument;

use super::{
    exit::{Exit, hold_and_leave, within_detached_timeout},
    index::EntryKey,
    method,
    schedule::Duty,
    session::{Session, lacks_secret},
    slot::{CrashInjector, Stop},
    snapshot::{Loaded, Snapshot},
    takeover::take_over,
    tidy::tidy_up,
};
use crate::{
    engine::{
        Engine, Task,
        calls::Calls,
        claim::{self, Vacant},
        policy::Policy,
    },
    identity::{Caller, Fingerprint, RecordId},
    record::{
        Vacancy,
        listing::{FirstListing, Listing},
        status::{Phase, Status},
    },
    refusal::Refusal,
    store::{Priority, Source},
    telemetry::{self, Observer},
};

fn background(engine: &Engine) -> Calls<'_> {
    engine.calls(Priority::Recovery, Caller::NOBODY)
}

/// How long an entry waits after its key could not be read.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

/// An error has been logged.
pub(super) async fn attend(
    engine: &Arc<Engine>,
    Listing { id, due, status: listed }: Listing,
) -> Result<(), Refusal> {
    let (calls, entry) = (background(engine), engine.entry_of(&listed));
    // A standby may not have the operation yet, and nothing would list it again.
    let Ok(found) = calls.load(id, Source::Primary).await else {
        // It goes to the back of its list, or the keys of a dead shard would take every turn.
        return calls.list(id, &listed, due, FAILURE_PAUSE).await;
    };
    let own = found
        .as_ref()
        .and_then(|found| found.snapshot(engine))
        .filter(|it| it.status.log == listed.log);
    let (found, seen) = match (found, own) {
        (Some(found), Some(own)) => (found, own),
        (found, _) => return tidy_up(calls, id, &listed, found).await,
    };
    let Snapshot { status, age, .. } = seen.clone();
    if engine.entry_of(&status) != entry {
        calls.list(id, &status, age, Duration::ZERO).await?;
        return calls.unlist(entry).await;
    }
    if let Some(lease_left) = found.lease_left() {
        return postpone(calls, &seen, lease_left).await;
    }
    let abilities = engine.setup.abilities(&status.route);
    let (duty, at) = abilities.next(&status, age);
    if at <= age {
        return perform(engine, found, &status, duty, None).await;
    }
    let needs_saga = status.is_saga() || status.is_recovering || status.phase != Phase::Forward;
    if needs_saga && !abilities.has_saga && status.parked.is_none() {
        engine.watch.route(&status.route).warn_of_no_saga();
    }
    if abilities.leaves_to_others(&status, age.saturating_sub(due)) {
        engine.watch.route(&status.route).wake_in(at - age);
        return Ok(());
    }
    postpone(calls, &seen, abilities.due_in(&status, age)).await
}

/// Makes the entry due after `delay`. An owner may have left since the key was `seen`, and this write
/// may have replaced the earlier time that it has set. So the key is read again afterwards.
async fn postpone(calls: Calls<'_>, seen: &Snapshot, delay: Duration) -> Result<(), Refusal> {
    calls.list(seen.id, &seen.status, seen.age, delay).await?;
    let now = calls.load(seen.id, Source::Primary).await?.and_then(|it| it.snapshot(calls.engine));
    match now.filter(|now| now.version() != seen.version()) {
        Some(now) => calls.list(now.id, &now.status, now.age, Duration::ZERO).await,
        None => Ok(()),
    }
}

/// Takes the key, and gives `turn` a session that has yet to take the log over.
pub(super) async fn as_owner<T, F: Future<Output = (Exit, T)>>(
    engine: &Arc<Engine>,
    (task, vacant): (Task, Vacant),
    route: &str,
    priority: Priority,
    injector: Option<CrashInjector>,
    turn: impl FnOnce(Arc<Session>) -> F,
) -> Result<T, Refusal> {
    let observer = Observer::new(|| route.split_once(' ').map_or("", |(_, name)| name));
    observer.identified(task.id());
    let own = async {
        let owner = claim::take_over(engine, &task, vacant, priority).await?;
        let session = Session::new(&owner.lease, route.into(), priority, injector);
        let holding = hold_and_leave(owner, &session, Box::pin(turn(Arc::clone(&session))));
        match within_detached_timeout(&session, holding).await {
            Some((value, true)) => Ok(value),
            _ => Err(Refusal::StoreUnavailable),
        }
    };
    own.instrument(observer.span()).await
}

async fn perform(
    engine: &Arc<Engine>,
    found: Loaded,
    status: &Status,
    duty: Duty,
    injector: Option<CrashInjector>,
) -> Result<(), Refusal> {
    let Some(takeover) = found.for_takeover(status.policy(), !status.options.key_recurs) else {
        return Ok(());
    };
    let turn = |session: Arc<Session>| async move {
        // Each caller would hold copies of this future, which fill the stack of a debug build.
        (session.exit_of(Box::pin(carry_out(&session, duty)).await), ())
    };
    as_owner(engine, takeover, &status.route, Priority::Recovery, injector, turn).await
}

async fn carry_out(session: &Arc<Session>, duty: Duty) -> Result<Exit, Stop> {
    if duty == Duty::Try {
        // It counts even if the log cannot be taken over, so that the next try backs off.
        session.change(|status| status.tries = status.tries.saturating_add(1));
    }
    let taken_over = take_over(session, false).await;
    // A log that cannot be read is one more reason to call a person, and these run no step.
    if !matches!(duty, Duty::StartUndo | Duty::Park | Duty::Alert | Duty::Drop) {
        taken_over?;
    }
    // Nothing has happened, so the key is left for the client's retry.
    let Some(status) = session.status().filter(|_| session.has_begun()) else {
        return Ok(Exit::RELEASE);
    };
    match duty {
        Duty::Try => method::try_alone(session).await,
        Duty::StartUndo | Duty::Park => Err(Stop::OutOfTime),
        Duty::Alert => Ok(alert(session, status).await?),
        // Every release does that, if it is needed.
        Duty::Extend => Ok(Exit::RELEASE),
        Duty::Drop => {
            telemetry::dropped(session.id(), &status.route);
            Ok(Exit::Drop)
        }
    }
}

async fn alert(session: &Session, status: Status) -> Result<Exit, Refusal> {
    let (engine, age) = (session.engine(), session.lease.age());
    session.save().await?;
    let snapshot = Snapshot::new(engine, session.id(), status, age, Some(Vacancy::Released));
    let alert = engine.setup.on_parked.as_ref().ok_or(Refusal::Misconfigured)?;
    let alerting = alert(&snapshot, &*session.log.lock().await);
    if alerting.await {
        session
            .change(|status| status.parked.iter_mut().for_each(|parked| parked.is_alerted = true));
    }
    Ok(Exit::RELEASE)
}

/// Brings an operation that format 1 has listed into format 2, once it has no owner.
pub(super) async fn adopt(engine: &Arc<Engine>, listing: FirstListing) -> Result<(), Refusal> {
    let FirstListing { id, generation, derived, .. } = listing;
    let calls = background(engine);
    let found = calls.load(id, Source::Primary).await?;
    if let Some(Snapshot { status, age, .. }) =
        found.as_ref().and_then(|found| found.snapshot(engine))
    {
        // The owner that adopted it may have died before it could list it.
        calls.list(id, &status, age, Duration::ZERO).await?;
    } else if let Some(found) =
        found.filter(|found| found.inherited_generation() == Some(generation))
    {
        let plain = engine.secrets.unmask(id, listing.fingerprint);
        let plain = plain.ok_or_else(|| lacks_secret(id))?;
        let deadline = engine.setup.default_deadline;
        let policy = Policy { ttl: listing.ttl, lease: listing.lease, deadline, ..Policy::DEFAULT };
        let Some((task, vacant)) = found.for_takeover(policy, derived) else { return Ok(()) };
        let exit = if vacant.vacancy == Vacancy::Crashed { Exit::Crash } else { Exit::RELEASE };
        let turn = |session: Arc<Session>| async move {
            let adopt = async {
                take_over(&session, false).await?;
                session.save().await
            };
            (exit, adopt.await)
        };
        let task = Task { plain_fingerprint: Fingerprint(plain), ..task };
        as_owner(engine, (task, vacant), &listing.route, Priority::Recovery, None, turn).await??;
    }
    calls.unlist(EntryKey { list: FirstListing::list(&engine.namespace), key: listing.key }).await
}

/// Runs what follows a response at once, so that a test can crash it and then see its end.
pub(super) async fn finish_under_test(
    engine: &Arc<Engine>,
    id: RecordId,
    injector: &CrashInjector,
) {
    // `run` may end in an undo, and either may be crashed once.
    for _ in 0..4 {
        let Ok(Some(found)) = background(engine).load(id, Source::Primary).await else { return };
        let Some(status) = found.record.progress.status().filter(|it| it.parked.is_none()).cloned()
        else {
            return;
        };
        let duty = match status.phase {
            Phase::Forward if injector.is_for_good => Duty::StartUndo,
            Phase::Forward => return,
            Phase::Undoing | Phase::Continuing => Duty::Try,
        };
        let _ = perform(engine, found, &status, duty, Some(injector.clone())).await;
    }
}
