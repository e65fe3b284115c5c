//! What a handler sees of its steps.

use std::{
    fmt,
    ops::ControlFlow::{Break, Continue},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;
use uuid::Uuid;

use super::{
    beginning::EarlierUse,
    commit,
    method::{self, Started},
    saga::Saga,
    slot::{Context, StepsSlot},
    step::{Kind, reach, value_of},
    values,
};
use crate::{
    engine::{
        attempt,
        transaction::slot::{AnyTx, TransactionSlot},
    },
    record::status::Phase,
    refusal::Refusal,
    telemetry,
};

const MAX_LABELS: usize = 8;
const MAX_LABEL_NAME_BYTES: usize = 64;
const MAX_LABEL_VALUE_BYTES: usize = 256;

#[doc = include_str!("steps.md")]
pub struct Steps(pub(super) Arc<StepsSlot>);

impl Steps {
    /// Records `saga`, calls its [`run`](Saga::run), and gives its answer, be that finished or refused.
    ///
    /// A retry gets the value that was recorded first, and the answer once there is one. So let
    /// every retry reach this call: check what can change, such as the stock, within the saga.
    ///
    /// # Errors
    ///
    /// [`Refusal::TryAgain`] after a [`Failure`](crate::Failure), or [`Refusal::Parked`]. The client
    /// gets that refusal, whatever the handler makes of it.
    ///
    /// The handler is stopped with 409 if the saga's [subject](Saga::subject) is taken. It is stopped
    /// with 500 if the saga is not [registered](crate::Idempotency::saga), or
    /// if it has called a step of its own before.
    pub async fn start<S: Saga>(mut self, saga: S) -> Result<S::Answer, Refusal> {
        let slot = Arc::clone(&self.0);
        let session = match slot.context() {
            Context::Owner(session) => session,
            Context::Rendering(rendering) => {
                let answer =
                    async { values::decode(&rendering.json).or(Err(Refusal::Misconfigured)) };
                let answer = slot.or_stop(answer).await;
                rendering.is_read.store(true, SeqCst);
                return Ok(answer);
            }
            Context::DryRun(_) => return Err(Refusal::Misconfigured),
        };
        let checked = async {
            let name = std::any::type_name::<S>();
            let registered = session.engine().setup.sagas.get::<S>().ok_or_else(|| {
                telemetry::misconfigured(format_args!(
                    "the saga is not registered: add `.saga::<{name}>(state)` to the `Idempotency`"
                ))
            })?;
            let value = values::encode_readable(&saga)
                .map_err(|fault| telemetry::misconfigured(format_args!("`{name}` {fault}")))?;
            Ok::<_, Refusal>(Started { saga: registered, value, subject: saga.subject() })
        };
        let started = slot.or_stop(checked).await;
        let json = Box::pin(method::start(session, started, &mut self)).await?;
        values::decode(&json).map_err(telemetry::misconfigured)
    }

    /// Runs `step` unless it has a recorded value, and records its `Ok` value.
    ///
    /// The step runs at least once: a crash before the value is recorded runs it again. So pass
    /// its argument to the service that it calls, as an idempotency key. That is the
    /// [`key`](Self::key) for `name`, and is the same on every try.
    ///
    /// An `Err` is not recorded, and ends the try. To go on after a failure, return it inside `Ok`.
    pub async fn run<T, E>(
        &mut self,
        name: &str,
        step: impl AsyncFnOnce(Uuid) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let new = match reach(&self.0, name, Kind::Call).await {
            Break(value) => return Ok(value),
            Continue(new) => new,
        };
        let (key, call) = new.start_call().await;
        let json = values::encode(&step(key).instrument(new.span.clone()).await?);
        drop(call);
        Ok(new.record(json).await)
    }

    /// Asks whether something outside has happened, unless that is recorded. `check` gives
    /// `Ok(Some(value))`, which is recorded, or `Ok(None)` for "not yet". It must change nothing.
    ///
    /// After `None`, return: [`Outcome::Waiting`](crate::Outcome::Waiting) from `run`, or `Ok(())` from
    /// `then` or `undo`. The saga then holds no lease, task or connection. Idem calls the method again
    /// on a [wake](crate::Subject::wake), on the client's retry, and by itself at growing intervals.
    ///
    /// `limit` counts from the first check, and is stored. Once it has passed, one more check is made.
    /// If that gives `None` too, `run` is undone, while `then` and `undo` are parked. An `Err` is no
    /// "not yet": it is tried again, and the saga is parked if no check succeeds for a whole `deadline`
    /// past the limit. The `deadline` starts anew once the value is there.
    ///
    /// Only a saga can wait. In a handler's own steps, this stops the handler with 500.
    pub async fn wait<T, E>(
        &mut self,
        name: &str,
        limit: Duration,
        check: impl AsyncFnOnce() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let new = match reach(&self.0, name, Kind::Wait).await {
            Break(value) => return Ok(Some(value)),
            Continue(new) => new,
        };
        let asked_at = new.start_check(limit).await;
        let json = check().instrument(new.span.clone()).await?.map(|value| values::encode(&value));
        let Some(json) = json else {
            new.note_not_yet(asked_at);
            return Ok(None);
        };
        Ok(Some(new.record(json).await))
    }

    /// Runs `step` in a transaction unless it has a recorded value. Its writes commit exactly once,
    /// together with its `Ok` value. An `Err` undoes them, and ends the try.
    ///
    /// Name the store's `Tx` as the closure's argument: `async |tx: &mut Tx| …`. Call no other
    /// service there, since no rollback undoes that.
    pub async fn commit<X, T, E>(
        &mut self,
        name: &str,
        step: impl AsyncFnOnce(&mut X) -> Result<T, E>,
    ) -> Result<T, E>
    where
        X: AnyTx,
        T: Serialize + DeserializeOwned,
    {
        self.in_transaction(name, step, |_| false).await
    }

    /// As [`commit`](Self::commit), for a step whose failure the handler goes on from, such as
    /// "sold out" or a unique violation.
    ///
    /// `Ok(Err(failure))` undoes the step's writes and records the failure, so every retry takes
    /// the same branch. The outer `Err` is still for what is worth another try.
    pub async fn try_commit<X, T, F, E>(
        &mut self,
        name: &str,
        step: impl AsyncFnOnce(&mut X) -> Result<Result<T, F>, E>,
    ) -> Result<Result<T, F>, E>
    where
        X: AnyTx,
        T: Serialize + DeserializeOwned,
        F: Serialize + DeserializeOwned,
    {
        self.in_transaction(name, step, Result::is_err).await
    }

    async fn in_transaction<X, T, E>(
        &mut self,
        name: &str,
        step: impl AsyncFnOnce(&mut X) -> Result<T, E>,
        undoes_writes: fn(&T) -> bool,
    ) -> Result<T, E>
    where
        X: AnyTx,
        T: Serialize + DeserializeOwned,
    {
        let new = match reach(&self.0, name, Kind::Commit).await {
            Break(value) => return Ok(value),
            Continue(new) => new,
        };
        let (transaction, mut tx) = TransactionSlot::with_tx::<X>();
        let lent = new.or_stop(commit::begin(&new, &transaction)).await;
        // The `Tx` is dropped with this future, so that the transaction can be recalled.
        let run = async move {
            let value = step(&mut tx).await?;
            // A value that does not read back would fail every retry, so it must not commit.
            Ok((values::encode_readable(&value), undoes_writes(&value)))
        };
        match new.slot.or_stop(lent.in_time(run).instrument(new.span.clone())).await {
            Ok((json, undoes)) => new.or_stop(commit::finish(&new, lent, json, undoes)).await,
            Err(error) => {
                lent.abort().await;
                return Err(error);
            }
        }
        Ok(new.value().await)
    }

    /// The value of the step `name`, if that has finished. This is how a saga's `then` and `undo`
    /// learn what its `run` has done. The name is looked for in `run` first, and then in `then`.
    ///
    /// For a [`run`](Self::run) step, `None` does not mean that nothing happened: the process may
    /// have died between the call and its checkpoint. Its [`key`](Self::key) finds the effect.
    /// An undo that gets `None` for such a call has failed unless it asks for that key.
    ///
    /// Like a step, it stops the try with 500 if the value does not read as a `T`.
    pub async fn recorded<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        if let Context::DryRun(run) = self.0.context() {
            return self.0.or_stop(async { run.recorded(name) }).await;
        }
        let (slot, session) = (&*self.0, self.0.session()?);
        let read = async {
            let step =
                session.with(|this_try, state| this_try.names.any(&state.log, name).cloned());
            match step {
                Some(step) => value_of(slot, session, step).await.map(Some),
                None => Ok(None),
            }
        };
        slot.or_stop(read).await
    }

    /// The idempotency key that the step `name` of a handler or of a saga's `run` gets, on every try.
    /// For a step of `then`, put `then/` before its name.
    ///
    /// An undo uses it to look up the effect of a step that has no value. Take it before the step that
    /// makes the lookup, whose closure cannot borrow `self`.
    pub fn key(&self, name: &str) -> Uuid {
        if let Context::DryRun(run) = self.0.context() {
            return attempt::downstream_key(run.seed, &run.names.lock().key_label(name));
        }
        let label = self.0.session().map(|session| {
            let this_try = &mut *session.this_try.lock();
            if this_try.earlier_use == EarlierUse::Unknown {
                this_try.earlier_use = EarlierUse::Assumed;
            }
            this_try.names.key_label(name)
        });
        attempt::downstream_key(self.seed(), label.as_deref().unwrap_or(name))
    }

    fn seed(&self) -> [u8; 16] {
        match self.0.context() {
            Context::Owner(session) => session.seed().expect("it is checked before any try starts"),
            Context::Rendering(rendering) => rendering.seed,
            Context::DryRun(run) => run.seed,
        }
    }

    /// Says that the step `name` was called `former` before a deploy. Call it before that step,
    /// in each method of the saga that names it. The other methods also know what `run` has declared,
    /// but only for an operation that `run` has tried since the deploy.
    ///
    /// A value that was recorded under either name is found, and the step keeps its former
    /// [`key`](Self::key). After a further rename, add a call and keep this one. Removing a call
    /// changes that key, so do that only while no operation of the route is unfinished.
    pub fn renamed(&mut self, former: &str, name: &str) {
        if let Context::DryRun(run) = self.0.context() {
            run.names.lock().former.insert(name.to_owned(), former.to_owned());
        }
        let Some(session) = self.0.session() else { return };
        session.with(|this_try, state| {
            this_try.names.former.insert(name.to_owned(), former.to_owned());
            if state.status.phase == Phase::Forward {
                let earlier =
                    state.status.naming.renames.insert(name.to_owned(), former.to_owned());
                this_try.is_unsaved |= earlier.as_deref() != Some(former);
            }
        });
    }

    /// Puts a label on the operation, such as an order number, by which an operator can find it. It
    /// is stored before the next step starts, or when the try ends.
    ///
    /// An operation has eight labels at most, with 64 bytes for a name and 256 for a value. A label
    /// past those limits is left out, and that is logged.
    pub fn label(&mut self, name: &str, value: impl fmt::Display) {
        let (Some(session), value) = (self.0.session(), value.to_string()) else { return };
        let this_try = &mut *session.this_try.lock();
        let labels = &mut session.hold.state.lock().status.labels;
        let has_room = labels.len() < MAX_LABELS || labels.contains_key(name);
        if !has_room || name.len() > MAX_LABEL_NAME_BYTES || value.len() > MAX_LABEL_VALUE_BYTES {
            let name = &name[..name.floor_char_boundary(MAX_LABEL_NAME_BYTES)];
            return tracing::error!(
                name,
                "left out a label: there may be 8, with 64 bytes for a name and 256 for a value"
            );
        }
        this_try.is_unsaved |= labels.insert(name.to_owned(), value.clone()) != Some(value);
    }

    /// Goes on as a new try of `phase` would, to which the steps so far are no fault.
    #[cfg(feature = "testing")]
    pub(crate) fn start_over(&mut self, phase: Phase) {
        use super::names::{Names, prefix};
        if let Some(session) = self.0.session() {
            session.this_try.lock().names = Names::lenient(prefix(phase));
        }
    }

    /// The step of this try that has no value, if there is one.
    #[cfg(feature = "testing")]
    pub(crate) fn unrecorded(&self) -> Option<String> {
        self.0.session()?.this_try.lock().names.unrecorded.clone()
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        self.0.give_back();
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").finish_non_exhaustive()
    }
}
