//! Reads the W3C trace context of the request that begins an operation.

use http::HeaderMap;

/// The `traceparent` header as version 00 spells it, if the request has exactly one and that is valid.
pub(super) fn traceparent(headers: &HeaderMap) -> Option<String> {
    let mut values = headers.get_all("traceparent").iter();
    let (Some(value), None) = (values.next(), values.next()) else { return None };
    let fields: Vec<_> = value.to_str().ok()?.splitn(5, '-').collect();
    let [version, trace, parent, flags, ref more @ ..] = fields[..] else { return None };
    let is_hex = |text: &str, digits: usize| {
        text.len() == digits && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |text: &str, digits| is_hex(text, digits) && text.bytes().any(|it| it != b'0');
    // A later version may add fields.
    let is_known = is_hex(version, 2) && version != "ff" && (version != "00" || more.is_empty());
    (is_known && is_id(trace, 32) && is_id(parent, 16) && is_hex(flags, 2))
        .then(|| format!("00-{trace}-{parent}-{flags}"))
}
