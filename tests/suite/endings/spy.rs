//! A memory store that notes all that it is given, and in which a test can lose or damage records.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use idem_runtime::{
    Idempotency, MemoryStore, Store, StoreError,
    store::{
        Bytes, Condition, Entry, Index, Page, Put, RecordId, RecordPage, Scheduled, Source, Window,
        Write,
    },
};
use tokio::sync::oneshot;

use super::{DAY, MINUTE};

/// Only a loop without a pause writes more, and that would keep a paused clock from moving.
const MAX_WRITES: usize = 20_000;

#[derive(Clone, Default)]
pub struct Spy {
    memory: MemoryStore,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// An entry of the index has no id.
    written: Vec<(Option<RecordId>, Arc<[u8]>)>,
    /// The last call of `Index::put`.
    last_put: Option<(u64, u64, Arc<[u8]>, Duration)>,
    unreachable: HashSet<RecordId>,
    unreachable_list: Option<u64>,
    /// Records with this letter land, but are not confirmed.
    unconfirmed_kind: Option<u8>,
    /// What the replica has in place of each record that it has not confirmed.
    on_replica: HashMap<RecordId, Option<Entry>>,
    latency: Duration,
    /// The next write to the index says when it has come, and then waits until it may land.
    held_entry: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

type Answer<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

impl Spy {
    pub fn idempotency(&self) -> Idempotency {
        Idempotency::new(self.clone())
    }

    /// Every record and entry that it has ever been given.
    pub fn written(&self) -> Vec<Arc<[u8]>> {
        self.state.lock().unwrap().written.iter().map(|(_, bytes)| Arc::clone(bytes)).collect()
    }

    pub fn has_seen(&self, needle: impl AsRef<[u8]>) -> bool {
        self.written().iter().any(|bytes| contains(bytes, needle.as_ref()))
    }

    /// The live records that hold `text`.
    pub async fn holding(&self, text: &str) -> Vec<RecordId> {
        let ids: Vec<_> = self.state.lock().unwrap().written.iter().filter_map(|it| it.0).collect();
        let mut found = Vec::new();
        for id in ids {
            let entry = self.memory.read(id, Source::Primary).await.unwrap();
            found.extend(entry.filter(|it| contains(&it.record, text.as_bytes())).map(|_| id));
        }
        found
    }

    pub async fn lose(&self, id: RecordId) {
        assert!(self.memory.remove(id, &[]).await.unwrap());
    }

    pub async fn damage(&self, id: RecordId) {
        let garbage = Arc::from(&b"?"[..]);
        let put = Put::new(id, &garbage, 200 * DAY).condition(Condition::Prefix(&[]));
        assert_eq!(self.memory.write(put).await.unwrap(), Write::Done);
    }

    /// A copy of the last write to the index, which lands when it is awaited.
    pub fn late_copy_of_last_entry(&self) -> impl Future<Output = ()> {
        let (list, key, entry, due_in) = self.state.lock().unwrap().last_put.clone().unwrap();
        async move { self.lists().put(list, key, entry, due_in).await.unwrap() }
    }

    /// Waits for the next write to the index, which lands only once the result is dropped.
    pub async fn hold_next_entry(&self) -> oneshot::Sender<()> {
        let ((has_come, comes), (gate, may_land)) = (oneshot::channel(), oneshot::channel());
        self.state.lock().unwrap().held_entry = Some((has_come, may_land));
        comes.await.unwrap();
        gate
    }

    /// Reads of `id` fail from now on, as on a dead shard.
    pub fn cut_off(&self, id: RecordId) {
        self.state.lock().unwrap().unreachable.insert(id);
    }

    /// The same for the list that was written to last.
    pub fn cut_off_last_list(&self) {
        let state = &mut *self.state.lock().unwrap();
        state.unreachable_list = state.last_put.as_ref().map(|(list, ..)| *list);
    }

    /// The replica confirms no record of this kind, as `docs/format.md` has their letters.
    pub fn leave_unconfirmed(&self, kind: Option<u8>) {
        self.state.lock().unwrap().unconfirmed_kind = kind;
    }

    /// Loses every write that has not been confirmed.
    pub async fn fail_over(&self) {
        let on_replica = std::mem::take(&mut self.state.lock().unwrap().on_replica);
        for (id, entry) in on_replica {
            self.memory.remove(id, &[]).await.unwrap();
            if let Some(Entry { record, remaining, .. }) = entry {
                // Any lease is over by the time that the replica has taken over.
                let lifetime = remaining.saturating_sub(MINUTE);
                self.memory.write(Put::new(id, &Arc::from(&*record), lifetime)).await.unwrap();
            }
        }
    }

    /// Each write of a record takes this long to land.
    pub fn delay_writes(&self, latency: Duration) {
        self.state.lock().unwrap().latency = latency;
    }

    fn note(&self, id: Option<RecordId>, bytes: &Arc<[u8]>) -> Duration {
        let state = &mut *self.state.lock().unwrap();
        assert!(state.written.len() < MAX_WRITES, "the engine writes without a pause");
        state.written.push((id, Arc::clone(bytes)));
        state.latency
    }

    fn lists(&self) -> &dyn Index {
        self.memory.index().unwrap()
    }
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

impl Store for Spy {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let latency = self.note(Some(put.id), put.record);
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        let before = self.memory.read(put.id, Source::Primary).await?;
        let written = self.memory.write(put).await?;
        let state = &mut *self.state.lock().unwrap();
        if state.unconfirmed_kind == Some(put.record[1]) {
            state.on_replica.entry(put.id).or_insert(before);
            return Err(StoreError::Failed("too few replicas have it".into()));
        }
        if written == Write::Done {
            state.on_replica.remove(&put.id);
        }
        Ok(written)
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        if self.state.lock().unwrap().unreachable.contains(&id) {
            return Err(StoreError::Unreachable("its shard is down".into()));
        }
        self.memory.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.memory.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }
}

impl Index for Spy {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>, due_in: Duration) -> Answer<'_, ()> {
        self.note(None, &entry);
        self.state.lock().unwrap().last_put = Some((list, key, Arc::clone(&entry), due_in));
        let held = self.state.lock().unwrap().held_entry.take();
        Box::pin(async move {
            if let Some((has_come, may_land)) = held {
                has_come.send(()).unwrap();
                let _ = may_land.await;
            }
            self.lists().put(list, key, entry, due_in).await
        })
    }

    fn delete(&self, list: u64, key: u64) -> Answer<'_, ()> {
        self.lists().delete(list, key)
    }

    fn scan(&self, list: u64, cursor: u64) -> Answer<'_, Page> {
        self.lists().scan(list, cursor)
    }

    fn by_time(&self, list: u64, window: Window) -> Answer<'_, Vec<Scheduled>> {
        if self.state.lock().unwrap().unreachable_list == Some(list) {
            return Box::pin(async { Err(StoreError::Unreachable("its shard is down".into())) });
        }
        self.lists().by_time(list, window)
    }

    fn count(&self, list: u64) -> Answer<'_, u64> {
        self.lists().count(list)
    }

    fn records(&self, cursor: Option<Bytes>) -> Answer<'_, RecordPage> {
        self.lists().records(cursor)
    }
}
