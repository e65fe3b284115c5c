//! The directory `<database>-idem`, where processes tell each other what cannot wait for SQLite's
//! one writer.
//!
//! | File | Meaning |
//! |---|---|
//! | `<id>.lock` | While it is locked, a transaction holds the id. |
//! | `<id>.<expiry>.lease` | A renewal waits for the row with that expiry, which lives on until the file's modification time. |
//! | `turnstile` | It is locked by the process that is next to write. |
//!
//! The files are empty and are never synced, and the system frees a lock when its process dies. No
//! call here blocks on a lock, so they are quick enough for an async task.

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{identity::RecordId, record::millis, store::StoreError};

/// How long a writer waits at the turnstile before it passes a holder that may be stuck.
const TURNSTILE_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Sidecar {
    directory: PathBuf,
    /// The database has no file, so nobody else knows the directory.
    pub(super) is_private: bool,
    /// The lease files of this process.
    extended: Mutex<HashMap<RecordId, PathBuf>>,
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
        Self { directory, is_private: database.is_empty(), extended: Mutex::default() }
    }

    /// `None` if a transaction holds `id`.
    ///
    /// Two callers can both succeed, if one opens the file just before its last holder removes it.
    /// They then meet at the write lock, and the second finds the record of the first.
    pub(super) fn lock(&self, id: RecordId) -> Result<Option<Lock>, StoreError> {
        let path = self.lock_path(id);
        let file = self.try_lock(&path)?;
        Ok(file.map(|file| Lock { file, remove: Some(path) }))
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
        let (path, deadline) = (self.directory.join("turnstile"), Instant::now() + TURNSTILE_WAIT);
        loop {
            match self.try_lock(&path)? {
                None if Instant::now() < deadline => sleep(Duration::from_millis(1)).await,
                file => return Ok(file.map(|file| Lock { file, remove: None })),
            }
        }
    }

    /// Makes the row that would expire at `stored` live for `lifetime` from now.
    pub(super) fn extend(
        &self,
        id: RecordId,
        stored: i64,
        lifetime: Duration,
    ) -> Result<(), StoreError> {
        let path = self.lease_path(id, stored);
        let file = self.open(&path)?;
        file.set_modified(SystemTime::now() + lifetime).map_err(|error| self.failed(&error))?;
        if let Some(earlier) = self.extended.lock().insert(id, path.clone())
            && earlier != path
        {
            let _ = fs::remove_file(earlier);
        }
        Ok(())
    }

    /// Call this once a write under `id` has committed.
    pub(super) fn forget_extension(&self, id: RecordId) {
        if let Some(path) = self.extended.lock().remove(&id) {
            let _ = fs::remove_file(path);
        }
    }

    /// When the row whose column says `stored` really expires.
    pub(super) fn expiry(&self, id: RecordId, stored: i64) -> i64 {
        modified(&self.lease_path(id, stored)).map_or(stored, |extended| extended.max(stored))
    }

    /// Removes what dead processes left, and returns the time up to which all rows have expired.
    pub(super) fn sweep(&self) -> i64 {
        let now = now();
        let mut expired = now;
        for file in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let (path, name) = (file.path(), file.file_name());
            match name.to_string_lossy().split('.').collect::<Vec<_>>()[..] {
                [_, stored, "lease"] => match (stored.parse::<i64>(), modified(&path)) {
                    (Ok(stored), Some(until)) if until.max(stored) > now => {
                        expired = expired.min(stored.saturating_sub(1));
                    }
                    _ => drop(fs::remove_file(path)),
                },
                // Trying a lock that is about to be taken would refuse that request.
                [_, "lock"] if modified(&path).is_some_and(|made| now - made > 60_000) => {
                    if let Ok(Some(file)) = self.try_lock(&path) {
                        drop(Lock { file, remove: Some(path) });
                    }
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

    fn try_lock(&self, path: &Path) -> Result<Option<File>, StoreError> {
        let file = self.open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(self.failed(&error)),
        }
    }

    fn open(&self, path: &Path) -> Result<File, StoreError> {
        let open = || File::options().write(true).create(true).truncate(false).open(path);
        let file = open().or_else(|_| fs::create_dir_all(&self.directory).and_then(|()| open()));
        file.map_err(|error| self.failed(&error))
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

fn modified(path: &Path) -> Option<i64> {
    fs::metadata(path).and_then(|file| file.modified()).ok().map(since_epoch)
}

fn since_epoch(time: SystemTime) -> i64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
