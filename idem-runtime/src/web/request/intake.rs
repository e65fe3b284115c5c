//! Reads a request's key and fingerprint before the handler's extractors consume it.
//!
//! A fault that is found here is only noted. The extractors still run, and their rejection wins.

use std::{error::Error, sync::Arc, time::Duration};

use axum::{
    BoxError, RequestExt,
    body::Body,
    extract::{MatchedPath, OriginalUri, Request},
};
use bytes::{Buf, Bytes};
use futures_util::{future::BoxFuture, stream};
use http::{HeaderName, HeaderValue, Method, Uri, header::CONTENT_TYPE};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, LengthLimitError, StreamBody};

use super::{counted, upload::Upload};
use crate::{
    engine::{
        Task,
        policy::{self, Policy},
    },
    identity::{Caller, Fingerprint, Identity, Key, Scope, Target},
    refusal::Refusal,
    telemetry::{self, Observer},
    web::{
        exchange::{self, Exchange, Stage, UnderRouterLayer},
        needs_no_key,
        options::{
            self,
            rules::{
                Cookies, Durations, FingerprintSource, KeyMode, KeySource, OnMissingKey, Rules,
            },
        },
        response::{cookie_layer::Relay, form, jar::Jar, problem::Audience},
    },
};

static USUAL_HEADER: HeaderName = HeaderName::from_static("idempotency-key");

/// What the request itself says.
pub struct Intake(Box<Read>);

struct Read {
    exchange: Option<Arc<Exchange>>,
    rules: Rules,
    observer: Observer,
    is_safe: bool,
    audience: Audience,
    relay: Option<Relay>,
    /// `None` for a request that needs no protection.
    found: Result<Option<Found>, Refusal>,
}

struct Found {
    method: Method,
    uri: Uri,
    /// The value of the `path` option, which stands in for the URI's.
    path: Option<String>,
    key: Option<Key>,
    fingerprint: Fingerprint,
}

/// The request with what the handler's arguments add: all that is needed to serve it.
pub struct Plan {
    pub(crate) exchange: Option<Arc<Exchange>>,
    pub(crate) observer: Observer,
    pub(crate) action: Action,
    /// The method passes straight through. Any other request without a key still has effects.
    pub(crate) is_safe: bool,
    pub(crate) audience: Audience,
    pub(crate) cookies: Cookies,
    /// Set if cookies are replayed, and the request came through the cookie layer.
    pub(crate) relay: Option<Relay>,
}

pub(crate) enum Action {
    Protect(Task),
    /// The policy still decides how a `Tx` ends.
    Bypass(Policy, Caller),
    Refuse(Refusal),
}

impl Intake {
    pub(crate) fn of_head(request: &mut Request, rules: &Rules) -> Self {
        let exchange = Exchange::enter(request.extensions_mut(), Stage::Last).cloned();
        let extensions = request.extensions();
        if let Some(exchange) = &exchange {
            exchange.keep_head(request.method(), request.uri(), request.headers(), extensions);
        }
        let observer = Observer::new(|| extensions.get().map_or("", MatchedPath::as_str));
        // CONNECT opens a tunnel, such as a WebSocket over HTTP/2, and a tunnel cannot be replayed.
        let is_safe = needs_no_key(request.method()) || request.method() == Method::CONNECT;
        let relay = (rules.cookies == Cookies::Replay).then(|| extensions.get().cloned()).flatten();
        if let Some(exchange) = exchange.as_ref().filter(|_| rules.cookies == Cookies::Replay) {
            // Middleware may have changed the header since the cookie layer saw it.
            let jar = || relay.as_ref().map_or_else(|| Jar::of(request.headers()), Relay::jar);
            exchange.jar.get_or_init(jar);
        }
        let audience = Audience::of(rules.preset, request.headers());
        if let Some(exchange) = exchange.as_ref().filter(|_| audience == Audience::Person)
            && let Some(source) = form::source(request.headers())
        {
            exchange.form_source.get_or_init(|| source);
        }
        let found = if extensions.get::<UnderRouterLayer>().is_some() {
            Err(telemetry::misconfigured(
                "the route is protected twice: move it out from under the router layer",
            ))
        } else if is_safe {
            Ok(None)
        } else if exchange.is_none() {
            Err(exchange::missing_layer())
        } else {
            find(request, rules)
        };
        Self(Box::new(Read { exchange, rules: *rules, observer, is_safe, audience, relay, found }))
    }

