//! One step's way from its name to its checkpoint.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tracing::{Span, field::Empty};

use super::{
    names::{Fault, MAX_NAME_BYTES},
    saga_value::record_saga,
    session::{SagaTry, Session},
    slot::{Moment, StepsSlot, Stop},
    values,
};
use crate::{
    engine::transaction::{Lent, slot::TransactionSlot},
    record::{
        link::{Content, Origin, Step},
        status::Doubt,
    },
    refusal::Refusal,
    store::{Commit, Committed, Priority},
    telemetry,
};

pub(super) fn step_span(name: &str) -> Span {
    tracing::info_span!("step", name = shortened(name), outcome = Empty)
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

fn misused(session: &Session, name: &str, fault: String) -> Refusal {
    let sentence = format!("the step {:?} {fault}", shortened(name));
    tracing::error!(id = %session.id(), "{sentence}");
    session.state.lock().misuse = Some(sentence);
    Refusal::Misconfigured
}

/// The session of a try that may run steps.
pub(super) async fn owner(slot: &StepsSlot) -> Result<&Session, Refusal> {
    let is_in_saga = |session: &Session| matches!(session.state.lock().saga, SagaTry::Running);
    slot.session().filter(|session| is_in_saga(session) || !session.needs_saga()).ok_or_else(|| {
        telemetry::misconfigured(
            "only a saga can go on with this operation, and the handler calls a step itself: call \
             `Steps::start`, with a saga that has the route in its `TAKES_OVER` if need be",
        )
    })
}

/// Says whether the step has a checkpoint.
pub(super) async fn reach(session: &Session, name: &str, span: &Span) -> Result<bool, Refusal> {
    let log = session.log.lock().await;
    let reached = {
        let (state, no_doubt) = (&mut *session.state.lock(), Doubt::default());
        let doubt = state.status.as_ref().map_or(&no_doubt, |status| &status.doubt);
        let reached = state.names.reach(&log, doubt, name);
        state.has_strayed |= matches!(reached, Err(Fault::Strayed(_)));
        if let (Ok(true), Some(status)) = (&reached, &mut state.status) {
            for name in state.names.all_stored(name) {
                status.doubt.steps.remove(&name);
                status.rolled_back.remove(&name);
            }
        }
        reached
    };
    let is_recorded = reached
        .map_err(|(Fault::Misuse(fault) | Fault::Strayed(fault))| misused(session, name, fault))?;
    span.record("outcome", if is_recorded { "replayed" } else { "ran" });
    Ok(is_recorded)
}

/// The first run gets its value from the record too, so that it sees what a retry would.
pub(super) async fn own_value<T: DeserializeOwned>(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
) -> Result<T, Refusal> {
    let log = session.log.lock().await;
    let step = session.state.lock().names.own(&log, name).cloned();
    drop(log);
    value_of(slot, session, step.ok_or(Refusal::Misconfigured)?).await
}

pub(super) async fn value_of<T: DeserializeOwned>(
    slot: &StepsSlot,
    session: &Session,
    step: Step,
) -> Result<T, Refusal> {
    let decode = || {
        let json =
            step.value.as_ref().ok_or("has run, but its value could not be recorded".to_owned());
        json.and_then(|json| values::decode::<T>(json))
            .map_err(|fault| misused(session, &step.name, fault))
    };
    if step.is_given() {
        // Once code has read an operator's value, nobody may give another.
        decode().map(drop)?;
        let read = Step { at: session.lease.age(), origin: Origin::Ran, ..step.clone() };
        slot.uncancellable(Box::pin(session.append(Content::Step(read)))).await?;
    }
    decode()
}

/// Does what must be done before a step may have an effect. A call may have one without a checkpoint.
pub(super) async fn prepare(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
    is_call: bool,
) -> Result<(), Stop> {
    session.check_time()?;
    session.begin().await?;
    let is_first_call = is_call && !session.has_effects().await;
    // A handler's operation follows its route, if a deploy has moved that.
    let has_moved = {
        let state = &mut *session.state.lock();
        let is_handlers = matches!(state.saga, SagaTry::NotStarted);
        state.status.iter_mut().for_each(|status| status.has_strayed = false);
        is_handlers && state.status.as_ref().is_some_and(|status| *status.route != *session.route)
    };
    if has_moved {
        session.change(|status| status.route = session.route.to_string());
    }
    // This call needs a save anyway, so even a crash within it leaves its name.
    let stored = session.state.lock().names.stored(name);
    if is_first_call {
        session.change(|status| {
            status.has_called = true;
            status.doubt.steps.insert(stored.clone());
        });
    }
    let ready = async {
        slot.uncancellable(record_saga(session)).await?;
        slot.uncancellable(session.save()).await?;
        session.confirm_lease().await?;
        session.check_time()?;
        session.pass(name, Moment::BeforeStart)
    };
    ready.await.inspect_err(|_| {
        // The call will not be made, so there is nothing to undo.
        if is_first_call {
            session.change(|status| {
                status.has_called = false;
                status.doubt.steps.remove(&stored);
            });
        }
    })
}

/// Keeps a call in doubt from its start until it has a checkpoint, and notes when it has ended.
/// The store learns of that with the next status.
pub(super) struct InDoubt<'a>(&'a Session);

