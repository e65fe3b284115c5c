//! Gives the sidecar's files the owner and the mode of the database, as SQLite does for its journal.
//! Whoever may write the database may then use them, even if root has made them.
//!
//! Root may be working in a directory that another user controls. So every change goes through an
//! open file that was not reached by a link. A change that the system refuses is left out: only root
//! can give a file away, and some file systems have no owners.

#[cfg(not(unix))]
pub(super) use self::other::*;
#[cfg(unix)]
pub(super) use self::unix::*;

#[cfg(unix)]
mod unix {
    use std::{
        fs::{self, File, Metadata, Permissions},
        os::unix::fs::{MetadataExt, PermissionsExt, fchown},
        path::Path,
    };

    /// `file` must be one that this process has just created.
    pub(in super::super) fn share_file(file: &File, database: &Metadata) {
        share(file, database, database.mode() & 0o666);
    }

    /// Whoever may read the database may also enter the directory.
    pub(in super::super) fn share_directory(path: &Path, database: &Metadata) {
        let Ok(named) = fs::symlink_metadata(path) else { return };
        let is_named = |it: Metadata| (it.dev(), it.ino()) == (named.dev(), named.ino());
        if named.is_dir()
            && let Ok(directory) = File::open(path)
            && directory.metadata().is_ok_and(is_named)
        {
            let mode = database.mode() & 0o666;
            share(&directory, database, mode | (mode & 0o444) >> 2);
        }
    }

    /// Whether `path` belongs to root, although the database does not.
    pub(in super::super) fn is_left_by_root(path: &Path, database: &Metadata) -> bool {
        database.uid() != 0 && fs::symlink_metadata(path).is_ok_and(|file| file.uid() == 0)
    }

    pub(in super::super) fn is_removed(file: &File) -> bool {
        file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    fn share(file: &File, database: &Metadata, mode: u32) {
        let (user, group) = (Some(database.uid()), Some(database.gid()));
        let _ = fchown(file, user, group).or_else(|_| fchown(file, None, group));
        let _ = file.set_permissions(Permissions::from_mode(mode));
    }
}

/// A new file takes its rights from the folder that it is in.
#[cfg(not(unix))]
mod other {
    use std::{
        fs::{File, Metadata},
        path::Path,
    };

    pub(in super::super) fn share_file(_: &File, _: &Metadata) {}

    pub(in super::super) fn share_directory(_: &Path, _: &Metadata) {}

    pub(in super::super) fn is_left_by_root(_: &Path, _: &Metadata) -> bool {
        false
    }

    pub(in super::super) fn is_removed(_: &File) -> bool {
        false
    }
}
