//! One handler behind many sets of options. A request's headers tell it what to do.

use std::{
    future::ready,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, State},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{AppendHeaders, IntoResponse, Response},
    routing::any,
};
use futures_util::{StreamExt, stream};
use idem_runtime::{Attempt, Idempotency, Keep, TenantScope, UserScope, idempotent};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;

use super::Server;

/// The `x-user` header. A user named `acme/ada` belongs to the tenant `acme`.
#[derive(Clone)]
pub struct User(pub String);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let name = parts.headers.get("x-user").filter(|_| !parts.headers.contains_key("x-revoked"));
        let name = name.ok_or((StatusCode::UNAUTHORIZED, "sign in"))?;
        Ok(Self(name.to_str().unwrap().to_owned()))
    }
}

impl UserScope for User {
    fn user_id(&self) -> impl Serialize {
        &self.0
    }
}

impl TenantScope for User {
    fn tenant_id(&self) -> impl Serialize {
        self.0.split_once('/').map(|(tenant, _)| tenant)
    }
}

#[derive(Clone, Default)]
pub struct Shop {
    runs: Arc<watch::Sender<usize>>,
    gate: Arc<watch::Sender<bool>>,
}

impl Shop {
    /// How many times a handler has started.
    pub fn runs(&self) -> usize {
        *self.runs.borrow()
    }

    pub async fn started(&self, runs: usize) {
        let mut count = self.runs.subscribe();
        let wait = tokio::time::timeout(Duration::from_secs(60), count.wait_for(|n| *n >= runs));
        wait.await.expect("the handler never started").unwrap();
    }

    /// Lets the handlers go on that were told to `hold`.
    pub fn open_gate(&self) {
        self.gate.send_replace(true);
    }

    pub async fn serve(&self, idempotency: Idempotency) -> Server {
        Server::start(self.routes().layer(idempotency)).await
    }

    pub async fn handle(&self, user: &User, attempt: &Attempt, headers: &HeaderMap) -> Response {
        let mut run = 0;
        self.runs.send_modify(|runs| (*runs, run) = (*runs + 1, *runs + 1));
        let text = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
        let act = |word| text("x-act").split(' ').any(|given| given == word);
        if act("hold") {
            self.gate.subscribe().wait_for(|open| *open).await.unwrap();
            tracing::info!("past the gate");
        }
        if act("panic") {
            std::panic::resume_unwind(Box::new("told to"));
        }
        let keeps =
            [("always", Keep::Always), ("never", Keep::Never), ("roll-back", Keep::RollBack)];
        let keep = keeps.into_iter().find(|(word, _)| act(word)).map(|(_, keep)| keep);
        let status = text("x-status").parse().unwrap_or(StatusCode::CREATED);
        let chunks = || stream::iter(["one ", "two ", "three"].map(io::Result::Ok));
        let body = match text("x-act") {
            "stream" => Body::from_stream(chunks().then(async |chunk| {
                tokio::task::yield_now().await;
                chunk
            }))
            .into_response(),
            "gated" | "gated badly" => {
                let (mut gate, panics) = (self.gate.subscribe(), act("badly"));
                let last = stream::once(async move {
                    gate.wait_for(|open| *open).await.unwrap();
                    if panics {
                        std::panic::resume_unwind(Box::new("told to"));
                    }
                    Ok("three")
                });
                Body::from_stream(chunks().take(2).chain(last)).into_response()
            }
            "broken" => {
                let broken = chunks().take(2).chain(stream::iter([Err(io::Error::other("cut"))]));
                Body::from_stream(broken).into_response()
            }
            "endless" => Body::from_stream(chunks().chain(stream::pending())).into_response(),
            "restless" => {
                // Always ready and never longer, until well past the time for reading it.
                let until = Instant::now() + Duration::from_millis(1500);
                let busy = stream::repeat("").take_while(move |_| ready(Instant::now() < until));
                Body::from_stream(busy.map(Ok).chain(chunks())).into_response()
            }
            "sized" => vec![7; text("x-size").parse().unwrap()].into_response(),
            "rich" => {
                let headers = AppendHeaders([
                    ("link", "</a>"),
                    ("link", "</b>"),
                    ("set-cookie", "session=1"),
                    ("connection", "X-Hop"),
                    ("x-hop", "1"),
                    ("idempotent-replayed", "true"),
                ]);
                (headers, Bytes::from_static(b"\x00\xff")).into_response()
            }
            _ => Json(json!({
                "run": run,
                "user": user.0,
                "is_retry": attempt.is_retry(),
                "charge": attempt.downstream_key("charge").to_string(),
                "refund": attempt.downstream_key("refund").to_string(),
            }))
            .into_response(),
        };
        (status, keep, [("location", format!("/orders/{run}"))], body).into_response()
    }
}

#[derive(Deserialize)]
struct Order {
    sku: String,
    quantity: u32,
    id: Option<String>,
}

/// Routes `/name` to a handler with those options. Their expressions can see `user` and `order`.
macro_rules! routes {
    ($user:ident, $order:ident; $($name:ident($($options:tt)*);)+) => {
        $(
            #[idempotent($($options)*)]
            async fn $name(
                State(shop): State<Shop>,
                $user: User,
                attempt: Attempt,
                headers: HeaderMap,
                Json($order): Json<Order>,
            ) -> Response {
                drop($order);
                shop.handle(&$user, &attempt, &headers).await
            }
        )+

        impl Shop {
            pub fn routes(&self) -> Router {
                Router::new()
                    $(.route(concat!("/", stringify!($name)), any($name)))+
                    .route("/raw", any(raw))
                    .route("/unread", any(unread))
                    .with_state(self.clone())
            }
        }
    };
}

routes! {
    user, order;
    orders();
    refunds();
    brief(ttl = "1s");
    tenant(scope = "tenant");
    global(scope = "global");
    initial(scope = user.0.chars().next());
    optional(key = "optional");
    derived(key = "derived", window = "1s");
    event(key = order.id);
    webhook(header = "Webhook-Id");
    loose(fingerprint = "none");
    partial(fingerprint = (&order.sku, order.quantity));
    leased(lease = "1s");
    patient(wait = "60s");
    impatient(wait = "50ms");
    success(keep = "success");
    only_2xx(keep = "2xx");
    all(keep = "all");
    form(preset = "form", key = order.id);
    strict_hook(preset = "webhook", scope = "tenant", fingerprint = "request", on_crash = "refuse", ttl = "1h");
    hook(preset = "webhook", scope = "global", header = "Webhook-Id");
    baked(cookies = "replay", wait = "60s");
    streamed_briefly(stream = "100ms");
    streamed(stream = "60s", lease = "1s");
    renamed(path = "/orders");
    check(key = order.id, on_missing_key = "run");
    correctable(correction = "allow");
    careful(on_crash = "refuse", lease = "1s");
    available(on_store_error = "run");
}

#[idempotent]
async fn raw(
    shop: State<Shop>,
    user: User,
    attempt: Attempt,
    headers: HeaderMap,
    _: Bytes,
) -> Response {
    shop.handle(&user, &attempt, &headers).await
}

/// No extractor reads the body, and `Attempt` comes last.
#[idempotent]
async fn unread(shop: State<Shop>, headers: HeaderMap, user: User, attempt: Attempt) -> Response {
    shop.handle(&user, &attempt, &headers).await
}
