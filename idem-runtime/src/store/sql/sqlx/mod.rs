//! The driver for sqlx 0.9, on each of its databases.

#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
mod store;

use std::{
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use sqlx::{
    AssertSqlSafe, ColumnIndex, Connection, Database, Decode, Encode, Executor, IntoArguments,
    Pool, Row as _, SqlSafeStr, Transaction, Type, pool::PoolConnection, query::Query,
};
use tokio::time::{sleep, timeout};

use super::{
    Argument, Begin, Dialect, Driver, Row, Session, SqlError, Statement,
    abandoned::AbandonedQueries, close_if_cancelled, close_now, closing::close_if_failed,
};

/// A pool retries some failed logins in silence. After this long, a plain login finds the cause.
const DIAGNOSE_AFTER: Duration = Duration::from_millis(100);
/// The app's own timeout is for its queue, and may be shorter than a login takes.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the store waits to borrow a connection before it reports that it is busy.
const BORROW_WAIT: Duration = Duration::from_millis(400);

/// What sqlx's own traits leave to each database.
pub trait Backend: Database {
    const DIALECT: Dialect;
    /// Begins a transaction in which every write fails, where nothing else keeps a handler's
    /// statements from committing once its transaction is lost.
    const BEGIN_READ_ONLY: Option<&str> = None;

    /// Commits at the end of a script, where that saves a round trip. sqlx does not learn of it, and
    /// sends a rollback with its next ping, which must do no harm.
    const COMMIT: Option<&str> = None;

    fn error_code(error: &dyn sqlx::error::DatabaseError) -> String {
        error.code().unwrap_or_default().into_owned()
    }

    fn rows_affected(result: &Self::QueryResult) -> u64;

    /// Whether the database has no file, so that another pool's connection may not reach it.
    fn is_in_memory(
        _connection: &mut Self::Connection,
    ) -> impl Future<Output = sqlx::Result<bool>> + Send {
        async { Ok(false) }
    }

    /// Forbids commits while a handler has the connection, and allows them again.
    fn forbid_commits(
        _connection: &mut Self::Connection,
        _forbid: bool,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }
}

fn sorted<DB: Backend>(error: sqlx::Error) -> SqlError {
    match &error {
        sqlx::Error::Database(refusal) => SqlError::server(DB::error_code(&**refusal), error),
        sqlx::Error::PoolTimedOut => SqlError::pool(error),
        sqlx::Error::PoolClosed => SqlError::link(error),
        _ => SqlError::other(error),
    }
}

pub(super) struct SqlxDriver<DB: Database> {
    pool: Pool<DB>,
    is_in_memory: AtomicBool,
    abandoned_borrows: AbandonedQueries,
}

impl<DB: Backend> SqlxDriver<DB> {
    pub(super) fn new(pool: Pool<DB>) -> Self {
        Self {
            pool,
            is_in_memory: false.into(),
            abandoned_borrows: AbandonedQueries::for_pool_of(64),
        }
    }

    /// Only a pool runs the app's `after_connect` hook, so the connection comes from a pool of one.
    async fn open(&self) -> sqlx::Result<DB::Connection> {
        let login = self.pool.connect_options();
        let options = self.pool.options().clone().min_connections(0).max_connections(1);
        let options = options.idle_timeout(None).max_lifetime(None).acquire_timeout(LOGIN_TIMEOUT);
        let pool = options.connect_lazy_with((*login).clone());
        let diagnose = async {
            sleep(DIAGNOSE_AFTER).await;
            DB::Connection::connect_with(&login).await?.close().await
        };
        tokio::select! {
            biased;
            opened = pool.acquire() => Ok(opened?.detach()),
            Err(error) = diagnose => Err(error),
        }
    }
}

impl<DB: Backend> Driver for SqlxDriver<DB>
where
    SqlxConnection<DB>: Session,
    SqlxTransaction<DB>: Session + Sync,
{
    type Connection = SqlxConnection<DB>;
    type Transaction = SqlxTransaction<DB>;

    fn dialect(&self) -> Dialect {
        DB::DIALECT
    }

    fn max_connections(&self) -> usize {
        self.pool.options().get_max_connections() as usize
    }

    fn acquire_timeout(&self) -> Option<Duration> {
        Some(self.pool.options().get_acquire_timeout())
    }

    async fn connect(&self) -> Result<SqlxConnection<DB>, SqlError> {
        if !self.is_in_memory.load(Relaxed) {
            let mut own = self.open().await.map_err(|error| match error {
                sqlx::Error::PoolTimedOut => SqlError::link(error),
                error => sorted::<DB>(error),
            })?;
            if !DB::is_in_memory(&mut own).await.map_err(sorted::<DB>)? {
                return Ok(SqlxSession(Held::Own(own)));
            }
            self.is_in_memory.store(true, Relaxed);
        }
        // To drop the pool's `acquire` midway could close the connection that holds the database.
        let borrow = self.abandoned_borrows.finish(self.pool.acquire());
        let borrowed = timeout(BORROW_WAIT, borrow).await.map_err(SqlError::pool)?;
        let borrowed = borrowed.map_err(sorted::<DB>)?;
        Ok(SqlxSession(Held::Borrowed(borrowed)))
    }

    async fn begin(&self, begin: &Begin) -> Result<SqlxTransaction<DB>, SqlError> {
        let begun = close_if_cancelled(async {
            let script = AssertSqlSafe(begin.script()).into_sql_str();
            let begin = Transaction::begin(self.pool.acquire().await?, Some(script));
            let mut transaction = match DB::DIALECT {
                // A busy file is no fault of the connection, which may hold the database itself.
                Dialect::Sqlite => begin.await?,
                _ => close_if_failed(begin).await?,
            };
            DB::forbid_commits(&mut transaction, true).await.map(|()| transaction)
        });
        begun.await.map(SqlxTransaction::new).map_err(sorted::<DB>)
    }

    async fn commit(transaction: &mut SqlxTransaction<DB>, script: &str) -> Result<(), SqlError> {
        let Some(commit) = DB::COMMIT else {
            if !script.is_empty() {
                transaction.run_script(script).await?;
            }
            return transaction.0.end(Transaction::commit).await;
        };
        transaction.run_script(&format!("{script}{commit}")).await
    }

    async fn rollback(transaction: &mut SqlxTransaction<DB>) -> Result<(), SqlError> {
        transaction.0.end(Transaction::rollback).await
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }
}

/// Something that leads to a connection.
pub struct SqlxSession<C>(C);

/// How a [`SqlxSession`] came by its connection.
pub trait Holder: DerefMut + Send + 'static {
    fn is_borrowed(&self) -> bool {
        false
    }
}

