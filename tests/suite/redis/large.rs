//! Bursts of large responses on a narrow link.
//!
//! The clients, both instances and the link would share one thread. On a busy machine, a renewal would
//! then wait a whole lease for the others to copy their megabytes, so the tests have several.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, RedisStore, Store,
    store::{Put, RecordId, Source},
};
use idem_tests::{Link, Proxy, Redis, eventually};

use crate::harness::{Server, Shop};

const MEGABYTE: usize = 1_000_000;
const HUNDRED_MEGABITS: Link = Link::Narrow(12_500_000);

async fn behind_a_link(redis: &Redis, shop: &Shop) -> (Idempotency, Server, Proxy) {
    let link = Proxy::to(redis.port).await;
    let idempotency = Idempotency::connect(&link.reroute(&redis.url())).await.unwrap();
    (idempotency.clone(), shop.serve(idempotency).await, link)
}

/// Returns how many of them were replays.
async fn large_orders(server: &Server, count: usize) -> usize {
    let order = |key| server.post("/orders").key(key).act("sized").with("x-size", MEGABYTE);
    let replies = join_all((0..count).map(|key| order(key).until_answered())).await;
    assert!(replies.iter().all(|reply| (reply.status, reply.body.len()) == (201, MEGABYTE)));
    replies.iter().filter(|reply| reply.is_replay()).count()
}

/// A small handler runs through the burst, while another instance keeps trying its key.
async fn burst(count: usize, width: Link, lease: Duration) {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let (idempotency, server, link) = behind_a_link(&redis, &shop).await;
    let other = Idempotency::connect(&redis.url()).await.unwrap();
    link.set(width);

    let (start, started) = tokio::sync::oneshot::channel();
    let (finish, finished) = tokio::sync::oneshot::channel::<&str>();
    let small = tokio::spawn(idempotency.once("small", 1).lease(lease).run(async {
        start.send(()).unwrap();
        finished.await.map(str::to_owned)
    }));
    started.await.unwrap();
    let copy = other.once("small", 1).lease(lease).wait(Duration::from_secs(120));
    let copy = tokio::spawn(copy.run(async { Ok::<_, ()>("second".to_owned()) }));

    assert_eq!(large_orders(&server, count).await, 0);
    let direct = shop.serve(other).await;
    let stored = large_orders(&direct, count);
    // New keys are served while the burst is on the link.
    let meanwhile = async {
        for key in 0..10 {
            server.post("/refunds").key(key).await.ran(201);
        }
    };
    assert_eq!(tokio::join!(stored, meanwhile).0, count);

    finish.send("first").unwrap();
    assert_eq!(small.await.unwrap().unwrap(), "first");
    assert_eq!(copy.await.unwrap().unwrap(), "first");
    assert!(link.request_bytes() < (count + 1) * MEGABYTE, "{}", link.request_bytes());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn forty_five_large_responses_are_sent_once_and_cost_no_lease() {
    burst(45, HUNDRED_MEGABITS, Duration::from_secs(6)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_renewal_overtakes_large_responses_that_take_longer_than_its_lease() {
    burst(8, Link::Narrow(1_000_000), Duration::from_secs(4)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn large_replays_that_are_too_slow_together_get_through_on_their_retries() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let (idempotency, server, link) = behind_a_link(&redis, &shop).await;
    large_orders(&server, 45).await;
    idempotency.drain().await;
    link.set(HUNDRED_MEGABITS);
    assert_eq!(large_orders(&server, 45).await, 45);
}

#[tokio::test]
async fn a_retry_does_not_queue_behind_replays_that_nobody_waits_for() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port).await;
    let store = RedisStore::connect(&link.reroute(&redis.url())).await.unwrap();
    let (id, record) = (RecordId::from_bytes([1; 16]), vec![7; MEGABYTE / 10].into());
    store.write(Put::new(id, &record, Duration::from_secs(600))).await.unwrap();

    let reader = async || {
        let clients: String = redis.run("CLIENT LIST").await.unwrap();
        let line = clients.lines().find(|line| line.contains("cmd=evalsha"))?;
        line.split(' ').next().map(str::to_owned)
    };
    let clogged = reader().await;
    assert!(clogged.is_some());

    // Each is a batch of its own, and short enough that the link never seems to stall.
    link.set(Link::Narrow(1_000_000));
    for _ in 0..40 {
        let _ = tokio::time::timeout(Duration::from_millis(2), store.read(id, Source::Any)).await;
    }
    eventually("the retry is answered", async || store.read(id, Source::Any).await.ok()).await;
    assert_ne!(reader().await, clogged);
}
