//! An operation's checkpoints, as a linked list of ordinary records.
//!
//! - The key's record names the first link, and each link names a random id for the next.
//! - A link is written only where none is. A successor first puts a fence at the end of the list,
//!   which is the only place where an earlier owner could still write.
//! - Links outlast their unfinished key. Once the operation has ended they are spent: they lose
//!   their values, and stay a little longer in the way of late owners.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::{
    engine::calls::{Calls, refusal},
    identity::RecordId,
    record::{
        Unreadable,
        envelope::Codec,
        link::{Content, Inherited, Link, Note, Origin, Step},
    },
    refusal::Refusal,
    store::{Condition, Priority, Put, Source, Write},
    telemetry,
};

pub(super) const MAX_STEPS: usize = 10_000;
/// Fences in a row are merged, so a list that is longer than this is damaged.
const MAX_LINKS: usize = 4 * MAX_STEPS;
/// How many links are rewritten at once.
const AT_ONCE: usize = 16;
/// So much of a link's start holds its random `next`, or its nonce if it is sealed.
const UNIQUE_PREFIX: usize = 44;

pub(crate) struct Log {
    /// The operation's key, for messages.
    key: RecordId,
    pub(super) first: RecordId,
    /// Where the following link goes.
    next: RecordId,
    links: Vec<Stored>,
    /// The place in `links` of each step's latest value.
    by_name: HashMap<String, usize>,
    /// Fences that the one before them is to lead past, so that retries do not make the list grow.
    bypassed: Vec<Stored>,
    pub(crate) inherited: Inherited,
}

/// A link as the store has it, or is about to.
pub(super) struct Stored {
    pub(super) id: RecordId,
    pub(super) bytes: Arc<[u8]>,
    link: Link,
    /// `link` now leads somewhere else than `bytes` do.
    is_merged: bool,
}

impl Log {
    pub(crate) fn new(key: RecordId, first: RecordId) -> Self {
        let (links, by_name, bypassed) = Default::default();
        Self { key, first, next: first, links, by_name, bypassed, inherited: Inherited::default() }
    }

    /// Reads the log without taking it over. If a link does not open, the log ends before it and
    /// the error says why.
    pub(crate) async fn read(
        &mut self,
        calls: Calls<'_>,
        source: Source,
    ) -> Result<Result<(), Unreadable>, Refusal> {
        while let Some(entry) =
            calls.read(self.next, source).await.map_err(|error| refusal(self.key, error))?
        {
            match self.open(&calls.engine.codec, &entry.record) {
                Ok(stored) => self.push(stored),
                Err(unreadable) => return Ok(Err(unreadable)),
            }
        }
        Ok(Ok(()))
    }

    /// Takes the log over. It learns the links by trying to put a fence in each place.
    ///
    /// Each retry leaves a fence behind. One that follows another fence is written with `if_idle`
    /// as its priority, so that a full store can refuse retries that record nothing.
    pub(super) async fn fence(
        &mut self,
        calls: Calls<'_>,
        lifetime: Duration,
        if_idle: Priority,
    ) -> Result<(), Refusal> {
        let (codec, store) = (&calls.engine.codec, &calls.engine.store);
        loop {
            let follows_fence = self.links.last().is_some_and(Stored::is_fence);
            let fence = self.prepare(codec, Content::Fence);
            let put = Put::new(fence.id, &fence.bytes, lifetime);
            let put = put.priority(if follows_fence { if_idle } else { Priority::Begun });
            let written = calls.send("write", || store.write(put)).await;
            let (stored, is_own) = match written.map_err(|error| refusal(self.key, error))? {
                // The same bytes in the way are an earlier send of this write.
                Write::Blocked(found) if *found != *fence.bytes => (
                    self.open(codec, &found)
                        .map_err(|why| telemetry::unavailable(self.key, why))?,
                    false,
                ),
                _ => (fence, true),
            };
            match self.links.last_mut().filter(|_| follows_fence && stored.is_fence()) {
                Some(last) => {
                    (last.link.next, last.is_merged) = (stored.link.next, true);
                    self.pass(&stored);
                    self.bypassed.push(stored);
                }
                None => self.push(stored),
            }
            if is_own {
                return Ok(());
            }
        }
    }

    fn open(&self, codec: &Codec, found: &Bytes) -> Result<Stored, Unreadable> {
        if self.links.len() + self.bypassed.len() >= MAX_LINKS {
            return Err(Unreadable::Damaged);
        }
        let bytes = Arc::<[u8]>::from(&**found);
        let link = Link::open(codec, self.next, Bytes::from_owner(Arc::clone(&bytes)))?;
        Ok(Stored { id: self.next, bytes, link, is_merged: false })
    }

