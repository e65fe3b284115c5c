//! A shop that takes each order once, however often it is sent: `cargo run --example checkout`.
//!
//! `PORT` sets the port, and `ORDERS_FILE` the SQLite file, which is `checkout.db` by default. The
//! keys are kept in that file too, unless `IDEM_STORE` names a store such as `redis://127.0.0.1:6379`.
//! `STORE_TIMEOUT` sets the seconds that a call of the store may take.

mod auth;
mod demo;
mod orders;

use std::{num::NonZeroU32, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use idem_examples::{Server, setting, store_timeout};
use idem_runtime::{Attempt, Idempotency, SqliteStore, idempotent};
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    auth::User,
    orders::{Order, Orders},
};

type Failure = (StatusCode, &'static str);
type Placed = Result<(StatusCode, Json<Order>), Failure>;

#[derive(Deserialize)]
struct NewOrder {
    product_id: String,
    quantity: NonZeroU32,
}

#[idempotent(ttl = "24h", scope = "user", lease = "10s")]
async fn create_order(
    State(orders): State<Orders>,
    user: User,
    attempt: Attempt,
    headers: HeaderMap,
    Json(new): Json<NewOrder>,
) -> Placed {
    // Each try gets the same id, so a crash just after the order is saved makes no second one.
    place(attempt.downstream_key("order"), orders, user, headers, new).await
}

async fn place(id: Uuid, orders: Orders, user: User, headers: HeaderMap, new: NewOrder) -> Placed {
    let NewOrder { product_id, quantity } = new;
    if product_id.trim().is_empty() {
        return Err((StatusCode::UNPROCESSABLE_ENTITY, "product_id is empty"));
    }
    if product_id.chars().count() > 100 {
        return Err((StatusCode::UNPROCESSABLE_ENTITY, "product_id has over 100 characters"));
    }
    // A card takes about this long to charge, which leaves time for a second click.
    tokio::time::sleep(Duration::from_millis(300)).await;

    let purchase = headers.get("idempotency-key").and_then(|key| key.to_str().ok()).map(Into::into);
    let order = Order { id: format!("ord_{}", id.simple()), product_id, quantity, purchase };
    orders.add(&user, &order).await.map_err(failed)?;
    Ok((StatusCode::CREATED, Json(order)))
}

async fn list_orders(
    State(orders): State<Orders>,
    user: User,
) -> Result<Json<Vec<Order>>, Failure> {
    orders.of(&user).await.map(Json).map_err(failed)
}

fn failed(error: impl std::fmt::Display) -> Failure {
    tracing::error!(%error, "the orders cannot be reached");
    (StatusCode::INTERNAL_SERVER_ERROR, "The shop cannot reach its orders.")
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Server::bind(3000).await?;
    let orders = Orders::open(setting("ORDERS_FILE")?.as_deref().unwrap_or("checkout.db")).await?;
    let idempotency = match setting("IDEM_STORE")? {
        Some(url) => Idempotency::connect(&url).await?,
        None => {
            let store = SqliteStore::new(orders.pool.clone());
            store.migrate().await?;
            Idempotency::new(store)
        }
    };
    let idempotency = idempotency.namespace("checkout").store_timeout(store_timeout()?);
    let router = Router::new()
        .route("/api/orders", post(create_order).get(list_orders))
        .route("/api/unprotected/orders", post(demo::create_order_unprotected))
        .layer(idempotency.clone())
        .with_state(orders);

    println!(
        r#"Open {url} in a browser, or send this twice:

curl -i {url}/api/orders -H 'Authorization: Bearer alice' -H 'Idempotency-Key: {key}' -H 'Content-Type: application/json' -d '{{"product_id":"prod_123","quantity":2}}'

The second answer is the first one again, with Idempotent-Replayed: true. There is one order:

curl {url}/api/orders -H 'Authorization: Bearer alice'
"#,
        url = server.url,
        key = Uuid::new_v4(),
    );
    server.run(demo::add_to(router), &idempotency).await
}
