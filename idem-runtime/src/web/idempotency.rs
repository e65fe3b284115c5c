use std::{fmt, sync::Arc, time::Duration};

use tokio::task::LocalKey;

use super::options::settings::Settings;
use crate::{
    engine::{Engine, policy, steps::saga::Saga},
    store::{Store, StoreError, memory::MemoryStore},
};

/// A store and its settings, and the tower layer that hands them to annotated handlers.
///
/// It is cheap to clone, and leaves other routes alone. A setting applies to the value that it
/// returns and to later clones of it, so configure it before you add it to a router.
///
/// ```
/// # use axum::{Router, routing::post};
/// use idem_runtime::{Idempotency, MemoryStore};
/// # async fn create_order() {}
///
/// let idempotency = Idempotency::new(MemoryStore::new()).namespace("shop");
/// let router: Router = Router::new().route("/orders", post(create_order)).layer(idempotency);
/// ```
#[derive(Clone)]
pub struct Idempotency {
    pub(crate) engine: Arc<Engine>,
    /// `None` for the defaults, which spares each request a reference count.
    pub(super) settings: Option<Arc<Settings>>,
}

impl Idempotency {
    /// Keeps records in `store`.
    pub fn new(store: impl Store) -> Self {
        let idempotency = Self::of_engine(Arc::new(Engine::new(store)));
        idempotency.engine.follow_up_erasures();
        idempotency
    }

    pub(crate) fn of_engine(engine: Arc<Engine>) -> Self {
        Self { engine, settings: None }
    }

