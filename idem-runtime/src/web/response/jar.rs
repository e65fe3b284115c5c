//! Keeps a replayed cookie from overwriting a newer one.
//!
//! Someone who signs in twice and then sends the first form again would get the first session's
//! cookie back, and that session is gone. So each cookie is stored with a mark of what the browser
//! held under its name at the time. A replay sets it unless the browser has got another value
//! since. The second click of a double click holds what the first did, and so gets every cookie.
//!
//! The mark is one more attribute of the stored `Set-Cookie`, and is removed on the way out.

use std::{future::poll_fn, pin::Pin};

use axum::response::Response;
use futures_util::future::BoxFuture;
use http::{
    HeaderMap, HeaderValue,
    header::{COOKIE, Entry, SET_COOKIE},
};

use super::{form, guarded::Respond};
use crate::{identity::Digest, web::request::intake::Plan};

const MARK: &[u8] = b"; idem-replaces=";

/// The cookies that a request came with.
#[derive(Clone, Default)]
pub(crate) struct Jar(Vec<HeaderValue>);

impl Jar {
    pub(crate) fn of(request: &HeaderMap) -> Self {
        Self(request.get_all(COOKIE).iter().cloned().collect())
    }

    /// `cookie` as it is to be stored.
    pub(crate) fn mark(&self, cookie: &HeaderValue) -> HeaderValue {
        let mark = self.digest(cookie.as_bytes());
        with_bytes(cookie, &[cookie.as_bytes(), MARK, mark.as_bytes()].concat())
    }

    /// `stored` as it is to be sent, unless the browser has a newer value.
    pub(crate) fn admit(&self, stored: HeaderValue) -> Option<HeaderValue> {
        let bytes = stored.as_bytes();
        let Some(at) = bytes.windows(MARK.len()).rposition(|window| window == MARK) else {
            return Some(stored);
        };
        let (cookie, mark) = (&bytes[..at], &bytes[at + MARK.len()..]);
        let (name, value) = name_and_value(cookie);
        let overwrites_nothing = self.values(name).all(|held| held == value);
        (overwrites_nothing || mark == self.digest(cookie).as_bytes())
            .then(|| with_bytes(&stored, cookie))
    }

    /// The cookie is hashed too, so that nobody who lacks it can test guesses at the old value.
    fn digest(&self, cookie: &[u8]) -> String {
        let mut digest = Digest::new();
        digest.part("cookie").part(cookie);
        for value in self.values(name_and_value(cookie).0) {
            digest.part(value);
        }
        format!("{:032x}", u128::from_be_bytes(digest.finish()))
    }

    fn values<'a>(&'a self, name: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let pairs = self.0.iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        pairs.map(name_and_value).filter(move |pair| pair.0 == name).map(|pair| pair.1)
    }
}

/// Reads the start of a `Set-Cookie`, or one pair of a `Cookie`, as a browser does.
fn name_and_value(cookie: &[u8]) -> (&[u8], &[u8]) {
    let pair = cookie.split(|byte| *byte == b';').next().unwrap_or_default();
    match pair.iter().position(|byte| *byte == b'=') {
        Some(at) => (pair[..at].trim_ascii(), pair[at + 1..].trim_ascii()),
        None => (b"", pair.trim_ascii()),
    }
}

fn with_bytes(cookie: &HeaderValue, bytes: &[u8]) -> HeaderValue {
    let mut changed = HeaderValue::from_bytes(bytes).unwrap_or_else(|_| cookie.clone());
    changed.set_sensitive(cookie.is_sensitive());
    changed
}

pub(crate) fn take_cookies(headers: &mut HeaderMap) -> Vec<HeaderValue> {
    match headers.try_entry(SET_COOKIE) {
        Ok(Entry::Occupied(cookies)) => cookies.remove_entry_mult().1.collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn add_cookies(headers: &mut HeaderMap, cookies: impl Iterator<Item = HeaderValue>) {
    for cookie in cookies {
        // Only a map with tens of thousands of names has no room.
        let _ = headers.try_append(SET_COOKIE, cookie);
    }
}

/// Serves a request, and looks after its cookies if they are replayed.
pub(crate) fn serve(
    plan: Plan,
    mut handler: Pin<Box<dyn Respond>>,
) -> BoxFuture<'static, Response> {
    let Some(jar) = plan.exchange.as_ref().and_then(|exchange| exchange.jar.get().cloned()) else {
        return form::serve(plan, handler);
    };
    let held = jar.clone();
    let marking = async move {
        let mut response = poll_fn(|context| handler.as_mut().poll_response(context)).await;
        let cookies = take_cookies(response.headers_mut());
        add_cookies(response.headers_mut(), cookies.iter().map(|cookie| held.mark(cookie)));
        response
    };
    let serving = form::serve(plan, Box::pin(marking));
    Box::pin(async move {
        let mut response = serving.await;
        let cookies = take_cookies(response.headers_mut()).into_iter();
        add_cookies(response.headers_mut(), cookies.filter_map(|cookie| jar.admit(cookie)));
        response
    })
}
