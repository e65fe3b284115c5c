//! What a store must do to keep operations: work in steps, from its beginning to the end of its
//! history.
//!
//! An operation is one [`State`] and a list of [`Checkpoints`]. Both are opaque bytes, beside the few
//! numbers by which a store finds them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Source, StoreError};
use crate::identity::RecordId;

/// What each call of [`Operations`] returns.
pub type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// Storage for operations. [`Store::operations`](super::Store::operations) hands it to the engine.
///
/// - Each call is atomic, together with what it does to the key's record. A write that does not give
///   [`Changed::Done`] changes nothing.
/// - Only the store's clock counts. No duration is longer than twenty years.
/// - A call may be dropped at any `await`, and may be sent twice. A write that finds its own earlier
///   send changes nothing, and gives `Done` once that is as durable as any other write.
/// - A write is for work that has begun, so a store that is nearly full takes it if it can.
/// - A server that does not take writes gives [`StoreError::ReadOnly`] for each of them, and for
///   [`claim`](Self::claim). It may answer the other calls.
///
/// With the `testing` feature, `testing::check_store` tests an implementation.
pub trait Operations: Send + Sync {
    /// Stores a new operation, and replaces its key's record.
    ///
    /// It is an earlier send if the operation is there with this version. Otherwise it is a
    /// [`Conflict`](Changed::Conflict) if the key's record is not the expected one, or if the key has
    /// an operation with this number or a higher one. Otherwise it is
    /// [`SubjectTaken`](Changed::SubjectTaken) if another operation holds the subject.
    fn begin(&self, begin: Begin) -> Reply<'_, Changed>;

    /// Adds a checkpoint, if the operation has this version and the position is free. The state and
    /// its version stay as they are.
    ///
    /// It is an earlier send if the version is the same and the position has these very bytes.
    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed>;

    /// Makes the operation [leased](Next::Leased) for `lease` from now, in the queue that it is in, if
    /// it has this version. The version stays. This must not wait behind other calls.
    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed>;

    /// Replaces the state and adds checkpoints, if the operation is as expected and their positions
    /// are free.
    ///
    /// It is an earlier send if the operation has the new version already.
    fn save(&self, save: Save) -> Reply<'_, Changed>;

    /// As [`save`](Self::save). It also replaces the key's record, whatever that is, and deletes each
    /// checkpoint that is not a fence.
    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed>;

    /// One operation with its checkpoints, as they were at one moment.
    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>>;

    /// When the first operation of `queue` is due, if it has any. The cost must not grow with the
    /// other operations, of this queue or of others.
    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>>;

    /// Takes up to `limit` operations of `queue` whose time has come, those that are due the longest
    /// first. Each becomes [`Next::Due`] in the same queue after `hold`, and keeps its version.
    ///
    /// Calls at the same time take different operations, and do not wait for each other.
    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>>;

    /// The first `limit` operations past `after`, in the order of their [`Position`]. It gives fewer
    /// only if there are no more.
    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>>;

    /// How many operations `list` has.
    fn count(&self, list: u64) -> Reply<'_, u64>;
}

/// Names one operation. A key can be used again once its answer has expired, while the history of
/// its earlier operations is still kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId {
    /// The id of its key's record.
    pub key: RecordId,
    /// It is higher than that of each earlier operation under the key, and below 2^31.
    pub number: u32,
}

/// What a write says of an operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct State {
    /// A random number, which a later write must expect.
    pub version: u64,
    /// What the engine knows of the operation.
    pub body: Arc<[u8]>,
    /// When something is next to be done.
    pub next: Next,
    /// The list in which [`find`](Operations::find) has it, if any.
    pub list: Option<u64>,
    /// The tags under which `find` has it, which all differ. `None` leaves them as they are.
    pub tags: Option<Vec<u64>>,
    /// Whether it keeps other operations from beginning with its subject. Once this is false, it
    /// stays false.
    pub holds_subject: bool,
    /// For a person who queries the store. The engine never reads it.
    pub description: Description,
}

