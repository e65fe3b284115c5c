//! The engine's decisions, as plain functions.

use std::time::Duration;

use http::{StatusCode, header::LOCATION};

use super::{
    Mode, Task,
    policy::{Correction, Keep, KeepRule, OnCrash},
};
use crate::{
    identity::Fingerprint,
    record::{Answer, Record, State, Vacancy, ending::Ending as How},
    refusal::Refusal,
};

/// What a claimant does about the record that is in its way.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    TakeOver,
    Replay,
    /// The handler makes a response of the saga's answer, without taking the key.
    Render,
    /// The key's operation has begun, and its state says what follows.
    LoadOperation,
    Refuse(Refusal),
    /// It depends on the record's remaining lifetime, which only the store's clock can say.
    ReadPrimary,
}

/// `remaining` is the record's remaining lifetime, if the store has said.
pub(crate) fn claim(task: &Task, found: &Record, remaining: Option<Duration>) -> Decision {
    let is_open = matches!(found.state, State::Vacant { vacancy: Vacancy::Open, .. });
    if found.fingerprint != task.fingerprint && !is_open {
        // A request that is running may yet fail, and open the key to this one.
        let waits = task.policy.correction == Correction::Allow && !task.policy.wait.is_zero();
        return match (&found.state, remaining) {
            (State::Running { .. }, None) if waits => Decision::ReadPrimary,
            (State::Running { ttl, .. }, Some(left)) if waits && is_leased(*ttl, left) => {
                Decision::Refuse(Refusal::InProgress)
            }
            _ => Decision::Refuse(Refusal::KeyReused),
        };
    }
    let is_undone = found.ended.is_some_and(|ended| ended.how == How::Undone);
    let vacancy = match (&found.state, remaining) {
        (State::Operation(_), _) => return Decision::LoadOperation,
        _ if found.has_begun() => return Decision::LoadOperation,
        (State::Answered(_), _) => return Decision::Replay,
        (State::Unrendered(_), _) if task.mode == Mode::Steps => return Decision::Render,
        (State::Unrendered(answer), _) => {
            let status = answer.ended.status();
            return Decision::Refuse(Refusal::ResponseNotStored { status, location: None });
        }
        (State::Unstored(_), _) if is_undone => {
            return Decision::Refuse(Refusal::Undone);
        }
        (State::Unstored(answer), _) => return Decision::Refuse(not_stored(answer)),
        (State::Running { .. }, None) => return Decision::ReadPrimary,
        (State::Running { ttl, .. }, Some(remaining)) if is_leased(*ttl, remaining) => {
            return Decision::Refuse(Refusal::InProgress);
        }
        (State::Running { .. }, Some(_)) => Vacancy::Crashed,
        (State::Vacant { vacancy, .. }, _) => *vacancy,
    };
    match (vacancy, task.policy.on_crash) {
        (Vacancy::Crashed, OnCrash::Refuse) => Decision::Refuse(Refusal::OutcomeUnknown),
        _ => Decision::TakeOver,
    }
}

/// What a read justifies that may have come from a standby that lags.
///
/// Only a record that can no longer change gives a final answer. `None` means that it would take
/// the primary to know.
pub(crate) fn from_read(
    task: &Task,
    found: &Record,
    remaining: Option<Duration>,
) -> Option<Decision> {
    let is_finished =
        matches!(found.state, State::Answered(_) | State::Unstored(_) | State::Unrendered(_));
    Some(claim(task, found, remaining)).filter(|decision| {
        is_finished
            || matches!(decision, Decision::LoadOperation | Decision::Refuse(Refusal::InProgress))
    })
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