    fn pass(&mut self, stored: &Stored) {
        let Inherited { began_at, recoveries } = stored.link.inherited;
        self.inherited.began_at = self.inherited.began_at.or(began_at);
        self.inherited.recoveries = self.inherited.recoveries.max(recoveries);
        self.next = stored.link.next;
    }

    /// The link that would come next. The caller must stop unless it gets to [`push`](Self::push) it.
    pub(super) fn prepare(&self, codec: &Codec, content: Content) -> Stored {
        let link = Link::new(content);
        Stored { id: self.next, bytes: link.encode(codec, self.next), link, is_merged: false }
    }

    /// Notes a link that the store has.
    pub(super) fn push(&mut self, stored: Stored) {
        self.pass(&stored);
        match &stored.link.content {
            Content::Step(step) if step.is_withdrawal() => {
                let has_run = |at: &usize| {
                    self.step_at(*at).is_some_and(|it| it.name == step.name && !it.is_given())
                };
                match (0..self.links.len()).rfind(has_run) {
                    Some(at) => self.by_name.insert(step.name.clone(), at),
                    None => self.by_name.remove(&step.name),
                };
            }
            Content::Step(step) => _ = self.by_name.insert(step.name.clone(), self.links.len()),
            _ => {}
        }
        self.links.push(stored);
    }

    /// Adds a link at the end, and gives its id.
    pub(super) async fn append(
        &mut self,
        calls: Calls<'_>,
        content: Content,
        lifetime: Duration,
    ) -> Result<RecordId, Refusal> {
        let stored = self.prepare(&calls.engine.codec, content);
        let id = stored.id;
        self.write(calls, Put::new(id, &stored.bytes, lifetime)).await?;
        self.push(stored);
        Ok(id)
    }

    async fn write(&self, calls: Calls<'_>, put: Put<'_>) -> Result<(), Refusal> {
        match calls.write(put).await.map_err(|error| refusal(self.key, error))? {
            Write::Done => Ok(()),
            Write::Blocked(found) if *found == **put.record => Ok(()),
            _ => Err(superseded(self.key)),
        }
    }

    /// Replaces a link, unless another owner or the operation's end has changed it since.
    async fn rewrite(
        &self,
        calls: Calls<'_>,
        old: &Stored,
        new: Arc<[u8]>,
        lifetime: Duration,
    ) -> Result<(), Refusal> {
        let unique = &old.bytes[..old.bytes.len().min(UNIQUE_PREFIX)];
        self.write(calls, Put::new(old.id, &new, lifetime).condition(Condition::Prefix(unique)))
            .await
    }

    /// Writes the last link before the fences again. Its owner may have stopped because the store
    /// could not make it durable, and losing it would cut off all the links that follow.
    pub(super) async fn make_durable(
        &self,
        calls: Calls<'_>,
        lifetime: Duration,
    ) -> Result<(), Refusal> {
        let Some(last) = self.links.iter().rfind(|it| !it.is_fence()) else { return Ok(()) };
        self.rewrite(calls, last, Arc::clone(&last.bytes), lifetime).await
    }

    /// Gives every link a new lifetime, and changes none.
    pub(super) async fn extend(&self, calls: Calls<'_>, lifetime: Duration) -> Result<(), Refusal> {
        for links in self.links.chunks(AT_ONCE).chain(self.bypassed.chunks(AT_ONCE)) {
            try_join_all(
                links.iter().map(|it| self.rewrite(calls, it, Arc::clone(&it.bytes), lifetime)),
            )
            .await?;
        }
        Ok(())
    }

    /// Merges fences, and rewrites the links of an older format or encryption key.
    pub(super) async fn tidy(
        &mut self,
        calls: Calls<'_>,
        lifetime: Duration,
        spent_for: Duration,
    ) -> Result<(), Refusal> {
        let codec = &calls.engine.codec;
        let outdated = self
            .links
            .iter()
            .enumerate()
            .filter(|(_, it)| it.is_merged || !codec.is_current(&it.bytes));
        let renewed: Vec<_> = outdated.map(|(at, it)| (at, it.link.encode(codec, it.id))).collect();
        for chunk in renewed.chunks(AT_ONCE) {
            let rewrite = |(at, new): &(usize, _)| {
                self.rewrite(calls, &self.links[*at], Arc::clone(new), lifetime)
            };
            try_join_all(chunk.iter().map(rewrite).collect::<Vec<_>>()).await?;
            for (at, new) in chunk {
                (self.links[*at].bytes, self.links[*at].is_merged) = (Arc::clone(new), false);
            }
        }
        self.spend_links(calls, self.bypassed.iter().collect(), spent_for, true).await?;
        self.bypassed.clear();
        Ok(())
    }

