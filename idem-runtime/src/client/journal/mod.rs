//! Keys that outlive the process that made them.

mod entry;
mod error;
mod file;

pub use self::{error::JournalError, file::FileJournal};
use super::Key;

/// Remembers the key of each operation, from before its first send until it is settled.
///
/// An operation's id is your own name for one intended effect, such as `"invoice 2026-12 acme"`.
/// Take these steps in order, and neither a crash nor a second worker repeats the effect:
///
/// 1. Get the [`key`](Self::key).
/// 2. Unless your own records say that the operation is done, send it and record the outcome.
/// 3. [`settle`](Self::settle) it.
///
/// A server honours a key only for its TTL. Look up the result of an operation that has been
/// unsettled for longer, before you send it again.
///
/// [`FileJournal`] keeps keys in a directory. To keep them in a database, implement this trait
/// with an insert that does nothing on a conflict, followed by a read.
pub trait Journal: Send + Sync {
    /// Why the journal could not be read or written.
    type Error: std::error::Error + Send + Sync + 'static;

    /// The key of `operation`: a new random one the first time, and then the same one.
    ///
    /// It must be durable before it is returned, and callers that race must all get one key. An
    /// entry that cannot be read is an error and never a new key, since the old one may have been
    /// sent.
    fn key(&self, operation: &str) -> impl Future<Output = Result<Key, Self::Error>> + Send;

    /// Forgets `operation`, so that its id would get a new key. An unknown id is no error.
    fn settle(&self, operation: &str) -> impl Future<Output = Result<(), Self::Error>> + Send;
}
