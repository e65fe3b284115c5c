//! Sentinel and Cluster, on real servers and under load.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, RedisOptions, RedisStore, Store, StoreError,
    store::{Put, RecordId},
    testing::check_store,
};
use idem_tests::{Deployment, Failover, Redis, eventually, free_port};

use super::{
    load::Load,
    server::{failure, tls_config, tls_query},
};
use crate::harness::{Certificates, Shop};

/// With `replicas=0`, a failover may lose the operations around it, and no others.
async fn fail_over_under_load(mut servers: Deployment, how: Failover) {
    let load = Load::start(&(servers.url() + "?replicas=0")).await;
    load.advance().await;
    let replicated = load.advance().await - 8;
    servers.fail_over(0, how).await;

    let records = async || servers.shards[0].primary.run::<usize>("DBSIZE").await.unwrap();
    let before = records().await;
    eventually("the new primary is used", async || (records().await > before + 8).then_some(()))
        .await;
    let moved = load.advance().await;
    let repeats = load.repeats().await;
    assert!(repeats.iter().all(|key| (replicated..moved).contains(key)), "{repeats:?}");
}

#[tokio::test]
async fn sentinel_replaces_a_dead_primary_under_load() {
    let servers = Deployment::sentinel().await;
    check_store(RedisStore::connect(&servers.url()).await.unwrap()).await;
    let one = format!("127.0.0.1:{}", servers.sentinels[0].port);
    assert!(failure(&format!("redis+sentinel://{one}/other")).await.contains("no service"));
    assert!(failure(&format!("redis://{one}")).await.contains("is a sentinel"));
    fail_over_under_load(servers, Failover::Kill).await;
}

#[tokio::test]
async fn sentinel_demotes_a_live_primary_under_load() {
    fail_over_under_load(Deployment::sentinel().await, Failover::Planned).await;
}

/// Thirty keys reach every shard.
async fn serves_within_five_seconds_of_replacing_a_frozen_primary(mut servers: Deployment) {
    let idempotency = Idempotency::connect(&servers.url()).await.unwrap();
    let server = Shop::default().serve(idempotency).await;
    let orders = |keys: std::ops::Range<u32>| {
        join_all(keys.map(|key| server.post("/orders").key(key).until_answered()))
    };
    let before = orders(0..30).await;
    servers.fail_over(0, Failover::Freeze).await;

    let promoted = Instant::now();
    for (again, first) in orders(0..30).await.into_iter().zip(&before) {
        again.replays(first);
    }
    assert!(orders(30..60).await.iter().all(|reply| reply.status == 201));
    assert!(promoted.elapsed() < Duration::from_secs(5), "{:?}", promoted.elapsed());
}

#[tokio::test]
async fn a_cluster_replaces_a_frozen_primary() {
    serves_within_five_seconds_of_replacing_a_frozen_primary(Deployment::cluster().await).await;
}

#[tokio::test]
async fn sentinel_replaces_a_frozen_primary() {
    serves_within_five_seconds_of_replacing_a_frozen_primary(Deployment::sentinel().await).await;
}

#[tokio::test]
async fn a_stale_sentinel_is_not_followed() {
    let mut servers = Deployment::sentinel().await;
    // The epoch of the sentinels that are up to date is now 1.
    servers.fail_over(0, Failover::Planned).await;
    servers.repair().await;
    let (shard, former_primary) = (&servers.shards[0], Redis::start().await);
    for (key, named) in [free_port(), former_primary.port].into_iter().enumerate() {
        let stale = Redis::sentinel_of(named).await;
        let ports = [stale.port, servers.sentinels[1].port, servers.sentinels[2].port];
        let hosts = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
        let store = Idempotency::connect(&format!("redis+sentinel://{hosts}/shop")).await.unwrap();
        Shop::default().serve(store).await.post("/orders").key(key).await.ran(201);
        assert_eq!(shard.primary.run("DBSIZE").await, Ok(key + 1));
    }
}

