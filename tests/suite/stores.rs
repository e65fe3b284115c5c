//! Records from other releases, and the memory store's bounds.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use idem_runtime::{
    Idempotency, MemoryStore, Store, StoreError,
    store::{Put, RecordId, Write},
};
use idem_tests::eventually;

use crate::{
    engine::operations::operation,
    harness::{Backend, Shop},
};

on_every_store!(a_record_of_version_1_replays_and_an_unknown_one_gives_503);

async fn a_record_of_version_1_replays_and_an_unknown_one_gives_503(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let server = backend.shop.serve(idempotency.clone()).await;
    let id = idempotency.record_id(&operation("/loose")).unwrap();
    let version_1 = [&b"\x01a"[..], &[0; 16], b"\x04\xc9{}"].concat();
    backend.raw(id, Some(&version_1)).await;
    let replay = server.post("/loose").await;
    assert_eq!((replay.status, replay.is_replay(), &*replay.body), (201, true, &b"{}"[..]));

    let relabelled = |version| [&[version], &version_1[1..]].concat();
    for path in ["/loose", "/available"] {
        let id = idempotency.record_id(&operation(path)).unwrap();
        for unreadable in [&*relabelled(2), &relabelled(3), &version_1[..9], b""] {
            backend.raw(id, Some(unreadable)).await;
            server.post(path).await.refused(503, "store_unavailable");
            assert_eq!(backend.raw(id, None).await.unwrap(), unreadable);
        }
    }
    assert_eq!(backend.shop.runs(), 0);
}

#[tokio::test(start_paused = true)]
async fn expired_records_give_their_memory_back() {
    let store = MemoryStore::new();
    let record = Arc::from([0; 200]);
    for _ in 0..100_000 {
        let id = RecordId::from_bytes(rand::random());
        store.write(Put::new(id, &record, Duration::from_secs(1))).await.unwrap();
    }
    assert!(store.used_bytes() > 20_000_000);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!((store.used_bytes(), Arc::strong_count(&record)), (0, 1));
}

#[tokio::test]
async fn a_full_memory_store_refuses_new_keys_and_replays_old_ones() {
    let shop = Shop::default();
    let server = shop.serve(Idempotency::new(MemoryStore::with_capacity(2000))).await;
    let admitted = server.post("/orders").key("admitted").act("hold").spawn();
    shop.started(1).await;
    let mut stored = Vec::new();
    for key in 0..20 {
        match server.post("/orders").key(key).await {
            reply if reply.status == 201 => stored.push(reply),
            reply => drop(reply.refused(503, "store_unavailable")),
        }
    }
    assert!((1..10).contains(&stored.len()));
    for (key, first) in stored.iter().enumerate() {
        server.post("/orders").key(key).await.replays(first);
    }
    shop.open_gate();
    let admitted = admitted.await.unwrap();
    server.post("/orders").key("admitted").await.replays(&admitted);
}

#[tokio::test(start_paused = true)]
async fn a_full_memory_store_takes_a_key_as_soon_as_a_record_expires() {
    let (store, record) = (MemoryStore::with_capacity(1500), Arc::from([0; 1000]));
    let lifetime = Duration::from_millis(5);
    let write = |id| store.write(Put::new(RecordId::from_bytes([id; 16]), &record, lifetime));
    write(1).await.unwrap();
    assert!(matches!(write(2).await, Err(StoreError::Full)));
    tokio::time::advance(lifetime).await;
    assert_eq!(write(2).await.unwrap(), Write::Done);
}

#[test]
fn a_memory_store_in_a_static_is_swept_under_each_runtime() {
    static STORE: LazyLock<MemoryStore> = LazyLock::new(MemoryStore::new);
    static IDEMPOTENCY: LazyLock<Idempotency> = LazyLock::new(|| Idempotency::new(STORE.clone()));
    for round in 0..3 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            let run = |key, ttl| {
                IDEMPOTENCY.once("work", key).ttl(ttl).run(async move { Ok::<u8, ()>(round) })
            };
            assert_eq!(run("lasting", Duration::from_hours(1)).await, Ok(0));
            let lasting = STORE.used_bytes();
            assert_eq!(run("brief", Duration::from_millis(1)).await, Ok(round));
            assert!(STORE.used_bytes() > lasting);
            eventually("it is swept", async || (STORE.used_bytes() == lasting).then_some(())).await;
        });
    }
}
