//! Runs work whose steps are recorded, until it is finished, undone or parked.
//!
//! - The key is held by a lease, as for a plain handler. From the first step on, its record holds
//!   the operation's status, which only its owner can change. The checkpoints are in a [`log`].
//! - A client's try, recovery and an operator all take the key in the same way, and fence the log
//!   before they act. So a late owner can add nothing.
//! - When a step cannot go on, it never returns. The owner drops the handler and releases the key.
//! - [`conclusion`] says what a response means, and [`schedule`] what follows a release. [`watch`]
//!   finds what is due, and [`recovery`] does it.

pub(crate) mod conclusion;
mod exit;
pub(crate) mod functions;
pub(crate) mod handle;
pub(crate) mod index;
pub(crate) mod log;
pub(crate) mod mend;
mod names;
pub(crate) mod overview;
mod recovery;
mod schedule;
mod session;
pub(crate) mod slot;
pub(crate) mod snapshot;
mod values;
pub(crate) mod watch;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;

pub(crate) use self::session::unix_millis;
use self::{
    conclusion::{Conclusion, Try},
    exit::{Exit, hold_and_leave},
    functions::{Function, Returned},
    session::Session,
    slot::{StepsSlot, Stop},
};
use super::{
    Engine, Outcome, Output, Work,
    attempt::Start,
    decide, detach,
    owner::{Owner, withheld},
    policy::{KeepRule, OnCrash, OnStoreError, Policy},
};
use crate::{
    record::{link::Content, status::Phase},
    refusal::Refusal,
    store::Priority,
    telemetry,
};

type Handler<O> = Box<dyn FnOnce(Start) -> BoxFuture<'static, O> + Send>;

/// Fails if the store or the options rule steps out.
pub(super) fn check_setup(engine: &Engine, policy: &Policy) -> Result<(), Refusal> {
    let fault = if policy.on_crash == OnCrash::Refuse {
        "`Steps` resumes after a crash: remove `on_crash = \"refuse\"`"
    } else if policy.on_store_error == OnStoreError::Run {
        "`Steps` cannot run without its store: remove `on_store_error = \"run\"`"
    } else {
        return engine.index().map(drop);
    };
    Err(telemetry::misconfigured(fault))
}

/// A client's try: it runs the handler, or the recovery function if that has begun a step.
pub(super) async fn run<W: Work>(
    owner: Owner,
    slot: Arc<StepsSlot>,
    work: W,
) -> Outcome<W::Output> {
    serve(owner, slot, Box::new(|start| Box::pin(work.run(start)))).await
}

async fn serve<O: Output>(owner: Owner, slot: Arc<StepsSlot>, handler: Handler<O>) -> Outcome<O> {
    let session = slot
        .session
        .get_or_init(|| Session::new(&owner.lease, Arc::clone(&slot.route), Priority::Begun));
    session.engine().watch();
    let turn = async {
        let (exit, outcome, is_binding) = match client_turn(&slot, handler).await {
            Ok(turn) => turn,
            Err(stop) => (Exit::RELEASE, Outcome::Refused(session.stopped(stop)), false),
        };
        (exit, (outcome, is_binding))
    };
    let ((outcome, is_binding), is_written) = hold_and_leave(owner, &slot, turn).await;
    if let Some(saboteur) = &slot.saboteur {
        Box::pin(recovery::finish_under_test(session.engine(), session.id(), saboteur)).await;
    }
    // Recovery may yet come to another end, and the client must not have been told otherwise.
    if is_binding && !is_written { Outcome::Refused(withheld(&session.lease)) } else { outcome }
}

/// The flag says that the outcome may leave only once the key's last record is stored.
async fn client_turn<O: Output>(
    slot: &Arc<StepsSlot>,
    handler: Handler<O>,
) -> Result<(Exit, Outcome<O>, bool), Stop> {
    let session = slot.session();
    session.take_over(true).await?;
    if let Err(out_of_time) = session.check_time() {
        let refusal = session.stopped(out_of_time);
        let is_binding = !refusal.is_temporary();
        return Ok((Exit::RELEASE, Outcome::Refused(refusal), is_binding));
    }
    let Some(status) = session.status().filter(|status| status.is_recovering) else {
        session.save().await?;
        if detach::caller_has_left() && !session.has_effects() {
            let exit = Exit::Release { may_have_effects: false };
            return Ok((exit, Outcome::Refused(Refusal::Overloaded), false));
        }
        let start = Start::seeded(session.seed()?, session.lease.took_over.is_some());
        let mut output = slot.until_stopped(handler(start)).await?;
        let (exit, conclusion) =
            conclude(session, &mut output, session.lease.task.policy.keep, true).await?;
        return Ok((exit, Outcome::Ran(output), conclusion != Conclusion::Fail));
    };
    // Recovery may have begun to take another way than the handler would.
    drop(handler);
    let function = session.engine().functions.recover(&status.route).ok_or_else(|| {
        telemetry::unavailable(
            session.id(),
            "recovery has started on this key, and this instance has no recovery function",
        )
    })?;
    let (exit, Returned { answer, is_whole, .. }, conclusion) =
        call_function(slot, function, true).await?;
    let outcome = if is_whole {
        Outcome::Recovered(answer)
    } else {
        Outcome::Refused(decide::not_stored(&answer))
    };
    Ok((exit, outcome, conclusion != Conclusion::Fail))
}

