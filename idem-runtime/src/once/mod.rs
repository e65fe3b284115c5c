//! The same protection for work that is not an HTTP request.

mod steps;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::StatusCode;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    engine::{
        self, Engine, Outcome, Output, Task, Work,
        attempt::{Attempt, Start},
        decide::Ending,
        policy::{self, KeepRule, OnCrash, OnStoreError, Policy},
        steps::{conclusion::ResponseInfo, slot::StepsSlot},
        transaction::slot::{AnyTx, TransactionSlot},
    },
    identity::{Fingerprint, Identity, Key, Scope, Target},
    record::Writer,
    refusal::Refusal,
    telemetry::Observer,
    web::idempotency::Idempotency,
};

impl Idempotency {
    /// Runs a future once for each `key`, and gives later callers the value that it returned.
    ///
    /// `name` says what the work is, as a route does for a request. It labels logs and metrics. Only
    /// a hash of `key` is stored, so it may be of any length.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use idem_runtime::{Idempotency, OnceError};
    /// # async fn send_receipt(_order: u64) -> std::io::Result<String> { Ok("msg_1".into()) }
    /// # #[tokio::main] async fn main() -> Result<(), OnceError<std::io::Error>> {
    /// # let (idempotency, order_id) = (Idempotency::default(), 7);
    /// let message_id: String = idempotency
    ///     .once("receipt", order_id)
    ///     .ttl(Duration::from_secs(7 * 24 * 60 * 60))
    ///     .run(send_receipt(order_id))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn once(&self, name: &'static str, key: impl Serialize) -> Once {
        Once {
            engine: Arc::clone(&self.engine),
            name,
            key: Key::from_value(key),
            scope: Scope::global(),
            fingerprint: Ok(Fingerprint::NONE),
            policy: self.settings().durations.over(Policy::DEFAULT),
        }
    }
}

/// The options of one call of [`Idempotency::once`]. They mean what the
/// [attribute's](crate::idempotent) do, and a `ttl` or `lease` under a millisecond panics.
#[must_use = "nothing happens until `run` is called and awaited"]
pub struct Once {
    engine: Arc<Engine>,
    name: &'static str,
    key: Result<Key, Refusal>,
    scope: Scope,
    fingerprint: Result<Fingerprint, Refusal>,
    policy: Policy,
}

