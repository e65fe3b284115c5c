//! Idem on the app's sqlx 0.8 pool of PostgreSQL connections.
//!
//! Give [`store`] to `Idempotency::new`, and take a [`Tx`] in a handler that has `#[idempotent]`.
//! For sqlx 0.9, use the `postgres` feature of idem-runtime instead.

mod session;
mod transaction;

use std::{sync::OnceLock, time::Duration};

use idem_runtime::{
    TxOf,
    store::sql::{Begin, Dialect, Driver, SqlError, SqlStore},
};
use sqlx08::{PgPool, Postgres, pool::PoolConnection};

use crate::session::pool_error;
pub use crate::{session::Held, transaction::Guarded};

/// sqlx 0.8 counts a transaction only once the server has answered. So if the app cancels a `begin`,
/// the connection goes back to the pool with a transaction open, in which a claim would stay unseen
/// by other instances. This ends it, and keeps what its later borrowers took for committed.
const END_LEAKED: &str = "BEGIN;COMMIT";

/// An extractor for the transaction that holds the request's key. What the handler writes through
/// it commits exactly once, together with the stored response.
///
/// It derefs to a [`PgConnection`](sqlx08::PgConnection), and `tx.as_transaction()` lends it to a function that takes a
/// `&mut sqlx::Transaction`.
pub type Tx = TxOf<Held<Guarded>>;

/// A store on `pool`. Call [`migrate`](SqlStore::migrate) on it before its first use.
pub fn store(pool: PgPool) -> SqlStore {
    SqlStore::new(Sqlx { pool, spares: OnceLock::new() })
}

struct Sqlx {
    pool: PgPool,
    spares: OnceLock<PgPool>,
}

impl Driver for Sqlx {
    type Connection = Held<PoolConnection<Postgres>>;
    type Transaction = Held<Guarded>;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn max_connections(&self) -> usize {
        self.pool.options().get_max_connections() as usize
    }

    async fn acquire(&self) -> Result<Self::Connection, SqlError> {
        Held(self.pool.acquire().await.map_err(pool_error)?).after(END_LEAKED).await
    }

    async fn acquire_spare(&self) -> Result<Self::Connection, SqlError> {
        let login = || (*self.pool.connect_options()).clone();
        let spares = self.spares.get_or_init(|| {
            let options = self.pool.options().clone().min_connections(0).max_connections(2);
            options.acquire_timeout(Duration::from_secs(30)).connect_lazy_with(login())
        });
        // The app may have rotated its password since.
        spares.set_connect_options(login());
        spares.acquire().await.map(Held).map_err(pool_error)
    }

    async fn begin(&self, begin: &Begin) -> Result<Self::Transaction, SqlError> {
        Held::begin(self.acquire().await?.0, begin).await
    }

    async fn commit(transaction: &mut Self::Transaction) -> Result<(), SqlError> {
        transaction.end(transaction::COMMIT).await
    }

    async fn rollback(transaction: &mut Self::Transaction) -> Result<(), SqlError> {
        transaction.end(transaction::ROLLBACK).await
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }
}
