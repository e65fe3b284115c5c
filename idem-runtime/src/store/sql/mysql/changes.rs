//! The writes of an operation. A read without locks gives the answer if there is nothing to write.
//! Otherwise a [`Script`] locks the rows, requires the same conditions again, and writes.
//!
//! Galera compares only the rows that two nodes have written, and not those that they have locked. So
//! each change writes the rows on which its conditions depend: its operation's, or for a new operation
//! its key's record and its subject.

use std::time::Duration;

use super::{
    MySql, errors, expiry, fail_unless, fetch_if_fit,
    operations::with_id,
    script::{Ending, Script},
    unfit, with_prefix,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{
        StoreError,
        operations::{Begin, Changed, Expects, KeyRecord, OperationId, Save, State},
        sql::{
            checkout::Checkout,
            dialect::id_bytes,
            driver::{Session, Statement},
            operations::{
                change::Change,
                rows::{self, Schedule},
            },
        },
    },
};

/// A round is lost only if a rival wrote between the read and the script. The next read then nearly
/// always gives the answer.
const ROUNDS: usize = 3;

/// What the read finds. Each statement below gives it as a number.
enum Verdict {
    /// 0
    Write,
    /// 1
    EarlierSend,
    /// 2 for a conflict, and 3 for a subject that is taken.
    Refuse(Changed),
}

macro_rules! verdict {
    ($bytes:literal, $number:literal, $rest:literal) => {
        concat!(
            "SELECT CAST(",
            $bytes,
            " AS BINARY) AS bytes, CAST(COALESCE(",
            unfit!(),
            ", ",
            $number,
            ") AS SIGNED) AS number ",
            $rest
        )
    };
}

const CHECK_BEGIN: &str = verdict!(
    "NULL",
    "(SELECT IF(operation.number = ? AND version = ?, 1, 2) FROM idempotency_operations AS operation
      WHERE key_id = CAST(? AS BINARY) AND operation.number >= ? ORDER BY operation.number LIMIT 1),
     IF(COALESCE((SELECT LEFT(record, ?) <=> CAST(? AS BINARY) FROM idempotency_records
                  WHERE id = CAST(? AS BINARY) AND expires_at > UTC_TIMESTAMP(6)), ?), NULL, 2),
     (SELECT 3 FROM idempotency_operations WHERE subject = CAST(? AS BINARY) AND holds_subject),
     0",
    ""
);

/// It counts any checkpoint at the position as an earlier send, and gives its bytes.
const CHECK_APPEND: &str = verdict!(
    "checkpoint.body",
    "IF(version = ?, position IS NOT NULL, 2)",
    "FROM (SELECT 1) AS one
     LEFT JOIN idempotency_operations AS operation
       ON operation.key_id = CAST(? AS BINARY) AND operation.number = ?
     LEFT JOIN idempotency_checkpoints AS checkpoint
       ON checkpoint.key_id = operation.key_id AND checkpoint.number = operation.number
      AND position = ?"
);

const CHECK_SAVE: &str = verdict!(
    "NULL",
    "IF(version = ?, 1, NULL),
     IF(version = ? AND NOT (? AND has_lease AND due_at > UTC_TIMESTAMP(3)) AND NOT EXISTS (
         SELECT 1 FROM idempotency_checkpoints AS checkpoint
         WHERE checkpoint.key_id = CAST(? AS BINARY) AND checkpoint.number = ?
           AND position >= ? AND position < ?
     ), 0, 2)",
    "FROM (SELECT 1) AS one LEFT JOIN idempotency_operations AS operation
       ON operation.key_id = CAST(? AS BINARY) AND operation.number = ?"
);

/// On MySQL this also fails if the row is locked. MariaDB skips the comment, and needs no such test.
const CHECK_RENEWAL: &str = verdict!(
    "NULL",
    "IF(version = ? AND queue IS NOT NULL, 0, 2)",
    "FROM (SELECT 1) AS one LEFT JOIN idempotency_operations AS operation
       ON key_id = CAST(? AS BINARY) AND operation.number = ? /*!80000 FOR UPDATE NOWAIT */"
);

const RENEW: &str = "
    UPDATE idempotency_operations FORCE INDEX (PRIMARY)
    SET due_at = UTC_TIMESTAMP(3) + INTERVAL ? * 1000 MICROSECOND, has_lease = TRUE
    WHERE version = ? AND queue IS NOT NULL AND key_id = CAST(? AS BINARY) AND number = ?";

pub(super) async fn make(
    sql: &MySql,
    connection: &mut Checkout<impl Session>,
    change: &Change,
) -> Result<Changed, StoreError> {
    for _ in 0..ROUNDS {
        let is_done = match (check(connection, change).await?, change) {
            (Verdict::Refuse(answer), _) => return Ok(answer),
            (_, Change::Renew { id, version, lease }) => {
                renew(connection, *id, *version, *lease).await?
            }
            (Verdict::Write, _) => {
                write(sql, change).run(sql, connection).await? == Ending::Committed
            }
            (Verdict::EarlierSend, _) => {
                confirm(change).run(sql, connection).await? == Ending::Committed
            }
        };
        if is_done {
            return Ok(Changed::Done);
        }
    }
    Err(errors::lost_race())
}

