//! The statements behind `Tx`.
//!
//! An ordinary MySQL transaction can end under its handler: DDL commits it, a deadlock rolls it
//! back, and later statements then commit one by one. In an XA transaction the server refuses all
//! three. It is committed in one phase, so it is never prepared and never outlives its session.
//!
//! A named lock holds the key, and only saves duplicates from running: what makes the commit unique
//! is the record's primary key. That lock and the timeouts belong to the session. Each way out of
//! here restores the session, or fails, and then the connection is closed.

use std::fmt::Write as _;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{insert, look, replace};
use crate::{
    identity::RecordId,
    store::{
        Commit, StoreError,
        sql::{
            checkout::Checkout,
            dialect::{LockOutcome, Put, id_bytes},
            driver::{Session, Statement},
            transaction::BeginOptions,
        },
    },
};

/// Whatever `completion_type` says.
pub(super) const COMMIT: &str = "COMMIT AND NO CHAIN NO RELEASE";

const SAVE_SESSION: &str = "SET @idem_wait=@@wait_timeout,@idem_write=@@net_write_timeout";
const RESTORE_SESSION: &str = "DO IF(@idem_locked,RELEASE_LOCK(@idem_lock),0);\
     SET @idem_locked=NULL,wait_timeout=@idem_wait,net_write_timeout=@idem_write";

/// The longest timeout, in seconds, that a server takes on every platform.
const MAX_TIMEOUT: u128 = 2_147_483;

/// Locks the id's row, as an expired one if there was none. An `UPDATE` that finds no row would
/// lock a gap instead, and two of those deadlock as soon as both insert.
const LOCK_ROW: &str = "
    INSERT INTO idempotency_records (id, expires_at, record) VALUES (?, '2000-01-01', '')
    ON DUPLICATE KEY UPDATE id = id";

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

/// Takes the lock and reads before the transaction starts, which leaves its snapshot to the handler
/// and takes no gap lock under `SERIALIZABLE`. Only numbers are put into the text.
pub(super) async fn begin(
    connection: &mut Checkout<impl Session>,
    database: &str,
    options: &BeginOptions,
) -> Result<LockOutcome, StoreError> {
    let seconds = options.lease.as_millis().div_ceil(1000).clamp(1, MAX_TIMEOUT);
    let mut setup =
        format!("{COMMIT};{SAVE_SESSION};SET wait_timeout={seconds},net_write_timeout={seconds}");
    let name = RecordId::from_bytes(rand::random());
    let (id, replaces) = match &options.hold {
        Some(hold) => (hold.id, hold.replaces.clone()),
        None => (name, None),
    };
    let lock = lock_name(id, database);
    let _ = write!(setup, ",@idem_lock='{lock}',@idem_locked=GET_LOCK('{lock}',0)");
    connection.run_script(&setup).await?;

    let outcome = look(connection, id, replaces).await?;
    if let LockOutcome::Free = outcome {
        let level = options.isolation.map_or(String::new(), |level| {
            format!("SET TRANSACTION ISOLATION LEVEL {};", level.as_sql())
        });
        connection.transaction_name = Some(name);
        connection.run_script(&format!("{level}XA START '{name}';SAVEPOINT idem_handler")).await?;
    }
    Ok(outcome)
}

/// This commits too. The driver's own `COMMIT` then finds nothing to do.
pub(super) async fn commit(
    transaction: &mut Checkout<impl Session>,
    database: &str,
    record: Option<Commit>,
) -> Result<(), StoreError> {
    let name = transaction.transaction_name.expect("only an open transaction is committed");
    // Either statement fails if the savepoint has gone with the transaction.
    let undoes = record.as_ref().is_some_and(|record| record.undo_writes);
    let verb = if undoes { "ROLLBACK TO" } else { "RELEASE" };
    transaction.run_script(&format!("{verb} SAVEPOINT idem_handler;{}", back_to(database))).await?;
    if let Some(Commit { id, record, lifetime, replaces, .. }) = record {
        let put = Put::outcome(id, record, lifetime, replaces);
        if put.replaces.is_some() || !insert(transaction, &put).await? {
            transaction.execute(Statement::new(LOCK_ROW).bytes(id_bytes(id))).await?;
            if !replace(transaction, &put).await? {
                return Err(StoreError::Rejected("another copy stored its record first".into()));
            }
        }
    }
    let commit = format!("XA END '{name}';XA COMMIT '{name}' ONE PHASE;{RESTORE_SESSION}");
    transaction.run_script(&commit).await
}

pub(super) async fn rollback(
    transaction: &mut Checkout<impl Session>,
    database: &str,
) -> Result<(), StoreError> {
    let Some(name) = transaction.transaction_name else {
        return transaction.run_script(RESTORE_SESSION).await;
    };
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
