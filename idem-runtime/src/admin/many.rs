//! One verb for many operations.

use super::{Operator, Seen};
use crate::engine::operations::{
    many::apply_to_many,
    verbs::{Mend, MendError, Verb},
};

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
        let note = operator.note(&verb)?;
        let mends =
            seen.iter().map(|it| Mend::new((it.id, it.revision), verb.clone(), note.clone()));
        let outcomes = apply_to_many(&operator.engine, mends.collect(), includes_stale_calls).await;
        Ok(seen.into_iter().zip(outcomes).collect())
    }
}
