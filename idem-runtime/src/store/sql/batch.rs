//! Lets concurrent writes share a commit, on a server that has row locks.
//!
//! A batch that meets a locked row, or whose row the table rejects, hands its writes back to be sent one
//! by one. Only the write of that row then fails. Renewals and large writes are never batched.

use std::sync::Arc;

use super::{
    checkout::Checkout,
    database::Database,
    dialect::{Put, Sql},
    driver::{Driver, Session},
    operations::change::Change,
    pool::Lane,
    queue::{self, Job, Outcome, Queue, Queueable, Worker},
};
use crate::store::StoreError;

/// A larger write would slow the others down by more than it saves.
const MAX_SIZE: usize = 32 << 10;

/// Where a database takes a kind of write.
pub(super) trait Batched: Queueable {
    fn queue<D: Driver, L: Sql>(database: &Database<D, L>) -> &Arc<Queue<Self>>;

    fn send_alone<D: Driver, L: Sql>(
        self,
        database: &Database<D, L>,
    ) -> impl Future<Output = Outcome<Self>> + Send;
}

impl Batched for Put {
    fn queue<D: Driver, L: Sql>(database: &Database<D, L>) -> &Arc<Queue<Self>> {
        &database.queue
    }

    async fn send_alone<D: Driver, L: Sql>(self, database: &Database<D, L>) -> Outcome<Self> {
        database.write_alone(self).await
    }
}

impl Batched for Change {
    fn queue<D: Driver, L: Sql>(database: &Database<D, L>) -> &Arc<Queue<Self>> {
        &database.changes
    }

    async fn send_alone<D: Driver, L: Sql>(self, database: &Database<D, L>) -> Outcome<Self> {
        database.change_alone(self).await
    }
}

pub(super) trait Batches<W: Queueable>: Sql {
    /// Whether the server can be trusted with a batch, as far as its connections have shown.
    fn allows_batches(&self) -> bool {
        true
    }

    /// Gives the answer to each of `writes`, whose keys all differ. `None` means that the write has had
    /// no effect, and must be sent alone.
    fn write_batch(
        connection: &mut Checkout<impl Session>,
        writes: &[W],
    ) -> impl Future<Output = Result<Vec<Option<W::Answer>>, StoreError>> + Send;
}

pub(super) async fn submit<D: Driver, W: Batched, L: Batches<W>>(
    database: Arc<Database<D, L>>,
    write: W,
) -> Outcome<W> {
    let may_share = write.lane() == Lane::Shared
        && write.size() <= MAX_SIZE
        && database.sql.allows_batches()
        && !database.locked_rows.contains(write.key());
    if may_share {
        if let Some(_lone) = W::queue(&database).pass_if_idle() {
            return write.send_alone(&database).await;
        }
        let start = |worker| work(Arc::clone(&database), worker);
        if let Some(outcome) = W::queue(&database).submit(write.clone(), start).outcome().await {
            return outcome;
        }
    }
    write.send_alone(&database).await
}

async fn work<D: Driver, W: Batched, L: Batches<W>>(
    database: Arc<Database<D, L>>,
    mut worker: Worker<W>,
) {
    while worker.has_work() {
        // The batch is taken first, so that a dead link holds the worker only while callers wait.
        let mut batch = worker.take_batch();
        let writes: Vec<_> = batch.iter().map(|job| job.write.clone()).collect();
        let write = |sql: Arc<L>, mut on| async move {
            // This connection may be the first to have shown what the server is.
            match sql.allows_batches() {
                true => L::write_batch(&mut on, &writes).await,
                false => Ok(vec![None; writes.len()]),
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
