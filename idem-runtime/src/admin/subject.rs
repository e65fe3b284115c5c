//! Finds a saga by what it is about, to wake it, cancel it or see where it stands.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::{
    background::Backoff,
    engine::{
        Engine,
        calls::Calls,
        key::LiveKey,
        operations::{amend::amend, state::OperationState, write::Change},
        policy::LONGEST,
        steps::{saga::Saga, values},
    },
    identity::{Caller, Identity, RecordId},
    record::{
        Record,
        ending::{Cause, Ending},
        status::{End, Phase, Standing, Status, Told},
    },
    refusal::Refusal,
    store::{Priority, Source, operations::Which},
    web::idempotency::Idempotency,
};

const POLLING: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));

impl Idempotency {
    /// The saga of type `S` whose [`subject`](Saga::subject) is `subject`. If several have had it, this
    /// is the last. It works from any instance of the namespace, even one without that saga.
    ///
    /// Nothing here checks who is asking. A route that shows the status or cancels must check that the
    /// caller owns the order.
    ///
    /// ```
    /// # use idem_runtime::{Idempotency, Refusal, Saga, SagaState};
    /// # async fn refund_late_payment() {}
    /// # async fn webhook<Sale: Saga>(idempotency: Idempotency, order: u64) -> Result<(), Refusal> {
    /// let status = idempotency.subject::<Sale>(order).wake().await?;
    /// if status.is_some_and(|status| status.state == SagaState::Undone) {
    ///     refund_late_payment().await;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn subject<S: Saga>(&self, subject: impl fmt::Display) -> Subject<S> {
        Subject {
            id: self.engine.subject_id(S::NAME, &subject.to_string()),
            engine: Arc::clone(&self.engine),
            wait: Duration::ZERO,
            saga: PhantomData,
        }
    }
}

/// What can be done to a saga through its subject, from [`Idempotency::subject`].
///
/// Each verb says where the saga stands afterwards. That is `None` if no saga has had the subject, or
/// if its [history](Idempotency::keep_history_for) is gone.
#[must_use = "nothing happens until a verb is called and awaited"]
pub struct Subject<S> {
    engine: Arc<Engine>,
    id: RecordId,
    wait: Duration,
    saga: PhantomData<fn() -> S>,
}

/// Where a saga stands, and what it has answered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SagaStatus<A> {
    /// Where it stands.
    pub state: SagaState,
    /// What `run` has returned, if it is waiting, has finished or has refused. A stored answer goes
    /// at its `ttl`, or when it is erased.
    pub answer: Option<A>,
    /// Its id, for [`Operation::with_id`](crate::Operation::with_id).
    pub id: RecordId,
}

/// Where a saga stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SagaState {
    /// Its `run` is under way, or waits for its next try.
    Running,
    /// Its `run` [waits](crate::Steps::wait) for something outside.
    Waiting,
    /// Its `run` has finished. Its `then` may still be under way.
    Finished,
    /// It is to be undone, and still holds its subject.
    Undoing,
    /// Its undo has ended, and its subject is free.
    Undone,
    /// It waits for a person.
    Parked,
    /// An operator has settled it by hand, or it was dropped after
    /// [`keep_parked_for`](Idempotency::keep_parked_for).
    Closed,
}

impl<S: Saga> Subject<S> {
    /// Lets the verb wait for up to `limit`, until the saga is finished, undone, parked or closed. Use it
    /// on the page that the bank returns to, or before another card is tried.
    pub fn wait(self, limit: Duration) -> Self {
        Self { wait: limit.min(LONGEST), ..self }
    }

    /// Makes the saga ask again now. If a check is running, another follows it.
    ///
    /// A wake carries nothing, so one that is early, doubled, forged or lost changes only the timing.
    pub async fn wake(&self) -> Result<Option<SagaStatus<S::Answer>>, Refusal> {
        self.change(|status, now| status.wake(now)).await
    }

    /// Asks for the saga's undo. If a try is running, no further step of it goes forward.
    ///
    /// It does nothing to a saga whose `run` has finished, or to one that is parked. So check the
    /// state that it gives.
    pub async fn cancel(&self) -> Result<Option<SagaStatus<S::Answer>>, Refusal> {
        self.change(|status, now| {
            let goes_forward = status.phase == Phase::Forward && status.requests.undo.is_none();
            if status.is_active() && goes_forward && status.told == Told::Nothing {
                status.request_undo(Cause::Cancelled, now);
            }
        })
        .await
    }

