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

use super::dialect::Put;
use crate::{
    background::{Budget, Load},
    store::{Priority, StoreError, Write},
};

/// A batch ends with the record that takes it past this.
const MAX_BYTES: usize = 256 << 10;

pub(super) type Outcome = Result<Write, StoreError>;

/// Writes of one priority keep their order.
type Place = (Priority, u64);

pub(super) struct Queue {
    state: Mutex<State>,
    max_workers: usize,
    max_writes: usize,
    budget: Budget,
}

#[derive(Default)]
struct State {
    jobs: BTreeMap<Place, Job>,
    arrivals: u64,
    workers: usize,
    has_lone_write: bool,
}

/// A write, and the way to its caller.
pub(super) struct Job {
    pub(super) put: Put,
    reply: oneshot::Sender<Option<Outcome>>,
}

impl Job {
    pub(super) fn answer(self, outcome: Outcome) {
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

impl Queue {
    pub(super) fn new(max_workers: usize, max_writes: usize) -> Arc<Self> {
        let budget = Budget::new("batch", Load { jobs: max_workers, bytes: 0 });
        Arc::new(Self { state: Mutex::default(), max_workers, max_writes, budget })
    }

    /// Lets a write pass the queue if no other is on its way, as there is then nobody to share with.
    pub(super) fn pass_if_idle(&self) -> Option<LoneWrite<'_>> {
        let mut state = self.state.lock();
        let is_idle = state.workers == 0 && !std::mem::replace(&mut state.has_lone_write, true);
        is_idle.then(|| LoneWrite(self))
    }

    /// Queues `put`, and spawns `work` if there is room for another worker.
    pub(super) fn submit<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        put: Put,
        work: impl FnOnce(Worker) -> F,
    ) -> Queued<'_> {
        let (reply, outcome) = oneshot::channel();
        let mut state = self.state.lock();
        state.arrivals += 1;
        let place = (put.priority, state.arrivals);
        state.jobs.insert(place, Job { put, reply });
        let starts = state.workers < self.max_workers;
        state.workers += usize::from(starts);
        drop(state);
        if starts {
            self.budget.admit().spawn(work(Worker { queue: Arc::clone(self), has_left: false }));
        }
        Queued { queue: self, place, outcome }
    }
}

pub(super) struct LoneWrite<'a>(&'a Queue);

impl Drop for LoneWrite<'_> {
    fn drop(&mut self) {
        self.0.state.lock().has_lone_write = false;
    }
}

/// A caller's side of a write. Dropping it withdraws the write, unless a worker has that.
pub(super) struct Queued<'a> {
    queue: &'a Queue,
    place: Place,
    outcome: oneshot::Receiver<Option<Outcome>>,
}

impl Queued<'_> {
    /// `None` if the write was handed back. This may be cancelled and called again.
    pub(super) async fn outcome(&mut self) -> Option<Outcome> {
        let ended = |_| Some(Err(StoreError::Failed("the batch's runtime has ended".into())));
        (&mut self.outcome).await.unwrap_or_else(ended)
    }

    /// Says whether the write was still waiting, and so will never be sent.
    pub(super) fn withdraw(&self) -> bool {
        self.queue.state.lock().jobs.remove(&self.place).is_some()
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// One of a queue's places for workers.
pub(super) struct Worker {
    queue: Arc<Queue>,
    has_left: bool,
}

impl Worker {
    /// With nothing to do, the worker gives up its place in the same step, so no write is stranded.
    pub(super) fn has_work(&mut self) -> bool {
        let mut state = self.queue.state.lock();
        if state.jobs.is_empty() && !std::mem::replace(&mut self.has_left, true) {
            state.workers -= 1;
        }
        !self.has_left
    }

    /// The first writes in line. No id is in a batch twice.
    pub(super) fn take_batch(&self) -> Vec<Job> {
        let mut state = self.queue.state.lock();
        let (mut ids, mut bytes) = (HashSet::new(), 0);
        let mut batch = Vec::new();
        while batch.len() < self.queue.max_writes
            && bytes < MAX_BYTES
            && let Some(first) = state.jobs.first_entry()
            && ids.insert(first.get().put.id)
        {
            bytes += first.get().put.record.len();
            batch.push(first.remove());
        }
        batch
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.has_left {
            self.queue.state.lock().workers -= 1;
        }
    }
}

/// Tells each caller of `batch` about an error that they share.
pub(super) fn fail(batch: Vec<Job>, error: &StoreError) {
    for job in batch {
        job.answer(Err(error.duplicate()));
    }
}
