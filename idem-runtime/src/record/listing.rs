//! The entries of the index, and the lists that they are in.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::{
    Generation, earlier,
    envelope::{Codec, VERSION, join},
    json, sixteen,
    status::{Stage, Status, as_millis},
};
use crate::identity::{Caller, Digest, Masked, RecordId};

const LISTING: u8 = b'i';
const ROUTE: u8 = b't';
const ERASURE: u8 = b'e';

/// An entry is bound to no id. Nothing acts on it without reading the key that it names.
const NO_ID: RecordId = RecordId::from_bytes([0; 16]);

/// An unfinished operation's entry. It has a copy of the status, which may be out of date.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) id: RecordId,
    /// The operation's age when the entry falls due.
    #[serde(with = "as_millis")]
    pub(crate) due: Duration,
    #[serde(rename = "operation")]
    pub(crate) status: Status,
}

impl Listing {
    /// The list of a route's operations at one stage.
    pub(crate) fn list(namespace: &str, route: &str, stage: Stage) -> u64 {
        hash(&["operations", namespace, route, stage.as_str()])
    }

    pub(crate) fn encode(&self, codec: &Codec) -> Arc<[u8]> {
        codec.wrap(NO_ID, &codec.head(LISTING, Caller::NOBODY), &[&json(self)])
    }

    pub(crate) fn open(codec: &Codec, stored: Bytes) -> Option<Self> {
        let body = codec.unwrap(NO_ID, stored, |_| 0).ok()?.body;
        serde_json::from_slice(&body).ok().or_else(|| earlier::listing(&body))
    }
}

/// The name of a route that has had operations, so that every instance finds its lists.
pub(crate) struct RouteEntry(pub(crate) String);

impl RouteEntry {
    pub(crate) fn list(namespace: &str) -> u64 {
        hash(&["routes", namespace])
    }

    pub(crate) fn key(&self) -> u64 {
        hash(&["route", &self.0])
    }

    pub(crate) fn encode(&self) -> Arc<[u8]> {
        join(&[VERSION, ROUTE], &[self.0.as_bytes()])
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        String::from_utf8(bytes.strip_prefix(&[VERSION, ROUTE])?.into()).ok().map(Self)
    }
}

/// A key that is to be erased once its operation has ended.
pub(crate) struct ErasureEntry(pub(crate) RecordId);

impl ErasureEntry {
    pub(crate) fn list(namespace: &str) -> u64 {
        hash(&["erasures", namespace])
    }

    pub(crate) fn key(&self) -> u64 {
        (u128::from_be_bytes(*self.0.as_bytes()) >> 64) as u64
    }

    pub(crate) fn encode(&self) -> Arc<[u8]> {
        join(&[VERSION, ERASURE], &[self.0.as_bytes()])
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self(RecordId::from_bytes(bytes.strip_prefix(&[VERSION, ERASURE])?.try_into().ok()?)))
    }
}

/// An entry of format 1, which has one list for a whole namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FirstListing {
    pub(crate) id: RecordId,
    /// The request's fingerprint, from which its downstream keys are made.
    pub(crate) fingerprint: Masked,
    pub(crate) generation: Generation,
    pub(crate) key: u64,
    pub(crate) began_at: u64,
    pub(crate) recoveries: u32,
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) derived: bool,
    pub(crate) route: String,
}

impl FirstListing {
    pub(crate) fn list(namespace: &str) -> u64 {
        hash(&["unfinished", namespace])
    }

    pub(crate) fn decode(mut bytes: Bytes) -> Option<Self> {
        let duration =
            |bytes: &mut Bytes| Some(Duration::from_millis(bytes.try_get_u64().ok()?.min(1 << 45)));
        (bytes.try_get_u16().ok()?.to_be_bytes() == [1, LISTING]).then_some(())?;
        Some(Self {
            id: RecordId::from_bytes(sixteen(&mut bytes)?),
            fingerprint: Masked {
                keyed: bytes.try_get_u128().ok()?,
                masked: bytes.try_get_u128().ok()?,
            },
            generation: Generation(bytes.try_get_u64().ok()?),
            key: bytes.try_get_u64().ok()?,
            began_at: bytes.try_get_u64().ok()?,
            recoveries: bytes.try_get_u32().ok()?,
            // The lifetime of the unfinished key comes before that of its answer.
            ttl: duration(&mut bytes).and_then(|_| duration(&mut bytes))?,
            lease: duration(&mut bytes)?,
            derived: bytes.try_get_u8().ok()? != 0,
            route: String::from_utf8(bytes.into()).ok()?,
        })
    }
}

fn hash(parts: &[&str]) -> u64 {
    let mut digest = Digest::new();
    for part in parts {
        digest.part(part);
    }
    digest.short()
}
