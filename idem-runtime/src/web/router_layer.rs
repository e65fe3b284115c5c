//! Protection for routes that cannot be annotated.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    extract::{FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderName, request::Parts};
use serde::Serialize;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    exchange::{Exchange, UnderRouterLayer},
    idempotency::Idempotency,
    options::{
        Sharing, Time, Written,
        rules::{Cookies, FingerprintSource, KeyMode, KeySource, OnMissingKey, Preset, Rules},
    },
    request::{
        intake::{self, Intake, Plan},
        upload::serve,
    },
};
use crate::{
    engine::{
        attempt::Attempt,
        policy::{self, Correction, KeepRule, OnCrash, OnStoreError},
    },
    identity::{Fingerprint, Key, Scope},
    refusal::Refusal,
};

const CONFLICT: &str = "a router layer's options conflict; in the attribute's terms,";

type OfHead<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
type OfRequest<T> = Arc<dyn Fn(&Parts, &[u8]) -> T + Send + Sync>;
/// Runs the app's extractor, whose rejection is the error.
type Extract = Arc<dyn Fn(Parts) -> BoxFuture<'static, Result<Scope, Response>> + Send + Sync>;

#[derive(Clone)]
enum ScopeSource {
    Head(OfHead<Scope>),
    Extractor(Extract),
}

/// A key or a fingerprint that the app computes.
#[derive(Clone)]
enum Computed<T> {
    Head(OfHead<Result<T, Refusal>>),
    Body(OfRequest<Result<T, Refusal>>),
}

impl Idempotency {
    /// A layer that protects every route beneath it, for an app that authenticates in an extractor.
    ///
    /// The layer runs that extractor with `state`, and `scope` says who is calling. So a replay is
    /// authenticated too, and a rejection wins and stores nothing. The extractor gets a copy of the
    /// request's head, and runs again if the handler takes it.
    ///
    /// ```
    /// # use axum::{Extension, Router, routing::post};
    /// # use idem_runtime::{Idempotency, Scope};
    /// # type User = Extension<u64>;
    /// # let (idempotency, state) = (Idempotency::default(), ());
    /// let protection = idempotency.router_layer_for(state, |user: User| Scope::user(user.0));
    /// let router: Router = Router::new().route("/orders", post(|| async {})).route_layer(protection);
    /// ```
    pub fn router_layer_for<S, E>(
        &self,
        state: S,
        scope: impl Fn(E) -> Scope + Send + Sync + 'static,
    ) -> RouterLayer
    where
        S: Send + Sync + 'static,
        E: FromRequestParts<S>,
    {
        let shared = Arc::new((state, scope));
        RouterLayer::new(
            self,
            ScopeSource::Extractor(Arc::new(move |mut head| {
                let shared = Arc::clone(&shared);
                Box::pin(async move {
                    let (state, scope) = &*shared;
                    E::from_request_parts(&mut head, state)
                        .await
                        .map(scope)
                        .map_err(E::Rejection::into_response)
                })
            })),
        )
    }

    /// As [`router_layer_for`](Self::router_layer_for), for an app that authenticates in middleware
    /// outside this layer. A replay passes no other check, so `scope` must read what that middleware
    /// has verified, and never a raw header.
    ///
    /// ```
    /// # use axum::{Router, routing::post};
    /// # use idem_runtime::{Idempotency, KeyMode, Scope};
    /// # #[derive(Clone)] struct User { id: u64 }
    /// # let idempotency = Idempotency::default();
    /// let protection = idempotency
    ///     .router_layer(|request| Scope::user(request.extensions.get().map(|user: &User| user.id)))
    ///     .key(KeyMode::Optional);
    /// let router: Router = Router::new().route("/orders", post(|| async {})).route_layer(protection);
    /// ```
    pub fn router_layer(
        &self,
        scope: impl Fn(&Parts) -> Scope + Send + Sync + 'static,
    ) -> RouterLayer {
        RouterLayer::new(self, ScopeSource::Head(Arc::new(scope)))
    }
}

