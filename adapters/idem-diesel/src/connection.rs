use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use diesel::{connection::TransactionManagerStatus, result::Error};
use diesel_async::{
    AnsiTransactionManager, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    TransactionManager, pooled_connection::deadpool::Object,
};
use idem_runtime::store::sql::{Row, Session, SqlError, Statement};

use crate::query::Cached;

/// A connection, and the handle behind a [`Tx`](crate::Tx).
pub struct Connection {
    /// Present until the drop.
    held: Option<Held>,
    /// Whether to close it, instead of returning it to the pool.
    is_unfit: bool,
}

pub(crate) enum Held {
    /// One of the store's own, outside the pool.
    Own(AsyncPgConnection),
    Deadpool(Object<AsyncPgConnection>),
    #[cfg(feature = "bb8")]
    Bb8(diesel_async::pooled_connection::bb8::PooledConnection<'static, AsyncPgConnection>),
}

impl Connection {
    pub(crate) fn new(held: Held) -> Self {
        Self { held: Some(held), is_unfit: false }
    }

    pub(crate) async fn begin(mut self, script: &str) -> Result<Self, SqlError> {
        self.is_unfit = true;
        AnsiTransactionManager::begin_transaction_sql(&mut *self, script)
            .await
            .map_err(sql_error)?;
        Ok(self)
    }

    /// Diesel's own calls would end only the innermost transaction, and in a debug build they panic
    /// after one of them was cancelled.
    pub(crate) async fn end(&mut self, sql: &str) -> Result<(), SqlError> {
        self.run_script(sql).await?;
        *self.status() = TransactionManagerStatus::default();
        self.is_unfit = false;
        Ok(())
    }

    /// How many transactions Diesel counts as open.
    pub(crate) fn depth(&mut self) -> Option<u32> {
        self.status().transaction_depth().ok().flatten().map(u32::from)
    }

    fn status(&mut self) -> &mut TransactionManagerStatus {
        AnsiTransactionManager::transaction_manager_status_mut(&mut **self)
    }
}

impl Session for Connection {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        let rows = Cached(statement).load(&mut **self).await.map_err(sql_error)?;
        Ok(rows.into_iter().map(|(bytes, number)| Row::new(bytes, number)).collect())
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        Ok(Cached(statement).execute(&mut **self).await.map_err(sql_error)? as u64)
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        (**self).batch_execute(sql).await.map_err(sql_error)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.is_unfit {
            // bb8 closes such a connection as it returns. deadpool would keep it until its next use.
            self.status().set_in_error();
            if let Some(Held::Deadpool(object)) = self.held.take() {
                drop(Object::take(object));
            }
        }
    }
}

impl Deref for Connection {
    type Target = AsyncPgConnection;

    fn deref(&self) -> &AsyncPgConnection {
        match self.held.as_ref().expect("taken only by the drop") {
            Held::Own(connection) => connection,
            Held::Deadpool(connection) => connection,
            #[cfg(feature = "bb8")]
            Held::Bb8(connection) => connection,
        }
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut AsyncPgConnection {
        match self.held.as_mut().expect("taken only by the drop") {
            Held::Own(connection) => connection,
            Held::Deadpool(connection) => connection,
            #[cfg(feature = "bb8")]
            Held::Bb8(connection) => connection,
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

pub(crate) fn sql_error(error: Error) -> SqlError {
    match &error {
        Error::DatabaseError(_, details) if let Some(code) = details.sqlstate() => {
            SqlError::server(code.to_string(), error)
        }
        _ => link_or_other(error),
    }
}

/// Diesel keeps only the text of an error of tokio-postgres, without its source.
pub(crate) fn link_or_other(error: impl std::error::Error + Send + Sync + 'static) -> SqlError {
    let text = error.to_string();
    let broken = ["error connecting to server", "error communicating", "connection closed"];
    match broken.iter().any(|start| text.starts_with(start)) {
        true => SqlError::link(error),
        false => SqlError::other(error),
    }
}
