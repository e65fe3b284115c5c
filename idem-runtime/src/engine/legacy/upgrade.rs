//! Moves unfinished operations into today's format.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{
    entries::{self, FirstEntry},
    link::first_link,
    log::LinkedLog,
    status::{OldStatus, Stored, note_first_call},
};
use crate::{
    engine::{
        Mode, Task, attempt,
        calls::{Calls, refusal},
        key::LiveKey,
        operations::{
            hold::Hold,
            log::Log,
            state::{Beginning, InStore, OperationState, load_unopened},
            unix_millis,
            write::Change,
        },
        policy::{LONGEST, Policy},
    },
    identity::{Fingerprint, Identity, RecordId},
    record::{
        Generation, Progress, State, Unreadable, Vacancy,
        checkpoint::Entry,
        ending::Cause,
        status::{FailedTry, LastOwner, Phase, Status},
    },
    refusal::Refusal,
    store::{
        Source, StoreError,
        operations::{Changed, OperationId, Which},
    },
    telemetry,
};

/// How many operations are moved at once.
const AT_ONCE: usize = 16;
/// A fence of format 1 must last as long as the unfinished key may, whatever its `ttl` is.
const FIRST_FENCE_TIME: Duration = Duration::from_hours(48);

/// Moves the operation under `key`, if that is of format 2. If an earlier release holds it, this gives
/// a copy that cannot be written.
pub(crate) async fn upgrade(
    calls: Calls<'_>,
    key: RecordId,
) -> Result<Option<OperationState>, Refusal> {
    let Some(found) = LiveKey::read(calls, key, Source::Primary).await? else { return Ok(None) };
    let Some(old) = status_of(&found)? else { return Ok(None) };
    let (age, number) = (old.span.saturating_sub(found.remaining), next_number(calls, key).await?);
    let mut links = LinkedLog::read(calls, key, old.log, Source::Primary).await?;
    if !found.is_leased() && !links.is_spent() {
        links.fence(calls, found.remaining).await?;
    }
    if links.is_spent() {
        // It may have ended, or been moved, since its key was read.
        let now = LiveKey::read(calls, key, Source::Primary).await?;
        let cause = "the operation has ended, and the store has lost its answer";
        return match now.is_some_and(|now| now.bytes == found.bytes) {
            true => Err(telemetry::unavailable(key, cause)),
            false => Ok(None),
        };
    }
    let (entries, crashed_at) =
        (entries_of(&old, &links), age.min(old.touched + old.options.lease));
    let log = log_of(&entries);
    let mut status = old.upgraded(&calls.engine.setup, age, &log);
    status.origin.caller = u64::from_be_bytes(found.record.caller.0);
    status.origin.fingerprint = u128::from_be_bytes(found.record.fingerprint.0);
    let mut state = unstored(OperationId { key, number }, status, Some(found.bytes.clone()), age);
    match found.vacancy() {
        None => return Ok(Some(as_held(state, log))),
        Some(Vacancy::Crashed) => note_crash(&mut state.status, crashed_at, age, &log),
        Some(_) => {}
    }
    store(calls, state, entries, &links).await.map(|()| None)
}

/// Moves every operation that has an entry and no owner. Says whether an earlier release has had any.
pub(crate) async fn upgrade_all(calls: Calls<'_>) -> Result<bool, StoreError> {
    let engine = calls.engine;
    let routes = entries::routes(calls).await?;
    engine.legacy.note(!routes.is_empty());
    let lists: Vec<_> =
        routes.iter().flat_map(|route| entries::lists(&engine.namespace, route)).collect();
    for list in lists {
        let follow = |entry| async move {
            let Some((key, listed)) = entries::open(&engine.codec, entry) else {
                return tracing::error!(
                    "an unfinished operation of an earlier release cannot be read here: if it was \
                     sealed with an earlier key, add that with `Keyring::also_open`"
                );
            };
            let entry = listed.entry;
            if let Ok(true) = Box::pin(follow_entry(calls, key, listed)).await {
                unlist(calls, list, entry).await;
            }
        };
        stream::iter(calls.scan_all(list).await?).for_each_concurrent(AT_ONCE, follow).await;
    }
    let list = FirstEntry::list(&engine.namespace);
    let first: Vec<_> =
        calls.scan_all(list).await?.into_iter().filter_map(FirstEntry::decode).collect();
    let has_any = !routes.is_empty() || !first.is_empty();
    let follow = |entry: FirstEntry| async move {
        if let Ok(true) = Box::pin(follow_first_entry(calls, &entry)).await {
            unlist(calls, list, entry.key).await;
        }
    };
    stream::iter(first).for_each_concurrent(AT_ONCE, follow).await;
    Ok(has_any)
}

