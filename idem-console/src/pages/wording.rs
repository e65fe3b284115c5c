//! How states and times read on a page.

use std::time::Duration;

use axum::http::StatusCode;
use idem_runtime::{
    KeyState,
    operations::{Stage, Summary},
};

/// How much attention something needs.
#[derive(Clone, Copy)]
pub(super) enum Tone {
    Good,
    Busy,
    Warning,
    Bad,
}

impl Tone {
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }
}

pub(super) fn state(state: KeyState) -> (&'static str, Tone) {
    match state {
        KeyState::Running => ("Running", Tone::Busy),
        KeyState::Released => ("Waiting", Tone::Warning),
        KeyState::Crashed => ("Crashed", Tone::Warning),
        KeyState::Undoing => ("Undoing", Tone::Warning),
        KeyState::Continuing => ("Continuing", Tone::Busy),
        KeyState::Parked => ("Parked", Tone::Bad),
        KeyState::Done(_) | KeyState::NotStored(_) | KeyState::Sealed => ("Ended", Tone::Good),
        _ => ("Unknown", Tone::Warning),
    }
}

/// Its name, what it means, and its tone when there are any.
pub(super) fn stage(stage: Stage) -> (&'static str, &'static str, Tone) {
    match stage {
        Stage::Parked => ("Parked", "Waiting for a person", Tone::Bad),
        Stage::Undoing => ("Undoing", "Being reversed", Tone::Warning),
        Stage::Continuing => ("Continuing", "Answered, with work left", Tone::Busy),
        Stage::Forward => ("Forward", "Running, or to be retried", Tone::Busy),
        _ => (stage.as_str(), "", Tone::Busy),
    }
}

/// What is happening to the operation, and what follows if nobody acts.
pub(super) fn situation(operation: &Summary) -> String {
    let next = operation.next_try_in.map(soon);
    let at_deadline = if operation.has_undo { "undone" } else { "parked" };
    match (operation.state, operation.resumes_as, next) {
        (KeyState::Parked, Stage::Undoing, _) => {
            "Its undo did not finish in time. Nothing more happens until someone acts.".into()
        }
        (KeyState::Parked, ..) => {
            "It did not finish by its deadline. Nothing more happens until someone acts.".into()
        }
        (KeyState::Running, Stage::Undoing, _) => "Its undo function is running.".into(),
        (KeyState::Running, ..) => "It is running on one of the app's instances.".into(),
        (_, Stage::Undoing, Some(next)) => format!("It is being undone. The next try is {next}."),
        (_, Stage::Undoing, None) => "It is to be undone, but no further try is due.".into(),
        (_, Stage::Continuing, Some(next)) => {
            format!("Its client has been answered. The next try at the rest is {next}.")
        }
        (_, Stage::Continuing, None) => "Its client has been answered, but no further try at the \
                                         rest is due. At its deadline it is parked."
            .into(),
        (_, _, Some(next))
            if operation.age < operation.deadline
                && !operation.awaits_client
                && operation.has_recovery =>
        {
            format!("It has stopped part of the way. The next try is {next}.")
        }
        _ => format!(
            "It has stopped part of the way, and waits for its client to retry. At its deadline \
             it is {at_deadline}."
        ),
    }
}

/// What a retry gets, for a key that has no unfinished steps.
pub(super) fn outcome(state: KeyState) -> String {
    match state {
        KeyState::Done(done) => {
            format!("It has ended. A retry gets its response, {}.", status(done))
        }
        KeyState::NotStored(done) => format!(
            "It ended with {}. Its response was erased or could not be stored, so a retry gets 410.",
            status(done)
        ),
        KeyState::Sealed => "Its record is encrypted with a key that this instance lacks.".into(),
        KeyState::Running => "Its handler is running, and has begun no step.".into(),
        KeyState::Crashed => {
            "Its handler crashed, and recorded no step. It may or may not have taken effect.".into()
        }
        _ => "Its handler gave a response that is not kept, so a retry runs it again.".into(),
    }
}

pub(super) fn status(status: StatusCode) -> String {
    format!("{} {}", status.as_u16(), status.canonical_reason().unwrap_or_default()).trim().into()
}

pub(super) fn soon(wait: Duration) -> String {
    if wait.as_secs() == 0 { "due now".into() } else { format!("in {}", duration(wait)) }
}

/// Its two largest units, as in `3 h 20 min`.
pub(super) fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, large_unit, small, small_unit) = match seconds {
        0 => return format!("{} ms", duration.as_millis()),
        1..60 => return format!("{seconds} s"),
        60..3600 => (seconds / 60, "min", seconds % 60, "s"),
        3600..86_400 => (seconds / 3600, "h", seconds / 60 % 60, "min"),
        _ => (seconds / 86_400, "d", seconds / 3600 % 24, "h"),
    };
    match small {
        0 => format!("{large} {large_unit}"),
        _ => format!("{large} {large_unit} {small} {small_unit}"),
    }
}

/// With a comma between thousands.
pub(super) fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

pub(super) fn operations(count: u64) -> String {
    match count {
        1 => "1 operation is".into(),
        _ => format!("{} operations are", number(count)),
    }
}
