//! The answers of concurrent requests share one script, where the server allows that.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    RedisStore, Store, StoreError,
    store::{Condition, Priority, Put, RecordId, Source, Write},
};
use idem_tests::{Redis, eventually, free_port};

fn id(number: u8) -> RecordId {
    RecordId::from_bytes([number; 16])
}

/// Writes a new key, or an outcome over the record that starts with `replaces`.
async fn write(
    store: &RedisStore,
    number: u8,
    record: &[u8],
    lifetime: Duration,
    replaces: Option<&[u8]>,
) -> Result<Write, StoreError> {
    let record = Arc::from(record);
    let mut put = Put::new(id(number), &record, lifetime);
    if let Some(prefix) = replaces {
        put = put.condition(Condition::AbsentOrPrefix(prefix)).priority(Priority::Outcome);
    }
    store.write(put).await
}

/// Replaces records that start with `old` by their own numbers, in one batch.
async fn replace_all(store: &RedisStore, count: u8) -> Vec<Result<Write, StoreError>> {
    let write = async |number: u8| {
        let lifetime = Duration::from_secs(99 + 100 * u64::from(number));
        write(store, number, &[number], lifetime, Some(b"old")).await
    };
    join_all((0..count).map(write)).await
}

#[tokio::test]
async fn each_write_of_a_shared_script_has_its_own_outcome() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let other = RedisStore::connect(&redis.url()).await.unwrap();
    for script_is_known in [true, false] {
        let () = redis.run("FLUSHALL").await.unwrap();
        for (number, record) in [(1, &b"older"[..]), (2, b"other")] {
            write(&other, number, record, Duration::from_secs(9), None).await.unwrap();
        }
        let wrong_type = [&b"idempotency:"[..], &[3; 16]].concat();
        let () = redis.query(redis::cmd("LPUSH").arg(wrong_type).arg(1)).await.unwrap();
        if !script_is_known {
            let () = redis.run("SCRIPT FLUSH").await.unwrap();
        }

        let before = redis.calls("evalsha").await;
        let written = replace_all(&store, 5).await;
        assert!(!script_is_known || redis.calls("evalsha").await == before + 1);
        assert!(matches!(&written[2], Ok(Write::Blocked(found)) if **found == *b"other"));
        assert!(matches!(&written[3], Err(StoreError::Rejected(_))), "{written:?}");
        for number in [0, 1, 4] {
            assert!(matches!(written[number as usize], Ok(Write::Done)));
            let entry = store.read(id(number), Source::Any).await.unwrap().unwrap();
            assert_eq!(
                (&*entry.record, entry.remaining.as_secs() / 100),
                (&[number][..], number.into())
            );
        }
    }
}

/// To its clients, a cluster of one node is a single server that refuses keys of several slots.
#[tokio::test]
async fn a_server_that_refuses_several_keys_gets_a_script_for_each() {
    let mut redis = Redis::configured("rename-command INFO \"\"").await;
    let from_before = RedisStore::connect(&redis.url()).await.unwrap();
    redis.configure(&format!("cluster-enabled yes\ncluster-port {}", free_port()));
    redis.restart().await;
    let () = redis.run("CLUSTER ADDSLOTSRANGE 0 16383").await.unwrap();
    redis.until_it_says("CLUSTER INFO", "cluster_state:ok").await;

    for store in [from_before, RedisStore::connect(&redis.url()).await.unwrap()] {
        let () = redis.run("FLUSHALL").await.unwrap();
        eventually("it has reconnected", async || store.read(id(0), Source::Any).await.ok()).await;
        let written = replace_all(&store, 5).await;
        assert!(written.iter().all(|write| matches!(write, Ok(Write::Done))), "{written:?}");
    }
}
