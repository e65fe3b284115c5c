//! Joins a driver to a dialect's SQL, and runs the store's calls on its own connections.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::{sync::OnceCell, time::timeout};

use super::{
    abandoned::AbandonedQueries,
    checkout::Checkout,
    dialect::{Put, Sql, SweepCursor},
    driver::{Driver, Row, Statement},
    index::IndexSql,
    locked_rows::LockedRows,
    operations::{AnyOperations, change::Change},
    pool::{Lane, Pool},
    queue::{Queue, Queueable},
    transaction::{self, BeginOptions},
};
use crate::{
    identity::RecordId,
    store::{Begun, Entry, Source, StoreError, Write, operations::Changed},
};

/// A sweep has no caller with a deadline. After a silence this long, it takes its link for dead.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) type Call<T> = BoxFuture<'static, Result<T, StoreError>>;

/// What a sweep deletes.
#[derive(Clone, Copy)]
pub(super) enum Table {
    Records,
    Operations,
}

pub(super) struct Database<D: Driver, L> {
    pub(super) driver: Arc<D>,
    pub(super) sql: Arc<L>,
    pool: Pool<D::Connection>,
    /// Writes of records that wait to share a commit.
    pub(super) queue: Arc<Queue<Put>>,
    /// The same for operations.
    pub(super) changes: Arc<Queue<Change>>,
    pub(super) locked_rows: LockedRows,
    pub(super) abandoned_calls: AbandonedQueries,
    pub(super) abandoned_transactions: AbandonedQueries,
    probed: OnceCell<()>,
    inspected: OnceCell<()>,
}

/// A [`Database`] of any driver and dialect.
pub(super) trait AnyDatabase: AnyOperations + Send + Sync {
    fn write(self: Arc<Self>, put: Put) -> Call<Write>;
    fn read(self: Arc<Self>, id: RecordId, source: Source) -> Call<Option<Entry>>;
    fn remove(self: Arc<Self>, id: RecordId, prefix: Bytes) -> Call<bool>;
    fn select(self: Arc<Self>, statement: Statement) -> Call<Vec<Row>>;
    fn begin(self: Arc<Self>, options: BeginOptions) -> Call<Begun>;
    fn is_held(self: Arc<Self>, id: RecordId) -> Call<bool>;
    fn sweep(
        self: Arc<Self>,
        table: Table,
        from: SweepCursor,
        limit: u32,
    ) -> Call<(u64, SweepCursor)>;
    fn migrate(self: Arc<Self>) -> Call<()>;
    /// Fails if the server, or something in front of it, cannot serve the store.
    fn inspect(self: Arc<Self>) -> Call<()>;
    fn check_transactions(self: Arc<Self>) -> Call<()>;
    /// The same database, with a new pool of so many connections.
    fn with_connections(&self, count: usize) -> Arc<dyn AnyDatabase>;
    fn index_sql(&self) -> &'static IndexSql;
    fn is_closed(&self) -> bool;
}

impl<D: Driver, L: Sql> Database<D, L> {
    pub(super) fn new(driver: Arc<D>, sql: Arc<L>, connections: usize) -> Arc<Self> {
        let shared = connections - 1;
        // A queue's batches leave a connection to the reads, where there is more than one.
        let workers = L::MAX_BATCHES.min(shared - 1).max(1);
        Arc::new(Self {
            pool: Pool::new(shared),
            queue: Queue::new(workers, L::MAX_WRITES),
            changes: Queue::new(workers, L::MAX_WRITES),
            locked_rows: LockedRows::default(),
            abandoned_calls: AbandonedQueries::for_pool_of(shared),
            abandoned_transactions: AbandonedQueries::for_pool_of(driver.max_connections()),
            probed: OnceCell::new(),
            inspected: OnceCell::new(),
            driver,
            sql,
        })
    }

    /// One of the store's own connections, which is opened if none is idle.
    pub(super) async fn checkout(&self, lane: Lane) -> Result<Checkout<D::Connection>, StoreError> {
        if self.is_closed() {
            return Err(StoreError::Unreachable("the app has closed its pool".into()));
        }
        let mut place = self.pool.place(lane).await;
        let (driver, sql) = (Arc::clone(&self.driver), Arc::clone(&self.sql));
        let connect = async move {
            let session = match place.reuse().await {
                Some(session) => session,
                None => sql.connect(&*driver).await.map_err(|it| it.in_connecting(L::classify))?,
            };
            Ok(Checkout::of_pool(session, place, L::classify))
        };
        self.abandoned_calls.finish(connect).await
    }

