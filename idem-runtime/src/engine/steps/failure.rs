//! What follows when a try has failed, or its steps were stopped.

use super::{
    saga::{Failure, Remedy},
    session::Session,
    slot::Stop,
};
use crate::{
    engine::{
        operations::exit::{Exit, HUNG},
        policy::LONGEST,
    },
    record::{ending::Cause, status::End},
    refusal::Refusal,
    telemetry,
};

/// Notes a failed try, and gives what its client is told.
pub(super) fn fail(session: &Session, Failure { message, remedy }: Failure) -> Refusal {
    session.note_failure(Some(Refusal::StoreUnavailable.status().as_u16()), Some(message));
    let refusal = session.with(|_, state| match remedy {
        Remedy::Park => {
            state.status.park(Cause::Failure, state.age());
            Refusal::Parked
        }
        Remedy::RetryAfter(pause) => {
            state.status.in_phase.retry_at = state.age_at_most() + pause.min(LONGEST);
            Refusal::TryAgain { after: pause.min(LONGEST) }
        }
        Remedy::BackOff => {
            Refusal::TryAgain { after: state.status.back_off(state.age(), &state.log) }
        }
    });
    if refusal != Refusal::Parked {
        telemetry::try_failed(session.id(), session.this_try.lock().names.unrecorded.as_deref());
    }
    refusal
}

/// Notes why the steps could not go on. Gives how the owner leaves, and what the client is told.
pub(super) fn stopped(session: &Session, stop: Stop) -> (Exit, Refusal) {
    let refusal = match stop {
        Stop::UndoRequested => Refusal::InProgress,
        Stop::OutOfTime => give_up(session),
        Stop::Hung => {
            session.note_failure(None, Some(HUNG.into()));
            give_up(session)
        }
        Stop::Failed(refusal) => {
            session.note_failure(Some(refusal.status().as_u16()), Some(refusal.to_string()));
            refusal
        }
        Stop::KeyWasLost(record) => {
            return (Exit::End(End::Discarded, record), Refusal::InProgress);
        }
    };
    (Exit::RELEASE, refusal)
}

fn give_up(session: &Session) -> Refusal {
    let state = &mut *session.hold.state.lock();
    if !state.has_begun() {
        return telemetry::overloaded("the deadline passed before the first step could start");
    }
    state.adopt(session.engine());
    state.status.give_up(Cause::Deadline, state.age());
    if state.status.is_active() { Refusal::InProgress } else { Refusal::Parked }
}
