//! Stores in SQL databases, on any driver.
//!
//! Idem owns the SQL of each [`Dialect`]. An adapter implements [`Driver`] for its pool, and gives
//! that to [`SqlStore`]. All drivers on one database share its schema, and so its keys.

mod abandoned;
mod batch;
mod checkout;
mod closing;
mod database;
mod dialect;
pub(crate) mod driver;
mod error;
mod index;
mod locked_rows;
mod mysql;
mod operations;
mod pool;
mod postgres;
mod queue;
mod sqlite;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) mod sqlx;
mod transaction;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub use self::{
    closing::{close_if_cancelled, close_now},
    driver::{Argument, Begin, Dialect, Driver, Row, Session, Statement},
    error::SqlError,
};
use self::{
    database::{AnyDatabase, Database, Table},
    dialect::SweepCursor,
    driver::Isolation,
    mysql::MySql,
    postgres::Postgres,
    sqlite::Sqlite,
    transaction::BeginOptions,
};
use super::{
    Admission, Begun, Entry, Hold, Index, Operations, Put, Source, Store, StoreError,
    TransactionalStore, Write, admission::DEFAULT_PATIENCE,
};
use crate::{background::Singleton, identity::RecordId};

const DEFAULT_CONNECTIONS: usize = 4;
/// How many calls the store answers promptly at once, for each of its connections.
const CALLS_PER_CONNECTION: usize = 16;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const SWEEP_BATCH: u32 = 1000;
/// How many times upkeep asks for a lock that another writer holds.
const TRIES_WHILE_BUSY: usize = 5;

/// A store in tables whose names start with `idempotency_`, through any [`Driver`]. Clones share everything.
///
/// The app's pool serves only handlers' transactions. For all else the store opens a few
/// [connections of its own](Self::own_connections). From its first use, it [sweeps](Self::sweep)
/// once a minute.
#[derive(Clone)]
pub struct SqlStore {
    database: Arc<dyn AnyDatabase>,
    sweeper: Arc<Singleton>,
    isolation: Option<Isolation>,
    limits: Limits,
    admission: Admission,
}

#[derive(Clone, Copy, Debug)]
struct Limits {
    dialect: Dialect,
    connections: usize,
    transactions: usize,
    patience: Duration,
}

impl Limits {
    fn admission(self) -> Admission {
        let calls = (self.connections - 1) * CALLS_PER_CONNECTION;
        let admission = Admission::new(calls, self.transactions, self.patience);
        if self.dialect == Dialect::Postgres { admission.with_head_start() } else { admission }
    }
}

impl SqlStore {
    /// A store on `driver`'s database. It connects only when it is used.
    pub fn new<D: Driver>(driver: D) -> Self {
        let (dialect, connections) = (driver.dialect(), DEFAULT_CONNECTIONS);
        let transactions = match (dialect, driver.max_connections()) {
            (Dialect::Sqlite, _) => 1,
            (_, size @ ..=2) => size,
            (_, size) => size - 1,
        };
        let patience = driver.acquire_timeout().unwrap_or(DEFAULT_PATIENCE);
        let driver = Arc::new(driver);
        let database: Arc<dyn AnyDatabase> = match dialect {
            Dialect::Postgres => Database::<D, Postgres>::new(driver, Arc::default(), connections),
            Dialect::MySql => Database::<D, MySql>::new(driver, Arc::default(), connections),
            Dialect::Sqlite => Database::<D, Sqlite>::new(driver, Arc::default(), connections),
        };
        let limits = Limits { dialect, connections, transactions, patience };
        let (admission, sweeper) = (limits.admission(), Singleton::new("sweeper"));
        Self { database, sweeper: Arc::new(sweeper), isolation: None, limits, admission }
    }

