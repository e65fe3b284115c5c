//! The statements behind `Tx`.
//!
//! An advisory lock holds the key until the transaction ends, so it needs no renewal and ends with
//! its process. The lock only saves duplicates from running: what makes the commit unique is the
//! record's primary key, in the same transaction as the handler's writes.
//!
//! A transaction takes four round trips besides the handler's own: a script that begins, a prepared
//! look at the key, a prepared statement that stages the record, and a script that commits. The
//! server parses and plans a script each time, so those leave their work to `procedures.sql`.
//!
//! The `idem.*` settings are local to the transaction.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    errors::{
        INVALID_SETTING, LOCK_NOT_AVAILABLE, NO_SUCH_CURSOR, SERIALIZATION_FAILURE, not_migrated,
    },
    with_record,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{
        Commit, Committed, Hold, StoreError,
        operations::{Checkpoint, OperationId},
        sql::{
            checkout::Checkout,
            dialect::{LockOutcome, Put, entry, id_bytes},
            driver::{Begin, Session, Statement},
            locked_rows::COMMIT_WAIT_SECONDS,
            transaction::BeginOptions,
        },
    },
};

/// The schema of the store's tables, its role and its search path, with a zero byte between them.
/// The number counts the procedures in that schema.
const SURROUNDINGS: &str = r"
    SELECT convert_to(relnamespace::regnamespace::text, 'UTF8') || '\x00'::bytea
           || convert_to(current_user, 'UTF8') || '\x00'::bytea
           || convert_to(current_setting('search_path'), 'UTF8') AS bytes,
           (SELECT count(*) FROM pg_proc WHERE pronamespace = relnamespace AND proname IN (
               'idempotency_begin', 'idempotency_write_record', 'idempotency_write_checkpoint'
           )) AS number
    FROM pg_class WHERE oid = 'idempotency_records'::regclass";
const PROCEDURES: i64 = 3;

/// Under `READ COMMITTED` this sees whatever the lock's last holder committed. At the other levels
/// it leaves the table alone: their snapshot is older than the lock, and under `SERIALIZABLE` a
/// read would make the transactions of unrelated keys conflict. That takes a `LIMIT` of zero, since
/// PostgreSQL 18 may test a `WHERE` only after it has read the row.
///
/// The number is the lifetime of a record in the way, or the sum of the flags below.
const AFTER_LOCKING: &str = "
    SELECT record AS bytes, CASE
        WHEN record IS NOT NULL
            THEN greatest(0, ceil(1000 * date_part('epoch', expires_at - clock_timestamp())))
        ELSE (current_setting('idem.locked') = 'true')::int
            + 2 * (current_setting('transaction_isolation') = 'read committed')::int
    END::bigint AS number
    FROM (SELECT) AS always LEFT JOIN (
        SELECT record, expires_at FROM idempotency_records
        WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
          AND (substr(record, 1, length($2::bytea)) = $2) IS NOT TRUE
        LIMIT (current_setting('transaction_isolation') = 'read committed')::int
    ) AS live ON true";
const HAS_LOCK: i64 = 1;
const SEES_COMMITS: i64 = 2;

/// The timeout is undone with the insert.
const TRIAL_INSERT: &str = "
    INSERT INTO idempotency_records AS held (id, record, expires_at)
    SELECT encode($1, 'hex')::uuid, $2, clock_timestamp() + $3::bigint * interval '1 ms'
    WHERE set_config('lock_timeout', $5::bigint || 's', true) IS NOT NULL
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at
    WHERE held.expires_at <= clock_timestamp() OR substr(held.record, 1, length($4::bytea)) = $4";

/// Leaves the bytes to write and the prefix that they replace where a procedure can read them. It runs
/// under the handler's role, so it names nothing of the store's.
///
/// The number is 1 if the procedure would find the store's tables as the store's own sessions do:
/// under the same role and search path, and with no temporary table that could hide them.
const STAGE: &str = "
    SELECT NULL::bytea AS bytes, (
        convert_to(current_user, 'UTF8') = $3 AND pg_my_temp_schema() = 0
        AND convert_to(current_setting('search_path'), 'UTF8') = $4
    )::int::bigint AS number
    WHERE set_config('idem.bytes', encode($1, 'hex'), true)
       || set_config('idem.replaces', encode($2, 'hex'), true) IS NOT NULL";

