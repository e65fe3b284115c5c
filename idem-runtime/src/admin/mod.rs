//! Lets support staff look at a key and settle it.

mod erase;
mod erase_later;
mod examine;
mod groups;
mod hooks;
mod listing;
mod many;
mod operator;
mod resolving;
pub(crate) mod subject;
pub(crate) mod summary;

use std::{fmt, time::Duration};

use http::{Method, StatusCode};
use serde::Serialize;

pub use self::{
    erase::Erasure,
    groups::{Group, GroupId, Groups},
    listing::{Count, Cursor, Filter, Listed, Overview},
    many::Many,
    operator::Operator,
    summary::{
        Event, History, Intervention, LastFailure, ParseError, RecordedStep, Seen, Summary, Wait,
    },
};
use crate::{
    engine::{
        calls::{Calls, refusal},
        key::LiveKey,
        legacy,
        operations::{
            amend::amend,
            state::{OperationState, load_unopened},
            write::Change,
        },
    },
    identity::{Caller, Identity, Key, RecordId, Scope, Target},
    record::{
        State, Unreadable, Vacancy,
        ending::{Cause, Ending},
        stage::Stage,
        status::{self, Standing},
    },
    refusal::Refusal,
    store::{
        Priority, Source,
        operations::{OperationId, Which},
    },
    telemetry,
    web::idempotency::Idempotency,
};

/// How many operations are read or written at once.
const AT_ONCE: usize = 16;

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
    /// One of the operations that a key has had.
    Exactly(OperationId),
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

    /// The operation that a log or [`list`](Idempotency::list) has named by its id.
    pub fn with_id(id: RecordId) -> Self {
        Self(Name::Id(id))
    }
}

/// Names the very operation that was seen, even if its key has been used again since.
impl From<Seen> for Operation {
    fn from(seen: Seen) -> Self {
        Self(Name::Exactly(seen.id))
    }
}

/// Leaves out the key and the scope's id, since this may end up in a log.
impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Operation");
        match &self.0 {
            Name::Key { method, .. } => fields.field("method", method),
            Name::Id(id) | Name::Exactly(OperationId { key: id, .. }) => fields.field("id", id),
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
    /// Its saga [waits](crate::Steps::wait) for something outside.
    Waiting,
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
    /// Only in a [`Summary`]: the operation has ended, and its key may have expired since.
    Ended,
}

impl KeyState {
    fn of_operation(state: &OperationState) -> Self {
        let has_crashed = state.status.failure.as_ref().is_some_and(|it| it.status.is_none());
        match state.status.stage() {
            Stage::Parked => Self::Parked,
            Stage::Ended => Self::Ended,
            _ if state.is_leased() => Self::Running,
            Stage::Undoing => Self::Undoing,
            Stage::Continuing => Self::Continuing,
            Stage::Waiting => Self::Waiting,
            Stage::Forward if has_crashed => Self::Crashed,
            Stage::Forward => Self::Released,
        }
    }

    /// For a key whose operation, if it names one, is not there.
    fn of_key(found: &LiveKey) -> Self {
        match (&found.record.state, found.vacancy()) {
            (State::Answered(answer), _) => Self::Done(answer.status),
            (State::Unstored(answer), _) => Self::NotStored(answer.status),
            (State::Unrendered(answer), _) => Self::Done(answer.ended.status()),
            (State::Operation(_), _) | (_, Some(Vacancy::Crashed)) => Self::Crashed,
            (_, Some(_)) => Self::Released,
            (_, None) => Self::Running,
        }
    }
}

impl Idempotency {
    /// The id under which the operation's record is stored and logged.
    pub fn record_id(&self, operation: &Operation) -> Result<RecordId, Refusal> {
        let (scope, method, name, key) = match &operation.0 {
            Name::Key { scope, method, name, key } => (scope, method, name, key),
            Name::Id(id) | Name::Exactly(OperationId { key: id, .. }) => return Ok(*id),
        };
        let target = match method {
            Some(method) => Target::Request { method: method.as_str(), path: name },
            None => Target::Once { name },
        };
        Ok(Identity::new(&self.engine.namespace, scope, target, &key.clone()?)?.id)
    }

