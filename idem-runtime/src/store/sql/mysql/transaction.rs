//! The statements behind `Tx`.
//!
//! An ordinary MySQL transaction can end under its handler: DDL commits it, a deadlock rolls it
//! back, and later statements then commit one by one. In an XA transaction the server refuses all
//! three. It is committed in one phase, so it is never prepared and never outlives its session.
//!
//! A named lock holds the key, and only saves duplicates from running: what makes the commit unique
//! is the record's primary key. That lock and the timeouts belong to the session. Each way out of
//! here restores the session, or fails, and then the connection is closed.

use std::{fmt::Write as _, time::Duration};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{expiry, fail_unless, fetch_if_fit, unfit};
use crate::{
    identity::RecordId,
    record::millis,
    store::{
        Commit, Committed, Hold, StoreError,
        operations::{Checkpoint, OperationId},
        sql::{
            checkout::Checkout,
            dialect::{LockOutcome, entry},
            driver::{Begin, Row, Session, Statement},
            locked_rows::COMMIT_WAIT_SECONDS,
            transaction::BeginOptions,
        },
    },
};

/// Whatever `completion_type` says.
pub(super) const COMMIT: &str = "COMMIT AND NO CHAIN NO RELEASE";

const SAVE_SESSION: &str = "SET @idem_wait=@@wait_timeout,@idem_write=@@net_write_timeout,\
     @idem_row_wait=@@innodb_lock_wait_timeout";
const RESTORE_SESSION: &str = "SET @idem_released=RELEASE_LOCK(@idem_lock),@idem_locked=NULL,\
     @idem_record=NULL,@idem_replaces=NULL,wait_timeout=@idem_wait,net_write_timeout=@idem_write,\
     innodb_lock_wait_timeout=@idem_row_wait";

/// The longest timeout, in seconds, that a server takes on every platform.
const MAX_TIMEOUT: u128 = 2_147_483;

/// The record that [`begin`] has found. The number is twice its lifetime, plus one if the session
/// holds the lock.
const FOUND: &str = concat!(
    "SELECT CAST(@idem_record AS BINARY) AS bytes, CAST(COALESCE(",
    unfit!(),
    ", 2 * @idem_lifetime + (@idem_locked <=> 1)) AS SIGNED) AS number"
);

/// Leaves the record or the checkpoint, and the prefix that a record replaces, where the script of the
/// commit can read them.
const STAGE: &str = "SET @idem_record = CAST(? AS BINARY), @idem_replaces = CAST(? AS BINARY)";

const IS_HELD: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes,
           CAST(IS_USED_LOCK(CAST(? AS CHAR)) IS NOT NULL AS SIGNED) AS number";

/// Locks are shared by all databases of a server.
fn lock_name(id: RecordId, database: &str) -> String {
    let hash = Sha256::new().chain_update(id.as_bytes()).chain_update(database).finalize();
    format!("idem-{:x}", hash.iter().take(16).fold(0, |lock, byte| lock << 8 | u128::from(*byte)))
}

pub(super) async fn is_held(
    connection: &mut Checkout<impl Session>,
    database: &str,
    id: RecordId,
) -> Result<bool, StoreError> {
    let ask = Statement::new(IS_HELD).bytes(Bytes::from(lock_name(id, database)));
    Ok(connection.fetch_number(ask).await? > 0)
}

/// The driver's own transaction ends at once. The read comes before the real one, which leaves its
/// snapshot to the handler and takes no lock under `SERIALIZABLE`.
pub(super) fn begin(name: RecordId, database: &str, options: &BeginOptions) -> Begin {
    let seconds = options.lease.as_millis().div_ceil(1000).clamp(1, MAX_TIMEOUT);
    let id = options.hold.as_ref().map(|hold| hold.id);
    let lock = lock_name(id.unwrap_or(name), database);
    let mut setup = format!(
        "{COMMIT};{SAVE_SESSION},wait_timeout={seconds},net_write_timeout={seconds},\
         @idem_record=NULL,@idem_lifetime=0,\
         @idem_lock='{lock}',@idem_locked=GET_LOCK('{lock}',0);"
    );
    // Without `autocommit` the read begins a transaction, and `look` is to name that cause.
    if let Some(id) = id {
        let _ = write!(
            setup,
            "SELECT record,(TIMESTAMPDIFF(MICROSECOND,UTC_TIMESTAMP(6),expires_at)+999) DIV 1000 \
             FROM idempotency_records WHERE id=X'{id}' AND expires_at>UTC_TIMESTAMP(6) \
             INTO @idem_record,@idem_lifetime;{COMMIT};"
        );
    }
    if let Some(level) = options.isolation {
        let _ = write!(setup, "SET TRANSACTION ISOLATION LEVEL {};", level.as_sql());
    }
    let _ = write!(setup, "XA START '{name}';SAVEPOINT idem_handler");
    Begin { statement: "START TRANSACTION".into(), isolation: None, setup }
}

