//! The calls that the checks make, and the arguments that they start from.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::{
    identity::RecordId,
    store::{
        Condition, Put, Source, Store, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Checkpoints, Description, Due, Expects, KeyRecord,
            Loaded, Next, OperationId, Operations, Position, Save, State, Stored, Which,
        },
    },
    testing::contract::{LONG, answer},
};

pub const HOUR: Duration = Duration::from_hours(1);
pub const DECADES: Duration = Duration::from_hours(20 * 365 * 24);
pub const FENCE: &[u8] = b"";

/// A store that has operations. Each call is sent again until it has an answer.
pub struct Probe<S> {
    store: Arc<S>,
    begun: Arc<Mutex<BTreeSet<OperationId>>>,
}

impl<S> Clone for Probe<S> {
    fn clone(&self) -> Self {
        Self { store: Arc::clone(&self.store), begun: Arc::clone(&self.begun) }
    }
}

pub fn new_key() -> RecordId {
    RecordId::from_bytes(rand::random())
}

pub fn state() -> State {
    let version: u64 = rand::random();
    State {
        version,
        body: version.to_le_bytes().into(),
        next: Next::Idle,
        list: None,
        tags: None,
        holds_subject: true,
        description: Description {
            namespace: "the contract's".into(),
            route: "POST /caf\u{e9}/{id}/\\%?$1".into(),
            stage: "forward",
            ending: None,
        },
    }
}

pub fn record(bytes: &[u8]) -> KeyRecord {
    KeyRecord { record: bytes.into(), lifetime: 10 * LONG }
}

pub fn checkpoints(first: u32, bodies: &[&[u8]]) -> Checkpoints {
    Checkpoints { first, bodies: bodies.iter().map(|body| Arc::from(*body)).collect() }
}

/// The beginning of an operation under a new key.
pub fn beginning(state: State) -> Begin {
    Begin {
        id: OperationId { key: new_key(), number: 1 },
        replaces: None,
        record: record(b"marker"),
        age: Duration::ZERO,
        subject: None,
        state,
        checkpoints: Checkpoints::default(),
    }
}

/// An operation, with the version that a check takes it to have.
#[derive(Clone, Copy)]
pub struct Known {
    pub id: OperationId,
    pub version: u64,
}

impl Known {
    pub fn of(begin: &Begin) -> Self {
        Self { id: begin.id, version: begin.state.version }
    }

    /// The operation with a version that it does not have.
    pub fn stale(self) -> Self {
        Self { version: self.version ^ 1, ..self }
    }

    pub fn saving(self, state: State) -> Save {
        let expects = Expects::Version(self.version);
        Save { id: self.id, expects, state, checkpoints: Checkpoints::default() }
    }

    pub fn adding(self, first: u32, bodies: &[&[u8]]) -> Save {
        Save { checkpoints: checkpoints(first, bodies), ..self.saving(state()) }
    }

    pub fn taking_over(self) -> Save {
        Save { expects: Expects::Unleased(self.version), ..self.saving(state()) }
    }

    pub fn checkpoint(self, position: u32, body: &[u8]) -> Checkpoint {
        Checkpoint { id: self.id, position, body: body.into() }
    }
}

/// What can be read of an operation and its key, and stays the same as time passes.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    operation: Option<(Position, u64, bool, Bytes, Vec<Bytes>)>,
    record: Option<Bytes>,
}

/// Whether a time that the store gave is `expected`, give or take a busy machine's delays.
pub fn is_about(given: Duration, expected: Duration) -> bool {
    given.abs_diff(expected) < 2 * LONG
}

impl<S: Store> Probe<S> {
    pub fn of(store: &Arc<S>) -> Option<Self> {
        store.operations().map(|_| Self { store: Arc::clone(store), begun: Arc::default() })
    }

    pub fn operations(&self) -> &dyn Operations {
        self.store.operations().expect("a store that has operations must always have them")
    }

    pub async fn begin(&self, begin: &Begin) -> Changed {
        self.begun.lock().insert(begin.id);
        answer("begin", || self.operations().begin(begin.clone())).await
    }

    pub async fn append(&self, known: Known, position: u32, body: &[u8]) -> Changed {
        let checkpoint = known.checkpoint(position, body);
        answer("append", || self.operations().append(known.version, checkpoint.clone())).await
    }

    pub async fn renew(&self, known: Known, lease: Duration) -> Changed {
        answer("renew", || self.operations().renew(known.id, known.version, lease)).await
    }

