//! What is to happen next to an operation that nobody holds, when, and in which queue. Nothing here
//! does I/O.

use std::time::Duration;

use super::{log::Log, setup::Setup};
use crate::{
    record::status::{Hook, Phase, Standing, Status},
    store::Priority,
};

/// The pause between tries starts near the first of these, and doubles up to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(15));
/// The pause between a wait's checks is half of the time that it has lasted, within these.
const CHECK_PAUSES: (Duration, Duration) = (Duration::from_secs(5), Duration::from_hours(6));
/// How long after a call of a hook the next is made, unless that one succeeds.
pub(super) const HOOK_PAUSE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NextAction {
    /// Call the saga's method for the present phase.
    Try,
    /// Undo or park it, since its deadline has passed.
    GiveUp,
    /// Call `on_parked` or `on_ended`.
    CallHook,
    /// Drop a parked operation whose time is up.
    Drop,
    /// Erase a history whose time is up, while the operation must stay for longer.
    ForgetHistory,
}

/// One of a route's queues. Each has turns of its own, so that no kind of work waits for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Line {
    /// The tries that an operator, a wake or a cancel has asked for.
    Asked,
    Undo,
    /// The tries of `run`, and all that needs none of the app's code.
    Routine,
    Then,
    OnParked,
    OnEnded,
}

impl Line {
    pub(super) const ALL: [Self; 6] =
        [Self::Asked, Self::Undo, Self::Routine, Self::Then, Self::OnParked, Self::OnEnded];

    /// It goes into the queue's stored number.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Asked => "asked",
            Self::Undo => "undo",
            Self::Routine => "routine",
            Self::Then => "then",
            Self::OnParked => "on_parked",
            Self::OnEnded => "on_ended",
        }
    }

    /// Where its calls stand in the queue for the store.
    pub(super) fn priority(self) -> Priority {
        match self {
            Self::Asked | Self::Undo | Self::OnParked => Priority::Begun,
            Self::Routine | Self::Then | Self::OnEnded => Priority::Recovery,
        }
    }
}

impl Status {
    /// The next action, and the age at which that is due.
    pub(crate) fn next_action(&self, setup: &Setup) -> Option<(NextAction, Duration)> {
        match &self.standing {
            Standing::Active { .. } => Some(match self.try_at() {
                Some(at) if at < self.in_phase.deadline => (NextAction::Try, at),
                _ => (NextAction::GiveUp, self.in_phase.deadline),
            }),
            Standing::Parked { alert, .. } => {
                let drop_at = self.expires_at(setup);
                match *alert {
                    Hook::DueAt(at) if drop_at.is_none_or(|drop_at| at < drop_at) => {
                        Some((NextAction::CallHook, at))
                    }
                    _ => drop_at.map(|at| (NextAction::Drop, at)),
                }
            }
            Standing::Ended(history) => {
                let forget_at = history.answer_until + self.options.history;
                let is_remembered = history.events.is_some() || history.holds_subject;
                match history.hook {
                    Hook::DueAt(at) => Some((NextAction::CallHook, at)),
                    Hook::Done => (is_remembered && forget_at < history.kept_until)
                        .then_some((NextAction::ForgetHistory, forget_at)),
                }
            }
        }
    }

    /// When it would be dropped or deleted, were it not for a call of a hook that is still due.
    pub(super) fn expires_at(&self, setup: &Setup) -> Option<Duration> {
        match &self.standing {
            Standing::Active { .. } => None,
            Standing::Parked { at, .. } => setup.parked_for.map(|limit| *at + limit),
            Standing::Ended(history) => Some(history.kept_until),
        }
    }

    pub(crate) fn line(&self, setup: &Setup) -> Line {
        match (self.next_action(setup), &self.standing, self.phase) {
            (Some((NextAction::CallHook, _)), Standing::Ended(_), _) => Line::OnEnded,
            (Some((NextAction::CallHook, _)), ..) => Line::OnParked,
            (Some((NextAction::Try, _)), Standing::Active { is_asked_for: true, .. }, _) => {
                Line::Asked
            }
            (Some((NextAction::Try, _)), _, Phase::Undoing) => Line::Undo,
            (Some((NextAction::Try, _)), _, Phase::Continuing) => Line::Then,
            _ => Line::Routine,
        }
    }

    /// When its saga may next be called, if it has one and is active.
    pub(super) fn try_at(&self) -> Option<Duration> {
        let Standing::Active { due_at, .. } = self.standing else { return None };
        self.is_saga().then(|| due_at.max(self.in_phase.retry_at).max(self.settles_at()))
    }

    /// The undo starts no earlier, so that a call in doubt can land first.
    pub(crate) fn settles_at(&self) -> Duration {
        let doubt = self.left_in_doubt.as_ref();
        doubt.map_or(Duration::ZERO, |doubt| doubt.ended_at() + self.options.settle_time)
    }

    /// The pause after a try that has failed at the age `now`.
    ///
    /// The count of tries also grows with crashes, wakes and the failures of earlier steps. So a pause is
    /// never much longer than the time since a step was last recorded.
    pub(crate) fn back_off(&self, now: Duration, log: &Log) -> Duration {
        // Going forward, the first try was the client's, and is not counted.
        let failed = self.in_phase.tries.saturating_add((self.phase == Phase::Forward).into());
        let Some(doublings) = failed.checked_sub(1) else { return Duration::ZERO };
        let doubled = PAUSES.0.saturating_mul(1 << doublings.min(31));
        let stalled_for = now.saturating_sub(log.steps().last().map_or(Duration::ZERO, |it| it.at));
        // This leaves room for jitter, so the pauses of a step that fails again and again still double.
        let longest = (stalled_for.min(PAUSES.1) + PAUSES.0) * 3 / 2;
        self.jittered(doubled.min(longest).min(PAUSES.1), doublings)
    }

    /// When a wait is to be checked again, if no wake comes.
    pub(super) fn next_check(&self, now: Duration) -> Duration {
        let Some(wait) = &self.in_phase.wait else { return now };
        let pause = (now.saturating_sub(wait.since) / 2).clamp(CHECK_PAUSES.0, CHECK_PAUSES.1);
        (now + self.jittered(pause, 0)).min(wait.gives_up_at)
    }

    /// Moves a pause by up to a quarter, so that operations which failed together do not try together.
    fn jittered(&self, pause: Duration, round: u32) -> Duration {
        let random = self.origin.seed.map_or(0, |seed| seed.keyed);
        pause * (384 + (random.rotate_right(round.wrapping_mul(8)) % 256) as u32) / 512
    }
}
