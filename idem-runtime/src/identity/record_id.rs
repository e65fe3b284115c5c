use std::{borrow::Cow, fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use uuid::Uuid;

use super::{Caller, Digest, Key, Scope};
use crate::refusal::Refusal;

/// The name of a record in a store: 128 bits of a hash over the caller, the route and the key.
///
/// It prints as hexadecimal, as it does in logs, and parses from that or from the UUID that
/// PostgreSQL shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId([u8; 16]);

/// The text is no [`RecordId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record's id is 32 hexadecimal digits")]
#[non_exhaustive]
pub struct ParseIdError;

/// All that follows from who uses which key on what.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) id: RecordId,
    pub(crate) caller: Caller,
    pub(crate) secret: KeySecret,
}

/// The other half of the hash that gives a record's id. The store never sees it, and it takes the
/// client's key to compute.
#[derive(Clone, Copy)]
pub(crate) struct KeySecret(pub(crate) [u8; 16]);

/// What a key is used on.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Request { method: &'a str, path: &'a str },
    Once { name: &'a str },
}

impl RecordId {
    /// The id that has these bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The bytes to use as a key in a store. They are evenly spread.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }

    pub(crate) fn random() -> Self {
        Self(rand::random())
    }
}

impl Identity {
    /// For work whose key is not known here, or that has none.
    pub(crate) fn keyless(id: RecordId, caller: Caller) -> Self {
        Self { id, caller, secret: KeySecret(rand::random()) }
    }

    pub(crate) fn new(
        namespace: &str,
        scope: &Scope,
        target: Target,
        key: &Key,
    ) -> Result<Self, Refusal> {
        let mut digest = Digest::new();
        scope.add_to(digest.part(namespace))?;
        match target {
            Target::Request { method, path } => digest.part(method).part(unescaped(path)),
            // No request has an empty method.
            Target::Once { name } => digest.part("").part(name),
        };
        digest.part(key.as_bytes());
        let [id, secret] = digest.halves();
        Ok(Self {
            id: RecordId(id),
            caller: Caller::new(namespace, scope)?,
            secret: KeySecret(secret),
        })
    }
}

/// Gives every spelling of a path one form. Only `/` and `%` within a segment stay escaped.
fn unescaped(path: &str) -> Cow<'_, [u8]> {
    if !path.contains('%') {
        return path.as_bytes().into();
    }
    let mut plain = Vec::with_capacity(path.len());
    for segment in path.split('/') {
        for byte in percent_decode_str(segment) {
            match byte {
                b'/' => plain.extend(b"%2F"),
                b'%' => plain.extend(b"%25"),
                _ => plain.push(byte),
            }
        }
        plain.push(b'/');
    }
    plain.pop();
    plain.into()
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecordId({self})")
    }
}

impl FromStr for RecordId {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        Uuid::try_parse(text.trim()).map(|id| Self(id.into_bytes())).map_err(|_| ParseIdError)
    }
}

impl Serialize for RecordId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for RecordId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
