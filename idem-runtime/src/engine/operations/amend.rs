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
///
/// A failover cannot lose what it gives. That holds without a change too, because `decide` may have found
/// the caller's own earlier send, which no replica has confirmed.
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
        let written = match decide(&mut operation)? {
            None => operation.confirm(calls).await,
            Some(change) => {
                // A `commit` step does not look at the version, so only a fence stops it.
                operation.needs_fence |=
                    change.status.as_ref().is_some_and(|it| it.requests.undo.is_some());
                operation.write(calls, change).await
            }
        };
        if written.map_err(|error| refusal(operation.id.key, error))? == Changed::Done {
            return Ok(Some(operation));
        }
    }
    Err(telemetry::overloaded("the operation keeps changing").into())
}
