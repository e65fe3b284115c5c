//! Idem on the app's sqlx 0.8 pool of PostgreSQL connections.
//!
//! Give [`store`] to `Idempotency::new`, and take a [`Tx`] in a handler that has `#[idempotent]`.
//! For sqlx 0.9, use the `postgres` feature of idem-runtime instead.

mod session;
mod transaction;

use std::time::Duration;

use idem_runtime::{
    TxOf,
    store::sql::{Begin, Dialect, Driver, SqlError, SqlStore},
};
use sqlx08::{Connection, PgConnection, PgPool};

use crate::session::sql_error;
pub use crate::{session::Held, transaction::Guarded};

/// The app's own timeout is for its queue, and may be shorter than a login takes.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A pool retries some failed logins in silence. After this long, a plain login finds the cause.
const DIAGNOSE_AFTER: Duration = Duration::from_millis(100);

/// An extractor for the transaction that holds the request's key. What the handler writes through
/// it commits exactly once, together with the stored response.
///
/// It derefs to a [`PgConnection`], and `tx.as_transaction()` lends it to a function that takes a
/// `&mut sqlx::Transaction`.
pub type Tx = TxOf<Held<Guarded>>;

/// A store on `pool`. Call [`migrate`](SqlStore::migrate) on it before its first use.
pub fn store(pool: PgPool) -> SqlStore {
    SqlStore::new(Sqlx(pool))
}

struct Sqlx(PgPool);

impl Driver for Sqlx {
    type Connection = Held<Box<PgConnection>>;
    type Transaction = Held<Guarded>;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn max_connections(&self) -> usize {
        self.0.options().get_max_connections() as usize
    }

    fn acquire_timeout(&self) -> Option<Duration> {
        Some(self.0.options().get_acquire_timeout())
    }

    /// Only a pool runs the app's `after_connect` hook, so the connection comes from a pool of one.
    async fn connect(&self) -> Result<Self::Connection, SqlError> {
        let login = self.0.connect_options();
        let options = self.0.options().clone().min_connections(0).max_connections(1);
        let options = options.idle_timeout(None).max_lifetime(None).acquire_timeout(LOGIN_TIMEOUT);
        let pool = options.connect_lazy_with((*login).clone());
        let diagnose = async {
            tokio::time::sleep(DIAGNOSE_AFTER).await;
            PgConnection::connect_with(&login).await?.close().await
        };
        tokio::select! {
            biased;
            opened = pool.acquire() => Ok(Held(Box::new(opened.map_err(sql_error)?.detach()))),
            Err(error) = diagnose => Err(sql_error(error)),
        }
    }

    async fn begin(&self, begin: &Begin) -> Result<Self::Transaction, SqlError> {
        Held::begin(self.0.acquire().await.map_err(sql_error)?, begin).await
    }

    async fn commit(transaction: &mut Self::Transaction, script: &str) -> Result<(), SqlError> {
        transaction.end(&format!("{script}{}", transaction::COMMIT)).await
    }

    async fn rollback(transaction: &mut Self::Transaction) -> Result<(), SqlError> {
        transaction.end(transaction::ROLLBACK).await
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}
