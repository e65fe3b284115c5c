//! Makes a key as new.

use super::{KeyState, Operation};
use crate::{
    engine::{
        calls::refusal,
        key::LiveKey,
        legacy,
        operations::{
            amend::amend,
            state::{OperationState, load_unopened},
            write::Change,
        },
    },
    identity::RecordId,
    record::{State, Unreadable, status::Standing},
    refusal::Refusal,
    store::{Source, operations::Which},
    telemetry,
    web::idempotency::Idempotency,
};

impl Idempotency {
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
