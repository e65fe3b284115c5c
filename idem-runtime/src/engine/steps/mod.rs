//! Runs work whose steps are recorded, until it is finished, undone or parked.
//!
//! - The key is held by a lease, as for a plain handler. From the first step on, its record holds
//!   the operation's status, which only its owner can change. The checkpoints are in a [`log`].
//! - A client's try, recovery and an operator all take the key in the same way, and fence the log
//!   before they act. So a late owner can add nothing.
//! - When a step cannot go on, it never returns. The owner drops the handler and releases the key.
//! - [`client`] makes a client's try, and [`method`] one try of a saga. [`conclusion`] says what
//!   follows from how a try has returned, and [`schedule`] what follows a release. [`watch`] finds
//!   what is due, and [`recovery`] does it.

mod client;
pub(crate) mod conclusion;
mod exit;
pub(crate) mod handle;
pub(crate) mod index;
pub(crate) mod log;
pub(crate) mod mend;
mod method;
mod names;
pub(crate) mod overview;
mod recovery;
mod render;
pub(crate) mod saga;
mod saga_value;
pub(crate) mod sagas;
pub(crate) mod schedule;
mod session;
pub(crate) mod setup;
mod shape;
pub(crate) mod slot;
pub(crate) mod snapshot;
mod step;
mod takeover;
mod tidy;
mod transitions;
mod values;
pub(crate) mod watch;

pub(crate) use self::{client::run, render::render, session::unix_millis};
use super::{
    Engine,
    policy::{OnCrash, OnStoreError, Policy},
};
use crate::{refusal::Refusal, telemetry};

/// Fails if the store or the options rule steps out.
pub(super) fn check_setup(engine: &Engine, policy: &Policy) -> Result<(), Refusal> {
    let fault = if policy.on_crash == OnCrash::Refuse {
        "`Steps` resumes after a crash: remove `on_crash = \"refuse\"`"
    } else if policy.on_store_error == OnStoreError::Run {
        "`Steps` cannot run without its store: remove `on_store_error = \"run\"`"
    } else {
        return engine.index().map(drop);
    };
    Err(telemetry::misconfigured(fault))
}