    /// Buffers the body if the fingerprint needs it, and otherwise watches it.
    ///
    /// Every handler's future holds this one and is compiled with it. So its work is in plain
    /// functions, and its rare waits are boxed.
    pub(crate) async fn read_body(&mut self, request: &mut Request) {
        let Read { exchange: Some(exchange), rules, found, .. } = &mut *self.0 else { return };
        if let (Ok(Some(protected)), FingerprintSource::Request) = (&mut *found, rules.fingerprint)
        {
            match buffer(request).await {
                Ok(body) => {
                    let content_type = request.headers().get(CONTENT_TYPE);
                    let content_type = content_type.map_or(&[][..], HeaderValue::as_bytes);
                    let query = protected.uri.query().unwrap_or_default();
                    protected.fingerprint =
                        Fingerprint::of_request(query, content_type, &body).await;
                    exchange.count_body(body.len());
                    *request.body_mut() = body.into();
                    return;
                }
                Err(refusal) => *found = Err(refusal),
            }
        }
        watch_body(request, exchange, matches!(found, Ok(None)));
    }

    /// Whether the request runs unprotected, whoever sent it.
    pub(crate) fn passes_through(&self) -> bool {
        matches!(self.0.found, Ok(None))
    }

    /// False if the request passes through or is refused, whoever sent it.
    pub(crate) fn needs_identity(&self) -> bool {
        matches!(self.0.found, Ok(Some(_)))
    }

    /// Refuses a request that would otherwise be protected.
    pub(crate) fn refuse(&mut self, refusal: Refusal) {
        if self.needs_identity() {
            self.0.found = Err(refusal);
        }
    }

    /// Takes the value of the `key` expression, which is `None` if no part of it is there.
    pub(crate) fn computed_key(&mut self, key: Result<Option<Key>, Refusal>) {
        let Ok(Some(found)) = &mut self.0.found else { return };
        match key {
            Ok(Some(key)) => found.key = Some(key),
            Ok(None) if self.0.rules.on_missing_key == OnMissingKey::Run => self.0.found = Ok(None),
            Ok(None) => self.refuse(Refusal::KeyMissing { header: None }),
            Err(refusal) => self.refuse(refusal),
        }
    }

    /// Refuses the request, unless its method passes straight through.
    pub(crate) fn misconfigured(&mut self, fix: impl std::fmt::Display) {
        if !self.0.is_safe {
            self.0.found = Err(telemetry::misconfigured(fix));
        }
    }

    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.0.rules.durations.ttl = self.positive("ttl", ttl);
        self
    }

    pub fn window(mut self, window: Duration) -> Self {
        self.0.rules.durations.window = self.positive("window", window);
        self
    }

    pub fn lease(mut self, lease: Duration) -> Self {
        self.0.rules.durations.lease = self.positive("lease", lease);
        self
    }

    pub fn wait(mut self, wait: Duration) -> Self {
        self.0.rules.durations.wait = Some(wait.min(policy::LONGEST));
        self
    }

    pub fn stream(mut self, limit: Duration) -> Self {
        self.0.rules.durations.stream = self.positive("stream", limit);
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.0.rules.durations.deadline = self.positive("deadline", deadline);
        self
    }

    pub fn path(mut self, path: String) -> Self {
        if let Ok(Some(found)) = &mut self.0.found {
            found.path = Some(path);
        }
        self
    }

    /// Checks the value of an option's expression.
    fn positive(&mut self, option: &str, duration: Duration) -> Option<Duration> {
        if duration < policy::SHORTEST {
            self.misconfigured(format_args!("`{option}` must be at least one millisecond"));
            return None;
        }
        Some(duration.min(policy::LONGEST))
    }

    /// `key` and `fingerprint` are the values of those options, where they are expressions.
    pub fn identify(
        mut self,
        scope: Scope,
        key: Option<Result<Option<Key>, Refusal>>,
        fingerprint: Option<Result<Fingerprint, Refusal>>,
    ) -> Plan {
        if let Some(key) = key {
            self.computed_key(key);
        }
        let action = self.0.action(&scope, fingerprint).unwrap_or_else(Action::Refuse);
        let Read {
            exchange, rules: Rules { cookies, .. }, observer, is_safe, audience, relay, ..
        } = *self.0;
        Plan { exchange, observer, action, is_safe, audience, cookies, relay }
    }
}

