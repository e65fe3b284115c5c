//! What the app's code sees of an operation: `Steps` and `Saga`, and the rules of one try.
//!
//! - A try is one call of a handler ([`client`]) or of a saga's method ([`method`]), by the owner of
//!   the operation. Each [`step`] reaches the store through the try's [`session`].
//! - [`names`] says which step may start, [`this_try`] how that changes the status, and [`conclusion`] what
//!   follows from how the try has returned. None of the three does I/O.
//! - When a step cannot go on, it never returns. The owner drops the handler and leaves.

mod answer;
mod beginning;
mod client;
mod commit;
pub(crate) mod conclusion;
pub(crate) mod dry_run;
mod failure;
pub(crate) mod handle;
pub(crate) mod injector;
mod method;
pub(crate) mod names;
mod render;
pub(crate) mod saga;
pub(crate) mod sagas;
mod session;
mod shape;
mod sketch;
pub(crate) mod slot;
mod step;
mod this_try;
pub(crate) mod values;

pub(crate) use self::{
    client::{resume, start},
    method::try_alone,
    render::render,
};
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
        return engine.index().and_then(|_| engine.operations()).map(drop);
    };
    Err(telemetry::misconfigured(fault))
}
