//! The contract of [`Store`], as checks that run on any implementation.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::operations_contract::{self, probe::Probe};
use crate::{
    identity::RecordId,
    store::{Condition, Entry, Put, Source, Store, StoreError, Write},
};

pub(super) const LONG: Duration = Duration::from_secs(60);
pub(super) const SHORT: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const PAUSE: Duration = Duration::from_millis(5);

/// Checks that `store` keeps the contract of [`Store`], and panics with the rule that it breaks.
/// That includes its [`Operations`](crate::store::Operations) and its
/// [`Index`](crate::store::Index), if it has them.
///
/// It writes a few megabytes under random ids, which expire within ten minutes, so the store need
/// not be empty. Run it on a multi-threaded runtime, so that its races are real. A call that ends in
/// [`StoreError::Unreachable`], [`StoreError::Busy`] or [`StoreError::ReadOnly`] is sent again for
/// up to ten seconds. Any other error is a failure.
///
/// ```
/// # #[tokio::main] async fn main() {
/// idem_runtime::testing::check_store(idem_runtime::MemoryStore::new()).await;
/// # }
/// ```
pub async fn check_store(store: impl Store) {
    let store = Arc::new(store);
    let key = || Key { store: Arc::clone(&store), id: RecordId::from_bytes(rand::random()) };
    the_first_write_wins(key()).await;
    a_prefix_guards_replacing(key()).await;
    a_prefix_alone_needs_a_live_record(key()).await;
    a_prefix_guards_removing(key()).await;
    bytes_come_back_whole(key()).await;
    lifetimes_are_kept(key()).await;
    an_expired_record_is_absent([key(), key(), key()]).await;
    every_byte_of_an_id_counts(key()).await;
    for _ in 0..8 {
        one_of_many_racers_wins(key()).await;
    }
    if let Some(index) = store.index() {
        super::index_contract::check(&*store, index).await;
    }
    if let Some(probe) = Probe::of(&store) {
        operations_contract::check(&probe).await;
    }
}

struct Key<S> {
    store: Arc<S>,
    id: RecordId,
}

impl<S: Store> Key<S> {
    async fn write(&self, record: &[u8], lifetime: Duration, replaces: Option<&[u8]>) -> Write {
        self.write_if(
            record,
            lifetime,
            replaces.map_or(Condition::Absent, Condition::AbsentOrPrefix),
        )
        .await
    }

    async fn write_if(&self, record: &[u8], lifetime: Duration, condition: Condition<'_>) -> Write {
        let record = record.into();
        answer("write", || {
            self.store.write(Put::new(self.id, &record, lifetime).condition(condition))
        })
        .await
    }

    async fn read(&self) -> Option<Entry> {
        let any = answer("read", || self.store.read(self.id, Source::Any)).await;
        let primary = answer("read", || self.store.read(self.id, Source::Primary)).await;
        let agree = any.as_ref().map(|it| &it.record) == primary.as_ref().map(|it| &it.record);
        assert!(agree, "the primary must answer a read from either source alike");
        primary
    }

    async fn record(&self) -> Option<Bytes> {
        self.read().await.map(|entry| entry.record)
    }

    async fn remove(&self, prefix: &[u8]) -> bool {
        answer("remove", || self.store.remove(self.id, prefix)).await
    }
}

pub(super) async fn answer<T, F: Future<Output = Result<T, StoreError>>>(
    call: &str,
    send: impl Fn() -> F,
) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match send().await {
            Ok(answer) => return answer,
            Err(StoreError::Unreachable(_) | StoreError::Busy(_) | StoreError::ReadOnly(_))
                if Instant::now() < deadline =>
            {
                sleep(PAUSE).await
            }
            Err(error) => panic!("{call} failed: {error}"),
        }
    }
}

fn blocked_by(record: &'static [u8]) -> Write {
    Write::Blocked(record.into())
}

async fn the_first_write_wins(key: Key<impl Store>) {
    assert_eq!(key.read().await, None, "an id that was never written must be absent");
    assert_eq!(key.write(b"one", LONG, None).await, Write::Done, "a new id must be written");
    for record in [b"one", b"two"] {
        let rule = "a live record must block a write, and be returned";
        assert_eq!(key.write(record, LONG, None).await, blocked_by(b"one"), "{rule}");
    }
    assert_eq!(key.record().await.unwrap(), &b"one"[..], "a blocked write must change nothing");
}

async fn a_prefix_guards_replacing(key: Key<impl Store>) {
    let rule = "`AbsentOrPrefix` must succeed on an absent record, whatever its prefix";
    assert_eq!(key.write(b"a\0%c", LONG, Some(b"other")).await, Write::Done, "{rule}");
    for wrong in [&b"b"[..], b"a\0b", b"%c", b"a\0%c!", b"%", b"."] {
        let rule = "a record that does not start with the prefix must block the write";
        assert_eq!(key.write(b"new", LONG, Some(wrong)).await, blocked_by(b"a\0%c"), "{rule}");
    }
    for (prefix, record) in [(&b"a\0"[..], b"two"), (b"two", b"end")] {
        let rule = "a record that starts with the prefix must be replaced";
        assert_eq!(key.write(record, LONG, Some(prefix)).await, Write::Done, "{rule}");
        assert_eq!(key.record().await.unwrap(), &record[..], "{rule}");
    }
}

