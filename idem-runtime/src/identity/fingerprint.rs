use std::{borrow::Cow, convert::Infallible, ops::Range};

use bytes::Bytes;
use futures_util::{future::BoxFuture, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use multer::Multipart;
use percent_encoding::percent_decode;
use serde::Serialize;

use super::{Digest, json, value};
use crate::refusal::Refusal;

const JSON: &[u8] = b"application/json";

/// What a retry must repeat, as 128 bits of a hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub(crate) [u8; 16]);

impl Fingerprint {
    /// Matches every request.
    pub(crate) const NONE: Self = Self([0; 16]);

    pub(crate) fn of_value(value: impl Serialize) -> Result<Self, Refusal> {
        let mut digest = Digest::new();
        digest.part("value").part(value::encode(value, "fingerprint")?);
        Ok(Self(digest.finish()))
    }

    pub(crate) async fn of_request(query: &str, content_type: &[u8], body: &Bytes) -> Self {
        let media_type = media_type(content_type);
        let is_multipart = *media_type == *b"multipart/form-data";
        let parts = if is_multipart { hash_parts(content_type, body).await } else { None };
        Self::of_content(query, &media_type, body, parts)
    }

    /// `parts` is the hash of a well-formed multipart body.
    fn of_content(query: &str, media_type: &[u8], body: &[u8], parts: Option<[u8; 16]>) -> Self {
        let mut digest = Digest::new();
        add_pairs(digest.part("request"), query.as_bytes());
        digest.part(media_type);

        let is_json = *media_type == *JSON || media_type.ends_with(b"+json");
        if is_json
            && json::with_canonical(body, |json| _ = digest.part("json").part(json)).is_some()
        {
            return Self(digest.finish());
        }
        if *media_type == *b"application/x-www-form-urlencoded" {
            add_pairs(digest.part("form"), body);
        } else if let Some(parts) = parts {
            digest.part("multipart").part(parts);
        } else {
            digest.part("bytes").part(body);
        }
        Self(digest.finish())
    }
}

/// A `Content-Type` without its parameters or letter case.
fn media_type(content_type: &[u8]) -> Cow<'_, [u8]> {
    if content_type == JSON {
        return JSON.into();
    }
    let bare = content_type.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii();
    match bare.iter().any(u8::is_ascii_uppercase) {
        true => bare.to_ascii_lowercase().into(),
        false => bare.into(),
    }
}

/// Adds URL-encoded pairs in the order of their names. They are decoded to bytes, because decoding
/// to text would turn `%FE` and `%FF` into the same character.
fn add_pairs(digest: &mut Digest, encoded: &[u8]) {
    if encoded.is_empty() {
        digest.count(0);
        return;
    }
    let mut decoded = Vec::with_capacity(encoded.len());
    let mut decode = |text: &[u8]| -> Range<usize> {
        let start = decoded.len();
        for (at, word) in text.split(|byte| *byte == b'+').enumerate() {
            decoded.extend((at > 0).then_some(b' '));
            decoded.extend(percent_decode(word));
        }
        start..decoded.len()
    };
    let mut pairs: Vec<_> = encoded
        .split(|byte| *byte == b'&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| {
            let mut halves = pair.splitn(2, |byte| *byte == b'=');
            [(); 2].map(|()| decode(halves.next().unwrap_or_default()))
        })
        .collect();
    // A stable sort keeps the order of a repeated name's values.
    pairs.sort_by_key(|[name, _]| &decoded[name.clone()]);
    digest.count(pairs.len());
    for half in pairs.into_iter().flatten() {
        digest.part(&decoded[half]);
    }
}

/// Hashes a multipart form without its boundary. `None` if it is malformed.
///
/// Boxed, so that no handler's future has to hold the parser or be compiled with it.
fn hash_parts<'a>(content_type: &'a [u8], body: &'a Bytes) -> BoxFuture<'a, Option<[u8; 16]>> {
    Box::pin(async move {
        let boundary = multer::parse_boundary(str::from_utf8(content_type).ok()?).ok()?;
        let mut form = Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
        let mut digest = Digest::new();
        while let Some(part) = form.next_field().await.ok()? {
            let header = |name| part.headers().get(name).map_or(&[][..], |value| value.as_bytes());
            let disposition = header(CONTENT_DISPOSITION);
            // The parser drops a file name that is not UTF-8, and does not know `filename*`.
            let understood = str::from_utf8(disposition).is_ok_and(|text| !text.contains("*="));
            digest.part(part.name()?).part(if understood { &[] } else { disposition });
            digest.count(part.file_name().iter().len()).part(part.file_name().unwrap_or_default());
            digest.part(media_type(header(CONTENT_TYPE)));
            digest.part(part.bytes().await.ok()?);
        }
        Some(digest.finish())
    })
}
