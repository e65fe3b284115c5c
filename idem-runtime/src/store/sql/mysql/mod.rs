//! The SQL of MySQL and MariaDB.
//!
//! MySQL cannot return a row from a write, so a write is a read followed by a statement that
//! checks the same condition again. Each names its row by the primary key, and so locks no other.

mod errors;
mod transaction;

use std::{fmt::Write as _, sync::OnceLock, time::Duration};

use bytes::Bytes;

use super::{
    checkout::Checkout,
    dialect::{LockOutcome, NOT_PRIMARY, Put, Sql, SweepCursor, entry, id_bytes},
    driver::{Begin, Isolation, Row, Session, Statement},
    error::Cause,
    index::IndexSql,
    transaction::BeginOptions,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{Commit, Entry, Source, StoreError, Write},
};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

/// Selects the live record, unless it starts with a given prefix, and its lifetime. With no such
/// record, the number says whether the session holds its lock.
///
/// If the first placeholder is 1, a session that is unfit to write gives a negative number instead.
/// The server lets an administrator write in spite of `read_only`, so that is asked here. A write
/// must not ask it, since a replica that replays the statement would answer otherwise.
const READ: &str = "
    SELECT record AS bytes, CAST(COALESCE(
        CASE WHEN NOT ? THEN NULL
             WHEN CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only THEN -1
             WHEN NOT @@autocommit THEN -2 END,
        CEILING(TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) / 1000),
        @idem_locked
    ) AS SIGNED) AS number
    FROM (SELECT 1) AS one LEFT JOIN idempotency_records
      ON id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
     AND (LEFT(record, ?) = CAST(? AS BINARY)) IS NOT TRUE";
const NO_AUTOCOMMIT: i64 = -2;
const HAS_LOCK: i64 = 1;

const INSERT: &str = "
    INSERT INTO idempotency_records (record, expires_at, id)
    VALUES (?, UTC_TIMESTAMP(3) + INTERVAL ? * 1000 MICROSECOND, ?)";

const REPLACE: &str = "
    UPDATE idempotency_records
    SET record = ?, expires_at = UTC_TIMESTAMP(3) + INTERVAL ? * 1000 MICROSECOND
    WHERE id = CAST(? AS BINARY)
      AND IF(expires_at <= UTC_TIMESTAMP(6), ?, LEFT(record, ?) = CAST(? AS BINARY))";

const REMOVE: &str = "
    DELETE FROM idempotency_records
    WHERE id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
      AND LEFT(record, ?) = CAST(? AS BINARY)";

/// Under this format the server refuses to write at `READ COMMITTED`.
const LOGS_STATEMENTS: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(@@binlog_format = 'STATEMENT' AS SIGNED) AS number";

/// A row that a claim is replacing is skipped, and a claim waits for one batch at most.
const EXPIRED: &str = "
    SELECT id AS bytes, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', expires_at) AS number
    FROM idempotency_records
    WHERE expires_at <= UTC_TIMESTAMP(6) AND (
        expires_at > TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
        OR expires_at = TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
            AND id > CAST(? AS BINARY)
    )
    ORDER BY expires_at, id LIMIT ? FOR UPDATE SKIP LOCKED";

const HAS_TABLE: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(COUNT(*) AS SIGNED) AS number
    FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name = 'idempotency_records'";

const DATABASE: &str = "SELECT CAST(DATABASE() AS BINARY) AS bytes, CAST(0 AS SIGNED) AS number";

#[derive(Default)]
pub(super) struct MySql {
    /// The database that the pool's connections use.
    database: OnceLock<String>,
}

impl MySql {
    fn database(&self) -> &str {
        self.database.get().expect("probed before the first transaction")
    }
}

