//! Claims what is due, as fast as there are turns for it.
//!
//! - Each route has a queue in the store for each [`Line`], and this instance has a loop and turns of
//!   its own for each. So a backlog in one holds up no other, and stays in the store.
//! - An instance claims only from the queues whose work it has the code for.
//! - If a queue's first operation stays due for a minute, and no instance says that it has no turn
//!   free, then none is up. Any other instance then does what it can: it ends what has passed its
//!   deadline, and calls its own hooks.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until, timeout},
};

use super::{discovery::keep_discovering, due::run_due, schedule::Line};
use crate::{
    background::Singleton,
    engine::Engine,
    identity::{Caller, Digest, RecordId},
    record::{lists::hash, status::SAGA_ROUTE},
    store::{Condition, Priority, Put, Source, StoreError},
};

/// How many operations one call claims at most stays between these. It shrinks when a claim fails and grows
/// when one succeeds, so a store that is too loaded to answer a large claim in time still gets its work done.
const CLAIM_LIMITS: (usize, usize) = (4, 64);
/// How long a claim keeps other instances off an operation, unless that is written first.
const CLAIM_TIME: Duration = Duration::from_secs(10);
/// How often an instance looks for what others have left in a queue of one of its sagas.
const SAGA_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a queue may stand still before an instance that lacks its saga or route steps in.
const GRACE: Duration = Duration::from_mins(1);
/// The same for an instance that lacks the queue's hook. All it can do is to give up old calls.
const HOOKLESS_GRACE: Duration = Duration::from_hours(1);
/// How often an operation that does not open is logged, for each route.
const UNREADABLE_REMINDER: Duration = Duration::from_hours(1);

pub(crate) struct Scheduler {
    task: Singleton,
    routes: Mutex<HashMap<Arc<str>, Arc<Route>>>,
    new_route: Arc<Notify>,
}

/// What this instance knows of a route that has had operations.
pub(crate) struct Route {
    pub(super) name: Arc<str>,
    /// The store's index has its name.
    pub(super) is_registered: AtomicBool,
    /// A handler of this instance has taken `Steps` on it.
    is_served: AtomicBool,
    has_warned: AtomicBool,
    unreadable_reported_at: Mutex<Option<Instant>>,
    /// Since then, this instance has been up and the store has answered its looks.
    watched_since: Mutex<Instant>,
    queues: [Queue; Line::ALL.len()],
}

struct Queue {
    turns: Arc<Semaphore>,
    /// When an operation that this instance has written falls due, if that is before the next look.
    expected_at: Mutex<Option<Instant>>,
    expects_sooner: Notify,
    /// When this instance last said that it has no turn free.
    said_busy_at: Mutex<Option<Instant>>,
}

/// What one look at a queue passes on to the next.
struct Looks {
    /// The time of the queue's first operation, and when that was first seen to be due.
    first_due: Option<(i64, Instant)>,
    claim_limit: usize,
}

/// What this instance does for a queue.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It looks this often.
    Claims(Duration),
    /// It claims once the queue has stood still for this long.
    StepsIn(Duration),
    /// This follows from the setup and the route's name, so it never changes.
    Ignores,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            task: Singleton::new("watcher"),
            routes: Mutex::default(),
            new_route: Arc::default(),
        }
    }
}

impl Scheduler {
    /// Starts to look after a route, unless that has started.
    pub(crate) fn route(&self, engine: &Engine, name: &str) -> Arc<Route> {
        let mut routes = self.routes.lock();
        if let Some(route) = routes.get(name) {
            return Arc::clone(route);
        }
        let route = Arc::new(Route {
            name: name.into(),
            is_registered: false.into(),
            is_served: false.into(),
            has_warned: false.into(),
            unreadable_reported_at: Mutex::default(),
            watched_since: Mutex::new(Instant::now()),
            queues: Line::ALL.map(|_| Queue {
                turns: Arc::new(Semaphore::new(engine.setup.max_background_tries)),
                expected_at: Mutex::default(),
                expects_sooner: Notify::new(),
                said_busy_at: Mutex::default(),
            }),
        });
        routes.insert(Arc::clone(&route.name), Arc::clone(&route));
        self.new_route.notify_one();
        route
    }

    /// The known routes, by name.
    pub(super) fn routes(&self) -> Vec<Arc<Route>> {
        let mut routes: Vec<_> = self.routes.lock().values().cloned().collect();
        routes.sort_by(|one, other| one.name.cmp(&other.name));
        routes
    }
}

