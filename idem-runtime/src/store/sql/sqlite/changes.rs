//! The writes of an operation. Each runs in a transaction that holds the write lock, so it first reads
//! whether its conditions hold, and then writes without any.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    LOCK, Sqlite,
    operations::{about, optional},
    sidecar::now,
};
use crate::store::{
    StoreError,
    operations::{Begin, Changed, Checkpoint, Expects, OperationId, Save, State},
    sql::{
        checkout::Checkout,
        dialect::{Put, Sql, id_bytes},
        driver::{Session, Statement},
        operations::{
            change::Change,
            rows::{self, Schedule},
        },
    },
};

// In each statement, `?1` and `?2` are the operation's id.
const VERSION: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, version AS number FROM main.idempotency_operations
    WHERE key_id = ?1 AND number = ?2";

const IS_NUMBER_USED: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.idempotency_operations
    WHERE key_id = ?1 AND number >= ?2";

const IS_LEASED: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.idempotency_operations
    WHERE key_id = ?1 AND number = ?2 AND has_lease AND due_at > ?3";

const IS_RENEWABLE: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.idempotency_operations
    WHERE key_id = ?1 AND number = ?2 AND version = ?3 AND queue IS NOT NULL";

const FIRST_CHECKPOINT_BETWEEN: &str = "
    SELECT body AS bytes, position AS number FROM main.idempotency_checkpoints
    WHERE key_id = ?1 AND number = ?2 AND position BETWEEN ?3 AND ?4 LIMIT 1";

const INSERT: &str = "
    INSERT INTO main.idempotency_operations (
        key_id, number, namespace, route, stage, ending, due_at, queue, has_lease, list,
        holds_subject, version, body, began_at, subject
    ) VALUES (
        ?1, ?2, CAST(?3 AS TEXT), CAST(?4 AS TEXT), CAST(?5 AS TEXT), CAST(?6 AS TEXT), ?7, ?8, ?9, ?10,
        ?11, ?12, ?13, ?14, ?15
    )";

const UPDATE: &str = "
    UPDATE main.idempotency_operations
    SET namespace = CAST(?3 AS TEXT), route = CAST(?4 AS TEXT), stage = CAST(?5 AS TEXT),
        ending = CAST(?6 AS TEXT), due_at = ?7, queue = ?8, has_lease = ?9, list = ?10,
        holds_subject = holds_subject AND ?11, version = ?12, body = ?13
    WHERE key_id = ?1 AND number = ?2";

const RENEW: &str = "
    UPDATE main.idempotency_operations SET due_at = ?3, has_lease = 1
    WHERE key_id = ?1 AND number = ?2";

const INSERT_CHECKPOINT: &str = "
    INSERT INTO main.idempotency_checkpoints (key_id, number, position, body) VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (key_id, number, position) DO NOTHING";

const DELETE_VALUES: &str = "
    DELETE FROM main.idempotency_checkpoints WHERE key_id = ?1 AND number = ?2 AND length(body) > 0";

const DELETE_TAGS: &str = "DELETE FROM main.idempotency_tags WHERE key_id = ?1 AND number = ?2";

const INSERT_TAG: &str = "
    INSERT INTO main.idempotency_tags (key_id, number, tag, began_at)
    SELECT key_id, number, ?3, began_at FROM main.idempotency_operations
    WHERE key_id = ?1 AND number = ?2";

// In these, `?1` is a subject.
const IS_SUBJECT_HELD: &str = "
    SELECT CAST(NULL AS BLOB) AS bytes, count(*) AS number FROM main.idempotency_operations
    WHERE subject = ?1 AND holds_subject";

const FREE_SUBJECT: &str =
    "UPDATE main.idempotency_operations SET subject = NULL WHERE subject = ?1";

const CONFLICT: Option<Changed> = Some(Changed::Conflict);
const EARLIER_SEND: Option<Changed> = Some(Changed::Done);

pub(super) async fn make(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    change: &Change,
) -> Result<Changed, StoreError> {
    let answer = match change {
        Change::Begin(begin) => check_begin(sql, connection, begin).await?,
        Change::Append { version, checkpoint } => {
            check_append(connection, *version, checkpoint).await?
        }
        Change::Renew { id, version, .. } => check_renewal(connection, *id, *version).await?,
        Change::Save(save) | Change::Finish(save, _) => check_save(sql, connection, save).await?,
    };
    match answer {
        // A read-only file gives no answer.
        Some(answer) => connection.execute(Statement::new(LOCK)).await.map(|_| answer),
        None => write(sql, connection, change).await.map(|()| Changed::Done),
    }
}

/// Like each check here, this gives the answer if there is nothing to write.
async fn check_begin(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    begin: &Begin,
) -> Result<Option<Changed>, StoreError> {
    if connection.fetch_number(about(IS_NUMBER_USED, begin.id)).await? > 0 {
        let is_own = version(connection, begin.id).await? == Some(begin.state.version);
        return Ok(if is_own { EARLIER_SEND } else { CONFLICT });
    }
    let is_expected = match (sql.live(connection, begin.id.key).await?, &begin.replaces) {
        (Some(live), Some(prefix)) => live.entry.record.starts_with(prefix),
        (live, prefix) => live.is_none() && prefix.is_none(),
    };
    if !is_expected {
        return Ok(CONFLICT);
    }
    let Some(subject) = begin.subject else { return Ok(None) };
    let is_held = Statement::new(IS_SUBJECT_HELD).bytes(id_bytes(subject));
    Ok((connection.fetch_number(is_held).await? > 0).then_some(Changed::SubjectTaken))
}

