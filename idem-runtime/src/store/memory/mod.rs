mod operations;

use std::{
    collections::BTreeMap,
    fmt,
    future::ready,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hashbrown::{HashMap, hash_map};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    Entry, Index, Page, Priority, Put, RecordId, RecordPage, Source, Store, StoreError, Write,
    index::{HEAD_BYTES, PAGE_SIZE},
    operations::Operations,
};
use crate::background::Singleton;

/// With this many, a million records make tables small enough to grow or sweep in microseconds.
const SHARDS: usize = 1024;
/// What a record takes beyond its bytes: its place in a table, and its allocation's header.
const OVERHEAD: usize = 120;
/// The sweeper takes this many steps to visit every shard, one every `SWEEP_PAUSE`.
const SWEEP_STEPS: usize = 16;
const SWEEP_PAUSE: Duration = Duration::from_millis(60);
/// While nothing expires, the sweeper wakes this often, to see whether the store has been dropped.
const LONGEST_REST: Duration = Duration::from_secs(60);

/// A store in this process's memory. Clones share their records.
///
/// It protects one process, until that process ends. When it is full, new keys get 503 while
/// replays go on: it never evicts a live record. An expired record's memory is freed within about
/// a second.
#[derive(Clone)]
pub struct MemoryStore(Arc<Memory>);

struct Memory {
    shards: Box<[Mutex<Shard>]>,
    capacity: usize,
    used: AtomicUsize,
    epoch: Instant,
    sweeper: Singleton,
    /// No slot expires before this, apart from those of shards that the sweeper is about to visit.
    next_expiry: AtomicU64,
    expires_sooner: Arc<Notify>,
    lists: Mutex<HashMap<u64, List>>,
    operations: Mutex<operations::Table>,
}

/// Milliseconds since [`Memory::epoch`].
type Tick = u64;

struct Shard {
    slots: HashMap<RecordId, Slot>,
    /// No slot expires before this.
    next_expiry: Tick,
}

struct Slot {
    record: Arc<[u8]>,
    expiry: Tick,
}

impl Slot {
    fn size(&self) -> usize {
        self.record.len() + OVERHEAD
    }

    fn share(&self) -> Bytes {
        Bytes::from_owner(Arc::clone(&self.record))
    }
}

impl MemoryStore {
    /// A store of 256 MiB.
    pub fn new() -> Self {
        Self::with_capacity(256 << 20)
    }

    /// A store that refuses new keys once its records take `bytes`.
    ///
    /// A request that is already running always gets to store its response, so the store can go
    /// past `bytes` by the responses of the requests that were in flight when it filled.
    pub fn with_capacity(bytes: usize) -> Self {
        let shard = |_| Mutex::new(Shard { slots: HashMap::new(), next_expiry: Tick::MAX });
        Self(Arc::new(Memory {
            shards: (0..SHARDS).map(shard).collect(),
            capacity: bytes,
            used: AtomicUsize::new(0),
            epoch: Instant::now(),
            sweeper: Singleton::new("sweeper"),
            next_expiry: AtomicU64::new(Tick::MAX),
            expires_sooner: Arc::default(),
            lists: Mutex::default(),
            operations: Mutex::default(),
        }))
    }

    /// The bytes that count against the capacity now.
    pub fn used_bytes(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// [`Store::write`] without a future. Its only error is [`StoreError::Full`].
    pub(crate) fn write_at_once(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.0.sweeper.ensure(|| keep_sweeping(Arc::downgrade(&self.0)));
        self.0.write(put).or_else(|_full| {
            self.0.make_room(put.record.len() + OVERHEAD);
            self.0.write(put)
        })
    }
}

impl Memory {
    fn now(&self) -> Tick {
        let elapsed = self.epoch.elapsed();
        elapsed.as_secs() * 1000 + Tick::from(elapsed.subsec_millis())
    }

    fn shard(&self, id: RecordId) -> &Mutex<Shard> {
        let [low, high, ..] = *id.as_bytes();
        &self.shards[usize::from(u16::from_le_bytes([low, high])) % SHARDS]
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.used.load(Relaxed).saturating_add(bytes) <= self.capacity
    }

    fn write(&self, put: Put) -> Result<Write, StoreError> {
        let now = self.now();
        let mut shard = self.shard(put.id).lock();
        let place = shard.slots.entry(put.id);
        let held = match &place {
            hash_map::Entry::Occupied(held) => Some(held.get()),
            hash_map::Entry::Vacant(_) => None,
        };
        let live = held.filter(|held| held.expiry > now);
        if !put.condition.is_met_by(live.map(|live| &*live.record)) {
            return Ok(live.map_or(Write::Missing, |live| Write::Blocked(live.share())));
        }
        let freed = held.map_or(0, Slot::size);
        let expiry = now.saturating_add(super::millis(put.lifetime).unsigned_abs());
        let slot = Slot { record: Arc::clone(put.record), expiry };
        if put.priority == Priority::New && !self.has_room(slot.size()) {
            return Err(StoreError::Full);
        }
        self.used.fetch_add(slot.size().wrapping_sub(freed), Relaxed);
        place.insert(slot);
        shard.next_expiry = shard.next_expiry.min(expiry);
        if expiry < self.next_expiry.load(Relaxed) {
            self.next_expiry.fetch_min(expiry, Relaxed);
            self.expires_sooner.notify_one();
        }
        Ok(Write::Done)
    }

