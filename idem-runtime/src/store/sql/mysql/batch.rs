//! A batch in three round trips: a read that answers the writes with a record in their way, the bytes
//! of the others, and a script that commits all of those or none.
//!
//! The script holds no lock from one round trip to the next, so a dead link leaves no row locked. It
//! has only ids and numbers in its text, which a server may log.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use bytes::Bytes;

use super::{
    MySql, errors::OUT_OF_RANGE, expiry, fail_unless, fetch_if_fit, transaction::COMMIT, unfit,
};
use crate::{
    identity::RecordId,
    record::millis,
    store::{
        Entry, StoreError, Write,
        sql::{
            batch::Batches,
            checkout::Checkout,
            dialect::{Put, id_bytes},
            driver::{Session, Statement},
        },
    },
};

pub(super) const MAX_WRITES: usize = 32;

/// Gives each id and its record, with [`LIVE`] or zero as the number. One more row says whether the
/// session is unfit to write.
static READ_ALL: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT CONCAT(id, record) AS bytes, CAST(expires_at > UTC_TIMESTAMP(6) AS SIGNED) AS number
         FROM idempotency_records FORCE INDEX (PRIMARY) WHERE id IN ({})
         UNION ALL SELECT NULL, {}",
        ["CAST(? AS BINARY)"; MAX_WRITES].join(","),
        unfit!()
    )
});
const LIVE: i64 = 1;

const STAGE: &str = "SET @idem_batch = CAST(? AS BINARY)";

impl Batches<Put> for MySql {
    fn allows_batches(&self) -> bool {
        !self.is_galera()
    }

    async fn write_batch(
        connection: &mut Checkout<impl Session>,
        puts: &[Put],
    ) -> Result<Vec<Option<Write>>, StoreError> {
        let mut rows = read_all(connection, puts).await?;
        let (mut answers, mut script) = (vec![None; puts.len()], Script::default());
        let mut in_script = Vec::new();
        for (at, put) in puts.iter().enumerate() {
            let row = rows.remove(&put.id);
            answers[at] = put.refusal(row.clone().flatten());
            match (&answers[at], row) {
                (None, None) => script.insert(put),
                (None, Some(Some(_))) => script.replace(put),
                // An expired row that no sweep has reached is rare, so its write goes alone.
                (Some(_), _) | (None, Some(None)) => continue,
            }
            in_script.push(at);
        }
        if !in_script.is_empty() && script.commit(connection).await? {
            in_script.into_iter().for_each(|at| answers[at] = Some(Write::Done));
        }
        Ok(answers)
    }
}

/// The ids that have a row, each with its record unless that has expired.
async fn read_all(
    connection: &mut Checkout<impl Session>,
    puts: &[Put],
) -> Result<HashMap<RecordId, Option<Entry>>, StoreError> {
    let ids: Vec<_> = puts.iter().map(|put| id_bytes(put.id)).collect();
    let padded = (0..MAX_WRITES).map(|at| ids.get(at).cloned());
    let rows = fetch_if_fit(connection, padded.fold(Statement::new(&READ_ALL), Statement::bytes));
    let rows = rows.await?;
    // `CONCAT` gives `NULL` past `max_allowed_packet`.
    if rows.iter().any(|row| row.bytes.is_none() && row.number.is_some()) {
        return Err(StoreError::Rejected("a record is too large to be read in a batch".into()));
    }
    let by_id = rows.into_iter().filter_map(|row| {
        let bytes = Bytes::from(row.bytes?);
        let id = RecordId::from_bytes(*bytes.first_chunk()?);
        let record = Entry::new(bytes.slice(id.as_bytes().len()..), Duration::ZERO);
        Some((id, (row.number == Some(LIVE)).then_some(record)))
    });
    Ok(by_id.collect())
}

#[derive(Default)]
struct Script {
    /// The records and prefixes, which the text names by their places.
    staged: Vec<u8>,
    ids: Vec<String>,
    new_rows: Vec<String>,
    replacements: Vec<Replacement>,
}

/// Each field is an expression.
struct Replacement {
    id: String,
    record: String,
    lifetime: String,
    has_prefix: String,
}

impl Script {
    fn stage(&mut self, bytes: &[u8]) -> String {
        let start = self.staged.len() + 1;
        self.staged.extend_from_slice(bytes);
        format!("MID(@idem_batch,{start},{})", bytes.len())
    }

    fn id(&mut self, put: &Put) -> String {
        let id = format!("X'{}'", put.id);
        self.ids.push(id.clone());
        id
    }

    fn insert(&mut self, put: &Put) {
        let (id, record) = (self.id(put), self.stage(&put.record));
        self.new_rows.push(format!("({id},{record},{})", expiry(millis(put.lifetime))));
    }

    fn replace(&mut self, put: &Put) {
        let prefix = put.replaces.as_deref().unwrap_or_default();
        let has_prefix = format!("LEFT(record,{})={}", prefix.len(), self.stage(prefix));
        let (id, record) = (self.id(put), self.stage(&put.record));
        let lifetime = millis(put.lifetime).to_string();
        self.replacements.push(Replacement { id, record, lifetime, has_prefix });
    }

    /// It first tests the rows' locks, since MySQL has no timeout below a second. That is outside
    /// the transaction, or the gaps of the absent ids would stay locked. For a plain `COUNT(*)`,
    /// MariaDB would scan and lock all of a small table.
    fn text(&self) -> String {
        let mut text = format!(
            "SELECT COUNT(expires_at+0) INTO @idem_rows FROM idempotency_records \
             FORCE INDEX (PRIMARY) WHERE id IN({}) FOR UPDATE NOWAIT;START TRANSACTION;",
            self.ids.join(",")
        );
        if !self.replacements.is_empty() {
            let list = |field: fn(&Replacement) -> &str| {
                self.replacements.iter().map(field).collect::<Vec<_>>().join(",")
            };
            let ids = list(|it| &it.id);
            let of_row = |field| format!("ELT(FIELD(id,{ids}),{})", list(field));
            text += &format!(
                "UPDATE idempotency_records FORCE INDEX (PRIMARY) SET record={},expires_at={} \
                 WHERE id IN({ids}) AND expires_at>UTC_TIMESTAMP(6) AND {};SET @idem_rows={};",
                of_row(|it| &it.record),
                expiry(of_row(|it| &it.lifetime)),
                of_row(|it| &it.has_prefix),
                fail_unless(&format!("ROW_COUNT()={}", self.replacements.len()))
            );
        }
        if !self.new_rows.is_empty() {
            let rows = self.new_rows.join(",");
            text += &format!("INSERT INTO idempotency_records(id,record,expires_at) VALUES{rows};");
        }
        text + COMMIT + ";SET @idem_batch=NULL"
    }

    /// Says whether it has committed. If not, a row is locked, rejected or changed since the read.
    async fn commit(self, connection: &mut Checkout<impl Session>) -> Result<bool, StoreError> {
        let text = self.text();
        connection.execute(Statement::new(STAGE).bytes(Bytes::from(self.staged))).await?;
        connection.in_transaction = true;
        let has_committed = match connection.run_script(&text).await {
            Ok(()) => true,
            Err(StoreError::Busy(_) | StoreError::Rejected(_)) => false,
            Err(_) if connection.last_code.as_deref() == Some(OUT_OF_RANGE) => false,
            Err(error) => return Err(error),
        };
        if !has_committed {
            connection.run_script("ROLLBACK AND NO CHAIN NO RELEASE;SET @idem_batch=NULL").await?;
        }
        connection.in_transaction = false;
        Ok(has_committed)
    }
}