/// Copies of the operations that earlier releases hold, which cannot be moved yet.
pub(crate) async fn held(calls: Calls<'_>) -> Result<Vec<OperationState>, Refusal> {
    let (engine, mut held) = (calls.engine, Vec::new());
    let scan = |list| async move { calls.scan_all(list).await.map_err(|it| refusal("index", it)) };
    let mut keys = BTreeSet::new();
    for route in entries::routes(calls).await.map_err(|error| refusal("index", error))? {
        for list in entries::lists(&engine.namespace, &route) {
            let listed = scan(list).await?.into_iter();
            keys.extend(listed.filter_map(|it| Some(entries::open(&engine.codec, it)?.0)));
        }
    }
    // One that cannot be read has been logged, and must not hide the others.
    for key in keys {
        held.extend(upgrade(calls, key).await.ok().flatten());
    }
    for entry in scan(FirstEntry::list(&engine.namespace)).await? {
        if let Some(entry) = FirstEntry::decode(entry) {
            held.extend(held_first(calls, &entry).await.ok().flatten());
        }
    }
    Ok(held)
}

async fn held_first(
    calls: Calls<'_>,
    entry: &FirstEntry,
) -> Result<Option<OperationState>, Refusal> {
    let Some(found) = key_of(calls, entry).await?.filter(LiveKey::is_leased) else {
        return Ok(None);
    };
    let (mut state, _) = first_state(calls, entry, found).await?;
    let first = first_link(entry.id, entry.generation);
    let links = LinkedLog::read(calls, entry.id, first, Source::Primary).await?;
    Ok(take_in_first(&mut state, &links, None).map(|entries| as_held(state, log_of(&entries))))
}

fn as_held(mut state: OperationState, log: Log) -> OperationState {
    state.status.owner = LastOwner::Holding(0);
    // Its owner counts no revisions, so an operator who has seen this copy must look again once it is moved.
    state.status.revision.decisions = u32::MAX;
    OperationState { log, ..state }
}

/// An entry that this fails to remove is met again by the next look.
async fn unlist(calls: Calls<'_>, list: u64, key: u64) {
    if let Some(index) = calls.engine.store.index() {
        let _ = calls.send("index", || index.delete(list, key)).await;
    }
}

/// Acts on an entry of format 2, and says whether that is no longer needed.
async fn follow_entry(calls: Calls<'_>, key: RecordId, listed: OldStatus) -> Result<bool, Refusal> {
    let mut found = LiveKey::read(calls, key, Source::Primary).await?;
    let is_named = |found: &Option<LiveKey>| {
        let status = found.as_ref().map(status_of).transpose()?.flatten();
        Ok::<_, Refusal>(status.is_some_and(|status| status.log == listed.log))
    };
    if is_named(&found)? && !found.as_ref().is_some_and(LiveKey::is_leased) {
        upgrade(calls, key).await?;
        found = LiveKey::read(calls, key, Source::Primary).await?;
    }
    // The first owner writes the entry beside its status, and may have yet to write that.
    let record = found.as_ref().map(|found| &found.record);
    let is_unbegun = record.is_none_or(|it| matches!(it.progress, Progress::Unbegun { .. }));
    if is_named(&found)?
        || is_unbegun && record.is_some_and(|it| matches!(it.state, State::Running { .. }))
    {
        return Ok(false);
    }
    let links = LinkedLog::read(calls, key, listed.log, Source::Primary).await?;
    links.check_readable()?;
    let age = Duration::from_millis(unix_millis().saturating_sub(listed.began_at));
    let age = age.clamp(listed.touched.min(LONGEST), LONGEST);
    if is_unbegun && !is_moved(calls, key, &listed).await? {
        if links.is_live() {
            restore(calls, key, listed, found.map(|found| found.bytes), age, links).await?;
            return Ok(false);
        }
        // Had it ended, its answer would still be there.
        if found.is_none()
            && !links.is_spent()
            && (listed.parked.is_some() || age < listed.options.ttl)
        {
            tracing::error!(id = %key, route = listed.route, "the store has lost an unfinished operation, with any steps that it had");
        }
    }
    let key_left = found.map_or(Duration::ZERO, |found| found.remaining.min(listed.options.ttl));
    links.spend(calls, key_left + 2 * listed.options.lease, true).await.map(|()| true)
}

/// Whether the key's latest operation is the one that `old` describes.
async fn is_moved(calls: Calls<'_>, key: RecordId, old: &OldStatus) -> Result<bool, Refusal> {
    let latest = OperationState::load(calls, Which::Key(key), Source::Primary).await?;
    Ok(latest.is_some_and(|latest| latest.status.origin.began_at == old.began_at))
}

