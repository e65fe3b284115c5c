//! Strings in canonical form, and the order of member names.

use std::cmp::Ordering;

/// Copies the string whose opening quote came just before `text`, and returns what follows it.
pub(super) fn rewrite<'a>(mut text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    out.push(b'"');
    loop {
        let (plain, rest) = text.split_at(plain_length(text));
        out.extend_from_slice(plain);
        text = match rest {
            [b'"', rest @ ..] => {
                out.push(b'"');
                return Some(rest);
            }
            [b'\\', escape @ (b'"' | b'\\' | b'b' | b'f' | b'n' | b'r' | b't'), rest @ ..] => {
                out.extend_from_slice(&[b'\\', *escape]);
                rest
            }
            [b'\\', b'/', rest @ ..] => {
                out.push(b'/');
                rest
            }
            _ => {
                let (character, rest) = unicode_escape(rest)?;
                push(character, out);
                rest
            }
        };
    }
}

/// How many bytes come before the first quote, backslash or control character.
#[inline(always)]
pub(super) fn plain_length(text: &[u8]) -> usize {
    const EACH: u64 = u64::from_le_bytes([1; 8]);
    // Sets the top bit of the first byte below `limit`, and of no byte before it.
    let below = |word: u64, limit: u64| word.wrapping_sub(EACH * limit) & !word & (EACH << 7);
    let equal = |word: u64, byte: u8| below(word ^ (EACH * u64::from(byte)), 1);

    let (words, tail) = text.as_chunks();
    for (at, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let stops = below(word, 0x20) | equal(word, b'"') | equal(word, b'\\');
        if stops != 0 {
            return at * 8 + stops.trailing_zeros() as usize / 8;
        }
    }
    let plain = tail.iter().take_while(|byte| !matches!(byte, ..0x20 | b'"' | b'\\'));
    words.len() * 8 + plain.count()
}

/// Reads `\uXXXX`, or two of them that form a surrogate pair.
fn unicode_escape(text: &[u8]) -> Option<(char, &[u8])> {
    let (first, rest) = code_unit(text)?;
    if let Some(character) = char::from_u32(first.into()) {
        return Some((character, rest));
    }
    let (second, rest) = code_unit(rest)?;
    Some((char::decode_utf16([first, second]).next()?.ok()?, rest))
}

fn code_unit(text: &[u8]) -> Option<(u16, &[u8])> {
    let (digits, rest) = text.strip_prefix(b"\\u")?.split_first_chunk::<4>()?;
    let add = |unit: u16, digit: &u8| Some(unit << 4 | char::from(*digit).to_digit(16)? as u16);
    Some((digits.iter().try_fold(0, add)?, rest))
}

/// The characters that have a two-character escape, each with its letter.
const SHORT_ESCAPES: [(u8, u8); 7] =
    [(b'"', b'"'), (b'\\', b'\\'), (8, b'b'), (12, b'f'), (10, b'n'), (13, b'r'), (9, b't')];

fn push(character: char, out: &mut Vec<u8>) {
    let mut buffer = [0; 4];
    let bytes = character.encode_utf8(&mut buffer).as_bytes();
    match SHORT_ESCAPES.iter().find(|(byte, _)| *byte == bytes[0]) {
        Some((_, letter)) => out.extend_from_slice(&[b'\\', *letter]),
        None if character < ' ' => {
            let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            out.extend_from_slice(&[
                b'\\',
                b'u',
                b'0',
                b'0',
                hex(bytes[0] >> 4),
                hex(bytes[0] & 15),
            ]);
        }
        None => out.extend_from_slice(bytes),
    }
}

/// Bytes that sort as the UTF-16 code units of the canonical string at the start of `text` do.
fn sorting_bytes(text: &[u8]) -> impl Iterator<Item = u8> {
    let mut text = text.get(1..).unwrap_or_default();
    std::iter::from_fn(move || {
        let byte;
        (byte, text) = match text {
            [] | [b'"', ..] => return None,
            [b'\\', b'u', ..] => code_unit(text).map(|(unit, rest)| (unit as u8, rest))?,
            [b'\\', letter, rest @ ..] => {
                (SHORT_ESCAPES.iter().find(|(_, known)| known == letter)?.0, rest)
            }
            // UTF-8 and UTF-16 agree, except that U+E000 to U+FFFF follow the surrogate pairs.
            [lead @ (0xEE | 0xEF), rest @ ..] => (lead + 0x10, rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        Some(byte)
    })
}

/// What makes a member's name quick to sort.
pub(super) struct Name {
    /// The first eight [`sorting_bytes`], which settle most comparisons.
    lead: u64,
    /// Its length, if it sorts as its own bytes do. Nearly every name does.
    plain: Option<u32>,
}

impl Name {
    /// `quoted` is a canonical string.
    pub(super) fn new(quoted: &[u8]) -> Self {
        let text = &quoted[1..quoted.len() - 1];
        match text.iter().fold(true, |so_far, b| so_far & !matches!(b, b'\\' | 0xEE..)) {
            true => Self::plain(text, text.len()),
            false => Self { lead: lead(sorting_bytes(quoted)), plain: None },
        }
    }

    /// The first `length` bytes of `text`, which sort as they are.
    #[inline(always)]
    pub(super) fn plain(text: &[u8], length: usize) -> Self {
        let lead = match text.first_chunk() {
            Some(word) if length < 8 => u64::from_be_bytes(*word) & !(u64::MAX >> (8 * length)),
            Some(word) => u64::from_be_bytes(*word),
            None => lead(text[..length].iter().copied()),
        };
        Self { lead, plain: u32::try_from(length).ok() }
    }

    /// `texts` gives text that starts with each of the two names.
    #[inline(always)]
    pub(super) fn compare<'a>(&self, other: &Self, texts: impl Fn() -> [&'a [u8]; 2]) -> Ordering {
        self.lead.cmp(&other.lead).then_with(|| self.compare_whole(other, texts()))
    }

    #[inline(never)]
    fn compare_whole(&self, other: &Self, [a, b]: [&[u8]; 2]) -> Ordering {
        match (self.plain, other.plain) {
            (Some(m), Some(n)) => a[1..][..m as usize].cmp(&b[1..][..n as usize]),
            _ => sorting_bytes(a).cmp(sorting_bytes(b)),
        }
    }
}

fn lead(bytes: impl Iterator<Item = u8>) -> u64 {
    let shifted = bytes.zip((0..8).rev());
    shifted.fold(0, |lead, (byte, place)| lead | u64::from(byte) << (8 * place))
}
