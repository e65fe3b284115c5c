//! A stored response's status and headers.

use bytes::{Buf, BufMut, Bytes};
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, LOCATION, SET_COOKIE},
};

use super::{Writer, seal, take};
use crate::identity::KeySecret;

// The word that holds a status has six bits to spare. They name a common content type and say
// whether other headers follow, so that a plain JSON response needs no list of headers.
const STATUS_MASK: u16 = 0x03FF;
const TYPE_SHIFT: u16 = 10;
const HAS_HEADERS: u16 = 0x8000;
const COMMON_TYPES: [&str; 5] = [
    "application/json",
    "text/plain; charset=utf-8",
    "text/html; charset=utf-8",
    "application/octet-stream",
    "application/problem+json",
];

/// A note that a handler ran must fit any store, so it leaves out a longer `Location`.
const MAX_NOTED_LOCATION: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

/// A status and headers, encoded.
pub(super) struct Head {
    pub(super) word: u16,
    pub(super) listed: Vec<u8>,
    /// The headers and the body are within the limit. Otherwise only `Location` is listed.
    pub(super) is_whole: bool,
}

impl Head {
    pub(super) fn new<'a>(
        writer: Writer,
        status: StatusCode,
        headers: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        body_bytes: Option<usize>,
    ) -> Self {
        let mut room = body_bytes.and_then(|bytes| writer.limit.checked_sub(bytes));
        let (mut word, mut listed) = (status.as_u16(), Vec::new());
        let (mut is_first_type, mut location) = (true, None);
        for (name, value) in headers {
            if name == LOCATION && value.len() <= MAX_NOTED_LOCATION {
                location = location.or(Some(value));
            }
            if name == CONTENT_TYPE
                && std::mem::take(&mut is_first_type)
                && let Some(at) = COMMON_TYPES.iter().position(|common| value == common)
            {
                word |= (at as u16 + 1) << TYPE_SHIFT;
                continue;
            }
            room = room.and_then(|room| room.checked_sub(name.as_str().len() + value.len()));
            match room {
                Some(_) if name == SET_COOKIE => {
                    list(
                        &mut listed,
                        name,
                        &seal::cookie(writer.identity.secret, value.as_bytes()),
                    );
                }
                Some(_) => list(&mut listed, name, value.as_bytes()),
                None => {}
            }
        }
        if room.is_none() {
            (word, listed) = (status.as_u16(), Vec::new());
            location.inspect(|location| list(&mut listed, &LOCATION, location.as_bytes()));
        }
        if !listed.is_empty() {
            word |= HAS_HEADERS;
            listed.put_u16(0);
        }
        Self { word, listed, is_whole: room.is_some() }
    }
}

fn list(listed: &mut Vec<u8>, name: &HeaderName, value: &[u8]) {
    // `http` keeps a name under 64 KiB.
    listed.put_u16(name.as_str().len() as u16);
    listed.put_slice(name.as_ref());
    listed.put_u32(value.len() as u32);
    listed.put_slice(value);
}

impl Answer {
    /// `cookie_secret` is `None` for format 1, which has its cookies in the clear.
    pub(super) fn decode(mut bytes: Bytes, cookie_secret: Option<KeySecret>) -> Option<Self> {
        let word = bytes.try_get_u16().ok()?;
        let status = StatusCode::from_u16(word & STATUS_MASK).ok()?;
        let mut headers = HeaderMap::new();
        if let Some(at) = usize::from((word & !HAS_HEADERS) >> TYPE_SHIFT).checked_sub(1) {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(COMMON_TYPES.get(at)?));
        }
        if word & HAS_HEADERS != 0 {
            while let length @ 1.. = bytes.try_get_u16().ok()? {
                let name = HeaderName::from_bytes(&take(&mut bytes, length.into())?).ok()?;
                let length = bytes.try_get_u32().ok()?.try_into().ok()?;
                let mut value = take(&mut bytes, length)?;
                if let Some(secret) = cookie_secret.filter(|_| name == SET_COOKIE) {
                    let Some(cookie) = seal::open_cookie(secret, &value) else { continue };
                    value = cookie;
                }
                headers.try_append(name, HeaderValue::from_maybe_shared(value).ok()?).ok()?;
            }
        }
        Some(Self { status, headers, body: bytes })
    }
}
