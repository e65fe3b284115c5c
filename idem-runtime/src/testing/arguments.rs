//! An argument that a store's own tests could not build otherwise.

use crate::store::{Commit, Committed};

impl Commit {
    /// A commit of `what` together with the handler's writes.
    pub fn for_test(what: Committed) -> Self {
        Self { what, undo_writes: false }
    }
}
