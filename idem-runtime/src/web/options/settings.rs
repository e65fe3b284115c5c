//! What an app sets once for all of its routes, apart from the engine's settings.

use std::{sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use http::request::Parts;

use super::rules::Durations;
use crate::{engine::policy, refusal::Refusal, web::idempotency::Idempotency};

type Renderer = Arc<dyn Fn(&Refusal) -> Response + Send + Sync>;
type RequestRenderer = Arc<dyn Fn(&Refusal, &Parts) -> Option<Response> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) durations: Durations,
    pub(crate) renderer: Option<Renderer>,
    pub(crate) request_renderer: Option<RequestRenderer>,
    pub(crate) form_renderer: Option<Renderer>,
    pub(crate) form_home: Option<String>,
    pub(crate) problem_docs: Option<String>,
}

pub(crate) static DEFAULT: Settings = Settings {
    durations: Durations::NONE,
    renderer: None,
    request_renderer: None,
    form_renderer: None,
    form_home: None,
    problem_docs: None,
};

impl Idempotency {
    /// The `ttl` of the routes, and of the calls of [`once`](Self::once), that set none.
    ///
    /// # Panics
    ///
    /// If `ttl` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        self.settings_mut().durations.ttl = Some(policy::checked("ttl", ttl));
        self
    }

    /// As [`default_ttl`](Self::default_ttl), for `lease`.
    #[must_use]
    #[track_caller]
    pub fn default_lease(mut self, lease: Duration) -> Self {
        self.settings_mut().durations.lease = Some(policy::checked("lease", lease));
        self
    }

    /// As [`default_ttl`](Self::default_ttl), for `window`.
    #[must_use]
    #[track_caller]
    pub fn default_window(mut self, window: Duration) -> Self {
        self.settings_mut().durations.window = Some(policy::checked("window", window));
        self
    }

    /// As [`default_ttl`](Self::default_ttl), for `deadline`. Operations that an earlier release has
    /// left unfinished get this too.
    #[must_use]
    #[track_caller]
    pub fn default_deadline(mut self, deadline: Duration) -> Self {
        let deadline = policy::checked("deadline", deadline);
        self.settings_mut().durations.deadline = Some(deadline);
        self.with(|engine| engine.setup.default_deadline = deadline)
    }

    /// As [`default_ttl`](Self::default_ttl), for `wait`, which may be zero.
    #[must_use]
    pub fn default_wait(mut self, wait: Duration) -> Self {
        self.settings_mut().durations.wait = Some(wait.min(policy::LONGEST));
        self
    }

    /// Renders refusals in the app's own error format. `Retry-After` is added where it belongs.
    ///
    /// Keep a top-level `error` member: some SDKs take a JSON body without one for success.
    ///
    /// ```
    /// use axum::Json;
    /// use idem_runtime::Idempotency;
    /// use serde_json::json;
    ///
    /// let idempotency = Idempotency::default().render_refusals(|refusal| {
    ///     let body = json!({ "error": refusal.code(), "message": refusal.to_string() });
    ///     (refusal.status(), Json(body))
    /// });
    /// ```
    #[must_use]
    pub fn render_refusals<R: IntoResponse>(
        mut self,
        render: impl Fn(&Refusal) -> R + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().renderer =
            Some(Arc::new(move |refusal| render(refusal).into_response()));
        self
    }

    /// As [`render_refusals`](Self::render_refusals), for only some requests, so that one app can
    /// serve two conventions. `None` leaves a refusal in the app's usual format.
    ///
    /// `render` sees the request's method, its URI before any `nest`, and its headers, but no
    /// extensions. Those are copied for each request to a protected route.
    ///
    /// ```
    /// let idempotency = idem_runtime::Idempotency::default().render_refusals_for(|refusal, request| {
    ///     request.uri.path().starts_with("/v1/").then(|| (refusal.status(), refusal.to_string()))
    /// });
    /// ```
    #[must_use]
    pub fn render_refusals_for<R: IntoResponse>(
        mut self,
        render: impl Fn(&Refusal, &Parts) -> Option<R> + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().request_renderer =
            Some(Arc::new(move |refusal, request| render(refusal, request).map(R::into_response)));
        self
    }

    /// Renders the page that a browser gets when a route with the form preset refuses it, in place
    /// of Idem's own plain English one.
    #[must_use]
    pub fn render_form_refusals<R: IntoResponse>(
        mut self,
        render: impl Fn(&Refusal) -> R + Send + Sync + 'static,
    ) -> Self {
        let renderer = Arc::new(move |refusal: &Refusal| render(refusal).into_response());
        self.settings_mut().form_renderer = Some(renderer);
        self
    }

    /// Where the home link on Idem's own page for a refused form leads: `/` by default. Set it for
    /// an app that is served under a prefix.
    #[must_use]
    pub fn form_home(mut self, url: impl Into<String>) -> Self {
        self.settings_mut().form_home = Some(url.into());
        self
    }

    /// Names the page that documents the app's use of idempotency keys.
    ///
    /// Each refusal then has it as its problem's `type` and in a `Link` header, with the
    /// [code](Refusal::code) as the fragment unless `url` has one.
    ///
    /// # Panics
    ///
    /// If `url` is empty, or has a character that a URL must escape.
    #[must_use]
    #[track_caller]
    pub fn problem_docs(mut self, url: &str) -> Self {
        let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"<>\"".contains(&byte);
        assert!(!url.is_empty() && url.bytes().all(is_allowed), "{url:?} is not a URL");
        self.settings_mut().problem_docs = Some(url.to_owned());
        self
    }

    pub(crate) fn settings(&self) -> &Settings {
        self.settings.as_deref().unwrap_or(&DEFAULT)
    }

    fn settings_mut(&mut self) -> &mut Settings {
        Arc::make_mut(self.settings.get_or_insert_with(|| Arc::new(DEFAULT.clone())))
    }
}
