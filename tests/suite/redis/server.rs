//! One Redis server: its cost, its settings and what goes wrong at start-up.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, RedisStore, Store, StoreError,
    store::{Condition, Priority, Put, RecordId, Write},
    testing::check_store,
};
use idem_tests::{Deployment, Failover, Proxy, Redis, eventually, free_port};

use crate::harness::{Certificates, Logs, Shop};

pub async fn failure(url: &str) -> String {
    let message = Idempotency::connect(url).await.unwrap_err().to_string();
    assert!(!message.contains("hunter2"), "{message}");
    message
}

#[tokio::test]
async fn a_first_request_costs_two_round_trips_and_a_replay_one() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port).await;
    let idempotency = Idempotency::connect(&link.reroute(&redis.url())).await.unwrap();
    let server = Shop::default().serve(idempotency).await;
    let before = link.requests();
    let first = server.post("/orders").key("raw-key").await.ran(201);
    assert_eq!(link.requests() - before, 2);
    server.post("/orders").key("raw-key").await.replays(&first);
    assert_eq!(link.requests() - before, 3);

    let keys: Vec<Vec<u8>> = redis.run("KEYS *").await.unwrap();
    assert!(matches!(&*keys, [key] if key.starts_with(b"idempotency:") && key.len() == 28));
}

#[tokio::test]
async fn a_thousand_waiters_poll_as_one() {
    let redis = Redis::start().await;
    let idempotency = Idempotency::connect(&redis.url()).await.unwrap();
    let idempotency = idempotency.store_timeout(Duration::from_secs(60));
    let claims = || redis.calls("set");
    let once = || idempotency.once("report", 1).wait(Duration::from_secs(60));
    let (finish, finished) = tokio::sync::oneshot::channel::<u32>();
    let before = claims().await;
    tokio::spawn(once().run(finished));
    eventually("the first has the key", async || (claims().await > before).then_some(())).await;
    let waiters =
        join_all((0..1000).map(|_| tokio::spawn(once().run(async { Err::<u32, _>(()) }))));
    eventually("all have asked", async || (claims().await > 1000).then_some(())).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    finish.send(7).unwrap();
    assert!(waiters.await.into_iter().all(|value| value.unwrap() == Ok(7)));
    // One claim each, then the polls of whoever is in front.
    assert!(claims().await < 1200, "{}", claims().await);
}

#[tokio::test]
async fn service_goes_on_after_a_restart_and_a_script_flush() {
    let mut redis = Redis::configured("appendonly yes\nappendfsync always").await;
    let server = Shop::default().serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let first = server.post("/orders").await.ran(201);
    redis.restart().await;
    server.post("/orders").await.replays(&first);
    let second = server.post("/refunds").await.ran(201);
    server.post("/refunds").await.replays(&second);
}

#[tokio::test]
async fn a_full_server_refuses_new_keys_but_replays_and_finishes() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let admitted = server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    let () = redis.run("CONFIG SET maxmemory 1").await.unwrap();
    server.post("/refunds").await.refused(503, "store_unavailable");
    shop.open_gate();
    let admitted = admitted.await.unwrap().ran(201);
    server.post("/orders").await.replays(&admitted);
}

#[tokio::test]
async fn a_full_server_refuses_only_the_writes_of_new_keys() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let () = redis.run("CONFIG SET maxmemory 1").await.unwrap();
    let record = [1].into();
    let put = |id| Put::new(RecordId::from_bytes([id; 16]), &record, Duration::from_secs(600));
    let (present, either) = (Condition::Prefix(&[1]), Condition::AbsentOrPrefix(&[1]));
    let others = [Priority::Renewal, Priority::Outcome, Priority::Begun, Priority::Recovery];
    for (id, priority) in (0..).zip(others) {
        for condition in [Condition::Absent, either] {
            assert!(matches!(
                store.write(put(id).condition(condition)).await,
                Err(StoreError::Full)
            ));
        }
        assert_eq!(store.write(put(id).condition(present)).await.unwrap(), Write::Missing);
        for condition in [Condition::Absent, present, either] {
            let put = put(id).condition(condition).priority(priority);
            assert_eq!(store.write(put).await.unwrap(), Write::Done);
        }
        assert_eq!(store.write(put(id)).await.unwrap(), Write::Blocked(vec![1].into()));
    }
}

#[tokio::test]
async fn a_response_is_stored_although_its_record_vanished() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let first = server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    let () = redis.run("FLUSHALL").await.unwrap();
    shop.open_gate();
    let first = first.await.unwrap();
    server.post("/orders").await.replays(&first);
}