    /// Looks at a key without changing it. `None` if it is new or has expired.
    pub async fn inspect(&self, operation: &Operation) -> Result<Option<Inspection>, Refusal> {
        // Unboxed, it would make a handler that calls this too large for a debug build's stack.
        Box::pin(self.inspect_key(self.record_id(operation)?)).await
    }

    async fn inspect_key(&self, id: RecordId) -> Result<Option<Inspection>, Refusal> {
        let calls = self.calls();
        let found = LiveKey::try_read(calls, id, Source::Any).await?;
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
        let ended = found.record.ended;
        let mut inspection = Inspection {
            ending: ended.map(|ended| ended.how),
            cause: ended.and_then(|ended| ended.cause),
            ..bare(KeyState::of_key(&found), found.remaining)
        };
        let events = match Box::pin(self.operation_under(&found)).await? {
            Some(state) if state.status.history().is_none() => {
                (inspection.state, inspection.cause) =
                    (KeyState::of_operation(&state), state.status.cause);
                state.log.events().collect()
            }
            Some(OperationState {
                status: status::Status { standing: Standing::Ended(it), .. },
                ..
            }) => it.events.unwrap_or_default(),
            _ if crate::record::is_finished(&found.bytes) => legacy::events(calls, id).await?,
            _ => Vec::new(),
        };
        for event in events {
            match event {
                status::Event::Step(name, _) => inspection.steps.push(name),
                status::Event::Note(note) => inspection.interventions.push(Intervention::of(&note)),
            }
        }
        Ok(Some(inspection))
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
        let (state, record) = match LiveKey::try_read(calls, id, Source::Primary).await? {
            None => return Ok(false),
            Some(Ok(found)) => {
                let operation = Box::pin(self.operation_under(&found)).await?;
                if found.is_leased()
                    || operation.as_ref().is_some_and(|it| it.is_leased() && it.status.is_active())
                {
                    return Err(Refusal::InProgress);
                }
                let is_lost =
                    operation.is_none() && matches!(found.record.state, State::Operation(_));
                if found.record.has_begun() && !is_lost || legacy::has_steps(calls, &found).await? {
                    return Err(Refusal::Unfinished);
                }
                (KeyState::of_key(&found), found.bytes)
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
        legacy::forget(calls, id).await?;
        if crate::record::may_end_an_operation(&record) {
            self.forget_operation(id).await?;
        }
        // A removal that was sent twice reports nothing removed, so the key is read again.
        let forgotten = calls.remove(id, &record).await.map_err(|error| refusal(id, error))?
            || LiveKey::try_read(calls, id, Source::Primary).await?.is_none();
        if forgotten {
            tracing::info!(%id, state = ?seen, "forgot an idempotency key");
        }
        Ok(forgotten)
    }

    /// An operator's calls go ahead of new keys, so that they work during a flood.
    fn calls(&self) -> Calls<'_> {
        self.engine.calls(Priority::Begun, Caller::NOBODY)
    }

    /// Notes in the history of the key's last operation that its answer is gone on purpose.
    async fn forget_operation(&self, key: RecordId) -> Result<(), Refusal> {
        let latest = load_unopened(self.calls(), Which::Key(key), Source::Primary).await?;
        let Some(Ok(latest)) = latest.map(|it| OperationState::open(&self.engine, it)) else {
            return Ok(());
        };
        let forget = |state: &mut OperationState| {
            let now = state.age();
            let Standing::Ended(history) = &mut state.status.standing else { return Ok(None) };
            if history.answer_until <= now {
                return Ok(None);
            }
            (history.answer_until, history.holds_subject) = (now, false);
            Ok(Some(Change::to(&state.status)))
        };
        amend(self.calls(), Which::Id(latest.id), forget).await.map(drop)
    }
}
