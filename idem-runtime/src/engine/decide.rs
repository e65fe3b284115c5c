//! The engine's decisions, as plain functions.

use std::time::Duration;

use http::{StatusCode, header::LOCATION};

use super::{
    Task,
    policy::{Correction, Keep, KeepRule, OnCrash},
};
use crate::{
    identity::Fingerprint,
    record::{Answer, Record, State, Token, Vacancy},
    refusal::Refusal,
};

/// What a claimant does about the record that is in its way.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// The record is its own claim, whose reply was lost.
    Own,
    TakeOver(Vacancy),
    Replay(Answer),
    Refuse(Refusal),
    /// It depends on whether a lease has run out, which only the store's clock can say.
    AskClock,
}

/// `remaining` is the record's remaining lifetime, if the store has said.
pub(crate) fn claim(
    task: &Task,
    claimant: Token,
    found: Record,
    remaining: Option<Duration>,
) -> Decision {
    if found.fingerprint != task.fingerprint && found.state != State::Vacant(Vacancy::Open) {
        // A request that is running may yet fail, and open the key to this one.
        let waits = task.policy.correction == Correction::Allow && !task.policy.wait.is_zero();
        return match (found.state, remaining) {
            (State::Running { .. }, None) if waits => Decision::AskClock,
            (State::Running { ttl, .. }, Some(left)) if waits && is_leased(ttl, left) => {
                Decision::Refuse(Refusal::InProgress)
            }
            _ => Decision::Refuse(Refusal::KeyReused),
        };
    }
    let vacancy = match (found.state, remaining) {
        (State::Answered(answer), _) => return Decision::Replay(answer),
        (State::Unstored(answer), _) => return Decision::Refuse(not_stored(&answer)),
        (State::Running { owner, .. }, _) if owner == claimant => return Decision::Own,
        (State::Running { .. }, None) => return Decision::AskClock,
        (State::Running { ttl, .. }, Some(remaining)) if is_leased(ttl, remaining) => {
            return Decision::Refuse(Refusal::InProgress);
        }
        (State::Running { .. }, Some(_)) => Vacancy::Crashed,
        (State::Vacant(vacancy), _) => vacancy,
    };
    match (vacancy, task.policy.on_crash) {
        (Vacancy::Crashed, OnCrash::Refuse) => Decision::Refuse(Refusal::OutcomeUnknown),
        _ => Decision::TakeOver(vacancy),
    }
}

/// What a request that cannot claim the key is told about the record that a read found.
///
/// The read may have come from a standby that lags, so only a finished record gives a final answer.
/// `None` means that it would take a write to know.
pub(crate) fn from_read(task: &Task, found: Record, remaining: Duration) -> Option<Decision> {
    let is_same = found.fingerprint == task.fingerprint;
    match found.state {
        State::Answered(answer) if is_same => Some(Decision::Replay(answer)),
        State::Unstored(answer) if is_same => Some(Decision::Refuse(not_stored(&answer))),
        State::Answered(_) | State::Unstored(_) => Some(Decision::Refuse(Refusal::KeyReused)),
        State::Running { ttl, .. } if is_same && is_leased(ttl, remaining) => {
            Some(Decision::Refuse(Refusal::InProgress))
        }
        State::Running { .. } | State::Vacant(_) => None,
    }
}

/// What an owner leaves behind when its output is not stored. No other place opens a key to
/// correction.
///
/// A changed request gets new downstream keys. So the key opens only if nothing that was done under
/// it can have taken effect: neither by this run (`may_have_effects`), nor by the one whose vacancy
/// it `took_over`.
pub(crate) fn release(task: &Task, took_over: Option<Vacancy>, may_have_effects: bool) -> Vacancy {
    // Without a fingerprint, any request may take a released key already.
    let is_wanted =
        task.policy.correction == Correction::Allow && task.fingerprint != Fingerprint::NONE;
    if is_wanted && !may_have_effects && !is_bound(took_over) {
        Vacancy::Open
    } else {
        Vacancy::Released
    }
}

/// Whether a key with this vacancy, or with none, is bound to a request.
pub(crate) fn is_bound(vacancy: Option<Vacancy>) -> bool {
    vacancy.is_some_and(|vacancy| vacancy != Vacancy::Open)
}

/// `ttl` is the owner's, from its record: the claimant's may differ during a deploy.
pub(crate) fn is_leased(ttl: Duration, remaining: Duration) -> bool {
    remaining > ttl
}

fn not_stored(answer: &Answer) -> Refusal {
    let location = answer.headers.get(LOCATION);
    let location = location.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    Refusal::ResponseNotStored { status: answer.status, location }
}

/// What becomes of a response, and of the writes in the handler's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Stored, and the writes count.
    Effective,
    /// Stored, but the writes are undone.
    Declined,
    /// Not stored, and the writes are undone.
    Failed,
    /// As `Failed`, although the response reports success.
    Disowned,
}

impl Ending {
    pub(crate) fn of(status: StatusCode, rule: KeepRule, asked: Option<Keep>) -> Self {
        let status = status.as_u16();
        let is_final = status < 500 && !matches!(status, 401 | 403 | 408 | 425 | 429);
        let is_success = if rule == KeepRule::Only2xx { status / 100 == 2 } else { status < 400 };
        match (asked, is_success, rule) {
            (Some(Keep::Always), ..) | (None, true, _) => Self::Effective,
            (Some(Keep::Never), true, _) => Self::Disowned,
            (Some(Keep::RollBack), ..) => Self::Failed,
            (None, false, KeepRule::All) => Self::Declined,
            (None, false, KeepRule::Final) if is_final => Self::Declined,
            (_, false, _) => Self::Failed,
        }
    }

    pub(crate) fn is_stored(self) -> bool {
        matches!(self, Self::Effective | Self::Declined)
    }
}
