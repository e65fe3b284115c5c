//! A shop that takes each order once, however often it is sent: `cargo run --example checkout`.
//!
//! `PORT` sets the port, and `IDEM_STORE` the store, such as `redis://127.0.0.1:6379`. Instances
//! on one store share their keys. The orders stand in for a database, and each instance has its own.

mod auth;
mod demo;

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use idem_examples::{Server, store_url};
use idem_runtime::{Idempotency, idempotent};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::auth::User;

type Orders = Arc<Mutex<HashMap<User, Vec<Order>>>>;

#[derive(Deserialize)]
struct NewOrder {
    product_id: String,
    quantity: NonZeroU32,
}

#[derive(Clone, Serialize)]
struct Order {
    id: String,
    product_id: String,
    quantity: NonZeroU32,
}

// `inner` is here only for the page's switch that turns protection off.
#[idempotent(ttl = "24h", scope = "user", inner = create_order_unprotected)]
async fn create_order(
    State(orders): State<Orders>,
    user: User,
    Json(NewOrder { product_id, quantity }): Json<NewOrder>,
) -> Result<(StatusCode, Json<Order>), (StatusCode, &'static str)> {
    if product_id.trim().is_empty() {
        return Err((StatusCode::UNPROCESSABLE_ENTITY, "product_id is empty"));
    }
    // A card takes about this long to charge, which leaves time for a second click.
    tokio::time::sleep(Duration::from_millis(300)).await;

    let order = Order { id: format!("ord_{}", Uuid::new_v4().simple()), product_id, quantity };
    orders.lock().entry(user).or_default().push(order.clone());
    Ok((StatusCode::CREATED, Json(order)))
}

async fn list_orders(State(orders): State<Orders>, user: User) -> Json<Vec<Order>> {
    Json(orders.lock().get(&user).cloned().unwrap_or_default())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Server::bind(3000).await?;
    let idempotency = Idempotency::connect(&store_url()?).await?.namespace("checkout");
    let router = Router::new()
        .route("/api/orders", post(create_order).get(list_orders))
        .route("/api/unprotected/orders", post(create_order_unprotected))
        .layer(idempotency.clone())
        .with_state(Orders::default());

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
