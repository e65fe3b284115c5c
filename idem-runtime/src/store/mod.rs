//! Where records live, and what a store of your own must do.
//!
//! A store holds opaque bytes under an id for a set time. It knows nothing of leases, owners or
//! responses: every such decision is made by the engine, in the same way for all stores.

pub(crate) mod admission;
pub(crate) mod connect_error;
mod erased;
mod error;
mod index;
pub(crate) mod memory;
pub mod operations;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub mod sql;
mod transaction;
mod write;

use std::time::Duration;

pub use bytes::Bytes;

pub(crate) use self::erased::ErasedStore;
pub use self::{
    admission::Admission,
    error::StoreError,
    index::{Index, Page, RecordPage},
    operations::Operations,
    transaction::{Begun, Commit, Committed, Hold, Transaction, TransactionalStore},
    write::{Condition, Priority, Put, Write},
};
pub use crate::identity::{ParseIdError, RecordId};
use crate::record::millis;

/// Storage for idempotency records.
///
/// - Each call is atomic for its id, among all processes that share the store.
/// - The store's own clock measures lifetimes, to the millisecond. A record past its lifetime is
///   absent, whether or not its space has been reclaimed.
/// - A live record is never dropped to make room. A full store returns [`StoreError::Full`].
/// - A server that does not take writes, such as a standby, answers every write and removal with
///   [`StoreError::ReadOnly`]. It never reports a record in the way, since that may be stale.
/// - A call may be dropped at any `await`, and may be sent twice. It needs no timeout or retry of
///   its own.
///
/// With the `testing` feature, `testing::check_store` tests an implementation.
pub trait Store: Send + Sync + 'static {
    /// Keeps a record for its lifetime, if the id's live record meets the write's [`Condition`].
    /// Otherwise neither that record nor its lifetime changes.
    fn write(&self, put: Put<'_>) -> impl Future<Output = Result<Write, StoreError>> + Send;

    /// The live record under `id`, with the time that it has left.
    fn read(
        &self,
        id: RecordId,
        source: Source,
    ) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send;

    /// Removes the live record under `id` if it starts with `prefix`, and says whether it did.
    fn remove(
        &self,
        id: RecordId,
        prefix: &[u8],
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Whether a response may leave only once its write has succeeded. If that fails, the client
    /// gets 503, and its retry is a replay once the write has landed.
    ///
    /// By default the response leaves anyway, and the write is retried in the background.
    fn withholds_unstored_responses(&self) -> bool {
        false
    }

    /// The store's transactions, if it can lend them to handlers. A store that wraps another
    /// passes this on, as it does every other method.
    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        None
    }

    /// The store's index, if it has one. Handlers that take [`Steps`](crate::Steps) need it, and
    /// so does erasure.
    fn index(&self) -> Option<&dyn Index> {
        None
    }

    /// The store's operations, if it can keep them. Handlers that take [`Steps`](crate::Steps) need
    /// them.
    fn operations(&self) -> Option<&dyn Operations> {
        None
    }

    /// The queue in front of the store, if it can serve only so many callers at once. Without
    /// one, every call is sent at once.
    fn admission(&self) -> Option<&Admission> {
        None
    }
}

/// Which server may answer a [`Store::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Any server, even a standby that lags.
    Any,
    /// Only the server that takes writes. Any other gives [`StoreError::ReadOnly`].
    Primary,
}

/// A live record, from [`Store::read`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The bytes that were written.
    pub record: Bytes,
    /// What was left of their lifetime at the moment that they were read.
    pub remaining: Duration,
}

impl Entry {
    /// Pairs a record with the time that it has left.
    pub fn new(record: impl Into<Bytes>, remaining: Duration) -> Self {
        Self { record: record.into(), remaining }
    }
}
