//! What a handler can learn about the copy that it is running for.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use uuid::{Builder, Uuid};

use crate::{
    engine::Task,
    identity::{Digest, Fingerprint, RecordId},
    record::Generation,
};

/// An extractor that tells a handler about earlier tries, and gives it keys for its own calls.
///
/// ```
/// # use idem_runtime::{Attempt, idempotent};
/// # async fn charge_card(_idempotency_key: String) {}
/// #[idempotent(scope = "global")]
/// async fn pay(attempt: Attempt) {
///     // If this process dies after the charge, the retry sends the provider the same key.
///     charge_card(attempt.downstream_key("charge").to_string()).await;
/// }
/// ```
///
/// It is filled in when the handler starts, so its methods panic in an extractor or in an option's
/// expression. In a handler that nothing protects, extraction fails with 500.
#[derive(Clone)]
pub struct Attempt(Arc<OnceLock<Known>>);

struct Known {
    seed: [u8; 16],
    is_retry: bool,
}

/// What the engine knows as work starts. It is hashed only if the work asks for an [`Attempt`].
#[derive(Clone, Copy)]
pub(crate) struct Start {
    seed: Seed,
    is_retry: bool,
}

/// What downstream keys are made from.
#[derive(Clone, Copy)]
enum Seed {
    Random,
    /// Under a derived key, the clock's current period of the length `window` counts too.
    Request {
        id: RecordId,
        fingerprint: Fingerprint,
        window: Option<Duration>,
    },
    Known([u8; 16]),
}

impl Start {
    pub(crate) const KEYLESS: Self = Self { seed: Seed::Random, is_retry: false };

    pub(crate) fn keyed(task: &Task, is_retry: bool) -> Self {
        let window = task.derived.then_some(task.policy.ttl);
        Self {
            seed: Seed::Request { id: task.id(), fingerprint: task.plain_fingerprint, window },
            is_retry,
        }
    }

    pub(super) fn seeded(seed: [u8; 16], is_retry: bool) -> Self {
        Self { seed: Seed::Known(seed), is_retry }
    }

    fn seed(self) -> [u8; 16] {
        let (id, fingerprint, window) = match self.seed {
            Seed::Random => return rand::random(),
            Seed::Known(seed) => return seed,
            Seed::Request { id, fingerprint, window } => (id, fingerprint, window),
        };
        let mut digest = request_digest(id, fingerprint);
        if let Some(window) = window {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            digest.part((now.as_millis() / window.as_millis().max(1)).to_be_bytes());
        }
        digest.finish()
    }
}

/// The fingerprint tells apart two requests that use one key, a `ttl` apart.
fn request_digest(id: RecordId, fingerprint: Fingerprint) -> Digest {
    let mut digest = Digest::new();
    digest.part("attempt").part(id.as_bytes()).part(fingerprint.0);
    digest
}

/// The seed of an operation with steps. It is stored for recovery, so it is salted with the key.
///
/// `epoch` tells it from earlier operations with the same key and request. Under a derived key,
/// those are common, and the generation does that.
pub(super) fn steps_seed(task: &Task, generation: Generation, epoch: u32) -> [u8; 16] {
    let mut digest = Digest::new();
    digest.part("steps").part(task.identity.secret.0).part(task.plain_fingerprint.0);
    digest.part(if task.derived { generation.0 } else { epoch.into() }.to_be_bytes());
    digest.finish()
}

/// The seed that format 1 gave an operation with steps. Unless its key is derived, that is also the
/// seed of a plain handler.
pub(super) fn inherited_seed(task: &Task, generation: Generation) -> [u8; 16] {
    let mut digest = request_digest(task.id(), task.plain_fingerprint);
    if task.derived {
        digest.part(generation.0.to_be_bytes());
    }
    digest.finish()
}

pub(super) fn downstream_key(seed: [u8; 16], label: &str) -> Uuid {
    let mut digest = Digest::new();
    digest.part(seed).part(label);
    // Some providers accept no other version.
    Builder::from_random_bytes(digest.finish()).into_uuid()
}

impl Attempt {
    pub(crate) fn pending() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn begin(&self, start: Start) {
        self.0.get_or_init(|| Known { seed: start.seed(), is_retry: start.is_retry });
    }

    /// An attempt for calling a handler's `inner` function in a test. Attempts with the same `key`
    /// have the same downstream keys.
    #[cfg(feature = "testing")]
    pub fn for_test(key: &str, is_retry: bool) -> Self {
        let mut digest = Digest::new();
        digest.part("test").part(key);
        Self(Arc::new(Known { seed: digest.finish(), is_retry }.into()))
    }

    /// Whether an earlier copy started and left no response: it crashed, or its response was not
    /// kept. With `Tx`, it may also be a copy that was refused before it could start.
    #[track_caller]
    pub fn is_retry(&self) -> bool {
        self.known().is_retry
    }

    /// An idempotency key for a call to another service, in the form of a UUID v4.
    ///
    /// It is the same on every retry, after a 5xx or a crash too, and differs between users, keys,
    /// requests and labels. A request without a key gets less: under `key = "derived"` the value
    /// changes with each `window` of the clock, and otherwise it is random. In a handler that takes
    /// [`Steps`](crate::Steps), it never changes within an operation, and a later operation with
    /// the same key and request gets another.
    #[track_caller]
    pub fn downstream_key(&self, label: &str) -> Uuid {
        downstream_key(self.known().seed, label)
    }

    #[track_caller]
    fn known(&self) -> &Known {
        self.0.get().expect("`Attempt` was used before the handler started; use it in the body")
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_retry = self.0.get().map(|known| known.is_retry);
        f.debug_struct("Attempt").field("is_retry", &is_retry).finish_non_exhaustive()
    }
}
