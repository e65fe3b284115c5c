//! Sorts sqlx's errors by whether the statement may have taken effect.

use std::borrow::Cow;

use crate::store::StoreError;

/// The SQLSTATE, if the server gave one.
pub(super) fn code(error: &sqlx::Error) -> Option<Cow<'_, str>> {
    error.as_database_error()?.code()
}

pub(super) fn is_from_replica(error: &sqlx::Error) -> bool {
    code(error).as_deref() == Some("25006")
}

pub(super) fn unreachable(error: sqlx::Error) -> StoreError {
    StoreError::Unreachable(error.into())
}

pub(super) fn classify(error: sqlx::Error) -> StoreError {
    let Some(code) = code(&error).map(Cow::into_owned) else {
        return StoreError::Interrupted(error.into());
    };
    match code.as_str() {
        "42P01" => {
            StoreError::Rejected(format!("{error}; call `PostgresStore::migrate` first").into())
        }
        "25P02" => StoreError::Rejected(
            "a failed statement aborted the transaction, yet the handler went on as if its writes \
             stood; return that statement's error"
                .into(),
        ),
        "53100" => StoreError::Full,
        // A serialization failure, a deadlock and a read-only server all leave no trace.
        "40001" | "40P01" | "25006" => unreachable(error),
        // Lost connections, shutdowns and the server's own faults can all come after a commit.
        _ if ["08", "40003", "57", "58", "XX"].iter().any(|class| code.starts_with(class)) => {
            StoreError::Interrupted(error.into())
        }
        _ => StoreError::Rejected(error.into()),
    }
}
