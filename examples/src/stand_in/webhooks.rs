//! Sends signed events as Stripe does, at a good time or a bad one.

use std::{sync::Arc, time::Duration};

use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use reqwest::Client;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::Sha256;
use uuid::Uuid;

use super::ledger::now;

/// What the events are signed with.
pub const WEBHOOK_SECRET: &str = "whsec_stand_in";

const DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Delivery {
    #[default]
    Once,
    /// It is answered before the call that has caused it.
    Early,
    Twice,
    Never,
}

#[derive(Clone, Default)]
pub(super) struct Webhooks {
    pub(super) url: Option<String>,
    pub(super) delivery: Arc<Mutex<Delivery>>,
}

impl Webhooks {
    /// Tells of the status that an intent or a refund has reached. A delivery that fails is lost.
    pub(super) async fn announce(&self, object: &Value) {
        let Some(url) = self.url.clone() else { return };
        let kind = match object["status"].as_str().unwrap_or_default() {
            _ if object["payment_intent"].is_string() => "refund.created".into(),
            "requires_payment_method" => "payment_intent.payment_failed".into(),
            status => format!("payment_intent.{status}"),
        };
        let id = format!("evt_{}", Uuid::new_v4().simple());
        let event = json!({ "id": id, "type": kind, "data": { "object": object } }).to_string();
        let delivery = *self.delivery.lock();
        let copies = match delivery {
            Delivery::Early => return deliver(&url, event).await,
            Delivery::Never => 0,
            Delivery::Once => 1,
            Delivery::Twice => 2,
        };
        tokio::spawn(async move {
            for _ in 0..copies {
                tokio::time::sleep(DELAY).await;
                deliver(&url, event.clone()).await;
            }
        });
    }
}

/// The `Stripe-Signature` of `body`, as if it was sent at this Unix time.
pub fn signature(body: &str, at: u64) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(WEBHOOK_SECRET.as_bytes()).expect("any length fits");
    let mac = mac.chain_update(format!("{at}.{body}")).finalize();
    format!("t={at},v1={}", hex::encode(mac.into_bytes()))
}

async fn deliver(url: &str, event: String) {
    let send = async {
        let client = Client::builder().no_proxy().timeout(Duration::from_secs(3)).build()?;
        let request = client.post(url).header("stripe-signature", signature(&event, now() as u64));
        request.header("content-type", "application/json").body(event).send().await
    };
    if let Err(error) = send.await.and_then(|response| response.error_for_status()) {
        tracing::warn!(%error, "the stand-in could not deliver a webhook");
    }
}
