//! The engine's side of the store: a place in the queue, one deadline for a call, and resends.

use std::{fmt::Display, pin::pin, time::Duration};

use futures_util::future::poll_immediate;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Engine, detach};
use crate::{
    background::Backoff,
    identity::{Caller, RecordId},
    refusal::Refusal,
    store::{
        Entry, Priority, Put, Source, StoreError, Write,
        admission::{Place, Queue, TurnedAway},
    },
    telemetry::{self, StoreTimer},
};

pub(super) const RESENDS: Backoff =
    Backoff::new(Duration::from_millis(5), Duration::from_millis(200));

/// Whether the same call may well succeed in a moment.
pub(super) fn is_transient(error: &StoreError) -> bool {
    error.is_outage()
        || matches!(error, StoreError::Failed(_) | StoreError::Busy(_) | StoreError::ReadOnly(_))
}

/// Logs a call that failed, and gives what its client is told.
pub(crate) fn refusal(id: impl Display, error: StoreError) -> Refusal {
    match error {
        StoreError::Busy(cause) => telemetry::overloaded(cause),
        error => telemetry::unavailable(id, error),
    }
}

fn timed_out(after: Duration) -> StoreError {
    StoreError::Interrupted(format!("timed out after {after:?}").into())
}

/// A call's place in the queue and when it got that, unless it needs none.
pub(super) struct Turn(Option<(Place, Instant)>);

/// Makes calls for one caller, at one priority.
#[derive(Clone, Copy)]
pub(crate) struct Calls<'a> {
    pub(crate) engine: &'a Engine,
    priority: Priority,
    caller: Caller,
    /// How long a call's first send may take. Resends end with `store_timeout`.
    timeout: Duration,
    /// Whether a store that refuses writes is asked again, in case that is a passing failover.
    outwaits_standby: bool,
    /// Whether each call is sent just once, and has no deadline of its own.
    sends_once: bool,
}

impl Engine {
    pub(crate) fn calls(&self, priority: Priority, caller: Caller) -> Calls<'_> {
        let timeout = self.store_timeout;
        Calls { engine: self, priority, caller, timeout, outwaits_standby: true, sends_once: false }
    }

    pub(super) fn timed_out(&self) -> StoreError {
        timed_out(self.store_timeout)
    }

    /// How long a call goes on while the store says that it is busy.
    pub(super) fn patience(&self, priority: Priority) -> Duration {
        let for_new = self.store.admission().map_or(self.store_timeout, |it| it.calls.patience());
        match priority {
            Priority::New => for_new,
            _ => for_new.max(self.detached_timeout),
        }
    }
}

