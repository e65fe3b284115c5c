//! What a store must do for the names of routes, and one caller's records, to be found.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::StoreError;
use crate::identity::RecordId;

/// Lists of small entries. [`Store::index`] hands it to the engine, which keeps there the names of
/// routes and the keys that are still to be erased. Earlier releases listed their operations there.
///
/// A `list` is a hash, and a `key` is random. As with a [`Store`], a call may be dropped at any
/// `await` or be sent twice, and a write is as durable as that of a record. A standby may answer
/// the calls that only read.
///
/// [`Store`]: super::Store
/// [`Store::index`]: super::Store::index
pub trait Index: Send + Sync {
    /// Adds an entry, or replaces the one under `key`. It never expires: the engine deletes it.
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Removes the entry under `key`, if there is one.
    fn delete(&self, list: u64, key: u64) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Some of the entries, about a thousand at most. A scan starts with a `cursor` of zero, and
    /// goes on with each page's `next`. It returns every entry that is there throughout, once or
    /// more.
    fn scan(&self, list: u64, cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>>;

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
