//! What a handler sees of its steps.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::{Instrument, Span, field::Empty};
use uuid::Uuid;

use super::{
    method,
    names::{Fault, MAX_NAME_BYTES},
    saga::Saga,
    session::{SagaTry, Session},
    slot::{Context, Moment, StepsSlot, Stop},
    values,
};
use crate::{
    engine::{
        attempt,
        transaction::{
            Lent,
            slot::{AnyTx, TransactionSlot},
        },
    },
    record::{
        link::{Content, Origin, Step},
        status::{Doubt, Phase},
    },
    refusal::Refusal,
    store::{Commit, Priority},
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
    /// The handler is stopped with 500 if the saga is not [registered](crate::Idempotency::saga), or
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
        };
        let checked = async {
            let name = std::any::type_name::<S>();
            let registered = session.engine().functions.sagas.get::<S>().ok_or_else(|| {
                telemetry::misconfigured(format_args!(
                    "the saga is not registered: add `.saga::<{name}>(state)` to the `Idempotency`"
                ))
            })?;
            let value = values::encode_readable(&saga)
                .map_err(|fault| telemetry::misconfigured(format_args!("`{name}` {fault}")))?;
            Ok::<_, Refusal>((registered, value))
        };
        let (registered, value) = slot.or_stop(checked).await;
        let json = Box::pin(method::start(session, &registered, value, &mut self)).await?;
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
        let (slot, span) = (&*self.0, step_span(name));
        let session = slot.or_stop(owner(slot)).await;
        if !slot.or_stop(reach(session, name, &span)).await {
            // The store's futures are large. Unboxed, they would be in the frame of each caller of a
            // step, and a debug build would run out of stack.
            slot.or_stop(Box::pin(prepare(slot, session, name, true)).instrument(span.clone()))
                .await;
            let label = session.state.lock().names.own_key_label(name);
            let key = attempt::downstream_key(self.seed(), &label);
            let call = InDoubt::begin(session, name);
            let json = values::encode(&step(key).instrument(span.clone()).await?);
            drop(call);
            slot.or_stop(Box::pin(record_call(slot, session, name, json)).instrument(span.clone()))
                .await;
        }
        Ok(slot.or_stop(own_value(slot, session, name).instrument(span)).await)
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
        let (slot, span) = (&*self.0, step_span(name));
        let session = slot.or_stop(owner(slot)).await;
        if !slot.or_stop(reach(session, name, &span)).await {
            let (transaction, mut tx) = TransactionSlot::with_tx::<X>();
            let lent = slot
                .or_stop(
                    Box::pin(begin(slot, session, name, &transaction)).instrument(span.clone()),
                )
                .await;
            // The `Tx` is dropped with this future, so that the transaction can be recalled.
            let run = async move {
                let value = step(&mut tx).await?;
                // A value that does not read back would fail every retry, so it must not commit.
                Ok((values::encode_readable(&value), undoes_writes(&value)))
            };
            let result = slot.or_stop(lent.in_time(run).instrument(span.clone())).await;
            match result {
                Ok((json, undoes)) => {
                    slot.or_stop(
                        Box::pin(commit(slot, session, lent, name, json, undoes))
                            .instrument(span.clone()),
                    )
                    .await
                }
                Err(error) => {
                    lent.abort().await;
                    return Err(error);
                }
            }
        }
        Ok(slot.or_stop(own_value(slot, session, name).instrument(span)).await)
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
        let (slot, session) = (&*self.0, self.0.session()?);
        let read = async {
            let log = session.log.lock().await;
            let step = session.state.lock().names.any(&log, name).cloned();
            drop(log);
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
    /// An undo uses it to look up the effect of a step that has no value.
    pub fn key(&self, name: &str) -> Uuid {
        let label = self.0.session().map(|session| session.state.lock().names.key_label(name));
        attempt::downstream_key(self.seed(), label.as_deref().unwrap_or(name))
    }

    fn seed(&self) -> [u8; 16] {
        match self.0.context() {
            Context::Owner(session) => session.seed().expect("it is checked before any try starts"),
            Context::Rendering(rendering) => rendering.seed,
        }
    }

    /// Says that the step `name` was called `former` before a deploy. Call it before that step.
    /// What a saga's `run` declares also holds for `recorded` and `key` in its other methods.
    ///
    /// A value that was recorded under either name is found, and the step keeps its former
    /// [`key`](Self::key). After a further rename, add a call and keep this one. Removing a call
    /// changes that key, so do that only while no operation of the route is unfinished.
    pub fn renamed(&mut self, former: &str, name: &str) {
        let Some(session) = self.0.session() else { return };
        let state = &mut *session.state.lock();
        state.names.former.insert(name.to_owned(), former.to_owned());
        if let Some(status) = state.status.as_mut().filter(|it| it.phase == Phase::Forward) {
            let earlier = status.renames.insert(name.to_owned(), former.to_owned());
            state.is_unsaved |= earlier.as_deref() != Some(former);
        }
    }

    /// Puts a label on the operation, such as an order number, by which an operator can find it. It
    /// is stored before the next step starts, or when the try ends.
    ///
    /// An operation has eight labels at most, with 64 bytes for a name and 256 for a value. A label
    /// past those limits is left out, and that is logged.
    pub fn label(&mut self, name: &str, value: impl fmt::Display) {
        let (Some(session), value) = (self.0.session(), value.to_string()) else { return };
        let state = &mut *session.state.lock();
        let labels = state.status.as_mut().map_or(&mut state.labels, |status| &mut status.labels);
        let has_room = labels.len() < MAX_LABELS || labels.contains_key(name);
        if !has_room || name.len() > MAX_LABEL_NAME_BYTES || value.len() > MAX_LABEL_VALUE_BYTES {
            let name = &name[..name.floor_char_boundary(MAX_LABEL_NAME_BYTES)];
            return tracing::error!(
                name,
                "left out a label: there may be 8, with 64 bytes for a name and 256 for a value"
            );
        }
        state.is_unsaved |= labels.insert(name.to_owned(), value.clone()) != Some(value);
    }

    /// Goes on as a new try of `phase` would, to which the steps so far are no fault.
    #[cfg(feature = "testing")]
    pub(crate) fn start_over(&mut self, phase: Phase) {
        use super::names::{Names, prefix};
        if let Some(session) = self.0.session() {
            session.state.lock().names = Names::lenient(prefix(phase));
        }
    }

    /// The step of this try that has no value, if there is one.
    #[cfg(feature = "testing")]
    pub(crate) fn unrecorded(&self) -> Option<String> {
        self.0.session()?.state.lock().names.unrecorded.clone()
    }
}

