//! Lets a test stop an operation at one of its steps, and then see its end.

use std::sync::Arc;

use super::method::try_alone;
use crate::{
    engine::operations::{exit::Exit, hold::Hold},
    record::{ending::Cause, status::Phase},
};

/// `run` may end in an undo, and either may be stopped once.
const MOST_TRIES: usize = 4;

/// Says whether a test wants the operation to stop at this moment of this step.
#[derive(Clone)]
pub(crate) struct CrashInjector {
    pub(crate) strikes: Arc<Strikes>,
    /// An operation that it has stopped going forward passes its deadline at once.
    pub(crate) is_for_good: bool,
}

type Strikes = dyn Fn(&str, Moment) -> bool + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    BeforeStart,
    BeforeCheckpoint,
    AfterCheckpoint,
}

impl CrashInjector {
    /// Makes the tries that follow the client's at once, before its owner leaves.
    pub(super) async fn try_what_follows(&self, hold: &Arc<Hold>, mut exit: Exit) -> Exit {
        for _ in 0..MOST_TRIES {
            let goes_on = matches!(exit, Exit::GoOn | Exit::Release { .. });
            if !goes_on || !self.has_next_try(hold) {
                break;
            }
            exit = Box::pin(try_alone(hold, Some(self.clone()))).await;
        }
        exit
    }

    fn has_next_try(&self, hold: &Hold) -> bool {
        let has_begun = hold.state.lock().has_begun();
        hold.change(|status, now| {
            let has_failed = has_begun && status.is_active() && status.failure.is_some();
            if self.is_for_good && has_failed && status.phase == Phase::Forward {
                status.give_up(Cause::Deadline, now);
            }
            let is_waiting = status.in_phase.wait.is_some() && !has_failed;
            status.is_saga() && status.is_active() && status.phase != Phase::Forward && !is_waiting
        })
    }
}
