//! An app that leaves a record of every kind, and the requests that make it do so.
//!
//! Each release's writer builds this against that release, and the suite builds it against today's
//! library. After a change here, run `scripts/check-release --write`.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    body::{Body, Bytes, to_bytes},
    extract::FromRequestParts,
    http::{Request, StatusCode, request::Parts},
    response::{AppendHeaders, IntoResponse},
    routing::post,
};
use idem_runtime::{
    Attempt, Idempotency, Keyring, OnceError, Scope, TenantScope, Tx, UserScope, idempotent,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tower::ServiceExt;

/// A request's path, media type and body.
pub type Case = (&'static str, &'static str, &'static str);

const JSON: &str = "application/json; charset=utf-8";
const ORDER: &str = r#"{"sku":"thé","quantity":1.50,"id":"evt_1"}"#;
const MULTIPART: &str = "--b\r\nContent-Disposition: form-data; name=\"file\"; \
                         filename=\"a.txt\"\r\nContent-Type: text/plain\r\n\r\ntea\r\n--b--\r\n";

/// Their responses are stored.
pub const ANSWERED: [Case; 12] = [
    ("/orders/json?b=2&a=%31", JSON, ORDER),
    ("/orders/form", "application/x-www-form-urlencoded", "sku=green+tea&quantity=1"),
    ("/orders/multipart", "multipart/form-data; boundary=b", MULTIPART),
    ("/orders/caf%C3%A9%2F1", "application/octet-stream", "bytes"),
    ("/bare", JSON, ORDER),
    ("/headers", JSON, ORDER),
    ("/tenant", JSON, ORDER),
    ("/expressions", JSON, ORDER),
    ("/derived", JSON, ORDER),
    ("/global", JSON, ORDER),
    ("/layered", JSON, ORDER),
    ("/sealed/orders", JSON, ORDER),
];
pub const UNSTORED: [Case; 2] = [("/large", JSON, ORDER), ("/sealed/large", JSON, ORDER)];
pub const RELEASED: Case = ("/fails", JSON, ORDER);
pub const CRASHED: Case = ("/panics", JSON, ORDER);
pub const RUNNING: Case = ("/hangs", JSON, ORDER);
pub const COMMITTED: Case = ("/tx", JSON, ORDER);

/// An operation in the client's journal.
pub const OPERATION: &str = "invoice \"2026-12\" açme";

/// Which build is serving. Only the release's handlers fail, panic and hang.
#[derive(Clone)]
pub struct Build {
    pub is_release: bool,
    /// Notified when a handler hangs.
    pub hanging: Arc<Notify>,
}

struct Caller;

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ();

    async fn from_request_parts(_: &mut Parts, _: &S) -> Result<Self, ()> {
        Ok(Self)
    }
}

impl UserScope for Caller {
    fn user_id(&self) -> impl Serialize {
        "ada"
    }
}

impl TenantScope for Caller {
    fn tenant_id(&self) -> impl Serialize {
        42
    }
}

#[idempotent]
async fn orders(_: Caller, _: Bytes) -> (StatusCode, Json<Value>) {
    (StatusCode::CREATED, Json(json!({ "order": 1 })))
}

#[idempotent]
async fn bare(_: Caller) -> StatusCode {
    StatusCode::NO_CONTENT
}

#[idempotent]
async fn headers(_: Caller) -> impl IntoResponse {
    let links = AppendHeaders([("link", "</a>"), ("link", "</b>")]);
    (StatusCode::PAYMENT_REQUIRED, [("content-type", "image/png")], links, &b"\x00\xff"[..])
}

#[idempotent(scope = "tenant")]
async fn tenant(_: Caller) -> &'static str {
    "tenant"
}

#[idempotent(scope = ("shop", 7), key = event["id"], fingerprint = event["quantity"])]
async fn expressions(Json(event): Json<Value>) -> &'static str {
    "expressions"
}

#[idempotent(key = "derived", header = "Never-Sent", window = "24h")]
async fn derived(_: Caller) -> &'static str {
    "derived"
}

#[idempotent(scope = "global", fingerprint = "none")]
async fn global() -> &'static str {
    "global"
}

#[idempotent]
async fn large(_: Caller) -> impl IntoResponse {
    (StatusCode::CREATED, [("location", "/exports/1")], "x".repeat(101))
}

#[idempotent]
async fn fails(_: Caller, build: Extension<Build>, attempt: Attempt) -> impl IntoResponse {
    let status = if build.is_release { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
    (
        status,
        [("is-retry", attempt.is_retry().to_string())],
        attempt.downstream_key("a").to_string(),
    )
}

#[idempotent(on_crash = "refuse")]
async fn panics(_: Caller, build: Extension<Build>) {
    if build.is_release {
        std::panic::resume_unwind(Box::new("on purpose"));
    }
}

#[idempotent(lease = "2h")]
async fn hangs(_: Caller, build: Extension<Build>, attempt: Attempt) -> Json<bool> {
    if build.is_release {
        build.hanging.notify_one();
        std::future::pending::<()>().await;
    }
    Json(attempt.is_retry())
}

#[idempotent]
async fn commits(_: Caller, mut tx: Tx) -> String {
    sqlx::query_scalar("SELECT 'committed'").fetch_one(&mut *tx).await.unwrap()
}

pub struct App {
    idempotency: Idempotency,
    router: Router,
}

impl App {
    pub fn new(idempotency: Idempotency, build: Build) -> Self {
        let idempotency = idempotency.namespace("shop").max_response_bytes(100);
        let sealed = Router::new()
            .route("/orders", post(orders))
            .route("/large", post(large))
            .layer(idempotency.clone().encryption(Keyring::new([7; 32])));
        let layer = idempotency.router_layer(|_| Scope::user("ada"));
        let router = Router::new()
            .route("/orders/{name}", post(orders))
            .route("/bare", post(bare))
            .route("/headers", post(headers))
            .route("/tenant", post(tenant))
            .route("/expressions", post(expressions))
            .route("/derived", post(derived))
            .route("/global", post(global))
            .route("/large", post(large))
            .route("/fails", post(fails))
            .route("/panics", post(panics))
            .route("/hangs", post(hangs))
            .route("/tx", post(commits))
            .layer(idempotency.clone())
            .route("/layered", post(async || "layered").route_layer(layer))
            .nest("/sealed", sealed)
            .layer(Extension(build));
        Self { idempotency, router }
    }

    /// The response's status, its sorted headers, and its body with escapes for what is not ASCII.
    pub fn send(&self, (path, media_type, body): Case) -> impl Future<Output = Value> + use<> {
        let request = Request::post(path).header("content-type", media_type);
        let request = request.header("idempotency-key", "K").body(Body::from(body)).unwrap();
        let response = self.router.clone().oneshot(request);
        async {
            let (head, body) = response.await.unwrap().into_parts();
            let lines = head.headers.iter();
            let mut lines: Vec<_> =
                lines.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
            lines.sort();
            let body = to_bytes(body, usize::MAX).await.unwrap().escape_ascii().to_string();
            json!({ "status": head.status.as_u16(), "headers": lines, "body": body })
        }
    }

    /// Gives `value` to `once`, and returns the value that counts.
    pub async fn once(&self, value: &'static str) -> Result<(String, u32), OnceError<()>> {
        let once = self.idempotency.once("receipt", ("invoice", 7)).scope(Scope::tenant(42));
        let once = once.fingerprint(json!({ "cents": 500 })).ttl(Duration::from_secs(48 * 3600));
        once.run(async move { Ok((value.to_owned(), 1)) }).await
    }
}
