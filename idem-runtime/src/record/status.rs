//! What a key's record says of an operation that has begun its steps.
//!
//! Every time here is an age: how long after the first step. The record is written to expire at
//! the age `span`, so its remaining lifetime gives the operation's age on the store's clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Generation, ending::Cause};
use crate::identity::{Caller, Fingerprint, Masked, RecordId};

/// No method is written in lower case, so no request's route starts with this.
pub(crate) const SAGA_ROUTE: &str = "saga ";
pub(crate) const DEFAULT_SETTLE_TIME: Duration = Duration::from_mins(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// `saga` and its name. Otherwise it is the method and the route's pattern, such as
    /// `POST /orders/{id}/pay`, or `once` and a name.
    pub(crate) route: String,
    pub(crate) phase: Phase,
    pub(crate) parked: Option<Parked>,
    /// The id of its log's first link. No other operation has the same.
    pub(crate) log: RecordId,
    /// The key of its entry in the index. Each move to another list takes a new one.
    pub(crate) entry: u64,
    /// The link with the response that the client has been given, if work goes on after that.
    pub(crate) response: Option<RecordId>,
    /// What its downstream keys are made from.
    pub(crate) seed: Masked,
    /// What the record said before the first step, and says again if that has had no effect.
    pub(crate) generation: Generation,
    pub(crate) is_inherited: bool,
    /// How many operations have used the key before it, within memory of each other.
    pub(crate) epoch: u32,
    /// Unix milliseconds. It is only ever reported, so a wrong clock does no harm.
    pub(crate) began_at: u64,
    #[serde(with = "as_millis")]
    pub(crate) span: Duration,
    /// When the time of its present phase ends.
    #[serde(with = "as_millis")]
    pub(crate) deadline: Duration,
    /// When an owner last wrote the record.
    #[serde(with = "as_millis")]
    pub(crate) touched: Duration,
    pub(crate) options: Options,
    /// How often an owner has come or gone. An operator acts only on the count that they saw.
    pub(crate) changes: u64,
    /// How many tries have started without a client in this phase, since any resume.
    pub(crate) tries: u32,
    /// A `run` step has started while nothing else had had an effect. It may have had one without a
    /// checkpoint.
    pub(crate) has_called: bool,
    /// The recovery function of an earlier release has begun a step, and may have taken another way
    /// than the handler would. So only a saga can go on.
    pub(crate) is_recovering: bool,
    /// The next try is to start at once, as when an operator has asked for it.
    pub(crate) is_urgent: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) failure: Option<FailedTry>,
    #[serde(default)]
    pub(crate) doubt: Doubt,
    /// What was in doubt when the undo was decided on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) left_in_doubt: Option<Doubt>,
    /// The `commit` steps of this phase that have started and have no value.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) rolled_back: BTreeSet<String>,
    /// The saga has asked for no try before this.
    #[serde(default, with = "as_millis")]
    pub(crate) retry_at: Duration,
    /// The undo starts no earlier, so that a call in doubt can land first.
    #[serde(default, with = "as_millis")]
    pub(crate) settles_at: Duration,
    /// Its client has been told of a success that is not stored, so it is never undone by itself.
    #[serde(default)]
    pub(crate) is_promised: bool,
    /// Its last try did not fit what is recorded. Its undo may not either, so it is parked at its
    /// deadline.
    #[serde(default)]
    pub(crate) has_strayed: bool,
    #[serde(default)]
    pub(crate) cause: Option<Cause>,
    /// It began as no saga, so the steps of this phase have their names and keys among those of `run`.
    #[serde(default)]
    pub(crate) shares_names: Option<Phase>,
    /// The former name of each step of `run` that a deploy has renamed, for `then` and `undo`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) renames: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) request: Option<Request>,
}

/// What a key's record says of its request. With this copy, the entry in the index can restore that
/// record if the store loses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Request {
    caller: u64,
    fingerprint: u128,
}

impl Request {
    pub(crate) fn new(caller: Caller, fingerprint: Fingerprint) -> Self {
        Self {
            caller: u64::from_be_bytes(caller.0),
            fingerprint: u128::from_be_bytes(fingerprint.0),
        }
    }

    pub(crate) fn parts(self) -> (Caller, Fingerprint) {
        (Caller(self.caller.to_be_bytes()), Fingerprint(self.fingerprint.to_be_bytes()))
    }
}

