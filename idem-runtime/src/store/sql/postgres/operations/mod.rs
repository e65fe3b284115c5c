//! PostgreSQL's SQL for operations. The changes are in [`batch`], and the rest is here.

mod batch;
mod marks;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

pub(super) use self::marks::LowWaterMarks;
use super::Postgres;
use crate::store::{
    Source, StoreError,
    operations::{Among, Changed, Due, Loaded, OperationId, Position, Stored, Which},
    sql::{
        self,
        batch::Batches,
        checkout::Checkout,
        database::Database,
        dialect::{NOT_PRIMARY, SweepCursor, id_bytes},
        driver::{Driver, Row, Session, Statement},
        locked_rows::row_is_locked,
        operations::{
            change::Change,
            dialect::{OperationSql, USE_RIGHTS},
            rows,
        },
    },
};

/// A row of `idempotency_operations`, as [`rows::stored`] reads it.
macro_rules! stored {
    () => {
        "uuid_send(key_id) || convert_to(format('%s,%s,%s,%s,%s,',
            number, floor(1000 * extract(epoch FROM began_at)),
            floor(1000 * extract(epoch FROM clock_timestamp())), version,
            (has_lease AND due_at > clock_timestamp())::int
        ), 'UTF8') || body"
    };
}

/// If `$1` is 1, a server that refuses writes adds a row with [`NOT_PRIMARY`].
macro_rules! load {
    ($condition:literal) => {
        concat!(
            "WITH operation AS MATERIALIZED (
                SELECT key_id, number, ", stored!(), " AS bytes
                FROM idempotency_operations WHERE ", $condition, "
            )
            SELECT bytes, NULL::bigint AS number FROM operation
            UNION ALL SELECT body, position FROM idempotency_checkpoints
            WHERE key_id = (SELECT key_id FROM operation) AND number = (SELECT number FROM operation)
            UNION ALL SELECT NULL, -1
            WHERE $1::bigint = 1 AND current_setting('transaction_read_only') = 'on'"
        )
    };
}

const LOAD_BY_ID: &str = load!("key_id = encode($2, 'hex')::uuid AND number = $3::bigint");
const LOAD_BY_KEY: &str = load!("key_id = encode($2, 'hex')::uuid ORDER BY number DESC LIMIT 1");
const LOAD_BY_SUBJECT: &str = load!("subject = encode($2, 'hex')::uuid");

/// Takes a queue and where to start in it. Gives its first due time as eight bytes, and the time.
macro_rules! first_due {
    () => {
        "SELECT (
            SELECT int8send(floor(1000 * extract(epoch FROM due_at))::bigint)
            FROM idempotency_operations
            WHERE queue = $1::bigint AND due_at >= to_timestamp(0) + $2::bigint * interval '1 ms'
            ORDER BY due_at LIMIT 1
        ) AS bytes, floor(1000 * extract(epoch FROM now()))::bigint AS number"
    };
}

/// Its first row is that of `first_due`, from before the claim. The others are in the order of their
/// due times.
///
/// Each insert meets its own row, which it finds by the primary key. An `UPDATE` that was planned while
/// the table was small would read all of it.
const CLAIM: &str = concat!(
    "WITH due AS MATERIALIZED (
        SELECT * FROM idempotency_operations
        WHERE queue = $1::bigint
          AND due_at BETWEEN to_timestamp(0) + $2::bigint * interval '1 ms' AND now()
        ORDER BY due_at LIMIT $3::bigint FOR UPDATE SKIP LOCKED
    ), claimed AS (
        INSERT INTO idempotency_operations SELECT * FROM due
        ON CONFLICT (key_id, number) DO UPDATE SET has_lease = false,
            due_at = date_trunc('milliseconds', clock_timestamp()) + $4::bigint * interval '1 ms'
    )
    SELECT bytes, number FROM (
        SELECT *, NULL::timestamptz AS due_at FROM (",
    first_due!(),
    ") AS first
        UNION ALL SELECT uuid_send(key_id), number, due_at FROM due
    ) AS answer ORDER BY due_at NULLS FIRST"
);

/// The rows past the position in `$2` to `$4`, up to the limit in `$5`.
macro_rules! page {
    () => {
        "(began_at, key_id, number) > (
            to_timestamp(0) + $2::bigint * interval '1 ms', encode($3, 'hex')::uuid, $4::bigint
        ) ORDER BY began_at, key_id, number LIMIT $5::bigint"
    };
}

