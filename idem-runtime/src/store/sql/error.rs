//! Turns a driver's errors into the store's, in one way for all drivers.
//!
//! - Only a link that cannot be made, breaks or times out is an outage.
//! - Any other failure to get a session is `Denied`.
//! - Each dialect lists the codes whose meaning it knows, and the rest are `Failed`.

use std::{error::Error, io, iter::successors};

use crate::store::StoreError;

pub(super) type Cause = Box<dyn Error + Send + Sync>;

/// A dialect's reading of a server's error code.
pub(super) type Classify = fn(&str, Cause) -> StoreError;

/// Why a driver's call failed.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct SqlError {
    origin: Origin,
    cause: Cause,
}

#[derive(Debug)]
enum Origin {
    Server { code: String },
    Link,
    Pool,
    Driver,
}

impl SqlError {
    /// The server answered with an error. `code` is PostgreSQL's SQLSTATE, MySQL's error number or
    /// SQLite's extended result code.
    pub fn server(code: impl Into<String>, cause: impl Into<Cause>) -> Self {
        Self { origin: Origin::Server { code: code.into() }, cause: cause.into() }
    }

    /// The link is known to have broken or timed out, or could not be made. This is an outage.
    pub fn link(cause: impl Into<Cause>) -> Self {
        Self { origin: Origin::Link, cause: cause.into() }
    }

    /// The app's pool had no connection free in time, so nothing was sent.
    pub fn pool(cause: impl Into<Cause>) -> Self {
        Self { origin: Origin::Pool, cause: cause.into() }
    }

    /// Any other error. It counts as [`link`](Self::link) if a failure of the network is among its
    /// sources, and the message gains what those sources add.
    pub fn other(cause: impl Into<Cause>) -> Self {
        let cause: Cause = cause.into();
        let chain = || successors(Some(&*cause as &(dyn Error + 'static)), |it| (*it).source());
        let is_link = chain().filter_map(|error| error.downcast_ref()).any(is_network_failure);
        let mut message = cause.to_string();
        for source in chain().map(ToString::to_string) {
            if !message.contains(&source) {
                message = format!("{message}: {source}");
            }
        }
        Self { origin: if is_link { Origin::Link } else { Origin::Driver }, cause: message.into() }
    }

    pub(super) fn code(&self) -> Option<&str> {
        match &self.origin {
            Origin::Server { code } => Some(code),
            Origin::Link | Origin::Pool | Origin::Driver => None,
        }
    }

    pub(super) fn in_statement(self, classify: Classify) -> StoreError {
        match self.origin {
            Origin::Server { code } => classify(&code, self.cause),
            Origin::Link => StoreError::Interrupted(self.cause),
            Origin::Pool => StoreError::Busy(self.cause),
            Origin::Driver => StoreError::Failed(self.cause),
        }
    }

    pub(super) fn in_connecting(self, classify: Classify) -> StoreError {
        match self.in_beginning(classify) {
            StoreError::Rejected(cause) => StoreError::Denied(cause),
            error => error,
        }
    }

    /// A driver may log in as it begins a transaction, but a refusal that the dialect knows is that
    /// of a statement. Nothing has been written yet, so no error here leaves a doubt.
    pub(super) fn in_beginning(self, classify: Classify) -> StoreError {
        match self.in_statement(classify) {
            StoreError::Interrupted(cause) => StoreError::Unreachable(cause),
            StoreError::Failed(cause) => StoreError::Denied(cause),
            error => error,
        }
    }
}

/// Drivers also report a bad certificate, or a host that is only a standby, as an I/O error.
fn is_network_failure(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    let is_listed = matches!(
        error.kind(),
        AddrNotAvailable
            | BrokenPipe
            | ConnectionAborted
            | ConnectionRefused
            | ConnectionReset
            | HostUnreachable
            | NetworkDown
            | NetworkUnreachable
            | NotConnected
            | TimedOut
            | UnexpectedEof
            | WriteZero
    );
    // A name that does not resolve has no kind of its own.
    is_listed || error.to_string().starts_with("failed to lookup address")
}
