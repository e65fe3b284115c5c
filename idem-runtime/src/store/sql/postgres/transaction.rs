//! The statements behind `Tx`.
//!
//! An advisory lock holds the key until the transaction ends, so it needs no renewal and ends with
//! its process. The lock only saves duplicates from running: what makes the commit unique is the
//! record's primary key, in the same transaction as the handler's writes.
//!
//! The `idem.*` settings are local to the transaction.

use std::{fmt::Write as _, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    errors::{
        INVALID_SETTING, LOCK_NOT_AVAILABLE, NO_SUCH_CURSOR, SERIALIZATION_FAILURE,
        UNDEFINED_OBJECT,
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
            dialect::{LockOutcome, NOT_PRIMARY, Put, entry, id_bytes},
            driver::{Begin, Session, Statement},
            locked_rows::COMMIT_WAIT_SECONDS,
            transaction::BeginOptions,
        },
    },
};

const QUALIFIED_TABLE: &str = "
    SELECT convert_to(format('%s.%I', relnamespace::regnamespace, relname), 'UTF8') AS bytes,
           NULL::bigint AS number
    FROM pg_class WHERE oid = 'idempotency_records'::regclass";

/// Under `READ COMMITTED` this sees whatever the lock's last holder committed. At the other levels
/// it leaves the table alone: their snapshot is older than the lock, and under `SERIALIZABLE` a
/// read would make the transactions of unrelated keys conflict. That takes a `LIMIT` of zero, since
/// PostgreSQL 18 may test a `WHERE` only after it has read the row.
///
/// The number is [`NOT_PRIMARY`], the lifetime of a record in the way, or the sum of the flags below.
const AFTER_LOCKING: &str = "
    SELECT record AS bytes, CASE
        WHEN current_setting('transaction_read_only') = 'on' THEN -1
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

/// Leaves the record and the prefix that it replaces where the script of the commit can read them,
/// and limits the wait for their row. The number says whether the handler has changed its role or its
/// search path.
const STAGE: &str = "
    SELECT NULL::bytea AS bytes, (
        (current_setting('role'), current_setting('search_path')) IS DISTINCT FROM
        (current_setting('idem.role', true), current_setting('idem.search_path', true))
    )::int::bigint AS number
    WHERE set_config('idem.record', encode($1, 'hex'), true) IS NOT NULL
      AND set_config('idem.replaces', encode($2, 'hex'), true) IS NOT NULL
      AND CASE WHEN set_config('idem.lock_timeout', current_setting('lock_timeout'), true) IS NOT NULL
               THEN set_config('lock_timeout', $3::bigint || 's', true) IS NOT NULL END";

/// A held cursor is run when its transaction commits, and this one fails then. So no `COMMIT`
/// succeeds until it is closed, be it the handler's own or that of a driver that has lost count of
/// its savepoints.
const FORBID_COMMIT: &str = "DECLARE idem_guard CURSOR WITH HOLD FOR \
                             SELECT current_setting('leave COMMIT to the idempotent attribute')";

/// `COMMIT` reports no error for a transaction that was aborted or has ended. This fails for both.
const ALLOW_COMMIT: &str = "CLOSE idem_guard;";

/// The record is written under the role and the search path that the transaction began with.
/// Deferred triggers run at the commit, and expect the handler's.
const SET_ASIDE_SETTINGS: &str = "\
    SELECT set_config('idem.handler_role',current_setting('role'),true),\
           set_config('idem.handler_path',current_setting('search_path'),true);\
    SELECT set_config('role',current_setting('idem.role'),true),\
           set_config('search_path',current_setting('idem.search_path'),true);";
const RESTORE_SETTINGS: &str = "\
    SELECT set_config('role',current_setting('idem.handler_role'),true),\
           set_config('search_path',current_setting('idem.handler_path'),true);";

const NOT_WRITTEN: &str = "another copy stored its record first, or a trigger dropped this one";

const UNDO: &str = "ROLLBACK TO SAVEPOINT idem_handler";

/// The view has a lock's number in two halves.
const IS_HELD: &str = "
    SELECT NULL::bytea AS bytes, count(*) AS number FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND ((classid::bigint << 32) | objid::bigint) = $1::bigint";

/// What a transaction's statements need to know of the server.
pub(super) struct Server {
    /// With its schema, so that no temporary table hides it.
    table: String,
    /// Whether the server can notice, in mid-statement, that a client is gone.
    watches_clients: bool,
}