const FIND_IN_LIST: &str = concat!(
    "SELECT ",
    stored!(),
    " AS bytes, NULL::bigint AS number
    FROM (SELECT * FROM idempotency_operations WHERE list = $1::bigint AND ",
    page!(),
    ") AS page
    ORDER BY began_at, key_id, page.number"
);

const FIND_BY_TAG: &str = concat!(
    "SELECT (
        SELECT ",
    stored!(),
    " FROM idempotency_operations
        WHERE key_id = page.key_id AND number = page.number
    ) AS bytes, NULL::bigint AS number
    FROM (SELECT * FROM idempotency_tags WHERE tag = $1::bigint AND ",
    page!(),
    ") AS page
    ORDER BY began_at, key_id, page.number"
);

/// No operation began further from 1970 than this, in milliseconds, and a timestamp can hold it.
const FURTHEST: i64 = 100_000_000_000_000;

const COUNT: &str = "
    SELECT NULL::bytea AS bytes, count(*) AS number FROM idempotency_operations
    WHERE list = $1::bigint";

const HAS_OPERATIONS: &str = "
    SELECT NULL::bytea AS bytes,
           (to_regclass('idempotency_operations') IS NOT NULL)::int::bigint AS number";

/// The array leads the planner to the primary key, and `IS TRUE` keeps it from making a join of the
/// exact test.
const SWEEP: &str = "
    WITH gone AS MATERIALIZED (
        SELECT key_id, number, due_at FROM idempotency_operations
        WHERE queue IS NULL
          AND due_at BETWEEN to_timestamp(0) + $1::bigint * interval '1 us' AND now()
        ORDER BY due_at LIMIT $2::bigint FOR UPDATE SKIP LOCKED
    ), operations AS (
        DELETE FROM idempotency_operations WHERE key_id = ANY (ARRAY(SELECT key_id FROM gone))
           AND ((key_id, number) IN (SELECT key_id, number FROM gone)) IS TRUE
    ), checkpoints AS (
        DELETE FROM idempotency_checkpoints WHERE key_id = ANY (ARRAY(SELECT key_id FROM gone))
           AND ((key_id, number) IN (SELECT key_id, number FROM gone)) IS TRUE
    ), tags AS (
        DELETE FROM idempotency_tags WHERE key_id = ANY (ARRAY(SELECT key_id FROM gone))
           AND ((key_id, number) IN (SELECT key_id, number FROM gone)) IS TRUE
    )
    SELECT uuid_send(key_id) AS bytes, (1000000 * extract(epoch FROM due_at))::bigint AS number
    FROM gone";

/// Reads the row of `first_due`.
fn first_and_now(row: Option<Row>) -> (Option<i64>, i64) {
    let (first, now) = row.map_or((None, None), |row| (row.bytes, row.number));
    (first.and_then(|bytes| bytes.try_into().ok()).map(i64::from_be_bytes), now.unwrap_or(0))
}

impl OperationSql for Postgres {
    fn submit_change<D: Driver>(
        database: Arc<Database<D, Self>>,
        change: Change,
    ) -> impl Future<Output = Result<Changed, StoreError>> + Send + 'static {
        sql::batch::submit(database, change)
    }

    async fn change(
        &self,
        connection: &mut Checkout<impl Session>,
        change: Change,
    ) -> Result<Changed, StoreError> {
        Self::write_batch(connection, &[change]).await?.pop().flatten().ok_or_else(row_is_locked)
    }

    async fn load(
        &self,
        connection: &mut Checkout<impl Session>,
        which: Which,
        source: Source,
    ) -> Result<Option<Loaded>, StoreError> {
        let load = |sql, id| {
            Statement::new(sql).integer((source == Source::Primary).into()).bytes(id_bytes(id))
        };
        let statement = match which {
            Which::Id(id) => load(LOAD_BY_ID, id.key).integer(id.number.into()),
            Which::Key(key) => load(LOAD_BY_KEY, key),
            Which::Subject(subject) => load(LOAD_BY_SUBJECT, subject),
        };
        let found = connection.fetch(statement).await?;
        if found.iter().any(|row| row.number == Some(NOT_PRIMARY)) {
            return Err(connection.refuses_writes());
        }
        rows::loaded(found)
    }

    async fn next_due(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
    ) -> Result<Option<Due>, StoreError> {
        let look = self.marks.start(queue);
        let statement = Statement::new(first_due!()).integer(queue as i64).integer(look.from());
        let (first, now) = first_and_now(connection.fetch_first(statement).await?);
        self.marks.end(look, first, now);
        Ok(first.map(|at| rows::due(at, now)))
    }

    async fn claim(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
        limit: usize,
        hold: Duration,
    ) -> Result<Vec<OperationId>, StoreError> {
        let look = self.marks.start(queue);
        let statement = Statement::new(CLAIM).integer(queue as i64).integer(look.from());
        let statement = statement.integer(rows::limit(limit)).integer(rows::delay(hold));
        let mut found = connection.fetch(statement).await?.into_iter();
        let (first, now) = first_and_now(found.next());
        self.marks.end(look, first, now);
        found.map(rows::id).collect()
    }

    async fn find(
        &self,
        connection: &mut Checkout<impl Session>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>, StoreError> {
        let statement = match among {
            Among::List(list) => Statement::new(FIND_IN_LIST).integer(list as i64),
            Among::Tag(tag) => Statement::new(FIND_BY_TAG).integer(tag as i64),
        };
        let (began_at, key, number) = match after {
            Some(Position { began_at, id }) => (began_at, id_bytes(id.key), id.number),
            None => (i64::MIN, Bytes::from_static(&[0; 16]), 0),
        };
        let statement = statement.integer(began_at.clamp(-FURTHEST, FURTHEST)).bytes(key);
        let statement = statement.integer(number.into()).integer(rows::limit(limit));
        connection.fetch(statement).await?.into_iter().map(rows::stored).collect()
    }

    async fn count(
        &self,
        connection: &mut Checkout<impl Session>,
        list: u64,
    ) -> Result<u64, StoreError> {
        Ok(connection
            .fetch_number(Statement::new(COUNT).integer(list as i64))
            .await?
            .unsigned_abs())
    }

    async fn has_operations(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> Result<bool, StoreError> {
        Ok(connection.fetch_number(Statement::new(HAS_OPERATIONS)).await? != 0)
    }

    async fn check_operations(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> Result<(), StoreError> {
        connection.run_script(USE_RIGHTS).await?;
        <Self as Batches<Change>>::write_batch(connection, &[]).await.map(drop)
    }

    async fn sweep_operations(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> Result<(u64, SweepCursor), StoreError> {
        let sweep = Statement::new(SWEEP).integer(from.expires_at).integer(limit.into());
        Ok(SweepCursor::after(connection.fetch(sweep).await?))
    }
}
