use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{StatusCode, request::Parts},
    routing::post,
};
use idem::{Idempotency, MemoryStore, UserScope, idempotent};
use idem_console::{Access, NotSignedIn};
use serde::Serialize;

#[derive(Clone)]
pub struct User(pub u64);

impl UserScope for User {
    fn user_id(&self) -> impl Serialize {
        self.0
    }
}

#[idempotent(ttl = "24h", scope = "user", crate = idem)]
async fn create_order(
    State(orders): State<Arc<AtomicU32>>,
    _user: Extension<User>,
    Json(sku): Json<String>,
) -> (StatusCode, String) {
    (StatusCode::CREATED, format!("order {} of {sku}", orders.fetch_add(1, Relaxed) + 1))
}

pub fn shop() -> Router {
    let idempotency = Idempotency::new(MemoryStore::new());
    let authorize = async |request: Parts| {
        let User(id) = request.extensions.get().ok_or(NotSignedIn)?;
        Ok::<_, NotSignedIn>(Access::named(id.to_string()).read(true))
    };
    Router::new()
        .route("/orders", post(create_order))
        .layer(idempotency.clone())
        .nest("/console", idem_console::router(idempotency, authorize))
        .with_state(Arc::default())
}
