//! Gets a handler's outcome into the store, first while its caller waits and then in the background.
//!
//! - The lease is renewed for as long as the write goes on, beside it and never behind it.
//! - A send that is under way is not dropped when the caller stops waiting. On a slow link that
//!   would only queue the same bytes again.
//! - An answer that cannot be stored gives way to a small note that its handler ran, so that a
//!   retry gets 410 and does not run it again.

use std::{
    future::ready,
    hash::{DefaultHasher, Hasher},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tracing::Instrument;

use super::{
    Engine,
    calls::is_transient,
    holder::{self, Holder},
};
use crate::{
    background::Backoff,
    record::{Record, State, Writer},
    store::{StoreError, Write},
    telemetry,
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// For a small record. A large one multiplies this by its weight.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A record's weight is one, plus one for each of these, up to `MAX_WEIGHT`.
const BYTES_PER_WEIGHT: usize = 128 << 10;
const MAX_WEIGHT: usize = 16;

/// One send of an outcome. It borrows nothing, so it can move to another task while in flight.
pub(crate) type Sending = BoxFuture<'static, Reply>;

/// The record that an owner leaves under its key, and what else its [`Holder`] needs to leave.
#[derive(Clone)]
pub(crate) struct LastRecord<I = ()> {
    pub(crate) bytes: Arc<[u8]>,
    pub(crate) lifetime: Duration,
    pub(crate) intent: I,
}

/// An outcome that the store is not yet known to have. Its futures may be dropped at any `await`:
/// the next one picks up the same send.
pub(super) struct PendingWrite<H: Holder> {
    holder: Arc<H>,
    sender: Sender<H::Intent>,
    /// Once the record is a note, the hash of the answer that it replaced.
    replaced: Option<u64>,
}

/// Sends one record, with growing pauses after errors and growing deadlines after silence.
struct Sender<I> {
    record: LastRecord<I>,
    sending: Option<(Sending, Instant)>,
    not_before: Instant,
    pauses: Backoff,
    deadlines: Backoff,
    /// How long the next send may take.
    limit: Duration,
}

impl<I> Sender<I> {
    fn new(engine: &Engine, record: LastRecord<I>) -> Self {
        let weight = (1 + record.bytes.len() / BYTES_PER_WEIGHT).min(MAX_WEIGHT) as u32;
        let first_limit = engine.store_timeout * (1 + weight);
        let mut deadlines = Backoff::new(first_limit, first_limit * 8);
        Self {
            record,
            sending: None,
            not_before: Instant::now(),
            pauses: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE * weight),
            limit: deadlines.pause(),
            deadlines,
        }
    }

    async fn next_reply(&mut self, send: impl FnOnce(&LastRecord<I>) -> Sending) -> Reply {
        if self.sending.is_none() && Instant::now() < self.not_before {
            sleep_until(self.not_before).await;
        }
        let (sending, deadline) =
            self.sending.get_or_insert_with(|| (send(&self.record), Instant::now() + self.limit));
        let reply = timeout_at(*deadline, sending).await.unwrap_or_else(|_| {
            let limit = std::mem::replace(&mut self.limit, self.deadlines.pause());
            Err(StoreError::Interrupted(format!("timed out after {limit:?}").into()))
        });
        self.sending = None;
        self.not_before = Instant::now() + self.pauses.pause();
        reply
    }
}

type Reply = Result<Write, StoreError>;

impl<H: Holder> PendingWrite<H> {
    /// `sending` is a first send, if one is under way.
    pub(super) fn new(
        holder: &Arc<H>,
        record: LastRecord<H::Intent>,
        sending: Option<Sending>,
    ) -> Self {
        let mut sender = Sender::new(holder.engine(), record);
        sender.sending = sending.map(|it| (it, Instant::now() + sender.limit));
        Self { holder: Arc::clone(holder), sender, replaced: None }
    }

    /// Tries for `store_timeout`, and for `patience` more while the store says that it is busy.
    /// `Ok(false)` means that the key has a new owner.
    pub(super) async fn in_foreground(&mut self, patience: Duration) -> Result<bool, StoreError> {
        let deadline = Instant::now() + self.holder.engine().store_timeout;
        // Nearly every write ends with the send that is under way, and then needs just this timer.
        if let Some((sending, _)) = &mut self.sender.sending {
            match timeout_at(deadline.min(self.holder.pace().renew_at()), &mut *sending).await {
                Ok(Ok(Write::Done)) => return Ok(true),
                Ok(reply) => *sending = Box::pin(ready(reply)),
                Err(_) => {}
            }
        }
        Box::pin(self.write_until(deadline, deadline + patience)).await
    }

    async fn write_until(
        &mut self,
        mut deadline: Instant,
        latest: Instant,
    ) -> Result<bool, StoreError> {
        loop {
            let reply = timeout_at(deadline, self.try_write()).await;
            if let Ok(Err(StoreError::Busy(_))) = reply {
                deadline = latest
                    .min(self.sender.not_before + self.holder.engine().store_timeout)
                    .max(deadline);
            }
            match reply {
                Ok(Err(error)) if is_transient(&error) && self.sender.not_before < deadline => {}
                Ok(result) => return result,
                Err(_) => return Err(self.holder.engine().timed_out()),
            }
        }
    }

    /// Goes on in the background, for `detached_timeout` at most.
    pub(super) fn detach(mut self) {
        let (engine, caller) = (Arc::clone(self.holder.engine()), self.holder.task().caller());
        let budget = &engine.jobs.pending_writes;
        let is_answer = self.note().is_some();
        let held = is_answer.then(|| budget.try_admit(self.sender.record.bytes.len())).flatten();
        let ticket = held.unwrap_or_else(|| {
            self.fall_back_to_note("too many bytes of responses wait for the store");
            budget.admit()
        });
        let job = engine.jobs.in_flight.track_future(self.retry_write().in_current_span());
        ticket.charged_to(caller.0).spawn(job);
    }

    async fn retry_write(mut self) {
        let limit = self.holder.engine().detached_timeout;
        if timeout(limit, async { while self.try_write().await.is_err() {} }).await.is_ok() {
            return;
        }
        // A store that never takes a large answer may still take the note.
        if !self.fall_back_to_note("`detached_timeout` has passed")
            || self.in_foreground(Duration::ZERO).await.is_err()
        {
            telemetry::write_abandoned(self.holder.task().id(), false);
        }
    }

    /// Waits for the next reply, and says whether the store has the outcome or a new owner.
    async fn try_write(&mut self) -> Result<bool, StoreError> {
        let mut reply = self.next_reply().await;
        if let Err(error @ StoreError::Rejected(_)) = &reply
            && self.fall_back_to_note(error)
        {
            reply = self.next_reply().await;
        }
        let is_written = match reply? {
            Write::Done => true,
            Write::Missing => false,
            // An earlier send of the answer landed after all.
            Write::Blocked(found) if self.replaced.is_some_and(|answer| answer == hash(&found)) => {
                return Ok(true);
            }
            // The same bytes in the way are an earlier send of this write.
            Write::Blocked(found) => *found == *self.sender.record.bytes,
        };
        if !is_written {
            holder::report_loss(&*self.holder);
        } else if self.replaced.is_some() {
            telemetry::write_abandoned(self.holder.task().id(), true);
        }
        Ok(is_written)
    }

    async fn next_reply(&mut self) -> Reply {
        let Self { holder, sender, .. } = self;
        // A renewal that is blocked may have met this very write, so only the write's own reply
        // can tell that the lease was lost.
        let renew = async {
            holder::keep_alive(&**holder).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            reply = sender.next_reply(|record| holder.send(record)) => reply,
            never = renew => never,
        }
    }

    /// Says whether there was an answer to give up.
    fn fall_back_to_note(&mut self, cause: impl std::fmt::Display) -> bool {
        let Some(bytes) = self.note() else { return false };
        tracing::warn!(id = %self.holder.task().id(), %cause, "storing only a note that the handler ran");
        self.replaced = Some(hash(&self.sender.record.bytes));
        self.sender = Sender::new(self.holder.engine(), LastRecord { bytes, ..self.sender.record });
        true
    }

    /// The record without its body and headers, if it is an answer.
    fn note(&self) -> Option<Arc<[u8]>> {
        let (engine, task) = (self.holder.engine(), self.holder.task());
        let stored = Bytes::from_owner(Arc::clone(&self.sender.record.bytes));
        let Record { state, ended, .. } =
            Record::open(&engine.codec, task.identity, stored).ok()?;
        let writer = Writer { ended, ..engine.writer(task) };
        match state {
            State::Answered(answer) => {
                Some(writer.finished(answer.status, answer.headers.iter(), None))
            }
            State::Unrendered(answer) => {
                Some(writer.finished(answer.ended.status(), std::iter::empty(), None))
            }
            _ => None,
        }
    }
}

fn hash(record: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(record);
    hasher.finish()
}