#[tokio::test]
async fn a_replica_that_the_sentinels_name_is_not_taken_for_the_primary() {
    let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", free_port())).await;
    let sentinel = Redis::sentinel_of(replica.port).await;
    let message = failure(&format!("redis+sentinel://127.0.0.1:{}/shop", sentinel.port)).await;
    assert!(message.contains("name a replica as the primary"), "{message}");
}

#[tokio::test]
async fn a_demoted_primary_gives_503_until_it_leads_again() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let () = redis.run(&format!("REPLICAOF 127.0.0.1 {}", free_port())).await.unwrap();
    server.post("/orders").await.refused(503, "store_unavailable");
    let () = redis.run("REPLICAOF NO ONE").await.unwrap();
    server.post("/orders").await.ran(201);
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn a_cluster_migrates_slots_under_load_and_repeats_nothing() {
    let mut cluster = Deployment::cluster().await;
    check_store(RedisStore::connect(&cluster.url()).await.unwrap()).await;
    let load = Load::start(&cluster.url()).await;
    load.advance().await;
    // New keys in these slots get ASK midway, and MOVED afterwards.
    let moved = cluster.migrate_slots(load.advance()).await;
    load.advance().await;
    assert_eq!(load.repeats().await, [0; 0]);
    assert!(moved > 0);
    assert!(cluster.shards[0].primary.says("INFO errorstats", "errorstat_ASK").await);
}

async fn records_in(store: &RedisStore) -> Result<HashSet<RecordId>, StoreError> {
    let (mut ids, mut cursor) = (HashSet::new(), None);
    loop {
        let page = store.index().unwrap().records(cursor).await?;
        ids.extend(page.heads.into_iter().map(|(id, _)| id));
        cursor = page.next;
        if cursor.is_none() {
            return Ok(ids);
        }
    }
}

/// A scan reaches a primary through one of its slots, which may be on its way to another.
#[tokio::test]
async fn a_scan_skips_no_primary_while_slots_migrate() {
    let mut cluster = Deployment::cluster().await;
    cluster.migrate_slots(async {}).await;
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let ids: HashSet<_> = (0..100).map(|number| RecordId::from_bytes([number; 16])).collect();
    for id in &ids {
        let record = [1].into();
        let put = Put::new(*id, &record, Duration::from_secs(600));
        eventually("the record is written", async || store.write(put).await.ok()).await;
    }
    let midway = async { assert!(records_in(&store).await.ok().is_none_or(|it| it == ids)) };
    cluster.migrate_slots(midway).await;
    assert_eq!(eventually("a scan ends", async || records_in(&store).await.ok()).await, ids);
}

const RECORD_RIGHTS: &str = "~idempotency:* +get +set +del +pttl +eval +evalsha +wait";

/// Gives every server the user `app`, and returns the URL with its login.
async fn url_of_user(servers: &Deployment, rights: &str) -> String {
    for server in servers.servers() {
        let () = server.run(&format!("ACL SETUSER app reset on >hunter2 {rights}")).await.unwrap();
    }
    servers.url().replace("://", "://app:hunter2@")
}

#[tokio::test]
async fn the_documented_rights_last_through_a_sentinel_failover() {
    let mut servers = Deployment::sentinel().await;
    let change_user = async |rules: &str| {
        for sentinel in &servers.sentinels {
            let () = sentinel.run(&format!("ACL SETUSER app {rules}")).await.unwrap();
        }
    };
    change_user("on >hunter2 +sentinel|get-master-addr-by-name").await;
    let url = url_of_user(&servers, RECORD_RIGHTS).await
        + "?sentinel_username=app&sentinel_password=hunter2";
    assert!(failure(&url).await.contains("needs SENTINEL REPLICAS"));
    RedisStore::connect(&format!("{url}&replicas=1")).await.unwrap();
    change_user("+sentinel|replicas").await;
    let load = Load::start(&url).await;
    load.advance().await;
    servers.fail_over(0, Failover::Kill).await;
    load.advance().await;
}