/// Why [`Once::run`] has no value.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OnceError<E> {
    /// The future ran and returned this error. The key is released, so the next call runs.
    #[error(transparent)]
    Failed(E),
    /// The future did not run, or its value is withheld until a store that asks for that has it.
    ///
    /// With `Tx` or `Steps`, it may also have started and been stopped, as when a commit fails.
    /// [`Refusal::is_temporary`] says whether to call again. [`Refusal::ResponseNotStored`] means
    /// that an earlier call has done the work.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Once {
    /// Whose key it is. The default is [`Scope::global`].
    pub fn scope(mut self, scope: Scope) -> Self {
        self.scope = scope;
        self
    }

    /// What a later call with the key must repeat, or be refused. By default, nothing.
    pub fn fingerprint(mut self, value: impl Serialize) -> Self {
        self.fingerprint = Fingerprint::of_value(value);
        self
    }

    /// How long the value is replayed: 24 hours by default.
    #[track_caller]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.policy.ttl = policy::checked("ttl", ttl);
        self
    }

    /// How long a silent owner holds the key: 30 seconds by default.
    #[track_caller]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.policy.lease = policy::checked("lease", lease);
        self
    }

    /// How long to wait for a call that is running. By default, not at all.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.policy.wait = wait.min(policy::LONGEST);
        self
    }

    /// What to do if an earlier call crashed. The default is to run.
    pub fn on_crash(mut self, choice: OnCrash) -> Self {
        self.policy.on_crash = choice;
        self
    }

    /// What to do if the store is down. The default is to refuse.
    pub fn on_store_error(mut self, choice: OnStoreError) -> Self {
        self.policy.on_store_error = choice;
        self
    }

    /// Runs `future`, or replays the value that it gave before. An `Ok` value is stored as JSON;
    /// if it is too large, or no longer reads as a `T`, later calls get
    /// [`Refusal::ResponseNotStored`], which says that the work is done.
    ///
    /// Once started, the future goes on to its end even if this call is dropped, and
    /// `detached_timeout` does not cut it short. So it must own what it uses, as one given to
    /// `tokio::spawn` does. If this call is dropped before it has the key, the future never starts.
    pub async fn run<T, E>(
        self,
        future: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Result<T, OnceError<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        self.run_with(|_| future).await
    }

    /// As [`run`](Self::run), for work that needs its [`Attempt`].
    pub async fn run_with<T, E, F>(
        self,
        start: impl FnOnce(Attempt) -> F + Send + 'static,
    ) -> Result<T, OnceError<E>>
    where
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        let start = |at| {
            let attempt = Attempt::pending();
            attempt.begin(at);
            start(attempt).map(Value::of)
        };
        self.execute(Job { start, transaction: None, steps: None }).await
    }

    /// As [`run`](Self::run), for work that writes through the store's `Tx`. Its writes commit
    /// exactly once, together with its `Ok` value, and an `Err` undoes them.
    ///
    /// The manual's page on queue consumers has an example.
    pub async fn run_with_tx<X, T, E, F>(
        self,
        start: impl FnOnce(X) -> F + Send + 'static,
    ) -> Result<T, OnceError<E>>
    where
        X: AnyTx,
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        let (slot, tx) = TransactionSlot::with_tx::<X>();
        self.execute(Job {
            start: |_| start(tx).map(Value::of),
            transaction: Some(slot),
            steps: None,
        })
        .await
    }

    async fn execute<T: DeserializeOwned, E>(
        self,
        work: impl Work<Output = Value<T, E>>,
    ) -> Result<T, OnceError<E>> {
        self.engine.watch();
        self.engine.follow_up_erasures();
        let observer = Observer::new(|| self.name);
        let task = self.task().inspect_err(|refusal| observer.refused(refusal))?;
        match engine::execute(&self.engine, &task, work, &observer).await {
            Outcome::Ran(value) | Outcome::Unprotected(value) | Outcome::Rendered(value) => {
                value.result.map_err(OnceError::Failed)
            }
            Outcome::Replayed(answer) if answer.status.as_u16() >= 400 => {
                Err(Refusal::Undone.into())
            }
            Outcome::Replayed(answer) => serde_json::from_slice(&answer.body).map_err(|_| {
                let expected = std::any::type_name::<T>();
                tracing::error!(id = %task.id(), expected, "the stored value has another type");
                Refusal::ResponseNotStored { status: answer.status, location: None }.into()
            }),
            Outcome::Refused(refusal) => Err(refusal.into()),
        }
    }

    fn task(&self) -> Result<Task, Refusal> {
        let target = Target::Once { name: self.name };
        let identity =
            Identity::new(&self.engine.namespace, &self.scope, target, &self.key.clone()?)?;
        Ok(Task::new(&self.engine.secrets, identity, self.fingerprint.clone()?, self.policy))
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once").field("name", &self.name).finish_non_exhaustive()
    }
}

struct Job<S> {
    start: S,
    transaction: Option<Arc<TransactionSlot>>,
    steps: Option<Arc<StepsSlot>>,
}

impl<S, F> Work for Job<S>
where
    S: FnOnce(Start) -> F + Send + 'static,
    F: Future<Output: Output> + Send,
{
    type Output = F::Output;

    const OUTLASTS_DETACHED_TIMEOUT: bool = true;

    async fn run(self, start: Start) -> F::Output {
        (self.start)(start).await
    }

    fn transaction(&self) -> Option<Arc<TransactionSlot>> {
        self.transaction.clone()
    }

    fn steps(&self) -> Option<Arc<StepsSlot>> {
        self.steps.clone()
    }
}

/// What the work has returned.
struct Value<T, E> {
    result: Result<T, E>,
    /// The text of its error, for an operator.
    message: Option<String>,
}

impl<T, E> Value<T, E> {
    fn of(result: Result<T, E>) -> Self {
        Self { result, message: None }
    }
}

impl<T: Serialize, E> Value<T, E> {
    fn json(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(self.result.as_ref().ok()?).ok()
    }
}

impl<T: Serialize + Send + 'static, E: Send + 'static> Output for Value<T, E> {
    fn ending(&mut self, _: KeepRule) -> Ending {
        if self.result.is_ok() { Ending::Effective } else { Ending::Failed }
    }

    fn info(&mut self) -> ResponseInfo {
        let status =
            if self.result.is_ok() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
        ResponseInfo { message: self.message.take(), ..ResponseInfo::of(status) }
    }

    async fn capture(&mut self, writer: Writer<'_>) -> Arc<[u8]> {
        writer.finished(StatusCode::OK, std::iter::empty(), self.json().as_deref())
    }
}