async fn check(
    connection: &mut Checkout<impl Session>,
    change: &Change,
) -> Result<Verdict, StoreError> {
    let with_version = |sql, version: u64| Statement::new(sql).integer(version as i64);
    let statement = match change {
        Change::Begin(Begin { id, replaces, subject, state, .. }) => {
            let check = Statement::new(CHECK_BEGIN).integer(id.number.into());
            let check = with_id(check.integer(state.version as i64), *id);
            let check = with_prefix(check, replaces.clone()).bytes(id_bytes(id.key));
            check.integer(replaces.is_none().into()).bytes(subject.map(id_bytes))
        }
        Change::Append { version, checkpoint } => {
            let check = with_id(with_version(CHECK_APPEND, *version), checkpoint.id);
            check.integer(checkpoint.position.into())
        }
        Change::Renew { id, version, .. } => with_id(with_version(CHECK_RENEWAL, *version), *id),
        Change::Save(save) | Change::Finish(save, _) => {
            let Save { id, expects, state, checkpoints } = save;
            let check = with_version(CHECK_SAVE, state.version).integer(expects.version() as i64);
            let check = with_id(check.integer(matches!(expects, Expects::Unleased(_)).into()), *id);
            let first = i64::from(checkpoints.first);
            with_id(check.integer(first).integer(first + checkpoints.bodies.len() as i64), *id)
        }
    };
    let row = fetch_if_fit(connection, statement).await?.pop();
    let (bytes, number) = row.map_or((None, None), |row| (row.bytes, row.number));
    let is_other_checkpoint = matches!(
        change,
        Change::Append { checkpoint, .. } if bytes.as_deref() != Some(&checkpoint.body)
    );
    Ok(match number {
        Some(0) => Verdict::Write,
        Some(1) if !is_other_checkpoint => Verdict::EarlierSend,
        Some(3) => Verdict::Refuse(Changed::SubjectTaken),
        _ => Verdict::Refuse(Changed::Conflict),
    })
}

async fn renew(
    connection: &mut Checkout<impl Session>,
    id: OperationId,
    version: u64,
    lease: Duration,
) -> Result<bool, StoreError> {
    let renew = Statement::new(RENEW).integer(rows::delay(lease)).integer(version as i64);
    Ok(connection.execute(with_id(renew, id)).await? > 0)
}

/// A commit is visible a moment before it is on the disk and on the replicas. A later commit of the
/// same row waits for both.
fn confirm(change: &Change) -> Script {
    let (mut script, id) = (Script::default(), change.id());
    lock_operation(&mut script, id, "TRUE");
    touch(&mut script, id);
    script
}

fn write(sql: &MySql, change: &Change) -> Script {
    let (mut script, id) = (Script::default(), change.id());
    match change {
        Change::Begin(begin) => insert_operation(&mut script, sql, begin),
        Change::Append { version, .. } => {
            lock_operation(&mut script, id, &format!("version={}", *version as i64));
            if sql.is_galera() {
                touch(&mut script, id);
            }
        }
        Change::Save(save) | Change::Finish(save, _) => update_operation(&mut script, save),
        Change::Renew { .. } => {}
    }
    let id_values = format!("X'{}',{}", id.key, id.number);
    let tags = change.state().and_then(|state| state.tags.as_deref()).unwrap_or_default();
    let tags = tags.iter().map(|tag| format!("({id_values},{},@idem_began_at)", *tag as i64));
    insert_all(&mut script, "idempotency_tags(key_id,number,tag,began_at)", tags.collect());
    let checkpoints = change.checkpoints();
    let checkpoints = checkpoints
        .map(|(at, body)| format!("({id_values},{at},{})", script.bytes(body)))
        .collect();
    insert_all(&mut script, "idempotency_checkpoints(key_id,number,position,body)", checkpoints);
    if let Change::Finish(_, record) = change {
        replace_record(&mut script, id.key, record, Replaces::Anything);
        delete(&mut script, "idempotency_checkpoints", &format!("{} AND LENGTH(body)>0", is(id)));
    }
    script
}

fn is(id: OperationId) -> String {
    format!("key_id=X'{}' AND number={}", id.key, id.number)
}

/// Also leaves the operation's beginning in `@idem_began_at`.
fn lock_operation(script: &mut Script, id: OperationId, condition: &str) {
    script.push(format_args!(
        "SELECT {},MAX(began_at) INTO @idem_rows,@idem_began_at \
         FROM idempotency_operations FORCE INDEX (PRIMARY) WHERE {} FOR UPDATE NOWAIT",
        fail_unless(&format!("MAX({condition})")),
        is(id)
    ));
}

/// Writes the operation's row, and leaves it as it was. A server skips an update that changes nothing.
fn touch(script: &mut Script, id: OperationId) {
    for _ in 0..2 {
        script.push(format_args!(
            "UPDATE idempotency_operations SET has_lease=NOT has_lease WHERE {}",
            is(id)
        ));
    }
}

