//! Lets concurrent claims and answers share one statement, and so one commit.
//!
//! - A batch takes its rows in the order of their ids, so two batches cannot deadlock.
//! - It gives up on a lock almost at once. Its writes are then sent one by one, and only the one
//!   whose row is locked goes on waiting. The same happens if the table rejects a row.
//! - Renewals and large records are never batched, and a write leaves a queue that does not move.

use std::{fmt::Write as _, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::Postgres;
use crate::{
    record::millis,
    store::{
        StoreError, Write,
        sql::{
            checkout::Checkout,
            database::Database,
            dialect::Put,
            driver::{Driver, Statement},
            pool::PATIENCE,
            queue::{self, Job, Outcome, Queue, Worker},
        },
    },
};

/// A larger record would slow the others down by more than it saves.
const MAX_RECORD: usize = 32 << 10;

/// How many batches a worker sends before it lets the app have its connection.
const BATCHES_PER_CHECKOUT: usize = 16;

/// How long a worker waits for a connection. A pool tests one before it lends it, so a limit near
/// the round trip to a distant or busy server would keep every batch from being sent.
const CHECKOUT_LIMIT: Duration = Duration::from_secs(1);

/// `$1` has each write's id, record and prefix in a row. The others are arrays in text, which any
/// driver can bind: where each write starts, its two lengths, its lifetime, and whether it may
/// insert. They are behind subqueries,
/// since a planner that saw their sizes would plan anew for each batch.
///
/// It returns the position of each write that is done or blocked, with the record in its way.
const WRITE_BATCH: &str = "
    WITH batch AS MATERIALIZED (
        SELECT position, lifetime, allows_absent,
               encode(substr($1::bytea, start, 16), 'hex')::uuid AS id,
               substr($1, start + 16, size) AS record,
               substr($1, start + 16 + size, prefix_size) AS prefix
        FROM unnest(
            (SELECT encode($2, 'escape')::int[]), (SELECT encode($3, 'escape')::int[]),
            (SELECT encode($4, 'escape')::int[]), (SELECT encode($5, 'escape')::bigint[]),
            (SELECT encode($6, 'escape')::bool[])
        ) WITH ORDINALITY AS writes (start, size, prefix_size, lifetime, allows_absent, position)
        WHERE (SELECT set_config('lock_timeout', '10ms', true)) IS NOT NULL
    ), looked AS MATERIALIZED (
        SELECT batch.*, (
            SELECT held.record FROM idempotency_records AS held
            WHERE held.id = batch.id AND expires_at > clock_timestamp()
              AND (substr(held.record, 1, length(prefix)) = prefix) IS NOT TRUE
        ) AS blocking FROM batch
    ), written AS (
        INSERT INTO idempotency_records AS held (id, record, expires_at)
        SELECT id, record, date_trunc('milliseconds', clock_timestamp()) + lifetime * interval '1 ms'
        FROM looked WHERE blocking IS NULL AND (allows_absent OR (
            SELECT true FROM idempotency_records AS own
            WHERE own.id = looked.id AND own.expires_at > clock_timestamp() FOR UPDATE
        ))
        ORDER BY id
        ON CONFLICT (id) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
        WHERE held.expires_at <= clock_timestamp() OR (
            SELECT substr(held.record, 1, length(prefix)) = prefix
            FROM batch WHERE batch.id = excluded.id LIMIT 1
        )
        RETURNING id
    )
    SELECT blocking AS bytes, position AS number FROM looked
    WHERE blocking IS NOT NULL OR id IN (SELECT id FROM written)";

/// [`Batches`] on any driver.
pub(in crate::store::sql) trait AnyBatches: Send + Sync {
    /// `None` if the write has had no effect, and must be sent alone.
    fn write<'a>(&'a self, put: &'a Put) -> BoxFuture<'a, Option<Outcome>>;
}

pub(in crate::store::sql) struct Batches<D> {
    database: Arc<Database<D, Postgres>>,
    queue: Arc<Queue>,
}

impl<D: Driver> Batches<D> {
    pub(in crate::store::sql) fn new(database: Arc<Database<D, Postgres>>) -> Self {
        // A second worker keeps the server busy while the first one's commit waits for the disk.
        let workers = if database.pool.driver.max_connections() >= 4 { 2 } else { 1 };
        Self { database, queue: Queue::new(workers) }
    }
}

impl<D: Driver> AnyBatches for Batches<D> {
    fn write<'a>(&'a self, put: &'a Put) -> BoxFuture<'a, Option<Outcome>> {
        Box::pin(async move {
            if put.is_renewal() || put.record.len() > MAX_RECORD {
                return None;
            }
            let mut queued =
                self.queue.submit(put.clone(), |worker| work(Arc::clone(&self.database), worker));
            let outcome = match timeout(PATIENCE, queued.outcome()).await {
                Ok(outcome) => outcome,
                Err(_) if queued.withdraw() => return None,
                Err(_) => queued.outcome().await,
            };
            match outcome {
                Err(StoreError::Unreachable(_) | StoreError::Rejected(_) | StoreError::Full) => {
                    None
                }
                outcome => Some(outcome),
            }
        })
    }
}

async fn work<D: Driver>(database: Arc<Database<D, Postgres>>, mut worker: Worker) {
    while worker.has_work() {
        let checkout = timeout(CHECKOUT_LIMIT, database.pool.checkout()).await;
        let mut connection = match checkout.unwrap_or_else(|_| Err(not_written())) {
            Ok(connection) => Some(connection),
            Err(error) => {
                queue::fail(worker.take_batch(), &error);
                continue;
            }
        };
        for _ in 0..BATCHES_PER_CHECKOUT {
            let Some(idle) = connection.take().filter(|_| worker.has_work()) else { break };
            connection = send(&database, idle, worker.take_batch()).await;
            // The callers that were just answered may have their next writes ready.
            tokio::task::yield_now().await;
        }
    }
}

/// Gives the connection back if all went well.
async fn send<D: Driver>(
    database: &Database<D, Postgres>,
    mut connection: Checkout<D::Connection>,
    mut batch: Vec<Job>,
) -> Option<Checkout<D::Connection>> {
    if batch.is_empty() {
        return Some(connection);
    }
    let statement = statement(&batch);
    let fetch = async move { connection.fetch(statement).await.map(|rows| (rows, connection)) };
    let all_have_left = async {
        for job in &mut batch {
            job.reply.closed().await;
        }
    };
    let fetched = tokio::select! {
        biased;
        fetched = database.pool.background.finish(fetch) => fetched,
        () = all_have_left => return None,
    };
    let (rows, connection) = match fetched {
        Ok(fetched) => fetched,
        Err(error) => {
            queue::fail(batch, &error);
            return None;
        }
    };
    let mut jobs: Vec<_> = batch.into_iter().map(Some).collect();
    for row in rows {
        let at = row.number.and_then(|position| usize::try_from(position).ok()?.checked_sub(1));
        if let Some(job) = at.and_then(|at| jobs.get_mut(at)?.take()) {
            let write = row.bytes.map_or(Write::Done, |record| Write::Blocked(record.into()));
            let _ = job.reply.send(Ok(write));
        }
    }
    // The others found no record to replace, or a rival committed after the statement began.
    queue::fail(jobs.into_iter().flatten().collect(), &not_written());
    Some(connection)
}

fn statement(batch: &[Job]) -> Statement {
    let mut bytes = Vec::new();
    let mut arrays = [const { String::new() }; 5];
    for Job { put, .. } in batch {
        let prefix_size = put.replaces.as_ref().map(|prefix| prefix.len() as i64);
        let (start, size) = (bytes.len() as i64 + 1, put.record.len() as i64);
        let (lifetime, allows_absent) = (millis(put.lifetime), i64::from(put.allows_absent));
        let values = [Some(start), Some(size), prefix_size, Some(lifetime), Some(allows_absent)];
        for (array, value) in arrays.iter_mut().zip(values) {
            array.push(if array.is_empty() { '{' } else { ',' });
            let _ = match value {
                Some(value) => write!(array, "{value}"),
                None => write!(array, "NULL"),
            };
        }
        for part in [put.id.as_bytes(), &*put.record, put.replaces.as_deref().unwrap_or_default()] {
            bytes.extend_from_slice(part);
        }
    }
    let statement = Statement::new(WRITE_BATCH).bytes(Bytes::from(bytes));
    arrays.into_iter().fold(statement, |statement, array| statement.bytes(Bytes::from(array + "}")))
}

fn not_written() -> StoreError {
    StoreError::Unreachable("the write was left out of its batch".into())
}
