//! The store at the far end of the links: its records, its index and its transactions.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;

use super::{Time, history::is_final, sabotage::Sabotage, table::Table};
use crate::{
    identity::RecordId,
    store::{Commit, Committed, Condition, Entry, Hold, StoreError, Write},
};

#[derive(Default)]
pub(super) struct Database {
    pub(super) sabotage: Option<Sabotage>,
    /// Every version of each record, the oldest first. A removal is one that has already expired.
    records: BTreeMap<[u8; 16], Vec<Version>>,
    /// While this is set, reads miss the writes of that long ago or less, as on a standby.
    pub(super) lag: Option<Time>,
    /// The ids whose answers have expired by the time that any former owner writes again.
    pub(super) short_lived: Vec<RecordId>,
    /// The operations as they were after each millisecond with a write, the oldest first.
    pub(super) tables: Vec<(Time, Table)>,
    /// The calls that the store's contract does not allow.
    pub(super) misuses: Vec<String>,
    /// A transaction's number is its place here.
    transactions: Vec<Open>,
    /// Each entry, by its list and its key.
    pub(super) index: BTreeMap<(u64, u64), Bytes>,
}

struct Version {
    record: Bytes,
    life: Range<Time>,
}

struct Open {
    holds: Option<RecordId>,
    until: Time,
}

/// The reply to [`Database::begin`].
pub(super) enum Began {
    Open(usize),
    Locked,
    Found(Entry),
}

impl Database {
    pub(super) fn new(sabotage: Option<Sabotage>) -> Self {
        Self { sabotage, ..Self::default() }
    }

    pub(super) fn has(&self, sabotage: Sabotage) -> bool {
        self.sabotage == Some(sabotage)
    }

    pub(super) fn read(&self, now: Time, id: RecordId) -> Option<Entry> {
        let is_seen = |it: &&Version| self.lag.is_none_or(|lag| it.life.start + lag < now);
        let Version { record, life } = self.records.get(id.as_bytes())?.iter().rfind(is_seen)?;
        (life.end > now).then(|| Entry::new(record.clone(), Duration::from_millis(life.end - now)))
    }

    /// The letter of each record that is alive.
    pub(super) fn live_kinds(&self, now: Time) -> Vec<char> {
        let live = self.records.keys().filter_map(|id| self.read(now, RecordId::from_bytes(*id)));
        let mut kinds: Vec<_> = live.map(|entry| entry.record[1].into()).collect();
        kinds.sort();
        kinds
    }

    pub(super) fn put(&mut self, id: RecordId, record: Bytes, life: Range<Time>) {
        self.records.entry(*id.as_bytes()).or_default().push(Version { record, life });
    }

    fn in_the_way(&self, now: Time, id: RecordId, replaces: Option<&[u8]>) -> Option<Entry> {
        let unchecked = self.sabotage == Some(Sabotage::IgnoresOwners);
        let yields = |record: &[u8]| replaces.is_some_and(|it| unchecked || record.starts_with(it));
        self.read(now, id).filter(|found| !yields(&found.record))
    }

    pub(super) fn write(
        &mut self,
        now: Time,
        id: RecordId,
        record: &Bytes,
        lifetime: Duration,
        condition: Condition,
    ) -> Write {
        let replaces = condition.prefix();
        let is_renewal = replaces.is_some_and(|owner| record.starts_with(owner));
        let has_expired = |found: &Entry| {
            let is_former_owner = replaces.is_some_and(|own| !found.record.starts_with(own));
            self.short_lived.contains(&id) && is_former_owner && is_final(found.record[1].into())
        };
        if self.read(now, id).is_none_or(|found| has_expired(&found)) {
            if !condition.allows_absent() && self.sabotage != Some(Sabotage::IgnoresAbsence) {
                return self.read(now, id).map_or(Write::Missing, |it| Write::Blocked(it.record));
            }
        } else if let Some(found) = self.in_the_way(now, id, replaces) {
            let confirms = is_renewal && self.sabotage == Some(Sabotage::ConfirmsLostLeases);
            return if confirms { Write::Done } else { Write::Blocked(found.record) };
        }
        if !(is_renewal && self.has(Sabotage::IgnoresRenewals)) {
            self.put(id, record.clone(), now..now + lifetime.as_millis() as Time);
        }
        Write::Done
    }

    pub(super) fn remove(&mut self, now: Time, id: RecordId, prefix: &[u8]) -> bool {
        let removes = self.sabotage != Some(Sabotage::NeverRemoves)
            && self.read(now, id).is_some_and(|found| found.record.starts_with(prefix));
        if removes {
            self.put(id, Bytes::new(), now..now);
        }
        removes
    }

    pub(super) fn begin(&mut self, now: Time, hold: Option<&Hold>, lease: Duration) -> Began {
        if let Some(Hold { id, replaces }) = hold {
            if let Some(found) = self.in_the_way(now, *id, replaces.as_deref()) {
                return Began::Found(found);
            }
            if self.transactions.iter().any(|open| open.holds == Some(*id) && open.until > now) {
                return Began::Locked;
            }
        }
        let until = now + lease.as_millis() as Time;
        self.transactions.push(Open { holds: hold.map(|hold| hold.id), until });
        Began::Open(self.transactions.len() - 1)
    }

    pub(super) fn roll_back(&mut self, transaction: usize) {
        self.transactions[transaction].until = 0;
    }

    pub(super) fn commit(
        &mut self,
        now: Time,
        transaction: usize,
        record: Option<&Commit>,
    ) -> Result<(), StoreError> {
        if std::mem::take(&mut self.transactions[transaction].until) <= now {
            return Err(StoreError::Interrupted("the transaction has ended".into()));
        }
        let record = record.filter(|_| self.sabotage != Some(Sabotage::CommitsNoRecord));
        let is_stored = match record.map(|commit| &commit.what) {
            None => true,
            Some(Committed::Checkpoint(checkpoint)) => {
                let taken = self
                    .row(now, checkpoint.id)
                    .and_then(|it| it.checkpoints.get(&checkpoint.position));
                let passes =
                    self.has(Sabotage::IgnoresFences) && taken.is_some_and(Bytes::is_empty);
                passes || self.insert_checkpoint(now, checkpoint)
            }
            Some(Committed::Record { id, record, lifetime, replaces }) => {
                let condition =
                    replaces.as_deref().map_or(Condition::Absent, Condition::AbsentOrPrefix);
                self.write(now, *id, &Bytes::copy_from_slice(record), *lifetime, condition)
                    == Write::Done
            }
        };
        is_stored
            .then_some(())
            .ok_or_else(|| StoreError::Rejected("something is in the way".into()))
    }
}
