//! A payment in three steps. Its response names the build that ran each.

use axum::{Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, Steps, Tx, idempotent, mysql, sqlite};

use super::plain::Shop;

type Paid = Result<String, StatusCode>;

/// The word `secret` in `setup` turns on a fingerprint secret, which is as old as steps.
pub fn with_secret(idempotency: Idempotency, setup: &str) -> Idempotency {
    if setup.contains("secret") { idempotency.fingerprint_secret([9; 32]) } else { idempotency }
}

pub fn routes() -> Router<Shop> {
    Router::new()
        .route("/pay", post(with_a_short_lease))
        .route("/patient", post(with_a_long_lease))
        .route("/brief", post(with_a_short_ttl))
}

#[idempotent(scope = ("user", "ada"), lease = "3s")]
async fn with_a_short_lease(State(shop): State<Shop>, mut steps: Steps, order: String) -> Paid {
    pay(&shop, &mut steps, &order).await
}

#[idempotent(scope = ("user", "ada"), lease = "10m")]
async fn with_a_long_lease(State(shop): State<Shop>, mut steps: Steps, order: String) -> Paid {
    pay(&shop, &mut steps, &order).await
}

#[idempotent(scope = ("user", "ada"), lease = "3s", ttl = "4s")]
async fn with_a_short_ttl(State(shop): State<Shop>, mut steps: Steps, order: String) -> Paid {
    pay(&shop, &mut steps, &order).await
}

/// On a SQL store, `ship` is a `commit` that adds a row to the table `shipped`. The call `pack` is
/// no step, so the test can stop a payment between two steps.
pub async fn pay(shop: &Shop, steps: &mut Steps, order: &str) -> Paid {
    let copies = || (shop.clone(), order.to_owned());
    macro_rules! run {
        ($name:literal) => {{
            let (shop, order) = copies();
            steps
                .run($name, async move |key| shop.call(order, $name, key.to_string()).await)
                .await?
        }};
    }
    macro_rules! ship {
        ($tx:ty, $insert:literal) => {{
            let (shop, order) = copies();
            let step = async move |tx: &mut $tx| {
                let inserted = sqlx::query($insert).bind(order.clone()).execute(&mut **tx).await;
                inserted.or(Err(StatusCode::BAD_GATEWAY))?;
                shop.call(order, "ship", String::new()).await
            };
            steps.commit("ship", step).await?
        }};
    }
    let (ordered, charged) = (run!("order"), run!("charge"));
    shop.clone().call(order.to_owned(), "pack", String::new()).await?;
    let shipped = match shop.url.split(':').next() {
        Some("postgres") => ship!(Tx, "INSERT INTO shipped VALUES ($1)"),
        Some("mysql") => ship!(mysql::Tx, "INSERT INTO shipped VALUES (?)"),
        Some("sqlite") => ship!(sqlite::Tx, "INSERT INTO shipped VALUES (?)"),
        _ => run!("ship"),
    };
    Ok(format!("{ordered} {charged} {shipped}"))
}
