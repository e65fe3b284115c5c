//! Keeps the index of unfinished operations, and tidies up after those that have ended.
//!
//! - An operation is listed before its first step can have an effect. Each route has a list for
//!   each stage, in which an entry is due when something is next to be done.
//! - An entry that moves to another list takes a new key. So an entry is deleted only when it can
//!   never be needed again, and a deletion may come late or twice.
//! - An entry only leads to the operation. Whoever finds one that is out of date mends it.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join;

use super::log::Log;
use crate::{
    engine::{
        Engine,
        calls::{Calls, refusal},
        policy::LONGEST,
    },
    identity::RecordId,
    record::{
        link::Pointer,
        listing::{Listing, RouteEntry},
        status::Status,
    },
    refusal::Refusal,
    store::{Condition, Index, Put, Source, StoreError},
    telemetry,
};

/// For so long after a key has expired, its next operation gets other downstream keys.
pub(crate) const MEMORY: Duration = Duration::from_hours(7 * 24);
/// So long before a finished key expires, its absence already counts as its end and not as a loss.
const POINTER_LEAD: Duration = Duration::from_mins(5);

/// Where an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryKey {
    pub(super) list: u64,
    pub(super) key: u64,
}

impl Engine {
    pub(crate) fn index(&self) -> Result<&dyn Index, Refusal> {
        self.store.index().ok_or_else(|| {
            telemetry::misconfigured(
                "the store has no index of unfinished operations: implement `Store::index`, or \
                 pass it on in a store that wraps another",
            )
        })
    }

    pub(super) fn entry_of(&self, status: &Status) -> EntryKey {
        EntryKey {
            list: Listing::list(&self.namespace, &status.route, status.stage()),
            key: status.entry,
        }
    }

    /// How long spent links stay: as long as the key's answer, and then as long as an earlier
    /// owner may go on.
    pub(crate) fn spent_lifetime(&self, answer_left: Duration, lease: Duration) -> Duration {
        (answer_left + 2 * (lease + self.detached_timeout)).min(2 * LONGEST)
    }
}

impl Calls<'_> {
    /// Puts the entry of an operation of this `age`.
    pub(crate) async fn list(
        self,
        id: RecordId,
        status: &Status,
        age: Duration,
        due_in: Duration,
    ) -> Result<(), Refusal> {
        let (engine, due_in) = (self.engine, due_in.min(2 * LONGEST));
        let (index, EntryKey { list, key }) = (engine.index()?, engine.entry_of(status));
        let route = engine.watch.route(&status.route);
        if !route.is_registered() {
            self.register(&status.route).await?;
        }
        let entry = Listing { id, due: age + due_in, status: status.clone() }.encode(&engine.codec);
        let put = self.send("index", || index.put(list, key, Arc::clone(&entry), due_in)).await;
        put.map_err(|error| refusal(id, error))?;
        route.wake_in(due_in);
        Ok(())
    }

    /// Lets every instance find the route's lists, even after the route has gone.
    pub(super) async fn register(self, route: &str) -> Result<(), Refusal> {
        let (index, list, entry) = (
            self.engine.index()?,
            RouteEntry::list(&self.engine.namespace),
            RouteEntry(route.into()),
        );
        let put =
            self.send("index", || index.put(list, entry.key(), entry.encode(), LONGEST)).await;
        put.map_err(|error| refusal("index", error))?;
        self.engine.watch.route(route).note_registered(true);
        Ok(())
    }

    pub(super) async fn unlist(self, EntryKey { list, key }: EntryKey) -> Result<(), Refusal> {
        let index = self.engine.index()?;
        self.send("index", || index.delete(list, key))
            .await
            .map_err(|error| refusal("index", error))
    }

    /// Every entry of a list. It is for those that stay short.
    pub(crate) async fn scan_all(
        self,
        index: &dyn Index,
        list: u64,
    ) -> Result<Vec<bytes::Bytes>, StoreError> {
        let (mut entries, mut next) = (Vec::new(), Some(0));
        while let Some(cursor) = next {
            let page = self.send("index", || index.scan(list, cursor)).await?;
            entries.extend(page.entries);
            next = page.next;
        }
        Ok(entries)
    }

    /// The names of the routes that have had operations, in order.
    pub(crate) async fn routes(self, index: &dyn Index) -> Result<Vec<String>, StoreError> {
        let entries = self.scan_all(index, RouteEntry::list(&self.engine.namespace)).await?;
        let mut routes: Vec<_> =
            entries.iter().filter_map(|it| Some(RouteEntry::decode(it)?.0)).collect();
        routes.sort();
        routes.dedup();
        Ok(routes)
    }

    pub(crate) async fn pointer(
        self,
        id: RecordId,
        source: Source,
    ) -> Result<Option<(Pointer, Duration)>, Refusal> {
        let entry =
            self.read(Pointer::place(id), source).await.map_err(|error| refusal(id, error))?;
        Ok(entry.and_then(|entry| Some((Pointer::decode(id, entry.record)?, entry.remaining))))
    }

    /// Writes the pointer that outlasts a key which has `key_left` to live.
    pub(super) async fn point(
        self,
        id: RecordId,
        status: &Status,
        key_left: Duration,
        condition: Condition<'_>,
    ) -> Result<(), Refusal> {
        let lifetime = key_left + if status.options.key_recurs { MEMORY } else { Duration::ZERO };
        let pointer = pointer_to(status).encode();
        let put = Put::new(Pointer::place(id), &pointer, lifetime).condition(condition);
        self.write(put).await.map(drop).map_err(|error| refusal(id, error))
    }

    /// Tidies up after an operation that has ended. Its entry goes last, so that this is done again
    /// if it is cut short. `key_left` is the remaining lifetime of its key, unless that has gone.
    pub(super) async fn clean_up(
        self,
        id: RecordId,
        status: &Status,
        log: &Log,
        key_left: Option<Duration>,
        entries: &[EntryKey],
    ) -> Result<(), Refusal> {
        // A key that has gone may have been lost, and its pointer then keeps its downstream keys.
        let own = pointer_to(status).encode();
        let condition = key_left.map_or(Condition::Absent, |_| Condition::AbsentOrPrefix(&own));
        let key_left = key_left.unwrap_or_default();
        let spend =
            log.spend(self, self.engine.spent_lifetime(key_left, status.options.lease), true);
        // The pointer must count the key as ended by the time that it is, however late this lands.
        let sure_to_live = key_left - (key_left / 2).min(POINTER_LEAD);
        try_join(spend, self.point(id, status, sure_to_live, condition)).await?;
        for entry in entries {
            self.unlist(*entry).await?;
        }
        Ok(())
    }
}

fn pointer_to(status: &Status) -> Pointer {
    Pointer { log: status.log, epoch: status.epoch, is_forgotten: false }
}
