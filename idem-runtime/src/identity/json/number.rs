//! Numbers in the layout that ECMAScript prints, with every digit kept.

use std::io::Write;

/// ECMAScript writes a number without an exponent while its decimal point stands this many places
/// after its first significant digit.
const PLAIN: std::ops::RangeInclusive<i64> = -5..=21;

/// Copies the number at the start of `text`, and returns what follows it.
pub(super) fn rewrite<'a>(text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (whole, rest) = digits(unsigned)?;
    if let [b'0', _, ..] = whole {
        return None;
    }
    let (fraction, rest) = match rest {
        [b'.', rest @ ..] => digits(rest)?,
        _ => (&[][..], rest),
    };
    let (exponent, rest) = match rest {
        [b'e' | b'E', rest @ ..] => exponent(rest).map(|(power, rest)| (Some(power), rest))?,
        _ => (None, rest),
    };

    let is_canonical = exponent.is_none()
        && whole != b"0"
        && PLAIN.contains(&(whole.len() as i64))
        && !fraction.ends_with(b"0");
    if is_canonical {
        out.extend_from_slice(&text[..text.len() - rest.len()]);
    } else {
        lay_out(unsigned.len() < text.len(), whole, fraction, exponent.unwrap_or(0), out)?;
    }
    Some(rest)
}

fn digits(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then(|| text.split_at(count))
}

/// An exponent beyond `i64` counts as malformed.
fn exponent(text: &[u8]) -> Option<(i64, &[u8])> {
    let sign = usize::from(matches!(text, [b'+' | b'-', ..]));
    let (digits, rest) = digits(&text[sign..])?;
    Some((str::from_utf8(&text[..sign + digits.len()]).ok()?.parse().ok()?, rest))
}

fn lay_out(
    negative: bool,
    whole: &[u8],
    fraction: &[u8],
    exponent: i64,
    out: &mut Vec<u8>,
) -> Option<()> {
    let all = || whole.iter().chain(fraction);
    let leading = all().take_while(|digit| **digit == b'0').count();
    if leading == whole.len() + fraction.len() {
        out.push(b'0');
        return Some(());
    }
    let trailing = all().rev().take_while(|digit| **digit == b'0').count();
    let count = whole.len() + fraction.len() - leading - trailing;
    let point = exponent.checked_add(whole.len() as i64 - leading as i64)?;

    out.extend(negative.then_some(b'-'));
    if PLAIN.contains(&point) && point <= 0 {
        out.extend_from_slice(&b"0.00000"[..2 + point.unsigned_abs() as usize]);
    }
    let start = out.len();
    out.extend(all().skip(leading).take(count));
    if !PLAIN.contains(&point) {
        if count > 1 {
            out.insert(start + 1, b'.');
        }
        write!(out, "e{:+}", point.checked_sub(1)?).ok()?;
    } else if let Ok(point @ 1..) = usize::try_from(point) {
        match point < count {
            true => out.insert(start + point, b'.'),
            false => out.resize(start + point, b'0'),
        }
    }
    Some(())
}
