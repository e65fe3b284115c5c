//! Sorts failures by whether the command may have run, and whether the store counts as down.
//!
//! Only a failure to connect, a timeout or a broken link is an outage, and only an error that is known
//! to last is `Rejected`. Hosted services and proxies have errors of their own, and those are `Failed`.

use std::{error::Error, io, sync::Arc};

use redis::{ErrorKind, RedisError};

use crate::store::StoreError;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    /// There was no connection to send the command on.
    #[error(transparent)]
    NotSent(RedisError),
    /// The command was sent, and this is the server's reply or what became of the connection.
    #[error(transparent)]
    Sent(#[from] RedisError),
    #[error("too few replicas are confirming writes")]
    TooFewReplicas,
    #[error("the primary has the write, but too few replicas confirmed it")]
    Unconfirmed,
    #[error("other writes to the operation kept passing this one")]
    Contended,
    /// A scan cannot tell that it has seen every record.
    #[error("the records cannot all be listed, since {0}")]
    Incomplete(&'static str),
}

impl Failure {
    pub(super) fn not_sent(why: &'static str) -> Self {
        Self::NotSent(io::Error::other(why).into())
    }

    pub(super) fn lost(why: &'static str) -> Self {
        Self::Sent(io::Error::other(why).into())
    }

    /// The first word of the server's error reply.
    pub(super) fn code(&self) -> Option<&str> {
        match self {
            Self::NotSent(error) | Self::Sent(error) => error.code(),
            Self::TooFewReplicas | Self::Unconfirmed | Self::Contended | Self::Incomplete(_) => {
                None
            }
        }
    }

    /// The error of a call whose commands the checks at start-up have not tried.
    pub(super) fn of_steps(self) -> StoreError {
        const NEEDS: &str = "`Steps` needs HSET, HGET, HDEL, HSCAN, ZADD, ZREM, ZRANGE, \
                             ZSCORE, ZCOUNT, PERSIST, PEXPIREAT and TIME";
        // Within a script, a missing right is a plain `ERR`.
        let may_lack_rights = matches!(self.code(), Some("NOPERM" | "ERR"));
        match self.into() {
            StoreError::Failed(cause) if may_lack_rights => {
                StoreError::Failed(format!("{cause} (under an ACL, {NEEDS})").into())
            }
            error => error,
        }
    }
}

/// Whether the server could not be reached, fell silent or hung up.
pub(super) fn is_link_failure(error: &RedisError) -> bool {
    // rustls reports a bad certificate, and every other refusal by either side, as invalid data.
    let is_tls = io_kind(error) == Some(io::ErrorKind::InvalidData);
    matches!(error.kind(), ErrorKind::Io | ErrorKind::ClusterConnectionNotFound) && !is_tls
}

/// redis-rs gives the `Arc` that holds the I/O error as its source.
fn io_kind(error: &RedisError) -> Option<io::ErrorKind> {
    let source = error.source()?;
    let source: &(dyn Error + 'static) = match source.downcast_ref::<Arc<dyn Error + Send + Sync>>()
    {
        Some(shared) => &**shared,
        None => source,
    };
    source.downcast_ref().map(io::Error::kind)
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        let variant = match &failure {
            Failure::TooFewReplicas => Self::ReadOnly,
            Failure::Contended => Self::Busy,
            Failure::Unconfirmed | Failure::Incomplete(_) => Self::Failed,
            Failure::NotSent(error) if is_link_failure(error) => Self::Unreachable,
            Failure::NotSent(_) => Self::Denied,
            Failure::Sent(error) if is_link_failure(error) => Self::Interrupted,
            Failure::Sent(error) => {
                let says = |words| error.detail().is_some_and(|detail| detail.contains(words));
                match error.code().unwrap_or_default() {
                    "OOM" => return Self::Full,
                    "NOAUTH" | "WRONGPASS" | "DENIED" => Self::Denied,
                    "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "MISCONF" => Self::ReadOnly,
                    "CLUSTERDOWN" if says("only accepts read") => Self::ReadOnly,
                    "WRONGTYPE" => Self::Rejected,
                    // The record is larger than `proto-max-bulk-len`.
                    "ERR" if says("invalid bulk length") => Self::Rejected,
                    _ => Self::Failed,
                }
            }
        };
        variant(failure.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted(reply: &str) -> String {
        let value = redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap();
        let error = StoreError::from(Failure::Sent(value.extract_error().unwrap_err()));
        format!("{error:?}").split('(').next().unwrap().to_owned()
    }

    #[test]
    fn each_error_reply_has_its_variant() {
        for (reply, variant) in [
            ("OOM command not allowed when used memory > 'maxmemory'.", "Full"),
            ("NOAUTH Authentication required.", "Denied"),
            ("WRONGPASS invalid username-password pair or user is disabled.", "Denied"),
            ("DENIED Redis is running in protected mode", "Denied"),
            ("READONLY You can't write against a read only replica.", "ReadOnly"),
            ("NOREPLICAS Not enough good replicas to write.", "ReadOnly"),
            ("MISCONF Errors writing to the AOF file: No space left on device", "ReadOnly"),
            ("CLUSTERDOWN The cluster is down and only accepts read commands", "ReadOnly"),
            ("CLUSTERDOWN The cluster is down", "Failed"),
            ("LOADING Redis is loading the dataset in memory", "Failed"),
            ("BUSY Redis is busy running a script.", "Failed"),
            ("MASTERDOWN Link with MASTER is down", "ReadOnly"),
            ("CLUSTERDOWN Hash slot not served", "Failed"),
            ("TRYAGAIN Slot is being trimmed", "Failed"),
            ("REDIRECT 10.0.0.2:6379", "Failed"),
            ("ERR the proxy is being upgraded", "Failed"),
            ("UNBLOCKED force unblock from blocking operation", "Failed"),
            ("ERR Protocol error: invalid bulk length", "Rejected"),
            ("NOPERM this user has no permissions to run the 'set' command", "Failed"),
            ("WRONGTYPE Operation against a key holding the wrong kind of value", "Rejected"),
            ("UNHEARDOF An error of some later release", "Failed"),
        ] {
            assert_eq!(sorted(reply), variant, "{reply}");
        }
    }
}
