//! What outlives a shop's instance: its tables, the stand-in provider, and a load balancer.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, StatusCode},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_examples::stand_in::{StandIn, WEBHOOK_SECRET};
use idem_runtime::Idempotency;
use idem_tests::eventually;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tower_service::Service;

use super::{
    orders::{Order, Orders},
    routes::App,
    sale::Shop,
    stripe::Stripe,
};
use crate::support::serve;

pub const APPROVAL: &str = "pm_card_threeDSecure2Required";
pub const VISA: &str = "pm_card_visa";
pub const DEBIT: &str = "pm_sepa_debit";
pub const HOUR: Duration = Duration::from_hours(1);

pub type Reply = (u16, Value);

/// An order's seat, and what has become of each of its intents.
pub type Books = (Option<String>, Vec<String>);

pub fn books(seat: Option<&str>, intents: &[&str]) -> Books {
    (seat.map(Into::into), intents.iter().map(|it| it.to_string()).collect())
}

/// Sends a request to one of the shop's instances. It gives `None` if that was killed.
pub type Balancer = Arc<dyn Fn(Request) -> BoxFuture<'static, Option<Reply>> + Send + Sync>;

/// Is given the path of each call that the provider is about to answer.
pub type BeforeCall = Arc<dyn Fn(String) -> BoxFuture<'static, ()> + Send + Sync>;

/// Many orders can share a world, each with instances of its own.
#[derive(Default)]
pub struct Wiring {
    /// The webhooks of any other order are lost.
    pub webhooks: Mutex<HashMap<i64, Balancer>>,
    pub before_call: Mutex<HashMap<i64, BeforeCall>>,
}

pub struct World {
    pub pool: SqlitePool,
    pub orders: Orders,
    pub stand_in: StandIn,
    pub wiring: Arc<Wiring>,
    provider_url: String,
    _directory: TempDir,
}

impl World {
    pub async fn with_seats(seats: u32) -> Self {
        let (directory, wiring) = (TempDir::new().unwrap(), Arc::<Wiring>::default());
        let webhooks = Router::new().route("/", post(pass_on)).with_state(wiring.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let webhook_url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, webhooks).into_future());

        let stand_in = StandIn::open(&directory.path().join("provider.db"), HOUR).await.unwrap();
        let stand_in = stand_in.for_site("/provider".into(), webhook_url);
        let api = stand_in.api().layer(from_fn_with_state(wiring.clone(), before_call));
        let provider_url = format!("http://127.0.0.1:{}", serve(api).await);
        let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
        let pool = pool.connect_with(unsynced(&directory.path().join("shop.db"))).await.unwrap();
        let orders = Orders::open(pool.clone(), seats).await.unwrap();
        Self { pool, orders, stand_in, wiring, provider_url, _directory: directory }
    }

    /// The provider knows by the secret key which order a call is for.
    pub fn shop(&self, order: i64, time_to_approve: Duration) -> Shop {
        let stripe = Stripe {
            client: Stripe::client().unwrap(),
            url: self.provider_url.clone(),
            secret_key: format!("sk_test_{order}"),
            return_to: Some("http://127.0.0.1".into()),
        };
        Shop { orders: self.orders.clone(), stripe, time_to_approve }
    }

    /// Sets the stand-in's mood for a kind of call, or how its webhooks come.
    pub async fn tell_provider(&self, what: &str, how: &'static str) {
        let request = Request::post(format!("/{what}")).body(how.into()).unwrap();
        assert_eq!(call(self.stand_in.clone().controls(), request).await.0, 200);
    }

    /// The customer or the bank decides on the order's last intent. Says whether that was still open.
    pub async fn decide(&self, order: i64, approves: bool) -> bool {
        let intent = self.stand_in.intents_of(order).await.unwrap().pop().unwrap();
        self.stand_in.decide(intent["id"].as_str().unwrap(), approves).await.unwrap()
    }

    pub async fn books(&self, order: &Order) -> Books {
        let intents = self.stand_in.intents_of(order.id).await.unwrap();
        let fate = |intent: &Value| match &intent["refunds"].as_array().unwrap()[..] {
            [] => intent["status"].as_str().unwrap().to_owned(),
            [refund] => format!("refund {}", refund["status"].as_str().unwrap()),
            refunds => panic!("{refunds:?}"),
        };
        (self.orders.seat_of(order).await.unwrap(), intents.iter().map(fate).collect())
    }
}

