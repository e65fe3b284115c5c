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
    Failure, FailureMessage, Idempotency, Operation, Outcome, Refusal, Saga, Scope, Steps,
    Unfinished, idempotent, testing::pass_deadline,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower::ServiceExt;

pub const CARD: &str = "card-4242";
/// The saga parks this order before its charge.
pub const OUT_OF_STOCK: &str = "999";
pub const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Default)]
pub struct Provider {
    pub is_up: AtomicBool,
    /// A charge that fails is not tried again for an hour.
    pub throttles: AtomicBool,
    /// A refund asks for a person.
    pub disputes: AtomicBool,
    pub charges: AtomicU32,
    pub refunds: AtomicU32,
}

impl Provider {
    fn charge(&self, order: &str) -> Result<String, String> {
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

    async fn run(
        &self,
        provider: &Self::State,
        steps: &mut Steps,
    ) -> Result<Outcome<String>, Failure> {
        steps.label("order", &self.order);
        steps
            .run("order", async move |_| Ok::<_, Failure>((self.order.clone(), CARD.to_owned())))
            .await?;
        if self.order == OUT_OF_STOCK {
            return Err(Failure::park("The stock is wrong"));
        }
        let charge = steps.run("charge", async move |_| provider.charge(&self.order)).await;
        charge.map(Outcome::Finished).map_err(|cause| match provider.throttles.load(SeqCst) {
            true => Failure::retry_after(Duration::from_hours(1), cause),
            false => cause.into(),
        })
    }

    async fn undo(&self, provider: &Self::State, steps: &mut Steps) -> Result<(), Failure> {
        let refund = async move |_| match provider.disputes.load(SeqCst) {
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
}

impl Shop {
    /// `/pay` starts a saga, and `/rent` calls its step itself.
    pub fn new() -> Self {
        let provider = Arc::<Provider>::default();
        let idempotency = Idempotency::default()
            .settle_time(Duration::from_secs(1))
            .saga::<Sale>(Arc::clone(&provider));
        let router = Router::new()
            .route("/pay", post(pay))
            .route("/rent", post(rent))
            .layer(idempotency.clone())
            .nest("/console", idem_console::router(idempotency.clone(), authorize))
            .with_state(Arc::clone(&provider));
        Self { idempotency, provider, router }
    }

    /// The order's number is its key too.
    pub async fn order(&self, path: &str, order: &str) -> Reply {
        self.post(path, "text/plain", order).with("idempotency-key", order).send().await
    }

    pub async fn stuck(&self, order: &str) -> Unfinished {
        assert_eq!(self.order("/pay", order).await.status, 503);
        self.examine("/pay", order).await.unwrap()
    }

    pub async fn parked(&self, order: &str) -> Unfinished {
        assert_eq!(self.order("/rent", order).await.status, 502);
        pass_deadline(&self.idempotency, &operation("/rent", order)).await;
        // On a paused clock, this returns once the background work has nothing left to do.
        tokio::time::sleep(Duration::from_millis(10)).await;
        self.examine("/rent", order).await.unwrap()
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
        for _ in 0..1000 {
            if self.examine(path, order).await.is_none() {
                let reply = self.order(path, order).await;
                return (reply.status, reply.text);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("the operation has not ended: {:?}", self.examine(path, order).await);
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

    /// Sends the form on `page` as a browser would, with its hidden field if it has one.
    pub fn submit(&self, page: &Reply, fields: &[(&str, &str)]) -> Call {
        let seen = between(&page.text, r#"name="seen" value=""#, "\"").next();
        let fields: Vec<_> =
            fields.iter().copied().chain(seen.map(|seen| ("seen", seen))).collect();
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

fn operation(path: &str, order: &str) -> Operation {
    Operation::request(Scope::global(), Method::POST, path, order)
}

pub fn page_of(operation: &Unfinished) -> String {
    format!("/console/operations/{}", operation.id)
}

pub fn json_of(operation: &Unfinished) -> String {
    format!("/console/api/operations/{}", operation.id)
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