impl Sql for MySql {
    const INDEX: &IndexSql = &IndexSql {
        now: "
            SELECT CAST(NULL AS BINARY) AS bytes,
                   TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000 AS number",
        scan: "
            SELECT record AS bytes, CAST(0 AS SIGNED) AS number
            FROM idempotency_records FORCE INDEX (PRIMARY)
            WHERE id BETWEEN CAST(? AS BINARY) AND CAST(? AS BINARY)
              AND expires_at > UTC_TIMESTAMP(6)
            ORDER BY id LIMIT ?",
        count: "
            SELECT CAST(NULL AS BINARY) AS bytes, CAST(COUNT(*) AS SIGNED) AS number
            FROM idempotency_records FORCE INDEX (PRIMARY)
            WHERE id BETWEEN CAST(? AS BINARY) AND CAST(? AS BINARY)
              AND expires_at > UTC_TIMESTAMP(6)",
        by_time: "
            SELECT record AS bytes,
                   TIMESTAMPDIFF(MICROSECOND, '1970-01-01', expires_at) DIV 1000 AS number
            FROM idempotency_records
            WHERE expires_at BETWEEN TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? * 1000 MICROSECOND
                                 AND TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? * 1000 MICROSECOND
              AND LEFT(id, 8) = CAST(? AS BINARY)
              AND (expires_at > TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? * 1000 MICROSECOND
                   OR CONCAT(id) >= CAST(? AS BINARY))
            ORDER BY expires_at, id LIMIT ?",
        heads: "
            SELECT CONCAT(id, LEFT(record, ?)) AS bytes, CAST(0 AS SIGNED) AS number
            FROM idempotency_records FORCE INDEX (PRIMARY)
            WHERE id >= CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
            ORDER BY id LIMIT ?",
    };

    const CALLS_PER_CONNECTION: usize = 4;

    fn classify(code: &str, cause: Cause) -> StoreError {
        errors::classify(code, cause)
    }

    /// MySQL defers no constraint.
    fn is_violation(_: &str) -> bool {
        false
    }

    async fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> Result<Write, StoreError> {
        // A round is lost only if a rival wrote between the read and the write.
        loop {
            let live = self.read(connection, put.id, Source::Primary).await?;
            let is_absent = live.is_none();
            if let Some(refusal) = put.refusal(live) {
                return Ok(refusal);
            }
            if is_absent && insert(connection, &put).await? || replace(connection, &put).await? {
                return Ok(Write::Done);
            }
        }
    }

    async fn read(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Entry>, StoreError> {
        Ok(read(connection, id, source, None).await?.and_then(entry))
    }

    async fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> Result<bool, StoreError> {
        // Every record starts with the empty prefix, so this only checks the session.
        read(connection, id, Source::Primary, Some(Bytes::new())).await?;
        let remove = with_prefix(Statement::new(REMOVE).bytes(id_bytes(id)), Some(prefix));
        Ok(connection.execute(remove).await? > 0)
    }

    async fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> Result<(u64, SweepCursor), StoreError> {
        // An administrator's sweep would otherwise make a replica differ from its primary.
        read(connection, RecordId::from_bytes([0; 16]), Source::Primary, None).await?;
        // The lower level takes no gap locks, which would hold up claims.
        let level = match connection.fetch_number(Statement::new(LOGS_STATEMENTS)).await? {
            0 => Isolation::ReadCommitted.as_sql(),
            _ => Isolation::RepeatableRead.as_sql(),
        };
        connection.in_transaction = true;
        let begin = format!("SET TRANSACTION ISOLATION LEVEL {level};START TRANSACTION");
        connection.run_script(&begin).await?;
        let expired = Statement::new(EXPIRED).integer(from.expires_at).integer(from.expires_at);
        let expired = connection.fetch(expired.bytes(from.id).integer(limit.into())).await?;
        // Given a list of ids, the planner may scan the table, and wait for every locked row.
        let mut script = String::new();
        for id in expired.iter().filter_map(|row| row.bytes.as_deref()?.try_into().ok()) {
            let id = RecordId::from_bytes(id);
            let _ = write!(script, "DELETE FROM idempotency_records WHERE id=X'{id}';");
        }
        connection.run_script(&(script + transaction::COMMIT)).await?;
        connection.in_transaction = false;
        Ok(SweepCursor::after(expired))
    }

    async fn migrate(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        // Even with nothing to do, `CREATE TABLE` takes the right to create.
        if connection.fetch_number(Statement::new(HAS_TABLE)).await? > 0 {
            return Ok(());
        }
        connection.run_script(SCHEMA.trim_end()).await
    }

    async fn probe(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        let name = connection.fetch_first(Statement::new(DATABASE)).await?;
        let name = name.and_then(|row| String::from_utf8(row.bytes?).ok());
        let name = name.ok_or_else(|| StoreError::Rejected("the URL names no database".into()))?;
        self.database.get_or_init(|| name);
        Ok(())
    }

    async fn is_held(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
    ) -> Result<bool, StoreError> {
        transaction::is_held(connection, self.database(), id).await
    }

    fn begin(&self, _: Option<RecordId>, _: Option<Isolation>, _: Duration) -> Begin {
        // This only tells the driver that it is in a transaction. `look` begins the real one.
        Begin { statement: "START TRANSACTION".into(), isolation: None, setup: "DO 0".into() }
    }

    async fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        options: &BeginOptions,
    ) -> Result<LockOutcome, StoreError> {
        transaction::begin(transaction, self.database(), options).await
    }