/// What is next to happen to an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// An owner works on it. Unless its lease is renewed, it is due when that ends.
    Leased {
        /// Where it is then due.
        queue: u64,
        /// How long the lease lasts.
        lease: Duration,
    },
    /// It waits for [`claim`](Operations::claim).
    Due {
        /// Where it waits.
        queue: u64,
        /// How long until it is due.
        after: Duration,
    },
    /// It stays until the next write.
    Idle,
    /// The store deletes it with its checkpoints, tags and subject. That may be a minute or two late,
    /// and until then every call finds it as before.
    Deleted {
        /// How long it stays at least.
        after: Duration,
    },
}

/// An operation in plain words.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The app's namespace.
    pub namespace: String,
    /// `saga` and a name, or a route.
    pub route: String,
    /// Such as `forward`, `parked` or `ended`.
    pub stage: &'static str,
    /// `finished`, `undone` or `closed`, if it has ended in one of those ways.
    pub ending: Option<&'static str>,
}

/// Checkpoints in a row. A position is written once, and they count up from zero without a gap.
///
/// An empty one is a **fence**. It takes the position at which an earlier owner's transaction could
/// still commit, and so it stays for as long as its operation does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Checkpoints {
    /// The position of the first.
    pub first: u32,
    /// Their bytes.
    pub bodies: Vec<Arc<[u8]>>,
}

/// One checkpoint, which is not a fence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its operation.
    pub id: OperationId,
    /// Its position.
    pub position: u32,
    /// Its bytes.
    pub body: Arc<[u8]>,
}

/// What is written under an operation's key, as [`Store::write`](super::Store::write) would.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyRecord {
    /// Its bytes.
    pub record: Arc<[u8]>,
    /// How long it lives.
    pub lifetime: Duration,
}

/// The argument of [`Operations::begin`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Begin {
    /// The new operation.
    pub id: OperationId,
    /// How the key's live record must start. With `None`, there must be no live record.
    pub replaces: Option<Bytes>,
    /// The key's new record.
    pub record: KeyRecord,
    /// How long ago the operation began. It is zero unless an earlier release began it.
    pub age: Duration,
    /// A hash of what it is about. It takes this from an operation that no longer holds it.
    pub subject: Option<RecordId>,
    /// Its first state.
    pub state: State,
    /// Its first checkpoints, from position zero.
    pub checkpoints: Checkpoints,
}

/// The argument of [`Operations::save`] and [`Operations::finish`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Save {
    /// The operation.
    pub id: OperationId,
    /// What it must be like for the write to happen.
    pub expects: Expects,
    /// Its new state.
    pub state: State,
    /// The checkpoints to add.
    pub checkpoints: Checkpoints,
}

/// The condition of a [`Save`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expects {
    /// The operation has this version.
    Version(u64),
    /// It has this version, and no lease that still holds.
    Unleased(u64),
}

impl Expects {
    /// The version that the operation must have.
    pub fn version(self) -> u64 {
        match self {
            Self::Version(version) | Self::Unleased(version) => version,
        }
    }
}

/// What became of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Changed {
    /// It has taken effect, now or through an earlier send.
    Done,
    /// The operation is not there, or not as expected.
    Conflict,
    /// Another operation holds the subject. Only `begin` gives this.
    SubjectTaken,
}

/// Which operation [`Operations::load`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Which {
    /// This one.
    Id(OperationId),
    /// The one with the highest number under this key.
    Key(RecordId),
    /// The last one that has begun with this subject, whether or not it still holds that.
    Subject(RecordId),
}

/// An operation's state, as a store has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// Its id, and when it began.
    pub position: Position,
    /// The time since it began.
    pub age: Duration,
    /// As it was last written.
    pub version: u64,
    /// Whether it has a lease that still holds.
    pub is_leased: bool,
    /// As it was last written.
    pub body: Bytes,
}

/// What [`Operations::load`] returns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// Its state.
    pub stored: Stored,
    /// Its checkpoints, in the order of their positions.
    pub checkpoints: Vec<Bytes>,
}

/// Where an operation stands among others: by when it began, and then by its id. It never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// In milliseconds since a start of the store's choosing.
    pub began_at: i64,
    /// Its id.
    pub id: OperationId,
}

/// Where [`Operations::find`] looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Among {
    /// The operations with this [`list`](State::list).
    List(u64),
    /// Those with this among their [`tags`](State::tags).
    Tag(u64),
}

/// What [`Operations::next_due`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    /// When, in milliseconds since a start of the store's choosing.
    pub at: i64,
    /// How long until then, or zero if that time has come.
    pub after: Duration,
}
