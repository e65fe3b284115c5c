//! Changes of operations, as one call of the function `idempotency_change` in `schema.sql`.
//!
//! It takes a function because each statement in one sees what was committed before it. A single
//! statement would see only what was committed before it took its locks.

use bytes::Bytes;
use serde::Serialize;

use crate::{
    record::millis,
    store::{
        StoreError,
        operations::{Changed, Expects, State},
        sql::{
            batch::Batches,
            checkout::Checkout,
            driver::{Session, Statement},
            operations::{
                change::Change,
                rows::{Schedule, delay},
            },
            postgres::Postgres,
        },
    },
};

/// Only descriptions can have other than ASCII, and no conversion of those should fail a payment.
const CHANGE: &str = "
    SELECT NULL::bytea AS bytes, outcome AS number
    FROM idempotency_change(convert_from($1, getdatabaseencoding())::json, $2) AS outcome";

impl Batches<Change> for Postgres {
    async fn write_batch(
        connection: &mut Checkout<impl Session>,
        changes: &[Change],
    ) -> Result<Vec<Option<Changed>>, StoreError> {
        let rows = connection.fetch(statement(changes)?).await?;
        let outcomes = rows.into_iter().map(|row| match row.number? {
            0 => Some(Changed::Done),
            2 => Some(Changed::SubjectTaken),
            _ => Some(Changed::Conflict),
        });
        Ok(outcomes.collect())
    }
}

fn statement(changes: &[Change]) -> Result<Statement, StoreError> {
    let mut bytes = Buffer::default();
    let fields: Vec<_> = changes.iter().map(|change| Fields::of(change, &mut bytes)).collect();
    let json = serde_json::to_vec(&fields).map_err(|error| StoreError::Rejected(error.into()))?;
    Ok(Statement::new(CHANGE).bytes(Bytes::from(json)).bytes(Bytes::from(bytes.0)))
}

/// The bytes of all changes in a row. They stay out of the JSON, which the server must parse.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Buffer {
    /// Returns where `part` starts, counted from one, and its size.
    fn push(&mut self, part: &[u8]) -> (usize, usize) {
        let at = self.0.len() + 1;
        self.0.extend_from_slice(part);
        (at, part.len())
    }
}

/// One change, under the names that the function reads. What is left out is `NULL`.
#[derive(Serialize)]
struct Fields {
    key_id: String,
    number: u32,
    #[serde(flatten)]
    verb: Verb,
    #[serde(flatten)]
    state: Option<StateFields>,
    #[serde(flatten)]
    checkpoints: Option<CheckpointFields>,
    #[serde(flatten)]
    record: Option<RecordFields>,
}

#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "lowercase")]
enum Verb {
    Begin {
        subject: Option<String>,
        age: i64,
        replaces_at: Option<usize>,
        replaces_size: Option<usize>,
    },
    Append {
        expects: i64,
        position: u32,
        body_at: usize,
        body_size: usize,
    },
    Renew {
        expects: i64,
        due_in: i64,
    },
    Save {
        expects: i64,
        expects_no_lease: bool,
    },
    Finish {
        expects: i64,
        expects_no_lease: bool,
    },
}

#[derive(Serialize)]
struct StateFields {
    version: i64,
    body_at: usize,
    body_size: usize,
    queue: Option<i64>,
    due_in: Option<i64>,
    has_lease: bool,
    list: Option<i64>,
    tags: Option<Vec<i64>>,
    holds_subject: bool,
    namespace: String,
    route: String,
    stage: &'static str,
    ending: Option<&'static str>,
}

#[derive(Serialize)]
struct CheckpointFields {
    position: u32,
    checkpoints_at: Vec<usize>,
    checkpoint_sizes: Vec<usize>,
}

#[derive(Serialize)]
struct RecordFields {
    record_at: usize,
    record_size: usize,
    lifetime: i64,
}

impl Fields {
    fn of(change: &Change, bytes: &mut Buffer) -> Self {
        let state = change.state().map(|state| StateFields::of(state, bytes));
        // An append has no state, and its one checkpoint is its body.
        let first = change.checkpoints().next().filter(|_| state.is_some());
        let checkpoints = first.map(|(position, _)| {
            let (checkpoints_at, checkpoint_sizes) =
                change.checkpoints().map(|(_, body)| bytes.push(body)).unzip();
            CheckpointFields { position, checkpoints_at, checkpoint_sizes }
        });
        let record = change.record().map(|it| {
            let (record_at, record_size) = bytes.push(&it.record);
            RecordFields { record_at, record_size, lifetime: millis(it.lifetime) }
        });
        let (id, verb) = (change.id(), Verb::of(change, bytes));
        Self { key_id: id.key.to_string(), number: id.number, verb, state, checkpoints, record }
    }
}

impl Verb {
    fn of(change: &Change, bytes: &mut Buffer) -> Self {
        match change {
            Change::Begin(begin) => {
                let (replaces_at, replaces_size) =
                    begin.replaces.as_ref().map(|prefix| bytes.push(prefix)).unzip();
                let subject = begin.subject.map(|subject| subject.to_string());
                Self::Begin { subject, age: delay(begin.age), replaces_at, replaces_size }
            }
            Change::Append { version, checkpoint } => {
                let (body_at, body_size) = bytes.push(&checkpoint.body);
                let (expects, position) = (*version as i64, checkpoint.position);
                Self::Append { expects, position, body_at, body_size }
            }
            Change::Renew { version, lease, .. } => {
                Self::Renew { expects: *version as i64, due_in: delay(*lease) }
            }
            Change::Save(save) | Change::Finish(save, _) => {
                let expects = save.expects.version() as i64;
                let expects_no_lease = matches!(save.expects, Expects::Unleased(_));
                match change {
                    Change::Save(_) => Self::Save { expects, expects_no_lease },
                    _ => Self::Finish { expects, expects_no_lease },
                }
            }
        }
    }
}

impl StateFields {
    fn of(state: &State, bytes: &mut Buffer) -> Self {
        let (body_at, body_size) = bytes.push(&state.body);
        let Schedule { queue, due_in, has_lease } = state.next.into();
        // PostgreSQL's text cannot hold a zero byte.
        let text = |text: &str| text.replace('\0', " ");
        Self {
            version: state.version as i64,
            body_at,
            body_size,
            queue,
            due_in,
            has_lease,
            list: state.list.map(|list| list as i64),
            tags: state.tags.as_ref().map(|tags| tags.iter().map(|tag| *tag as i64).collect()),
            holds_subject: state.holds_subject,
            namespace: text(&state.description.namespace),
            route: text(&state.description.route),
            stage: state.description.stage,
            ending: state.description.ending,
        }
    }
}
