//! Takes an operation from its first step to its end, whichever process is up.
//!
//! - An operation is a status and a log, which the store keeps as one thing. [`state`] is a copy of
//!   that, and every change is a write that expects the version which was read.
//! - [`transitions`] has each change of the status, and [`schedule`] says what is due when. Neither
//!   does I/O.
//! - Only an owner runs the app's code. It has a lease, which [`hold`] takes and renews, and [`exit`]
//!   gives up. An owner is a client's try, a retry that has [`rejoin`]ed, or [`due`] work that the
//!   [`scheduler`] has claimed.
//! - An operator's [`verbs`], a wake and a cancel [`amend`] the status without a lease. An owner learns
//!   of that when its next write meets another version.

pub(crate) mod amend;
mod discovery;
mod due;
pub(crate) mod exit;
pub(crate) mod hold;
pub(crate) mod log;
pub(crate) mod many;
pub(crate) mod overview;
pub(crate) mod rejoin;
pub(crate) mod schedule;
pub(crate) mod scheduler;
pub(crate) mod setup;
pub(crate) mod state;
pub(crate) mod tags;
pub(crate) mod transitions;
pub(crate) mod verbs;
pub(crate) mod write;

use std::time::SystemTime;

use super::Engine;
use crate::{
    refusal::Refusal,
    store::{Index, Operations},
    telemetry,
};

impl Engine {
    pub(crate) fn operations(&self) -> Result<&dyn Operations, Refusal> {
        self.store.operations().ok_or_else(|| lacks("operations"))
    }

    pub(crate) fn index(&self) -> Result<&dyn Index, Refusal> {
        self.store.index().ok_or_else(|| lacks("index"))
    }
}

fn lacks(part: &str) -> Refusal {
    telemetry::misconfigured(format_args!(
        "the store has no {part}: implement `Store::{part}`, or pass it on in a store that wraps \
         another"
    ))
}

pub(crate) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
