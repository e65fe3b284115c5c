//! Checks a Standard Webhooks signature.
//!
//! This must be an extractor. Extractors run before the key is claimed, so a forged delivery is
//! turned away without using up the id of the real one.

use std::{str::FromStr, time::UNIX_EPOCH};

use anyhow::Context;
use axum::{
    Json,
    body::Bytes,
    extract::{FromRef, FromRequest, Request},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use serde::de::DeserializeOwned;
use sha2::Sha256;

const TOLERANCE_SECONDS: u64 = 5 * 60;

#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

impl FromStr for Secret {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let bytes = BASE64_STANDARD.decode(text.strip_prefix("whsec_").unwrap_or(text)).ok();
        let bytes = bytes.filter(|bytes| !bytes.is_empty());
        let bytes = bytes.context("WEBHOOK_SECRET must be whsec_ followed by base64")?;
        Ok(Self(Hmac::new_from_slice(&bytes)?))
    }
}

impl Secret {
    fn mac(&self, id: &str, timestamp: u64, body: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(body)
    }

    fn verify(&self, headers: &HeaderMap, body: &[u8]) -> Result<(), String> {
        let header = |name| {
            let text = headers.get(name).and_then(|value| value.to_str().ok());
            text.ok_or_else(|| format!("The {name} header is missing or is not ASCII."))
        };
        let timestamp = header("webhook-timestamp")?.parse::<u64>().ok();
        let timestamp = timestamp
            .filter(|timestamp| timestamp.abs_diff(now()) <= TOLERANCE_SECONDS)
            .ok_or("The webhook-timestamp is not a Unix time within five minutes of now.")?;
        let expected = self.mac(header("webhook-id")?, timestamp, body);
        // There are several while the sender rotates its secret.
        let is_signed = header("webhook-signature")?
            .split_whitespace()
            .filter_map(|signature| BASE64_STANDARD.decode(signature.strip_prefix("v1,")?).ok())
            .any(|signature| expected.clone().verify_slice(&signature).is_ok());
        if is_signed { Ok(()) } else { Err("The webhook-signature does not match.".into()) }
    }

    /// A delivery as the sender would make it now.
    pub fn curl_arguments(&self, id: &str, body: &str) -> String {
        let timestamp = now();
        let mac = self.mac(id, timestamp, body.as_bytes()).finalize();
        let signature = BASE64_STANDARD.encode(mac.into_bytes());
        format!(
            "-H 'webhook-id: {id}' -H 'webhook-timestamp: {timestamp}' \
             -H 'webhook-signature: v1,{signature}' -d '{body}'"
        )
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A JSON body that the holder of the secret sent.
pub struct Signed<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Signed<T>
where
    Secret: FromRef<S>,
{
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let headers = request.headers().clone();
        let body =
            Bytes::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        Secret::from_ref(state)
            .verify(&headers, &body)
            .map_err(|reason| (StatusCode::UNAUTHORIZED, reason).into_response())?;
        let Json(value) = Json::from_bytes(&body).map_err(IntoResponse::into_response)?;
        Ok(Self(value))
    }
}
