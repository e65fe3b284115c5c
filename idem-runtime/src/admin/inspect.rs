//! Looks at a key without changing it.

use std::time::Duration;

use http::StatusCode;

use super::{Intervention, Operation};
use crate::{
    engine::{calls::refusal, key::LiveKey, legacy, operations::state::OperationState},
    identity::RecordId,
    record::{
        State, Unreadable, Vacancy,
        ending::{Cause, Ending},
        stage::Stage,
        status::{self, Standing},
    },
    refusal::Refusal,
    store::Source,
    telemetry,
    web::idempotency::Idempotency,
};

/// What the store knows of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// How far the operation got.
    pub state: KeyState,
    /// How long until the key is as new. It is zero for a `Tx` that has yet to commit.
    pub expires_in: Duration,
    /// The names of its finished [`Steps`](crate::Steps), in order.
    pub steps: Vec<String>,
    /// What operators have done to it, in order.
    pub interventions: Vec<Intervention>,
    /// How it has ended, if it had a saga or steps.
    pub ending: Option<Ending>,
    /// What first took it off its way to being finished, if anything has.
    pub cause: Option<Cause>,
}

/// How far an operation got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyState {
    /// A handler holds the key.
    Running,
    /// The handler gave a response that is not kept. The same request may run again.
    Released,
    /// The handler panicked or fell silent, and may or may not have taken effect.
    Crashed,
    /// It has begun its steps, and waits for its saga's `undo`.
    Undoing,
    /// It has been answered, and waits for its saga's `then`.
    Continuing,
    /// Its saga [waits](crate::Steps::wait) for something outside.
    Waiting,
    /// It has run out of time, and waits for a person.
    Parked,
    /// The handler's response, with this status, is replayed. For a saga's answer that no handler
    /// has made a response of yet, the status is 200, or 409 for a refusal.
    Done(StatusCode),
    /// The handler answered with this status, but the response could not be stored. The status is 410
    /// for a saga that was undone at its deadline or by an operator.
    NotStored(StatusCode),
    /// The handler finished, but its record is encrypted and does not open.
    Sealed,
    /// Only in a [`Summary`](super::Summary): the operation has ended, and its key may have
    /// expired since.
    Ended,
}

impl KeyState {
    pub(super) fn of_operation(state: &OperationState) -> Self {
        let has_crashed = state.status.failure.as_ref().is_some_and(|it| it.status.is_none());
        match state.status.stage() {
            Stage::Parked => Self::Parked,
            Stage::Ended => Self::Ended,
            _ if state.is_leased() => Self::Running,
            Stage::Undoing => Self::Undoing,
            Stage::Continuing => Self::Continuing,
            Stage::Waiting => Self::Waiting,
            Stage::Forward if has_crashed => Self::Crashed,
            Stage::Forward => Self::Released,
        }
    }

    /// For a key whose operation, if it names one, is not there.
    pub(super) fn of_key(found: &LiveKey) -> Self {
        match (&found.record.state, found.vacancy()) {
            (State::Answered(answer), _) => Self::Done(answer.status),
            (State::Unstored(answer), _) => Self::NotStored(answer.status),
            (State::Unrendered(answer), _) => Self::Done(answer.ended.status()),
            (State::Operation(_), _) | (_, Some(Vacancy::Crashed)) => Self::Crashed,
            (_, Some(_)) => Self::Released,
            (_, None) => Self::Running,
        }
    }
}

impl Idempotency {
    /// Looks at a key without changing it. `None` if it is new or has expired.
    pub async fn inspect(&self, operation: &Operation) -> Result<Option<Inspection>, Refusal> {
        // Unboxed, it would make a handler that calls this too large for a debug build's stack.
        Box::pin(self.inspect_key(self.record_id(operation)?)).await
    }

    async fn inspect_key(&self, id: RecordId) -> Result<Option<Inspection>, Refusal> {
        let calls = self.calls();
        let found = LiveKey::try_read(calls, id, Source::Any).await?;
        let bare = |state, expires_in| Inspection {
            state,
            expires_in,
            steps: Vec::new(),
            interventions: Vec::new(),
            ending: None,
            cause: None,
        };
        // A `Tx` writes nothing until it commits.
        let is_free = found
            .as_ref()
            .is_none_or(|found| found.as_ref().is_ok_and(|it| it.vacancy().is_some()));
        if let Some(store) = self.engine.store.transactions().filter(|_| is_free)
            && calls.send("read", || store.is_held(id)).await.map_err(|error| refusal(id, error))?
        {
            return Ok(Some(bare(KeyState::Running, Duration::ZERO)));
        }
        let found = match found {
            None => return Ok(None),
            Some(Ok(found)) => found,
            Some(Err((Unreadable::Sealed, entry))) => {
                return Ok(Some(bare(KeyState::Sealed, entry.remaining)));
            }
            Some(Err((unreadable, _))) => return Err(telemetry::unavailable(id, unreadable)),
        };
        let ended = found.record.ended;
        let mut inspection = Inspection {
            ending: ended.map(|ended| ended.how),
            cause: ended.and_then(|ended| ended.cause),
            ..bare(KeyState::of_key(&found), found.remaining)
        };
        let events = match Box::pin(self.operation_under(&found)).await? {
            Some(state) if state.status.history().is_none() => {
                (inspection.state, inspection.cause) =
                    (KeyState::of_operation(&state), state.status.cause);
                state.log.events().collect()
            }
            Some(OperationState {
                status: status::Status { standing: Standing::Ended(it), .. },
                ..
            }) => it.events.unwrap_or_default(),
            _ if crate::record::is_finished(&found.bytes) => legacy::events(calls, id).await?,
            _ => Vec::new(),
        };
        for event in events {
            match event {
                status::Event::Step(name, _) => inspection.steps.push(name),
                status::Event::Note(note) => inspection.interventions.push(Intervention::of(&note)),
            }
        }
        Ok(Some(inspection))
    }
}
