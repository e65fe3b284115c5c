//! A step's value as JSON. No message here quotes the value, since it ends up in the log.

use std::any::type_name;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

pub(super) const MAX_VALUE_BYTES: usize = 4 << 20;

/// The error ends a sentence about the step.
pub(super) fn encode(value: &impl Serialize) -> Result<Bytes, String> {
    match serde_json::to_vec(value) {
        Ok(json) if json.len() <= MAX_VALUE_BYTES => Ok(json.into()),
        Ok(json) => Err(format!("returned {} bytes of JSON, past the limit of 4 MiB", json.len())),
        Err(error) => Err(format!("returned a value that is not JSON: {error}")),
    }
}

/// As [`encode`], for a value that must not be stored unless it reads back.
pub(super) fn encode_readable<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, String> {
    let json = encode(value)?;
    decode::<T>(&json).map(|_| json)
}

pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| {
        format!(
            "has a value that does not read as `{}`: {}",
            type_name::<T>(),
            without_value(&error)
        )
    })
}

/// serde's own messages quote what they found, and then say what they expected.
fn without_value(error: &serde_json::Error) -> String {
    const QUOTING: [&str; 5] =
        ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    let text = error.to_string();
    if !error.is_data() || text.starts_with("missing field") {
        return text;
    }
    match (QUOTING.iter().find(|start| text.starts_with(**start)), text.rsplit_once(", expected "))
    {
        (Some(kind), Some((_, expected))) if !text.contains(", there are no ") => {
            format!("{kind}, expected {expected}")
        }
        _ => format!("its type refuses it at column {}", error.column()),
    }
}
