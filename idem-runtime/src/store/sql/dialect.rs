//! What each database's SQL must provide. A dialect knows no particular driver.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    checkout::Checkout,
    database::Database,
    driver::{Begin, Driver, Row, Session},
    error::{Cause, SqlError},
    index::IndexSql,
    operations::dialect::OperationSql,
    queue::Queueable,
    transaction::BeginOptions,
};
use crate::{
    identity::RecordId,
    store::{self, Commit, Entry, Hold, Priority, Source, StoreError, Write},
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

    /// The answer to this write, if `live` does not meet its condition.
    pub(super) fn refusal(&self, live: Option<Entry>) -> Option<Write> {
        match (live, &self.replaces) {
            (None, _) => (!self.allows_absent).then_some(Write::Missing),
            (Some(live), Some(prefix)) if live.record.starts_with(prefix) => None,
            (Some(live), _) => Some(Write::Blocked(live.record)),
        }
    }
}

impl Queueable for Put {
    type Answer = Write;

    fn key(&self) -> RecordId {
        self.id
    }

    fn priority(&self) -> Priority {
        self.priority
    }

    fn size(&self) -> usize {
        self.record.len()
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
pub(super) enum LockOutcome {
    /// The transaction holds the id, and no record is in the way.
    Free,
    Found(Entry),
    Locked,
    /// A lock or a record is in the way. Only a read outside the transaction can say which.
    Blocked,
}

/// Where a sweep has got to. Its next batch starts there, since the rows that it has deleted stay in
/// the index while any older snapshot is open.
#[derive(Clone, Default)]
pub(super) struct SweepCursor {
    /// In microseconds since 1970.
    pub(super) expires_at: i64,
    pub(super) id: Bytes,
}

impl SweepCursor {
    /// How many `rows` there are, and the last of them. Each is an id and its expiry.
    pub(super) fn after(rows: Vec<Row>) -> (u64, Self) {
        let count = rows.len() as u64;
        let last = rows.into_iter().filter_map(|row| Some((row.number?, row.bytes?))).max();
        (count, last.map(|(expires_at, id)| Self { expires_at, id: id.into() }).unwrap_or_default())
    }
}

/// Locks outside the database, which are released when this is dropped.
pub(super) type Locks = Box<dyn Send + Sync>;

pub(super) trait Sql: OperationSql + Default + Send + Sync + 'static {
    const INDEX: &IndexSql;

    /// How many batches of writes may be on their way at once. The second keeps the server busy
    /// while the first one's commit waits for the disk.
    const MAX_BATCHES: usize = 2;

    /// How many writes a batch may have.
    const MAX_WRITES: usize = 128;

    /// Whether a server ends a transaction that sits idle for its lease.
    const ENDS_IDLE_TRANSACTIONS: bool = true;

    fn classify(code: &str, cause: Cause) -> StoreError;

    /// Why a commit and its script have failed with `code`, where that says more than `error`.
    fn explain_commit(_code: &str, error: StoreError) -> StoreError {
        error
    }

    /// Opens one of the store's own connections.
    fn connect<D: Driver>(
        &self,
        driver: &D,
    ) -> impl Future<Output = Result<D::Connection, SqlError>> + Send {
        driver.connect()
    }

    /// Runs at start-up, and fails if the server's setup cannot serve the store.
    fn inspect<D: Driver>(
        _database: &Database<D, Self>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }

    /// Fails if the schema lacks something that only handlers' transactions use.
    fn check_transactions<D: Driver>(
        _database: &Database<D, Self>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }

    /// Takes a write to the database, in a batch if others are waiting too.
    fn submit<D: Driver>(
        database: Arc<Database<D, Self>>,
        put: Put,
    ) -> impl Future<Output = Result<Write, StoreError>> + Send + 'static;

    /// The locks to hold during a removal, a sweep or a claim of due operations.
    fn lock_for_statement<D: Driver>(
        _database: &Database<D, Self>,
    ) -> impl Future<Output = Result<Locks, StoreError>> + Send {
        async { Ok(Box::new(()) as Locks) }
    }

    /// The locks to hold until a transaction has begun, and those to hold until it has ended.
    /// `None` if another transaction holds the id.
    fn lock_for_transaction<D: Driver>(
        _database: &Database<D, Self>,
        _hold: Option<&Hold>,
    ) -> impl Future<Output = Result<Option<(Locks, Locks)>, StoreError>> + Send {
        async { Ok(Some((Box::new(()) as Locks, Box::new(()) as Locks))) }
    }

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

    /// Deletes up to `limit` expired rows, and returns how many and where to go on.
    fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> impl Future<Output = Result<(u64, SweepCursor), StoreError>> + Send;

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

    /// Whether a transaction holds `id`. It follows a [`probe`](Self::probe).
    fn is_held(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Fails if the server is known to have no transactions that are fit for a handler.
    fn begin(&self, name: RecordId, options: &BeginOptions) -> Result<Begin, StoreError>;

    /// Runs right after [`begin`](Self::begin). One of the two fails on a server that refuses writes.
    fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        options: &BeginOptions,
    ) -> impl Future<Output = Result<LockOutcome, StoreError>> + Send;

    /// Gives the script that goes to the server with the `COMMIT`. Between them, this call and its
    /// script check that the transaction is still the one that began, and write `record` in it.
    ///
    /// A server logs the text of a script that fails, so the record's bytes are never part of it.
    fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> impl Future<Output = Result<String, StoreError>> + Send;

    /// Undoes what the driver's own rollback would not. If this fails, the connection is closed.
    fn prepare_rollback(
        &self,
        _transaction: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }
}

/// What a statement gives in place of a lifetime on a server that refuses writes.
pub(super) const NOT_PRIMARY: i64 = -1;

pub(super) fn id_bytes(id: RecordId) -> Bytes {
    Bytes::copy_from_slice(id.as_bytes())
}

/// The entry in a row that has a record and its remaining milliseconds.
pub(super) fn entry(row: Row) -> Option<Entry> {
    let remaining = Duration::from_millis(row.number.unwrap_or(0).max(0).unsigned_abs());
    row.bytes.map(|record| Entry::new(record, remaining))
}
