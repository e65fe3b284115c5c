//! SQLite's SQL. Every statement here that writes expects its turn from [`one_writer`].

mod changes;
mod errors;
mod one_writer;
mod operations;
mod ownership;
mod sidecar;
mod writes;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use self::sidecar::{Sidecar, now};
use super::{
    checkout::Checkout,
    database::Database,
    dialect::{LockOutcome, Locks, Put, Sql, SweepCursor, id_bytes},
    driver::{Begin, Driver, Session, Statement},
    error::{Cause, SqlError},
    index::IndexSql,
    transaction::BeginOptions,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{Commit, Committed, Entry, Hold, Source, StoreError, Write, operations::Checkpoint},
};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

/// How long start-up waits for other writers.
const MIGRATION_PATIENCE: Duration = Duration::from_secs(5);

// The statements name the schema, so that no temporary table can hide the store's. `substr` of an
// empty blob is `NULL`.
const PUT: &str = "
    INSERT INTO main.idempotency_records (id, expires_at, record) VALUES (?1, ?2, ?3)
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, record = excluded.record
    WHERE coalesce(substr(record, 1, length(?4)), x'') = ?4";

/// Whether the row has expired is for [`Sidecar::expiry`] to say.
const READ: &str =
    "SELECT record AS bytes, expires_at AS number FROM main.idempotency_records WHERE id = ?1";

const REMOVE: &str = "
    DELETE FROM main.idempotency_records
    WHERE id = ?1 AND coalesce(substr(record, 1, length(?2)), x'') = ?2";

const SWEEP: &str = "
    DELETE FROM main.idempotency_records WHERE rowid IN (
        SELECT rowid FROM main.idempotency_records WHERE expires_at <= ?1 LIMIT ?2
    )";

/// Fails on a read-only file, and takes the write lock if the driver's own `BEGIN` has not.
const LOCK: &str = "DELETE FROM main.idempotency_records WHERE 0";

/// A call must give `Busy` soon, however long the app lets its own statements wait.
const LIMIT_WAITS: &str = "PRAGMA busy_timeout = 100";

const HAS_RECORDS: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.sqlite_master
    WHERE name = 'idempotency_records'";

const FILE: &str = "
    SELECT CAST(file AS BLOB) AS bytes, 0 AS number FROM pragma_database_list WHERE name = 'main'";

#[derive(Default)]
pub(super) struct Sqlite {
    sidecar: OnceLock<Sidecar>,
    /// Held from before a writer asks for the write lock until it has given that back.
    turn: Arc<Mutex<()>>,
}

/// A live row.
struct Live {
    entry: Entry,
    /// The value of its `expires_at`.
    stored: i64,
}

impl Sqlite {
    async fn sidecar(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> Result<&Sidecar, StoreError> {
        if let Some(sidecar) = self.sidecar.get() {
            return Ok(sidecar);
        }
        let path = connection.fetch_first(Statement::new(FILE)).await?.and_then(|row| row.bytes);
        let path = String::from_utf8(path.unwrap_or_default())
            .map_err(|_| StoreError::Rejected("the database's path is not UTF-8".into()))?;
        Ok(self.sidecar.get_or_init(|| Sidecar::beside(&path)))
    }

    async fn live(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
    ) -> Result<Option<Live>, StoreError> {
        let sidecar = self.sidecar(connection).await?;
        let row = connection.fetch_first(Statement::new(READ).bytes(id_bytes(id))).await?;
        Ok(row.and_then(|row| {
            let stored = row.number?;
            let remaining = sidecar.expiry(id, stored).saturating_sub(now());
            let remaining = u64::try_from(remaining).ok().filter(|remaining| *remaining > 0)?;
            let entry = Entry::new(row.bytes.unwrap_or_default(), Duration::from_millis(remaining));
            Some(Live { entry, stored })
        }))
    }
}

impl Sql for Sqlite {
    const INDEX: &IndexSql = &IndexSql {
        scan: "
            SELECT record AS bytes, expires_at AS number FROM main.idempotency_records
            WHERE id BETWEEN ?1 AND ?2 AND +expires_at > (julianday('now') - 2440587.5) * 86400000
            ORDER BY id LIMIT ?3",
        heads: "
            SELECT CAST(id || coalesce(substr(record, 1, ?1), x'') AS BLOB) AS bytes,
                   expires_at AS number
            FROM main.idempotency_records
            WHERE id >= ?2 AND +expires_at > (julianday('now') - 2440587.5) * 86400000
            ORDER BY id LIMIT ?3",
    };

    const ENDS_IDLE_TRANSACTIONS: bool = false;

    const MAX_BATCHES: usize = 1;

    fn classify(code: &str, cause: Cause) -> StoreError {
        errors::classify(code, cause)
    }

    fn explain_commit(code: &str, error: StoreError) -> StoreError {
        match error {
            StoreError::Rejected(cause) if code == errors::FOREIGN_KEY => {
                StoreError::Violation(cause)
            }
            error => error,
        }
    }

    async fn connect<D: Driver>(&self, driver: &D) -> Result<D::Connection, SqlError> {
        let mut connection = driver.connect().await?;
        if !connection.is_borrowed() {
            connection.run_script(LIMIT_WAITS).await?;
        }
        Ok(connection)
    }