async fn check_append(
    connection: &mut Checkout<impl Session>,
    expected: u64,
    checkpoint: &Checkpoint,
) -> Result<Option<Changed>, StoreError> {
    if version(connection, checkpoint.id).await? != Some(expected) {
        return Ok(CONFLICT);
    }
    Ok(match first_checkpoint_in(connection, checkpoint.id, checkpoint.position, 1).await? {
        Some(body) if *body == *checkpoint.body => EARLIER_SEND,
        Some(_) => CONFLICT,
        None => None,
    })
}

pub(super) async fn check_renewal(
    connection: &mut Checkout<impl Session>,
    id: OperationId,
    version: u64,
) -> Result<Option<Changed>, StoreError> {
    let is_renewable = about(IS_RENEWABLE, id).integer(version as i64);
    Ok(if connection.fetch_number(is_renewable).await? > 0 { None } else { CONFLICT })
}

async fn check_save(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    save: &Save,
) -> Result<Option<Changed>, StoreError> {
    match version(connection, save.id).await? {
        Some(version) if version == save.state.version => return Ok(EARLIER_SEND),
        Some(version) if version == save.expects.version() => {}
        _ => return Ok(CONFLICT),
    }
    if let Expects::Unleased(version) = save.expects {
        let extensions = sql.sidecar(connection).await?.extensions();
        let is_leased = about(IS_LEASED, save.id).integer(extensions.now);
        if extensions.until(save.id, version).is_some()
            || connection.fetch_number(is_leased).await? > 0
        {
            return Ok(CONFLICT);
        }
    }
    let (first, count) = (save.checkpoints.first, save.checkpoints.bodies.len());
    let is_taken =
        count > 0 && first_checkpoint_in(connection, save.id, first, count).await?.is_some();
    Ok(if is_taken { CONFLICT } else { None })
}

pub(super) async fn version(
    connection: &mut Checkout<impl Session>,
    id: OperationId,
) -> Result<Option<u64>, StoreError> {
    let row = connection.fetch_first(about(VERSION, id)).await?;
    Ok(row.and_then(|row| row.number).map(|version| version as u64))
}

/// Looks at `count` positions from `first`.
async fn first_checkpoint_in(
    connection: &mut Checkout<impl Session>,
    id: OperationId,
    first: u32,
    count: usize,
) -> Result<Option<Vec<u8>>, StoreError> {
    let (first, last) = (i64::from(first), i64::from(first) + count as i64 - 1);
    let look = about(FIRST_CHECKPOINT_BETWEEN, id).integer(first).integer(last);
    Ok(connection.fetch_first(look).await?.map(|row| row.bytes.unwrap_or_default()))
}

async fn write(
    sql: &Sqlite,
    connection: &mut Checkout<impl Session>,
    change: &Change,
) -> Result<(), StoreError> {
    let id = change.id();
    let mut statements = Vec::new();
    match change {
        Change::Begin(Begin { age, subject, state, .. }) => {
            let subject = subject.map(id_bytes);
            statements.extend(subject.clone().map(|it| Statement::new(FREE_SUBJECT).bytes(it)));
            let began_at = now() - age.as_millis() as i64;
            statements.push(with_state(INSERT, id, state).integer(began_at).bytes(subject));
        }
        Change::Save(Save { state, .. }) | Change::Finish(Save { state, .. }, _) => {
            statements.push(with_state(UPDATE, id, state));
            statements.extend(state.tags.is_some().then(|| about(DELETE_TAGS, id)));
        }
        Change::Renew { lease, .. } => statements.push(about(RENEW, id).integer(after(*lease))),
        Change::Append { .. } => {}
    }
    let tags = change.state().and_then(|state| state.tags.as_deref()).unwrap_or_default();
    statements.extend(tags.iter().map(|tag| about(INSERT_TAG, id).integer(*tag as i64)));
    statements.extend(change.checkpoints().map(|(at, body)| insert_checkpoint(id, at, body)));
    if let Change::Finish(..) = change {
        statements.push(about(DELETE_VALUES, id));
    }
    for statement in statements {
        connection.execute(statement).await?;
    }
    if let Some(key) = change.record() {
        // Every record starts with the empty prefix, so nothing is in the way.
        let put = Put::outcome(id.key, key.record.clone(), key.lifetime, Some(Bytes::new()));
        sql.write(connection, put).await?;
    }
    Ok(())
}

/// The statement affects no row if the position is taken.
pub(super) fn insert_checkpoint(id: OperationId, position: u32, body: &Arc<[u8]>) -> Statement {
    about(INSERT_CHECKPOINT, id).integer(position.into()).bytes(Bytes::from_owner(body.clone()))
}

pub(super) fn after(delay: Duration) -> i64 {
    now().saturating_add(rows::delay(delay))
}

fn with_state(sql: &'static str, id: OperationId, state: &State) -> Statement {
    let (words, schedule) = (&state.description, Schedule::from(state.next));
    let words = [Some(&*words.namespace), Some(&*words.route), Some(words.stage), words.ending];
    let words = words.map(|word| word.map(|word| Bytes::copy_from_slice(word.as_bytes())));
    let statement = words.into_iter().fold(about(sql, id), Statement::bytes);
    let numbers = [
        schedule.due_in.map(|delay| now().saturating_add(delay)),
        schedule.queue,
        Some(schedule.has_lease.into()),
        state.list.map(|list| list as i64),
        Some(state.holds_subject.into()),
        Some(state.version as i64),
    ];
    numbers.into_iter().fold(statement, optional).bytes(Bytes::from_owner(state.body.clone()))
}
