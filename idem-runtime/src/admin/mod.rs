//! Lets support staff look at a key and settle it.

mod erase;
mod erase_later;
mod listing;
mod operator;
pub(crate) mod unfinished;

use std::{fmt, time::Duration};

use http::{Method, StatusCode};
use serde::Serialize;

pub use self::{
    erase::Erasure,
    listing::{Count, Cursor, Filter, Listed, Overview},
    operator::Operator,
    unfinished::{Alerting, Intervention, LastFailure, ParseError, RecordedStep, Seen, Summary},
};
use crate::{
    engine::{
        calls::{Calls, refusal},
        steps::{index::MEMORY, log::Log, snapshot::Loaded},
    },
    identity::{Caller, Identity, Key, RecordId, Scope, Target},
    record::{
        State, Unreadable, Vacancy,
        ending::{Cause, Ending},
        link::Pointer,
        status::Stage,
    },
    refusal::Refusal,
    store::{Condition, Priority, Put, Source},
    telemetry,
    web::idempotency::Idempotency,
};

/// Names one use of a key, for [`inspect`](Idempotency::inspect) and
/// [`forget`](Idempotency::forget).
#[derive(Clone)]
pub struct Operation(Name);

#[derive(Clone)]
enum Name {
    Key {
        scope: Scope,
        /// `None` for a call of `once`.
        method: Option<Method>,
        name: String,
        key: Result<Key, Refusal>,
    },
    Id(RecordId),
}

impl Operation {
    /// A request. `path` is the one that the client sent, such as `/api/orders/7/refunds`; a query
    /// is ignored. `key` is the header's text without quotes, or the `key` expression's value.
    pub fn request(scope: Scope, method: Method, path: &str, key: impl Serialize) -> Self {
        let name = path.split('?').next().unwrap_or_default().to_owned();
        Self(Name::Key { scope, method: Some(method), name, key: Key::from_value(key) })
    }

    /// A call of [`once`](Idempotency::once).
    pub fn once(scope: Scope, name: &str, key: impl Serialize) -> Self {
        Self(Name::Key { scope, method: None, name: name.to_owned(), key: Key::from_value(key) })
    }

    /// The operation that a log or [`unfinished`](Idempotency::unfinished) has named by its id.
    pub fn with_id(id: RecordId) -> Self {
        Self(Name::Id(id))
    }
}

/// Leaves out the key and the scope's id, since this may end up in a log.
impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Operation");
        match &self.0 {
            Name::Key { method, .. } => fields.field("method", method),
            Name::Id(id) => fields.field("id", id),
        }
        .finish_non_exhaustive()
    }
}

/// What the store knows of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// How far the operation got.
    pub state: KeyState,
    /// How long until the key is as new. It is zero for a `Tx` that has yet to commit.
    pub expires_in: Duration,
    /// The names of its finished [`Steps`](crate::Steps), in order.
    pub steps: Vec<String>,
    /// What operators have done to it, in order.
    pub interventions: Vec<Intervention>,
    /// How it has ended, if it had a saga or steps.
    pub ending: Option<Ending>,
    /// What first took it off its way to being finished, if anything has.
    pub cause: Option<Cause>,
}

/// How far an operation got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyState {
    /// A handler holds the key.
    Running,
    /// The handler gave a response that is not kept. The same request may run again.
    Released,
    /// The handler panicked or fell silent, and may or may not have taken effect.
    Crashed,
    /// It has begun its steps, and waits for its saga's `undo`.
    Undoing,
    /// It has been answered, and waits for its saga's `then`.
    Continuing,
    /// It has run out of time, and waits for a person.
    Parked,
    /// The handler's response, with this status, is replayed. For a saga's answer that no handler
    /// has made a response of yet, the status is 200, or 409 for a refusal.
    Done(StatusCode),
    /// The handler answered with this status, but the response could not be stored. The status is 410
    /// for a saga that was undone at its deadline or by an operator.
    NotStored(StatusCode),
    /// The handler finished, but its record is encrypted and does not open.
    Sealed,
}

