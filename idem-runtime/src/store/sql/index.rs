//! The index, as rows of the one table.
//!
//! An entry's id is its list and then its key, so a list is a range of the primary key. A record's
//! id is a hash, and falls into that range once in 2^64 times. The row's bytes are the key and
//! then the entry.
//!
//! The row expires after a century, so that no sweep removes it.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;

use super::{SqlStore, dialect::id_bytes, driver::Statement};
use crate::{
    identity::RecordId,
    store::{
        Condition, Index, Page, Priority, Put, RecordPage, Store, StoreError, Write,
        index::{HEAD_BYTES, PAGE_SIZE},
    },
};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// A dialect's queries for the index.
pub(super) struct IndexSql {
    /// Takes the first id, the last id and a limit. Selects the live rows' bytes, ordered by id.
    pub(super) scan: &'static str,
    /// Takes a length, the first id and a limit. Selects each live row's id followed by so many of
    /// its bytes, ordered by id.
    pub(super) heads: &'static str,
}

fn id(list: u64, key: u64) -> RecordId {
    RecordId::from_bytes((u128::from(list) << 64 | u128::from(key)).to_be_bytes())
}

impl SqlStore {
    async fn select_page(&self, statement: Statement) -> Result<Vec<Bytes>, StoreError> {
        let rows = self.database.clone().select(statement.integer(PAGE_SIZE as i64)).await?;
        Ok(rows.into_iter().filter_map(|row| row.bytes).map(Bytes::from).collect())
    }
}

impl Index for SqlStore {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let prefix = key.to_be_bytes();
            let row: Arc<[u8]> = [&prefix, &*entry].concat().into();
            let put = Put::new(id(list, key), &row, CENTURY);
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
            let scan = Statement::new(self.database.index_sql().scan)
                .bytes(id_bytes(id(list, cursor)))
                .bytes(id_bytes(id(list, u64::MAX)));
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
