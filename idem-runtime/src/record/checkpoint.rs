//! The entries of an operation's log. The store keeps each as one checkpoint.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::{
    Unreadable,
    envelope::{Codec, Envelope},
    json,
    status::as_millis,
    take,
};
use crate::identity::{Caller, RecordId};

const SAGA: u8 = b'G';
const RAN: u8 = b'K';
const ROLLED_BACK: u8 = b'Q';
const GIVEN: u8 = b'V';
const RESPONSE: u8 = b'W';
const NOTE: u8 = b'M';

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// It takes the position at which an earlier owner could still commit.
    Fence,
    /// The value that a saga was started with, as JSON.
    Saga(Bytes),
    Step(Step),
    /// The key's last record, which the client has been given while work goes on.
    Response(Bytes),
    Note(Note),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    /// It has 255 bytes at most.
    pub(crate) name: String,
    /// The operation's age when it was recorded.
    pub(crate) at: Duration,
    /// `None` if the step finished, but its value could not be stored. From an operator, `None`
    /// withdraws the value that was given before.
    pub(crate) value: Option<Bytes>,
    pub(crate) source: ValueSource,
}

/// Where a step's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueSource {
    /// The step has had its effect.
    Ran,
    /// It is the failure of a `try_commit`, which has had no effect.
    RolledBack,
    /// An operator gave it, and no code has read it yet.
    Given,
}

/// What an operator did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Note {
    /// A random number, by which a verb tells its own write from that of a second click.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) id: Option<u32>,
    /// Unix milliseconds.
    pub(crate) at: u64,
    /// The operation's age at that time.
    #[serde(default, with = "as_millis")]
    pub(crate) age: Duration,
    pub(crate) operator: String,
    pub(crate) verb: String,
    pub(crate) reason: String,
}

impl Step {
    pub(crate) fn is_given(&self) -> bool {
        self.source == ValueSource::Given
    }

    /// Whether the step has run to its end, or code has used the value that an operator gave it.
    pub(crate) fn has_run(&self) -> bool {
        self.source == ValueSource::Ran
    }

    pub(crate) fn is_withdrawal(&self) -> bool {
        self.is_given() && self.value.is_none()
    }

    /// Whether it has a value that nobody may change.
    pub(crate) fn is_final(&self) -> bool {
        self.value.is_some() && !self.is_given()
    }

    /// Reads a step that has the name's length, the name and the value in `body`.
    pub(crate) fn decode(at: u64, source: ValueSource, mut body: Bytes) -> Option<Self> {
        let length = body.try_get_u8().ok()?.into();
        let name = String::from_utf8(take(&mut body, length)?.into()).ok()?;
        let at = Duration::from_millis(at.min(1 << 45));
        Some(Self { name, at, value: Some(body).filter(|it| !it.is_empty()), source })
    }
}

impl Entry {
    /// `place` binds a sealed entry to its operation and its position.
    pub(crate) fn encode(&self, codec: &Codec, place: RecordId) -> Arc<[u8]> {
        let wrap = |kind, body: &[&[u8]]| {
            codec.wrap(place, &codec.head_of_format_3(kind, Caller::NOBODY), body)
        };
        match self {
            Self::Fence => Arc::default(),
            Self::Saga(json) => wrap(SAGA, &[json]),
            Self::Step(Step { name, at, value, source }) => {
                let kind = match source {
                    ValueSource::Ran => RAN,
                    ValueSource::RolledBack => ROLLED_BACK,
                    ValueSource::Given => GIVEN,
                };
                let (at, length) = ((at.as_millis() as u64).to_be_bytes(), [name.len() as u8]);
                wrap(kind, &[&at, &length, name.as_bytes(), value.as_deref().unwrap_or_default()])
            }
            Self::Response(record) => wrap(RESPONSE, &[record]),
            Self::Note(note) => wrap(NOTE, &[&json(note)]),
        }
    }

    pub(crate) fn open(codec: &Codec, place: RecordId, stored: Bytes) -> Result<Self, Unreadable> {
        if stored.is_empty() {
            return Ok(Self::Fence);
        }
        Self::decode(codec.unwrap(place, stored, |_| 0)?).ok_or(Unreadable::Damaged)
    }

    fn decode(Envelope { kind, mut body, .. }: Envelope) -> Option<Self> {
        let source = match kind {
            SAGA => return Some(Self::Saga(body)),
            RESPONSE => return Some(Self::Response(body)),
            NOTE => return serde_json::from_slice(&body).ok().map(Self::Note),
            RAN => ValueSource::Ran,
            ROLLED_BACK => ValueSource::RolledBack,
            GIVEN => ValueSource::Given,
            _ => return None,
        };
        Step::decode(body.try_get_u64().ok()?, source, body).map(Self::Step)
    }
}
