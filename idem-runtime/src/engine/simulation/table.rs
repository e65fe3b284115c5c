//! The database's operations. This follows the contract's text, and shares no code with a real store.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;

use super::{Time, database::Database, sabotage::Sabotage};
use crate::{
    identity::RecordId,
    store::{
        Condition,
        operations::{
            Among, Begin, Changed, Checkpoint, Checkpoints, Due, Expects, KeyRecord, Loaded, Next,
            OperationId, Position, Save, State, Stored, Which,
        },
    },
};

#[derive(Clone, Default)]
pub(super) struct Table {
    rows: BTreeMap<OperationId, Row>,
    /// The last operation that has begun with each subject.
    subjects: BTreeMap<RecordId, OperationId>,
}

#[derive(Clone)]
pub(super) struct Row {
    pub(super) began_at: i64,
    pub(super) state: State,
    /// When the time in `state.next` started.
    since: Time,
    tags: Vec<u64>,
    pub(super) checkpoints: BTreeMap<u32, Bytes>,
}

fn millis(span: Duration) -> Time {
    span.as_millis() as Time
}

impl Row {
    /// Its queue, and when it is due there.
    pub(super) fn due(&self) -> Option<(u64, Time)> {
        match self.state.next {
            Next::Leased { queue, lease: after } | Next::Due { queue, after } => {
                Some((queue, self.since + millis(after)))
            }
            Next::Idle | Next::Deleted { .. } => None,
        }
    }

    fn is_deleted(&self, now: Time) -> bool {
        matches!(self.state.next, Next::Deleted { after } if self.since + millis(after) + DELETION_LAG <= now)
    }

    fn is_leased(&self, now: Time) -> bool {
        matches!(self.state.next, Next::Leased { lease, .. } if now < self.since + millis(lease))
    }

    fn add(&mut self, Checkpoints { first, bodies }: &Checkpoints) {
        self.checkpoints.extend((*first..).zip(bodies.iter().map(|it| Bytes::copy_from_slice(it))));
    }

    fn stored(&self, id: OperationId, now: Time) -> Stored {
        Stored {
            position: Position { began_at: self.began_at, id },
            age: Duration::from_millis((now as i64).abs_diff(self.began_at)),
            version: self.state.version,
            is_leased: self.is_leased(now),
            body: Bytes::copy_from_slice(&self.state.body),
        }
    }
}

/// How late an operation is deleted.
const DELETION_LAG: Time = 60_000;

impl Database {
    /// The operations as a read finds them.
    pub(super) fn rows(&self, now: Time) -> impl DoubleEndedIterator<Item = (&OperationId, &Row)> {
        let table = self.table_seen(now).into_iter();
        table.flat_map(|table| &table.rows).filter(move |(_, row)| !row.is_deleted(now))
    }

    fn table_seen(&self, now: Time) -> Option<&Table> {
        let is_seen = |(at, _): &&(Time, Table)| self.lag.is_none_or(|lag| at + lag < now);
        self.tables.iter().rfind(is_seen).map(|(_, table)| table)
    }

    pub(super) fn row(&self, now: Time, id: OperationId) -> Option<&Row> {
        self.table_seen(now)?.rows.get(&id).filter(|row| !row.is_deleted(now))
    }

    /// The table to write to. A standby keeps seeing the earlier ones for a while.
    fn table(&mut self, now: Time) -> &mut Table {
        if self.tables.last().is_none_or(|(at, _)| *at < now) {
            let table = self.tables.last().map(|(_, table)| table.clone());
            self.tables.push((now, table.unwrap_or_default()));
        }
        &mut self.tables.last_mut().unwrap().1
    }

    fn row_mut(&mut self, now: Time, id: OperationId) -> &mut Row {
        self.table(now).rows.get_mut(&id).unwrap()
    }

    fn write_key(&mut self, now: Time, key: RecordId, KeyRecord { record, lifetime }: &KeyRecord) {
        self.put(key, Bytes::copy_from_slice(record), now..now + millis(*lifetime));
    }

