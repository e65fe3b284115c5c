//! What Idem needs from a database driver. The SQL is Idem's own, so a driver only runs statements.

use std::{ops::Deref, time::Duration};

use bytes::Bytes;

use super::error::SqlError;

/// The app's connection pool, of some driver.
///
/// Any of these futures may be dropped. It must then leave no open transaction in the pool.
pub trait Driver: Send + Sync + 'static {
    /// A connection of the store's own, outside the pool. Dropping it closes it.
    type Connection: Session;
    /// A connection of the pool, in a transaction. A handler's `Tx` derefs to its target.
    type Transaction: Session + Deref + Sync;

    /// The SQL that the server speaks.
    fn dialect(&self) -> Dialect;

    /// The most connections that the pool opens.
    fn max_connections(&self) -> usize;

    /// How long the pool lets a caller wait for a connection, if it has a limit.
    fn acquire_timeout(&self) -> Option<Duration>;

    /// Opens a connection that logs in as the pool's next one would, but takes no place in the
    /// pool. The store keeps a few of these for all its work outside handlers' transactions.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, SqlError>> + Send;

    /// Whether [`connect`](Self::connect) runs the hooks of the pool. If not, a store on PostgreSQL
    /// copies the role and the search path from a pooled connection.
    fn connect_runs_hooks(&self) -> bool {
        true
    }

    /// Takes a connection from the pool and begins a transaction, in such a way that the driver's
    /// own nested transactions become savepoints. If the setup fails, the connection is closed.
    fn begin(
        &self,
        begin: &Begin,
    ) -> impl Future<Output = Result<Self::Transaction, SqlError>> + Send;

    /// Runs `script` and, unless that fails, commits. Each statement in it ends with a semicolon, so
    /// `{script}COMMIT` does both in one round trip.
    ///
    /// After an error Idem calls [`rollback`](Self::rollback), and after a success nothing.
    fn commit(
        transaction: &mut Self::Transaction,
        script: &str,
    ) -> impl Future<Output = Result<(), SqlError>> + Send;

    /// Rolls back. Nothing else runs on `transaction` afterwards.
    fn rollback(
        transaction: &mut Self::Transaction,
    ) -> impl Future<Output = Result<(), SqlError>> + Send;

    /// Whether the app has closed the pool for good, which closes the store too.
    fn is_closed(&self) -> bool {
        false
    }
}

/// Runs statements on one connection.
pub trait Session: Send + Sized + 'static {
    /// Runs a statement that returns the two columns of a [`Row`].
    fn fetch(
        &mut self,
        statement: Statement,
    ) -> impl Future<Output = Result<Vec<Row>, SqlError>> + Send;

    /// Runs a statement, and returns the number of rows that it affected.
    fn execute(
        &mut self,
        statement: Statement,
    ) -> impl Future<Output = Result<u64, SqlError>> + Send;

    /// Runs statements that are separated by semicolons, without preparing them.
    fn run_script(&mut self, sql: &str) -> impl Future<Output = Result<(), SqlError>> + Send;

    /// Closes the connection without waiting for the server, and frees its place in the pool. Idem
    /// calls this on one that went silent, leads to a standby or was left in a transaction. By
    /// default it is dropped, which is right for a type that then closes it.
    fn discard(self) {}

    /// Whether [`Driver::connect`] took this from the pool after all, as it must for a SQLite
    /// database in memory. The store then drops it after each call.
    fn is_borrowed(&self) -> bool {
        false
    }
}

/// A database's variety of SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL 14 or later.
    Postgres,
    /// MySQL 8 or MariaDB 10.6, or later.
    MySql,
    /// SQLite 3.24 or later.
    Sqlite,
}

/// The isolation level of a handler's transaction. An operation commits once at each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// `READ COMMITTED`.
    ReadCommitted,
    /// `REPEATABLE READ`.
    RepeatableRead,
    /// `SERIALIZABLE`. A commit that fails to serialize gives 503, and the retry runs anew.
    Serializable,
}

impl Isolation {
    pub(super) fn as_sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        }
    }
}

/// How to begin a transaction. Neither text holds anything from a user or a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Begin {
    /// The dialect's `BEGIN`, with the isolation level.
    pub statement: String,
    /// The level in `statement`, for a driver that writes its own `BEGIN`.
    pub isolation: Option<Isolation>,
    /// A script to run right after it.
    pub setup: String,
}

impl Begin {
    /// Both parts as one script, which saves a round trip.
    pub fn script(&self) -> String {
        format!("{};{}", self.statement, self.setup)
    }
}

/// A statement to prepare, with the values of its placeholders.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statement {
    /// The text, with the dialect's placeholders.
    pub sql: &'static str,
    /// One value for each placeholder, in order.
    pub arguments: Vec<Argument>,
}

impl Statement {
    pub(super) fn new(sql: &'static str) -> Self {
        Self { sql, arguments: Vec::new() }
    }

    pub(super) fn bytes(mut self, value: impl Into<Option<Bytes>>) -> Self {
        self.arguments.push(Argument::Bytes(value.into()));
        self
    }

    pub(super) fn integer(mut self, value: i64) -> Self {
        self.arguments.push(Argument::Integer(value));
        self
    }
}

/// The value of a placeholder. A driver must bind every kind, so no kind will be added.
#[derive(Clone, Debug)]
pub enum Argument {
    /// A binary string, or `NULL`.
    Bytes(Option<Bytes>),
    /// A 64-bit integer.
    Integer(i64),
}

/// Every statement that returns rows has these two columns, under these names and in this order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// A binary string.
    pub bytes: Option<Vec<u8>>,
    /// A 64-bit integer.
    pub number: Option<i64>,
}

impl Row {
    /// A row with these values.
    pub fn new(bytes: Option<Vec<u8>>, number: Option<i64>) -> Self {
        Self { bytes, number }
    }
}
