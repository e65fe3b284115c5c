use std::ops::DerefMut;

use idem_runtime::store::sql::{Argument, Row, Session, SqlError, Statement, close_now};
use sqlx08::{
    Error, Executor, PgConnection, Postgres, Row as _, postgres::PgArguments, query::Query,
};

/// Something that leads to a connection.
#[derive(Debug)]
pub struct Held<C>(pub(crate) C);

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

pub(crate) fn sql_error(error: Error) -> SqlError {
    match &error {
        Error::Database(refusal) => {
            SqlError::server(refusal.code().unwrap_or_default().into_owned(), error)
        }
        Error::PoolTimedOut => SqlError::pool(error),
        Error::PoolClosed => SqlError::link(error),
        // sqlx reads a link that closes before the TLS handshake as a zero byte.
        Error::Protocol(message) if message.ends_with("SSLRequest: 0x00") => SqlError::link(error),
        _ => SqlError::other(error),
    }
}
