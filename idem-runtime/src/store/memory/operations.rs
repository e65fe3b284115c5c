//! Operations in memory. One lock covers them all, and is taken before that of a record's shard.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    ops::Bound,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use hashbrown::HashMap;

use super::{Memory, Tick};
use crate::{
    identity::RecordId,
    store::{
        Condition, Priority, Put, Source, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, Expects, KeyRecord, Loaded, Next, OperationId,
            Operations, Position, Reply, Save, State, Stored, Which,
        },
    },
};

/// What an operation takes beyond its bytes, in its table and its indexes.
const OVERHEAD: usize = 400;
/// The same for a checkpoint or a tag.
const PART_OVERHEAD: usize = 48;

#[derive(Default)]
pub(super) struct Table {
    rows: BTreeMap<OperationId, Row>,
    timelines: HashMap<Timeline, BTreeSet<(Tick, OperationId)>>,
    found: HashMap<Among, BTreeSet<Position>>,
    subjects: HashMap<RecordId, OperationId>,
    bytes: usize,
}

/// Operations in the order of their times.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Timeline {
    Queue(u64),
    Deletions,
}

#[derive(Default)]
struct Row {
    began_at: i64,
    version: u64,
    body: Bytes,
    next: Option<(Timeline, Tick)>,
    has_lease: bool,
    list: Option<u64>,
    tags: Vec<u64>,
    subject: Option<RecordId>,
    holds_subject: bool,
    checkpoints: Vec<Bytes>,
}

fn after(now: Tick, delay: Duration) -> Tick {
    now.saturating_add(delay.as_millis() as Tick)
}

fn shared(bodies: Vec<Arc<[u8]>>) -> impl Iterator<Item = Bytes> {
    bodies.into_iter().map(Bytes::from_owner)
}

fn size_of_checkpoint(checkpoint: &[u8]) -> usize {
    checkpoint.len() + PART_OVERHEAD
}

impl Row {
    fn set(&mut self, state: State, now: Tick) {
        (self.version, self.body) = (state.version, Bytes::from_owner(state.body));
        (self.list, self.holds_subject) = (state.list, state.holds_subject);
        self.tags = state.tags.unwrap_or_else(|| std::mem::take(&mut self.tags));
        self.has_lease = matches!(state.next, Next::Leased { .. });
        self.next = match state.next {
            Next::Leased { queue, lease: delay } | Next::Due { queue, after: delay } => {
                Some((Timeline::Queue(queue), after(now, delay)))
            }
            Next::Deleted { after: delay } => Some((Timeline::Deletions, after(now, delay))),
            Next::Idle => None,
        };
    }

    fn is_leased(&self, now: Tick) -> bool {
        self.has_lease && self.next.is_some_and(|(_, until)| until > now)
    }

    fn places(&self) -> impl Iterator<Item = Among> {
        self.list.map(Among::List).into_iter().chain(self.tags.iter().copied().map(Among::Tag))
    }

    fn size(&self) -> usize {
        let checkpoints: usize = self.checkpoints.iter().map(|it| size_of_checkpoint(it)).sum();
        OVERHEAD + self.body.len() + self.tags.len() * PART_OVERHEAD + checkpoints
    }

    fn stored(&self, id: OperationId, now: Tick) -> Stored {
        Stored {
            position: Position { began_at: self.began_at, id },
            age: Duration::from_millis((now as i64).abs_diff(self.began_at)),
            version: self.version,
            is_leased: self.is_leased(now),
            body: self.body.clone(),
        }
    }
}

impl Table {
    fn insert(&mut self, id: OperationId, row: Row) {
        if let Some((timeline, at)) = row.next {
            self.timelines.entry(timeline).or_default().insert((at, id));
        }
        for among in row.places() {
            self.found.entry(among).or_default().insert(Position { began_at: row.began_at, id });
        }
        self.bytes += row.size();
        self.rows.insert(id, row);
    }

    fn remove(&mut self, id: OperationId) -> Option<Row> {
        let row = self.rows.remove(&id)?;
        if let Some((timeline, at)) = row.next {
            self.timelines.entry(timeline).or_default().remove(&(at, id));
        }
        for among in row.places() {
            let positions = self.found.entry(among).or_default();
            positions.remove(&Position { began_at: row.began_at, id });
            if positions.is_empty() {
                self.found.remove(&among);
            }
        }
        self.bytes -= row.size();
        Some(row)
    }

    /// Changes a row, and keeps the indexes in step.
    fn update(&mut self, id: OperationId, change: impl FnOnce(&mut Row)) {
        if let Some(mut row) = self.remove(id) {
            change(&mut row);
            self.insert(id, row);
        }
    }

    fn first(&self, timeline: Timeline) -> Option<(Tick, OperationId)> {
        self.timelines.get(&timeline)?.first().copied()
    }

    fn delete_expired(&mut self, now: Tick) {
        while let Some((_, id)) = self.first(Timeline::Deletions).filter(|(at, _)| *at <= now) {
            let subject = self.remove(id).and_then(|row| row.subject);
            if let Some(subject) = subject.filter(|it| self.subjects.get(it) == Some(&id)) {
                self.subjects.remove(&subject);
            }
        }
    }

    fn latest(&self, key: RecordId) -> Option<OperationId> {
        let last = self.rows.range(..=OperationId { key, number: u32::MAX }).next_back();
        last.map(|(id, _)| *id).filter(|id| id.key == key)
    }