#[tokio::test]
async fn a_server_that_evicts_is_refused_unless_the_risk_is_accepted() {
    let logs = Logs::capture();
    RedisStore::connect(&Redis::configured("maxmemory 100mb").await.url()).await.unwrap();
    assert_eq!(logs.text(), "");

    let redis = Redis::configured("maxmemory 100mb\nmaxmemory-policy volatile-lru").await;
    for query in ["", "?allow_eviction=false"] {
        let message = failure(&(redis.url() + query)).await;
        assert!(message.contains("maxmemory-policy is volatile-lru"), "{message}");
        assert!(message.contains("allow_eviction=true"), "{message}");
    }
    RedisStore::connect(&(redis.url() + "?allow_eviction=true")).await.unwrap();
    logs.have(&["WARN", "volatile-lru", "noeviction"]);

    let connection = redis.connection().await.unwrap();
    let refusal = RedisStore::from_connection(connection.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains("RedisOptions::allow_eviction"), "{refusal}");
    let options = idem_runtime::RedisOptions::default().allow_eviction();
    RedisStore::from_connection_with(connection, options).await.unwrap();
}

#[tokio::test]
async fn an_eviction_policy_without_a_limit_or_out_of_sight_does_not_stop_a_start() {
    for rest in ["maxmemory 0", "maxmemory 100mb\nrename-command INFO \"\""] {
        let redis = Redis::configured(&format!("maxmemory-policy allkeys-lru\n{rest}")).await;
        RedisStore::connect(&redis.url()).await.unwrap();
    }
}

#[tokio::test]
async fn a_hidden_eviction_policy_gets_a_warning_that_names_it() {
    for hidden in ["rename-command INFO \"\"", "user default on nopass ~* +@all -info"] {
        let (redis, logs) = (Redis::configured(hidden).await, Logs::capture());
        RedisStore::connect(&(redis.url() + "?allow_eviction=true")).await.unwrap();
        assert_eq!(logs.text(), "");
        RedisStore::connect(&redis.url()).await.unwrap();
        logs.have(&["WARN", "maxmemory-policy", "noeviction"]);
    }
}

#[tokio::test]
async fn an_acl_user_needs_only_the_documented_rights() {
    let redis = Redis::configured(
        "user default on >hunter2 ~* +@all\n\
         user app on >hunter2/@ ~idempotency:* +get +set +del +pttl +eval +evalsha +select \
         +wait +role\n\
         user steps on >hunter2 ~idempotency:* +get +set +del +pttl +eval +evalsha +select \
         +wait +role +hset +hget +hdel +hscan +zadd +zrem +zrange +time +scan +getrange \
         +zscore +zcount +persist +pexpireat\n\
         user reader on >hunter2 ~* +get",
    )
    .await;
    let url = |login: &str| format!("redis://{login}127.0.0.1:{}/3", redis.port);
    check_store(RedisStore::connect(&url("steps:hunter2@")).await.unwrap()).await;
    let store = RedisStore::connect(&url("app:hunter2%2F%40@")).await.unwrap();
    let server = Shop::default().serve(Idempotency::new(store.clone())).await;
    server.post("/orders").status(500).await.ran(500);
    let first = server.post("/orders").await.ran(201);
    server.post("/orders").await.replays(&first);
    let refusal = store.index().unwrap().put(1, 1, [1].into()).await;
    assert!(refusal.unwrap_err().to_string().contains("`Steps` needs HSET, HGET, HDEL"));
    RedisStore::connect(&url("app:hunter2/@@")).await.unwrap();
    RedisStore::connect(&url(":hunter2@")).await.unwrap();

    let plain = |login: &str| url(login).replace("/3", "");
    assert!(failure(&plain(":hunter2x@")).await.to_lowercase().contains("password"));
    assert!(failure(&plain("")).await.contains("needs a password"));
    assert!(failure(&plain("reader:hunter2@")).await.contains("the user needs GET, SET"));
}

#[tokio::test]
async fn a_wrong_url_fails_with_its_cause() {
    let closed = format!("redis://:hunter2@127.0.0.1:{}", free_port());
    let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", free_port())).await;
    let writable = format!("replicaof 127.0.0.1 {}\nreplica-read-only no", free_port());
    let writable = Redis::configured(&writable).await;
    let clustered =
        Redis::configured(&format!("cluster-enabled yes\ncluster-port {}", free_port())).await;
    for (url, cause) in [
        ("hunter2", "must start with"),
        ("files://:hunter2@127.0.0.1", "must start with"),
        ("redis://:hunter2@", "no host"),
        ("redis://:hunter2@127.0.0.1:99999", "port"),
        ("redis://:hunter2@127.0.0.1/shop", "database number"),
        ("redis://:hunter2?x@127.0.0.1", "%3F"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "several hosts"),
        ("redis+sentinel://:hunter2@127.0.0.1", "name the service"),
        ("redis://127.0.0.1:1?allow_eviction=maybe", "true or false"),
        (&closed, "refused"),
        (&replica.url(), "replica"),
        (&writable.url(), "writable replica"),
        (&clustered.url(), "redis+cluster://"),
    ] {
        let message = failure(url).await;
        assert!(message.contains(cause), "{url}: {message}");
    }
    Idempotency::connect(" Memory://\n").await.unwrap();
}

