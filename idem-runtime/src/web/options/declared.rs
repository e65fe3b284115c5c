//! The attribute's options as a type.
//!
//! An extractor and an OpenAPI generator see only types. The attribute cannot declare one of its
//! own, because the handler may stand in an `impl` block. So it lists what the user wrote:
//! `ttl = "1s", keep = "all"` is `And<And<Nothing, Ttl<1000>>, KeepAll>`.

use std::{marker::PhantomData, time::Duration};

use super::{
    Sharing, Time, Written,
    rules::{Cookies, FingerprintSource, KeyMode, KeySource, OnMissingKey, Preset, Rules},
};
use crate::engine::policy::{Correction, KeepRule, OnCrash, OnStoreError};

pub trait Declared: 'static {
    const WRITTEN: Written;
    const RULES: &'static Rules = &Self::WRITTEN.resolve();
}

/// Fails the build if `option` conflicts with the others in `D`. The attribute calls it in a
/// constant for each written option, and the error points at that option.
#[track_caller]
pub const fn check<D: Declared>(option: &str) {
    let mut conflicts: &[_] = &D::WRITTEN.conflicts();
    while let [first, rest @ ..] = conflicts {
        if let Some(conflict) = first
            && conflict.option.eq_ignore_ascii_case(option)
        {
            panic!("{}", conflict.advice);
        }
        conflicts = rest;
    }
}

pub struct Nothing;

impl Declared for Nothing {
    const WRITTEN: Written = Written::NOTHING;
}

pub struct And<A, B>(PhantomData<(A, B)>);

impl<A: Declared, B: Declared> Declared for And<A, B> {
    const WRITTEN: Written = A::WRITTEN.or(B::WRITTEN);
}

/// Declares a type for each value of an option. A duration's is generic over its milliseconds.
macro_rules! values {
    ($($name:ident $(<$millis:ident>)?: $option:ident = $value:expr;)+) => {$(
        pub struct $name $(<const $millis: u64>)?;

        impl $(<const $millis: u64>)? Declared for $name $(<$millis>)? {
            const WRITTEN: Written = Written { $option: Some($value), ..Written::NOTHING };
        }
    )+};
}

values! {
    Ttl<MILLIS>: ttl = Time::Fixed(Duration::from_millis(MILLIS));
    TtlComputed: ttl = Time::Computed;
    Window<MILLIS>: window = Time::Fixed(Duration::from_millis(MILLIS));
    WindowComputed: window = Time::Computed;
    Lease<MILLIS>: lease = Time::Fixed(Duration::from_millis(MILLIS));
    LeaseComputed: lease = Time::Computed;
    Wait<MILLIS>: wait = Time::Fixed(Duration::from_millis(MILLIS));
    WaitComputed: wait = Time::Computed;
    Stream<MILLIS>: stream = Time::Fixed(Duration::from_millis(MILLIS));
    StreamComputed: stream = Time::Computed;
    Deadline<MILLIS>: deadline = Time::Fixed(Duration::from_millis(MILLIS));
    DeadlineComputed: deadline = Time::Computed;
    ScopeUser: scope = Sharing::PerCaller;
    ScopeTenant: scope = Sharing::PerCaller;
    ScopeComputed: scope = Sharing::PerCaller;
    ScopeGlobal: scope = Sharing::Global;
    KeyRequired: key = KeySource::Header(KeyMode::Required);
    KeyOptional: key = KeySource::Header(KeyMode::Optional);
    KeyDerived: key = KeySource::Header(KeyMode::Derived);
    KeyComputed: key = KeySource::Computed;
    FingerprintRequest: fingerprint = FingerprintSource::Request;
    FingerprintNone: fingerprint = FingerprintSource::None;
    FingerprintComputed: fingerprint = FingerprintSource::Computed;
    KeepFinal: keep = KeepRule::Final;
    KeepSuccess: keep = KeepRule::Success;
    KeepOnly2xx: keep = KeepRule::Only2xx;
    KeepAll: keep = KeepRule::All;
    CorrectionRefuse: correction = Correction::Refuse;
    CorrectionAllow: correction = Correction::Allow;
    OnMissingKeyRefuse: on_missing_key = OnMissingKey::Refuse;
    OnMissingKeyRun: on_missing_key = OnMissingKey::Run;
    CookiesDrop: cookies = Cookies::Drop;
    CookiesReplay: cookies = Cookies::Replay;
    PresetWebhook: preset = Preset::Webhook;
    PresetForm: preset = Preset::Form;
    OnCrashRetry: on_crash = OnCrash::Retry;
    OnCrashRefuse: on_crash = OnCrash::Refuse;
    OnStoreErrorRefuse: on_store_error = OnStoreError::Refuse;
    OnStoreErrorRun: on_store_error = OnStoreError::Run;
}

/// A header's name, padded with zeros to 64 bytes and read as four little-endian integers.
pub struct Header<const A: u128, const B: u128, const C: u128, const D: u128>;

impl<const A: u128, const B: u128, const C: u128, const D: u128> Header<A, B, C, D> {
    const PADDED: &[[u8; 16]] =
        &[A.to_le_bytes(), B.to_le_bytes(), C.to_le_bytes(), D.to_le_bytes()];
}

impl<const A: u128, const B: u128, const C: u128, const D: u128> Declared for Header<A, B, C, D> {
    const WRITTEN: Written = {
        let mut name = Self::PADDED.as_flattened();
        while let [rest @ .., 0] = name {
            name = rest;
        }
        match str::from_utf8(name) {
            Ok(name) => Written { header: Some(name), ..Written::NOTHING },
            Err(_) => panic!("the attribute checks that a header's name is ASCII"),
        }
    };
}
