//! Claim, run, settle. The attribute, the router layer and `once` all come through [`execute`].
//!
//! Nothing here knows axum, and [`decide`] does no I/O either.

pub(crate) mod attempt;
mod calls;
mod claim;
pub(crate) mod decide;
pub(crate) mod detach;
pub(crate) mod jobs;
mod lease;
mod owner;
mod pending_write;
pub(crate) mod policy;
mod readiness;
pub(crate) mod steps;
pub(crate) mod task_locals;
pub(crate) mod transaction;
mod waiting;
mod withdraw;

#[cfg(test)]
mod model;
#[cfg(test)]
mod simulation;

use std::{sync::Arc, time::Duration};

use futures_util::future::Either;
use tracing::{Instrument, Span};

use self::{
    claim::{Claim, Means},
    decide::{Decision, Ending},
    detach::detachable,
    jobs::{Caps, Jobs},
    policy::{KeepRule, OnStoreError, Policy},
    steps::Stepped,
    task_locals::TaskLocals,
    transaction::slot::TransactionSlot,
};
use crate::{
    background::Singleton,
    engine::attempt::Start,
    identity::{Fingerprint, RecordId, Secrets},
    record::Answer,
    refusal::Refusal,
    store::{Condition, ErasedStore, Source, Store},
    telemetry::{self, Observer},
};

/// A store, the settings that apply to all of its keys, and the work in flight.
#[derive(Clone)]
pub(crate) struct Engine {
    store: Arc<dyn ErasedStore>,
    pub(crate) namespace: String,
    pub(crate) max_response_bytes: usize,
    pub(crate) store_timeout: Duration,
    pub(crate) detached_timeout: Duration,
    #[cfg(feature = "encryption")]
    pub(crate) keyring: Option<crate::record::seal::Keyring>,
    pub(crate) secrets: Secrets,
    pub(crate) task_locals: TaskLocals,
    pub(crate) jobs: Jobs,
    lines: Arc<waiting::Lines>,
    /// Surveys the unfinished operations, with the settings of this very value.
    surveyor: Arc<Singleton>,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        Self {
            store: Arc::new(store),
            namespace: String::new(),
            max_response_bytes: 1 << 20,
            store_timeout: Duration::from_secs(2),
            detached_timeout: Duration::from_secs(5 * 60),
            #[cfg(feature = "encryption")]
            keyring: None,
            secrets: Secrets::default(),
            task_locals: TaskLocals::default(),
            jobs: Jobs::new(Caps::DEFAULT),
            lines: Arc::default(),
            surveyor: Arc::new(Singleton::new("surveyor")),
        }
    }

    /// Changes settings. Other holders of the engine keep the old ones.
    pub(crate) fn change(self: &mut Arc<Self>, change: impl FnOnce(&mut Self)) {
        let engine = Arc::make_mut(self);
        engine.surveyor = Arc::new(Singleton::new("surveyor"));
        change(engine);
    }

    pub(crate) async fn drain(&self) {
        self.jobs.drain(self.detached_timeout).await;
    }
}

/// One copy of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub(crate) id: RecordId,
    /// As records hold it: keyed, if the app has a secret.
    pub(crate) fingerprint: Fingerprint,
    /// The same before it was keyed. Downstream keys come from this, and so outlast a secret.
    pub(crate) plain_fingerprint: Fingerprint,
    pub(crate) policy: Policy,
    /// The key is the fingerprint, so the same id will later stand for another operation.
    pub(crate) derived: bool,
    /// Its owner's token leads to recorded steps, which outlast the key.
    pub(crate) has_steps: bool,
}

impl Task {
    pub(crate) fn new(secrets: &Secrets, id: RecordId, plain: Fingerprint, policy: Policy) -> Self {
        let fingerprint = secrets.stored(id, plain);
        Self { id, fingerprint, plain_fingerprint: plain, policy, derived: false, has_steps: false }
    }

    /// The condition of a write that replaces the key's record, which starts with `prefix`.
    ///
    /// A plain owner may write its record again if the store has lost it. An owner of steps may
    /// not: if a successor's answer has expired, that would bring the finished operation back.
    fn owned_by<'a>(&self, prefix: &'a [u8]) -> Condition<'a> {
        if self.has_steps { Condition::Prefix(prefix) } else { Condition::AbsentOrPrefix(prefix) }
    }
}

/// What must run once. It is dropped unstarted on a replay or a refusal.
pub(crate) trait Work: Send + 'static {
    type Output: Output;

    fn run(self, start: Start) -> impl Future<Output = Self::Output> + Send;

    /// Where to put a transaction, if the work needs one.
    fn transaction(&self) -> Option<Arc<TransactionSlot>> {
        None
    }

    /// What joins the work to its `Steps`, if it has them.
    fn steps(&self) -> Option<Stepped<Self::Output>> {
        None
    }

    /// Whether the work asked for an `Attempt`, and so may call another service with its keys.
    fn takes_attempt(&self) -> bool {
        false
    }
}

