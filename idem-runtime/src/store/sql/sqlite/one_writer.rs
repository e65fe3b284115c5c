//! Shares SQLite's one write lock among plain writes, handlers' transactions and other processes.
//!
//! - In a process, writers take turns here, without a connection. So only one of them at a time
//!   waits inside SQLite, and the pool stays free for reads.
//! - Plain writes share a transaction. They wait for one handler's transaction at most.
//! - A write stays in the queue until the lock is held. One that leaves it has surely had no effect.
//! - Whoever has the lock, and for however long, a lease does not run out while its renewal waits.
//!   The renewal extends it in the [`Sidecar`], which every read consults.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{Live, Sqlite, is_in_the_way, sidecar::Sidecar};
use crate::{
    background::Backoff,
    identity::RecordId,
    store::{
        Begun, Entry, Source, StoreError, Write,
        sql::{
            checkout::{Busy, Checkout},
            database::{AnyDatabase, Database, Reply},
            dialect::{Put, Sql},
            driver::{Driver, Row, Session, Statement},
            index::IndexSql,
            pool::PATIENCE,
            queue::{self, Job, Outcome, Queue, Worker},
            transaction::{self, Terms},
        },
    },
};

/// When a waiting write reads, to see whether it needs the lock at all. A renewal then extends its
/// lease, so the longest pause is well within the shortest lease.
const LOOKS: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_millis(250));

/// How long a removal or a sweep waits for its turn.
const TURN_PATIENCE: Duration = Duration::from_secs(2);

/// For a pool whose `busy_timeout` is zero.
const BUSY_PAUSE: Duration = Duration::from_millis(2);

pub(in crate::store::sql) struct OneWriter<D>(Arc<Shared<D>>);

struct Shared<D> {
    database: Arc<Database<D, Sqlite>>,
    queue: Arc<Queue>,
    /// Held from before a writer asks for the write lock until it has given that back.
    turn: Arc<Mutex<()>>,
    /// Handlers' transactions line up here first, so that only one of them waits for `turn`.
    transactions: Arc<Mutex<()>>,
}

impl<D: Driver> OneWriter<D> {
    pub(in crate::store::sql) fn new(driver: D) -> Self {
        Self(Arc::new(Shared {
            database: Arc::new(Database::new(driver)),
            queue: Queue::new(1),
            turn: Arc::default(),
            transactions: Arc::default(),
        }))
    }
}

impl<D: Driver> Shared<D> {
    async fn sidecar(&self) -> Result<&Sidecar, StoreError> {
        let Database { pool, sql, .. } = &*self.database;
        match sql.sidecar.get() {
            Some(sidecar) => Ok(sidecar),
            None => sql.sidecar(&mut pool.checkout_urgently(false).await?.0).await,
        }
    }

    /// Reads even if the app holds the whole pool.
    async fn live(&self, id: RecordId) -> Result<Option<Live>, StoreError> {
        let Database { pool, sql, .. } = &*self.database;
        let ((mut connection, _turn), sql) = (pool.checkout_urgently(false).await?, sql.clone());
        pool.background.finish(async move { sql.live(&mut connection, id).await }).await
    }

    async fn write(self: &Arc<Self>, put: Put) -> Outcome {
        let mut queued = self.queue.submit(put.clone(), |worker| Arc::clone(self).work(worker));
        let mut look = pin!(self.look_while_waiting(&put));
        tokio::select! {
            biased;
            outcome = queued.outcome() => outcome,
            answer = &mut look => match queued.withdraw() {
                true => answer,
                false => queued.outcome().await,
            },
        }
    }

    /// Ends with the answer for a write that should wait no longer.
    async fn look_while_waiting(&self, put: &Put) -> Outcome {
        let mut looks = LOOKS;
        loop {
            sleep(looks.pause()).await;
            match self.live(put.id).await {
                Ok(Some(live)) if is_in_the_way(&live.entry, put.replaces.as_deref()) => {
                    return Ok(Write::Blocked(live.entry.record));
                }
                Ok(Some(live)) if put.is_renewal() => {
                    self.sidecar().await?.extend(put.id, live.stored, put.lifetime)?;
                }
                _ if put.replaces.is_some() => {}
                Err(error) => return Err(error),
                // A claim that stayed silent until its deadline would pass for an outage.
                Ok(_) => {
                    sleep(PATIENCE).await;
                    return Err(Busy.into());
                }
            }
        }
    }

    async fn work(self: Arc<Self>, mut worker: Worker) {
        while worker.has_work() {
            let _turn = self.turn.lock().await;
            match self.commit_next_batch(&worker).await {
                Ok(()) => {}
                Err(error) if Busy::caused(&error) => sleep(BUSY_PAUSE).await,
                Err(error) => queue::fail(worker.take_batch(), &error),
            }
        }
    }