    /// Takes the values out of a log whose operation has ended, and lets it expire after `lifetime`.
    pub(crate) async fn spend(
        &self,
        calls: Calls<'_>,
        lifetime: Duration,
        keeps_notes: bool,
    ) -> Result<(), Refusal> {
        // The last link goes first, so that the rest can still be found if this is cut short.
        let links = self.links.iter().rev().chain(&self.bypassed).collect();
        self.spend_links(calls, links, lifetime, keeps_notes).await
    }

    async fn spend_links(
        &self,
        calls: Calls<'_>,
        links: Vec<&Stored>,
        lifetime: Duration,
        keeps_notes: bool,
    ) -> Result<(), Refusal> {
        let spent = |stored: &Stored| {
            let content = match &stored.link.content {
                Content::Spent(_) => return None,
                Content::Note(note) if keeps_notes => {
                    Content::Note(Note { is_spent: true, ..note.clone() })
                }
                // Without its withdrawal, a value that is yet to be spent would count again.
                Content::Step(step) if step.is_withdrawal() => Content::Step(step.clone()),
                Content::Step(step) if self.step(&step.name).is_some() => {
                    Content::Spent(step.name.clone())
                }
                _ => Content::Spent(String::new()),
            };
            let link = Link { next: stored.link.next, ..Link::new(content) };
            Some((stored.id, link.encode(&calls.engine.codec, stored.id)))
        };
        let spent: Vec<_> = links.into_iter().filter_map(spent).collect();
        for chunk in spent.chunks(AT_ONCE) {
            let mut writes = Vec::new();
            for (id, bytes) in chunk {
                writes.push(
                    calls.write(Put::new(*id, bytes, lifetime).condition(Condition::Prefix(&[]))),
                );
            }
            try_join_all(writes).await.map_err(|error| refusal(self.key, error))?;
        }
        Ok(())
    }

    pub(super) fn step(&self, name: &str) -> Option<&Step> {
        self.step_at(*self.by_name.get(name)?)
    }

    fn step_at(&self, at: usize) -> Option<&Step> {
        match &self.links[at].link.content {
            Content::Step(step) => Some(step),
            _ => None,
        }
    }

    pub(super) fn count_of_steps(&self) -> usize {
        self.by_name.len()
    }

    /// Whether a step has lost its value, as happens once its operation has ended.
    pub(super) fn is_spent(&self) -> bool {
        self.links
            .iter()
            .any(|it| matches!(&it.link.content, Content::Spent(name) if !name.is_empty()))
    }

    /// Whether it has a step or a saga's value.
    pub(super) fn has_values(&self) -> bool {
        self.count_of_steps() > 0 || self.saga().is_some()
    }

    /// Whether one of its steps has had an effect.
    pub(super) fn has_effects(&self) -> bool {
        self.steps().any(|step| step.origin != Origin::RolledBack)
    }

    /// The value that its saga was started with, as JSON.
    pub(crate) fn saga(&self) -> Option<&Bytes> {
        self.links.iter().find_map(|stored| match &stored.link.content {
            Content::Saga(json) => Some(json),
            _ => None,
        })
    }

    /// Each step with its latest value, in the order in which those were recorded.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        (0..self.links.len()).filter_map(|at| {
            self.step_at(at).filter(|step| self.by_name.get(&step.name) == Some(&at))
        })
    }

    /// The names of the steps, also once the log is spent.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut seen = std::collections::HashSet::new();
        let names = self.links.iter().filter_map(|stored| match &stored.link.content {
            Content::Step(Step { name, .. }) => Some(name).filter(|name| self.step(name).is_some()),
            Content::Spent(name) => Some(name).filter(|name| !name.is_empty()),
            _ => None,
        });
        names.filter(|name| seen.insert(*name)).cloned().collect()
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = &Note> {
        self.links.iter().filter_map(|stored| match &stored.link.content {
            Content::Note(note) => Some(note),
            _ => None,
        })
    }

    /// The key's last record, which the link `id` holds.
    pub(super) fn response(&self, id: RecordId) -> Option<Arc<[u8]>> {
        match &self.links.iter().find(|stored| stored.id == id)?.link.content {
            Content::Response(record) => Some(Arc::from(&**record)),
            _ => None,
        }
    }
}

impl Stored {
    fn is_fence(&self) -> bool {
        self.link.content == Content::Fence
    }
}

pub(super) fn superseded(key: RecordId) -> Refusal {
    tracing::warn!(id = %key, "the key has a new owner, so this copy stops");
    Refusal::StoreUnavailable
}