/// A held cursor is run when its transaction commits, and this one fails then. So no `COMMIT`
/// succeeds until it is closed, be it the handler's own or that of a driver that has lost count of
/// its savepoints.
const FORBID_COMMIT: &str = "DECLARE idem_guard CURSOR WITH HOLD FOR \
                             SELECT current_setting('leave COMMIT to the idempotent attribute')";

/// `COMMIT` reports no error for a transaction that was aborted or has ended. This fails for both.
const ALLOW_COMMIT: &str = "CLOSE idem_guard;";

/// Deferred triggers run at the commit, and expect the handler's role and search path.
const SET_ASIDE_SETTINGS: &str = "\
    SELECT set_config('idem.handler_role',current_setting('role'),true),\
           set_config('idem.handler_path',current_setting('search_path'),true);";
const RESTORE_SETTINGS: &str = "\
    SELECT set_config('role',current_setting('idem.handler_role'),true),\
           set_config('search_path',current_setting('idem.handler_path'),true);";

const UNDO: &str = "ROLLBACK TO SAVEPOINT idem_handler";

/// The view has a lock's number in two halves.
const IS_HELD: &str = "
    SELECT NULL::bytea AS bytes, count(*) AS number FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND ((classid::bigint << 32) | objid::bigint) = $1::bigint";

/// What a transaction's statements need to know of the server.
pub(super) struct Server {
    /// That of the tables and the procedures, quoted where it has to be.
    schema: String,
    /// The role and the search path of the store's own sessions.
    role: Bytes,
    search_path: Bytes,
    /// A statement that brings back the role that the transaction began with, and a search path
    /// that leads to the store's tables.
    own_settings: String,
    /// Whether the server can notice, in mid-statement, that a client is gone.
    watches_clients: bool,
}

impl Server {
    /// Fails if the procedures are missing.
    pub(super) async fn probe(connection: &mut Checkout<impl Session>) -> Result<Self, StoreError> {
        let row = connection.fetch_first(Statement::new(SURROUNDINGS)).await?;
        let row = row.filter(|row| row.number >= Some(PROCEDURES));
        let text = String::from_utf8(row.and_then(|row| row.bytes).unwrap_or_default());
        let text = text.map_err(|error| StoreError::Failed(error.into()))?;
        let [schema, role, search_path] = text.split('\0').collect::<Vec<_>>()[..] else {
            return Err(not_migrated("the schema lacks the procedures that `Tx` needs"));
        };
        let path =
            format!("{schema},{search_path},pg_temp").replace('\\', r"\\").replace('\'', "''");
        let own_settings = format!(
            "SELECT set_config('role',current_setting('idem.role'),true),\
                    set_config('search_path',E'{path}',true);"
        );
        // A server on Windows refuses the setting.
        let set = "SELECT set_config('client_connection_check_interval', '1000', true)";
        let watches_clients = match connection.run_script(set).await {
            Err(_) if connection.last_code.as_deref() == Some(INVALID_SETTING) => false,
            other => other.map(|()| true)?,
        };
        Ok(Self {
            schema: schema.into(),
            role: role.to_owned().into(),
            search_path: search_path.to_owned().into(),
            own_settings,
            watches_clients,
        })
    }
}

fn lock_number(id: RecordId) -> i64 {
    (i128::from_be_bytes(*id.as_bytes()) >> 64) as i64
}

pub(super) async fn is_held(
    connection: &mut Checkout<impl Session>,
    id: RecordId,
) -> Result<bool, StoreError> {
    Ok(connection.fetch_number(Statement::new(IS_HELD).integer(lock_number(id))).await? > 0)
}

/// A script returns no rows, so the lock's result waits in a setting. The lock and the timeouts come
/// before the savepoint, or a failed statement of the handler's would undo them.
pub(super) fn begin(server: &Server, options: &BeginOptions) -> Begin {
    let BeginOptions { ref hold, lease, isolation } = *options;
    let statement = match isolation {
        Some(level) => format!("BEGIN ISOLATION LEVEL {}", level.as_sql()),
        None => "BEGIN".into(),
    };
    let lease = millis(lease).min(i32::MAX.into());
    let check_interval = if server.watches_clients { lease.min(1000) } else { 0 };
    let lock = hold.as_ref().map_or("NULL".into(), |hold| format!("'{}'", lock_number(hold.id)));
    let setup = format!(
        "CALL {}.idempotency_begin({lock},'{lease}','{check_interval}');\
         {FORBID_COMMIT};SAVEPOINT idem_handler",
        server.schema
    );
    Begin { statement, isolation, setup }
}

