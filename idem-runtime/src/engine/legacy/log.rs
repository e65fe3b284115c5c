//! An operation's checkpoints as a linked list, in which each record names a random id for the next.

use std::{collections::HashSet, time::Duration};

use futures_util::future::try_join_all;

use super::link::{self, Content, Link};
use crate::{
    engine::{
        calls::{Calls, refusal},
        operations::log::{Log, MAX_STEPS},
        policy::LONGEST,
    },
    identity::RecordId,
    record::{Unreadable, checkpoint::Entry, status::Event},
    refusal::Refusal,
    store::{Condition, Put, Source, Write},
    telemetry,
};

/// A list that is longer than this is damaged.
const MAX_LINKS: usize = 4 * MAX_STEPS;
/// How many links are rewritten at once.
const AT_ONCE: usize = 16;

pub(super) struct LinkedLog {
    /// The operation's key, for messages.
    key: RecordId,
    /// Where the following link goes.
    next: RecordId,
    links: Vec<(RecordId, Link)>,
    /// Why the list ends here although the store has more.
    unreadable: Option<Unreadable>,
}

impl LinkedLog {
    pub(super) async fn read(
        calls: Calls<'_>,
        key: RecordId,
        first: RecordId,
        source: Source,
    ) -> Result<Self, Refusal> {
        let mut log = Self { key, next: first, links: Vec::new(), unreadable: None };
        while log.unreadable.is_none()
            && let Some(entry) =
                calls.read(log.next, source).await.map_err(|it| refusal(key, it))?
        {
            log.push(calls, entry.record);
        }
        Ok(log)
    }

    fn push(&mut self, calls: Calls<'_>, stored: bytes::Bytes) {
        match Link::open(&calls.engine.codec, self.next, stored) {
            Ok(_) if self.links.len() >= MAX_LINKS => self.unreadable = Some(Unreadable::Damaged),
            Ok(link) => self.links.push((std::mem::replace(&mut self.next, link.next), link)),
            Err(unreadable) => self.unreadable = Some(unreadable),
        }
    }

    pub(super) fn check_readable(&self) -> Result<(), Refusal> {
        self.unreadable.map_or(Ok(()), |why| Err(telemetry::unavailable(self.key, why)))
    }

    /// Puts a fence at the end, and reads any link that gets there first.
    pub(super) async fn fence(
        &mut self,
        calls: Calls<'_>,
        lifetime: Duration,
    ) -> Result<(), Refusal> {
        loop {
            self.check_readable()?;
            let fence = link::fence(&calls.engine.codec, self.next);
            let written = calls.write(Put::new(self.next, &fence, lifetime.min(2 * LONGEST))).await;
            match written.map_err(|error| refusal(self.key, error))? {
                Write::Blocked(found) if *found != *fence => self.push(calls, found),
                _ => {
                    self.push(calls, bytes::Bytes::from_owner(fence));
                    return Ok(());
                }
            }
        }
    }

    /// Its entries, without the fences.
    pub(super) fn entries(&self) -> impl Iterator<Item = Entry> {
        self.links.iter().filter_map(|(_, link)| match &link.content {
            Content::Entry(Entry::Fence) | Content::Spent(_) => None,
            Content::Entry(entry) => Some(entry.clone()),
        })
    }

    pub(super) fn to_log(&self) -> Log {
        self.entries().map(Ok).collect()
    }

    /// The response that the link `id` holds.
    pub(super) fn response(&self, id: RecordId) -> Option<Entry> {
        self.links.iter().find_map(|(at, link)| match &link.content {
            Content::Entry(response @ Entry::Response(_)) if *at == id => Some(response.clone()),
            _ => None,
        })
    }

    /// In format 1, the Unix time at which the first step began, if one has.
    pub(super) fn began_at(&self) -> Option<u64> {
        self.links.iter().find_map(|(_, link)| link.began_at)
    }

    /// In format 1, how many recoveries there have been.
    pub(super) fn recoveries(&self) -> u32 {
        self.links.iter().map(|(_, link)| link.recoveries).max().unwrap_or(0)
    }

    /// Whether a step has lost its value, as happens once its operation has ended.
    pub(super) fn is_spent(&self) -> bool {
        let is_spent =
            |link: &Link| matches!(&link.content, Content::Spent(name) if !name.is_empty());
        self.links.iter().any(|(_, link)| is_spent(link))
    }

    /// Whether it has values that no ending has spent.
    pub(super) fn is_live(&self) -> bool {
        self.to_log().has_values() && !self.is_spent()
    }

    /// The names of its steps and its notes, also once it is spent.
    pub(super) fn events(&self) -> Vec<Event> {
        let (log, mut seen) = (self.to_log(), HashSet::new());
        let events = self.links.iter().filter_map(|(_, link)| match &link.content {
            Content::Entry(Entry::Note(note)) => Some(Event::Note(note.clone())),
            _ => step_name(&log, link).filter(|name| seen.insert(*name)).map(|name| {
                Event::Step(name.to_owned(), log.step(name).map_or(Duration::ZERO, |step| step.at))
            }),
        });
        events.collect()
    }

    /// Takes the values out, and lets the links expire once `key_left` and any late owner have passed.
    pub(super) async fn spend(
        &self,
        calls: Calls<'_>,
        key_left: Duration,
        keeps_notes: bool,
    ) -> Result<(), Refusal> {
        let (codec, log) = (&calls.engine.codec, self.to_log());
        let lifetime = (key_left + 2 * calls.engine.detached_timeout).min(2 * LONGEST);
        // The last link goes first, so that the rest can still be found if this is cut short.
        let spent = self.links.iter().rev().filter_map(|(id, link)| match &link.content {
            Content::Spent(_) => None,
            Content::Entry(Entry::Note(note)) if keeps_notes => {
                Some((*id, link.with_note(codec, *id, note)))
            }
            Content::Entry(_) => {
                Some((*id, link.spent(codec, *id, step_name(&log, link).unwrap_or_default())))
            }
        });
        let spent: Vec<_> = spent.collect();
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
}

/// The name of the link's step, unless that was a value which an operator has withdrawn.
fn step_name<'a>(log: &Log, link: &'a Link) -> Option<&'a str> {
    match &link.content {
        Content::Entry(Entry::Step(step)) => log.step(&step.name).map(|_| &*step.name),
        Content::Spent(name) => Some(&**name).filter(|name| !name.is_empty()),
        Content::Entry(_) => None,
    }
}
