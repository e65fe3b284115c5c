//! Shares the app's pool without losing a lease to it, or collapsing under a flood of retries.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{sleep, timeout},
};

use super::{
    checkout::{Checkout, Classify},
    driver::{Begin, Driver, Origin, SqlError},
    unattended::BackgroundQueries,
};
use crate::store::StoreError;

/// How long a call waits in line before it steps out, or turns to a spare connection.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Pool<D> {
    pub(super) driver: Arc<D>,
    pub(super) background: BackgroundQueries,
    classify: Classify,
    size: u32,
    /// Keeps the pool's own queue short. In a long one, each call would reach the front just as
    /// its time ran out, and take a half-used connection down with it, so that none got through.
    places: Semaphore,
    /// The last try at a connection broke off. Each try costs the server a process, so calls go one
    /// at a time until one succeeds.
    broken: AtomicBool,
    /// Calls other than renewals take turns at one spare connection, which leaves the other free.
    spare_turn: Semaphore,
    /// An urgent call asks both the pool and the spare ones, and leaves one request behind. These
    /// keep such requests from piling up in the driver's queues, ahead of callers that still wait.
    urgent_requests: Arc<Semaphore>,
    spare_requests: Arc<Semaphore>,
}

/// A connection, with the turn at the spare one if it is that.
pub(super) type Urgent<'a, D> = (Checkout<<D as Driver>::Connection>, Option<SemaphorePermit<'a>>);

impl<D: Driver> Pool<D> {
    pub(super) fn new(driver: D, classify: Classify) -> Self {
        let size = driver.max_connections().clamp(1, u16::MAX.into());
        Self {
            driver: Arc::new(driver),
            background: BackgroundQueries::for_pool_of(size),
            classify,
            size: size as u32,
            places: Semaphore::new(size),
            broken: false.into(),
            spare_turn: Semaphore::new(1),
            urgent_requests: Arc::new(Semaphore::new(size)),
            spare_requests: Arc::new(Semaphore::new(2)),
        }
    }

    /// A connection, once it is this call's turn.
    pub(super) async fn checkout(&self) -> Result<Checkout<D::Connection>, StoreError> {
        self.in_turn(self.connect()).await
    }

    /// `guard` gets the transaction even if the caller has left by then, so that it can roll back.
    /// Dropping a bare one would close its connection.
    pub(super) async fn begin<T: Send + 'static>(
        &self,
        begin: Begin,
        guard: impl FnOnce(Checkout<D::Transaction>) -> T + Send + 'static,
    ) -> Result<T, StoreError> {
        let (driver, classify) = (Arc::clone(&self.driver), self.classify);
        self.in_turn(async move {
            let mut transaction = Checkout::new(driver.begin(&begin).await?, classify);
            transaction.in_transaction = true;
            Ok(guard(transaction))
        })
        .await
    }

    /// For a key's owner, whose handler could run twice if its write were held up.
    pub(super) async fn checkout_urgently(
        &self,
        is_renewal: bool,
    ) -> Result<Urgent<'_, D>, StoreError> {
        let from_pool = async {
            match self.request(&self.urgent_requests, self.connect()).await {
                // The app's own timeout may be shorter than our patience.
                Err(error) if error.origin == Origin::Pool => self.spare(is_renewal).await,
                connection => Ok((connection.map_err(|error| self.not_connected(error))?, None)),
            }
        };
        tokio::select! {
            biased;
            connection = from_pool => connection,
            Ok(connection) = sleep(PATIENCE).then(|()| self.spare(is_renewal)) => Ok(connection),
        }
    }

    /// For upkeep, which has no caller with a deadline and must not be crowded out.
    pub(super) async fn checkout_patiently(&self) -> Result<Checkout<D::Connection>, StoreError> {
        self.connect().await.map_err(|error| self.not_connected(error))
    }

    /// A connection from outside the pool.
    pub(super) async fn spare(&self, is_renewal: bool) -> Result<Urgent<'_, D>, StoreError> {
        let turn = if is_renewal { None } else { self.spare_turn.acquire().await.ok() };
        let driver = Arc::clone(&self.driver);
        let spare =
            self.request(&self.spare_requests, async move { driver.acquire_spare().await }).await;
        let spare = spare.map_err(|error| self.not_connected(error))?;
        Ok((Checkout::new(spare, self.classify), turn))
    }

    fn connect(&self) -> impl Future<Output = Result<Checkout<D::Connection>, SqlError>> + use<D> {
        let (driver, classify) = (Arc::clone(&self.driver), self.classify);
        async move { Ok(Checkout::new(driver.acquire().await?, classify)) }
    }

    /// Holds one of `permits` for as long as `connect` goes on, with or without its caller.
    async fn request<T>(
        &self,
        permits: &Arc<Semaphore>,
        connect: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let permit = Arc::clone(permits).acquire_owned().await;
        let request = async move {
            let _permit = permit;
            connect.await
        };
        self.background.finish(request).await
    }

    async fn in_turn<T: Send + 'static>(
        &self,
        connect: impl Future<Output = Result<T, SqlError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let places =
            self.places.acquire_many(if self.broken.load(Relaxed) { self.size } else { 1 });
        let Ok(Ok(_places)) = timeout(PATIENCE, places).await else {
            return Err(StoreError::Unreachable("the pool has no connection free".into()));
        };
        let result = self.background.finish(connect).await;
        self.broken
            .store(result.as_ref().is_err_and(|error| error.origin == Origin::Link), Relaxed);
        result.map_err(|error| self.not_connected(error))
    }

    /// Nothing has been written yet, so no error here leaves a doubt.
    fn not_connected(&self, error: SqlError) -> StoreError {
        match (self.classify)(error) {
            StoreError::Interrupted(cause) => StoreError::Unreachable(cause),
            error => error,
        }
    }
}
