//! Operations, in the tables `idempotency_operations`, `idempotency_checkpoints` and
//! `idempotency_tags`. This is the part that all dialects share.

pub(super) mod change;
pub(super) mod dialect;
pub(super) mod rows;

use std::{sync::Arc, time::Duration};

use self::{change::Change, dialect::OperationSql};
use super::{
    SqlStore,
    database::{Call, Database},
    dialect::Sql,
    driver::Driver,
    pool::Lane,
};
use crate::store::{
    Source,
    operations::{
        Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Operations,
        Position, Reply, Save, Stored, Which,
    },
};

/// The operations of a [`Database`] of any driver and dialect.
pub(super) trait AnyOperations {
    fn change(self: Arc<Self>, change: Change) -> Call<Changed>;
    fn load(self: Arc<Self>, which: Which, source: Source) -> Call<Option<Loaded>>;
    fn next_due(self: Arc<Self>, queue: u64) -> Call<Option<Due>>;
    fn claim(self: Arc<Self>, queue: u64, limit: usize, hold: Duration) -> Call<Vec<OperationId>>;
    fn find(
        self: Arc<Self>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Call<Vec<Stored>>;
    fn count(self: Arc<Self>, list: u64) -> Call<u64>;
    fn has_operations(self: Arc<Self>) -> Call<bool>;
    fn check_operations(self: Arc<Self>) -> Call<()>;
}

impl<D: Driver, L: Sql> AnyOperations for Database<D, L> {
    fn change(self: Arc<Self>, change: Change) -> Call<Changed> {
        Box::pin(L::submit_change(self, change))
    }

    fn load(self: Arc<Self>, which: Which, source: Source) -> Call<Option<Loaded>> {
        let load = move |sql: Arc<L>, mut on| async move { sql.load(&mut on, which, source).await };
        Box::pin(async move { self.run(Lane::Shared, load).await })
    }

    fn next_due(self: Arc<Self>, queue: u64) -> Call<Option<Due>> {
        let look = move |sql: Arc<L>, mut on| async move { sql.next_due(&mut on, queue).await };
        Box::pin(async move { self.run(Lane::Shared, look).await })
    }

    fn claim(self: Arc<Self>, queue: u64, limit: usize, hold: Duration) -> Call<Vec<OperationId>> {
        Box::pin(async move {
            let locks = L::lock_for_statement(&self).await?;
            let claim = move |sql: Arc<L>, mut on| async move {
                let _locks = locks;
                sql.claim(&mut on, queue, limit, hold).await
            };
            self.run(Lane::Shared, claim).await
        })
    }

    fn find(
        self: Arc<Self>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Call<Vec<Stored>> {
        let find =
            move |sql: Arc<L>, mut on| async move { sql.find(&mut on, among, after, limit).await };
        Box::pin(async move { self.run(Lane::Shared, find).await })
    }

    fn count(self: Arc<Self>, list: u64) -> Call<u64> {
        let count = move |sql: Arc<L>, mut on| async move { sql.count(&mut on, list).await };
        Box::pin(async move { self.run(Lane::Shared, count).await })
    }

    fn has_operations(self: Arc<Self>) -> Call<bool> {
        let ask = move |sql: Arc<L>, mut on| async move { sql.has_operations(&mut on).await };
        Box::pin(async move { self.run(Lane::Shared, ask).await })
    }

    fn check_operations(self: Arc<Self>) -> Call<()> {
        Box::pin(async move {
            let _locks = L::lock_for_statement(&self).await?;
            OperationSql::check_operations(&*self.sql, &mut self.checkout(Lane::Shared).await?)
                .await
        })
    }
}

impl SqlStore {
    fn change(&self, change: Change) -> Reply<'_, Changed> {
        self.start_sweeping();
        self.database.clone().change(change)
    }
}

impl Operations for SqlStore {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        self.change(Change::Begin(begin))
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        self.change(Change::Append { version, checkpoint })
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        self.change(Change::Renew { id, version, lease })
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        self.change(Change::Save(save))
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        self.change(Change::Finish(save, record))
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        self.database.clone().load(which, source)
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.database.clone().next_due(queue)
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        self.database.clone().claim(queue, limit, hold)
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        self.database.clone().find(among, after, limit)
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.database.clone().count(list)
    }
}
