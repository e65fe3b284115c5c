//! An entry's name and bytes. Both are promised for good: a change needs a new version, and the
//! name must stay even then, or an older release would miss the entry and make a second key.

use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{JournalError, Key};

const MAGIC: &str = "idem-journal ";
const VERSION: u32 = 1;

/// A hash, so that no id can leave the directory, be too long, or meet another where names ignore
/// letter case.
pub(super) fn file_name(operation: &str) -> String {
    format!("{}.key", hex::encode(Sha256::digest(operation)))
}

pub(super) fn encode(operation: &str, key: &Key) -> String {
    let lines = format!("{MAGIC}{VERSION}\noperation {}\nkey {key}\n", Value::from(operation));
    format!("{lines}sha256 {}\n", hex::encode(Sha256::digest(&lines)))
}

pub(super) fn decode(operation: &str, bytes: &[u8], path: &Path) -> Result<Key, JournalError> {
    let text = String::from_utf8_lossy(bytes);
    let field = |line, name| text.lines().nth(line)?.strip_prefix(name);
    let version = field(0, MAGIC).and_then(|version| version.parse().ok());
    if let Some(version) = version.filter(|version| *version > VERSION) {
        return Err(JournalError::UnknownVersion { path: path.to_owned(), version });
    }
    field(2, "key ")
        .and_then(|key| key.parse().ok())
        // Writing it again checks the checksum, the operation and every other byte at once.
        .filter(|key| encode(operation, key).as_bytes() == bytes)
        .ok_or_else(|| JournalError::Damaged { path: path.to_owned() })
}
