//! Idem on the app's diesel-async pool of PostgreSQL connections.
//!
//! Give [`store`] to `Idempotency::new`, and take a [`Tx`] in a handler that has `#[idempotent]`.
//! The pool is a deadpool, or with the feature `bb8` one of that crate.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod connection;
mod pool;
mod query;

use std::time::Duration;

use idem_runtime::{
    TxOf,
    store::sql::{Begin, Dialect, Driver, SqlError, SqlStore},
};

pub use crate::{connection::Connection, pool::Pool};

/// An extractor for the transaction that holds the request's key. What the handler writes through
/// it commits exactly once, together with the stored response.
///
/// It derefs to an [`AsyncPgConnection`](diesel_async::AsyncPgConnection), whose `transaction`
/// makes a savepoint. Diesel does not undo one that is cancelled, so after that nothing commits.
pub type Tx = TxOf<Connection>;

/// A store on `pool`. Call [`migrate`](SqlStore::migrate) on it before its first use.
pub fn store(pool: impl Into<Pool>) -> SqlStore {
    SqlStore::new(Diesel(pool.into()))
}

struct Diesel(Pool);

impl Driver for Diesel {
    type Connection = Connection;
    type Transaction = Connection;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn max_connections(&self) -> usize {
        self.0.max_size()
    }

    fn acquire_timeout(&self) -> Option<Duration> {
        self.0.acquire_timeout()
    }

    async fn connect(&self) -> Result<Connection, SqlError> {
        self.0.connect().await
    }

    fn connect_runs_hooks(&self) -> bool {
        self.0.connect_runs_hooks()
    }

    async fn begin(&self, begin: &Begin) -> Result<Connection, SqlError> {
        self.0.get().await?.begin(&begin.script()).await
    }

    async fn commit(transaction: &mut Connection, script: &str) -> Result<(), SqlError> {
        if transaction.depth() != Some(1) {
            let cause = "the handler left a nested transaction half done, as a cancelled one is";
            return Err(SqlError::other(cause));
        }
        transaction.end(&format!("{script}COMMIT")).await
    }

    async fn rollback(transaction: &mut Connection) -> Result<(), SqlError> {
        transaction.end("ROLLBACK").await
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}
