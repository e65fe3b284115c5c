//! An owner's hold on its key: the running record, and its renewals.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Engine, Mode, Task,
    claim::Vacant,
    holder::{Holder, Pace},
    pending_write::{LastRecord, Sending},
};
use crate::{
    record::{Generation, OwnerPrefix, Progress, Token, Vacancy},
    store::{Priority, Put, StoreError, Write},
    telemetry::StoreTimer,
};

/// An inherited key may stand for an unfinished operation of format 1, whatever its `ttl` is.
const INHERITED_TTL: Duration = Duration::from_hours(24);

pub(crate) struct Lease {
    pub(crate) engine: Arc<Engine>,
    pub(crate) task: Task,
    /// What its claim replaced.
    pub(crate) took_over: Option<Vacancy>,
    pub(crate) progress: Progress,
    token: Token,
    /// It tells this claim from others with the same token, which may land late.
    revision: u32,
    renewals: AtomicU32,
    pace: Pace,
    /// The record and the lifetime of a send of its claim that may have landed.
    pub(super) unanswered: Mutex<Option<(Arc<[u8]>, Duration)>>,
}

impl Lease {
    /// The lease of a claim that is about to be sent.
    pub(super) fn new(
        engine: &Arc<Engine>,
        task: &Task,
        token: Token,
        revision: u32,
        replaces: Option<&Vacant>,
    ) -> Self {
        let earlier = replaces.filter(|vacant| vacant.vacancy != Vacancy::Open);
        let progress = match (task.mode, earlier) {
            (Mode::Steps, None) => {
                Progress::Unbegun { generation: Generation(rand::random()), is_inherited: false }
            }
            (Mode::Steps, Some(Vacant { progress: Progress::Plain, last_owner, .. })) => {
                Progress::Unbegun { generation: last_owner.generation(), is_inherited: true }
            }
            (Mode::Steps, Some(vacant)) => vacant.progress.clone(),
            _ => Progress::Plain,
        };
        Self {
            engine: Arc::clone(engine),
            task: *task,
            took_over: replaces.map(|vacant| vacant.vacancy),
            progress,
            token,
            revision,
            renewals: AtomicU32::new(1),
            pace: Pace::new(&task.policy, Instant::now() + task.policy.renewal_interval()),
            unanswered: Mutex::default(),
        }
    }

    pub(super) fn prefix(&self) -> OwnerPrefix {
        self.engine.writer(&self.task).prefix(self.token, self.revision)
    }

    /// How long the key lives once nobody holds it.
    fn ttl(&self) -> Duration {
        match self.progress {
            Progress::Unbegun { is_inherited: true, .. } => self.task.policy.ttl.max(INHERITED_TTL),
            _ => self.task.policy.ttl,
        }
    }

    /// The record that holds the key, and its lifetime.
    pub(super) fn running(&self) -> (Arc<[u8]>, Duration) {
        let (writer, renewals) =
            (self.engine.writer(&self.task), self.renewals.fetch_add(1, Relaxed));
        let record = writer.running(&self.prefix(), self.ttl(), renewals, &self.progress);
        (record, self.ttl() + self.task.policy.lease)
    }

    /// The record that gives the key up.
    pub(super) fn vacant(&self, why: Vacancy) -> LastRecord {
        let bytes = self.engine.writer(&self.task).vacant(why, self.token, &self.progress);
        LastRecord { bytes, lifetime: self.ttl(), intent: () }
    }

    fn last_put<'a>(&self, last: &'a LastRecord, prefix: &'a OwnerPrefix) -> Put<'a> {
        let put = Put::new(self.task.id(), &last.bytes, last.lifetime).priority(Priority::Outcome);
        put.condition(self.task.owned_by(prefix.any_revision()))
    }
}

impl Holder for Lease {
    type Intent = ();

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
        let Self { engine, task, .. } = self;
        let (prefix, (record, lifetime)) = (self.prefix(), self.running());
        let put =
            Put::new(task.id(), &record, lifetime).condition(task.owned_by(prefix.any_revision()));
        Ok(engine.calls(Priority::Renewal, task.caller()).write(put).await? == Write::Done)
    }

    /// Replaces the running record, unless the key has a new one.
    fn send(self: &Arc<Self>, last: &LastRecord) -> Sending {
        let (lease, last) = (Arc::clone(self), last.clone());
        Box::pin(async move {
            let Self { engine, task, .. } = &*lease;
            let calls = engine.calls(Priority::Outcome, task.caller());
            let turn = calls.turn().await?;
            let (_timer, prefix) = (StoreTimer::start("write"), lease.prefix());
            let reply = engine.store.write(lease.last_put(&last, &prefix)).await;
            calls.end(turn, &reply);
            reply
        })
    }

    fn send_at_once(&self, last: &LastRecord) -> Option<Result<Write, StoreError>> {
        let memory = self.engine.memory.as_ref()?;
        let _timer = StoreTimer::start("write");
        Some(memory.write_at_once(self.last_put(last, &self.prefix())))
    }

    fn abandon(&self) -> LastRecord {
        self.vacant(Vacancy::Crashed)
    }
}