/// Protects a whole router, from [`Idempotency::router_layer_for`] or
/// [`Idempotency::router_layer`].
///
/// Its options and their defaults are the [attribute's](crate::idempotent). A duration under a
/// millisecond panics, except for `wait`. It differs from the attribute because it runs before a
/// handler's extractors:
///
/// - A replay skips them. Check the caller in the layer's own extractor, or in middleware outside it.
/// - Their rejection is a response like any other. It binds the key, and `keep` decides whether it
///   is stored.
/// - It sees a `DefaultBodyLimit` only if that is outside it.
/// - Handlers beneath it can take [`Attempt`], but not `Tx` or `Steps`. An annotated one gives 500.
/// - Options that the attribute would not compile together are logged as an error, by the first
///   request at the latest, and requests get 500.
#[derive(Clone)]
#[must_use]
pub struct RouterLayer {
    idempotency: Idempotency,
    written: Written,
    /// The conflict that refuses requests, once `written` has been checked. axum applies a layer
    /// many times, to each route.
    checked: Arc<OnceLock<Option<&'static str>>>,
    only_if: Option<OfHead<bool>>,
    scope: ScopeSource,
    path: Option<OfHead<String>>,
    key: Option<Computed<Option<Key>>>,
    fingerprint: Option<Computed<Fingerprint>>,
}

impl RouterLayer {
    fn new(idempotency: &Idempotency, scope: ScopeSource) -> Self {
        Self {
            idempotency: idempotency.clone(),
            written: Written { scope: Some(Sharing::PerCaller), ..Written::NOTHING },
            checked: Arc::default(),
            only_if: None,
            scope,
            path: None,
            key: None,
            fingerprint: None,
        }
    }

    /// Protects only the requests that `is_protected` chooses. The others pass as if the layer were
    /// not there. A safe method, such as GET, is never protected.
    pub fn only_if(
        mut self,
        is_protected: impl Fn(&Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.only_if = Some(Arc::new(is_protected));
        self
    }

    /// How long a response is replayed.
    #[track_caller]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.edit().ttl = Some(Time::Fixed(policy::checked("ttl", ttl)));
        self
    }

    /// Takes the key from the header, and says what happens without one.
    ///
    /// [`KeyMode::Derived`] with a global scope or no fingerprint gives 500.
    pub fn key(mut self, mode: KeyMode) -> Self {
        self.edit().key = Some(KeySource::Header(mode));
        self.key = None;
        self
    }

    /// Computes the key from the request's head.
    pub fn key_from<K: Serialize>(
        mut self,
        key: impl Fn(&Parts) -> K + Send + Sync + 'static,
    ) -> Self {
        self.edit().key = Some(KeySource::Computed);
        self.key = Some(Computed::Head(Arc::new(move |head| Key::unless_blank(key(head)))));
        self
    }

    /// Computes the key from the request's head and its body, which is buffered for that.
    pub fn key_from_body<K: Serialize>(
        mut self,
        key: impl Fn(&Parts, &[u8]) -> K + Send + Sync + 'static,
    ) -> Self {
        self.edit().key = Some(KeySource::Computed);
        self.key =
            Some(Computed::Body(Arc::new(move |head, body| Key::unless_blank(key(head, body)))));
        self
    }

    /// Computes the path that keys belong to, in place of the request's. It must include the
    /// route's parameters, or one resource's response would be replayed for another.
    pub fn path_from<P: Into<String>>(
        mut self,
        path: impl Fn(&Parts) -> P + Send + Sync + 'static,
    ) -> Self {
        self.path = Some(Arc::new(move |head| path(head).into()));
        self
    }

