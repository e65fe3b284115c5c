//! Calls the method of a saga's present phase, and acts on what it returns.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    conclusion::Conclusion,
    exit::Exit,
    handle::Steps,
    saga::{Failure, Remedy},
    saga_value::{begin_method, record_saga, start_saga},
    sagas::{Registered, Returned},
    schedule,
    session::{SagaTry, Session},
    slot::{StepsSlot, Stop},
};
use crate::{
    engine::policy::LONGEST,
    record::{
        ending::{Cause, Ended, Ending},
        link::Content,
        status::{Phase, Status},
    },
    refusal::Refusal,
    telemetry::{self, RecoveryCounter},
};

/// What one call of a method has come to.
#[derive(Clone)]
pub(super) enum Verdict {
    Answered(Answered),
    /// `run` has finished while a step has no value. Its answer is sent but not stored.
    Promised,
    /// `then` or `undo` has succeeded.
    Done,
    /// The operation is to be tried again or is parked, and its client is told this.
    Unfinished(Refusal),
}

/// The answer of `run`, which is yet to be stored.
#[derive(Clone)]
pub(super) struct Answered {
    pub(super) json: Bytes,
    /// How the operation ends if nobody steps in.
    pub(super) ended: Ended,
    /// The phase that follows the answer, if any does.
    pub(super) next: Option<Phase>,
}

/// Runs `run` for a client, and gives its answer. `value` counts unless the operation has one.
pub(super) async fn start(
    session: &Session,
    saga: &Registered,
    value: Bytes,
    steps: &mut Steps,
) -> Result<Bytes, Refusal> {
    let slot = Arc::clone(&steps.0);
    slot.or_stop(start_saga(session, saga, value)).await;
    let returned = call(session, saga, steps).await;
    let verdict = slot.or_stop(slot.uncancellable(judge(session, &returned, true))).await;
    session.state.lock().saga = SagaTry::Returned(verdict.clone());
    match (verdict, returned) {
        (Verdict::Unfinished(refusal), _) => Err(refusal),
        (_, Returned::Finished { answer, .. } | Returned::Refused { answer }) => Ok(answer),
        _ => Err(Refusal::Misconfigured),
    }
}

/// Makes one try without a client, at whichever method is due.
pub(super) async fn try_alone(session: &Arc<Session>) -> Result<Exit, Stop> {
    let status = session.status().ok_or(Refusal::Misconfigured)?;
    let saga =
        session.engine().setup.sagas.of_route(&status.route).ok_or(Refusal::Misconfigured)?;
    let mut counted = RecoveryCounter::start(&status.route, status.phase == Phase::Undoing);
    let verdict = if status.phase == Phase::Undoing && !session.has_effects().await {
        Verdict::Done
    } else {
        session.seed()?;
        session.save().await?;
        session.state.lock().saga = SagaTry::Running;
        let slot = StepsSlot::owned_by(session);
        let mut steps = slot.lend().ok_or(Refusal::Misconfigured)?;
        let returned =
            slot.until_stopped(async move { call(session, &saga, &mut steps).await }).await?;
        judge(session, &returned, false).await?
    };
    counted.is_finished = !matches!(verdict, Verdict::Unfinished(_));
    Ok(match verdict {
        Verdict::Answered(answer) => {
            store(session, answer.next, unrendered(session, &answer)?).await?
        }
        Verdict::Done => Exit::Answer(last_record(session, &status).await?),
        Verdict::Promised | Verdict::Unfinished(_) => Exit::RELEASE,
    })
}

/// The key's last record once `then` or `undo` has succeeded. It has any answer that the client has had.
async fn last_record(session: &Session, status: &Status) -> Result<Arc<[u8]>, Refusal> {
    let how = if status.phase == Phase::Undoing { Ending::Undone } else { Ending::Finished };
    let ended = Ended { how, cause: status.cause };
    let Some(link) = status.response else {
        let writer = session.writer().ending(ended);
        return Ok(writer.finished(Refusal::Undone.status(), std::iter::empty(), None));
    };
    let record = session.log.lock().await.response(link).ok_or(Refusal::StoreUnavailable)?;
    let record = session.writer().with_ending(Bytes::from_owner(record), ended);
    record.map_err(|unreadable| telemetry::unavailable(session.id(), unreadable))
}

async fn call(session: &Session, saga: &Registered, steps: &mut Steps) -> Returned {
    match begin_method(session).await {
        (phase, Some(value)) => saga.saga.call(phase, value, steps).await,
        (_, None) => Returned::Unreadable(
            "the saga has no value, since the first step of the operation that it has taken over has none".into(),
        ),
    }
}