    /// Sets the isolation level of handlers' transactions. The default is the database's own.
    #[must_use]
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.isolation = Some(level);
        self
    }

    /// Caps the connections that handlers' transactions hold at once, at one or more. Further
    /// requests wait for as long as the app's pool would let them, and replays go on.
    ///
    /// By default one connection is left over, in a pool of three or more. Handlers that hold a
    /// transaction and also query the pool would otherwise all wait for each other.
    #[must_use]
    pub fn max_transactions(mut self, count: usize) -> Self {
        self.limits.transactions = count;
        self.admission = self.limits.admission();
        self
    }

    /// Sets how many connections the store may open beside the app's pool, from 2 to 1,000. The
    /// default is four. One of them is reserved for renewing leases.
    #[must_use]
    pub fn own_connections(mut self, count: usize) -> Self {
        self.limits.connections = count.clamp(2, 1000);
        self.database = self.database.with_connections(self.limits.connections);
        self.sweeper = Arc::new(Singleton::new("sweeper"));
        self.admission = self.limits.admission();
        self
    }

    /// Creates the tables and indexes that are missing.
    ///
    /// Any number of instances may call it at once. It does not use the app's migration history,
    /// and needs no right to create anything once the schema is there.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        self.database.clone().inspect().await?;
        self.database.clone().migrate().await
    }

    /// Deletes expired records, and operations whose history has run out, a thousand at a time. It
    /// returns how many.
    ///
    /// The store calls this by itself. An expired record counts as absent even before.
    pub async fn sweep(&self) -> Result<u64, StoreError> {
        sweep(&self.database).await
    }

    /// Uses every right that the store needs, so that a standby, a role without them or an unfit
    /// pooler is found at start-up.
    pub async fn check(&self) -> Result<(), StoreError> {
        self.database.clone().inspect().await?;
        let (id, record) = (RecordId::from_bytes(rand::random()), Arc::default());
        let use_rights = || async {
            self.write(Put::new(id, &record, Duration::from_secs(10))).await?;
            self.remove(id, &[]).await?;
            self.database.clone().sweep(Table::Records, SweepCursor::default(), 1).await?;
            self.database.clone().check_transactions().await?;
            match self.database.clone().has_operations().await? {
                true => self.database.clone().check_operations().await,
                false => Ok(()),
            }
        };
        match while_busy(use_rights).await {
            // Another of SQLite's writers may keep its lock for long, which must not stop a start.
            Ok(()) | Err(StoreError::Busy(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn start_sweeping(&self) {
        self.sweeper.ensure(|| {
            let database = Arc::downgrade(&self.database);
            async move {
                loop {
                    tokio::time::sleep(SWEEP_INTERVAL).await;
                    let open = database.upgrade().filter(|database| !database.is_closed());
                    let Some(database) = open else { return };
                    if let Err(error) = sweep(&database).await {
                        tracing::warn!(%error, "could not sweep expired idempotency records");
                    }
                }
            }
        });
    }
}

async fn while_busy<T, F: Future<Output = Result<T, StoreError>>>(
    call: impl Fn() -> F,
) -> Result<T, StoreError> {
    for _ in 1..TRIES_WHILE_BUSY {
        match call().await {
            Err(StoreError::Busy(_)) => {}
            result => return result,
        }
    }
    call().await
}

async fn sweep(database: &Arc<dyn AnyDatabase>) -> Result<u64, StoreError> {
    let records = sweep_table(database, Table::Records).await?;
    match database.clone().has_operations().await? {
        true => Ok(records + sweep_table(database, Table::Operations).await?),
        false => Ok(records),
    }
}

async fn sweep_table(database: &Arc<dyn AnyDatabase>, table: Table) -> Result<u64, StoreError> {
    let (mut swept, mut cursor) = (0, SweepCursor::default());
    loop {
        let deleted;
        (deleted, cursor) =
            while_busy(|| database.clone().sweep(table, cursor.clone(), SWEEP_BATCH)).await?;
        swept += deleted;
        if deleted < SWEEP_BATCH.into() {
            return Ok(swept);
        }
    }
}

impl Store for SqlStore {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.start_sweeping();
        self.database.clone().write(put.into()).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.database.clone().read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.database.clone().remove(id, Bytes::copy_from_slice(prefix)).await
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        Some(&self.admission)
    }

    fn operations(&self) -> Option<&dyn Operations> {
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
        self.database.clone().begin(BeginOptions { hold, lease, isolation: self.isolation })
    }

    fn is_held(&self, id: RecordId) -> BoxFuture<'_, Result<bool, StoreError>> {
        self.database.clone().is_held(id)
    }
}

impl fmt::Debug for SqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore")
            .field("isolation", &self.isolation)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
