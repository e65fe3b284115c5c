//! The queue that decides who gets a store's connections and transactions when they are scarce.
//!
//! - Waiters are served by [`Priority`]. Recovery, which comes last, gets one place in four.
//! - Within a priority, [callers take turns](class).
//! - Only a new request is ever turned away: after `patience`, or when too many are waiting. Then
//!   the caller with the last turn loses its latest waiter. If the waiters hold too many bytes, the
//!   caller who holds the most loses its largest.
//! - A place that is given back goes straight to the next waiter, so nobody can jump the queue.
//! - An elastic queue is for a store whose connections set no limit, and holds calls back only while that
//!   is overloaded. It adds places for quick answers, and takes one back for each call that has none.
//!   Calls to a dead shard may still take every place, so when none is answered, the waiters go without.

mod class;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use self::class::{Class, Ticket, Waiter};
use super::Priority;
use crate::{
    background::Load,
    identity::{Caller, RecordId},
    telemetry,
};

/// How long a new request may wait, if no pool of the app's sets a limit.
pub(super) const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// How many new requests may wait in one queue, and how large their bodies may be together.
const MAX_NEW_WAITERS: Load = Load { jobs: 4096, bytes: 256 << 20 };
/// While recovery waits, it gets one in so many places.
const RECOVERY_SHARE: u64 = 4;
/// How many places a quick answer may add to an elastic queue.
const GROWTH: usize = 3;
/// How many round trips one call may need. So an answer from a distant store can be quick too.
const MOST_ROUND_TRIPS: u32 = 8;

/// How much a store can do at once. The engine queues everything else, so the store sees no flood,
/// and the time in the queue does not count towards `store_timeout`. Clones share the queue.
#[derive(Clone)]
pub struct Admission {
    pub(crate) calls: Queue,
    pub(crate) transactions: Queue,
    /// Whether the last `Tx` request won its key, on a store whose transactions get a head start.
    last_key_was_new: Option<Arc<AtomicBool>>,
}

impl Admission {
    /// Lets in so many `calls` and so many `transactions` at once, and at least one of each. A new
    /// request waits for `patience` at most.
    ///
    /// Choose `calls` so that the store answers the last of them well within `store_timeout`.
    pub fn new(calls: usize, transactions: usize, patience: Duration) -> Self {
        Self {
            calls: Queue::new("calls", Places::Fixed(calls), patience, MAX_NEW_WAITERS),
            transactions: Queue::new(
                "transactions",
                Places::Fixed(transactions),
                patience,
                MAX_NEW_WAITERS,
            ),
            last_key_was_new: None,
        }
    }

    /// Lets in at least so many `calls` at once, and more while the store answers quickly.
    #[cfg(feature = "redis")]
    pub(crate) fn elastic(calls: usize) -> Self {
        let calls = Queue::new("calls", Places::AtLeast(calls), DEFAULT_PATIENCE, MAX_NEW_WAITERS);
        Self { calls, ..Self::new(1, 1, DEFAULT_PATIENCE) }
    }

    /// Lets a transaction begin before its key has been read. That suits a store on which a
    /// transaction that finds a record costs little, and keeps no other key waiting.
    pub(crate) fn with_head_start(self) -> Self {
        Self { last_key_was_new: Some(Arc::default()), ..self }
    }

    /// Whether a `Tx` request should try its transaction first. Retries come in bursts, which are
    /// kept off the app's pool: after any other outcome than a new key, the next key is read first.
    pub(crate) fn expects_a_new_key(&self) -> bool {
        self.last_key_was_new.as_ref().is_some_and(|it| it.load(Relaxed))
    }

    /// Notes whether a `Tx` request has won its key.
    pub(crate) fn note_key(&self, was_new: bool) {
        if let Some(last) = &self.last_key_was_new {
            last.store(was_new, Relaxed);
        }
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("calls", &self.calls.0.places)
            .field("transactions", &self.transactions.0.places)
            .finish()
    }
}

/// How many places a queue has.
#[derive(Clone, Copy)]
enum Places {
    Fixed(usize),
    #[cfg_attr(not(any(feature = "redis", test)), expect(dead_code))]
    AtLeast(usize),
}

#[derive(Clone)]
pub(crate) struct Queue(Arc<Shared>);

struct Shared {
    /// The `queue` label of the metrics.
    name: &'static str,
    places: usize,
    is_elastic: bool,
    patience: Duration,
    max_new_waiters: Load,
    state: Mutex<State>,
}

struct State {
    free: usize,
    /// How many places an elastic queue has beyond its own, whether they are free or taken.
    added: usize,
    /// The waiters of each priority that has had any.
    classes: BTreeMap<Priority, Class>,
    arrivals: u64,
    grants: u64,
    last_answer: Instant,
    /// The shortest time that an elastic queue's store has taken to answer.
    round_trip: Duration,
    /// The ids that the holders of places have locked.
    held: HashSet<RecordId>,
}

/// The right to make one call, or to hold one transaction, until it is dropped.
pub(crate) struct Place {
    queue: Option<Queue>,
    /// The id that its transaction has locked.
    held: Option<RecordId>,
    /// Otherwise a queue that has added places takes this one back.
    is_passed_on: bool,
}

/// Why a new request got no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TurnedAway {
    #[error(
        "the queue for the store is full, and this caller has the most requests or bytes in it"
    )]
    QueueFull,
    #[error("the request has waited for the store as long as the app's pool would let it")]
    WaitedTooLong,
    #[error("its client left while its first step waited for the store")]
    CallerLeft,
}

impl State {
    fn next_waiter(&mut self) -> Option<oneshot::Sender<Place>> {
        self.grants += 1;
        if self.grants.is_multiple_of(RECOVERY_SHARE)
            && let Some(grant) =
                self.classes.get_mut(&Priority::Recovery).and_then(Class::serve_first)
        {
            return Some(grant);
        }
        self.classes.values_mut().find_map(Class::serve_first)
    }
}

