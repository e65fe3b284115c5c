//! What an operator sees of one operation.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::StatusCode;

use super::{GroupId, KeyState};
use crate::{
    engine::{
        Engine,
        operations::{schedule::NextAction, state::OperationState, verbs::has_stale_call},
    },
    identity::RecordId,
    record::{
        checkpoint::Note,
        ending::{Cause, Ending},
        stage::Stage,
        status::{self, FailedTry, Revision, Told},
    },
    store::operations::OperationId,
};

/// An operation that has begun its [`Steps`](crate::Steps) and has not ended.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Its id, its labels, and where it stands.
    pub summary: Summary,
    /// The value that its saga was started with, as JSON.
    pub value: Option<String>,
    /// Its recorded steps, in order. Those of `then` and `undo` have `then/` or `undo/` before their names.
    pub steps: Vec<RecordedStep>,
    /// What operators have done to it, in order.
    pub interventions: Vec<Intervention>,
}

/// Leaves out the saga's value, since this may end up in a log.
impl fmt::Debug for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unfinished")
            .field("summary", &self.summary)
            .field("steps", &self.steps)
            .field("interventions", &self.interventions)
            .finish_non_exhaustive()
    }
}

/// What is left of an operation that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// Its id, its labels, and how it has ended.
    pub summary: Summary,
    /// Its steps and what operators did, in the order in which they happened.
    pub events: Vec<Event>,
}

/// One thing that happened to an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A step was recorded. Its value is gone.
    #[non_exhaustive]
    Step {
        /// Its name.
        name: String,
        /// The operation's age at the time.
        at: Duration,
    },
    /// An operator used a verb.
    Intervention(Intervention),
}

/// Where an operation stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Its record's id, for [`Operation::with_id`](super::Operation::with_id).
    pub id: RecordId,
    /// `saga` and its name. Without a saga, it is the method and the route's pattern, such as
    /// `POST /orders/{id}/pay`, or `once` and a name.
    pub route: String,
    /// `Running`, `Released`, `Crashed`, `Undoing`, `Continuing`, `Waiting`, `Parked` or `Ended`.
    pub state: KeyState,
    /// The list that it is in.
    pub stage: Stage,
    /// The stage that it goes on in if it is resumed. This differs only while it is parked or waits.
    pub resumes_as: Stage,
    /// What its handler has [labelled](crate::Steps::label) it with.
    pub labels: BTreeMap<String, String>,
    /// Its saga's [subject](crate::Saga::subject), or the first 1,024 bytes of that.
    pub subject: Option<String>,
    /// The W3C `traceparent` header of the request that began it, if that had a valid one.
    pub traceparent: Option<String>,
    /// When its first step began, by that instance's clock.
    pub began_at: SystemTime,
    /// The time since then, by the store's clock.
    pub age: Duration,
    /// The age from which no step of its present stage starts.
    pub deadline: Duration,
    /// How long until its saga is next called, if that is to be.
    pub next_try_in: Option<Duration>,
    /// How many tries its present stage has had without a client. A resume starts the count again.
    pub recoveries: u32,
    /// Why its last try failed, if one has.
    pub last_failure: Option<LastFailure>,
    /// What `last_failure` was when its undo was decided on.
    pub failure_before_undo: Option<LastFailure>,
    /// What first took it off its way to being finished, if anything has.
    pub cause: Option<Cause>,
    /// What it waits for, if a [`wait`](crate::Steps::wait) has said "not yet".
    pub wait: Option<Wait>,
    /// An undo has been asked for while a try is running. No further step goes forward.
    pub is_undo_requested: bool,
    /// How it has ended, if it has.
    pub ending: Option<Ending>,
    /// Its age when it ended.
    pub ended_at: Option<Duration>,
    /// A call of its present stage has no value, and may have had an effect.
    pub has_call_in_doubt: bool,
    /// A call is in doubt and the deadline has passed, so the provider may have forgotten its key.
    /// A resume could then repeat the call, and an undo could miss it.
    pub has_stale_call: bool,
    /// The [group](crate::Idempotency::groups) that it is in, if it is parked or failing.
    pub group: Option<GroupId>,
    /// Its client has been given a response, which retries replay.
    pub is_answered: bool,
    /// It is a [`Saga`](crate::Saga), or one takes it over. So it goes on without its client, and
    /// can be undone.
    pub has_saga: bool,
    /// What an [operator's](crate::Idempotency::operator) verb takes, so that it acts only on this state.
    pub seen: Seen,
}

/// A [`wait`](crate::Steps::wait) that has said "not yet". Each time is the operation's age.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// The step's name.
    pub step: String,
    /// When it first said so.
    pub since: Duration,
    /// When it last said so.
    pub asked_at: Duration,
    /// When its limit ends.
    pub gives_up_at: Duration,
}

/// A step that has finished.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordedStep {
    /// Its name.
    pub name: String,
    /// The operation's age when it was recorded.
    pub at: Duration,
    /// Its value as JSON, unless that could not be recorded.
    pub json: Option<String>,
    /// An operator gave the value, and no code has read it yet. So it can be given again.
    pub is_resolved: bool,
}

/// Leaves out the value, since this may end up in a log.
impl fmt::Debug for RecordedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordedStep")
            .field("name", &self.name)
            .field("at", &self.at)
            .finish_non_exhaustive()
    }
}

