//! Finds what is due. Every instance does this for every route that has had operations.
//!
//! Each route has a loop and turns of its own, so that none holds up another. A look at a route's
//! lists costs in proportion to what is due in them.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep_until},
};

use super::recovery;
use crate::{
    background::Singleton,
    engine::Engine,
    identity::Caller,
    record::{
        listing::{FirstListing, Listing},
        status::Stage,
    },
    store::{Position, Priority, StoreError, Window},
};

/// How many entries of one route an instance attends to at once.
const TURNS: usize = 16;
/// How many of those may be for operations that have been tried before. Up to this many they go
/// first, so neither they nor first tries can starve the other kind.
const TURNS_FOR_REPEATS: usize = 12;
/// How many due entries of one list are read in one look, and in one call.
const MAX_DUE: usize = 4096;
const PAGE: usize = 512;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// How often an instance looks for what other instances have left of one of its sagas.
const SAGA_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How often an app that has never had an operation looks for any.
const IDLE_PAUSE: Duration = Duration::from_mins(10);
/// How often an entry that does not open is logged, for each route.
const UNREADABLE_REMINDER: Duration = Duration::from_hours(1);

pub(crate) struct Watch {
    task: Singleton,
    routes: Mutex<HashMap<Arc<str>, Arc<RouteWatch>>>,
    new_route: Arc<Notify>,
}

pub(super) struct RouteWatch {
    name: Arc<str>,
    is_registered: AtomicBool,
    has_warned: AtomicBool,
    unreadable_reported_at: Mutex<Option<Instant>>,
    /// When entries that this instance has put fall due, if that may be before the next look.
    wakes: Mutex<BTreeSet<Instant>>,
    woken: Notify,
    turns: Arc<Semaphore>,
    turns_for_repeats: Arc<Semaphore>,
    turn_freed: Notify,
    /// The keys of the entries that are being attended to.
    attended: Mutex<HashSet<u64>>,
}

/// The entries that wait for a turn. Each line starts with the one that has been due the longest.
#[derive(Default)]
struct Due {
    repeats: VecDeque<Listing>,
    first_tries: VecDeque<Listing>,
}

impl Due {
    fn new(mut entries: Vec<(Position, Listing)>) -> Self {
        entries.sort_by_key(|(position, _)| *position);
        let (repeats, first_tries) = entries.into_iter().map(|(_, it)| it).partition(is_repeat);
        Self { repeats, first_tries }
    }

    fn is_empty(&self) -> bool {
        self.repeats.is_empty() && self.first_tries.is_empty()
    }
}

impl Default for Watch {
    fn default() -> Self {
        Self {
            task: Singleton::new("watcher"),
            routes: Mutex::default(),
            new_route: Arc::default(),
        }
    }
}

impl Watch {
    /// Starts to watch a route, unless it is watched.
    pub(super) fn route(&self, name: &str) -> Arc<RouteWatch> {
        let mut routes = self.routes.lock();
        if let Some(route) = routes.get(name) {
            return Arc::clone(route);
        }
        let route = Arc::new(RouteWatch {
            name: name.into(),
            is_registered: false.into(),
            has_warned: false.into(),
            unreadable_reported_at: Mutex::default(),
            wakes: Mutex::default(),
            woken: Notify::new(),
            turns: Arc::new(Semaphore::new(TURNS)),
            turns_for_repeats: Arc::new(Semaphore::new(TURNS_FOR_REPEATS)),
            turn_freed: Notify::new(),
            attended: Mutex::default(),
        });
        routes.insert(Arc::clone(&route.name), Arc::clone(&route));
        self.new_route.notify_one();
        route
    }
}

impl Engine {
    /// Starts to look for what is due, unless that has started. It ends when the engine is dropped.
    pub(crate) fn watch(self: &Arc<Self>) {
        if self.store.index().is_some() {
            self.watch
                .task
                .ensure(|| keep_watching(Arc::downgrade(self), Arc::clone(&self.watch.new_route)));
        }
    }
}

