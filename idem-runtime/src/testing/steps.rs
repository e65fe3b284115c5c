//! For testing a saga's methods one at a time, and its deadline.

use std::{convert::Infallible, time::Duration};

use serde::Serialize;
use serde_json::Value;
use tokio::{sync::oneshot, time::sleep};

use crate::{
    admin::Operation,
    engine::{
        operations::{amend::amend, state::OperationState, write::Change},
        steps::{
            handle::Steps,
            saga::{Failure, Outcome, Saga},
        },
    },
    identity::{Caller, RecordId},
    once::OnceError,
    record::{ending::Cause, status::Phase},
    refusal::Refusal,
    store::{Priority, Source, operations::Which},
    web::idempotency::Idempotency,
};

/// A [`Steps`] that has recorded the values that you give it, to call one method of a [`Saga`] on.
///
/// ```
/// # use std::sync::{Arc, Mutex};
/// # use idem_runtime::{testing::TestSteps, *};
/// # type Refunds = Arc<Mutex<Vec<String>>>;
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Sale;
/// # impl Saga for Sale {
/// #     const NAME: &'static str = "sale";
/// #     type State = Refunds;
/// #     type Answer = ();
/// #     async fn run(&self, _: &Refunds, _: &mut Steps) -> Result<Outcome<()>, Failure> { Ok(Outcome::Finished(())) }
/// #     async fn undo(&self, refunds: &Refunds, steps: &mut Steps) -> Result<(), Failure> {
/// #         let charge = steps.recorded::<String>("charge").await;
/// #         steps.run("refund", async move |_| Ok(refunds.lock().unwrap().extend(charge))).await
/// #     }
/// # }
/// # #[tokio::main] async fn main() {
/// let refunds = Refunds::default();
/// let steps = TestSteps::on(&Idempotency::default()).with("charge", "ch_1");
/// steps.undo(Sale, refunds.clone()).await.unwrap();
/// assert_eq!(*refunds.lock().unwrap(), ["ch_1"]);
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TestSteps {
    idempotency: Idempotency,
    values: Vec<(String, Value)>,
}

impl TestSteps {
    /// Steps in the store of `idempotency`, which `commit` steps write to.
    pub fn on(idempotency: &Idempotency) -> Self {
        Self { idempotency: idempotency.clone(), values: Vec::new() }
    }

    /// Records `value` for the step `name`. For a step of `then` or `undo`, put `then/` or `undo/`
    /// before its name.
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

    /// Calls the saga's `run` once.
    pub async fn run<S: Saga>(
        self,
        saga: S,
        state: S::State,
    ) -> Result<Outcome<S::Answer>, Failure> {
        let run = async move |mut steps: Steps| match saga.run(&state, &mut steps).await? {
            finished @ Outcome::Finished(_) => is_whole(&steps).map(|()| finished),
            refused => Ok(refused),
        };
        self.call(run).await?
    }

    /// Calls the saga's `then` once.
    pub async fn then<S: Saga>(self, saga: S, state: S::State) -> Result<(), Failure> {
        let then = async move |mut steps: Steps| {
            steps.start_over(Phase::Continuing);
            saga.then(&state, &mut steps).await.and_then(|()| is_whole(&steps))
        };
        self.call(then).await?
    }

    /// Calls the saga's `undo` once.
    pub async fn undo<S: Saga>(self, saga: S, state: S::State) -> Result<(), Failure> {
        let undo = async move |mut steps: Steps| {
            steps.start_over(Phase::Undoing);
            saga.undo(&state, &mut steps).await.and_then(|()| is_whole(&steps))
        };
        self.call(undo).await?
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
        let Self { idempotency, values } = self;
        let (sender, mut output) = oneshot::channel();
        let called = idempotency.once("test steps", RecordId::random()).run_with_steps(
            async move |mut steps| {
                for (name, value) in values {
                    steps.run(&name, async move |_| Ok::<_, Infallible>(value)).await?;
                }
                steps.start_over(Phase::Forward);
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

/// No method ends while one of its steps has no value.
fn is_whole(steps: &Steps) -> Result<(), Failure> {
    steps.unrecorded().map_or(Ok(()), |step| Err(format!("the step {step:?} has no value").into()))
}

/// Lets the deadline of an unfinished operation's present stage pass now. It returns once the
/// operation is parked, or its undo has had its first try.
///
/// That undo does not wait for its [settle time](Idempotency::settle_time). For one that is waiting
/// for that already, this only ends the pause. For a saga that [waits](Steps::wait), the wait's limit
/// passes instead, and so it asks once more.
///
/// # Panics
///
/// If the operation is not unfinished, or the store fails.
pub async fn pass_deadline(idempotency: &Idempotency, operation: &Operation) {
    let (engine, pause) = (&idempotency.engine, || sleep(Duration::from_millis(5)));
    let unfinished = idempotency.examine(operation).await.expect("the store failed");
    let which =
        Which::Key(unfinished.expect("the operation has ended, or has begun no step").summary.id);
    let (calls, mut has_passed) = (engine.calls(Priority::Begun, Caller::NOBODY), false);
    engine.watch();
    loop {
        let passing = amend(calls, which, |state| {
            has_passed = !state.is_leased();
            Ok::<_, Refusal>(has_passed.then(|| pass_time(state)))
        });
        passing.await.expect("the store failed");
        if has_passed {
            break;
        }
        pause().await;
    }
    let is_busy = |state: OperationState| {
        let is_due = state
            .status
            .next_action(&engine.setup)
            .is_some_and(|(_, at)| at <= state.age() + Duration::from_millis(5));
        state.status.is_active() && (state.is_leased() || is_due)
    };
    let load = || OperationState::load(calls, which, Source::Primary);
    while load().await.expect("the store failed").is_some_and(is_busy) {
        pause().await;
    }
}

fn pass_time(state: &mut OperationState) -> Change {
    let (now, status) = (state.age(), &mut state.status);
    let is_settling = status.settles_at() > now;
    status.options.settle_time = Duration::ZERO;
    // A call's end is noted with a margin for slow replies.
    for doubt in status.left_in_doubt.iter_mut().chain([&mut status.in_phase.doubt]) {
        doubt.end_call(doubt.ended_at().min(now));
    }
    if let Some(wait) = &mut status.in_phase.wait {
        wait.gives_up_at = now.saturating_sub(Duration::from_millis(5));
    } else if status.is_active() && !is_settling {
        status.in_phase.deadline = now;
        status.give_up(Cause::Deadline, now);
    }
    status.make_due(now);
    Change::to(status)
}
