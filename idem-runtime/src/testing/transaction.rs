use std::{any::Any, fmt, sync::Arc};

use futures_util::future::BoxFuture;
use sqlx::Pool;

use crate::{
    engine::transaction::slot::TransactionSlot,
    store::{Commit, StoreError, Transaction, sql::sqlx::SqlxTransaction},
    web::request::sqlx_tx,
};

macro_rules! test_tx {
    ($(#[$docs:meta])* $name:ident($database:ty) => $tx:ty) => {
        $(#[$docs])*
        pub struct $name(Arc<TransactionSlot>);

        impl $name {
            /// Begins a transaction on `pool`.
            pub async fn begin(pool: &Pool<$database>) -> sqlx::Result<Self> {
                let slot = TransactionSlot::new::<SqlxTransaction<$database>>();
                slot.fill(Box::new(NeverCommits(SqlxTransaction::new(pool.begin().await?))));
                Ok(Self(slot))
            }

            /// Lends the transaction out. It sees what earlier borrowers wrote.
            ///
            /// # Panics
            ///
            /// If the last `Tx` is still alive, which under the attribute would give 500.
            #[track_caller]
            pub fn tx(&self) -> $tx {
                self.0.lend().expect("the last `Tx` was kept past its handler's end")
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

#[cfg(feature = "postgres")]
test_tx! {
    /// A transaction to lend to a handler's `inner` function. It rolls back when it is dropped.
    ///
    /// ```no_run
    /// # use idem_runtime::{Tx, testing::TestTx};
    /// # async fn reload_inner(_: Tx) {}
    /// # async fn example(pool: sqlx::PgPool) -> sqlx::Result<()> {
    /// let test = TestTx::begin(&pool).await?;
    /// reload_inner(test.tx()).await;
    ///
    /// let balance = sqlx::query_scalar::<_, i64>("SELECT cents FROM balances");
    /// assert_eq!(balance.fetch_one(&mut *test.tx()).await?, 500);
    /// # Ok(()) }
    /// ```
    TestTx(sqlx::Postgres) => sqlx_tx::postgres::Tx
}

#[cfg(feature = "mysql")]
test_tx! {
    /// A MySQL transaction to lend to a handler's `inner` function. It rolls back when it is dropped.
    MySqlTestTx(sqlx::MySql) => sqlx_tx::mysql::Tx
}

#[cfg(feature = "sqlite")]
test_tx! {
    /// A SQLite transaction to lend to a handler's `inner` function. It rolls back when it is dropped.
    SqliteTestTx(sqlx::Sqlite) => sqlx_tx::sqlite::Tx
}

/// sqlx rolls its transaction back when that is dropped.
struct NeverCommits<H>(H);

impl<H: Any + Send + Sync> Transaction for NeverCommits<H> {
    fn handle(&self) -> &dyn Any {
        &self.0
    }

    fn handle_mut(&mut self) -> &mut dyn Any {
        &mut self.0
    }

    fn commit(self: Box<Self>, _: Option<Commit>) -> BoxFuture<'static, Result<(), StoreError>> {
        Box::pin(async { Err(StoreError::Rejected("a test's transaction never commits".into())) })
    }

    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), StoreError>> {
        Box::pin(async { Ok(()) })
    }
}
