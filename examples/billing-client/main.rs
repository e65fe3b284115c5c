//! Issues one invoice through the `billing` example, however often it is interrupted:
//! `cargo run --example billing-client -- [OPERATION [CENTS]]`.
//!
//! Run it while `billing` is down, or kill it in mid-request, and the next run sends the same key.
//! `BILLING_URL`, `BILLING_API_KEY` and `BILLING_JOURNAL` (a directory) replace the defaults.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, bail};
use idem_examples::setting;
use idem_runtime::client::{FileJournal, Journal, Key, RetryMiddleware};
use reqwest::StatusCode;
use serde_json::json;

const OPEN: &str = "the outcome is open and the key is kept, so run this again with the same \
                    arguments; `cargo run --example billing` starts the server";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments.len() > 2 || arguments.first().is_some_and(|first| first.starts_with('-')) {
        bail!("usage: billing-client [OPERATION [CENTS]]");
    }
    let operation = arguments.first().map_or("demo invoice", String::as_str);
    let cents = arguments.get(1).map_or("1200", |cents| cents.trim());
    let cents: NonZeroU32 = cents.parse().context("CENTS must be a whole number above zero")?;
    let url = setting("BILLING_URL")?.unwrap_or("http://127.0.0.1:3001".into());
    let api_key = setting("BILLING_API_KEY")?.unwrap_or("key_acme".into());
    let directory = setting("BILLING_JOURNAL")?.unwrap_or("target/billing-journal".into());

    let http = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
    let client = reqwest_middleware::ClientBuilder::new(http).with(RetryMiddleware::new()).build();
    let request = client
        .post(format!("{}/invoices", url.trim_end_matches('/')))
        .header("X-API-Key", api_key)
        .json(&json!({ "amount": cents, "currency": "EUR" }));

    let journal = FileJournal::open(directory).await?;
    let key = journal.key(operation).await?;
    println!("key: {key}");

    let request = request.header(Key::HEADER, key).build();
    let request = request.context("BILLING_URL or BILLING_API_KEY is malformed")?;
    let response = client.execute(request).await.context(OPEN)?;
    let status = response.status();
    let replayed = response.headers().contains_key("Idempotent-Replayed");
    let body = response.text().await.context(OPEN)?;
    if status != StatusCode::CREATED {
        // Even a refusal says nothing of an earlier run, whose invoice may exist.
        bail!("billing answered {status}, and the key is kept: {body}");
    }

    // A real client writes the invoice to its own records here, and looks there before it sends.
    println!("{}: {body}", if replayed { "replayed" } else { "created" });
    Ok(journal.settle(operation).await?)
}