/// Parks an operation whose key the store has lost. The copy of its status may be out of date, and it may
/// even have ended, so nothing goes on by itself.
async fn restore(
    calls: Calls<'_>,
    key: RecordId,
    listed: OldStatus,
    replaces: Option<Bytes>,
    age: Duration,
    mut links: LinkedLog,
) -> Result<(), Refusal> {
    let id = OperationId { key, number: next_number(calls, key).await? };
    links.fence(calls, listed.span).await?;
    let entries = entries_of(&listed, &links);
    let mut status = listed.upgraded(&calls.engine.setup, age, &log_of(&entries));
    let message = "The store has this operation's steps, but not its key. It has lost that, or the \
                   operation has ended and its answer has expired.";
    status.failure =
        Some(FailedTry { step: None, status: None, at: age, message: Some(message.into()) });
    status.in_phase.doubt.note_crash(age);
    status.options.has_on_parked |= calls.engine.setup.on_parked.is_some();
    status.park(Cause::LostKey, age);
    telemetry::parked(key, &status.route, "the store has lost its key");
    store(calls, unstored(id, status, replaces, age), entries, &links).await
}

/// Acts on an entry of format 1, and says whether that is no longer needed.
async fn follow_first_entry(calls: Calls<'_>, entry: &FirstEntry) -> Result<bool, Refusal> {
    let Some(found) = key_of(calls, entry).await? else { return Ok(true) };
    let Some(vacancy) = found.vacancy() else { return Ok(false) };
    let (mut state, task) = first_state(calls, entry, found).await?;
    let links = fence_first(calls, &task, entry.generation).await?;
    let Some(entries) = take_in_first(&mut state, &links, Some(vacancy)) else { return Ok(true) };
    // The next look finds the key changed, and removes the entry.
    store(calls, state, entries, &links).await.map(|()| false)
}

/// The key of an entry of format 1, if that still has the entry's operation.
async fn key_of(calls: Calls<'_>, entry: &FirstEntry) -> Result<Option<LiveKey>, Refusal> {
    let found = LiveKey::read(calls, entry.id, Source::Primary).await?;
    Ok(found.filter(|found| inherited_generation(found) == Some(entry.generation)))
}

/// That operation without its steps, and what stands in for its request.
async fn first_state(
    calls: Calls<'_>,
    entry: &FirstEntry,
    found: LiveKey,
) -> Result<(OperationState, Task), Refusal> {
    let (engine, key) = (calls.engine, entry.id);
    let secret = "the operation needs a `fingerprint_secret` that is not known here";
    let plain = engine.secrets.unmask(key, entry.fingerprint);
    let (ttl, lease, deadline) = (entry.ttl, entry.lease, engine.setup.default_deadline);
    let task = Task {
        identity: Identity::keyless(key, found.record.caller),
        fingerprint: found.record.fingerprint,
        plain_fingerprint: Fingerprint(plain.ok_or_else(|| telemetry::unavailable(key, secret))?),
        policy: Policy { ttl, lease, deadline, ..Policy::DEFAULT },
        derived: entry.derived,
        mode: Mode::Steps,
    };
    let mut state = OperationState::new(engine, &task, &entry.route, Some(found.bytes));
    state.id.number = next_number(calls, key).await?;
    let origin = &mut state.status.origin;
    (origin.generation, origin.is_inherited) = (entry.generation, true);
    origin.seed = Some(engine.secrets.mask(key, attempt::inherited_seed(&task, entry.generation)));
    Ok((state, task))
}

/// Gives a new operation the steps of format 1 that its key has inherited, if there are any. Its first
/// write is to store these entries.
pub(crate) async fn inherit(hold: &Hold) -> Result<Option<Vec<Entry>>, Refusal> {
    let Some(key) = &hold.key else { return Ok(None) };
    let Progress::Unbegun { generation, is_inherited: true } = key.progress else {
        return Ok(None);
    };
    let links = fence_first(hold.calls(), &hold.task, generation).await?;
    Ok(take_in_first(&mut hold.state.lock(), &links, key.took_over))
}

/// Whether an unfinished key has steps of format 1.
pub(crate) async fn has_steps(calls: Calls<'_>, found: &LiveKey) -> Result<bool, Refusal> {
    let Some(generation) = inherited_generation(found) else { return Ok(false) };
    let links = LinkedLog::read(calls, found.id, first_link(found.id, generation), Source::Any);
    Ok(links.await?.began_at().is_some())
}

