//! The client of Stripe's PaymentIntents. Only an answer that can no longer change becomes a value.
//!
//! For Stripe itself, turn on a TLS feature of reqwest, and send a debit's `mandate_data` in `confirm`.

use std::time::Duration;

use idem_runtime::Failure;
use reqwest::{
    Client, RequestBuilder, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::orders::Order;

#[derive(Clone)]
pub struct Stripe {
    pub client: Client,
    /// Such as `https://api.stripe.com`.
    pub url: String,
    pub secret_key: String,
    /// The shop's address, to which the bank's page returns. Without one, Stripe names no such
    /// page, and leaves 3-D Secure to Stripe.js.
    pub return_to: Option<String>,
}

/// Whose turn it is after a confirmation.
#[derive(Serialize, Deserialize)]
pub enum Next {
    /// The customer must approve, on this page.
    Customer(Option<String>),
    Bank,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Cancel {
    /// The intent has taken no money, and never will.
    Done,
    /// It has succeeded.
    TooLate,
}

/// Any other status is an error, and never taken for a "no".
#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    RequiresPaymentMethod,
    RequiresConfirmation,
    RequiresAction,
    Processing,
    Succeeded,
    Canceled,
}

struct Reply {
    status: u16,
    body: Value,
}

impl Stripe {
    pub fn client() -> reqwest::Result<Client> {
        Client::builder().no_proxy().timeout(Duration::from_secs(5)).build()
    }

    /// Gives the id of an intent that is yet to be confirmed, unless Stripe refuses the method.
    pub async fn create_intent(
        &self,
        key: Uuid,
        order: &Order,
        method: &str,
    ) -> Result<Option<String>, Failure> {
        let form = [
            ("amount", &*order.cents.to_string()),
            ("currency", "eur"),
            ("payment_method", method),
            ("payment_method_types[]", "card"),
            ("payment_method_types[]", "sepa_debit"),
            ("metadata[order]", &order.id.to_string()),
            ("metadata[key]", &key.to_string()),
        ];
        let reply = self.post("payment_intents", Some(key), &form).await?;
        match reply.status {
            200 => id_of(&reply.body).map(Some),
            400 | 402 | 404 => {
                tracing::warn!(order.id, "{}", reply.failure().message());
                Ok(None)
            }
            // Every retry with this key gets the same 500, whether or not the intent was made.
            500 => self.find_intent(key).await?.ok_or_else(|| reply.failure()).map(Some),
            _ => Err(reply.failure()),
        }
    }

    /// The intent that was made with `key`. Stripe's search can lag by an hour, but an intent that
    /// it misses is never confirmed.
    pub async fn find_intent(&self, key: Uuid) -> Result<Option<String>, Failure> {
        let query = serde_urlencoded::to_string([("query", format!("metadata['key']:'{key}'"))])?;
        let found = self.get(&format!("payment_intents/search?{query}")).await?;
        found["data"].get(0).map(id_of).transpose()
    }

    /// Starts the payment. [`is_paid`](Self::is_paid) says how it has gone.
    pub async fn confirm(&self, key: Uuid, order: &Order, intent: &str) -> Result<Next, Failure> {
        let page = self.return_to.as_ref().map(|shop| format!("{shop}/?order={}", order.id));
        let form: Vec<_> = page.iter().map(|page| ("return_url", page.as_str())).collect();
        let path = format!("payment_intents/{intent}");
        let reply = self.post(&format!("{path}/confirm"), Some(key), &form).await?;
        let intent = match reply.status {
            200 => reply.body,
            // A decline, or an answer that every retry would get too. The intent says what is so.
            400 | 402 | 500 => self.get(&path).await?,
            // A 409 is among these. It says that an earlier call with this key is still running.
            _ => return Err(reply.failure()),
        };
        let bank_page = intent["next_action"]["redirect_to_url"]["url"].as_str();
        Ok(match Status::deserialize(&intent["status"])? {
            Status::RequiresAction => Next::Customer(bank_page.map(Into::into)),
            _ => Next::Bank,
        })
    }

    /// `None` while the customer or the bank has yet to decide. After a "no", cancel the intent,
    /// which could otherwise be confirmed again.
    pub async fn is_paid(&self, intent: &str) -> Result<Option<bool>, Failure> {
        Ok(match self.status(intent).await? {
            Status::RequiresAction | Status::Processing => None,
            status => Some(status == Status::Succeeded),
        })
    }

    /// `None` while a debit is under way.
    pub async fn at_rest(&self, intent: &str) -> Result<Option<()>, Failure> {
        Ok((self.status(intent).await? != Status::Processing).then_some(()))
    }

    /// This sends no key. A second cancel does no harm, while a stored 500 would block it for good.
    pub async fn cancel(&self, intent: &str) -> Result<Cancel, Failure> {
        let reply = self.post(&format!("payment_intents/{intent}/cancel"), None, &[]).await?;
        if reply.status == 200 {
            return Ok(Cancel::Done);
        }
        match self.status(intent).await? {
            Status::Canceled => Ok(Cancel::Done),
            Status::Succeeded => Ok(Cancel::TooLate),
            _ => Err(reply.failure()),
        }
    }

    /// Gives the id of the refund, which may still be pending.
    pub async fn refund(&self, key: Uuid, order: &Order, intent: &str) -> Result<String, Failure> {
        let (order, ours) = (order.id.to_string(), key.to_string());
        let form =
            [("payment_intent", intent), ("metadata[order]", &order), ("metadata[key]", &ours)];
        let reply = self.post("refunds", Some(key), &form).await?;
        let is_refunded = reply.body["error"]["code"] == "charge_already_refunded";
        match reply.status {
            200 => id_of(&reply.body),
            400 | 402 if !is_refunded => Err(Failure::park(reply.failure().message())),
            // Staff have refunded it, or a stored 500 may hide our own refund. The newest is first.
            400 | 500 => {
                let listed = self.get(&format!("refunds?payment_intent={intent}")).await?;
                let mut refunds = listed["data"].as_array().into_iter().flatten();
                let found = refunds.find(|it| is_refunded || it["metadata"]["key"] == ours);
                id_of(found.ok_or_else(|| reply.failure())?)
            }
            _ => Err(reply.failure()),
        }
    }

    /// `None` while the refund is pending.
    pub async fn refunded(&self, refund: &str) -> Result<Option<()>, Failure> {
        match self.get(&format!("refunds/{refund}")).await?["status"].as_str() {
            Some("succeeded") => Ok(Some(())),
            Some("pending" | "requires_action") => Ok(None),
            _ => Err(Failure::park(format!("The refund {refund} has failed."))),
        }
    }

    async fn status(&self, intent: &str) -> Result<Status, Failure> {
        Ok(Status::deserialize(&self.get(&format!("payment_intents/{intent}")).await?["status"])?)
    }

    async fn get(&self, path: &str) -> Result<Value, Failure> {
        let reply = self.send(self.client.get(format!("{}/v1/{path}", self.url))).await?;
        if reply.status == 200 { Ok(reply.body) } else { Err(reply.failure()) }
    }

    async fn post(
        &self,
        path: &str,
        key: Option<Uuid>,
        form: &[(&str, &str)],
    ) -> Result<Reply, Failure> {
        let mut request = (self.client.post(format!("{}/v1/{path}", self.url)))
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(serde_urlencoded::to_string(form)?);
        if let Some(key) = key {
            request = request.header("idempotency-key", key.to_string());
        }
        self.send(request).await
    }

    /// Sends a request, and honours a rate limit's `Retry-After`.
    async fn send(&self, request: RequestBuilder) -> Result<Reply, Failure> {
        let response = request.bearer_auth(&self.secret_key).send().await?;
        let pause = response.headers().get(RETRY_AFTER);
        let pause = pause.and_then(|it| it.to_str().ok()?.parse().ok()).map(Duration::from_secs);
        if let (StatusCode::TOO_MANY_REQUESTS, Some(pause)) = (response.status(), pause) {
            return Err(Failure::retry_after(pause, "Stripe has asked for a pause."));
        }
        let (status, body) = (response.status().as_u16(), response.bytes().await?);
        Ok(Reply { status, body: serde_json::from_slice(&body).unwrap_or_default() })
    }
}

impl Reply {
    fn failure(&self) -> Failure {
        let code = self.body["error"]["code"].as_str().unwrap_or("no code");
        format!("Stripe answered {}: {code}", self.status).into()
    }
}

fn id_of(object: &Value) -> Result<String, Failure> {
    Ok(object["id"].as_str().ok_or("Stripe's answer has no id.")?.into())
}
