//! An operation's checkpoints, as a linked list of ordinary records.
//!
//! - The first link's id follows from the key and its generation, and each link names a random id
//!   for the next. So a key that expired or was forgotten starts with an empty log.
//! - A link is written only where none is. A successor first puts a fence at the end of the list,
//!   which is the only place where an earlier owner could still write.
//! - The first link expires before all others. A log is found whole or not at all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    engine::{
        Engine, Task,
        policy::{LONGEST, Policy},
    },
    identity::RecordId,
    record::{
        Token, Unreadable,
        step::{Content, Generation, Link, Origin, POINTER_PREFIX, Pointer},
    },
    refusal::Refusal,
    store::{Condition, Priority, Put, Source, Write},
    telemetry,
};

pub(super) const MAX_STEPS: usize = 10_000;
/// Fences in a row are merged, so a list that is longer than this is damaged.
const MAX_LINKS: usize = 4 * MAX_STEPS;
/// How many links are rewritten or removed at once.
const AT_ONCE: usize = 16;
/// So much of a link's start holds its random `next`, or its nonce if it is sealed.
const UNIQUE_PREFIX: usize = 44;

/// What a log says.
#[derive(Default)]
pub(super) struct History {
    /// `None` until the log has more than fences.
    pub(super) origin: Option<Origin>,
    pub(super) recoveries: u32,
    pub(super) values: HashMap<String, Option<Bytes>>,
}

impl History {
    pub(super) fn add(&mut self, content: Content) {
        match content {
            Content::Fence { recoveries } => self.recoveries = recoveries,
            Content::Begun(origin) => self.origin = Some(origin),
            Content::Step { origin, name, value } => {
                self.origin = Some(origin);
                self.values.insert(name, value);
            }
        }
    }
}

/// A link as the store has it, or is to have it.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) id: RecordId,
    pub(super) bytes: Arc<[u8]>,
    /// The start of what the store has under `id`, if it has anything.
    replaces: Bytes,
}

impl Stored {
    fn new(id: RecordId, bytes: Arc<[u8]>) -> Self {
        let replaces = Bytes::copy_from_slice(&bytes[..bytes.len().min(UNIQUE_PREFIX)]);
        Self { id, bytes, replaces }
    }
}

/// An owner's access to the log.
pub(super) struct Log {
    pub(super) engine: Arc<Engine>,
    pub(super) task: Task,
    pub(super) owner: Token,
}

/// The log as a successor finds it, with its own fence at the end.
pub(super) struct Resumed {
    pub(super) history: History,
    pub(super) links: Vec<Stored>,
    pub(super) next: RecordId,
}

impl Log {
    pub(super) fn first(&self) -> RecordId {
        self.owner.generation().first_link(self.task.id)
    }

    /// How often a running owner rewrites its links. An answer that is written late may extend the
    /// key's life by as much again.
    pub(super) fn refresh_interval(&self) -> Duration {
        self.task.policy.lease + self.engine.detached_timeout
    }

    /// How long to keep the record under `id`, so that it outlasts the key. A stream holds the key
    /// after its handler has returned, when nothing rewrites the links.
    pub(super) fn lifetime(&self, id: RecordId) -> Duration {
        let intervals = if id == self.first() { 2 } else { 4 };
        let Policy { ttl, stream, .. } = self.task.policy;
        (ttl + stream.unwrap_or_default() + self.refresh_interval() * intervals).min(LONGEST * 2)
    }

    pub(super) fn seal(&self, id: RecordId, link: &Link) -> Stored {
        Stored::new(id, self.engine.seal(id, link.encode()))
    }

    /// Writes `link`, or returns the one that is in its place.
    pub(super) async fn put(&self, link: &Stored) -> Result<Option<Bytes>, Refusal> {
        self.write(link.id, &link.bytes, Condition::Absent, Priority::Outcome).await
    }

    async fn write(
        &self,
        id: RecordId,
        bytes: &Arc<[u8]>,
        condition: Condition<'_>,
        priority: Priority,
    ) -> Result<Option<Bytes>, Refusal> {
        match self
            .engine
            .write(Put::new(id, bytes, self.lifetime(id)).condition(condition).priority(priority))
            .await
        {
            // The same bytes in the way are an earlier send of this write.
            Ok(Write::Blocked(found)) if *found != **bytes => Ok(Some(found)),
            Ok(_) => Ok(None),
            Err(error) => Err(telemetry::unavailable(self.task.id, error)),
        }
    }