impl KeyState {
    /// `vacancy` is `None` for a key that has an owner.
    fn of_unfinished(vacancy: Option<Vacancy>, stage: Stage) -> Self {
        match (vacancy, stage) {
            (_, Stage::Parked) => Self::Parked,
            (None, _) => Self::Running,
            (_, Stage::Undoing) => Self::Undoing,
            (_, Stage::Continuing) => Self::Continuing,
            (Some(Vacancy::Crashed), _) => Self::Crashed,
            (Some(_), _) => Self::Released,
        }
    }

    fn of(found: &Loaded) -> Self {
        match &found.record.state {
            State::Answered(answer) => Self::Done(answer.status),
            State::Unstored(answer) => Self::NotStored(answer.status),
            State::Unrendered(answer) => Self::Done(answer.ended.status()),
            _ => Self::of_unfinished(
                found.vacancy(),
                found.record.progress.status().map_or(Stage::Forward, |it| it.stage()),
            ),
        }
    }
}

impl Idempotency {
    /// The id under which the operation's record is stored and logged.
    pub fn record_id(&self, operation: &Operation) -> Result<RecordId, Refusal> {
        let (scope, method, name, key) = match &operation.0 {
            Name::Key { scope, method, name, key } => (scope, method, name, key),
            Name::Id(id) => return Ok(*id),
        };
        let target = match method {
            Some(method) => Target::Request { method: method.as_str(), path: name },
            None => Target::Once { name },
        };
        Ok(Identity::new(&self.engine.namespace, scope, target, &key.clone()?)?.id)
    }

    /// Looks at a key without changing it. `None` if it is new or has expired.
    pub async fn inspect(&self, operation: &Operation) -> Result<Option<Inspection>, Refusal> {
        let (id, calls) = (self.record_id(operation)?, self.calls());
        let found = calls.try_load(id, Source::Any).await?;
        let bare = |state, expires_in| Inspection {
            state,
            expires_in,
            steps: Vec::new(),
            interventions: Vec::new(),
            ending: None,
            cause: None,
        };
        // A `Tx` writes nothing until it commits.
        let is_free = found
            .as_ref()
            .is_none_or(|found| found.as_ref().is_ok_and(|it| it.vacancy().is_some()));
        if let Some(store) = self.engine.store.transactions().filter(|_| is_free)
            && calls.send("read", || store.is_held(id)).await.map_err(|error| refusal(id, error))?
        {
            return Ok(Some(bare(KeyState::Running, Duration::ZERO)));
        }
        let found = match found {
            None => return Ok(None),
            Some(Ok(found)) => found,
            Some(Err((Unreadable::Sealed, entry))) => {
                return Ok(Some(bare(KeyState::Sealed, entry.remaining)));
            }
            Some(Err((unreadable, _))) => return Err(telemetry::unavailable(id, unreadable)),
        };
        let log = self.log_of(&found).await?;
        let (steps, interventions) = (log.names(), log.notes().map(Intervention::of).collect());
        let (ended, status) = (found.record.ended, found.record.progress.status());
        let cause = ended.map_or(status.and_then(|it| it.cause), |ended| ended.cause);
        let (ending, state) = (ended.map(|ended| ended.how), KeyState::of(&found));
        Ok(Some(Inspection { steps, interventions, ending, cause, ..bare(state, found.remaining) }))
    }

