//! A client's try. It runs the handler, which starts a saga or calls its steps itself.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use futures_util::future::BoxFuture;

use super::{
    answer, beginning,
    conclusion::{Conclusion, HandlerConclusion, ResponseInfo},
    failure,
    session::Session,
    slot::{Context, StepsSlot, Stop},
    this_try::SagaTry,
};
use crate::{
    engine::{
        Outcome, Output, Task, Work,
        attempt::Start,
        detach,
        lease::Lease,
        operations::{
            exit::{Exit, hold_and_leave},
            hold::Hold,
        },
        owner::{Owner, withheld},
    },
    record::{
        ending::{Cause, Ended, Ending},
        status::{End, Phase},
    },
    refusal::Refusal,
};

/// The work behind a box, so that the rest is compiled once for each type of output.
struct Handler<O> {
    run: Box<dyn FnOnce(Start) -> BoxFuture<'static, O> + Send>,
    takes_attempt: bool,
}

/// What the client is to get.
struct Reply<O> {
    outcome: Outcome<O>,
    /// The client will act on it, so it may leave only once the store has what the try has left.
    /// A later try could otherwise come to another end.
    is_binding: bool,
}

impl<O> Reply<O> {
    fn refused(refusal: Refusal) -> Self {
        Self { is_binding: refusal == Refusal::Parked, outcome: Outcome::Refused(refusal) }
    }
}

/// The try of a request that has claimed a key without an operation.
pub(crate) async fn start<W: Work>(
    owner: Owner<Lease>,
    slot: Arc<StepsSlot>,
    work: W,
) -> Outcome<W::Output> {
    resume(owner.pass_to(|lease| Hold::of_key(lease, &slot.route)), work).await
}

/// The try of a request that owns its key's operation.
pub(crate) async fn resume<W: Work>(owner: Owner<Hold>, work: W) -> Outcome<W::Output> {
    let (Some(slot), takes_attempt) = (work.steps(), work.takes_attempt()) else {
        return Outcome::Refused(Refusal::Misconfigured);
    };
    serve(owner, slot, Handler { run: Box::new(|start| Box::pin(work.run(start))), takes_attempt })
        .await
}

async fn serve<O: Output>(
    owner: Owner<Hold>,
    slot: Arc<StepsSlot>,
    handler: Handler<O>,
) -> Outcome<O> {
    let hold = Arc::clone(&owner.holder);
    let session = Session::new(&hold, Some(Arc::clone(&slot.route)), slot.injector.clone());
    hold.engine.watch();
    let turn = async {
        let tried = Box::pin(try_handler(&session, &slot, handler)).await;
        let (mut exit, reply) = tried.unwrap_or_else(|stop| {
            let (exit, refusal) = failure::stopped(&session, stop);
            (exit, Reply::refused(refusal))
        });
        if hold.change(|status, _| !status.is_saga()) && session.has_begun() {
            hold.engine.note_served(&slot.route);
        }
        if let Some(injector) = &session.injector {
            exit = injector.try_what_follows(&hold, exit).await;
        }
        (exit, reply)
    };
    match hold_and_leave(owner, Box::pin(turn)).await {
        (Reply { is_binding: true, .. }, false) => Outcome::Refused(withheld(&*hold)),
        (Reply { is_binding: true, .. }, true) if hold.is_overruled.load(SeqCst) => {
            Outcome::Refused(Refusal::InProgress)
        }
        (reply, _) => reply.outcome,
    }
}

