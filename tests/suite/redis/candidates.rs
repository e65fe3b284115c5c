//! Writes wait for the replicas that could take over, and for no others.

use futures_util::future::join_all;
use idem_runtime::{Idempotency, RedisStore};
use idem_tests::{Deployment, Link, Proxy, Redis, eventually};

use super::{replicas::Pair, server::failure};
use crate::harness::{Server, Shop};

/// Thirty keys reach every shard.
async fn statuses(server: &Server, round: &str) -> Vec<u16> {
    let order = async |key| server.post("/orders").key(format!("{round}-{key}")).await.status;
    join_all((0..30).map(order)).await
}

async fn until_served(server: &Server, round: &str) {
    let order = |key| server.post("/orders").key(format!("{round}-{key}")).until_answered();
    assert!(join_all((0..30).map(order)).await.iter().all(|reply| reply.status == 201));
}

async fn manager(url: String) -> redis::aio::ConnectionManager {
    redis::Client::open(url).unwrap().get_connection_manager().await.unwrap()
}

async fn no_answered_key_runs_again(mut pair: Pair, address: Proxy, store: RedisStore) {
    let shop = Shop::default();
    let server = shop.serve(Idempotency::new(store)).await;
    until_served(&server, "before").await;
    pair.replication.set(Link::Stalled);
    assert_eq!(statuses(&server, "lagging").await, [503; 30]);

    let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
    address.retarget(pair.replica.port);
    pair.primary.kill();
    until_served(&server, "before").await;
    until_served(&server, "lagging").await;
    assert_eq!(shop.runs(), 60);
}

#[tokio::test]
async fn a_failover_behind_one_address_loses_no_answered_key() {
    let pair = Pair::start().await;
    let address = Proxy::to(pair.primary.port).await;
    let store = RedisStore::connect(&address.reroute(&pair.primary.url())).await.unwrap();
    no_answered_key_runs_again(pair, address, store).await;
}

#[tokio::test]
async fn a_failover_behind_the_apps_own_connection_loses_no_answered_key() {
    let pair = Pair::start().await;
    let address = Proxy::to(pair.primary.port).await;
    let connection = manager(address.reroute(&pair.primary.url())).await;
    let store = RedisStore::from_connection(connection).await.unwrap();
    no_answered_key_runs_again(pair, address, store).await;
}

#[tokio::test]
async fn a_replica_that_joins_later_is_awaited_even_where_info_is_hidden() {
    for hidden in ["", "rename-command INFO \"\""] {
        let primary = Redis::configured(&format!("repl-diskless-sync-delay 0\n{hidden}")).await;
        let server =
            Shop::default().serve(Idempotency::connect(&primary.url()).await.unwrap()).await;
        until_served(&server, "alone").await;
        let replication = Proxy::to(primary.port).await;
        let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", replication.port)).await;
        replica.until_it_says("INFO replication", "master_link_status:up").await;
        primary.until_it_says("ROLE", &format!(" {} ", replica.port)).await;
        replication.set(Link::Stalled);
        // The store's count of the replicas may be this old.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(statuses(&server, "lagging").await, [503; 30]);
    }
}

#[tokio::test]
async fn a_server_that_hides_its_replicas_is_refused_unless_their_number_is_given() {
    let redis = Redis::configured("rename-command INFO \"\"\nrename-command ROLE \"\"").await;
    let message = failure(&redis.url()).await;
    assert!(message.contains("INFO or ROLE") && message.contains("replicas=0"), "{message}");
    RedisStore::connect(&(redis.url() + "?replicas=0")).await.unwrap();
    let refusal = RedisStore::from_connection(manager(redis.url()).await).await.unwrap_err();
    assert!(refusal.to_string().contains("`RedisOptions::replicas(0)`"), "{refusal}");
}

#[tokio::test]
async fn a_replica_that_a_sentinel_lists_twice_counts_once() {
    let pair = Pair::start().await;
    let second_address = Proxy::to(pair.primary.port).await;
    let () = pair.replica.run("CONFIG SET repl-diskless-sync-delay 0").await.unwrap();
    let follow = format!("REPLICAOF 127.0.0.1 {}", second_address.port);
    let () = pair.replica.run(&follow).await.unwrap();
    let sentinel = Redis::sentinel_of(second_address.port).await;
    sentinel.until_it_says("SENTINEL REPLICAS shop", "master-link-status ok").await;
    let fail_over = async || sentinel.run::<()>("SENTINEL FAILOVER shop").await.ok();
    eventually("the failover starts", fail_over).await;
    for port in [pair.primary.port, second_address.port] {
        sentinel.until_it_says("SENTINEL REPLICAS shop", &format!("port {port} ")).await;
    }

    let url = format!("redis+sentinel://127.0.0.1:{}/shop", sentinel.port);
    let server = Shop::default().serve(Idempotency::connect(&url).await.unwrap()).await;
    until_served(&server, "after").await;
    assert!(pair.replica.calls("wait").await > 1);
    assert_eq!(pair.primary.run("DBSIZE").await, Ok(30));
}

