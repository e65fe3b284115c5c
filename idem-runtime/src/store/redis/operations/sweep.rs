//! Deletes the operations whose time has come, and finishes the writes that were cut short.
//!
//! Every instance sweeps. Each chore is safe to do twice, and at any moment.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, join3};
use tokio::time::{sleep, timeout};

use super::{
    call::Call,
    change::Change,
    names::{Part, Place, Subject},
    reply::{Id, Outcome},
    subjects::{self, Entry},
};
use crate::store::{
    Source,
    redis::{RedisStore, errors::Failure},
};

/// The mean pause between two sweeps.
const INTERVAL: Duration = Duration::from_secs(4);
/// A write that is older than this is taken for dead. If it is not, it starts again.
const ABANDONED: Duration = Duration::from_secs(3);
/// How many chores of each kind a part does at a time.
const BATCH: usize = 16;
/// The app's own connection may have no timeout.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// Starts the sweeper unless it is running. It ends with the last clone of the store.
pub(super) fn ensure(store: &RedisStore) {
    store.sweeper.ensure(|| {
        let router = Arc::downgrade(&store.router);
        let shared = (store.merges.clone(), store.sweeper.clone(), store.limits.clone());
        async move {
            let mut was_failing = false;
            loop {
                sleep(INTERVAL.mul_f64(rand::random_range(0.5..1.5))).await;
                let Some(router) = router.upgrade() else { return };
                let (merges, sweeper, limits) = shared.clone();
                let swept = sweep(&RedisStore { router, merges, sweeper, limits }).await;
                if let (Err(failure), false) = (&swept, was_failing) {
                    let error = failure.clone().of_steps();
                    tracing::warn!(%error, "cannot sweep the operations in Redis");
                }
                was_failing = swept.is_err();
            }
        }
    });
}

/// A part that fails does not stop the others.
async fn sweep(store: &RedisStore) -> Result<(), Failure> {
    let drain = |part| async move {
        let silent = |_| Failure::lost("the sweep timed out");
        while timeout(BATCH_TIMEOUT, sweep_batch(store, part)).await.map_err(silent)?? {}
        Ok(())
    };
    join_all(Part::all().into_iter().map(drain)).await.into_iter().collect()
}

/// Says whether there may be more to do.
async fn sweep_batch(store: &RedisStore, part: Part) -> Result<bool, Failure> {
    let call = Call::new("chores")
        .keys([part.key(Place::deletions()), part.key("pending"), part.key("reservations")])
        .text("index", part.key(""))
        .text("age", ABANDONED.as_millis())
        .text("limit", BATCH);
    let (expired, unsettled, reserved): (Vec<Id>, Vec<Id>, Vec<(Subject, Entry)>) =
        call.read(store, Source::Primary).await?;
    let is_full = unsettled.len().max(reserved.len()) >= BATCH;

    let delete = |Id(id)| async move { Change::delete(id).apply(store).await };
    let repair = |Id(id)| async move { Change::look(id).apply(store).await.map(drop) };
    let end = |(subject, reservation)| subjects::end(store, subject, reservation);
    let (deleted, repaired, ended) = join3(
        join_all(expired.into_iter().map(delete)),
        join_all(unsettled.into_iter().map(repair)),
        join_all(reserved.into_iter().map(end)),
    )
    .await;
    repaired.into_iter().chain(ended).collect::<Result<(), _>>()?;
    // A shard whose clock is behind the index's refuses its deletions for a while.
    let deleted = deleted.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(is_full || deleted.len() >= BATCH && deleted.contains(&Outcome::Done))
}
