//! For testing recovery and undo functions.

use std::{convert::Infallible, time::Duration};

use serde::Serialize;
use serde_json::Value;
use tokio::{sync::oneshot, time::sleep};

use crate::{
    admin::{KeyState, Operation},
    engine::steps::{
        handle::Steps,
        mend::{MendError, Verb, mend},
        unix_millis,
    },
    identity::RecordId,
    once::OnceError,
    record::{link::Note, status::Stage},
    refusal::Refusal,
    web::idempotency::Idempotency,
};

/// A [`Steps`] that has recorded the values that you give it, to call a recovery or undo function on.
///
/// ```
/// # use axum::http::StatusCode;
/// # use idem_runtime::{Idempotency, Steps, testing::TestSteps};
/// async fn refund(steps: Steps) -> StatusCode {
///     steps.recorded::<String>("charge").await.map_or(StatusCode::NO_CONTENT, |_| StatusCode::GONE)
/// }
///
/// # #[tokio::main] async fn main() {
/// let steps = TestSteps::on(&Idempotency::default()).with("charge", "ch_1");
/// assert_eq!(steps.call(refund).await, Ok(StatusCode::GONE));
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TestSteps {
    idempotency: Idempotency,
    values: Vec<(String, Value)>,
    is_continuing: bool,
}

impl TestSteps {
    /// Steps in the store of `idempotency`, which `commit` steps write to.
    pub fn on(idempotency: &Idempotency) -> Self {
        Self { idempotency: idempotency.clone(), values: Vec::new(), is_continuing: false }
    }

    /// Records `value` for the step `name`.
    ///
    /// # Panics
    ///
    /// If `value` cannot be written as JSON.
    #[track_caller]
    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        self.values
            .push((name.to_owned(), serde_json::to_value(value).expect("a step's value is JSON")));
        self
    }

    /// Makes [`Steps::is_continuing`] true, as it is for the work after a response.
    pub fn continuing(self) -> Self {
        Self { is_continuing: true, ..self }
    }

    /// Calls `function` once, and gives what it returns. The error is for a step that stopped it,
    /// as one does whose value does not read.
    pub async fn call<F>(
        self,
        function: impl FnOnce(Steps) -> F + Send + 'static,
    ) -> Result<F::Output, Refusal>
    where
        F: Future<Output: Send + 'static> + Send,
    {
        let Self { idempotency, values, is_continuing } = self;
        let (sender, mut output) = oneshot::channel();
        let called = idempotency.once("test steps", RecordId::random()).run_with_steps(
            async move |mut steps| {
                for (name, value) in values {
                    steps.run(&name, async move |_| Ok::<_, Infallible>(value)).await?;
                }
                steps.start_over();
                if is_continuing {
                    steps.start_continuing().await;
                }
                let _ = sender.send(function(steps).await);
                Ok::<_, Infallible>(())
            },
        );
        match called.await {
            Err(OnceError::Refused(refusal)) => Err(refusal),
            _ => output.try_recv().or(Err(Refusal::Misconfigured)),
        }
    }
}

/// Lets an unfinished operation's deadline pass now. It returns once the operation is parked, or
/// its undo function has had its first try.
///
/// # Panics
///
/// If the operation is not unfinished, or the store fails.
pub async fn pass_deadline(idempotency: &Idempotency, operation: &Operation) {
    let examine = async || idempotency.examine(operation).await.expect("the store failed");
    let pause = || sleep(Duration::from_millis(5));
    loop {
        let seen = examine().await.expect("the operation has ended, or has begun no step").seen;
        let (operator, verb, reason) = ("a test".into(), "pass the deadline".into(), String::new());
        let note = Note { at: unix_millis(), operator, verb, reason };
        match mend(&idempotency.engine, seen.id, seen.version, Verb::PassDeadline, note).await {
            Err(MendError::Changed | MendError::Running) => pause().await,
            passed => break passed.expect("the store failed"),
        }
    }
    let is_over = |it: &crate::admin::unfinished::Unfinished| {
        it.stage == Stage::Parked || it.state == KeyState::Undoing && it.recoveries > 0
    };
    while examine().await.is_some_and(|unfinished| !is_over(&unfinished)) {
        pause().await;
    }
}
