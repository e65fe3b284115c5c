//! An app whose payments get stuck, with its console at `/console`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    http::{HeaderMap, Method, Request, StatusCode, request::Parts},
    routing::post,
};
use idem_console::{Access, NotSignedIn};
use idem_runtime::{
    Failure, FailureMessage, Idempotency, KeyState, Operation, Outcome, Refusal, Saga, Scope,
    Steps, Unfinished, idempotent, testing::pass_deadline,
};
use idem_tests::eventually;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tower::ServiceExt;

use crate::stores::{Kind, Store};

pub const CARD: &str = "card-4242";
/// The saga parks this order before its charge.
pub const OUT_OF_STOCK: &str = "999";
/// The saga of this order waits for the bank before its charge.
pub const BY_TRANSFER: &str = "998";
pub const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Default)]
pub struct Provider {
    pub is_up: AtomicBool,
    /// A charge that fails is tried again soon. Otherwise that takes an hour, and the operation stays
    /// as a test has left it.
    pub allows_retries: AtomicBool,
    /// The first step waits for as long as this is true.
    pub hangs: watch::Sender<bool>,
    /// How often a charge or the bank has been asked for.
    pub calls: AtomicU32,
    /// A refund fails.
    pub fails_refunds: AtomicBool,
    /// A refund asks for a person.
    pub disputes: AtomicBool,
    pub charges: AtomicU32,
    pub refunds: AtomicU32,
}

