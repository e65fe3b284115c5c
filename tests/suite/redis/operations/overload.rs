//! The queue in front of a server whose keys are in slots.

use std::{sync::Mutex, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use idem_runtime::{Idempotency, Operation, RedisStore, Scope};
use idem_tests::{Deployment, Redis};
use redis::cluster_routing::Slot;
use tokio::time::{Instant, timeout};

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

#[tokio::test]
async fn calls_that_hang_on_a_frozen_shard_leave_room_for_the_others() {
    let cluster = Deployment::cluster().await;
    for server in cluster.servers() {
        let () = server.run("CONFIG SET cluster-require-full-coverage no").await.unwrap();
    }
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let idempotency = Idempotency::new(store).store_timeout(HOUR);
    for server in [&cluster.shards[0].replica, &cluster.shards[0].primary] {
        server.process().freeze();
    }
    let frozen = Vec::from_iter((0..5461).filter_map(Slot::new));
    let is_healthy = |key: &u32| {
        let operation = Operation::once(Scope::global(), "echo", key.to_string());
        let id = idempotency.record_id(&operation).unwrap();
        !frozen.contains(&Slot::for_key([&b"idempotency:"[..], id.as_bytes()].concat()))
    };
    let healthy = Vec::from_iter((0..600).filter(is_healthy));
    let calls = FuturesUnordered::from_iter((0..600).map(|key| echo(&idempotency, key)));
    let answers = timeout(Duration::from_secs(60), calls.take(healthy.len()).collect::<Vec<_>>());
    let mut answers = answers.await.expect("the calls to the frozen shard have taken every place");
    answers.sort_unstable();
    assert_eq!(answers, Vec::from_iter(healthy.into_iter().map(Some)));
}
