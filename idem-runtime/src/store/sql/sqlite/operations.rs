//! Finds, claims and sweeps operations. A lease may last longer than its row says, so each call that
//! judges one reads the sidecar's [`Extensions`] first.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{LOCK, Sqlite, changes, one_writer, sidecar::Extensions};
use crate::store::{
    Source, StoreError,
    operations::{Among, Changed, Due, Loaded, OperationId, Position, Stored, Which},
    sql::{
        checkout::Checkout,
        database::Database,
        dialect::{SweepCursor, id_bytes},
        driver::{Driver, Session, Statement},
        operations::{change::Change, dialect::OperationSql, rows},
    },
};

/// The row `operation` as [`rows::stored`] reads it, but for its body. `?1` is the time.
macro_rules! head {
    () => {
        "operation.key_id || operation.number || ',' || operation.began_at || ',' || ?1 || ','
         || version || ',' || (has_lease AND due_at > ?1) || ','"
    };
}

/// One statement sees one moment.
macro_rules! load {
    ($which:literal) => {
        concat!(
            "WITH operation AS (SELECT * FROM main.idempotency_operations WHERE ",
            $which,
            " ORDER BY number DESC LIMIT 1)
            SELECT CAST(",
            head!(),
            " || body AS BLOB) AS bytes, CAST(NULL AS INTEGER) AS number FROM operation
            UNION ALL SELECT checkpoint.body, position
            FROM operation CROSS JOIN main.idempotency_checkpoints AS checkpoint USING (key_id, number)"
        )
    };
}
const LOAD_BY_ID: &str = load!("key_id = ?2 AND number = ?3");
const LOAD_BY_KEY: &str = load!("key_id = ?2");
const LOAD_BY_SUBJECT: &str = load!("subject = ?2");

const FIND_IN_LIST: &str = concat!(
    "SELECT CAST(",
    head!(),
    " || body AS BLOB) AS bytes, 0 AS number FROM main.idempotency_operations AS operation
    WHERE list = ?2 AND (began_at, key_id, operation.number) > (?3, ?4, ?5)
    ORDER BY began_at, key_id, operation.number LIMIT ?6"
);

const FIND_BY_TAG: &str = concat!(
    "SELECT CAST(",
    head!(),
    " || body AS BLOB) AS bytes, 0 AS number
    FROM main.idempotency_tags AS tagged
    CROSS JOIN main.idempotency_operations AS operation USING (key_id, number)
    WHERE tag = ?2 AND (tagged.began_at, tagged.key_id, tagged.number) > (?3, ?4, ?5)
    ORDER BY tagged.began_at, tagged.key_id, tagged.number LIMIT ?6"
);

const COUNT: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.idempotency_operations
    WHERE list = ?1";

/// The number is when it is due.
const FIRST_IN_QUEUE: &str = concat!(
    "SELECT CAST(",
    head!(),
    " AS BLOB) AS bytes, due_at AS number FROM main.idempotency_operations AS operation
    WHERE queue = ?2 AND due_at <= ?3 ORDER BY due_at LIMIT ?4"
);

const HOLD: &str = "
    UPDATE main.idempotency_operations SET due_at = ?3, has_lease = 0
    WHERE key_id = ?1 AND number = ?2";

/// Each of a sweep's deletions picks the same operations, since it has the same time and limit.
macro_rules! sweep {
    ($table:literal) => {
        concat!(
            "DELETE FROM main.",
            $table,
            " WHERE (key_id, number) IN (
                SELECT key_id, number FROM main.idempotency_operations
                WHERE queue IS NULL AND due_at <= ?1 ORDER BY due_at, rowid LIMIT ?2
            )"
        )
    };
}
const SWEEP: [&str; 3] = [
    sweep!("idempotency_checkpoints"),
    sweep!("idempotency_tags"),
    sweep!("idempotency_operations"),
];

const COUNT_TABLES: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.sqlite_master
    WHERE name IN ('idempotency_operations', 'idempotency_checkpoints', 'idempotency_tags')";

/// A statement whose first two arguments are `id`.
pub(super) fn about(sql: &'static str, id: OperationId) -> Statement {
    Statement::new(sql).bytes(id_bytes(id.key)).integer(id.number.into())
}

/// SQLite's `NULL` has no type.
pub(super) fn optional(statement: Statement, number: Option<i64>) -> Statement {
    match number {
        Some(number) => statement.integer(number),
        None => statement.bytes(None),
    }
}

