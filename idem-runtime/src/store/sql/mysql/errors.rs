//! The error numbers of MySQL and MariaDB whose meaning the store knows.

use crate::store::{StoreError, sql::error::Cause};

pub(super) const DUPLICATE_KEY: &str = "1062";
pub(super) const COMMAND_DENIED: &str = "1142";
pub(super) const UNKNOWN_VARIABLE: &str = "1193";
pub(super) const NO_SAVEPOINT: &str = "1305";
pub(super) const OUT_OF_RANGE: &str = "1690";

pub(super) fn classify(code: &str, cause: Cause) -> StoreError {
    match code.parse().unwrap_or(0) {
        1146 => StoreError::Rejected(
            format!(
                "{cause}; call `MySqlStore::migrate`, or your adapter's, first, or run \
                 `MySqlStore::SCHEMA` as a user who may create tables"
            )
            .into(),
        ),
        // The XA transaction is no longer active, or the savepoint has gone with its work.
        1305 | 1397 | 1399 | 1402 | 1613 | 1614 => StoreError::Rejected(
            format!(
                "the transaction was lost, as on a deadlock, yet the handler went on as if its \
                 writes stood; return the failed statement's error ({cause})"
            )
            .into(),
        ),
        // The server lacks a feature, such as XA.
        1235 => StoreError::Rejected(cause),
        // The row breaks a constraint, or is too large for its column or for a packet.
        1062 | 3819 | 4025 | 1118 | 1153 | 1301 | 1406 => StoreError::Rejected(cause),
        // `read_only`, a read-only transaction, and InnoDB's read-only mode.
        1290 | 1792 | 1836 | 1874 => StoreError::ReadOnly(cause),
        1021 | 1114 => StoreError::Full,
        // A conflict, a lock timeout, a deadlock, or a lock in the way of `NOWAIT`.
        1020 | 1205 | 1213 | 3572 => StoreError::Busy(cause),
        // The server is closing the link.
        1053 | 1927 | 4031 => StoreError::Interrupted(cause),
        _ => StoreError::Failed(cause),
    }
}

pub(super) fn lost_race() -> StoreError {
    StoreError::Busy("another session is writing the same rows".into())
}
