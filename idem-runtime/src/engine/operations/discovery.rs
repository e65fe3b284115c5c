//! Finds the operations that are in none of this instance's queues yet: those of other routes, of a
//! route that a saga has taken over, and of earlier releases.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::{amend::amend, write::Change};
use crate::{
    engine::{
        Engine,
        calls::{Calls, refusal},
        legacy,
    },
    identity::Caller,
    record::{
        lists::RouteEntry,
        stage::Stage,
        status::{SAGA_ROUTE, Status},
    },
    refusal::Refusal,
    store::{
        Priority, StoreError,
        operations::{Among, Which},
    },
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_secs(10);
/// How often an app that has never had an operation looks for any.
const IDLE_PAUSE: Duration = Duration::from_mins(10);
const PAGE: usize = 256;

impl Calls<'_> {
    /// Lets every instance find the route's operations, even after the route has gone.
    pub(super) async fn register(self, route: &str) -> Result<(), StoreError> {
        let known = self.engine.scheduler.route(self.engine, route);
        if !known.is_registered.load(Relaxed) {
            let index = self.engine.index().map_err(|lack| StoreError::Rejected(lack.into()))?;
            let (list, entry) =
                (RouteEntry::list(&self.engine.namespace), RouteEntry(route.into()));
            self.send("index", || index.put(list, entry.key(), entry.encode())).await?;
            known.is_registered.store(true, Relaxed);
        }
        Ok(())
    }

    /// Every entry of a list of the index.
    pub(crate) async fn scan_all(self, list: u64) -> Result<Vec<bytes::Bytes>, StoreError> {
        let index = self.engine.index().map_err(|lack| StoreError::Rejected(lack.into()))?;
        let (mut entries, mut next) = (Vec::new(), Some(0));
        while let Some(cursor) = next {
            let page = self.send("index", || index.scan(list, cursor)).await?;
            entries.extend(page.entries);
            next = page.next;
        }
        Ok(entries)
    }

    /// The names of the routes that have had operations, in order.
    pub(crate) async fn routes(self) -> Result<Vec<String>, StoreError> {
        let entries = self.scan_all(RouteEntry::list(&self.engine.namespace)).await?;
        let mut routes: Vec<_> =
            entries.iter().filter_map(|it| Some(RouteEntry::decode(it)?.0)).collect();
        routes.sort();
        routes.dedup();
        Ok(routes)
    }
}

pub(super) async fn keep_discovering(engine: &Weak<Engine>) {
    let is_set_up = engine.upgrade().is_some_and(|engine| !engine.setup.is_empty());
    let mut next = Instant::now() + if is_set_up { FIRST_PAUSE } else { PAUSE };
    let mut next_if_idle = next;
    #[cfg(feature = "metrics")]
    let mut gauges = super::overview::Gauges::default();
    loop {
        sleep_until(next).await;
        let Some(engine) = engine.upgrade() else { return };
        if !engine.scheduler.routes().is_empty() || Instant::now() >= next_if_idle {
            // An app without steps may have no right to the index, and must not fill its log.
            match discover(&engine).await {
                Ok(false) => next_if_idle = Instant::now() + IDLE_PAUSE,
                Ok(true) => {
                    #[cfg(feature = "metrics")]
                    gauges.update(&engine).await;
                }
                Err(error) => tracing::debug!(%error, "could not look for unfinished operations"),
            }
        }
        next = Instant::now() + PAUSE;
    }
}

/// Says whether there was anything to find.
async fn discover(engine: &Arc<Engine>) -> Result<bool, StoreError> {
    let calls = engine.calls(Priority::Recovery, Caller::NOBODY);
    let Some(_in_flight) = engine.jobs.admit_recovery() else { return Ok(false) };
    // The store may have lost the name of a route that this instance has registered.
    let mut own = engine.scheduler.routes();
    own.retain(|route| route.is_registered.load(Relaxed));
    let registered = calls.routes().await?;
    for route in own.iter().filter(|it| !registered.iter().any(|name| **name == *it.name)) {
        route.is_registered.store(false, Relaxed);
        calls.register(&route.name).await?;
    }
    for name in &registered {
        engine.scheduler.route(engine, name).is_registered.store(true, Relaxed);
        if !name.starts_with(SAGA_ROUTE) && engine.setup.sagas.of_route(name).is_some() {
            let _ = hand_over(calls, name).await;
        }
    }
    Ok(legacy::upgrade_all(calls).await? || !registered.is_empty())
}

/// Gives the active operations of a route to the saga that takes it over.
async fn hand_over(calls: Calls<'_>, route: &str) -> Result<(), Refusal> {
    let store = calls.engine.operations()?;
    for stage in [Stage::Forward, Stage::Continuing, Stage::Undoing] {
        let (list, mut after) = (Among::List(calls.engine.list(route, stage.as_str())), None);
        loop {
            let page = calls.send("find", || store.find(list, after, PAGE)).await;
            let page = page.map_err(|error| refusal(route, error))?;
            after = page.last().map(|last| last.position);
            for stored in page.iter().filter(|stored| !stored.is_leased) {
                let _: Result<_, Refusal> = amend(calls, Which::Id(stored.position.id), |state| {
                    let status = Some(&state.status).filter(|_| !state.is_leased());
                    Ok(status.filter(|it| Status::is_saga(it)).map(Change::to))
                })
                .await;
            }
            if page.len() < PAGE {
                break;
            }
        }
    }
    Ok(())
}
