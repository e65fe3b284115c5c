//! The SQL of MySQL and MariaDB.
//!
//! MySQL cannot return a row from a write, so a write is a read followed by a statement that
//! checks the same condition again. Each names its row by the primary key, and so locks no other.
//!
//! On Galera, another node's commit can abort a transaction between two statements of a script. The
//! server reports nothing, and commits the remaining statements one by one. So a record's write there
//! is one statement that commits by itself, and each statement of its sweep is right on its own. An
//! operation needs several statements, which [`script`] keeps together.

mod batch;
mod changes;
mod errors;
mod operations;
mod script;
mod session;
mod transaction;

use std::{
    fmt::{Display, Write as _},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use bytes::Bytes;

use super::{
    checkout::Checkout,
    database::Database,
    dialect::{LockOutcome, NOT_PRIMARY, Put, Sql, SweepCursor, entry, id_bytes},
    driver::{Begin, Driver, Isolation, Row, Session, Statement},
    error::{Cause, SqlError},
    index::IndexSql,
    operations::dialect::OperationSql,
    transaction::BeginOptions,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{Commit, Entry, Source, StoreError, Write},
};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

/// A negative number for a session that is unfit to write, and otherwise `NULL`.
///
/// The server lets an administrator write in spite of `read_only`, so that is asked here. A write
/// must not ask it, since a replica that replays the statement would answer otherwise.
macro_rules! unfit {
    () => {
        "CASE WHEN CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only THEN -1
              WHEN NOT @@autocommit THEN -2 END"
    };
}
use unfit;
const NO_AUTOCOMMIT: i64 = -2;

const FITNESS: &str =
    concat!("SELECT CAST(NULL AS BINARY) AS bytes, CAST(", unfit!(), " AS SIGNED) AS number");

/// The live record and its lifetime.
const READ: &str = "
    SELECT record AS bytes,
           (TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) + 999) DIV 1000 AS number
    FROM idempotency_records WHERE id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)";

/// The same, but it always gives a row, whose number may say that the session is unfit.
macro_rules! read_to_write {
    () => {
        concat!(
            "SELECT record AS bytes, CAST(COALESCE(",
            unfit!(),
            ", (TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) + 999) DIV 1000) AS SIGNED) AS number
            FROM (SELECT 1) AS one LEFT JOIN idempotency_records
              ON id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)"
        )
    };
}
const READ_TO_WRITE: &str = read_to_write!();

/// On MySQL this also fails if the row is locked. MariaDB skips the comment, and needs no such test.
const READ_UNLESS_LOCKED: &str = concat!(read_to_write!(), " /*!80000 FOR UPDATE NOWAIT */");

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

/// A row that a claim is replacing is skipped, and a claim is held up by one batch at most.
/// With a lock timeout of zero, MariaDB fails on a locked row in place of skipping it.
const EXPIRED: &str = "/*M! SET STATEMENT innodb_lock_wait_timeout=1 FOR */
    SELECT id AS bytes, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', expires_at) AS number
    FROM idempotency_records
    WHERE expires_at <= UTC_TIMESTAMP(6) AND (
        expires_at > TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
        OR expires_at = TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
            AND id > CAST(? AS BINARY)
    )
    ORDER BY expires_at, id LIMIT ? FOR UPDATE SKIP LOCKED";

const HAS_RECORDS: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(COUNT(*) AS SIGNED) AS number
    FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name = 'idempotency_records'";

const DATABASE: &str = "SELECT CAST(DATABASE() AS BINARY) AS bytes, CAST(0 AS SIGNED) AS number";

const NO_XA_ON_GALERA: &str = "`Tx` and `commit` steps need XA transactions, which a Galera cluster \
    does not have; use plain handlers and `run` steps, or a server outside a cluster";

#[derive(Default)]
pub(super) struct MySql {
    /// The database that the pool's connections use.
    database: OnceLock<String>,
    /// Whether any of the store's connections has led to a Galera node.
    is_galera: AtomicBool,
    /// Whether any has led to a server that logs statements.
    logs_statements: AtomicBool,
}

