//! How states and times read on a page.

use std::time::Duration;

use axum::http::StatusCode;
use idem_runtime::{
    Inspection, KeyState,
    operations::{Cause, Ending, Stage, Summary},
};

use crate::verb::Verb;

/// How much attention something needs.
#[derive(Clone, Copy)]
pub(super) enum Tone {
    Good,
    Busy,
    Warning,
    Bad,
    Neutral,
}

impl Tone {
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Warning => "warning",
            Self::Bad => "bad",
            Self::Neutral => "neutral",
        }
    }
}

fn state(state: KeyState) -> (&'static str, Tone) {
    match state {
        KeyState::Running => ("Running", Tone::Busy),
        KeyState::Released => ("To be retried", Tone::Warning),
        KeyState::Waiting => ("Waiting", Tone::Neutral),
        KeyState::Crashed => ("Crashed", Tone::Warning),
        KeyState::Undoing => ("Undoing", Tone::Warning),
        KeyState::Continuing => ("Continuing", Tone::Busy),
        KeyState::Parked => ("Parked", Tone::Bad),
        KeyState::Done(_) | KeyState::NotStored(_) | KeyState::Sealed | KeyState::Ended => {
            ("Ended", Tone::Neutral)
        }
        _ => ("Unknown", Tone::Warning),
    }
}

/// How it has ended, if that is on record, and otherwise its state.
pub(super) fn standing(ending: Option<Ending>, otherwise: KeyState) -> (&'static str, Tone) {
    match ending {
        Some(Ending::Finished) => ("Finished", Tone::Good),
        Some(Ending::Undone) => ("Undone", Tone::Warning),
        Some(Ending::Closed) => ("Closed", Tone::Neutral),
        _ => state(otherwise),
    }
}

pub(super) fn ended(ending: Option<Ending>) -> &'static str {
    match ending {
        Some(Ending::Finished) => "It has finished.",
        Some(Ending::Undone) => "It was undone.",
        Some(Ending::Closed) => "An operator has closed it.",
        _ => "It has ended.",
    }
}

pub(super) fn verb(verb: Verb) -> &'static str {
    match verb {
        Verb::Resume => "Resume",
        Verb::Undo => "Undo",
        Verb::Resolve => "Resolve",
        Verb::Withdraw => "Withdraw",
        Verb::Close => "Close",
    }
}

pub(super) fn cause(cause: Cause) -> &'static str {
    match cause {
        Cause::Refused => "The app refused it",
        Cause::Deadline => "It ran out of time",
        Cause::Operator => "An operator stepped in",
        Cause::Failure => "Its saga asked for a person",
        Cause::LostKey => "The store lost its key",
        Cause::WaitLimit => "Its wait reached its limit",
        Cause::Cancelled => "The app cancelled it",
        _ => "Unknown",
    }
}

/// Its name, what it means, and its tone when there are any.
pub(super) fn stage(stage: Stage) -> (&'static str, &'static str, Tone) {
    match stage {
        Stage::Parked => ("Parked", "In need of a person", Tone::Bad),
        Stage::Undoing => ("Undoing", "Being reversed", Tone::Warning),
        Stage::Continuing => ("Continuing", "Answered, with work left", Tone::Busy),
        Stage::Forward => ("Forward", "Running, or to be retried", Tone::Busy),
        Stage::Waiting => ("Waiting", "For something outside", Tone::Neutral),
        _ => (stage.as_str(), "", Tone::Busy),
    }
}

/// What is happening to the operation, and what follows if nobody acts.
pub(super) fn situation(operation: &Summary) -> String {
    if operation.state == KeyState::Parked {
        return format!("{} Nothing more happens until someone acts.", why_parked(operation));
    }
    let is_running = operation.state == KeyState::Running;
    if operation.is_undo_requested {
        return "Its undo has been asked for, and starts once the running try has stopped. No \
                further step goes forward."
            .into();
    } else if let Some(wait) = &operation.wait {
        return format!("It waits for “{}”, and asks again by itself.", wait.step);
    }
    let present = match operation.resumes_as {
        Stage::Undoing if is_running => return "Its undo is running.".into(),
        _ if is_running => return "It is running on one of the app's instances.".into(),
        Stage::Undoing => "It is being undone.",
        Stage::Continuing => "Its client has been answered, and work is left.",
        _ if operation.has_saga => "It has stopped part of the way.",
        _ => "It has stopped part of the way, and waits for its client to retry.",
    };
    match operation.next_try_in {
        Some(wait) if operation.age + wait < operation.deadline => {
            format!("{present} The next try is {}.", soon(wait))
        }
        Some(_) if operation.resumes_as == Stage::Forward => {
            format!("{present} At its deadline it is undone.")
        }
        _ => format!("{present} At its deadline it is parked."),
    }
}

fn why_parked(operation: &Summary) -> &'static str {
    match operation.resumes_as {
        Stage::Undoing if operation.has_saga => "Its undo could not finish.",
        Stage::Undoing => "It is to be undone, but it has no saga that could do that.",
        Stage::Continuing => "Its client has been answered, but the rest could not finish.",
        _ => "It could not finish.",
    }
}

/// How a key that has no unfinished steps stands, and what a retry gets.
pub(super) fn outcome(key: &Inspection) -> String {
    let ended = ended(key.ending);
    match (key.state, key.ending) {
        // These statuses also stand for a saga's answer that its handler has yet to give a status.
        (KeyState::Done(StatusCode::OK), Some(Ending::Finished))
        | (KeyState::Done(StatusCode::CONFLICT), Some(Ending::Undone)) => {
            format!("{ended} A retry gets its answer.")
        }
        (KeyState::Done(done), _) => {
            format!("{ended} A retry gets its response, {}.", status(done))
        }
        (KeyState::NotStored(StatusCode::GONE), Some(Ending::Undone)) => {
            format!("{ended} A retry gets 410.")
        }
        (KeyState::NotStored(done), _) => format!(
            "{ended} Its response, {}, was erased or could not be stored, so a retry gets 410.",
            status(done)
        ),
        (KeyState::Sealed, _) => {
            "Its record is encrypted with a key that this instance lacks.".into()
        }
        (KeyState::Running, _) => "Its handler is running, and has begun no step.".into(),
        (KeyState::Crashed, _) => {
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

pub(super) fn count(count: usize) -> String {
    match count {
        1 => "1 operation".into(),
        _ => format!("{} operations", number(count as u64)),
    }
}

pub(super) fn operations(count: u64) -> String {
    format!("{} {}", self::count(count as usize), if count == 1 { "is" } else { "are" })
}
