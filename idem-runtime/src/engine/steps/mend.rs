//! What an operator can do to an unfinished operation. Each verb takes the key as any owner does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tracing::Span;

use super::{
    exit::Exit, names::MAX_NAME_BYTES, recovery::as_owner, session::Session, slot::StepsSlot,
    values::MAX_VALUE_BYTES,
};
use crate::{
    engine::{Engine, detach::detachable},
    identity::{Caller, RecordId},
    record::{
        Answer,
        link::{Content, Note, Step},
        status::{Phase, Status},
    },
    refusal::Refusal,
    store::{Priority, Source},
};

pub(crate) enum Verb {
    Resume,
    Undo,
    Resolve {
        step: String,
        value: Bytes,
    },
    Close(Answer),
    #[cfg(feature = "testing")]
    PassDeadline,
}

/// Why an operator's verb did nothing. Its `Display` text is written for that operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MendError {
    /// The operation has changed or ended since it was seen.
    #[error("The operation has changed since you looked at it. Look again.")]
    Changed,
    /// A handler, a recovery or another operator holds the key.
    #[error("The operation is running. Wait until it stops, then look again.")]
    Running,
    /// The verb does not apply to the operation, or its arguments break a rule.
    #[error("{0}")]
    Invalid(&'static str),
    /// The store gave no usable answer. The verb may or may not have taken effect.
    #[error("The store gave no usable answer. Look again to see whether this took effect.")]
    Store(#[from] Refusal),
}

/// Acts on the operation, only if it still has the `version` that the operator saw.
pub(crate) async fn mend(
    engine: &Arc<Engine>,
    id: RecordId,
    version: u64,
    verb: Verb,
    note: Note,
) -> Result<(), MendError> {
    engine.watch();
    let own = Arc::clone(engine);
    let mending = Box::pin(async move { mend_now(&own, id, version, verb, note).await });
    detachable(engine, Caller::NOBODY, Span::current(), Duration::ZERO, mending).await
}

async fn mend_now(
    engine: &Arc<Engine>,
    id: RecordId,
    version: u64,
    verb: Verb,
    note: Note,
) -> Result<(), MendError> {
    let found = engine.calls(Priority::Begun, Caller::NOBODY).load(id, Source::Primary).await?;
    let found = found.ok_or(MendError::Changed)?;
    let seen = found.snapshot(engine).ok_or(MendError::Changed)?;
    let status = &seen.status;
    let takeover = found
        .for_takeover(status.policy(), !status.options.key_recurs)
        .ok_or(MendError::Running)?;
    if seen.version() != version {
        return Err(MendError::Changed);
    }
    verb.check(engine, status).map_err(MendError::Invalid)?;
    let turn = |slot: Arc<StepsSlot>| async move {
        match apply(slot.session(), verb, note).await {
            Ok(exit) => (exit, Ok(())),
            Err(error) => (Exit::RELEASE, Err(error)),
        }
    };
    let slot = StepsSlot::new(status.route.as_str().into(), None);
    match as_owner(engine, takeover, slot, Priority::Begun, turn).await {
        Err(Refusal::InProgress) => Err(MendError::Changed),
        applied => applied?,
    }
}

impl Verb {
    fn check(&self, engine: &Engine, status: &Status) -> Result<(), &'static str> {
        let has_undo = engine.functions.abilities(&status.route).or_elsewhere(status).can_undo;
        Err(match self {
            Self::Undo if status.phase == Phase::Undoing => {
                "The operation is being undone already. Resume it to try that again now."
            }
            Self::Undo if !has_undo => {
                "The route has no undo function. Settle the operation by hand, then close it."
            }
            Self::Resolve { step, .. } if !(1..=MAX_NAME_BYTES).contains(&step.len()) => {
                "A step's name has 1 to 255 bytes."
            }
            Self::Resolve { value, .. } if value.len() > MAX_VALUE_BYTES => {
                "A step's value has 4 MiB of JSON at most."
            }
            Self::Close(answer) if answer.status.is_informational() => {
                "A response has a status of 200 or more."
            }
            Self::Close(answer) if answer.body.len() > engine.max_response_bytes => {
                "The response is larger than `max_response_bytes`."
            }
            _ => return Ok(()),
        })
    }
}

async fn apply(session: &Session, verb: Verb, note: Note) -> Result<Exit, MendError> {
    session.take_over(false).await?;
    let (id, age) = (session.id(), session.lease.age());
    if let Verb::Resolve { step, .. } = &verb
        && session
            .log
            .lock()
            .await
            .step(step)
            .is_some_and(|it| it.value.is_some() && !it.is_resolved)
    {
        return Err(MendError::Invalid(
            "That step has recorded or used its value, so it cannot be changed.",
        ));
    }
    // If this process dies after the release, the entry must be due soon.
    session.save().await?;
    tracing::warn!(%id, verb = note.verb, operator = note.operator, reason = note.reason, "an operator is mending an operation");
    session.append(Content::Note(note)).await?;
    match verb {
        Verb::Resume => session.change(|status| {
            if status.deadline <= age {
                // An undo gets its three hours again, and nothing goes forward.
                let allowed = if status.phase == Phase::Undoing {
                    Duration::ZERO
                } else {
                    status.options.time_allowed
                };
                status.deadline = age + allowed;
            }
            (status.parked, status.awaits_client, status.is_urgent) = (None, false, true);
            // The pauses start short again, or the second try could fall past the new deadline.
            status.tries = 0;
        }),
        Verb::Undo => {
            session.enter(Phase::Undoing);
            // A client that was told of success must now get the undo's response.
            session.change(|status| {
                (status.deadline, status.response) = (status.deadline.max(age), None)
            });
        }
        Verb::Resolve { step, value } => {
            let step = Step { name: step, at: age, value: Some(value), is_resolved: true };
            session.state.lock().may_have_steps = true;
            session.append(Content::Step(step)).await?;
        }
        Verb::Close(Answer { status, headers, body }) => {
            let writer = session.engine().writer(&session.lease.task);
            return Ok(Exit::Answer(writer.finished(status, headers.iter(), Some(&body))));
        }
        #[cfg(feature = "testing")]
        Verb::PassDeadline => session.change(|status| status.deadline = status.deadline.min(age)),
    }
    session.outlast_its_needs().await?;
    Ok(Exit::RELEASE)
}
