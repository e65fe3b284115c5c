//! Lets support staff look at a key and settle it.

use std::{collections::HashSet, fmt, time::Duration};

use bytes::Bytes;
use http::{Method, StatusCode};
use serde::Serialize;

use crate::{
    engine::{
        decide,
        steps::{index::Sighting, log::Reading, recovery},
    },
    identity::{Fingerprint, Key, RecordId, Scope, Target},
    record::{self, State, Token, Unreadable, Vacancy},
    refusal::Refusal,
    store::{Condition, Entry, Priority, Put, Source, Write},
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

/// An operation that has begun its [`Steps`](crate::Steps) and has no response yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Its record's id, for [`Operation::with_id`].
    pub id: RecordId,
    /// The method and the route's pattern, such as `POST /orders/{id}/pay`.
    pub route: String,
    /// `Running`, `Released` or `Crashed`.
    pub state: KeyState,
    /// The time since its first step began, by the instances' clocks.
    pub age: Duration,
    /// How many times recovery has started on it.
    pub recoveries: u32,
}

/// What the store knows of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// How far the operation got.
    pub state: KeyState,
    /// How long until the key is as new.
    pub expires_in: Duration,
    /// The names of its finished [`Steps`](crate::Steps), in order.
    pub steps: Vec<String>,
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
    /// The handler's response, with this status, is replayed.
    Done(StatusCode),
    /// The handler answered with this status, but the response could not be stored.
    NotStored(StatusCode),
    /// The handler finished, but its record is encrypted and does not open.
    Sealed,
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
        RecordId::new(&self.engine.namespace, scope, target, &key.clone()?)
    }

    /// Looks at a key without changing it. `None` if it is new or has expired, or if it is held by
    /// a `Tx` that has yet to commit.
    pub async fn inspect(&self, operation: &Operation) -> Result<Option<Inspection>, Refusal> {
        let id = self.record_id(operation)?;
        let Some((state, entry)) = self.look_up(id).await? else { return Ok(None) };
        let steps = Reading::of(&self.engine, id, record::owner(&entry.record)).await?.steps;
        Ok(Some(Inspection { state, expires_in: entry.remaining, steps }))
    }

    /// The namespace's operations that have begun their [`Steps`](crate::Steps) and have no
    /// response yet, oldest first. It reads the store once for each.
    pub async fn unfinished(&self) -> Result<Vec<Unfinished>, Refusal> {
        let mut seen = HashSet::new();
        let mut sightings = self.engine.survey().await?;
        sightings.retain(|sighting| seen.insert(sighting.listing.id));
        let describe = |Sighting { listing, idle }| Unfinished {
            id: listing.id,
            state: match idle.map(|idle| idle.vacancy) {
                None => KeyState::Running,
                Some(Vacancy::Crashed) => KeyState::Crashed,
                Some(_) => KeyState::Released,
            },
            age: recovery::age(&listing),
            recoveries: listing.recoveries,
            route: listing.route,
        };
        Ok(sightings.into_iter().map(describe).collect())
    }

    /// Makes a key as new, so that its next copy runs, if it is still in the state that was `seen`.
    /// Says whether it did: a retry may have finished while someone looked into the case. Its
    /// recorded steps go with it.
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
    /// at once.
    pub async fn forget(&self, operation: &Operation, seen: KeyState) -> Result<bool, Refusal> {
        let id = self.record_id(operation)?;
        let entry = match self.look_up(id).await? {
            Some((KeyState::Running, _)) => return Err(Refusal::InProgress),
            Some((state, entry)) if state == seen => entry,
            _ => return Ok(false),
        };
        let log = Reading::of(&self.engine, id, record::owner(&entry.record)).await?;
        let failed = |error| telemetry::unavailable(id, error);
        let mut record = entry.record;
        if !log.is_empty() {
            // A takeover that is under way succeeds on an absent key, and would go on with a log
            // that is being erased. An open key stops it, and leads to no log.
            let open = record::vacant(Vacancy::Open, Token::random(), Fingerprint::NONE);
            let lifetime = self.engine.detached_timeout.max(self.engine.store_timeout);
            let put = Put::new(id, &open, lifetime).priority(Priority::Outcome);
            match self
                .engine
                .write(put.condition(Condition::AbsentOrPrefix(&record)))
                .await
                .map_err(failed)?
            {
                Write::Blocked(found) if *found != *open => return Ok(false),
                _ => record = Bytes::from_owner(open),
            }
            log.erase(&self.engine, id).await?;
        }
        // A removal that was sent twice reports nothing removed, so the key is read again.
        let forgotten = self.engine.remove(id, &record).await.map_err(failed)?
            || !log.is_empty()
            || self.look_up(id).await?.is_none();
        if forgotten {
            tracing::info!(%id, state = ?seen, "forgot an idempotency key");
        }
        Ok(forgotten)
    }

    async fn look_up(&self, id: RecordId) -> Result<Option<(KeyState, Entry)>, Refusal> {
        let entry = self
            .engine
            .read(id, Source::Any)
            .await
            .map_err(|error| telemetry::unavailable(id, error))?;
        let Some(entry) = entry else { return Ok(None) };
        let state = match self.engine.open(id, entry.record.clone()).map(|record| record.state) {
            Ok(State::Running { ttl, .. }) if decide::is_leased(ttl, entry.remaining) => {
                KeyState::Running
            }
            Ok(State::Running { .. } | State::Vacant(Vacancy::Crashed)) => KeyState::Crashed,
            Ok(State::Vacant(Vacancy::Released | Vacancy::Open)) => KeyState::Released,
            Ok(State::Answered(answer)) => KeyState::Done(answer.status),
            Ok(State::Unstored(answer)) => KeyState::NotStored(answer.status),
            Err(Unreadable::Sealed) => KeyState::Sealed,
            Err(unreadable) => return Err(telemetry::unavailable(id, unreadable)),
        };
        Ok(Some((state, entry)))
    }
}
