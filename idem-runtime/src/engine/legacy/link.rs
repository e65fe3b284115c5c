//! The records of an operation's linked list.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::{
    identity::{Caller, Digest, RecordId},
    record::{
        Generation, Unreadable,
        checkpoint::{Entry, Note, Step, ValueSource},
        envelope::{Codec, Envelope},
        json, sixteen,
    },
};

const STEP: u8 = b'k';
const GIVEN: u8 = b'v';
const ROLLED_BACK: u8 = b'q';
const SAGA: u8 = b'g';
const FENCE: u8 = b'n';
const RESPONSE: u8 = b'w';
const NOTE: u8 = b'm';
const SPENT: u8 = b'x';
/// Only in format 1.
const BEGUN: u8 = b'b';

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Link {
    /// Where the following link goes.
    pub(super) next: RecordId,
    pub(super) content: Content,
    /// In format 1, the Unix time at which the first step began, if one had.
    pub(super) began_at: Option<u64>,
    /// In format 1, how many recoveries there had been.
    pub(super) recoveries: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Entry(Entry),
    /// What is left of a link once its operation has ended: the name, if it was a step.
    Spent(String),
}

/// Where format 1 starts the list of this use of the key `id`.
pub(super) fn first_link(id: RecordId, generation: Generation) -> RecordId {
    let mut digest = Digest::new();
    digest.part("log").part(id.as_bytes()).part(generation.0.to_be_bytes());
    RecordId::from_bytes(digest.finish())
}

fn encode(codec: &Codec, id: RecordId, next: RecordId, kind: u8, rest: &[u8]) -> Arc<[u8]> {
    codec.wrap(id, &codec.head(kind, Caller::NOBODY), &[next.as_bytes(), rest])
}

pub(super) fn fence(codec: &Codec, id: RecordId) -> Arc<[u8]> {
    encode(codec, id, RecordId::random(), FENCE, &[])
}

impl Link {
    pub(super) fn spent(&self, codec: &Codec, id: RecordId, name: &str) -> Arc<[u8]> {
        encode(codec, id, self.next, SPENT, name.as_bytes())
    }

    pub(super) fn with_note(&self, codec: &Codec, id: RecordId, note: &Note) -> Arc<[u8]> {
        encode(codec, id, self.next, NOTE, &json(note))
    }

    pub(super) fn open(codec: &Codec, id: RecordId, stored: Bytes) -> Result<Self, Unreadable> {
        Self::decode(codec.unwrap(id, stored, |_| 0)?).ok_or(Unreadable::Damaged)
    }

    fn decode(Envelope { is_version_1, kind, mut body, .. }: Envelope) -> Option<Self> {
        let next = RecordId::from_bytes(sixteen(&mut body)?);
        let (mut began_at, mut recoveries) = (None, 0);
        if is_version_1 && kind == FENCE {
            recoveries = body.try_get_u32().ok()?;
        } else if is_version_1 {
            let _index_key = body.try_get_u64().ok()?;
            began_at = Some(body.try_get_u64().ok()?);
        }
        let step = |source, mut body: Bytes| {
            let at = if is_version_1 { 0 } else { body.try_get_u64().ok()? };
            Step::decode(at, source, body).map(Entry::Step)
        };
        let entry = match (kind, is_version_1) {
            (FENCE, _) | (BEGUN, true) => body.is_empty().then_some(Entry::Fence)?,
            (STEP, _) => step(ValueSource::Ran, body)?,
            (GIVEN, false) => step(ValueSource::Given, body)?,
            (ROLLED_BACK, false) => step(ValueSource::RolledBack, body)?,
            (SAGA, false) => Entry::Saga(body),
            (RESPONSE, false) => Entry::Response(body),
            (NOTE, false) => Entry::Note(serde_json::from_slice(&body).ok()?),
            (SPENT, false) => {
                let content = Content::Spent(String::from_utf8(body.into()).ok()?);
                return Some(Self { next, content, began_at, recoveries });
            }
            _ => return None,
        };
        Some(Self { next, content: Content::Entry(entry), began_at, recoveries })
    }
}
