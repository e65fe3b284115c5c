//! A subject, after a `begin` that has reserved it and come to nothing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use idem_runtime::{
    RedisStore,
    store::{
        Operations, RecordId, Source,
        operations::{Changed, OperationId, Which},
    },
};
use idem_tests::{Link, Redis};
use tokio::time::timeout;

use super::{
    HOUR, begin_all, beginning, due,
    faults::{faulty, refusing},
    new_id, new_key, unswept,
};
use crate::redis::replicas::Pair;

/// Begins an operation that has a new subject, and does not hold it.
async fn released(store: &RedisStore) -> (OperationId, RecordId) {
    let subject = new_key();
    let mut begin = beginning(due(1, HOUR), Some(subject));
    begin.state.holds_subject = false;
    assert_eq!(store.begin(begin.clone()).await.unwrap(), Changed::Done);
    (begin.id, subject)
}

async fn last_with(store: &RedisStore, subject: RecordId) -> Option<OperationId> {
    let loaded = store.load(Which::Subject(subject), Source::Primary).await.unwrap();
    loaded.map(|loaded| loaded.stored.position.id)
}

#[tokio::test]
async fn a_rival_gives_a_reservation_time_and_then_needs_no_sweep_to_end_it() {
    let (redis, subject) = (unswept().await, new_key());
    let dying = refusing(&redis, |command| command.is("change")).await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    assert!(dying.begin(beginning(due(1, HOUR), Some(subject))).await.is_err());

    let (rival, start) = (beginning(due(1, HOUR), Some(subject)), Instant::now());
    let begun = timeout(Duration::from_secs(10), store.begin(rival.clone())).await;
    assert_eq!(begun.expect("the reservation is never ended").unwrap(), Changed::Done);
    assert!(start.elapsed() >= Duration::from_millis(250), "a live `begin` would be cancelled");
    assert_eq!(last_with(&store, subject).await, Some(rival.id));
}

#[tokio::test]
async fn a_begin_that_conflicts_leaves_its_subject_with_the_last_operation() {
    let redis = Redis::start().await;
    let store = refusing(&redis, |_| false).await;
    let ((last, subject), other) = (released(&store).await, new_id());
    begin_all(&store, &[other], &due(1, HOUR)).await;
    let mut late = beginning(due(1, HOUR), Some(subject));
    late.id = other;
    assert_eq!(store.begin(late).await.unwrap(), Changed::Conflict);
    assert_eq!(last_with(&store, subject).await, Some(last));
}

#[tokio::test]
async fn a_begin_that_no_replica_had_leaves_its_subject_with_the_last_operation() {
    let pair = Pair::start().await;
    let (id, replication) = (new_id(), Arc::new(pair.replication));
    let link = Arc::clone(&replication);
    let store = faulty(&pair.primary, 1, move |command| {
        if command.is("change") && command.is_about(id) {
            link.set(Link::Stalled);
        }
        None
    })
    .await;
    let (last, subject) = released(&store).await;
    let mut lost = beginning(due(1, HOUR), Some(subject));
    lost.id = id;
    assert!(store.begin(lost).await.is_err());

    // The operation is lost as if its shard had failed over, and the subject's shard had not.
    let hash: Vec<String> = pair.primary.run(&format!("KEYS *:ops:*{}", id.key)).await.unwrap();
    assert_eq!(pair.primary.query(redis::cmd("DEL").arg(hash)).await, Ok(1));
    assert_eq!(last_with(&store, subject).await, Some(last));
}
