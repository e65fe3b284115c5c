//! The index, where Redis differs from other stores.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    RedisStore, Store,
    store::{Put, RecordId},
};
use idem_tests::{Deployment, Failover, Redis, eventually};

#[tokio::test]
async fn an_earlier_releases_entry_is_deleted_with_its_due_time() {
    let redis = Redis::start().await;
    let () = redis.run("HSET idempotency:unfinished:00000000000000ff 12 entry").await.unwrap();
    let due =
        "ZADD idempotency:due:{idempotency:unfinished:00000000000000ff} 5 00000000000000000012";
    let () = redis.run(due).await.unwrap();
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let index = store.index().unwrap();
    assert_eq!(index.scan(255, 0).await.unwrap().entries, ["entry"]);
    index.delete(255, 12).await.unwrap();
    assert_eq!(redis.run("DBSIZE").await, Ok(0));
}

#[tokio::test]
async fn a_scan_finds_the_records_of_every_primary_through_a_failover() {
    let mut cluster = Deployment::cluster().await;
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let (index, record) = (store.index().unwrap(), [7; 20].into());
    let ids: HashSet<_> = (0..4500_u128).map(|n| RecordId::from_bytes(n.to_be_bytes())).collect();
    let write = async |id: &RecordId| {
        let put = Put::new(*id, &record, Duration::from_secs(600));
        eventually("the record is written", async || store.write(put).await.ok()).await
    };
    join_all(ids.iter().map(write)).await;
    let put = async || index.put(1, 1, [1].into()).await.ok();
    eventually("the entry is written", put).await;

    let mut page = index.records(None).await.unwrap();
    for shard in 0..3 {
        cluster.fail_over(shard, Failover::Planned).await;
    }
    let mut found = HashSet::new();
    loop {
        assert!(page.heads.iter().all(|(_, head)| **head == [7; 16]));
        found.extend(page.heads.iter().map(|(id, _)| *id));
        let Some(cursor) = page.next else { break };
        let next = async || index.records(Some(cursor.clone())).await.ok();
        page = eventually("the next page is read", next).await;
    }
    assert!(found == ids, "{} of {}", found.len(), ids.len());
}
