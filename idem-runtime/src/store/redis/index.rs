//! The index of unfinished operations. Each list is a hash of entries and a sorted set of their due
//! times, which a cluster keeps in one slot.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    RedisStore,
    batch::Reply,
    errors::Failure,
    node::Lane,
    parse,
    scripts::{DELETE_ENTRY, ENTRIES_BY_TIME, PUT_ENTRY},
};
use crate::store::{
    Index, Page, Position, RecordPage, Scheduled, StoreError, Window, index::PAGE_SIZE,
};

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
    fn put(
        &self,
        list: u64,
        key: u64,
        entry: Arc<[u8]>,
        due_in: Duration,
    ) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let (hash, times) = (hash(list), sorted_set(list));
            let arguments = (key, member(key), &*entry, due_in.as_millis());
            confirmed(
                self.run(&PUT_ENTRY, &[&hash, &times], Lane::Small, entry.len(), arguments).await,
            )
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

    fn by_time(
        &self,
        list: u64,
        window: Window,
    ) -> BoxFuture<'_, Result<Vec<Scheduled>, StoreError>> {
        Box::pin(async move {
            let (hash, times) = (hash(list), sorted_set(list));
            let after = window.after.map_or((0, String::new()), |at| (at.due_at, member(at.key)));
            let limit = u32::try_from(window.limit).unwrap_or(u32::MAX);
            let arguments = (after, u8::from(window.only_due), limit);
            let reply =
                self.run(&ENTRIES_BY_TIME, &[&hash, &times], Lane::Plain, 0, arguments).await;
            let (now, found): (u64, Vec<(u64, u64, Vec<u8>)>) =
                reply.and_then(parse).map_err(Failure::of_steps)?;
            let scheduled = found.into_iter().map(|(due_at, key, entry)| {
                let due_in = Duration::from_millis(due_at.saturating_sub(now));
                Scheduled::new(Position { due_at, key }, due_in, entry.into())
            });
            Ok(scheduled.collect())
        })
    }

    fn count(&self, list: u64) -> BoxFuture<'_, Result<u64, StoreError>> {
        Box::pin(async move {
            let hash = hash(list);
            let count = redis::cmd("HLEN").arg(&hash).take();
            self.ask(&hash, count).await.and_then(parse).map_err(Failure::of_steps)
        })
    }

    fn records(&self, cursor: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>> {
        Box::pin(async move { Ok(self.scan_records(cursor).await?) })
    }
}
