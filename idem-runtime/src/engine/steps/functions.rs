//! The app's functions for unfinished operations: recovery, undo and the alert for parked ones.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{
    conclusion::Remarks, handle::Steps, log::Log, schedule::Abilities, snapshot::Snapshot,
};
use crate::{
    engine::{
        Output,
        decide::Ending,
        policy::{KeepRule, Policy},
    },
    record::{Answer, Writer},
};

/// A recovery or undo function. Its second argument is the limit on a stored response.
pub(crate) type Function = Arc<dyn Fn(Steps, usize) -> BoxFuture<'static, Returned> + Send + Sync>;

/// Tells the app of a parked operation, and says whether that worked.
pub(crate) type Alert = Arc<dyn Fn(&Snapshot, &Log) -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Functions {
    pub(crate) routes: HashMap<Arc<str>, RouteFunctions>,
    pub(crate) on_parked: Option<Alert>,
    /// How long a parked operation is kept.
    pub(crate) parked_for: Duration,
    /// The deadline of an operation of format 1, which has none of its own.
    pub(crate) default_deadline: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct RouteFunctions {
    /// With its `after`.
    pub(crate) recover: Option<(Duration, Function)>,
    pub(crate) undo: Option<Function>,
}

impl Default for Functions {
    fn default() -> Self {
        Self {
            routes: HashMap::new(),
            on_parked: None,
            parked_for: Duration::from_hours(90 * 24),
            default_deadline: Policy::DEFAULT.deadline,
        }
    }
}

impl Functions {
    pub(crate) fn is_empty(&self) -> bool {
        self.routes.is_empty() && self.on_parked.is_none()
    }

    pub(super) fn recover(&self, route: &str) -> Option<&Function> {
        self.routes.get(route)?.recover.as_ref().map(|(_, function)| function)
    }

    pub(super) fn undo(&self, route: &str) -> Option<&Function> {
        self.routes.get(route)?.undo.as_ref()
    }

    pub(super) fn abilities(&self, route: &str) -> Abilities {
        Abilities {
            after: self.routes.get(route).and_then(|it| Some(it.recover.as_ref()?.0)),
            can_undo: self.undo(route).is_some(),
            can_alert: self.on_parked.is_some(),
            parked_for: self.parked_for,
        }
    }
}

/// What a recovery or undo function has returned, read to its end.
pub(crate) struct Returned {
    pub(crate) answer: Answer,
    /// The body is all there. It is not if it was too large or too slow.
    pub(crate) is_whole: bool,
    /// Under the default `keep`. The route's own must not make a failed recovery final.
    pub(crate) ending: Ending,
    pub(crate) remarks: Remarks,
}

impl Output for Returned {
    fn ending(&mut self, _: KeepRule) -> Ending {
        self.ending
    }

    fn remarks(&mut self) -> Remarks {
        self.remarks.clone()
    }

    async fn capture(&mut self, writer: Writer<'_>) -> Arc<[u8]> {
        let Answer { status, headers, body } = &self.answer;
        writer.finished(*status, headers.iter(), self.is_whole.then_some(body))
    }
}