    /// An error means that no batch was taken.
    async fn commit_next_batch(&self, worker: &Worker) -> Result<(), StoreError> {
        let Database { pool, sql, .. } = &*self.database;
        let (mut connection, _) = pool.checkout_urgently(true).await?;
        let sidecar = sql.sidecar(&mut connection).await?;
        lock(&mut connection, sidecar).await?;
        let mut batch = worker.take_batch();
        let error = match self.commit(&mut connection, &batch).await {
            Ok(written) => {
                for (job, write) in batch.into_iter().zip(written) {
                    reply(job, Ok(write), sidecar);
                }
                return Ok(());
            }
            Err(error) => error,
        };
        if batch.len() == 1 || !matches!(error, StoreError::Rejected(_) | StoreError::Full) {
            queue::fail(batch, &error);
            return Ok(());
        }
        // One row may be to blame, so each gets a transaction of its own.
        for job in batch.drain(..) {
            let alone = async {
                lock(&mut connection, sidecar).await?;
                Ok(self.commit(&mut connection, std::slice::from_ref(&job)).await?.remove(0))
            };
            let outcome = alone.await;
            reply(job, outcome, sidecar);
        }
        Ok(())
    }

    /// Writes all of `batch` or none, and gives the write lock back.
    async fn commit(
        &self,
        connection: &mut Checkout<impl Session>,
        batch: &[Job],
    ) -> Result<Vec<Write>, StoreError> {
        let write_all = async {
            let mut written = Vec::with_capacity(batch.len());
            for job in batch {
                written.push(self.database.sql.write(connection, job.put.clone()).await?);
            }
            connection.run_script("COMMIT").await.map(|()| written)
        };
        let result = write_all.await;
        // SQLite refuses the rollback if the error has ended the transaction already.
        connection.in_transaction = result.is_err()
            && !matches!(
                connection.run_script("ROLLBACK").await,
                Ok(()) | Err(StoreError::Rejected(_))
            );
        result
    }

    async fn begin(self: Arc<Self>, mut terms: Terms) -> Result<Begun, StoreError> {
        let sidecar = self.sidecar().await?;
        let mut key = None;
        if let Some(hold) = &terms.hold {
            // The read comes second, so it sees what the lock's last holder committed.
            let locked = sidecar.lock(hold.id);
            if let Some(live) = self.live(hold.id).await?
                && is_in_the_way(&live.entry, hold.replaces.as_deref())
            {
                return Ok(Begun::Found(live.entry));
            }
            key = locked?;
            if key.is_none() {
                return Ok(Begun::Locked);
            }
        }
        let first_in_line = Arc::clone(&self.transactions).lock_owned().await;
        let turn = Arc::clone(&self.turn).lock_owned().await;
        terms.held = Some(Arc::new((key, turn, first_in_line)));
        let _next = sidecar.turnstile().await?;
        transaction::begin(Arc::clone(&self.database), terms).await
    }

    /// For a statement that takes the write lock by itself.
    async fn in_turn<T>(&self, write: Reply<'_, T>) -> Result<T, StoreError> {
        let _turn = timeout(TURN_PATIENCE, self.turn.lock()).await.map_err(|_| Busy)?;
        let _next = self.sidecar().await?.turnstile().await?;
        write.await
    }
}

async fn lock(
    connection: &mut Checkout<impl Session>,
    sidecar: &Sidecar,
) -> Result<(), StoreError> {
    let _next = sidecar.turnstile().await?;
    connection.in_transaction = true;
    let begun = connection.run_script("BEGIN IMMEDIATE").await;
    connection.in_transaction = !begun.as_ref().is_err_and(Busy::caused);
    begun
}

fn reply(job: Job, outcome: Outcome, sidecar: &Sidecar) {
    if let Ok(Write::Done) = outcome {
        sidecar.forget_extension(job.put.id);
    }
    let _ = job.reply.send(outcome);
}

impl<D: Driver> AnyDatabase for OneWriter<D> {
    fn write(&self, put: Put) -> Reply<'_, Write> {
        Box::pin(self.0.write(put))
    }

    fn read(&self, id: RecordId, _: Source) -> Reply<'_, Option<Entry>> {
        Box::pin(async move { Ok(self.0.live(id).await?.map(|live| live.entry)) })
    }

    fn remove(&self, id: RecordId, prefix: Bytes) -> Reply<'_, bool> {
        Box::pin(self.0.in_turn(self.0.database.remove(id, prefix)))
    }

    fn select(&self, statement: Statement) -> Reply<'_, Vec<Row>> {
        self.0.database.select(statement)
    }

    fn index_sql(&self) -> &'static IndexSql {
        Sqlite::INDEX
    }

    fn begin(self: Arc<Self>, terms: Terms) -> Reply<'static, Begun> {
        Box::pin(Arc::clone(&self.0).begin(terms))
    }

    fn sweep(&self, limit: u32) -> Reply<'_, u64> {
        Box::pin(self.0.in_turn(self.0.database.sweep(limit)))
    }

    fn migrate(&self) -> Reply<'_, ()> {
        self.0.database.migrate()
    }

    fn is_closed(&self) -> bool {
        self.0.database.is_closed()
    }
}
