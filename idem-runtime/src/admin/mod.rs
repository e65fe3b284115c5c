//! Lets support staff look at a key and settle it.

mod erase;
mod erase_later;
mod examine;
mod filter;
mod forget;
mod groups;
mod hooks;
mod inspect;
mod listing;
mod many;
mod operation;
mod operator;
mod overview;
mod resolving;
pub(crate) mod subject;
pub(crate) mod summary;

pub use self::{
    erase::Erasure,
    filter::Filter,
    groups::{Group, GroupId, Groups},
    inspect::{Inspection, KeyState},
    listing::{Cursor, Listed},
    many::Many,
    operation::Operation,
    operator::Operator,
    overview::{Count, Overview},
    summary::{
        Event, History, Intervention, LastFailure, ParseError, RecordedStep, Seen, Summary, Wait,
    },
};
use crate::{
    engine::calls::Calls, identity::Caller, store::Priority, web::idempotency::Idempotency,
};

/// How many operations are read or written at once.
const AT_ONCE: usize = 16;

impl Idempotency {
    /// An operator's calls go ahead of new keys, so that they work during a flood.
    fn calls(&self) -> Calls<'_> {
        self.engine.calls(Priority::Begun, Caller::NOBODY)
    }
}
