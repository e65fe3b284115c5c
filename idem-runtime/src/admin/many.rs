//! One verb for many operations.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use futures_util::{StreamExt, stream};

use super::{AT_ONCE, Operator, Seen};
use crate::{
    background::Backoff,
    engine::operations::{
        state::OperationState,
        verbs::{Mend, MendError, Verb, has_stale_call},
    },
};

/// The tries that a verb sets off load the store, so a call may time out although the store is up.
const MOST_RETRIES: u32 = 5;
const PAUSES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));

impl Operator {
    /// Resumes or undoes each of these operations, a few at a time.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), Box<dyn std::error::Error>> {
    /// use idem_runtime::operations::{Filter, Stage};
    ///
    /// let page = idempotency.list(&Filter::default().stage(Stage::Parked)).await?;
    /// let operator = idempotency.operator("ada", "The provider is back.");
    /// for (seen, outcome) in operator.many(page.operations.iter().map(|it| it.seen)).resume().await? {
    ///     if let Err(why) = outcome {
    ///         println!("skipped {}: {why}", seen.id());
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn many(&self, seen: impl IntoIterator<Item = Seen>) -> Many<'_> {
        Many { operator: self, seen: seen.into_iter().collect(), includes_stale_calls: false }
    }
}

/// Many operations, from [`Operator::many`].
///
/// A verb gives the outcome of each, in their order, and fails as a whole only for a faulty name or
/// reason. Each is changed only if it is still as it was seen, so it is safe to send the same list again.
#[derive(Debug)]
#[must_use = "nothing happens until a verb is called and awaited"]
pub struct Many<'a> {
    operator: &'a Operator,
    seen: Vec<Seen>,
    includes_stale_calls: bool,
}

type Outcomes = Vec<(Seen, Result<(), MendError>)>;

impl Many<'_> {
    /// Whether to act on an operation that [has a stale call](super::Summary::has_stale_call). By
    /// default it is left out, with [`MendError::StaleCall`].
    pub fn include_stale_calls(self, includes_stale_calls: bool) -> Self {
        Self { includes_stale_calls, ..self }
    }

    /// As [`Operator::resume`], for each.
    pub async fn resume(self) -> Result<Outcomes, MendError> {
        self.act(Verb::Resume).await
    }

    /// As [`Operator::undo`], for each.
    pub async fn undo(self) -> Result<Outcomes, MendError> {
        self.act(Verb::Undo).await
    }

    async fn act(self, verb: Verb) -> Result<Outcomes, MendError> {
        let Self { operator, seen, includes_stale_calls } = self;
        operator.note(&verb)?;
        let objection = move |state: &OperationState| {
            (!includes_stale_calls && has_stale_call(state)).then_some(MendError::StaleCall)
        };
        let (verb, is_store_down) = (&verb, &AtomicBool::new(false));
        let apply = move |seen: Seen| async move {
            let mut mend = Mend::new((seen.id, seen.revision), verb.clone(), operator.note(verb)?);
            let (mut pauses, mut retries) = (PAUSES, 0);
            loop {
                let applied = mend.apply_unless(&operator.engine, objection).await;
                let has_failed = matches!(applied, Err(MendError::Store(_)));
                if !has_failed || retries == MOST_RETRIES || is_store_down.load(SeqCst) {
                    is_store_down.store(has_failed, SeqCst);
                    return applied;
                }
                retries += 1;
                tokio::time::sleep(pauses.pause()).await;
            }
        };
        let act = |seen| async move { (seen, apply(seen).await) };
        Ok(stream::iter(seen).map(act).buffered(AT_ONCE).collect().await)
    }
}
