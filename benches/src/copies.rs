//! Fills a store with copies of a real operation, which is far quicker than to run each one.
//!
//! A copy has a key, a subject and tags of its own, and began a day before its original. The engine
//! takes it for real. Copies of one that waits fall due evenly over six hours, which is the pause
//! between the checks of a wait of that age.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use idem_runtime::{
    Store,
    store::{
        RecordId, Source,
        operations::{Begin, Changed, Next, Which},
    },
};

const AGE: Duration = Duration::from_hours(24);
const DUE_WITHIN: Duration = Duration::from_hours(6);

/// Copy number `n` has this many times `n` as the first four bytes of its key and of its subject.
fn key_step(copies: u32) -> u32 {
    u32::MAX / copies
}

/// Through the store's own `begin`. `original` has the state to copy.
pub async fn one_by_one(store: &impl Store, mut original: Begin, copies: u32) {
    let operations = store.operations().unwrap();
    let loaded = operations.load(Which::Id(original.id), Source::Primary).await.unwrap().unwrap();
    original.checkpoints.bodies = loaded.checkpoints.iter().map(|it| it[..].into()).collect();
    (original.replaces, original.age) = (None, AGE);
    let copy = async |n: u32| {
        let own = |id: RecordId| {
            let mut bytes = *id.as_bytes();
            bytes[..4].copy_from_slice(&(n * key_step(copies)).to_be_bytes());
            RecordId::from_bytes(bytes)
        };
        let mut copy = original.clone();
        (copy.id.key, copy.subject) = (own(copy.id.key), copy.subject.map(own));
        copy.state.tags.iter_mut().flatten().for_each(|tag| *tag ^= u64::from(n + 1) << 32);
        if let Next::Due { after, .. } = &mut copy.state.next {
            *after = DUE_WITHIN * n / copies;
        }
        assert_eq!(operations.begin(copy).await.unwrap(), Changed::Done);
    };
    stream::iter(0..copies).for_each_concurrent(256, copy).await;
}

#[derive(Clone, Copy)]
pub enum Sql {
    Postgres,
    MariaDb,
    Sqlite,
}

impl Sql {
    /// A script that makes the copies on the server. It inserts them in the order of every index.
    pub fn script(self, original: RecordId, copies: u32) -> String {
        let (series, original) = (self.series(copies), self.literal(original));
        let own = |column| self.own(column, key_step(copies));
        let (id, key, subject) = (own("id"), own("key_id"), own("subject"));
        let began_at = self.plus_millis("began_at", &format!("n / 100 - {}", AGE.as_millis()));
        let due_at = self
            .plus_millis("due_at", &format!("n * {}", DUE_WITHIN.as_millis() / u128::from(copies)));
        let tag_step = i64::MAX / i64::from(copies);
        let same =
            "number, namespace, route, stage, queue, has_lease, list, holds_subject, version, body";
        format!(
            "INSERT INTO idempotency_records (id, expires_at, record)
             SELECT {id}, expires_at, record FROM idempotency_records, {series} WHERE id = {original};
             INSERT INTO idempotency_operations (key_id, subject, began_at, due_at, {same})
             SELECT {key}, CASE WHEN subject IS NOT NULL THEN {subject} END, {began_at}, {due_at}, {same}
             FROM idempotency_operations, {series} WHERE key_id = {original};
             INSERT INTO idempotency_checkpoints (key_id, number, position, body)
             SELECT {key}, number, position, body FROM idempotency_checkpoints, {series}
             WHERE key_id = {original} ORDER BY n, position;
             INSERT INTO idempotency_tags (key_id, number, tag, began_at)
             SELECT {key}, number, n * {tag_step} + tag % {tag_step}, {began_at}
             FROM idempotency_tags, {series} WHERE key_id = {original} ORDER BY n"
        )
    }

    /// A table whose column `n` counts from zero.
    fn series(self, rows: u32) -> String {
        let last = rows - 1;
        match self {
            Self::Postgres => format!("generate_series(0, {last}::bigint) AS n"),
            Self::MariaDb => {
                format!("(SELECT CAST(seq AS SIGNED) AS n FROM seq_0_to_{last}) AS series")
            }
            Self::Sqlite => format!(
                "(WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < {last})
                  SELECT n FROM s)"
            ),
        }
    }

    fn literal(self, id: RecordId) -> String {
        match self {
            Self::Postgres => format!("'{id}'"),
            Self::MariaDb | Self::Sqlite => format!("X'{id}'"),
        }
    }

    fn own(self, column: &str, step: u32) -> String {
        match self {
            Self::Postgres => {
                format!("(lpad(to_hex(n * {step}), 8, '0') || substr({column}::text, 9))::uuid")
            }
            Self::MariaDb => {
                format!("CONCAT(UNHEX(LPAD(HEX(n * {step}), 8, '0')), SUBSTR({column}, 5))")
            }
            Self::Sqlite => {
                format!("unhex(printf('%08x', n * {step}) || hex(substr({column}, 5)))")
            }
        }
    }

    fn plus_millis(self, column: &str, millis: &str) -> String {
        match self {
            Self::Postgres => format!("{column} + ({millis}) * interval '1 ms'"),
            Self::MariaDb => format!("{column} + INTERVAL ({millis}) * 1000 MICROSECOND"),
            Self::Sqlite => format!("{column} + {millis}"),
        }
    }
}
