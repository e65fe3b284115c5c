//! What a store must do for unfinished operations, and one caller's records, to be found.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::StoreError;
use crate::identity::RecordId;

/// Lists of small entries, each with a time at which it is due. [`Store::index`] hands it to the
/// engine, which lists there the operations that have begun their steps and not yet finished.
///
/// A `list` is a hash, and a `key` is random. As with a [`Store`], a call may be dropped at any
/// `await` or be sent twice, and a write is as durable as that of a record. A standby may answer
/// the calls that only read.
///
/// [`Store`]: super::Store
/// [`Store::index`]: super::Store::index
pub trait Index: Send + Sync {
    /// Adds an entry, or replaces the one under `key`. It is due after `due_in` by the store's
    /// clock, which is twenty years at most. It never expires: the engine deletes it.
    fn put(
        &self,
        list: u64,
        key: u64,
        entry: Arc<[u8]>,
        due_in: Duration,
    ) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Removes the entry under `key`, if there is one.
    fn delete(&self, list: u64, key: u64) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Some of the entries, about a thousand at most. A scan starts with a `cursor` of zero, and
    /// goes on with each page's `next`. It returns every entry that is there throughout, once or
    /// more.
    fn scan(&self, list: u64, cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>>;

    /// The entries in `window`, in the order of their [`Position`]. With `only_due`, its cost must
    /// not grow with the entries that are not yet due.
    fn by_time(
        &self,
        list: u64,
        window: Window,
    ) -> BoxFuture<'_, Result<Vec<Scheduled>, StoreError>>;

    /// How many entries the list has.
    fn count(&self, list: u64) -> BoxFuture<'_, Result<u64, StoreError>>;

    /// Some of the store's live records, about a thousand at most. A scan starts with no `cursor`,
    /// and goes on with each page's `next`. It returns every record that is there throughout, once
    /// or more, and no entry of a list.
    fn records(&self, cursor: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>>;
}

/// What one [`Index::scan`] returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The entries, in any order. There may be none even though another page follows.
    pub entries: Vec<Bytes>,
    /// The cursor of the next page, unless this is the last.
    pub next: Option<u64>,
}

impl Page {
    /// A page with these entries.
    pub fn new(entries: Vec<Bytes>, next: Option<u64>) -> Self {
        Self { entries, next }
    }
}

/// Where an entry stands in its list: by its time, and then by its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// When it is due, in milliseconds since a start of the store's choosing.
    pub due_at: u64,
    /// Its key.
    pub key: u64,
}

/// Which entries [`Index::by_time`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// Only those after this position.
    pub after: Option<Position>,
    /// Only those whose time has come.
    pub only_due: bool,
    /// The first so many.
    pub limit: usize,
}

/// An entry with its time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scheduled {
    /// Its place in the list.
    pub position: Position,
    /// How long until it is due, or zero if it is.
    pub due_in: Duration,
    /// The bytes that were put.
    pub entry: Bytes,
}

impl Scheduled {
    /// An entry at this position.
    pub fn new(position: Position, due_in: Duration, entry: Bytes) -> Self {
        Self { position, due_in, entry }
    }
}

/// What one call of [`Index::records`] returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordPage {
    /// Each record's id, and its first 16 bytes. There may be none even though another page follows.
    pub heads: Vec<(RecordId, Bytes)>,
    /// The cursor of the next page, unless this is the last.
    pub next: Option<Bytes>,
}

impl RecordPage {
    /// A page with these records.
    pub fn new(heads: Vec<(RecordId, Bytes)>, next: Option<Bytes>) -> Self {
        Self { heads, next }
    }
}

/// How many entries or records the built-in stores put on a page.
pub(crate) const PAGE_SIZE: usize = 1024;

/// How much of each record a [`RecordPage`] holds.
pub(crate) const HEAD_BYTES: usize = 16;
