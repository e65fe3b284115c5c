//! The journal in a directory.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{self, Path, PathBuf},
};

use super::{Journal, JournalError, Key, entry};

/// A [`Journal`] with one small file for each unsettled operation.
///
/// Any number of tasks, and of one user's processes, can share a directory on a local file system.
/// An entry appears whole or not at all, and nothing is locked, so a process that is killed or
/// frozen holds up no other. Entries also survive a power cut on Unix, where the directory can be
/// synced. Its methods need a tokio runtime.
///
/// ```
/// use idem_runtime::client::{FileJournal, Journal};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let key = FileJournal::open(&directory).await?.key("payout 7").await?;
///
/// let after_a_restart = FileJournal::open(&directory).await?;
/// assert_eq!(after_a_restart.key("payout 7").await?, key);
/// # Ok(()) }
/// ```
///
/// An entry is text that names its operation, so keep secrets out of ids. A process that is killed
/// while it writes can leave a `.tmp` file, which is ignored and can be deleted.
#[derive(Clone, Debug)]
pub struct FileJournal {
    directory: PathBuf,
}

impl FileJournal {
    /// Opens the journal in `directory`, which is created if it is missing. Choose one that
    /// outlives the process and its container.
    pub async fn open(directory: impl AsRef<Path>) -> Result<Self, JournalError> {
        // A later change of the working directory must not lead to another journal.
        let given = directory.as_ref();
        let directory = path::absolute(given).map_err(JournalError::io(given))?;
        let journal = Self { directory };
        journal.unblock(|directory| create(directory).map_err(JournalError::io(directory))).await?;
        Ok(journal)
    }

    fn path_of(&self, operation: &str) -> Result<PathBuf, JournalError> {
        if operation.trim().is_empty() {
            return Err(JournalError::EmptyOperation);
        }
        Ok(self.directory.join(entry::file_name(operation)))
    }

    async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, JournalError> {
        let directory = self.directory.clone();
        let ended = tokio::task::spawn_blocking(move || work(&directory)).await;
        ended.map_err(io::Error::from).map_err(JournalError::io(&self.directory))?
    }
}

impl Journal for FileJournal {
    type Error = JournalError;

    async fn key(&self, operation: &str) -> Result<Key, JournalError> {
        let (path, operation) = (self.path_of(operation)?, operation.to_owned());
        self.unblock(move |directory| {
            let bytes = read_or_add(directory, &path, &operation);
            let key = entry::decode(&operation, &bytes.map_err(JournalError::io(&path))?, &path)?;
            // A reader syncs too: the writer may have died before it could.
            sync(directory).map_err(JournalError::io(directory))?;
            Ok(key)
        })
        .await
    }

    async fn settle(&self, operation: &str) -> Result<(), JournalError> {
        let path = self.path_of(operation)?;
        self.unblock(move |directory| {
            match fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed.map_err(JournalError::io(&path))?,
            }
            // An entry that came back would give the id's next operation a spent key.
            sync(directory).map_err(JournalError::io(directory))
        })
        .await
    }
}

fn read_or_add(directory: &Path, path: &Path, operation: &str) -> io::Result<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found,
    }
    let bytes = entry::encode(operation, &Key::random()).into_bytes();
    let mut draft = tempfile::Builder::new().prefix("").suffix(".tmp").tempfile_in(directory)?;
    draft.write_all(&bytes)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Ok(_) => Ok(bytes),
        // If the winner has settled by now, this read fails. That is right: the work is done.
        Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => fs::read(path),
        Err(failed) => Err(failed.error),
    }
}

/// A new directory is durable only once its parent is synced.
fn create(directory: &Path) -> io::Result<()> {
    let missing = directory.ancestors().take_while(|path| !path.exists()).count();
    fs::create_dir_all(directory)?;
    directory.ancestors().skip(1).take(missing).try_for_each(sync)
}

fn sync(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}
