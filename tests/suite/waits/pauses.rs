//! A pause that a provider has asked for is not cut short by a slow store.

use idem_runtime::{
    Failure, Idempotency, MemoryStore, Store, StoreError,
    store::{
        Entry, Index, Operations, Put, RecordId, Source, Write,
        operations::{Changed, Loaded, Reply},
    },
};
use tokio::time::sleep;

use super::{
    SECOND,
    shop::{Bank, Run, Shop},
};
use crate::harness::operations::{Intercept, Intercepted, OperationRead, OperationWrite};

/// The reply to a `load` takes a second, so the age in it is a second behind.
struct SlowLoads(MemoryStore);

impl Intercept for SlowLoads {
    fn inner(&self) -> &dyn Operations {
        self.0.operations().unwrap()
    }

    fn write(&self, write: OperationWrite) -> Reply<'_, Changed> {
        write.deliver(self.inner())
    }

    fn before_read(&self, read: OperationRead) -> Reply<'_, ()> {
        Box::pin(async move {
            if let OperationRead::Load(_) = read {
                sleep(SECOND).await;
            }
            Ok(())
        })
    }

    fn after_load(&self, loaded: &mut Loaded) {
        loaded.stored.age = loaded.stored.age.saturating_sub(SECOND);
    }
}

impl Store for Intercepted<SlowLoads> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.0.0.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.0.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.0.0.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        self.0.0.index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_has_read_its_saga_slowly_stores_the_whole_pause() {
    let throttled: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            Err(Failure::retry_after(10 * SECOND, "slow down"))
        })
    };
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    let near = || Shop::open(Idempotency::new(store.clone()), &bank);
    near().pay("K").await.ran(202);
    let far = Idempotency::new(Intercepted(SlowLoads(store.clone())));
    Shop::with(far, &bank, throttled).pay("K").await.refused(503, "try_again");
    let shop = near();
    sleep(10 * SECOND - SECOND / 2).await;
    shop.pay("K").await.refused(503, "try_again");
    assert_eq!(bank.count("paid"), 1);
}
