//! The MySQL store on sqlx's pool.

use std::fmt;

use sqlx::{
    Connection, MySql, MySqlConnection, MySqlPool,
    error::DatabaseError,
    mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlQueryResult},
};

use super::{Backend, store::sqlx_store};
use crate::store::{
    connect_error::{ConnectError, in_time},
    sql::{Dialect, mysql},
};

impl Backend for MySql {
    const DIALECT: Dialect = Dialect::MySql;
    const COMMIT: Option<&str> = Some("COMMIT");

    fn error_code(error: &dyn DatabaseError) -> String {
        let error = error.try_downcast_ref::<MySqlDatabaseError>();
        error.map(|error| error.number().to_string()).unwrap_or_default()
    }

    fn rows_affected(result: &MySqlQueryResult) -> u64 {
        result.rows_affected()
    }
}

sqlx_store! {
    /// A store in MySQL 8 or MariaDB 10.6, or later, and the one that
    /// [`mysql::Tx`](crate::mysql::Tx) needs.
    ///
    /// ```no_run
    /// # async fn example(pool: sqlx::MySqlPool) -> Result<(), Box<dyn std::error::Error>> {
    /// use idem_runtime::{Idempotency, MySqlStore};
    ///
    /// let store = MySqlStore::new(pool);
    /// store.migrate().await?;
    /// let idempotency = Idempotency::new(store);
    /// # Ok(()) }
    /// ```
    MySqlStore(MySqlPool), mysql::SCHEMA, concurrent
}

impl MySqlStore {
    pub(crate) async fn connect(url: &str) -> Result<Self, ConnectError> {
        let failed = |cause: &dyn fmt::Display| ConnectError::new("MySQL", cause);
        let options: MySqlConnectOptions = url.parse().map_err(|error| failed(&error))?;
        // A pool would retry for half a minute, and then report only that it timed out.
        let _ = in_time("MySQL", MySqlConnection::connect_with(&options)).await?.close().await;
        Self::new(MySqlPool::connect_lazy_with(options)).prepared("MySQL").await
    }
}
