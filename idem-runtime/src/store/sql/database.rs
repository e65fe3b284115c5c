//! Joins a driver's pool to a dialect's SQL.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    dialect::{Put, Sql},
    driver::{Driver, Row, Statement},
    index::IndexSql,
    pool::{PATIENCE, Pool},
    transaction::{self, Terms},
};
use crate::{
    identity::RecordId,
    store::{Begun, Entry, Source, StoreError, Write},
};

/// After a silence this long, upkeep takes its link for dead.
const DEAD: Duration = Duration::from_secs(30);

pub(super) type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(super) struct Database<D, L> {
    pub(super) pool: Pool<D>,
    pub(super) sql: Arc<L>,
    pub(super) probed: OnceCell<()>,
}

/// A [`Database`] of any driver and dialect.
pub(super) trait AnyDatabase: Send + Sync {
    fn write(&self, put: Put) -> Reply<'_, Write>;
    fn read(&self, id: RecordId, source: Source) -> Reply<'_, Option<Entry>>;
    fn remove(&self, id: RecordId, prefix: Bytes) -> Reply<'_, bool>;
    fn select(&self, statement: Statement) -> Reply<'_, Vec<Row>>;
    fn index_sql(&self) -> &'static IndexSql;
    fn begin(self: Arc<Self>, terms: Terms) -> Reply<'static, Begun>;
    fn sweep(&self, limit: u32) -> Reply<'_, u64>;
    fn migrate(&self) -> Reply<'_, ()>;
    fn is_closed(&self) -> bool;
}

impl<D: Driver, L: Sql> Database<D, L> {
    pub(super) fn new(driver: D) -> Self {
        Self { pool: Pool::new(driver, L::classify), sql: Arc::default(), probed: OnceCell::new() }
    }

    /// Waits for something from the pool. If the pool is busy, a spare connection looks for a
    /// record under `id` meanwhile, so that replays go on whatever the app does with its pool.
    pub(super) async fn or_record<T>(
        &self,
        from_pool: impl Future<Output = Result<T, StoreError>>,
        id: RecordId,
        replaces: Option<&[u8]>,
    ) -> Result<Either<T, Entry>, StoreError> {
        let look = async {
            sleep(PATIENCE).await;
            let (mut spare, _turn) = self.pool.spare(false).await.ok()?;
            let sql = Arc::clone(&self.sql);
            let read = async move { sql.read(&mut spare, id, Source::Primary).await };
            let found = self.pool.background.finish(read).await.ok()??;
            replaces.is_none_or(|prefix| !found.record.starts_with(prefix)).then_some(found)
        };
        let started = tokio::time::Instant::now();
        let mut look = pin!(look.fuse());
        let error = tokio::select! {
            biased;
            result = from_pool => match result {
                Ok(wanted) => return Ok(Either::Left(wanted)),
                Err(error) => error,
            },
            Some(found) = &mut look => return Ok(Either::Right(found)),
        };
        // A call that has stepped out of the pool's line gives the look a moment more.
        if started.elapsed() >= PATIENCE
            && !futures_util::future::FusedFuture::is_terminated(&*look)
            && let Ok(Some(found)) = timeout(PATIENCE * 2, look).await
        {
            return Ok(Either::Right(found));
        }
        Err(error)
    }
}

impl<D: Driver, L: Sql> AnyDatabase for Database<D, L> {
    fn write(&self, put: Put) -> Reply<'_, Write> {
        Box::pin(async move {
            let (mut connection, _turn) = match &put.replaces {
                Some(_) => self.pool.checkout_urgently(put.is_renewal()).await?,
                None => match self.or_record(self.pool.checkout(), put.id, None).await? {
                    Either::Left(connection) => (connection, None),
                    Either::Right(found) => return Ok(Write::Blocked(found.record)),
                },
            };
            let sql = Arc::clone(&self.sql);
            self.pool.background.finish(async move { sql.write(&mut connection, put).await }).await
        })
    }

    fn read(&self, id: RecordId, source: Source) -> Reply<'_, Option<Entry>> {
        Box::pin(async move {
            let mut connection = match self.or_record(self.pool.checkout(), id, None).await? {
                Either::Left(connection) => connection,
                Either::Right(found) => return Ok(Some(found)),
            };
            let sql = Arc::clone(&self.sql);
            self.pool
                .background
                .finish(async move { sql.read(&mut connection, id, source).await })
                .await
        })
    }

    fn remove(&self, id: RecordId, prefix: Bytes) -> Reply<'_, bool> {
        Box::pin(async move {
            let (mut connection, sql) = (self.pool.checkout().await?, Arc::clone(&self.sql));
            let remove = async move { sql.remove(&mut connection, id, prefix).await };
            self.pool.background.finish(remove).await
        })
    }

    fn select(&self, statement: Statement) -> Reply<'_, Vec<Row>> {
        Box::pin(async move {
            let mut connection = self.pool.checkout().await?;
            self.pool.background.finish(async move { connection.fetch(statement).await }).await
        })
    }

    fn index_sql(&self) -> &'static IndexSql {
        L::INDEX
    }

    fn begin(self: Arc<Self>, terms: Terms) -> Reply<'static, Begun> {
        Box::pin(transaction::begin(self, terms))
    }

    fn sweep(&self, limit: u32) -> Reply<'_, u64> {
        Box::pin(async move {
            let mut connection = self.pool.checkout_patiently().await?;
            let silent = |_| StoreError::Interrupted(format!("timed out after {DEAD:?}").into());
            timeout(DEAD, self.sql.sweep(&mut connection, limit)).await.map_err(silent)?
        })
    }

    fn migrate(&self) -> Reply<'_, ()> {
        Box::pin(async { self.sql.migrate(&mut self.pool.checkout_patiently().await?).await })
    }

    fn is_closed(&self) -> bool {
        self.pool.driver.is_closed()
    }
}
