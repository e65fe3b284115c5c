//! Sets up the sessions behind the store's own connections, and learns what their server is.

use super::errors::UNKNOWN_VARIABLE;
use crate::store::sql::{
    driver::{Session, Statement},
    error::SqlError,
};

const IS_GALERA: &str =
    "SELECT CAST(NULL AS BINARY) AS bytes, CAST(@@wsrep_on AS SIGNED) AS number";

const LOGS_STATEMENTS: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(@@binlog_format = 'STATEMENT' AS SIGNED) AS number";

/// A node applies the others' commits a moment late. With this, it catches up before each read,
/// update and deletion, so that none takes a record that it has not seen yet for absent.
const SEE_ALL_COMMITS: &str = "SET SESSION wsrep_sync_wait=@@wsrep_sync_wait|3";

/// MariaDB then never waits for a row. MySQL's shortest wait is a second, so its writes test the lock
/// first. Each server runs only its own comment.
pub(super) const LIMIT_WAITS: &str = "SET SESSION innodb_lock_wait_timeout=/*M! 0 */ /*!80000 1 */";

/// What a session has shown of its server.
pub(super) struct Server {
    pub(super) is_galera: bool,
    /// Under that format of its binary log, the server refuses to write at `READ COMMITTED`.
    pub(super) logs_statements: bool,
}

pub(super) async fn set_up(connection: &mut impl Session) -> Result<Server, SqlError> {
    connection.run_script(LIMIT_WAITS).await?;
    let is_galera = match connection.fetch(Statement::new(IS_GALERA)).await {
        Ok(rows) => rows.iter().any(|row| row.number == Some(1)),
        Err(error) if error.code() == Some(UNKNOWN_VARIABLE) => false,
        Err(error) => return Err(error),
    };
    if is_galera {
        connection.run_script(SEE_ALL_COMMITS).await?;
    }
    let format = connection.fetch(Statement::new(LOGS_STATEMENTS)).await?;
    Ok(Server { is_galera, logs_statements: format.iter().any(|row| row.number == Some(1)) })
}