pub(super) type SqlxConnection<DB> = SqlxSession<Held<DB>>;

/// A connection for the store's own statements.
pub enum Held<DB: Database> {
    Own(DB::Connection),
    Borrowed(PoolConnection<DB>),
}

impl<DB: Database> Holder for Held<DB> {
    fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed(_))
    }
}

impl<DB: Database> Deref for Held<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }
}

impl<DB: Database> DerefMut for Held<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }
}

/// The handle behind each `Tx` of sqlx.
pub type SqlxTransaction<DB> = SqlxSession<Guarded<DB>>;

impl<DB: Backend> SqlxTransaction<DB> {
    pub(crate) fn new(transaction: Transaction<'static, DB>) -> Self {
        Self(Guarded(Some(transaction)))
    }

    pub(crate) fn as_transaction(&mut self) -> &mut Transaction<'static, DB> {
        self.0.checked()
    }
}

impl<C: Deref> Deref for SqlxSession<C> {
    type Target = C::Target;

    fn deref(&self) -> &C::Target {
        &self.0
    }
}

impl<C: DerefMut> DerefMut for SqlxSession<C> {
    fn deref_mut(&mut self) -> &mut C::Target {
        &mut self.0
    }
}

/// A transaction that never lends its connection outside a transaction. It is present until it ends.
pub struct Guarded<DB: Database>(Option<Transaction<'static, DB>>);

impl<DB: Backend> Guarded<DB> {
    /// There is nothing to end after a commit that has failed.
    async fn end<F: Future<Output = sqlx::Result<()>>>(
        &mut self,
        end: impl FnOnce(Transaction<'static, DB>) -> F,
    ) -> Result<(), SqlError> {
        let Some(mut transaction) = self.0.take() else { return Ok(()) };
        let ended = close_if_cancelled(async move {
            DB::forbid_commits(&mut transaction, false).await?;
            end(transaction).await
        });
        ended.await.map_err(sorted::<DB>)
    }

    /// If a nested `begin` is cancelled or fails, sqlx rolls back twice, which ends the outer
    /// transaction too. The handler's next statement would then commit by itself. So a read-only
    /// transaction takes the lost one's place, and makes that statement and the commit fail.
    fn checked(&mut self) -> &mut Transaction<'static, DB> {
        let transaction = self.0.as_mut().expect("nothing runs on a transaction after its end");
        let Some(read_only) = DB::BEGIN_READ_ONLY else { return transaction };
        // A try fails only if the error of an earlier statement is waiting to be read, or if the
        // link is broken, in which case nothing can commit either.
        for _ in 0..8 {
            if transaction.is_in_transaction() {
                break;
            }
            // The first poll queues the statement. Dropping the future or its result would queue a
            // rollback too, so these few bytes are leaked.
            let mut begin = Box::pin(Connection::begin_with(&mut **transaction, read_only));
            match begin.as_mut().now_or_never() {
                None => std::mem::forget(begin),
                Some(Ok(begun)) => std::mem::forget(begun),
                Some(Err(_)) => {}
            }
        }
        transaction
    }
}

impl<DB: Backend> Holder for Guarded<DB> {}

impl<DB: Database> Deref for Guarded<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        self.0.as_ref().expect("nothing runs on a transaction after its end")
    }
}