    fn expect_no_gap(&mut self, now: Time, id: OperationId, position: u32) {
        if self.row(now, id).is_some_and(|row| position as usize != row.checkpoints.len()) {
            self.misuses.push(format!("checkpoint {position} leaves a gap, at {now}"));
        }
    }

    pub(super) fn begin_operation(&mut self, now: Time, begin: &Begin) -> Changed {
        let Begin { id, replaces, record, age, subject, state, checkpoints } = begin;
        if self.row(now, *id).is_some_and(|row| row.state.version == state.version) {
            return Changed::Done;
        }
        let condition = replaces.as_deref().map_or(Condition::Absent, Condition::Prefix);
        let is_expected = condition
            .is_met_by(self.read(now, id.key).as_ref().map(|it| &*it.record))
            && !self.rows(now).any(|(other, _)| other.key == id.key && other >= id);
        if !is_expected && !self.has(Sabotage::BeginsOverAnything) {
            return Changed::Conflict;
        }
        let last = subject.and_then(|it| self.table_seen(now)?.subjects.get(&it).copied());
        let is_held =
            last.and_then(|it| self.row(now, it)).is_some_and(|it| it.state.holds_subject);
        if is_held && !self.has(Sabotage::SharesSubjects) {
            return Changed::SubjectTaken;
        }
        let mut row = Row {
            began_at: now as i64 - millis(*age) as i64,
            state: state.clone(),
            since: now,
            tags: state.tags.clone().unwrap_or_default(),
            checkpoints: BTreeMap::new(),
        };
        row.add(checkpoints);
        let table = self.table(now);
        table.rows.insert(*id, row);
        table.subjects.extend(subject.map(|subject| (subject, *id)));
        self.write_key(now, id.key, record);
        Changed::Done
    }

    pub(super) fn append(&mut self, now: Time, version: u64, checkpoint: &Checkpoint) -> Changed {
        let Some(row) = self.row(now, checkpoint.id) else { return Changed::Conflict };
        let is_own =
            row.checkpoints.get(&checkpoint.position).is_none_or(|it| **it == *checkpoint.body);
        if row.state.version != version || !is_own {
            let confirms = self.has(Sabotage::ConfirmsLostAppends);
            return if confirms { Changed::Done } else { Changed::Conflict };
        }
        self.insert_checkpoint(now, checkpoint);
        Changed::Done
    }

    /// Says whether its position was free. As in a transaction, nothing else is asked.
    pub(super) fn insert_checkpoint(&mut self, now: Time, checkpoint: &Checkpoint) -> bool {
        let Checkpoint { id, position, body } = checkpoint;
        let is_free = self.row(now, *id).is_some_and(|row| !row.checkpoints.contains_key(position));
        if is_free {
            self.expect_no_gap(now, *id, *position);
            self.row_mut(now, *id).checkpoints.insert(*position, Bytes::copy_from_slice(body));
        }
        is_free
    }

    pub(super) fn renew(
        &mut self,
        now: Time,
        id: OperationId,
        version: u64,
        lease: Duration,
    ) -> Changed {
        let row = self.row(now, id).filter(|row| row.state.version == version);
        let Some((queue, _)) = row.and_then(Row::due) else {
            let confirms = self.has(Sabotage::ConfirmsLostOperations);
            return if confirms { Changed::Done } else { Changed::Conflict };
        };
        if !self.has(Sabotage::RenewsNothing) {
            let row = self.row_mut(now, id);
            (row.state.next, row.since) = (Next::Leased { queue, lease }, now);
        }
        Changed::Done
    }