/// The last try that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LastFailure {
    /// The step that it had started and not recorded, if that is known.
    pub step: Option<String>,
    /// The status that it ended with. It is `None` for a crash.
    pub status: Option<StatusCode>,
    /// The operation's age at the time.
    pub at: Duration,
    /// The text of the app's [`Failure`](crate::Failure) or [`FailureMessage`](crate::FailureMessage),
    /// or Idem's own reason.
    pub message: Option<String>,
}

/// One use of an operator's verb.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intervention {
    /// Who used it.
    pub operator: String,
    /// When, by that instance's clock.
    pub at: SystemTime,
    /// The operation's age at that time. It is zero if an earlier release has noted this.
    pub age: Duration,
    /// `resume`, `undo`, `close`, or `resolve` or `withdraw` and the step's name.
    pub verb: String,
    /// Why.
    pub reason: String,
}

impl Intervention {
    pub(super) fn of(note: &Note) -> Self {
        let Note { at, age, operator, verb, reason, .. } = note.clone();
        Self { operator, at: time(at), age, verb, reason }
    }
}

fn time(unix_millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis.min(1 << 45))
}

/// One operation in the state in which someone saw it. It prints as text that parses again, so it
/// can travel in a form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    pub(super) id: OperationId,
    pub(super) revision: Revision,
}

impl Seen {
    /// The operation's id.
    pub fn id(self) -> RecordId {
        self.id.key
    }
}

/// The text is not what a [`Seen`], a [`Cursor`](super::Cursor) or a [`GroupId`] prints as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the text did not come from Idem, or was changed on its way")]
#[non_exhaustive]
pub struct ParseError;

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id: OperationId { key, number }, revision: Revision { decisions, tries } } =
            self;
        write!(f, "{key}.{number:x}.{decisions:x}.{tries:x}")
    }
}

impl FromStr for Seen {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (key, rest) = text.trim().split_once('.').ok_or(ParseError)?;
        let numbers: Result<Vec<_>, _> =
            rest.split('.').map(|it| u32::from_str_radix(it, 16)).collect();
        let (Ok(key), Ok(&[number @ ..0x8000_0000, decisions, tries])) =
            (key.parse(), numbers.as_deref())
        else {
            return Err(ParseError);
        };
        Ok(Self { id: OperationId { key, number }, revision: Revision { decisions, tries } })
    }
}

impl LastFailure {
    fn of(FailedTry { step, status, at, message }: FailedTry) -> Self {
        Self { step, status: status.and_then(|it| StatusCode::from_u16(it).ok()), at, message }
    }
}

impl Summary {
    pub(super) fn of(engine: &Engine, state: &OperationState) -> Self {
        let (status, age) = (state.status.clone(), state.age());
        let next_try_in = match status.next_action(&engine.setup).filter(|_| !state.is_leased()) {
            Some((NextAction::Try | NextAction::GiveUp, at)) if status.is_saga() => {
                Some(at.saturating_sub(age))
            }
            _ => None,
        };
        let wait = |status::Wait { step, since, asked_at, gives_up_at, .. }| Wait {
            step,
            since,
            asked_at,
            gives_up_at,
        };
        Self {
            id: state.id.key,
            state: KeyState::of_operation(state),
            stage: status.stage(),
            resumes_as: status.phase.stage(),
            // This instance may have a saga that takes the operation over.
            has_saga: status.is_saga() || engine.setup.sagas.of_route(&status.route).is_some(),
            ending: status.history().and_then(status::History::ending),
            ended_at: status.history().map(|history| history.at),
            route: status.route,
            labels: status.labels,
            subject: status.origin.subject,
            traceparent: status.origin.traceparent,
            began_at: time(status.origin.began_at),
            age,
            deadline: status.in_phase.deadline,
            next_try_in,
            recoveries: status.in_phase.tries,
            last_failure: status.failure.map(LastFailure::of),
            failure_before_undo: status.failure_before_undo.map(LastFailure::of),
            cause: status.cause,
            wait: status.in_phase.wait.map(wait),
            is_undo_requested: status.requests.undo.is_some(),
            has_call_in_doubt: status.in_phase.doubt.exists(),
            has_stale_call: has_stale_call(state),
            group: GroupId::of(state),
            is_answered: status.told == Told::Response,
            seen: Seen { id: state.id, revision: status.revision },
        }
    }
}

impl Unfinished {
    /// `None` if it has ended.
    pub(super) fn of(engine: &Engine, state: &OperationState) -> Option<Self> {
        let text = |json: &Bytes| String::from_utf8_lossy(json).into_owned();
        let steps = state.log.steps().map(|step| RecordedStep {
            name: step.name.clone(),
            at: step.at,
            json: step.value.as_ref().map(text),
            is_resolved: step.is_given(),
        });
        state.status.history().is_none().then(|| Self {
            summary: Summary::of(engine, state),
            value: state.log.saga().map(text),
            steps: steps.collect(),
            interventions: state.log.notes().map(Intervention::of).collect(),
        })
    }
}

impl History {
    /// `None` if it has not ended, or its history has been erased.
    pub(super) fn of(engine: &Engine, state: &OperationState) -> Option<Self> {
        let event = |event: &status::Event| match event {
            status::Event::Step(name, at) => Event::Step { name: name.clone(), at: *at },
            status::Event::Note(note) => Event::Intervention(Intervention::of(note)),
        };
        let events = state.status.history()?.events.as_ref()?.iter().map(event).collect();
        Some(Self { summary: Summary::of(engine, state), events })
    }
}
