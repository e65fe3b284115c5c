//! Puts the shop together.

use std::{path::Path, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::Method,
    routing::{get, post},
};
use idem_runtime::{Idempotency, SqliteStore};
use serde_json::{Value, json};
use sqlx::SqlitePool;

use super::{
    auth::User,
    error::Error,
    orders, pay,
    provider::Provider,
    staff::{self, authorize},
    stand_in::StandIn,
};

pub struct App {
    pub router: Router,
    pub idempotency: Idempotency,
    pub provider: Provider,
}

impl App {
    /// Keeps the shop's and the stand-in provider's files in `directory`.
    pub async fn open(directory: &Path, deadline: Duration) -> anyhow::Result<Self> {
        // The deadline must come before the provider forgets a key.
        let stand_in = StandIn::open(&directory.join("provider.db"), deadline * 3 / 2).await?;
        let provider = Provider::at(stand_in.start().await?)?;
        let pool = orders::open(&directory.join("payments.db")).await?;
        let store = SqliteStore::new(pool.clone());
        store.migrate().await?;

        let (after, p1, p2) = (Duration::from_secs(5), provider.clone(), provider.clone());
        let idempotency = Idempotency::new(store)
            .default_deadline(deadline)
            .recover(Method::POST, "/payments", after, move |steps| pay::recover(p1.clone(), steps))
            .undo(Method::POST, "/payments", move |steps| pay::undo(p2.clone(), steps))
            .on_parked(|payment| tracing::error!(labels = ?payment.labels, "this needs a person"));

        let router = Router::new()
            .route("/payments", post(pay::pay).with_state(provider.clone()))
            .route("/books", get(books).with_state((pool, provider.clone())))
            .layer(idempotency.clone())
            .nest("/console", idem_console::router(idempotency.clone(), authorize))
            .nest("/staff", staff::sign_in())
            .nest("/provider", stand_in.controls());
        Ok(Self { router, idempotency, provider })
    }
}

/// The caller's orders, beside what the provider has done for them.
async fn books(
    State((pool, provider)): State<(SqlitePool, Provider)>,
    user: User,
) -> Result<Json<Value>, Error> {
    Ok(Json(json!({
        "orders": orders::of(&pool, &user).await?,
        "charges": provider.list("charges", &user).await?,
        "refunds": provider.list("refunds", &user).await?,
        "receipts": provider.list("receipts", &user).await?,
    })))
}