/// The calls that may have had an effect, and have no value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Doubt {
    /// The steps whose last call failed or was dropped.
    pub(crate) steps: BTreeSet<String>,
    /// An owner has crashed since the last call's checkpoint, perhaps within a call.
    pub(crate) is_unnamed: bool,
    /// When the last of those calls ended.
    #[serde(with = "as_millis")]
    pub(crate) at: Duration,
}

impl Doubt {
    pub(crate) fn exists(&self) -> bool {
        self.is_unnamed || !self.steps.is_empty()
    }
}

/// The route's settings as the operation's owners knew them, for an instance that does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Options {
    #[serde(with = "as_millis")]
    pub(crate) ttl: Duration,
    #[serde(with = "as_millis")]
    pub(crate) lease: Duration,
    /// The `deadline` option, which each phase and a resumed operation get anew.
    #[serde(with = "as_millis")]
    pub(crate) time_allowed: Duration,
    /// The client chose the key, so it may send it again after `ttl`.
    pub(crate) key_recurs: bool,
    #[serde(default = "default_settle_time", with = "as_millis")]
    pub(crate) settle_time: Duration,
    pub(crate) has_alert: bool,
}

fn default_settle_time() -> Duration {
    DEFAULT_SETTLE_TIME
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Forward,
    /// The decision to undo it has been taken. It never goes forward again.
    Undoing,
    /// Its client has been told that it succeeded, and the saga's `then` does the rest.
    Continuing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Parked {
    #[serde(with = "as_millis")]
    pub(crate) at: Duration,
    /// `on_parked` has been called, or the app has none.
    pub(crate) is_alerted: bool,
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

/// Where an unfinished operation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Nothing runs by itself. It waits for a person.
    Parked,
    /// Its saga's `undo` is running, or waits for its next try.
    Undoing,
    /// Its client has had the response, and its saga's `then` is to do the rest.
    Continuing,
    /// Its handler or its saga's `run` is running, or waits for its next try.
    Forward,
}

impl Stage {
    /// Every stage, with the one that most needs attention first.
    pub const ALL: &[Self] = &[Self::Parked, Self::Undoing, Self::Continuing, Self::Forward];

    /// Its name in lower case, such as `parked`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Parked => "parked",
            Self::Undoing => "undoing",
            Self::Continuing => "continuing",
            Self::Forward => "forward",
        }
    }
}

impl Status {
    pub(crate) fn is_saga(&self) -> bool {
        self.route.starts_with(SAGA_ROUTE)
    }

    pub(crate) fn stage(&self) -> Stage {
        match (self.parked, self.phase) {
            (Some(_), _) => Stage::Parked,
            (None, Phase::Forward) => Stage::Forward,
            (None, Phase::Undoing) => Stage::Undoing,
            (None, Phase::Continuing) => Stage::Continuing,
        }
    }

    /// The operation's age, if its key's record has this much of its lifetime left.
    pub(crate) fn age(&self, remaining: Duration) -> Duration {
        self.span.saturating_sub(remaining)
    }
}

pub(super) mod as_millis {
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

#[cfg(test)]
impl Status {
    /// An operation that has just begun, with a deadline of 20 hours and no saga.
    pub(crate) fn just_begun() -> Self {
        let (ttl, deadline) = (Duration::from_hours(24), Duration::from_hours(20));
        Self {
            route: "POST /pay".into(),
            phase: Phase::Forward,
            parked: None,
            log: RecordId::random(),
            entry: 0,
            response: None,
            seed: Masked { keyed: 0, masked: 0 },
            generation: Generation(0),
            is_inherited: false,
            epoch: 0,
            began_at: 0,
            span: 100 * ttl,
            deadline,
            touched: Duration::ZERO,
            options: Options {
                ttl,
                lease: Duration::from_secs(30),
                time_allowed: deadline,
                key_recurs: true,
                settle_time: DEFAULT_SETTLE_TIME,
                has_alert: false,
            },
            changes: 0,
            tries: 0,
            has_called: false,
            is_recovering: false,
            is_urgent: false,
            labels: BTreeMap::new(),
            failure: None,
            doubt: Doubt::default(),
            left_in_doubt: None,
            rolled_back: BTreeSet::new(),
            retry_at: Duration::ZERO,
            settles_at: Duration::ZERO,
            is_promised: false,
            has_strayed: false,
            cause: None,
            shares_names: None,
            renames: BTreeMap::new(),
            request: None,
        }
    }
}