    /// Learns the log by trying to put a fence in each place, since a read may be stale.
    pub(super) async fn fence(&self, is_recovery: bool) -> Result<Resumed, Refusal> {
        let mut resumed =
            Resumed { history: History::default(), links: Vec::new(), next: self.first() };
        let mut follows_fence = false;
        for _ in 0..MAX_LINKS {
            let Resumed { history, links, next: place } = &mut resumed;
            let recovers = is_recovery && history.origin.is_some();
            let recoveries = history.recoveries.saturating_add(recovers.into());
            let mut link = Link { next: random_id(), content: Content::Fence { recoveries } };
            let mut stored = self.seal(*place, &link);
            // Each retry leaves a fence behind. Those that get nowhere must not overfill the store.
            let found = match follows_fence && !is_recovery {
                true => {
                    self.write(stored.id, &stored.bytes, Condition::Absent, Priority::New).await?
                }
                false => self.put(&stored).await?,
            };
            if let Some(found) = &found {
                stored = Stored::new(*place, Arc::from(&**found));
                link = open(&self.engine, *place, Bytes::from_owner(Arc::clone(&stored.bytes)))
                    .map_err(|unreadable| telemetry::unavailable(self.task.id, unreadable))?;
                // An unfinished operation can outlive the encryption key that it began with.
                stored.bytes = self.seal(*place, &link).bytes;
            }
            let is_fence = matches!(link.content, Content::Fence { .. });
            match links.last_mut() {
                // The earlier fence will lead past this one, so that retries do not make the list
                // grow. This one stays in the store, in the way of the owner that it stops.
                Some(last) if is_fence && follows_fence => {
                    last.bytes = self.seal(last.id, &link).bytes;
                }
                _ => links.push(stored),
            }
            (*place, follows_fence) = (link.next, is_fence);
            history.add(link.content);
            if found.is_none() {
                return Ok(resumed);
            }
        }
        Err(telemetry::unavailable(self.task.id, Unreadable::Damaged))
    }

    /// Starts the lifetimes of `links` anew, that of the first one last.
    pub(super) async fn refresh(&self, links: &mut [Stored]) -> Result<(), Refusal> {
        let Some((first, rest)) = links.split_first() else { return Ok(()) };
        let rewrites: Vec<_> = rest.iter().map(|link| self.rewrite(link)).collect();
        stream::iter(rewrites).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        self.rewrite(first).await?;
        for link in links {
            *link = Stored::new(link.id, Arc::clone(&link.bytes));
        }
        Ok(())
    }

    async fn rewrite(&self, link: &Stored) -> Result<(), Refusal> {
        match self
            .write(
                link.id,
                &link.bytes,
                Condition::AbsentOrPrefix(&link.replaces),
                Priority::Outcome,
            )
            .await?
        {
            None => Ok(()),
            Some(_) => Err(self.superseded()),
        }
    }

    /// Lets `inspect` and `forget` find the log after the operation has finished.
    pub(super) async fn point_here(&self) -> Result<(), Refusal> {
        let (id, pointer) =
            (Pointer::place(self.task.id), Pointer(self.owner.generation()).encode());
        self.write(id, &pointer, Condition::AbsentOrPrefix(&POINTER_PREFIX), Priority::Outcome)
            .await
            .map(drop)
    }

    pub(super) fn superseded(&self) -> Refusal {
        tracing::warn!(id = %self.task.id, "the key has a new owner, so this copy stops");
        Refusal::StoreUnavailable
    }
}

pub(super) fn random_id() -> RecordId {
    RecordId::from_bytes(rand::random())
}

fn open(engine: &Engine, id: RecordId, stored: Bytes) -> Result<Link, Unreadable> {
    Link::decode(engine.unseal(id, stored)?)
}

/// A log as reads show it, up to the first link that does not open.
#[derive(Default)]
pub(crate) struct Reading {
    /// The names of the finished steps, in order.
    pub(crate) steps: Vec<String>,
    records: Vec<RecordId>,
}

impl Reading {
    /// `owner` is the token in the key's record, if that has one.
    pub(crate) async fn of(
        engine: &Engine,
        id: RecordId,
        owner: Option<Token>,
    ) -> Result<Self, Refusal> {
        let failed = |error| telemetry::unavailable(id, error);
        let pointer = engine.read(Pointer::place(id), Source::Any).await.map_err(failed)?;
        let pointed = pointer.and_then(|entry| Pointer::decode(&entry.record));
        let generation: Option<Generation> =
            owner.map(Token::generation).or(pointed.map(|pointer| pointer.0));
        let mut reading = Self::default();
        let mut next = generation.map(|generation| generation.first_link(id));
        while let Some(place) = next.take().filter(|_| reading.records.len() < MAX_LINKS) {
            let Some(entry) = engine.read(place, Source::Any).await.map_err(failed)? else { break };
            reading.records.push(place);
            if let Ok(link) = open(engine, place, entry.record) {
                next = Some(link.next);
                if let Content::Step { name, .. } = link.content {
                    reading.steps.push(name);
                }
            }
        }
        reading.records.extend(pointed.map(|_| Pointer::place(id)));
        Ok(reading)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Removes the log of a key that has been forgotten.
    pub(crate) async fn erase(&self, engine: &Engine, id: RecordId) -> Result<(), Refusal> {
        let Some((first, rest)) = self.records.split_first() else { return Ok(()) };
        let failed = |error| telemetry::unavailable(id, error);
        engine.remove(*first, &[]).await.map_err(failed)?;
        let removals: Vec<_> = rest.iter().map(|place| engine.remove(*place, &[])).collect();
        let removed = stream::iter(removals).buffer_unordered(AT_ONCE).map_ok(drop);
        removed.try_collect().await.map_err(failed)
    }
}
