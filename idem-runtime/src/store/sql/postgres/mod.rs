//! PostgreSQL's SQL. It leaves nothing in a session, so a pooler can sit in between.
//!
//! Look-ups by id compare `expires_at` with `clock_timestamp()`. That function is volatile, so the
//! planner cannot be drawn to the index that is there for sweeping.
//!
//! A write skips a row that is locked. Only an insert that another session has yet to commit cannot be
//! skipped, and for that the statement sets a short timeout of its own.

mod batch;
mod errors;
mod operations;
mod schema;
mod session;
mod transaction;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::OnceCell;

#[cfg(feature = "postgres")]
pub(super) use self::schema::SCHEMA;
use self::{operations::LowWaterMarks, transaction::Server};
use super::{
    checkout::Checkout,
    database::Database,
    dialect::{LockOutcome, NOT_PRIMARY, Put, Sql, SweepCursor, entry, id_bytes},
    driver::{Begin, Driver, Session, Statement},
    error::{Cause, SqlError},
    index::IndexSql,
    locked_rows::row_is_locked,
    pool::Lane,
    transaction::BeginOptions,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{Commit, Entry, Source, StoreError, Write},
};

/// Reads first, so that a replay neither locks a row nor waits for a commit. It gives no row if the
/// id's row is locked, or if a rival committed after the statement took its snapshot.
const WRITE: &str = "
    WITH seen AS (
        SELECT record, expires_at > clock_timestamp()
                       AND (substr(record, 1, length($4::bytea)) = $4) IS NOT TRUE AS is_in_the_way
        FROM idempotency_records WHERE id = encode($1, 'hex')::uuid
    ), written AS (
        INSERT INTO idempotency_records AS held (id, record, expires_at)
        SELECT encode($1, 'hex')::uuid, $2,
               date_trunc('milliseconds', clock_timestamp()) + $3::bigint * interval '1 ms'
        WHERE CASE (SELECT is_in_the_way FROM seen)
            WHEN true THEN false
            WHEN false THEN (
                SELECT true FROM idempotency_records WHERE id = encode($1, 'hex')::uuid
                FOR NO KEY UPDATE SKIP LOCKED
            )
            ELSE set_config('lock_timeout', '10ms', true) IS NOT NULL
        END
        ON CONFLICT (id) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
        WHERE held.expires_at <= clock_timestamp() OR substr(held.record, 1, length($4)) = $4
        RETURNING 1
    )
    SELECT record AS bytes, NULL::bigint AS number FROM seen WHERE is_in_the_way
    UNION ALL SELECT NULL, NULL FROM written";

const UPDATE: &str = "
    UPDATE idempotency_records
    SET record = $2,
        expires_at = date_trunc('milliseconds', clock_timestamp()) + $3::bigint * interval '1 ms'
    WHERE id = (
        SELECT id FROM idempotency_records
        WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
          AND substr(record, 1, length($4::bytea)) = $4
        FOR NO KEY UPDATE SKIP LOCKED
    )";

/// If `$2` is 1, a server that refuses writes gives [`NOT_PRIMARY`].
const READ: &str = "
    SELECT record AS bytes, CASE
        WHEN $2::bigint = 1 AND current_setting('transaction_read_only') = 'on' THEN -1
        ELSE greatest(0, ceil(1000 * date_part('epoch', expires_at - clock_timestamp())))
    END::bigint AS number
    FROM (SELECT) AS always LEFT JOIN idempotency_records
      ON id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()";

const REMOVE: &str = "
    DELETE FROM idempotency_records WHERE id = (
        SELECT id FROM idempotency_records
        WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
          AND substr(record, 1, length($2::bytea)) = $2
        FOR UPDATE NOWAIT
    )";

/// A row that a claim is replacing is skipped, and a claim is held up by one batch at most.
const SWEEP: &str = "
    DELETE FROM idempotency_records WHERE id = ANY (ARRAY(
        SELECT id FROM idempotency_records
        WHERE expires_at BETWEEN to_timestamp(0) + $1::bigint * interval '1 us' AND now()
        ORDER BY expires_at LIMIT $2::bigint FOR UPDATE SKIP LOCKED
    )) AND expires_at <= clock_timestamp()
    RETURNING uuid_send(id) AS bytes, (1000000 * extract(epoch FROM expires_at))::bigint AS number";

