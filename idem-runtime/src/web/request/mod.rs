//! Reads a request: its key, its fingerprint, its body, and the handler's `Tx`.

mod counted;
pub(crate) mod extract;
pub(super) mod intake;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) mod sqlx_tx;
mod tx;
pub(super) mod upload;
