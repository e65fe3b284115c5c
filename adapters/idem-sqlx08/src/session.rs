use std::ops::DerefMut;

use idem_runtime::store::sql::{
    Argument, Row, Session, SqlError, Statement, close_if_cancelled, close_now,
};
use sqlx08::{
    Error, Executor, PgConnection, Postgres, Row as _, postgres::PgArguments, query::Query,
};

/// Something that leads to a pooled connection.
#[derive(Debug)]
pub struct Held<C>(pub(crate) C);

impl<C: DerefMut<Target = PgConnection> + Send + 'static> Held<C> {
    /// Runs `script` first, and closes the connection unless that succeeds.
    pub(crate) async fn after(mut self, script: &str) -> Result<Self, SqlError> {
        let (result, held) =
            close_if_cancelled(async move { (self.run_script(script).await, self) }).await;
        if let Err(error) = result {
            held.discard();
            return Err(error);
        }
        Ok(held)
    }
}

impl<C: DerefMut<Target = PgConnection> + Send + 'static> Session for Held<C> {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        let rows = bound(statement).fetch_all(&mut *self.0).await.map_err(sql_error)?;
        let rows = rows.iter().map(|row| Ok(Row::new(row.try_get(0)?, row.try_get(1)?)));
        rows.collect::<Result<_, _>>().map_err(sql_error)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        Ok(bound(statement).execute(&mut *self.0).await.map_err(sql_error)?.rows_affected())
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        self.0.execute(sql).await.map(drop).map_err(sql_error)
    }

    fn discard(self) {
        close_now(self);
    }
}

fn bound(statement: Statement) -> Query<'static, Postgres, PgArguments> {
    statement.arguments.iter().fold(sqlx08::query(statement.sql), |query, value| match value {
        Argument::Bytes(bytes) => query.bind(bytes.as_deref().map(<[u8]>::to_vec)),
        Argument::Integer(number) => query.bind(*number),
    })
}

/// sqlx gives up on a login whose method it lacks. The server is up, so that is a refused login.
pub(crate) fn pool_error(error: Error) -> SqlError {
    match error {
        Error::Protocol(_) => SqlError::server("28000", error),
        _ => sql_error(error),
    }
}

pub(crate) fn sql_error(error: Error) -> SqlError {
    match error.as_database_error().map(|refusal| refusal.code().unwrap_or_default().into_owned()) {
        Some(code) => SqlError::server(code, error),
        None if matches!(error, Error::PoolTimedOut | Error::PoolClosed) => SqlError::pool(error),
        None => SqlError::link(error),
    }
}
