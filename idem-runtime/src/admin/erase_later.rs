//! Erases the keys that an erasure had to leave, once their operations have ended.
//!
//! Each has an entry in the index, and every instance goes through those from time to time. So a
//! request does nothing for it, and it outlasts the process that asked for the erasure.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::AT_ONCE;
use crate::{
    background::Backoff,
    engine::{Engine, calls::refusal},
    identity::{Caller, RecordId},
    record::lists::ErasureEntry,
    refusal::Refusal,
    store::{Index, Priority, StoreError},
    web::idempotency::Idempotency,
};

/// The pause between two looks, which grows while they fail.
const PAUSES: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(10));

impl Engine {
    /// Starts to look for such keys, unless that has started. It ends when the engine is dropped.
    pub(crate) fn follow_up_erasures(self: &Arc<Self>) {
        self.eraser.ensure(|| keep_erasing(Arc::downgrade(self)));
    }
}

impl Idempotency {
    pub(super) async fn erase_later(&self, id: RecordId) -> Result<(), Refusal> {
        let (index, entry) = (self.engine.index()?, ErasureEntry(id));
        let list = ErasureEntry::list(&self.engine.namespace);
        let put = || index.put(list, entry.key(), entry.encode());
        self.calls().send("index", put).await.map_err(|error| refusal(id, error))
    }

    async fn erase_what_has_ended(&self, index: &dyn Index) -> Result<(), StoreError> {
        let calls = self.engine.calls(Priority::Recovery, Caller::NOBODY);
        let (list, mut next) = (ErasureEntry::list(&self.engine.namespace), Some(0));
        while let Some(cursor) = next {
            let page = calls.send("index", || index.scan(list, cursor)).await?;
            let entries: Vec<_> =
                page.entries.iter().filter_map(|entry| ErasureEntry::decode(entry)).collect();
            // An entry that a failure leaves in the list is met again by the next look.
            let erase = |entry: ErasureEntry| async move {
                if self.erase_leftover(entry.0).await == Ok(true) {
                    let _ = calls.send("index", || index.delete(list, entry.key())).await;
                }
            };
            stream::iter(entries).for_each_concurrent(AT_ONCE, erase).await;
            next = page.next;
        }
        Ok(())
    }
}

async fn keep_erasing(engine: Weak<Engine>) {
    let (mut pauses, mut took) = (PAUSES, Duration::ZERO);
    loop {
        // However long the list is, going through it takes a tenth of the time at most.
        sleep(pauses.pause().max(took * 9)).await;
        let Some(instance) = engine.upgrade().map(Idempotency::of_engine) else { return };
        let Some(index) = instance.engine.store.index() else { continue };
        let started = Instant::now();
        match instance.erase_what_has_ended(index).await {
            Ok(()) => (pauses, took) = (PAUSES, started.elapsed()),
            // An app that never erases may have no right to the index, and must not fill its log.
            Err(error) => tracing::debug!(%error, "could not look for keys to erase"),
        }
    }
}
