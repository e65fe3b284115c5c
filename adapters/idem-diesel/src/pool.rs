use std::time::Duration;

use ::deadpool::managed::{Manager, TimeoutType};
use diesel::ConnectionError;
#[cfg(feature = "bb8")]
use diesel_async::pooled_connection::bb8;
use diesel_async::{
    AsyncPgConnection,
    pooled_connection::{PoolError, deadpool},
};
use idem_runtime::store::sql::SqlError;

use crate::connection::{Connection, Held, link_or_other, sql_error};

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
        let held = match &self.0 {
            Kind::Deadpool(pool) => Held::Deadpool(pool.get().await.map_err(deadpool_error)?),
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => Held::Bb8(pool.get_owned().await.map_err(SqlError::pool)?),
        };
        Ok(Connection::new(held))
    }

    pub(crate) async fn connect(&self) -> Result<Connection, SqlError> {
        let opened = match &self.0 {
            Kind::Deadpool(pool) => pool.manager().create().await,
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => pool.dedicated_connection().await,
        };
        Ok(Connection::new(Held::Own(opened.map_err(login_error)?)))
    }

    pub(crate) fn connect_runs_hooks(&self) -> bool {
        !matches!(self.0, Kind::Deadpool(_))
    }

    pub(crate) fn acquire_timeout(&self) -> Option<Duration> {
        match &self.0 {
            Kind::Deadpool(pool) => pool.timeouts().wait,
            #[cfg(feature = "bb8")]
            Kind::Bb8(pool) => Some(pool.config().connection_timeout),
        }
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
}

fn deadpool_error(error: deadpool::PoolError) -> SqlError {
    match error {
        deadpool::PoolError::Backend(error) => login_error(error),
        deadpool::PoolError::Timeout(TimeoutType::Wait) => SqlError::pool(error),
        deadpool::PoolError::Timeout(_) | deadpool::PoolError::Closed => SqlError::link(error),
        _ => SqlError::other(error),
    }
}

fn login_error(error: PoolError) -> SqlError {
    match error {
        PoolError::ConnectionError(ConnectionError::CouldntSetupConfiguration(error))
        | PoolError::QueryError(error) => sql_error(error),
        PoolError::ConnectionError(error) => link_or_other(error),
    }
}