async fn try_handler<O: Output>(
    session: &Arc<Session>,
    slot: &StepsSlot,
    handler: Handler<O>,
) -> Result<(Exit, Reply<O>), Stop> {
    if !session.has_begun() {
        session.hold.change(|status, _| status.origin.traceparent = slot.traceparent.lock().take());
    }
    beginning::prepare(session, handler.takes_attempt).await?;
    session.check_may_go_on()?;
    session.check_readable()?;
    if detach::caller_has_left() && !session.has_begun() {
        let exit = Exit::Release { may_have_effects: false };
        return Ok((exit, Reply::refused(Refusal::Overloaded)));
    }
    let is_retry = session.hold.key.as_ref().is_none_or(|key| key.took_over.is_some());
    let start = Start::seeded(session.seed()?, is_retry);
    slot.bind(Context::Owner(Arc::clone(session)));
    let mut output = slot.until_stopped((handler.run)(start)).await?;
    let info = output.info();
    let saga = std::mem::take(&mut session.this_try.lock().saga);
    let (exit, is_binding) = match saga {
        SagaTry::NotStarted if !session.needs_saga() => {
            after_steps(session, &mut output, info).await
        }
        // The handler has no say here, so it cannot make a failure look final.
        SagaTry::Returned(Err(refusal)) => {
            return Ok((Exit::RELEASE, Reply::refused(refusal)));
        }
        SagaTry::Returned(Ok(Conclusion::Promise(_))) if !info.is_refusal() => {
            (Exit::RELEASE, true)
        }
        SagaTry::Returned(Ok(Conclusion::Wait(_))) => (Exit::RELEASE, true),
        SagaTry::Returned(Ok(Conclusion::Answer(answer))) => {
            let ended = answer.ended(session);
            output.hold_back();
            // Any other response is made anew for each retry, so a passing fault of the handler
            // does not become the saga's answer.
            let record = match is_final(&mut output, &info, ended, &session.hold.task) {
                true => output.capture(answer.writer(session)).await,
                false => answer.unrendered(session)?,
            };
            (answer::store(session, ended, answer.next, record).await, true)
        }
        // The handler has returned before it came to its saga, or has dropped that.
        _ if info.is_refusal() && session.has_begun() => {
            let message =
                format!("The handler answered {} before its saga had ended.", info.status);
            return Ok((Exit::RELEASE, Reply::refused(failure::fail(session, message.into()))));
        }
        _ => {
            // A client that is told of success will not come back to start the saga again.
            if info.is_success() && session.this_try.lock().unrecorded_saga.is_some() {
                session.store_changes().await?;
            }
            (leave_unfinished(session, &info, false), info.is_success())
        }
    };
    Ok((exit, Reply { outcome: Outcome::Ran(output), is_binding }))
}

/// Whether a handler's response to a saga's answer may stand for every retry.
pub(super) fn is_final(
    output: &mut impl Output,
    info: &ResponseInfo,
    ended: Ended,
    task: &Task,
) -> bool {
    let fits = info.is_success() || info.is_refusal() && ended.how != Ending::Finished;
    fits && output.ending(task.policy.keep).is_stored()
}

/// Acts on the response of a handler that calls its steps itself, and says whether that is binding.
async fn after_steps(
    session: &Session,
    output: &mut impl Output,
    info: ResponseInfo,
) -> (Exit, bool) {
    let keep = session.hold.task.policy.keep;
    let (is_kept, (tried, _)) = (output.ending(keep).is_stored(), session.review());
    let conclusion = tried.of_handler(&info, keep, is_kept);
    if !info.is_success() {
        output.hold_back();
    }
    let exit = match conclusion {
        HandlerConclusion::End if !tried.has_begun => {
            Exit::End(End::Discarded, output.capture(session.writer()).await)
        }
        HandlerConclusion::End => {
            let ended =
                Ended { how: Ending::Finished, cause: session.hold.change(|it, _| it.cause) };
            Exit::End(End::Reached(ended.how), output.capture(session.writer().ending(ended)).await)
        }
        HandlerConclusion::Undo => {
            session.note_failure(Some(info.status.as_u16()), info.message);
            let ended = Ended { how: Ending::Undone, cause: Some(Cause::Refused) };
            let record = output.capture(session.writer().ending(ended)).await;
            answer::store(session, ended, Some(Phase::Undoing), record).await
        }
        HandlerConclusion::Promise | HandlerConclusion::Fail => {
            leave_unfinished(session, &info, output.may_have_effects())
        }
    };
    (exit, conclusion != HandlerConclusion::Fail)
}

/// Leaves the operation after a response that is sent but not stored.
fn leave_unfinished(session: &Session, info: &ResponseInfo, may_have_effects: bool) -> Exit {
    let mut message = info.message.clone();
    if info.is_success() {
        session.promise();
        message.get_or_insert_with(|| {
            "The client was told of success, but that was not stored: the work had not finished.".into()
        });
    }
    session.note_failure(Some(info.status.as_u16()), message);
    Exit::Release { may_have_effects }
}