async fn fence_first(
    calls: Calls<'_>,
    task: &Task,
    generation: Generation,
) -> Result<LinkedLog, Refusal> {
    let first = first_link(task.id(), generation);
    let mut links = LinkedLog::read(calls, task.id(), first, Source::Primary).await?;
    links.fence(calls, task.policy.ttl + FIRST_FENCE_TIME).await?;
    Ok(links)
}

fn take_in_first(
    state: &mut OperationState,
    links: &LinkedLog,
    vacancy: Option<Vacancy>,
) -> Option<Vec<Entry>> {
    let (began_at, status) = (links.began_at()?, &mut state.status);
    // Format 1 has only the wall clock.
    let age = Duration::from_millis(unix_millis().saturating_sub(began_at)).min(LONGEST);
    if let InStore::Nothing(beginning) = &mut state.in_store {
        beginning.age = age;
    }
    status.origin.began_at = began_at;
    let log = links.to_log();
    note_first_call(status, age, &log);
    status.in_phase.tries = links.recoveries();
    // Its recovery function may have taken another way than the handler would.
    status.naming.needs_saga = links.recoveries() > 0;
    status.make_due(age);
    if vacancy == Some(Vacancy::Crashed) {
        note_crash(status, age, age, &log);
    }
    Some(links.entries().collect())
}

fn note_crash(status: &mut Status, at: Duration, now: Duration, log: &Log) {
    let (failure, at) = (status.failure.clone(), at.max(status.in_phase.doubt.ended_at()));
    status.note_crash("The process stopped, or lost its link to the store.", at, log);
    status.make_due(now);
    // An owner that panicked or hung has said so itself.
    status.failure = failure.filter(|it| it.status.is_none()).or(status.failure.take());
}

/// The generation of a key's steps of format 1, if it is unfinished and may have any.
fn inherited_generation(found: &LiveKey) -> Option<Generation> {
    match (&found.record.state, &found.record.progress) {
        (State::Vacant { vacancy: Vacancy::Open, .. }, _) => None,
        (State::Running { owner, .. } | State::Vacant { owner, .. }, Progress::Plain) => {
            Some(owner.generation())
        }
        (_, Progress::Unbegun { generation, is_inherited: true }) => Some(*generation),
        _ => None,
    }
}

fn status_of(found: &LiveKey) -> Result<Option<OldStatus>, Refusal> {
    let Progress::Legacy(json) = &found.record.progress else { return Ok(None) };
    let parsed = Stored::parse(json).map(|(_, status)| Some(status));
    parsed.ok_or_else(|| telemetry::unavailable(found.id, Unreadable::Damaged))
}

/// Only the response that the status names has been given to the client.
fn entries_of(old: &OldStatus, links: &LinkedLog) -> Vec<Entry> {
    let others = links.entries().filter(|entry| !matches!(entry, Entry::Response(_)));
    others.chain(old.response.and_then(|link| links.response(link))).collect()
}

fn log_of(entries: &[Entry]) -> Log {
    entries.iter().cloned().map(Ok).collect()
}

async fn next_number(calls: Calls<'_>, key: RecordId) -> Result<u32, Refusal> {
    let latest = load_unopened(calls, Which::Key(key), Source::Primary).await?;
    Ok(latest.map_or(0, |latest| latest.stored.position.id.number + 1))
}

fn unstored(
    id: OperationId,
    status: Status,
    replaces: Option<Bytes>,
    age: Duration,
) -> OperationState {
    let in_store = InStore::Nothing(Beginning { replaces, subject: None, age });
    OperationState {
        id,
        status,
        log: Log::default(),
        in_store,
        needs_fence: false,
        unstored_response: None,
        age_lag: Duration::ZERO,
    }
}

/// It does nothing if the key has changed since it was read.
async fn store(
    calls: Calls<'_>,
    mut state: OperationState,
    entries: Vec<Entry>,
    links: &LinkedLog,
) -> Result<(), Refusal> {
    state.log = log_of(&entries);
    state.adopt(calls.engine);
    state.log = Log::default();
    let (key, lease) = (state.id.key, state.status.options.lease);
    let written = state.write(calls, Change::to(&state.status).with(entries)).await;
    if written.map_err(|error| refusal(key, error))? == Changed::Done {
        let status = &state.status;
        let needs_saga = status.phase != Phase::Forward || status.naming.needs_saga;
        if needs_saga && status.is_active() && !status.is_saga() {
            calls.engine.scheduler.route(calls.engine, &status.route).warn_of_no_saga();
        }
        let _ = links.spend(calls, 2 * lease, false).await;
    }
    Ok(())
}