impl Server {
    pub(super) async fn probe(connection: &mut Checkout<impl Session>) -> Result<Self, StoreError> {
        let table = connection.fetch_first(Statement::new(QUALIFIED_TABLE)).await?;
        let table = String::from_utf8(table.and_then(|row| row.bytes).unwrap_or_default());
        let table = table.map_err(|error| StoreError::Failed(error.into()))?;
        // A server on Windows refuses the setting.
        let set = "SELECT set_config('client_connection_check_interval', '1000', true)";
        let watches_clients = match connection.run_script(set).await {
            Err(_) if connection.last_code.as_deref() == Some(INVALID_SETTING) => false,
            other => other.map(|()| true)?,
        };
        Ok(Self { table, watches_clients })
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

/// Limits silences to the lease, and tries the key's lock.
pub(super) fn begin(server: &Server, options: &BeginOptions) -> Begin {
    let BeginOptions { ref hold, lease, isolation } = *options;
    let statement = match isolation {
        Some(level) => format!("BEGIN ISOLATION LEVEL {}", level.as_sql()),
        None => "BEGIN".into(),
    };
    let lease = millis(lease).min(i32::MAX.into());
    // A server that is blocked in sending a result is not idle, so that takes the TCP timeout.
    let mut setup = format!(
        "SET LOCAL idle_in_transaction_session_timeout={lease};SET LOCAL tcp_user_timeout={lease};"
    );
    if server.watches_clients {
        let _ = write!(setup, "SET LOCAL client_connection_check_interval={};", lease.min(1000));
    }
    setup += "SELECT set_config('idem.role',current_setting('role'),true),\
              set_config('idem.search_path',current_setting('search_path'),true)";
    let _ = match hold.as_ref().map(|hold| lock_number(hold.id)) {
        // A script returns no rows, so the lock's result waits in a setting. It is taken before
        // the savepoint, or undoing the handler's writes would release it.
        Some(lock) => {
            write!(setup, ",set_config('idem.locked',pg_try_advisory_xact_lock({lock})::text,true)")
        }
        // With no key to look for, this is what fails on a server that refuses writes.
        None => write!(setup, ";DELETE FROM {} WHERE false", server.table),
    };
    let _ = write!(setup, ";{FORBID_COMMIT};SAVEPOINT idem_handler");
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
    if flags == NOT_PRIMARY {
        return Err(transaction.refuses_writes());
    }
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
    let (insert, record, replaces) = match record.what {
        Committed::Record { id, record, lifetime, replaces } => {
            (insert_staged(&server.table, id, lifetime, replaces.as_ref()), record, replaces)
        }
        Committed::Checkpoint(it) => (insert_checkpoint(&server.table, &it), it.body, None),
    };
    let stage = Statement::new(STAGE).bytes(Bytes::from_owner(record));
    let stage = stage.bytes(replaces.unwrap_or_default());
    Ok(match transaction.fetch_number(stage.integer(COMMIT_WAIT_SECONDS.into())).await? {
        0 => format!("{ALLOW_COMMIT}{insert}"),
        _ => format!("{ALLOW_COMMIT}{SET_ASIDE_SETTINGS}{insert}{RESTORE_SETTINGS}"),
    })
}

/// If it writes no row, it reads a setting that does not exist, which ends the script. Otherwise it
/// brings back the handler's `lock_timeout`, for the deferred triggers.
fn insert_staged(
    table: &str,
    id: RecordId,
    lifetime: Duration,
    replaces: Option<&Bytes>,
) -> String {
    let lifetime = millis(lifetime);
    let or_replaces = replaces.map_or(String::new(), |prefix| {
        let length = prefix.len();
        format!(" OR substr(held.record,1,{length})=decode(current_setting('idem.replaces'),'hex')")
    });
    format!(
        "WITH written AS(INSERT INTO {table} AS held(id,record,expires_at) \
         VALUES('{id}',decode(current_setting('idem.record'),'hex'),\
         clock_timestamp()+{lifetime}*interval '1 ms') \
         ON CONFLICT(id) DO UPDATE SET expires_at=excluded.expires_at,record=excluded.record \
         WHERE held.expires_at<=clock_timestamp(){or_replaces} RETURNING 1)\
         SELECT set_config('lock_timeout',current_setting(\
         CASE count(*) WHEN 0 THEN '{NOT_WRITTEN}' ELSE 'idem.lock_timeout' END),true) FROM written;"
    )
}

/// As [`insert_staged`], for the table beside `records`. A plain insert fails in the same way at
/// every isolation level if the position is taken.
fn insert_checkpoint(records: &str, checkpoint: &Checkpoint) -> String {
    let schema = records.trim_end_matches("idempotency_records");
    let Checkpoint { id: OperationId { key, number }, position, .. } = checkpoint;
    format!(
        "WITH written AS(INSERT INTO {schema}idempotency_checkpoints(key_id,number,position,body) \
         VALUES('{key}',{number},{position},decode(current_setting('idem.record'),'hex')) RETURNING 1)\
         SELECT set_config('lock_timeout',current_setting(\
         CASE count(*) WHEN 0 THEN '{NOT_WRITTEN}' ELSE 'idem.lock_timeout' END),true) FROM written;"
    )
}

pub(super) fn explain_commit(code: &str, error: StoreError) -> StoreError {
    // A constraint, or the `RAISE` of a constraint trigger.
    let is_constraint = code.starts_with("23") || code == "P0001";
    let mentions = |text| error.to_string().contains(text);
    match code {
        NO_SUCH_CURSOR => StoreError::Rejected("the handler ended the transaction".into()),
        UNDEFINED_OBJECT if mentions(NOT_WRITTEN) => StoreError::Rejected(NOT_WRITTEN.into()),
        _ if !is_constraint || mentions("idempotency_records") => error,
        _ if mentions("idempotency_checkpoints") => error,
        _ => match error {
            StoreError::Rejected(cause) | StoreError::Failed(cause) => StoreError::Violation(cause),
            error => error,
        },
    }
}
