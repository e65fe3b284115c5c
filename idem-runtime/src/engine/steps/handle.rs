//! What a handler sees of its steps.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::{Instrument, Span, field::Empty};
use uuid::Uuid;

use super::{
    names::MAX_NAME_BYTES,
    session::Session,
    slot::{Moment, StepsSlot, Stop},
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
        link::{Content, Step},
        status::Phase,
    },
    refusal::Refusal,
    store::{Commit, Priority},
};

const MAX_LABELS: usize = 8;
const MAX_LABEL_NAME_BYTES: usize = 64;
const MAX_LABEL_VALUE_BYTES: usize = 256;

#[doc = include_str!("steps.md")]
pub struct Steps(pub(super) Arc<StepsSlot>);

impl Steps {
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
        if !slot.or_stop(reach(slot, name, &span)).await {
            slot.or_stop(prepare(slot, true).instrument(span.clone())).await;
            let json = values::encode(&step(self.key(name)).instrument(span.clone()).await?);
            slot.or_stop(record_call(slot, name, json).instrument(span.clone())).await;
        }
        Ok(self.value(name).instrument(span).await)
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
        if !slot.or_stop(reach(slot, name, &span)).await {
            let (transaction, mut tx) = TransactionSlot::with_tx::<X>();
            let lent = slot.or_stop(begin(slot, &transaction).instrument(span.clone())).await;
            // The `Tx` is dropped with this future, so that the transaction can be recalled.
            let run = async move {
                let value = step(&mut tx).await?;
                // A value that does not read back would fail every retry, so it must not commit.
                let json = values::encode(&value)
                    .and_then(|json| values::decode::<T>(&json).map(|_| json));
                Ok((json, undoes_writes(&value)))
            };
            let result = slot.or_stop(lent.in_time(run).instrument(span.clone())).await;
            match result {
                Ok((json, undoes)) => {
                    slot.or_stop(commit(slot, lent, name, json, undoes).instrument(span.clone()))
                        .await
                }
                Err(error) => {
                    lent.abort().await;
                    return Err(error);
                }
            }
        }
        Ok(self.value(name).instrument(span).await)
    }

    /// The value of the step `name`, if that has finished. This is how a recovery or undo function
    /// gets what it needs.
    ///
    /// For a [`run`](Self::run) step, `None` does not mean that nothing happened: the process may
    /// have died between the call and its checkpoint. Its [`key`](Self::key) finds the effect.
    ///
    /// Like a step, it stops the try with 500 if the value does not read as a `T`.
    pub async fn recorded<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let (slot, session) = (&*self.0, self.0.session());
        let decode =
            |json: &[u8]| values::decode::<T>(json).map_err(|fault| misused(session, name, fault));
        let read = async {
            let Some((json, is_resolved)) = checkpoint_of(session, name).await? else {
                return Ok(None);
            };
            if is_resolved {
                // Once code has read an operator's value, nobody may give another.
                decode(&json).map(drop)?;
                slot.uncancellable(session.append(finished(session, name, Some(json.clone()))))
                    .await?;
            }
            decode(&json).map(Some)
        };
        slot.or_stop(read).await
    }

    /// The idempotency key that the [`run`](Self::run) step `name` gets, on every try.
    ///
    /// An undo function uses it to look up the effect of a step that has no value.
    pub fn key(&self, name: &str) -> Uuid {
        let session = self.0.session();
        let seed =
            session.seed().expect("the seed is checked before any handler or function starts");
        attempt::downstream_key(seed, session.state.lock().names.label(name))
    }

    /// Whether the response has been stored with [`Continue`](crate::Continue).
    ///
    /// A recovery function is also called for a handler that never got so far. This tells it to
    /// return that response first, and to do what follows the response when it is called again.
    pub fn is_continuing(&self) -> bool {
        let state = self.0.session().state.lock();
        state.status.as_ref().is_some_and(|status| status.phase == Phase::Continuing)
    }

    /// Says that the step `name` was called `former` before a deploy. Call it before that step, in
    /// the handler and in its recovery and undo functions.
    ///
    /// A value that was recorded under either name is found, and the step keeps its former
    /// [`key`](Self::key). After a further rename, add a call and keep this one. Removing a call
    /// changes that key, so do that only while no operation of the route is unfinished.
    pub fn renamed(&mut self, former: &str, name: &str) {
        self.0.session().state.lock().names.rename(former, name);
    }

    /// Puts a label on the operation, such as an order number, by which an operator can find it. It
    /// is stored before the next step starts, or when the try ends.
    ///
    /// An operation has eight labels at most, with 64 bytes for a name and 256 for a value. A label
    /// past those limits is left out, and that is logged.
    pub fn label(&mut self, name: &str, value: impl fmt::Display) {
        let (session, value) = (self.0.session(), value.to_string());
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

    /// Makes the `Ok` value of [`once`](crate::Once::run_with_steps) a final refusal, as a 4xx is
    /// for a handler. The value is stored and returned, and the undo function runs.
    pub fn refuse(&mut self) {
        self.0.session().state.lock().refuses = true;
    }

    /// The first run gets its value from the record too, so that it sees what a retry would.
    async fn value<T: DeserializeOwned>(&self, name: &str) -> T {
        self.recorded(name).await.expect("the step has just been found or recorded")
    }

    /// Lets the steps so far be replayed, as they are on a retry.
    #[cfg(feature = "testing")]
    pub(crate) fn start_over(&mut self) {
        self.0.session().state.lock().names.start_over();
    }

    /// Goes on as after a response with `Continue`.
    #[cfg(feature = "testing")]
    pub(crate) async fn start_continuing(&mut self) {
        self.0.or_stop(self.0.session().begin()).await;
        self.0.session().enter(Phase::Continuing);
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

/// Says whether the step has a checkpoint.
async fn reach(slot: &StepsSlot, name: &str, span: &Span) -> Result<bool, Refusal> {
    let session = slot.session();
    let log = session.log.lock().await;
    let reached = session.state.lock().names.reach(&log, name);
    let is_recorded = reached.map_err(|fault| misused(session, name, fault))?;
    span.record("outcome", if is_recorded { "replayed" } else { "ran" });
    Ok(is_recorded)
}

/// The step's JSON, and whether only an operator has vouched for it.
async fn checkpoint_of(session: &Session, name: &str) -> Result<Option<(Bytes, bool)>, Refusal> {
    let log = session.log.lock().await;
    let step = session.state.lock().names.read(&log, name);
    let Some(Step { value, is_resolved, .. }) = step else { return Ok(None) };
    let unrecorded =
        || misused(session, name, "has run, but its value could not be recorded".into());
    Ok(Some((value.clone().ok_or_else(unrecorded)?, *is_resolved)))
}

/// Does what must be done before a step may have an effect. A call may have one without a checkpoint.
async fn prepare(slot: &StepsSlot, is_call: bool) -> Result<(), Stop> {
    let session = slot.session();
    session.check_time()?;
    session.begin().await?;
    let is_first_call = is_call && !session.has_effects();
    let starts_recovery = {
        let state = session.state.lock();
        state.is_recovery
            && state
                .status
                .as_ref()
                .is_some_and(|it| it.phase == Phase::Forward && !it.is_recovering)
    };
    if is_first_call || starts_recovery {
        session.change(|status| {
            status.has_called |= is_first_call;
            status.is_recovering |= starts_recovery;
        });
    }
    let ready = async {
        slot.uncancellable(session.save()).await?;
        session.confirm_lease().await?;
        session.check_time()
    };
    ready.await.inspect_err(|_| {
        // The call will not be made, so there is nothing to recover, undo or park.
        if is_first_call {
            session.change(|status| status.has_called = false);
        }
    })
}

async fn begin<'a>(
    slot: &'a StepsSlot,
    transaction: &'a TransactionSlot,
) -> Result<Lent<'a>, Stop> {
    let session = slot.session();
    let (engine, task) = (session.engine(), &session.lease.task);
    engine.transactions()?;
    prepare(slot, false).await?;
    let priority = match session.calls().priority() {
        Priority::Begun if !session.has_effects() => Priority::New,
        priority => priority,
    };
    let opened = engine.open_transaction(task.policy.lease, priority, task.caller()).await?;
    let lent = Lent::new(engine, transaction, opened, task.policy.lease).await?;
    session.discount_first_wait();
    if let Err(out_of_time) = session.check_time() {
        lent.abort().await;
        return Err(out_of_time);
    }
    Ok(lent)
}

