//! What the servers write down for the audit, in two files that they share.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader, Write},
    ops::Range,
    path::Path,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{provider::Books, steps::Habit};

/// The bytes of a `RecordId`.
pub type RecordKey = [u8; 16];

/// One start of a handler: its line in the ledger, and its response.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: i64,
    pub operation: u32,
    pub server: u16,
    /// When its request came, which is before its claim.
    pub arrived: Duration,
    pub started: Duration,
    pub is_retry: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A call for this record was slow or failed. Without a record, the whole process stood still.
    Silence {
        record: Option<RecordKey>,
        during: Range<Duration>,
    },
    /// The store confirmed a response. One that refuses, cancels or closes a payment names no run.
    Stored {
        record: RecordKey,
        run: Option<Run>,
        at: Duration,
    },
    /// The store confirmed an operation's status, which says at least one of these.
    Saved {
        record: RecordKey,
        is_undoing: bool,
        is_alerted: bool,
        at: Duration,
    },
    Payment {
        operation: u32,
        event: PaymentEvent,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum PaymentEvent {
    Step {
        name: String,
        event: StepEvent,
    },
    /// A call has failed, and the code is about to act on its habit.
    Failed {
        method: Method,
        habit: Habit,
    },
    /// The undo started, and found these forward steps recorded.
    UndoStarted {
        at: Duration,
        saw: Vec<String>,
    },
    /// `on_parked` was called.
    Alerted,
    VerbTried {
        verb: Verb,
        id: u64,
    },
    /// The operator was told that this try did nothing.
    VerbRefused {
        id: u64,
    },
    VerbDone {
        verb: Verb,
        at: Duration,
        seen: String,
    },
}

/// A saga's method. A handler in the simple form counts as `Run`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    Run,
    Then,
    Undo,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verb {
    Resume,
    Undo,
    Resolve,
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StepEvent {
    /// Its closure was called, by a handler or a method that began at `owner_since`. That came to
    /// the step at `reached`, which is before the engine let it start. Its purchase was that of
    /// the handler's start `run`.
    Ran {
        execution: i64,
        provider_key: Option<String>,
        owner_since: Duration,
        reached: Duration,
        run: i64,
    },
    /// It returned the value of this execution to its handler, so that value is recorded.
    Returned { execution: i64, is_ok: bool, at: Duration },
}

pub struct Writer {
    pub server: u16,
    runs: File,
    events: Option<File>,
}

impl Writer {
    pub fn open(server: u16, runs: &Path, events: Option<&Path>) -> Self {
        let open = |path: &Path| File::options().append(true).open(path).unwrap();
        Self { server, runs: open(runs), events: events.map(open) }
    }

    pub fn run(&self, run: Run) {
        append(&self.runs, run);
    }

    pub fn event(&self, event: Event) {
        if let Some(events) = &self.events {
            append(events, (self.server, event));
        }
    }
}

/// One write, so that lines from several processes stay apart. Each starts with its line
/// break, in case the one before it was cut short.
fn append(mut file: &File, line: impl Serialize) {
    file.write_all(format!("\n{}", serde_json::to_string(&line).unwrap()).as_bytes()).unwrap();
}

pub struct Ledger {
    pub runs: Vec<Run>,
    /// Each with its server.
    pub events: Vec<(u16, Event)>,
    /// The runs and the executions of steps whose transactions committed.
    pub committed: HashSet<i64>,
    pub books: Books,
}

/// A kill can cut a line short. What the line was to announce has then not happened.
pub fn read<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    let lines = BufReader::new(File::open(path).unwrap()).lines();
    let parse = |line: String| match serde_json::from_str(&line) {
        Err(error) if error.is_eof() => None,
        parsed => Some(parsed.unwrap()),
    };
    lines.map(Result::unwrap).filter_map(parse).collect()
}
