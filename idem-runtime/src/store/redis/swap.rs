//! Replaces a claim with `SET IFEQ`, which Valkey 8.1 and Redis 8.4 run far faster than a script.
//!
//! That command compares the whole record, and a write names only a prefix. So the store remembers
//! its latest claims. This is only a guess at what the server holds: where it is missing or wrong,
//! the command changes nothing and the script decides.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{Cmd, Value};

use super::{
    COMMAND_BYTES, RedisStore,
    batch::Reply,
    errors::Failure,
    key,
    node::{Lane, Request},
};
use crate::{identity::RecordId, record::millis};

const PLACES: usize = 4096;
const LARGEST_CLAIM: usize = 128;

type Claim = (RecordId, Arc<[u8]>);

/// Each id has one place, and a later claim takes it from an earlier one.
pub(super) struct Claims(Box<[Mutex<Option<Claim>>]>);

impl Claims {
    pub(super) fn new() -> Self {
        Self((0..PLACES).map(|_| Mutex::new(None)).collect())
    }

    fn place(&self, id: RecordId) -> &Mutex<Option<Claim>> {
        let [first, second, ..] = *id.as_bytes();
        &self.0[usize::from(u16::from_le_bytes([first, second])) % PLACES]
    }

    pub(super) fn remember(&self, id: RecordId, record: &Arc<[u8]>) {
        if record.len() <= LARGEST_CLAIM {
            *self.place(id).lock() = Some((id, Arc::clone(record)));
        }
    }

    /// Forgets the claim of `id`, and returns it if it starts with `prefix`.
    pub(super) fn take(&self, id: RecordId, prefix: &[u8]) -> Option<Arc<[u8]>> {
        let (_, claim) = self.place(id).lock().take_if(|(known, _)| *known == id)?;
        claim.starts_with(prefix).then_some(claim)
    }
}

/// Replies `OK` if it found `claim`, and nil if not.
pub(super) fn command(key: &[u8], claim: &[u8], record: &[u8], lifetime: Duration) -> Cmd {
    let mut set = Cmd::with_capacity(7, claim.len() + record.len() + COMMAND_BYTES);
    set.arg("SET").arg(key).arg(record).arg("IFEQ").arg(claim).arg("PX").arg(millis(lifetime));
    set
}

impl RedisStore {
    /// Replies as `WRITE` does, or with `None` if nothing was written and it is the script's turn.
    pub(super) async fn swap(
        &self,
        id: RecordId,
        claim: &[u8],
        record: &[u8],
        lifetime: Duration,
    ) -> Result<Option<Reply>, Failure> {
        let (key, size) = (key(id), claim.len() + record.len() + COMMAND_BYTES);
        let command = &|| command(&key, claim, record, lifetime);
        match self.send(&key, Request { lane: Lane::Small, size, command }).await {
            Ok(Reply { value: Value::Okay, confirmed }) => {
                Ok(Some(Reply { value: Value::Nil, confirmed }))
            }
            Ok(_) => Ok(None),
            // A full server takes the script, and so does an older one that a failover has promoted.
            Err(refusal) if matches!(refusal.code(), Some("OOM" | "ERR")) => Ok(None),
            Err(failure) => Err(failure),
        }
    }
}
