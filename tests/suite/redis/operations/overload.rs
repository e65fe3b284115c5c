//! The queue in front of a server whose keys are in slots.

use std::{sync::Mutex, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use idem_runtime::{Idempotency, Operation, RedisStore, Scope};
use idem_tests::{Deployment, Redis};
use redis::cluster_routing::Slot;
use tokio::time::{Instant, sleep, timeout};

use super::{
    HOUR,
    faults::{Fault, faulty},
};

async fn echo(idempotency: &Idempotency, key: u32) -> Option<u32> {
    idempotency.once("echo", key.to_string()).run(async move { Ok::<_, ()>(key) }).await.ok()
}

#[tokio::test]
async fn a_burst_that_would_outlast_the_store_timeout_is_answered_whole() {
    let (redis, busy_until) = (Redis::start().await, Mutex::new(Instant::now()));
    // The server works on one command at a time, so the burst's claims alone take six seconds.
    let store = faulty(&redis, 0, move |_| {
        let (mut busy_until, now) = (busy_until.lock().unwrap(), Instant::now());
        *busy_until = now.max(*busy_until) + Duration::from_millis(10);
        Some(Fault::Delay(*busy_until - now))
    });
    let idempotency = Idempotency::new(store.await).store_timeout(Duration::from_secs(4));
    let answers = join_all((0..600).map(|key| echo(&idempotency, key))).await;
    assert_eq!(answers, Vec::from_iter((0..600).map(Some)));
}

/// Freezes the first shard for good. Of 600 keys, returns those that are on it and those that are not.
async fn freeze_a_shard(cluster: &Deployment) -> (Idempotency, Vec<u32>, Vec<u32>) {
    for server in cluster.servers() {
        let () = server.run("CONFIG SET cluster-require-full-coverage no").await.unwrap();
    }
    let idempotency = Idempotency::new(RedisStore::connect(&cluster.url()).await.unwrap());
    for server in [&cluster.shards[0].replica, &cluster.shards[0].primary] {
        server.process().freeze();
    }
    let slots = Vec::from_iter((0..5461).filter_map(Slot::new));
    let (frozen, healthy) = (0..600).partition(|key: &u32| {
        let operation = Operation::once(Scope::global(), "echo", key.to_string());
        let id = idempotency.record_id(&operation).unwrap();
        slots.contains(&Slot::for_key([&b"idempotency:"[..], id.as_bytes()].concat()))
    });
    (idempotency, frozen, healthy)
}

#[tokio::test]
async fn calls_that_hang_on_a_frozen_shard_leave_room_for_the_others() {
    let cluster = Deployment::cluster().await;
    let (idempotency, _, healthy) = freeze_a_shard(&cluster).await;
    let idempotency = idempotency.store_timeout(HOUR);
    let calls = FuturesUnordered::from_iter((0..600).map(|key| echo(&idempotency, key)));
    let answers = timeout(Duration::from_secs(60), calls.take(healthy.len()).collect::<Vec<_>>());
    let mut answers = answers.await.expect("the calls to the frozen shard have taken every place");
    answers.sort_unstable();
    assert_eq!(answers, Vec::from_iter(healthy.into_iter().map(Some)));
}

/// Each claim that has timed out is withdrawn again and again, ahead of new keys.
#[tokio::test]
async fn retries_to_a_frozen_shard_do_not_shut_out_the_keys_of_the_others() {
    let cluster = Deployment::cluster().await;
    let (idempotency, frozen, healthy) = freeze_a_shard(&cluster).await;
    let answers = join_all(frozen.into_iter().map(|key| echo(&idempotency, key))).await;
    assert!(answers.iter().all(Option::is_none));
    for key in healthy.into_iter().take(5) {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(echo(&idempotency, key).await, Some(key));
    }
}
