use std::{
    io,
    path::{Path, PathBuf},
};

/// Why a [`FileJournal`](super::FileJournal) failed. Do not send the operation without its key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JournalError {
    /// The operation's id is empty or blank. An id that is missing by mistake would otherwise give
    /// unrelated operations one key.
    #[error("the operation's id is empty")]
    EmptyOperation,

    /// The entry is not as it was written. It is left in place.
    #[error(
        "the journal entry {path:?} is damaged; find out whether its operation took effect, \
         then settle it or delete the file"
    )]
    #[non_exhaustive]
    Damaged {
        /// The entry's file.
        path: PathBuf,
    },

    /// The entry is in a format that this release does not know. It is left in place.
    #[error("the journal entry {path:?} has format {version}, which needs a newer idem-runtime")]
    #[non_exhaustive]
    UnknownVersion {
        /// The entry's file.
        path: PathBuf,
        /// The version that it names.
        version: u32,
    },

    /// The file system failed.
    #[error("cannot use the journal at {path:?}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
}

impl JournalError {
    pub(super) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}
