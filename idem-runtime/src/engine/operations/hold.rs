//! An owner's hold on an operation: its copy of the state, its lease, and its writes.
//!
//! - A new operation is held through the lease on its key until its first write. That write moves
//!   the lease to the operation.
//! - The owner changes its copy first, and stores it afterwards. So whatever becomes of one write,
//!   the next one stores all that the owner has decided.
//! - A conflict does not mean that the lease is lost. Someone may have left a request, or a write that
//!   had no reply may have landed. The owner reads the operation, and goes on if that still names it.

use std::sync::{Arc, atomic::AtomicBool};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    exit::{self, Leaving},
    state::{InStore, OperationState},
    write::{Change, WriteId},
};
use crate::{
    engine::{
        Engine, Task,
        calls::{Calls, refusal},
        holder::{Holder, Pace},
        lease::Lease,
        owner::Owner,
        pending_write::{LastRecord, Sending},
    },
    record::{
        Progress,
        checkpoint::Entry,
        status::{LastOwner, Status},
    },
    refusal::Refusal,
    store::{
        Priority, Source, StoreError,
        operations::{Changed, Checkpoint, Expects, Which},
    },
    telemetry,
};

/// How often one write or renewal may meet a version that it does not know.
const MOST_CONFLICTS: usize = 8;

pub(crate) struct Hold {
    pub(crate) engine: Arc<Engine>,
    pub(crate) task: Task,
    pub(crate) state: Mutex<OperationState>,
    /// The lease on the key, if this owner is the one to begin the operation.
    pub(crate) key: Option<Arc<Lease>>,
    /// What it was to store has given way to a request to undo, or to a wait's limit.
    pub(crate) is_overruled: AtomicBool,
    token: u64,
    pace: Pace,
    priority: Mutex<Priority>,
    /// It is held from a write's start to its reply, so that writes go one at a time.
    writing: tokio::sync::Mutex<()>,
}

/// Whose an operation is, as its owner finds after a conflict.
#[derive(PartialEq)]
enum Ownership {
    Ours,
    /// An earlier send of this owner's last write has landed.
    Left,
    Lost,
}

impl Hold {
    /// Holds an operation that is yet to begin under the key that `lease` has.
    pub(crate) fn of_key(lease: Arc<Lease>, route: &str) -> Self {
        let Lease { engine, task, .. } = &*lease;
        let replaces = Bytes::copy_from_slice(lease.prefix().any_revision());
        let mut state = OperationState::new(engine, task, route, Some(replaces));
        if let Progress::Unbegun { generation, is_inherited } = lease.progress {
            (state.status.origin.generation, state.status.origin.is_inherited) =
                (generation, is_inherited);
        }
        let pace = Pace::new(&task.policy, lease.pace().renew_at());
        let hold = Self::new(engine, *task, state, pace, Priority::Begun);
        Self { key: Some(lease), ..hold }
    }

    fn new(
        engine: &Arc<Engine>,
        task: Task,
        mut state: OperationState,
        pace: Pace,
        priority: Priority,
    ) -> Self {
        let token = rand::random();
        state.status.take(token);
        Self {
            engine: Arc::clone(engine),
            task,
            state: Mutex::new(state),
            key: None,
            is_overruled: false.into(),
            token,
            pace,
            priority: Mutex::new(priority),
            writing: tokio::sync::Mutex::default(),
        }
    }