async fn a_prefix_alone_needs_a_live_record(key: Key<impl Store>) {
    let replace = async |prefix| key.write_if(b"new", LONG, Condition::Prefix(prefix)).await;
    let rule = "`Prefix` must write nothing where there is no live record";
    assert_eq!((replace(b"").await, key.read().await), (Write::Missing, None), "{rule}");
    key.write(b"old", SHORT, None).await;
    sleep(SHORT * 2).await;
    assert_eq!((replace(b"old").await, key.read().await), (Write::Missing, None), "{rule}");
    key.write(b"old", LONG, None).await;
    assert_eq!(replace(b"ld").await, blocked_by(b"old"), "`Prefix` must check the prefix");
    assert_eq!(replace(b"ol").await, Write::Done, "`Prefix` must replace a record that has it");
    assert_eq!(key.record().await.unwrap(), &b"new"[..], "`Prefix` must write its record");
}

async fn a_prefix_guards_removing(key: Key<impl Store>) {
    assert!(!key.remove(b"abc").await, "an absent record cannot be removed");
    key.write(b"abc", LONG, None).await;
    let rule = "a record that does not start with the prefix must stay";
    assert!(!key.remove(b"bc").await && !key.remove(b"abcd").await, "{rule}");
    assert!(key.record().await.is_some(), "{rule}");
    let rule = "a record that starts with the prefix must be removed";
    assert!(key.remove(b"ab").await, "{rule}");
    assert_eq!(key.write(b"new", LONG, None).await, Write::Done, "{rule}");
}

async fn bytes_come_back_whole(key: Key<impl Store>) {
    let large: Vec<u8> = (0..=255).cycle().take(crate::engine::MAX_RESPONSE_BYTES + 1000).collect();
    key.write(&large, LONG, None).await;
    let rule = "a record of any bytes, and of over 3 MiB, must come back unchanged";
    assert!(key.record().await.is_some_and(|record| record == large), "{rule}");
    assert!(key.write(b"new", LONG, None).await == Write::Blocked(large.into()), "{rule}");
}

async fn lifetimes_are_kept(key: Key<impl Store>) {
    let has_left = async |lifetime: Duration| {
        let remaining = key.read().await.expect("the record vanished").remaining;
        (lifetime - Duration::from_secs(20)..=lifetime).contains(&remaining)
    };
    let decades = Duration::from_secs(2 * 3650 * 24 * 60 * 60);
    key.write(b"one", decades, None).await;
    assert!(has_left(decades).await, "`remaining` must start at the lifetime, be it 20 years");
    key.write(b"two", LONG, Some(b"one")).await;
    assert!(has_left(LONG).await, "replacing a record must replace its lifetime");
    key.write(b"three", decades, None).await;
    key.write(b"three", decades, Some(b"other")).await;
    sleep(SHORT).await;
    assert!(has_left(LONG - SHORT / 2).await, "`remaining` must fall, blocked writes or not");
}

async fn an_expired_record_is_absent(keys: [Key<impl Store>; 3]) {
    for key in &keys {
        key.write(b"old", SHORT, None).await;
    }
    sleep(SHORT * 2).await;
    let [read, removed, written] = keys;
    let rule = "an expired record must be absent";
    assert_eq!(read.read().await, None, "{rule}");
    assert!(!removed.remove(b"old").await, "{rule}");
    assert_eq!(written.write(b"new", LONG, None).await, Write::Done, "{rule}");
}

async fn every_byte_of_an_id_counts(key: Key<impl Store>) {
    key.write(b"one", LONG, None).await;
    for at in 0..16 {
        let mut id = *key.id.as_bytes();
        id[at] ^= 1;
        let neighbour = Key { store: Arc::clone(&key.store), id: RecordId::from_bytes(id) };
        assert_eq!(neighbour.read().await, None, "ids that differ must not share a record");
    }
}

async fn one_of_many_racers_wins(key: Key<impl Store>) {
    let key = Arc::new(key);
    // First for an absent record, then to replace the one that won.
    for round in 0..2 {
        let mut racers = JoinSet::new();
        for racer in 0..24 {
            let key = Arc::clone(&key);
            racers.spawn(async move {
                let replaces = (round == 1).then_some(&[0][..]);
                ([round, racer], key.write(&[round, racer], LONG, replaces).await)
            });
        }
        let results = racers.join_all().await;
        let winner = key.record().await.expect("no racer's record was kept");
        for (record, result) in results {
            let won = winner == record[..];
            let expected = if won { Write::Done } else { Write::Blocked(winner.clone()) };
            assert_eq!(result, expected, "of writes that race, one must win and block the rest");
        }
    }
}