    fn submit<D: Driver>(
        database: Arc<Database<D, Self>>,
        put: Put,
    ) -> impl Future<Output = Result<Write, StoreError>> + Send + 'static {
        one_writer::submit(database, put)
    }

    async fn lock_for_statement<D: Driver>(
        database: &Database<D, Self>,
    ) -> Result<Locks, StoreError> {
        one_writer::lock_for_statement(database).await
    }

    async fn lock_for_transaction<D: Driver>(
        database: &Database<D, Self>,
        hold: Option<&Hold>,
    ) -> Result<Option<(Locks, Locks)>, StoreError> {
        one_writer::lock_for_transaction(database, hold).await
    }

    /// The connection must hold the write lock.
    async fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> Result<Write, StoreError> {
        let replacing = |prefix: Option<Bytes>| {
            let statement = Statement::new(PUT).bytes(id_bytes(put.id));
            let statement = statement.integer(now().saturating_add(millis(put.lifetime)));
            statement.bytes(Bytes::from_owner(put.record.clone())).bytes(prefix)
        };
        if !put.allows_absent && self.live(connection, put.id).await?.is_none() {
            return Ok(Write::Missing);
        }
        if connection.execute(replacing(put.replaces.clone())).await? == 0 {
            if let Some(live) = self.live(connection, put.id).await? {
                return Ok(Write::Blocked(live.entry.record));
            }
            connection.execute(replacing(Some(Bytes::new()))).await?;
        }
        Ok(Write::Done)
    }

    async fn read(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        _: Source,
    ) -> Result<Option<Entry>, StoreError> {
        Ok(self.live(connection, id).await?.map(|live| live.entry))
    }

    async fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> Result<bool, StoreError> {
        let remove = Statement::new(REMOVE).bytes(id_bytes(id)).bytes(prefix);
        Ok(self.live(connection, id).await?.is_some() && connection.execute(remove).await? > 0)
    }

    async fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> Result<(u64, SweepCursor), StoreError> {
        let expired = self.sidecar(connection).await?.sweep();
        let sweep = Statement::new(SWEEP).integer(expired).integer(limit.into());
        Ok((connection.execute(sweep).await?, from))
    }

    async fn migrate(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        // With a write-ahead log, a writer holds up no reader. With nothing to do, none of this
        // takes the write lock.
        let script = format!("PRAGMA main.journal_mode = WAL;{SCHEMA}");
        let deadline = Instant::now() + MIGRATION_PATIENCE;
        loop {
            match connection.run_script(&script).await {
                // Two connections that both change the mode do not wait for each other.
                Err(StoreError::Busy(_)) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(rand::random_range(1..20))).await;
                }
                // An app that has no `Steps` needs only the table that it has.
                Err(StoreError::ReadOnly(error))
                    if connection.fetch_number(Statement::new(HAS_RECORDS)).await? > 0 =>
                {
                    tracing::warn!(%error, "could not bring the schema up to date");
                    break;
                }
                result => break result?,
            }
        }
        self.sidecar(connection).await?.sweep();
        Ok(())
    }

    async fn probe(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        self.sidecar(connection).await.map(drop)
    }

    async fn is_held(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
    ) -> Result<bool, StoreError> {
        Ok(self.sidecar(connection).await?.is_locked(id))
    }

    fn begin(&self, _: RecordId, _: &BeginOptions) -> Result<Begin, StoreError> {
        let setup = "SAVEPOINT idem_handler".into();
        Ok(Begin { statement: "BEGIN IMMEDIATE".into(), isolation: None, setup })
    }

    async fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        options: &BeginOptions,
    ) -> Result<LockOutcome, StoreError> {
        // In memory, this would lock the table against readers too.
        if !self.sidecar(transaction).await?.is_private {
            transaction.execute(Statement::new(LOCK)).await?;
        }
        let Some(hold) = &options.hold else { return Ok(LockOutcome::Free) };
        let found = self.read(transaction, hold.id, Source::Any).await?;
        let found = found.filter(|found| hold.is_blocked_by(found));
        Ok(found.map_or(LockOutcome::Free, LockOutcome::Found))
    }

    async fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> Result<String, StoreError> {
        // Either statement fails if the savepoint has gone with the transaction.
        let undoes = record.as_ref().is_some_and(|record| record.undo_writes);
        let script = if undoes { "ROLLBACK TO idem_handler" } else { "RELEASE idem_handler" };
        transaction.run_script(script).await?;
        let Some(Commit { what, .. }) = record else { return Ok(String::new()) };
        let refusal = match what {
            Committed::Record { id, record, lifetime, replaces } => {
                let put = Put::outcome(id, record, lifetime, replaces);
                let is_done = self.write(transaction, put).await? == Write::Done;
                (!is_done).then_some("another copy stored its record first")
            }
            Committed::Checkpoint(Checkpoint { id, position, body }) => {
                let insert = changes::insert_checkpoint(id, position, &body);
                let is_done = transaction.execute(insert).await? > 0;
                (!is_done).then_some("another copy has taken the checkpoint's position")
            }
        };
        refusal.map_or(Ok(String::new()), |cause| Err(StoreError::Rejected(cause.into())))
    }
}