    /// The header that carries the key.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn header(mut self, name: &'static str) -> Self {
        assert!(HeaderName::try_from(name).is_ok(), "{name:?} is not a header's name");
        self.edit().header = Some(name);
        self
    }

    /// With [`KeyMode::Derived`], how long an identical keyless request counts as a duplicate.
    #[track_caller]
    pub fn window(mut self, window: Duration) -> Self {
        self.edit().window = Some(Time::Fixed(policy::checked("window", window)));
        self
    }

    /// Lets any request with the key count as a retry.
    pub fn no_fingerprint(mut self) -> Self {
        self.edit().fingerprint = Some(FingerprintSource::None);
        self.fingerprint = None;
        self
    }

    /// Computes what a retry must repeat from the request's head.
    pub fn fingerprint_from<V: Serialize>(
        mut self,
        value: impl Fn(&Parts) -> V + Send + Sync + 'static,
    ) -> Self {
        self.edit().fingerprint = Some(FingerprintSource::Computed);
        let of = move |head: &Parts| Fingerprint::of_value(value(head));
        self.fingerprint = Some(Computed::Head(Arc::new(of)));
        self
    }

    /// Computes what a retry must repeat from the request's head and its body, which is buffered
    /// for that.
    pub fn fingerprint_from_body<V: Serialize>(
        mut self,
        value: impl Fn(&Parts, &[u8]) -> V + Send + Sync + 'static,
    ) -> Self {
        self.edit().fingerprint = Some(FingerprintSource::Computed);
        let of = move |head: &Parts, body: &[u8]| Fingerprint::of_value(value(head, body));
        self.fingerprint = Some(Computed::Body(Arc::new(of)));
        self
    }

    /// How long a silent owner holds a key.
    #[track_caller]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.edit().lease = Some(Time::Fixed(policy::checked("lease", lease)));
        self
    }

    /// How long a duplicate waits for the first copy's response.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.edit().wait = Some(Time::Fixed(wait.min(policy::LONGEST)));
        self
    }

    /// Lets a streamed response flow at once, and records it for up to this long.
    #[track_caller]
    pub fn stream(mut self, limit: Duration) -> Self {
        self.edit().stream = Some(Time::Fixed(policy::checked("stream", limit)));
        self
    }

    /// Which responses are stored.
    pub fn keep(mut self, rule: KeepRule) -> Self {
        self.edit().keep = Some(rule);
        self
    }

    /// Whether a different request may use a key whose request failed.
    pub fn correction(mut self, choice: Correction) -> Self {
        self.edit().correction = Some(choice);
        self
    }

    /// What the next copy does after a crash.
    pub fn on_crash(mut self, choice: OnCrash) -> Self {
        self.edit().on_crash = Some(choice);
        self
    }

    /// What a request does while the store is down.
    pub fn on_store_error(mut self, choice: OnStoreError) -> Self {
        self.edit().on_store_error = Some(choice);
        self
    }

    /// What a request does if no part of its computed key is there.
    pub fn on_missing_key(mut self, choice: OnMissingKey) -> Self {
        self.edit().on_missing_key = Some(choice);
        self
    }

    /// Whether a replay has the first response's cookies.
    pub fn cookies(mut self, choice: Cookies) -> Self {
        self.edit().cookies = Some(choice);
        self
    }

    /// Starts from a preset. Any option that is set, before or after, overrides it.
    pub fn preset(mut self, preset: Preset) -> Self {
        self.edit().preset = Some(preset);
        self
    }

    fn edit(&mut self) -> &mut Written {
        self.checked = Arc::default();
        &mut self.written
    }

    fn check(&self) -> Option<&'static str> {
        let conflicts = self.written.conflicts().into_iter().flatten();
        let logged =
            conflicts.inspect(|conflict| tracing::error!("{CONFLICT} {}", conflict.advice));
        logged.map(|conflict| conflict.advice).reduce(|first, _| first)
    }

    /// The error is the rejection of the app's extractor.
    async fn plan(&self, rules: &Rules, mut request: Request) -> Result<(Request, Plan), Response> {
        let exchange = Exchange::new(self.idempotency.clone());
        exchange.attempt.get_or_init(Attempt::pending);
        request.extensions_mut().insert(Arc::clone(&exchange));
        let mut intake = Intake::of_head(&mut request, rules);
        if let Some(Some(advice)) = self.checked.get() {
            intake.misconfigured(format_args!("{CONFLICT} {advice}"));
        }
        // A fresh exchange, which no annotated handler has entered, makes `Tx` refuse.
        request.extensions_mut().insert(Exchange::new(self.idempotency.clone()));
        request.extensions_mut().insert(UnderRouterLayer(exchange));

        let (head, body) = request.into_parts();
        let scope = self.judge_head(rules, &head, &mut intake).await?;
        let mut request = Request::from_parts(head, body);
        intake.read_body(&mut request).await;
        let mut buffered = Bytes::new();
        if intake.needs_identity() && (reads_body(&self.key) || reads_body(&self.fingerprint)) {
            match intake::buffer(&mut request).await {
                Ok(bytes) => (*request.body_mut(), buffered) = (bytes.clone().into(), bytes),
                Err(refusal) => intake.refuse(refusal),
            }
        }

        let (head, body) = request.into_parts();
        if let (Some(Computed::Body(key)), true) = (&self.key, intake.needs_identity()) {
            intake.computed_key(key(&head, &buffered));
        }
        let fingerprint = self.fingerprint.as_ref().filter(|_| intake.needs_identity());
        let fingerprint = fingerprint.map(|computed| match computed {
            Computed::Head(of) => of(&head),
            Computed::Body(of) => of(&head, &buffered),
        });
        if let Some(path) = self.path.as_ref().filter(|_| intake.needs_identity()) {
            intake = intake.path(path(&head));
        }
        Ok((Request::from_parts(head, body), intake.identify(scope, None, fingerprint)))
    }

    /// Finds the scope, and settles all that the head alone can. So the body of a request that
    /// passes through or is refused is never buffered.
    async fn judge_head(
        &self,
        rules: &Rules,
        head: &Parts,
        intake: &mut Intake,
    ) -> Result<Scope, Response> {
        let mut scope = match &self.scope {
            ScopeSource::Head(scope) if intake.needs_identity() => scope(head),
            _ => Scope::global(),
        };
        if let (Some(Computed::Head(key)), true) = (&self.key, intake.needs_identity()) {
            intake.computed_key(key(head));
        }
        if let (ScopeSource::Extractor(extract), false) = (&self.scope, intake.passes_through()) {
            scope = extract(head.clone()).await?;
        }
        let may_yet_pass = reads_body(&self.key) && rules.on_missing_key == OnMissingKey::Run;
        if let (Some(refusal), false) = (scope.fault(), may_yet_pass) {
            intake.refuse(refusal.clone());
        }
        Ok(scope)
    }
}

