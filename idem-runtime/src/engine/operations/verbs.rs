//! What an operator can do to an unfinished operation. A verb and its note are one write.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{amend::amend, state::OperationState, write::Change};
use crate::{
    engine::{
        Engine,
        steps::{
            names::{MAX_NAME_BYTES, prefix_in},
            values::MAX_VALUE_BYTES,
        },
    },
    identity::Caller,
    record::{
        Answer,
        checkpoint::{Entry, Note, Step, ValueSource},
        ending::{Cause, Ended, Ending},
        status::{End, Event, Phase, Revision, Status},
    },
    refusal::Refusal,
    store::{
        Priority,
        operations::{KeyRecord, OperationId, Which},
    },
};

/// Many parsers stop at 128 levels, and an operator's value is shown within other JSON.
const MAX_DEPTH: usize = 100;
const NAME_LIMIT: &str = "A step's name has 1 to 255 bytes.";

#[derive(Clone)]
pub(crate) enum Verb {
    Resume,
    Undo,
    /// Without a value, it withdraws the one that was given.
    Resolve {
        step: String,
        value: Option<Bytes>,
    },
    Close(Answer),
}

/// Why an operator's verb did nothing. Its `Display` text is written for that operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MendError {
    /// The operation has changed or ended since it was seen.
    #[error("The operation has changed since you looked at it. Look again.")]
    Changed,
    /// A handler or a saga is running. Only an undo can be asked for meanwhile.
    #[error("The operation is running. Wait until it stops, then look again.")]
    Running,
    /// It is one of [many](crate::operations::Many), and was left out for its stale call.
    #[error("A call may have taken effect, and the provider may have forgotten its key.")]
    StaleCall,
    /// The verb does not apply to the operation, or its arguments break a rule.
    #[error("{0}")]
    Invalid(&'static str),
    /// A dry run of the saga has shown that the step is not the one at which it stands, or that the
    /// value does not read as that step's type.
    #[error("{0}")]
    DoesNotFit(String),
    /// The store gave no usable answer. The verb may or may not have taken effect.
    #[error("The store gave no usable answer. Look again to see whether this took effect.")]
    Store(#[from] Refusal),
}

/// Acts on the operation, only if it is still as the operator has `seen` it.
pub(crate) async fn apply(
    engine: &Arc<Engine>,
    seen: (OperationId, Revision),
    verb: Verb,
    note: Note,
) -> Result<(), MendError> {
    Mend::new(seen, verb, note).apply_unless(engine, |_| None).await
}

/// One use of a verb. After an error of the store it can be applied again, and knows its own write.
pub(crate) struct Mend {
    seen: (OperationId, Revision),
    verb: Verb,
    note: Note,
    is_sent: bool,
}

impl Mend {
    pub(crate) fn new(seen: (OperationId, Revision), verb: Verb, note: Note) -> Self {
        Self { seen, verb, note, is_sent: false }
    }

    /// It does nothing if there is an `objection` to the operation as that is at the write.
    pub(crate) async fn apply_unless(
        &mut self,
        engine: &Arc<Engine>,
        objection: impl Fn(&OperationState) -> Option<MendError>,
    ) -> Result<(), MendError> {
        engine.watch();
        let ((id, seen), calls) = (self.seen, engine.calls(Priority::Begun, Caller::NOBODY));
        let amended = amend(calls, Which::Id(id), |state| {
            // An earlier send may have landed, and the operation gone on since.
            if self.is_sent && self.is_noted(state) {
                return Ok(None);
            }
            self.verb.check(engine, state, seen)?;
            // After a send that may yet land, it is too late to say that nothing was done.
            objection(state).filter(|_| !self.is_sent).map_or(Ok(()), Err)?;
            self.is_sent = true;
            let age = Duration::from_millis(state.age().as_millis() as u64);
            self.verb.change(engine, state, Note { age, ..self.note.clone() }).map(Some)
        });
        amended.await?.ok_or(MendError::Changed)?;
        let Note { verb, operator, reason, .. } = &self.note;
        tracing::warn!(id = %id.key, verb, operator, reason, "an operator is mending an operation");
        Ok(())
    }

    fn is_noted(&self, state: &OperationState) -> bool {
        // Each send has the age of its own time.
        let is_own = |it: &Note| Note { age: self.note.age, ..it.clone() } == self.note;
        let mut ended =
            state.status.history().into_iter().flat_map(|it| it.events.iter().flatten());
        state.log.notes().any(is_own) || ended.any(|it| matches!(it, Event::Note(it) if is_own(it)))
    }
}

/// Whether a call may have had an effect, and is past the time for which its provider keeps its key.
pub(crate) fn has_stale_call(state: &OperationState) -> bool {
    let OperationState { status, log, .. } = state;
    let doubt = &status.in_phase.doubt;
    // No step starts until a given value is read, so that value stands for the call of a crash.
    let is_given = log.steps().any(|it| it.is_given() && it.name.starts_with(prefix_in(status)));
    let lacks_value = doubt.steps().iter().any(|name| log.step(name).is_none());
    state.age() >= status.in_phase.deadline && (lacks_value || doubt.is_unnamed() && !is_given)
}

impl Verb {
    /// What its note calls it.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Resume => "resume".into(),
            Self::Undo => "undo".into(),
            Self::Resolve { step, value: Some(_) } => format!("resolve {step}"),
            Self::Resolve { step, value: None } => format!("withdraw {step}"),
            Self::Close(_) => "close".into(),
        }
    }

    pub(crate) fn check(
        &self,
        engine: &Engine,
        state: &OperationState,
        seen: Revision,
    ) -> Result<(), MendError> {
        let status = &state.status;
        // Further tries do not change the case for an undo, and must not be able to keep it off.
        let is_undo = matches!(self, Self::Undo);
        if status.history().is_some() {
            return Err(MendError::Changed);
        } else if state.is_leased() && !is_undo {
            return Err(MendError::Running);
        } else if status.revision.decisions != seen.decisions || status.revision != seen && !is_undo
        {
            return Err(MendError::Changed);
        }
        Err(MendError::Invalid(match self {
            Self::Undo if status.phase == Phase::Undoing || status.must_undo() => {
                "The operation is being undone already. Resume it to try that again now."
            }
            Self::Undo if !status.is_saga() => {
                "The operation is no saga, so it has no undo. Settle it by hand, then close it."
            }
            Self::Resolve { step, .. } if !(1..=MAX_NAME_BYTES).contains(&step.len()) => NAME_LIMIT,
            Self::Resolve { value: Some(value), .. } if value.len() > MAX_VALUE_BYTES => {
                "A step's value has 4 MiB of JSON at most."
            }
            Self::Resolve { value: Some(value), .. } if is_too_deep(value) => {
                "A step's value is nested 100 levels deep at most."
            }
            Self::Close(answer) if answer.status.is_informational() => {
                "A response has a status of 200 or more."
            }
            Self::Close(answer) if answer.body.len() > engine.max_response_bytes => {
                "The response is larger than `max_response_bytes`."
            }
            _ => return Ok(()),
        }))
    }

    fn change(
        &self,
        engine: &Engine,
        state: &mut OperationState,
        note: Note,
    ) -> Result<Change, MendError> {
        let (now, mut given) = (note.age, None);
        state.status.note_decision();
        match self {
            Self::Resume => state.status.resume(now),
            Self::Undo => state.status.request_undo(Cause::Operator, now),
            Self::Resolve { step, value } => {
                given = Some(Entry::Step(given_step(state, step, value.clone(), now)?));
            }
            Self::Close(answer) => return Ok(close(engine, state, answer, note)),
        }
        Ok(Change::to(&state.status).with([Entry::Note(note)]).with(given))
    }
}

