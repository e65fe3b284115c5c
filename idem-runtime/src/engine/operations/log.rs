//! An operation's checkpoints, in order and by name. Nothing here does I/O.

use std::collections::HashMap;

use bytes::Bytes;

use crate::record::{
    Unreadable,
    checkpoint::{Entry, Note, Step, ValueSource},
    status::Event,
};

pub(crate) const MAX_STEPS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Log {
    entries: Vec<Entry>,
    /// The position of each step's latest value.
    by_name: HashMap<String, usize>,
    /// Why some entries are not known. No step may run then, and any may have had an effect.
    pub(crate) unreadable: Option<Unreadable>,
}

impl Log {
    /// The log of an operation of which only the status has been read.
    pub(crate) fn unread() -> Self {
        Self { unreadable: Some(Unreadable::Damaged), ..Self::default() }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Where the next entry goes.
    pub(crate) fn end(&self) -> u32 {
        self.entries.len() as u32
    }

    pub(crate) fn push(&mut self, entry: Entry) {
        match &entry {
            Entry::Step(step) if step.is_withdrawal() => {
                let has_run = |at: &usize| {
                    self.step_at(*at).is_some_and(|it| it.name == step.name && !it.is_given())
                };
                match (0..self.entries.len()).rfind(has_run) {
                    Some(at) => self.by_name.insert(step.name.clone(), at),
                    None => self.by_name.remove(&step.name),
                };
            }
            Entry::Step(step) => _ = self.by_name.insert(step.name.clone(), self.entries.len()),
            _ => {}
        }
        self.entries.push(entry);
    }

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        self.step_at(*self.by_name.get(name)?)
    }

    fn step_at(&self, at: usize) -> Option<&Step> {
        match &self.entries[at] {
            Entry::Step(step) => Some(step),
            _ => None,
        }
    }

    /// The step at this position, unless a later value has replaced it.
    fn latest_at(&self, at: usize) -> Option<&Step> {
        self.step_at(at).filter(|step| self.by_name.get(&step.name) == Some(&at))
    }

    /// Each step with its latest value, in the order in which those were recorded.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        (0..self.entries.len()).filter_map(|at| self.latest_at(at))
    }

    /// The step that was recorded first, with its latest value.
    pub(crate) fn first_step(&self) -> Option<&Step> {
        (0..self.entries.len()).find_map(|at| self.step(&self.step_at(at)?.name))
    }

    pub(crate) fn count_of_steps(&self) -> usize {
        self.by_name.len()
    }

    /// Whether it has a step or a saga's value, or may have.
    pub(crate) fn has_values(&self) -> bool {
        self.unreadable.is_some() || self.count_of_steps() > 0 || self.saga().is_some()
    }

    /// Whether one of its steps has had an effect, or may have. Once this is true it stays so, even if an
    /// operator withdraws the value that made it true.
    pub(crate) fn has_effects(&self) -> bool {
        let is_effect =
            |it: &Entry| matches!(it, Entry::Step(it) if it.source != ValueSource::RolledBack);
        self.unreadable.is_some() || self.entries.iter().any(is_effect)
    }

    /// The value that its saga was started with, as JSON.
    pub(crate) fn saga(&self) -> Option<&Bytes> {
        self.entries.iter().find_map(|entry| match entry {
            Entry::Saga(json) => Some(json),
            _ => None,
        })
    }

    /// The latest record that was stored for the client.
    pub(crate) fn response(&self) -> Option<&Bytes> {
        self.entries.iter().rev().find_map(|entry| match entry {
            Entry::Response(record) => Some(record),
            _ => None,
        })
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = &Note> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Note(note) => Some(note),
            _ => None,
        })
    }

    /// The steps without their values, and the notes, in the order in which they happened.
    pub(crate) fn events(&self) -> impl Iterator<Item = Event> {
        self.entries.iter().enumerate().filter_map(|(at, entry)| match entry {
            Entry::Note(note) => Some(Event::Note(note.clone())),
            _ => self.latest_at(at).map(|step| Event::Step(step.name.clone(), step.at)),
        })
    }
}

impl FromIterator<Result<Entry, Unreadable>> for Log {
    fn from_iter<I: IntoIterator<Item = Result<Entry, Unreadable>>>(entries: I) -> Self {
        let mut log = Self::default();
        for entry in entries {
            log.unreadable = log.unreadable.or(entry.as_ref().err().copied());
            // An entry that does not open still takes its position.
            log.push(entry.unwrap_or(Entry::Fence));
        }
        log
    }
}