async fn keep_watching(engine: Weak<Engine>, new_route: Arc<Notify>) {
    let (mut watched, mut loops) = (HashSet::new(), FuturesUnordered::new());
    let run_routes = async {
        loop {
            let Some(strong) = engine.upgrade() else { return };
            for name in strong.setup.sagas.routes() {
                strong.watch.route(&name);
            }
            let routes: Vec<_> = strong.watch.routes.lock().values().cloned().collect();
            let mut routes: Vec<_> =
                routes.into_iter().filter(|it| watched.insert(Arc::clone(&it.name))).collect();
            routes.sort_by(|one, other| one.name.cmp(&other.name));
            loops
                .extend(routes.into_iter().map(|route| route.keep_attending(Weak::clone(&engine))));
            drop(strong);
            tokio::select! {
                biased;
                () = new_route.notified() => {}
                Some(()) = loops.next() => return,
            }
        }
    };
    tokio::select! {
        biased;
        () = run_routes => {}
        () = keep_discovering(&engine) => {}
    }
}

/// Finds the routes of other instances and earlier deploys, and the operations of format 1.
async fn keep_discovering(engine: &Weak<Engine>) {
    let is_set_up = engine.upgrade().is_some_and(|engine| !engine.setup.is_empty());
    let mut next = Instant::now() + if is_set_up { SHORTEST_PAUSE } else { LONGEST_PAUSE };
    let mut next_if_idle = next;
    loop {
        sleep_until(next).await;
        let Some(engine) = engine.upgrade() else { return };
        if !engine.watch.routes.lock().is_empty() || Instant::now() >= next_if_idle {
            // An app without steps may have no right to the index, and must not fill its log.
            match discover(&engine).await {
                Ok(true) => {}
                Ok(false) => next_if_idle = Instant::now() + IDLE_PAUSE,
                Err(error) => tracing::debug!(%error, "could not look for unfinished operations"),
            }
        }
        next = Instant::now() + LONGEST_PAUSE;
    }
}

/// Says whether there was anything to find.
async fn discover(engine: &Arc<Engine>) -> Result<bool, StoreError> {
    let (calls, Some(index)) =
        (engine.calls(Priority::Recovery, Caller::NOBODY), engine.store.index())
    else {
        return Ok(false);
    };
    let registered = calls.routes(index).await?;
    for name in &registered {
        engine.watch.route(name);
    }
    let known: Vec<_> = engine.watch.routes.lock().values().cloned().collect();
    // The store may have lost the entry of a route that this instance has registered.
    for route in known
        .iter()
        .filter(|it| it.is_registered() && !registered.iter().any(|name| **name == *it.name))
    {
        route.note_registered(false);
        let _ = calls.register(&route.name).await;
    }
    let old = calls.scan_all(index, FirstListing::list(&engine.namespace)).await?;
    let old: Vec<_> = old.into_iter().filter_map(FirstListing::decode).collect();
    let is_in_use = !old.is_empty() || !registered.is_empty();
    let adopt = |listing| async move {
        if let Some(_in_flight) = engine.jobs.admit_recovery() {
            let _ = recovery::adopt(engine, listing).await;
        }
    };
    stream::iter(old).for_each_concurrent(TURNS, adopt).await;
    #[cfg(feature = "metrics")]
    if is_in_use {
        super::overview::report(engine, index, &registered).await?;
    }
    Ok(is_in_use)
}

impl RouteWatch {
    pub(super) fn is_registered(&self) -> bool {
        self.is_registered.load(Relaxed)
    }

    pub(super) fn note_registered(&self, is_registered: bool) {
        self.is_registered.store(is_registered, Relaxed);
    }

