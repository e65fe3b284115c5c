//! Counts the unfinished operations by route and stage.

use super::Summary;
use crate::{
    engine::{
        calls::refusal,
        operations::{overview, state::OperationState},
    },
    record::stage::Stage,
    refusal::Refusal,
    web::idempotency::Idempotency,
};

/// Answers "is anything wrong?".
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overview {
    /// The routes and stages that have any operations, with the parked ones first.
    pub counts: Vec<Count>,
    /// The oldest operation that is not waiting.
    pub oldest: Option<Summary>,
}

/// How many operations one route has at one stage.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// As in [`Summary::route`].
    pub route: String,
    /// The stage.
    pub stage: Stage,
    /// How many there are.
    pub count: u64,
}

impl Idempotency {
    /// Counts the namespace's unfinished operations by route and stage, and finds the oldest.
    pub async fn overview(&self) -> Result<Overview, Refusal> {
        self.upgrade_earlier_releases().await?;
        let tallies =
            overview::tally(self.calls()).await.map_err(|error| refusal("overview", error))?;
        let counts = tallies
            .iter()
            .map(|it| Count { route: it.route.clone(), stage: it.stage, count: it.count })
            .collect();
        let oldest = tallies
            .into_iter()
            .filter_map(|it| OperationState::listed(&self.engine, it.oldest?).ok());
        let oldest =
            oldest.max_by_key(OperationState::age).map(|it| Summary::of(&self.engine, &it));
        Ok(Overview { counts, oldest })
    }
}
