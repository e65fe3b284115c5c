//! One instance's link to a memory store, which a test can cut, slow down or point at a standby.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use idem_runtime::{
    Idempotency, MemoryStore, Store, StoreError,
    store::{
        Bytes, Entry, Index, Operations, Page, Put, RecordId, RecordPage, Source, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Position,
            Reply, Save, Stored, Which,
        },
    },
};
use tokio::time::sleep;

#[derive(Clone, Default)]
pub struct Faulty {
    pub memory: MemoryStore,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
pub struct Faults {
    /// Each call for operations gets this error.
    pub error: Option<fn() -> StoreError>,
    /// The next `finish` is held up for this long, and then meets `error`.
    pub finish_delay: Option<Duration>,
    /// The next `renew` is held up for this long before it lands.
    pub renew_delay: Option<Duration>,
    /// The next `renew` lands, and its reply takes this long.
    pub renew_reply_delay: Option<Duration>,
    /// Each `load` takes this long.
    pub load_delay: Option<Duration>,
    /// The next `save` lands, and its caller gets an error after this long.
    pub lost_save_reply: Option<Duration>,
    /// What each load gives that a standby may answer.
    pub standby: Option<Option<Loaded>>,
    pub has_lost_operations: bool,
    /// The list and the key of the entry that was put into the index last.
    last_entry: Option<(u64, u64)>,
}

pub fn unreachable() -> StoreError {
    StoreError::Unreachable("the link is cut".into())
}

async fn hold_up(delay: Option<Duration>) {
    if let Some(delay) = delay {
        sleep(delay).await;
    }
}

impl Faulty {
    pub fn idempotency(&self) -> Idempotency {
        Idempotency::new(self.clone())
    }

    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap()
    }

    /// From now on, the standby has this key's operation as it is now.
    pub async fn freeze_standby(&self, key: RecordId) {
        let loaded = self.load(Which::Key(key), Source::Primary).await.unwrap();
        self.faults().standby = Some(loaded);
    }

    pub async fn lose_last_index_entry(&self) {
        let (list, key) = self.faults().last_entry.unwrap();
        self.delete(list, key).await.unwrap();
    }

    fn call<'a, T: Send + 'a>(
        &'a self,
        call: impl FnOnce(&'a dyn Operations) -> Reply<'a, T>,
    ) -> Reply<'a, T> {
        let error = self.faults().error;
        match error {
            Some(error) => Box::pin(std::future::ready(Err(error()))),
            None => call(self.memory.operations().unwrap()),
        }
    }
}

impl Store for Faulty {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.memory.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.memory.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.memory.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

impl Index for Faulty {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> Reply<'_, ()> {
        self.faults().last_entry = Some((list, key));
        self.memory.index().unwrap().put(list, key, entry)
    }

    fn delete(&self, list: u64, key: u64) -> Reply<'_, ()> {
        self.memory.index().unwrap().delete(list, key)
    }

    fn scan(&self, list: u64, cursor: u64) -> Reply<'_, Page> {
        self.memory.index().unwrap().scan(list, cursor)
    }

    fn records(&self, cursor: Option<Bytes>) -> Reply<'_, RecordPage> {
        self.memory.index().unwrap().records(cursor)
    }
}

impl Operations for Faulty {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        self.call(|it| it.begin(begin))
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        self.call(|it| it.append(version, checkpoint))
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        let delay = self.faults().renew_delay.take();
        let reply_delay = self.faults().renew_reply_delay.take();
        Box::pin(async move {
            hold_up(delay).await;
            let changed = self.call(|it| it.renew(id, version, lease)).await;
            hold_up(reply_delay).await;
            changed
        })
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        let silence = self.faults().lost_save_reply.take();
        Box::pin(async move {
            let changed = self.call(|it| it.save(save)).await;
            let Some(silence) = silence else { return changed };
            sleep(silence).await;
            Err(StoreError::Interrupted("the reply was lost".into()))
        })
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        let delay = self.faults().finish_delay.take();
        Box::pin(async move {
            hold_up(delay).await;
            self.call(|it| it.finish(save, record)).await
        })
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        let stale = match &*self.faults() {
            Faults { has_lost_operations: true, .. } => Some(None),
            Faults { standby, .. } => standby.clone().filter(|_| source == Source::Any),
        };
        let delay = self.faults().load_delay;
        Box::pin(async move {
            hold_up(delay).await;
            match stale {
                Some(loaded) => Ok(loaded),
                None => self.call(|it| it.load(which, source)).await,
            }
        })
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.call(|it| it.next_due(queue))
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        self.call(|it| it.claim(queue, limit, hold))
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        self.call(|it| it.find(among, after, limit))
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.call(|it| it.count(list))
    }
}
