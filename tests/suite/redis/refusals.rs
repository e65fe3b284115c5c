//! A server that is up, and refuses writes or the login.

use idem_runtime::{
    Idempotency, RedisStore, Store, StoreError,
    store::{Put, RecordId},
};
use idem_tests::{Redis, free_port};

use crate::harness::Shop;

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
        (&stale, |error| matches!(error, StoreError::ReadOnly(_) | StoreError::Unreachable(_))),
        (&["ACL SETUSER default -set"], |error| matches!(error, StoreError::Rejected(_))),
        (&["ACL SETUSER default resetkeys"], |error| matches!(error, StoreError::Rejected(_))),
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
