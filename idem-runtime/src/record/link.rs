//! The records of an operation's log, and the pointer that leads to it from a finished key.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::{
    Generation, Unreadable,
    envelope::{Codec, Envelope, VERSION, join},
    json, sixteen, take,
};
use crate::identity::{Caller, Digest, RecordId};

const STEP: u8 = b'k';
const RESOLVED: u8 = b'v';
const ROLLED_BACK: u8 = b'q';
const SAGA: u8 = b'g';
const FENCE: u8 = b'n';
const RESPONSE: u8 = b'w';
const NOTE: u8 = b'm';
const SPENT: u8 = b'x';
const POINTER: u8 = b'p';
/// Only in format 1.
const BEGUN: u8 = b'b';

/// One record of an operation's log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    /// Where the following link goes.
    pub(crate) next: RecordId,
    pub(crate) content: Content,
    /// Only a link that was read from format 1 says anything here.
    pub(crate) inherited: Inherited,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A new owner took this place, so that no earlier one can.
    Fence,
    /// The value that a saga was started with, as JSON.
    Saga(Bytes),
    Step(Step),
    /// The key's last record, which the client has been given while work goes on.
    Response(Bytes),
    Note(Note),
    /// What is left of a link once its operation has ended: the name, if it was a step.
    Spent(String),
}

/// A checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) name: String,
    /// The operation's age when it was recorded.
    pub(crate) at: Duration,
    /// `None` if the step finished, but its value could not be stored. From an operator, `None`
    /// withdraws the value that was given before.
    pub(crate) value: Option<Bytes>,
    pub(crate) origin: Origin,
}

/// Where a step's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The step has had its effect.
    Ran,
    /// It is the failure of a `try_commit`, which has had no effect.
    RolledBack,
    /// An operator gave it, and no code has read it yet.
    Given,
}

impl Step {
    pub(crate) fn is_given(&self) -> bool {
        self.origin == Origin::Given
    }

    pub(crate) fn is_withdrawal(&self) -> bool {
        self.is_given() && self.value.is_none()
    }

    /// Whether it has a value that nobody may change.
    pub(crate) fn is_final(&self) -> bool {
        self.value.is_some() && !self.is_given()
    }
}

/// What an operator did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Note {
    /// Its operation has ended. This comes first and so changes the link's start, which keeps a late
    /// rewrite from giving it the lifetime of an unfinished operation again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_spent: bool,
    /// Unix milliseconds.
    pub(crate) at: u64,
    pub(crate) operator: String,
    pub(crate) verb: String,
    pub(crate) reason: String,
}

/// What format 1 kept in its links, and format 2 keeps in the key's record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Inherited {
    /// Unix milliseconds. It is set once a step has begun.
    pub(crate) began_at: Option<u64>,
    pub(crate) recoveries: u32,
}

impl Generation {
    /// Where format 1 starts the log of this use of the key `id`.
    pub(crate) fn first_link(self, id: RecordId) -> RecordId {
        let mut digest = Digest::new();
        digest.part("log").part(id.as_bytes()).part(self.0.to_be_bytes());
        RecordId::from_bytes(digest.finish())
    }
}

impl Link {
    pub(crate) fn new(content: Content) -> Self {
        Self { next: RecordId::random(), content, inherited: Inherited::default() }
    }

    /// A step's name must be at most 255 bytes long.
    pub(crate) fn encode(&self, codec: &Codec, id: RecordId) -> Arc<[u8]> {
        let wrap = |kind, fields: &[&[u8]]| {
            let body = [&[&self.next.as_bytes()[..]], fields].concat();
            codec.wrap(id, &codec.head(kind, Caller::NOBODY), &body)
        };
        match &self.content {
            Content::Fence => wrap(FENCE, &[]),
            Content::Saga(json) => wrap(SAGA, &[json]),
            Content::Step(Step { name, at, value, origin }) => {
                let (at, length) = ((at.as_millis() as u64).to_be_bytes(), [name.len() as u8]);
                let fields =
                    [&at[..], &length, name.as_bytes(), value.as_deref().unwrap_or_default()];
                let kind = match origin {
                    Origin::Ran => STEP,
                    Origin::RolledBack => ROLLED_BACK,
                    Origin::Given => RESOLVED,
                };
                wrap(kind, &fields)
            }
            Content::Response(record) => wrap(RESPONSE, &[record]),
            Content::Note(note) => wrap(NOTE, &[&json(note)]),
            Content::Spent(name) => wrap(SPENT, &[name.as_bytes()]),
        }
    }

