//! A transaction that goes to the server as one script, from its beginning to its commit.
//!
//! - Its text has only ids and numbers, since a server may log it. Other bytes are staged in a
//!   variable first.
//! - It runs at `READ COMMITTED`, which locks no gaps, unless the binary log forbids that.
//! - A script that commits leaves no lock behind. One that fails midway is rolled back in the next
//!   round trip. If that never comes, the server closes the session after [`IDLE_SECONDS`].
//! - Galera may abort the transaction between two statements. With `autocommit` off, the later ones
//!   then commit nothing, the savepoint is gone, and the server reports the abort at the script's end.

use std::fmt::{Display, Write as _};

use bytes::Bytes;

use super::{MySql, errors, fail_unless, transaction::COMMIT};
use crate::store::{
    StoreError,
    sql::{
        checkout::Checkout,
        driver::{Session, Statement},
    },
};

const IDLE_SECONDS: u32 = 1;

const STAGE: &str = "SET @idem_staged = CAST(? AS BINARY)";

const RESTORE_SESSION: &str = "SET autocommit=1,wait_timeout=@idem_wait,@idem_staged=NULL";

/// The server's name for the lock of [`Script::one_at_a_time`].
const LOCK_NAME: &str = "CONCAT('idem-subjects-',CRC32(DATABASE()))";

#[derive(Default)]
pub(super) struct Script {
    text: String,
    staged: Option<Vec<u8>>,
    takes_named_lock: bool,
}

/// How a script has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Committed,
    /// A requirement was not met or a key was taken, and nothing has changed.
    Unmet,
}

impl Script {
    pub(super) fn push(&mut self, statement: impl Display) {
        let _ = write!(self.text, "{statement};");
    }

    /// An expression for `bytes`.
    pub(super) fn bytes(&mut self, bytes: &[u8]) -> String {
        let staged = self.staged.get_or_insert_default();
        let start = staged.len() + 1;
        staged.extend_from_slice(bytes);
        format!("MID(@idem_staged,{start},{})", bytes.len())
    }

    /// An expression for `text`.
    pub(super) fn text(&mut self, text: &str) -> String {
        format!("CONVERT({} USING utf8mb4)", self.bytes(text.as_bytes()))
    }

    /// Ends the script unless `aggregate` is true of `rows`, which is what follows a `FROM`.
    pub(super) fn require(&mut self, aggregate: &str, rows: &str) {
        self.push(format_args!("SELECT {} INTO @idem_rows FROM {rows}", fail_unless(aggregate)));
    }

    /// Adds statements that no two scripts run at once, unless one has waited for a second.
    pub(super) fn one_at_a_time(&mut self, statements: impl Display) {
        self.takes_named_lock = true;
        self.push(format_args!(
            "DO GET_LOCK({LOCK_NAME},1);{statements};DO RELEASE_LOCK({LOCK_NAME})"
        ));
    }

    pub(super) async fn run(
        self,
        sql: &MySql,
        connection: &mut Checkout<impl Session>,
    ) -> Result<Ending, StoreError> {
        if let Some(staged) = self.staged {
            connection.execute(Statement::new(STAGE).bytes(Bytes::from(staged))).await?;
        }
        let script = format!(
            "SET @idem_wait=@@wait_timeout,wait_timeout={IDLE_SECONDS},autocommit=0;\
             SET TRANSACTION ISOLATION LEVEL {};START TRANSACTION;SAVEPOINT idem;\
             {}RELEASE SAVEPOINT idem;{COMMIT};{RESTORE_SESSION}",
            sql.lowest_isolation().as_sql(),
            self.text
        );
        connection.in_transaction = true;
        let Err(error) = connection.run_script(&script).await else {
            connection.in_transaction = false;
            return Ok(Ending::Committed);
        };
        let ending = match connection.last_code.as_deref() {
            Some(errors::OUT_OF_RANGE | errors::DUPLICATE_KEY) => Ok(Ending::Unmet),
            Some(errors::NO_SAVEPOINT) => Err(errors::lost_race()),
            _ if matches!(error, StoreError::Busy(_) | StoreError::Rejected(_)) => Err(error),
            // The connection is closed, which rolls back too.
            _ => return Err(error),
        };
        let mut rollback = format!("ROLLBACK AND NO CHAIN NO RELEASE;{RESTORE_SESSION}");
        if self.takes_named_lock {
            let _ = write!(rollback, ";DO RELEASE_LOCK({LOCK_NAME})");
        }
        if connection.run_script(&rollback).await.is_err() {
            return ending.and(Err(errors::lost_race()));
        }
        connection.in_transaction = false;
        ending
    }
}
