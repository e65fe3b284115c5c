//! Turns the app's `Serialize` values into the bytes that stand for them.

use std::io;

use serde::Serialize;
use serde_json::Value;
use smallvec::SmallVec;

use super::json;
use crate::{refusal::Refusal, telemetry};

/// Canonical JSON. A UUID in quotes fits without an allocation.
pub(super) type Encoded = SmallVec<[u8; 40]>;

struct Writer(Encoded);

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match bytes {
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The canonical JSON of `value`. `role` names the value in the log if it has none.
pub(super) fn encode(value: impl Serialize, role: &'static str) -> Result<Encoded, Refusal> {
    let mut writer = Writer(Encoded::new());
    settle(serde_json::to_writer(&mut writer, &value).map(|()| writer.0), role)
}

/// The part of [`encode`] that is compiled once, and not for each type.
fn settle(json: serde_json::Result<Encoded>, role: &'static str) -> Result<Encoded, Refusal> {
    let canonical = match json {
        // serde_json already writes strings as RFC 8785 does.
        Ok(text) if text.starts_with(b"\"") => Some(text),
        Ok(text) => json::with_canonical(&text, Encoded::from_slice),
        // The error's message could quote the value, so it stays out of the log.
        Err(_) => None,
    };
    canonical.ok_or_else(|| {
        telemetry::misconfigured(format_args!(
            "the {role} cannot be written as JSON: use a string, a number or a tuple of them"
        ))
    })
}

/// Whether `json` has nothing but holes.
pub(super) fn is_blank(json: &[u8]) -> bool {
    fn is_all_holes(value: &Value) -> bool {
        match value {
            Value::Null => true,
            Value::String(text) => text.is_empty(),
            Value::Array(parts) => parts.iter().all(is_all_holes),
            Value::Object(members) => members.values().all(is_all_holes),
            Value::Bool(_) | Value::Number(_) => false,
        }
    }

    is_missing(json) && serde_json::from_slice(json).is_ok_and(|value| is_all_holes(&value))
}

/// Whether `json` identifies nothing. A tuple or struct with a hole counts: in `(host, None)`, the
/// part that tells callers apart is the one that is missing.
pub(super) fn is_missing(json: &[u8]) -> bool {
    fn has_hole(value: &Value) -> bool {
        match value {
            Value::Null => true,
            Value::String(text) => text.is_empty(),
            Value::Array(parts) => parts.is_empty() || parts.iter().any(has_hole),
            Value::Object(members) => members.is_empty() || members.values().any(has_hole),
            Value::Bool(_) | Value::Number(_) => false,
        }
    }

    match json {
        b"null" | b"\"\"" => true,
        [b'[' | b'{', ..] => serde_json::from_slice(json).map_or(true, |tuple| has_hole(&tuple)),
        _ => false,
    }
}
