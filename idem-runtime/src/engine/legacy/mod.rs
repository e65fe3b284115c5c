//! Turns the operations that earlier releases stored into today's. Nothing else knows those formats.
//!
//! Formats 1 and 2 keep an operation in its key's record, a linked list of records, a pointer and an
//! entry of the index. An operation is moved once nobody holds it:
//!
//! 1. A fence goes to the end of its list, so that its last owner can add nothing.
//! 2. One `begin` stores it anew and replaces its key's record, only if that has not changed. An
//!    earlier release cannot read the new record, and answers 503.
//! 3. Its list loses its values, and its entry goes. The next look does that if this is cut short.

mod entries;
mod link;
mod log;
mod pointer;
mod status;
#[cfg(test)]
mod tests;
mod upgrade;

use std::{
    sync::OnceLock,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

pub(crate) use self::{
    pointer::{erase, events, forget, next_epoch},
    upgrade::{has_steps, held, inherit, upgrade, upgrade_all},
};
use crate::{
    engine::calls::{Calls, refusal},
    refusal::Refusal,
};

/// Whether an earlier release has had operations in the namespace, once that has been looked at.
#[derive(Default)]
pub(crate) struct Remains(OnceLock<AtomicBool>);

impl Remains {
    fn note(&self, has_any: bool) {
        self.0.get_or_init(AtomicBool::default).fetch_or(has_any, Relaxed);
    }
}

/// Whether a key may have had an operation of an earlier release. Only then is its pointer read.
pub(crate) async fn may_have_used_keys(calls: Calls<'_>) -> Result<bool, Refusal> {
    let remains = &calls.engine.legacy;
    if remains.0.get().is_none() {
        let routes = entries::routes(calls).await.map_err(|error| refusal("index", error))?;
        remains.note(!routes.is_empty());
    }
    Ok(remains.0.get().is_some_and(|has_any| has_any.load(Relaxed)))
}