    async fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> Result<(), StoreError> {
        transaction::commit(transaction, self.database(), record).await
    }

    async fn prepare_rollback(
        &self,
        transaction: &mut Checkout<impl Session>,
    ) -> Result<(), StoreError> {
        transaction::rollback(transaction, self.database()).await
    }
}

/// The row of [`READ`]. With [`Source::Primary`], this fails unless the session is fit to write.
async fn read(
    connection: &mut Checkout<impl Session>,
    id: RecordId,
    source: Source,
    unless_prefix: Option<Bytes>,
) -> Result<Option<Row>, StoreError> {
    let read = Statement::new(READ).integer((source == Source::Primary).into()).bytes(id_bytes(id));
    let row = connection.fetch_first(with_prefix(read, unless_prefix)).await?;
    match row.as_ref().and_then(|row| row.number) {
        Some(NOT_PRIMARY) => Err(connection.refuses_writes()),
        Some(NO_AUTOCOMMIT) => Err(StoreError::Rejected(
            "`autocommit` is off, so no record would be committed: turn it on".into(),
        )),
        _ => Ok(row),
    }
}

/// What a session that has just tried the lock for `id` finds.
async fn look(
    connection: &mut Checkout<impl Session>,
    id: RecordId,
    replaces: Option<Bytes>,
) -> Result<LockOutcome, StoreError> {
    let row = read(connection, id, Source::Primary, replaces).await?;
    let has_lock = row.as_ref().and_then(|row| row.number) == Some(HAS_LOCK);
    Ok(match row.and_then(entry) {
        Some(found) => LockOutcome::Found(found),
        None if has_lock => LockOutcome::Free,
        None => LockOutcome::Locked,
    })
}

/// Says whether the id had no row, live or expired.
async fn insert(connection: &mut Checkout<impl Session>, put: &Put) -> Result<bool, StoreError> {
    match connection.execute(with_record(INSERT, put)).await {
        Err(_) if connection.last_code.as_deref() == Some(errors::DUPLICATE_KEY) => Ok(false),
        result => result.map(|_| true),
    }
}

/// Says whether the id had a row that was not in the way.
async fn replace(connection: &mut Checkout<impl Session>, put: &Put) -> Result<bool, StoreError> {
    let replace = with_record(REPLACE, put).integer(put.allows_absent.into());
    let replace = with_prefix(replace, put.replaces.clone());
    Ok(connection.execute(replace).await? > 0)
}

fn with_record(sql: &'static str, put: &Put) -> Statement {
    let statement = Statement::new(sql).bytes(Bytes::from_owner(put.record.clone()));
    statement.integer(millis(put.lifetime)).bytes(id_bytes(put.id))
}

fn with_prefix(statement: Statement, prefix: Option<Bytes>) -> Statement {
    statement.integer(prefix.as_ref().map_or(0, Bytes::len) as i64).bytes(prefix)
}
