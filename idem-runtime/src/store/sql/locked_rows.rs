//! What the store does about a row that another session has locked.
//!
//! A call that waited for such a row would keep one of the store's few connections, and a handful of
//! them would stop every key. So each dialect gives up on the row at once, with `Busy`, and the engine
//! sends the call again after a pause in which it holds nothing.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::{identity::RecordId, store::StoreError};

/// How long a handler's transaction waits to write its record. To give up undoes the handler's work,
/// so this outlasts a sweep or a rival's commit. MySQL has no shorter timeout. PostgreSQL's
/// procedures have the same number.
pub(super) const COMMIT_WAIT_SECONDS: u32 = 1;

/// An id stays listed if its write is never sent again, so a list this long is emptied.
const MAX_IDS: usize = 4096;

pub(super) fn row_is_locked() -> StoreError {
    StoreError::Busy("another session has locked the record's row".into())
}

/// The ids whose last write was `Busy`. Their resends go alone, so that they spoil no batch.
#[derive(Default)]
pub(super) struct LockedRows(Mutex<HashSet<RecordId>>);

impl LockedRows {
    pub(super) fn contains(&self, id: RecordId) -> bool {
        self.0.lock().contains(&id)
    }

    pub(super) fn note<T>(&self, id: RecordId, outcome: &Result<T, StoreError>) {
        let mut ids = self.0.lock();
        if !matches!(outcome, Err(StoreError::Busy(_))) {
            ids.remove(&id);
            return;
        }
        if ids.len() >= MAX_IDS {
            ids.clear();
        }
        ids.insert(id);
    }
}