impl Read {
    fn action(
        &self,
        scope: &Scope,
        fingerprint: Option<Result<Fingerprint, Refusal>>,
    ) -> Result<Action, Refusal> {
        let (rules, found) = (&self.rules, self.found.as_ref().map_err(Refusal::clone)?);
        let idempotency = self.exchange.as_ref().map(|exchange| &exchange.idempotency);
        let app = idempotency.map_or(&Durations::NONE, |app| &app.settings().durations);
        let mut policy = rules.durations.over(app.over(rules.policy));
        let (Some(found), Some(idempotency)) = (found, idempotency) else {
            let caller = idempotency
                .filter(|_| !self.is_safe)
                .and_then(|app| Caller::new(&app.engine.namespace, scope).ok());
            return Ok(Action::Bypass(policy, caller.unwrap_or(Caller::NOBODY)));
        };
        let fingerprint = fingerprint.transpose()?.unwrap_or(found.fingerprint);
        if rules.key == KeySource::Header(KeyMode::Derived) {
            check_derivable(rules, scope)?;
        }
        let key = match &found.key {
            Some(key) => key,
            None => {
                policy.ttl = rules.durations.window.or(app.window).unwrap_or(options::WINDOW);
                &Key::derived(fingerprint)
            }
        };
        let path = found.path.as_deref().unwrap_or(found.uri.path());
        let target = Target::Request { method: found.method.as_str(), path };
        let engine = &idempotency.engine;
        let identity = Identity::new(&engine.namespace, scope, target, key)?;
        let task = Task::new(&engine.secrets, identity, fingerprint, policy);
        Ok(Action::Protect(Task { derived: found.key.is_none(), ..task }))
    }
}

/// The attribute does not compile in these cases, so only the router layer gets this far.
fn check_derivable(rules: &Rules, scope: &Scope) -> Result<(), Refusal> {
    match options::underivable(rules, scope.is_global()) {
        None => Ok(()),
        Some(conflict) => Err(telemetry::misconfigured(format_args!(
            "a derived key needs a fingerprint and a scope that is not global; {}",
            conflict.advice
        ))),
    }
}

fn find(request: &Request, rules: &Rules) -> Result<Option<Found>, Refusal> {
    let key = match rules.key {
        KeySource::Computed => None,
        KeySource::Header(mode) => {
            // A name that is given as text has to be parsed for each request.
            let lines = match rules.header {
                options::HEADER => request.headers().get_all(&USUAL_HEADER),
                name => request.headers().get_all(name),
            };
            match (Key::from_lines(lines.iter().map(HeaderValue::as_bytes))?, mode) {
                (None, KeyMode::Required) => {
                    return Err(Refusal::KeyMissing { header: Some(rules.header) });
                }
                (None, KeyMode::Optional) => return Ok(None),
                (key, _) => key,
            }
        }
    };
    // `nest` strips its prefix from the request's own URI.
    let uri = request.extensions().get().map_or(request.uri(), |OriginalUri(uri)| uri).clone();
    let fingerprint = Fingerprint::NONE;
    Ok(Some(Found { method: request.method().clone(), uri, path: None, key, fingerprint }))
}

fn watch_body(request: &mut Request, exchange: &Arc<Exchange>, passes_through: bool) {
    // Only a store with a queue asks for the count.
    if exchange.has_queue() {
        counted::count(request.body_mut(), exchange);
    }
    if !passes_through && let Some(upload) = Upload::watch(request) {
        exchange.upload.get_or_init(|| upload);
    }
}

/// Takes the body, up to the route's `DefaultBodyLimit`. On failure it leaves a body that fails in
/// the same way, so that the handler's extractor rejects the request in its own words.
pub(crate) async fn buffer(request: &mut Request) -> Result<Bytes, Refusal> {
    *request = std::mem::take(request).with_limited_body();
    let body = request.body_mut();
    read_to_end(body).await.map_err(|error| leave_failing(body, error.into_inner()))
}

fn leave_failing(body: &mut Body, error: BoxError) -> Refusal {
    let too_large = std::iter::successors(Some(&*error as &dyn Error), |&cause| cause.source())
        .any(|cause| cause.is::<LengthLimitError>());
    // `Body::from_stream` would wrap the error once more than axum unwraps it to find a 413.
    *body = Body::new(StreamBody::new(stream::iter([Err::<Frame<Bytes>, _>(error)])));
    if too_large { Refusal::BodyTooLarge } else { Refusal::BodyUnreadable }
}

/// Most bodies are one frame, which needs no list of frames.
async fn read_to_end(body: &mut Body) -> Result<Bytes, axum::Error> {
    let Some(first) = body.frame().await.transpose()? else { return Ok(Bytes::new()) };
    let first = first.into_data().unwrap_or_default();
    if body.is_end_stream() { Ok(first) } else { join_rest(first, body).await }
}

fn join_rest(first: Bytes, rest: &mut Body) -> BoxFuture<'_, Result<Bytes, axum::Error>> {
    Box::pin(async move {
        let mut whole = first.chain(rest.collect().await?.aggregate());
        Ok(whole.copy_to_bytes(whole.remaining()))
    })
}