impl Queue {
    fn new(name: &'static str, places: Places, patience: Duration, max_new_waiters: Load) -> Self {
        let (places, is_elastic) = match places {
            Places::Fixed(count) => (count.max(1), false),
            Places::AtLeast(count) => (count.max(1), true),
        };
        let (classes, last_answer) = (BTreeMap::new(), Instant::now());
        let state = State {
            free: places,
            added: 0,
            classes,
            arrivals: 0,
            grants: 0,
            last_answer,
            round_trip: Duration::MAX,
            held: HashSet::new(),
        };
        Self(Arc::new(Shared {
            name,
            places,
            is_elastic,
            patience,
            max_new_waiters,
            state: Mutex::new(state),
        }))
    }

    pub(crate) fn patience(&self) -> Duration {
        self.0.patience
    }

    /// Whether more operations that have begun are waiting than there are places.
    pub(crate) fn is_behind_on_begun_work(&self) -> bool {
        let state = self.0.state.lock();
        state.classes.get(&Priority::Begun).is_some_and(|it| it.len() > self.0.places)
    }

    /// Whether all places are taken and one of them holds `id`, so that a duplicate can be refused
    /// without waiting.
    pub(crate) fn is_full_and_holds(&self, id: RecordId) -> bool {
        let state = self.0.state.lock();
        state.free == 0 && state.held.contains(&id)
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.0.is_elastic
    }

    /// Notes that the store has just answered a call. One that has queued gives its place, which may be
    /// [`Place::UNLIMITED`], and the time that it has taken since.
    pub(crate) fn note_answer(&self, queued: Option<(Place, Duration)>, store_timeout: Duration) {
        // An answer to a call without a place may be from another shard than those who have the places.
        if !self.0.is_elastic || queued.as_ref().is_some_and(|(place, _)| place.queue.is_some()) {
            self.0.state.lock().last_answer = Instant::now();
        }
        if let Some((mut place, time)) = queued.filter(|_| self.0.is_elastic) {
            place.is_passed_on = self.grow_if_quick(time, store_timeout);
        }
    }

    /// Says whether `time` is quick.
    fn grow_if_quick(&self, time: Duration, store_timeout: Duration) -> bool {
        let mut state = self.0.state.lock();
        state.round_trip = state.round_trip.min(time);
        if time > (state.round_trip * MOST_ROUND_TRIPS).clamp(store_timeout / 20, store_timeout / 4)
        {
            return false;
        }
        // So it grows to the most calls that were under way at once, with its own size to spare.
        let more = self.0.places.saturating_sub(state.free + 1).min(GROWTH);
        state.added += more;
        drop(state);
        for _ in 0..more {
            drop(Place { queue: Some(self.clone()), held: None, is_passed_on: true });
        }
        true
    }

    pub(crate) fn last_answer(&self) -> Instant {
        self.0.state.lock().last_answer
    }

    /// Waits for a place, with `bytes` in memory. Dropping the future leaves the queue.
    pub(crate) async fn enter(
        &self,
        priority: Priority,
        caller: Caller,
        bytes: usize,
    ) -> Result<Place, TurnedAway> {
        let (ticket, granted) = {
            let mut state = self.0.state.lock();
            if state.free > 0 {
                state.free -= 1;
                return Ok(Place::of(self.clone()));
            }
            state.arrivals += 1;
            let (ticket, (grant, granted)) =
                (Ticket { caller, arrival: state.arrivals }, oneshot::channel());
            let class = state.classes.entry(priority).or_default();
            class.join(ticket, Waiter { bytes, grant });
            while priority == Priority::New
                && let Some(excess) = class.one_too_many(self.0.max_new_waiters)
            {
                class.leave(excess);
            }
            (ticket, granted)
        };
        let _waiting = Waiting {
            queue: self,
            priority,
            ticket,
            _gauge: telemetry::Queued::start(self.0.name),
        };
        let granted = match priority {
            Priority::New => {
                timeout(self.0.patience, granted).await.map_err(|_| TurnedAway::WaitedTooLong)?
            }
            _ => granted.await,
        };
        granted.map_err(|_| TurnedAway::QueueFull)
    }
}

struct Waiting<'a> {
    queue: &'a Queue,
    priority: Priority,
    ticket: Ticket,
    _gauge: telemetry::Queued,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(class) = self.queue.0.state.lock().classes.get_mut(&self.priority) {
            class.leave(self.ticket);
        }
    }
}

impl Place {
    /// For a call that needs none.
    pub(crate) const UNLIMITED: Self = Self { queue: None, held: None, is_passed_on: false };

    fn of(queue: Queue) -> Self {
        Self { queue: Some(queue), held: None, is_passed_on: false }
    }

    /// Notes that the transaction in this place has locked `id`.
    pub(crate) fn holding(mut self, id: RecordId) -> Self {
        if let Some(queue) = &self.queue {
            queue.0.state.lock().held.insert(id);
            self.held = Some(id);
        }
        self
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        while let Some(queue) = self.queue.take() {
            let mut state = queue.0.state.lock();
            if let Some(id) = self.held.take() {
                state.held.remove(&id);
            }
            if !self.is_passed_on && state.added > 0 {
                state.added -= 1;
                return;
            }
            let Some(grant) = state.next_waiter() else {
                state.free += 1;
                return;
            };
            drop(state);
            // The waiter may have left at this very moment, and the place then goes to the next.
            if let Err(mut unwanted) = grant.send(Self::of(queue)) {
                self.queue = unwanted.queue.take();
            }
        }
    }
}

#[cfg(test)]
mod tests;