    /// Takes an operation that has no owner, unless that has changed since it was read.
    pub(super) async fn take(
        engine: &Arc<Engine>,
        task: Task,
        mut state: OperationState,
        priority: Priority,
    ) -> Result<Option<Owner<Self>>, Refusal> {
        let watched_for = engine.scheduler.route(engine, &state.status.route).watched_for();
        state.status.discount_delay(watched_for, state.age());
        let pace = Pace::new(&task.policy, Instant::now() + task.policy.renewal_interval());
        let mut hold = Self::new(engine, task, state, pace, priority);
        let state = hold.state.get_mut();
        let (calls, change) = (engine.calls(priority, task.caller()), Change::to(&state.status));
        let prepared = state.prepare(engine, WriteId::random(), change);
        let written = prepared.send(calls).await;
        if written.as_ref().is_ok_and(|changed| *changed != Changed::Done) {
            return Ok(None);
        }
        state.apply(engine, prepared);
        let owner = Owner::new(Arc::new(hold));
        let Err(error) = written else { return Ok(Some(owner)) };
        // The write may have landed. If it has not, the release meets another version.
        owner.holder.pace.ignore_loss();
        let last = exit::Exit::RELEASE.last_record(&owner.holder);
        owner.settle_in_background(last);
        Err(refusal(task.id(), error))
    }

    pub(crate) fn calls(&self) -> Calls<'_> {
        self.engine.calls(self.priority(), self.task.caller())
    }

    pub(crate) fn priority(&self) -> Priority {
        *self.priority.lock()
    }

    pub(super) fn set_priority(&self, priority: Priority) {
        *self.priority.lock() = priority;
    }

    /// Changes the owner's copy of the status. `change` also gets the operation's age.
    pub(crate) fn change<T>(
        &self,
        change: impl FnOnce(&mut Status, std::time::Duration) -> T,
    ) -> T {
        let state = &mut *self.state.lock();
        let now = state.age();
        change(&mut state.status, now)
    }

    /// Stores the change that `plan` makes of the state, and plans again if that was out of date.
    /// `Conflict` means that the operation is not this owner's.
    pub(crate) async fn write(
        &self,
        calls: Calls<'_>,
        id: WriteId,
        plan: impl Fn(&OperationState) -> Change,
    ) -> Result<Changed, StoreError> {
        let _writing = self.writing.lock().await;
        let known = self.state.lock().log.entries().len();
        for _ in 0..MOST_CONFLICTS {
            let prepared = {
                let state = self.state.lock();
                let mut change = plan(&state);
                // An earlier send of these entries may have landed.
                let since = state.log.entries().get(known..).unwrap_or_default();
                change.entries.retain(|entry| !since.contains(entry));
                if change.entries.is_empty() && change.status.is_none() {
                    return Ok(Changed::Done);
                }
                state.prepare(&self.engine, id, change)
            };
            let sent = Instant::now();
            match prepared.send(calls).await? {
                Changed::Done => {
                    if prepared.has_status() {
                        self.pace.note_renewal(&self.task.policy, sent);
                    }
                    let state = &mut *self.state.lock();
                    if !state.is_stored() {
                        state.age_lag = sent.elapsed();
                    }
                    state.apply(&self.engine, prepared);
                    return Ok(Changed::Done);
                }
                Changed::SubjectTaken => return Ok(Changed::SubjectTaken),
                Changed::Conflict => match self.catch_up(calls).await? {
                    Ownership::Ours => {}
                    Ownership::Left if prepared.leaves() => return Ok(Changed::Done),
                    Ownership::Left | Ownership::Lost => return Ok(Changed::Conflict),
                },
            }
        }
        Err(keeps_changing())
    }

    /// Adds `entry` to the log through `commit`, which stores its checkpoint in a transaction.
    pub(crate) async fn commit<F: Future<Output = Result<(), Refusal>>>(
        &self,
        entry: Entry,
        commit: impl FnOnce(Checkpoint) -> F,
    ) -> Result<(), Refusal> {
        let _writing = self.writing.lock().await;
        let checkpoint = {
            let state = &mut *self.state.lock();
            // A request has put a fence in its way, unless a renewal has read past that since.
            if state.status.must_undo() {
                return Err(Refusal::InProgress);
            }
            // A successor's fence is kept only for so long. A process that was frozen may be later.
            if self.pace.renew_at().elapsed()
                > self.task.policy.lease + self.engine.detached_timeout
            {
                return Err(telemetry::unavailable(self.task.id(), "the lease has long run out"));
            }
            // Until its reply, nobody knows whether it has landed or will.
            state.needs_fence = true;
            state.checkpoint(&self.engine, &entry)
        };
        let committed = commit(checkpoint).await;
        let state = &mut *self.state.lock();
        state.needs_fence = !matches!(committed, Ok(()) | Err(Refusal::WritesRejected));
        committed.map(|()| state.log.push(entry))
    }

    /// Says whether the store has an operation that this owner has begun, although no reply said so.
    pub(super) async fn is_stored_after_all(&self, calls: Calls<'_>) -> Result<bool, StoreError> {
        let _writing = self.writing.lock().await;
        Ok(self.catch_up(calls).await? != Ownership::Lost)
    }

    /// Reads the operation. If it is still ours, this takes in its version, its log and its requests.
    async fn catch_up(&self, calls: Calls<'_>) -> Result<Ownership, StoreError> {
        let store = self.engine.operations().map_err(|lack| StoreError::Rejected(lack.into()))?;
        let (which, sent) = (Which::Id(self.state.lock().id), Instant::now());
        let loaded = calls.send("load", || store.load(which, Source::Primary)).await?;
        let Some(Ok(mut stored)) = loaded.map(|it| OperationState::as_stored(&self.engine, it))
        else {
            return Ok(Ownership::Lost);
        };
        match stored.status.owner {
            LastOwner::Holding(token) if token == self.token => {}
            LastOwner::Left(token) if token == self.token => return Ok(Ownership::Left),
            _ => return Ok(Ownership::Lost),
        }
        if let InStore::Version(it) = &mut stored.in_store {
            it.expects = Expects::Version(it.expects.version());
        }
        let state = &mut *self.state.lock();
        let (ours, theirs) = (&mut state.status, stored.status);
        // A write of ours may have obeyed a request, and its reply was lost. Our copy has yet to obey.
        ours.requests.undo = theirs.requests.undo.or(ours.requests.undo);
        ours.requests.wake = theirs.requests.wake;
        ours.revision.decisions = ours.revision.decisions.max(theirs.revision.decisions);
        ours.catch_up_with(&stored.log);
        (state.log, state.in_store, state.age_lag) = (stored.log, stored.in_store, sent.elapsed());
        Ok(Ownership::Ours)
    }
}

