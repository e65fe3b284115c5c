//! Measures how long a server could not reach the store, so that the audit need assume no speed.

use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Store, StoreError,
    store::{
        Admission, Entry, Index, Put, RecordId, Source, TransactionalStore, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Operations,
            Position, Reply, Save, Stored, Which,
        },
    },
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
// How these kinds of record start.
pub const CLAIM: &[u8] = b"\x02r";
pub const ANSWER: &[u8] = b"\x02a";
pub const ENDING: &[u8] = b"\x02e";
pub const RELEASE: &[u8] = b"\x02f";
pub const OPERATION: &[u8] = b"\x03O";
pub const STATUS: &[u8] = b"\x03S";
pub const CHECKPOINT: &[u8] = b"\x03K";
const HEAD: usize = 11;
/// Where an ending has the kind of its answer, which is `j` until a handler has made a response of it.
const KIND_IN_ENDING: usize = HEAD + 2;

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

impl<S: Store> Observed<S> {
    fn inner(&self) -> &dyn Operations {
        self.0.operations().unwrap()
    }

    /// The store has confirmed this record of a key.
    fn note_record(&self, id: RecordId, record: &[u8]) {
        if record.starts_with(ANSWER)
            || record.starts_with(ENDING) && record[KIND_IN_ENDING] != b'j'
        {
            self.1.event(Event::Stored { record: *id.as_bytes(), run: run_in(record), at: now() });
        }
    }

    /// The store has confirmed this status of an operation.
    fn note_status(&self, id: OperationId, body: &[u8]) {
        let status: Value = serde_json::from_slice(&body[HEAD..]).unwrap();
        let is_undoing = status["phase"] == "undoing";
        let is_alerted = status["standing"]["parked"]["alert"] == "done";
        if is_undoing || is_alerted {
            let record = *id.key.as_bytes();
            self.1.event(Event::Saved { record, is_undoing, is_alerted, at: now() });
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
        if is_there {
            self.note_record(id, record);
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

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        self.0.admission()
    }
}

impl<S: Store> Operations for Observed<S> {
    fn save(&self, save: Save) -> Reply<'_, Changed> {
        Box::pin(async move {
            let (id, body) = (save.id, Arc::clone(&save.state.body));
            let changed = self.inner().save(save).await?;
            if changed == Changed::Done {
                self.note_status(id, &body);
            }
            Ok(changed)
        })
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        Box::pin(async move {
            let (id, bytes) = (save.id, Arc::clone(&record.record));
            let changed = self.inner().finish(save, record).await?;
            if changed == Changed::Done {
                self.note_record(id.key, &bytes);
            }
            Ok(changed)
        })
    }

    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        self.inner().begin(begin)
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        self.inner().append(version, checkpoint)
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        self.inner().renew(id, version, lease)
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        self.inner().load(which, source)
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.inner().next_due(queue)
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        self.inner().claim(queue, limit, hold)
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        self.inner().find(among, after, limit)
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.inner().count(list)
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