impl Provider {
    fn charge(&self, order: &str) -> Result<String, String> {
        self.calls.fetch_add(1, SeqCst);
        match self.is_up.load(SeqCst) {
            true => Ok(format!("ch_{}", self.charges.fetch_add(1, SeqCst) + 1)),
            false => Err(format!("No answer on {order}")),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Sale {
    order: String,
    card: String,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Arc<Provider>;
    type Answer = String;

    fn subject(&self) -> Option<String> {
        Some(format!("cart-{}", self.order))
    }

    async fn run(
        &self,
        provider: &Self::State,
        steps: &mut Steps,
    ) -> Result<Outcome<String>, Failure> {
        steps.label("order", &self.order);
        let order = async move |_| {
            provider.hangs.subscribe().wait_for(|hangs| !hangs).await?;
            Ok::<_, Failure>((self.order.clone(), CARD.to_owned()))
        };
        steps.run("order", order).await?;
        let ask = async move || {
            provider.calls.fetch_add(1, SeqCst);
            Ok::<_, Failure>(provider.is_up.load(SeqCst).then_some(true))
        };
        if self.order == BY_TRANSFER
            && steps.wait("transfer", Duration::from_hours(72), ask).await?.is_none()
        {
            return Ok(Outcome::Waiting("pending".into()));
        }
        if self.order == OUT_OF_STOCK {
            return Err(Failure::park("The stock is wrong"));
        }
        let charge = steps.run("charge", async move |_| provider.charge(&self.order)).await;
        charge.map(Outcome::Finished).map_err(|cause| match provider.allows_retries.load(SeqCst) {
            false => Failure::retry_after(Duration::from_hours(1), cause),
            true => cause.into(),
        })
    }

    async fn undo(&self, provider: &Self::State, steps: &mut Steps) -> Result<(), Failure> {
        let (_, _key) = (steps.recorded::<String>("charge").await, steps.key("charge"));
        let refund = async move |_| match provider.disputes.load(SeqCst) {
            _ if provider.fails_refunds.load(SeqCst) => {
                Err(Failure::retry_after(Duration::from_hours(1), "No answer on the refund"))
            }
            true => Err(Failure::park("The charge is disputed")),
            false => Ok(provider.refunds.fetch_add(1, SeqCst)),
        };
        steps.run("refund", refund).await.map(drop)
    }
}

#[idempotent(scope = "global")]
async fn pay(steps: Steps, order: String) -> Result<String, Refusal> {
    steps.start(Sale { order, card: CARD.into() }).await
}

#[idempotent(scope = "global")]
async fn rent(
    State(provider): State<Arc<Provider>>,
    mut steps: Steps,
    order: String,
) -> Result<String, (StatusCode, FailureMessage, ())> {
    steps.label("order", &order);
    let charge = steps.run("charge", async |_| provider.charge(&order)).await;
    charge.map_err(|cause| (StatusCode::BAD_GATEWAY, FailureMessage::new(cause), ()))
}

/// `x-staff` holds the operator's name, and then their rights.
pub async fn authorize(request: Parts) -> Result<Access, NotSignedIn> {
    let staff = request.headers.get("x-staff").ok_or(NotSignedIn)?.to_str().unwrap();
    let (name, rights) = staff.split_once(' ').unwrap_or((staff, ""));
    let has = |right| rights.contains(right);
    Ok(Access::named(name).read(has("read")).see_values(has("values")).act(has("act")))
}

pub struct Shop {
    pub idempotency: Idempotency,
    pub provider: Arc<Provider>,
    pub router: Router,
    pub store: Arc<Store>,
}

impl Shop {
    /// `/pay` starts a saga, and `/rent` calls its step itself.
    pub async fn on(kind: Kind) -> Self {
        let store = Store::start(kind).await;
        Self::of(store.connect().await, store.into(), Arc::default())
    }

    /// Another instance, with these settings.
    pub async fn another(&self, set: impl FnOnce(Idempotency) -> Idempotency) -> Self {
        Self::of(
            set(self.store.connect().await),
            Arc::clone(&self.store),
            Arc::clone(&self.provider),
        )
    }

    fn of(idempotency: Idempotency, store: Arc<Store>, provider: Arc<Provider>) -> Self {
        let idempotency =
            idempotency.settle_time(Duration::ZERO).saga::<Sale>(Arc::clone(&provider));
        let router = Router::new()
            .route("/pay", post(pay))
            .route("/rent", post(rent))
            .layer(idempotency.clone())
            .nest_service("/console", idem_console::router(idempotency.clone(), authorize))
            .with_state(Arc::clone(&provider));
        Self { idempotency, provider, router, store }
    }

    /// The order's number is its key too.
    pub async fn order(&self, path: &str, order: &str) -> Reply {
        self.post(path, "text/plain", order).with("idempotency-key", order).send().await
    }

    pub async fn stuck(&self, order: &str) -> Unfinished {
        assert_eq!(self.order("/pay", order).await.status, 503);
        // The next one is younger by the store's clock.
        tokio::time::sleep(Duration::from_millis(2)).await;
        self.until("/pay", order, |it| it.summary.state != KeyState::Running).await
    }

    pub async fn parked(&self, order: &str) -> Unfinished {
        assert_eq!(self.order("/rent", order).await.status, 502);
        pass_deadline(&self.idempotency, &operation("/rent", order)).await;
        self.until("/rent", order, |it| it.summary.state == KeyState::Parked).await
    }

    pub async fn until(
        &self,
        path: &str,
        order: &str,
        is_so: impl Fn(&Unfinished) -> bool,
    ) -> Unfinished {
        eventually("it is so", async || self.examine(path, order).await.filter(&is_so)).await
    }

    /// Mends the provider, and has grace resume a stuck operation of `/pay` until it ends.
    pub async fn finish(&self, order: &str) {
        self.provider.is_up.store(true, SeqCst);
        let seen = self.examine("/pay", order).await.unwrap().summary.seen;
        self.idempotency.operator("grace", "It is back").resume(seen).await.unwrap();
        self.ended("/pay", order).await;
    }

    pub async fn ended(&self, path: &str, order: &str) {
        eventually("it ends", async || self.examine(path, order).await.is_none().then_some(()))
            .await;
    }

    /// Lets the deadline of an operation of `/pay` pass, and its undo have a try.
    pub async fn run_out(&self, order: &str) {
        pass_deadline(&self.idempotency, &operation("/pay", order)).await;
    }

    pub async fn examine(&self, path: &str, order: &str) -> Option<Unfinished> {
        self.idempotency.examine(&operation(path, order)).await.unwrap()
    }

    /// What the client's retry gets once the operation has ended.
    pub async fn outcome(&self, path: &str, order: &str) -> (u16, String) {
        self.ended(path, order).await;
        let reply = self.order(path, order).await;
        (reply.status, reply.text)
    }

    pub fn get(&self, path: &str) -> Call {
        let request = Request::get(path).body(Body::empty()).unwrap();
        Call { router: self.router.clone(), request }.by("ada read values act")
    }

    pub fn post(&self, path: &str, content_type: &str, body: impl ToString) -> Call {
        let mut call = self.get(path).with("content-type", content_type);
        *call.request.method_mut() = Method::POST;
        *call.request.body_mut() = body.to_string().into();
        call
    }

    pub fn post_json(&self, path: &str, body: impl ToString) -> Call {
        self.post(path, "application/json", body)
    }

    /// Sends the form on `page` as a browser would, with its hidden fields.
    pub fn submit(&self, page: &Reply, fields: &[(&str, &str)]) -> Call {
        let hidden = between(&page.text, r#"type="hidden" name=""#, "\">");
        let hidden = hidden.map(|field| field.split_once(r#"" value=""#).unwrap());
        let fields: Vec<_> = fields.iter().copied().chain(hidden).collect();
        let target = between(&page.text, r#"method="post" action=""#, "\"").next().unwrap();
        self.post(&page.resolve(target), FORM, serde_urlencoded::to_string(fields).unwrap())
    }

    pub async fn follow(&self, redirect: Reply) -> Reply {
        assert_eq!(redirect.status, 303, "{}", redirect.text);
        self.get(&redirect.resolve(redirect.headers["location"].to_str().unwrap())).send().await
    }

    pub async fn click(&self, page: &Reply, text: &str) -> Reply {
        let link = between(&page.text, "<a ", "</a>").find(|link| link.contains(text));
        let link = link.unwrap_or_else(|| panic!("no link has {text:?} in {}", page.main()));
        self.get(&page.resolve(between(link, "href=\"", "\"").next().unwrap())).send().await
    }
}

pub fn operation(path: &str, order: &str) -> Operation {
    Operation::request(Scope::global(), Method::POST, path, order)
}

pub fn page_of(operation: &Unfinished) -> String {
    format!("/console/operations/{}", operation.summary.id)
}

pub fn json_of(operation: &Unfinished) -> String {
    format!("/console/api/operations/{}", operation.summary.id)
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).map(move |rest| rest.split(end).next().unwrap())
}

pub struct Call {
    router: Router,
    request: Request<Body>,
}

impl Call {
    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.request.headers_mut().insert(name, value.parse().unwrap());
        self
    }

    pub fn by(self, staff: &str) -> Self {
        self.with("x-staff", staff)
    }

    pub fn by_nobody(mut self) -> Self {
        self.request.headers_mut().remove("x-staff");
        self
    }

    pub async fn send(self) -> Reply {
        let path = self.request.uri().path().to_owned();
        let (head, body) = self.router.oneshot(self.request).await.unwrap().into_parts();
        let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        Reply { path, status: head.status.as_u16(), headers: head.headers, text }
    }
}

pub struct Reply {
    pub path: String,
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {}", self.text))
    }

    /// The response without the page's style sheet.
    pub fn main(&self) -> &str {
        self.text.rsplit("</style>").next().unwrap()
    }

    #[track_caller]
    pub fn shows(self, status: u16, texts: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}: {}", self.path, self.main());
        for text in texts {
            assert!(self.main().contains(text), "no {text:?} in {}", self.main());
        }
        self
    }

    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        assert!(!self.text.contains(text), "{text:?} in {}", self.main());
        self
    }

    /// Where a browser takes a relative link on this page.
    fn resolve(&self, link: &str) -> String {
        let link = link.replace("&amp;", "&");
        let mut segments: Vec<_> = self.path.split('/').collect();
        segments.pop();
        for segment in link.split('/').filter(|segment| *segment != ".") {
            match segment {
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        segments.join("/")
    }
}
