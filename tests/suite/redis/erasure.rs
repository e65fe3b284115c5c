//! Erasure is whole, or fails, whatever happens to the servers during its scan.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, stream};
use idem_runtime::{
    Idempotency, OnceError, RedisStore, Refusal, Scope, Store, StoreError,
    store::{Put, RecordId, RecordPage},
};
use idem_tests::{Deployment, Link, Proxy, eventually};

use super::replicas::Pair;

/// One key in ten is Ada's.
async fn note(idempotency: &Idempotency, key: u32) -> Result<u32, OnceError<()>> {
    let scope = Scope::user(if key.is_multiple_of(10) { "ada" } else { "bob" });
    let answered = async || {
        let once = idempotency.once("note", key).scope(scope.clone());
        match once.run(async move { Ok(key) }).await {
            Err(OnceError::Refused(Refusal::StoreUnavailable | Refusal::InProgress)) => None,
            answer => Some(answer),
        }
    };
    eventually("the key is answered", answered).await
}

async fn erases_all_through_a_failover(mut pair: Pair, address: Proxy, store: RedisStore) {
    let idempotency = Idempotency::new(store);
    let write = async |key| assert_eq!(note(&idempotency, key).await, Ok(key));
    stream::iter(0..4000).for_each_concurrent(64, write).await;
    pair.replica.until_it_says("DBSIZE", "4000").await;

    address.stall_after(b"GETRANGE");
    let fail_over = async {
        pair.primary.until_it_says("INFO commandstats", "cmdstat_getrange").await;
        // The first page is let through, so that the scan has a cursor when the server changes.
        address.stall_after(b"SCAN");
        address.set(Link::Open);
        let has_cursor = async || (pair.primary.calls("scan").await > 1).then_some(());
        eventually("the second page is asked for", has_cursor).await;
        let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
        address.retarget(pair.replica.port);
        pair.primary.kill();
        address.set(Link::Open);
    };
    let (erasure, ()) = tokio::join!(idempotency.erase(Scope::user("ada")), fail_over);
    assert_eq!(erasure.unwrap().left, []);
    let mut replayed = 0;
    for key in (0..4000).step_by(10) {
        replayed += usize::from(note(&idempotency, key).await.is_ok());
    }
    assert_eq!(replayed, 0);
}

#[tokio::test]
async fn erasure_goes_round_again_after_a_failover_behind_one_address() {
    for rights in ["+@all", "+@all -info"] {
        let pair = Pair::start().await;
        for server in [&pair.primary, &pair.replica] {
            let () = server.run(&format!("ACL SETUSER app on >hunter2 ~* {rights}")).await.unwrap();
        }
        let address = Proxy::to(pair.primary.port).await;
        let url = format!("redis://app:hunter2@127.0.0.1:{}?replicas=0", address.port);
        let store = RedisStore::connect(&url).await.unwrap();
        erases_all_through_a_failover(pair, address, store).await;
    }
}

#[tokio::test]
async fn erasure_goes_round_again_after_a_failover_behind_the_apps_own_connection() {
    let pair = Pair::start().await;
    let address = Proxy::to(pair.primary.port).await;
    let client = redis::Client::open(address.reroute(&pair.primary.url())).unwrap();
    let connection = client.get_connection_manager().await.unwrap();
    let store = RedisStore::from_connection(connection).await.unwrap();
    erases_all_through_a_failover(pair, address, store).await;
}

/// The ids on `page` and on all the pages after it.
async fn rest_of(
    store: &RedisStore,
    mut page: RecordPage,
) -> Result<HashSet<RecordId>, StoreError> {
    let mut ids = HashSet::new();
    loop {
        ids.extend(page.heads.into_iter().map(|(id, _)| id));
        let Some(cursor) = page.next else { return Ok(ids) };
        page = store.index().unwrap().records(Some(cursor)).await?;
    }
}

#[tokio::test]
async fn a_key_that_migrates_to_a_primary_that_was_scanned_is_not_missed() {
    let cluster = Deployment::cluster().await;
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let ids: HashSet<_> = (0..100).map(|number| RecordId::from_bytes([number; 16])).collect();
    for id in &ids {
        let record = [1].into();
        let put = Put::new(*id, &record, Duration::from_secs(600));
        eventually("the record is written", async || store.write(put).await.ok()).await;
    }
    let key = |id: &RecordId| [&b"idempotency:"[..], id.as_bytes()].concat();
    let holder = async |id: &RecordId| {
        for shard in &cluster.shards {
            if shard.primary.query(redis::cmd("EXISTS").arg(key(id))).await == Ok(true) {
                let name: String = shard.primary.run("CLUSTER MYID").await.unwrap();
                return (&shard.primary, name);
            }
        }
        panic!("no primary has {id}");
    };

    let first = store.index().unwrap().records(None).await.unwrap();
    let unseen = ids.iter().find(|id| first.heads.iter().all(|(seen, _)| seen != *id)).unwrap();
    let ((from, from_name), (to, to_name)) =
        (holder(unseen).await, holder(&first.heads[0].0).await);
    let slot: u16 = to.query(redis::cmd("CLUSTER").arg("KEYSLOT").arg(key(unseen))).await.unwrap();
    let () = to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_name}")).await.unwrap();
    let () = from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_name}")).await.unwrap();
    let keys: Vec<Vec<u8>> = from.run(&format!("CLUSTER GETKEYSINSLOT {slot} 100")).await.unwrap();
    let migrate = ("127.0.0.1", to.port, "", 0, 60_000, "KEYS", keys);
    let () = from.query(redis::cmd("MIGRATE").arg(migrate)).await.unwrap();
    let refusal = rest_of(&store, first.clone()).await.map(|found| found.len()).unwrap_err();
    assert!(refusal.to_string().contains("slots are migrating"), "{refusal}");
    let erasure = Idempotency::new(store.clone()).erase(Scope::user("ada")).await;
    assert_eq!(erasure, Err(Refusal::StoreUnavailable));

    for node in [to, from] {
        let () = node.run(&format!("CLUSTER SETSLOT {slot} NODE {to_name}")).await.unwrap();
    }
    let ended = async || rest_of(&store, first.clone()).await.ok();
    assert_eq!(eventually("the scan ends", ended).await, ids);
}

#[tokio::test]
async fn a_scan_goes_round_only_so_many_times() {
    let pair = Pair::start().await;
    let store = RedisStore::connect(&pair.url).await.unwrap();
    let (index, mut cursor) = (store.index().unwrap(), None);
    for _ in 0..50 {
        let () = pair.primary.run("CLIENT KILL TYPE normal").await.unwrap();
        let answered = async || match index.records(cursor.clone()).await {
            Err(StoreError::Interrupted(_)) => None,
            page => Some(page),
        };
        match eventually("the store has reconnected", answered).await {
            Ok(page) => cursor = Some(page.next.expect("the scan cannot know that it is whole")),
            Err(error) => return assert!(error.to_string().contains("kept changing"), "{error}"),
        }
    }
    panic!("the scan never gave up");
}
