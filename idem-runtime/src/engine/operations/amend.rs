//! Changes an operation without owning it: read, decide, write, and again if it has changed meanwhile.

use super::{state::OperationState, write::Change};
use crate::{
    engine::calls::{Calls, refusal},
    refusal::Refusal,
    store::{
        Source,
        operations::{Changed, Which},
    },
    telemetry,
};

/// Each conflict means that another writer has got further, so this many are seldom reached.
const MOST_CONFLICTS: usize = 32;

/// Stores the change that `decide` makes, if any. Gives the operation as it then is.
pub(crate) async fn amend<E: From<Refusal>>(
    calls: Calls<'_>,
    mut which: Which,
    mut decide: impl FnMut(&mut OperationState) -> Result<Option<Change>, E>,
) -> Result<Option<OperationState>, E> {
    for _ in 0..MOST_CONFLICTS {
        let Some(mut operation) = OperationState::load(calls, which, Source::Primary).await? else {
            return Ok(None);
        };
        // A write whose reply was lost may have ended it. Its subject's next saga is not meant.
        which = Which::Id(operation.id);
        operation.adopt(calls.engine);
        let Some(change) = decide(&mut operation)? else { return Ok(Some(operation)) };
        // A `commit` step does not look at the version, so only a fence stops it.
        let asks_for_undo = change.status.as_ref().is_some_and(|it| it.requests.undo.is_some());
        operation.needs_fence |= asks_for_undo;
        let written = match change.is_confirmation() {
            true => operation.confirm(calls).await,
            false => operation.write(calls, change).await,
        };
        if written.map_err(|error| refusal(operation.id.key, error))? == Changed::Done {
            return Ok(Some(operation));
        }
    }
    Err(telemetry::overloaded("the operation keeps changing").into())
}
