//! No handler starts, and no response leaves, before the replicas have its record.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, OnceError, RedisStore, Refusal, Scope, Store, StoreError,
    store::{Put, RecordId},
    testing::{check_standby, check_store},
};
use idem_tests::{Deployment, Failover, Link, Proxy, Redis, eventually};

use super::{load::Load, server::failure};
use crate::harness::{Logs, Shop};

/// A primary, whose replica follows it over a link that the test can stall.
pub struct Pair {
    pub primary: Redis,
    pub replica: Redis,
    pub replication: Proxy,
    pub url: String,
}

impl Pair {
    pub async fn start() -> Self {
        let primary = Redis::configured("repl-diskless-sync-delay 0").await;
        let replication = Proxy::to(primary.port).await;
        let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", replication.port)).await;
        let () = primary.run("SET mark replicated").await.unwrap();
        replica.until_it_says("GET mark", "replicated").await;
        let () = primary.run("DEL mark").await.unwrap();
        replica.until_it_says("DBSIZE", "0").await;
        Self { url: primary.url() + "?replicas=1", primary, replica, replication }
    }
}

#[tokio::test]
async fn the_store_keeps_its_contract_and_waits_once_for_a_batch() {
    let pair = Pair::start().await;
    check_store(RedisStore::connect(&pair.url).await.unwrap()).await;

    let idempotency = Idempotency::connect(&pair.url).await.unwrap();
    let before = pair.primary.calls("wait").await;
    let run = |key| idempotency.once("work", key).run(async move { Ok::<u8, ()>(key) });
    assert!(join_all((0..100).map(run)).await.iter().all(Result::is_ok));
    let waits = pair.primary.calls("wait").await - before;
    assert!((2..50).contains(&waits), "{waits} for 200 writes");
}

#[tokio::test]
async fn a_stale_replica_refuses_what_only_the_primary_can_answer() {
    for query in ["", "?replicas=1"] {
        let primary = Redis::configured("repl-diskless-sync-delay 0").await;
        let (replication, replica) = (Proxy::to(primary.port).await, Redis::start().await);
        // Start-up refuses a replica, so this one is demoted afterwards.
        let demoted = RedisStore::connect(&(replica.url() + query)).await.unwrap();
        let () = replica.run(&format!("REPLICAOF 127.0.0.1 {}", replication.port)).await.unwrap();
        replica.until_it_says("INFO replication", "master_link_status:up").await;
        let store = RedisStore::connect(&(primary.url() + "?replicas=0")).await.unwrap();
        check_standby(store, demoted, async || replication.set(Link::Stalled)).await;
    }
}

#[tokio::test]
async fn too_few_replicas_refuse_new_keys_and_replays_go_on() {
    let (pair, shop) = (Pair::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&pair.url).await.unwrap()).await;
    let first = server.post("/available").await.ran(201);
    assert_eq!(pair.replica.run("DBSIZE").await, Ok(1));

    pair.replication.set(Link::Stalled);
    for key in ["in doubt", "refused at once"] {
        server.post("/available").key(key).await.refused(503, "store_unavailable");
        server.post("/available").await.replays(&first);
    }
    assert_eq!(shop.runs(), 1);

    pair.replication.set(Link::Open);
    for key in ["in doubt", "refused at once"] {
        let late = server.post("/available").key(key).until_answered().await.ran(201);
        assert_eq!(late.json()["is_retry"], false);
    }
}

