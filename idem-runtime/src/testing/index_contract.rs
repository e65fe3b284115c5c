//! The contract of [`Index`], as checks that run on any implementation.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::contract::{LONG, answer};
use crate::{
    identity::RecordId,
    store::{Index, Put, Store},
};

pub(super) async fn check(store: &impl Store, index: &dyn Index) {
    a_scan_returns_every_entry(index).await;
    every_record_is_found(store, index).await;
}

async fn a_scan_returns_every_entry(index: &dyn Index) {
    let list: u64 = rand::random();
    let put = |list, key, entry: Vec<u8>| {
        answer("put", move || index.put(list, key, entry.as_slice().into()))
    };
    let delete = |list, key| answer("delete", move || index.delete(list, key));
    let entry = |key: u64| key.to_le_bytes().to_vec();
    assert!(scan(index, list).await.is_empty(), "a list that was never written must be empty");

    // More than a page, with the least and the greatest key.
    let keys: Vec<u64> = (0..1100).map(|at| at * (u64::MAX / 1100)).chain([1, u64::MAX]).collect();
    put(list, 1, b"replaced".to_vec()).await;
    put(list ^ 1, 1, b"neighbour".to_vec()).await;
    stream::iter(keys.clone()).for_each_concurrent(16, |key| put(list, key, entry(key))).await;
    let expected = keys.iter().map(|key| Bytes::from(entry(*key))).collect();
    let rule = "a scan must return the last entry under each key of its list, and no other";
    assert!(scan(index, list).await == expected, "{rule}");

    stream::iter(keys).for_each_concurrent(16, |key| delete(list, key)).await;
    delete(list, 1).await;
    assert!(scan(index, list).await.is_empty(), "an entry that was deleted must be gone");
    assert_eq!(scan(index, list ^ 1).await.len(), 1, "a deletion must leave other lists alone");
    delete(list ^ 1, 1).await;
}

async fn every_record_is_found(store: &impl Store, index: &dyn Index) {
    let (id, record) =
        (RecordId::from_bytes(rand::random()), Arc::from(*b"sixteen bytes, and more"));
    answer("write", || store.write(Put::new(id, &record, LONG))).await;
    let mut cursor = None;
    loop {
        let page = answer("records", || index.records(cursor.clone())).await;
        if let Some((_, head)) = page.heads.iter().find(|(found, _)| *found == id) {
            return assert_eq!(head, &record[..16], "`records` must give each record's start");
        }
        cursor = Some(page.next.expect("`records` must find every live record"));
    }
}

async fn scan(index: &dyn Index, list: u64) -> BTreeSet<Bytes> {
    let (mut entries, mut next) = (BTreeSet::new(), Some(0));
    while let Some(cursor) = next {
        let page = answer("scan", || index.scan(list, cursor)).await;
        entries.extend(page.entries);
        next = page.next;
    }
    entries
}
