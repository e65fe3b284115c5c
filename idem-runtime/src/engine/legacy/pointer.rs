//! The pointer, which leads from a key to its last operation's list and outlives the key.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};

use super::{link::first_link, log::LinkedLog};
use crate::{
    engine::{
        calls::{Calls, refusal},
        key::LiveKey,
        operations::transitions::KEY_MEMORY,
    },
    identity::{Digest, RecordId},
    record::{Generation, sixteen, status::Event},
    refusal::Refusal,
    store::{Condition, Put, Source},
    telemetry,
};

const POINTER: u8 = b'p';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pointer {
    /// The id of the list's first link.
    pub(super) log: RecordId,
    pub(super) epoch: u32,
    /// The key was removed on purpose, so its absence is no sign of a lost record.
    pub(super) is_forgotten: bool,
}

impl Pointer {
    pub(super) fn place(key: RecordId) -> RecordId {
        let mut digest = Digest::new();
        digest.part("log").part(key.as_bytes());
        RecordId::from_bytes(digest.finish())
    }

    pub(super) fn encode(self) -> Arc<[u8]> {
        let (log, epoch) = (self.log.as_bytes(), self.epoch.to_be_bytes());
        [&[2, POINTER][..], log, &epoch, &[self.is_forgotten.into()]].concat().into()
    }

    pub(super) fn decode(key: RecordId, mut bytes: Bytes) -> Option<Self> {
        match bytes.try_get_u16().ok()?.to_be_bytes() {
            [1, POINTER] => {
                let log = first_link(key, Generation(bytes.try_get_u64().ok()?));
                Some(Self { log, epoch: 0, is_forgotten: false })
            }
            [2, POINTER] => Some(Self {
                log: RecordId::from_bytes(sixteen(&mut bytes)?),
                epoch: bytes.try_get_u32().ok()?,
                is_forgotten: bytes.try_get_u8().ok()? != 0,
            }),
            _ => None,
        }
    }

    /// A key's pointer, and the time that it has left.
    async fn read(
        calls: Calls<'_>,
        key: RecordId,
        source: Source,
    ) -> Result<Option<(Self, Duration)>, Refusal> {
        let entry =
            calls.read(Self::place(key), source).await.map_err(|error| refusal(key, error))?;
        Ok(entry.and_then(|entry| Some((Self::decode(key, entry.record)?, entry.remaining))))
    }
}

/// The least epoch of a new operation under a key that was free. Either the store has lost the key, which
/// then keeps its downstream keys, or its operation had come to its end. `is_upgraded` says that the
/// key has an operation of today's format.
pub(crate) async fn next_epoch(
    calls: Calls<'_>,
    key: RecordId,
    is_upgraded: bool,
) -> Result<u32, Refusal> {
    if !super::may_have_used_keys(calls).await? {
        return Ok(0);
    }
    let Some((pointer, remaining)) = Pointer::read(calls, key, Source::Primary).await? else {
        return Ok(0);
    };
    // It outlasts the key's answer by this much.
    if pointer.is_forgotten || remaining <= KEY_MEMORY {
        return Ok(pointer.epoch.wrapping_add(1));
    }
    // Starting over would repeat those steps. The next look parks the operation with them.
    if !is_upgraded && LinkedLog::read(calls, key, pointer.log, Source::Primary).await?.is_live() {
        return Err(telemetry::unavailable(
            key,
            "it has the operation's steps, and has lost its key",
        ));
    }
    Ok(pointer.epoch)
}

/// The steps and notes of the operation that has ended under `key`, if an earlier release ended it.
pub(crate) async fn events(calls: Calls<'_>, key: RecordId) -> Result<Vec<Event>, Refusal> {
    match Pointer::read(calls, key, Source::Any).await?.filter(|(it, _)| !it.is_forgotten) {
        Some((it, _)) => Ok(LinkedLog::read(calls, key, it.log, Source::Any).await?.events()),
        None => Ok(Vec::new()),
    }
}

/// Takes the values and the notes out of the list of a key that has ended, and that has `key_left` to
/// live.
pub(crate) async fn erase(
    calls: Calls<'_>,
    key: RecordId,
    key_left: Duration,
) -> Result<(), Refusal> {
    spend(calls, key, key_left).await.map(drop)
}

/// The same for a key that is to be removed. Its next operation gets other downstream keys.
pub(crate) async fn forget(calls: Calls<'_>, key: RecordId) -> Result<(), Refusal> {
    let Some(pointer) = spend(calls, key, Duration::ZERO).await? else { return Ok(()) };
    let pointer = Pointer { is_forgotten: true, ..pointer }.encode();
    let put = Put::new(Pointer::place(key), &pointer, KEY_MEMORY);
    let written = calls.write(put.condition(Condition::AbsentOrPrefix(&[]))).await;
    written.map(drop).map_err(|error| refusal(key, error))
}

async fn spend(
    calls: Calls<'_>,
    key: RecordId,
    key_left: Duration,
) -> Result<Option<Pointer>, Refusal> {
    let Some((pointer, _)) = Pointer::read(calls, key, Source::Primary).await? else {
        return Ok(None);
    };
    let log = LinkedLog::read(calls, key, pointer.log, Source::Primary).await?;
    // An earlier release may have taken the key for a new operation since, whose list this then is.
    let now = LiveKey::try_read(calls, key, Source::Primary).await?.and_then(Result::ok);
    if now.is_some_and(|now| now.record.has_begun()) {
        return Ok(None);
    }
    log.spend(calls, key_left, false).await?;
    Ok(Some(pointer))
}