/// A value that cannot be stored is logged, and its step is recorded without it.
async fn record_call(
    slot: &StepsSlot,
    name: &str,
    json: Result<Bytes, String>,
) -> Result<(), Refusal> {
    let session = slot.session();
    let json = json.map_err(|fault| misused(session, name, fault)).ok();
    slot.pass(name, Moment::BeforeCheckpoint)?;
    slot.uncancellable(session.append(finished(session, name, json))).await?;
    recorded(slot, name).await
}

async fn commit(
    slot: &StepsSlot,
    lent: Lent<'_>,
    name: &str,
    json: Result<Bytes, String>,
    undo_writes: bool,
) -> Result<(), Refusal> {
    let session = slot.session();
    let json = json.map_err(|fault| misused(session, name, fault + ", so its writes are undone"));
    let json = match json.and_then(|json| slot.pass(name, Moment::BeforeCheckpoint).map(|()| json))
    {
        Ok(json) => json,
        Err(refusal) => {
            lent.abort().await;
            return Err(refusal);
        }
    };
    let (transaction, mut log) = (lent.recall()?, session.log.lock().await);
    let stored = log.prepare(&session.engine().codec, finished(session, name, Some(json)));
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
    recorded(slot, name).await
}

fn finished(session: &Session, name: &str, value: Option<Bytes>) -> Content {
    Content::Step(Step {
        name: name.to_owned(),
        at: session.lease.age(),
        value,
        is_resolved: false,
    })
}

/// Counts the name of a step that has just been recorded as used.
async fn recorded(slot: &StepsSlot, name: &str) -> Result<(), Refusal> {
    reach(slot, name, &Span::none()).await?;
    slot.pass(name, Moment::AfterCheckpoint)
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
