//! The recipe of `docs/transactions.md`, with the store and the `Tx` that `docs/sqlite.md` names.

use axum::{Extension, Json, Router, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, SqliteStore, StoreError, idempotent, sqlite::Tx};

#[idempotent(scope = account.0)]
async fn reload(account: Extension<i64>, mut tx: Tx, Json(cents): Json<i64>) -> StatusCode {
    let add = sqlx::query("UPDATE balances SET cents = cents + ? WHERE account = ?");
    match add.bind(cents).bind(account.0).execute(&mut *tx).await {
        Ok(_) => StatusCode::NO_CONTENT,
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

async fn routes(pool: sqlx::SqlitePool) -> Result<Router, StoreError> {
    let store = SqliteStore::new(pool);
    store.migrate().await?;
    Ok(Router::new().route("/reload", post(reload)).layer(Idempotency::new(store)))
}

#[tokio::test]
async fn a_retry_reloads_once() {
    super::reloads::once(crate::harness::Kind::Sqlite, routes).await;
}