impl Calls<'_> {
    pub(super) fn at(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Waits this long for each call's first reply, if `store_timeout` is shorter.
    pub(super) fn allowing(self, time: Duration) -> Self {
        Self { timeout: self.timeout.max(time), ..self }
    }

    pub(super) fn without_resend_to_a_standby(self) -> Self {
        Self { outwaits_standby: false, ..self }
    }

    /// For a caller that has its own deadlines and resends.
    pub(super) fn sending_once(self) -> Self {
        Self { sends_once: true, ..self }
    }

    pub(crate) async fn write(self, put: Put<'_>) -> Result<Write, StoreError> {
        self.send("write", || self.engine.store.write(put.priority(self.priority))).await
    }

    pub(crate) async fn read(
        self,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Entry>, StoreError> {
        self.send("read", || self.engine.store.read(id, source)).await
    }

    pub(crate) async fn remove(self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.send("remove", || self.engine.store.remove(id, prefix)).await
    }

    /// Sends a call until it is answered, or `store_timeout` has passed since it got its place. The
    /// error is that of the last send, so an earlier one may have taken effect whatever it says.
    pub(crate) async fn send<T, F: Future<Output = Result<T, StoreError>>>(
        self,
        name: &'static str,
        send: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let (mut backoff, mut give_up_at) = (RESENDS, None);
        loop {
            let turn = self.turn().await?;
            let reply = self.within_timeout(name, &send).await;
            self.end(turn, &reply);
            let (Err(StoreError::Busy(_)), false) = (&reply, self.sends_once) else { return reply };
            let patience = || Instant::now() + self.engine.patience(self.priority);
            if Instant::now() >= *give_up_at.get_or_insert_with(patience) {
                return reply;
            }
            sleep(backoff.pause()).await;
        }
    }

    fn queue(&self) -> Option<&Queue> {
        self.engine.store.admission().map(|admission| &admission.calls)
    }

    /// Gives the place back, and tells the queue that the store is up if `reply` shows that.
    pub(super) fn end<T>(self, Turn(taken): Turn, reply: &Result<T, StoreError>) {
        if let Some(queue) =
            self.queue().filter(|_| !reply.as_ref().is_err_and(StoreError::is_outage))
        {
            // A refusal may come without a round trip, and so says nothing of the store's load.
            let queued =
                taken.filter(|_| reply.is_ok()).map(|(place, since)| (place, since.elapsed()));
            queue.note_answer(queued, self.engine.store_timeout);
        }
    }

    /// Waits in the queue for as long as the store keeps answering those in front.
    pub(super) async fn turn(self) -> Result<Turn, StoreError> {
        let Some(queue) = self.queue().filter(|_| self.priority != Priority::Renewal) else {
            return Ok(Turn(None));
        };
        let turned_away = |why: TurnedAway| StoreError::Busy(why.into());
        let (mut entering, since) = (
            Box::pin(queue.enter(self.priority, self.caller, detach::held_bytes())),
            Instant::now(),
        );
        let silence = self.engine.store_timeout / if queue.is_elastic() { 4 } else { 1 };
        let silent_at = || since.max(queue.last_answer()) + silence;
        let place = loop {
            match timeout_at(silent_at(), &mut entering).await {
                Ok(place) => break place.map_err(turned_away)?,
                Err(_) if Instant::now() < silent_at() => {}
                // Those in front may hang on a dead shard, which says nothing of this call's own.
                Err(_) if queue.is_elastic() => break Place::UNLIMITED,
                Err(_) => {
                    return Err(StoreError::Unreachable("it answers no call in the queue".into()));
                }
            }
        };
        Ok(Turn(Some((place, Instant::now()))))
    }

    async fn within_timeout<T, F: Future<Output = Result<T, StoreError>>>(
        self,
        name: &'static str,
        send: &impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let (_timer, engine) = (StoreTimer::start(name), self.engine);
        let mut first = pin!(send());
        if self.sends_once {
            return first.await;
        }
        // A store that answers at once costs no timer.
        let (error, deadline) = match poll_immediate(&mut first).await {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) => (error, Instant::now() + engine.store_timeout),
            None => {
                let sent = Instant::now();
                match timeout_at(sent + self.timeout, first)
                    .await
                    .map_err(|_| timed_out(self.timeout))?
                {
                    Ok(answer) => return Ok(answer),
                    Err(error) => (error, sent + engine.store_timeout),
                }
            }
        };
        Box::pin(self.resend(error, deadline, send)).await
    }

    async fn resend<T, F: Future<Output = Result<T, StoreError>>>(
        self,
        mut error: StoreError,
        deadline: Instant,
        send: &impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let (mut backoff, engine) = (RESENDS, self.engine);
        let mut sent = deadline - engine.store_timeout;
        loop {
            let is_worth_it = match &error {
                StoreError::Busy(_) => false,
                StoreError::ReadOnly(_) => self.outwaits_standby,
                error => is_transient(error),
            };
            // A send that the deadline cuts short leaves a doubt to clear up, and may cost a
            // connection.
            let needed = sent.elapsed() + engine.store_timeout / 4;
            let has_time = |wait: Duration| Instant::now() + wait + needed < deadline;
            let pause = backoff.pause();
            if !is_worth_it || !has_time(pause) {
                return Err(error);
            }
            sleep(pause).await;
            // Check the deadline again: under load the sleep can overrun it.
            if !has_time(Duration::ZERO) {
                return Err(error);
            }
            sent = Instant::now();
            error = match timeout_at(deadline, send()).await.map_err(|_| engine.timed_out())? {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
        }
    }
}
