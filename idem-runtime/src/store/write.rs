//! What a write asks for, and what becomes of it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::identity::RecordId;

/// The argument of [`Store::write`](super::Store::write).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Put<'a> {
    /// Where the record goes.
    pub id: RecordId,
    /// Its bytes.
    pub record: &'a Arc<[u8]>,
    /// How long it lives.
    pub lifetime: Duration,
    /// What must be under `id` for the write to happen.
    pub condition: Condition<'a>,
    /// How urgent it is.
    pub priority: Priority,
}

impl<'a> Put<'a> {
    /// A write of a new key: [`Condition::Absent`], with [`Priority::New`].
    pub fn new(id: RecordId, record: &'a Arc<[u8]>, lifetime: Duration) -> Self {
        Self { id, record, lifetime, condition: Condition::Absent, priority: Priority::New }
    }

    /// The same write under another condition.
    #[must_use]
    pub fn condition(self, condition: Condition<'a>) -> Self {
        Self { condition, ..self }
    }

    /// The same write with another priority.
    #[must_use]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }
}

/// What a write expects to find. A store must know every kind, so no kind will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition<'a> {
    /// No live record.
    Absent,
    /// A live record that starts with these bytes.
    Prefix(&'a [u8]),
    /// Either of those.
    AbsentOrPrefix(&'a [u8]),
}

impl<'a> Condition<'a> {
    /// Whether the write happens if `live` is the id's live record.
    pub fn is_met_by(self, live: Option<&[u8]>) -> bool {
        match live {
            None => self.allows_absent(),
            Some(record) => self.prefix().is_some_and(|prefix| record.starts_with(prefix)),
        }
    }

    /// Whether the write happens where there is no live record.
    pub fn allows_absent(self) -> bool {
        !matches!(self, Self::Prefix(_))
    }

    /// How a record must start to be replaced, if any may be.
    pub fn prefix(self) -> Option<&'a [u8]> {
        match self {
            Self::Absent => None,
            Self::Prefix(prefix) | Self::AbsentOrPrefix(prefix) => Some(prefix),
        }
    }
}

/// How urgent a call is, from the most urgent to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// It renews a lease, and is small. It passes the [`Admission`](super::Admission) queue, and a
    /// store must not let it wait behind other calls.
    Renewal,
    /// It records what has already happened: a checkpoint or an outcome.
    Outcome,
    /// It takes an operation further that has begun.
    Begun,
    /// It is for a new key. A store that is full refuses these writes, and takes others if it can.
    New,
    /// It is background work, which no client waits for.
    Recovery,
}

/// What became of a [`Store::write`](super::Store::write).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Write {
    /// The record was written.
    Done,
    /// This live record does not meet the condition.
    Blocked(Bytes),
    /// The condition needs a live record, and there is none.
    Missing,
}
