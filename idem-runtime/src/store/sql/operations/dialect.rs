//! What each database's SQL must provide for operations.

use std::{sync::Arc, time::Duration};

use super::change::Change;
use crate::store::{
    Source, StoreError,
    operations::{Among, Changed, Due, Loaded, OperationId, Position, Stored, Which},
    sql::{
        checkout::Checkout,
        database::Database,
        dialect::{Sql, SweepCursor},
        driver::{Driver, Session},
    },
};

/// It touches no row, but a server checks the rights all the same.
pub(crate) const USE_RIGHTS: &str = "
    INSERT INTO idempotency_operations SELECT * FROM idempotency_operations WHERE 1 = 0;
    UPDATE idempotency_operations SET version = version WHERE 1 = 0;
    DELETE FROM idempotency_operations WHERE 1 = 0;
    INSERT INTO idempotency_checkpoints SELECT * FROM idempotency_checkpoints WHERE 1 = 0;
    DELETE FROM idempotency_checkpoints WHERE 1 = 0;
    INSERT INTO idempotency_tags SELECT * FROM idempotency_tags WHERE 1 = 0;
    DELETE FROM idempotency_tags WHERE 1 = 0";

/// A method with the name of a call of [`Operations`](crate::store::Operations) has its contract.
pub(in crate::store::sql) trait OperationSql: Sized {
    /// Takes a change to the database, in a batch if others are waiting too.
    fn submit_change<D: Driver>(
        database: Arc<Database<D, Self>>,
        change: Change,
    ) -> impl Future<Output = Result<Changed, StoreError>> + Send + 'static
    where
        Self: Sql,
    {
        async move { database.change_alone(change).await }
    }

    /// Makes one change. It gives `Busy` soon if another session has locked a row that it needs.
    fn change(
        &self,
        connection: &mut Checkout<impl Session>,
        change: Change,
    ) -> impl Future<Output = Result<Changed, StoreError>> + Send;

    fn load(
        &self,
        connection: &mut Checkout<impl Session>,
        which: Which,
        source: Source,
    ) -> impl Future<Output = Result<Option<Loaded>, StoreError>> + Send;

    fn next_due(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
    ) -> impl Future<Output = Result<Option<Due>, StoreError>> + Send;

    /// It runs under [`Sql::lock_for_statement`].
    fn claim(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
        limit: usize,
        hold: Duration,
    ) -> impl Future<Output = Result<Vec<OperationId>, StoreError>> + Send;

    fn find(
        &self,
        connection: &mut Checkout<impl Session>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<Stored>, StoreError>> + Send;

    fn count(
        &self,
        connection: &mut Checkout<impl Session>,
        list: u64,
    ) -> impl Future<Output = Result<u64, StoreError>> + Send;

    /// Whether the tables are there. An app that has no `Steps` and runs its own migrations may
    /// lack them, and they are then neither checked nor swept.
    fn has_operations(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Uses every right that operations need, and leaves nothing behind.
    fn check_operations(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        connection.run_script(USE_RIGHTS)
    }

    /// Deletes up to `limit` operations whose time for that has come, with their checkpoints and
    /// tags. Returns how many, and where to go on. It runs under [`Sql::lock_for_statement`].
    fn sweep_operations(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> impl Future<Output = Result<(u64, SweepCursor), StoreError>> + Send;
}