#[tokio::test]
async fn the_documented_rights_last_through_a_migration_and_a_cluster_failover() {
    let mut cluster = Deployment::cluster().await;
    let rights = format!("{RECORD_RIGHTS} +cluster|slots +asking");
    let load = Load::start(&url_of_user(&cluster, &rights).await).await;
    cluster.migrate_slots(load.advance()).await;
    cluster.fail_over(1, Failover::Planned).await;
    load.advance().await;
    load.repeats().await;

    // The cluster client of redis-rs checks its connections with PING.
    let index = "+hset +hget +hdel +hscan +zadd +zrem +zrange +time +scan +getrange \
                 +zscore +zcount +persist +pexpireat";
    let url = url_of_user(&cluster, &format!("{rights} +ping +cluster|nodes {index}")).await;
    let seed = format!("redis://app:hunter2@{}", url.rsplit(',').next().unwrap());
    let client = redis::cluster::ClusterClient::new([seed]).unwrap();
    let connection = client.get_async_connection().await.unwrap();
    let refusal = RedisStore::from_connection(connection.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains("redis+cluster://") && refusal.contains("replicas(0)"), "{refusal}");
    let options = RedisOptions::default().replicas(0);
    check_store(RedisStore::from_connection_with(connection, options).await.unwrap()).await;
}

#[tokio::test]
async fn every_primary_of_a_cluster_is_checked_at_start_up() {
    let cluster = Deployment::cluster().await;
    let url = url_of_user(&cluster, "~* +@all").await;
    for (shard, policy) in cluster.shards.iter().zip(["lru", "lfu", "ttl"]) {
        let change = async |command: &str| shard.primary.run::<()>(command).await.unwrap();
        change(&format!("CONFIG SET maxmemory 100mb maxmemory-policy volatile-{policy}")).await;
        assert!(failure(&url).await.contains(&format!("volatile-{policy}")));
        change("CONFIG SET maxmemory-policy noeviction").await;

        change("ACL SETUSER app -del").await;
        assert!(failure(&url).await.contains("the user needs GET, SET, DEL"));
        change("ACL SETUSER app +del resetpass >other").await;
        assert!(failure(&url).await.to_lowercase().contains("password"));
        change("ACL SETUSER app >hunter2").await;
    }
    // Two thirds of the keys could be served, and the rest will be after the failover.
    cluster.shards[0].primary.process().freeze();
    for connected in join_all((0..6).map(|_| RedisStore::connect(&url))).await {
        connected.unwrap();
    }
}

#[tokio::test]
async fn sentinel_and_cluster_take_tls_and_passwords() {
    let files = Certificates::new();
    let (tls, query) = (tls_config(&files), tls_query(&files));
    let primary = Redis::configured(&format!("{tls}requirepass hunter2")).await;
    let sentinel = Redis::configured(&format!(
        "{tls}requirepass watcher\nsentinel monitor shop 127.0.0.1 {} 1\n\
         sentinel auth-pass shop hunter2",
        primary.port
    ))
    .await;
    let url = format!("rediss+sentinel://:hunter2@127.0.0.1:{}/shop/1{query}", sentinel.port);
    assert!(failure(&url).await.contains("NOAUTH"));
    check_store(RedisStore::connect(&(url + "&sentinel_password=watcher")).await.unwrap()).await;

    let node = Redis::configured(&format!(
        "{tls}requirepass hunter2\ncluster-enabled yes\ncluster-port {}\n\
         cluster-announce-ip 127.0.0.1",
        free_port()
    ))
    .await;
    let mut assign = std::process::Command::new("redis-cli");
    assign.args(["--tls", "--cacert", &files.path("ca"), "--cert", &files.path("cert")]);
    assign.args(["--key", &files.path("key"), "-a", "hunter2", "-p", &node.port.to_string()]);
    assert!(
        assign.args(["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).output().unwrap().status.success()
    );
    let url = format!("rediss+cluster://:hunter2@127.0.0.1:{}{query}", node.port);
    check_store(
        eventually("the cluster is up", async || RedisStore::connect(&url).await.ok()).await,
    )
    .await;
    assert!(failure(&url.replace("hunter2", "hunter2x")).await.to_lowercase().contains("password"));
}
