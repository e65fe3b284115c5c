//! The client of the payment provider. Only an answer that can no longer change becomes a value.

use std::time::Duration;

use idem_runtime::Failure;
use reqwest::{Client, RequestBuilder, Response, StatusCode, header::RETRY_AFTER};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{auth::User, crash, orders::Order};

#[derive(Clone)]
pub struct Provider {
    client: Client,
    pub url: String,
}

#[derive(Serialize, Deserialize)]
pub struct Charge {
    pub id: String,
}

#[derive(Serialize, Deserialize)]
pub struct Declined;

/// A charge, a refund or a receipt, as the provider has it.
#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Entry {
    Succeeded { id: String },
    Pending,
    Failed,
}

impl Entry {
    /// Its id, unless it has failed. One that is pending may still go either way.
    fn settled(self) -> Result<Option<String>, Failure> {
        match self {
            Self::Succeeded { id } => Ok(Some(id)),
            Self::Pending => Err("It is still pending at the provider.".into()),
            Self::Failed => Ok(None),
        }
    }
}

impl Provider {
    pub fn at(url: String) -> reqwest::Result<Self> {
        let client = Client::builder().no_proxy().timeout(Duration::from_secs(5)).build()?;
        Ok(Self { client, url })
    }

    /// Every parameter comes from the recorded order, so each try sends the same ones with `key`.
    /// The key is also the charge's reference, which the provider keeps for good.
    pub async fn charge(
        &self,
        key: Uuid,
        order: &Order,
    ) -> Result<Result<Charge, Declined>, Failure> {
        let more =
            json!({ "cents": order.cents, "card": order.card, "reference": key.to_string() });
        let id = crash::around("charge", self.create("charges", "reference", key, order, more));
        Ok(id.await?.map(|id| Charge { id }).ok_or(Declined))
    }

    /// The charge that was made with `key`, if any was. It fails while that is pending.
    pub async fn find_charge(&self, key: Uuid) -> Result<Option<Charge>, Failure> {
        let reference = json!(key.to_string());
        let found = crash::around("lookup", self.find("charges", "reference", &reference)).await?;
        Ok(found.map_or(Ok(None), Entry::settled)?.map(|id| Charge { id }))
    }

    pub async fn refund(&self, key: Uuid, order: &Order, charge: Charge) -> Result<(), Failure> {
        let refund = self.create("refunds", "charge", key, order, json!({ "charge": charge.id }));
        let id = crash::around("refund", refund).await?;
        id.map(drop).ok_or_else(|| Failure::park("The refund has failed."))
    }

    pub async fn send_receipt(&self, key: Uuid, order: &Order) -> Result<(), Failure> {
        let receipt = self.create("receipts", "order", key, order, json!({}));
        let id = crash::around("receipt", receipt).await?;
        id.map(drop).ok_or_else(|| Failure::park("The receipt has bounced."))
    }

    /// Makes an entry, which its parameter `found_by` finds again. Gives its id, unless it has failed.
    async fn create(
        &self,
        kind: &str,
        found_by: &str,
        key: Uuid,
        order: &Order,
        mut parameters: Value,
    ) -> Result<Option<String>, Failure> {
        parameters["order"] = json!(order.id);
        parameters["customer"] = json!(order.customer);
        let request = self.client.post(format!("{}/{kind}", self.url)).json(&parameters);
        let response = send(request.header("idempotency-key", key.to_string())).await?;
        let status = response.status();
        let body: Value = response.json().await.unwrap_or_default();
        match (status.as_u16(), body["error"]["code"].as_str().unwrap_or("no code")) {
            (200, _) if body["status"] != "pending" => Entry::deserialize(body)?.settled(),
            (402, _) => Ok(None),
            // Every retry with this key would get the same answer, so ask how things stand by now.
            (200 | 500, _) | (400, "charge_already_refunded") => {
                let found = self.find(kind, found_by, &parameters[found_by]).await?;
                found
                    .ok_or(format!("The provider answered {status}, and shows nothing yet."))?
                    .settled()
            }
            (400, code) => Err(Failure::park(format!("The provider has refused: {code}"))),
            // A 409 is among these. It says that an earlier call with this key is still running.
            (_, code) => Err(format!("The provider answered {status}: {code}").into()),
        }
    }

    /// The latest entry that has this value for a parameter.
    async fn find(&self, kind: &str, name: &str, value: &Value) -> Result<Option<Entry>, Failure> {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let response = send(self.client.get(format!("{}/{kind}?{name}={value}", self.url))).await?;
        Ok(response.error_for_status()?.json::<Vec<Entry>>().await?.pop())
    }

    /// The user's charges, refunds or receipts.
    pub async fn list(&self, kind: &str, user: &User) -> reqwest::Result<Vec<Value>> {
        let response = self.client.get(format!("{}/{kind}", self.url)).send().await?;
        let entries: Vec<Value> = response.error_for_status()?.json().await?;
        let own = entries.into_iter().filter(|entry| entry["customer"] == user.name);
        let brief =
            |it: Value| json!({ "id": it["id"], "order": it["order"], "status": it["status"] });
        Ok(own.map(brief).collect())
    }
}

/// Sends a request, and honours a rate limit's `Retry-After`.
async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    let response = match request.send().await {
        Err(error) if error.is_timeout() => return Err("The provider did not answer.".into()),
        response => response?,
    };
    let seconds = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
    match (response.status(), seconds.map(Duration::from_secs)) {
        (StatusCode::TOO_MANY_REQUESTS, Some(pause)) => {
            Err(Failure::retry_after(pause, "The provider has asked for a pause."))
        }
        _ => Ok(response),
    }
}
