//! One step's way from its name to its checkpoint.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::{Span, field::Empty};

use super::{
    injector::Moment,
    names::MAX_NAME_BYTES,
    session::Session,
    slot::{StepsSlot, Stop},
    values,
};
use crate::{
    engine::{
        holder::Holder,
        transaction::{Lent, slot::TransactionSlot},
    },
    record::checkpoint::{Entry, Step, ValueSource},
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

pub(super) fn misused(session: &Session, name: &str, fault: String) -> Refusal {
    let sentence = format!("the step {:?} {fault}", shortened(name));
    tracing::error!(id = %session.id(), "{sentence}");
    session.this_try.lock().misuse = Some(sentence);
    Refusal::Misconfigured
}

/// The session of a try that may run steps.
pub(super) async fn owner(slot: &StepsSlot) -> Result<&Session, Refusal> {
    let is_in_saga = |session: &Session| session.this_try.lock().is_in_saga();
    slot.session().filter(|session| is_in_saga(session) || !session.needs_saga()).ok_or_else(|| {
        telemetry::misconfigured(
            "only a saga can go on with this operation, and the handler calls a step itself: call \
             `Steps::start`, with a saga that has the route in its `TAKES_OVER` if need be",
        )
    })
}

/// Says whether the step has a checkpoint.
pub(super) async fn reach(session: &Session, name: &str, span: &Span) -> Result<bool, Refusal> {
    let reached = session.with(|this_try, state| this_try.reach(state, name));
    let is_recorded = reached.map_err(|fault| misused(session, name, fault))?;
    span.record("outcome", if is_recorded { "replayed" } else { "ran" });
    Ok(is_recorded)
}

/// The first run gets its value from the record too, so that it sees what a retry would.
pub(super) async fn own_value<T: DeserializeOwned>(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
) -> Result<T, Refusal> {
    let step = session.with(|this_try, state| this_try.names.own(&state.log, name).cloned());
    let value = value_of(slot, session, step.ok_or(Refusal::Misconfigured)?).await?;
    session.with(|this_try, state| this_try.note_checkpoint(state, name));
    Ok(value)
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
        let at = whole_millis(session.hold.state.lock().age());
        let read = Step { at, source: ValueSource::Ran, ..step.clone() };
        slot.uncancellable(Box::pin(session.append(Entry::Step(read)))).await?;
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
    session.check_may_go_on()?;
    let first_call = session.with(|this_try, state| {
        if let Some(route) = &session.route {
            this_try.follow_route(&mut state.status, route);
        }
        this_try.before_step(state, name);
        (is_call && this_try.before_call(state, name)).then(|| this_try.names.stored(name))
    });
    let ready = async {
        slot.uncancellable(session.save()).await?;
        session.confirm_lease().await?;
        session.check_may_go_on()?;
        session.pass(name, Moment::BeforeStart)
    };
    ready.await.inspect_err(|_| {
        // The call will not be made, so there is nothing to undo.
        if let Some(stored) = first_call {
            session.hold.change(|status, _| {
                status.in_phase.doubt.clear(&stored);
            });
        }
    })
}

/// Keeps a call in doubt from its start until it has a checkpoint, and notes when it has ended.
/// The store learns of that with the next status.
pub(super) struct InDoubt<'a>(&'a Session);

impl<'a> InDoubt<'a> {
    pub(super) fn begin(session: &'a Session, name: &str) -> Self {
        session.with(|this_try, state| {
            state.status.in_phase.doubt.start_call(this_try.names.stored(name));
        });
        Self(session)
    }
}

impl Drop for InDoubt<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.hold.state.lock();
        let ended_at = state.age() + state.age_lag;
        state.status.in_phase.doubt.end_call(ended_at);
    }
}

/// Records the value of a call or of a check. One that cannot be stored is logged, and its step is
/// recorded without it.
pub(super) async fn record(
    slot: &StepsSlot,
    session: &Session,
    name: &str,
    json: Result<Bytes, String>,
) -> Result<(), Stop> {
    let json = json.map_err(|fault| misused(session, name, fault)).ok();
    session.pass(name, Moment::BeforeCheckpoint)?;
    slot.uncancellable(session.append(finished(session, name, json, ValueSource::Ran))).await?;
    session.hold.change(|status, _| status.in_phase.doubt.note_retraced());
    after_checkpoint(session, name).await
}

/// Begins the transaction of a `commit` step.
pub(super) async fn begin<'a>(
    slot: &'a StepsSlot,
    session: &'a Session,
    name: &str,
    transaction: &'a TransactionSlot,
) -> Result<Lent<'a>, Stop> {
    let (engine, task) = (session.engine(), &session.hold.task);
    engine.transactions()?;
    prepare(slot, session, name, false).await?;
    let priority = if session.has_begun() { session.hold.priority() } else { Priority::New };
    let queued_at = Instant::now();
    let opened = engine.open_transaction(task.policy.lease, priority, task.caller()).await;
    session.hold.change(|status, _| status.discount(queued_at.elapsed()));
    let lent = Lent::new(engine, transaction, opened?, task.policy.lease).await?;
    if let Err(stop) = session.check_may_go_on() {
        lent.abort().await;
        return Err(stop);
    }
    session.with(|this_try, state| {
        state.status.in_phase.rolled_back.insert(this_try.names.stored(name));
    });
    Ok(lent)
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
    let checked = json.and_then(|json| {
        session.pass(name, Moment::BeforeCheckpoint)?;
        Ok(json)
    });
    let json = match checked {
        Ok(json) => json,
        Err(stop) => {
            lent.abort().await;
            return Err(stop);
        }
    };
    let source = if undo_writes { ValueSource::RolledBack } else { ValueSource::Ran };
    let (transaction, entry) = (lent.recall()?, finished(session, name, Some(json), source));
    let commit = |checkpoint| {
        lent.commit(
            transaction,
            Some(Commit { what: Committed::Checkpoint(checkpoint), undo_writes }),
        )
    };
    let committed = slot.uncancellable(session.hold.commit(entry, commit)).await;
    drop(lent);
    if let Err(refusal) = committed {
        // The fence of a request to undo fails a commit, and is no fault of the store. A renewal
        // reads that request.
        let is_ours = refusal == Refusal::StoreUnavailable
            && matches!(slot.uncancellable(session.hold.renew()).await, Ok(true));
        let is_fenced = is_ours && session.hold.change(|status, _| status.must_undo());
        return Err(if is_fenced { Stop::UndoRequested } else { refusal.into() });
    }
    session.this_try.lock().heard_at = Instant::now();
    after_checkpoint(session, name).await
}

fn finished(session: &Session, name: &str, value: Option<Bytes>, source: ValueSource) -> Entry {
    session.with(|this_try, state| {
        let (name, at) = (this_try.names.stored(name), whole_millis(state.age()));
        Entry::Step(Step { name, at, value, source })
    })
}

/// An entry must equal itself when it is read back.
fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis() as u64)
}

/// Counts the name of a step that has just been recorded as used.
async fn after_checkpoint(session: &Session, name: &str) -> Result<(), Stop> {
    reach(session, name, &Span::none()).await?;
    session.pass(name, Moment::AfterCheckpoint)
}