fn keeps_changing() -> StoreError {
    StoreError::Failed("the operation keeps changing under its owner".into())
}

impl Holder for Hold {
    type Intent = Leaving;

    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn task(&self) -> &Task {
        &self.task
    }

    fn pace(&self) -> &Pace {
        &self.pace
    }

    async fn renew(&self) -> Result<bool, StoreError> {
        let calls = self.engine.calls(Priority::Renewal, self.task.caller());
        let store = self.engine.operations().map_err(|lack| StoreError::Rejected(lack.into()))?;
        for _ in 0..MOST_CONFLICTS {
            let (id, version, owner) = {
                let state = self.state.lock();
                (state.id, state.version(), state.status.owner)
            };
            let is_renewed = match (version, &self.key) {
                _ if owner != LastOwner::Holding(self.token) => return Ok(false),
                (Some(version), _) => {
                    let renew = || store.renew(id, version, self.task.policy.lease);
                    calls.send("renew", renew).await? == Changed::Done
                }
                (None, Some(key)) => key.renew().await?,
                (None, None) => false,
            };
            if is_renewed {
                return Ok(true);
            }
            // It may have met a write of this owner's own, which has yet to get its reply.
            let _writing = self.writing.lock().await;
            let is_known = self.state.lock().version() != version;
            if !is_known && self.catch_up(calls).await? != Ownership::Ours {
                return Ok(false);
            }
        }
        Err(keeps_changing())
    }

    fn send(self: &Arc<Self>, last: &LastRecord<Leaving>) -> Sending {
        Box::pin(exit::send(Arc::clone(self), last.clone()))
    }

    fn abandon(&self) -> LastRecord<Leaving> {
        exit::Exit::Crash(exit::HUNG).last_record(self)
    }
}
