//! A server that is up, and refuses writes or the login.

use idem_runtime::{
    Idempotency, RedisStore, Store, StoreError,
    store::{Put, RecordId, Source},
};
use idem_tests::{Proxy, Redis, eventually, free_port};

use super::server::{tls_config, tls_query};
use crate::harness::{Certificates, Shop};

#[tokio::test]
async fn replays_go_on_while_the_server_refuses_writes() {
    let demote = format!("REPLICAOF 127.0.0.1 {}", free_port());
    for (refuse, accept) in [
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        (&demote, "REPLICAOF NO ONE"),
    ] {
        let (redis, shop) = (Redis::start().await, Shop::default());
        let idempotency = Idempotency::connect(&redis.url()).await.unwrap();
        let server = shop.serve(idempotency.clone()).await;
        let first = server.post("/available").await.ran(201);

        let () = redis.run(refuse).await.unwrap();
        server.post("/available").await.replays(&first);
        server.post("/available").key("new").await.refused(503, "store_unavailable");
        idempotency.drain().await;

        let () = redis.run(accept).await.unwrap();
        // A withdrawal would go on for a lease, and each of its tries reads the key.
        let reads = redis.calls("get").await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(redis.calls("get").await, reads);
        server.post("/available").key("new").await.ran(201);
        assert_eq!(shop.runs(), 2);
    }
}

#[tokio::test]
async fn a_changed_password_is_no_outage() {
    for (old, login) in [(">old", ":old@"), ("nopass", "")] {
        let (redis, shop) =
            (Redis::configured(&format!("user default on {old} ~* +@all")).await, Shop::default());
        let url = redis.url().replace("://", &format!("://{login}"));
        let server = shop.serve(Idempotency::connect(&url).await.unwrap()).await;
        let first = server.post("/available").await.ran(201);

        let client = redis::Client::open(url).unwrap();
        let mut admin = client.get_multiplexed_async_connection().await.unwrap();
        let mut run = async |command: &str| {
            let words = redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).take();
            words.exec_async(&mut admin).await.unwrap();
        };
        run("ACL SETUSER default resetpass >new").await;
        run("CLIENT KILL TYPE normal").await;
        for key in ["K", "new"] {
            server.post("/available").key(key).await.refused(503, "store_unavailable");
        }
        run(&format!("ACL SETUSER default {old}")).await;
        server.post("/available").until_answered().await.replays(&first);
        assert_eq!(shop.runs(), 1);
    }
}

#[tokio::test]
async fn a_lease_is_renewed_while_the_server_takes_no_new_connection() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let mut admin = redis.connection().await.unwrap();
    let mut set_password = async |password: &str| {
        let set = redis::cmd("CONFIG").arg(("SET", "requirepass", password)).take();
        set.exec_async(&mut admin).await.unwrap();
    };
    set_password("new").await;
    let first = server.post("/leased").act("hold").spawn();
    shop.started(1).await;
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    server.post("/leased").await.refused(409, "in_progress");
    shop.open_gate();
    first.await.unwrap().ran(201);
}

#[tokio::test]
async fn each_refusal_of_a_real_server_has_its_kind() {
    let demote = format!("REPLICAOF 127.0.0.1 {}", free_port());
    let stale = ["CONFIG SET replica-serve-stale-data no", &demote];
    type Kind = fn(&StoreError) -> bool;
    let cases: [(&[&str], Kind); 6] = [
        (&["CONFIG SET maxmemory 1"], |error| matches!(error, StoreError::Full)),
        (&["CONFIG SET min-replicas-to-write 1"], |error| matches!(error, StoreError::ReadOnly(_))),
        (&[&demote], |error| matches!(error, StoreError::ReadOnly(_))),
        (&stale, |error| matches!(error, StoreError::ReadOnly(_))),
        (&["ACL SETUSER default -set"], |error| matches!(error, StoreError::Failed(_))),
        (&["ACL SETUSER default resetkeys"], |error| matches!(error, StoreError::Failed(_))),
    ];
    for (commands, is_right) in cases {
        let redis = Redis::start().await;
        let store = RedisStore::connect(&redis.url()).await.unwrap();
        for command in commands {
            let () = redis.run(command).await.unwrap();
        }
        let (id, lifetime) = (RecordId::from_bytes([0xFF; 16]), std::time::Duration::from_secs(9));
        let error = store.write(Put::new(id, &[1].into(), lifetime)).await.unwrap_err();
        assert!(is_right(&error), "{commands:?}: {error:?}");
    }
}

/// The error with which a store fails once it has seen its old connection end.
async fn error_of_new_connections(store: &RedisStore) -> StoreError {
    let read = async || store.read(RecordId::from_bytes([1; 16]), Source::Any).await.err();
    let lasting =
        async || read().await.filter(|error| !matches!(error, StoreError::Interrupted(_)));
    eventually("a new connection fails", lasting).await
}

#[tokio::test]
async fn a_bad_certificate_is_no_outage_and_a_dead_server_behind_a_proxy_is_one() {
    let (files, other_files) = (Certificates::new(), Certificates::new());
    let mut redis = Redis::configured(&tls_config(&files)).await;
    let mut other = Redis::configured(&tls_config(&other_files)).await;
    let link = Proxy::to(redis.port).await;
    let url = format!("rediss://127.0.0.1:{}{}", link.port, tls_query(&files));
    let store = RedisStore::connect(&url).await.unwrap();

    link.retarget(other.port);
    redis.kill();
    let error = error_of_new_connections(&store).await;
    assert!(matches!(error, StoreError::Denied(_)), "{error:?}");
    other.kill();
    let error = error_of_new_connections(&store).await;
    assert!(matches!(error, StoreError::Unreachable(_)), "{error:?}");
}

#[tokio::test]
async fn a_server_with_too_many_clients_is_no_outage() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let mut admin = redis.connection().await.unwrap();
    redis::cmd("CONFIG").arg(("SET", "maxclients", 1)).exec_async(&mut admin).await.unwrap();
    redis::cmd("CLIENT").arg(("KILL", "TYPE", "normal")).exec_async(&mut admin).await.unwrap();
    for _ in 0..20 {
        let error = error_of_new_connections(&store).await;
        assert!(matches!(error, StoreError::Denied(_)), "{error:?}");
    }
}

#[tokio::test]
async fn a_response_outlasts_a_plain_error_from_the_server() {
    let (redis, shop) = (Redis::start().await, Shop::default());
    let server = shop.serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    let first = server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    // Within a script, a missing right is a plain `ERR`.
    let () = redis.run("ACL SETUSER default -set").await.unwrap();
    shop.open_gate();
    let first = first.await.unwrap().ran(201);
    let () = redis.run("ACL SETUSER default +set").await.unwrap();
    server.post("/orders").until_answered().await.replays(&first);
}
