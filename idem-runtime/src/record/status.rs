//! All that is known of an operation, apart from its checkpoints. It is stored as JSON.
//!
//! Every time here is an age: how long after the operation began, by the store's clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Generation, Unreadable,
    checkpoint::Note,
    doubt::Doubt,
    ending::{Cause, Ending},
    envelope::Codec,
    json,
    stage::Stage,
};
use crate::identity::{Caller, Fingerprint, Masked, RecordId};

/// No method is written in lower case, so no request's route starts with this.
pub(crate) const SAGA_ROUTE: &str = "saga ";

const UNFINISHED: u8 = b'S';
const HISTORY: u8 = b'H';

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    /// `saga` and its name. Otherwise it is the method and the route's pattern, such as
    /// `POST /orders/{id}/pay`, or `once` and a name.
    pub(crate) route: String,
    pub(crate) origin: Origin,
    pub(crate) options: Options,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) standing: Standing,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) phase: Phase,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) in_phase: InPhase,
    pub(crate) owner: LastOwner,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) requests: Requests,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) told: Told,
    /// What was in doubt when the undo was decided on.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) left_in_doubt: Option<Doubt>,
    /// What first took it off its way to being finished.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cause: Option<Cause>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failure: Option<FailedTry>,
    /// What `failure` was when the undo was decided on.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failure_before_undo: Option<FailedTry>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) naming: Naming,
    pub(crate) revision: Revision,
}

/// What an operation has from the request that began it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Origin {
    /// These two are as the key's record has them.
    pub(crate) caller: u64,
    pub(crate) fingerprint: u128,
    /// What its downstream keys are made from. It goes when the operation ends.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) seed: Option<Masked>,
    /// How many operations have used the key before it, within memory of each other.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) epoch: u32,
    /// What the key's record said before the first step, and says again if that has had no effect.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) generation: Generation,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_inherited: bool,
    /// Unix milliseconds. It is only ever reported, so a wrong clock does no harm.
    pub(crate) began_at: u64,
    /// The start of its saga's subject, for an operator.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) subject: Option<String>,
    /// The request's W3C trace context.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) traceparent: Option<String>,
}

/// The settings as the operation's owners knew them, for an instance that does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    #[serde(with = "as_millis")]
    pub(crate) ttl: Duration,
    #[serde(with = "as_millis")]
    pub(crate) lease: Duration,
    /// The `deadline` option, which each phase gets anew.
    #[serde(with = "as_millis")]
    pub(crate) time_allowed: Duration,
    #[serde(with = "as_millis")]
    pub(crate) settle_time: Duration,
    /// How long its history is kept past its `ttl`.
    #[serde(with = "as_millis")]
    pub(crate) history: Duration,
    /// The client chose the key, so it may send it again after `ttl`.
    pub(crate) key_recurs: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) has_on_parked: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) has_on_ended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Standing {
    /// It goes on by itself, or with its client's retry.
    Active {
        /// When its back-off ends.
        #[serde(with = "as_millis")]
        due_at: Duration,
        /// An operator or a wake has asked for the next try.
        is_asked_for: bool,
    },
    Parked {
        #[serde(with = "as_millis")]
        at: Duration,
        why: Cause,
        alert: Hook,
    },
    Ended(History),
}

impl Default for Standing {
    fn default() -> Self {
        Self::Active { due_at: Duration::ZERO, is_asked_for: false }
    }
}

/// A call of `on_parked` or `on_ended`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hook {
    /// It has succeeded, or the app has no such function.
    #[default]
    Done,
    DueAt(#[serde(with = "as_millis")] Duration),
}

/// Which of a saga's methods is to be called.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    #[default]
    Forward,
    /// The decision to undo it has been taken. It never goes forward again.
    Undoing,
    /// Its client has been told that it succeeded, and the saga's `then` does the rest.
    Continuing,
}

/// What starts anew with each phase.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InPhase {
    /// No step starts from then on.
    #[serde(with = "as_millis")]
    pub(crate) deadline: Duration,
    /// How many tries have started without a client, since any resume or wait.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) tries: u32,
    /// The saga has asked for no try before this.
    #[serde(with = "as_millis", skip_serializing_if = "is_default")]
    pub(crate) retry_at: Duration,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) doubt: Doubt,
    /// The `commit` steps that have started and have no value.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) rolled_back: BTreeSet<String>,
    /// Its last try did not fit what is recorded. Its undo may not either, so it is parked where it
    /// would have been undone by itself.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) has_strayed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) wait: Option<Wait>,
}

/// A `wait` step that has no value yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub(crate) step: String,
    #[serde(with = "as_millis")]
    pub(crate) since: Duration,
    /// When the last check began that said "not yet".
    #[serde(with = "as_millis")]
    pub(crate) asked_at: Duration,
    #[serde(with = "as_millis")]
    pub(crate) gives_up_at: Duration,
    /// That check began at the limit or later, and no wake has come since.
    pub(crate) is_over: bool,
    /// What `run` has answered meanwhile, as JSON, if the saga has a subject.
    pub(crate) answer: Option<String>,
}

