//! The result codes of SQLite whose meaning the store knows.

use crate::store::{StoreError, sql::error::Cause};

const ERROR: i32 = 1;
const BUSY: i32 = 5;
const LOCKED: i32 = 6;
const READONLY: i32 = 8;
const FULL: i32 = 13;
const PROTOCOL: i32 = 15;
const TOOBIG: i32 = 18;
const CONSTRAINT: i32 = 19;

/// The only kind of constraint that SQLite can defer.
pub(super) const FOREIGN_KEY: &str = "787";

pub(super) fn classify(code: &str, cause: Cause) -> StoreError {
    // These two have no code of their own.
    let says = |words| cause.to_string().contains(words);
    match code.parse().unwrap_or(0) & 0xff {
        ERROR if says("no such table") => StoreError::Rejected(
            format!(
                "{cause}; call `SqliteStore::migrate`, or your adapter's, first, or run \
                 `SqliteStore::SCHEMA`"
            )
            .into(),
        ),
        ERROR if says("no such savepoint") => StoreError::Rejected(
            "the transaction was rolled back, yet the handler went on as if its writes stood; \
             return the failed statement's error"
                .into(),
        ),
        TOOBIG | CONSTRAINT => StoreError::Rejected(cause),
        BUSY | LOCKED | PROTOCOL => busy(),
        READONLY => StoreError::ReadOnly(cause),
        FULL => StoreError::Full,
        _ => StoreError::Failed(cause),
    }
}

pub(super) fn busy() -> StoreError {
    StoreError::Busy("another writer holds SQLite's lock".into())
}
