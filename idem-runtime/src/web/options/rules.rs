//! A route's options with their defaults filled in, as [`options`](super) resolves them.

use std::time::Duration;

use crate::engine::policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub(crate) key: KeySource,
    pub(crate) header: &'static str,
    pub(crate) fingerprint: FingerprintSource,
    pub(crate) on_missing_key: OnMissingKey,
    pub(crate) cookies: Cookies,
    pub(crate) preset: Option<Preset>,
    /// Those that are known without a request. An expression or the app may set the others.
    pub(crate) durations: Durations,
    /// Its durations are the last resort.
    pub(crate) policy: Policy,
}

/// The options that are durations, each `None` unless it was set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Durations {
    pub(crate) ttl: Option<Duration>,
    pub(crate) window: Option<Duration>,
    pub(crate) lease: Option<Duration>,
    pub(crate) wait: Option<Duration>,
    pub(crate) stream: Option<Duration>,
    pub(crate) deadline: Option<Duration>,
}

impl Durations {
    pub(crate) const NONE: Self =
        Self { ttl: None, window: None, lease: None, wait: None, stream: None, deadline: None };

    /// `policy` with those of its durations replaced that are set here.
    pub(crate) fn over(&self, policy: Policy) -> Policy {
        Policy {
            ttl: self.ttl.unwrap_or(policy.ttl),
            lease: self.lease.unwrap_or(policy.lease),
            wait: self.wait.unwrap_or(policy.wait),
            stream: self.stream.or(policy.stream),
            deadline: self.deadline.unwrap_or(policy.deadline),
            ..policy
        }
    }
}

/// What happens to a request without the key's header: the keywords of the `key` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyMode {
    /// It is refused.
    Required,
    /// It runs unprotected.
    Optional,
    /// Its content is its key, for the length of `window`.
    Derived,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    Header(KeyMode),
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FingerprintSource {
    Request,
    None,
    Computed,
}

/// What a request does if no part of its computed key is there: the `on_missing_key` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnMissingKey {
    /// It is refused.
    Refuse,
    /// It runs unprotected.
    Run,
}

/// What becomes of a response's `Set-Cookie`: the `cookies` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cookies {
    /// It reaches the first client only.
    Drop,
    /// It is stored with the response, and a replay sets it again, unless the client has got
    /// another value for that cookie since its first request.
    Replay,
}

/// Options that belong together for one kind of endpoint: the `preset` option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preset {
    /// For events that a sender delivers until it gets a success. No refusal makes it give up.
    Webhook,
    /// For an HTML form with its key in a [hidden field](crate::form_key_field).
    Form,
}