async fn spoil_password(replica: &Redis) {
    let () = replica.run("CONFIG SET masterauth stale").await.unwrap();
    let () = replica.run("CLIENT KILL TYPE master").await.unwrap();
}

/// Returns for how many seconds the replica had been cut off when service came back.
async fn outlast_a_stale_password(url: &str, replica: &Redis) -> (Server, u64) {
    let server = Shop::default().serve(Idempotency::connect(url).await.unwrap()).await;
    until_served(&server, "before").await;
    spoil_password(replica).await;
    assert!(statuses(&server, "at once").await.contains(&503));
    until_served(&server, "later").await;
    let report: redis::InfoDict = replica.run("INFO replication").await.unwrap();
    (server, report.get("master_link_down_since_seconds").unwrap())
}

async fn is_awaited_again_once_it_syncs(server: &Server, primary: &Redis, replica: &Redis) {
    let () = replica.query(redis::cmd("CONFIG").arg(("SET", "masterauth", ""))).await.unwrap();
    let mut round = 0;
    let has_each_write = async || {
        round += 1;
        let waits = primary.calls("wait").await;
        until_served(server, &round.to_string()).await;
        // One `WAIT` may be the store's check of the replica.
        (primary.calls("wait").await > waits + 1).then_some(())
    };
    replica.until_it_says("INFO replication", "master_link_status:up").await;
    eventually("writes wait again", has_each_write).await;
}

#[tokio::test]
async fn a_replica_that_cannot_sync_is_awaited_until_the_sentinels_would_not_promote_it() {
    let servers = Deployment::sentinel().await;
    let shard = &servers.shards[0];
    let (server, _) = outlast_a_stale_password(&servers.url(), &shard.replica).await;
    for sentinel in &servers.sentinels {
        let refusal = sentinel.run::<()>("SENTINEL FAILOVER shop").await.unwrap_err();
        assert_eq!(refusal.code(), Some("NOGOODSLAVE"));
    }
    let newcomer = Shop::default().serve(Idempotency::connect(&servers.url()).await.unwrap()).await;
    assert_eq!(statuses(&newcomer, "newcomer").await, [201; 30]);
    is_awaited_again_once_it_syncs(&server, &shard.primary, &shard.replica).await;
}

#[tokio::test]
async fn a_replica_that_cannot_sync_is_awaited_until_the_cluster_would_not_promote_it() {
    let cluster = Deployment::cluster().await;
    let shard = &cluster.shards[0];
    let () = shard.replica.run("CONFIG SET cluster-replica-validity-factor 2").await.unwrap();
    let (server, seconds) = outlast_a_stale_password(&cluster.url(), &shard.replica).await;
    // Three times the node timeout, and the period of the pings.
    assert!(seconds > 7, "{seconds}");
    is_awaited_again_once_it_syncs(&server, &shard.primary, &shard.replica).await;
}

#[tokio::test]
async fn a_replica_that_cannot_sync_is_awaited_for_half_a_minute_behind_one_address() {
    let pair = Pair::start().await;
    let (server, seconds) = outlast_a_stale_password(&pair.primary.url(), &pair.replica).await;
    assert!(seconds >= 29, "{seconds}");
    is_awaited_again_once_it_syncs(&server, &pair.primary, &pair.replica).await;
}

/// Such a replica does not know since when it has been cut off.
async fn outlasts_a_replica_that_restarts_with_a_stale_password(mut servers: Deployment) {
    let server = Shop::default().serve(Idempotency::connect(&servers.url()).await.unwrap()).await;
    until_served(&server, "before").await;
    let replica = &mut servers.shards[0].replica;
    replica.configure("masterauth stale");
    replica.restart().await;
    until_served(&server, "after").await;
}

#[tokio::test]
async fn a_replica_that_has_never_synced_does_not_stop_service_for_good_under_sentinel() {
    outlasts_a_replica_that_restarts_with_a_stale_password(Deployment::sentinel().await).await;
}

#[tokio::test]
async fn a_replica_that_has_never_synced_does_not_stop_service_for_good_in_a_cluster() {
    outlasts_a_replica_that_restarts_with_a_stale_password(Deployment::cluster().await).await;
}