    pub(super) fn warn_of_no_saga(&self) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                route = &*self.name,
                "an operation waits for a saga that this instance lacks: register it, or name the \
                 route in `Saga::TAKES_OVER`"
            );
        }
    }

    fn report_unreadable(&self) {
        let mut reported_at = self.unreadable_reported_at.lock();
        if reported_at.is_none_or(|at| at.elapsed() >= UNREADABLE_REMINDER) {
            *reported_at = Some(Instant::now());
            tracing::error!(
                route = &*self.name,
                "an unfinished operation cannot be read here, so it cannot be finished, undone or \
                 parked: if it was sealed with an earlier key, add that with `Keyring::also_open`"
            );
        }
    }

    /// Asks for a look at the route's lists after `delay`.
    pub(super) fn wake_in(&self, delay: Duration) {
        if delay < LONGEST_PAUSE {
            // A look that comes a moment later serves this entry too.
            let (at, mut wakes) = (Instant::now() + delay, self.wakes.lock());
            let slack = if delay.is_zero() { Duration::ZERO } else { SHORTEST_PAUSE };
            if wakes.range(at..=at + slack).next().is_none() {
                wakes.insert(at + slack);
                self.woken.notify_one();
            }
        }
    }

    async fn keep_attending(self: Arc<Self>, engine: Weak<Engine>) {
        let (mut due, mut not_before) = (Due::default(), Instant::now());
        let mut next_look = not_before + SHORTEST_PAUSE;
        loop {
            let look_at = self
                .wakes
                .lock()
                .first()
                .map_or(next_look, |wake| next_look.min(*wake))
                .max(not_before);
            let looks = tokio::select! {
                biased;
                () = sleep_until(look_at) => true,
                () = self.woken.notified() => false,
                () = self.turn_freed.notified(), if !due.is_empty() => false,
            };
            let Some(engine) = engine.upgrade() else { return };
            if looks {
                let started = Instant::now();
                self.wakes.lock().retain(|wake| *wake > started);
                let is_cut_short;
                (due, is_cut_short) = self.look(&engine).await;
                // However much is due, looking takes a fifth of the time at most.
                not_before = Instant::now() + started.elapsed() * 4;
                let is_busy = is_cut_short || engine.setup.abilities(&self.name).has_saga;
                next_look = Instant::now() + if is_busy { SAGA_PAUSE } else { LONGEST_PAUSE };
            }
            for line in [&mut due.repeats, &mut due.first_tries] {
                while line.front().is_some_and(|listing| self.start(&engine, listing)) {
                    line.pop_front();
                }
            }
        }
    }

    /// The entries that are due, and whether there are more.
    async fn look(&self, engine: &Engine) -> (Due, bool) {
        let (calls, mut due, mut is_cut_short) =
            (engine.calls(Priority::Recovery, Caller::NOBODY), Vec::new(), false);
        let Some(index) = engine.store.index() else { return Default::default() };
        for stage in Stage::ALL {
            let list = Listing::list(&engine.namespace, &self.name, *stage);
            let mut window = Window { after: None, only_due: true, limit: PAGE };
            for read in (PAGE..=MAX_DUE).step_by(PAGE) {
                let page = match calls.send("index", || index.by_time(list, window)).await {
                    Ok(page) => page,
                    Err(error) => {
                        tracing::warn!(route = &*self.name, %error, "could not look for operations that are due");
                        // The other lists may be on shards that are up.
                        break;
                    }
                };
                window.after = page.last().filter(|_| page.len() == PAGE).map(|last| last.position);
                // An entry that does not open is left to an instance that has its key.
                for scheduled in page {
                    match Listing::open(&engine.codec, scheduled.entry) {
                        Some(listing) => due.push((scheduled.position, listing)),
                        None => self.report_unreadable(),
                    }
                }
                if window.after.is_none() {
                    break;
                }
                is_cut_short |= read == MAX_DUE;
            }
        }
        (Due::new(due), is_cut_short)
    }

    /// Attends to an entry in the background. Says false if it must wait for a turn.
    fn start(self: &Arc<Self>, engine: &Arc<Engine>, listing: &Listing) -> bool {
        let (key, take) =
            (listing.status.entry, |turns: &Arc<Semaphore>| Arc::clone(turns).try_acquire_owned());
        let Some(in_flight) = engine.jobs.admit_recovery() else { return true };
        if self.attended.lock().contains(&key) {
            return true;
        }
        let Ok(repeat) = is_repeat(listing).then(|| take(&self.turns_for_repeats)).transpose()
        else {
            return false;
        };
        let Ok(turn) = take(&self.turns) else { return false };
        self.attended.lock().insert(key);
        let attending = Attending { route: Arc::clone(self), key, turns: Some((turn, repeat)) };
        let (own, listing) = (Arc::clone(engine), listing.clone());
        engine.jobs.recoveries.admit().spawn(async move {
            let _held = (attending, in_flight);
            let _ = recovery::attend(&own, listing).await;
        });
        true
    }
}

fn is_repeat(listing: &Listing) -> bool {
    listing.status.tries > 0
}

/// Gives a turn back, also if the function panics.
struct Attending<T> {
    route: Arc<RouteWatch>,
    key: u64,
    turns: Option<T>,
}

impl<T> Drop for Attending<T> {
    fn drop(&mut self) {
        self.turns = None;
        self.route.attended.lock().remove(&self.key);
        self.route.turn_freed.notify_one();
    }
}
