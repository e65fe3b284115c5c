//! The value that a saga is started with. It is recorded once, just before anything can follow from it.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    sagas::Registered,
    session::{SagaTry, Session},
};
use crate::{
    record::{
        link::Content,
        status::{Phase, Status},
    },
    refusal::Refusal,
    telemetry,
};

/// Makes this try one of `saga`. `value` counts only if the operation has none.
pub(super) async fn start_saga(
    session: &Session,
    saga: &Registered,
    value: Bytes,
) -> Result<(), Refusal> {
    let (log, status) = (session.log.lock().await, session.status());
    if session.state.lock().names.has_reached_a_step() {
        return Err(telemetry::misconfigured(
            "the handler has called a step before `Steps::start`: move that into the saga's `run`",
        ));
    }
    if let Some(Status { route, .. }) = status.as_ref().filter(|it| *it.route != *saga.route) {
        if session.has_begun() {
            return Err(telemetry::misconfigured(format_args!(
                "the operation began as {route:?}, and its retry starts {:?}: if that saga is to \
                 end it, name the route in `Saga::TAKES_OVER`",
                saga.route
            )));
        }
        session.change(|status| status.route = saga.route.to_string());
    }
    let state = &mut *session.state.lock();
    if !log.has_values() {
        state.unrecorded_saga = Some((Arc::clone(&saga.route), value));
    }
    state.saga = SagaTry::Running;
    Ok(())
}

/// Starts a call of a saga's method. Gives its phase, and the saga's value unless it has none.
pub(super) async fn begin_method(session: &Session) -> (Phase, Option<Bytes>) {
    let (log, state) = (session.log.lock().await, &mut *session.state.lock());
    let phase = state.status.as_ref().map_or(Phase::Forward, |status| status.phase);
    state.status.iter().for_each(|status| state.names.begin_method(status));
    let own = log.saga().or(state.unrecorded_saga.as_ref().map(|(_, value)| value)).cloned();
    let taken_over = || {
        let first = log.step(log.names().first()?)?;
        state.names.note_read(&first.name);
        first.value.clone()
    };
    (phase, own.or_else(taken_over))
}

/// Stores the value of a saga that this try has started, unless that is done.
pub(super) async fn record_saga(session: &Session) -> Result<(), Refusal> {
    if session.state.lock().unrecorded_saga.is_none() {
        return Ok(());
    }
    session.begin().await?;
    // No link may be written before the operation is in the index.
    session.save().await?;
    let unrecorded = {
        let state = &mut *session.state.lock();
        state.may_have_steps = true;
        state.unrecorded_saga.take()
    };
    if let Some((_, value)) = unrecorded {
        session.append(Content::Saga(value)).await?;
    }
    Ok(())
}
