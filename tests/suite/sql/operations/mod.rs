//! Operations on MySQL, Galera and SQLite: what the contract suite cannot show.

mod galera;
mod mysql;
mod sqlite;

use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Store, StoreError,
    store::operations::{Begin, Next},
    testing::probe::{HOUR, Probe, beginning, checkpoints, state},
};

fn probe<S: Store>(store: S) -> Probe<S> {
    Probe::of(&Arc::new(store)).unwrap()
}

/// An operation with a checkpoint and a tag.
fn beginning_with(next: Next) -> Begin {
    let mut begin = beginning(state());
    (begin.state.next, begin.state.tags) = (next, Some(vec![7]));
    begin.checkpoints = checkpoints(0, &[b"value"]);
    begin
}

const DUE: Next = Next::Due { queue: 1, after: Duration::ZERO };
const LEASED: Next = Next::Leased { queue: 1, lease: HOUR };
const DELETED: Next = Next::Deleted { after: Duration::ZERO };

const DROP_NEW_TABLES: &str = "
    DROP TABLE idempotency_operations; DROP TABLE idempotency_checkpoints; DROP TABLE idempotency_tags";

#[track_caller]
fn assert_busy<T: std::fmt::Debug>(result: Result<T, StoreError>) {
    assert!(matches!(result, Err(StoreError::Busy(_))), "{result:?}");
}
