//! A store whose writes fail as a test says, in front of a real one.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use idem_runtime::{
    Idempotency, MemoryStore, Once, OnceError, Refusal, Store, StoreError,
    store::{
        Admission, Condition, Entry, Index, Operations, Priority, Put, RecordId, Source, Write,
        operations::{Changed, Reply},
    },
};

use crate::harness::operations::{Intercept, Intercepted, OperationRead, OperationWrite};

/// What becomes of a write.
#[derive(Clone, Copy)]
pub enum Fault {
    None,
    Fail(fn() -> StoreError),
    /// It fails after this many milliseconds.
    FailAfter(u64, fn() -> StoreError),
    /// It lands, and the connection breaks before the reply.
    LoseReply,
    /// It lands, and its reply takes this many milliseconds.
    DelayReply(u64),
    /// It lands twice, and gets the second reply.
    Repeat,
    /// It gets no reply, and lands when the test calls `deliver_held`.
    Hold,
    /// It waits for the large writes before it, on a link of this many bytes a second.
    Queue(u32),
}

pub const DOWN: Fault = Fault::Fail(|| StoreError::Unreachable("down".into()));
pub const REJECTED: Fault = Fault::Fail(|| StoreError::Rejected("no".into()));
/// It takes a moment, so that a loop without a pause cannot stop the paused clock.
pub const DENIED: Fault = Fault::FailAfter(1, || StoreError::Denied("wrong password".into()));

/// A write, as the store got it.
#[derive(Clone)]
pub struct Sent {
    id: RecordId,
    pub record: Arc<[u8]>,
    pub lifetime: Duration,
    pub replaces: Option<Vec<u8>>,
    allows_absent: bool,
    pub priority: Priority,
    /// For such a write, `record` has the bytes that tell most about it.
    pub operation: Option<OperationWrite>,
}

impl Sent {
    pub fn is_running(&self) -> bool {
        self.operation.as_ref().map_or(self.is(b'r'), OperationWrite::is_lease)
    }

    /// `kind` is the record's letter in `docs/format.md`.
    pub fn is(&self, kind: u8) -> bool {
        self.record.get(1) == Some(&kind)
    }

    async fn deliver(&self, store: &impl Store) -> Result<Write, StoreError> {
        if let Some(write) = self.operation.clone() {
            return Ok(match write.deliver(store.operations().unwrap()).await? {
                Changed::Done => Write::Done,
                Changed::Conflict => Write::Missing,
                Changed::SubjectTaken => Write::Blocked(Default::default()),
            });
        }
        let condition = match (self.replaces.as_deref(), self.allows_absent) {
            (None, _) => Condition::Absent,
            (Some(prefix), true) => Condition::AbsentOrPrefix(prefix),
            (Some(prefix), false) => Condition::Prefix(prefix),
        };
        let put = Put::new(self.id, &self.record, self.lifetime);
        store.write(put.condition(condition).priority(self.priority)).await
    }
}

type Script = Box<dyn FnMut(&Sent) -> Fault + Send>;

pub struct Scripted<S = MemoryStore>(Arc<Shared<S>>, Intercepted<Calls<S>>);

pub struct Calls<S>(Arc<Shared<S>>);

struct Shared<S> {
    store: S,
    admission: OnceLock<Admission>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    script: Option<Script>,
    held: Vec<Sent>,
    sent: Vec<Sent>,
    reads: usize,
    read_delay: Option<Duration>,
    removals: usize,
    link_free_at: Option<tokio::time::Instant>,
    /// What reads get in place of the truth.
    stale: Option<Entry>,
    withholds: bool,
    hides_index: bool,
}

impl Scripted {
    /// A memory store, and an instance that uses it.
    pub fn new() -> (Self, Idempotency) {
        let store = Self::around(MemoryStore::new());
        (store.clone(), Idempotency::new(store))
    }

    pub fn inner(&self) -> MemoryStore {
        self.0.store.clone()
    }

    /// Another instance, which meets no faults.
    pub fn healthy(&self) -> Idempotency {
        Idempotency::new(self.0.store.clone())
    }
}

impl<S: Store> Scripted<S> {
    pub fn around(store: S) -> Self {
        Self::of(Arc::new(Shared { store, admission: OnceLock::new(), state: Mutex::default() }))
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    pub fn on_writes(&self, script: impl FnMut(&Sent) -> Fault + Send + 'static) {
        self.state().script = Some(Box::new(script));
    }

    /// Renewals count as claims here.
    pub fn on_claims(&self, fault: Fault) {
        self.on_writes(move |sent| if sent.is_running() { fault } else { Fault::None });
    }

    /// A request first sends a plain claim, and only then one that replaces what was in its way.
    pub fn on_takeovers(&self, fault: Fault) {
        let is_takeover = |sent: &Sent| sent.is_running() && sent.replaces.is_some();
        self.on_writes(move |sent| if is_takeover(sent) { fault } else { Fault::None });
    }

    pub fn on_outcomes(&self, fault: Fault) {
        self.on_writes(move |sent| if sent.is_running() { Fault::None } else { fault });
    }

    /// The next writes of this kind meet `faults`, one each.
    pub fn on_next<const N: usize>(&self, kind: u8, faults: [Fault; N]) {
        let mut faults = faults.into_iter();
        self.on_writes(move |sent| {
            if sent.is(kind) { faults.next().unwrap_or(Fault::None) } else { Fault::None }
        });
    }

    pub fn queue_with(&self, admission: Admission) {
        self.0.admission.set(admission).unwrap();
    }

    pub fn delay_reads(&self, delay: Duration) {
        self.state().read_delay = Some(delay);
    }

    pub fn heal(&self) {
        let mut state = self.state();
        (state.script, state.stale) = (None, None);
    }

    pub fn withhold_responses(&self) {
        self.state().withholds = true;
    }

    pub fn hide_index(&self) {
        self.state().hides_index = true;
    }

    pub fn answer_reads_with(&self, stale: Entry) {
        self.state().stale = Some(stale);
    }

    pub async fn deliver_held(&self) -> Vec<Write> {
        let held = std::mem::take(&mut self.state().held);
        let mut replies = Vec::new();
        for sent in held {
            replies.push(sent.deliver(&self.0.store).await.unwrap());
        }
        replies
    }

    /// How many writes of at least this size were sent.
    pub fn writes_of(&self, bytes: usize) -> usize {
        self.state().sent.iter().filter(|sent| sent.record.len() >= bytes).count()
    }

    /// The writes that were sent with a record of this kind.
    pub fn sent(&self, kind: u8) -> Vec<Sent> {
        self.state().sent.iter().filter(|sent| sent.is(kind)).cloned().collect()
    }

    pub fn reads(&self) -> usize {
        self.state().reads
    }

    pub fn removals(&self) -> usize {
        self.state().removals
    }
}

impl<S> Scripted<S> {
    fn of(shared: Arc<Shared<S>>) -> Self {
        Self(Arc::clone(&shared), Intercepted(Calls(shared)))
    }
}

impl<S> Clone for Scripted<S> {
    fn clone(&self) -> Self {
        Self::of(Arc::clone(&self.0))
    }
}

impl<S: Store> Intercept for Calls<S> {
    fn inner(&self) -> &dyn Operations {
        self.0.store.operations().unwrap()
    }