    /// Says where the saga stands, and changes nothing.
    pub async fn status(&self) -> Result<Option<SagaStatus<S::Answer>>, Refusal> {
        let state =
            OperationState::load(self.calls(), Which::Subject(self.id), Source::Primary).await?;
        self.follow(state).await
    }

    async fn change(
        &self,
        change: impl Fn(&mut Status, Duration),
    ) -> Result<Option<SagaStatus<S::Answer>>, Refusal> {
        self.engine.watch();
        let changed = amend(self.calls(), Which::Subject(self.id), |state| {
            let (before, now) = (state.status.clone(), state.age());
            change(&mut state.status, now);
            Ok::<_, Refusal>((state.status != before).then(|| Change::to(&state.status)))
        });
        self.follow(changed.await?).await
    }

    /// Waits for the operation's end for as long as the caller has asked.
    async fn follow(
        &self,
        mut state: Option<OperationState>,
    ) -> Result<Option<SagaStatus<S::Answer>>, Refusal> {
        let (until, mut pauses) = (Instant::now() + self.wait, POLLING);
        loop {
            let Some((found, stands)) =
                state.and_then(|it| SagaState::of(&it.status).map(|at| (it, at)))
            else {
                return Ok(None);
            };
            let goes_on =
                matches!(stands, SagaState::Running | SagaState::Waiting | SagaState::Undoing);
            if !goes_on || Instant::now() >= until {
                let answer = self.answer(&found, stands).await?;
                return Ok(Some(SagaStatus { state: stands, answer, id: found.id.key }));
            }
            sleep_until(until.min(Instant::now() + pauses.pause())).await;
            state =
                OperationState::load(self.calls(), Which::Id(found.id), Source::Primary).await?;
        }
    }

    async fn answer(
        &self,
        state: &OperationState,
        stands: SagaState,
    ) -> Result<Option<S::Answer>, Refusal> {
        let (status, key) = (&state.status, state.id.key);
        let json = match (status.history(), state.log.response()) {
            (Some(history), _) if state.age() < history.answer_until => {
                let found = LiveKey::read(self.calls(), key, Source::Primary).await?;
                found.and_then(|found| found.record.saga_answer)
            }
            (None, Some(response)) if status.told == Told::Response && !status.must_undo() => {
                let identity = Identity::keyless(key, Caller::NOBODY);
                let record = Record::open(&self.engine.codec, identity, response.clone());
                record.ok().and_then(|record| record.saga_answer)
            }
            _ => (status.in_phase.wait.as_ref().filter(|_| stands == SagaState::Waiting))
                .and_then(|wait| wait.answer.clone().map(Into::into)),
        };
        let log = |fault: &String| tracing::error!(id = %key, "the saga's answer {fault}");
        Ok(json.and_then(|json| values::decode(&json).inspect_err(log).ok()))
    }

    fn calls(&self) -> Calls<'_> {
        self.engine.calls(Priority::Begun, Caller::NOBODY)
    }
}

impl SagaState {
    /// `None` if nothing is remembered of it.
    fn of(status: &Status) -> Option<Self> {
        Some(match (&status.standing, status.phase) {
            (Standing::Ended(history), _) if history.events.is_none() && !history.holds_subject => {
                return None;
            }
            (Standing::Ended(history), _) => match history.end {
                End::Reached(Ending::Finished) => Self::Finished,
                End::Reached(Ending::Undone) | End::Discarded => Self::Undone,
                End::Reached(Ending::Closed) | End::Dropped => Self::Closed,
            },
            (Standing::Parked { .. }, _) => Self::Parked,
            _ if status.must_undo() => Self::Undoing,
            (_, Phase::Undoing) => Self::Undoing,
            (_, Phase::Continuing) => Self::Finished,
            _ if status.in_phase.wait.is_some() => Self::Waiting,
            _ => Self::Running,
        })
    }
}

/// Leaves out the subject, since this may end up in a log.
impl<S: Saga> fmt::Debug for Subject<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subject").field("saga", &S::NAME).finish_non_exhaustive()
    }
}
