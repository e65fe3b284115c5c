//! A memory store that notes all that it is given, and in which a test can lose or damage records.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::future::OptionFuture;
use idem_runtime::{
    Idempotency, MemoryStore, Store, StoreError,
    store::{
        Entry, Index, Operations, Put, RecordId, Source, Write,
        operations::{Changed, Loaded, Next, Reply, Which},
    },
};

use crate::harness::operations::{Intercept, Intercepted, OperationRead, OperationWrite};

/// Only a loop without a pause writes more, and that would keep a paused clock from moving.
const MAX_WRITES: usize = 20_000;

#[derive(Clone)]
pub struct Spy(Arc<Intercepted<Shared>>);

#[derive(Default)]
pub struct Shared {
    memory: MemoryStore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    written: Vec<(RecordId, Arc<[u8]>)>,
    operation_writes: Vec<OperationWrite>,
    /// The name of each call, but for the looks at the queues.
    calls: Vec<&'static str>,
    unreachable: HashSet<RecordId>,
    unreachable_queue: Option<u64>,
    largest_claim: Option<usize>,
    claim_time: Duration,
    /// The checkpoints that hold this text read as garbage.
    damaged: Option<&'static str>,
    latency: Duration,
    /// How much longer each `find` takes than the one before it, and how long the last took.
    find_times: (Duration, Duration),
}

impl Default for Spy {
    fn default() -> Self {
        Self(Arc::new(Intercepted(Shared::default())))
    }
}

impl Spy {
    pub fn idempotency(&self) -> Idempotency {
        Idempotency::new(self.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.state()
    }

    fn memory(&self) -> &MemoryStore {
        &self.0.0.memory
    }

    /// The names of the calls since this was last asked.
    pub fn take_calls(&self) -> String {
        std::mem::take(&mut self.state().calls).join(" ")
    }

    /// Makes the store read the lists that it is asked for together at moments that are `gap` apart.
    pub fn spread_finds(&self, gap: Duration) {
        self.state().find_times.0 = gap;
    }

    pub fn has_seen(&self, needle: impl AsRef<[u8]>) -> bool {
        self.state().written.iter().any(|(_, bytes)| contains(bytes, needle.as_ref()))
    }

    /// Whether a live record, or an operation that is still kept, holds `text`.
    pub async fn holds(&self, text: &str) -> bool {
        let ids: HashSet<_> = self.state().written.iter().map(|it| it.0).collect();
        let mut held = Vec::new();
        for id in ids {
            held.extend(self.memory().read(id, Source::Primary).await.unwrap().map(|it| it.record));
            let loaded = self.0.0.inner().load(Which::Key(id), Source::Primary).await.unwrap();
            held.extend(
                loaded
                    .into_iter()
                    .flat_map(|it| it.checkpoints.into_iter().chain([it.stored.body])),
            );
        }
        held.iter().any(|bytes| contains(bytes, text.as_bytes()))
    }

    /// Loses a key's record, and nothing else.
    pub async fn lose(&self, id: RecordId) {
        assert!(self.memory().remove(id, &[]).await.unwrap());
    }

    pub fn fail_claims_of_more_than(&self, count: usize) {
        self.state().largest_claim = Some(count);
    }

    pub fn delay_claims(&self, time: Duration) {
        self.state().claim_time = time;
    }

    pub fn damage_checkpoints_with(&self, text: &'static str) {
        self.state().damaged = Some(text);
    }

    /// Lets a copy of each write to an operation land once more.
    pub async fn deliver_late_copies(&self) {
        let writes = self.state().operation_writes.clone();
        for write in writes {
            let _ = write.deliver(self.0.0.inner()).await.unwrap();
        }
    }

    /// The key and its operations cannot be read from now on, as on a dead shard.
    pub fn cut_off(&self, id: RecordId) {
        self.state().unreachable.insert(id);
    }

    /// The same for the queue that was written to last.
    pub fn cut_off_last_queue(&self) {
        let state = &mut *self.state();
        let nexts = state.operation_writes.iter().rev().filter_map(|it| Some(it.state()?.next));
        state.unreachable_queue = nexts.into_iter().find_map(|next| match next {
            Next::Leased { queue, .. } | Next::Due { queue, .. } => Some(queue),
            _ => None,
        });
    }

    /// Each write takes this long to land.
    pub fn delay_writes(&self, latency: Duration) {
        self.state().latency = latency;
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    async fn note(&self, call: &'static str, id: RecordId, parts: Vec<Arc<[u8]>>) {
        let latency = {
            let state = &mut *self.state();
            assert!(state.written.len() < MAX_WRITES, "the engine writes without a pause");
            state.written.extend(parts.into_iter().map(|part| (id, part)));
            state.calls.push(call);
            state.latency
        };
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
    }
}

fn contains(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

fn down<T>() -> Result<T, StoreError> {
    Err(StoreError::Unreachable("its shard is down".into()))
}

impl Store for Spy {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.0.0.note("write", put.id, vec![Arc::clone(put.record)]).await;
        self.memory().write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.state().calls.push("read");
        if self.state().unreachable.contains(&id) {
            return down();
        }
        self.memory().read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.state().calls.push("remove");
        self.memory().remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        self.memory().index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&*self.0)
    }
}

impl Intercept for Shared {
    fn inner(&self) -> &dyn Operations {
        self.memory.operations().unwrap()
    }

    fn write(&self, write: OperationWrite) -> Reply<'_, Changed> {
        let call = match write {
            OperationWrite::Begin(_) => "begin",
            OperationWrite::Append(..) => "append",
            OperationWrite::Renew(..) => "renew",
            OperationWrite::Save(_) => "save",
            OperationWrite::Finish(..) => "finish",
        };
        self.state().operation_writes.push(write.clone());
        Box::pin(async move {
            self.note(call, write.id().key, write.parts()).await;
            write.deliver(self.inner()).await
        })
    }

    fn before_read(&self, read: OperationRead) -> Reply<'_, ()> {
        let state = &mut *self.state();
        let mut time = Duration::ZERO;
        let is_down = match read {
            OperationRead::Load(which) => {
                state.calls.push("load");
                matches!(which, Which::Id(id) if state.unreachable.contains(&id.key))
            }
            OperationRead::Claim { queue, limit } => {
                state.calls.push("claim");
                time = state.claim_time;
                state.unreachable_queue == Some(queue)
                    || state.largest_claim.is_some_and(|largest| limit > largest)
            }
            OperationRead::NextDue(queue) => state.unreachable_queue == Some(queue),
            OperationRead::Find => {
                state.find_times.1 += state.find_times.0;
                time = state.find_times.1;
                false
            }
        };
        let pause = (!time.is_zero()).then(|| tokio::time::sleep(time));
        Box::pin(async move {
            OptionFuture::from(pause).await;
            if is_down { down() } else { Ok(()) }
        })
    }

    fn after_load(&self, loaded: &mut Loaded) {
        let Some(text) = self.state().damaged else { return };
        for checkpoint in loaded.checkpoints.iter_mut().filter(|it| contains(it, text.as_bytes())) {
            *checkpoint = "?".into();
        }
    }
}