async fn judge(
    session: &Session,
    returned: &Returned,
    has_client: bool,
) -> Result<Verdict, Refusal> {
    let (tried, fault) = session.review(has_client).await;
    let conclusion = tried.of_saga(returned);
    if conclusion != Conclusion::End {
        record_saga(session).await?;
    }
    let first_cause = session.status().and_then(|status| status.cause);
    let no_value = || {
        // If no step has failed in this try, it has passed by one of an earlier try.
        let state = &mut *session.state.lock();
        state.has_strayed |= state.names.unrecorded.is_none();
        let fault = fault.as_deref().unwrap_or_default();
        tracing::error!(id = %session.id(), "a saga's try has failed, since it returned `Ok` {fault}");
        format!("The saga returned `Ok` {fault}.")
    };
    let failure = match (conclusion, returned) {
        (
            Conclusion::End | Conclusion::GoOn(_),
            Returned::Finished { answer, .. } | Returned::Refused { answer },
        ) => {
            let ended = match returned {
                Returned::Finished { .. } => Ended { how: Ending::Finished, cause: first_cause },
                _ => Ended { how: Ending::Undone, cause: first_cause.or(Some(Cause::Refused)) },
            };
            let next = if let Conclusion::GoOn(phase) = conclusion { Some(phase) } else { None };
            return Ok(Verdict::Answered(Answered { json: answer.clone(), ended, next }));
        }
        (Conclusion::End, _) => return Ok(Verdict::Done),
        (Conclusion::Promise, _) => {
            session.change(|status| status.is_promised = true);
            fail(session, no_value().into());
            return Ok(Verdict::Promised);
        }
        (_, Returned::Failed(failure)) => failure.clone(),
        (_, Returned::Refused { .. }) => {
            Failure::park("The saga has refused, but its client was told of success before.")
        }
        (_, Returned::Unreadable(fault)) => {
            tracing::error!(id = %session.id(), "{fault}");
            session.state.lock().has_strayed = true;
            fault.into()
        }
        (_, Returned::Finished { .. } | Returned::Done) => no_value().into(),
    };
    Ok(Verdict::Unfinished(fail(session, failure)))
}

/// Notes a failed try, and gives what its client is told.
pub(super) fn fail(session: &Session, Failure { message, remedy }: Failure) -> Refusal {
    let now = session.lease.age();
    session.note_failure(Some(Refusal::StoreUnavailable.status().as_u16()), Some(message));
    let after = match remedy {
        Remedy::Park => {
            return session
                .park(Cause::Failure, "no further try can help; its last failure says why");
        }
        Remedy::RetryAfter(pause) => {
            session.change(|status| status.retry_at = now + pause.min(LONGEST));
            pause.min(LONGEST)
        }
        Remedy::BackOff => session.status().as_ref().map(schedule::back_off).unwrap_or_default(),
    };
    telemetry::try_failed(session.id(), session.state.lock().names.unrecorded.as_deref());
    Refusal::TryAgain { after }
}

/// The last record of a saga whose answer no handler has made a lasting response of.
pub(super) fn unrendered(session: &Session, answer: &Answered) -> Result<Arc<[u8]>, Refusal> {
    let seed = session.engine().secrets.mask(session.id(), session.seed()?);
    Ok(session.writer().unrendered(answer.ended, seed, &answer.json))
}

/// Stores what the client gets from now on. It is the key's last record, or waits in the log until
/// the phase `next` is over.
pub(super) async fn store(
    session: &Session,
    next: Option<Phase>,
    record: Arc<[u8]>,
) -> Result<Exit, Refusal> {
    let Some(phase) = next else { return Ok(Exit::Answer(record)) };
    session.save().await?;
    let link = session.append(Content::Response(Bytes::from_owner(record))).await?;
    let now = session.lease.age();
    session.change(|status| {
        status.response = Some(link);
        match phase {
            Phase::Undoing => status.start_undo(Cause::Refused, now),
            _ => status.start_continuing(now),
        }
    });
    let status = session.status().ok_or(Refusal::Misconfigured)?;
    if !session.abilities(&status).can_undo(&status) {
        session.park(Cause::Refused, "it was refused with a call in doubt, and is no saga");
        return Ok(Exit::RELEASE);
    }
    let goes_on = status.is_saga() && status.settles_at <= now && session.injector.is_none();
    let Some(turn) = goes_on.then(|| session.engine().jobs.admit_follow_up()).flatten() else {
        return Ok(Exit::RELEASE);
    };
    session.change(|status| status.tries = 1);
    // After an error, the release stores the same status.
    Ok(if session.save().await.is_ok() { Exit::GoOn(turn) } else { Exit::RELEASE })
}