    /// Keeps apps that share a store apart. It is empty by default.
    ///
    /// It is part of every record's id, so after a change the earlier records are not found.
    #[must_use]
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        self.with(|engine| engine.namespace = namespace.into())
    }

    /// The most that is stored of one response, in its body and headers together: 3 MiB by default.
    /// A larger one is delivered whole, once, and a retry gets 410.
    #[must_use]
    pub fn max_response_bytes(self, bytes: usize) -> Self {
        self.with(|engine| engine.max_response_bytes = bytes)
    }

    /// How long one store call may take, resends included: two seconds by default. A claim of background
    /// work is given at least five.
    ///
    /// # Panics
    ///
    /// If `timeout` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        let timeout = policy::checked("store_timeout", timeout);
        self.with(|engine| engine.store_timeout = timeout)
    }

    /// How long a handler may go on after its client has left, and how long a response that could
    /// not be stored is tried again: five minutes by default. Past that, the handler counts as a
    /// crash. So does the response, unless the store takes a note that it ran, which gives 410.
    #[must_use]
    pub fn detached_timeout(self, timeout: Duration) -> Self {
        self.with(|engine| engine.detached_timeout = timeout.min(policy::LONGEST))
    }

    /// How many handlers may run without a client before new work is refused: 1,024 by default.
    ///
    /// A concurrency limit stops counting a request when its client leaves, although its handler
    /// goes on. While this many do, a caller who has an even share of them or more gets
    /// [`Refusal::Overloaded`](crate::Refusal::Overloaded) for new work. Other callers are served,
    /// replays go on, and no handler that has started is dropped, so the count can pass the cap.
    ///
    /// # Panics
    ///
    /// If `handlers` is zero.
    #[must_use]
    #[track_caller]
    pub fn max_detached_handlers(self, handlers: usize) -> Self {
        assert!(handlers > 0, "`max_detached_handlers` must be at least one");
        self.with(|engine| engine.jobs.max_detached_handlers = handlers)
    }

    /// Lets a handler keep a task-local that is set outside this layer, after its client has left.
    /// Call it once for each.
    ///
    /// All that is inside the layer then moves to a task of its own, out of the scopes that outer
    /// middleware has set. There it sees a clone of the value that `key` had.
    ///
    /// ```
    /// tokio::task_local!(static TENANT: String);
    ///
    /// let idempotency = idem_runtime::Idempotency::default().keep_task_local(&TENANT);
    /// ```
    #[must_use]
    pub fn keep_task_local<T: Clone + Send + 'static>(self, key: &'static LocalKey<T>) -> Self {
        self.with(|engine| engine.task_locals.keep(key))
    }

    /// Registers a [`Saga`], with the state that its methods get. This instance then takes that
    /// saga's operations to their ends, whichever instance has started them.
    ///
    /// Unlike a setting, it also reaches the earlier clones of this value. If one of them has the
    /// same saga already, those keep the state that they had. Any instance may go on with any operation
    /// of its namespace, so states that are not interchangeable, such as two tenants' accounts, need a
    /// namespace each.
    ///
    /// # Panics
    ///
    /// If another type has the same `NAME` or takes over the same route, or if an entry of
    /// `TAKES_OVER` is no route.
    #[must_use]
    #[track_caller]
    pub fn saga<S: Saga>(self, state: S::State) -> Self {
        let sagas = self.engine.setup.sagas.with::<S>(state);
        self.with(|engine| engine.setup.sagas = sagas)
    }

    /// How long an undo waits after a call that may have had an effect and has no value: two minutes
    /// by default.
    ///
    /// A charge that is on its way can land in that time, and show in the provider's search. Make
    /// it longer than both can take together.
    #[must_use]
    pub fn settle_time(self, time: Duration) -> Self {
        self.with(|engine| engine.setup.settle_time = time.min(policy::LONGEST))
    }

    /// How many tries without a client this instance makes at once, for each saga and each kind of work:
    /// 256 by default. Further operations wait in the store.
    ///
    /// The kinds are `run`, `then`, `undo`, the tries that an operator or a wake has asked for, and each
    /// of the two hooks. None waits for another.
    ///
    /// # Panics
    ///
    /// If `tries` is zero.
    #[must_use]
    #[track_caller]
    pub fn max_background_tries(self, tries: usize) -> Self {
        assert!(tries > 0, "`max_background_tries` must be at least one");
        self.with(|engine| engine.setup.max_background_tries = tries.min(1 << 24))
    }

    /// Encrypts what is stored from now on: responses, fingerprints, steps and labels.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn encryption(self, keyring: crate::record::seal::Keyring) -> Self {
        self.with(|engine| engine.codec.keyring = Some(keyring))
    }

    /// Keys the fingerprints that are stored from now on with `secret`: 32 random bytes.
    ///
    /// A stored fingerprint is salted with the client's key. If that key can be guessed, whoever
    /// reads the store can test guesses at a password in the request. This secret prevents that, as
    /// encryption does. Neither covers a derived key, whose record's id is made from the request.
    /// Records from before the secret still match.
    ///
    /// An instance that lacks the secret answers 422 to a retry. So while instances overlap, first
    /// deploy it with [`also_match_fingerprint_secret`](Self::also_match_fingerprint_secret).
    #[must_use]
    pub fn fingerprint_secret(self, secret: [u8; 32]) -> Self {
        self.with(|engine| engine.secrets.current = Some(secret))
    }

    /// Recognises fingerprints that were keyed with `secret` too, without writing any. It is for a
    /// [secret](Self::fingerprint_secret) that is being rolled in or out.
    #[must_use]
    pub fn also_match_fingerprint_secret(self, secret: [u8; 32]) -> Self {
        self.with(|engine| engine.secrets.others.push(secret))
    }

    /// Proves that the store would take a new key now, for a readiness probe. It writes one small
    /// record, which expires after a second, and takes `store_timeout` at most.
    ///
    /// # Errors
    ///
    /// If the store is down or full, or refuses writes or the login. A `PING` or a `SELECT 1`
    /// would miss most of these.
    pub async fn check_ready(&self) -> Result<(), StoreError> {
        self.engine.probe().await
    }

    /// Waits for handlers that are still running, with or without a client, and for pending
    /// writes: `detached_timeout` at most.
    ///
    /// Call it once the server has stopped. A graceful shutdown alone waits only for handlers whose
    /// clients are still connected. From this call on, no saga starts a try without a client, and
    /// it waits for those that are running.
    pub async fn drain(&self) {
        self.engine.drain().await;
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Engine)) -> Self {
        self.engine.change(change);
        self.engine.follow_up_erasures();
        // A worker that only recovers may never serve a request.
        if !self.engine.setup.is_empty() {
            self.engine.watch();
        }
        self
    }
}

/// Uses a new [`MemoryStore`].
impl Default for Idempotency {
    fn default() -> Self {
        Self::new(MemoryStore::new())
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency")
            .field("namespace", &self.engine.namespace)
            .finish_non_exhaustive()
    }
}
