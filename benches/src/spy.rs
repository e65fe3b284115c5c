//! A store that counts the engine's calls, and keeps the last operation that has begun.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use idem_runtime::{
    Store, StoreError,
    store::{
        Admission, Bytes, Entry, Index, Operations, Page, Put, RecordId, RecordPage, Source, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Position,
            Reply, Save, Stored, Which,
        },
    },
};

#[derive(Clone)]
pub struct Spy<S> {
    store: S,
    /// Those that are no polls.
    pub calls: Arc<AtomicU32>,
    /// The looks for work, which an idle instance makes too.
    pub polls: Arc<AtomicU32>,
    /// With the state that was last saved.
    pub last_begun: Arc<Mutex<Option<Begin>>>,
}

impl<S> Spy<S> {
    pub fn on(store: S) -> Self {
        Self { store, calls: Arc::default(), polls: Arc::default(), last_begun: Arc::default() }
    }

    fn counted(&self) -> &S {
        self.calls.fetch_add(1, Relaxed);
        &self.store
    }

    fn polled(&self) -> &S {
        self.polls.fetch_add(1, Relaxed);
        &self.store
    }
}

impl<S: Store> Store for Spy<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.counted().write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.counted().read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.counted().remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        self.store.admission()
    }
}

impl<S: Store> Index for Spy<S> {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> Reply<'_, ()> {
        self.counted().index().unwrap().put(list, key, entry)
    }

    fn delete(&self, list: u64, key: u64) -> Reply<'_, ()> {
        self.counted().index().unwrap().delete(list, key)
    }

    fn scan(&self, list: u64, cursor: u64) -> Reply<'_, Page> {
        self.polled().index().unwrap().scan(list, cursor)
    }

    fn records(&self, cursor: Option<Bytes>) -> Reply<'_, RecordPage> {
        self.counted().index().unwrap().records(cursor)
    }
}

impl<S: Store> Operations for Spy<S> {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        *self.last_begun.lock().unwrap() = Some(begin.clone());
        self.counted().operations().unwrap().begin(begin)
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        self.counted().operations().unwrap().append(version, checkpoint)
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        self.counted().operations().unwrap().renew(id, version, lease)
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        if let Some(begun) = self.last_begun.lock().unwrap().as_mut().filter(|it| it.id == save.id)
        {
            let tags = save.state.tags.clone().or(begun.state.tags.take());
            begun.state = save.state.clone();
            begun.state.tags = tags;
        }
        self.counted().operations().unwrap().save(save)
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        self.counted().operations().unwrap().finish(save, record)
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        self.counted().operations().unwrap().load(which, source)
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.polled().operations().unwrap().next_due(queue)
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        self.counted().operations().unwrap().claim(queue, limit, hold)
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        self.counted().operations().unwrap().find(among, after, limit)
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.counted().operations().unwrap().count(list)
    }
}