fn step_span(name: &str) -> Span {
    tracing::info_span!("step", name = shortened(name), outcome = Empty)
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

fn misused(session: &Session, name: &str, fault: String) -> Refusal {
    let sentence = format!("the step {:?} {fault}", shortened(name));
    tracing::error!(id = %session.id(), "{sentence}");
    session.state.lock().misuse = Some(sentence);
    Refusal::Misconfigured
}

/// The session of a try that may run steps.
async fn owner(slot: &StepsSlot) -> Result<&Session, Refusal> {
    let is_in_saga = |session: &Session| matches!(session.state.lock().saga, SagaTry::Running);
    slot.session().filter(|session| is_in_saga(session) || !session.needs_saga()).ok_or_else(|| {
        telemetry::misconfigured(
            "only a saga can go on with this operation, and the handler calls a step itself: call \
             `Steps::start`, with a saga that has the route in its `TAKES_OVER` if need be",
        )
    })
}

/// Says whether the step has a checkpoint.
async fn reach(session: &Session, name: &str, span: &Span) -> Result<bool, Refusal> {
    let log = session.log.lock().await;
    let reached = {
        let (state, no_doubt) = (&mut *session.state.lock(), Doubt::default());
        let doubt = state.status.as_ref().map_or(&no_doubt, |status| &status.doubt);
        let reached = state.names.reach(&log, doubt, name);
        state.has_strayed |= matches!(reached, Err(Fault::Strayed(_)));
        if let (Ok(true), Some(status)) = (&reached, &mut state.status) {
            for name in state.names.all_stored(name) {
                status.doubt.steps.remove(&name);
                status.rolled_back.remove(&name);
            }
        }
        reached
    };
    let is_recorded = reached
        .map_err(|(Fault::Misuse(fault) | Fault::Strayed(fault))| misused(session, name, fault))?;
    span.record("outcome", if is_recorded { "replayed" } else { "ran" });
    Ok(is_recorded)
}

/// The first run gets its value from the record too, so that it sees what a retry would.
async fn own_value<T: DeserializeOwned>(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
) -> Result<T, Refusal> {
    let log = session.log.lock().await;
    let step = session.state.lock().names.own(&log, name).cloned();
    drop(log);
    value_of(slot, session, step.ok_or(Refusal::Misconfigured)?).await
}

async fn value_of<T: DeserializeOwned>(
    slot: &StepsSlot,
    session: &Session,
    step: Step,
) -> Result<T, Refusal> {
    let decode = || {
        let json =
            step.value.as_ref().ok_or("has run, but its value could not be recorded".to_owned());
        json.and_then(|json| values::decode::<T>(json))
            .map_err(|fault| misused(session, &step.name, fault))
    };
    if step.is_given() {
        // Once code has read an operator's value, nobody may give another.
        decode().map(drop)?;
        let read = Step { at: session.lease.age(), origin: Origin::Ran, ..step.clone() };
        slot.uncancellable(Box::pin(session.append(Content::Step(read)))).await?;
    }
    decode()
}

/// Does what must be done before a step may have an effect. A call may have one without a checkpoint.
async fn prepare(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
    is_call: bool,
) -> Result<(), Stop> {
    session.check_time()?;
    session.begin().await?;
    let is_first_call = is_call && !session.has_effects().await;
    // A handler's operation follows its route, if a deploy has moved that.
    let has_moved = {
        let state = &mut *session.state.lock();
        let is_handlers = matches!(state.saga, SagaTry::NotStarted);
        state.status.iter_mut().for_each(|status| status.has_strayed = false);
        is_handlers && state.status.as_ref().is_some_and(|status| *status.route != *session.route)
    };
    if has_moved {
        session.change(|status| status.route = session.route.to_string());
    }
    // This call needs a save anyway, so even a crash within it leaves its name.
    let stored = session.state.lock().names.stored(name);
    if is_first_call {
        session.change(|status| {
            status.has_called = true;
            status.doubt.steps.insert(stored.clone());
        });
    }
    let ready = async {
        slot.uncancellable(session.record_saga()).await?;
        slot.uncancellable(session.save()).await?;
        session.confirm_lease().await?;
        session.check_time()?;
        session.pass(name, Moment::BeforeStart)
    };
    ready.await.inspect_err(|_| {
        // The call will not be made, so there is nothing to undo.
        if is_first_call {
            session.change(|status| {
                status.has_called = false;
                status.doubt.steps.remove(&stored);
            });
        }
    })
}

/// Keeps a call in doubt from its start until it has a checkpoint, and notes when it has ended.
/// The store learns of that with the next status.
struct InDoubt<'a>(&'a Session);

