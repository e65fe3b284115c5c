//! The arguments of [`Operations`](crate::store::Operations), for a store's own tests. Their fields
//! are public, so a test sets those that it cares about.

use std::{sync::Arc, time::Duration};

use crate::store::{
    Commit, Committed,
    operations::{
        Begin, Checkpoint, Checkpoints, Description, Expects, KeyRecord, Next, OperationId, Save,
        State,
    },
};

impl State {
    /// A state with a random version and an empty body, in no list, that holds its subject.
    pub fn for_test(next: Next) -> Self {
        let (namespace, route) = (String::new(), "saga test".into());
        Self {
            version: rand::random(),
            body: Arc::default(),
            next,
            list: None,
            tags: None,
            holds_subject: true,
            description: Description { namespace, route, stage: "forward", ending: None },
        }
    }
}

impl KeyRecord {
    /// A record that lives for an hour.
    pub fn for_test(record: &[u8]) -> Self {
        Self { record: record.into(), lifetime: Duration::from_hours(1) }
    }
}

impl Checkpoint {
    /// A checkpoint with these bytes.
    pub fn for_test(id: OperationId, position: u32, body: &[u8]) -> Self {
        Self { id, position, body: body.into() }
    }
}

impl Begin {
    /// A beginning without a subject or checkpoints, under a key that has no record.
    pub fn for_test(id: OperationId, state: State) -> Self {
        let (record, checkpoints) = (KeyRecord::for_test(b"marker"), Checkpoints::default());
        Self { id, replaces: None, record, age: Duration::ZERO, subject: None, state, checkpoints }
    }
}

impl Save {
    /// A save that expects `version`, and adds no checkpoint.
    pub fn for_test(id: OperationId, version: u64, state: State) -> Self {
        Self { id, expects: Expects::Version(version), state, checkpoints: Checkpoints::default() }
    }
}

impl Commit {
    /// A commit of `what` together with the handler's writes.
    pub fn for_test(what: Committed) -> Self {
        Self { what, undo_writes: false }
    }
}
