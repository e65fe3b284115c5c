//! What every release can serve. The body of each request is the name of its order.

use std::time::Duration;

use axum::{Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, Keyring, idempotent};

#[derive(Clone)]
pub struct Shop {
    /// The store's URL.
    pub url: String,
    provider: String,
    build: &'static str,
    client: reqwest::Client,
}

impl Shop {
    pub fn new(url: &str, provider: &str, build: &'static str) -> Self {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { url: url.into(), provider: provider.into(), build, client }
    }

    /// Tells the test of a call, which that may fail or hold up. Gives the name of this build.
    pub async fn call(self, order: String, step: &str, key: String) -> Result<String, StatusCode> {
        let request = self.client.post(&self.provider).json(&(order, self.build, step, key));
        match request.send().await {
            Ok(response) if response.status().is_success() => Ok(self.build.into()),
            _ => Err(StatusCode::BAD_GATEWAY),
        }
    }
}

/// `setup` is the namespace. The word `sealed` in it turns encryption on.
pub async fn connect(url: &str, setup: &str) -> Idempotency {
    let mut idempotency = Idempotency::connect(url).await.unwrap().namespace(setup.to_owned());
    if setup.contains("sealed") {
        idempotency = idempotency.encryption(Keyring::new([7; 32]));
    }
    idempotency.store_timeout(Duration::from_secs(60))
}

pub fn routes() -> Router<Shop> {
    Router::new().route("/plain", post(charge))
}

#[idempotent(scope = ("user", "ada"), lease = "10m")]
async fn charge(State(shop): State<Shop>, order: String) -> Result<String, StatusCode> {
    shop.call(order, "charge", String::new()).await
}
