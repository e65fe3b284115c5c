//! All that knows axum. A request passes [`layer`], [`request::intake`] and [`serve`], in that order.

mod exchange;
pub(crate) mod idempotency;
pub(crate) mod layer;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub(crate) mod openapi;
pub(crate) mod options;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod router_layer;
mod serve;
pub(crate) mod steps;
mod trace;

use http::{HeaderName, Method};

/// Marks a response as a copy of a stored one.
pub(crate) const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// Whether requests with this method need no key. The server and the client middleware must agree.
///
/// The list is spelled out because it is a promise, and `Method::is_safe` grows: it has gained QUERY.
pub(crate) fn needs_no_key(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE)
}
