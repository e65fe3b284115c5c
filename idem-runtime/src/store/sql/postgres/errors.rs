//! The SQLSTATEs whose meaning the store knows, from appendix A of PostgreSQL's manual.

use std::fmt::Display;

use super::session::LOST_STATEMENTS;
use crate::store::{StoreError, sql::error::Cause};

pub(super) const SERIALIZATION_FAILURE: &str = "40001";
pub(super) const LOCK_NOT_AVAILABLE: &str = "55P03";
pub(super) const NO_SUCH_CURSOR: &str = "34000";
pub(super) const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub(super) const INVALID_SETTING: &str = "22023";

pub(super) fn not_migrated(cause: impl Display) -> StoreError {
    let fix = "call `PostgresStore::migrate`, or your adapter's, with a role that may create tables, \
               or run `PostgresStore::SCHEMA`";
    StoreError::Rejected(format!("{cause}; {fix}").into())
}

pub(super) fn classify(code: &str, cause: Cause) -> StoreError {
    match (code, code.get(..2).unwrap_or_default()) {
        ("42P01", _) => not_migrated(&cause),
        ("42883", _) if cause.to_string().contains("idempotency_") => not_migrated(&cause),
        ("25P02", _) => StoreError::Rejected(
            "a failed statement aborted the transaction, yet the handler went on as if its writes \
             stood; return that statement's error"
                .into(),
        ),
        // The data is invalid, breaks a constraint or is too large.
        (_, "22" | "23" | "54") => StoreError::Rejected(cause),
        // What the procedures raise if they write no row.
        ("ID001", _) => StoreError::Rejected(cause),
        ("25006", _) => StoreError::ReadOnly(cause),
        ("53100", _) => StoreError::Full,
        // A conflict, a deadlock or a lock timeout.
        (SERIALIZATION_FAILURE | "40P01" | LOCK_NOT_AVAILABLE, _) => StoreError::Busy(cause),
        // The server is closing the link.
        ("57P01" | "57P02" | "57P05", _) => StoreError::Interrupted(cause),
        ("08P01" | "26000" | "42P05", _) if cause.to_string().contains("prepared statement") => {
            StoreError::Failed(format!("{cause}: {LOST_STATEMENTS}").into())
        }
        _ => StoreError::Failed(cause),
    }
}