impl MySql {
    fn database(&self) -> &str {
        self.database.get().expect("probed before the first transaction")
    }

    fn is_galera(&self) -> bool {
        self.is_galera.load(SeqCst)
    }

    /// The lower level takes no gap locks, which would hold up other keys.
    fn lowest_isolation(&self) -> Isolation {
        match self.logs_statements.load(SeqCst) {
            false => Isolation::ReadCommitted,
            true => Isolation::RepeatableRead,
        }
    }
}

impl Sql for MySql {
    const INDEX: &IndexSql = &IndexSql {
        scan: "
            SELECT record AS bytes, CAST(0 AS SIGNED) AS number
            FROM idempotency_records FORCE INDEX (PRIMARY)
            WHERE id BETWEEN CAST(? AS BINARY) AND CAST(? AS BINARY)
              AND expires_at > UTC_TIMESTAMP(6)
            ORDER BY id LIMIT ?",
        heads: "
            SELECT CONCAT(id, LEFT(record, ?)) AS bytes, CAST(0 AS SIGNED) AS number
            FROM idempotency_records FORCE INDEX (PRIMARY)
            WHERE id >= CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)
            ORDER BY id LIMIT ?",
    };

    const MAX_WRITES: usize = batch::MAX_WRITES;

    fn classify(code: &str, cause: Cause) -> StoreError {
        errors::classify(code, cause)
    }

    fn explain_commit(code: &str, error: StoreError) -> StoreError {
        match code {
            errors::OUT_OF_RANGE => {
                StoreError::Rejected("another copy stored its record first".into())
            }
            errors::DUPLICATE_KEY => {
                StoreError::Rejected("another copy has taken the checkpoint's position".into())
            }
            _ => error,
        }
    }

    async fn connect<D: Driver>(&self, driver: &D) -> Result<D::Connection, SqlError> {
        let mut connection = driver.connect().await?;
        let server = session::set_up(&mut connection).await?;
        self.is_galera.fetch_or(server.is_galera, SeqCst);
        self.logs_statements.fetch_or(server.logs_statements, SeqCst);
        Ok(connection)
    }

    fn submit<D: Driver>(
        database: Arc<Database<D, Self>>,
        put: Put,
    ) -> impl Future<Output = Result<Write, StoreError>> + Send + 'static {
        super::batch::submit(database, put)
    }

    async fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> Result<Write, StoreError> {
        // A round is lost only if a rival wrote between the read and the write.
        loop {
            let live = match read(connection, READ_UNLESS_LOCKED, put.id).await {
                // A record in the way is an answer, whoever has locked it.
                Err(busy @ StoreError::Busy(_)) => {
                    return put.refusal(read(connection, READ_TO_WRITE, put.id).await?).ok_or(busy);
                }
                live => live?,
            };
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
        read(connection, if source == Source::Primary { READ_TO_WRITE } else { READ }, id).await
    }

    async fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> Result<bool, StoreError> {
        read(connection, READ_UNLESS_LOCKED, id).await?;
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
        fetch_if_fit(connection, Statement::new(FITNESS)).await?;
        let level = self.lowest_isolation().as_sql();
        connection.in_transaction = true;
        let begin = format!("SET TRANSACTION ISOLATION LEVEL {level};START TRANSACTION");
        connection.run_script(&begin).await?;
        let expired = Statement::new(EXPIRED).integer(from.expires_at).integer(from.expires_at);
        let expired = connection.fetch(expired.bytes(from.id).integer(limit.into())).await?;
        // Given a list of ids, the planner may scan the table, and wait for every locked row.
        let mut script = String::new();
        for id in expired.iter().filter_map(|row| row.bytes.as_deref()?.try_into().ok()) {
            let id = RecordId::from_bytes(id);
            // A plain comparison would let the optimizer walk the index on `expires_at` for each row.
            let is_expired = "TIMESTAMPDIFF(MICROSECOND,expires_at,UTC_TIMESTAMP(6))>=0";
            let _ = write!(
                script,
                "DELETE FROM idempotency_records WHERE id=X'{id}' AND {is_expired};"
            );
        }
        connection.run_script(&(script + transaction::COMMIT)).await?;
        connection.in_transaction = false;
        Ok(SweepCursor::after(expired))
    }

    async fn migrate(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        // Even with nothing to do, `CREATE TABLE` takes the right to create.
        let has_records = connection.fetch_number(Statement::new(HAS_RECORDS)).await? > 0;
        if has_records && self.has_operations(connection).await? {
            return Ok(());
        }
        // This may wait for other DDL. If it fails, the connection is closed with its long timeout.
        connection.in_transaction = true;
        let limit_waits = session::LIMIT_WAITS;
        let create = format!("SET SESSION innodb_lock_wait_timeout=DEFAULT;{SCHEMA}{limit_waits}");
        let created = connection.run_script(&create).await;
        connection.in_transaction = created.is_err();
        let may_not_create = matches!(created, Err(StoreError::ReadOnly(_)))
            || connection.last_code.as_deref() == Some(errors::COMMAND_DENIED);
        match created {
            // An app that has no `Steps` needs only the table that it has.
            Err(error) if has_records && may_not_create => {
                tracing::warn!(
                    %error,
                    "`Steps` will fail until a user who may create tables runs `MySqlStore::SCHEMA`"
                );
                Ok(())
            }
            created => created,
        }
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

    fn begin(&self, name: RecordId, options: &BeginOptions) -> Result<Begin, StoreError> {
        if self.is_galera() {
            return Err(StoreError::Rejected(NO_XA_ON_GALERA.into()));
        }
        Ok(transaction::begin(name, self.database(), options))
    }

    async fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        options: &BeginOptions,
    ) -> Result<LockOutcome, StoreError> {
        transaction::look(transaction, options.hold.as_ref()).await
    }

    async fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> Result<String, StoreError> {
        transaction::prepare_commit(transaction, self.database(), record).await
    }

    async fn prepare_rollback(
        &self,
        transaction: &mut Checkout<impl Session>,
    ) -> Result<(), StoreError> {
        transaction::rollback(transaction, self.database()).await
    }
}