/// A response, or the value of `once`.
pub(crate) trait Output: Send + Sized + 'static {
    fn ending(&mut self, keep: KeepRule) -> Ending;

    /// Whether a call to another service may have taken effect, although this output is a failure.
    fn may_have_effects(&self) -> bool {
        false
    }

    /// Makes the record to store, and leaves the output whole for its first caller.
    fn capture(
        &mut self,
        fingerprint: Fingerprint,
        limit: usize,
    ) -> impl Future<Output = Arc<[u8]>> + Send;
}

pub(crate) enum Outcome<P> {
    Ran(P),
    /// The store failed, and the policy was to run anyway.
    Unprotected(P),
    Replayed(Answer),
    Refused(Refusal),
}

/// The end of one try at a key.
enum Tried<W: Work> {
    Ended(Outcome<W::Output>),
    /// Another copy has the key, so the work comes back for another try.
    Busy(W),
}

pub(crate) async fn execute<W: Work>(
    engine: &Arc<Engine>,
    task: &Task,
    work: W,
    observer: &Observer,
) -> Outcome<W::Output> {
    observer.identified(task.id);
    let task = match steps::admit(engine, *task, &work) {
        Ok(task) => task,
        Err(refusal) => {
            observer.refused(&refusal);
            return Outcome::Refused(refusal);
        }
    };
    let outcome = match try_key(engine, task, work, observer.span()).await {
        Tried::Ended(outcome) => outcome,
        Tried::Busy(_) if task.policy.wait.is_zero() => Outcome::Refused(Refusal::InProgress),
        Tried::Busy(work) => {
            Box::pin(waiting::wait(engine, task, work).instrument(observer.span())).await
        }
    };
    match &outcome {
        Outcome::Ran(_) => observer.ended("ran"),
        Outcome::Unprotected(_) => observer.ended("unprotected"),
        Outcome::Replayed(_) => observer.ended("replayed"),
        Outcome::Refused(refusal) => observer.refused(refusal),
    }
    outcome
}

/// Runs work that has no key. Like keyed work, it goes on to its end if its caller leaves.
pub(crate) async fn execute_keyless<T: Send + 'static>(
    engine: &Arc<Engine>,
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    observer: &Observer,
) -> Result<T, Refusal> {
    if let Some(cause) = engine.jobs.too_many_detached() {
        return Err(telemetry::overloaded(cause));
    }
    detachable(engine, observer.span(), Duration::ZERO, Box::pin(work)).await
}

/// One try at a key, which goes on to its end even if the caller leaves.
fn try_key<W: Work>(
    engine: &Arc<Engine>,
    task: Task,
    work: W,
    span: Span,
) -> impl Future<Output = Tried<W>> {
    if let Some(cause) = engine.jobs.overload() {
        return Either::Left(Box::pin(replay_only(engine, task, work, cause).instrument(span)));
    }
    let owned = Arc::clone(engine);
    let trying = Box::pin(async move { claim_and_run(&owned, &task, work).await });
    Either::Right(detachable(engine, span, task.policy.stream.unwrap_or_default(), trying))
}

/// Answers from a read alone, and so adds nothing to the background work.
async fn replay_only<W: Work>(engine: &Engine, task: Task, work: W, cause: &str) -> Tried<W> {
    let found = engine.read(task.id, Source::Any).await.ok().flatten();
    Tried::Ended(match found.and_then(|entry| claim::judge_read(engine, &task, entry)) {
        Some(Decision::Replay(answer)) => Outcome::Replayed(answer),
        Some(Decision::Refuse(Refusal::InProgress)) => return Tried::Busy(work),
        Some(Decision::Refuse(refusal)) => Outcome::Refused(refusal),
        _ => Outcome::Refused(telemetry::overloaded(cause)),
    })
}

async fn claim_and_run<W: Work>(engine: &Arc<Engine>, task: &Task, work: W) -> Tried<W> {
    let slot = work.transaction();
    let means = match slot.as_ref().map(|slot| (slot, transaction::store_for(engine, &task.policy)))
    {
        None if work.steps().is_some() => Means::Steps,
        None => Means::Lease,
        Some((slot, Ok(store))) => Means::Transaction { store, slot, binds: work.takes_attempt() },
        Some((_, Err(refusal))) => return Tried::Ended(Outcome::Refused(refusal)),
    };
    Tried::Ended(match claim::claim(engine, task, means).await {
        Claim::Won(owner) => match work.steps() {
            None => owner.run(work).await,
            Some(stepped) => Box::pin(steps::run(owner, stepped, work)).await,
        }
        .map_or_else(Outcome::Refused, Outcome::Ran),
        Claim::Held(held) => {
            Box::pin(held.run(engine, task, work)).await.map_or_else(Outcome::Refused, Outcome::Ran)
        }
        Claim::Replay(answer) => Outcome::Replayed(answer),
        Claim::Refused(Refusal::InProgress) => return Tried::Busy(work),
        Claim::Refused(refusal) => Outcome::Refused(refusal),
        Claim::StoreDown if task.policy.on_store_error == OnStoreError::Run => {
            tracing::warn!(id = %task.id, "the store is down, so the handler runs unprotected");
            Outcome::Unprotected(Box::pin(work.run(Start::keyed(task, false))).await)
        }
        Claim::StoreDown => Outcome::Refused(Refusal::StoreUnavailable),
    })
}
