//! Checks the `Stripe-Signature` of a webhook.

use std::time::UNIX_EPOCH;

use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::StatusCode,
};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use sha2::Sha256;

use super::routes::App;

const TOLERANCE_SECONDS: u64 = 5 * 60;

/// An event that Stripe has sent within the last five minutes.
pub struct Event(pub Value);

impl FromRequest<App> for Event {
    type Rejection = StatusCode;

    async fn from_request(request: Request, app: &App) -> Result<Self, StatusCode> {
        let header = request.headers().get("stripe-signature").cloned();
        let body = Bytes::from_request(request, app).await.map_err(|it| it.status())?;
        let header = header.as_ref().and_then(|it| it.to_str().ok()).unwrap_or_default();
        verify(&app.webhook_secret, header, &body).ok_or(StatusCode::UNAUTHORIZED)?;
        serde_json::from_slice(&body).map(Self).or(Err(StatusCode::BAD_REQUEST))
    }
}

fn verify(secret: &str, header: &str, body: &[u8]) -> Option<()> {
    let values = |name| header.split(',').filter_map(move |it| it.trim().strip_prefix(name));
    let (sent_at, now) = (values("t=").next()?, UNIX_EPOCH.elapsed().ok()?.as_secs());
    let is_fresh = sent_at.parse::<u64>().ok()?.abs_diff(now) <= TOLERANCE_SECONDS;
    let expected = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).ok()?;
    let expected = expected.chain_update(sent_at).chain_update(".").chain_update(body);
    // There are several while a secret is being rolled.
    let mut signatures = values("v1=").filter_map(|it| hex::decode(it).ok());
    (is_fresh && signatures.any(|it| expected.clone().verify_slice(&it).is_ok())).then_some(())
}
