//! What an app has set up for its unfinished operations: its sagas, its alert and their times.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{log::Log, sagas::Sagas, schedule::Abilities, snapshot::Snapshot};
use crate::{engine::policy::Policy, record::status::DEFAULT_SETTLE_TIME};

/// Tells the app of a parked operation, and says whether that worked.
pub(crate) type Alert = Arc<dyn Fn(&Snapshot, &Log) -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) sagas: Sagas,
    pub(crate) on_parked: Option<Alert>,
    /// How long a parked operation is kept, if the app has set a limit.
    pub(crate) parked_for: Option<Duration>,
    pub(crate) settle_time: Duration,
    /// The deadline of an operation of format 1, which has none of its own.
    pub(crate) default_deadline: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            sagas: Sagas::default(),
            on_parked: None,
            parked_for: None,
            settle_time: DEFAULT_SETTLE_TIME,
            default_deadline: Policy::DEFAULT.deadline,
        }
    }
}

impl Setup {
    pub(crate) fn is_empty(&self) -> bool {
        self.sagas.routes().is_empty() && self.on_parked.is_none()
    }

    pub(crate) fn abilities(&self, route: &str) -> Abilities {
        Abilities {
            has_saga: self.sagas.of_route(route).is_some(),
            can_alert: self.on_parked.is_some(),
            parked_for: self.parked_for,
        }
    }
}
