//! What a key's record says of an operation that has begun its steps.
//!
//! Every time here is an age: how long after the first step. The record is written to expire at
//! the age `span`, so its remaining lifetime gives the operation's age on the store's clock.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::Generation;
use crate::identity::{Masked, RecordId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// The method and the route's pattern, such as `POST /orders/{id}/pay`, or `once` and a name.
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
    #[serde(with = "as_millis")]
    pub(crate) deadline: Duration,
    /// When an owner last wrote the record.
    #[serde(with = "as_millis")]
    pub(crate) touched: Duration,
    pub(crate) options: Options,
    /// How often an owner has come or gone. An operator acts only on the count that they saw.
    pub(crate) changes: u64,
    /// How many times a recovery or undo function has started in this phase, since any resume.
    pub(crate) tries: u32,
    /// Its first step was a `run`, which may have had an effect without a checkpoint.
    pub(crate) has_called: bool,
    /// The recovery function has begun a step, so the handler no longer runs.
    pub(crate) is_recovering: bool,
    /// Its client was last told to retry with a 4xx, so recovery does not take it forward.
    pub(crate) awaits_client: bool,
    /// The next try is to start at once, as when an operator has asked for it.
    pub(crate) is_urgent: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) failure: Option<Failure>,
}

/// The route's settings as the operation's owners knew them, for an instance that does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Options {
    #[serde(with = "as_millis")]
    pub(crate) ttl: Duration,
    #[serde(with = "as_millis")]
    pub(crate) lease: Duration,
    /// The `deadline` option, which a resumed operation gets again.
    #[serde(with = "as_millis")]
    pub(crate) time_allowed: Duration,
    /// The client chose the key, so it may send it again after `ttl`.
    pub(crate) key_recurs: bool,
    /// The recovery function's `after` in milliseconds, if the route has one.
    pub(crate) after: Option<u64>,
    pub(crate) has_undo: bool,
    pub(crate) has_alert: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Forward,
    /// The decision to undo it has been taken. It never goes forward again.
    Undoing,
    /// Its client has been told that it succeeded, and the recovery function does the rest.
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
pub(crate) struct Failure {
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
    /// Its undo function is running, or waits for its next try.
    Undoing,
    /// Its client has had the response, and the recovery function is to do the rest.
    Continuing,
    /// Its handler or its recovery function is running, or it waits for one of them.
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
    /// An operation that has just begun, with a deadline of 20 hours and no functions.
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
                after: None,
                has_undo: false,
                has_alert: false,
            },
            changes: 0,
            tries: 0,
            has_called: false,
            is_recovering: false,
            awaits_client: false,
            is_urgent: false,
            labels: BTreeMap::new(),
            failure: None,
        }
    }
}
