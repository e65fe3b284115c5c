//! Operations. Those of one key are a hash in the slot of its record, so that one script changes both.
//!
//! That hash is the truth. Queues, lists and tags are an index of hints in other slots, which may say
//! too much but never too little. `change` keeps it so, `search` checks what it reads there, and
//! `sweep` finishes what a crash has left. On a server that has every key, one script does the work
//! of all the steps of a call. The data is the same, so instances of both kinds can share a server.

mod call;
mod change;
mod names;
mod reply;
mod search;
mod subjects;
mod sweep;

use std::time::Duration;

use tokio::time::timeout;

use self::{
    call::Call,
    change::Change,
    names::Place,
    reply::{Outcome, Row},
};
use super::{RedisStore, errors::Failure, node::Lane};
use crate::store::{
    Source,
    operations::{
        Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Operations,
        Position, Reply, Save, Stored, Which,
    },
};

/// How long a call waits for a shard that it can do without.
const PATIENCE: Duration = Duration::from_millis(500);
/// In a cluster, one page of a listing can take a thousand reads. Sent all at once, they would keep a loaded
/// server from answering the writes of payments in time.
pub(super) const MOST_LISTING_READS: usize = 32;

fn reply<'a, T>(
    store: &RedisStore,
    call: impl Future<Output = Result<T, Failure>> + Send + 'a,
) -> Reply<'a, T> {
    sweep::ensure(store);
    Box::pin(async { call.await.map_err(Failure::of_steps) })
}

impl Operations for RedisStore {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        reply(self, async move { Change::begin(&begin).apply(self).await?.changed() })
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        reply(self, async move {
            let append = Change::append(version, &checkpoint);
            append.send(self, None).await?.outcome()?.changed()
        })
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        reply(self, async move { renew(self, id, version, lease).await?.changed() })
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        reply(self, async move { Change::save(&save).apply(self).await?.changed() })
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        reply(self, async move { Change::finish(&save, &record).apply(self).await?.changed() })
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        reply(self, async move {
            let row: Option<Row> = match which {
                Which::Id(id) => {
                    Call::on("load", id).text("parts", "all").read(self, source).await?
                }
                Which::Key(key) => {
                    let call = Call::on("load_latest", OperationId { key, number: 0 });
                    call.text("parts", "all").read(self, source).await?
                }
                Which::Subject(subject) => subjects::load(self, subject, source).await?,
            };
            Ok(row.map(Row::loaded))
        })
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        reply(self, search::next_due(self, Place::queue(queue)))
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        reply(self, search::claim(self, Place::queue(queue), limit, hold))
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        reply(self, search::find(self, Place::listing(among), after, limit))
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        reply(self, search::count(self, Place::listing(Among::List(list))))
    }
}

/// A lease that ends later needs no hint first, so it does not depend on the index's shard.
async fn renew(
    store: &RedisStore,
    id: OperationId,
    version: u64,
    lease: Duration,
) -> Result<Outcome, Failure> {
    let renewal = Change::renew(id, version, lease);
    if let Some(outcome) = renewal.apply_at_once(store).await? {
        return Ok(outcome);
    }
    let sent = renewal.send(store, None).await?;
    match (sent.outcome()?, sent.head.and_then(|head| head.timeline)) {
        (Outcome::Unannounced, Some(queue)) => renewal.due_in(queue, lease).apply(store).await,
        (Outcome::Done, _) => {
            // A hint that stays early costs only a claim that finds nothing.
            let _ = timeout(PATIENCE, Change::look(id).lane(Lane::Renewal).apply(store)).await;
            Ok(Outcome::Done)
        }
        (outcome, _) => Ok(outcome),
    }
}
