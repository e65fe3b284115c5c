//! A prepaid balance in PostgreSQL. A reload commits exactly once, even if the process dies.

use std::num::NonZeroU32;

use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use idem_runtime::{Tx, idempotent};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use utoipa::ToSchema;

use crate::{auth::Tenant, error::Error};

pub const NEEDS_POSTGRES: &str = "\
The balance needs PostgreSQL as the store. To start one and use it:
docker run --rm -d -p 127.0.0.1:5432:5432 -e POSTGRES_PASSWORD=demo postgres
IDEM_STORE=postgres://postgres:demo@127.0.0.1/postgres cargo run --example billing";

#[derive(Deserialize, ToSchema)]
pub struct TopUp {
    /// In cents.
    #[schema(value_type = u32, minimum = 1)]
    amount: NonZeroU32,
}

#[derive(Serialize, ToSchema)]
pub struct Balance {
    /// In cents.
    balance: i64,
}

/// Add to the balance
#[idempotent(ttl = "24h", scope = "tenant", key = "derived", window = "5m")]
#[utoipa::path(post, path = "/balance/reload", request_body = TopUp, responses(
    (status = 200, description = "The balance after this reload.", body = Balance),
    (status = 401, description = "The API key is missing or unknown."),
))]
pub async fn reload(
    tenant: Tenant,
    mut tx: Tx,
    Json(top_up): Json<TopUp>,
) -> Result<Json<Balance>, Error> {
    let add = sqlx::query_scalar(
        "INSERT INTO billing_balances AS held (tenant, cents) VALUES ($1, $2)
         ON CONFLICT (tenant) DO UPDATE SET cents = held.cents + excluded.cents
         RETURNING cents",
    );
    let amount = i64::from(top_up.amount.get());
    Ok(Json(Balance { balance: add.bind(tenant.id).bind(amount).fetch_one(&mut *tx).await? }))
}

/// Show the balance
#[utoipa::path(get, path = "/balance", responses(
    (status = 200, description = "The tenant's balance.", body = Balance),
))]
pub async fn show(State(pool): State<PgPool>, tenant: Tenant) -> Result<Json<Balance>, Error> {
    let read = sqlx::query_scalar("SELECT cents FROM billing_balances WHERE tenant = $1");
    Ok(Json(Balance { balance: read.bind(tenant.id).fetch_optional(&pool).await?.unwrap_or(0) }))
}

pub async fn migrate(connection: &mut PgConnection) -> sqlx::Result<()> {
    // `IF NOT EXISTS` alone can fail when two instances start together.
    let create = sqlx::raw_sql(
        "SET LOCAL client_min_messages = warning;
         SELECT pg_advisory_xact_lock(hashtext('billing_balances'));
         CREATE TABLE IF NOT EXISTS billing_balances (tenant text PRIMARY KEY, cents bigint NOT NULL)",
    );
    create.execute(connection).await.map(drop)
}

/// The same paths for a server without PostgreSQL. They say how to start one.
pub fn unavailable() -> Router {
    let refuse = async || Error::NoPostgres;
    Router::new().route("/balance", get(refuse)).route("/balance/reload", post(refuse))
}