impl<'a> InDoubt<'a> {
    fn begin(session: &'a Session, name: &str) -> Self {
        let state = &mut *session.state.lock();
        if let Some(status) = &mut state.status {
            status.doubt.steps.insert(state.names.stored(name));
        }
        Self(session)
    }
}

impl Drop for InDoubt<'_> {
    fn drop(&mut self) {
        let now = self.0.lease.age();
        self.0.state.lock().status.iter_mut().for_each(|status| status.doubt.at = now);
    }
}

async fn begin<'a>(
    slot: &'a StepsSlot,
    session: &'a Session,
    name: &str,
    transaction: &'a TransactionSlot,
) -> Result<Lent<'a>, Stop> {
    let (engine, task) = (session.engine(), &session.lease.task);
    engine.transactions()?;
    prepare(slot, session, name, false).await?;
    let priority = match session.calls().priority() {
        Priority::Begun if !session.has_begun() => Priority::New,
        priority => priority,
    };
    let opened = engine.open_transaction(task.policy.lease, priority, task.caller()).await?;
    let lent = Lent::new(engine, transaction, opened, task.policy.lease).await?;
    session.discount_first_wait();
    if let Err(out_of_time) = session.check_time() {
        lent.abort().await;
        return Err(out_of_time);
    }
    let state = &mut *session.state.lock();
    if let Some(status) = &mut state.status {
        status.rolled_back.insert(state.names.stored(name));
    }
    Ok(lent)
}

/// A value that cannot be stored is logged, and its step is recorded without it.
async fn record_call(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
    json: Result<Bytes, String>,
) -> Result<(), Stop> {
    let json = json.map_err(|fault| misused(session, name, fault)).ok();
    session.pass(name, Moment::BeforeCheckpoint)?;
    slot.uncancellable(session.append(finished(session, name, json, Origin::Ran))).await?;
    // A try that crashed had got no further than the first call without a value.
    session.state.lock().status.iter_mut().for_each(|status| status.doubt.is_unnamed = false);
    after_checkpoint(session, name).await
}

async fn commit(
    slot: &StepsSlot,
    session: &Session,
    lent: Lent<'_>,
    name: &str,
    json: Result<Bytes, String>,
    undo_writes: bool,
) -> Result<(), Stop> {
    let json =
        json.map_err(|fault| misused(session, name, fault + ", so its writes are undone").into());
    let json =
        match json.and_then(|json| session.pass(name, Moment::BeforeCheckpoint).map(|()| json)) {
            Ok(json) => json,
            Err(stop) => {
                lent.abort().await;
                return Err(stop);
            }
        };
    let origin = if undo_writes { Origin::RolledBack } else { Origin::Ran };
    let (transaction, mut log) = (lent.recall()?, session.log.lock().await);
    let stored = log.prepare(&session.engine().codec, finished(session, name, Some(json), origin));
    let (id, record, lifetime) = (stored.id, Arc::clone(&stored.bytes), session.link_lifetime());
    let had_steps = std::mem::replace(&mut session.state.lock().may_have_steps, true);
    let record = Commit { id, record, lifetime, replaces: None, undo_writes };
    slot.uncancellable(lent.commit(transaction, Some(record))).await.inspect_err(|refusal| {
        // Any other failure may have come after the commit.
        if *refusal == Refusal::WritesRejected {
            session.state.lock().may_have_steps = had_steps;
        }
    })?;
    log.push(stored);
    drop((log, lent));
    after_checkpoint(session, name).await
}

fn finished(session: &Session, name: &str, value: Option<Bytes>, origin: Origin) -> Content {
    let name = session.state.lock().names.stored(name);
    Content::Step(Step { name, at: session.lease.age(), value, origin })
}

/// Counts the name of a step that has just been recorded as used.
async fn after_checkpoint(session: &Session, name: &str) -> Result<(), Stop> {
    reach(session, name, &Span::none()).await?;
    session.pass(name, Moment::AfterCheckpoint)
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