pub(super) async fn look(
    transaction: &mut Checkout<impl Session>,
    hold: Option<&Hold>,
) -> Result<LockOutcome, StoreError> {
    let row = fetch_if_fit(transaction, Statement::new(FOUND)).await?.pop();
    let (record, number) = row.map_or((None, 0), |row| (row.bytes, row.number.unwrap_or(0)));
    let found = entry(Row::new(record, Some(number / 2)));
    Ok(match found.filter(|found| hold.is_some_and(|hold| hold.is_blocked_by(found))) {
        Some(found) => LockOutcome::Found(found),
        None if number % 2 == 1 => LockOutcome::Free,
        None => LockOutcome::Locked,
    })
}

/// The script commits too. The driver's own `COMMIT` then finds nothing to do.
pub(super) async fn prepare_commit(
    transaction: &mut Checkout<impl Session>,
    database: &str,
    record: Option<Commit>,
) -> Result<String, StoreError> {
    let name = transaction.transaction_name.expect("only a transaction is committed");
    // Either statement fails if the savepoint has gone with the transaction.
    let undoes = record.as_ref().is_some_and(|record| record.undo_writes);
    let verb = if undoes { "ROLLBACK TO" } else { "RELEASE" };
    let mut script = format!("{verb} SAVEPOINT idem_handler;{};", back_to(database));
    if let Some(Commit { what, .. }) = record {
        let (bytes, replaces, insert) = match what {
            Committed::Record { id, record, lifetime, replaces } => {
                (record, replaces, insert_record(id, lifetime))
            }
            Committed::Checkpoint(Checkpoint { id, position, body }) => {
                (body, None, insert_checkpoint(id, position))
            }
        };
        let stage = Statement::new(STAGE).bytes(Bytes::from_owner(bytes)).bytes(replaces);
        transaction.execute(stage).await?;
        let _ = write!(script, "SET innodb_lock_wait_timeout={COMMIT_WAIT_SECONDS};{insert};");
    }
    let _ = write!(script, "XA END '{name}';XA COMMIT '{name}' ONE PHASE;{RESTORE_SESSION};");
    Ok(script)
}

fn insert_record(id: RecordId, lifetime: Duration) -> String {
    let expiry = expiry(millis(lifetime));
    let may_replace = fail_unless(
        "expires_at<=UTC_TIMESTAMP(6) OR LEFT(record,LENGTH(@idem_replaces))=@idem_replaces",
    );
    format!(
        "INSERT INTO idempotency_records(id,record,expires_at) \
         VALUES(X'{id}',@idem_record,{expiry}) ON DUPLICATE KEY UPDATE \
         record=IF({may_replace},@idem_record,record),expires_at={expiry}"
    )
}

/// A plain insert locks its own row and no gap, at every isolation level.
fn insert_checkpoint(id: OperationId, position: u32) -> String {
    format!(
        "INSERT INTO idempotency_checkpoints(key_id,number,position,body) \
         VALUES(X'{}',{},{position},@idem_record)",
        id.key, id.number
    )
}

pub(super) async fn rollback(
    transaction: &mut Checkout<impl Session>,
    database: &str,
) -> Result<(), StoreError> {
    let name = transaction.transaction_name.expect("only a transaction is rolled back");
    // This is refused after a deadlock, which has ended the transaction's work already.
    match transaction.run_script(&format!("XA END '{name}'")).await {
        Ok(()) | Err(StoreError::Rejected(_)) => {}
        Err(error) => return Err(error),
    }
    let rollback = format!("XA ROLLBACK '{name}';{};{RESTORE_SESSION}", back_to(database));
    transaction.run_script(&rollback).await
}

/// The handler may have switched to another database.
fn back_to(database: &str) -> String {
    format!("USE `{}`", database.replace('`', "``"))
}