    /// Runs `call` on one of the store's own connections.
    pub(super) async fn run<T, F: Future<Output = Result<T, StoreError>> + Send + 'static>(
        &self,
        lane: Lane,
        call: impl FnOnce(Arc<L>, Checkout<D::Connection>) -> F,
    ) -> Result<T, StoreError> {
        let connection = self.checkout(lane).await?;
        self.abandoned_calls.finish(call(Arc::clone(&self.sql), connection)).await
    }

    /// Lets the dialect learn what the server supports, unless it has.
    pub(super) async fn probe(&self) -> Result<(), StoreError> {
        let probe = || async { self.sql.probe(&mut self.checkout(Lane::Shared).await?).await };
        self.probed.get_or_try_init(probe).await.copied()
    }

    /// Sends a write outside any batch.
    pub(super) async fn write_alone(&self, put: Put) -> Result<Write, StoreError> {
        let (id, lane) = (put.id, put.lane());
        let outcome =
            self.run(lane, |sql, mut on| async move { sql.write(&mut on, put).await }).await;
        self.locked_rows.note(id, &outcome);
        outcome
    }

    /// Sends a change outside any batch.
    pub(super) async fn change_alone(&self, change: Change) -> Result<Changed, StoreError> {
        let (key, lane) = (change.key(), change.lane());
        let outcome =
            self.run(lane, |sql, mut on| async move { sql.change(&mut on, change).await }).await;
        self.locked_rows.note(key, &outcome);
        outcome
    }
}

impl<D: Driver, L: Sql> AnyDatabase for Database<D, L> {
    fn write(self: Arc<Self>, put: Put) -> Call<Write> {
        Box::pin(L::submit(self, put))
    }

    fn read(self: Arc<Self>, id: RecordId, source: Source) -> Call<Option<Entry>> {
        let read = move |sql: Arc<L>, mut on| async move { sql.read(&mut on, id, source).await };
        Box::pin(async move { self.run(Lane::Shared, read).await })
    }

    fn remove(self: Arc<Self>, id: RecordId, prefix: Bytes) -> Call<bool> {
        Box::pin(async move {
            let locks = L::lock_for_statement(&self).await?;
            let remove = move |sql: Arc<L>, mut on| async move {
                let _locks = locks;
                sql.remove(&mut on, id, prefix).await
            };
            self.run(Lane::Shared, remove).await
        })
    }

    fn select(self: Arc<Self>, statement: Statement) -> Call<Vec<Row>> {
        Box::pin(async move {
            self.run(Lane::Shared, |_, mut on| async move { on.fetch(statement).await }).await
        })
    }

    fn begin(self: Arc<Self>, options: BeginOptions) -> Call<Begun> {
        Box::pin(transaction::begin(self, options))
    }

    fn is_held(self: Arc<Self>, id: RecordId) -> Call<bool> {
        let ask = move |sql: Arc<L>, mut on| async move { sql.is_held(&mut on, id).await };
        Box::pin(async move {
            self.probe().await?;
            self.run(Lane::Shared, ask).await
        })
    }

    fn sweep(
        self: Arc<Self>,
        table: Table,
        from: SweepCursor,
        limit: u32,
    ) -> Call<(u64, SweepCursor)> {
        let sweep = async move {
            let _locks = L::lock_for_statement(&self).await?;
            let connection = &mut self.checkout(Lane::Shared).await?;
            match table {
                Table::Records => self.sql.sweep(connection, from, limit).await,
                Table::Operations => self.sql.sweep_operations(connection, from, limit).await,
            }
        };
        let silent = |_| StoreError::Interrupted("the sweep timed out".into());
        Box::pin(async move { timeout(SWEEP_TIMEOUT, sweep).await.map_err(silent)? })
    }

    fn migrate(self: Arc<Self>) -> Call<()> {
        Box::pin(async move { self.sql.migrate(&mut self.checkout(Lane::Shared).await?).await })
    }

    fn inspect(self: Arc<Self>) -> Call<()> {
        Box::pin(async move { self.inspected.get_or_try_init(|| L::inspect(&self)).await.copied() })
    }

    fn check_transactions(self: Arc<Self>) -> Call<()> {
        Box::pin(async move { L::check_transactions(&self).await })
    }

    fn with_connections(&self, count: usize) -> Arc<dyn AnyDatabase> {
        Self::new(Arc::clone(&self.driver), Arc::clone(&self.sql), count)
    }

    fn index_sql(&self) -> &'static IndexSql {
        L::INDEX
    }

    /// Once the app has closed its pool, the store's own connections are closed too.
    fn is_closed(&self) -> bool {
        let is_closed = self.driver.is_closed();
        if is_closed {
            self.pool.close_idle();
        }
        is_closed
    }
}
