//! Proves that the store would take a new key.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::Engine;
use crate::{
    identity::{Caller, RecordId},
    record::CLAIM_BYTES,
    store::{Priority, Put, StoreError},
};

/// Nothing reads the probe, so it only has to last until it is written.
const LIFETIME: Duration = Duration::from_secs(1);

impl Engine {
    /// Writes a record of a claim's size, which then expires as any other does.
    pub(crate) async fn probe(&self) -> Result<(), StoreError> {
        let record = Arc::from([0; CLAIM_BYTES]);
        // A resend takes a new id, since meeting its own first copy would not prove a write.
        let send = || self.store.write(Put::new(RecordId::random(), &record, LIFETIME));
        // It goes ahead of a flood, which says nothing against the store.
        let written = self.calls(Priority::Begun, Caller::NOBODY).send("write", send);
        timeout(self.store_timeout, written).await.map_err(|_| self.timed_out())?.map(drop)
    }
}
