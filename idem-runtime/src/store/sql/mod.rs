//! Stores in SQL databases, on any driver.
//!
//! Idem owns the SQL of each [`Dialect`]. An adapter implements [`Driver`] for its pool, and gives
//! that to [`SqlStore`]. All drivers on one database share its schema, and so its keys.

mod checkout;
mod closing;
mod database;
mod dialect;
pub(crate) mod driver;
mod index;
mod mysql;
mod pool;
mod postgres;
mod queue;
mod sqlite;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) mod sqlx;
mod transaction;
mod unattended;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

pub use self::closing::{close_if_cancelled, close_now};
pub use self::driver::{Argument, Begin, Dialect, Driver, Row, Session, SqlError, Statement};
pub use self::postgres::settings::PostgresSettings;
use self::{
    checkout::Busy,
    database::{AnyDatabase, Database},
    driver::Isolation,
    postgres::batch::{AnyBatches, Batches},
    transaction::Terms,
};
use super::{Begun, Entry, Hold, Index, Put, Source, Store, StoreError, TransactionalStore, Write};
use crate::{background::Singleton, identity::RecordId};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const SWEEP_BATCH: u32 = 1000;
const CHECKS_WHILE_BUSY: usize = 16;

/// A store in the table `idempotency_records`, through any [`Driver`]. Clones share the pool.
///
/// From its first use, it [sweeps](Self::sweep) once a minute.
#[derive(Clone)]
pub struct SqlStore {
    database: Arc<dyn AnyDatabase>,
    /// For a database that can put several writes into one statement.
    batches: Option<Arc<dyn AnyBatches>>,
    sweeper: Arc<Singleton>,
    isolation: Option<Isolation>,
    transaction_places: Arc<Semaphore>,
}

impl SqlStore {
    /// A store on `driver`'s pool. It connects only when it is used.
    pub fn new(driver: impl Driver) -> Self {
        let pool_size = driver.max_connections();
        let mut batches: Option<Arc<dyn AnyBatches>> = None;
        let database: Arc<dyn AnyDatabase> = match driver.dialect() {
            Dialect::Postgres => {
                let database = Arc::new(Database::new(driver));
                batches = Some(Arc::new(Batches::new(Arc::clone(&database))));
                database
            }
            Dialect::MySql => Arc::new(Database::<_, mysql::MySql>::new(driver)),
            Dialect::Sqlite => Arc::new(sqlite::OneWriter::new(driver)),
        };
        let store = Self {
            database,
            batches,
            sweeper: Arc::new(Singleton::new("sweeper")),
            isolation: None,
            transaction_places: Arc::new(Semaphore::new(0)),
        };
        store.max_transactions(if pool_size > 2 { pool_size - 1 } else { pool_size })
    }

    /// Sets the isolation level of handlers' transactions. The default is the database's own.
    #[must_use]
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.isolation = Some(level);
        self
    }

    /// Caps the connections that handlers' transactions hold at once, at one or more. A request
    /// that gets no turn within `store_timeout` is refused with 503, and replays go on.
    ///
    /// By default one connection is left over, in a pool of three or more. Handlers that hold a
    /// transaction and also query the pool would otherwise all wait for each other.
    #[must_use]
    pub fn max_transactions(mut self, count: usize) -> Self {
        self.transaction_places = Arc::new(Semaphore::new(count.clamp(1, Semaphore::MAX_PERMITS)));
        self
    }

    /// Creates the tables and indexes that are missing.
    ///
    /// Any number of instances may call it at once. It does not use the app's migration history,
    /// and needs no right to create anything once the schema is there.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        self.database.migrate().await
    }

    /// Deletes expired rows, a thousand at a time, and returns how many.
    ///
    /// The store calls this by itself. It only frees space: an expired row already counts as absent.
    pub async fn sweep(&self) -> Result<u64, StoreError> {
        sweep(&*self.database).await
    }

    /// Uses every right that the store needs, so that a standby or a role without them is found
    /// at start-up.
    pub async fn check(&self) -> Result<(), StoreError> {
        let id = RecordId::from_bytes(rand::random());
        let record = Arc::default();
        // Another of SQLite's writers may keep its lock for long, which must not stop a start.
        for _ in 0..CHECKS_WHILE_BUSY {
            match self.write(Put::new(id, &record, Duration::from_secs(10))).await {
                Err(error) if Busy::caused(&error) => continue,
                written => written?,
            };
            return match self.remove(id, &[]).await {
                Err(error) if !Busy::caused(&error) => Err(error),
                _ => Ok(()),
            };
        }
        Ok(())
    }

    fn start_sweeping(&self) {
        self.sweeper.ensure(|| {
            let database = Arc::downgrade(&self.database);
            async move {
                loop {
                    tokio::time::sleep(SWEEP_INTERVAL).await;
                    let open = database.upgrade().filter(|database| !database.is_closed());
                    let Some(database) = open else { return };
                    if let Err(error) = sweep(&*database).await {
                        tracing::warn!(%error, "could not sweep expired idempotency records");
                    }
                }
            }
        });
    }
}

async fn sweep(database: &dyn AnyDatabase) -> Result<u64, StoreError> {
    let mut swept = 0;
    loop {
        let deleted = database.sweep(SWEEP_BATCH).await?;
        swept += deleted;
        if deleted < SWEEP_BATCH.into() {
            return Ok(swept);
        }
    }
}

impl Store for SqlStore {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.start_sweeping();
        let put = dialect::Put::from(put);
        if let Some(batches) = &self.batches
            && let Some(outcome) = batches.write(&put).await
        {
            return outcome;
        }
        self.database.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.database.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.database.remove(id, Bytes::copy_from_slice(prefix)).await
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Some(self)
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }
}

impl TransactionalStore for SqlStore {
    fn begin(
        &self,
        hold: Option<Hold>,
        lease: Duration,
    ) -> BoxFuture<'_, Result<Begun, StoreError>> {
        self.start_sweeping();
        let places = Arc::clone(&self.transaction_places);
        let terms = Terms { hold, lease, isolation: self.isolation, places, held: None };
        Arc::clone(&self.database).begin(terms)
    }
}

impl fmt::Debug for SqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore").field("isolation", &self.isolation).finish_non_exhaustive()
    }
}
