//! What a client's retry does when it finds that its key's operation has begun.

use std::sync::Arc;

use bytes::Bytes;

use super::{hold::Hold, state::OperationState};
use crate::{
    engine::{Engine, Mode, Task, detach, legacy, owner::Owner},
    record::status::{Phase, Standing, Told},
    refusal::Refusal,
    store::{
        Priority, Source,
        operations::{OperationId, Which},
    },
    telemetry,
};

/// The first read may come from a standby, and the others do not.
const SOURCES: [Source; 3] = [Source::Any, Source::Primary, Source::Primary];

pub(crate) enum Rejoined {
    Taken(Owner<Hold>),
    /// The operation goes on after this response.
    Response(Bytes),
    /// The key has another record by now.
    KeyChanged,
}

/// `number` is `None` for an operation that an earlier release has begun.
pub(crate) async fn rejoin(
    engine: &Arc<Engine>,
    task: &Task,
    number: Option<u32>,
) -> Result<Rejoined, Refusal> {
    let (key, calls) = (task.id(), engine.calls(Priority::Begun, task.caller()));
    let Some(number) = number else {
        return match Box::pin(legacy::upgrade(calls, key)).await? {
            None => Ok(Rejoined::KeyChanged),
            Some(held) => decide(task, &held)?.ok_or(Refusal::InProgress),
        };
    };
    for source in SOURCES {
        let loaded = OperationState::load(calls, Which::Id(OperationId { key, number }), source);
        let decided = match loaded.await? {
            Some(state) => decide(task, &state).map(|decided| (decided, state)),
            None if source == Source::Any => continue,
            None => return Err(telemetry::unavailable(key, "it has lost the key's operation")),
        };
        let mut state = match decided {
            Ok((Some(rejoined), _)) => return Ok(rejoined),
            Ok((None, state)) => state,
            // A client acts on this for good, so a standby's word is not enough.
            Err(Refusal::Parked) if source == Source::Any => continue,
            Err(refusal) => return Err(refusal),
        };
        state.adopt(engine);
        // A request has the route's present options.
        (state.status.options.ttl, state.status.options.lease) =
            (task.policy.ttl, task.policy.lease);
        state.status.origin.fingerprint = u128::from_be_bytes(task.fingerprint.0);
        state.status.origin.caller = u64::from_be_bytes(task.caller().0);
        detach::work_starts();
        if let Some(owner) = Box::pin(Hold::take(engine, *task, state, Priority::Begun)).await? {
            return Ok(Rejoined::Taken(owner));
        }
    }
    Err(Refusal::InProgress)
}

/// `None` if the retry is to take the operation over.
fn decide(task: &Task, state: &OperationState) -> Result<Option<Rejoined>, Refusal> {
    let status = &state.status;
    // A retry must not call a provider that has asked for a pause.
    let pause = status.in_phase.retry_at.min(status.in_phase.deadline).saturating_sub(state.age());
    match &status.standing {
        Standing::Ended(_) => Ok(Some(Rejoined::KeyChanged)),
        // An undo that has been asked for takes the response back, even before its owner has left.
        _ if status.told == Told::Response && !status.must_undo() => match state.log.response() {
            Some(record) => Ok(Some(Rejoined::Response(record.clone()))),
            None => {
                Err(telemetry::unavailable(task.id(), "the operation's response does not open"))
            }
        },
        Standing::Parked { .. } => Err(Refusal::Parked),
        // Only a handler with steps can go on from the recorded ones.
        _ if state.is_leased() || status.phase != Phase::Forward || task.mode != Mode::Steps => {
            Err(Refusal::InProgress)
        }
        _ if !pause.is_zero() => Err(Refusal::TryAgain { after: pause }),
        _ => Ok(None),
    }
}