fn extended(mut stored: Stored, extensions: &Extensions) -> Stored {
    stored.is_leased |= extensions.until(stored.position.id, stored.version).is_some();
    stored
}

/// The first `limit` operations of `queue` that are due by `end`, each with its time.
async fn first_in_queue(
    connection: &mut Checkout<impl Session>,
    extensions: &Extensions,
    queue: u64,
    end: i64,
    limit: usize,
) -> Result<Vec<(i64, OperationId)>, StoreError> {
    let look = Statement::new(FIRST_IN_QUEUE).integer(extensions.now).integer(queue as i64);
    // Each extension may move one row back in the queue.
    let look = look.integer(end).integer(rows::limit(limit.saturating_add(extensions.count())));
    let mut first = Vec::new();
    for row in connection.fetch(look).await? {
        let due_at = row.number;
        let Stored { position: Position { id, .. }, version, .. } = rows::stored(row)?;
        let due_at = due_at.max(extensions.until(id, version)).filter(|due_at| *due_at <= end);
        first.extend(due_at.map(|due_at| (due_at, id)));
    }
    first.sort_unstable();
    first.truncate(limit);
    Ok(first)
}

impl OperationSql for Sqlite {
    fn submit_change<D: Driver>(
        database: Arc<Database<D, Self>>,
        change: Change,
    ) -> impl Future<Output = Result<Changed, StoreError>> + Send + 'static {
        one_writer::submit(database, change)
    }

    /// The connection must hold the write lock.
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
        _: Source,
    ) -> Result<Option<Loaded>, StoreError> {
        let extensions = self.sidecar(connection).await?.extensions();
        let load = |sql, id| Statement::new(sql).integer(extensions.now).bytes(id_bytes(id));
        let load = match which {
            Which::Id(id) => load(LOAD_BY_ID, id.key).integer(id.number.into()),
            Which::Key(key) => load(LOAD_BY_KEY, key),
            Which::Subject(subject) => load(LOAD_BY_SUBJECT, subject),
        };
        let loaded = rows::loaded(connection.fetch(load).await?)?;
        Ok(loaded.map(|it| Loaded { stored: extended(it.stored, &extensions), ..it }))
    }

    async fn next_due(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
    ) -> Result<Option<Due>, StoreError> {
        let extensions = self.sidecar(connection).await?.extensions();
        let first = first_in_queue(connection, &extensions, queue, i64::MAX, 1).await?;
        Ok(first.first().map(|(due_at, _)| rows::due(*due_at, extensions.now)))
    }

    async fn claim(
        &self,
        connection: &mut Checkout<impl Session>,
        queue: u64,
        limit: usize,
        hold: Duration,
    ) -> Result<Vec<OperationId>, StoreError> {
        let sidecar = self.sidecar(connection).await?;
        one_writer::begin(connection).await?;
        let hold_due = async {
            connection.execute(Statement::new(LOCK)).await?;
            let extensions = sidecar.extensions();
            let due = first_in_queue(connection, &extensions, queue, extensions.now, limit).await?;
            let until = changes::after(hold);
            for (_, id) in &due {
                connection.execute(about(HOLD, *id).integer(until)).await?;
            }
            Ok(due.into_iter().map(|(_, id)| id).collect())
        };
        let claimed = hold_due.await;
        one_writer::end(connection, claimed).await
    }

    async fn find(
        &self,
        connection: &mut Checkout<impl Session>,
        among: Among,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>, StoreError> {
        let extensions = self.sidecar(connection).await?.extensions();
        let (sql, name) = match among {
            Among::List(list) => (FIND_IN_LIST, list),
            Among::Tag(tag) => (FIND_BY_TAG, tag),
        };
        let (began_at, key, number) = after.map_or((i64::MIN, Bytes::new(), 0), |after| {
            (after.began_at, id_bytes(after.id.key), after.id.number)
        });
        let find = Statement::new(sql).integer(extensions.now).integer(name as i64);
        let find = find.integer(began_at).bytes(key).integer(number.into());
        let found = connection.fetch(find.integer(rows::limit(limit))).await?;
        found.into_iter().map(|row| Ok(extended(rows::stored(row)?, &extensions))).collect()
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
        one_writer::begin(connection).await?;
        let delete = async {
            let (now, mut deleted) = (super::now(), 0);
            for sql in SWEEP {
                let sweep = Statement::new(sql).integer(now).integer(limit.into());
                deleted = connection.execute(sweep).await?;
            }
            Ok((deleted, from))
        };
        let deleted = delete.await;
        one_writer::end(connection, deleted).await
    }
}
