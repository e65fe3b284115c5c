//! Claim, run, settle. The attribute, the router layer and `once` all come through [`execute`].
//!
//! Nothing here knows axum. [`decide`], `claim::state` and `operations::transitions` do no I/O either.

pub(crate) mod attempt;
pub(crate) mod calls;
pub(crate) mod claim;
pub(crate) mod decide;
pub(crate) mod detach;
mod holder;
pub(crate) mod jobs;
pub(crate) mod key;
mod lease;
pub(crate) mod legacy;
pub(crate) mod operations;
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

use std::{any::Any, pin::Pin, sync::Arc, time::Duration};

use tracing::{Instrument, Span};

use self::{
    attempt::Start,
    claim::Claim,
    decide::Ending,
    detach::detachable_once_started,
    jobs::{Caps, Jobs},
    operations::{scheduler::Scheduler, setup::Setup},
    policy::{KeepRule, OnStoreError, Policy},
    steps::{conclusion::ResponseInfo, slot::StepsSlot},
    task_locals::TaskLocals,
    transaction::slot::TransactionSlot,
};
use crate::{
    background::Singleton,
    identity::{Caller, Fingerprint, Identity, RecordId, Secrets},
    record::{Answer, Writer, envelope::Codec},
    refusal::Refusal,
    store::{Condition, ErasedStore, Store, memory::MemoryStore},
    telemetry::{self, Observer},
};

/// By default. It leaves room for an echo of the 2 MiB that axum allows a request, with headers.
pub(crate) const MAX_RESPONSE_BYTES: usize = 3 << 20;

/// A store, the settings that apply to all of its keys, and the work in flight.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) store: Arc<dyn ErasedStore>,
    /// The same store, if it is a [`MemoryStore`]. That has no queue and never keeps a call waiting, so
    /// a key's claim and its outcome are written without a future that could outlive the client.
    memory: Option<MemoryStore>,
    pub(crate) namespace: String,
    pub(crate) max_response_bytes: usize,
    pub(crate) store_timeout: Duration,
    pub(crate) detached_timeout: Duration,
    pub(crate) codec: Codec,
    pub(crate) secrets: Secrets,
    pub(crate) task_locals: TaskLocals,
    pub(crate) jobs: Jobs,
    lines: Arc<waiting::Lines>,
    pub(crate) setup: Setup,
    /// Looks after unfinished operations, with the settings of this very value.
    scheduler: Arc<Scheduler>,
    legacy: Arc<legacy::Remains>,
    /// Finishes erasures, likewise.
    pub(crate) eraser: Arc<Singleton>,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        Self {
            memory: (&store as &dyn Any).downcast_ref().cloned(),
            store: Arc::new(store),
            namespace: String::new(),
            max_response_bytes: MAX_RESPONSE_BYTES,
            store_timeout: Duration::from_secs(2),
            detached_timeout: Duration::from_secs(5 * 60),
            codec: Codec::default(),
            secrets: Secrets::default(),
            task_locals: TaskLocals::default(),
            jobs: Jobs::new(Caps::DEFAULT),
            lines: Arc::default(),
            setup: Setup::default(),
            scheduler: Arc::default(),
            legacy: Arc::default(),
            eraser: Arc::new(Singleton::new("eraser")),
        }
    }

    /// Changes settings. Other holders of the engine keep the old ones.
    pub(crate) fn change(self: &mut Arc<Self>, change: impl FnOnce(&mut Self)) {
        let engine = Arc::make_mut(self);
        (engine.scheduler, engine.legacy) = Default::default();
        engine.eraser = Arc::new(Singleton::new("eraser"));
        change(engine);
    }

    pub(crate) async fn drain(&self) {
        self.jobs.drain(self.detached_timeout).await;
    }

    pub(crate) fn writer(&self, task: &Task) -> Writer<'_> {
        let Task { identity, fingerprint, .. } = *task;
        Writer { limit: self.max_response_bytes, ..Writer::new(&self.codec, identity, fingerprint) }
    }
}

