//! If a nested `begin` is cancelled or fails, SeaORM rolls back the level around it. Were that the
//! transaction itself, the handler's next statement would commit alone.
//!
//! So the handler works one level down, in a decoy whose savepoint has been released. A rollback to
//! that savepoint fails, which aborts the transaction on PostgreSQL and does nothing on SQLite.
//! MySQL needs no decoy, because it refuses `ROLLBACK` in the XA transaction that Idem uses there.

use std::{
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
};

use idem_runtime::{
    Isolation,
    store::sql::{
        Argument, Begin, Row, Session, SqlError, Statement, close_if_cancelled, close_now,
    },
};
use sea_orm::{
    ConnAcquireErr, ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr,
    IsolationLevel, SqliteTransactionMode, TransactionOptions, TransactionTrait, Value,
};

/// What sqlx calls the first nested transaction.
const DECOY: &str = "SAVEPOINT _sqlx_savepoint_1";

/// The handle behind a [`Tx`](crate::Tx).
#[derive(Debug)]
pub struct Transaction {
    /// The transaction, and then its decoy if it has one.
    levels: Vec<DatabaseTransaction>,
    /// Whether to close the connection, instead of returning it to the pool.
    is_unfit: bool,
}

impl Transaction {
    pub(crate) async fn begin(db: &DatabaseConnection, begin: &Begin) -> Result<Self, SqlError> {
        let options = TransactionOptions {
            isolation_level: begin.isolation.map(|level| match level {
                Isolation::ReadCommitted => IsolationLevel::ReadCommitted,
                Isolation::RepeatableRead => IsolationLevel::RepeatableRead,
                _ => IsolationLevel::Serializable,
            }),
            sqlite_transaction_mode: Some(SqliteTransactionMode::Immediate),
            ..TransactionOptions::default()
        };
        let outer = close_if_cancelled(db.begin_with_options(options)).await.map_err(sql_error)?;
        let mut transaction = Self { levels: vec![outer], is_unfit: true };
        let mut setup = begin.setup.clone();
        if transaction.get_database_backend() != DbBackend::MySql {
            let decoy = transaction.levels[0].begin().await.map_err(sql_error)?;
            transaction.levels.push(decoy);
            setup = format!("RELEASE {DECOY};{setup}");
        }
        transaction.run_script(&setup).await.map(|()| transaction)
    }

    /// SeaORM's own `commit` would end only the innermost level, and report success.
    pub(crate) async fn end(&mut self, sql: &str) -> Result<(), SqlError> {
        let script = match self.get_database_backend() {
            // Each level rolls back when it is dropped, and PostgreSQL needs something for it to undo.
            DbBackend::Postgres => format!("{sql} AND CHAIN;{DECOY}"),
            _ => sql.to_owned(),
        };
        self.run_script(&script).await.map(|()| self.is_unfit = false)
    }

    fn bound(&self, statement: Statement) -> sea_orm::Statement {
        let values = statement.arguments.into_iter().map(|argument| match argument {
            Argument::Bytes(bytes) => Value::from(bytes.map(Vec::from)),
            Argument::Integer(number) => Value::from(number),
        });
        sea_orm::Statement::from_sql_and_values(self.get_database_backend(), statement.sql, values)
    }
}

impl Session for Transaction {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        let rows = self.query_all_raw(self.bound(statement)).await.map_err(sql_error)?;
        let rows =
            rows.iter().map(|row| Ok(Row::new(row.try_get_by_index(0)?, row.try_get_by_index(1)?)));
        rows.collect::<Result<_, _>>().map_err(sql_error)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        Ok(self.execute_raw(self.bound(statement)).await.map_err(sql_error)?.rows_affected())
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        self.execute_unprepared(sql).await.map(drop).map_err(sql_error)
    }
}

impl Deref for Transaction {
    type Target = DatabaseTransaction;

    fn deref(&self) -> &DatabaseTransaction {
        self.levels.last().expect("emptied only by the drop")
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // SeaORM panics here if a nested transaction has outlived the handler and is in use. Two
        // such panics in one drop would abort the process.
        while let Some(level) = self.levels.pop() {
            let end = if self.is_unfit { close_now } else { drop };
            let _ = catch_unwind(AssertUnwindSafe(|| end(level)));
        }
    }
}

fn sql_error(error: DbErr) -> SqlError {
    match &error {
        DbErr::ConnectionAcquire(ConnAcquireErr::Timeout) => SqlError::pool(error),
        DbErr::ConnectionAcquire(_) => SqlError::link(error),
        #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
        DbErr::Conn(cause) | DbErr::Exec(cause) | DbErr::Query(cause)
            if let sea_orm::RuntimeErr::SqlxError(cause) = cause
                && let Some(refusal) = cause.as_database_error() =>
        {
            let code = refusal.code().unwrap_or_default().into_owned();
            #[cfg(feature = "mysql")]
            let code = (refusal.try_downcast_ref::<sea_orm::SqlxMySqlError>())
                .map_or(code, |refusal| refusal.number().to_string());
            SqlError::server(code, error)
        }
        _ => SqlError::other(error),
    }
}
