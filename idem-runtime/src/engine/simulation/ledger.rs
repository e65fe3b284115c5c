//! What happened to the payment under one key that has steps.

use uuid::Uuid;

use super::{Time, operator::Choice};
use crate::record::{
    ending::Ending,
    stage::Stage,
    status::{End, Phase},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ledger {
    pub(super) steps: Vec<Step>,
    pub(super) reads: Vec<Read>,
    pub(super) checks: Vec<Check>,
    /// The names of the steps whose checkpoints the database took, and when.
    pub(super) checkpoints: Vec<(String, Time)>,
    pub(super) saves: Vec<Saved>,
    /// The provider's books.
    pub(super) charges: Vec<Charge>,
    /// From when on the bank says yes to each wait that has asked it.
    pub(super) approvals: Vec<(&'static str, Time)>,
    pub(super) mends: Vec<Mend>,
    /// How often `on_parked` was called.
    pub(super) alerts: usize,
    pub(super) rest: Rest,
}

/// One call of a wait's closure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Check {
    pub(super) run: usize,
    pub(super) name: &'static str,
    pub(super) started: Time,
    pub(super) ended: Time,
    /// What the bank knew when it started. It is `None` if the check failed or was dropped.
    pub(super) says_yes: Option<bool>,
    /// It said "not yet", and the code went on to its next step.
    pub(super) is_ignored: bool,
}

/// A status that the database took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Saved {
    pub(super) at: Time,
    /// The number of its operation.
    pub(super) number: u32,
    /// An operation that waits has the stage of its phase here.
    pub(super) stage: Stage,
    pub(super) phase: Phase,
    pub(super) waits: bool,
    pub(super) has_owner: bool,
    /// It changes with each owner of an active operation.
    pub(super) tries: u32,
    /// When its pause before the next try ends.
    pub(super) due: Time,
    pub(super) end: Option<End>,
}

impl Ledger {
    /// The status that the database had once the time `at` was over.
    pub(super) fn saved_at(&self, at: Time) -> Option<&Saved> {
        self.saves.iter().rfind(|saved| saved.at <= at)
    }

    /// When the database first took the step's value.
    pub(super) fn recorded_at(&self, name: &str) -> Option<Time> {
        self.checkpoints.iter().find(|(recorded, _)| recorded == name).map(|(_, at)| *at)
    }
}

impl Saved {
    pub(super) fn holds_subject(&self) -> bool {
        !matches!(self.end, Some(End::Discarded | End::Reached(Ending::Undone)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Charge {
    pub(super) key: Uuid,
    /// When it lands, which may be after its call has failed.
    pub(super) at: Time,
    /// When the provider's search starts to find it.
    pub(super) shows_at: Time,
    pub(super) is_refunded: bool,
}

/// An operator's use of a verb, or a customer's cancel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mend {
    pub(super) choice: Choice,
    /// The method that the operation was seen in.
    pub(super) method: Phase,
    pub(super) process: usize,
    pub(super) began: Time,
    pub(super) ended: Time,
    /// `None` if they were not told.
    pub(super) is_done: Option<bool>,
}

/// Where a key that has steps stands once all is quiet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Rest {
    #[default]
    Unbegun,
    Unfinished,
    /// It is also listed as that, and its alert has gone out.
    Parked,
    Answered(Option<Ending>),
}

/// One start of a step's closure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) run: usize,
    pub(super) name: &'static str,
    pub(super) started: Time,
    /// When it returned `Ok`.
    pub(super) succeeded: Option<Time>,
    /// When it returned `Err`.
    pub(super) failed: Option<Time>,
    /// It is false for a search that finds nothing, and for a `try_commit` that is refused.
    pub(super) says_yes: bool,
    /// What a `run` sent to its provider. A `commit` has none.
    pub(super) provider_key: Option<Uuid>,
}

/// A step's value, as a run got it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Read {
    pub(super) at: Time,
    pub(super) run: usize,
    pub(super) name: &'static str,
    /// The place in `steps` of the start that it comes from, unless an operator gave it.
    pub(super) step: Option<usize>,
}
