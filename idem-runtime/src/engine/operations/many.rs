//! Applies an operator's verb to many operations, a few at a time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream};

use super::{
    state::OperationState,
    verbs::{Mend, MendError, has_stale_call},
};
use crate::{background::Backoff, engine::Engine};

const AT_ONCE: usize = 16;
/// The tries that a verb sets off load the store, so a call may time out although the store is up.
const MOST_RETRIES: u32 = 5;
const PAUSES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));

/// Gives the outcome of each, in their order.
pub(crate) async fn apply_to_many(
    engine: &Arc<Engine>,
    mends: Vec<Mend>,
    includes_stale_calls: bool,
) -> Vec<Result<(), MendError>> {
    let objection = move |state: &OperationState| {
        (!includes_stale_calls && has_stale_call(state)).then_some(MendError::StaleCall)
    };
    // Once one has used up its retries, the others get none until the store answers again.
    let is_store_down = &AtomicBool::new(false);
    let apply = move |mut mend: Mend| async move {
        let (mut pauses, mut retries) = (PAUSES, 0);
        loop {
            let applied = mend.apply_unless(engine, objection).await;
            let has_failed = matches!(applied, Err(MendError::Store(_)));
            if !has_failed || retries == MOST_RETRIES || is_store_down.load(SeqCst) {
                is_store_down.store(has_failed, SeqCst);
                return applied;
            }
            retries += 1;
            tokio::time::sleep(pauses.pause()).await;
        }
    };
    stream::iter(mends).map(apply).buffered(AT_ONCE).collect().await
}
