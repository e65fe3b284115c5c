//! Sorts the errors of MySQL and MariaDB by their number.

use crate::store::{
    StoreError,
    sql::driver::{Origin, SqlError},
};

pub(super) const DUPLICATE_KEY: &str = "1062";

pub(super) fn classify(error: SqlError) -> StoreError {
    let number = match &error.origin {
        Origin::Server { code } => code.parse().unwrap_or(0),
        Origin::Link => return StoreError::Interrupted(error.cause),
        Origin::Pool => return StoreError::Unreachable(error.cause),
    };
    match number {
        1146 => StoreError::Rejected(
            format!("{error}; call `MySqlStore::migrate`, or your adapter's, first").into(),
        ),
        // The XA transaction is no longer active, or the savepoint has gone with its work.
        1305 | 1397 | 1399 | 1402 | 1613 | 1614 => StoreError::Rejected(
            format!(
                "the transaction was lost, as on a deadlock, yet the handler went on as if its \
                 writes stood; return the failed statement's error ({error})"
            )
            .into(),
        ),
        // `read_only`, a read-only transaction, and InnoDB's read-only mode.
        1290 | 1792 | 1836 | 1874 => StoreError::ReadOnly(error.cause),
        1021 | 1114 => StoreError::Full,
        // A wrong or expired password, a host or an account that is shut out, and a login method
        // that the server has turned off. MySQL 8.4 gives a third of unknown users such a method.
        1044 | 1045 | 1129 | 1130 | 1524 | 1698 | 1820 | 1862 | 3118 | 4151 => {
            StoreError::Denied(error.cause)
        }
        // Conflicts, lock timeouts, and a server that is short of memory, connections or prepared
        // statements all leave no trace, and may pass.
        1020 | 1205 | 1213 | 1037 | 1041 | 1040 | 1203 | 1226 | 1461 => {
            StoreError::Unreachable(error.cause)
        }
        // Shutdowns, kills, timeouts, lost connections and the engine's own faults can all come
        // after a commit.
        1053 | 1317 | 1927 | 1969 | 3024 | 4031 | 1152 | 1158..=1161 | 1030 | 1105 | 1180 => {
            StoreError::Interrupted(error.cause)
        }
        _ => StoreError::Rejected(error.cause),
    }
}
