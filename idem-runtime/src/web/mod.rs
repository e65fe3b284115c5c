//! All that knows axum. A request passes [`layer`], [`intake`] and [`serve`], in that order.

mod capture;
pub(crate) mod cookie_layer;
pub(crate) mod declared;
mod early;
mod exchange;
pub(crate) mod extract;
pub(crate) mod form;
pub(crate) mod guarded;
pub(crate) mod idempotency;
pub(crate) mod intake;
mod jar;
pub(crate) mod layer;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub(crate) mod openapi;
mod options;
mod problem;
pub(crate) mod router_layer;
pub(crate) mod rules;
pub(crate) mod scope_search;
mod serve;
mod settings;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) mod sqlx_tx;
pub(crate) mod steps;
mod tx;
mod upload;

use http::{HeaderName, Method};

/// Marks a response as a copy of a stored one.
pub(crate) const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// Whether requests with this method need no key. The server and the client middleware must agree.
///
/// The list is spelled out because it is a promise, and `Method::is_safe` grows: it has gained QUERY.
pub(crate) fn needs_no_key(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE)
}
