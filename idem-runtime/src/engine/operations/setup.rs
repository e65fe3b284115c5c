//! What an app has set up for its operations: its sagas, its hooks and their limits.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::state::OperationState;
use crate::{
    engine::{Engine, Task, policy::Policy, steps::sagas::Sagas},
    record::status::{Options, Status},
    telemetry::LinkFn,
};

/// Tells the app of an operation, and says whether that worked.
pub(crate) type HookFn =
    Arc<dyn Fn(&Engine, &OperationState) -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) sagas: Sagas,
    pub(crate) on_parked: Option<HookFn>,
    pub(crate) on_ended: Option<HookFn>,
    pub(crate) link_traces: Option<LinkFn>,
    /// How long a parked operation is kept, if the app has set a limit.
    pub(crate) parked_for: Option<Duration>,
    pub(crate) history: Duration,
    pub(crate) settle_time: Duration,
    /// How many operations of one queue this instance works on at once.
    pub(crate) max_background_tries: usize,
    /// The deadline of an operation that has none of its own.
    pub(crate) default_deadline: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            sagas: Sagas::default(),
            on_parked: None,
            on_ended: None,
            link_traces: None,
            parked_for: None,
            history: Duration::from_hours(7 * 24),
            settle_time: Duration::from_mins(2),
            max_background_tries: 256,
            default_deadline: Policy::DEFAULT.deadline,
        }
    }
}

impl Setup {
    pub(crate) fn is_empty(&self) -> bool {
        self.sagas.routes().is_empty() && self.on_parked.is_none() && self.on_ended.is_none()
    }

    /// The hook that hears of an operation which is parked or has ended.
    pub(super) fn hook_for(&self, status: &Status) -> Option<&HookFn> {
        if status.history().is_some() { self.on_ended.as_ref() } else { self.on_parked.as_ref() }
    }

    pub(crate) fn options_for(&self, task: &Task) -> Options {
        Options {
            ttl: task.policy.ttl,
            lease: task.policy.lease,
            time_allowed: task.policy.deadline,
            settle_time: self.settle_time,
            history: self.history,
            key_recurs: !task.derived,
            has_on_parked: self.on_parked.is_some(),
            has_on_ended: self.on_ended.is_some(),
        }
    }
}
