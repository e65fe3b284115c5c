//! Proves that the store would take a new key.

use std::time::Duration;

use super::Engine;
use crate::{
    identity::{Fingerprint, RecordId},
    record::{self, Token},
    store::{Put, StoreError},
};

/// Nothing reads the probe, so it only has to last until it is written.
const LIFETIME: Duration = Duration::from_secs(1);

impl Engine {
    /// Writes a record of a claim's size, which then expires as any other does.
    pub(crate) async fn probe(&self) -> Result<(), StoreError> {
        let claim = record::running(Token::random(), Fingerprint::NONE, LIFETIME, 0);
        // A resend takes a new id, since meeting its own first copy would not prove a write.
        let send =
            || self.store.write(Put::new(RecordId::from_bytes(rand::random()), &claim, LIFETIME));
        self.call("write", send).await.map(drop)
    }
}
