//! The shop against localstripe, which is someone else's reading of Stripe's API.
//!
//! It shows that the requests, the statuses and the webhooks' signatures fit. It ignores idempotency
//! keys, so it cannot show that a call which is sent twice acts once, nor what becomes of a stored
//! 500 or a key in use. It also has no search and no `return_url`, and a debit that clears does so at
//! once. Only the stand-in tests those.

use std::{path::Path, process::Command};

use idem_examples::stand_in::WEBHOOK_SECRET;
use idem_tests::{Process, eventually, free_port};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    sale::Shop,
    stripe::{Cancel, Stripe},
    world::Visit,
};
use crate::support::serve;

const SECRET_KEY: &str = "sk_test_local";

/// A visit to a shop that has a localstripe of its own.
struct Local {
    visit: Visit,
    /// The statuses with which the shop has answered its webhooks.
    webhooks: tokio::sync::mpsc::UnboundedReceiver<u16>,
    _server: (Process, TempDir),
}

impl Local {
    async fn start() -> Self {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/localstripe");
        let (port, scratch) = (free_port(), TempDir::new().unwrap());
        let mut command = Command::new(directory.join("venv/bin/python"));
        command.arg(directory.join("serve.py")).arg(port.to_string()).current_dir(&scratch);
        let process = Process::listening(&mut command, port).await;

        let visit = Visit::with(|shop| {
            let (url, secret_key) = (format!("http://127.0.0.1:{port}"), SECRET_KEY.into());
            Shop { stripe: Stripe { url, secret_key, return_to: None, ..shop.stripe }, ..shop }
        });
        let (visit, (answered, webhooks)) = (visit.await, tokio::sync::mpsc::unbounded_channel());
        let note = axum::middleware::map_response(move |response: axum::response::Response| {
            answered.send(response.status().as_u16()).ok();
            async { response }
        });
        let shop = serve(visit.router.clone().layer(note)).await;
        let local = Self { visit, webhooks, _server: (process, scratch) };
        let url = format!("http://127.0.0.1:{shop}/webhooks/stripe");
        local.call("_config/webhooks/shop", json!({ "url": url, "secret": WEBHOOK_SECRET })).await;
        local
    }

    /// A GET if `body` is null.
    async fn call(&self, path: &str, body: Value) -> Value {
        let Stripe { client, url, .. } = &self.visit.app.shop.stripe;
        let url = format!("{url}/{path}");
        let request = if body.is_null() { client.get(url) } else { client.post(url).json(&body) };
        let response = request.bearer_auth(SECRET_KEY).send().await.unwrap();
        response.error_for_status().unwrap().json().await.unwrap_or_default()
    }

    async fn pay(&self, key: &str, method: Value) -> (u16, Value) {
        let method = self.call("v1/payment_methods", method).await;
        self.visit.pay(key, method["id"].as_str().unwrap()).await
    }

    async fn intents(&self) -> Vec<Value> {
        self.call("v1/payment_intents", Value::Null).await["data"].as_array().unwrap().clone()
    }

    async fn statuses(&self) -> Vec<Value> {
        self.intents().await.iter().map(|intent| intent["status"].clone()).collect()
    }

    /// Does what its Stripe.js does when the customer approves or declines.
    async fn authenticate(&self, success: bool) {
        let mut intents = self.intents().await.into_iter();
        let intent = intents.find(|it| it["status"] == "requires_action").unwrap();
        let path = format!("v1/payment_intents/{}/_authenticate", intent["id"].as_str().unwrap());
        let body = json!({ "client_secret": intent["client_secret"], "success": success });
        self.call(&path, body).await;
    }
}

fn card() -> Value {
    let card =
        json!({ "number": "4000000000003220", "exp_month": 1, "exp_year": 2099, "cvc": "123" });
    json!({ "type": "card", "card": card })
}

fn account(iban: &str) -> Value {
    json!({ "type": "sepa_debit", "sepa_debit": { "iban": iban } })
}

#[tokio::test]
async fn three_d_secure_is_declined_then_cancelled_and_then_approved() {
    let mut local = Local::start().await;
    let waiting = (202, json!({ "is": "authenticate", "bank_page": null }));
    assert_eq!(local.pay("declined", card()).await, waiting);
    local.authenticate(false).await;
    local.visit.ask("/check").await;
    assert_eq!(local.visit.until("unpaid").await.0, None);

    assert_eq!(local.pay("cancelled", card()).await, waiting);
    local.visit.ask("/cancel").await;
    assert_eq!(local.visit.until("unpaid").await.0, None);
    assert_eq!(local.statuses().await, ["canceled", "canceled"]);

    assert_eq!(local.pay("approved", card()).await, waiting);
    local.authenticate(true).await;
    assert_eq!(local.visit.until("paid").await.0.unwrap(), "sold");
    let answered = eventually("a webhook is answered", async || local.webhooks.try_recv().ok());
    assert_eq!(answered.await, 200);
    assert_eq!(local.statuses().await, ["canceled", "canceled", "succeeded"]);
}

#[tokio::test]
async fn a_debit_bounces_and_another_clears_and_can_only_be_refunded() {
    let local = Local::start().await;
    // It is `processing` for half a second, which a busy machine can miss.
    let (status, answer) = local.pay("bounces", account("DE62370400440532013001")).await;
    assert!(status == 402 || answer == json!({ "is": "processing" }), "{status} {answer}");
    assert_eq!(local.visit.until("unpaid").await.0, None);

    local.pay("clears", account("DE89370400440532013000")).await;
    assert_eq!(local.visit.until("paid").await.0.unwrap(), "sold");
    assert_eq!(local.statuses().await, ["canceled", "succeeded"]);

    let (stripe, intents) = (&local.visit.app.shop.stripe, local.intents().await);
    let intent = intents[1]["id"].as_str().unwrap();
    assert!(stripe.cancel(intent).await.unwrap() == Cancel::TooLate);
    let refund = stripe.refund(uuid::Uuid::new_v4(), &local.visit.order, intent).await.unwrap();
    assert_eq!(stripe.refunded(&refund).await.unwrap(), Some(()));
}
