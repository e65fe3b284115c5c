//! The rules for which step may come next within one try. Nothing here does I/O.
//!
//! The code gives a step its name. In a saga's `then` and `undo`, the store has it under that name
//! with a prefix, so that each method has names and downstream keys of its own.

use std::collections::{BTreeMap, HashSet};

use super::conclusion::Gap;
use crate::{
    engine::operations::log::{Log, MAX_STEPS},
    record::{
        checkpoint::Step,
        doubt::Doubt,
        status::{InPhase, Phase, Status},
    },
};

pub(crate) const MAX_NAME_BYTES: usize = 255;
const THEN: &str = "then/";
const UNDO: &str = "undo/";

/// What the stored names of the steps of `phase` start with.
pub(super) fn prefix(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "",
        Phase::Continuing => THEN,
        Phase::Undoing => UNDO,
    }
}

/// The same for an operation's present phase.
pub(crate) fn prefix_in(status: &Status) -> &'static str {
    if status.naming.shared_with_run == Some(status.phase) { "" } else { prefix(status.phase) }
}

/// Why a step may not start. The text ends a sentence about that step.
pub(super) enum Fault {
    Misuse(String),
    /// The try does not fit what the last one has left.
    Strayed(String),
}

/// What one try has done with its steps' names.
#[derive(Default)]
pub(super) struct Names {
    prefix: &'static str,
    /// The try goes forward, so it must retrace the last one before it does anything new.
    must_retrace: bool,
    /// The steps that it has got a value from.
    used: HashSet<String>,
    /// The stored names that it has looked for.
    read: HashSet<String>,
    /// Those of them that it has asked for with `recorded`, and got no value for.
    missed: HashSet<String>,
    /// The stored names whose keys it has asked for.
    keyed: HashSet<String>,
    /// Nothing lay unread when it last started a step. It has read all that was recorded since.
    has_retraced: bool,
    /// A test calls a saga's method by itself.
    pub(super) is_test: bool,
    /// The name that a step had before a deploy, as this try has declared it.
    pub(super) former: BTreeMap<String, String>,
    /// The same as `run` has declared it.
    former_in_run: BTreeMap<String, String>,
    /// The stored name of the step that it has started and not recorded. It may have failed or
    /// been dropped.
    pub(super) unrecorded: Option<String>,
}

impl Names {
    pub(super) fn new(phase: Phase, prefix: &'static str) -> Self {
        Self { prefix, must_retrace: phase == Phase::Forward, ..Self::default() }
    }

    /// Starts a call of the method that `status` is at. What the handler has declared still counts.
    pub(super) fn begin_method(&mut self, status: &Status) {
        let former = std::mem::take(&mut self.former);
        *self = Self::new(status.phase, prefix_in(status));
        match status.phase {
            Phase::Forward => self.former = former,
            _ => self.former_in_run = status.naming.renames.clone(),
        }
    }

    /// For a try that need not retrace anything.
    #[cfg(feature = "testing")]
    pub(super) fn lenient(prefix: &'static str) -> Self {
        Self { prefix, is_test: true, ..Self::default() }
    }

    /// The names that a step has had, from `name` back to its first. A step that got its first name
    /// back makes a circle, which ends at that name.
    fn history<'a>(&'a self, name: &'a str, is_own: bool) -> Vec<&'a str> {
        let former =
            |name| self.former.get(name).or(self.former_in_run.get(name).filter(|_| !is_own));
        let mut names = vec![name];
        while let Some(former) = former(names[names.len() - 1]) {
            let is_circle = names.contains(&former.as_str());
            names.push(former);
            if is_circle {
                break;
            }
        }
        names
    }

