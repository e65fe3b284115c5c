//! A route's options as they were written, their defaults, and the rules for combining them.
//!
//! The attribute and the router layer each fill in a [`Written`], and leave the rest to this module.
//! All of it is `const`, so that the attribute gets its verdict from the compiler.

pub(crate) mod declared;
pub(crate) mod rules;
pub(crate) mod scope_search;
pub(super) mod settings;

use std::time::Duration;

use self::rules::{
    Cookies, Durations, FingerprintSource, KeyMode, KeySource, OnMissingKey, Preset, Rules,
};
use crate::engine::policy::{Correction, KeepRule, OnCrash, OnStoreError, Policy};

pub(super) const HEADER: &str = "Idempotency-Key";
pub(super) const WINDOW: Duration = Duration::from_secs(5 * 60);
/// A client that sends no key is unlikely to retry a 409, so its duplicate waits.
const DERIVED_WAIT: Duration = Duration::from_secs(10);

/// `Option::unwrap_or`, which is not `const`.
macro_rules! or {
    ($written:expr, $default:expr) => {
        match $written {
            Some(value) => value,
            None => $default,
        }
    };
}

macro_rules! written {
    ($($option:ident: $value:ty,)+) => {
        /// The options that were written out. The others are `None`.
        #[derive(Clone, Copy, Debug)]
        pub struct Written {
            $(pub(super) $option: Option<$value>,)+
        }

        impl Written {
            pub(super) const NOTHING: Self = Self { $($option: None,)+ };

            /// These options, and those of `fallback` where these say nothing.
            pub(super) const fn or(self, fallback: Self) -> Self {
                Self {
                    $($option: if self.$option.is_some() { self.$option } else { fallback.$option },)+
                }
            }
        }
    };
}

written! {
    ttl: Time,
    scope: Sharing,
    key: KeySource,
    header: &'static str,
    window: Time,
    fingerprint: FingerprintSource,
    lease: Time,
    wait: Time,
    stream: Time,
    deadline: Time,
    keep: KeepRule,
    correction: Correction,
    on_missing_key: OnMissingKey,
    cookies: Cookies,
    preset: Preset,
    on_crash: OnCrash,
    on_store_error: OnStoreError,
}

/// A duration as it was written.
#[derive(Clone, Copy, Debug)]
pub(super) enum Time {
    Fixed(Duration),
    /// An expression, which has a value only once there is a request.
    Computed,
}

const fn fixed(time: Option<Time>) -> Option<Duration> {
    match time {
        Some(Time::Fixed(duration)) => Some(duration),
        _ => None,
    }
}

/// All that the rules need to know of a scope. The search for its value is in `scope_search`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sharing {
    PerCaller,
    Global,
}

/// Options that do not go together.
#[derive(Clone, Copy)]
pub(super) struct Conflict {
    /// The written option that a compile error points at.
    pub(super) option: &'static str,
    pub(super) advice: &'static str,
}

impl Conflict {
    const fn when(applies: bool, option: &'static str, advice: &'static str) -> Option<Self> {
        if applies { Some(Self { option, advice }) } else { None }
    }
}

impl Preset {
    /// How it refuses is up to `problem`.
    const fn options(self) -> Written {
        let correctable = Written { correction: Some(Correction::Allow), ..Written::NOTHING };
        match self {
            Self::Webhook => Written {
                // Stripe lets someone send an event again for 30 days.
                ttl: Some(Time::Fixed(Duration::from_secs(31 * 24 * 60 * 60))),
                fingerprint: Some(FingerprintSource::None),
                keep: Some(KeepRule::Only2xx),
                ..correctable
            },
            Self::Form => Written {
                wait: Some(Time::Fixed(Duration::from_secs(30))),
                cookies: Some(Cookies::Replay),
                keep: Some(KeepRule::Success),
                ..correctable
            },
        }
    }
}

impl Written {
    /// Fills in the preset, and then the defaults. Those that `once` shares are in [`Policy::DEFAULT`].
    pub(super) const fn resolve(&self) -> Rules {
        match self.preset {
            Some(preset) => self.or(preset.options()).with_defaults(),
            None => self.with_defaults(),
        }
    }