fn insert_operation(script: &mut Script, sql: &MySql, begin: &Begin) {
    let Begin { id, replaces, record, age, subject, state, .. } = begin;
    let replaces = replaces.as_deref().map_or(Replaces::Nothing, Replaces::Prefix);
    // The lock on the record keeps out every other operation that would begin under the key.
    replace_record(script, id.key, record, replaces);
    let later = format!("key_id=X'{}' AND number>={}", id.key, id.number);
    script.require("COUNT(*)=0", &format!("idempotency_operations WHERE {later}"));
    script.push(format_args!("SET @idem_began_at={}", expiry(format!("-{}", age.as_millis()))));
    let insert = format!(
        "INSERT INTO idempotency_operations \
         SET key_id=X'{}',number={},began_at=@idem_began_at,holds_subject={},{}",
        id.key,
        id.number,
        state.holds_subject,
        assignments(script, state)
    );
    let Some(subject) = subject else { return script.push(insert) };
    let by_subject = "idempotency_operations FORCE INDEX (idempotency_operations_subject)";
    let has_it = format!("subject=X'{subject}'");
    let holder = format!("{by_subject} WHERE {has_it} FOR UPDATE NOWAIT");
    script.require("MAX(holds_subject) IS NOT TRUE", &holder);
    let take = format!(
        "UPDATE {by_subject} SET subject=NULL WHERE {has_it} AND NOT holds_subject;{insert},{has_it}"
    );
    // Where a unique index has had a value before, an insert locks the gaps around it at every level.
    // Two such inserts of neighbouring subjects could deadlock. Galera has no named locks.
    match sql.is_galera() {
        true => script.push(take),
        false => script.one_at_a_time(take),
    }
}

fn update_operation(script: &mut Script, save: &Save) {
    let mut condition = format!("version={}", save.expects.version() as i64);
    if let Expects::Unleased(_) = save.expects {
        condition += " AND NOT(has_lease AND due_at>UTC_TIMESTAMP(3))";
    }
    lock_operation(script, save.id, &condition);
    let (assignments, is_it) = (assignments(script, &save.state), is(save.id));
    let holds = save.state.holds_subject;
    script.push(format_args!(
        "UPDATE idempotency_operations SET holds_subject=holds_subject AND {holds},{assignments} \
         WHERE {is_it}"
    ));
    if save.state.tags.is_some() {
        delete(script, "idempotency_tags", &is_it);
    }
}

fn assignments(script: &mut Script, state: &State) -> String {
    let or_null = |value: Option<String>| value.unwrap_or_else(|| "NULL".into());
    let (words, schedule) = (&state.description, Schedule::from(state.next));
    format!(
        "namespace={},route={},stage={},ending={},due_at={},queue={},has_lease={},list={},\
         version={},body={}",
        script.text(&words.namespace),
        script.text(&words.route),
        script.text(words.stage),
        or_null(words.ending.map(|ending| script.text(ending))),
        or_null(schedule.due_in.map(expiry)),
        or_null(schedule.queue.map(|queue| queue.to_string())),
        schedule.has_lease,
        or_null(state.list.map(|list| (list as i64).to_string())),
        state.version as i64,
        script.bytes(&state.body),
    )
}

/// Which live record a key's new one may replace.
enum Replaces<'a> {
    Nothing,
    /// There must be one, which starts with these bytes.
    Prefix(&'a [u8]),
    Anything,
}

fn replace_record(script: &mut Script, key: RecordId, new: &KeyRecord, replaces: Replaces<'_>) {
    let is_live = "expires_at>UTC_TIMESTAMP(6)";
    let (requirement, may_replace) = match replaces {
        // An absent row has no lock, so a rival may still insert one.
        Replaces::Nothing => (format!("MAX({is_live}) IS NOT TRUE"), format!("NOT {is_live}")),
        Replaces::Prefix(prefix) => {
            let has_prefix = format!("LEFT(record,{})={}", prefix.len(), script.bytes(prefix));
            (format!("MAX({is_live} AND {has_prefix})"), "TRUE".into())
        }
        Replaces::Anything => ("COUNT(expires_at+0)<2".into(), "TRUE".into()),
    };
    let row = format!("idempotency_records FORCE INDEX (PRIMARY) WHERE id=X'{key}'");
    script.require(&requirement, &format!("{row} FOR UPDATE NOWAIT"));
    let (record, expiry) = (script.bytes(&new.record), expiry(millis(new.lifetime)));
    script.push(format_args!(
        "INSERT INTO idempotency_records(id,record,expires_at) VALUES(X'{key}',{record},{expiry}) \
         ON DUPLICATE KEY UPDATE record=IF({},{record},record),expires_at={expiry}",
        fail_unless(&may_replace)
    ));
}

fn insert_all(script: &mut Script, table: &str, rows: Vec<String>) {
    if !rows.is_empty() {
        script.push(format_args!("INSERT INTO {table} VALUES{}", rows.join(",")));
    }
}

/// Without the hint, a server may scan a small table, and meet the locks of other operations.
fn delete(script: &mut Script, table: &str, condition: &str) {
    script
        .push(format_args!("DELETE {table} FROM {table} FORCE INDEX (PRIMARY) WHERE {condition}"));
}