    pub(crate) fn open(codec: &Codec, id: RecordId, stored: Bytes) -> Result<Self, Unreadable> {
        Self::decode(codec.unwrap(id, stored, |_| 0)?).ok_or(Unreadable::Damaged)
    }

    fn decode(Envelope { is_version_1, kind, mut body, .. }: Envelope) -> Option<Self> {
        let next = RecordId::from_bytes(sixteen(&mut body)?);
        let mut inherited = Inherited::default();
        if is_version_1 && kind == FENCE {
            inherited.recoveries = body.try_get_u32().ok()?;
        } else if is_version_1 {
            let _index_key = body.try_get_u64().ok()?;
            inherited.began_at = Some(body.try_get_u64().ok()?);
        }
        let content = match (kind, is_version_1) {
            (FENCE, _) | (BEGUN, true) => body.is_empty().then_some(Content::Fence)?,
            (STEP, _) | (RESOLVED | ROLLED_BACK, false) => {
                let at = if is_version_1 { 0 } else { body.try_get_u64().ok()?.min(1 << 45) };
                let length = body.try_get_u8().ok()?.into();
                let name = String::from_utf8(take(&mut body, length)?.into()).ok()?;
                let (at, value) =
                    (Duration::from_millis(at), Some(body).filter(|it| !it.is_empty()));
                let origin = match kind {
                    RESOLVED => Origin::Given,
                    ROLLED_BACK => Origin::RolledBack,
                    _ => Origin::Ran,
                };
                Content::Step(Step { name, at, value, origin })
            }
            (SAGA, false) => Content::Saga(body),
            (RESPONSE, false) => Content::Response(body),
            (NOTE, false) => Content::Note(serde_json::from_slice(&body).ok()?),
            (SPENT, false) => Content::Spent(String::from_utf8(body.into()).ok()?),
            _ => return None,
        };
        Some(Self { next, content, inherited })
    }
}

/// Remembers the last operation under a key, beyond that key's life. It is never sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    /// The id of the log's first link.
    pub(crate) log: RecordId,
    pub(crate) epoch: u32,
    /// The key was removed on purpose, so its absence is no sign of a lost record.
    pub(crate) is_forgotten: bool,
}

impl Pointer {
    pub(crate) fn place(key: RecordId) -> RecordId {
        let mut digest = Digest::new();
        digest.part("log").part(key.as_bytes());
        RecordId::from_bytes(digest.finish())
    }

    pub(crate) fn encode(self) -> Arc<[u8]> {
        let fields =
            [&self.log.as_bytes()[..], &self.epoch.to_be_bytes(), &[self.is_forgotten.into()]];
        join(&[VERSION, POINTER], &fields)
    }

    pub(crate) fn decode(key: RecordId, mut bytes: Bytes) -> Option<Self> {
        match bytes.try_get_u16().ok()?.to_be_bytes() {
            [1, POINTER] => {
                let log = Generation(bytes.try_get_u64().ok()?).first_link(key);
                Some(Self { log, epoch: 0, is_forgotten: false })
            }
            [VERSION, POINTER] => Some(Self {
                log: RecordId::from_bytes(sixteen(&mut bytes)?),
                epoch: bytes.try_get_u32().ok()?,
                is_forgotten: bytes.try_get_u8().ok()? != 0,
            }),
            _ => None,
        }
    }
}
