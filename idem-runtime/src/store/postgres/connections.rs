//! Shares the app's pool without losing a lease to it, or collapsing under a flood of retries.

use std::{sync::OnceLock, time::Duration};

use futures_util::{FutureExt, future::FusedFuture};
use sqlx::{
    PgPool, Postgres, Transaction,
    pool::PoolConnection,
    postgres::{PgArguments, PgRow},
    query::Query,
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::errors;
use crate::store::StoreError;

/// How long a call waits in line before it steps out, or turns to the spare connection.
const PATIENCE: Duration = Duration::from_millis(100);
/// How long an `acquire` that is no longer needed may go on.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Connections {
    pub(super) pool: PgPool,
    /// Keeps the pool's own queue short. In a long one, each call would reach the front just as
    /// its time ran out, and take a half-used connection down with it, so that none got through.
    places: Semaphore,
    /// One more connection, opened only if an owner cannot get one from the pool.
    spare: OnceLock<PgPool>,
}

impl Connections {
    pub(super) fn new(pool: PgPool) -> Self {
        let places = Semaphore::new(pool.options().get_max_connections() as usize);
        Self { pool, places, spare: OnceLock::new() }
    }

    async fn place(&self) -> Result<SemaphorePermit<'_>, StoreError> {
        let place = timeout(PATIENCE, self.places.acquire()).await.ok().and_then(Result::ok);
        place.ok_or_else(|| StoreError::Unreachable("the pool has no connection free".into()))
    }

    pub(super) async fn acquire(&self) -> Result<Checkout, StoreError> {
        let _place = self.place().await?;
        Checkout::new(self.pool.acquire().await)
    }

    pub(super) async fn begin(
        &self,
        sql: impl sqlx::SqlSafeStr,
    ) -> Result<Transaction<'static, Postgres>, StoreError> {
        let _place = self.place().await?;
        self.pool.begin_with(sql).await.map_err(errors::classify)
    }

    /// For a key's owner, whose handler could run twice if its renewal were held up.
    pub(super) async fn acquire_urgently(&self) -> Result<Checkout, StoreError> {
        let mut from_pool = Box::pin(self.pool.acquire().fuse());
        if let Ok(connection) = timeout(PATIENCE, &mut from_pool).await {
            return Checkout::new(connection);
        }
        let mut from_spare = Box::pin(self.spare().acquire().fuse());
        let (connection, loser) = tokio::select! {
            biased;
            connection = &mut from_pool => (connection, from_spare),
            Ok(connection) = &mut from_spare => (Ok(connection), from_pool),
        };
        // sqlx closes a connection that it was opening or testing when `acquire` is dropped.
        if !loser.is_terminated() {
            tokio::spawn(timeout(GRACE, loser).map(drop));
        }
        Checkout::new(connection)
    }

    fn spare(&self) -> &PgPool {
        let login = (*self.pool.connect_options()).clone();
        let options = self.pool.options().clone().min_connections(0).max_connections(1);
        let spare = self.spare.get_or_init(|| options.connect_lazy_with(login.clone()));
        // The app may have rotated its password since.
        spare.set_connect_options(login);
        spare
    }
}

/// Closes a connection that went silent or leads to a demoted primary. The pool would wait on the
/// first for as long as TCP does, and would hand out the second again.
pub(super) struct Checkout {
    connection: PoolConnection<Postgres>,
    sound: bool,
}

impl Checkout {
    fn new(connection: sqlx::Result<PoolConnection<Postgres>>) -> Result<Self, StoreError> {
        Ok(Self { connection: connection.map_err(errors::unreachable)?, sound: false })
    }

    /// Runs one statement, and gives the connection back.
    pub(super) async fn fetch(
        mut self,
        statement: Query<'_, Postgres, PgArguments>,
    ) -> Result<Option<PgRow>, StoreError> {
        let fetched = statement.fetch_optional(&mut *self.connection).await;
        self.sound = !fetched.as_ref().is_err_and(errors::is_from_replica);
        fetched.map_err(errors::classify)
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if !self.sound {
            self.connection.close_on_drop();
        }
    }
}