    /// Makes a key as new, so that its next copy runs, if it is still in the state that was `seen`.
    /// Says whether it did: a retry may have finished while someone looked into the case.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), idem_runtime::Refusal> {
    /// use axum::http::Method;
    /// use idem_runtime::{KeyState, Operation, Scope};
    ///
    /// let payment = Operation::request(Scope::user("ada"), Method::POST, "/payments", "8e03978e");
    /// // The provider has no such charge, so the client's retry may go ahead.
    /// let forgotten = idempotency.forget(&payment, KeyState::Crashed).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Refusal::InProgress`] if the key is running, since forgetting it would let two copies run
    /// at once. [`Refusal::Unfinished`] if it has begun its steps and not ended, since its retry
    /// would repeat them. An [`operator`](Self::operator) settles such an operation.
    pub async fn forget(&self, operation: &Operation, seen: KeyState) -> Result<bool, Refusal> {
        let (id, calls) = (self.record_id(operation)?, self.calls());
        let (state, record) = match calls.try_load(id, Source::Primary).await? {
            None => return Ok(false),
            Some(Ok(found)) => {
                if found.lease_left().is_some() {
                    return Err(Refusal::InProgress);
                }
                let has_old_steps = found.inherited_generation().is_some()
                    && self.log_of(&found).await?.inherited.began_at.is_some();
                if found.record.progress.status().is_some() || has_old_steps {
                    return Err(Refusal::Unfinished);
                }
                (KeyState::of(&found), found.bytes)
            }
            Some(Err((Unreadable::Sealed, entry))) if crate::record::is_finished(&entry.record) => {
                (KeyState::Sealed, entry.record)
            }
            Some(Err((unreadable, _))) => return Err(telemetry::unavailable(id, unreadable)),
        };
        if state != seen {
            return Ok(false);
        }
        // The next operation under this key must get other downstream keys.
        if let Some(pointer) = self.spend_log(id, Duration::ZERO).await? {
            let pointer = Pointer { is_forgotten: true, ..pointer }.encode();
            let put = Put::new(Pointer::place(id), &pointer, MEMORY)
                .condition(Condition::AbsentOrPrefix(&[]));
            calls.write(put).await.map_err(|error| refusal(id, error))?;
        }
        // A removal that was sent twice reports nothing removed, so the key is read again.
        let forgotten = calls.remove(id, &record).await.map_err(|error| refusal(id, error))?
            || calls.try_load(id, Source::Primary).await?.is_none();
        if forgotten {
            tracing::info!(%id, state = ?seen, "forgot an idempotency key");
        }
        Ok(forgotten)
    }

    /// An operator's calls go ahead of new keys, so that they work during a flood.
    fn calls(&self) -> Calls<'_> {
        self.engine.calls(Priority::Begun, Caller::NOBODY)
    }

    /// The key's log, up to the first link that does not open.
    async fn log_of(&self, found: &Loaded) -> Result<Log, Refusal> {
        let id = found.id;
        let first = match (
            found.record.progress.status(),
            found.inherited_generation(),
            &found.record.state,
        ) {
            (Some(status), ..) => Some(status.log),
            (None, Some(generation), _) => Some(generation.first_link(id)),
            (None, None, State::Answered(_) | State::Unstored(_) | State::Unrendered(_)) => {
                let pointer = self.calls().pointer(id, Source::Any).await?;
                pointer.filter(|(pointer, _)| !pointer.is_forgotten).map(|(pointer, _)| pointer.log)
            }
            (None, None, _) => None,
        };
        let mut log = Log::new(id, first.unwrap_or(id));
        if first.is_some() {
            let _opened = log.read(self.calls(), Source::Any).await?;
        }
        Ok(log)
    }

    /// Takes the values and the notes out of the log of a key that has ended, and that has
    /// `key_left` to live. Gives the pointer to that log, if there is one.
    async fn spend_log(
        &self,
        id: RecordId,
        key_left: Duration,
    ) -> Result<Option<Pointer>, Refusal> {
        let Some((pointer, _)) = self.calls().pointer(id, Source::Primary).await? else {
            return Ok(None);
        };
        let mut log = Log::new(id, pointer.log);
        let _opened = log.read(self.calls(), Source::Primary).await?;
        // The key may have been taken for a new operation since, whose log this then is.
        let now = self.calls().try_load(id, Source::Primary).await?.and_then(Result::ok);
        if now.is_some_and(|now| {
            now.record.progress.status().is_some_and(|status| status.log == pointer.log)
        }) {
            return Ok(None);
        }
        log.spend(self.calls(), self.engine.spent_lifetime(key_left, Duration::ZERO), false)
            .await?;
        Ok(Some(pointer))
    }
}