    /// With a `record`, this is `finish`.
    pub(super) fn save(&mut self, now: Time, save: &Save, record: Option<&KeyRecord>) -> Changed {
        let Save { id, expects, state, checkpoints } = save;
        let Some(row) = self.row(now, *id) else { return Changed::Conflict };
        if row.state.version == state.version {
            return Changed::Done;
        }
        let is_stale = row.state.version != expects.version();
        let is_held = matches!(expects, Expects::Unleased(_)) && row.is_leased(now);
        let mut positions = (checkpoints.first..).take(checkpoints.bodies.len());
        let is_taken = positions.any(|position| row.checkpoints.contains_key(&position));
        if is_stale && !self.has(Sabotage::SavesOverAnyVersion) || is_held || is_taken {
            return Changed::Conflict;
        }
        let was_leased = row.is_leased(now);
        if state.holds_subject && !row.state.holds_subject {
            self.misuses.push(format!("a subject that was freed is held again, at {now}"));
        }
        let is_release = was_leased && !matches!(state.next, Next::Leased { .. });
        if is_release && record.is_none() && self.has(Sabotage::IgnoresReleases) {
            return Changed::Done;
        }
        if !checkpoints.bodies.is_empty() {
            self.expect_no_gap(now, *id, checkpoints.first);
        }
        let forgets_record = self.has(Sabotage::FinishesWithoutItsRecord);
        let keeps_values = self.has(Sabotage::FinishesWithItsValues);
        let row = self.row_mut(now, *id);
        (row.state, row.since) = (state.clone(), now);
        row.tags = state.tags.clone().unwrap_or_else(|| row.tags.clone());
        row.add(checkpoints);
        if let Some(record) = record {
            row.checkpoints.retain(|_, body| body.is_empty() || keeps_values);
            if !forgets_record {
                self.write_key(now, id.key, record);
            }
        }
        Changed::Done
    }

    pub(super) fn load(&self, now: Time, which: Which) -> Option<Loaded> {
        let id = match which {
            Which::Id(id) => id,
            Which::Key(key) => *self.rows(now).rfind(|(id, _)| id.key == key)?.0,
            Which::Subject(subject) => *self.table_seen(now)?.subjects.get(&subject)?,
        };
        let row = self.row(now, id)?;
        let mut checkpoints: Vec<_> = row.checkpoints.values().cloned().collect();
        if self.has(Sabotage::LoadsTooLittle) {
            checkpoints.iter_mut().skip(1).last().into_iter().for_each(Bytes::clear);
        }
        Some(Loaded { stored: row.stored(id, now), checkpoints })
    }

    /// The operations of a queue with their times, the earliest first.
    fn queued(&self, now: Time, queue: u64) -> Vec<(Time, OperationId)> {
        let due = self.rows(now).filter_map(|(id, row)| Some((row.due()?, *id)));
        let mut due: Vec<_> =
            due.filter(|((of, _), _)| *of == queue).map(|((_, at), id)| (at, id)).collect();
        due.sort();
        due
    }

    pub(super) fn next_due(&self, now: Time, queue: u64) -> Option<Due> {
        let (at, _) =
            *self.queued(now, queue).first().filter(|_| !self.has(Sabotage::HasNothingDue))?;
        Some(Due { at: at as i64, after: Duration::from_millis(at.saturating_sub(now)) })
    }

    pub(super) fn claim(
        &mut self,
        now: Time,
        queue: u64,
        limit: usize,
        hold: Duration,
    ) -> Vec<OperationId> {
        let due = self.queued(now, queue).into_iter().filter(|(at, _)| *at <= now).take(limit);
        let ids: Vec<_> = due.map(|(_, id)| id).collect();
        let forgets = self.has(Sabotage::ClaimsForGood);
        for id in &ids {
            let row = self.row_mut(now, *id);
            row.state.next = if forgets { Next::Idle } else { Next::Due { queue, after: hold } };
            row.since = now;
        }
        ids
    }

    pub(super) fn count(&self, now: Time, list: u64) -> u64 {
        self.rows(now).filter(|(_, row)| row.state.list == Some(list)).count() as u64
    }

    pub(super) fn find(
        &self,
        now: Time,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Vec<Stored> {
        let found = self.rows(now).filter(|(_, row)| match among {
            _ if self.has(Sabotage::FindsNothing) => false,
            Among::List(list) => row.state.list == Some(list),
            Among::Tag(tag) => row.tags.contains(&tag),
        });
        let mut found: Vec<_> = found.map(|(id, row)| row.stored(*id, now)).collect();
        found.retain(|it| Some(it.position) > after);
        found.sort_by_key(|it| it.position);
        found.truncate(limit);
        found
    }
}
