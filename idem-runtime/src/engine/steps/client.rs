//! A client's try. It runs the handler, which starts a saga or calls its steps itself.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{
    conclusion::{Conclusion, Remarks},
    exit::{Exit, hold_and_leave},
    method::{self, Verdict},
    recovery,
    saga_value::record_saga,
    session::{SagaTry, Session},
    slot::{Context, StepsSlot, Stop},
    takeover::take_over,
};
use crate::{
    engine::{
        Outcome, Output, Task, Work,
        attempt::Start,
        detach,
        owner::{Owner, withheld},
    },
    record::{
        Writer,
        ending::{Cause, Ended, Ending},
    },
    refusal::Refusal,
    store::Priority,
};

type Handler<O> = Box<dyn FnOnce(Start) -> BoxFuture<'static, O> + Send>;

/// What the client is to get.
struct Reply<O> {
    outcome: Outcome<O>,
    /// The client will act on it, so it may leave only once the store has what the try has left.
    /// Recovery could otherwise come to another end.
    is_binding: bool,
}

impl<O> Reply<O> {
    fn refused(refusal: Refusal) -> Self {
        Self { is_binding: refusal == Refusal::Parked, outcome: Outcome::Refused(refusal) }
    }
}

pub(crate) async fn run<W: Work>(
    owner: Owner,
    slot: Arc<StepsSlot>,
    work: W,
) -> Outcome<W::Output> {
    serve(owner, slot, Box::new(|start| Box::pin(work.run(start)))).await
}

async fn serve<O: Output>(owner: Owner, slot: Arc<StepsSlot>, handler: Handler<O>) -> Outcome<O> {
    let (route, injector) = (Arc::clone(&slot.route), slot.injector.clone());
    let session = Session::new(&owner.lease, route, Priority::Begun, injector);
    session.engine().watch();
    let turn = async {
        let tried = Box::pin(try_handler(&session, &slot, handler)).await;
        tried.unwrap_or_else(|stop| (Exit::RELEASE, Reply::refused(session.stopped(stop))))
    };
    let (Reply { outcome, is_binding }, is_written) =
        hold_and_leave(owner, &session, Box::pin(turn)).await;
    if let Some(injector) = &session.injector {
        Box::pin(recovery::finish_under_test(session.engine(), session.id(), injector)).await;
    }
    if is_binding && !is_written { Outcome::Refused(withheld(&session.lease)) } else { outcome }
}

async fn try_handler<O: Output>(
    session: &Arc<Session>,
    slot: &StepsSlot,
    handler: Handler<O>,
) -> Result<(Exit, Reply<O>), Stop> {
    take_over(session, true).await?;
    session.check_time()?;
    session.save().await?;
    if detach::caller_has_left() && !session.has_begun() {
        let exit = Exit::Release { may_have_effects: false };
        return Ok((exit, Reply::refused(Refusal::Overloaded)));
    }
    let start = Start::seeded(session.seed()?, session.lease.took_over.is_some());
    slot.bind(Context::Owner(Arc::clone(session)));
    let mut output = slot.until_stopped(handler(start)).await?;
    let remarks = output.remarks();
    let saga = std::mem::take(&mut session.state.lock().saga);
    let (exit, is_binding) = match saga {
        SagaTry::NotStarted if !session.needs_saga() => {
            after_steps(session, &mut output, remarks).await?
        }
        // The handler has no say here, so it cannot make a failure look final.
        SagaTry::Returned(Verdict::Unfinished(refusal)) => {
            return Ok((Exit::RELEASE, Reply::refused(refusal)));
        }
        SagaTry::Returned(Verdict::Promised) if !remarks.is_refusal() => (Exit::RELEASE, true),
        SagaTry::Returned(Verdict::Answered(answer)) => {
            output.hold_back();
            // Any other response is made anew for each retry, so a passing fault of the handler
            // does not become the saga's answer.
            let record = match is_final(&mut output, &remarks, answer.ended, &session.lease.task) {
                true => output.capture(session.writer().ending(answer.ended)).await,
                false => method::unrendered(session, &answer)?,
            };
            (method::store(session, answer.next, record).await?, true)
        }
        // The handler has returned before it came to its saga, or has dropped that.
        _ if remarks.is_refusal() && session.has_begun() => {
            let message =
                format!("The handler answered {} before its saga had ended.", remarks.status);
            return Ok((Exit::RELEASE, Reply::refused(method::fail(session, message.into()))));
        }
        _ => {
            // A client that is told of success will not come back to start the saga again.
            if remarks.is_success() {
                record_saga(session).await?;
            }
            (leave_unfinished(session, &remarks, false), remarks.is_success())
        }
    };
    Ok((exit, Reply { outcome: Outcome::Ran(output), is_binding }))
}

/// Whether a handler's response to a saga's answer may stand for every retry.
pub(super) fn is_final(
    output: &mut impl Output,
    remarks: &Remarks,
    ended: Ended,
    task: &Task,
) -> bool {
    let fits = remarks.is_success() || remarks.is_refusal() && ended.how != Ending::Finished;
    fits && output.ending(task.policy.keep).is_stored()
}

/// Acts on the response of a handler that calls its steps itself, and says whether that is binding.
async fn after_steps(
    session: &Session,
    output: &mut impl Output,
    remarks: Remarks,
) -> Result<(Exit, bool), Refusal> {
    let keep = session.lease.task.policy.keep;
    let is_kept = output.ending(keep).is_stored();
    let (mut tried, _) = session.review(true).await;
    tried.has_effects = session.has_begun();
    let conclusion = tried.of_handler(&remarks, keep, is_kept);
    if !remarks.is_success() {
        output.hold_back();
    }
    let exit = match conclusion {
        Conclusion::End => {
            let cause = session.status().and_then(|status| status.cause);
            let ended = tried.has_effects.then_some(Ended { how: Ending::Finished, cause });
            Exit::Answer(output.capture(Writer { ended, ..session.writer() }).await)
        }
        Conclusion::GoOn(phase) => {
            session.note_failure(Some(remarks.status.as_u16()), remarks.message);
            let ended = Ended { how: Ending::Undone, cause: Some(Cause::Refused) };
            let record = output.capture(session.writer().ending(ended)).await;
            method::store(session, Some(phase), record).await?
        }
        _ => leave_unfinished(session, &remarks, output.may_have_effects()),
    };
    Ok((exit, conclusion != Conclusion::Fail))
}

/// Releases the key for a response that is sent but not stored.
fn leave_unfinished(session: &Session, remarks: &Remarks, may_have_effects: bool) -> Exit {
    let mut message = remarks.message.clone();
    if remarks.is_success() {
        session.change(|status| status.is_promised = true);
        message.get_or_insert_with(|| {
            "The client was told of success, but that was not stored: the work had not finished.".into()
        });
    }
    session.note_failure(Some(remarks.status.as_u16()), message);
    Exit::Release { may_have_effects }
}