async fn read(
    connection: &mut Checkout<impl Session>,
    sql: &'static str,
    id: RecordId,
) -> Result<Option<Entry>, StoreError> {
    let rows = fetch_if_fit(connection, Statement::new(sql).bytes(id_bytes(id))).await?;
    Ok(rows.into_iter().find_map(entry))
}

/// Fails if a row's number says that the session is unfit to write.
async fn fetch_if_fit(
    connection: &mut Checkout<impl Session>,
    statement: Statement,
) -> Result<Vec<Row>, StoreError> {
    let rows = connection.fetch(statement).await?;
    match rows.iter().filter_map(|row| row.number).min() {
        Some(NOT_PRIMARY) => Err(connection.refuses_writes()),
        Some(NO_AUTOCOMMIT) => {
            // The statement has begun one, which may hold a lock.
            connection.in_transaction = true;
            Err(StoreError::Rejected(
                "`autocommit` is off, so no record would be committed: turn it on".into(),
            ))
        }
        _ => Ok(rows),
    }
}

/// An expression that is true, or else ends its script with [`errors::OUT_OF_RANGE`]. `SIGNAL` takes
/// no condition, and this overflows in every SQL mode.
fn fail_unless(condition: &str) -> String {
    format!("~0+(({condition}) IS NOT TRUE)")
}

/// The end of a lifetime of so many milliseconds.
fn expiry(millis: impl Display) -> String {
    format!("UTC_TIMESTAMP(3)+INTERVAL {millis}*1000 MICROSECOND")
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