/// A file that has to outlast a kill, and no power cut.
pub fn unsynced(file: &Path) -> SqliteConnectOptions {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Off)
}

async fn pass_on(State(wiring): State<Arc<Wiring>>, headers: HeaderMap, body: Bytes) -> StatusCode {
    let event: Value = serde_json::from_slice(&body).unwrap();
    let order = event["data"]["object"]["metadata"]["order"].as_str().unwrap().parse().unwrap();
    let Some(shop) = wiring.webhooks.lock().get(&order).cloned() else { return StatusCode::OK };
    let mut request = Request::post("/webhooks/stripe").body(body.into()).unwrap();
    *request.headers_mut() = headers;
    shop(request).await.map_or(StatusCode::BAD_GATEWAY, |(status, _)| status.try_into().unwrap())
}

async fn before_call(State(wiring): State<Arc<Wiring>>, request: Request, next: Next) -> Response {
    let key = request.headers()["authorization"].to_str().unwrap();
    let order = key.trim_start_matches("Bearer sk_test_").parse().unwrap();
    let hook = wiring.before_call.lock().get(&order).cloned();
    if let Some(hook) = hook {
        hook(request.uri().path().into()).await;
    }
    next.run(request).await
}

pub async fn call(mut router: Router, request: Request) -> Reply {
    let response = router.call(request).await.unwrap();
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), 1 << 20).await.unwrap();
    (status, serde_json::from_slice(&body).unwrap_or_default())
}

pub fn balancer(router: Router) -> Balancer {
    Arc::new(move |request| {
        let router = router.clone();
        Box::pin(async { Some(call(router, request).await) })
    })
}

/// Alice's request about an order: its status if `verb` is empty, or else `/check` or `/cancel`.
pub fn ask(order: i64, verb: &str) -> Request {
    let request = Request::builder().method(if verb.is_empty() { "GET" } else { "POST" });
    let request = request.uri(format!("/orders/{order}{verb}"));
    request.header("authorization", "Bearer alice").body(Body::empty()).unwrap()
}

pub fn pay(order: i64, key: &str, method: &str) -> Request {
    let mut request = ask(order, "/pay").map(|_| json!({ "method": method }).to_string().into());
    request.headers_mut().insert("idempotency-key", key.parse().unwrap());
    request.headers_mut().insert("content-type", "application/json".parse().unwrap());
    request
}

/// One order of Alice's, in a shop that has one seat and is never killed.
pub struct Visit {
    pub world: World,
    pub order: Order,
    pub app: App,
    pub router: Router,
}

impl Visit {
    pub async fn new() -> Self {
        Self::with(|shop| shop).await
    }

    pub async fn with(change: impl FnOnce(Shop) -> Shop) -> Self {
        let world = World::with_seats(1).await;
        let order = world.orders.create("alice").await.unwrap();
        let idempotency = Idempotency::default().settle_time(Duration::ZERO);
        let app = App::new(idempotency, change(world.shop(order.id, HOUR)), WEBHOOK_SECRET);
        let router = app.router();
        world.wiring.webhooks.lock().insert(order.id, balancer(router.clone()));
        Self { world, order, app, router }
    }

    pub async fn send(&self, request: Request) -> Reply {
        call(self.router.clone(), request).await
    }

    pub async fn pay(&self, key: &str, method: &str) -> Reply {
        self.send(pay(self.order.id, key, method)).await
    }

    pub async fn ask(&self, verb: &str) -> Value {
        let (status, view) = self.send(ask(self.order.id, verb)).await;
        assert_eq!(status, 200);
        view
    }

    /// Waits until the order's page shows `state`, and gives the books.
    pub async fn until(&self, state: &str) -> Books {
        let is_there = async || (self.ask("").await["state"] == state).then_some(());
        eventually(&format!("the order is {state}"), is_there).await;
        self.world.books(&self.order).await
    }

    pub async fn until_books(&self, seat: Option<&str>, intents: &[&str]) {
        let expected = books(seat, intents);
        let agree = async || (self.world.books(&self.order).await == expected).then_some(());
        eventually(&format!("the books are {expected:?}"), agree).await;
    }
}
