//! The one way to run work that has no caller: every task of the engine and the stores starts here.
//!
//! - A task holds a [`Ticket`] from a [`Budget`], which caps the count and the bytes of its kind of
//!   job and reports both as metrics. The ticket is returned when the task ends or its runtime does.
//! - A job that tries again waits as [`Backoff`] says.
//! - A job that must always be running is a [`Singleton`], which outlives the runtime that first
//!   started it.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::telemetry;

/// An amount of background work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) jobs: usize,
    pub(crate) bytes: usize,
}

/// Accounts for one kind of job. Clones share the account.
#[derive(Clone)]
pub(crate) struct Budget {
    /// The `kind` label of the metrics.
    kind: &'static str,
    cap: Load,
    used: Arc<Used>,
}

/// Names the caller on whose account a job runs.
type Holder = [u8; 8];

/// Every request reads the totals, so they are not behind a lock.
#[derive(Default)]
struct Used {
    jobs: AtomicUsize,
    bytes: AtomicUsize,
    jobs_by_holder: Mutex<HashMap<Holder, usize>>,
}

impl Budget {
    pub(crate) fn new(kind: &'static str, cap: Load) -> Self {
        Self { kind, cap, used: Arc::default() }
    }

    /// A ticket for a job that holds `bytes`, unless that would pass a cap.
    pub(crate) fn try_admit(&self, bytes: usize) -> Option<Ticket> {
        if !add_within(&self.used.jobs, 1, self.cap.jobs) {
            return None;
        }
        if !add_within(&self.used.bytes, bytes, self.cap.bytes) {
            self.used.jobs.fetch_sub(1, Relaxed);
            return None;
        }
        Some(self.ticket(bytes))
    }

    /// A ticket for a job that cannot be turned away, such as a handler that has started. The
    /// caller bounds such jobs by taking on no new work while [`used`](Self::used) is high.
    pub(crate) fn admit(&self) -> Ticket {
        self.used.jobs.fetch_add(1, Relaxed);
        self.ticket(0)
    }

    /// Whether `holder` must add no job. Past `cap`, that holds only for those who have their even
    /// share of it already, so that one caller cannot use it up for all.
    pub(crate) fn is_spent_for(&self, holder: Holder, cap: usize) -> bool {
        self.used().jobs >= cap && {
            let holders = self.used.jobs_by_holder.lock();
            let share = (cap / holders.len().max(1)).max(1);
            holders.get(&holder).is_some_and(|own| *own >= share)
        }
    }

    pub(crate) fn used(&self) -> Load {
        Load { jobs: self.used.jobs.load(Relaxed), bytes: self.used.bytes.load(Relaxed) }
    }

    fn ticket(&self, bytes: usize) -> Ticket {
        telemetry::background_changed(self.kind, 1.0, bytes as f64);
        Ticket { budget: self.clone(), bytes, holder: None }
    }
}

fn add_within(counter: &AtomicUsize, amount: usize, cap: usize) -> bool {
    let add = |used: usize| used.checked_add(amount).filter(|sum| *sum <= cap);
    counter.fetch_update(Relaxed, Relaxed, add).is_ok()
}

/// One job's share of a [`Budget`].
pub(crate) struct Ticket {
    budget: Budget,
    bytes: usize,
    holder: Option<Holder>,
}

impl Ticket {
    pub(crate) fn charged_to(mut self, holder: Holder) -> Self {
        *self.budget.used.jobs_by_holder.lock().entry(holder).or_default() += 1;
        self.holder = Some(holder);
        self
    }

    /// Runs `job` on the current runtime. Outside a runtime it is dropped, as in a crash.
    pub(crate) fn spawn(self, job: impl Future<Output = ()> + Send + 'static) {
        Arc::new(self).spawn_shared(job);
    }

    /// As [`spawn`](Self::spawn), for tasks that count as one job.
    pub(crate) fn spawn_shared(self: Arc<Self>, job: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let _ticket = self;
                job.await;
            });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(holder) = self.holder {
            let mut holders = self.budget.used.jobs_by_holder.lock();
            if holders.get_mut(&holder).is_some_and(|own| std::mem::replace(own, *own - 1) == 1) {
                holders.remove(&holder);
            }
        }
        self.budget.used.jobs.fetch_sub(1, Relaxed);
        self.budget.used.bytes.fetch_sub(self.bytes, Relaxed);
        telemetry::background_changed(self.budget.kind, -1.0, -(self.bytes as f64));
    }
}

/// A job of which one copy runs for as long as its owner is in use, such as a sweeper.
pub(crate) struct Singleton {
    budget: Budget,
}

impl Singleton {
    pub(crate) fn new(kind: &'static str) -> Self {
        Self { budget: Budget::new(kind, Load { jobs: 1, bytes: 0 }) }
    }

    /// Starts the job unless it is running. Call this on every use: a store in a `static` can be
    /// built before any runtime, and can outlive several.
    pub(crate) fn ensure<F: Future<Output = ()> + Send + 'static>(&self, job: impl FnOnce() -> F) {
        if let Some(ticket) = self.budget.try_admit(0) {
            ticket.spawn(job());
        }
    }
}

/// Pauses that double, up to a limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// The next pause.
    pub(crate) fn pause(&mut self) -> Duration {
        let pause = self.next.min(self.longest);
        self.next = pause.saturating_mul(2);
        pause
    }
}
