//! The contract suite, on each of our stores and on stores that a user might write.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use idem_runtime::{
    MemoryStore, PostgresStore, RedisStore, Store, StoreError,
    store::{
        Condition, Entry, Put, RecordId, Source, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, Expects, KeyRecord, Loaded, OperationId,
            Operations, Position, Reply, Save, Stored, Which,
        },
    },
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

/// A mistake in a user's operations.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    BeginIgnoresTheRecord,
    BeginIgnoresTheSubject,
    AppendIgnoresTheVersion,
    AppendTakesAnyBytesForItsOwn,
    RenewIgnoresTheVersion,
    SaveIgnoresTheLease,
    SaveClearsTheTags,
    SaveIsNotAtomic,
    FinishDropsItsFence,
    FinishWritesTheRecordFirst,
    LoadLeavesOutFences,
    NextDueIsAlwaysNow,
    ClaimHoldsNothing,
    FindIgnoresTheId,
    CountStopsAtAPage,
}

struct Faulty(MemoryStore, Fault);

impl Faulty {
    fn sound(&self) -> &dyn Operations {
        self.0.operations().unwrap()
    }

    async fn version(&self, id: OperationId) -> Option<u64> {
        Some(self.sound().load(Which::Id(id), Source::Primary).await.unwrap()?.stored.version)
    }

    /// The version to expect, which is the current one if the store has `fault`.
    async fn expected(&self, fault: Fault, id: OperationId, version: u64) -> u64 {
        self.version(id).await.filter(|_| self.1 == fault).unwrap_or(version)
    }
}

impl Store for Faulty {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.0.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.0.remove(id, prefix).await
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

impl Operations for Faulty {
    fn begin(&self, mut begin: Begin) -> Reply<'_, Changed> {
        match self.1 {
            Fault::BeginIgnoresTheRecord => begin.replaces.iter_mut().for_each(|it| it.clear()),
            Fault::BeginIgnoresTheSubject => begin.subject = None,
            _ => {}
        }
        self.sound().begin(begin)
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        Box::pin(async move {
            let id = checkpoint.id;
            let version = self.expected(Fault::AppendIgnoresTheVersion, id, version).await;
            let changed = self.sound().append(version, checkpoint).await?;
            let lies = self.1 == Fault::AppendTakesAnyBytesForItsOwn
                && self.version(id).await == Some(version);
            Ok(if lies { Changed::Done } else { changed })
        })
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        Box::pin(async move {
            let version = self.expected(Fault::RenewIgnoresTheVersion, id, version).await;
            self.sound().renew(id, version, lease).await
        })
    }

    fn save(&self, mut save: Save) -> Reply<'_, Changed> {
        Box::pin(async move {
            match self.1 {
                Fault::SaveIgnoresTheLease => {
                    save.expects = Expects::Version(save.expects.version())
                }
                Fault::SaveClearsTheTags => save.state.tags = save.state.tags.or(Some(vec![])),
                Fault::SaveIsNotAtomic
                    if self.version(save.id).await == Some(save.expects.version()) =>
                {
                    tokio::task::yield_now().await;
                    let (Expects::Version(version) | Expects::Unleased(version)) =
                        &mut save.expects;
                    *version = self.version(save.id).await.unwrap();
                }
                _ => {}
            }
            self.sound().save(save).await
        })
    }

    fn finish(&self, mut save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        Box::pin(async move {
            if self.1 == Fault::FinishDropsItsFence && save.checkpoints.bodies.len() > 1 {
                save.checkpoints.bodies.retain(|body| !body.is_empty());
            }
            if self.1 == Fault::FinishWritesTheRecordFirst {
                let put = Put::new(save.id.key, &record.record, record.lifetime);
                self.0.write(put.condition(Condition::AbsentOrPrefix(&[]))).await?;
            }
            self.sound().finish(save, record).await
        })
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        Box::pin(async move {
            let mut loaded = self.sound().load(which, source).await?;
            if let (Some(loaded), Fault::LoadLeavesOutFences) = (&mut loaded, self.1) {
                loaded.checkpoints.retain(|body| !body.is_empty());
            }
            Ok(loaded)
        })
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        Box::pin(async move {
            let mut due = self.sound().next_due(queue).await?;
            if let (Some(due), Fault::NextDueIsAlwaysNow) = (&mut due, self.1) {
                due.after = Duration::ZERO;
            }
            Ok(due)
        })
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        let hold = if self.1 == Fault::ClaimHoldsNothing { Duration::ZERO } else { hold };
        self.sound().claim(queue, limit, hold)
    }

    fn find(
        &self,
        among: Among,
        mut after: Option<Position>,
        limit: usize,
    ) -> Reply<'_, Vec<Stored>> {
        if let (Some(after), Fault::FindIgnoresTheId) = (&mut after, self.1) {
            after.id.key = RecordId::from_bytes([255; 16]);
        }
        self.sound().find(among, after, limit)
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        let most = if self.1 == Fault::CountStopsAtAPage { 25 } else { u64::MAX };
        Box::pin(async move { Ok(self.sound().count(list).await?.min(most)) })
    }
}

#[tokio::test(start_paused = true)]
async fn the_contract_names_the_rule_that_operations_break() {
    for (fault, rule) in [
        (Fault::BeginIgnoresTheRecord, "if the key's record is not the expected one"),
        (Fault::BeginIgnoresTheSubject, "must change nothing"),
        (
            Fault::AppendIgnoresTheVersion,
            "`append` must be a conflict if the operation has another",
        ),
        (Fault::AppendTakesAnyBytesForItsOwn, "if the position has other bytes"),
        (Fault::RenewIgnoresTheVersion, "`renew` must be a conflict"),
        (Fault::SaveIgnoresTheLease, "`save` must be a conflict if a lease still holds"),
        (Fault::SaveClearsTheTags, "tags must stay until they are replaced"),
        (Fault::SaveIsNotAtomic, "of saves that race, one must win"),
        (Fault::FinishDropsItsFence, "and keep each fence"),
        (Fault::FinishWritesTheRecordFirst, "a write that is refused must change nothing"),
        (Fault::LoadLeavesOutFences, "`load` must give what `begin` stored"),
        (Fault::NextDueIsAlwaysNow, "must be due when its lease ends"),
        (Fault::ClaimHoldsNothing, "`claim` must take what is due"),
        (Fault::FindIgnoresTheId, "a page must start past its position"),
        (Fault::CountStopsAtAPage, "`count` must count each operation"),
    ] {
        let checked = tokio::spawn(check_store(Faulty(MemoryStore::new(), fault))).await;
        let message = checked.expect_err(rule).to_string();
        assert!(message.contains(rule), "expected {rule:?}, and got {message:?}");
    }
}
