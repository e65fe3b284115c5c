//! One attribute makes an axum handler safe to retry: it runs once, and every later copy of the
//! request gets the same answer.
//!
//! ```
//! use axum::{Extension, Json, Router, http::StatusCode, routing::post};
//! use idem_runtime::{Idempotency, MemoryStore, UserScope, idempotent};
//! use serde::Serialize;
//!
//! #[derive(Clone)]
//! struct User {
//!     id: u64,
//! }
//!
//! impl UserScope for User {
//!     fn user_id(&self) -> impl Serialize {
//!         self.id
//!     }
//! }
//!
//! #[idempotent(ttl = "24h", scope = "user")]
//! async fn create_order(Extension(user): Extension<User>, Json(sku): Json<String>) -> StatusCode {
//!     println!("user {} orders {sku}", user.id);
//!     StatusCode::CREATED
//! }
//!
//! let idempotency = Idempotency::new(MemoryStore::new());
//! let router: Router = Router::new().route("/orders", post(create_order)).layer(idempotency);
//! ```
//!
//! Start at [`macro@idempotent`] for the options, and at [`Idempotency`] for the stores and limits.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | `RedisStore`: Redis 7 or later and Valkey, with Sentinel and Cluster |
//! | `postgres` | `PostgresStore`, and `Tx` for writes that commit exactly once |
//! | `tls` | TLS for either store, through rustls |
//! | `client` | `client`: keys, a journal and a reqwest middleware |
//! | `utoipa`, `aide` | The header and the refusals in each operation's OpenAPI description |
//! | `metrics` | Counters and timings, through the `metrics` crate |
//! | `encryption` | `Keyring`, to encrypt stored responses |
//! | `testing` | `testing`: arguments for handlers under test, and the stores' contract suite |

mod attempt;
#[cfg(feature = "client")]
pub mod client;
mod connect;
mod engine;
#[expect(missing_docs, reason = "what is `pub` only for the attribute is hidden from users")]
mod http;
mod idempotency;
mod identity;
mod once;
#[cfg(any(feature = "aide", feature = "utoipa"))]
mod openapi;
mod refusal;
pub mod store;
mod support;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

#[doc = include_str!("attribute.md")]
pub use idem_macros::idempotent;

#[cfg(feature = "redis")]
pub use crate::store::redis::RedisStore;
#[cfg(feature = "encryption")]
pub use crate::store::seal::Keyring;
#[doc(inline)]
pub use crate::store::{Store, StoreError};
pub use crate::{
    attempt::Attempt,
    connect::ConnectError,
    engine::policy::{Keep, KeepRule, OnCrash, OnStoreError},
    http::{
        layer::IdempotencyService,
        router_layer::{RouterLayer, RouterService},
        rules::KeyMode,
    },
    idempotency::Idempotency,
    identity::{Scope, TenantScope, UserScope},
    once::{Once, OnceError},
    refusal::Refusal,
    store::memory::MemoryStore,
    support::{Inspection, KeyState, Operation},
};
#[cfg(feature = "postgres")]
pub use crate::{
    http::tx::Tx,
    store::postgres::{Isolation, PostgresStore},
};

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 512,
        ..Config::default()
    }
}
