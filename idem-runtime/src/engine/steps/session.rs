//! One owner's run of an operation's steps: what it knows of the log, and what it adds to it.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures_util::future::try_join;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::log::{History, Log, MAX_STEPS, Resumed, Stored, random_id};
use crate::{
    engine::{attempt::Attempt, lease::Lease},
    identity::RecordId,
    record::step::{Content, Link, Listing, Origin},
    refusal::Refusal,
    telemetry,
};

const MAX_NAME_BYTES: usize = 255;

pub(super) struct Session {
    pub(super) log: Log,
    pub(super) attempt: Attempt,
    route: Arc<str>,
    state: Mutex<State>,
}

struct State {
    history: History,
    links: Vec<Stored>,
    next: RecordId,
    /// The steps that this run has got a value from.
    used: HashSet<String>,
    /// The origin of the log, or the one that this owner has chosen for a log that has none.
    origin: Option<Origin>,
    is_listed: bool,
    /// More than a fence is in the log, or may be.
    has_begun: bool,
    /// The owner renews the lease in the background. This copy tells the steps whether it holds.
    lease: Lease,
}

/// A link that is about to be written at the end of the log.
pub(super) struct Checkpoint {
    link: Link,
    pub(super) stored: Stored,
}

impl Session {
    pub(super) fn new(log: Log, lease: Lease, attempt: Attempt, route: Arc<str>) -> Self {
        let state = State {
            history: History::default(),
            links: Vec::new(),
            next: log.first(),
            used: HashSet::new(),
            origin: None,
            is_listed: false,
            has_begun: false,
            lease,
        };
        Self { log, attempt, route, state: Mutex::new(state) }
    }

    /// Takes the log over from the owners before this one.
    pub(super) async fn resume(&self, is_recovery: bool) -> Result<(), Refusal> {
        // Until the log is known, it must be assumed to hold steps.
        self.state.lock().has_begun = true;
        let Resumed { history, mut links, next } = self.log.fence(is_recovery).await?;
        // If this owner was slow, its fence may follow that of its own successor.
        self.renew_lease().await?;
        self.log.refresh(&mut links).await?;
        let origin = history.origin;
        {
            let state = &mut *self.state.lock();
            (state.history, state.links, state.next) = (history, links, next);
            (state.origin, state.has_begun) = (origin, origin.is_some());
        }
        match origin {
            Some(origin) => self.list(origin).await,
            None => Ok(()),
        }
    }

    /// Keeps the log alive for as long as a slow handler keeps the key.
    pub(super) async fn keep_fresh(&self, since: Instant) -> Result<Infallible, Refusal> {
        let mut due = since;
        loop {
            due += self.log.refresh_interval();
            sleep_until(due).await;
            let (mut links, origin) = {
                let state = self.state.lock();
                (state.links.clone(), state.origin)
            };
            self.renew_lease().await?;
            self.log.refresh(&mut links).await?;
            if let Some(origin) = origin {
                self.list(origin).await?;
            }
        }
    }

    pub(super) fn recoveries(&self) -> u32 {
        self.state.lock().history.recoveries
    }

    pub(super) fn has_begun(&self) -> bool {
        self.state.lock().has_begun
    }

    /// The key of the operation's entry in the index, if it may have one.
    pub(super) fn index_key(&self) -> Option<u64> {
        self.state.lock().origin.map(|origin| origin.index_key)
    }

    /// The JSON that the step `name` recorded.
    pub(super) fn recorded(&self, name: &str) -> Result<Option<Bytes>, Refusal> {
        match self.state.lock().history.values.get(name) {
            Some(None) => Err(self.misused(name, "has run, but its value could not be recorded")),
            value => Ok(value.cloned().flatten()),
        }
    }

    /// As [`recorded`](Self::recorded), for a step that is to run if it has no value.
    pub(super) fn reach(&self, name: &str) -> Result<Option<Bytes>, Refusal> {
        let value = self.recorded(name)?;
        let state = &mut *self.state.lock();
        let fault = if value.is_some() && !state.used.insert(name.to_owned()) {
            "is used twice: give each step a name of its own"
        } else if name.len() > MAX_NAME_BYTES {
            "has a name of more than 255 bytes"
        } else if value.is_none() && state.history.values.len() >= MAX_STEPS {
            "is past the limit of 10,000 steps"
        } else {
            return Ok(value);
        };
        Err(self.misused(name, fault))
    }

    pub(super) fn misused(&self, name: &str, fault: impl std::fmt::Display) -> Refusal {
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        tracing::error!(id = %self.log.task.id, "the step {name:?} {fault}");
        Refusal::Misconfigured
    }

    /// The last thing before a step starts. A process that was frozen or cut off may have lost
    /// the key without having heard of it.
    pub(super) async fn confirm_lease(&self) -> Result<(), Refusal> {
        let Log { engine, task, .. } = &self.log;
        let mut lease = self.state.lock().lease;
        let confirmed = lease.confirm(engine, task).await;
        self.state.lock().lease = lease;
        match confirmed {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.log.superseded()),
            Err(error) => Err(telemetry::unavailable(task.id, error)),
        }
    }

    /// Does what must be done before a step may have an effect.
    pub(super) async fn prepare(&self) -> Result<Origin, Refusal> {
        self.confirm_lease().await?;
        Ok(*self.state.lock().origin.get_or_insert_with(|| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            Origin { index_key: rand::random(), began_at: now.as_millis() as u64 }
        }))
    }

    pub(super) async fn ensure_listed(&self, origin: Origin) -> Result<(), Refusal> {
        if self.state.lock().is_listed { Ok(()) } else { self.list(origin).await }
    }

    async fn list(&self, origin: Origin) -> Result<(), Refusal> {
        let Log { engine, task, owner } = &self.log;
        let listing = Listing {
            id: task.id,
            fingerprint: task.fingerprint,
            masked_fingerprint: engine.secrets.mask(task.id, task.plain_fingerprint),
            generation: owner.generation(),
            origin,
            recoveries: self.recoveries(),
            ttl: task.policy.ttl,
            answer_ttl: task.policy.answer_ttl(),
            lease: task.policy.lease,
            derived: task.derived,
            route: self.route.to_string(),
        };
        let list = engine.list(&listing, self.log.lifetime(task.id));
        try_join(list, self.log.point_here()).await?;
        self.state.lock().is_listed = true;
        Ok(())
    }

    async fn renew_lease(&self) -> Result<(), Refusal> {
        let Log { engine, task, .. } = &self.log;
        let mut lease = self.state.lock().lease;
        let renewed = lease.renew(engine, task).await;
        self.state.lock().lease = lease;
        match renewed {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.log.superseded()),
            Err(error) => Err(telemetry::unavailable(task.id, error)),
        }
    }

    /// The caller must stop the operation unless it gets to call [`written`](Self::written).
    pub(super) fn checkpoint(&self, content: Content) -> Checkpoint {
        let place = {
            let mut state = self.state.lock();
            state.has_begun = true;
            state.next
        };
        let link = Link { next: random_id(), content };
        Checkpoint { stored: self.log.seal(place, &link), link }
    }

    pub(super) async fn write(&self, checkpoint: Checkpoint) -> Result<(), Refusal> {
        if self.log.put(&checkpoint.stored).await?.is_some() {
            return Err(self.log.superseded());
        }
        self.written(checkpoint);
        Ok(())
    }

    pub(super) fn written(&self, Checkpoint { link, stored }: Checkpoint) {
        let state = &mut *self.state.lock();
        state.next = link.next;
        state.links.push(stored);
        state.history.add(link.content);
    }
}
