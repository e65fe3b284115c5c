//! Counts the unfinished operations.

use futures_util::future::try_join_all;

use crate::{
    engine::calls::Calls,
    record::stage::Stage,
    store::{
        StoreError,
        operations::{Among, Stored},
    },
};

/// One route's operations at one stage.
pub(crate) struct Tally {
    pub(crate) route: String,
    pub(crate) stage: Stage,
    pub(crate) count: u64,
    /// `None` for those that are waiting, since their age is no sign of trouble.
    pub(crate) oldest: Option<Stored>,
}

/// The lists that are not empty, by stage and then by route.
pub(crate) async fn tally(calls: Calls<'_>) -> Result<Vec<Tally>, StoreError> {
    let (routes, mut counts) = (calls.routes().await?, Vec::new());
    for stage in Stage::ALL {
        counts.extend(routes.iter().map(|route| tally_one(calls, route, *stage)));
    }
    Ok(try_join_all(counts).await?.into_iter().filter(|tally| tally.count > 0).collect())
}

async fn tally_one(calls: Calls<'_>, route: &str, stage: Stage) -> Result<Tally, StoreError> {
    let store = calls.engine.operations().map_err(|lack| StoreError::Rejected(lack.into()))?;
    let list = calls.engine.list(route, stage.as_str());
    let (count, mut oldest) = (calls.send("count", || store.count(list)).await?, None);
    if count > 0 && stage != Stage::Waiting {
        oldest = calls.send("find", || store.find(Among::List(list), None, 1)).await?.pop();
    }
    Ok(Tally { route: route.to_owned(), stage, count, oldest })
}

/// Keeps the gauges of unfinished operations up to date.
#[cfg(feature = "metrics")]
#[derive(Default)]
pub(super) struct Gauges {
    not_before: Option<tokio::time::Instant>,
}

#[cfg(feature = "metrics")]
impl Gauges {
    pub(super) async fn update(&mut self, engine: &crate::engine::Engine) {
        let started = tokio::time::Instant::now();
        if self.not_before.is_some_and(|at| started < at) {
            return;
        }
        let calls = engine.calls(crate::store::Priority::Recovery, crate::identity::Caller::NOBODY);
        let Ok(tallies) = tally(calls).await else { return };
        // However many there are, counting them takes a small part of the time.
        let pause = (started.elapsed() * 200).min(std::time::Duration::from_mins(2));
        self.not_before = Some(started + pause);
        let count = |stage| tallies.iter().filter(|it| it.stage == stage).map(|it| it.count).sum();
        let waiting = count(Stage::Waiting);
        let ages = tallies.iter().filter_map(|tally| Some(tally.oldest.as_ref()?.age));
        let unfinished = crate::telemetry::Unfinished {
            count: tallies.iter().map(|tally| tally.count).sum::<u64>() - waiting,
            parked: count(Stage::Parked),
            waiting,
            oldest: ages.max().unwrap_or_default(),
        };
        unfinished.report(&engine.namespace);
    }
}