    fn write(&self, write: OperationWrite) -> Reply<'_, Changed> {
        let sent = Sent {
            id: write.id().key,
            record: write.parts().into_iter().next().unwrap_or_default(),
            lifetime: Duration::ZERO,
            replaces: Some(Vec::new()),
            allows_absent: false,
            priority: if let OperationWrite::Renew(..) = write {
                Priority::Renewal
            } else {
                Priority::Begun
            },
            operation: Some(write),
        };
        Box::pin(async move {
            Ok(match Scripted::of(Arc::clone(&self.0)).send(sent).await? {
                Write::Done => Changed::Done,
                Write::Missing => Changed::Conflict,
                _ => Changed::SubjectTaken,
            })
        })
    }

    fn before_read(&self, read: OperationRead) -> Reply<'_, ()> {
        Box::pin(async move {
            if let OperationRead::Load(_) = read {
                Scripted::of(Arc::clone(&self.0)).count_read().await;
            }
            Ok(())
        })
    }
}

impl<S: Store> Scripted<S> {
    async fn send(&self, sent: Sent) -> Result<Write, StoreError> {
        self.state().sent.push(sent.clone());
        let fault = self.state().script.as_mut().map_or(Fault::None, |script| script(&sent));
        match fault {
            Fault::None => {}
            Fault::Fail(error) => return Err(error()),
            Fault::FailAfter(millis, error) => {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                return Err(error());
            }
            Fault::LoseReply => {
                sent.deliver(&self.0.store).await?;
                return Err(StoreError::Interrupted("broken pipe".into()));
            }
            Fault::DelayReply(millis) => {
                let reply = sent.deliver(&self.0.store).await;
                tokio::time::sleep(Duration::from_millis(millis)).await;
                return reply;
            }
            Fault::Repeat => drop(sent.deliver(&self.0.store).await?),
            Fault::Hold => {
                self.state().held.push(sent.clone());
                std::future::pending::<()>().await;
            }
            Fault::Queue(rate) => {
                // Bytes that were sent take up the link even if their sender gives up.
                let now = tokio::time::Instant::now();
                let start = self.state().link_free_at.map_or(now, |free_at| free_at.max(now));
                let arrival = start + Duration::from_secs(sent.record.len() as u64) / rate;
                self.state().link_free_at = Some(arrival);
                tokio::time::sleep_until(arrival).await;
            }
        }
        sent.deliver(&self.0.store).await
    }

    async fn count_read(&self) {
        self.state().reads += 1;
        let delay = self.state().read_delay;
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
    }
}

impl<S: Store> Store for Scripted<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let Put { id, record, lifetime, condition, priority, .. } = put;
        let (replaces, allows_absent) =
            (condition.prefix().map(Vec::from), condition.allows_absent());
        let sent = Sent {
            id,
            record: record.clone(),
            lifetime,
            replaces,
            allows_absent,
            priority,
            operation: None,
        };
        self.send(sent).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.count_read().await;
        let stale = self.state().stale.clone().filter(|_| source == Source::Any);
        match stale {
            Some(entry) => Ok(Some(entry)),
            None => self.0.store.read(id, source).await,
        }
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.state().removals += 1;
        self.0.store.remove(id, prefix).await
    }

    fn withholds_unstored_responses(&self) -> bool {
        self.state().withholds
    }

    fn admission(&self) -> Option<&Admission> {
        self.0.admission.get()
    }

    fn index(&self) -> Option<&dyn Index> {
        self.0.store.index().filter(|_| !self.state().hides_index)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(&self.1)
    }
}

/// Runs work whose value is `text`.
pub async fn answer(once: Once, text: impl Into<String>) -> Result<String, Refusal> {
    let work = std::future::ready(Ok::<_, ()>(text.into()));
    once.run(work).await.map_err(|error| match error {
        OnceError::Refused(refusal) => refusal,
        other => panic!("{other:?}"),
    })
}

/// Leaves the key 1 of `work` released, by failing under it.
pub async fn release(idempotency: &Idempotency) {
    idempotency.once("work", 1).run(async { Err::<String, _>(()) }).await.unwrap_err();
}
