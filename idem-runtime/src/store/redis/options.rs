//! The risks that an app may accept, from a URL's query or in code.

/// For [`RedisStore::from_connection_with`](super::RedisStore::from_connection_with), the settings
/// that a URL has in its query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RedisOptions {
    pub(super) replicas: Option<u16>,
    pub(super) allows_eviction: bool,
}

impl RedisOptions {
    /// Makes each write wait for this many replicas, in place of those that could take over. With
    /// fewer than those, a failover can lose records, and their handlers then run again.
    #[must_use]
    pub fn replicas(self, count: u16) -> Self {
        Self { replicas: Some(count), ..self }
    }

    /// Accepts a server that may evict records. A handler whose record is evicted runs again.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        Self { allows_eviction: true, ..self }
    }
}
