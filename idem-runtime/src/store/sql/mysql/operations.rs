//! Finds, claims and sweeps operations.

use std::time::Duration;

use bytes::Bytes;

use super::{
    FITNESS, MySql, changes, errors, expiry, fetch_if_fit,
    script::{Ending, Script},
    unfit,
};
use crate::{
    identity::RecordId,
    store::{
        Source, StoreError,
        operations::{Among, Changed, Due, Loaded, OperationId, Position, Stored, Which},
        sql::{
            checkout::Checkout,
            dialect::{SweepCursor, id_bytes},
            driver::{Session, Statement},
            operations::{change::Change, dialect::OperationSql, rows},
        },
    },
};

/// The row `operation`, as [`rows::stored`] reads it.
macro_rules! stored {
    () => {
        "SELECT CONCAT(
            operation.key_id, operation.number, ',',
            TIMESTAMPDIFF(MICROSECOND, '1970-01-01', operation.began_at) DIV 1000, ',',
            TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000, ',',
            version, ',', has_lease AND due_at > UTC_TIMESTAMP(3), ',', operation.body
        ) AS bytes, CAST(NULL AS SIGNED) AS number "
    };
}

/// One statement sees one moment. If it is asked to, its last row says whether the session is unfit.
macro_rules! load {
    ($which:literal) => {
        concat!(
            "(",
            stored!(),
            "FROM idempotency_operations AS operation WHERE ",
            $which,
            " ORDER BY operation.number DESC LIMIT 1)
            UNION ALL SELECT body, CAST(position AS SIGNED) FROM (
                SELECT key_id, operation.number FROM idempotency_operations AS operation WHERE ",
            $which,
            " ORDER BY operation.number DESC LIMIT 1
            ) AS chosen JOIN idempotency_checkpoints USING (key_id, number)
            UNION ALL SELECT NULL, CAST(IF(?, ",
            unfit!(),
            ", NULL) AS SIGNED)"
        )
    };
}
const LOAD_BY_ID: &str = load!("key_id = CAST(? AS BINARY) AND operation.number = ?");
const LOAD_BY_KEY: &str = load!("key_id = CAST(? AS BINARY)");
const LOAD_BY_SUBJECT: &str = load!("subject = CAST(? AS BINARY)");

/// A page of the table `$name`. MariaDB finds no range in a comparison of rows.
#[rustfmt::skip]
macro_rules! page {
    ($name:literal) => {
        concat!(
            " AND ", $name, ".began_at >= TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
            AND (", $name, ".began_at > TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND
                 OR (", $name, ".key_id, ", $name, ".number) > (CAST(? AS BINARY), ?))
            ORDER BY ", $name, ".began_at, ", $name, ".key_id, ", $name, ".number LIMIT ?"
        )
    };
}

const FIND_IN_LIST: &str = concat!(
    stored!(),
    "FROM idempotency_operations AS operation FORCE INDEX (idempotency_operations_list)
    WHERE list = ?",
    page!("operation")
);

const FIND_BY_TAG: &str = concat!(
    stored!(),
    "FROM idempotency_tags AS tagged FORCE INDEX (idempotency_tags_tag)
    STRAIGHT_JOIN idempotency_operations AS operation
      ON operation.key_id = tagged.key_id AND operation.number = tagged.number
    WHERE tag = ?",
    page!("tagged")
);

/// The start of the year 9999, in milliseconds. A date cannot be much later.
const END_OF_TIME: i64 = 253_370_764_800_000;

const COUNT: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(COUNT(*) AS SIGNED) AS number
    FROM idempotency_operations FORCE INDEX (idempotency_operations_list) WHERE list = ?";

/// Gives the time, and then when the first operation is due.
const NEXT_DUE: &str = "
    SELECT CAST(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000 AS BINARY) AS bytes,
           TIMESTAMPDIFF(MICROSECOND, '1970-01-01', due_at) DIV 1000 AS number
    FROM idempotency_operations FORCE INDEX (idempotency_operations_due_at)
    WHERE queue = ? ORDER BY due_at LIMIT 1";

/// The most operations that one script takes. Their ids fit in a mebibyte.
const MAX_TAKEN: usize = 10_000;

/// What [`lock_due`] has left in the session.
const TAKEN: &str = "
    SELECT CAST(@idem_taken AS BINARY) AS bytes, CAST(@idem_last_due AS SIGNED) AS number";

const COUNT_TABLES: &str = "
    SELECT CAST(NULL AS BINARY) AS bytes, CAST(COUNT(*) AS SIGNED) AS number
    FROM information_schema.tables
    WHERE table_schema = DATABASE()
      AND table_name IN ('idempotency_operations', 'idempotency_checkpoints', 'idempotency_tags')";

pub(super) fn with_id(statement: Statement, id: OperationId) -> Statement {
    statement.bytes(id_bytes(id.key)).integer(id.number.into())
}

/// Begins a script that locks the first due operations that meet `condition` and are not locked. It
/// lists their ids in a variable, as JSON, since a script returns no rows.
///
/// With a lock timeout of zero, MariaDB fails on a locked row in place of skipping it. The order leaves out
/// `queue`, since both servers would sort every due row for one that is `NULL`.
fn lock_due(condition: &str, limit: usize) -> Script {
    let mut script = Script::default();
    script.push("SET group_concat_max_len=1<<20");
    script.push(format_args!(
        "/*M! SET STATEMENT innodb_lock_wait_timeout=1 FOR */ \
         SELECT CONCAT('[',COALESCE(GROUP_CONCAT(JSON_ARRAY(HEX(key_id),number) \
         ORDER BY due_at,key_id,number),''),']'),TIMESTAMPDIFF(MICROSECOND,'1970-01-01',MAX(due_at)) \
         INTO @idem_taken,@idem_last_due FROM(SELECT key_id,number,due_at \
         FROM idempotency_operations FORCE INDEX (idempotency_operations_due_at) \
         WHERE {condition} AND due_at<=UTC_TIMESTAMP(3) \
         ORDER BY due_at LIMIT {} FOR UPDATE SKIP LOCKED)AS due",
        limit.min(MAX_TAKEN)
    ));
    script
}

/// The rows of `table` that belong to the operations of [`lock_due`].
fn taken_rows(table: &str) -> String {
    format!(
        "JSON_TABLE(@idem_taken,'$[*]' COLUMNS(hex CHAR(32) PATH '$[0]',number INT PATH '$[1]')) \
         AS taken STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) \
         ON key_id=UNHEX(taken.hex) AND {table}.number=taken.number"
    )
}

impl MySql {
    /// Runs a script that began with [`lock_due`]. Returns its operations, and when the last was due.
    async fn take_due(
        &self,
        connection: &mut Checkout<impl Session>,
        script: Script,
    ) -> Result<(Vec<OperationId>, i64), StoreError> {
        fetch_if_fit(connection, Statement::new(FITNESS)).await?;
        if script.run(self, connection).await? != Ending::Committed {
            return Err(errors::lost_race());
        }
        let taken = connection.fetch_first(Statement::new(TAKEN)).await?.and_then(|row| {
            let ids: Vec<(RecordId, u32)> = serde_json::from_slice(&row.bytes?).ok()?;
            let ids = ids.into_iter().map(|(key, number)| OperationId { key, number });
            Some((ids.collect(), row.number.unwrap_or(0)))
        });
        taken.ok_or_else(|| StoreError::Failed("the list of due operations is malformed".into()))
    }
}

impl OperationSql for MySql {
    async fn change(
        &self,
        connection: &mut Checkout<impl Session>,
        change: Change,
    ) -> Result<Changed, StoreError> {
        changes::make(self, connection, &change).await
    }

    async fn load(
        &self,
        connection: &mut Checkout<impl Session>,
        which: Which,
        source: Source,
    ) -> Result<Option<Loaded>, StoreError> {
        let twice = |sql, id| Statement::new(sql).bytes(id_bytes(id)).bytes(id_bytes(id));
        let load = match which {
            Which::Id(id) => with_id(with_id(Statement::new(LOAD_BY_ID), id), id),
            Which::Key(key) => twice(LOAD_BY_KEY, key),
            Which::Subject(subject) => twice(LOAD_BY_SUBJECT, subject),
        };
        let load = load.integer((source == Source::Primary).into());
        let mut found = fetch_if_fit(connection, load).await?;
        found.retain(|row| row.bytes.is_some() || row.number.is_some());
        rows::loaded(found)
    }

    async fn next_due(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
    ) -> Result<Option<Due>, StoreError> {
        let row = connection.fetch_first(Statement::new(NEXT_DUE).integer(queue as i64)).await?;
        Ok(row.and_then(|row| {
            let now = String::from_utf8(row.bytes?).ok()?.parse().ok()?;
            Some(rows::due(row.number?, now))
        }))
    }

    async fn claim(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
        limit: usize,
        hold: Duration,
    ) -> Result<Vec<OperationId>, StoreError> {
        let mut script = lock_due(&format!("queue={}", queue as i64), limit);
        let (taken, until) = (taken_rows("idempotency_operations"), expiry(rows::delay(hold)));
        script.push(format_args!("UPDATE {taken} SET due_at={until},has_lease=FALSE"));
        Ok(self.take_due(connection, script).await?.0)
    }

    async fn find(
        &self,
        connection: &mut Checkout<impl Session>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>, StoreError> {
        let find = match among {
            Among::List(list) => Statement::new(FIND_IN_LIST).integer(list as i64),
            Among::Tag(tag) => Statement::new(FIND_BY_TAG).integer(tag as i64),
        };
        let (began_at, key, number) = after.map_or((0, Bytes::new(), 0), |after| {
            (after.began_at.clamp(0, END_OF_TIME) * 1000, id_bytes(after.id.key), after.id.number)
        });
        let find = find.integer(began_at).integer(began_at).bytes(key).integer(number.into());
        let found = connection.fetch(find.integer(rows::limit(limit))).await?;
        found.into_iter().map(rows::stored).collect()
    }

    async fn count(
        &self,
        connection: &mut Checkout<impl Session>,
        list: u64,
    ) -> Result<u64, StoreError> {
        let count = Statement::new(COUNT).integer(list as i64);
        Ok(connection.fetch_number(count).await?.unsigned_abs())
    }

    async fn has_operations(
        &self,
        connection: &mut Checkout<impl Session>,
    ) -> Result<bool, StoreError> {
        Ok(connection.fetch_number(Statement::new(COUNT_TABLES)).await? == 3)
    }

    async fn sweep_operations(
        &self,
        connection: &mut Checkout<impl Session>,
        from: SweepCursor,
        limit: u32,
    ) -> Result<(u64, SweepCursor), StoreError> {
        let start =
            format!("TIMESTAMP'1970-01-01 00:00:00'+INTERVAL {} MICROSECOND", from.expires_at);
        let mut script = lock_due(&format!("queue IS NULL AND due_at>={start}"), limit as usize);
        for table in ["idempotency_checkpoints", "idempotency_tags", "idempotency_operations"] {
            script.push(format_args!("DELETE {table} FROM {}", taken_rows(table)));
        }
        let (swept, expires_at) = self.take_due(connection, script).await?;
        Ok((swept.len() as u64, SweepCursor { expires_at, ..from }))
    }
}
