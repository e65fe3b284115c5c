//! Which failures may pass, so that another try is worth making.

use http::{StatusCode, header::RETRY_AFTER};
use reqwest::Response;
use reqwest_middleware::Error;

use crate::refusal::Refusal;

/// How Stripe and the IETF's draft say that another copy is still running.
const STILL_RUNNING: [&str; 2] = ["idempotency_key_in_use", "request is outstanding"];

/// reqwest reports whatever goes wrong between connecting and the response's head, on any version
/// of HTTP, as an error of the request. A bad URL or a redirect loop is another kind.
pub(super) fn error_is_passing(error: &Error) -> bool {
    matches!(error, Error::Reqwest(error) if error.is_request() || error.is_timeout())
}

pub(super) fn response_is_passing(response: &Response, body: &[u8]) -> bool {
    let flag = |name| {
        let value = response.headers().get(name)?.to_str().ok()?;
        value.to_ascii_lowercase().parse::<bool>().ok()
    };
    if flag("idempotent-replayed") == Some(true) {
        return false;
    }
    flag("stripe-should-retry").unwrap_or_else(|| match response.status() {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_EARLY | StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::CONFLICT => {
            // An app may render refusals in any format, so the words count wherever they stand.
            let body = String::from_utf8_lossy(body);
            response.headers().contains_key(RETRY_AFTER)
                || body.contains(Refusal::InProgress.code())
                || STILL_RUNNING.iter().any(|words| body.contains(words))
        }
        status => status.is_server_error(),
    })
}
