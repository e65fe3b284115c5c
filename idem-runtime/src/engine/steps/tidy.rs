//! Attends to an entry whose key does not name its log. Either the operation is over, or its first
//! owner has yet to write its status, or the store has lost that.

use std::{sync::Arc, time::Duration};

use super::{log::Log, session::unix_millis, snapshot::Loaded};
use crate::{
    engine::calls::{Calls, refusal},
    identity::{Caller, Fingerprint, Identity, RecordId},
    record::{
        self, Progress, State, Token, Vacancy, Writer,
        ending::Cause,
        status::{FailedTry, Status},
    },
    refusal::Refusal,
    store::{Condition, Put, Source, Write},
    telemetry,
};

/// A key that is written anew lives at least this long. Recovery extends it.
const RESTORED_FOR: Duration = Duration::from_hours(30 * 24);

pub(super) async fn tidy_up(
    calls: Calls<'_>,
    id: RecordId,
    listed: &Status,
    found: Option<Loaded>,
) -> Result<(), Refusal> {
    let engine = calls.engine;
    let is_unbegun = |found: &&Loaded| matches!(found.record.progress, Progress::Unbegun { .. });
    let unbegun = found.as_ref().filter(is_unbegun);
    if let Some(lease_left) = unbegun.and_then(Loaded::lease_left) {
        return calls.list(id, listed, Duration::ZERO, lease_left).await;
    }
    let mut log = Log::new(id, listed.log);
    log.read(calls, Source::Primary).await?.map_err(|why| telemetry::unavailable(id, why))?;
    if log.has_values() && !log.is_spent() && (found.is_none() || unbegun.is_some()) {
        return restore(calls, id, listed, found.as_ref()).await;
    }
    let write = async |put: Put<'_>| calls.write(put).await.map_err(|error| refusal(id, error));
    // The first owner's write of its status must not land once the entry has gone.
    if let Some(found) = unbegun
        && let State::Running { owner, .. } = found.record.state
    {
        let writer = writer(calls, id, found.record.caller, found.record.fingerprint);
        let crashed = writer.vacant(Vacancy::Crashed, owner, &found.record.progress);
        let put =
            Put::new(id, &crashed, found.remaining).condition(Condition::Prefix(&found.bytes));
        if write(put).await? != Write::Done {
            return Ok(());
        }
    }
    // The store may have failed to make the answer durable, and losing it would leave the operation
    // unfinished, without its steps.
    if let Some(found) = found.as_ref().filter(|found| record::is_finished(&found.bytes)) {
        let answer = Arc::from(&*found.bytes);
        let put = Put::new(id, &answer, found.remaining).condition(Condition::Prefix(&answer));
        if write(put).await? != Write::Done {
            return Ok(());
        }
    }
    // Had it ended, its answer would still be there.
    let has_no_end = listed.parked.is_some() || age_of(listed) < listed.options.ttl;
    if found.is_none() && has_no_end && !log.is_spent() {
        let route = &listed.route;
        tracing::error!(%id, route, "the store has lost an unfinished operation, with any steps that it had");
    }
    let key_left = found.map(|found| found.remaining.min(listed.options.ttl));
    calls.clean_up(id, listed, &log, key_left, &[engine.entry_of(listed)]).await
}

/// Writes the key anew from its entry, and parks it. That copy of the status may be out of date, and
/// the operation may even have ended, so nothing goes on by itself.
async fn restore(
    calls: Calls<'_>,
    id: RecordId,
    listed: &Status,
    found: Option<&Loaded>,
) -> Result<(), Refusal> {
    let (mut status, age) = (listed.clone(), age_of(listed));
    let message = "The store has this operation's steps, but not its key. It has lost that, or the \
                   operation has ended and its answer has expired.";
    status.failure =
        Some(FailedTry { step: None, status: None, at: age, message: Some(message.into()) });
    status.park(Cause::LostKey, age);
    if listed.parked.is_none() {
        status.entry = rand::random();
    }
    (status.touched, status.span) = (age, status.span.max(age + RESTORED_FOR));
    (status.doubt.is_unnamed, status.doubt.at) = (true, age);
    status.changes += 1;
    let (caller, fingerprint) =
        status.request.map_or((Caller::NOBODY, Fingerprint::NONE), |it| it.parts());
    let progress = Progress::Begun(Box::new(status.clone()));
    let parked = writer(calls, id, caller, fingerprint).vacant(
        Vacancy::Released,
        Token::random(),
        &progress,
    );
    let condition = found.map_or(Condition::Absent, |found| Condition::Prefix(&found.bytes));
    let put = Put::new(id, &parked, status.span - age).condition(condition);
    if calls.write(put).await.map_err(|error| refusal(id, error))? == Write::Done {
        telemetry::parked(id, &status.route, "the store has lost its key");
    }
    // The entry is still due, and the next look moves it to the list that the key now names.
    calls.engine.watch.route(&status.route).wake_in(Duration::ZERO);
    Ok(())
}

/// Without its key, only the wall clock gives an operation's age.
fn age_of(listed: &Status) -> Duration {
    Duration::from_millis(unix_millis().saturating_sub(listed.began_at)).max(listed.touched)
}

fn writer(calls: Calls<'_>, id: RecordId, caller: Caller, fingerprint: Fingerprint) -> Writer<'_> {
    let identity = Identity::keyless(id, caller);
    Writer { codec: &calls.engine.codec, identity, fingerprint, limit: 0, ended: None }
}
