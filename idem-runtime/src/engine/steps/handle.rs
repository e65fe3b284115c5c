//! What a handler sees of its steps.

use std::{any::type_name, fmt, sync::Arc};

use bytes::Bytes;
use futures_util::future::try_join;
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{
    session::Session,
    slot::{Moment, StepsSlot},
};
use crate::{
    engine::transaction::{
        Lent,
        slot::{AnyTx, TransactionSlot},
    },
    record::step::{Content, Origin},
    refusal::Refusal,
    store::Commit,
};

const MAX_VALUE_BYTES: usize = 4 << 20;

#[doc = include_str!("steps.md")]
pub struct Steps(pub(super) Arc<StepsSlot>);

impl Steps {
    /// Runs `step` unless it has a recorded value, and records its `Ok` value.
    ///
    /// The step runs at least once: a crash before the value is recorded runs it again. So pass
    /// its argument to the service that it calls, as an idempotency key. That is the
    /// [`downstream_key`](crate::Attempt::downstream_key) for `name`, and is the same on every try.
    pub async fn run<T, E>(
        &mut self,
        name: &str,
        step: impl AsyncFnOnce(Uuid) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let (slot, session) = (&*self.0, self.0.session());
        if slot.or_stop(async { session.reach(name) }).await.is_none() {
            let origin = slot.or_stop(begin_run(slot)).await;
            let value = encode(session, name, step(session.attempt.downstream_key(name)).await?);
            slot.or_stop(async {
                slot.pass(name, Moment::BeforeCheckpoint)?;
                let checkpoint = session.checkpoint(finished(origin, name, value));
                slot.to_the_end(session.write(checkpoint)).await?;
                recorded(slot, name)
            })
            .await;
        }
        Ok(self.value(name).await)
    }

    /// Runs `step` in a transaction unless it has a recorded value. Its writes commit exactly once,
    /// together with its `Ok` value, and an `Err` undoes them.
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
        let (slot, session) = (&*self.0, self.0.session());
        if slot.or_stop(async { session.reach(name) }).await.is_none() {
            let (transaction, mut tx) = TransactionSlot::with_tx::<X>();
            let (origin, lent) = slot.or_stop(begin_commit(session, &transaction)).await;
            // The `Tx` is dropped with this future, so that the transaction can be recalled.
            let run = async move { step(&mut tx).await.map(|value| encode(session, name, value)) };
            let result = slot.or_stop(lent.in_time(run)).await;
            match result {
                Ok(value) => slot.or_stop(commit(slot, lent, origin, name, value)).await,
                Err(error) => {
                    lent.abort().await;
                    return Err(error);
                }
            }
        }
        Ok(self.value(name).await)
    }

    /// The value of the step `name`, if that has finished. This is how a recovery function gets
    /// what it needs.
    ///
    /// For a [`run`](Self::run) step, `None` does not mean that nothing happened: the process may
    /// have died between the call and its checkpoint. Run that step again to find out.
    ///
    /// Like a step, it stops the operation with 500 if the value does not read as a `T`.
    pub async fn recorded<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let session = self.0.session();
        let read = async {
            let Some(json) = session.recorded(name)? else { return Ok(None) };
            // serde's own message may quote the value, which must stay out of the log.
            serde_json::from_slice(&json).map(Some).map_err(|_| {
                let expected = type_name::<T>();
                session
                    .misused(name, format_args!("has a value that does not read as `{expected}`"))
            })
        };
        self.0.or_stop(read).await
    }

    /// The first run gets its value from the record too, so that it sees what a retry would.
    async fn value<T: DeserializeOwned>(&self, name: &str) -> T {
        self.recorded(name).await.expect("the step has just been found or recorded")
    }
}

/// The first `run` is noted in the log, so that recovery hears of it even if it never finishes.
async fn begin_run(slot: &StepsSlot) -> Result<Origin, Refusal> {
    let session = slot.session();
    let origin = session.prepare().await?;
    let note = async {
        if session.has_begun() {
            return Ok(());
        }
        slot.to_the_end(session.write(session.checkpoint(Content::Begun(origin)))).await
    };
    try_join(session.ensure_listed(origin), note).await?;
    session.confirm_lease().await?;
    Ok(origin)
}

async fn begin_commit<'a>(
    session: &'a Session,
    slot: &'a TransactionSlot,
) -> Result<(Origin, Lent<'a>), Refusal> {
    let (engine, lease) = (&*session.log.engine, session.log.task.policy.lease);
    let store = engine.transactions()?;
    let origin = session.prepare().await?;
    session.ensure_listed(origin).await?;
    Ok((origin, Lent::new(engine, slot, engine.begin(store, lease).await?, lease).await?))
}

async fn commit(
    slot: &StepsSlot,
    lent: Lent<'_>,
    origin: Origin,
    name: &str,
    value: Option<Bytes>,
) -> Result<(), Refusal> {
    let session = slot.session();
    slot.pass(name, Moment::BeforeCheckpoint)?;
    let checkpoint = session.checkpoint(finished(origin, name, value));
    let (id, record) = (checkpoint.stored.id, Arc::clone(&checkpoint.stored.bytes));
    let lifetime = session.log.lifetime(id);
    let record = Commit { id, record, lifetime, replaces: None, undo_writes: false };
    slot.to_the_end(async { lent.commit(lent.recall()?, Some(record)).await }).await?;
    session.written(checkpoint);
    recorded(slot, name)
}

fn finished(origin: Origin, name: &str, value: Option<Bytes>) -> Content {
    Content::Step { origin, name: name.to_owned(), value }
}

/// Counts the name of a step that has just been recorded as used.
fn recorded(slot: &StepsSlot, name: &str) -> Result<(), Refusal> {
    slot.pass(name, Moment::AfterCheckpoint)?;
    slot.session().reach(name).map(drop)
}

/// A value that cannot be stored is logged, and its step is recorded without it.
fn encode(session: &Session, name: &str, value: impl Serialize) -> Option<Bytes> {
    let fault = match serde_json::to_vec(&value) {
        Ok(json) if json.len() <= MAX_VALUE_BYTES => return Some(json.into()),
        Ok(json) => format!("returned {} bytes of JSON, past the limit of 4 MiB", json.len()),
        Err(error) => format!("returned a value that is not JSON: {error}"),
    };
    session.misused(name, fault);
    None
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