    pub async fn save(&self, save: &Save) -> Changed {
        answer("save", || self.operations().save(save.clone())).await
    }

    pub async fn finish(&self, save: &Save, record: &KeyRecord) -> Changed {
        answer("finish", || self.operations().finish(save.clone(), record.clone())).await
    }

    pub async fn load(&self, which: Which) -> Option<Loaded> {
        answer("load", || self.operations().load(which, Source::Primary)).await
    }

    pub async fn next_due(&self, queue: u64) -> Option<Due> {
        answer("next_due", || self.operations().next_due(queue)).await
    }

    /// What was claimed, in the order of ids.
    pub async fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Vec<OperationId> {
        let mut ids = answer("claim", || self.operations().claim(queue, limit, hold)).await;
        ids.sort();
        ids
    }

    pub async fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Vec<Stored> {
        answer("find", || self.operations().find(among, after, limit)).await
    }

    pub async fn count(&self, list: u64) -> u64 {
        answer("count", || self.operations().count(list)).await
    }

    /// Begins an operation that nothing is in the way of.
    pub async fn start(&self, begin: Begin) -> Known {
        let rule = "`begin` must succeed when nothing is in the way";
        assert_eq!(self.begin(&begin).await, Changed::Done, "{rule}");
        Known::of(&begin)
    }

    /// Makes a save that nothing is in the way of.
    pub async fn change(&self, save: Save) -> Known {
        let rule = "`save` must succeed when the operation is as expected";
        assert_eq!(self.save(&save).await, Changed::Done, "{rule}");
        Known { id: save.id, version: save.state.version }
    }

    /// The same for `finish`.
    pub async fn end(&self, save: Save) -> Known {
        let rule = "`finish` must succeed when the operation is as expected";
        assert_eq!(self.finish(&save, &record(b"answer")).await, Changed::Done, "{rule}");
        Known { id: save.id, version: save.state.version }
    }

    pub async fn loaded(&self, known: Known) -> Loaded {
        self.load(Which::Id(known.id)).await.expect("`load` must find an operation that has begun")
    }

    pub async fn id_of(&self, which: Which) -> Option<OperationId> {
        self.load(which).await.map(|loaded| loaded.stored.position.id)
    }

    pub async fn ids_among(&self, among: Among) -> Vec<OperationId> {
        self.find(among, None, 1000).await.iter().map(|stored| stored.position.id).collect()
    }

    pub async fn write_key(&self, key: RecordId, record: &KeyRecord, prefix: &[u8]) -> bool {
        let put = Put::new(key, &record.record, record.lifetime);
        let put = put.condition(Condition::AbsentOrPrefix(prefix));
        answer("write", || self.store.write(put)).await == Write::Done
    }

    pub async fn remove_key(&self, key: RecordId) {
        answer("remove", || self.store.remove(key, b"")).await;
    }

    /// The key's record, with the time that it has left.
    pub async fn read_key(&self, key: RecordId) -> Option<(Bytes, Duration)> {
        let entry = answer("read", || self.store.read(key, Source::Primary)).await?;
        Some((entry.record, entry.remaining))
    }

    pub async fn key_has(&self, key: RecordId, expected: &KeyRecord) -> bool {
        self.read_key(key).await.is_some_and(|(record, remaining)| {
            record == *expected.record && is_about(remaining, expected.lifetime)
        })
    }

    pub async fn snapshot(&self, id: OperationId) -> Snapshot {
        let operation = self.load(Which::Id(id)).await.map(|Loaded { stored, checkpoints }| {
            (stored.position, stored.version, stored.is_leased, stored.body, checkpoints)
        });
        Snapshot { operation, record: self.read_key(id.key).await.map(|(record, _)| record) }
    }

    /// Has the store delete every operation that the checks began.
    pub async fn clean_up(&self) {
        let begun = std::mem::take(&mut *self.begun.lock());
        stream::iter(begun).for_each_concurrent(16, |id| self.delete(id)).await;
    }

    async fn delete(&self, id: OperationId) {
        if let Some(Loaded { stored, .. }) = self.load(Which::Id(id)).await {
            let next = Next::Deleted { after: Duration::ZERO };
            let state = State { next, tags: Some(vec![]), holds_subject: false, ..state() };
            self.change(Known { id, version: stored.version }.saving(state)).await;
        }
    }
}
