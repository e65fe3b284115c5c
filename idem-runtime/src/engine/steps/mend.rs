//! What an operator can do to an unfinished operation. Each verb takes the key as any owner does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tracing::Span;

use super::{
    exit::Exit,
    names::{MAX_NAME_BYTES, prefix_in},
    recovery::as_owner,
    session::Session,
    takeover::take_over,
    values::MAX_VALUE_BYTES,
};
use crate::{
    engine::{Engine, detach::detachable},
    identity::{Caller, RecordId},
    record::{
        Answer,
        ending::{Cause, Ended, Ending},
        link::{Content, Note, Origin, Step},
        status::{Phase, Status},
    },
    refusal::Refusal,
    store::{Priority, Source},
};

const NAME_LIMIT: &str = "A step's name has 1 to 255 bytes.";

pub(crate) enum Verb {
    Resume,
    Undo,
    /// Without a value, it withdraws the one that was given.
    Resolve {
        step: String,
        value: Option<Bytes>,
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
    let turn = |session: Arc<Session>| async move {
        match apply(&session, verb, note).await {
            Ok(exit) => (exit, Ok(())),
            Err(error) => (Exit::RELEASE, Err(error)),
        }
    };
    match as_owner(engine, takeover, &status.route, Priority::Begun, None, turn).await {
        Err(Refusal::InProgress) => Err(MendError::Changed),
        applied => applied?,
    }
}

impl Verb {
    fn check(&self, engine: &Engine, status: &Status) -> Result<(), &'static str> {
        let has_undo = engine.setup.abilities(&status.route).can_undo(status);
        Err(match self {
            Self::Undo if status.phase == Phase::Undoing => {
                "The operation is being undone already. Resume it to try that again now."
            }
            Self::Undo if !has_undo => {
                "The operation is no saga, so it has no undo. Settle it by hand, then close it."
            }
            Self::Resolve { step, .. } if !(1..=MAX_NAME_BYTES).contains(&step.len()) => NAME_LIMIT,
            Self::Resolve { value: Some(value), .. } if value.len() > MAX_VALUE_BYTES => {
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

async fn apply(session: &Session, mut verb: Verb, note: Note) -> Result<Exit, MendError> {
    take_over(session, false).await?;
    let (id, age) = (session.id(), session.lease.age());
    if let Verb::Resolve { step, value } = &mut verb {
        *step = stored_name(session, step, value.is_none()).await.map_err(MendError::Invalid)?;
    }
    // If this process dies after the release, the entry must be due soon.
    session.save().await?;
    tracing::warn!(%id, verb = note.verb, operator = note.operator, reason = note.reason, "an operator is mending an operation");
    session.append(Content::Note(note)).await?;
    match verb {
        Verb::Resume => session.change(|status| status.resume(age)),
        Verb::Undo => session.change(|status| {
            status.start_undo(Cause::Operator, age);
            // A client that was told of success must now be told of the undo.
            status.response = None;
        }),
        Verb::Resolve { step, value } => {
            session.state.lock().may_have_steps = true;
            session
                .append(Content::Step(Step { name: step, at: age, value, origin: Origin::Given }))
                .await?;
        }
        Verb::Close(Answer { status, headers, body }) => {
            let cause = session.status().and_then(|it| it.cause).or(Some(Cause::Operator));
            let writer = session.writer().ending(Ended { how: Ending::Closed, cause });
            return Ok(Exit::Answer(writer.finished(status, headers.iter(), Some(&body))));
        }
        #[cfg(feature = "testing")]
        Verb::PassDeadline => {
            if session.status().is_some_and(|it| it.settles_at <= age && it.parked.is_none()) {
                session.change(|status| status.deadline = status.deadline.min(age));
                session.expire();
            }
            session.change(|status| status.settles_at = Duration::ZERO);
        }
    }
    Ok(Exit::RELEASE)
}

/// The name under which an operator's value for `step` is stored or withdrawn. A name that is
/// neither recorded nor left in doubt is taken for one of the present phase, with or without its prefix.
async fn stored_name(
    session: &Session,
    step: &str,
    withdraws: bool,
) -> Result<String, &'static str> {
    let (log, prefix) = (session.log.lock().await, session.status().as_ref().map_or("", prefix_in));
    let own = format!("{prefix}{}", step.strip_prefix(prefix).unwrap_or(step));
    let status = session.status();
    let is_own_in_doubt = status.as_ref().is_some_and(|it| it.doubt.steps.contains(&own));
    let is_stored_name = match log.step(step) {
        Some(found) => !found.is_final() || !is_own_in_doubt,
        None => status.and_then(|it| it.left_in_doubt).is_some_and(|it| it.steps.contains(step)),
    };
    let name = if is_stored_name { step.to_owned() } else { own };
    match log.step(&name) {
        _ if name.len() > MAX_NAME_BYTES => Err(NAME_LIMIT),
        Some(found) if found.is_final() => {
            Err("That step has recorded or used its value, so it cannot be changed.")
        }
        found if withdraws && !found.is_some_and(Step::is_given) => {
            Err("No value has been given to that step.")
        }
        _ => Ok(name),
    }
}
