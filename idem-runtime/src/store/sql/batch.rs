//! Lets concurrent claims and answers share a commit, on a server that has row locks.
//!
//! A batch that meets a locked row, or whose row the table rejects, hands its writes back to be sent one
//! by one. Only the write of that row then fails. Renewals and large records are never batched.

use std::sync::Arc;

use super::{
    checkout::Checkout,
    database::Database,
    dialect::{Put, Sql},
    driver::{Driver, Session},
    pool::Lane,
    queue::{self, Job, Outcome, Worker},
};
use crate::store::{StoreError, Write};

/// A larger record would slow the others down by more than it saves.
const MAX_RECORD: usize = 32 << 10;

pub(super) trait Batches: Sql {
    /// Whether the server can be trusted with a batch, as far as its connections have shown.
    fn allows_batches(&self) -> bool {
        true
    }

    /// Gives the answer to each of `puts`, whose ids all differ. `None` means that the write has had
    /// no effect, and must be sent alone.
    fn write_batch(
        connection: &mut Checkout<impl Session>,
        puts: &[Put],
    ) -> impl Future<Output = Result<Vec<Option<Write>>, StoreError>> + Send;
}

pub(super) async fn submit<D: Driver, L: Batches>(
    database: Arc<Database<D, L>>,
    put: Put,
) -> Outcome {
    let may_share = put.lane() == Lane::Shared
        && put.record.len() <= MAX_RECORD
        && database.sql.allows_batches()
        && !database.locked_rows.contains(put.id);
    if may_share {
        if let Some(_lone) = database.queue.pass_if_idle() {
            return database.write_alone(put).await;
        }
        let start = |worker| work(Arc::clone(&database), worker);
        if let Some(outcome) = database.queue.submit(put.clone(), start).outcome().await {
            return outcome;
        }
    }
    database.write_alone(put).await
}

async fn work<D: Driver, L: Batches>(database: Arc<Database<D, L>>, mut worker: Worker) {
    while worker.has_work() {
        // The batch is taken first, so that a dead link holds the worker only while callers wait.
        let mut batch = worker.take_batch();
        let puts: Vec<_> = batch.iter().map(|job| job.put.clone()).collect();
        let write = |sql: Arc<L>, mut on| async move {
            // This connection may be the first to have shown what the server is.
            match sql.allows_batches() {
                true => L::write_batch(&mut on, &puts).await,
                false => Ok(vec![None; puts.len()]),
            }
        };
        let all_have_left = async {
            for job in &mut batch {
                job.abandoned().await;
            }
        };
        let written = tokio::select! {
            biased;
            () = all_have_left => continue,
            written = database.run(Lane::Shared, write) => written,
        };
        match written {
            Ok(answers) => {
                for (job, answer) in batch.into_iter().zip(answers) {
                    match answer {
                        Some(write) => job.answer(Ok(write)),
                        None => job.hand_back(),
                    }
                }
            }
            // One row may be to blame.
            Err(
                StoreError::Busy(_)
                | StoreError::Failed(_)
                | StoreError::Full
                | StoreError::Rejected(_),
            ) => batch.into_iter().for_each(Job::hand_back),
            Err(error) => queue::fail(batch, &error),
        }
        // The callers that were just answered may have their next writes ready.
        tokio::task::yield_now().await;
    }
}
