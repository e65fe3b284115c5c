//! The ways to make a key.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use http::{HeaderName, HeaderValue};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::identity::json;

const LONGEST: usize = 255;

/// An idempotency key. Make one for each operation, and send it with every try.
///
/// It converts to a header's value, and to and from text for your own storage.
///
/// ```
/// use idem_runtime::client::Key;
///
/// let key = Key::random();
/// let request = http::Request::post("/orders").header(Key::HEADER, &key).body(())?;
/// assert_eq!(key.as_str().parse::<Key>()?, key);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(String);

/// Why a [`Key`] could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The text is not a key.
    #[error("the idempotency key is invalid: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The rule that it breaks.
        reason: &'static str,
    },

    /// The payload has no canonical JSON.
    #[error("no key can be derived from the payload: {reason}")]
    #[non_exhaustive]
    Payload {
        /// What stands in the way.
        reason: String,
    },

    /// The window is zero.
    #[error("no key can be derived with a window of zero")]
    ZeroWindow,

    /// The time is before the Unix epoch.
    #[error("no key can be derived at a time before 1970")]
    BeforeEpoch,
}

impl Key {
    /// `Idempotency-Key`, the header that carries a key unless an API names another.
    pub const HEADER: HeaderName = HeaderName::from_static("idempotency-key");

    /// A UUID v4. This is the recommended way to make a key.
    pub fn random() -> Self {
        Self(uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string())
    }

    /// A key computed from the request, for a client that cannot store one: the hex SHA-256 of
    /// `tenant|canonical JSON|floor(Unix time / window)`.
    ///
    /// Canonical JSON is RFC 8785, except that numbers keep their exact value. Members count at
    /// every depth and in any order. Arrays keep their order, so avoid a `HashSet`.
    ///
    /// Prefer [`random`](Self::random), because this method has two weaknesses:
    ///
    /// - Two identical requests that are both intended, in one time bucket, merge into one.
    /// - A retry that derives its key again after a bucket's edge gets a new key and runs again,
    ///   even if only a second has passed.
    pub fn derived(
        tenant: &str,
        payload: &(impl Serialize + ?Sized),
        window: Duration,
    ) -> Result<Self, KeyError> {
        Self::derived_at(tenant, payload, window, SystemTime::now())
    }

    /// As [`derived`](Self::derived), at a given time. A time that belongs to the operation, such
    /// as when its job was queued, gives the same key however late the retry is.
    ///
    /// ```
    /// use std::time::{Duration, UNIX_EPOCH};
    /// use idem_runtime::client::Key;
    ///
    /// let invoice = serde_json::json!({ "currency": "EUR", "amount": 1200 });
    /// let queued = UNIX_EPOCH + Duration::from_secs(1_798_214_400);
    /// let key = Key::derived_at("acme", &invoice, Duration::from_secs(300), queued)?;
    /// assert_eq!(key.as_str(), "a77e2d9fc03cf1618934d98e53ece23905b558a388b00acf2e30141d643a6a9e");
    /// # Ok::<(), idem_runtime::client::KeyError>(())
    /// ```
    pub fn derived_at(
        tenant: &str,
        payload: &(impl Serialize + ?Sized),
        window: Duration,
        time: SystemTime,
    ) -> Result<Self, KeyError> {
        let unix = time.duration_since(SystemTime::UNIX_EPOCH).or(Err(KeyError::BeforeEpoch))?;
        let bucket = unix.as_nanos().checked_div(window.as_nanos()).ok_or(KeyError::ZeroWindow)?;
        let text = serde_json::to_vec(payload)
            .map_err(|error| KeyError::Payload { reason: error.to_string() })?;
        let canonical = json::canonical(&text).ok_or_else(|| KeyError::Payload {
            reason: "its JSON repeats a member, or is more than 128 levels deep".into(),
        })?;
        // A `|` in the tenant is harmless: JSON has one only inside a string, and what follows it
        // there has an odd number of quotes, so it is no other payload.
        let hash = Sha256::new()
            .chain_update(format!("{tenant}|"))
            .chain_update(canonical)
            .chain_update(format!("|{bucket}"));
        Ok(Self(hex::encode(hash.finalize())))
    }

    /// The key as it is sent.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Takes 1 to 255 printable ASCII characters. White space around them is dropped, as HTTP drops it.
impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim_ascii();
        let reason = if text.is_empty() {
            "it is empty"
        } else if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            "it has a character that is not printable ASCII"
        } else if text.len() > LONGEST {
            "it is longer than 255 characters"
        } else if text.starts_with('"') {
            "it opens with a quote, which a server would take for the header's own syntax"
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(KeyError::Invalid { reason })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<&Key> for HeaderValue {
    fn from(key: &Key) -> Self {
        Self::from_str(&key.0).expect("every way to make a key gives printable ASCII")
    }
}

impl From<Key> for HeaderValue {
    fn from(key: Key) -> Self {
        Self::from(&key)
    }
}
