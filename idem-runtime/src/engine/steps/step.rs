//! One step's way from its name to its checkpoint.
//!
//! [`reach`] gives the step's recorded value, or a [`NewStep`]. That is started as a call, a check or a
//! [transaction](super::commit), and then recorded. If any of this fails, the try stops, and the function
//! never returns.

use std::{ops::ControlFlow, time::Duration};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tracing::{Instrument, Span, field::Empty};
use uuid::Uuid;

use super::{
    injector::Moment,
    names::MAX_NAME_BYTES,
    session::Session,
    slot::{Context, StepsSlot, Stop},
    values,
};
use crate::{
    engine::{attempt, policy::LONGEST},
    record::checkpoint::{Entry, Step, ValueSource},
    refusal::Refusal,
    telemetry,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// It may have an effect without a checkpoint.
    Call,
    Wait,
    Commit,
}

/// A step that has no checkpoint yet.
pub(super) struct NewStep<'a> {
    pub(super) slot: &'a StepsSlot,
    pub(super) session: &'a Session,
    pub(super) name: &'a str,
    pub(super) span: Span,
    kind: Kind,
}

/// Breaks with the step's value if it has one.
pub(super) async fn reach<'a, T: DeserializeOwned>(
    slot: &'a StepsSlot,
    name: &'a str,
    kind: Kind,
) -> ControlFlow<T, NewStep<'a>> {
    if let Context::DryRun(run) = slot.context() {
        return ControlFlow::Break(slot.or_stop(async { run.step(name) }).await);
    }
    let span = tracing::info_span!("step", name = shortened(name), outcome = Empty);
    let session = slot.or_stop(async { session_for(slot, name, kind) }).await;
    let step = NewStep { slot, session, name, span, kind };
    let is_recorded = slot.or_stop(async { step.reach() }).await;
    step.span.record("outcome", if is_recorded { "replayed" } else { "ran" });
    if is_recorded { ControlFlow::Break(step.value().await) } else { ControlFlow::Continue(step) }
}

/// The session of a try that may run such a step.
fn session_for<'a>(slot: &'a StepsSlot, name: &str, kind: Kind) -> Result<&'a Session, Refusal> {
    let may_run = |it: &&Session| it.this_try.lock().is_in_saga() || !it.needs_saga();
    let session = slot.session().filter(may_run).ok_or_else(|| {
        telemetry::misconfigured(
            "only a saga can go on with this operation, and the handler calls a step itself: call \
             `Steps::start`, with a saga that has the route in its `TAKES_OVER` if need be",
        )
    })?;
    if kind == Kind::Wait && !session.with(|it, _| it.is_in_saga() || it.names.is_test) {
        let fault = "is a `wait` outside a saga, where nothing would ask again: use `Steps::start`";
        return Err(misused(session, name, fault.into()));
    }
    Ok(session)
}

impl<'a> NewStep<'a> {
    /// Starts a `run` step, and gives its downstream key.
    pub(super) async fn start_call(&self) -> (Uuid, RunningCall<'a>) {
        let start = async {
            self.prepare().await?;
            Ok(self.session.seed()?)
        };
        let seed = self.or_stop(start).await;
        let label = self.session.with(|this_try, state| {
            state.status.in_phase.doubt.start_call(this_try.names.stored(self.name));
            this_try.names.own_key_label(self.name)
        });
        (attempt::downstream_key(seed, &label), RunningCall(self.session))
    }

    /// Starts a check of a `wait` step, and gives the operation's age.
    pub(super) async fn start_check(&self, limit: Duration) -> Duration {
        self.or_stop(self.prepare()).await;
        self.session.with(|this_try, state| {
            let now = state.age();
            state.status.start_check(this_try.names.stored(self.name), limit.min(LONGEST), now);
            now
        })
    }

    pub(super) fn note_not_yet(self, asked_at: Duration) {
        self.span.record("outcome", "waiting");
        self.session.with(|this_try, state| {
            state.status.note_not_yet(asked_at, &state.log);
            this_try.is_waiting = true;
        });
    }