impl Engine {
    /// Starts to look for what is due, unless that has started. It ends when the engine is dropped.
    pub(crate) fn watch(self: &Arc<Self>) {
        if self.store.operations().is_some() && self.store.index().is_some() {
            let Scheduler { task, new_route, .. } = &*self.scheduler;
            task.ensure(|| keep_watching(Arc::downgrade(self), Arc::clone(new_route)));
        }
    }

    /// Notes that this instance has the handler of a route without a saga, so its hooks are the ones.
    pub(crate) fn note_served(&self, route: &str) {
        self.scheduler.route(self, route).is_served.store(true, Relaxed);
    }

    pub(super) fn queue(&self, route: &str, line: Line) -> u64 {
        hash(&["queue", &self.namespace, route, line.as_str()])
    }
}

async fn keep_watching(engine: Weak<Engine>, new_route: Arc<Notify>) {
    let (mut watched, mut loops) = (Vec::new(), FuturesUnordered::new());
    let run_queues = async {
        while let Some(strong) = engine.upgrade() {
            for name in strong.setup.sagas.routes() {
                strong.scheduler.route(&strong, &name);
            }
            for route in strong.scheduler.routes() {
                if !watched.contains(&route.name) {
                    watched.push(Arc::clone(&route.name));
                    let run = |line| Arc::clone(&route).keep_claiming(line, Weak::clone(&engine));
                    let is_looked_at = |line: &Line| route.role(&strong, *line) != Role::Ignores;
                    loops.extend(Line::ALL.into_iter().filter(is_looked_at).map(run));
                }
            }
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
        () = run_queues => {}
        () = keep_discovering(&engine) => {}
    }
}

impl Route {
    /// Asks for a look at a queue `after` so long.
    pub(super) fn expect_work(&self, line: Line, after: Duration) {
        if after < LONGEST_PAUSE {
            let (queue, at) = (&self.queues[line as usize], Instant::now() + after);
            let mut expected_at = queue.expected_at.lock();
            if expected_at.is_none_or(|expected_at| at < expected_at) {
                *expected_at = Some(at);
                queue.expects_sooner.notify_one();
            }
        }
    }

    pub(super) fn try_turn(&self, line: Line) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.queues[line as usize].turns).try_acquire_owned().ok()
    }

    pub(crate) fn warn_of_no_saga(&self) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                route = &*self.name,
                "an operation waits for a saga that this instance lacks: register it, or name the \
                 route in `Saga::TAKES_OVER`"
            );
        }
    }

    pub(super) fn report_unreadable(&self) {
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

    /// For so long, an operation that is overdue can only have been waiting for a turn.
    pub(super) fn watched_for(&self) -> Duration {
        self.watched_since.lock().elapsed()
    }

    fn role(&self, engine: &Engine, line: Line) -> Role {
        let (setup, is_saga) = (&engine.setup, self.name.starts_with(SAGA_ROUTE));
        let has_saga = setup.sagas.of_route(&self.name).is_some();
        let pause = if has_saga { SAGA_PAUSE } else { LONGEST_PAUSE };
        match line {
            Line::OnParked if setup.on_parked.is_none() => Role::StepsIn(HOOKLESS_GRACE),
            Line::OnEnded if setup.on_ended.is_none() => Role::StepsIn(HOOKLESS_GRACE),
            Line::Asked | Line::Undo | Line::Then if !is_saga => Role::Ignores,
            // Without a saga, this queue needs none of the app's code.
            Line::Routine if !is_saga => Role::Claims(pause),
            _ if has_saga || self.is_served.load(Relaxed) => Role::Claims(pause),
            _ => Role::StepsIn(GRACE),
        }
    }

    async fn keep_claiming(self: Arc<Self>, line: Line, engine: Weak<Engine>) {
        let queue = &self.queues[line as usize];
        let mut look_at = Instant::now() + SHORTEST_PAUSE;
        let mut looks = Looks { first_due: None, claim_limit: CLAIM_LIMITS.1 };
        loop {
            queue.sleep_until(look_at).await;
            let Some(turn) = self.next_turn(line, &engine).await else { return };
            let Some(engine) = engine.upgrade() else { return };
            let pause = self.look(&engine, line, turn, &mut looks).await.unwrap_or_else(|error| {
                tracing::warn!(route = &*self.name, %error, "could not look for operations that are due");
                if !matches!(error, StoreError::Busy(_)) {
                    *self.watched_since.lock() = Instant::now();
                }
                SAGA_PAUSE
            });
            look_at = Instant::now() + pause;
        }
    }

    /// Queues for a turn, so that work which skips the store cannot starve what is there. Meanwhile it
    /// tells other instances that the queue is only slow.
    async fn next_turn(&self, line: Line, engine: &Weak<Engine>) -> Option<OwnedSemaphorePermit> {
        if let Some(turn) = self.try_turn(line) {
            return Some(turn);
        }
        let queue = &self.queues[line as usize];
        let mut turn = pin!(Arc::clone(&queue.turns).acquire_owned());
        loop {
            if queue.said_busy_at.lock().is_none_or(|at| at.elapsed() >= GRACE / 3) {
                *queue.said_busy_at.lock() = Some(Instant::now());
                let (engine, empty) = (engine.upgrade()?, Arc::default());
                let put = Put::new(busy_mark(engine.queue(&self.name, line)), &empty, GRACE);
                let calls = engine.calls(Priority::Begun, Caller::NOBODY);
                let _ = calls.write(put.condition(Condition::AbsentOrPrefix(&[]))).await;
            }
            if let Ok(turn) = timeout(GRACE / 3, &mut turn).await {
                return turn.ok();
            }
        }
    }

    /// Starts what is due in a queue, and says how long to wait until the next look.
    async fn look(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        line: Line,
        turn: OwnedSemaphorePermit,
        Looks { first_due, claim_limit }: &mut Looks,
    ) -> Result<Duration, StoreError> {
        let (role, queue) = (self.role(engine, line), engine.queue(&self.name, line));
        let (pause, store) = match (role, engine.store.operations()) {
            (Role::Claims(pause), Some(store)) => (pause, store),
            (Role::StepsIn(grace), Some(store)) => (grace / 6, store),
            _ => return Ok(LONGEST_PAUSE),
        };
        let calls = engine.calls(line.priority(), Caller::NOBODY);
        let Some(due) = calls.send("next due", || store.next_due(queue)).await? else {
            return Ok(pause);
        };
        if !due.after.is_zero() {
            return Ok(due.after.min(pause));
        }
        let (_, since) = *first_due
            .insert(first_due.filter(|it| it.0 == due.at).unwrap_or((due.at, Instant::now())));
        if let Role::StepsIn(grace) = role
            && (since.elapsed() < grace
                || calls.read(busy_mark(queue), Source::Primary).await?.is_some())
        {
            return Ok(pause);
        }
        // What this instance can do nothing about falls due again, so it stops before that does.
        let stop_at = Instant::now() + CLAIM_TIME / 2;
        // A claim that is given up may have landed, and would then only put its operations off.
        let (calls, mut turn) = (calls.allowing(CLAIM_TIME / 2), turn);
        loop {
            let Some(in_flight) = engine.jobs.admit_recovery() else { return Ok(LONGEST_PAUSE) };
            let more = std::iter::from_fn(|| self.try_turn(line)).take(*claim_limit - 1);
            let free: Vec<_> = std::iter::once(turn).chain(more).collect();
            let limit = free.len();
            let ids = calls.send("claim", || store.claim(queue, limit, CLAIM_TIME)).await;
            let next_limit = if ids.is_ok() { *claim_limit * 2 } else { *claim_limit / 4 };
            *claim_limit = next_limit.clamp(CLAIM_LIMITS.0, CLAIM_LIMITS.1);
            let ids = ids?;
            // A short claim may have left some behind, and to step in again would take a whole grace.
            let has_more = ids.len() >= if matches!(role, Role::StepsIn(_)) { 1 } else { limit };
            for (id, turn) in ids.into_iter().zip(free) {
                let (own, route) = (Arc::clone(engine), Arc::clone(self));
                let job = async move { _ = Box::pin(run_due(&own, &route, line, id)).await };
                engine.jobs.spawn_recovery((turn, in_flight.clone()), job);
            }
            if !has_more || Instant::now() >= stop_at {
                return Ok(SHORTEST_PAUSE);
            }
            drop(in_flight);
            let Some(next) = self.next_turn(line, &Arc::downgrade(engine)).await else {
                return Ok(pause);
            };
            turn = next;
        }
    }
}

/// Where an instance leaves an empty record while it has no turn free for `queue`.
fn busy_mark(queue: u64) -> RecordId {
    let mut digest = Digest::new();
    digest.part("busy").part(queue.to_be_bytes());
    RecordId::from_bytes(digest.finish())
}

impl Queue {
    /// Returns sooner if work is expected sooner.
    async fn sleep_until(&self, latest: Instant) {
        loop {
            let at = self.expected_at.lock().map_or(latest, |expected_at| expected_at.min(latest));
            if at <= Instant::now() {
                self.expected_at.lock().take_if(|expected_at| *expected_at <= Instant::now());
                return;
            }
            tokio::select! {
                biased;
                () = sleep_until(at) => {}
                () = self.expects_sooner.notified() => {}
            }
        }
    }
}
