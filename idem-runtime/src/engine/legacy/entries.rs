//! The entries by which formats 1 and 2 list unfinished operations in the index.

use std::time::Duration;

use bytes::{Buf, Bytes};

use super::status::{OldStatus, Stored};
use crate::{
    engine::calls::Calls,
    identity::{Masked, RecordId},
    record::{
        Generation,
        envelope::Codec,
        lists::{RouteEntry, hash},
        sixteen,
    },
    store::StoreError,
};

/// An entry is bound to no id.
const NO_ID: RecordId = RecordId::from_bytes([0; 16]);

pub(super) fn list_of_routes(namespace: &str) -> u64 {
    hash(&["routes", namespace])
}

/// The routes that have had operations of format 2.
pub(super) async fn routes(calls: Calls<'_>) -> Result<Vec<String>, StoreError> {
    let entries = calls.scan_all(list_of_routes(&calls.engine.namespace)).await?;
    Ok(entries.iter().filter_map(|entry| Some(RouteEntry::decode(entry)?.0)).collect())
}

/// The lists of a route in format 2, which has one for each stage.
pub(super) fn lists(namespace: &str, route: &str) -> [u64; 4] {
    ["forward", "continuing", "undoing", "parked"]
        .map(|it| hash(&["operations", namespace, route, it]))
}

/// An entry of format 2: an operation's key, and a copy of its status that may be out of date.
pub(super) fn open(codec: &Codec, stored: Bytes) -> Option<(RecordId, OldStatus)> {
    let (id, status) = Stored::parse(&codec.unwrap(NO_ID, stored, |_| 0).ok()?.body)?;
    Some((id?, status))
}

/// An entry of format 1, which has one list for a whole namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FirstEntry {
    pub(super) id: RecordId,
    /// The request's fingerprint, from which its downstream keys are made.
    pub(super) fingerprint: Masked,
    pub(super) generation: Generation,
    pub(super) key: u64,
    pub(super) ttl: Duration,
    pub(super) lease: Duration,
    pub(super) derived: bool,
    pub(super) route: String,
}

impl FirstEntry {
    pub(super) fn list(namespace: &str) -> u64 {
        hash(&["unfinished", namespace])
    }

    pub(super) fn decode(mut bytes: Bytes) -> Option<Self> {
        let duration =
            |bytes: &mut Bytes| Some(Duration::from_millis(bytes.try_get_u64().ok()?.min(1 << 45)));
        (bytes.try_get_u16().ok()?.to_be_bytes() == [1, b'i']).then_some(())?;
        let id = RecordId::from_bytes(sixteen(&mut bytes)?);
        let fingerprint =
            Masked { keyed: bytes.try_get_u128().ok()?, masked: bytes.try_get_u128().ok()? };
        let (generation, key) = (Generation(bytes.try_get_u64().ok()?), bytes.try_get_u64().ok()?);
        // The list has the first two of these too.
        let _began_at = bytes.try_get_u64().ok()?;
        let _recoveries = bytes.try_get_u32().ok()?;
        let _unfinished_ttl = duration(&mut bytes)?;
        Some(Self {
            id,
            fingerprint,
            generation,
            key,
            ttl: duration(&mut bytes)?,
            lease: duration(&mut bytes)?,
            derived: bytes.try_get_u8().ok()? != 0,
            route: String::from_utf8(bytes.into()).ok()?,
        })
    }
}