/// Runs a recovery or undo function.
async fn call_function(
    slot: &Arc<StepsSlot>,
    function: &Function,
    has_client: bool,
) -> Result<(Exit, Returned, Conclusion), Stop> {
    let session = slot.session();
    session.seed()?;
    session.state.lock().is_recovery = true;
    session.save().await?;
    let steps = slot.lend().ok_or(Refusal::Misconfigured)?;
    let mut returned =
        slot.until_stopped(function(steps, session.engine().max_response_bytes)).await?;
    let (exit, conclusion) = conclude(session, &mut returned, KeepRule::Final, has_client).await?;
    Ok((exit, returned, conclusion))
}

/// Acts on what a handler or a function has returned.
async fn conclude(
    session: &Session,
    output: &mut impl Output,
    keep: KeepRule,
    has_client: bool,
) -> Result<(Exit, Conclusion), Refusal> {
    let (mut remarks, status) = (output.remarks(), session.status());
    if session.state.lock().refuses && remarks.status.is_success() {
        remarks.status = StatusCode::CONFLICT;
    }
    let (phase, response) =
        status.as_ref().map_or((Phase::Forward, None), |it| (it.phase, it.response));
    let has_undo = status.is_some_and(|status| status.options.has_undo);
    let is_kept = output.ending(keep).is_stored();
    let conclusion =
        Try { phase, has_effects: session.has_effects(), has_undo, has_client, is_kept }
            .conclusion(&remarks);
    let writer = session.engine().writer(&session.lease.task);
    if phase == Phase::Forward && matches!(conclusion, Conclusion::Finish | Conclusion::GoOn(_)) {
        session.report_unread_steps().await;
    }
    if phase != Phase::Forward && conclusion == Conclusion::Finish {
        session.report_failed_step(remarks.status);
    }
    if remarks.status.as_u16() >= 400 && conclusion != Conclusion::Finish {
        session.note_failure(Some(remarks.status.as_u16()), remarks.message);
    }
    let exit = match conclusion {
        Conclusion::Finish => Exit::Answer(match response {
            Some(link) => {
                session.log.lock().await.response(link).ok_or(Refusal::StoreUnavailable)?
            }
            None => output.capture(writer).await,
        }),
        Conclusion::GoOn(phase) => {
            session.begin().await?;
            session.save().await?;
            let response = Content::Response(Bytes::from_owner(output.capture(writer).await));
            let link = session.append(response).await?;
            session.enter(phase);
            session.change(|status| status.response = Some(link));
            Exit::RELEASE
        }
        Conclusion::AwaitClient | Conclusion::Fail => {
            session.change(|status| status.awaits_client = conclusion == Conclusion::AwaitClient);
            Exit::Release { may_have_effects: output.may_have_effects() }
        }
    };
    Ok((exit, conclusion))
}

impl Session {
    /// Notes why the steps could not go on, and gives what the client is told.
    fn stopped(&self, stop: Stop) -> Refusal {
        match stop {
            Stop::OutOfTime => self.expire(),
            Stop::Failed(refusal) => {
                self.note_failure(Some(refusal.status().as_u16()), Some(refusal.to_string()));
                refusal
            }
        }
    }

    /// No client sees the response of an undo or of continued work, which a `?` may have made a 4xx.
    fn report_failed_step(&self, status: StatusCode) {
        if let Some(step) = self.state.lock().names.unrecorded.as_deref() {
            tracing::error!(
                id = %self.id(),
                step,
                status = status.as_u16(),
                "a function has ended its operation although its last step failed: answer with a \
                 5xx to have it tried again"
            );
        }
    }

    async fn report_unread_steps(&self) {
        let log = self.log.lock().await;
        let unread = self.state.lock().names.unread(&log);
        if !unread.is_empty() {
            tracing::error!(
                id = %self.id(),
                ?unread,
                "the operation has ended without reading steps that it had recorded, so their effects \
                 may have been repeated: if a deploy renamed one, say so with `Steps::renamed`"
            );
        }
    }
}
