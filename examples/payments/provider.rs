//! The client of the payment provider.

use std::time::Duration;

use reqwest::Client;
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

/// What the provider has made of a call.
#[derive(Deserialize)]
struct Entry {
    id: String,
    status: String,
}

impl Entry {
    fn into_charge(self) -> Result<Charge, Declined> {
        if self.status == "succeeded" { Ok(Charge { id: self.id }) } else { Err(Declined) }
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
    ) -> reqwest::Result<Result<Charge, Declined>> {
        let more =
            json!({ "cents": order.cents, "card": order.card, "reference": key.to_string() });
        crash::around("charge", self.create("charges", key, order, more))
            .await
            .map(Entry::into_charge)
    }

    /// The charge that was made with `key`, if any was.
    pub async fn find_charge(&self, key: Uuid) -> reqwest::Result<Option<Charge>> {
        let request = self.client.get(format!("{}/charges?reference={key}", self.url));
        let find = async { request.send().await?.error_for_status()?.json().await };
        let found: Vec<Entry> = crash::around("lookup", find).await?;
        Ok(found.into_iter().find_map(|entry| entry.into_charge().ok()))
    }

    /// A charge that has been refunded already is as good as one that is refunded now.
    pub async fn refund(&self, key: Uuid, order: &Order, charge: &Charge) -> reqwest::Result<()> {
        let refund = self.create("refunds", key, order, json!({ "charge": charge.id }));
        crash::around("refund", refund).await.map(drop)
    }

    pub async fn send_receipt(&self, key: Uuid, order: &Order) -> reqwest::Result<()> {
        crash::around("receipt", self.create("receipts", key, order, json!({}))).await.map(drop)
    }

    async fn create(
        &self,
        kind: &str,
        key: Uuid,
        order: &Order,
        mut parameters: Value,
    ) -> reqwest::Result<Entry> {
        parameters["order"] = json!(order.id);
        parameters["customer"] = json!(order.customer);
        let request = self.client.post(format!("{}/{kind}", self.url)).json(&parameters);
        let response = request.header("idempotency-key", key.to_string()).send().await?;
        response.error_for_status()?.json().await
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
