//! What a new owner does first: it learns what the owners before it have done, and fences them off.

use std::time::Duration;

use super::{
    index::MEMORY,
    log::Log,
    session::{DOWNTIME, MARGIN, SLACK, Session, unix_millis},
};
use crate::{
    engine::{attempt, policy::LONGEST},
    record::{
        Generation, Progress,
        status::{Doubt, Options, Status},
    },
    refusal::Refusal,
    store::{Priority, Source},
    telemetry,
};

pub(super) async fn take_over(session: &Session, has_client: bool) -> Result<(), Refusal> {
    match session.lease.progress() {
        Progress::Begun(status) => resume(session, &status, has_client).await,
        Progress::Unbegun { generation, is_inherited: true } => inherit(session, generation).await,
        Progress::Unbegun { generation, .. } => start_afresh(session, generation).await,
        Progress::Plain => Err(Refusal::Misconfigured),
    }?;
    let route =
        session.status().filter(|it| !it.is_saga() && session.has_begun()).map(|it| it.route);
    if let Some(saga) = route.and_then(|route| session.engine().setup.sagas.of_route(&route)) {
        session.change(|status| status.hand_to(&saga.route));
    }
    Ok(())
}

/// The key was absent. Either the store has lost it, and it keeps its downstream keys, or it
/// had come to its end, and this is another operation.
async fn start_afresh(session: &Session, generation: Generation) -> Result<(), Refusal> {
    let task = &session.lease.task;
    let earlier = if task.derived {
        None
    } else {
        session.calls().pointer(task.id(), Source::Primary).await?
    };
    let has_ended = earlier.is_some_and(|(it, remaining)| it.is_forgotten || remaining <= MEMORY);
    if let Some((pointer, _)) = earlier.filter(|_| !has_ended) {
        let mut lost = Log::new(session.id(), pointer.log);
        let _opened = lost.read(session.calls(), Source::Primary).await?;
        // Starting over would repeat those steps. Recovery parks the operation with them.
        if lost.has_values() && !lost.is_spent() {
            return Err(telemetry::unavailable(
                session.id(),
                "it has the operation's steps, and has lost its key",
            ));
        }
    }
    let epoch = earlier.map_or(0, |(pointer, _)| pointer.epoch.wrapping_add(has_ended.into()));
    let state = &mut *session.state.lock();
    (state.seed, state.epoch) = (Some(attempt::steps_seed(task, generation, epoch)), epoch);
    Ok(())
}

async fn resume(session: &Session, status: &Status, has_client: bool) -> Result<(), Refusal> {
    let (engine, mut log) = (session.engine(), session.log.lock().await);
    let if_idle = if has_client { Priority::New } else { Priority::Begun };
    let fence = async {
        log.fence(session.calls(), session.link_lifetime(), if_idle).await?;
        if log.is_spent() {
            let cause = "the operation has ended, and the store has lost its answer";
            return Err(telemetry::unavailable(session.id(), cause));
        }
        log.make_durable(session.calls(), session.link_lifetime()).await
    };
    fence.await.inspect_err(|_| session.state.lock().is_log_unreadable = true)?;
    let seed = engine.secrets.unmask(session.id(), status.seed);
    let own = session.options();
    session.change(|status| {
        status.changes += 1;
        (status.is_urgent, status.request) = (false, Some(session.request()));
        status.seed = seed.map_or(status.seed, |seed| engine.secrets.mask(session.id(), seed));
        // A request has the route's present options. Others only add what they know.
        if has_client {
            status.options = Options { ttl: own.ttl, lease: own.lease, ..status.options };
        }
        status.options.has_alert |= own.has_alert;
        status.doubt.steps.retain(|name| log.step(name).is_none_or(|step| step.is_given()));
        // A saga's value is recorded before its first call.
        if status.is_saga() && status.shares_names.is_none() && log.saga().is_none() {
            status.has_called = false;
        }
        // The status says so before a first call, so none can have been made.
        if !status.has_called && !log.has_effects() {
            status.doubt = Doubt::default();
        }
    });
    {
        let state = &mut *session.state.lock();
        (state.seed, state.may_have_steps) = (seed, log.has_values());
    }
    drop(log);
    session.outlast_its_needs().await
}

/// Takes up a key from a plain handler or from format 1, with its steps if it has any.
async fn inherit(session: &Session, generation: Generation) -> Result<(), Refusal> {
    let (task, mut old) =
        (&session.lease.task, Log::new(session.id(), generation.first_link(session.id())));
    session.state.lock().seed = Some(attempt::inherited_seed(task, generation));
    // If the fence expired before an unfinished key's other links, they would be lost.
    let lifetime = session.engine().spent_lifetime(task.policy.ttl.max(MARGIN), task.policy.lease);
    old.fence(session.calls(), lifetime, Priority::Begun).await?;
    let Some(began_at) = old.inherited.began_at else {
        session.state.lock().may_have_steps = false;
        return Ok(());
    };
    let (age, tries) = (
        Duration::from_millis(unix_millis().saturating_sub(began_at)).min(LONGEST),
        old.inherited.recoveries,
    );
    session.lease.set_age(age);
    let mut status = session.first_status(old.first, generation, true)?;
    status.span = session.span_for(status.deadline, DOWNTIME) + SLACK;
    (status.began_at, status.tries, status.is_recovering, status.has_called) =
        (began_at, tries, tries > 0, true);
    old.extend(session.calls(), status.span.saturating_sub(age) + MARGIN).await?;
    // The key goes first. Its entry would otherwise look like that of an operation that is over.
    session.save_status(status.clone()).await?;
    *session.log.lock().await = old;
    let state = &mut *session.state.lock();
    (state.status, state.is_unsaved) = (Some(status), true);
    Ok(())
}
