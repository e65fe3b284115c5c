//! Refusals on the wire: RFC 9457 problems, or what a preset's callers need instead.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, LINK, RETRY_AFTER, WWW_AUTHENTICATE},
};
use serde_json::json;

use super::{capture::AsksForRetry, form};
use crate::{
    engine::policy::Keep,
    refusal::Refusal,
    web::{
        REPLAYED,
        exchange::Exchange,
        options::{rules::Preset, settings},
    },
};

/// RFC 9110 requires a challenge with every 401. Idem cannot know the app's scheme, and this one
/// opens no login dialog in a browser.
const CHALLENGE: HeaderValue = HeaderValue::from_static("Bearer realm=\"api\"");

/// Who reads a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Program,
    /// A webhook's sender, which acts on the status alone.
    Sender,
    /// A person at a browser.
    Person,
}

impl Audience {
    pub(crate) fn of(preset: Option<Preset>, request: &HeaderMap) -> Self {
        match preset {
            Some(Preset::Webhook) => Self::Sender,
            Some(Preset::Form) if form::wants_page(request) => Self::Person,
            _ => Self::Program,
        }
    }

    /// Some senders drop an event after any 4xx, and a 410 asks them to turn the endpoint off. All
    /// that retry at all do so after a 503.
    pub(crate) fn status(self, refusal: &Refusal) -> StatusCode {
        match refusal.status() {
            status if self == Self::Sender && status.is_client_error() => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            status => status,
        }
    }

    /// A sender that came back after a second would use up its few tries within moments.
    pub(crate) fn gets_retry_after(self, refusal: &Refusal) -> bool {
        refusal.is_temporary() && self != Self::Sender
    }
}

pub(crate) fn render(
    exchange: Option<&Exchange>,
    audience: Audience,
    refusal: &Refusal,
) -> Response {
    if let (Audience::Sender, Refusal::ResponseNotStored { status, .. }) = (audience, refusal) {
        // The event was handled, and the status is all that its sender wants to know.
        return (*status, [(REPLAYED, "true")]).into_response();
    }
    let settings = exchange.map_or(&settings::DEFAULT, |exchange| exchange.idempotency.settings());
    let link = settings.problem_docs.as_ref().map(|url| match url.contains('#') {
        true => url.clone(),
        false => format!("{url}#{}", refusal.code()),
    });
    let status = audience.status(refusal);
    let for_this_request = || settings.request_renderer.as_ref()?(refusal, exchange?.head.get()?);
    let mut response = match (audience, &settings.form_renderer) {
        (Audience::Person, Some(render)) => render(refusal),
        (Audience::Person, None) => form::page(refusal, settings.form_home.as_deref()),
        _ => for_this_request()
            .or_else(|| settings.renderer.as_ref().map(|render| render(refusal)))
            .unwrap_or_else(|| problem(refusal, status, link.as_deref())),
    };
    if audience == Audience::Sender {
        *response.status_mut() = status;
    }
    let link = link.map(|url| format!("<{url}>; rel=\"describedby\"; type=\"text/html\""));
    if let Some(Ok(link)) = link.map(HeaderValue::try_from) {
        response.headers_mut().append(LINK, link);
    }
    with_required_headers(response, audience, refusal)
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        render(None, Audience::Program, &self)
    }
}

fn problem(refusal: &Refusal, status: StatusCode, link: Option<&str>) -> Response {
    let mut problem = json!({
        "type": link.unwrap_or("about:blank"),
        "title": status.canonical_reason(),
        "status": status.as_u16(),
        "detail": refusal.to_string(),
        "error": refusal.code(),
        // Where `error` is a string, OAuth clients and Stripe's SDK look here for its text.
        "error_description": refusal.to_string(),
    });
    if let Refusal::ResponseNotStored { status, location } = refusal {
        problem["original_status"] = status.as_u16().into();
        if let Some(location) = location {
            problem["location"] = location.as_str().into();
        }
    }
    // A handler may pass on a refusal from `once`, which must not become its answer for good.
    let keep = refusal.is_temporary().then_some((Keep::Never, Extension(AsksForRetry)));
    let headers = [(CONTENT_TYPE, "application/problem+json")];
    (status, keep, headers, problem.to_string()).into_response()
}

/// Adds the headers that a refusal must have, unless the app has set them.
fn with_required_headers(
    mut response: Response,
    audience: Audience,
    refusal: &Refusal,
) -> Response {
    if let Some(pause) = refusal.retry_after().filter(|_| audience.gets_retry_after(refusal)) {
        let seconds = (pause.as_secs_f64().ceil() as u64).max(1);
        response.headers_mut().entry(RETRY_AFTER).or_insert(seconds.into());
    }
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().entry(WWW_AUTHENTICATE).or_insert(CHALLENGE);
    }
    response
}
