//! Helps an operator to give the right value to the right step.

use bytes::Bytes;
use serde::Serialize;

use super::{Operator, Seen};
use crate::{
    engine::{
        Engine,
        operations::{
            state::OperationState,
            verbs::{MendError, Verb, given_step},
        },
        steps::dry_run::{Finding, NextStep, dry_run},
    },
    identity::Caller,
    refusal::Refusal,
    store::{Priority, Source, operations::Which},
    web::idempotency::Idempotency,
};

impl Idempotency {
    /// The first step of the operation's present method that has recorded no value, even after a crash.
    ///
    /// It is found by a dry run of that method. Recorded steps give their values, no step's closure is
    /// called, and nothing is written. The code between the steps does run, as it does on every try.
    ///
    /// It is `None` if no step is left, if this instance has no saga for the operation, or if the
    /// method fails between its steps or takes over five seconds.
    pub async fn next_step(&self, seen: Seen) -> Result<Option<NextStep>, Refusal> {
        let Some(state) = load(&self.engine, seen).await? else { return Ok(None) };
        Ok(match dry_run(&self.engine, state, None).await {
            Some(Finding::StandsAt(step)) => Some(step),
            _ => None,
        })
    }
}

impl Operator {
    /// Gives `step` its value, as when the provider's dashboard shows the charge. The step then
    /// does not run. This does not resume the operation.
    ///
    /// It first tries the value in a [dry run](Idempotency::next_step), and fails with
    /// [`MendError::DoesNotFit`] unless the saga comes to that step and can read it. During an undo, a call
    /// of `run` that is in doubt can be given its value before the undo has come to ask for it.
    ///
    /// Where no dry run is possible, a slip in the name still repeats nothing, since no other step starts
    /// until the code has read the value. Until then, it can be given again or
    /// [withdrawn](Self::withdraw). A value that a step has recorded cannot be changed.
    pub async fn resolve(
        &self,
        seen: Seen,
        step: &str,
        value: &(impl Serialize + Sync + ?Sized),
    ) -> Result<(), MendError> {
        let json = serde_json::to_vec(value).map(Bytes::from);
        let value = Some(json.or(Err(MendError::Invalid("The value cannot be written as JSON.")))?);
        let verb = Verb::Resolve { step: step.to_owned(), value: value.clone() };
        let state = load(&self.engine, seen).await?.ok_or(MendError::Changed)?;
        verb.check(&self.engine, &state, seen.revision)?;
        let given = given_step(&state, step, value, state.age())?;
        let is_left_in_doubt =
            state.status.left_in_doubt.as_ref().is_some_and(|it| it.steps().contains(&given.name));
        Err(MendError::DoesNotFit(match dry_run(&self.engine, state, Some(given)).await {
            None | Some(Finding::Read(Ok(()))) => return self.act(seen, verb).await,
            // The name is surely right, and the undo may ask for that value after its own steps.
            Some(Finding::StandsAt(_)) if is_left_in_doubt => return self.act(seen, verb).await,
            Some(Finding::Read(Err(fault))) => format!("The step cannot read that value: {fault}"),
            Some(Finding::StandsAt(NextStep { name, .. })) => {
                format!("The operation stands at the step {name:?}, and not at {step:?}.")
            }
            Some(Finding::NeedsNothing) => {
                format!("The saga needs no value for {step:?}. Resume the operation.")
            }
        }))
    }
}

async fn load(engine: &Engine, seen: Seen) -> Result<Option<OperationState>, Refusal> {
    let calls = engine.calls(Priority::Begun, Caller::NOBODY);
    let mut state = OperationState::load(calls, Which::Id(seen.id), Source::Primary).await?;
    state.iter_mut().for_each(|state| state.adopt(engine));
    Ok(state)
}
