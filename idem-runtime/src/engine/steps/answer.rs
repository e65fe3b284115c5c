//! Stores what an operation's client gets from now on.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use bytes::Bytes;

use super::{conclusion::Answer, session::Session};
use crate::{
    engine::operations::{
        exit::Exit,
        state::OperationState,
        write::{Change, WriteId},
    },
    record::{
        Writer,
        ending::{Cause, Ended, Ending},
        status::{End, Phase, Told},
    },
    refusal::Refusal,
    store::{Priority, operations::Changed},
    telemetry,
};

impl Answer {
    pub(super) fn ended(&self, session: &Session) -> Ended {
        let refused = (self.ending == Ending::Undone).then_some(Cause::Refused);
        Ended { how: self.ending, cause: session.hold.change(|it, _| it.cause).or(refused) }
    }

    /// Makes the key's last record of a response to this answer.
    pub(super) fn writer<'a>(&'a self, session: &'a Session) -> Writer<'a> {
        let has_subject = session.hold.change(|status, _| status.origin.subject.is_some());
        let saga_answer = has_subject.then_some(&*self.json);
        Writer { saga_answer, ..session.writer().ending(self.ended(session)) }
    }

    /// That record, if no handler has made a lasting response.
    pub(super) fn unrendered(&self, session: &Session) -> Result<Arc<[u8]>, Refusal> {
        let seed = session.engine().secrets.mask(session.id(), session.seed()?);
        Ok(self.writer(session).unrendered(self.ended(session), seed, &self.json))
    }
}

/// `record` becomes the key's last record, or waits in the log until the phase `next` is over.
pub(super) async fn store(
    session: &Session,
    ended: Ended,
    next: Option<Phase>,
    record: Arc<[u8]>,
) -> Exit {
    let hold = &session.hold;
    let Some(phase) = next else {
        hold.change(|status, _| status.cause = ended.cause);
        return Exit::End(End::Reached(ended.how), record);
    };
    let is_saga = session.with(|_, state| {
        state.adopt(&hold.engine);
        state.unstored_response = Some(Bytes::from_owner(record));
        let (now, status) = (state.age(), &mut state.status);
        status.told = Told::Response;
        match phase {
            Phase::Undoing => status.start_undo(Cause::Refused, now),
            _ => status.start_continuing(now),
        }
        // The store's clock may be ahead of `now` by that much, and the phase has its whole deadline.
        status.discount(state.age_lag);
        if !status.is_saga() {
            status.park(Cause::Refused, now);
        }
        status.is_saga()
    });
    let plan = |state: &OperationState| {
        let mut status = state.status.clone();
        hold.is_overruled.fetch_or(status.obey_undo_request(state.age()), SeqCst);
        Change::to(&status)
    };
    let calls = hold.calls().at(Priority::Outcome);
    // After an error, the release stores the same.
    match is_saga && matches!(hold.write(calls, WriteId::random(), plan).await, Ok(Changed::Done)) {
        true => Exit::GoOn,
        false => Exit::RELEASE,
    }
}

/// Ends an operation whose `then` or `undo` has succeeded. Its key keeps any response that it has had.
pub(super) fn end_after_response(session: &Session, phase: Phase) -> Result<Exit, Refusal> {
    let how = if phase == Phase::Undoing { Ending::Undone } else { Ending::Finished };
    let state = session.hold.state.lock();
    let (writer, ended) = (session.writer(), Ended { how, cause: state.status.cause });
    let record = match state.log.response().filter(|_| state.status.told == Told::Response) {
        Some(response) => (writer.with_ending(response.clone(), ended))
            .map_err(|unreadable| telemetry::unavailable(session.id(), unreadable))?,
        None => writer.ending(ended).finished(Refusal::Undone.status(), std::iter::empty(), None),
    };
    Ok(Exit::End(End::Reached(how), record))
}
