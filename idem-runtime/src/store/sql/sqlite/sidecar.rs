//! The directory `<database>-idem`, where processes tell each other what cannot wait for SQLite's
//! one writer.
//!
//! | File | Meaning |
//! |---|---|
//! | `<id>.lock` | While it is locked, a transaction holds the id. |
//! | `<id>.<expiry>.lease` | A renewal waits for the record with that expiry, which lives on until the file's modification time. |
//! | `operations/<id>.<number>.<version>` | A renewal waits for that version of an operation, which is leased until the file's modification time. |
//! | `turnstile` | It is locked by the process that is next to write. |
//!
//! A record's file that a dead process has left must stay for as long as the record. Every read of
//! operations lists their files, so those have a directory of their own, which holds only current leases.
//!
//! The files are empty and are never synced, and the system frees a lock when its process dies. No
//! call here blocks on a lock, so they are quick enough for an async task. Only a transaction takes a
//! `.lock` file exclusively. Those who test it or sweep it take it shared, and so are told apart.

use std::{
    collections::HashMap,
    fs::{self, DirEntry, File, Metadata, TryLockError},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{errors::busy, ownership};
use crate::{
    identity::RecordId,
    record::millis,
    store::{StoreError, operations::OperationId},
};

const TURNSTILE: &str = "turnstile";
const OPERATIONS: &str = "operations";

/// How long a writer waits at the turnstile before it passes a holder that may be stuck.
const TURNSTILE_WAIT: Duration = Duration::from_millis(100);

/// A new lease file seems to have run out until its time is set. So that of an operation is removed
/// only so many milliseconds after its end.
const STALE: i64 = 1000;

const OPEN_TRIES: usize = 3;

pub(super) struct Sidecar {
    directory: PathBuf,
    /// The database's file, whose owner and mode the files here take.
    database: Option<Metadata>,
    /// The database has no file, so nobody else knows the directory.
    pub(super) is_private: bool,
    /// The lease files of this process.
    extended: Mutex<HashMap<Leased, PathBuf>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Leased {
    Record(RecordId),
    Operation(OperationId),
}

/// The leases of operations whose renewals wait for the write lock.
///
/// Read them before the rows, and judge both by [`now`](Self::now). A file is removed only once its
/// renewal has committed, so a lease that holds is then seen in one place or the other.
pub(super) struct Extensions {
    pub(super) now: i64,
    ends: HashMap<(OperationId, u64), i64>,
}

impl Extensions {
    /// When the extension of this version ends, if it has one that still holds.
    pub(super) fn until(&self, id: OperationId, version: u64) -> Option<i64> {
        self.ends.get(&(id, version)).copied()
    }

    pub(super) fn count(&self) -> usize {
        self.ends.len()
    }
}

/// A locked file.
pub(super) struct Lock {
    file: File,
    remove: Option<PathBuf>,
}

impl Sidecar {
    pub(super) fn beside(database: &str) -> Self {
        let directory = match database {
            "" => std::env::temp_dir().join(format!("idem-{:x}", rand::random::<u128>())),
            path => format!("{path}-idem").into(),
        };
        let (is_private, database) = (database.is_empty(), fs::metadata(database).ok());
        // Root may have made the database too, and given only that away.
        for directory in [&directory, &directory.join(OPERATIONS)] {
            if let Some(database) =
                database.as_ref().filter(|it| ownership::is_left_by_root(directory, it))
            {
                ownership::share_directory(directory, database);
            }
        }
        Self { directory, database, is_private, extended: Mutex::default() }
    }

    /// `None` if a transaction holds `id`, and `Busy` if its file is being tested or removed.
    ///
    /// Two callers can both succeed, if two sweeps remove a dead process's file at once. They then
    /// meet at the write lock, and the second finds the record of the first.
    pub(super) fn lock(&self, id: RecordId) -> Result<Option<Lock>, StoreError> {
        let path = self.lock_path(id);
        match self.try_lock(&path)? {
            Some(file) if !ownership::is_removed(&file) => {
                Ok(Some(Lock { file, remove: Some(path) }))
            }
            None if self.is_locked(id) => Ok(None),
            _ => Err(busy()),
        }
    }

    /// Whether a transaction holds `id`. The file alone may be one that a dead process has left.
    pub(super) fn is_locked(&self, id: RecordId) -> bool {
        let Ok(file) = File::open(self.lock_path(id)) else { return false };
        let tried = file.try_lock_shared().map(|()| Lock { file, remove: None });
        matches!(tried, Err(TryLockError::WouldBlock))
    }

    /// Hold this while waiting for the write lock. SQLite's waiters only poll, so a process that
    /// writes without a pause would otherwise starve the others. It gives way to a stuck holder.
    pub(super) async fn turnstile(&self) -> Result<Option<Lock>, StoreError> {
        let (path, deadline) = (self.directory.join(TURNSTILE), Instant::now() + TURNSTILE_WAIT);
        loop {
            match self.try_lock(&path)? {
                None if Instant::now() < deadline => sleep(Duration::from_millis(1)).await,
                file => return Ok(file.map(|file| Lock { file, remove: None })),
            }
        }
    }

    /// Makes the record that would expire at `stored` live for `lifetime` from now.
    pub(super) fn extend_record(
        &self,
        id: RecordId,
        stored: i64,
        lifetime: Duration,
    ) -> Result<(), StoreError> {
        self.extend(Leased::Record(id), self.lease_path(id, stored), lifetime)
    }

    /// Makes this version of an operation leased for `lease` from now.
    pub(super) fn extend_operation(
        &self,
        id: OperationId,
        version: u64,
        lease: Duration,
    ) -> Result<(), StoreError> {
        self.extend(Leased::Operation(id), self.operation_path(id, version), lease)
    }

    fn extend(&self, leased: Leased, path: PathBuf, lease: Duration) -> Result<(), StoreError> {
        let file = self.open(&path)?;
        file.set_modified(SystemTime::now() + lease).map_err(|error| self.failed(&error))?;
        if let Some(earlier) = self.extended.lock().insert(leased, path.clone())
            && earlier != path
        {
            let _ = fs::remove_file(earlier);
        }
        Ok(())
    }

    /// Call this once a write of the record has committed.
    pub(super) fn forget_record(&self, id: RecordId) {
        self.forget(&Leased::Record(id));
    }

    /// Call this once a write of the operation's row has committed, with the version that it gave, if any.
    /// An extension of that version stays, because the write was then a resend and has changed nothing.
    pub(super) fn forget_operation(&self, id: OperationId, written: Option<u64>) {
        let (leased, kept) = (Leased::Operation(id), written.map(|it| self.operation_path(id, it)));
        if self.extended.lock().get(&leased) != kept.as_ref() {
            self.forget(&leased);
        }
    }

    fn forget(&self, leased: &Leased) {
        if let Some(path) = self.extended.lock().remove(leased) {
            let _ = fs::remove_file(path);
        }
    }

    /// Those of all processes. It removes the files of leases that are over.
    pub(super) fn extensions(&self) -> Extensions {
        let now = now();
        let extension = |file: DirEntry| {
            let name = file.file_name().into_string().ok()?;
            let [key, number, version] = name.split('.').collect::<Vec<_>>()[..] else {
                return None;
            };
            let id = OperationId { key: key.parse().ok()?, number: number.parse().ok()? };
            let (version, end) = (version.parse().ok()?, modified(&file.path())?);
            if end < now - STALE {
                let _ = fs::remove_file(file.path());
            }
            (end > now).then_some(((id, version), end))
        };
        let ends = files_in(&self.directory.join(OPERATIONS)).filter_map(extension).collect();
        Extensions { now, ends }
    }

    /// When the row whose column says `stored` really expires.
    pub(super) fn expiry(&self, id: RecordId, stored: i64) -> i64 {
        modified(&self.lease_path(id, stored)).map_or(stored, |extended| extended.max(stored))
    }

    /// Removes what dead processes left, and returns the time up to which all rows have expired.
    pub(super) fn sweep(&self) -> i64 {
        let Extensions { now, .. } = self.extensions();
        let mut expired = now;
        for file in files_in(&self.directory) {
            let (path, name) = (file.path(), file.file_name());
            match name.to_string_lossy().split('.').collect::<Vec<_>>()[..] {
                [_, stored, "lease"] => match (stored.parse::<i64>(), modified(&path)) {
                    (Ok(stored), Some(until)) if until.max(stored) > now => {
                        expired = expired.min(stored.saturating_sub(1));
                    }
                    _ => drop(fs::remove_file(path)),
                },
                [_, "lock"] => {
                    if let Ok(file) = File::open(&path)
                        && file.try_lock_shared().is_ok()
                    {
                        let remove = (!ownership::is_removed(&file)).then_some(path);
                        drop(Lock { file, remove });
                    }
                }
                [TURNSTILE]
                    if self
                        .database
                        .as_ref()
                        .is_some_and(|it| ownership::is_left_by_root(&path, it)) =>
                {
                    let _ = fs::remove_file(path);
                }
                _ => {}
            }
        }
        self.extended.lock().retain(|_, path| path.exists());
        expired
    }

    fn lock_path(&self, id: RecordId) -> PathBuf {
        self.directory.join(format!("{id}.lock"))
    }

    fn lease_path(&self, id: RecordId, stored: i64) -> PathBuf {
        self.directory.join(format!("{id}.{stored}.lease"))
    }

    fn operation_path(&self, id: OperationId, version: u64) -> PathBuf {
        self.directory.join(OPERATIONS).join(format!("{}.{}.{version}", id.key, id.number))
    }

    fn try_lock(&self, path: &Path) -> Result<Option<File>, StoreError> {
        let file = self.open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(self.failed(&error)),
        }
    }

    fn open(&self, path: &Path) -> Result<File, StoreError> {
        // Between any two calls, another process may create or remove the file.
        for _ in 0..OPEN_TRIES {
            let opened = match File::options().write(true).open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => self.create(path),
                opened => opened,
            };
            match opened {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                opened => return opened.map_err(|error| self.failed(&error)),
            }
        }
        Err(busy())
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        let file = match File::create_new(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                for directory in std::iter::once(&*self.directory).chain(path.parent()) {
                    fs::create_dir_all(directory)?;
                    self.database.iter().for_each(|it| ownership::share_directory(directory, it));
                }
                File::create_new(path)?
            }
            created => created?,
        };
        self.database.iter().for_each(|it| ownership::share_file(&file, it));
        Ok(file)
    }

    /// Reads need no file here, so replays go on.
    fn failed(&self, error: &io::Error) -> StoreError {
        StoreError::ReadOnly(
            format!("cannot write in {}: {error}", self.directory.display()).into(),
        )
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        if self.is_private {
            let _ = fs::remove_dir_all(&self.directory);
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(path) = &self.remove {
            let _ = fs::remove_file(path);
        }
        // Closing is not enough while a child process that is being spawned shares the file.
        let _ = self.file.unlock();
    }
}

/// The store's clock, in milliseconds. All processes that share a file are on one machine.
pub(super) fn now() -> i64 {
    since_epoch(SystemTime::now())
}

fn files_in(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn modified(path: &Path) -> Option<i64> {
    fs::metadata(path).and_then(|file| file.modified()).ok().map(since_epoch)
}

fn since_epoch(time: SystemTime) -> i64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
