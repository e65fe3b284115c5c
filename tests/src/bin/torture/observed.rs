//! Measures how long a server could not reach the store, so that the audit need assume no speed.

use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Store, StoreError,
    store::{Admission, Entry, Index, Put, RecordId, Source, TransactionalStore, Write},
};
use serde_json::Value;

use crate::{
    ledger::{Event, Run, Writer},
    now,
};

/// A shorter delay is not written down.
const NOTABLE: Duration = Duration::from_millis(25);
/// The longest that the engine pauses after a failed renewal.
const BACK_OFF: Duration = Duration::from_millis(200);
// How these kinds of record start in format 2.
pub const CLAIM: &[u8] = b"\x02r";
pub const ANSWER: &[u8] = b"\x02a";
pub const ENDING: &[u8] = b"\x02e";
pub const RELEASE: &[u8] = b"\x02f";
pub const CHECKPOINT: &[u8] = b"\x02k";
/// Where an ending has the kind of its answer, which is `j` until a handler has made a response of it.
const KIND_IN_ENDING: usize = 11 + 2;
/// The length of a released key's head, owner and fingerprint. Its progress follows as JSON.
const BEFORE_PROGRESS: usize = 11 + 16 + 16;

/// A store whose slow, failed and final writes go into the ledger.
pub struct Observed<S>(pub S, pub Arc<Writer>);

/// Writes itself down when it is dropped, since a deadline drops a call without a reply.
struct Call<'a> {
    ledger: &'a Writer,
    id: RecordId,
    sent: Duration,
    is_answered: bool,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let end = now() + if self.is_answered { Duration::ZERO } else { BACK_OFF };
        if end > self.sent + NOTABLE {
            let record = Some(*self.id.as_bytes());
            self.ledger.event(Event::Silence { record, during: self.sent..end });
        }
    }
}

impl<S: Store> Store for Observed<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let Put { id, record, .. } = put;
        let mut call = Call { ledger: &self.1, id, sent: now(), is_answered: false };
        let written = self.0.write(put).await?;
        call.is_answered = true;
        let is_there = match &written {
            Write::Blocked(found) => **found == **record,
            written => *written == Write::Done,
        };
        let is_response = record.starts_with(ANSWER)
            || record.starts_with(ENDING) && record[KIND_IN_ENDING] != b'j';
        if is_there && is_response {
            self.1.event(Event::Stored { record: *id.as_bytes(), run: run_in(record), at: now() });
        }
        if is_there && record.starts_with(RELEASE) && record.len() > BEFORE_PROGRESS {
            let progress: Value = serde_json::from_slice(&record[BEFORE_PROGRESS..]).unwrap();
            let is_undoing = progress["operation"]["phase"] == "undoing";
            let is_alerted = progress["operation"]["parked"]["is_alerted"] == true;
            if is_undoing || is_alerted {
                let record = *id.as_bytes();
                self.1.event(Event::Released { record, is_undoing, is_alerted, at: now() });
            }
        }
        Ok(written)
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.0.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.0.remove(id, prefix).await
    }

    fn withholds_unstored_responses(&self) -> bool {
        self.0.withholds_unstored_responses()
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        self.0.transactions()
    }

    fn index(&self) -> Option<&dyn Index> {
        self.0.index()
    }

    fn admission(&self) -> Option<&Admission> {
        self.0.admission()
    }
}

/// The run that the receipt in a stored response names.
fn run_in(record: &[u8]) -> Option<Run> {
    const FIELD: &[u8] = br#"{"run":"#;
    let start = record.windows(FIELD.len()).position(|bytes| bytes == FIELD)? + FIELD.len();
    serde_json::Deserializer::from_slice(&record[start..]).into_iter().next().map(Result::unwrap)
}

/// Writes down each time that the process is frozen or starved.
pub async fn watch_own_pulse(ledger: Arc<Writer>) {
    let mut last = now();
    loop {
        tokio::time::sleep(NOTABLE).await;
        let (due, woke) = (last + NOTABLE, now());
        if woke > due + NOTABLE {
            ledger.event(Event::Silence { record: None, during: due..woke });
        }
        last = woke;
    }
}