    /// Calls `and_then` on the row, if this is the send that changes it.
    fn save(&mut self, save: Save, now: Tick, and_then: impl FnOnce(&mut Row)) -> Changed {
        let Save { id, expects, state, checkpoints } = save;
        let Some(row) = self.rows.get(&id) else { return Changed::Conflict };
        if row.version == state.version {
            return Changed::Done;
        }
        let is_held = matches!(expects, Expects::Unleased(_)) && row.is_leased(now);
        let is_taken =
            !checkpoints.bodies.is_empty() && checkpoints.first as usize != row.checkpoints.len();
        if row.version != expects.version() || is_held || is_taken {
            return Changed::Conflict;
        }
        self.update(id, |row| {
            row.set(state, now);
            row.checkpoints.extend(shared(checkpoints.bodies));
            and_then(row);
        });
        Changed::Done
    }
}

impl Memory {
    fn with_operations<T>(&self, call: impl FnOnce(&mut Table, Tick) -> T) -> T {
        let table = &mut *self.operations.lock();
        let (before, now) = (table.bytes, self.now());
        table.delete_expired(now);
        let value = call(table, now);
        self.used.fetch_add(table.bytes.wrapping_sub(before), Relaxed);
        value
    }

    pub(super) fn delete_expired_operations(&self) {
        self.with_operations(|_, _| ());
    }

    fn reply<T: Send + 'static>(&self, call: impl FnOnce(&mut Table, Tick) -> T) -> Reply<'_, T> {
        Box::pin(ready(Ok(self.with_operations(call))))
    }

    fn write_key(&self, key: RecordId, record: &KeyRecord, condition: Condition<'_>) -> bool {
        let put = Put::new(key, &record.record, record.lifetime).condition(condition);
        matches!(self.write(put.priority(Priority::Outcome)), Ok(Write::Done))
    }

    fn key_meets(&self, key: RecordId, condition: Condition<'_>, now: Tick) -> bool {
        let shard = self.shard(key).lock();
        let live = shard.slots.get(&key).filter(|slot| slot.expiry > now);
        condition.is_met_by(live.map(|slot| &*slot.record))
    }
}

impl Operations for Memory {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        let Begin { id, replaces, record, age, subject, state, checkpoints } = begin;
        self.reply(|table, now| {
            if table.rows.get(&id).is_some_and(|row| row.version == state.version) {
                return Changed::Done;
            }
            let condition = replaces.as_deref().map_or(Condition::Absent, Condition::Prefix);
            if table.latest(id.key) >= Some(id) || !self.key_meets(id.key, condition, now) {
                return Changed::Conflict;
            }
            let holder = subject.and_then(|subject| table.rows.get(table.subjects.get(&subject)?));
            if holder.is_some_and(|holder| holder.holds_subject) {
                return Changed::SubjectTaken;
            }
            if !self.write_key(id.key, &record, condition) {
                return Changed::Conflict;
            }
            let began_at = now as i64 - age.as_millis() as i64;
            let checkpoints = shared(checkpoints.bodies).collect();
            let mut row = Row { began_at, subject, checkpoints, ..Row::default() };
            row.set(state, now);
            table.subjects.extend(subject.map(|subject| (subject, id)));
            table.insert(id, row);
            Changed::Done
        })
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        let Checkpoint { id, position, body } = checkpoint;
        self.reply(|table, _| {
            let Some(row) = table.rows.get_mut(&id).filter(|row| row.version == version) else {
                return Changed::Conflict;
            };
            if position as usize == row.checkpoints.len() {
                table.bytes += size_of_checkpoint(&body);
                row.checkpoints.push(Bytes::from_owner(body));
                return Changed::Done;
            }
            let is_resend = row.checkpoints.get(position as usize).is_some_and(|it| **it == *body);
            if is_resend { Changed::Done } else { Changed::Conflict }
        })
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        self.reply(|table, now| {
            let row = table.rows.get(&id).filter(|row| row.version == version);
            let Some((timeline, _)) = row.and_then(|row| row.next) else {
                return Changed::Conflict;
            };
            let next = Some((timeline, after(now, lease)));
            table.update(id, |row| (row.next, row.has_lease) = (next, true));
            Changed::Done
        })
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        self.reply(|table, now| table.save(save, now, |_| ()))
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        let key = save.id.key;
        self.reply(|table, now| {
            table.save(save, now, |row| {
                row.checkpoints.retain(Bytes::is_empty);
                row.checkpoints.shrink_to_fit();
                self.write_key(key, &record, Condition::AbsentOrPrefix(&[]));
            })
        })
    }

    fn load(&self, which: Which, _: Source) -> Reply<'_, Option<Loaded>> {
        self.reply(|table, now| {
            let id = match which {
                Which::Id(id) => id,
                Which::Key(key) => table.latest(key)?,
                Which::Subject(subject) => *table.subjects.get(&subject)?,
            };
            let row = table.rows.get(&id)?;
            Some(Loaded { stored: row.stored(id, now), checkpoints: row.checkpoints.clone() })
        })
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.reply(|table, now| {
            let (at, _) = table.first(Timeline::Queue(queue))?;
            Some(Due { at: at as i64, after: Duration::from_millis(at.saturating_sub(now)) })
        })
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        let timeline = Timeline::Queue(queue);
        self.reply(|table, now| {
            let queued = table.timelines.get(&timeline).into_iter().flatten();
            let due = queued.take_while(|(at, _)| *at <= now).take(limit);
            let ids: Vec<_> = due.map(|(_, id)| *id).collect();
            let next = Some((timeline, after(now, hold)));
            for id in &ids {
                table.update(*id, |row| (row.next, row.has_lease) = (next, false));
            }
            ids
        })
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.reply(|table, now| {
            let positions = table.found.get(&among).into_iter().flat_map(|all| all.range(range));
            positions.take(limit).map(|at| table.rows[&at.id].stored(at.id, now)).collect()
        })
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.reply(|table, _| table.found.get(&Among::List(list)).map_or(0, |all| all.len() as u64))
    }
}
