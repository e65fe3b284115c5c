//! Picks a store by URL.

use std::fmt::Display;

use crate::{Idempotency, MemoryStore};

/// Why a store could not be opened. It names the cause, and never quotes the URL or its password.
#[derive(thiserror::Error)]
#[error("cannot open the idempotency store ({store}): {cause}")]
pub struct ConnectError {
    store: &'static str,
    cause: String,
}

impl ConnectError {
    pub(crate) fn new(store: &'static str, cause: &dyn Display) -> Self {
        Self { store, cause: cause.to_string() }
    }
}

/// The same as `Display`, because this is what `main` and `unwrap` print.
impl std::fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Display::fmt(self, f)
    }
}

impl Idempotency {
    /// Opens the store at `url`.
    ///
    /// | Scheme | Store | Feature |
    /// |---|---|---|
    /// | `memory://` | [`MemoryStore`] | |
    /// | `redis://`, `redis+sentinel://`, `redis+cluster://` | `RedisStore` | `redis` |
    /// | `rediss://`, `rediss+sentinel://`, `rediss+cluster://` | the same over TLS | `redis`, `tls` |
    /// | `postgres://` | `PostgresStore`, migrated, with a pool of ten | `postgres` |
    pub async fn connect(url: &str) -> Result<Self, ConnectError> {
        let url = url.trim();
        let scheme = url.split_once("://").unwrap_or_default().0.to_ascii_lowercase();
        let fault = match scheme.split('+').next().unwrap_or_default() {
            "memory" => return Ok(Self::new(MemoryStore::new())),
            #[cfg(feature = "redis")]
            "redis" | "rediss" | "valkey" | "valkeys" => {
                return crate::RedisStore::connect(url).await.map(Self::new);
            }
            #[cfg(not(feature = "redis"))]
            "redis" | "rediss" | "valkey" | "valkeys" => "it needs idem-runtime's `redis` feature",
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                return crate::PostgresStore::connect(url).await.map(Self::new);
            }
            #[cfg(not(feature = "postgres"))]
            "postgres" | "postgresql" => "it needs idem-runtime's `postgres` feature",
            _ => {
                "it must start with memory://, redis://, rediss://, redis+sentinel://, \
                 redis+cluster:// or postgres://"
            }
        };
        Err(ConnectError::new("URL", &fault))
    }
}

/// Bounds one step of connecting, so that start-up fails where it would hang.
#[cfg(any(feature = "redis", feature = "postgres"))]
pub(crate) async fn in_time<T>(
    store: &'static str,
    step: impl Future<Output = Result<T, impl Display>>,
) -> Result<T, ConnectError> {
    match tokio::time::timeout(std::time::Duration::from_secs(10), step).await {
        Ok(result) => result.map_err(|cause| ConnectError::new(store, &cause)),
        Err(_) => Err(ConnectError::new(store, &"the server did not answer within 10 seconds")),
    }
}
