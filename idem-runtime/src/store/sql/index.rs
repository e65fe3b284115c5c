//! The index, as rows of the one table.
//!
//! An entry's id is its list and then its key, so a list is a range of the primary key. A record's
//! id is a hash, and falls into that range once in 2^64 times. The row's bytes are the key and
//! then the entry.
//!
//! The row expires a century after the entry is due. So no sweep removes it, and the index on
//! `expires_at` has the entries in the order of their times, after all records.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;

use super::{SqlStore, dialect::id_bytes, driver::Statement};
use crate::{
    identity::RecordId,
    store::{
        Condition, Index, Page, Position, Priority, Put, RecordPage, Scheduled, Store, StoreError,
        Window, Write,
        index::{HEAD_BYTES, PAGE_SIZE},
    },
};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
const CENTURY_MILLIS: i64 = CENTURY.as_millis() as i64;

/// A dialect's queries for the index. Times are in milliseconds since 1970.
pub(super) struct IndexSql {
    /// Selects the time.
    pub(super) now: &'static str,
    /// Takes the first id, the last id and a limit. Selects the live rows' bytes, ordered by id.
    pub(super) scan: &'static str,
    /// Takes the first id and the last id. Counts the live rows.
    pub(super) count: &'static str,
    /// Takes the first expiry, the last expiry, the list, the first expiry again, the first id with
    /// that expiry, and a limit. Selects the rows' bytes and expiries, ordered by expiry and id.
    pub(super) by_time: &'static str,
    /// Takes a length, the first id and a limit. Selects each live row's id followed by so many of
    /// its bytes, ordered by id.
    pub(super) heads: &'static str,
}

fn id(list: u64, key: u64) -> RecordId {
    RecordId::from_bytes((u128::from(list) << 64 | u128::from(key)).to_be_bytes())
}

fn in_list(sql: &'static str, list: u64, first_key: u64) -> Statement {
    Statement::new(sql).bytes(id_bytes(id(list, first_key))).bytes(id_bytes(id(list, u64::MAX)))
}

impl SqlStore {
    async fn select_number(&self, statement: Statement) -> Result<i64, StoreError> {
        let rows = self.database.clone().select(statement).await?;
        Ok(rows.first().and_then(|row| row.number).unwrap_or(0))
    }

    async fn select_page(&self, statement: Statement) -> Result<Vec<Bytes>, StoreError> {
        let rows = self.database.clone().select(statement.integer(PAGE_SIZE as i64)).await?;
        Ok(rows.into_iter().filter_map(|row| row.bytes).map(Bytes::from).collect())
    }
}

impl Index for SqlStore {
    fn put(
        &self,
        list: u64,
        key: u64,
        entry: Arc<[u8]>,
        due_in: Duration,
    ) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let prefix = key.to_be_bytes();
            let row: Arc<[u8]> = [&prefix, &*entry].concat().into();
            let put = Put::new(id(list, key), &row, CENTURY + due_in.min(CENTURY));
            let put = put.condition(Condition::AbsentOrPrefix(&prefix)).priority(Priority::Outcome);
            match self.write(put).await? {
                Write::Done => Ok(()),
                _ => Err(StoreError::Rejected("a record has the id of an index entry".into())),
            }
        })
    }

    fn delete(&self, list: u64, key: u64) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move { self.remove(id(list, key), &key.to_be_bytes()).await.map(drop) })
    }

    fn scan(&self, list: u64, cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(async move {
            let scan = in_list(self.database.index_sql().scan, list, cursor);
            let mut entries = self.select_page(scan).await?;
            let mut last = None;
            for entry in &mut entries {
                last = entry.try_get_u64().ok();
            }
            let next =
                last.filter(|_| entries.len() == PAGE_SIZE).and_then(|key| key.checked_add(1));
            Ok(Page::new(entries, next))
        })
    }

    fn by_time(
        &self,
        list: u64,
        window: Window,
    ) -> BoxFuture<'_, Result<Vec<Scheduled>, StoreError>> {
        Box::pin(async move {
            let sql = self.database.index_sql();
            let now = self.select_number(Statement::new(sql.now)).await?;
            let (first_due, first_key) = match window.after {
                None => (0, 0),
                Some(Position { due_at, key: u64::MAX }) => (due_at.saturating_add(1), 0),
                Some(Position { due_at, key }) => (due_at, key + 1),
            };
            let last_due = if window.only_due { now } else { now + CENTURY_MILLIS };
            let Some(first_due) = i64::try_from(first_due).ok().filter(|due| *due <= last_due)
            else {
                return Ok(Vec::new());
            };
            let statement = Statement::new(sql.by_time)
                .integer(first_due + CENTURY_MILLIS)
                .integer(last_due + CENTURY_MILLIS)
                .bytes(Bytes::from_owner(list.to_be_bytes()))
                .integer(first_due + CENTURY_MILLIS)
                .bytes(id_bytes(id(list, first_key)))
                .integer(i64::try_from(window.limit).unwrap_or(i64::MAX));
            let scheduled =
                self.database.clone().select(statement).await?.into_iter().filter_map(|row| {
                    let (mut entry, due_at) =
                        (Bytes::from(row.bytes?), row.number? - CENTURY_MILLIS);
                    let key = entry.try_get_u64().ok()?;
                    let due_in = Duration::from_millis((due_at - now).try_into().unwrap_or(0));
                    let position = Position { due_at: due_at.try_into().ok()?, key };
                    Some(Scheduled::new(position, due_in, entry))
                });
            Ok(scheduled.collect())
        })
    }

    fn count(&self, list: u64) -> BoxFuture<'_, Result<u64, StoreError>> {
        let count = in_list(self.database.index_sql().count, list, 0);
        Box::pin(async move { Ok(self.select_number(count).await?.unsigned_abs()) })
    }

    /// The cursor is the first id of its page.
    fn records(&self, cursor: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>> {
        Box::pin(async move {
            let first = cursor.and_then(|mut cursor| cursor.try_get_u128().ok()).unwrap_or(0);
            let statement = Statement::new(self.database.index_sql().heads)
                .integer(HEAD_BYTES as i64)
                .bytes(Bytes::from_owner(first.to_be_bytes()));
            let rows = self.select_page(statement).await?;
            let (is_full, mut last, mut heads) = (rows.len() == PAGE_SIZE, None, Vec::new());
            for mut head in rows {
                let Ok(id) = head.try_get_u128() else { continue };
                last = Some(id);
                let id = id.to_be_bytes();
                let is_entry = head.starts_with(&id[8..]);
                if !is_entry {
                    heads.push((RecordId::from_bytes(id), head));
                }
            }
            let next = last.filter(|_| is_full).and_then(|id| id.checked_add(1));
            Ok(RecordPage::new(heads, next.map(|id| Bytes::from_owner(id.to_be_bytes()))))
        })
    }
}
