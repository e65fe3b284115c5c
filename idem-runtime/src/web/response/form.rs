//! The HTML of the form preset: the hidden field, and the page for a refusal.

use std::pin::Pin;

use axum::response::{Html, IntoResponse, Response};
use futures_util::future::BoxFuture;
use http::{
    HeaderMap, Uri,
    header::{ACCEPT, REFERER},
};
use uuid::Builder;

use super::{guarded::Respond, problem::Audience};
use crate::{
    engine::Engine,
    identity::Identity,
    record::{Record, State},
    refusal::Refusal,
    store::{Priority, Source},
    web::{
        request::intake::{Action, Plan},
        serve,
    },
};

/// The HTML of a hidden field called `name`, which holds a new random key.
///
/// Call it each time a form is rendered, and give the field to the handler's `key` option. The
/// result is escaped already, so a template must insert it as it is.
///
/// Back finds the same key only in the browser's cache, which holds one page for each URL and drops
/// a page that it has posted to. So show each copy of the form under a URL of its own, and give it
/// an `action` that differs from that, such as `?send`. Give it `autocomplete="off"` too, so that
/// old entries never appear beside a newer key. The manual's page on forms has an example.
///
/// ```
/// let field = idem_runtime::form_key_field("token");
/// assert!(field.starts_with(r#"<input type="hidden" name="token" value=""#));
/// ```
#[must_use]
pub fn form_key_field(name: &str) -> String {
    let name = escape(name);
    let key = Builder::from_random_bytes(rand::random()).into_uuid();
    format!(r#"<input type="hidden" name="{name}" value="{key}">"#)
}

/// Whether the request names HTML, as a browser's navigation does and `fetch` or curl do not.
pub(crate) fn wants_page(request: &HeaderMap) -> bool {
    let lines = request.get_all(ACCEPT).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).any(|range| {
        let mut parts = range.split(';').map(str::trim);
        let is_refused = |parameter: &str| {
            parameter.strip_prefix(['q', 'Q']).and_then(|rest| rest.strip_prefix('=')?.parse().ok())
                == Some(0.0_f32)
        };
        parts.next().is_some_and(|kind| kind.eq_ignore_ascii_case("text/html"))
            && !parts.any(is_refused)
    })
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;")
}

/// The path and query of the page that showed the form. A link to it cannot leave the site.
pub(crate) fn source(request: &HeaderMap) -> Option<String> {
    let referer = Uri::try_from(request.get(REFERER)?.as_bytes()).ok()?;
    let path = referer.path_and_query()?.as_str();
    // A browser would read what follows `//` or `/\` as a host.
    (!path.strip_prefix('/')?.starts_with(['/', '\\'])).then(|| path.to_owned())
}

/// `source`, made into a URL that the browser has neither shown nor posted to. The new form then
/// keeps its place in the cache, and so its key, and takes no earlier form's place.
fn new_form_at(source: &str) -> String {
    const MARK: &str = "new_form=";
    let (path, query) = source.split_once('?').unwrap_or((source, ""));
    let kept = query.split('&').filter(|pair| !pair.is_empty() && !pair.starts_with(MARK));
    let kept: String = kept.flat_map(|pair| [pair, "&"]).collect();
    format!("{path}?{kept}{MARK}{:016x}", rand::random::<u64>())
}

/// Idem's own page for a refusal. It travels in the response's extensions, so that [`serve`] can
/// add what the refusal alone does not tell.
#[derive(Clone)]
struct Page {
    refusal: Refusal,
    /// An earlier version of the form is known to have succeeded.
    went_through: bool,
    /// Where a new form is.
    new_form: Option<String>,
    home: String,
}

pub(crate) fn page(refusal: &Refusal, home: Option<&str>) -> Response {
    let home = home.unwrap_or("/").to_owned();
    let page = Page { refusal: refusal.clone(), went_through: false, new_form: None, home };
    let mut response = (refusal.status(), Html(page.html())).into_response();
    response.extensions_mut().insert(page);
    response
}