impl<'a> InDoubt<'a> {
    pub(super) fn begin(session: &'a Session, name: &str) -> Self {
        let state = &mut *session.state.lock();
        if let Some(status) = &mut state.status {
            status.doubt.steps.insert(state.names.stored(name));
        }
        Self(session)
    }
}

impl Drop for InDoubt<'_> {
    fn drop(&mut self) {
        let now = self.0.lease.age();
        self.0.state.lock().status.iter_mut().for_each(|status| status.doubt.at = now);
    }
}

pub(super) async fn begin<'a>(
    slot: &'a StepsSlot,
    session: &'a Session,
    name: &str,
    transaction: &'a TransactionSlot,
) -> Result<Lent<'a>, Stop> {
    let (engine, task) = (session.engine(), &session.lease.task);
    engine.transactions()?;
    prepare(slot, session, name, false).await?;
    let priority = match session.calls().priority() {
        Priority::Begun if !session.has_begun() => Priority::New,
        priority => priority,
    };
    let opened = engine.open_transaction(task.policy.lease, priority, task.caller()).await?;
    let lent = Lent::new(engine, transaction, opened, task.policy.lease).await?;
    session.discount_first_wait();
    if let Err(out_of_time) = session.check_time() {
        lent.abort().await;
        return Err(out_of_time);
    }
    let state = &mut *session.state.lock();
    if let Some(status) = &mut state.status {
        status.rolled_back.insert(state.names.stored(name));
    }
    Ok(lent)
}

/// A value that cannot be stored is logged, and its step is recorded without it.
pub(super) async fn record_call(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
    json: Result<Bytes, String>,
) -> Result<(), Stop> {
    let json = json.map_err(|fault| misused(session, name, fault)).ok();
    session.pass(name, Moment::BeforeCheckpoint)?;
    slot.uncancellable(session.append(finished(session, name, json, Origin::Ran))).await?;
    // A try that crashed had got no further than the first call without a value.
    session.state.lock().status.iter_mut().for_each(|status| status.doubt.is_unnamed = false);
    after_checkpoint(session, name).await
}

pub(super) async fn commit(
    slot: &StepsSlot,
    session: &Session,
    lent: Lent<'_>,
    name: &str,
    json: Result<Bytes, String>,
    undo_writes: bool,
) -> Result<(), Stop> {
    let json =
        json.map_err(|fault| misused(session, name, fault + ", so its writes are undone").into());
    let json =
        match json.and_then(|json| session.pass(name, Moment::BeforeCheckpoint).map(|()| json)) {
            Ok(json) => json,
            Err(stop) => {
                lent.abort().await;
                return Err(stop);
            }
        };
    let origin = if undo_writes { Origin::RolledBack } else { Origin::Ran };
    let (transaction, mut log) = (lent.recall()?, session.log.lock().await);
    let stored = log.prepare(&session.engine().codec, finished(session, name, Some(json), origin));
    let (id, record, lifetime) = (stored.id, Arc::clone(&stored.bytes), session.link_lifetime());
    let had_steps = std::mem::replace(&mut session.state.lock().may_have_steps, true);
    let record =
        Commit { what: Committed::Record { id, record, lifetime, replaces: None }, undo_writes };
    slot.uncancellable(lent.commit(transaction, Some(record))).await.inspect_err(|refusal| {
        // Any other failure may have come after the commit.
        if *refusal == Refusal::WritesRejected {
            session.state.lock().may_have_steps = had_steps;
        }
    })?;
    log.push(stored);
    drop((log, lent));
    after_checkpoint(session, name).await
}

fn finished(session: &Session, name: &str, value: Option<Bytes>, origin: Origin) -> Content {
    let name = session.state.lock().names.stored(name);
    Content::Step(Step { name, at: session.lease.age(), value, origin })
}

/// Counts the name of a step that has just been recorded as used.
async fn after_checkpoint(session: &Session, name: &str) -> Result<(), Stop> {
    reach(session, name, &Span::none()).await?;
    session.pass(name, Moment::AfterCheckpoint)
}
