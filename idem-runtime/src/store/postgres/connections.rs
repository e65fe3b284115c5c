//! Shares the app's pool without losing a lease to it, or collapsing under a flood of retries.

use std::{sync::OnceLock, time::Duration};

use sqlx::{
    AssertSqlSafe, PgPool, Postgres, Transaction,
    pool::PoolConnection,
    postgres::{PgArguments, PgRow},
    query::Query,
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{sleep, timeout},
};

use super::{errors, linger::Lingerers};
use crate::store::StoreError;

/// How long a call waits in line before it steps out, or turns to the spare connection.
const PATIENCE: Duration = Duration::from_millis(100);

type Statement = Query<'static, Postgres, PgArguments>;

pub(super) struct Connections {
    pub(super) pool: PgPool,
    /// Keeps the pool's own queue short. In a long one, each call would reach the front just as
    /// its time ran out, and take a half-used connection down with it, so that none got through.
    places: Semaphore,
    lingerers: Lingerers,
    /// One more connection, opened only if an owner cannot get one from the pool.
    spare: OnceLock<PgPool>,
}

impl Connections {
    pub(super) fn new(pool: PgPool) -> Self {
        let size = pool.options().get_max_connections() as usize;
        let (places, lingerers) = (Semaphore::new(size), Lingerers::for_pool_of(size));
        Self { pool, places, lingerers, spare: OnceLock::new() }
    }

    async fn place(&self) -> Result<SemaphorePermit<'_>, StoreError> {
        let place = timeout(PATIENCE, self.places.acquire()).await.ok().and_then(Result::ok);
        place.ok_or_else(|| StoreError::Unreachable("the pool has no connection free".into()))
    }

    /// Runs one statement.
    pub(super) async fn fetch(&self, statement: Statement) -> Result<Option<PgRow>, StoreError> {
        let place = self.place().await?;
        let connection = Checkout::new(self.lingerers.admit(self.pool.acquire()).await)?;
        drop(place);
        self.lingerers.admit(connection.fetch(statement)).await
    }

    /// For a key's owner, whose handler could run twice if its renewal were held up.
    pub(super) async fn fetch_urgently(
        &self,
        statement: Statement,
    ) -> Result<Option<PgRow>, StoreError> {
        let from_spare = async {
            sleep(PATIENCE).await;
            self.lingerers.admit(self.spare().acquire()).await
        };
        let connection = Checkout::new(tokio::select! {
            biased;
            connection = self.lingerers.admit(self.pool.acquire()) => connection,
            Ok(connection) = from_spare => Ok(connection),
        })?;
        self.lingerers.admit(connection.fetch(statement)).await
    }

    pub(super) async fn begin(
        &self,
        sql: AssertSqlSafe<String>,
    ) -> Result<Transaction<'static, Postgres>, StoreError> {
        let _place = self.place().await?;
        let pool = self.pool.clone();
        let begin = async move { pool.begin_with(sql).await };
        self.lingerers.admit(begin).await.map_err(errors::classify)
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
struct Checkout {
    connection: PoolConnection<Postgres>,
    sound: bool,
}

impl Checkout {
    fn new(connection: sqlx::Result<PoolConnection<Postgres>>) -> Result<Self, StoreError> {
        Ok(Self { connection: connection.map_err(errors::unreachable)?, sound: false })
    }

    async fn fetch(mut self, statement: Statement) -> Result<Option<PgRow>, StoreError> {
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
