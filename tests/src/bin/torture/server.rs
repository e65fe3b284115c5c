//! One server. Every handler that starts appends a line to the ledger.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Extension, Json, Router,
    extract::{FromRequestParts, State},
    http::{HeaderMap, StatusCode, request::Parts},
    routing::{get, post},
};
use idem_runtime::{
    Attempt, Idempotency, KeyState, MemoryStore, RedisStore, Refusal, Store, idempotent,
    operations::Stage,
};
use idem_tests::AllUnfinished;
use serde::{Deserialize, Serialize};
use tokio::{net::TcpListener, time::sleep};

use crate::{
    ledger::{Method, Run, Writer},
    now,
    observed::{self, Observed},
    operator, provider, sagas, sql,
    steps::{self, NoTransactions, Script, Shop},
};

/// A store, with the routes that need its kind of transaction.
pub type Opened = (Idempotency, Router<Arc<Writer>>);

/// How many requests have an [`Order`], whether or not their clients are still there.
static OPEN_ORDERS: AtomicUsize = AtomicUsize::new(0);

/// Without a provider, it takes no payments and has no operator.
pub async fn serve(url: &str, ledger: Writer, provider: Option<u16>) -> ! {
    if std::env::var_os("RUST_LOG").is_some() {
        // This reads the variable.
        tracing_subscriber::fmt::init();
    }
    let (port, ledger) = (ledger.server, Arc::new(ledger));
    tokio::spawn(observed::watch_own_pulse(Arc::clone(&ledger)));
    let shop = provider
        .map(|port| Shop { ledger: Arc::clone(&ledger), provider: provider::Client::to(port) });
    // A fault may hit the store while this server starts.
    let open = async || open(url, &ledger, shop.as_ref()).await;
    let (idempotency, routes) = idem_tests::eventually("the store opens", open).await;
    let idempotency = idempotency.store_timeout(Duration::from_millis(700));
    if let Some(shop) = shop {
        tokio::spawn(operator::attend(idempotency.clone(), shop));
    }
    let routes = routes
        .route("/retry", post(retry))
        .route("/refuse", post(refuse))
        .route("/unfinished", get(unfinished).with_state(idempotency.clone()))
        .route("/open", get(async || Json(OPEN_ORDERS.load(SeqCst))))
        .layer(Extension(idempotency.clone()))
        .layer(idempotency)
        .with_state(ledger);
    axum::serve(TcpListener::bind(("127.0.0.1", port)).await.unwrap(), routes).await.unwrap();
    unreachable!("axum serves for ever")
}

async fn open(url: &str, ledger: &Arc<Writer>, shop: Option<&Shop>) -> Option<Opened> {
    match url.split_once(':')?.0 {
        "postgres" => sql::postgres::open(url, ledger, shop).await,
        "mysql" => sql::mysql::open(url, ledger, shop).await,
        "sqlite" => sql::sqlite::open(url, ledger, shop).await,
        "memory" => Some(without_transactions(MemoryStore::with_capacity(2 << 30), ledger, shop)),
        _ => Some(without_transactions(RedisStore::connect(url).await.ok()?, ledger, shop)),
    }
}

fn without_transactions(store: impl Store, ledger: &Arc<Writer>, shop: Option<&Shop>) -> Opened {
    let idempotency = Idempotency::new(Observed(store, Arc::clone(ledger)));
    sagas::add::<NoTransactions>((idempotency, Router::new()), shop)
}

/// A payment that the store lists as unfinished.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub number: u32,
    pub is_parked: bool,
    pub method: Method,
    pub is_attended: bool,
}

async fn unfinished(State(idempotency): State<Idempotency>) -> Result<Json<Vec<Listed>>, Refusal> {
    let listed =
        idempotency.unfinished().await?.into_iter().filter(steps::is_payment).map(|payment| {
            Listed {
                number: steps::number_of(&payment),
                is_parked: payment.summary.state == KeyState::Parked,
                method: match payment.summary.resumes_as {
                    Stage::Continuing => Method::Then,
                    Stage::Undoing => Method::Undo,
                    _ => Method::Run,
                },
                is_attended: payment.summary.labels["attended"] == "true",
            }
        });
    // Those that began in the same millisecond come in any order.
    let mut listed: Vec<_> = listed.collect();
    listed.sort_by_key(|payment| payment.number);
    Ok(Json(listed))
}

/// What a request asks for. None of it is part of the fingerprint.
pub struct Order {
    ledger: Arc<Writer>,
    headers: HeaderMap,
    arrived: Duration,
}

impl FromRequestParts<Arc<Writer>> for Order {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        ledger: &Arc<Writer>,
    ) -> Result<Self, Infallible> {
        OPEN_ORDERS.fetch_add(1, SeqCst);
        Ok(Self { ledger: Arc::clone(ledger), headers: parts.headers.clone(), arrived: now() })
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        OPEN_ORDERS.fetch_sub(1, SeqCst);
    }
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub run: Run,
    pub padding: String,
}

pub type Created = (StatusCode, Json<Receipt>);

pub fn created(run: Run, padding: u32) -> Created {
    (StatusCode::CREATED, Json(Receipt { run, padding: "x".repeat(padding as usize) }))
}

impl Order {
    pub fn user(&self) -> &[u8] {
        self.headers["x-user"].as_bytes()
    }

    pub fn number(&self, header: &str) -> u32 {
        self.headers.get(header).map_or(0, |value| value.to_str().unwrap().parse().unwrap())
    }

    pub fn script(&self) -> Script {
        serde_json::from_slice(self.headers["x-script"].as_bytes()).unwrap()
    }

    pub fn start(&self, attempt: &Attempt) -> Run {
        let run = Run {
            id: rand::random(),
            operation: self.number("x-operation"),
            server: self.ledger.server,
            arrived: self.arrived,
            started: now(),
            is_retry: attempt.is_retry(),
        };
        self.ledger.run(run);
        run
    }

    pub async fn work(&self, attempt: &Attempt) -> Created {
        let run = self.start(attempt);
        sleep(Duration::from_millis(self.number("x-work-ms").into())).await;
        created(run, self.number("x-padding"))
    }
}

#[idempotent(scope = order.user(), lease = "1s")]
async fn retry(order: Order, attempt: Attempt) -> Created {
    order.work(&attempt).await
}

#[idempotent(scope = order.user(), lease = "1s", on_crash = "refuse")]
async fn refuse(order: Order, attempt: Attempt) -> Created {
    order.work(&attempt).await
}