#[derive(Default)]
pub(super) struct Postgres {
    server: OnceLock<Server>,
    /// The script for connections that miss the hooks of the app's pool.
    settings: OnceCell<String>,
    marks: LowWaterMarks,
}

impl Postgres {
    fn server(&self) -> &Server {
        self.server.get().expect("probed before the first transaction")
    }
}

impl Sql for Postgres {
    const INDEX: &IndexSql = &IndexSql {
        scan: "
            SELECT record AS bytes, NULL::bigint AS number FROM idempotency_records
            WHERE id BETWEEN encode($1, 'hex')::uuid AND encode($2, 'hex')::uuid
              AND expires_at > clock_timestamp()
            ORDER BY id LIMIT $3::bigint",
        heads: "
            SELECT uuid_send(id) || substr(record, 1, $1::bigint::int) AS bytes,
                   NULL::bigint AS number
            FROM idempotency_records
            WHERE id >= encode($2, 'hex')::uuid AND expires_at > clock_timestamp()
            ORDER BY id LIMIT $3::bigint",
    };

    fn classify(code: &str, cause: Cause) -> StoreError {
        errors::classify(code, cause)
    }

    fn explain_commit(code: &str, error: StoreError) -> StoreError {
        transaction::explain_commit(code, error)
    }

    async fn connect<D: Driver>(&self, driver: &D) -> Result<D::Connection, SqlError> {
        // The login comes first, since the app's pool may not say why it has no connection.
        let mut connection = driver.connect().await?;
        if !driver.connect_runs_hooks() {
            let settings = self.settings.get_or_try_init(|| session::settings_of_pool(driver));
            connection.run_script(settings.await?).await?;
        }
        Ok(connection)
    }

    async fn inspect<D: Driver>(database: &Database<D, Self>) -> Result<(), StoreError> {
        let one = database.checkout(Lane::Shared).await?;
        session::check_prepared_statements(one, database.checkout(Lane::Renewal).await?).await
    }

    async fn check_transactions<D: Driver>(database: &Database<D, Self>) -> Result<(), StoreError> {
        database.probe().await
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
        if put.allows_absent {
            if let Some(row) = connection.fetch_first(with_record(WRITE, put.clone())).await? {
                return Ok(row.bytes.map_or(Write::Done, |record| Write::Blocked(record.into())));
            }
        } else if connection.execute(with_record(UPDATE, put.clone())).await? > 0 {
            return Ok(Write::Done);
        }
        put.refusal(self.read(connection, put.id, Source::Any).await?).ok_or_else(row_is_locked)
    }

    async fn read(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Entry>, StoreError> {
        let read = Statement::new(READ).bytes(id_bytes(id));
        match connection.fetch_first(read.integer((source == Source::Primary).into())).await? {
            Some(row) if row.number == Some(NOT_PRIMARY) => Err(connection.refuses_writes()),
            row => Ok(row.and_then(entry)),
        }
    }

    async fn remove(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
        prefix: Bytes,
    ) -> Result<bool, StoreError> {
        Ok(connection.execute(Statement::new(REMOVE).bytes(id_bytes(id)).bytes(prefix)).await? > 0)
    }

    async fn sweep(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> Result<(u64, SweepCursor), StoreError> {
        let sweep = Statement::new(SWEEP).integer(from.expires_at).integer(limit.into());
        Ok(SweepCursor::after(connection.fetch(sweep).await?))
    }

    async fn migrate(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        schema::migrate(connection).await
    }

    async fn probe(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        let server = Server::probe(connection).await?;
        self.server.get_or_init(|| server);
        Ok(())
    }

    async fn is_held(
        &self,
        connection: &mut Checkout<impl Session>,
        id: RecordId,
    ) -> Result<bool, StoreError> {
        transaction::is_held(connection, id).await
    }

    fn begin(&self, _: RecordId, options: &BeginOptions) -> Result<Begin, StoreError> {
        Ok(transaction::begin(self.server(), options))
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
        transaction::prepare_commit(transaction, self.server(), record).await
    }
}

fn with_record(sql: &'static str, put: Put) -> Statement {
    let statement =
        Statement::new(sql).bytes(id_bytes(put.id)).bytes(Bytes::from_owner(put.record));
    statement.integer(millis(put.lifetime)).bytes(put.replaces)
}
