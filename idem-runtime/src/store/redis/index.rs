//! The index. Each list is a hash of entries. Earlier releases also keep a sorted set of due times
//! beside it, from which a deletion removes the entry too.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    RedisStore,
    batch::Reply,
    errors::Failure,
    node::Lane,
    parse,
    scripts::{DELETE_ENTRY, PUT_ENTRY},
};
use crate::store::{Index, Page, RecordPage, StoreError, index::PAGE_SIZE};

/// It is longer than any record's key, and within the same ACL pattern.
fn hash(list: u64) -> Vec<u8> {
    format!("idempotency:unfinished:{list:016x}").into()
}

/// The braces put it in the slot of the hash.
fn sorted_set(list: u64) -> Vec<u8> {
    [&b"idempotency:due:{"[..], &hash(list), b"}"].concat()
}

/// A sorted set orders members of equal score as text, so they all have the same width.
fn member(key: u64) -> String {
    format!("{key:020}")
}

fn confirmed(reply: Result<Reply, Failure>) -> Result<(), StoreError> {
    reply.and_then(Reply::confirmed).map(drop).map_err(Failure::of_steps)
}

impl Index for RedisStore {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let (hash, arguments) = (hash(list), (key, &*entry));
            confirmed(self.run(&PUT_ENTRY, &[&hash], Lane::Small, entry.len(), arguments).await)
        })
    }

    fn delete(&self, list: u64, key: u64) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let (hash, times, arguments) = (hash(list), sorted_set(list), (key, member(key)));
            confirmed(self.run(&DELETE_ENTRY, &[&hash, &times], Lane::Small, 0, arguments).await)
        })
    }

    fn scan(&self, list: u64, cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(async move {
            let hash = hash(list);
            let scan = redis::cmd("HSCAN").arg((&hash, cursor, "COUNT", PAGE_SIZE)).take();
            let (next, fields_and_entries): (u64, Vec<Vec<u8>>) =
                self.ask(&hash, scan).await.and_then(parse).map_err(Failure::of_steps)?;
            let entries = fields_and_entries.into_iter().skip(1).step_by(2).map(Into::into);
            Ok(Page::new(entries.collect(), (next != 0).then_some(next)))
        })
    }

    fn records(&self, cursor: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>> {
        Box::pin(async move { Ok(self.scan_records(cursor).await?) })
    }
}
