//! Idem on the app's [deadpool](deadpool_postgres) of tokio-postgres.
//!
//! Give [`store`] to `Idempotency::new`, and take a [`Tx`] in a handler that has `#[idempotent]`.

mod session;

use std::time::Duration;

use deadpool::managed::{Manager, TimeoutType};
use deadpool_postgres::{Pool, PoolError};
use idem_runtime::{
    TxOf,
    store::sql::{Begin, Dialect, Driver, Session, SqlError, SqlStore},
};

pub use crate::session::Transaction;
use crate::session::{Connection, sql_error};

/// An extractor for the transaction that holds the request's key. What the handler writes through
/// it commits exactly once, together with the stored response.
///
/// It derefs to a shared [`Client`](deadpool_postgres::Client). `Client::transaction` is out of
/// reach, because its commit would end this transaction too. To undo a part of the writes, send
/// `SAVEPOINT` as SQL.
pub type Tx = TxOf<Transaction>;

/// A store on `pool`. Call [`migrate`](SqlStore::migrate) on it before its first use.
pub fn store(pool: Pool) -> SqlStore {
    SqlStore::new(Deadpool(pool))
}

struct Deadpool(Pool);

impl Driver for Deadpool {
    type Connection = Connection;
    type Transaction = Transaction;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn max_connections(&self) -> usize {
        self.0.status().max_size
    }

    fn acquire_timeout(&self) -> Option<Duration> {
        self.0.timeouts().wait
    }

    async fn connect(&self) -> Result<Connection, SqlError> {
        self.0.manager().create().await.map(Connection).map_err(sql_error)
    }

    fn connect_runs_hooks(&self) -> bool {
        false
    }

    async fn begin(&self, begin: &Begin) -> Result<Transaction, SqlError> {
        let mut transaction = Transaction::new(self.0.get().await.map_err(pool_error)?);
        transaction.run_script(&begin.script()).await.map(|()| transaction)
    }

    async fn commit(transaction: &mut Transaction, script: &str) -> Result<(), SqlError> {
        transaction.end(&format!("{script}COMMIT")).await
    }

    async fn rollback(transaction: &mut Transaction) -> Result<(), SqlError> {
        transaction.end("ROLLBACK").await
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

fn pool_error(error: PoolError) -> SqlError {
    match error {
        PoolError::Backend(error) => sql_error(error),
        PoolError::Timeout(TimeoutType::Wait) => SqlError::pool(error),
        PoolError::Timeout(_) | PoolError::Closed => SqlError::link(error),
        _ => SqlError::other(error),
    }
}
