//! Shares SQLite's one write lock among plain writes, handlers' transactions and other processes.
//!
//! - In a process, writers take turns here, without a connection. So only one of them at a time
//!   waits inside SQLite, and the other connections stay free for reads.
//! - Writes of records share a transaction, and so do those of operations. They wait for one
//!   handler's transaction at most.
//! - A write stays in the queue until the lock is held. One that leaves it has surely had no effect.
//! - Whoever has the lock, a lease does not run out while its renewal waits. The renewal extends it
//!   in the [`Sidecar`], which every read consults.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Sqlite, errors::busy, sidecar::Sidecar, writes::WaitingWrite};
use crate::store::{
    Hold, StoreError,
    sql::{
        checkout::Checkout,
        dialect::Locks,
        driver::{Driver, Session},
        pool::Lane,
        queue::{self, Job, Outcome, Worker},
    },
};

type Database<D> = crate::store::sql::database::Database<D, Sqlite>;

/// How long a write waits before it reads, to see whether it needs the lock at all.
const READ_AFTER: Duration = Duration::from_millis(25);

/// How long a call waits for the lock before it gives `Busy`.
const LOCK_WAIT: Duration = Duration::from_millis(400);

/// For a connection whose `busy_timeout` is zero.
const BUSY_PAUSE: Duration = Duration::from_millis(2);

async fn sidecar<D: Driver>(database: &Database<D>) -> Result<&Sidecar, StoreError> {
    match database.sql.sidecar.get() {
        Some(sidecar) => Ok(sidecar),
        None => database.sql.sidecar(&mut database.checkout(Lane::Shared).await?).await,
    }
}

pub(super) async fn submit<D: Driver, W: WaitingWrite>(
    database: Arc<Database<D>>,
    write: W,
) -> Outcome<W> {
    let start = |worker| work(database.clone(), worker);
    let mut queued = W::queue(&database).submit(write.clone(), start);
    let outcome = tokio::select! {
        biased;
        outcome = queued.outcome() => outcome,
        answer = answer_without_lock(&database, write) => match queued.withdraw() {
            true => Some(answer),
            false => queued.outcome().await,
        },
    };
    outcome.unwrap_or_else(|| Err(busy()))
}

/// Ends with the answer for a write that should wait no longer.
async fn answer_without_lock<D: Driver, W: WaitingWrite>(
    database: &Database<D>,
    write: W,
) -> Outcome<W> {
    sleep(READ_AFTER).await;
    let lane = write.lane();
    let read =
        |sql: Arc<Sqlite>, mut on| async move { write.try_without_lock(&sql, &mut on).await };
    if let Some(answer) = database.run(lane, read).await? {
        return Ok(answer);
    }
    sleep(LOCK_WAIT).await;
    Err(busy())
}

async fn work<D: Driver, W: WaitingWrite>(database: Arc<Database<D>>, mut worker: Worker<W>) {
    while worker.has_work() {
        let _turn = database.sql.turn.lock().await;
        match commit_next_batch(&database, &worker).await {
            Ok(()) => {}
            Err(StoreError::Busy(_)) => sleep(BUSY_PAUSE).await,
            Err(error) => queue::fail(worker.take_batch(), &error),
        }
    }
}

/// An error means that no batch was taken.
async fn commit_next_batch<D: Driver, W: WaitingWrite>(
    database: &Database<D>,
    worker: &Worker<W>,
) -> Result<(), StoreError> {
    let (sql, mut connection) = (&*database.sql, database.checkout(Lane::Shared).await?);
    let sidecar = sql.sidecar(&mut connection).await?;
    take_write_lock(&mut connection, sidecar).await?;
    let batch = worker.take_batch();
    match commit(sql, &mut connection, &batch).await {
        Ok(written) => {
            for (job, write) in batch.into_iter().zip(written) {
                reply(job, Ok(write), sidecar);
            }
        }
        // One row may be to blame, so each gets a transaction of its own.
        Err(StoreError::Rejected(_) | StoreError::Full) if batch.len() > 1 => {
            for job in batch {
                let alone = async {
                    take_write_lock(&mut connection, sidecar).await?;
                    Ok(commit(sql, &mut connection, std::slice::from_ref(&job)).await?.remove(0))
                };
                let outcome = alone.await;
                reply(job, outcome, sidecar);
            }
        }
        Err(error) => queue::fail(batch, &error),
    }
    Ok(())
}

async fn take_write_lock(
    connection: &mut Checkout<impl Session>,
    sidecar: &Sidecar,
) -> Result<(), StoreError> {
    let _next = sidecar.turnstile().await?;
    begin(connection).await
}

/// The caller must have its turn, and hold the turnstile.
pub(super) async fn begin(connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
    connection.in_transaction = true;
    let begun = connection.run_script("BEGIN IMMEDIATE").await;
    connection.in_transaction = !matches!(begun, Err(StoreError::Busy(_)));
    begun
}

/// Commits if the transaction's work has succeeded, and gives the write lock back.
pub(super) async fn end<T>(
    connection: &mut Checkout<impl Session>,
    work: Result<T, StoreError>,
) -> Result<T, StoreError> {
    let result = match work {
        Ok(value) => connection.run_script("COMMIT").await.map(|()| value),
        failed => failed,
    };
    // The error may have ended the transaction already, and the savepoint then begins one.
    connection.in_transaction =
        result.is_err() && connection.run_script("SAVEPOINT idem;ROLLBACK").await.is_err();
    result
}

/// Writes all of `batch` or none, and gives the write lock back.
async fn commit<W: WaitingWrite>(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    batch: &[Job<W>],
) -> Result<Vec<W::Answer>, StoreError> {
    let write_all = async {
        let mut written = Vec::with_capacity(batch.len());
        for job in batch {
            written.push(job.write.clone().apply(sql, connection).await?);
        }
        Ok(written)
    };
    let written = write_all.await;
    end(connection, written).await
}

fn reply<W: WaitingWrite>(job: Job<W>, outcome: Outcome<W>, sidecar: &Sidecar) {
    if let Ok(answer) = &outcome {
        job.write.forget_extensions(answer, sidecar);
    }
    job.answer(outcome);
}

pub(super) async fn lock_for_statement<D: Driver>(
    database: &Database<D>,
) -> Result<Locks, StoreError> {
    let turn = timeout(LOCK_WAIT, Arc::clone(&database.sql.turn).lock_owned());
    let turn = turn.await.map_err(|_| busy())?;
    Ok(Box::new((sidecar(database).await?.turnstile().await?, turn)))
}

/// The turnstile is needed only until the transaction has begun.
pub(super) async fn lock_for_transaction<D: Driver>(
    database: &Database<D>,
    hold: Option<&Hold>,
) -> Result<Option<(Locks, Locks)>, StoreError> {
    let sidecar = sidecar(database).await?;
    let key = match hold.map(|hold| sidecar.lock(hold.id)).transpose()? {
        Some(None) => return Ok(None),
        key => key,
    };
    let turn = Arc::clone(&database.sql.turn).lock_owned().await;
    Ok(Some((Box::new(sidecar.turnstile().await?), Box::new((key, turn)))))
}