    /// Returns when the shard's next slot expires.
    fn sweep(&self, shard: &Mutex<Shard>, now: Tick) -> Tick {
        let mut shard = shard.lock();
        if shard.next_expiry > now {
            return shard.next_expiry;
        }
        let (mut freed, mut next_expiry) = (0, Tick::MAX);
        shard.slots.retain(|_, slot| {
            match slot.expiry > now {
                true => next_expiry = next_expiry.min(slot.expiry),
                false => freed += slot.size(),
            }
            slot.expiry > now
        });
        shard.next_expiry = next_expiry;
        if shard.slots.len() < shard.slots.capacity().div_ceil(4) {
            shard.slots.shrink_to_fit();
        }
        self.used.fetch_sub(freed, Relaxed);
        next_expiry
    }

    /// Frees expired records until `bytes` fit, without waiting for the sweeper.
    fn make_room(&self, bytes: usize) {
        self.delete_expired_operations();
        let now = self.now();
        for shard in self.shards.iter().take_while(|_| !self.has_room(bytes)) {
            self.sweep(shard, now);
        }
    }
}

/// It rests while nothing expires, so that a test on paused time can pass days quickly.
async fn keep_sweeping(store: Weak<Memory>) {
    loop {
        let Some(memory) = store.upgrade() else { return };
        let rest = memory.next_expiry.load(Relaxed).saturating_sub(memory.now());
        if rest > 0 {
            let expires_sooner = Arc::clone(&memory.expires_sooner);
            drop(memory);
            let rest = Duration::from_millis(rest).min(LONGEST_REST);
            let _ = timeout(rest, expires_sooner.notified()).await;
            continue;
        }
        memory.next_expiry.store(Tick::MAX, Relaxed);
        drop(memory);
        for step in 0..SWEEP_STEPS {
            sleep(SWEEP_PAUSE).await;
            let Some(memory) = store.upgrade() else { return };
            let now = memory.now();
            for shard in memory.shards.iter().skip(step).step_by(SWEEP_STEPS) {
                memory.next_expiry.fetch_min(memory.sweep(shard, now), Relaxed);
            }
        }
    }
}

impl Store for MemoryStore {
    fn write(&self, put: Put<'_>) -> impl Future<Output = Result<Write, StoreError>> + Send {
        ready(self.write_at_once(put))
    }

    async fn read(&self, id: RecordId, _: Source) -> Result<Option<Entry>, StoreError> {
        let now = self.0.now();
        let shard = self.0.shard(id).lock();
        let live = shard.slots.get(&id).filter(|slot| slot.expiry > now);
        Ok(live.map(|slot| Entry::new(slot.share(), Duration::from_millis(slot.expiry - now))))
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        let now = self.0.now();
        match self.0.shard(id).lock().slots.entry(id) {
            hash_map::Entry::Occupied(held)
                if held.get().expiry > now && held.get().record.starts_with(prefix) =>
            {
                self.0.used.fetch_sub(held.remove().size(), Relaxed);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(&*self.0)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&*self.0)
    }
}

/// Each entry stands for a route or a record, so these need no cap of their own.
type List = BTreeMap<u64, Bytes>;

impl Memory {
    fn with_list<T: Send + 'static>(
        &self,
        list: u64,
        call: impl FnOnce(&mut List) -> T,
    ) -> BoxFuture<'_, Result<T, StoreError>> {
        Box::pin(ready(Ok(call(self.lists.lock().entry(list).or_default()))))
    }
}

impl Index for Memory {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> BoxFuture<'_, Result<(), StoreError>> {
        self.with_list(list, |list| drop(list.insert(key, Bytes::from_owner(entry))))
    }

    fn delete(&self, list: u64, key: u64) -> BoxFuture<'_, Result<(), StoreError>> {
        self.with_list(list, |list| drop(list.remove(&key)))
    }

    fn scan(&self, list: u64, cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.with_list(list, |list| {
            let mut rest = list.range(cursor..);
            let entries = rest.by_ref().take(PAGE_SIZE).map(|(_, entry)| entry.clone());
            Page::new(entries.collect(), rest.next().map(|(key, _)| *key))
        })
    }

    /// A page is one shard, and the cursor is its number.
    fn records(&self, cursor: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>> {
        let at = cursor.and_then(|cursor| cursor.first_chunk().copied());
        let (at, now) = (at.map_or(0, usize::from_be_bytes) % SHARDS, self.now());
        let shard = self.shards[at].lock();
        let live = shard.slots.iter().filter(|(_, slot)| slot.expiry > now);
        let heads =
            live.map(|(id, slot)| (*id, slot.share().slice(..slot.record.len().min(HEAD_BYTES))));
        let next = (at + 1 < SHARDS).then(|| Bytes::from_owner((at + 1).to_be_bytes()));
        Box::pin(ready(Ok(RecordPage::new(heads.collect(), next))))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("used_bytes", &self.used_bytes())
            .field("capacity", &self.0.capacity)
            .finish()
    }
}
