//! Finds the step at which a saga stands, by calling its method without owning the operation.
//!
//! Steps that have a value give it, as on any retry. No step's closure is called, nothing is written,
//! and the first step without a value stops the method.

use std::{any::type_name, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    names::Names,
    sagas::Returned,
    sketch::sketch,
    slot::{Context, StepsSlot},
};
use crate::{
    engine::{
        Engine,
        operations::{log::Log, state::OperationState},
    },
    record::checkpoint::{Entry, Step},
    refusal::Refusal,
};

/// The code between steps may wait for something, and an operator should not.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// What a step gives to stop the method. Nobody is told of it.
const STOP: Refusal = Refusal::Misconfigured;

/// The step at which a saga stands, from [`Idempotency::next_step`](crate::Idempotency::next_step).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextStep {
    /// Its name, with `then/` or `undo/` before it in those methods.
    pub name: String,
    /// The Rust type of its value.
    pub type_name: &'static str,
    /// A sketch of that value's JSON, such as `{"Ok": {"id": text}} or {"Err": null}`. It has `…`
    /// where the type does not say, as for an untagged enum.
    pub shape: String,
}

pub(crate) enum Finding {
    StandsAt(NextStep),
    /// The code has asked for the value on trial, which reads or does not.
    Read(Result<(), String>),
    /// The method has succeeded with the values that are there.
    NeedsNothing,
}

pub(super) struct DryRun {
    pub(super) seed: [u8; 16],
    pub(super) names: Mutex<Names>,
    log: Log,
    /// The stored name of the value that an operator is about to give. The log has it already.
    on_trial: Option<String>,
    finding: Mutex<Option<Finding>>,
}

/// `None` if this instance lacks the operation's saga or its keys, or if the method fails, panics or
/// hangs between its steps.
pub(crate) async fn dry_run(
    engine: &Engine,
    state: OperationState,
    on_trial: Option<Step>,
) -> Option<Finding> {
    let OperationState { id, status, mut log, .. } = state;
    let saga = engine.setup.sagas.of_route(&status.route).filter(|_| log.unreadable.is_none())?;
    let seed = engine.secrets.unmask(id.key, status.origin.seed?)?;
    let value = log.saga().or_else(|| log.first_step()?.value.as_ref())?.clone();
    let on_trial = on_trial.map(|step| {
        let name = step.name.clone();
        log.push(Entry::Step(step));
        name
    });
    let mut names = Names::default();
    names.begin_method(&status);
    let run = Arc::new(DryRun { seed, names: names.into(), log, on_trial, finding: None.into() });
    let slot = StepsSlot::new(Arc::clone(&saga.route), None);
    slot.bind(Context::DryRun(Arc::clone(&run)));
    let (mut steps, phase) = (slot.lend()?, status.phase);
    let call = slot.until_stopped(async move { saga.saga.call(phase, value, &mut steps).await });
    match timeout(TIME_LIMIT, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(Ok(Returned::Done | Returned::Finished { .. } | Returned::Refused { .. }))) => {
            Some(Finding::NeedsNothing)
        }
        _ => run.finding.lock().take(),
    }
}

impl DryRun {
    /// The value of one of the method's own steps.
    pub(super) fn step<T: DeserializeOwned>(&self, name: &str) -> Result<T, Refusal> {
        let step = self.names.lock().own(&self.log, name);
        // The operation stands at a given value, but a later step can be given its own.
        match step.filter(|it| it.is_final() || self.on_trial.is_some() && it.is_given()) {
            Some(step) => self.read(step),
            None => {
                let name = self.names.lock().stored(name);
                let next = NextStep { name, type_name: type_name::<T>(), shape: sketch::<T>() };
                self.stop(Finding::StandsAt(next))
            }
        }
    }

    /// What `Steps::recorded` gives.
    pub(super) fn recorded<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let step = self.names.lock().any(&self.log, name);
        step.map(|step| self.read(step)).transpose()
    }

    fn read<T: DeserializeOwned>(&self, step: &Step) -> Result<T, Refusal> {
        let read = serde_json::from_slice(step.value.as_ref().ok_or(STOP)?);
        if self.on_trial.as_ref() != Some(&step.name) {
            return read.or(Err(STOP));
        }
        let explain = |error| format!("{error}. Its shape is {}", sketch::<T>());
        self.stop(Finding::Read(read.map(drop).map_err(explain)))
    }

    fn stop<T>(&self, finding: Finding) -> Result<T, Refusal> {
        *self.finding.lock() = Some(finding);
        Err(STOP)
    }
}
