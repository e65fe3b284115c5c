use ::deadpool::managed::Manager;
use diesel::{ConnectionError, ConnectionResult};
#[cfg(feature = "bb8")]
use diesel_async::pooled_connection::bb8;
use diesel_async::{
    AsyncPgConnection,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, PoolError, deadpool},
};
use idem_runtime::store::sql::SqlError;

use crate::connection::{Connection, Pooled, sql_error};

/// One of the pools that [`store`](crate::store) takes.
#[derive(Clone, Debug)]
pub struct Pool(Kind);

#[derive(Clone)]
enum Kind {
    Deadpool(deadpool::Pool<AsyncPgConnection>),
    #[cfg(feature = "bb8")]
    Bb8(bb8::Pool<AsyncPgConnection>),
}

impl std::fmt::Debug for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl From<deadpool::Pool<AsyncPgConnection>> for Pool {
    fn from(pool: deadpool::Pool<AsyncPgConnection>) -> Self {
        Self(Kind::Deadpool(pool))
    }
}

#[cfg(feature = "bb8")]
impl From<bb8::Pool<AsyncPgConnection>> for Pool {
    fn from(pool: bb8::Pool<AsyncPgConnection>) -> Self {
        Self(Kind::Bb8(pool))
    }
}

impl Pool {
    pub(crate) async fn get(&self) -> Result<Connection, SqlError> {
        let pooled = match &self.0 {
            Kind::Deadpool(pool) => match pool.get().await {
                Ok(connection) => Pooled::Deadpool(connection),
                Err(deadpool::PoolError::Backend(error)) => return Err(backend_error(error)),
                Err(error) => return Err(SqlError::pool(error)),
            },
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => tokio::select! {
                connection = pool.get_owned() => Pooled::Bb8(connection.map_err(SqlError::pool)?),
                Some(error) = why_empty(pool) => return Err(backend_error(error)),
            },
        };
        Ok(Connection::new(pooled))
    }

    pub(crate) fn max_size(&self) -> usize {
        match &self.0 {
            Kind::Deadpool(pool) => pool.status().max_size,
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => pool.config().max_size as usize,
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(&self.0, Kind::Deadpool(pool) if pool.is_closed())
    }

    /// A pool of two that opens its connections as this one does.
    pub(crate) fn spares(&self) -> Self {
        let (pool, mut config) = (self.clone(), ManagerConfig::default());
        config.custom_setup = Box::new(move |_| Box::pin(pool.clone().open_outside()));
        let manager = AsyncDieselConnectionManager::new_with_config("", config);
        let spares = deadpool::Pool::builder(manager).max_size(2).build();
        spares.expect("only a timeout needs a runtime").into()
    }

    async fn open_outside(self) -> ConnectionResult<AsyncPgConnection> {
        let opened = match &self.0 {
            Kind::Deadpool(pool) => pool.manager().create().await,
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => pool.dedicated_connection().await,
        };
        opened.map_err(|error| match error {
            PoolError::ConnectionError(error) => error,
            PoolError::QueryError(error) => ConnectionError::CouldntSetupConfiguration(error),
        })
    }
}

/// bb8 reports every failure to connect as a timeout. A refused login would then pass for an outage,
/// under which `on_store_error = "run"` runs a handler again.
#[cfg(feature = "bb8")]
async fn why_empty(pool: &bb8::Pool<AsyncPgConnection>) -> Option<PoolError> {
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    if pool.state().connections > 0 { None } else { pool.dedicated_connection().await.err() }
}

/// Whether the driver lacks the login method or the password that the server asked for. Only the
/// text of its error tells.
fn gave_up_on_login(error: &diesel::result::Error) -> bool {
    matches!(&*error.to_string(), "authentication error" | "invalid configuration")
}

fn backend_error(error: PoolError) -> SqlError {
    match error {
        PoolError::ConnectionError(ConnectionError::CouldntSetupConfiguration(error))
            if gave_up_on_login(&error) =>
        {
            SqlError::server("28000", error)
        }
        PoolError::ConnectionError(ConnectionError::CouldntSetupConfiguration(error))
        | PoolError::QueryError(error) => sql_error(error),
        PoolError::ConnectionError(error) => SqlError::link(error),
    }
}
