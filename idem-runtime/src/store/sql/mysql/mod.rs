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
    dialect::{Finding, Put, Sql, entry, id_bytes},
    driver::{Begin, Isolation, Session, SqlError, Statement},
    index::IndexSql,
    transaction::Terms,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{Commit, Entry, Source, StoreError, Write},
};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

/// With no record in the way, the number is the sum of the flags below that apply. The server lets
/// an administrator write in spite of `read_only`, so that is asked here.
const LOOK: &str = "
    SELECT record AS bytes, CAST(COALESCE(
        CEILING(TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) / 1000),
        (CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only)
            + 2 * (NOT @@autocommit)
            + 4 * COALESCE(@idem_locked, 0)
    ) AS SIGNED) AS number
    FROM (SELECT 1) AS one LEFT JOIN idempotency_records
      ON id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
     AND (LEFT(record, ?) = CAST(? AS BINARY)) IS NOT TRUE";
const READ_ONLY: i64 = 1;
const NO_AUTOCOMMIT: i64 = 2;
const HAS_LOCK: i64 = 4;

/// If the first placeholder is 1, a server that refuses writes gives [`NOT_PRIMARY`].
const READ: &str = "
    SELECT record AS bytes, CAST(IF(
        ? AND (CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only OR NOT @@autocommit),
        IF(@@autocommit, -1, -2),
        CEILING(TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) / 1000)
    ) AS SIGNED) AS number
    FROM (SELECT 1) AS one LEFT JOIN idempotency_records
      ON id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)";
const NOT_PRIMARY: i64 = -1;
const NOT_COMMITTING: i64 = -2;

const INSERT: &str = "
    INSERT INTO idempotency_records (record, expires_at, id)
    VALUES (?, UTC_TIMESTAMP(3) + INTERVAL ? * 1000 MICROSECOND, ?)";

const REPLACE: &str = "
    UPDATE idempotency_records
    SET record = ?, expires_at = UTC_TIMESTAMP(3) + INTERVAL ? * 1000 MICROSECOND
    WHERE id = CAST(? AS BINARY) AND @@autocommit
      AND CONCAT(@@read_only) IN ('0', 'OFF')
      AND IF(expires_at <= UTC_TIMESTAMP(6), ?, LEFT(record, ?) = CAST(? AS BINARY))";

const REMOVE: &str = "
    DELETE FROM idempotency_records
    WHERE id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
      AND LEFT(record, ?) = CAST(? AS BINARY)";

/// This level takes no gap locks, which would hold up claims.
const BEGIN_SWEEP: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;START TRANSACTION";

/// A row that a claim is replacing is skipped, and a claim waits for one batch at most.
const EXPIRED: &str = "
    SELECT id AS bytes, CAST(0 AS SIGNED) AS number FROM idempotency_records
    WHERE expires_at <= UTC_TIMESTAMP(6) ORDER BY expires_at LIMIT ? FOR UPDATE SKIP LOCKED";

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

    fn classify(error: SqlError) -> StoreError {
        errors::classify(error)
    }

    async fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> Result<Write, StoreError> {
        end_leaked_transaction(connection).await?;
        if put.replaces.is_some() && replace(connection, &put).await? {
            return Ok(Write::Done);
        }
        // A round is lost only if a rival wrote between the look and the write.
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
        let read = Statement::new(READ).integer((source == Source::Primary).into());
        match connection.fetch_first(read.bytes(id_bytes(id))).await? {
            Some(row) if row.number == Some(NOT_PRIMARY) => Err(connection.refuses_writes()),
            Some(row) if row.number == Some(NOT_COMMITTING) => Err(autocommit_is_off()),
            row => Ok(row.and_then(entry)),
        }
    }

    async fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> Result<bool, StoreError> {
        end_leaked_transaction(connection).await?;
        let remove = with_prefix(Statement::new(REMOVE).bytes(id_bytes(id)), Some(prefix));
        Ok(connection.execute(remove).await? > 0)
    }

    async fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        limit: u32,
    ) -> Result<u64, StoreError> {
        connection.in_transaction = true;
        connection.run_script(BEGIN_SWEEP).await?;
        let expired = connection.fetch(Statement::new(EXPIRED).integer(limit.into())).await?;
        // Given a list of ids, the planner may scan the table, and wait for every locked row.
        let mut script = String::new();
        for id in expired.iter().filter_map(|row| row.bytes.as_deref()?.try_into().ok()) {
            let id = RecordId::from_bytes(id);
            let _ = write!(script, "DELETE FROM idempotency_records WHERE id=X'{id}';");
        }
        connection.run_script(&(script + transaction::COMMIT)).await?;
        connection.in_transaction = false;
        Ok(expired.len() as u64)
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

    fn begin(&self, _: Option<RecordId>, _: Option<Isolation>, _: Duration) -> Begin {
        // This only tells the driver that it is in a transaction. `look` begins the real one.
        Begin { statement: "START TRANSACTION".into(), isolation: None, setup: "DO 0".into() }
    }

    async fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        terms: &Terms,
    ) -> Result<Finding, StoreError> {
        transaction::begin(transaction, self.database(), terms).await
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

/// When an app cancels a `begin`, sqlx returns the connection to its pool with the transaction open.
/// No other instance would see a claim that was made there, and MySQL has no way to ask.
async fn end_leaked_transaction(connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
    connection.run_script(transaction::COMMIT).await
}

/// With no record in the way, this fails unless the connection is fit to write one.
async fn look(
    connection: &mut Checkout<impl Session>,
    id: RecordId,
    replaces: Option<Bytes>,
) -> Result<Finding, StoreError> {
    let look = with_prefix(Statement::new(LOOK).bytes(id_bytes(id)), replaces);
    let row = connection.fetch_first(look).await?;
    let flags = row.as_ref().and_then(|row| row.number).unwrap_or(0);
    match row.and_then(entry) {
        Some(found) => Ok(Finding::Found(found)),
        None if flags & READ_ONLY != 0 => Err(connection.refuses_writes()),
        None if flags & NO_AUTOCOMMIT != 0 => Err(autocommit_is_off()),
        None if flags & HAS_LOCK != 0 => Ok(Finding::Free),
        None => Ok(Finding::Locked),
    }
}

fn autocommit_is_off() -> StoreError {
    StoreError::Rejected("`autocommit` is off, so no record would be committed: turn it on".into())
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