/// The last owner, by its random token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LastOwner {
    /// It has not left. Once its lease is over, it has crashed.
    Holding(u64),
    Left(u64),
}

impl Default for LastOwner {
    fn default() -> Self {
        Self::Left(0)
    }
}

/// What others have asked for while the operation had an owner. It is acted on when that leaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Requests {
    pub(crate) undo: Option<Cause>,
    pub(crate) wake: bool,
}

/// What its client has been told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Told {
    #[default]
    Nothing,
    /// A success that is not stored, so the operation is never undone by itself.
    Promise,
    /// The response in its log, which retries get too.
    Response,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FailedTry {
    pub(crate) step: Option<String>,
    /// `None` for a crash.
    pub(crate) status: Option<u16>,
    #[serde(with = "as_millis")]
    pub(crate) at: Duration,
    pub(crate) message: Option<String>,
}

/// What deploys have done to the names of its steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Naming {
    /// The former name of each step of `run` that has been renamed, for `then` and `undo`.
    pub(crate) renames: BTreeMap<String, String>,
    /// It began as no saga, so the steps of this phase have their names and keys among those of `run`.
    pub(crate) shared_with_run: Option<Phase>,
    /// Some of its steps are not its handler's, so only a saga can go on.
    pub(crate) needs_saga: bool,
}

/// An operator acts only on the revision that they saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Revision {
    /// It counts the operators' verbs, and each change of phase or of what the client was told.
    pub(crate) decisions: u32,
    /// It counts the starts and the ends of tries.
    pub(crate) tries: u32,
}

/// What is left of an operation that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) end: End,
    #[serde(with = "as_millis")]
    pub(crate) at: Duration,
    /// Its key has its answer until then, unless the store loses that.
    #[serde(with = "as_millis")]
    pub(crate) answer_until: Duration,
    #[serde(with = "as_millis")]
    pub(crate) kept_until: Duration,
    /// `None` once the history has been erased. An operator then no longer finds it.
    pub(crate) events: Option<Vec<Event>>,
    pub(crate) holds_subject: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) hook: Hook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum End {
    /// It had no effect, so its key is as it was before the first step.
    Discarded,
    /// It was parked for longer than the app keeps it.
    Dropped,
    #[serde(untagged)]
    Reached(Ending),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Event {
    /// A step's name, and when it was recorded.
    Step(String, #[serde(with = "as_millis")] Duration),
    Note(Note),
}

impl Origin {
    pub(crate) fn caller(&self) -> Caller {
        Caller(self.caller.to_be_bytes())
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        Fingerprint(self.fingerprint.to_be_bytes())
    }
}

impl History {
    pub(crate) fn ending(&self) -> Option<Ending> {
        match self.end {
            End::Reached(ending) => Some(ending),
            End::Discarded | End::Dropped => None,
        }
    }
}

impl Status {
    pub(crate) fn is_saga(&self) -> bool {
        self.route.starts_with(SAGA_ROUTE)
    }

    /// Whether a call of the present phase is in doubt, or one that its undo must look for.
    pub(crate) fn has_doubt(&self) -> bool {
        self.in_phase.doubt.exists() || self.left_in_doubt.is_some()
    }

    pub(crate) fn is_active(&self) -> bool {
        matches!(self.standing, Standing::Active { .. })
    }

    pub(crate) fn history(&self) -> Option<&History> {
        match &self.standing {
            Standing::Ended(history) => Some(history),
            _ => None,
        }
    }

    pub(crate) fn stage(&self) -> Stage {
        match self.standing {
            Standing::Parked { .. } => Stage::Parked,
            Standing::Ended(_) => Stage::Ended,
            Standing::Active { .. } if self.in_phase.wait.is_some() => Stage::Waiting,
            Standing::Active { .. } => self.phase.stage(),
        }
    }

    /// `place` binds a sealed status to its operation.
    pub(crate) fn encode(&self, codec: &Codec, place: RecordId) -> Arc<[u8]> {
        let kind = if self.history().is_some() { HISTORY } else { UNFINISHED };
        codec.wrap(place, &codec.head_of_format_3(kind, self.origin.caller()), &[&json(self)])
    }

    pub(crate) fn open(codec: &Codec, place: RecordId, stored: Bytes) -> Result<Self, Unreadable> {
        serde_json::from_slice(&codec.unwrap(place, stored, |_| 0)?.body)
            .or(Err(Unreadable::Damaged))
    }
}

/// Whether a stored status is that of an operation that has ended. It need not open for that.
pub(crate) fn is_history(stored: &[u8]) -> bool {
    matches!(stored, [_, HISTORY, ..])
}

impl Phase {
    pub(crate) fn stage(self) -> Stage {
        match self {
            Self::Forward => Stage::Forward,
            Self::Undoing => Stage::Undoing,
            Self::Continuing => Stage::Continuing,
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) mod as_millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(time.as_millis() as u64)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        // Over a thousand years is damage, and would overflow a clock.
        u64::deserialize(from).map(|millis| Duration::from_millis(millis.min(1 << 45)))
    }
}
