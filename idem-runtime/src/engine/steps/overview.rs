//! Counts the unfinished operations, at a cost that hardly grows with their number.

use futures_util::future::try_join_all;

use crate::{
    engine::calls::Calls,
    record::{listing::Listing, status::Stage},
    store::{Index, StoreError, Window},
};

/// How many of a list's entries are read to find its oldest. They are those that are due first, and
/// parked ones are due in the order in which they were parked.
const SAMPLE: usize = 512;

/// One route's operations at one stage.
pub(crate) struct Tally {
    pub(crate) route: String,
    pub(crate) stage: Stage,
    pub(crate) count: u64,
    pub(crate) oldest: Option<Listing>,
}

/// The lists that are not empty, by stage and then by route.
pub(crate) async fn tally(
    calls: Calls<'_>,
    index: &dyn Index,
    routes: &[String],
) -> Result<Vec<Tally>, StoreError> {
    let mut counts = Vec::new();
    for stage in Stage::ALL {
        for route in routes {
            counts.push(tally_one(calls, index, route, *stage));
        }
    }
    Ok(try_join_all(counts).await?.into_iter().filter(|tally| tally.count > 0).collect())
}

async fn tally_one(
    calls: Calls<'_>,
    index: &dyn Index,
    route: &str,
    stage: Stage,
) -> Result<Tally, StoreError> {
    let list = Listing::list(&calls.engine.namespace, route, stage);
    let (count, mut oldest) = (calls.send("index", || index.count(list)).await?, None);
    if count > 0 {
        let window = Window { after: None, only_due: false, limit: SAMPLE };
        let sample = calls.send("index", || index.by_time(list, window)).await?;
        let sample =
            sample.into_iter().filter_map(|it| Listing::open(&calls.engine.codec, it.entry));
        oldest = sample.min_by_key(|listing| listing.status.began_at);
    }
    Ok(Tally { route: route.to_owned(), stage, count, oldest })
}

/// Sets the gauges.
#[cfg(feature = "metrics")]
pub(super) async fn report(
    engine: &crate::engine::Engine,
    index: &dyn Index,
    routes: &[String],
) -> Result<(), StoreError> {
    let calls = engine.calls(crate::store::Priority::Recovery, crate::identity::Caller::NOBODY);
    let tallies = tally(calls, index, routes).await?;
    let parked = tallies.iter().filter(|it| it.stage == Stage::Parked).map(|it| it.count).sum();
    let began_at = tallies.iter().filter_map(|it| Some(it.oldest.as_ref()?.status.began_at)).min();
    let oldest = began_at.map_or(0, |began_at| super::unix_millis().saturating_sub(began_at));
    let oldest = std::time::Duration::from_millis(oldest);
    crate::telemetry::unfinished(
        &engine.namespace,
        tallies.iter().map(|it| it.count).sum(),
        parked,
        oldest,
    );
    Ok(())
}
