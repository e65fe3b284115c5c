//! What the customer's browser and Stripe can ask of the shop.

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{FromRequestParts, Path, State},
    http::{StatusCode, header::CACHE_CONTROL, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use idem_runtime::{Idempotency, Refusal, SagaState, SagaStatus, Steps, UserScope, idempotent};
use serde::{Deserialize, Serialize};

use super::{
    auth::User,
    orders::Order,
    sale::{Checkout, Sale, Shop},
    signature::Event,
};

/// How long a request waits for a sale to end. After that, the page asks again.
const MOMENT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct App {
    pub shop: Shop,
    pub idempotency: Idempotency,
    pub webhook_secret: String,
}

impl App {
    pub fn new(idempotency: Idempotency, shop: Shop, webhook_secret: &str) -> Self {
        let idempotency = idempotency.saga::<Sale>(shop.clone());
        Self { shop, idempotency, webhook_secret: webhook_secret.into() }
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/orders", post(create))
            .route("/orders/{id}", get(status))
            .route("/orders/{id}/pay", post(pay))
            .route("/orders/{id}/check", post(check))
            .route("/orders/{id}/cancel", post(cancel))
            .route("/webhooks/stripe", post(webhook))
            .layer(self.idempotency.clone())
            .with_state(self.clone())
    }
}

#[idempotent(scope = "user")]
async fn create(State(app): State<App>, user: User) -> Result<Json<Order>, Broken> {
    Ok(Json(app.shop.orders.create(&user.name).await?))
}

#[derive(Deserialize)]
struct Pay {
    method: String,
}

#[idempotent(scope = "user", wait = "5s")]
async fn pay(own: OwnOrder, steps: Steps, Json(pay): Json<Pay>) -> Result<Checkout, Refusal> {
    steps.start(Sale { order: own.0, method: pay.method }).await
}

/// The event only says which order to ask about.
async fn webhook(State(app): State<App>, Event(event): Event) -> Result<(), Refusal> {
    if let Some(order) = event["data"]["object"]["metadata"]["order"].as_str()
        && app.idempotency.subject::<Sale>(order).wake().await?.is_none()
    {
        tracing::warn!(order, "an event names an order that has no sale");
    }
    Ok(())
}

/// The page calls this when the customer is back from the bank.
async fn check(State(app): State<App>, OwnOrder(order): OwnOrder) -> Result<View, Broken> {
    let sale = app.idempotency.subject::<Sale>(order.id).wait(MOMENT).wake().await?;
    view(&app, &order, sale).await
}

/// "Pay another way". A new key can pay once the sale is undone.
async fn cancel(State(app): State<App>, OwnOrder(order): OwnOrder) -> Result<View, Broken> {
    let sale = app.idempotency.subject::<Sale>(order.id).wait(MOMENT).cancel().await?;
    view(&app, &order, sale).await
}

async fn status(State(app): State<App>, OwnOrder(order): OwnOrder) -> Result<View, Broken> {
    let sale = app.idempotency.subject::<Sale>(order.id).status().await?;
    view(&app, &order, sale).await
}

/// Where an order stands, for its customer.
#[derive(Serialize)]
struct View {
    state: &'static str,
    answer: Option<Checkout>,
}

async fn view(
    app: &App,
    order: &Order,
    sale: Option<SagaStatus<Checkout>>,
) -> Result<View, Broken> {
    let state = match sale.as_ref().map(|sale| sale.state) {
        Some(SagaState::Running) => "running",
        Some(SagaState::Waiting) => "waiting",
        Some(SagaState::Finished) => "paid",
        Some(SagaState::Undoing) => "undoing",
        // Idem forgets a sale after some days, and the shop's own table does not.
        None | Some(SagaState::Undone) => match app.shop.orders.seat_of(order).await?.as_deref() {
            Some("sold") => "paid",
            _ => "unpaid",
        },
        Some(_) => "with_staff",
    };
    Ok(View { state, answer: sale.and_then(|sale| sale.answer) })
}

impl IntoResponse for View {
    fn into_response(self) -> Response {
        // Or the Back button would show the order as it was before the customer left for the bank.
        ([(CACHE_CONTROL, "no-store")], Json(self)).into_response()
    }
}

impl IntoResponse for Checkout {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Paid => StatusCode::OK,
            Self::Authenticate { .. } | Self::Processing => StatusCode::ACCEPTED,
            Self::Declined => StatusCode::PAYMENT_REQUIRED,
            Self::NoSeat => StatusCode::GONE,
        };
        (status, Json(self)).into_response()
    }
}

/// The order in the path, if it is the caller's. A subject does not check who is asking.
struct OwnOrder(Order);

impl FromRequestParts<App> for OwnOrder {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let user = User::from_request_parts(parts, app).await?;
        let Path(id) =
            Path::from_request_parts(parts, app).await.map_err(|it| it.into_response())?;
        match app.shop.orders.find(id, &user.name).await {
            Ok(order) => order.map(Self).ok_or_else(|| StatusCode::NOT_FOUND.into_response()),
            Err(error) => Err(Broken::from(error).into_response()),
        }
    }
}

impl UserScope for OwnOrder {
    fn user_id(&self) -> impl Serialize {
        &self.0.customer
    }
}

/// The database or the store has failed. Only the log says how.
struct Broken;

impl<E: std::error::Error> From<E> for Broken {
    fn from(error: E) -> Self {
        tracing::error!(%error, "a request has failed");
        Self
    }
}

impl IntoResponse for Broken {
    fn into_response(self) -> Response {
        StatusCode::SERVICE_UNAVAILABLE.into_response()
    }
}
