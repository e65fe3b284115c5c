//! If a nested `begin` is cancelled or fails, sqlx rolls back one level too many. From then on its
//! count of open transactions is wrong, and nothing here may rely on it.

use std::ops::{Deref, DerefMut};

use futures_util::FutureExt;
use idem_runtime::store::sql::{Begin, Session, SqlError, close_if_cancelled};
use sqlx08::{Connection, PgConnection, Postgres, pool::PoolConnection};

use crate::session::{Held, sql_error};

type Transaction = sqlx08::Transaction<'static, Postgres>;

/// If the app cancels a `begin`, sqlx 0.8 returns the connection to the pool with the transaction
/// open. This keeps what its later borrowers took for committed, which a rollback here would undo.
const END_LEAKED: &str = "BEGIN;COMMIT";

/// A commit runs the query of a held cursor, and this one fails. So if sqlx takes the end of a
/// savepoint for the end of the transaction, its `COMMIT` rolls back.
const FORBID_COMMIT: &str =
    "DECLARE idem_sqlx CURSOR WITH HOLD FOR SELECT current_setting('only Idem commits this')";

/// Both leave an empty transaction, for the rollback that sqlx sends when its own is dropped.
pub(crate) const COMMIT: &str = "CLOSE idem_sqlx;COMMIT AND CHAIN";
pub(crate) const ROLLBACK: &str = "ROLLBACK AND CHAIN";

/// A transaction that never lends its connection outside a transaction.
#[derive(Debug)]
pub struct Guarded(Transaction);

impl Held<Guarded> {
    pub(crate) async fn begin(
        connection: PoolConnection<Postgres>,
        begin: &Begin,
    ) -> Result<Self, SqlError> {
        let (result, transaction) = close_if_cancelled(async {
            // With the setup in this statement, an error in it would leak the transaction.
            let statement = format!("{END_LEAKED};{}", begin.statement);
            let begun = Transaction::begin(connection, Some(statement.into())).await;
            let mut transaction = Self(Guarded(begun.map_err(sql_error)?));
            let setup = format!("{FORBID_COMMIT};{}", begin.setup);
            Ok((transaction.run_script(&setup).await, transaction))
        })
        .await?;
        if let Err(error) = result {
            transaction.discard();
            return Err(error);
        }
        Ok(transaction)
    }

    pub(crate) async fn end(&mut self, script: &str) -> Result<(), SqlError> {
        match self.is_in_transaction() {
            true => self.run_script(script).await,
            false => Err(SqlError::other("sqlx rolled the transaction back")),
        }
    }
}

impl Guarded {
    /// Once the transaction is lost, the handler's next statement would commit by itself. So a
    /// read-only transaction takes its place, and makes that statement and the commit fail.
    fn checked(&mut self) -> &mut Transaction {
        if !self.0.is_in_transaction() {
            // The first poll queues the statement. Dropping its result would queue a rollback.
            if let Some(Ok(begun)) = self.0.begin_with("BEGIN READ ONLY").now_or_never() {
                std::mem::forget(begun);
            }
        }
        &mut self.0
    }
}

impl Deref for Guarded {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.checked()
    }
}

impl Deref for Held<Guarded> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Held<Guarded> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.0.checked()
    }
}

impl AsMut<Transaction> for Held<Guarded> {
    fn as_mut(&mut self) -> &mut Transaction {
        self.0.checked()
    }
}