    /// Records the value of a call or of a check. One that cannot be stored is logged, and its step is
    /// recorded without it.
    pub(super) async fn record<T: DeserializeOwned>(self, json: Result<Bytes, String>) -> T {
        let record = async {
            let json = json.map_err(|fault| misused(self.session, self.name, fault)).ok();
            self.session.pass(self.name, Moment::BeforeCheckpoint)?;
            self.slot
                .uncancellable(self.session.append(self.entry(json, ValueSource::Ran)))
                .await?;
            self.session.hold.change(|status, _| status.in_phase.doubt.note_retraced());
            self.after_checkpoint()
        };
        self.or_stop(record).await;
        self.value().await
    }

    /// Does what must be done before the step may have an effect.
    pub(super) async fn prepare(&self) -> Result<(), Stop> {
        let Self { slot, session, name, .. } = *self;
        session.check_may_go_on()?;
        let is_first_call = session.with(|this_try, state| {
            if let Some(route) = &session.route {
                this_try.follow_route(&mut state.status, route);
            }
            this_try.before_step(state, name, self.kind == Kind::Wait);
            self.kind == Kind::Call && this_try.before_call(state, name)
        });
        let ready = async {
            slot.uncancellable(session.store_changes()).await?;
            session.confirm_lease().await?;
            session.check_may_go_on()?;
            session.pass(name, Moment::BeforeStart)
        };
        let ready = ready.await;
        if ready.is_err() && is_first_call {
            // The call will not be made, so there is nothing to undo.
            session.with(|it, state| state.status.in_phase.doubt.clear(&it.names.stored(name)));
        }
        ready
    }

    pub(super) fn entry(&self, value: Option<Bytes>, source: ValueSource) -> Entry {
        self.session.with(|this_try, state| {
            let (name, at) = (this_try.names.stored(self.name), whole_millis(state.age()));
            Entry::Step(Step { name, at, value, source })
        })
    }

    /// Counts the name of the step as used, now that it is recorded.
    pub(super) fn after_checkpoint(&self) -> Result<(), Stop> {
        self.reach()?;
        self.session.pass(self.name, Moment::AfterCheckpoint)
    }

    /// The first run gets its value from the checkpoint too, so that it sees what a retry would.
    pub(super) async fn value<T: DeserializeOwned>(&self) -> T {
        let Self { slot, session, name, .. } = *self;
        let read = async {
            let step = session.with(|it, state| it.names.own(&state.log, name).cloned());
            let value = value_of(slot, session, step.ok_or(Refusal::Misconfigured)?).await?;
            session.with(|this_try, state| this_try.note_checkpoint(state, name));
            Ok::<_, Refusal>(value)
        };
        slot.or_stop(read.instrument(self.span.clone())).await
    }

    /// The store's futures are large. Unboxed, they would be in the frame of each caller of a step, and a
    /// debug build would run out of stack.
    pub(super) fn or_stop<T>(
        &self,
        action: impl Future<Output = Result<T, Stop>>,
    ) -> impl Future<Output = T> {
        self.slot.or_stop(Box::pin(action).instrument(self.span.clone()))
    }

    fn reach(&self) -> Result<bool, Refusal> {
        let reached = self.session.with(|this_try, state| this_try.reach(state, self.name));
        reached.map_err(|fault| misused(self.session, self.name, fault))
    }
}

/// Notes when a call has returned or was dropped.
pub(super) struct RunningCall<'a>(&'a Session);

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.hold.state.lock();
        let ended_at = state.age_at_most();
        state.status.in_phase.doubt.end_call(ended_at);
    }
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

pub(super) fn misused(session: &Session, name: &str, fault: String) -> Refusal {
    let sentence = format!("the step {:?} {fault}", shortened(name));
    tracing::error!(id = %session.id(), "{sentence}");
    session.this_try.lock().misuse = Some(sentence);
    Refusal::Misconfigured
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

/// An entry must equal itself when it is read back.
fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis() as u64)
}
