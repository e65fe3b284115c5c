//! The calls to other services that may have had an effect, although they have no value.
//!
//! 1. A call is in doubt from its start. The owner stores that with its next status, so a call costs no
//!    write but its checkpoint. Only an operation's first call is stored before it starts. An
//!    operation that shows neither a doubt nor a recorded effect has thus had none.
//! 2. If the owner crashes, nobody knows whether it had started another call. The doubt then has no name.
//! 3. A call's checkpoint ends its doubt. An operator's value does so only once code has read it.
//! 4. The checkpoint of any call, or the answer of a wait, ends a doubt that has no name. The owner that
//!    crashed cannot have got past the first such step without a value.
//! 5. No try succeeds while a step is in doubt by its name, so `then` starts without any doubt.
//! 6. When an undo is decided on, it takes the doubt with it. It waits for those calls to land, and must
//!    look for their effects.
//!
//! So a doubt gives way only to an entry of the log, and an operation that may have had an effect is never
//! again taken for one that has had none. Only such an operation ends without a call of its undo.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::status::as_millis;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Doubt {
    /// The steps whose last call has started, and has no checkpoint.
    steps: BTreeSet<String>,
    /// An owner has crashed since the last checkpoint, perhaps within a call.
    is_unnamed: bool,
    /// The operation's age when the last of those calls ended.
    #[serde(with = "as_millis")]
    at: Duration,
}

impl Doubt {
    pub(crate) fn exists(&self) -> bool {
        self.is_unnamed || !self.steps.is_empty()
    }

    pub(crate) fn steps(&self) -> &BTreeSet<String> {
        &self.steps
    }

    pub(crate) fn is_unnamed(&self) -> bool {
        self.is_unnamed
    }

    pub(crate) fn ended_at(&self) -> Duration {
        self.at
    }

    pub(crate) fn start_call(&mut self, step: String) {
        self.steps.insert(step);
    }

    /// The call has returned or has been dropped. It may still land.
    pub(crate) fn end_call(&mut self, at: Duration) {
        self.at = at;
    }

    pub(crate) fn note_crash(&mut self, at: Duration) {
        (self.is_unnamed, self.at) = (true, at.max(self.at));
    }

    /// A try has come to the first step without a value, and knows how that stands.
    pub(crate) fn note_retraced(&mut self) {
        self.is_unnamed = false;
    }

    /// The step has its checkpoint, or its call was not made after all.
    pub(crate) fn clear(&mut self, step: &str) {
        self.steps.remove(step);
    }
}
