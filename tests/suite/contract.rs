//! The contract suite, on each of our stores and on stores that a user might write.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use idem_runtime::{
    MemoryStore, PostgresStore, RedisStore, Store, StoreError,
    store::{Condition, Entry, Put, RecordId, Source, Write},
    testing::check_store,
};
use idem_tests::{Postgres, Redis};

use crate::harness::pool;

#[tokio::test(flavor = "multi_thread")]
async fn memory_keeps_the_contract() {
    check_store(MemoryStore::new()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_keeps_the_contract_on_its_own_connection_and_the_apps() {
    let redis = Redis::start().await;
    check_store(RedisStore::connect(&redis.url()).await.unwrap()).await;
    let manager = redis::Client::open(redis.url()).unwrap().get_connection_manager().await.unwrap();
    check_store(RedisStore::from_connection(manager).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_keeps_the_contract() {
    let store = PostgresStore::new(pool(&Postgres::shared_database().await));
    store.migrate().await.unwrap();
    check_store(store).await;
}

/// A user's store that forgets to compare before it replaces.
struct Careless(MemoryStore);

impl Store for Careless {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let anything = put.condition.prefix().map(|_| Condition::AbsentOrPrefix(&[]));
        self.0.write(put.condition(anything.unwrap_or(Condition::Absent))).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.0.remove(id, prefix).await
    }
}

#[tokio::test]
#[should_panic = "does not start with the prefix must block the write"]
async fn the_contract_names_the_rule_that_a_store_breaks() {
    check_store(Careless(MemoryStore::new())).await;
}

/// A user's store that turns away all but one call in so many.
struct Busy {
    store: MemoryStore,
    one_in: u32,
    calls: AtomicU32,
}

impl Busy {
    fn serving(one_in: u32) -> Self {
        Self { store: MemoryStore::new(), one_in, calls: 1.into() }
    }

    fn admit(&self) -> Result<&MemoryStore, StoreError> {
        let served = self.calls.fetch_add(1, Relaxed).is_multiple_of(self.one_in);
        served.then_some(&self.store).ok_or(StoreError::Unreachable("too busy".into()))
    }
}

impl Store for Busy {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.admit()?.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.admit()?.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.admit()?.remove(id, prefix).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_asks_for_a_resend_keeps_the_contract() {
    check_store(Busy::serving(3)).await;
}

#[tokio::test(start_paused = true)]
#[should_panic = "read failed: the store cannot be reached: too busy"]
async fn a_store_that_stays_out_of_reach_fails() {
    check_store(Busy::serving(u32::MAX)).await;
}
