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
//! A [`Saga`] takes a payment to its end through any crash, and [`Idempotency::once`] protects a
//! queue consumer.
//!
//! # Guarantees
//!
//! A handler runs once for each scope, method, path and key, and later copies get its response until
//! `ttl` ends. No caller gets the response of another scope. When the store is down or a record
//! cannot be read, the request is refused. A plain handler can run again only if
//!
//! 1. its response was not kept, which by default is a 5xx, 401, 403, 408, 425 or 429;
//! 2. it crashed before its response was stored;
//! 3. its process was frozen or cut off from the store until its `lease` ran out;
//! 4. the store's clock stepped forward, past the end of that lease;
//! 5. the store lost its record; or
//! 6. `on_store_error` is `"run"`, and the store was down.
//!
//! `on_crash = "refuse"` rules out 2 and 3, and 4 unless the step is longer than `ttl`. What a
//! handler writes through `Tx` or [`Steps::commit`] commits exactly once, even if the handler starts
//! again. An operation that has begun its [`Steps`] is finished, undone or parked for a person. The
//! manual's page on guarantees goes through each fault on each store.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | `RedisStore`: Redis 7 or later and Valkey, with Sentinel and Cluster |
//! | `postgres` | `PostgresStore`, and `Tx` for writes that commit exactly once |
//! | `mysql` | `MySqlStore` and `mysql::Tx`, for MySQL and MariaDB |
//! | `sqlite` | `SqliteStore` and `sqlite::Tx`, with SQLite built in |
//! | `tls` | TLS for Redis, PostgreSQL and MySQL, through rustls and aws-lc-rs |
//! | `tls-ring` | The same, for an app whose rustls uses ring |
//! | `client` | `client`: keys, a journal and a reqwest middleware |
//! | `utoipa`, `aide` | The header and the refusals in each operation's OpenAPI description |
//! | `metrics` | Counters and timings, through the `metrics` crate |
//! | `encryption` | `Keyring`, to encrypt stored responses, steps and labels |
//! | `testing` | `testing`: arguments for handlers under test, crashes at each step, and the stores' contract suites |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod admin;
mod background;
#[cfg(feature = "client")]
pub mod client;
mod connect;
mod engine;
mod identity;
mod once;
mod record;
mod refusal;
pub mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
#[expect(missing_docs, reason = "what is `pub` only for the attribute is hidden from users")]
mod web;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

#[doc = include_str!("attribute.md")]
pub use idem_macros::idempotent;

#[cfg(feature = "encryption")]
pub use crate::record::seal::Keyring;
#[cfg(feature = "redis")]
pub use crate::store::redis::{RedisOptions, RedisStore};
#[doc(inline)]
pub use crate::store::{Store, StoreError, sql::driver::Isolation};
pub use crate::{
    admin::{
        Inspection, KeyState, Operation,
        subject::{SagaState, SagaStatus, Subject},
        summary::Unfinished,
    },
    engine::{
        attempt::Attempt,
        detach::KeepRunning,
        policy::{Correction, Keep, KeepRule, OnCrash, OnStoreError},
        steps::{
            handle::Steps,
            saga::{Failure, Outcome, Saga},
        },
        transaction::slot::{AnyTx, TxOf},
    },
    identity::{Scope, TenantScope, UserScope},
    once::{Once, OnceError},
    refusal::Refusal,
    store::{connect_error::ConnectError, memory::MemoryStore},
    web::{
        idempotency::Idempotency,
        layer::IdempotencyService,
        options::rules::{Cookies, KeyMode, OnMissingKey, Preset},
        response::{
            cookie_layer::{CookieLayer, CookieService},
            form::form_key_field,
        },
        router_layer::{RouterLayer, RouterService},
        steps::FailureMessage,
    },
};
#[cfg(feature = "mysql")]
pub use crate::{store::sql::sqlx::mysql::MySqlStore, web::request::sqlx_tx::mysql};
#[cfg(feature = "postgres")]
pub use crate::{store::sql::sqlx::postgres::PostgresStore, web::request::sqlx_tx::postgres::Tx};
#[cfg(feature = "sqlite")]
pub use crate::{store::sql::sqlx::sqlite::SqliteStore, web::request::sqlx_tx::sqlite};

/// What an operator sees of operations, and can do to them.
///
/// Start at [`Idempotency::overview`], [`Idempotency::list`], [`Idempotency::examine`] and
/// [`Idempotency::operator`]. The crate `idem-console` has pages for all of it.
pub mod operations {
    pub use crate::{
        admin::{
            Count, Cursor, Erasure, Event, Filter, Group, GroupId, Groups, History, Intervention,
            LastFailure, Listed, Many, Operator, Overview, ParseError, RecordedStep, Seen, Summary,
            Wait,
        },
        engine::{operations::verbs::MendError, steps::dry_run::NextStep},
        record::{
            ending::{Cause, Ending},
            stage::Stage,
        },
    };
}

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
