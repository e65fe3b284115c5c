//! A billing API for many tenants: `cargo run --example billing`.
//!
//! A client's key is honoured for 24 hours. Without one the server derives it, so an identical
//! request within five minutes is a duplicate. `PORT` sets the port, and `IDEM_STORE` the store.
//! The balance needs that to be PostgreSQL; the server prints how to start one.
//! `STORE_TIMEOUT` sets the seconds that a call of the store may take.

mod auth;
mod balance;
mod documents;
mod error;

use anyhow::Context;
use axum::{
    Json, Router,
    routing::{get, post},
};
use idem_examples::{Server, store_timeout, store_url};
use idem_runtime::{Idempotency, PostgresStore};
use sqlx::{Connection, PgConnection, PgPool};
use utoipa::OpenApi;

use crate::auth::Scheme;

#[derive(OpenApi)]
#[openapi(
    info(title = "Billing", description = "Invoices, signatures and a prepaid balance."),
    paths(
        documents::create_invoice,
        documents::list_invoices,
        documents::request_signature,
        documents::list_signatures,
        balance::reload,
        balance::show,
    ),
    modifiers(&Scheme),
    security(("api_key" = [])),
)]
struct Api;

/// `Tx` needs the keys in the same database as the balances, so the two share a pool.
async fn open_store(url: &str) -> anyhow::Result<(Idempotency, Router)> {
    if !url.to_ascii_lowercase().starts_with("postgres") {
        return Ok((Idempotency::connect(url).await?, balance::unavailable()));
    }
    // A pool would try for 30 seconds, and then report a timeout in place of the cause.
    let mut first = PgConnection::connect(url).await.context("cannot open IDEM_STORE")?;
    balance::migrate(&mut first).await?;
    let pool = PgPool::connect(url).await?;
    let store = PostgresStore::new(pool.clone());
    store.migrate().await?;
    let routes = Router::new()
        .route("/balance", get(balance::show))
        .route("/balance/reload", post(balance::reload));
    Ok((Idempotency::new(store), routes.with_state(pool)))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Server::bind(3001).await?;
    let (idempotency, balance_routes) = open_store(&store_url()?).await?;
    let idempotency = idempotency.namespace("billing").store_timeout(store_timeout()?);
    let router = Router::new()
        .route("/invoices", post(documents::create_invoice).get(documents::list_invoices))
        .route("/signatures", post(documents::request_signature).get(documents::list_signatures))
        .route("/openapi.json", get(Json(Api::openapi())))
        .with_state(documents::Books::default())
        .merge(balance_routes)
        .layer(idempotency.clone());

    let headers = "-H 'X-API-Key: key_acme' -H 'Content-Type: application/json'";
    println!(
        r#"Billing is at {url}, and describes itself at {url}/openapi.json.
Send any of these twice, and the second answer is a replay:

curl -i {url}/invoices {headers} -d '{{"amount":1200,"currency":"EUR"}}'
curl -i {url}/signatures {headers} -d '{{"document_id":"doc_1","signer":"ada@example.com"}}'
curl -i {url}/balance/reload {headers} -H 'Idempotency-Key: {key}' -d '{{"amount":5000}}'

{how_to_start}
"#,
        url = server.url,
        key = uuid::Uuid::new_v4(),
        how_to_start = balance::NEEDS_POSTGRES,
    );
    server.run(router, &idempotency).await
}
