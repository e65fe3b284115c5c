//! A store that is slow, refuses a write, or loses a key.

use std::time::Duration;

use idem_runtime::{
    Failure, Idempotency, Keyring, MemoryStore, Operation, Refusal, Scope, Store, StoreError,
    store::{
        Entry, Index, Operations, Put, RecordId, Source, Write,
        operations::{Changed, Reply},
    },
};
use tokio::time::sleep;

use super::{
    SECOND,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::operations::{Intercept, Intercepted, OperationRead, OperationWrite};

enum Fault {
    /// A `begin` lands at once, and its reply takes this long.
    SlowBegin(Duration),
    NoSaves,
}

struct Faulty(MemoryStore, Fault);

impl Intercept for Faulty {
    fn inner(&self) -> &dyn Operations {
        self.0.operations().unwrap()
    }

    fn write(&self, write: OperationWrite) -> Reply<'_, Changed> {
        Box::pin(async move {
            match (&self.1, &write) {
                (Fault::SlowBegin(delay), OperationWrite::Begin(_)) => {
                    let changed = write.deliver(self.inner()).await;
                    sleep(*delay).await;
                    changed
                }
                (Fault::NoSaves, OperationWrite::Save(_)) => {
                    Err(StoreError::Unreachable("it is down".into()))
                }
                _ => write.deliver(self.inner()).await,
            }
        })
    }

    fn before_read(&self, _: OperationRead) -> Reply<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

struct FaultyStore(MemoryStore, Intercepted<Faulty>);

impl Store for FaultyStore {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.0.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.0.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        self.0.index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&self.1)
    }
}

fn with_fault(fault: Fault) -> Idempotency {
    let memory = MemoryStore::new();
    Idempotency::new(FaultyStore(memory.clone(), Intercepted(Faulty(memory, fault))))
}

#[tokio::test(start_paused = true)]
async fn a_slow_reply_to_the_first_write_does_not_shorten_the_pause_that_the_code_asks_for() {
    let run: Work<_> = method!(|bank, steps| {
        let charge = step(bank, steps, "charge").await;
        charge.map_err(|status| Failure::retry_after(4 * SECOND, status))?;
        Ok(PAID)
    });
    let bank = Bank::default();
    let shop = Shop::open(with_fault(Fault::SlowBegin(SECOND / 2)), &bank, Code { run, ..CAREFUL });
    bank.set("charge", Act::Gives(429));
    shop.pay().await.refused(503, "try_again");
    bank.set("charge", Act::Works);
    sleep(4 * SECOND - SECOND / 10).await;
    shop.pay().await.refused(503, "try_again");
    assert_eq!(bank.calls("charge").len(), 1);
    sleep(SECOND).await;
    assert_eq!(shop.retry().await.status, 201);
}

#[tokio::test(start_paused = true)]
async fn a_client_is_not_told_of_a_parking_that_the_store_does_not_have() {
    let code = Code { run: method!(|_, _| Err(Failure::park("It looks like fraud."))), ..CAREFUL };
    let shop = Shop::open(with_fault(Fault::NoSaves), &Bank::default(), code);
    shop.pay().await.refused(503, "store_unavailable");
}

async fn lose_key(store: &MemoryStore, idempotency: &Idempotency, operation: &Operation) {
    assert!(store.remove(idempotency.record_id(operation).unwrap(), &[]).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_undone_saga_whose_answer_is_lost_stays_undone_even_under_a_short_ttl() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let idempotency = Idempotency::new(store.clone()).saga::<Sale>((bank.clone(), SELLS_OUT));
    let sell = || {
        let once = idempotency.once("sale", "K").ttl(SECOND);
        once.run_with_steps(|steps| steps.start(Sale::default()))
    };
    assert_eq!(sell().await, Ok(Checkout::SoldOut));
    sleep(SECOND / 10).await;
    lose_key(&store, &idempotency, &Operation::once(Scope::global(), "sale", "K")).await;
    assert_eq!(sell().await, Err(Refusal::Undone.into()));
    assert_eq!(bank.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_saga_that_does_not_open_is_not_begun_again_when_its_key_is_lost() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let sealed = |key| Idempotency::new(store.clone()).encryption(Keyring::new([key; 32]));
    bank.set("ship", Act::Gives(500));
    Shop::open(sealed(1), &bank, CAREFUL).pay().await.refused(503, "try_again");
    let shop = Shop::open(sealed(2), &bank, CAREFUL);
    lose_key(&store, &shop.idempotency, &payment()).await;
    shop.pay().await.refused(503, "store_unavailable");
    assert_eq!(bank.calls("charge").len(), 1);
}
