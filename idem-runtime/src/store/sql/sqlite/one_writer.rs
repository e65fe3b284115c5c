//! Shares SQLite's one write lock among plain writes, handlers' transactions and other processes.
//!
//! - In a process, writers take turns here, without a connection. So only one of them at a time
//!   waits inside SQLite, and the other connections stay free for reads.
//! - Plain writes share a transaction. They wait for one handler's transaction at most.
//! - A write stays in the queue until the lock is held. One that leaves it has surely had no effect.
//! - Whoever has the lock, a lease does not run out while its renewal waits. The renewal extends it
//!   in the [`Sidecar`], which every read consults. That also stops the clock of an operation with
//!   steps, so for those it lasts only as long as one renewal, which is `detached_timeout`.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Sqlite, errors::busy, sidecar::Sidecar};
use crate::store::{
    Hold, StoreError, Write,
    sql::{
        checkout::Checkout,
        dialect::{Locks, Put, Sql},
        driver::{Driver, Session},
        pool::Lane,
        queue::{self, Queueable},
    },
};

type Database<D> = crate::store::sql::database::Database<D, Sqlite>;
type Job = queue::Job<Put>;
type Outcome = queue::Outcome<Put>;
type Worker = queue::Worker<Put>;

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

pub(super) async fn submit<D: Driver>(database: Arc<Database<D>>, put: Put) -> Outcome {
    let mut queued = database.queue.submit(put.clone(), |worker| work(database.clone(), worker));
    let outcome = tokio::select! {
        biased;
        outcome = queued.outcome() => outcome,
        answer = answer_without_lock(&database, &put) => match queued.withdraw() {
            true => Some(answer),
            false => queued.outcome().await,
        },
    };
    outcome.unwrap_or_else(|| Err(busy()))
}

/// Ends with the answer for a write that should wait no longer.
async fn answer_without_lock<D: Driver>(database: &Database<D>, put: &Put) -> Outcome {
    sleep(READ_AFTER).await;
    let id = put.id;
    let read = |sql: Arc<Sqlite>, mut on| async move { sql.live(&mut on, id).await };
    let live = database.run(put.lane(), read).await?;
    let stored = live.as_ref().map(|live| live.stored);
    if let Some(refusal) = put.refusal(live.map(|live| live.entry)) {
        return Ok(refusal);
    }
    if let (Lane::Renewal, Some(stored)) = (put.lane(), stored) {
        sidecar(database).await?.extend(id, stored, put.lifetime)?;
    }
    sleep(LOCK_WAIT).await;
    Err(busy())
}

async fn work<D: Driver>(database: Arc<Database<D>>, mut worker: Worker) {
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
async fn commit_next_batch<D: Driver>(
    database: &Database<D>,
    worker: &Worker,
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
    connection.in_transaction = true;
    let begun = connection.run_script("BEGIN IMMEDIATE").await;
    connection.in_transaction = !matches!(begun, Err(StoreError::Busy(_)));
    begun
}

/// Writes all of `batch` or none, and gives the write lock back.
async fn commit(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    batch: &[Job],
) -> Result<Vec<Write>, StoreError> {
    let write_all = async {
        let mut written = Vec::with_capacity(batch.len());
        for job in batch {
            written.push(sql.write(connection, job.write.clone()).await?);
        }
        connection.run_script("COMMIT").await.map(|()| written)
    };
    let result = write_all.await;
    // The error may have ended the transaction already, and the savepoint then begins one.
    connection.in_transaction =
        result.is_err() && connection.run_script("SAVEPOINT idem;ROLLBACK").await.is_err();
    result
}

fn reply(job: Job, outcome: Outcome, sidecar: &Sidecar) {
    if let Ok(Write::Done) = outcome {
        sidecar.forget_extension(job.write.id);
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