/// One copy of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub(crate) identity: Identity,
    /// As records hold it: salted, and keyed if the app has a secret.
    pub(crate) fingerprint: Fingerprint,
    /// The same as the request gave it. Downstream keys come from this, and so outlast a secret.
    pub(crate) plain_fingerprint: Fingerprint,
    pub(crate) policy: Policy,
    /// The key was not chosen by a client, so the same id may soon stand for another operation.
    pub(crate) derived: bool,
    pub(crate) mode: Mode,
}

/// What holds a key while its handler runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A running record, which its owner renews.
    Plain,
    /// The same until the first step, and from then on a lease on the operation.
    Steps,
    /// An open transaction, which leaves no trace if it rolls back.
    Transaction {
        /// The handler may call another service, so a record first binds the key to its request.
        binds: bool,
    },
}

impl Task {
    pub(crate) fn new(
        secrets: &Secrets,
        identity: Identity,
        plain: Fingerprint,
        policy: Policy,
    ) -> Self {
        let fingerprint = secrets.stored(identity, plain);
        Self {
            identity,
            fingerprint,
            plain_fingerprint: plain,
            policy,
            derived: false,
            mode: Mode::Plain,
        }
    }

    pub(crate) fn id(&self) -> RecordId {
        self.identity.id
    }

    pub(crate) fn caller(&self) -> Caller {
        self.identity.caller
    }

    /// The condition of an owner's write, whose running record starts with `prefix`.
    ///
    /// A plain owner may write its record again if the store has lost it. An owner of steps may
    /// not: if a successor's answer has expired, that would bring the finished operation back.
    fn owned_by<'a>(&self, prefix: &'a [u8]) -> Condition<'a> {
        match self.mode {
            Mode::Steps => Condition::Prefix(prefix),
            _ => Condition::AbsentOrPrefix(prefix),
        }
    }
}

/// What must run once. It is dropped unstarted on a replay or a refusal.
pub(crate) trait Work: Send + 'static {
    type Output: Output;

    /// Whether it goes on to its end, however long after its caller has left.
    const OUTLASTS_DETACHED_TIMEOUT: bool = false;

    fn run(self, start: Start) -> impl Future<Output = Self::Output> + Send;

    /// How much of a request's body it keeps in memory until it runs.
    fn held_bytes(&self) -> usize {
        0
    }

    /// Where to put a transaction, if the work needs one.
    fn transaction(&self) -> Option<Arc<TransactionSlot>> {
        None
    }

    /// What joins the work to its `Steps`, if it has them.
    fn steps(&self) -> Option<Arc<StepsSlot>> {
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

    /// What else decides the end of an operation that has steps. It is asked before `ending`.
    fn info(&mut self) -> ResponseInfo;

    /// Keeps a stream from leaving before it is stored, for an output that its caller will act on.
    fn hold_back(&mut self) {}

    /// Makes the record to store, and leaves the output whole for its first caller.
    fn capture(&mut self, writer: Writer<'_>) -> impl Future<Output = Arc<[u8]>> + Send;
}

pub(crate) enum Outcome<P> {
    Ran(P),
    /// The store failed, and the policy was to run anyway.
    Unprotected(P),
    /// The work has made this of a saga's stored answer.
    Rendered(P),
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
    observer.identified(task.id());
    let task_in_mode = match mode_of(engine, &task.policy, &work) {
        Ok(mode) => move || Task { mode, ..*task },
        Err(refusal) => {
            observer.refused(&refusal);
            return Outcome::Refused(refusal);
        }
    };
    let outcome = match try_key(engine, task_in_mode(), work, observer.span()).await {
        Tried::Ended(outcome) => outcome,
        Tried::Busy(_) if task.policy.wait.is_zero() => Outcome::Refused(Refusal::InProgress),
        Tried::Busy(work) => {
            Box::pin(waiting::wait(engine, task_in_mode(), work).instrument(observer.span())).await
        }
    };
    match &outcome {
        Outcome::Ran(_) => observer.ended("ran"),
        Outcome::Unprotected(_) => observer.ended("unprotected"),
        Outcome::Replayed(_) | Outcome::Rendered(_) => observer.ended("replayed"),
        Outcome::Refused(refusal) => observer.refused(refusal),
    }
    outcome
}

/// Fails if the store or the options rule out what the work takes.
fn mode_of(engine: &Engine, policy: &Policy, work: &impl Work) -> Result<Mode, Refusal> {
    match (work.steps(), work.transaction()) {
        (None, None) => Ok(Mode::Plain),
        (None, Some(_)) => transaction::check_setup(engine, policy)
            .map(|()| Mode::Transaction { binds: work.takes_attempt() }),
        (Some(_), None) => steps::check_setup(engine, policy).map(|()| Mode::Steps),
        (Some(_), Some(_)) => Err(telemetry::misconfigured(
            "a handler takes `Steps` and `Tx`: remove `Tx`, and write through `Steps::commit`",
        )),
    }
}

/// Runs work that has no key. Like keyed work, it outlives its caller once it has started.
pub(crate) async fn execute_keyless<T: Send + 'static>(
    engine: &Arc<Engine>,
    caller: Caller,
    held_bytes: usize,
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    observer: &Observer,
) -> Result<T, Refusal> {
    if let Some(cause) = engine.jobs.too_many_detached(caller) {
        return Err(telemetry::overloaded(cause));
    }
    let (span, work) = (observer.span(), Box::pin(work));
    detachable_once_started(engine, caller, span, Duration::ZERO, held_bytes, work).await
}

