//! The statements behind `Tx`.
//!
//! An advisory lock holds the key until the transaction ends, so it needs no renewal and ends with
//! its process. The lock only saves duplicates from running: what makes the commit unique is the
//! record's primary key, in the same transaction as the handler's writes.
//!
//! The `idem.*` settings are local to the transaction.

use std::{fmt::Write as _, sync::Arc, time::Duration};

use super::{
    errors::{NO_SUCH_CURSOR, SERIALIZATION_FAILURE},
    with_record,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{
        Commit, Hold, StoreError,
        sql::{
            checkout::Checkout,
            dialect::{LockOutcome, NOT_PRIMARY, Put, entry, id_bytes},
            driver::{Begin, Isolation, Session, Statement},
        },
    },
};

const IS_READ_ONLY: &str = "
    SELECT NULL::bytea AS bytes,
           -(current_setting('transaction_read_only') = 'on')::int::bigint AS number";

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

/// Nothing is inserted if the name now leads to another table, such as a temporary one.
const INSERT: &str = "
    INSERT INTO idempotency_records AS held (id, record, expires_at)
    SELECT encode($1, 'hex')::uuid, $2, clock_timestamp() + $3::bigint * interval '1 millisecond'
    WHERE current_setting('idem.table') = 'idempotency_records'::regclass::oid::text
    ON CONFLICT (id) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
    WHERE held.expires_at <= clock_timestamp() OR substr(held.record, 1, length($4::bytea)) = $4
    RETURNING NULL::bytea AS bytes, length(
        set_config('role', current_setting('idem.handler_role'), true)
            || set_config('search_path', current_setting('idem.handler_path'), true)
    )::bigint AS number";

/// A held cursor is run when its transaction commits, and this one fails then. So no `COMMIT`
/// succeeds until it is closed, be it the handler's own or that of a driver that has lost count of
/// its savepoints.
const FORBID_COMMIT: &str = "DECLARE idem_guard CURSOR WITH HOLD FOR \
                             SELECT current_setting('leave COMMIT to the idempotent attribute')";

/// `COMMIT` reports no error for a transaction that was aborted or has ended. This fails for both.
const ALLOW_COMMIT: &str = "CLOSE idem_guard";

/// Goes back to the role and the search path that the transaction began with. `INSERT` restores
/// the handler's, since deferred triggers run at the commit and expect those.
const SET_ASIDE_SETTINGS: &str = "\
    SELECT set_config('idem.handler_role',current_setting('role'),true),\
           set_config('idem.handler_path',current_setting('search_path'),true);\
    SELECT set_config('role',current_setting('idem.role'),true),\
           set_config('search_path',current_setting('idem.search_path'),true)";

const UNDO: &str = "ROLLBACK TO SAVEPOINT idem_handler";

/// The view has a lock's number in two halves.
const IS_HELD: &str = "
    SELECT NULL::bytea AS bytes, count(*) AS number FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND ((classid::bigint << 32) | objid::bigint) = $1::bigint";

fn lock_number(id: RecordId) -> i64 {
    (i128::from_be_bytes(*id.as_bytes()) >> 64) as i64
}

pub(super) async fn is_held(
    connection: &mut Checkout<impl Session>,
    id: RecordId,
) -> Result<bool, StoreError> {
    Ok(connection.fetch_number(Statement::new(IS_HELD).integer(lock_number(id))).await? > 0)
}

/// Limits silences to `lease` and tries the lock for `id`. Only integers are put into the text.
pub(super) fn begin(
    id: Option<RecordId>,
    isolation: Option<Isolation>,
    lease: Duration,
    watches_clients: bool,
) -> Begin {
    let statement = match isolation {
        Some(level) => format!("BEGIN ISOLATION LEVEL {}", level.as_sql()),
        None => "BEGIN".into(),
    };
    let lease = millis(lease).min(i32::MAX.into());
    // A server that is blocked in sending a result is not idle, so that takes the TCP timeout.
    let mut setup = format!(
        "SET LOCAL idle_in_transaction_session_timeout={lease};SET LOCAL tcp_user_timeout={lease};"
    );
    if watches_clients {
        let _ = write!(setup, "SET LOCAL client_connection_check_interval={};", lease.min(1000));
    }
    setup += "SELECT set_config('idem.role',current_setting('role'),true),\
              set_config('idem.search_path',current_setting('search_path'),true),\
              set_config('idem.handler_role',current_setting('role'),true),\
              set_config('idem.handler_path',current_setting('search_path'),true),\
              set_config('idem.table',to_regclass('idempotency_records')::oid::text,true)";
    if let Some(id) = id {
        let lock = lock_number(id);
        // A script returns no rows, so the lock's result waits in a setting. It is taken before
        // the savepoint, or undoing the handler's writes would release it.
        let _ = write!(
            setup,
            ",set_config('idem.locked',pg_try_advisory_xact_lock({lock})::text,true)"
        );
    }
    let _ = write!(setup, ";{FORBID_COMMIT};SAVEPOINT idem_handler");
    Begin { statement, isolation, setup }
}

pub(super) async fn look(
    transaction: &mut Checkout<impl Session>,
    hold: Option<&Hold>,
) -> Result<LockOutcome, StoreError> {
    let Some(hold) = hold else {
        return match transaction.fetch_number(Statement::new(IS_READ_ONLY)).await? {
            NOT_PRIMARY => Err(transaction.refuses_writes()),
            _ => Ok(LockOutcome::Free),
        };
    };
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
    match transaction.fetch_first(with_record(INSERT, trial)).await {
        Ok(None) => Ok(false),
        Ok(Some(_)) => transaction.run_script(UNDO).await.map(|()| true),
        Err(_) if transaction.last_code.as_deref() == Some(SERIALIZATION_FAILURE) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(super) async fn prepare_commit(
    transaction: &mut Checkout<impl Session>,
    record: Option<Commit>,
) -> Result<(), StoreError> {
    let script = match &record {
        None => ALLOW_COMMIT.to_owned(),
        // This undoes the handler's settings too.
        Some(record) if record.undo_writes => format!("{UNDO};{ALLOW_COMMIT}"),
        Some(_) => format!("{ALLOW_COMMIT};{SET_ASIDE_SETTINGS}"),
    };
    if let Err(error) = transaction.run_script(&script).await {
        return Err(match transaction.last_code.as_deref() {
            Some(NO_SUCH_CURSOR) => {
                StoreError::Rejected("the handler ended the transaction".into())
            }
            _ => error,
        });
    }
    let Some(Commit { id, record, lifetime, replaces, .. }) = record else { return Ok(()) };
    let insert = with_record(INSERT, Put::outcome(id, record, lifetime, replaces));
    match transaction.fetch_first(insert).await? {
        Some(_) => Ok(()),
        None => Err(StoreError::Rejected(
            "another copy stored its record first, or a temporary table hides the store's".into(),
        )),
    }
}
