//! What one try knows, and how each of its steps changes the operation's status. Nothing here does I/O.

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    beginning::EarlierUse,
    conclusion::{Conclusion, Try},
    names::{Fault, Names},
};
use crate::{
    engine::operations::state::OperationState,
    record::status::{FailedTry, Phase, Status, Told},
    refusal::Refusal,
};

const MAX_MESSAGE_BYTES: usize = 1024;

pub(super) struct ThisTry {
    pub(super) names: Names,
    pub(super) saga: SagaTry,
    /// The value of a saga that is not recorded yet. It is before any step starts.
    pub(super) unrecorded_saga: Option<Bytes>,
    /// The status has changes that must be stored before the next step.
    pub(super) is_unsaved: bool,
    /// When the store last showed that nobody has asked for an undo.
    pub(super) heard_at: Instant,
    pub(super) earlier_use: EarlierUse,
    /// Its last step is a `wait` that has said "not yet".
    pub(super) is_waiting: bool,
    /// Why the steps were stopped, for an operator.
    pub(super) misuse: Option<String>,
}

/// How far this try has got with its saga.
#[derive(Default)]
pub(super) enum SagaTry {
    #[default]
    NotStarted,
    Running,
    /// After an `Err`, the operation is to be tried again or is parked, and its client is told this.
    Returned(Result<Conclusion, Refusal>),
}

impl ThisTry {
    pub(super) fn new() -> Self {
        Self {
            names: Names::new(Phase::Forward, ""),
            saga: SagaTry::NotStarted,
            unrecorded_saga: None,
            is_unsaved: false,
            heard_at: Instant::now(),
            earlier_use: EarlierUse::Unknown,
            is_waiting: false,
            misuse: None,
        }
    }

    pub(super) fn is_in_saga(&self) -> bool {
        matches!(self.saga, SagaTry::Running)
    }

    /// The try has come to the step `name`. Says whether that has a checkpoint, or why it may not start.
    pub(super) fn reach(&mut self, state: &mut OperationState, name: &str) -> Result<bool, String> {
        self.is_waiting = false;
        let reached = self.names.reach(&state.log, &state.status.in_phase, name);
        state.status.in_phase.has_strayed |= matches!(reached, Err(Fault::Strayed(_)));
        self.note_checkpoint(state, name);
        reached.map_err(|(Fault::Misuse(fault) | Fault::Strayed(fault))| fault)
    }

    /// Tells the status of the step's checkpoint, under each name that the step has had.
    pub(super) fn note_checkpoint(&mut self, state: &mut OperationState, name: &str) {
        let Some(checkpoint) = self.names.own(&state.log, name) else { return };
        let now = state.age();
        for stored in self.names.all_stored(name) {
            state.status.note_checkpoint(&stored, checkpoint, now);
        }
    }

    /// A handler's operation follows its `route`, if a deploy has moved that.
    pub(super) fn follow_route(&mut self, status: &mut Status, route: &str) {
        if matches!(self.saga, SagaTry::NotStarted) && status.route != route {
            (status.route, self.is_unsaved) = (route.to_owned(), true);
        }
    }

    /// The step `name` is about to start. An open wait is either this step's, or a deploy has removed it.
    pub(super) fn before_step(&mut self, state: &mut OperationState, name: &str, is_wait: bool) {
        let (stored, now, status) = (self.names.stored(name), state.age(), &mut state.status);
        status.in_phase.has_strayed = false;
        let Some(wait) = &mut status.in_phase.wait else { return };
        self.is_unsaved |= wait.step != stored || !is_wait;
        if is_wait && self.names.all_stored(name).contains(&wait.step) {
            (wait.step, wait.is_over) = (stored, false);
        } else {
            status.end_wait(now);
        }
    }

    /// If `name` is the operation's first call, has it stored as in doubt before it starts, and says so.
    pub(super) fn before_call(&mut self, state: &mut OperationState, name: &str) -> bool {
        let is_first = !state.has_effects();
        if is_first {
            state.status.in_phase.doubt.start_call(self.names.stored(name));
            self.is_unsaved = true;
        }
        is_first
    }

    /// What is known of the try that has just returned, and the end of a sentence about any step
    /// that has no value.
    pub(super) fn review(&self, state: &OperationState, has_client: bool) -> (Try, Option<String>) {
        let (gap, fault) = self.names.gap(&state.log, &state.status).unzip();
        let tried = Try {
            has_begun: state.has_begun(),
            has_effects: state.has_effects(),
            gap,
            is_waiting: self.is_waiting,
            has_open_wait: state.status.in_phase.wait.is_some(),
            has_crashed: state.status.in_phase.doubt.is_unnamed(),
            has_client,
            is_promised: state.status.told == Told::Promise,
        };
        (tried, fault)
    }

    /// `status` is `None` for a try that gave no response.
    pub(super) fn note_failure(
        &mut self,
        state: &mut OperationState,
        status: Option<u16>,
        message: Option<String>,
    ) {
        let shortened = |it: String| it[..it.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        let message = self.misuse.take().or(message).map(shortened);
        let (step, at) = (self.names.unrecorded.clone(), state.age());
        state.status.note_failure(FailedTry { step, status, at, message }, &state.log);
    }
}