/// Serves a request, and completes the page if a person is refused.
pub(crate) fn serve(plan: Plan, handler: Pin<Box<dyn Respond>>) -> BoxFuture<'static, Response> {
    let (Audience::Person, Some(exchange)) = (plan.audience, &plan.exchange) else {
        return serve::serve(plan, handler);
    };
    let exchange = exchange.clone();
    let identity =
        if let Action::Protect(task) = &plan.action { Some(task.identity) } else { None };
    let serving = serve::serve(plan, handler);
    Box::pin(async move {
        let mut response = serving.await;
        if let Some(mut page) = response.extensions_mut().remove::<Page>() {
            if let (Refusal::KeyReused, Some(identity)) = (&page.refusal, identity) {
                page.went_through = has_succeeded(&exchange.idempotency.engine, identity).await;
            }
            page.new_form = exchange.form_source.get().map(|source| new_form_at(source));
            *response.body_mut() = page.html().into();
        }
        response
    })
}

/// False if in doubt: a key is also bound by a request that crashed, or failed after some steps.
async fn has_succeeded(engine: &Engine, identity: Identity) -> bool {
    let calls = engine.calls(Priority::New, identity.caller);
    let Ok(Some(entry)) = calls.read(identity.id, Source::Any).await else { return false };
    match Record::open(&engine.codec, identity, entry.record).map(|record| record.state) {
        Ok(State::Answered(answer) | State::Unstored(answer)) => answer.status.as_u16() < 400,
        _ => false,
    }
}

/// Where a page leads.
#[derive(PartialEq)]
enum WayOn {
    NewForm,
    /// No link: the key is in this page's request, and a new form might repeat its effect.
    Reload,
    Home,
}

impl Page {
    fn words(&self) -> (&'static str, &'static str, WayOn) {
        match self.refusal {
            Refusal::KeyMissing { .. } | Refusal::KeyInvalid { .. } => (
                "This form is out of date",
                "Nothing was saved. Fill in a new one.",
                WayOn::NewForm,
            ),
            Refusal::ScopeMissing => {
                ("You are not signed in", "Sign in, then send the form again.", WayOn::Home)
            }
            Refusal::BodyUnreadable => (
                "This form did not arrive in full",
                "Reload this page to send it again.",
                WayOn::Reload,
            ),
            Refusal::BodyTooLarge => {
                ("This form is too large", "Go back, and send less.", WayOn::NewForm)
            }
            Refusal::InProgress => (
                "This form is still being processed",
                "Wait a moment, then reload this page to see the result.",
                WayOn::Reload,
            ),
            Refusal::ResponseNotStored { .. } => (
                "This form was already sent",
                "It was processed, but its result cannot be shown again. Do not send it a second \
                 time.",
                WayOn::Home,
            ),
            Refusal::KeyReused if self.went_through => (
                "This form was already sent",
                "Its first version went through, and your changes were not saved. If you have not \
                 seen the result, go back and send the form exactly as it was then: you will get \
                 that result, and nothing will happen twice.",
                WayOn::NewForm,
            ),
            Refusal::KeyReused => (
                "This form was already sent",
                "Its first version may have gone through, and your changes were not saved. To find \
                 out, go back and send the form exactly as it was then.",
                WayOn::NewForm,
            ),
            Refusal::OutcomeUnknown => (
                "This form was interrupted",
                "It may or may not have been processed. Find out which before you send a new one.",
                WayOn::Home,
            ),
            Refusal::Parked => (
                "This form could not be finished",
                "Part of it may have gone through, and it has been passed on to be put right. Do \
                 not send a new one.",
                WayOn::Home,
            ),
            Refusal::SubjectTaken => (
                "This is already under way or done",
                "It was sent from another tab or window, so this form has changed nothing.",
                WayOn::Home,
            ),
            Refusal::Undone => (
                "This form did not go through",
                "It could not be finished in time, and all of it was undone. Fill in a new one.",
                WayOn::NewForm,
            ),
            // An earlier click, or this very one, may have run before the fault.
            _ => (
                "This form cannot be confirmed right now",
                "It may have gone through, so do not fill in a new one. Wait a moment, then reload \
                 this page to find out.",
                WayOn::Reload,
            ),
        }
    }

    fn html(&self) -> String {
        let (title, advice, way_on) = self.words();
        let mut links = String::new();
        if let Some(url) = self.new_form.as_deref().filter(|_| way_on == WayOn::NewForm) {
            links += &format!("<p><a href=\"{}\">Start a new form</a></p>\n", escape(url));
        }
        if way_on != WayOn::Reload {
            links +=
                &format!("<p><a href=\"{}\">Go to the home page</a></p>\n", escape(&self.home));
        }
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<h1>{title}</h1>\n<p>{advice}</p>\n{links}\
             <p><small>{}</small></p>\n</html>\n",
            self.refusal.code()
        )
    }
}
