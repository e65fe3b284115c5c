//! What the attribute's expansion calls. None of it is public API, and it changes without notice.

use std::time::Duration;

pub use idem_macros::idempotent_last;
use serde::Serialize;

#[cfg(feature = "utoipa")]
pub use crate::web::openapi::utoipa::{KeyParameter, WithRefusals};
pub use crate::web::{
    options::{
        declared::*,
        scope_search::{Absent, Probe, either, the_tenant, the_user},
    },
    request::extract::{First, Last},
    response::guarded::Guarded,
};
use crate::{
    identity::{Fingerprint, Key, Scope},
    refusal::Refusal,
};

pub fn global() -> Scope {
    Scope::global()
}

pub fn scope(value: impl Serialize) -> Scope {
    Scope::custom(value)
}

pub fn key(value: impl Serialize) -> Result<Option<Key>, Refusal> {
    Key::unless_blank(value)
}

pub fn fingerprint(value: impl Serialize) -> Result<Fingerprint, Refusal> {
    Fingerprint::of_value(value)
}

pub fn path(value: impl AsRef<str>) -> String {
    value.as_ref().to_owned()
}

pub fn duration(value: &Duration) -> Duration {
    *value
}

/// Has any type, without making the code after it unreachable to the compiler's lints.
pub fn unreachable<T>() -> T {
    unreachable!("this call only names a type")
}
