//! Fits operations into the two columns of a [`Row`], and into the signed integers of SQL.
//!
//! A version, a queue, a list and a tag are stored as the `i64` with the same bits.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    identity::RecordId,
    record::millis,
    store::{
        StoreError,
        operations::{Due, Loaded, Next, OperationId, Position, Stored},
        sql::driver::Row,
    },
};

/// The columns that hold a [`Next`]. A row with a time and no queue is deleted at that time.
#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    pub(crate) queue: Option<i64>,
    /// In milliseconds from now.
    pub(crate) due_in: Option<i64>,
    pub(crate) has_lease: bool,
}

impl From<Next> for Schedule {
    fn from(next: Next) -> Self {
        let (queue, due_in) = match next {
            Next::Leased { queue, lease: after } | Next::Due { queue, after } => {
                (Some(queue as i64), Some(after))
            }
            Next::Deleted { after } => (None, Some(after)),
            Next::Idle => (None, None),
        };
        Self { queue, due_in: due_in.map(delay), has_lease: matches!(next, Next::Leased { .. }) }
    }
}

/// In milliseconds. Unlike a record's lifetime, it may be zero.
pub(crate) fn delay(delay: Duration) -> i64 {
    if delay.is_zero() { 0 } else { millis(delay) }
}

fn malformed() -> StoreError {
    StoreError::Failed("a row of `idempotency_operations` is malformed".into())
}

/// Takes a decimal number and its comma from the start of `bytes`.
fn take_number(bytes: &mut Bytes) -> Option<i64> {
    let digits = bytes.split_to(bytes.iter().position(|byte| *byte == b',')? + 1);
    str::from_utf8(&digits).ok()?.strip_suffix(',')?.parse().ok()
}

/// Reads a row whose bytes are the key's 16, then `number,began_at,now,version,is_leased,` in
/// decimal, and then the body. The times are in milliseconds, and `is_leased` is 0 or 1.
pub(crate) fn stored(row: Row) -> Result<Stored, StoreError> {
    let read = || {
        let bytes = Bytes::from(row.bytes?);
        let key = RecordId::from_bytes(*bytes.first_chunk()?);
        let mut body = bytes.slice(key.as_bytes().len()..);
        let mut next = || take_number(&mut body);
        let id = OperationId { key, number: next()?.try_into().ok()? };
        let (began_at, now, version, is_leased) = (next()?, next()?, next()? as u64, next()? != 0);
        let age = between(began_at, now);
        Some(Stored { position: Position { began_at, id }, age, version, is_leased, body })
    };
    read().ok_or_else(malformed)
}

/// Reads rows in any order. One has no number, and is as [`stored`] takes it. Each of the others is a
/// checkpoint and its position.
pub(crate) fn loaded(mut rows: Vec<Row>) -> Result<Option<Loaded>, StoreError> {
    rows.sort_unstable_by_key(|row| row.number);
    let mut rows = rows.into_iter();
    let Some(state) = rows.next().filter(|row| row.number.is_none()) else { return Ok(None) };
    let checkpoints = rows.map(|row| row.bytes.unwrap_or_default().into()).collect();
    Ok(Some(Loaded { stored: stored(state)?, checkpoints }))
}

/// Reads a row that has an operation's key and its number.
pub(crate) fn id(row: Row) -> Result<OperationId, StoreError> {
    let read = || {
        let key = RecordId::from_bytes(*row.bytes?.first_chunk()?);
        Some(OperationId { key, number: row.number?.try_into().ok()? })
    };
    read().ok_or_else(malformed)
}

/// Both times are in milliseconds.
pub(crate) fn due(at: i64, now: i64) -> Due {
    Due { at, after: between(now, at) }
}

/// Zero if `end` is the earlier, as it may be after a clock was set back.
fn between(start: i64, end: i64) -> Duration {
    Duration::from_millis(end.saturating_sub(start).try_into().unwrap_or(0))
}

/// For a `LIMIT`.
pub(crate) fn limit(limit: usize) -> i64 {
    limit.try_into().unwrap_or(i64::MAX)
}
