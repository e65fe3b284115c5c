//! Gathers concurrent writes into batches.
//!
//! No timer is involved. A write that finds a worker's place free starts that worker, and the
//! writes that arrive while it is busy form its next batch.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::pool::Lane;
use crate::{
    background::{Budget, Load},
    identity::RecordId,
    store::{Priority, StoreError},
};

/// A batch ends with the write that takes it past this.
const MAX_BYTES: usize = 256 << 10;

/// A write of a record, or of an operation.
pub(super) trait Queueable: Clone + Send + Sync + 'static {
    type Answer: Clone + Send + 'static;

    /// No batch has two writes with the same key.
    fn key(&self) -> RecordId;

    fn priority(&self) -> Priority;

    /// How many bytes it stores.
    fn size(&self) -> usize;

    fn lane(&self) -> Lane {
        if self.priority() == Priority::Renewal { Lane::Renewal } else { Lane::Shared }
    }
}

pub(super) type Outcome<W> = Result<<W as Queueable>::Answer, StoreError>;

/// Writes of one priority keep their order.
type Place = (Priority, u64);

pub(super) struct Queue<W: Queueable> {
    state: Mutex<State<W>>,
    max_workers: usize,
    max_writes: usize,
    budget: Budget,
}

struct State<W: Queueable> {
    jobs: BTreeMap<Place, Job<W>>,
    arrivals: u64,
    workers: usize,
    has_lone_write: bool,
}

/// A write, and the way to its caller.
pub(super) struct Job<W: Queueable> {
    pub(super) write: W,
    reply: oneshot::Sender<Option<Outcome<W>>>,
}

impl<W: Queueable> Job<W> {
    pub(super) fn answer(self, outcome: Outcome<W>) {
        let _ = self.reply.send(Some(outcome));
    }

    /// Tells the caller that the write has had no effect, and must be sent alone.
    pub(super) fn hand_back(self) {
        let _ = self.reply.send(None);
    }

    /// Waits until the caller has left.
    pub(super) async fn abandoned(&mut self) {
        self.reply.closed().await;
    }
}

impl<W: Queueable> Queue<W> {
    pub(super) fn new(max_workers: usize, max_writes: usize) -> Arc<Self> {
        let budget = Budget::new("batch", Load { jobs: max_workers, bytes: 0 });
        let state = State { jobs: BTreeMap::new(), arrivals: 0, workers: 0, has_lone_write: false };
        Arc::new(Self { state: Mutex::new(state), max_workers, max_writes, budget })
    }

    /// Lets a write pass the queue if no other is on its way, as there is then nobody to share with.
    pub(super) fn pass_if_idle(&self) -> Option<LoneWrite<'_, W>> {
        let mut state = self.state.lock();
        let is_idle = state.workers == 0 && !std::mem::replace(&mut state.has_lone_write, true);
        is_idle.then(|| LoneWrite(self))
    }

    /// Queues `write`, and spawns `work` if there is room for another worker.
    pub(super) fn submit<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        write: W,
        work: impl FnOnce(Worker<W>) -> F,
    ) -> Queued<'_, W> {
        let (reply, outcome) = oneshot::channel();
        let mut state = self.state.lock();
        state.arrivals += 1;
        let place = (write.priority(), state.arrivals);
        state.jobs.insert(place, Job { write, reply });
        let starts = state.workers < self.max_workers;
        state.workers += usize::from(starts);
        drop(state);
        if starts {
            self.budget.admit().spawn(work(Worker { queue: Arc::clone(self), has_left: false }));
        }
        Queued { queue: self, place, outcome }
    }
}

pub(super) struct LoneWrite<'a, W: Queueable>(&'a Queue<W>);

impl<W: Queueable> Drop for LoneWrite<'_, W> {
    fn drop(&mut self) {
        self.0.state.lock().has_lone_write = false;
    }
}

/// A caller's side of a write. Dropping it withdraws the write, unless a worker has that.
pub(super) struct Queued<'a, W: Queueable> {
    queue: &'a Queue<W>,
    place: Place,
    outcome: oneshot::Receiver<Option<Outcome<W>>>,
}

impl<W: Queueable> Queued<'_, W> {
    /// `None` if the write was handed back. This may be cancelled and called again.
    pub(super) async fn outcome(&mut self) -> Option<Outcome<W>> {
        let ended = |_| Some(Err(StoreError::Failed("the batch's runtime has ended".into())));
        (&mut self.outcome).await.unwrap_or_else(ended)
    }

    /// Says whether the write was still waiting, and so will never be sent.
    pub(super) fn withdraw(&self) -> bool {
        self.queue.state.lock().jobs.remove(&self.place).is_some()
    }
}

impl<W: Queueable> Drop for Queued<'_, W> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// One of a queue's places for workers.
pub(super) struct Worker<W: Queueable> {
    queue: Arc<Queue<W>>,
    has_left: bool,
}

impl<W: Queueable> Worker<W> {
    /// With nothing to do, the worker gives up its place in the same step, so no write is stranded.
    pub(super) fn has_work(&mut self) -> bool {
        let mut state = self.queue.state.lock();
        if state.jobs.is_empty() && !std::mem::replace(&mut self.has_left, true) {
            state.workers -= 1;
        }
        !self.has_left
    }

    /// The first writes in line. No key is in a batch twice.
    pub(super) fn take_batch(&self) -> Vec<Job<W>> {
        let mut state = self.queue.state.lock();
        let (mut ids, mut bytes) = (HashSet::new(), 0);
        let mut batch = Vec::new();
        while batch.len() < self.queue.max_writes
            && bytes < MAX_BYTES
            && let Some(first) = state.jobs.first_entry()
            && ids.insert(first.get().write.key())
        {
            bytes += first.get().write.size();
            batch.push(first.remove());
        }
        batch
    }
}

impl<W: Queueable> Drop for Worker<W> {
    fn drop(&mut self) {
        if !self.has_left {
            self.queue.state.lock().workers -= 1;
        }
    }
}

/// Tells each caller of `batch` about an error that they share.
pub(super) fn fail<W: Queueable>(batch: Vec<Job<W>>, error: &StoreError) {
    for job in batch {
        job.answer(Err(error.duplicate()));
    }
}
