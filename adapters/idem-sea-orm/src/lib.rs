//! Idem on the app's SeaORM 2 connection, which is also what a loco app has.
//!
//! Turn on the feature `postgres`, `mysql` or `sqlite`. Give [`store`] to `Idempotency::new`, and
//! take a [`Tx`] in a handler that has `#[idempotent]`.

#![cfg_attr(not(any(feature = "mysql", feature = "postgres", feature = "sqlite")), allow(unused))]

mod transaction;

use std::time::Duration;

use idem_runtime::{
    TxOf,
    store::sql::{Begin, Dialect, Driver, SqlError, SqlStore},
};
use sea_orm::{DatabaseConnection, DatabaseConnectionType, DbErr};

pub use crate::transaction::Transaction;

/// An extractor for the transaction that holds the request's key. What the handler writes through
/// it commits exactly once, together with the stored response.
///
/// It derefs to a [`DatabaseTransaction`](sea_orm::DatabaseTransaction), so `&*tx` goes wherever a
/// `ConnectionTrait` does. Its `begin` and `transaction` make savepoints.
pub type Tx = TxOf<Transaction>;

/// A store on the pool of `db`. Call [`migrate`](SqlStore::migrate) on it before its first use.
///
/// This fails for a mock or a proxy, and for a database whose feature is off in this crate.
pub fn store(db: DatabaseConnection) -> Result<SqlStore, DbErr> {
    match db.inner {
        #[cfg(feature = "mysql")]
        DatabaseConnectionType::SqlxMySqlPoolConnection(_) => {
            let sqlx = idem_runtime::MySqlStore::driver(db.get_mysql_connection_pool().clone());
            Ok(SqlStore::new(SeaOrm { sqlx, db }))
        }
        #[cfg(feature = "postgres")]
        DatabaseConnectionType::SqlxPostgresPoolConnection(_) => {
            let pool = db.get_postgres_connection_pool().clone();
            Ok(SqlStore::new(SeaOrm { sqlx: idem_runtime::PostgresStore::driver(pool), db }))
        }
        #[cfg(feature = "sqlite")]
        DatabaseConnectionType::SqlxSqlitePoolConnection(_) => {
            let sqlx = idem_runtime::SqliteStore::driver(db.get_sqlite_connection_pool().clone());
            Ok(SqlStore::new(SeaOrm { sqlx, db }))
        }
        other => Err(DbErr::Custom(format!(
            "idem-sea-orm cannot use a {other:?}: it needs a real connection, and its own feature \
             `postgres`, `mysql` or `sqlite`"
        ))),
    }
}

/// SeaORM lends no connection outside a transaction, so the sqlx pool beneath it opens those.
struct SeaOrm<D> {
    db: DatabaseConnection,
    sqlx: D,
}

impl<D: Driver> Driver for SeaOrm<D> {
    type Connection = D::Connection;
    type Transaction = Transaction;

    fn dialect(&self) -> Dialect {
        self.sqlx.dialect()
    }

    fn max_connections(&self) -> usize {
        self.sqlx.max_connections()
    }

    fn acquire_timeout(&self) -> Option<Duration> {
        self.sqlx.acquire_timeout()
    }

    async fn connect(&self) -> Result<D::Connection, SqlError> {
        self.sqlx.connect().await
    }

    async fn begin(&self, begin: &Begin) -> Result<Transaction, SqlError> {
        Transaction::begin(&self.db, begin).await
    }

    async fn commit(transaction: &mut Transaction, script: &str) -> Result<(), SqlError> {
        transaction.end(&format!("{script}COMMIT")).await
    }

    async fn rollback(transaction: &mut Transaction) -> Result<(), SqlError> {
        transaction.end("ROLLBACK").await
    }

    fn is_closed(&self) -> bool {
        self.sqlx.is_closed()
    }
}
