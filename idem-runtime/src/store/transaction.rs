//! What a store must do to lend a transaction to a handler.

use std::{any::Any, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Entry, StoreError, operations::Checkpoint};
use crate::identity::RecordId;

/// A store whose records can commit together with a handler's own writes. [`Store::transactions`]
/// hands it to the engine.
///
/// For a new driver of a SQL database, implement [`Driver`](super::sql::Driver) instead. With the
/// `testing` feature, `testing::check_transactions` tests an implementation of either.
///
/// [`Store::transactions`]: super::Store::transactions
pub trait TransactionalStore: Send + Sync {
    /// Begins a transaction, which is ended if it sits idle for `lease`, or else has that as its
    /// [`time_limit`](Transaction::time_limit).
    ///
    /// With a `hold`, the transaction holds that id until it ends, and nothing is begun if another
    /// transaction or a record is in the way. Without one, the result is always [`Begun::Open`].
    /// A store that refuses writes gives [`StoreError::ReadOnly`], whatever record it has.
    ///
    /// This may wait for a connection for as long as the app's pool lets it, and then gives
    /// [`StoreError::Busy`]. The engine has already looked for a record to replay.
    fn begin(
        &self,
        hold: Option<Hold>,
        lease: Duration,
    ) -> BoxFuture<'_, Result<Begun, StoreError>>;

    /// Whether a transaction holds `id` now, so that `inspect` can show it as running. It must not
    /// wait for that transaction or for the app's pool.
    fn is_held(&self, _id: RecordId) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(async { Ok(false) })
    }
}

/// The id that a transaction is to hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hold {
    /// The id of the record that the transaction will write.
    pub id: RecordId,
    /// A live record is in the way, unless it starts with these bytes.
    pub replaces: Option<Bytes>,
}

impl Hold {
    pub(super) fn is_blocked_by(&self, live: &Entry) -> bool {
        self.replaces.as_ref().is_none_or(|prefix| !live.record.starts_with(prefix))
    }
}

/// What became of a [`TransactionalStore::begin`].
#[non_exhaustive]
pub enum Begun {
    /// The transaction is open.
    Open(Box<dyn Transaction>),
    /// Another transaction holds the id.
    Locked,
    /// This live record is in the way.
    Found(Entry),
}

/// An open transaction. If it is dropped, it rolls back and frees its id.
pub trait Transaction: Send + Sync + 'static {
    /// The value that a handler's [`TxOf`](crate::TxOf) lends out. It is always of the same type.
    fn handle(&self) -> &dyn Any;

    /// The same value as [`handle`](Self::handle).
    fn handle_mut(&mut self) -> &mut dyn Any;

    /// How long a handler may have the transaction, if no server would end it when it sits idle.
    /// The engine then drops the handler at this limit, and rolls back.
    fn time_limit(&self) -> Option<Duration> {
        None
    }

    /// Commits the handler's writes together with `record`, or neither.
    ///
    /// It fails if a live record or a checkpoint is in the way, or if the transaction was aborted or
    /// ended while the handler had it. A deferred constraint that the writes break gives
    /// [`StoreError::Violation`].
    fn commit(
        self: Box<Self>,
        record: Option<Commit>,
    ) -> BoxFuture<'static, Result<(), StoreError>>;

    /// Undoes the transaction. When this returns `Ok`, its id is free.
    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), StoreError>>;
}

/// What a transaction commits beside the handler's writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Commit {
    /// What is stored.
    pub what: Committed,
    /// Whether to undo the handler's writes, even a failed one, and commit `what` alone.
    pub undo_writes: bool,
}

/// What a [`Commit`] stores. A store must know every kind, so no kind will be added.
#[derive(Clone, Debug)]
pub enum Committed {
    /// A key's record.
    Record {
        /// Where it goes.
        id: RecordId,
        /// Its bytes.
        record: Arc<[u8]>,
        /// How long it lives, counted from the commit.
        lifetime: Duration,
        /// A live record is in the way, unless it starts with these bytes.
        replaces: Option<Bytes>,
    },
    /// A step's checkpoint, whose position must be free. It is only inserted: the transaction must
    /// neither read nor lock its operation's state, which renewals write meanwhile.
    Checkpoint(Checkpoint),
}
