//! Gathers the commands of concurrent requests into one pipeline.
//!
//! A round trip costs both sides far more in system calls than a command does in work. redis-rs
//! would flush nearly every command alone, since tokio runs the task that was woken last first.

use std::time::Duration;

use redis::{Cmd, Pipeline, Value};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, oneshot},
    time::Instant,
};

use super::{errors::Failure, merge};

const MOST_COMMANDS: usize = 256;
/// The most commands in a batch after a stall. The limit doubles with each batch that is answered.
const COMMANDS_AFTER_STALL: usize = 2;
/// A batch is closed once it has this many bytes.
const MOST_BYTES: usize = 256 << 10;
/// How long `WAIT` gives the replicas.
pub(super) const REPLICA_TIMEOUT: Duration = Duration::from_millis(500);
/// The same where a longer wait would hold up something else, such as the app's own commands.
pub(super) const BRIEF_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Reply {
    pub(super) value: Value,
    /// False if the link waits for replicas, and too few of them have what the command wrote.
    pub(super) confirmed: bool,
}

impl Reply {
    pub(super) fn confirmed(self) -> Result<Self, Failure> {
        if self.confirmed { Ok(self) } else { Err(Failure::Unconfirmed) }
    }
}

pub(super) struct Job {
    pub(super) command: Cmd,
    pub(super) caller: Caller,
}

/// How a command goes into its batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Alone,
    /// It follows an `ASK` redirect, so `ASKING` goes ahead of it.
    Asking,
    /// It is a call of `WRITE`, and shares one script with the others.
    Merged,
}

pub(super) struct Caller {
    pub(super) reply: oneshot::Sender<Result<Reply, Failure>>,
    pub(super) packing: Packing,
    /// The command's share of the link's window, with one permit for each byte.
    pub(super) bytes: OwnedSemaphorePermit,
}

/// The commands that wait to be sent on one link.
pub(super) struct Queue {
    first: Option<Job>,
    rest: mpsc::UnboundedReceiver<Job>,
    most_commands: usize,
}

impl Queue {
    pub(super) fn new(receiver: mpsc::UnboundedReceiver<Job>) -> Self {
        Self { first: None, rest: receiver, most_commands: MOST_COMMANDS }
    }

    /// A batch's replies arrive as a whole. If many large replays took too long together, their
    /// retries would do the same, so the next batches are small.
    pub(super) fn note_stall(&mut self) {
        self.most_commands = COMMANDS_AFTER_STALL;
    }

    pub(super) fn note_answer(&mut self) {
        self.most_commands = MOST_COMMANDS.min(self.most_commands * 2);
    }

    /// Waits until there is a command. Returns false if the link was dropped.
    pub(super) async fn ready(&mut self) -> bool {
        if self.first.is_none() {
            self.first = self.rest.recv().await;
        }
        self.first.is_some()
    }

    fn pop(&mut self) -> Option<Job> {
        self.first.take().or_else(|| self.rest.try_recv().ok())
    }

    pub(super) fn fail_all(&mut self, failure: &Failure) {
        while let Some(job) = self.pop() {
            let _ = job.caller.reply.send(Err(failure.clone()));
        }
    }

    /// Takes the next batch, without the commands whose callers have left. It ends in one `WAIT`
    /// unless `replicas` is zero.
    pub(super) fn take_batch(
        &mut self,
        replicas: u16,
        wait: Duration,
    ) -> Option<(Pipeline, Batch)> {
        let count = self.most_commands.min(self.rest.len() + 1);
        let mut pipeline = Pipeline::with_capacity(count + 1);
        let callers = Vec::with_capacity(count);
        let mut batch = Batch { callers, bytes: 0, sent_at: Instant::now(), replicas };
        let mut to_merge = Vec::new();
        while batch.callers.len() < self.most_commands
            && batch.bytes < MOST_BYTES
            && let Some(Job { command, caller }) = self.pop()
        {
            if caller.reply.is_closed() {
                continue;
            }
            match caller.packing {
                Packing::Alone => _ = pipeline.add_command(command),
                Packing::Asking => _ = pipeline.cmd("ASKING").add_command(command),
                Packing::Merged => to_merge.push(command),
            }
            batch.bytes += caller.bytes.num_permits();
            batch.callers.push(caller);
        }
        if let Some(merged) = merge::merge(to_merge) {
            pipeline.add_command(merged);
        }
        if replicas > 0 {
            pipeline.add_command(wait_for(replicas, wait));
        }
        (!batch.callers.is_empty()).then_some((pipeline, batch))
    }
}

/// The callers of a pipeline that was sent.
pub(super) struct Batch {
    callers: Vec<Caller>,
    pub(super) bytes: usize,
    pub(super) sent_at: Instant,
    /// How many replicas its `WAIT` asks for, or zero if it has none.
    pub(super) replicas: u16,
}

impl Batch {
    /// Gives each caller its reply, and says whether the replicas confirmed the batch.
    pub(super) fn answer(self, values: Vec<Value>) -> bool {
        let mut values = values.into_iter();
        let confirmed = self.replicas == 0
            || matches!(values.next_back(), Some(Value::Int(count)) if count >= self.replicas.into());
        let count = self.callers.iter().filter(|caller| caller.packing == Packing::Merged).count();
        let merged = if count > 0 { values.next_back() } else { None };
        let mut merged = merged.into_iter().flat_map(|reply| merge::split(reply, count));
        for caller in self.callers {
            let value = match caller.packing {
                Packing::Alone => values.next(),
                Packing::Asking => values.nth(1),
                Packing::Merged => merged.next(),
            };
            if let Some(value) = value {
                let _ = caller.reply.send(Ok(Reply { value, confirmed }));
            }
        }
        confirmed
    }

    pub(super) fn fail(self, failure: &Failure) {
        for caller in self.callers {
            let _ = caller.reply.send(Err(failure.clone()));
        }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.callers.iter().all(|caller| caller.reply.is_closed())
    }

    /// Returns once every caller has left.
    pub(super) async fn abandoned(&mut self) {
        for caller in &mut self.callers {
            caller.reply.closed().await;
        }
    }
}

/// Blocks its connection until this many replicas have all that was written on it, and returns how
/// many do.
pub(super) fn wait_for(replicas: u16, timeout: Duration) -> Cmd {
    redis::cmd("WAIT").arg(replicas).arg(timeout.as_millis()).take()
}
