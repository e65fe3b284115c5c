//! Puts the shop together.

use std::{path::Path, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use idem_examples::stand_in::{SETTLE_TIME, StandIn};
use idem_runtime::{Idempotency, SqliteStore};
use serde_json::{Value, json};
use sqlx::SqlitePool;

use super::{
    auth::User,
    orders,
    pay::{Payment, pay},
    provider::Provider,
    staff::{self, authorize},
};

pub struct App {
    pub router: Router,
    pub idempotency: Idempotency,
    pub provider: Provider,
}

impl App {
    /// Keeps the shop's and the stand-in provider's files in `directory`.
    pub async fn open(
        directory: &Path,
        deadline: Duration,
        store_timeout: Duration,
    ) -> anyhow::Result<Self> {
        // The deadline must come before the provider forgets a key.
        let stand_in = StandIn::open(&directory.join("provider.db"), deadline * 3 / 2).await?;
        let provider = Provider::at(stand_in.start().await?)?;
        let pool = orders::open(&directory.join("payments.db")).await?;
        let store = SqliteStore::new(pool.clone());
        store.migrate().await?;

        let idempotency = Idempotency::new(store)
            .saga::<Payment>(provider.clone())
            .default_deadline(deadline)
            .settle_time(SETTLE_TIME)
            .on_parked(|it| tracing::error!(labels = ?it.summary.labels, "this needs a person"));
        let idempotency = idempotency.store_timeout(store_timeout);

        let router = Router::new()
            .route("/payments", post(pay))
            .route("/books", get(books).with_state((pool, provider.clone())))
            .layer(idempotency.clone())
            .nest_service("/console", idem_console::router(idempotency.clone(), authorize))
            .nest("/staff", staff::sign_in())
            .nest("/provider", stand_in.controls());
        Ok(Self { router, idempotency, provider })
    }
}

/// The caller's orders, beside what the provider has done for them.
async fn books(
    State((pool, provider)): State<(SqlitePool, Provider)>,
    user: User,
) -> Result<Json<Value>, (StatusCode, String)> {
    let read = async {
        anyhow::Ok(Json(json!({
            "orders": orders::of(&pool, &user).await?,
            "charges": provider.list("charges", &user).await?,
            "refunds": provider.list("refunds", &user).await?,
            "receipts": provider.list("receipts", &user).await?,
        })))
    };
    read.await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