pub(super) async fn look(
    transaction: &mut Checkout<impl Session>,
    hold: Option<&Hold>,
) -> Result<LockOutcome, StoreError> {
    let Some(hold) = hold else { return Ok(LockOutcome::Free) };
    let look = Statement::new(AFTER_LOCKING).bytes(id_bytes(hold.id)).bytes(hold.replaces.clone());
    let row = transaction.fetch_first(look).await?;
    let flags = row.as_ref().and_then(|row| row.number).unwrap_or(0);
    if let Some(found) = row.and_then(entry) {
        return Ok(LockOutcome::Found(found));
    }
    Ok(match (flags & HAS_LOCK != 0, flags & SEES_COMMITS != 0) {
        (true, true) => LockOutcome::Free,
        (false, true) => LockOutcome::Locked,
        (true, false) if would_insert(transaction, hold).await? => LockOutcome::Free,
        (_, false) => LockOutcome::Blocked,
    })
}

/// A unique index sees past any snapshot, so a trial insert finds a record that a read would miss.
async fn would_insert(
    transaction: &mut Checkout<impl Session>,
    hold: &Hold,
) -> Result<bool, StoreError> {
    let replaces = hold.replaces.clone();
    let trial = Put::outcome(hold.id, Arc::default(), Duration::ZERO, replaces);
    let trial = with_record(TRIAL_INSERT, trial).integer(COMMIT_WAIT_SECONDS.into());
    match transaction.execute(trial).await {
        Ok(0) => Ok(false),
        Ok(_) => transaction.run_script(UNDO).await.map(|()| true),
        Err(error) => match transaction.last_code.as_deref() {
            Some(SERIALIZATION_FAILURE | LOCK_NOT_AVAILABLE) => Ok(false),
            _ => Err(error),
        },
    }
}

pub(super) async fn prepare_commit(
    transaction: &mut Checkout<impl Session>,
    server: &Server,
    record: Option<Commit>,
) -> Result<String, StoreError> {
    let Some(record) = record else { return Ok(ALLOW_COMMIT.into()) };
    if record.undo_writes {
        // This undoes the handler's settings too.
        transaction.run_script(UNDO).await?;
    }
    let (call, bytes, replaces) = match record.what {
        Committed::Record { id, record, lifetime, replaces } => {
            let (lifetime, has_prefix) = (millis(lifetime), replaces.is_some());
            (format!("write_record('{id}','{lifetime}',{has_prefix})"), record, replaces)
        }
        Committed::Checkpoint(Checkpoint { id: OperationId { key, number }, position, body }) => {
            (format!("write_checkpoint('{key}','{number}','{position}')"), body, None)
        }
    };
    let Server { schema, role, search_path, own_settings, .. } = server;
    let write = format!("CALL {schema}.idempotency_{call};");
    let stage = Statement::new(STAGE).bytes(Bytes::from_owner(bytes));
    let stage = stage.bytes(replaces.unwrap_or_default()).bytes(role.clone());
    Ok(match transaction.fetch_number(stage.bytes(search_path.clone())).await? {
        1 => format!("{ALLOW_COMMIT}{write}"),
        _ => format!("{ALLOW_COMMIT}{SET_ASIDE_SETTINGS}{own_settings}{write}{RESTORE_SETTINGS}"),
    })
}

pub(super) fn explain_commit(code: &str, error: StoreError) -> StoreError {
    // A constraint, or the `RAISE` of a constraint trigger.
    let is_constraint = code.starts_with("23") || code == "P0001";
    let mentions = |text| error.to_string().contains(text);
    match code {
        NO_SUCH_CURSOR => StoreError::Rejected("the handler ended the transaction".into()),
        _ if !is_constraint || mentions("idempotency_records") => error,
        _ if mentions("idempotency_checkpoints") => error,
        _ => match error {
            StoreError::Rejected(cause) | StoreError::Failed(cause) => StoreError::Violation(cause),
            error => error,
        },
    }
}
