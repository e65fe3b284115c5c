use std::ops::Deref;

use deadpool_postgres::{
    Client, ClientWrapper,
    tokio_postgres::{
        self, Error,
        types::{ToSql, Type},
    },
};
use idem_runtime::store::sql::{Argument, Row, Session, SqlError, Statement};

/// One of the store's own connections.
pub(crate) struct Connection(pub(crate) ClientWrapper);

impl Session for Connection {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        fetch(&self.0, statement).await.map_err(sql_error)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        execute(&self.0, statement).await.map_err(sql_error)
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        self.0.batch_execute(sql).await.map_err(sql_error)
    }
}

/// The handle behind a [`Tx`](crate::Tx).
///
/// deadpool would hand out a client that is still in a transaction. So the client goes back to the
/// pool only once its transaction has ended, and is closed in every other case.
#[derive(Debug)]
pub struct Transaction {
    /// Present until the drop.
    client: Option<Client>,
    has_ended: bool,
}

impl Transaction {
    pub(crate) fn new(client: Client) -> Self {
        Self { client: Some(client), has_ended: false }
    }

    pub(crate) async fn end(&mut self, sql: &str) -> Result<(), SqlError> {
        self.run_script(sql).await.map(|()| self.has_ended = true)
    }
}

impl Deref for Transaction {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client.as_ref().expect("taken only by the drop")
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.has_ended {
            drop(self.client.take().map(Client::take));
        }
    }
}

impl Session for Transaction {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        fetch(self, statement).await.map_err(sql_error)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        execute(self, statement).await.map_err(sql_error)
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        self.batch_execute(sql).await.map_err(sql_error)
    }
}

type Value<'a> = Box<dyn ToSql + Send + Sync + 'a>;

async fn prepare<'a>(
    client: &ClientWrapper,
    statement: &'a Statement,
) -> Result<(tokio_postgres::Statement, Vec<Value<'a>>), Error> {
    let typed = statement.arguments.iter().map(|argument| match argument {
        Argument::Bytes(bytes) => (Type::BYTEA, Box::new(bytes.as_deref()) as Value),
        Argument::Integer(number) => (Type::INT8, Box::new(number) as Value),
    });
    let (types, values): (Vec<_>, _) = typed.unzip();
    Ok((client.prepare_typed_cached(statement.sql, &types).await?, values))
}

async fn fetch(client: &ClientWrapper, statement: Statement) -> Result<Vec<Row>, Error> {
    let (prepared, values) = prepare(client, &statement).await?;
    let values: Vec<_> = values.iter().map(|value| &**value as _).collect();
    let rows = client.query(&prepared, &values).await?;
    rows.iter().map(|row| Ok(Row::new(row.try_get(0)?, row.try_get(1)?))).collect()
}

async fn execute(client: &ClientWrapper, statement: Statement) -> Result<u64, Error> {
    let (prepared, values) = prepare(client, &statement).await?;
    client.execute_raw(&prepared, values).await
}

pub(crate) fn sql_error(error: Error) -> SqlError {
    match error.as_db_error() {
        Some(refusal) => SqlError::server(refusal.code().code(), refusal.clone()),
        None if error.is_closed() => SqlError::link(error),
        None => SqlError::other(error),
    }
}
