//! Which requests are copies of one another.
//!
//! Everything hashed here is part of the stored format, so a change would orphan live records.

mod digest;
mod fingerprint;
pub(crate) mod json;
mod key;
mod record_id;
mod scope;
mod secret;
mod value;

#[cfg(test)]
mod tests;

pub(crate) use self::{
    digest::Digest,
    record_id::{Identity, KeySecret, Target},
    scope::Caller,
    secret::{Masked, Secrets},
};
pub use self::{
    fingerprint::Fingerprint,
    key::Key,
    record_id::{ParseIdError, RecordId},
    scope::{Scope, TenantScope, UserScope},
};
