//! Protection for routes that cannot be annotated.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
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
type Computed<T> = Arc<dyn Fn(&Parts, &[u8]) -> Result<T, Refusal> + Send + Sync>;

impl Idempotency {
    /// A layer that protects every route beneath it. `scope` says who is calling.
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
        RouterLayer {
            idempotency: self.clone(),
            written: Written { scope: Some(Sharing::PerCaller), ..Written::NOTHING },
            checked: Arc::default(),
            scope: Arc::new(scope),
            path: None,
            key: None,
            fingerprint: None,
        }
    }
}

/// Protects a whole router, from [`Idempotency::router_layer`].
///
/// Its options and their defaults are the [attribute's](crate::idempotent). A duration under a
/// millisecond panics, except for `wait`. It differs from the attribute because it runs before a
/// handler's extractors:
///
/// - A replay skips them. Put this layer inside the middleware that authenticates and authorizes.
/// - An extractor's rejection is a response like any other. It binds the key, and `keep` decides
///   whether it is stored.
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
    scope: OfHead<Scope>,
    path: Option<OfHead<String>>,
    key: Option<Computed<Key>>,
    fingerprint: Option<Computed<Fingerprint>>,
}

impl RouterLayer {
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

    /// Computes the key from the request's head and body.
    pub fn key_from<K: Serialize>(
        mut self,
        key: impl Fn(&Parts, &[u8]) -> K + Send + Sync + 'static,
    ) -> Self {
        self.edit().key = Some(KeySource::Computed);
        self.key = Some(Arc::new(move |head, body| Key::from_value(key(head, body))));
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

    /// Computes what a retry must repeat from the request's head and body.
    pub fn fingerprint_from<V: Serialize>(
        mut self,
        value: impl Fn(&Parts, &[u8]) -> V + Send + Sync + 'static,
    ) -> Self {
        self.edit().fingerprint = Some(FingerprintSource::Computed);
        self.fingerprint =
            Some(Arc::new(move |head, body| Fingerprint::of_value(value(head, body))));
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

    /// What a request does if [`key_from`](Self::key_from) gives nothing.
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

    async fn plan(&self, rules: &Rules, mut request: Request) -> (Request, Plan) {
        let exchange = Exchange::new(self.idempotency.clone());
        exchange.attempt.get_or_init(Attempt::pending);
        request.extensions_mut().insert(Arc::clone(&exchange));
        let (mut request, mut intake) = Intake::read(request, rules).await;
        if let Some(Some(advice)) = self.checked.get() {
            intake.misconfigured(format_args!("{CONFLICT} {advice}"));
        }
        // A fresh exchange, which no annotated handler has entered, makes `Tx` refuse.
        request.extensions_mut().insert(Exchange::new(self.idempotency.clone()));
        request.extensions_mut().insert(UnderRouterLayer(exchange));

        let mut body = None;
        if intake.needs_identity() && (self.key.is_some() || self.fingerprint.is_some()) {
            let buffered = intake::buffer(&mut request).await;
            body = Some(buffered.inspect(|bytes| *request.body_mut() = bytes.clone().into()));
        }
        let (head, rest) = request.into_parts();
        let key = self.key.as_ref().zip(body.clone()).map(|(key, body)| key(&head, &body?));
        let fingerprint = self.fingerprint.as_ref().zip(body).map(|(of, body)| of(&head, &body?));
        let scope = if intake.needs_identity() { (self.scope)(&head) } else { Scope::global() };
        if let Some(path) = self.path.as_ref().filter(|_| intake.needs_identity()) {
            intake = intake.path(path(&head));
        }
        (Request::from_parts(head, rest), intake.identify(scope, key, fingerprint))
    }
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
            let (request, plan) = layer.plan(rules, request).await;
            Ok(serve(plan, Box::pin(async move { inner.call(request).await })).await)
        })
    }
}
