//! What every request passes through: the check of its access, and the headers of its response.

use std::sync::LazyLock;

use axum::{
    extract::Request,
    http::{HeaderValue, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};

use crate::{access::Access, links::Links, pages, problem::Problem};

/// The page's own style sheet is all that a browser may load or run.
static CONTENT_POLICY: LazyLock<HeaderValue> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Sha256::digest(pages::STYLE));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{style}'; img-src data:; form-action 'self'; \
         base-uri 'none'; frame-ancestors 'none'"
    );
    policy.try_into().expect("base64 is valid in a header")
});

/// An operator who may read, and the way from their page to the others.
#[derive(Clone)]
pub(crate) struct Visit {
    pub(crate) access: Access,
    pub(crate) links: Links,
}

pub(crate) async fn serve(
    access: Result<Access, Response>,
    mut request: Request,
    next: Next,
) -> Response {
    let wants_page = !request.uri().path().starts_with("/api/");
    let (visit, mut response) = match access {
        Ok(access) if access.reads => {
            let visit = Visit { access, links: Links::from(&request) };
            request.extensions_mut().insert(visit.clone());
            (Some(visit), next.run(request).await)
        }
        Ok(access) => (None, Problem::forbidden(&access.name, "use this console").into_response()),
        Err(refusal) => (None, refusal),
    };
    if let Some(problem) = response.extensions_mut().remove::<Problem>().filter(|_| wants_page) {
        let (page, body) = pages::problem(visit.as_ref(), &problem).into_response().into_parts();
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().extend(page.headers);
        *response.body_mut() = body;
    }
    let fixed = [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, a browser would send the console's own posts with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
    ];
    let headers = response.headers_mut();
    headers.extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    // An authorizer's own sign-in page may bring its own policy.
    headers.entry(header::CONTENT_SECURITY_POLICY).or_insert_with(|| CONTENT_POLICY.clone());
    response
}
