//! A batch as one statement. It skips locked rows and inserts in the order of the ids, so two cannot
//! deadlock.

use std::fmt::Write as _;

use bytes::Bytes;

use super::Postgres;
use crate::{
    record::millis,
    store::{
        StoreError, Write,
        sql::{
            batch::Batches,
            checkout::Checkout,
            dialect::Put,
            driver::{Session, Statement},
        },
    },
};

/// `$1` has each write's id, record and prefix in a row. The others are arrays in text, which any
/// driver can bind: where each write starts, its two lengths, its lifetime, and whether it may
/// insert. They are behind subqueries, since a planner that saw their sizes would plan anew for each
/// batch.
///
/// It returns the position of each write that is done or blocked, with the record in its way.
const WRITE_BATCH: &str = "
    WITH batch AS MATERIALIZED (
        SELECT position, lifetime, allows_absent,
               encode(substr($1::bytea, start, 16), 'hex')::uuid AS id,
               substr($1, start + 16, size) AS record,
               substr($1, start + 16 + size, prefix_size) AS prefix
        FROM unnest(
            (SELECT encode($2, 'escape')::int[]), (SELECT encode($3, 'escape')::int[]),
            (SELECT encode($4, 'escape')::int[]), (SELECT encode($5, 'escape')::bigint[]),
            (SELECT encode($6, 'escape')::bool[])
        ) WITH ORDINALITY AS writes (start, size, prefix_size, lifetime, allows_absent, position)
        WHERE (SELECT set_config('lock_timeout', '10ms', true)) IS NOT NULL
    ), looked AS MATERIALIZED (
        SELECT batch.*, seen.* FROM batch LEFT JOIN LATERAL (
            SELECT true AS has_row, CASE
                WHEN expires_at > clock_timestamp()
                 AND (substr(held.record, 1, length(prefix)) = prefix) IS NOT TRUE THEN held.record
            END AS blocking
            FROM idempotency_records AS held WHERE held.id = batch.id LIMIT 1
        ) AS seen ON true
    ), written AS (
        INSERT INTO idempotency_records AS held (id, record, expires_at)
        SELECT id, record, date_trunc('milliseconds', clock_timestamp()) + lifetime * interval '1 ms'
        FROM looked WHERE CASE WHEN has_row IS NULL THEN allows_absent WHEN blocking IS NULL THEN (
            SELECT allows_absent OR own.expires_at > clock_timestamp()
            FROM idempotency_records AS own WHERE own.id = looked.id FOR NO KEY UPDATE SKIP LOCKED
        ) END
        ORDER BY id
        ON CONFLICT (id) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
        WHERE held.expires_at <= clock_timestamp() OR (
            SELECT substr(held.record, 1, length(prefix)) = prefix
            FROM batch WHERE batch.id = excluded.id LIMIT 1
        )
        RETURNING id
    )
    SELECT blocking AS bytes, position AS number FROM looked
    WHERE blocking IS NOT NULL OR id IN (SELECT id FROM written)";

impl Batches<Put> for Postgres {
    async fn write_batch(
        connection: &mut Checkout<impl Session>,
        puts: &[Put],
    ) -> Result<Vec<Option<Write>>, StoreError> {
        // A write with no row found no record to replace, or a locked one, or its rival committed
        // after the statement began.
        let mut answers = vec![None; puts.len()];
        for row in connection.fetch(statement(puts)).await? {
            let at = row.number.and_then(|position| usize::try_from(position).ok()?.checked_sub(1));
            if let Some(answer) = at.and_then(|at| answers.get_mut(at)) {
                *answer = Some(row.bytes.map_or(Write::Done, |it| Write::Blocked(it.into())));
            }
        }
        Ok(answers)
    }
}

fn statement(puts: &[Put]) -> Statement {
    let mut bytes = Vec::new();
    let mut arrays = [const { String::new() }; 5];
    for put in puts {
        let prefix_size = put.replaces.as_ref().map(|prefix| prefix.len() as i64);
        let (start, size) = (bytes.len() as i64 + 1, put.record.len() as i64);
        let (lifetime, allows_absent) = (millis(put.lifetime), i64::from(put.allows_absent));
        let values = [Some(start), Some(size), prefix_size, Some(lifetime), Some(allows_absent)];
        for (array, value) in arrays.iter_mut().zip(values) {
            array.push(if array.is_empty() { '{' } else { ',' });
            let _ = match value {
                Some(value) => write!(array, "{value}"),
                None => write!(array, "NULL"),
            };
        }
        for part in [put.id.as_bytes(), &*put.record, put.replaces.as_deref().unwrap_or_default()] {
            bytes.extend_from_slice(part);
        }
    }
    let statement = Statement::new(WRITE_BATCH).bytes(Bytes::from(bytes));
    arrays.into_iter().fold(statement, |statement, array| statement.bytes(Bytes::from(array + "}")))
}
