//! What each database's SQL must provide. A dialect knows no driver and no pool: it is handed a
//! connection that is ready for its statements.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    checkout::Checkout,
    driver::{Begin, Isolation, Row, Session, SqlError},
    index::IndexSql,
    transaction::Terms,
};
use crate::{
    identity::RecordId,
    store::{self, Commit, Entry, Priority, Source, StoreError, Write},
};

/// A [`store::Put`] that owns its data.
#[derive(Clone)]
pub(super) struct Put {
    pub(super) id: RecordId,
    pub(super) record: Arc<[u8]>,
    pub(super) lifetime: Duration,
    /// A live record is in the way, unless it starts with these bytes.
    pub(super) replaces: Option<Bytes>,
    /// Whether the write happens where there is no live record.
    pub(super) allows_absent: bool,
    pub(super) priority: Priority,
}

impl Put {
    /// The write of a transaction's record.
    pub(super) fn outcome(
        id: RecordId,
        record: Arc<[u8]>,
        lifetime: Duration,
        replaces: Option<Bytes>,
    ) -> Self {
        Self { id, record, lifetime, replaces, allows_absent: true, priority: Priority::Outcome }
    }

    pub(super) fn is_renewal(&self) -> bool {
        self.priority == Priority::Renewal
    }

    /// The answer to this write, if `live` does not meet its condition.
    pub(super) fn refusal(&self, live: Option<Entry>) -> Option<Write> {
        match (live, &self.replaces) {
            (None, _) => (!self.allows_absent).then_some(Write::Missing),
            (Some(live), Some(prefix)) if live.record.starts_with(prefix) => None,
            (Some(live), _) => Some(Write::Blocked(live.record)),
        }
    }
}

impl From<store::Put<'_>> for Put {
    fn from(put: store::Put<'_>) -> Self {
        Self {
            id: put.id,
            record: Arc::clone(put.record),
            lifetime: put.lifetime,
            replaces: put.condition.prefix().map(Bytes::copy_from_slice),
            allows_absent: put.condition.allows_absent(),
            priority: put.priority,
        }
    }
}

/// What a transaction that has just begun finds under its id.
pub(super) enum Finding {
    /// The transaction holds the id, and no record is in the way.
    Free,
    Found(Entry),
    Locked,
    /// A lock or a record is in the way. Only a read outside the transaction can say which.
    Blocked,
}

pub(super) trait Sql: Default + Send + Sync + 'static {
    const INDEX: &IndexSql;

    /// Whether a server ends a transaction that sits idle for its lease.
    const ENDS_IDLE_TRANSACTIONS: bool = true;

    /// Sorts an error by whether its statement may have taken effect.
    fn classify(error: SqlError) -> StoreError;

    fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> impl Future<Output = Result<Write, StoreError>> + Send;

    fn read(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        source: Source,
    ) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send;

    fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes up to `limit` expired rows, and returns how many.
    fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        limit: u32,
    ) -> impl Future<Output = Result<u64, StoreError>> + Send;

    /// Creates what is missing of the schema. Any number of instances may do so at once.
    fn migrate(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Learns what the server supports. This succeeds once before the first transaction begins.
    fn probe(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    fn begin(&self, id: Option<RecordId>, isolation: Option<Isolation>, lease: Duration) -> Begin;

    /// Runs right after [`begin`](Self::begin). It fails on a server that refuses writes.
    fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        terms: &Terms,
    ) -> impl Future<Output = Result<Finding, StoreError>> + Send;

    /// Checks that the transaction is still the one that began, and writes `record` in it.
    fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Undoes what the driver's own rollback would not. If this fails, the connection is closed.
    fn prepare_rollback(
        &self,
        _transaction: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }
}

pub(super) fn id_bytes(id: RecordId) -> Bytes {
    Bytes::copy_from_slice(id.as_bytes())
}

/// The entry in a row that has a record and its remaining milliseconds.
pub(super) fn entry(row: Row) -> Option<Entry> {
    let remaining = Duration::from_millis(row.number.unwrap_or(0).max(0).unsigned_abs());
    row.bytes.map(|record| Entry::new(record, remaining))
}
