//! PostgreSQL's SQL. It leaves nothing in a session, so a pooler can sit in between.
//!
//! Look-ups by id compare `expires_at` with `clock_timestamp()`. That function is volatile, so the
//! planner cannot be drawn to the index that is there for sweeping.

pub(super) mod batch;
mod errors;
pub(super) mod settings;
mod transaction;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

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

/// Reads first, so that a replay neither locks a row nor waits for a commit.
const WRITE: &str = "
    WITH blocking AS (
        SELECT record FROM idempotency_records
        WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
          AND (substr(record, 1, length($4::bytea)) = $4) IS NOT TRUE
    ), written AS (
        INSERT INTO idempotency_records AS held (id, record, expires_at)
        SELECT encode($1, 'hex')::uuid, $2,
               date_trunc('milliseconds', clock_timestamp()) + $3::bigint * interval '1 ms'
        WHERE NOT EXISTS (SELECT FROM blocking)
        ON CONFLICT (id) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
        WHERE held.expires_at <= clock_timestamp() OR substr(held.record, 1, length($4)) = $4
        RETURNING 1
    )
    SELECT record AS bytes, NULL::bigint AS number FROM blocking
    UNION ALL SELECT NULL, NULL FROM written";

const UPDATE: &str = "
    UPDATE idempotency_records
    SET record = $2,
        expires_at = date_trunc('milliseconds', clock_timestamp()) + $3::bigint * interval '1 ms'
    WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
      AND substr(record, 1, length($4::bytea)) = $4";

/// If `$2` is 1, a server that refuses writes gives [`NOT_PRIMARY`].
const READ: &str = "
    SELECT record AS bytes, CASE
        WHEN $2::bigint = 1 AND current_setting('transaction_read_only') = 'on' THEN -1
        ELSE greatest(0, ceil(1000 * date_part('epoch', expires_at - clock_timestamp())))
    END::bigint AS number
    FROM (SELECT) AS always LEFT JOIN idempotency_records
      ON id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()";
const NOT_PRIMARY: i64 = -1;

const REMOVE: &str = "
    DELETE FROM idempotency_records
    WHERE id = encode($1, 'hex')::uuid AND expires_at > clock_timestamp()
      AND substr(record, 1, length($2::bytea)) = $2";

/// A row that a claim is replacing is skipped, and a claim waits for one batch at most.
const SWEEP: &str = "
    DELETE FROM idempotency_records WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM idempotency_records WHERE expires_at <= now()
        ORDER BY expires_at LIMIT $1::bigint FOR UPDATE SKIP LOCKED
    ))";

const IS_MISSING: &str = "
    SELECT NULL::bytea AS bytes, (to_regclass('idempotency_records') IS NULL)::int::bigint AS number";

/// `IF NOT EXISTS` alone fails under a race. The number spells "idem-ddl".
const LOCK_SCHEMA: &str = "SELECT pg_advisory_xact_lock(7594306391240893548)";

#[derive(Default)]
pub(super) struct Postgres {
    /// Whether the server can notice, in mid-statement, that a client is gone.
    watches_clients: AtomicBool,
}

impl Sql for Postgres {
    const INDEX: &IndexSql = &IndexSql {
        now: "
            SELECT NULL::bytea AS bytes,
                   floor(1000 * extract(epoch FROM clock_timestamp()))::bigint AS number",
        scan: "
            SELECT record AS bytes, NULL::bigint AS number FROM idempotency_records
            WHERE id BETWEEN encode($1, 'hex')::uuid AND encode($2, 'hex')::uuid
              AND expires_at > clock_timestamp()
            ORDER BY id LIMIT $3::bigint",
        count: "
            SELECT NULL::bytea AS bytes, count(*) AS number FROM idempotency_records
            WHERE id BETWEEN encode($1, 'hex')::uuid AND encode($2, 'hex')::uuid
              AND expires_at > clock_timestamp()",
        by_time: "
            SELECT record AS bytes, (1000 * extract(epoch FROM expires_at))::bigint AS number
            FROM idempotency_records
            WHERE expires_at BETWEEN to_timestamp(0) + $1::bigint * interval '1 ms'
                                 AND to_timestamp(0) + $2::bigint * interval '1 ms'
              AND substr(uuid_send(id), 1, 8) = $3
              AND (expires_at > to_timestamp(0) + $4::bigint * interval '1 ms'
                   OR uuid_send(id) >= $5)
            ORDER BY expires_at, id LIMIT $6::bigint",
        heads: "
            SELECT uuid_send(id) || substr(record, 1, $1::bigint::int) AS bytes,
                   NULL::bigint AS number
            FROM idempotency_records
            WHERE id >= encode($2, 'hex')::uuid AND expires_at > clock_timestamp()
            ORDER BY id LIMIT $3::bigint",
    };

    fn classify(error: SqlError) -> StoreError {
        errors::classify(error)
    }

    async fn write(
        &self,
        connection: &mut Checkout<impl Session>,
        put: Put,
    ) -> Result<Write, StoreError> {
        if !put.allows_absent {
            loop {
                if connection.execute(with_record(UPDATE, put.clone())).await? > 0 {
                    return Ok(Write::Done);
                }
                if let Some(refusal) =
                    put.refusal(self.read(connection, put.id, Source::Any).await?)
                {
                    return Ok(refusal);
                }
            }
        }
        let write = with_record(WRITE, put);
        loop {
            // No row means that a rival committed after the statement took its snapshot.
            if let Some(row) = connection.fetch_first(write.clone()).await? {
                return Ok(row.bytes.map_or(Write::Done, |record| Write::Blocked(record.into())));
            }
        }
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
        limit: u32,
    ) -> Result<u64, StoreError> {
        connection.execute(Statement::new(SWEEP).integer(limit.into())).await
    }

    async fn migrate(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        // Even a `CREATE INDEX` with nothing to do would queue behind every open write.
        if connection.fetch_number(Statement::new(IS_MISSING)).await? == 0 {
            return Ok(());
        }
        // A script runs as one transaction.
        let create = format!("SET LOCAL client_min_messages = warning;{LOCK_SCHEMA};{SCHEMA}");
        connection.run_script(&create).await
    }

    async fn probe(&self, connection: &mut Checkout<impl Session>) -> Result<(), StoreError> {
        // A server on Windows refuses the setting.
        let set = "SELECT set_config('client_connection_check_interval', '1000', true)";
        match connection.run_script(set).await {
            Err(StoreError::Rejected(_)) => Ok(()),
            other => other.map(|()| self.watches_clients.store(true, Relaxed)),
        }
    }

    fn begin(&self, id: Option<RecordId>, isolation: Option<Isolation>, lease: Duration) -> Begin {
        transaction::begin(id, isolation, lease, self.watches_clients.load(Relaxed))
    }

    async fn look(
        &self,
        transaction: &mut Checkout<impl Session>,
        terms: &Terms,
    ) -> Result<Finding, StoreError> {
        transaction::look(transaction, terms.hold.as_ref()).await
    }

    async fn prepare_commit(
        &self,
        transaction: &mut Checkout<impl Session>,
        record: Option<Commit>,
    ) -> Result<(), StoreError> {
        transaction::prepare_commit(transaction, record).await
    }
}

fn with_record(sql: &'static str, put: Put) -> Statement {
    let statement =
        Statement::new(sql).bytes(id_bytes(put.id)).bytes(Bytes::from_owner(put.record));
    statement.integer(millis(put.lifetime)).bytes(put.replaces)
}