/// One try at a key. Once it has the key, it goes on to its end even if the caller leaves.
fn try_key<W: Work>(
    engine: &Arc<Engine>,
    task: Task,
    work: W,
    span: Span,
) -> impl Future<Output = Tried<W>> {
    let (owned, overload) = (Arc::clone(engine), engine.jobs.overload(task.caller()));
    let extra = if W::OUTLASTS_DETACHED_TIMEOUT {
        policy::LONGEST
    } else {
        task.policy.stream.unwrap_or_default()
    };
    let held_bytes = work.held_bytes();
    let trying = pin_in_place(|| async move { claim_and_run(&owned, &task, work, overload).await });
    detachable_once_started(engine, task.caller(), span, extra, held_bytes, trying)
}

/// As `Box::pin`, which builds a future on the stack and then copies all of it. This allocates
/// first, so that the compiler can write just the captured values, straight into the box.
pub(crate) fn pin_in_place<F>(future: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), future()))
}

async fn claim_and_run<W: Work>(
    engine: &Arc<Engine>,
    task: &Task,
    work: W,
    overload: Option<&'static str>,
) -> Tried<W> {
    Tried::Ended(match claim::claim(engine, task, overload).await {
        Claim::Won(owner) => {
            detach::work_starts();
            match work.steps() {
                None => owner.run(work).await.map_or_else(Outcome::Refused, Outcome::Ran),
                Some(slot) => Box::pin(steps::start(owner, slot, work)).await,
            }
        }
        Claim::Resumed(owner) => Box::pin(steps::resume(owner, work)).await,
        Claim::Held(held) => {
            detach::work_starts();
            Box::pin(held.run(engine, task, work)).await.map_or_else(Outcome::Refused, Outcome::Ran)
        }
        Claim::Replay(answer) => Outcome::Replayed(answer),
        Claim::Render(answer) => Box::pin(steps::render(engine, task, answer, work)).await,
        Claim::Refused(Refusal::InProgress) => return Tried::Busy(work),
        Claim::Refused(refusal) => Outcome::Refused(refusal),
        Claim::StoreDown if task.policy.on_store_error == OnStoreError::Run => {
            tracing::warn!(id = %task.id(), "the store is down, so the handler runs unprotected");
            detach::work_starts();
            Outcome::Unprotected(Box::pin(work.run(Start::keyed(task, false))).await)
        }
        Claim::StoreDown => Outcome::Refused(Refusal::StoreUnavailable),
    })
}
