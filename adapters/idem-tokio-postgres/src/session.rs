use std::{error::Error as _, ops::Deref};

use deadpool::managed::Object;
use deadpool_postgres::{
    Client, ClientWrapper, PoolError,
    tokio_postgres::{
        self, Error,
        types::{ToSql, Type},
    },
};
use idem_runtime::store::sql::{Argument, Row, Session, SqlError, Statement};

use crate::spare::Spares;

pub(crate) enum Connection {
    Pooled(Client),
    Spare(Object<Spares>),
}

impl Connection {
    fn client(&self) -> &ClientWrapper {
        match self {
            Self::Pooled(client) => client,
            Self::Spare(client) => client,
        }
    }
}

impl Session for Connection {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<Row>, SqlError> {
        fetch(self.client(), statement).await.map_err(sql_error)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64, SqlError> {
        execute(self.client(), statement).await.map_err(sql_error)
    }

    async fn run_script(&mut self, sql: &str) -> Result<(), SqlError> {
        self.client().batch_execute(sql).await.map_err(sql_error)
    }

    fn discard(self) {
        match self {
            Self::Pooled(client) => drop(Object::take(client)),
            Self::Spare(client) => drop(Object::take(client)),
        }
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
    is_unfit: bool,
}

impl Transaction {
    pub(crate) async fn begin(client: Client, script: &str) -> Result<Self, SqlError> {
        let mut transaction = Self { client: Some(client), is_unfit: true };
        transaction.run_script(script).await.map(|()| transaction)
    }

    pub(crate) async fn end(&mut self, sql: &str) -> Result<(), SqlError> {
        self.run_script(sql).await.map(|()| self.is_unfit = false)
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
        if self.is_unfit {
            drop(self.client.take().map(Object::take));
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

    fn discard(mut self) {
        self.is_unfit = true;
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

/// tokio-postgres prints only the kind of an error, and leaves the cause to its source.
fn sql_error(error: Error) -> SqlError {
    match error.as_db_error() {
        Some(refusal) => SqlError::server(refusal.code().code(), refusal.clone()),
        None => SqlError::link(with_cause(&error)),
    }
}

fn with_cause(error: &Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}

/// Whether the driver lacks the login method or the password that the server asked for. Only the
/// text of its error tells.
fn gave_up_on_login(error: &Error) -> bool {
    matches!(&*error.to_string(), "authentication error" | "invalid configuration")
}

pub(crate) fn pool_error(error: PoolError) -> SqlError {
    match error {
        PoolError::Backend(error) if gave_up_on_login(&error) => {
            SqlError::server("28000", with_cause(&error))
        }
        PoolError::Backend(error) => sql_error(error),
        other => SqlError::pool(other),
    }
}