fn reads_body<T>(computed: &Option<Computed<T>>) -> bool {
    matches!(computed, Some(Computed::Body(_)))
}

impl fmt::Debug for RouterLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouterLayer")
            .field("rules", &self.written.resolve())
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RouterLayer {
    type Service = RouterService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        self.checked.get_or_init(|| self.check());
        RouterService { resolved: Arc::new((self.clone(), self.written.resolve())), inner }
    }
}

/// The service that [`RouterLayer`] makes.
#[derive(Clone, Debug)]
pub struct RouterService<S> {
    resolved: Arc<(RouterLayer, Rules)>,
    inner: S,
}

impl<S> Service<Request> for RouterService<S>
where
    S: Service<Request, Error = Infallible> + Clone + Send + 'static,
    S::Response: IntoResponse,
    S::Future: Send,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // The instance that was polled ready is the one to call.
        let clone = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, clone);
        let resolved = Arc::clone(&self.resolved);
        Box::pin(async move {
            let (layer, rules) = &*resolved;
            let (head, body) = request.into_parts();
            let is_chosen = layer.only_if.as_ref().is_none_or(|is_protected| is_protected(&head));
            let request = Request::from_parts(head, body);
            if !is_chosen {
                return Ok(inner.call(request).await.into_response());
            }
            Ok(match layer.plan(rules, request).await {
                Ok((request, plan)) => {
                    serve(plan, Box::pin(async move { inner.call(request).await })).await
                }
                Err(rejection) => rejection,
            })
        })
    }
}