fn close(engine: &Engine, state: &mut OperationState, answer: &Answer, note: Note) -> Change {
    let cause = Some(*state.status.cause.get_or_insert(Cause::Operator));
    let writer = state.writer(engine).ending(Ended { how: Ending::Closed, cause });
    let record = writer.finished(answer.status, answer.headers.iter(), Some(&answer.body));
    let record = KeyRecord { record, lifetime: state.status.options.ttl };
    let mut change =
        state.ending(engine, End::Reached(Ending::Closed), record, Some(Event::Note(note)));
    // A client that is told of a failure must be able to start anew.
    if answer.status.as_u16() >= 400 {
        change.status.iter_mut().for_each(Status::free_subject);
    }
    change
}

fn is_too_deep(json: &[u8]) -> bool {
    let (mut depth, mut is_in_text, mut bytes) = (0_usize, false, json.iter());
    while let Some(byte) = bytes.next().filter(|_| depth <= MAX_DEPTH) {
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth > MAX_DEPTH
}

/// The checkpoint that gives `step` an operator's value, or withdraws that.
pub(crate) fn given_step(
    state: &OperationState,
    step: &str,
    value: Option<Bytes>,
    at: Duration,
) -> Result<Step, MendError> {
    let name = stored_name(state, step, value.is_none()).map_err(MendError::Invalid)?;
    Ok(Step { name, at, value, source: ValueSource::Given })
}

/// The name under which an operator's value for `step` is stored or withdrawn. A name that is
/// neither recorded nor left in doubt is taken for one of the present phase, with or without its prefix.
fn stored_name(
    state: &OperationState,
    step: &str,
    withdraws: bool,
) -> Result<String, &'static str> {
    let OperationState { status, log, .. } = state;
    let prefix = prefix_in(status);
    let own = format!("{prefix}{}", step.strip_prefix(prefix).unwrap_or(step));
    let is_stored_name = match log.step(step) {
        Some(found) => !found.is_final() || !status.in_phase.doubt.steps().contains(&own),
        None => status.left_in_doubt.as_ref().is_some_and(|it| it.steps().contains(step)),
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
