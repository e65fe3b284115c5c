//! The SQLite store on sqlx's pool.

use std::fmt;

use sqlx::{
    Connection, Sqlite, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteQueryResult},
};

use super::{Backend, store::sqlx_store};
use crate::store::{
    connect_error::{ConnectError, in_time},
    sql::{Dialect, sqlite},
};

impl Backend for Sqlite {
    const DIALECT: Dialect = Dialect::Sqlite;

    fn rows_affected(result: &SqliteQueryResult) -> u64 {
        result.rows_affected()
    }

    async fn is_in_memory(connection: &mut SqliteConnection) -> sqlx::Result<bool> {
        let has_no_file = "SELECT file = '' FROM pragma_database_list WHERE name = 'main'";
        sqlx::query_scalar(has_no_file).fetch_one(connection).await
    }

    /// Some errors roll the whole transaction back, and later statements would then commit one by
    /// one. The hook turns each such commit into a rollback.
    async fn forbid_commits(connection: &mut SqliteConnection, forbid: bool) -> sqlx::Result<()> {
        let mut handle = connection.lock_handle().await?;
        match forbid {
            true => handle.set_commit_hook(|| false),
            false => handle.remove_commit_hook(),
        }
        Ok(())
    }
}

sqlx_store! {
    /// A store in a SQLite file, and the one that [`sqlite::Tx`](crate::sqlite::Tx) needs.
    ///
    /// ```no_run
    /// # async fn example(pool: sqlx::SqlitePool) -> Result<(), Box<dyn std::error::Error>> {
    /// use idem_runtime::{Idempotency, SqliteStore};
    ///
    /// let store = SqliteStore::new(pool);
    /// store.migrate().await?;
    /// let idempotency = Idempotency::new(store);
    /// # Ok(()) }
    /// ```
    ///
    /// The processes of one machine can share the file. They keep their locks in a directory beside
    /// it, whose name ends in `-idem`. [`migrate`](Self::migrate) also switches the file to a
    /// write-ahead log.
    SqliteStore(SqlitePool), sqlite::SCHEMA
}

impl SqliteStore {
    /// `location` is the URL after `sqlite:`.
    pub(crate) async fn connect(location: &str) -> Result<Self, ConnectError> {
        let failed = |cause: &dyn fmt::Display| ConnectError::new("SQLite", cause);
        let options: SqliteConnectOptions =
            format!("sqlite:{location}").parse().map_err(|error| failed(&error))?;
        let (path, query) = location.split_once('?').unwrap_or((location, ""));
        let says = |pair| query.split('&').any(|given| given == pair);
        if matches!(path.trim_start_matches("//"), "" | ":memory:") || says("mode=memory") {
            return Err(failed(&"name a file, as in sqlite://idem.db, or use memory://"));
        }
        let options = options.create_if_missing(!says("mode=rw"));
        // SQLite says only that it is unable to open the file.
        let opened = async {
            SqliteConnection::connect_with(&options).await.map_err(|error| {
                let path = options.get_filename();
                let cause = std::fs::File::options().append(true).open(path).err();
                let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
                format!("{}: {error}{cause}", path.display())
            })
        };
        let _ = in_time("SQLite", opened).await?.close().await;
        Self::new(SqlitePool::connect_lazy_with(options)).prepared("SQLite").await
    }
}
