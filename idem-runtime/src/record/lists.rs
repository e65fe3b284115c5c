//! The entries of the index, and the lists that they are in.

use std::sync::Arc;

use super::envelope::{VERSION, join};
use crate::identity::{Digest, RecordId};

const ROUTE: u8 = b't';
const ERASURE: u8 = b'e';

/// The name of a route that has had operations, so that every instance finds them.
pub(crate) struct RouteEntry(pub(crate) String);

impl RouteEntry {
    pub(crate) fn list(namespace: &str) -> u64 {
        hash(&["operation routes", namespace])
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

/// The number by which a store knows a list, a queue or a tag.
pub(crate) fn hash(parts: &[&str]) -> u64 {
    let mut digest = Digest::new();
    for part in parts {
        digest.part(part);
    }
    digest.short()
}