#[tokio::test]
async fn a_response_is_withheld_until_a_replica_has_it() {
    let (pair, shop) = (Pair::start().await, Shop::default());
    let idempotency = Idempotency::connect(&pair.url).await.unwrap();
    let server = shop.serve(idempotency.clone()).await;
    let first = server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    pair.replication.set(Link::Stalled);
    shop.open_gate();
    first.await.unwrap().refused(503, "store_unavailable");

    pair.replication.set(Link::Open);
    idempotency.drain().await;
    let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
    let promoted = shop.serve(Idempotency::connect(&pair.replica.url()).await.unwrap()).await;
    assert!(promoted.post("/orders").await.is_replay());
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn a_claim_whose_reply_was_lost_still_needs_its_replica() {
    let (pair, shop) = (Pair::start().await, Shop::default());
    let link = Proxy::to(pair.primary.port).await;
    let server = shop.serve(Idempotency::connect(&link.reroute(&pair.url)).await.unwrap()).await;
    // The resend finds its own record, on a connection that has written nothing to wait for.
    pair.replication.set(Link::Stalled);
    link.lose_reply_to(b"\x02r");
    server.post("/orders").await.refused(503, "store_unavailable");
    assert_eq!((link.lost_replies(), shop.runs()), (1, 0));
}

#[tokio::test]
async fn an_entry_of_the_index_needs_its_replica_and_no_free_memory() {
    let pair = Pair::start().await;
    let store = RedisStore::connect(&pair.url).await.unwrap();
    let put = |key| store.index().unwrap().put(1, key, [1].into());
    let () = pair.primary.run("CONFIG SET maxmemory 1").await.unwrap();
    eventually("the entry is confirmed", async || put(1).await.ok()).await;
    assert_eq!(pair.replica.run("DBSIZE").await, Ok(1));
    pair.replication.set(Link::Stalled);
    assert!(matches!(put(2).await, Err(StoreError::Failed(_))));
}

#[tokio::test]
async fn a_removal_needs_its_replica() {
    let pair = Pair::start().await;
    let store = RedisStore::connect(&pair.url).await.unwrap();
    let (id, record) = (RecordId::from_bytes([1; 16]), [1].into());
    let put = Put::new(id, &record, Duration::from_secs(600));
    eventually("the record is confirmed", async || store.write(put).await.ok()).await;
    pair.replication.set(Link::Stalled);
    for _ in 0..2 {
        assert!(matches!(store.remove(id, b"").await, Err(StoreError::Failed(_))));
    }
    pair.replication.set(Link::Open);
    eventually("the removal is confirmed", async || store.remove(id, b"").await.ok()).await;
    assert_eq!(pair.replica.run("DBSIZE").await, Ok(0));
}

#[tokio::test]
async fn an_erasure_needs_its_replica_however_often_it_is_tried() {
    let pair = Pair::start().await;
    let idempotency = Idempotency::connect(&pair.url).await.unwrap();
    let store_address = async |on: &Idempotency| {
        let once = on.once("address", 1).scope(Scope::user("ada"));
        once.run(async { Ok::<_, ()>("Elm Street".to_owned()) }).await
    };
    eventually("it is stored", async || store_address(&idempotency).await.ok()).await;
    pair.replication.set(Link::Stalled);
    assert_eq!(idempotency.erase(Scope::user("ada")).await, Err(Refusal::StoreUnavailable));

    pair.replication.set(Link::Open);
    eventually("it is erased", async || idempotency.erase(Scope::user("ada")).await.ok()).await;
    let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
    let promoted = Idempotency::connect(&pair.replica.url()).await.unwrap();
    let replay = store_address(&promoted).await;
    assert!(
        matches!(replay, Err(OnceError::Refused(Refusal::ResponseNotStored { .. }))),
        "{replay:?}"
    );
}

#[tokio::test]
async fn start_up_warns_of_missing_replicas_and_needs_the_right_to_wait() {
    let logs = Logs::capture();
    let redis = Redis::configured("user app on >hunter2 ~* +@all -wait").await;
    let url = redis.url() + "?replicas=1";
    RedisStore::connect(&url).await.unwrap();
    logs.have(&["WARN", "too few replicas"]);
    assert!(failure(&url.replace("://", "://app:hunter2@")).await.contains("needs the WAIT"));
}

async fn failovers_cause_no_second_run(mut servers: Deployment) {
    let load = Load::start(&servers.url()).await;
    for how in [Failover::Planned, Failover::Kill] {
        load.advance().await;
        servers.fail_over(0, how).await;
        servers.repair().await;
    }
    load.advance().await;
    assert_eq!(load.repeats().await, [0; 0]);
}

#[tokio::test]
async fn a_planned_failover_and_a_killed_primary_cause_no_second_run_under_sentinel() {
    failovers_cause_no_second_run(Deployment::sentinel().await).await;
}

#[tokio::test]
async fn a_planned_failover_and_a_killed_primary_cause_no_second_run_in_a_cluster() {
    failovers_cause_no_second_run(Deployment::cluster().await).await;
}

/// The replica that is not promoted goes on confirming the old primary's writes for a while.
async fn a_second_replica_does_not_vouch_for_the_first(mut servers: Deployment, how: Failover) {
    let _second = servers.second_replica().await;
    let load = Load::start(&servers.url()).await;
    load.advance().await;
    servers.fail_over(0, how).await;
    load.advance().await;
    assert_eq!(load.repeats().await, [0; 0]);
}

#[tokio::test]
async fn a_planned_failover_with_two_replicas_causes_no_second_run_under_sentinel() {
    let servers = Deployment::sentinel().await;
    a_second_replica_does_not_vouch_for_the_first(servers, Failover::Planned).await;
}

#[tokio::test]
async fn a_forced_failover_with_two_replicas_causes_no_second_run_in_a_cluster() {
    let cluster = Deployment::cluster().await;
    a_second_replica_does_not_vouch_for_the_first(cluster, Failover::Forced).await;
}

/// Thirty keys reach every shard.
async fn a_dead_replica_is_awaited_until_it_is_written_off(servers: Deployment) {
    let (second, shop) = (servers.second_replica().await, Shop::default());
    let waiting = shop.serve(Idempotency::connect(&servers.url()).await.unwrap()).await;
    let url = servers.url() + "?replicas=0";
    let heedless = shop.serve(Idempotency::connect(&url).await.unwrap()).await;
    let primary = &servers.shards[0].primary;

    let waits = primary.calls("wait").await;
    for key in 0..30 {
        assert_eq!(heedless.post("/refunds").key(key).until_answered().await.status, 201);
    }
    assert_eq!(primary.calls("wait").await, waits);

    second.process().freeze();
    let orders = join_all((0..30).map(|key| waiting.post("/orders").key(key).until_answered()));
    assert!(orders.await.iter().all(|reply| reply.status == 201));
    assert!(servers.has_written_off(&second).await);
    assert_eq!(shop.runs(), 60);

    // The replica that is left is still waited for.
    let waits = primary.calls("wait").await;
    join_all((30..60).map(|key| waiting.post("/orders").key(key).until_answered())).await;
    assert!(primary.calls("wait").await > waits);
}

#[tokio::test]
async fn a_dead_replica_holds_up_service_until_the_sentinels_notice() {
    a_dead_replica_is_awaited_until_it_is_written_off(Deployment::sentinel().await).await;
}

#[tokio::test]
async fn a_dead_replica_holds_up_service_until_the_cluster_notices() {
    a_dead_replica_is_awaited_until_it_is_written_off(Deployment::cluster().await).await;
}

/// This is how a partition looks from the side of the old primary.
#[tokio::test]
async fn a_minority_of_the_sentinels_cannot_write_off_a_replica() {
    let (mut servers, shop) = (Deployment::sentinel().await, Shop::default());
    let from_before = Idempotency::connect(&servers.url()).await.unwrap();
    servers.sentinels[1..].iter_mut().for_each(Redis::kill);
    servers.shards[0].replica.kill();
    servers.sentinels[0].until_it_says("SENTINEL REPLICAS shop", "s_down").await;
    for idempotency in [Idempotency::connect(&servers.url()).await.unwrap(), from_before] {
        shop.serve(idempotency).await.post("/orders").await.refused(503, "store_unavailable");
    }
    assert_eq!(shop.runs(), 0);
}
