//! Shares the app's pool without losing a lease to it, or collapsing under a flood of retries.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use sqlx::{
    AssertSqlSafe, PgPool, Postgres, Transaction,
    pool::PoolConnection,
    postgres::{PgArguments, PgRow},
    query::Query,
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{errors, linger::Lingerers};
use crate::store::StoreError;

/// How long a call waits in line before it steps out, or turns to the spare connection.
const PATIENCE: Duration = Duration::from_millis(100);
/// After a silence this long, a link is taken for dead.
const DEAD: Duration = Duration::from_secs(30);

type Statement = Query<'static, Postgres, PgArguments>;

pub(super) struct Connections {
    pub(super) pool: PgPool,
    /// Keeps the pool's own queue short. In a long one, each call would reach the front just as
    /// its time ran out, and take a half-used connection down with it, so that none got through.
    places: Semaphore,
    /// The last try at a connection broke off. Each try costs the server a process, so calls go one
    /// at a time until one succeeds.
    broken: AtomicBool,
    lingerers: Lingerers,
    /// One more connection, opened only if an owner cannot get one from the pool.
    spare: OnceLock<PgPool>,
}

impl Connections {
    pub(super) fn new(pool: PgPool) -> Self {
        let size = pool.options().get_max_connections() as usize;
        let (places, lingerers) = (Semaphore::new(size), Lingerers::for_pool_of(size));
        Self { pool, places, broken: false.into(), lingerers, spare: OnceLock::new() }
    }

    /// Runs a step that takes a connection from the pool, once it is this call's turn.
    async fn in_turn<T: Send + 'static>(
        &self,
        step: impl Future<Output = sqlx::Result<T>> + Send + 'static,
    ) -> Result<sqlx::Result<T>, StoreError> {
        let all = self.pool.options().get_max_connections();
        let places = self.places.acquire_many(if self.broken.load(Relaxed) { all } else { 1 });
        let Ok(Ok(_places)) = timeout(PATIENCE, places).await else {
            return Err(StoreError::Unreachable("the pool has no connection free".into()));
        };
        let result = self.lingerers.admit(step).await;
        self.broken.store(matches!(result, Err(sqlx::Error::Io(_))), Relaxed);
        Ok(result)
    }

    /// Runs one statement.
    pub(super) async fn fetch(&self, statement: Statement) -> Result<Option<PgRow>, StoreError> {
        let connection = Checkout::new(self.in_turn(self.pool.acquire()).await?)?;
        self.lingerers.admit(connection.fetch(statement)).await
    }

    /// For a key's owner, whose handler could run twice if its renewal were held up.
    pub(super) async fn fetch_urgently(
        &self,
        statement: Statement,
    ) -> Result<Option<PgRow>, StoreError> {
        let from_spare = || self.lingerers.admit(self.spare().acquire());
        let from_pool = async {
            match self.lingerers.admit(self.pool.acquire()).await {
                // The app's `acquire_timeout` may be shorter than our patience.
                Err(sqlx::Error::PoolTimedOut) => from_spare().await,
                connection => connection,
            }
        };
        let connection = Checkout::new(tokio::select! {
            biased;
            connection = from_pool => connection,
            Ok(connection) = sleep(PATIENCE).then(|()| from_spare()) => Ok(connection),
        })?;
        self.lingerers.admit(connection.fetch(statement)).await
    }

    /// For upkeep, which has no caller with a deadline and must not be crowded out.
    pub(super) async fn fetch_patiently(
        &self,
        statement: Statement,
    ) -> Result<Option<PgRow>, StoreError> {
        let fetch = Checkout::new(self.pool.acquire().await)?.fetch(statement);
        let silent = |_| StoreError::Interrupted(format!("timed out after {DEAD:?}").into());
        timeout(DEAD, fetch).await.map_err(silent)?
    }

    pub(super) async fn begin(
        &self,
        sql: AssertSqlSafe<String>,
    ) -> Result<Transaction<'static, Postgres>, StoreError> {
        let pool = self.pool.clone();
        let begin = async move { pool.begin_with(sql).await };
        self.in_turn(begin).await?.map_err(errors::classify)
    }

    fn spare(&self) -> &PgPool {
        let login = (*self.pool.connect_options()).clone();
        let options = self.pool.options().clone().min_connections(0).max_connections(1);
        let options = options.acquire_timeout(DEAD);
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
