//! The options that decide how a key is held and how long it lasts.

use std::time::Duration;

/// Stores count no finer.
pub(crate) const SHORTEST: Duration = Duration::from_millis(1);
/// No duration is longer, so that every store and clock can add two of them.
pub(crate) const LONGEST: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub(crate) ttl: Duration,
    /// How long each phase of an operation may start steps. The default is within the six hours
    /// for which PayPal's Orders API keeps a key.
    pub(crate) deadline: Duration,
    pub(crate) lease: Duration,
    pub(crate) wait: Duration,
    /// How long an output is recorded while it flows to its caller, if it may.
    pub(crate) stream: Option<Duration>,
    pub(crate) keep: KeepRule,
    pub(crate) correction: Correction,
    pub(crate) on_crash: OnCrash,
    pub(crate) on_store_error: OnStoreError,
}

impl Policy {
    pub(crate) const DEFAULT: Self = Self {
        ttl: Duration::from_secs(24 * 60 * 60),
        deadline: Duration::from_hours(3),
        lease: Duration::from_secs(30),
        wait: Duration::ZERO,
        stream: None,
        keep: KeepRule::Final,
        correction: Correction::Refuse,
        on_crash: OnCrash::Retry,
        on_store_error: OnStoreError::Refuse,
    };

    /// Leaves two thirds of the lease for a renewal and its resends.
    pub(crate) fn renewal_interval(&self) -> Duration {
        self.lease / 3
    }
}

/// Checks a duration from a builder as the attribute checks its own at compile time.
#[track_caller]
pub(crate) fn checked(option: &str, duration: Duration) -> Duration {
    assert!(duration >= SHORTEST, "`{option}` must be at least one millisecond");
    duration.min(LONGEST)
}

/// Which responses are stored: the `keep` option. A response that is not stored releases its key,
/// and the same request may run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeepRule {
    /// Those below 500, except 401, 403, 408, 425 and 429, which a resend can overcome.
    Final,
    /// Those below 400.
    Success,
    /// Those from 200 to 299, for a caller that takes a redirect for a failure.
    Only2xx,
    /// All of them.
    All,
}

/// Overrides the `keep` option for one response. As with any response part, axum wants it after the
/// status.
///
/// ```
/// use axum::{http::StatusCode, response::IntoResponse};
/// use idem_runtime::Keep;
///
/// fn charged_without_receipt() -> impl IntoResponse {
///     (StatusCode::BAD_GATEWAY, Keep::Always, "charged, but no receipt")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// Store and replay this response, whatever its status. With `Tx`, commit the writes.
    Always,
    /// Release the key, so that the same request may run again. With `Tx`, undo the writes; a
    /// status below 400 would then be a false report of success, and is replaced by 500.
    Never,
    /// As `Never`, but the response leaves whatever its status. It is for a `Tx` handler that
    /// reports a failure with a redirect or a page.
    RollBack,
}

/// Whether a different request may use a key whose request failed: the `correction` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Correction {
    /// It gets 422. A key stays bound to the first request that used it.
    Refuse,
    /// It runs, unless the failed request may have taken effect.
    Allow,
}

/// What the next copy does after a crash or a panic: the `on_crash` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnCrash {
    /// It runs.
    Retry,
    /// It is refused, until the key expires or is forgotten.
    Refuse,
}

/// What a request does when the store is down or full: the `on_store_error` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// It is refused.
    Refuse,
    /// It runs unprotected, and that is logged.
    Run,
}
