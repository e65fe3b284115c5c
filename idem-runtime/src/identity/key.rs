use std::borrow::Cow;

use serde::Serialize;
use sfv::{List, ListEntry, Parser};

use super::{
    Fingerprint,
    value::{self, Encoded},
};
use crate::refusal::Refusal;

/// For a header. Only a hash is stored, so any other key may be of any length.
const LONGEST: usize = 255;

const EMPTY: Refusal = invalid("it is empty");
const TOO_LONG: Refusal = invalid("it is longer than 255 bytes");
const NOT_PRINTABLE: Refusal = invalid("it has a character that is not printable ASCII");
const BADLY_QUOTED: Refusal = invalid("it opens with a quote but is not one quoted string");
const SEVERAL: Refusal = invalid("the header has two different values");

const fn invalid(reason: &'static str) -> Refusal {
    Refusal::KeyInvalid { reason }
}

/// A key as it is hashed: its canonical JSON, so that a header and an expression that give the
/// same text give the same key.
#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub struct Key(Encoded);

impl Key {
    /// The key in a header's lines, or `None` if there are none.
    pub(crate) fn from_lines<'a>(
        lines: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Option<Self>, Refusal> {
        the_same(lines.map(Self::from_line))
    }

    fn from_line(line: &[u8]) -> Result<Self, Refusal> {
        let line = line.trim_ascii();
        if !is_bare(line) {
            return Self::from_value(text_of(line)?);
        }
        let mut quoted = Encoded::from_elem(b'"', line.len() + 2);
        quoted[1..=line.len()].copy_from_slice(line);
        Ok(Self(quoted))
    }

    pub(crate) fn from_value(key: impl Serialize) -> Result<Self, Refusal> {
        Self::from_json(value::encode(key, "key")?)
    }

    /// `None` if no part of the key is there. A key that lacks only some parts is refused.
    pub(crate) fn unless_blank(key: impl Serialize) -> Result<Option<Self>, Refusal> {
        let json = value::encode(key, "key")?;
        (!value::is_blank(&json)).then(|| Self::from_json(json)).transpose()
    }

    fn from_json(json: Encoded) -> Result<Self, Refusal> {
        if value::is_missing(&json) {
            return Err(Refusal::KeyMissing { header: None });
        }
        Ok(Self(json))
    }

    /// No JSON starts with `#`, so no client can choose a key that equals a derived one.
    pub(crate) fn derived(fingerprint: Fingerprint) -> Self {
        Self(std::iter::once(b'#').chain(fingerprint.0).collect())
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// True only of a valid key that needs no unquoting, splitting or escaping. Nearly all are such.
fn is_bare(line: &[u8]) -> bool {
    let is_plain = |byte: u8| matches!(byte, b'-'..=b'~') & (byte != b'\\');
    (1..=LONGEST).contains(&line.len()) && line.iter().fold(true, |all, byte| all & is_plain(*byte))
}

fn text_of(line: &[u8]) -> Result<Cow<'_, str>, Refusal> {
    let line = str::from_utf8(line).map_err(|_| NOT_PRINTABLE)?;
    if !line.bytes().fold(true, |printable, byte| printable & matches!(byte, b' '..=b'~')) {
        return Err(NOT_PRINTABLE);
    }
    let text = if line.starts_with('"') { Cow::Owned(unquote(line)?) } else { unjoin(line).into() };
    match text.len() {
        0 => Err(EMPTY),
        1..=LONGEST => Ok(text),
        _ => Err(TOO_LONG),
    }
}

/// Reads an RFC 9651 string. It is parsed as a list, since a proxy may join repeated lines.
fn unquote(line: &str) -> Result<String, Refusal> {
    let list: List = Parser::new(line).parse().map_err(|_| BADLY_QUOTED)?;
    let strings = list.iter().map(|entry| match entry {
        ListEntry::Item(item) => item.bare_item.as_string().ok_or(BADLY_QUOTED),
        ListEntry::InnerList(_) => Err(BADLY_QUOTED),
    });
    Ok(the_same(strings)?.ok_or(EMPTY)?.as_str().to_owned())
}

/// `fetch` and proxies turn a header that was set twice into `abc, abc`. Any other text with a
/// comma is one key.
fn unjoin(line: &str) -> &str {
    match line.split_once(',') {
        Some((first, _)) if line.split(", ").all(|copy| copy == first) => first,
        _ => line,
    }
}

fn the_same<T: PartialEq>(
    mut values: impl Iterator<Item = Result<T, Refusal>>,
) -> Result<Option<T>, Refusal> {
    let Some(first) = values.next().transpose()? else { return Ok(None) };
    for other in values {
        if other? != first {
            return Err(SEVERAL);
        }
    }
    Ok(Some(first))
}