impl<DB: Backend> DerefMut for Guarded<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        self.checked()
    }
}

fn bound<DB: Database>(statement: Statement) -> Query<'static, DB, DB::Arguments>
where
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    Option<Vec<u8>>: for<'q> Encode<'q, DB> + Type<DB>,
{
    statement.arguments.into_iter().fold(sqlx::query(statement.sql), |query, value| match value {
        Argument::Bytes(bytes) => query.bind(bytes.map(Vec::from)),
        Argument::Integer(number) => query.bind(number),
    })
}

impl<C, DB> Session for SqlxSession<C>
where
    C: Holder<Target: Connection<Database = DB> + Sized>,
    DB: Backend<Arguments: IntoArguments<DB>>,
    for<'c> &'c mut C::Target: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + for<'r> Decode<'r, DB> + Type<DB>,
    Option<Vec<u8>>: for<'q> Encode<'q, DB> + for<'r> Decode<'r, DB> + Type<DB>,
    usize: ColumnIndex<DB::Row>,
{
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        let rows = bound(statement).fetch_all(&mut *self.0).await.map_err(sorted::<DB>)?;
        let rows = rows.iter().map(|row| Ok(Row::new(row.try_get(0)?, row.try_get(1)?)));
        rows.collect::<sqlx::Result<_>>().map_err(sorted::<DB>)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        let result = bound(statement).execute(&mut *self.0).await.map_err(sorted::<DB>)?;
        Ok(DB::rows_affected(&result))
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        let script = sqlx::raw_sql(AssertSqlSafe(sql));
        self.0.execute(script).await.map(drop).map_err(sorted::<DB>)
    }

    fn discard(self) {
        close_now(self);
    }

    fn is_borrowed(&self) -> bool {
        self.0.is_borrowed()
    }
}