    /// The name that this try's own step `name` is stored under.
    pub(super) fn stored(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Every name that this try's own step `name` may be stored under.
    pub(super) fn all_stored(&self, name: &str) -> Vec<String> {
        self.history(name, true).into_iter().map(|name| self.stored(name)).collect()
    }

    /// What the downstream key of a step of `run` is made from, which is its first name.
    pub(super) fn key_label(&mut self, name: &str) -> String {
        let history: Vec<_> = self.history(name, false).into_iter().map(str::to_owned).collect();
        let first = history.last().map_or(name, String::as_str).to_owned();
        self.keyed.extend(history);
        first
    }

    /// The same for this try's own step.
    pub(super) fn own_key_label(&self, name: &str) -> String {
        self.stored(self.history(name, true).pop().unwrap_or(name))
    }

    /// The checkpoint of this try's own step, under the latest of its names that has one.
    pub(super) fn own<'a>(&mut self, log: &'a Log, name: &str) -> Option<&'a Step> {
        self.find(log, self.all_stored(name))
    }

    /// The checkpoint of the step of that name in `run`, or else in `then`, or else in this try.
    pub(super) fn any<'a>(&mut self, log: &'a Log, name: &str) -> Option<&'a Step> {
        let history = self.history(name, false);
        let under =
            |prefix: &'static str| history.iter().map(move |name| format!("{prefix}{name}"));
        let names: Vec<_> = ["", THEN, self.prefix].into_iter().flat_map(under).collect();
        let found = self.find(log, names.clone());
        if found.is_none() {
            self.missed.extend(names);
        }
        found
    }

    /// A value that an operator gave under one name does not hide one that was recorded under another.
    fn find<'a>(&mut self, log: &'a Log, names: Vec<String>) -> Option<&'a Step> {
        let found: Vec<_> = names.iter().filter_map(|name| log.step(name)).collect();
        self.read.extend(names);
        let recorded = found.iter().find(|step| step.is_final());
        recorded.or(found.iter().find(|step| step.is_given())).or(found.first()).copied()
    }

    /// Says whether the step has a checkpoint. Otherwise it is to run.
    pub(super) fn reach(
        &mut self,
        log: &Log,
        in_phase: &InPhase,
        name: &str,
    ) -> Result<bool, Fault> {
        let stored = self.stored(name);
        if let Some(failed) = self.unrecorded.as_ref().filter(|failed| **failed != stored) {
            return Err(Fault::Misuse(format!(
                "follows the step {failed:?}, which gave no value, so a retry could take another \
                 branch: return that error, or record the failure as a value, with a nested \
                 `Result` in `run` or with `try_commit`; after a `wait` that gives `None`, return"
            )));
        }
        if self.own(log, name).is_some() {
            self.unrecorded = None;
            return match self.used.insert(stored) {
                true => Ok(true),
                false => {
                    Err(Fault::Misuse("is used twice: give each step a name of its own".into()))
                }
            };
        }
        if stored.len() > MAX_NAME_BYTES {
            return Err(Fault::Misuse("has a name of more than 255 bytes".into()));
        }
        if log.count_of_steps() >= MAX_STEPS {
            return Err(Fault::Misuse("is past the limit of 10,000 steps".into()));
        }
        if !self.has_retraced {
            self.check_retraced(log, in_phase).map_err(Fault::Strayed)?;
            self.has_retraced = true;
        }
        self.unrecorded = Some(stored);
        Ok(false)
    }

    pub(super) fn has_reached_a_step(&self) -> bool {
        !self.used.is_empty() || self.unrecorded.is_some()
    }

    fn check_retraced(&self, log: &Log, in_phase: &InPhase) -> Result<(), String> {
        let is_own = |step: &&Step| step.name.starts_with(self.prefix);
        if let Some(Step { name, .. }) =
            self.unread(log).filter(is_own).find(|step| step.is_given())
        {
            return Err(format!(
                "would start while the value that an operator gave to {name:?} lies unread: if no \
                 step has exactly that name, withdraw the value"
            ));
        }
        let recorded = self.unread(log).map(|step| (&step.name, "is recorded and lies unread"));
        let called = in_phase.doubt.steps().iter().map(|name| (name, "may have had its effect"));
        let waited = in_phase.wait.iter().map(|wait| (&wait.step, "is still waiting"));
        let skipped = called.chain(waited).filter(|(name, _)| !self.read.contains(*name));
        match recorded.chain(skipped).next().filter(|_| self.must_retrace) {
            None => Ok(()),
            Some((name, state)) => Err(format!(
                "would start while the step {name:?} of an earlier try {state}: steps must come \
                 in the same order and by the same names on every try; if a deploy has renamed it, say so with `Steps::renamed`, and if one has added or removed a step, \
                 first ask for {name:?} with `Steps::recorded`"
            )),
        }
    }

    fn unread<'a>(&self, log: &'a Log) -> impl Iterator<Item = &'a Step> {
        log.steps().filter(|step| !self.read.contains(&step.name))
    }

    /// Whether a step has no value now that the try has returned. The text follows "returned `Ok`".
    pub(super) fn gap(&self, log: &Log, status: &Status) -> Option<(Gap, String)> {
        let no_value = |name: &String| format!("while the step {name:?} had no value");
        if let Some(name) = status
            .in_phase
            .doubt
            .steps()
            .iter()
            .find(|name| log.step(name).is_none_or(Step::is_given))
        {
            return Some((Gap::InDoubt, no_value(name)));
        }
        // A try that has returned early cannot know that the one which crashed had got no further.
        let is_early = || log.count_of_steps() == 0 || self.unread(log).next().is_some();
        if status.in_phase.doubt.is_unnamed() && self.must_retrace && is_early() {
            return Some((Gap::InDoubt, "without retracing the try that crashed".into()));
        }
        if let Some(call) = status.left_in_doubt.as_ref().and_then(|doubt| self.overlooked(doubt)) {
            let fix = "look for its effect by `Steps::key`";
            return Some((
                Gap::InDoubt,
                format!("after it found no value for {call}, which may have landed: {fix}"),
            ));
        }
        let waited = status.in_phase.wait.iter().map(|wait| &wait.step);
        let skipped = status
            .in_phase
            .rolled_back
            .iter()
            .chain(waited)
            .find(|name| !self.read.contains(*name));
        self.unrecorded.as_ref().or(skipped).map(|name| (Gap::RolledBack, no_value(name)))
    }

    /// The call in doubt that an undo has taken for one that never happened.
    fn overlooked(&self, doubt: &Doubt) -> Option<String> {
        let is_overlooked =
            |name: &&String| self.missed.contains(*name) && !self.keyed.contains(*name);
        let named =
            doubt.steps().iter().find(is_overlooked).map(|name| format!("the call {name:?}"));
        let after_crash = doubt.is_unnamed() && !self.missed.is_empty() && self.keyed.is_empty();
        named.or_else(|| after_crash.then(|| "a step of the try that crashed".into()))
    }

    /// Counts a step as read whose value is that of the saga which has taken its operation over.
    pub(super) fn note_read(&mut self, stored: &str) {
        self.read.insert(stored.to_owned());
    }
}
