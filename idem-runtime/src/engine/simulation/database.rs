//! The store at the far end of the links: records, transactions and the handlers' own table.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;

use super::{Time, history::is_final};
use crate::{
    identity::RecordId,
    store::{Commit, Committed, Condition, Entry, Hold, Position, Scheduled, StoreError, Write},
};

/// A store that undoes one of the engine's safeguards, as if the engine lacked it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    /// A write that names an owner replaces any record.
    IgnoresOwners,
    /// A renewal is acknowledged and changes nothing.
    IgnoresRenewals,
    /// A renewal is acknowledged even if the key has a new owner, as if a slow claim or a late
    /// owner went on without asking.
    ConfirmsLostLeases,
    /// A write that needs its owner's record also succeeds where there is none.
    IgnoresAbsence,
    /// Nothing is ever removed.
    NeverRemoves,
    /// A commit keeps the handler's writes alone.
    CommitsNoRecord,
    /// The index takes entries and shows none.
    ListsNothing,
    /// A key's release is acknowledged and changes nothing, so a decision in it is lost.
    IgnoresReleases,
    /// Not the store: the engine is given a far longer deadline than the route's.
    IgnoresDeadlines,
    /// Not the store: the engine is given half of the route's deadline.
    HalvesDeadlines,
    /// Not the store: the engine is given no settle time.
    NeverSettles,
    /// Not the store: the engine is handed a value for each call that fails.
    HidesErrors,
    /// Not the store: each try asks for every call's value and throws it away, so none lies unread.
    ExcusesUnreadSteps,
}

#[derive(Default)]
pub(super) struct Database {
    pub(super) sabotage: Option<Sabotage>,
    /// Every version of each record, the oldest first. A removal is one that has already expired.
    records: BTreeMap<[u8; 16], Vec<Version>>,
    /// While this is set, reads miss the writes of that long ago or less, as on a standby.
    pub(super) lag: Option<Time>,
    /// An id whose answer has expired by the time that any former owner writes again.
    pub(super) short_lived: Option<RecordId>,
    /// A transaction's number is its place here.
    transactions: Vec<Open>,
    /// Each entry with its list, its key and when it is due. Keys are random, so entries stay in
    /// the order of their first use.
    index: Vec<((u64, u64), Option<Due>)>,
}

pub(super) type Due = (Time, Bytes);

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

    fn put(&mut self, id: RecordId, record: Bytes, life: Range<Time>) {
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
            self.short_lived == Some(id) && is_former_owner && is_final(found.record[1].into())
        };
        if self.read(now, id).is_none_or(|found| has_expired(&found)) {
            if !condition.allows_absent() && self.sabotage != Some(Sabotage::IgnoresAbsence) {
                return self.read(now, id).map_or(Write::Missing, |it| Write::Blocked(it.record));
            }
        } else if let Some(found) = self.in_the_way(now, id, replaces) {
            let confirms = is_renewal && self.sabotage == Some(Sabotage::ConfirmsLostLeases);
            return if confirms { Write::Done } else { Write::Blocked(found.record) };
        }
        let is_ignored = match self.sabotage {
            Some(Sabotage::IgnoresRenewals) => is_renewal,
            Some(Sabotage::IgnoresReleases) => record[1] == b'f',
            _ => false,
        };
        if !is_ignored {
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

    pub(super) fn index_entry(&mut self, list: u64, key: u64) -> &mut Option<Due> {
        let known = self.index.iter().position(|(known, _)| *known == (list, key));
        let place = known.unwrap_or_else(|| {
            self.index.push(((list, key), None));
            self.index.len() - 1
        });
        &mut self.index[place].1
    }

    /// A list's entries, with the earliest first. Their `due_in` is left at zero.
    pub(super) fn listed(&self, list: u64) -> Vec<Scheduled> {
        let entries = self.index.iter().filter(|((of, _), _)| *of == list);
        let entries = entries.filter(|_| self.sabotage != Some(Sabotage::ListsNothing));
        let scheduled = entries.filter_map(|((_, key), entry)| {
            let (due_at, entry) = entry.clone()?;
            Some(Scheduled::new(Position { due_at, key: *key }, Duration::ZERO, entry))
        });
        let mut scheduled: Vec<_> = scheduled.collect();
        scheduled.sort_by_key(|it| it.position.due_at);
        scheduled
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
        let Some(Commit { what: Committed::Record { id, record, lifetime, replaces }, .. }) =
            record
        else {
            return Ok(());
        };
        match self.write(
            now,
            *id,
            &Bytes::copy_from_slice(record),
            *lifetime,
            replaces.as_deref().map_or(Condition::Absent, Condition::AbsentOrPrefix),
        ) {
            Write::Done => Ok(()),
            _ => Err(StoreError::Rejected("a record is in the way".into())),
        }
    }
}
