//! An operation's status in format 2. Its key's record expires at the age `span`, so that record's
//! remaining lifetime gives its age.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::Deserialize;

use crate::{
    engine::operations::{log::Log, setup::Setup},
    identity::{Masked, RecordId},
    record::{
        Generation,
        checkpoint::Step,
        doubt::Doubt,
        ending::Cause,
        status::{
            FailedTry, Hook, InPhase, Naming, Options, Origin, Phase, Standing, Status, Told,
            as_millis,
        },
    },
};

/// Before there were sagas, an undo could go on for so long past the deadline.
const UNDO_TIME: Duration = Duration::from_hours(3);

/// A status is stored under one of two names, in its key's record and in its entry.
#[derive(Deserialize)]
pub(super) struct Stored {
    operation: Option<OldStatus>,
    /// It is from before there were sagas.
    #[serde(alias = "status")]
    begun: Option<OldStatus>,
    /// Only an entry has this.
    id: Option<RecordId>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct OldStatus {
    pub(super) route: String,
    phase: Phase,
    pub(super) parked: Option<Parked>,
    /// The id of its list's first link. No other operation has the same.
    pub(super) log: RecordId,
    /// The key of its entry in the index.
    pub(super) entry: u64,
    /// The link with the response that the client has been given, if work goes on after that.
    pub(super) response: Option<RecordId>,
    seed: Masked,
    generation: Generation,
    is_inherited: bool,
    epoch: u32,
    pub(super) began_at: u64,
    #[serde(with = "as_millis")]
    pub(super) span: Duration,
    #[serde(with = "as_millis")]
    deadline: Duration,
    /// When an owner last wrote it.
    #[serde(with = "as_millis")]
    pub(super) touched: Duration,
    pub(super) options: OldOptions,
    tries: u32,
    has_called: bool,
    is_recovering: bool,
    is_urgent: bool,
    labels: BTreeMap<String, String>,
    failure: Option<FailedTry>,
    #[serde(default)]
    doubt: Doubt,
    left_in_doubt: Option<Doubt>,
    #[serde(default)]
    rolled_back: BTreeSet<String>,
    #[serde(default, with = "as_millis")]
    retry_at: Duration,
    #[serde(default)]
    is_promised: bool,
    #[serde(default)]
    has_strayed: bool,
    cause: Option<Cause>,
    shares_names: Option<Phase>,
    #[serde(default)]
    renames: BTreeMap<String, String>,
    request: Option<Request>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct Request {
    caller: u64,
    fingerprint: u128,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Parked {
    #[serde(with = "as_millis")]
    at: Duration,
    is_alerted: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct OldOptions {
    #[serde(with = "as_millis")]
    pub(super) ttl: Duration,
    #[serde(with = "as_millis")]
    pub(super) lease: Duration,
    #[serde(with = "as_millis")]
    time_allowed: Duration,
    key_recurs: bool,
    settle_time: Option<u64>,
    has_alert: bool,
}

impl Stored {
    pub(super) fn parse(json: &[u8]) -> Option<(Option<RecordId>, OldStatus)> {
        let Self { operation, begun, id } = serde_json::from_slice(json).ok()?;
        Some((id, operation.or(begun.map(OldStatus::with_sagas))?))
    }
}

impl OldStatus {
    fn with_sagas(mut self) -> Self {
        if self.phase == Phase::Undoing {
            self.deadline += UNDO_TIME;
            self.shares_names = Some(Phase::Undoing);
        }
        // Such a status does not say whether its last failure was a call. Going forward, it may be.
        if let (Phase::Forward, Some(failure)) = (self.phase, &self.failure) {
            match &failure.step {
                Some(step) => self.doubt.start_call(step.clone()),
                None => self.doubt.note_crash(self.touched),
            }
            self.doubt.end_call(self.touched);
        }
        self
    }

    /// Today's status, for an operation of this `age` that has this `log`.
    pub(super) fn upgraded(self, setup: &Setup, age: Duration, log: &Log) -> Status {
        let Request { caller, fingerprint } = self.request.unwrap_or_default();
        let OldOptions { ttl, lease, time_allowed, key_recurs, settle_time, has_alert } =
            self.options;
        let mut status = Status {
            route: self.route,
            origin: Origin {
                caller,
                fingerprint,
                seed: Some(self.seed),
                epoch: self.epoch,
                generation: self.generation,
                is_inherited: self.is_inherited,
                began_at: self.began_at,
                ..Origin::default()
            },
            options: Options {
                ttl,
                lease,
                time_allowed,
                settle_time: settle_time
                    .map_or(setup.settle_time, |it| Duration::from_millis(it.min(1 << 45))),
                history: setup.history,
                key_recurs,
                has_on_parked: has_alert,
                has_on_ended: false,
            },
            labels: self.labels,
            standing: match self.parked {
                Some(Parked { at, is_alerted }) => Standing::Parked {
                    at,
                    why: self.cause.unwrap_or(Cause::Deadline),
                    alert: if is_alerted { Hook::Done } else { Hook::DueAt(age) },
                },
                None => Standing::Active { due_at: age, is_asked_for: self.is_urgent },
            },
            phase: self.phase,
            in_phase: InPhase {
                deadline: self.deadline,
                tries: self.tries,
                retry_at: self.retry_at,
                doubt: self.doubt,
                rolled_back: self.rolled_back,
                has_strayed: self.has_strayed,
                wait: None,
            },
            told: match (self.response, self.is_promised) {
                (Some(_), _) => Told::Response,
                (None, true) => Told::Promise,
                (None, false) => Told::Nothing,
            },
            left_in_doubt: self.left_in_doubt,
            cause: self.cause,
            failure: self.failure,
            naming: Naming {
                renames: self.renames,
                shared_with_run: self.shares_names,
                needs_saga: self.is_recovering,
            },
            ..Status::default()
        };
        // A saga's value was recorded after its status, and before its first call.
        let lacks_value = status.is_saga() && self.shares_names.is_none() && log.saga().is_none();
        status.catch_up_with(log);
        if self.has_called && !lacks_value {
            note_first_call(&mut status, self.touched, log);
        } else if !log.has_effects() {
            // The status said so before a first call, so none can have been made.
            (status.in_phase.doubt, status.left_in_doubt) = (Doubt::default(), None);
        }
        status
    }
}

/// Earlier formats say only that a first call has started. Unless it has a checkpoint, it is in doubt.
pub(super) fn note_first_call(status: &mut Status, at: Duration, log: &Log) {
    if !log.steps().any(Step::has_run) && !status.has_doubt() {
        match status.phase {
            Phase::Undoing => status.left_in_doubt.get_or_insert_default().note_crash(at),
            Phase::Forward | Phase::Continuing => status.in_phase.doubt.note_crash(at),
        }
    }
}
