//! Shards that die, freeze, fail over and hand on their slots.

use std::{collections::HashSet, time::Duration};

use idem_runtime::{
    RedisStore,
    store::{
        Operations,
        operations::{Among, Begin, Changed, OperationId},
    },
};
use idem_tests::{Deployment, Failover, eventually};
use redis::cluster_routing::Slot;

use super::{HOUR, NOW, beginning, beginning_of, delete_all, due, new_id, new_key};

/// What a claim in doubt has taken comes back after this.
const HOLD: Duration = Duration::from_secs(10);

async fn begin(store: &RedisStore, begin: Begin) -> OperationId {
    let send = async || store.begin(begin.clone()).await.ok();
    assert_eq!(eventually("the operation begins", send).await, Changed::Done);
    begin.id
}

/// Begins operations that are due in queue 1, under keys in these slots.
async fn begin_in(
    store: &RedisStore,
    slots: std::ops::Range<u16>,
    count: usize,
) -> HashSet<OperationId> {
    let slots: HashSet<_> = slots.filter_map(Slot::new).collect();
    let slot = |id: &OperationId| Slot::for_key([&b"idempotency:"[..], id.key.as_bytes()].concat());
    let mut ids = HashSet::new();
    for id in std::iter::repeat_with(new_id).filter(|id| slots.contains(&slot(id))).take(count) {
        ids.insert(begin(store, beginning_of(id, due(1, NOW))).await);
    }
    ids
}

async fn claim_all(store: &RedisStore, expected: &HashSet<OperationId>) {
    let mut claimed = HashSet::new();
    let claim = async || {
        store.next_due(1).await.ok()?.filter(|due| due.after.is_zero())?;
        claimed.extend(store.claim(1, 8, HOLD).await.ok()?);
        claimed.is_superset(expected).then_some(())
    };
    eventually("each operation is claimed", claim).await;
    assert_eq!(claimed, *expected);
}

#[tokio::test]
async fn a_shard_that_is_lost_hides_only_its_own_operations() {
    for is_frozen in [false, true] {
        let mut cluster = Deployment::cluster().await;
        for server in cluster.servers() {
            let () = server.run("CONFIG SET cluster-require-full-coverage no").await.unwrap();
        }
        let store = RedisStore::connect(&cluster.url()).await.unwrap();
        // These are on the first shard, and their hints head the queue on the second.
        begin_in(&store, 5120..5461, 40).await;
        begin_in(&store, 0..5120, 10).await;
        let mut others = begin_in(&store, 5461..6144, 6).await;
        let lost = &mut cluster.shards[0];
        for server in [&mut lost.replica, &mut lost.primary] {
            if is_frozen { server.process().freeze() } else { server.kill() }
        }
        others.extend(begin_in(&store, 6144..16384, 12).await);
        claim_all(&store, &others).await;
        assert!(store.find(Among::List(1), None, 100).await.is_err());
    }
}

async fn operations_outlast_a_failover(mut servers: Deployment) {
    let (store, subject) = (RedisStore::connect(&servers.url()).await.unwrap(), new_key());
    let mut ids = begin_in(&store, 0..16384, 40).await;
    ids.insert(begin(&store, beginning(due(1, NOW), Some(subject))).await);
    for shard in 0..servers.shards.len() {
        servers.fail_over(shard, Failover::Kill).await;
    }
    servers.repair().await;
    claim_all(&store, &ids).await;
    let find = async || store.find(Among::Tag(1), None, 100).await.ok();
    assert_eq!(eventually("they are found", find).await.len(), ids.len());
    let rival = beginning(due(1, HOUR), Some(subject));
    let send = async || store.begin(rival.clone()).await.ok();
    assert_eq!(eventually("a rival has its answer", send).await, Changed::SubjectTaken);
}

#[tokio::test]
async fn operations_outlast_the_failover_of_every_shard() {
    operations_outlast_a_failover(Deployment::cluster().await).await;
}

#[tokio::test]
async fn operations_outlast_a_sentinel_failover() {
    operations_outlast_a_failover(Deployment::sentinel().await).await;
}

#[tokio::test]
async fn operations_and_their_index_migrate_with_their_slots() {
    let mut cluster = Deployment::cluster().await;
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let mut ids = begin_in(&store, 0..1024, 20).await;
    let midway = async { ids.extend(begin_in(&store, 1024..16384, 5).await) };
    assert!(cluster.migrate_slots(midway).await > 20);
    ids.extend(begin_in(&store, 0..1024, 5).await);
    claim_all(&store, &ids).await;
    let primaries = Vec::from_iter(cluster.shards.iter().map(|shard| &shard.primary));
    delete_all(&store, &Vec::from_iter(ids), &primaries).await;
}