    const fn with_defaults(&self) -> Rules {
        let default = Policy::DEFAULT;
        Rules {
            key: or!(self.key, KeySource::Header(KeyMode::Required)),
            header: or!(self.header, HEADER),
            fingerprint: or!(self.fingerprint, FingerprintSource::Request),
            on_missing_key: or!(self.on_missing_key, OnMissingKey::Refuse),
            cookies: or!(self.cookies, Cookies::Drop),
            preset: self.preset,
            durations: Durations {
                ttl: fixed(self.ttl),
                window: fixed(self.window),
                lease: fixed(self.lease),
                wait: fixed(self.wait),
                stream: fixed(self.stream),
                deadline: fixed(self.deadline),
            },
            policy: Policy {
                wait: if self.derives_keys() { DERIVED_WAIT } else { default.wait },
                // A failure that is stored could not be corrected.
                keep: or!(
                    self.keep,
                    if self.corrects() { KeepRule::Success } else { default.keep }
                ),
                correction: or!(self.correction, default.correction),
                on_crash: or!(self.on_crash, default.on_crash),
                on_store_error: or!(self.on_store_error, default.on_store_error),
                ..default
            },
        }
    }

    /// One entry for each rule, which is `Some` if these options break it.
    pub(super) const fn conflicts(&self) -> [Option<Conflict>; 9] {
        let rules = self.resolve();
        let is_global = matches!(self.scope, Some(Sharing::Global));
        let is_computed = matches!(self.key, Some(KeySource::Computed));
        let is_webhook = matches!(self.preset, Some(Preset::Webhook));
        [
            Conflict::when(
                is_webhook && self.scope.is_none(),
                "preset",
                "say whose event ids these are: write `scope = \"global\"` for one sender, or an \
                 expression that names the sender",
            ),
            Conflict::when(
                is_webhook && self.derives_keys() && self.fingerprint.is_none(),
                "preset",
                "this preset has no fingerprint to derive a key from: write `key = event.id` or \
                 `header = \"webhook-id\"`, or add `fingerprint = \"request\"`",
            ),
            Conflict::when(
                matches!(self.preset, Some(Preset::Form)) && self.key.is_none(),
                "preset",
                "a form cannot send a header: put `form_key_field(\"token\")` in it, and write \
                 `key = form.token`",
            ),
            if self.derives_keys() { underivable(&rules, is_global) } else { None },
            Conflict::when(
                self.window.is_some() && !self.derives_keys(),
                "window",
                "`window` applies to derived keys only: add `key = \"derived\"`, or use `ttl`",
            ),
            Conflict::when(
                self.header.is_some() && is_computed,
                "header",
                "the key comes from the `key` expression, so no header is read: remove one of the two",
            ),
            Conflict::when(
                self.on_missing_key.is_some() && !is_computed,
                "on_missing_key",
                "`on_missing_key` is for a `key` expression: for a header, write `key = \"optional\"`",
            ),
            Conflict::when(
                self.corrects() && matches!(self.keep, Some(KeepRule::All)),
                "correction",
                "`keep = \"all\"` stores every failure, so none could be corrected: remove one of the two",
            ),
            Conflict::when(
                self.corrects() && matches!(rules.fingerprint, FingerprintSource::None),
                "correction",
                "without a fingerprint, any request may use a released key already: remove `correction`",
            ),
        ]
    }

    const fn corrects(&self) -> bool {
        matches!(self.correction, Some(Correction::Allow))
    }

    const fn derives_keys(&self) -> bool {
        matches!(self.key, Some(KeySource::Header(KeyMode::Derived)))
    }
}

/// Why a derived key would merge different operations, if it would. Each request is
/// checked too, because the router layer learns its scope only then.
pub(super) const fn underivable(rules: &Rules, is_global: bool) -> Option<Conflict> {
    if matches!(rules.fingerprint, FingerprintSource::None) {
        let advice = "`key = \"derived\"` uses the fingerprint as the key, so all requests would \
                      share one: remove `fingerprint = \"none\"`, or write `key = \"required\"`";
        return Conflict::when(true, "fingerprint", advice);
    }
    Conflict::when(
        is_global,
        "scope",
        "with `key = \"derived\"`, two callers who send the same request would get one response: \
         write `scope = \"user\"`, or `key = \"required\"`",
    )
}
