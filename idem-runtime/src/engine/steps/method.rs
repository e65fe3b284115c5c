//! Calls the method of a saga's present phase, and acts on what it returns.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    answer::{end_after_response, store},
    conclusion::{Conclusion, Setback},
    failure::{self, fail},
    handle::Steps,
    injector::CrashInjector,
    saga::Failure,
    sagas::{Registered, Returned},
    session::Session,
    slot::{StepsSlot, Stop},
    this_try::SagaTry,
};
use crate::{
    engine::operations::{
        exit::Exit,
        hold::Hold,
        state::{InStore, OperationState},
    },
    record::{ending::Ending, status::Phase},
    refusal::Refusal,
    telemetry::{self, RecoveryCounter},
};

/// So much of a subject is kept for an operator. All of it counts towards who holds it.
const MAX_SHOWN_SUBJECT_BYTES: usize = 1024;

/// A saga as its handler has started it.
pub(super) struct Started {
    pub(super) saga: Registered,
    /// It counts unless the operation has one.
    pub(super) value: Bytes,
    pub(super) subject: Option<String>,
}

/// Runs `run` for a client, and gives its answer.
pub(super) async fn start(
    session: &Session,
    started: Started,
    steps: &mut Steps,
) -> Result<Bytes, Refusal> {
    let (slot, saga) = (Arc::clone(&steps.0), started.saga.clone());
    slot.or_stop(async { become_saga(session, started) }).await;
    let returned = call(session, &saga, steps).await;
    let concluded = slot.or_stop(slot.uncancellable(conclude(session, returned))).await;
    session.this_try.lock().saga = SagaTry::Returned(concluded.clone());
    concluded?.json().cloned().ok_or(Refusal::Misconfigured)
}

fn become_saga(
    session: &Session,
    Started { saga, value, subject }: Started,
) -> Result<(), Refusal> {
    session.with(|this_try, state| {
        let route = &state.status.route;
        if this_try.names.has_reached_a_step() {
            return Err(telemetry::misconfigured(
                "the handler has called a step before `Steps::start`: move that into the saga's `run`",
            ));
        } else if **route != *saga.route && state.has_begun() {
            return Err(telemetry::misconfigured(format_args!(
                "the operation began as {route:?}, and its retry starts {:?}: if that saga is to \
                 end it, name the route in `Saga::TAKES_OVER`",
                saga.route
            )));
        }
        state.status.route = saga.route.to_string();
        if let (InStore::Nothing(beginning), Some(subject)) = (&mut state.in_store, subject) {
            beginning.subject = Some(session.engine().subject_id(saga.name, &subject));
            let shown = &subject[..subject.floor_char_boundary(MAX_SHOWN_SUBJECT_BYTES)];
            state.status.origin.subject = Some(shown.to_owned());
        }
        this_try.unrecorded_saga = Some(value).filter(|_| !state.log.has_values());
        this_try.saga = SagaTry::Running;
        Ok(())
    })
}

/// Makes one try without a client, at whichever method is due.
pub(crate) async fn try_alone(hold: &Arc<Hold>, injector: Option<CrashInjector>) -> Exit {
    let session = Session::new(hold, None, injector);
    try_method(&session).await.unwrap_or_else(|stop| failure::stopped(&session, stop).0)
}

async fn try_method(session: &Arc<Session>) -> Result<Exit, Stop> {
    session.check_may_go_on()?;
    let (route, phase, has_effects) = session
        .with(|_, state| (state.status.route.clone(), state.status.phase, state.has_effects()));
    let saga = session.engine().setup.sagas.of_route(&route).ok_or(Refusal::Misconfigured)?;
    let mut counted = RecoveryCounter::start(&route, phase == Phase::Undoing);
    let concluded = if phase == Phase::Undoing && !has_effects {
        Ok(Conclusion::Done)
    } else {
        session.check_readable()?;
        session.this_try.lock().saga = SagaTry::Running;
        let slot = StepsSlot::owned_by(session, &saga.route);
        let mut steps = slot.lend().ok_or(Refusal::Misconfigured)?;
        let returned = slot.until_stopped(async move { call(session, &saga, &mut steps).await });
        conclude(session, returned.await?).await?
    };
    let (outcome, exit) = match concluded {
        Ok(Conclusion::Answer(it)) => {
            counted.is_refused = it.ending == Ending::Undone;
            ("finished", store(session, it.ended(session), it.next, it.unrendered(session)?).await)
        }
        Ok(Conclusion::Done) => ("finished", end_after_response(session, phase)?),
        Ok(Conclusion::Wait(_)) => ("waiting", Exit::RELEASE),
        Ok(Conclusion::Promise(_)) | Err(_) => ("failed", Exit::RELEASE),
    };
    counted.outcome = outcome;
    Ok(exit)
}

async fn call(session: &Session, saga: &Registered, steps: &mut Steps) -> Returned {
    let (phase, value) = session.with(|this_try, OperationState { status, log, .. }| {
        this_try.names.begin_method(status);
        let own = log.saga().or(this_try.unrecorded_saga.as_ref()).cloned();
        let taken_over = || {
            let first = log.first_step()?;
            this_try.names.note_read(&first.name);
            first.value.clone()
        };
        (status.phase, own.or_else(taken_over))
    });
    match value {
        Some(value) => saga.saga.call(phase, value, steps).await,
        None => Returned::Unreadable(
            "the saga has no value, since the first step of the operation that it has taken over has none".into(),
        ),
    }
}

/// Notes in the status what follows from how a method has `returned`. The inner error is for its client.
async fn conclude(
    session: &Session,
    returned: Returned,
) -> Result<Result<Conclusion, Refusal>, Stop> {
    // Even a saga without a step takes its subject, and leaves a history.
    if session.this_try.lock().unrecorded_saga.is_some() {
        session.store_changes().await?;
    }
    let (tried, gap) = session.review();
    let failure = |setback| {
        let message = match setback {
            Setback::Failed(failure) => return failure,
            Setback::Gap => {
                format!("The saga returned `Ok` {}.", gap.as_deref().unwrap_or_default())
            }
            Setback::Strayed(message) => message,
        };
        tracing::error!(id = %session.id(), "a saga's try has failed: {message}");
        // If no step has failed in this try, it has passed by one of an earlier try.
        session
            .with(|it, state| state.status.in_phase.has_strayed |= it.names.unrecorded.is_none());
        Failure::from(message)
    };
    let concluded = tried.of_saga(returned).map_err(|setback| fail(session, failure(setback)));
    match &concluded {
        Ok(Conclusion::Wait(answer)) => {
            session.hold.change(|status, now| status.start_waiting(answer.as_deref(), now));
        }
        Ok(Conclusion::Promise(_)) => {
            session.promise();
            fail(session, failure(Setback::Gap));
        }
        Ok(Conclusion::Answer(_) | Conclusion::Done) | Err(_) => {}
    }
    Ok(concluded)
}