/// Lines that make a server speak TLS alone, and ask its clients for certificates.
pub fn tls_config(files: &Certificates) -> String {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| files.path(name));
    format!(
        "port 0\ntls-port $PORT\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}\n\
         tls-replication yes\ntls-cluster yes\n"
    )
}

pub fn tls_query(files: &Certificates) -> String {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| files.path(name));
    format!("?cacert={ca}&cert={cert}&key={key}")
}

#[tokio::test]
async fn tls_checks_the_servers_certificate() {
    let files = Certificates::new();
    let redis = Redis::configured(&(tls_config(&files) + "requirepass hunter2")).await;
    let url = format!("rediss://:hunter2@127.0.0.1:{}", redis.port);
    check_store(RedisStore::connect(&(url.clone() + &tls_query(&files))).await.unwrap()).await;
    assert!(failure(&url).await.contains("certificate"));
    assert!(failure(&(url + "?cacert=/no/such/file")).await.contains("cannot read cacert"));
}

#[tokio::test]
async fn insecure_connects_to_an_unknown_certificate_with_a_warning() {
    let (files, logs) = (Certificates::new(), Logs::capture());
    let redis = Redis::configured(&(tls_config(&files) + "tls-auth-clients no")).await;
    let url = format!("rediss://127.0.0.1:{}", redis.port);
    assert!(failure(&url).await.contains("certificate"));
    for end in ["/#insecure", "#insecure", "/1?replicas=0#Insecure"] {
        RedisStore::connect(&format!("{url}{end}")).await.unwrap();
    }
    logs.have(&["WARN", "not verified"]);
    assert!(failure(&format!("{}/#insecure", redis.url())).await.contains("rediss URL"));
}

#[tokio::test]
#[ignore = "needs the program in tests/ring, built on its own, at IDEM_TEST_RING_APP"]
async fn an_app_whose_rustls_uses_ring_keeps_its_own_tls() {
    let program = std::env::var_os("IDEM_TEST_RING_APP").expect("IDEM_TEST_RING_APP is not set");
    let files = Certificates::new();
    let redis = Redis::configured(&tls_config(&files)).await;
    let url = format!("rediss://127.0.0.1:{}{}", redis.port, tls_query(&files));
    for (value, printed) in [("first", "first\n"), ("second", "first\n")] {
        let ended = std::process::Command::new(&program).args([&url, value]).output().unwrap();
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
        assert_eq!(ended.stdout, printed.as_bytes());
    }
}

#[tokio::test]
async fn a_server_without_scripting_is_refused_with_that_cause() {
    let redis = Redis::configured("rename-command EVAL \"\"\nrename-command EVALSHA \"\"").await;
    let message = failure(&redis.url()).await;
    assert!(message.contains("scripting turned off"), "{message}");
}

#[test]
fn a_store_in_a_static_serves_one_runtime_after_another() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let servers = runtime().block_on(Deployment::sentinel());
    for (name, url) in [("plain", servers.shards[0].primary.url()), ("watched", servers.url())] {
        let idempotency = runtime().block_on(Idempotency::connect(&url)).unwrap();
        for round in 0..3_u8 {
            let run = |key| idempotency.once(name, key).run(async move { Ok::<_, ()>(round) });
            let values = runtime().block_on(async { (run(0).await, run(round).await) });
            assert_eq!(values, (Ok(0), Ok(round)));
        }
    }
    // The task that follows the sentinels has been restarted too.
    let idempotency = runtime().block_on(Idempotency::connect(&servers.url())).unwrap();
    runtime().block_on(async move {
        let (mut servers, server) = (servers, Shop::default().serve(idempotency).await);
        servers.fail_over(0, Failover::Kill).await;
        server.post("/orders").until_answered().await.ran(201);
    });
}

#[tokio::test]
#[ignore = "needs Redis 6, at IDEM_TEST_OLD_REDIS"]
async fn an_old_server_is_refused_by_its_version() {
    let program = std::env::var_os("IDEM_TEST_OLD_REDIS").expect("IDEM_TEST_OLD_REDIS is not set");
    let discreet = Redis::from_program(program.clone(), "rename-command INFO \"\"").await;
    let message = failure(&discreet.url()).await;
    assert!(message.contains("does not know scripts that start with #!lua"), "{message}");
    let message = failure(&Redis::from_program(program, "").await.url()).await;
    assert!(message.contains("version 6.") && message.contains("7 or later"), "{message}");
}
