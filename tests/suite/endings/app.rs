//! A shop that follows a plan of words: in its handler, or in a [saga](super::sagas) if it has one.
//!
//! | Word | What it does |
//! |---|---|
//! | `charge` | Runs that step, and returns its error. |
//! | `+order` | The same as a `commit` that writes a row, if the store has transactions. |
//! | `~charge` | Runs that step, and swallows its error. |
//! | `ship/refund` | On an `Err` from `ship`, runs `refund` and answers 502, as a careless handler does. |
//! | `+stock!refund` | The same done right: `try_commit` records the failure, and the answer is 409. |
//! | `charge?refund` | Runs `refund` if the provider knows the key of `charge`. |
//! | `old>new` | Says that a step was renamed. |
//! | `=order`, `"order` | Reads a recorded value: as the number that it is, or as text. |
//! | `403`, `continue` | Answers with that status, or with 202. A saga's `then` follows the latter. |
//! | `always`, `never` | Puts that `Keep` on the answer. |

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    http::{HeaderMap, Method, Request, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{
    Idempotency, Keep, Operation, Scope, Steps, Tx, Unfinished, idempotent, mysql,
    operations::{MendError, Stage},
    sqlite,
};
use idem_tests::{AllUnfinished, eventually};
use serde::{Deserialize, Serialize};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::{sync::watch, time::Instant};
use tower::ServiceExt;
use uuid::Uuid;

use super::{
    HOUR,
    sagas::{self, Booking, Order, Plans},
};
use crate::harness::{Backend, Reply, User, pool_of};

/// The value of every step.
pub const VALUE: f64 = 4242.5;

/// What a step does when it is called.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Act {
    Works,
    /// It has no effect, and gives 502.
    Fails,
    /// It has its effect, and gives 504.
    TimesOut,
    /// It has its effect, and panics.
    Panics,
    /// It has its effect, and waits until it is told to do something else.
    Hangs,
    /// It has its effect, and gives a value that JSON cannot hold.
    GivesNan,
    /// It has its effect, and takes this long.
    Takes(Duration),
    /// It has no effect, and gives 504 after this long.
    FailsAfter(Duration),
}

/// What a plan answers with.
#[derive(Serialize, Deserialize)]
pub struct Planned {
    pub status: u16,
    /// `true` for `Keep::Always`, and `false` for `Keep::Never`.
    keeps: Option<bool>,
}

impl IntoResponse for Planned {
    fn into_response(self) -> Response {
        let keep = self.keeps.map(|keeps| if keeps { Keep::Always } else { Keep::Never });
        (StatusCode::from_u16(self.status).unwrap(), keep, "planned").into_response()
    }
}

#[derive(Clone, Default)]
pub struct App {
    starts_sagas: bool,
    url: Arc<str>,
    acts: Arc<watch::Sender<HashMap<String, Act>>>,
    books: Arc<Mutex<Books>>,
}

/// The provider's. It forgets a key after six hours.
#[derive(Default)]
struct Books {
    calls: HashMap<String, usize>,
    effects: Vec<(String, Uuid)>,
    known_since: HashMap<Uuid, Instant>,
    alerts: Vec<Unfinished>,
    seen: HashSet<Uuid>,
}

impl Books {
    fn knows(&self, key: Uuid) -> bool {
        self.known_since.get(&key).is_some_and(|at| at.elapsed() < 6 * HOUR)
    }
}

/// Evaluates `$body` with `$db` and `$tx` as the types of the app's database, if it has one.
macro_rules! with_database {
    ($app:expr, $db:ident, $tx:ident, $body:expr, $otherwise:expr) => {
        match $app.url.split(':').next() {
            Some("postgres") => with_database!(@ $db = Postgres, $tx = Tx, $body),
            Some("mysql") => with_database!(@ $db = MySql, $tx = mysql::Tx, $body),
            Some("sqlite") => with_database!(@ $db = Sqlite, $tx = sqlite::Tx, $body),
            _ => $otherwise,
        }
    };
    (@ $db:ident = $database:ty, $tx:ident = $transaction:ty, $body:expr) => {{
        #[allow(dead_code)]
        type $db = $database;
        #[allow(dead_code)]
        type $tx = $transaction;
        $body
    }};
}

const INSERT: &str = "INSERT INTO entries VALUES (1)";

impl App {
    /// On a SQL store, the only item in stock has been taken.
    pub async fn on(backend: &Backend) -> Self {
        let app = Self { url: backend.url.as_str().into(), ..Self::default() };
        app.sql("CREATE TABLE entries (n INT)").await;
        app.sql("CREATE TABLE taken (item INT PRIMARY KEY)").await;
        app.sql("INSERT INTO taken VALUES (1)").await;
        app
    }

    /// How many rows the statement returns, if there is a database.
    pub async fn sql(&self, statement: &'static str) -> Option<usize> {
        with_database!(
            self,
            Db,
            Own,
            {
                let pool = pool_of::<Db>(1, &self.url);
                let rows = sqlx::query(statement).fetch_all(&pool).await.unwrap().len();
                pool.close().await;
                Some(rows)
            },
            None
        )
    }

    /// Asserts how many rows the `commit` steps have left.
    pub async fn has_rows(&self, expected: usize) {
        assert_eq!(self.sql("SELECT n FROM entries").await.unwrap_or(expected), expected);
    }

    pub fn set(&self, step: &str, act: Act) {
        self.acts.send_modify(|acts| _ = acts.insert(step.into(), act));
    }

    /// How often the step has been called.
    pub fn calls(&self, step: &str) -> usize {
        self.books.lock().unwrap().calls.get(step).copied().unwrap_or(0)
    }

    pub async fn called(&self, step: &str, times: usize) {
        eventually(step, async || (self.calls(step) >= times).then_some(())).await;
    }

    /// What the provider has done, in order.
    pub fn effects(&self) -> String {
        let books = self.books.lock().unwrap();
        books.effects.iter().map(|(name, ..)| name.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// The key of each of those effects.
    pub fn keys(&self) -> Vec<Uuid> {
        self.books.lock().unwrap().effects.iter().map(|(_, key)| *key).collect()
    }

    pub fn take_effects(&self) -> String {
        let effects = self.effects();
        *self.books.lock().unwrap() = Books::default();
        effects
    }

    /// What `on_parked` has been called with.
    pub fn alerts(&self) -> Vec<Unfinished> {
        self.books.lock().unwrap().alerts.clone()
    }

    pub fn is_first_with(&self, key: Uuid) -> bool {
        self.books.lock().unwrap().seen.insert(key)
    }

    /// The same shop, whose handler starts a saga and calls no step itself.
    pub fn with_sagas(&self) -> Self {
        Self { starts_sagas: true, ..self.clone() }
    }

    /// A `commit` step has no key, and no effect at the provider.
    async fn call(&self, name: &str, key: Option<Uuid>) -> Result<f64, StatusCode> {
        let mut acts = self.acts.subscribe();
        let act = acts.borrow().get(name).copied().unwrap_or(Act::Works);
        {
            let books = &mut *self.books.lock().unwrap();
            *books.calls.entry(name.into()).or_default() += 1;
            if let Some(key) = key
                .filter(|key| !matches!(act, Act::Fails | Act::FailsAfter(_)) && !books.knows(*key))
            {
                books.effects.push((name.into(), key));
                books.known_since.insert(key, Instant::now());
            }
        }
        match act {
            Act::Works => {}
            Act::Fails => return Err(StatusCode::BAD_GATEWAY),
            Act::TimesOut => return Err(StatusCode::GATEWAY_TIMEOUT),
            Act::Panics => std::panic::resume_unwind(Box::new("told to")),
            Act::Hangs => drop(acts.wait_for(|acts| acts[name] != Act::Hangs).await),
            Act::GivesNan => return Ok(f64::NAN),
            Act::Takes(time) => tokio::time::sleep(time).await,
            Act::FailsAfter(time) => {
                tokio::time::sleep(time).await;
                return Err(StatusCode::GATEWAY_TIMEOUT);
            }
        }
        Ok(VALUE)
    }

    async fn step(&self, steps: &mut Steps, word: &str) -> Result<f64, StatusCode> {
        let Some(name) = word.strip_prefix('+') else {
            return steps.run(word, async |key| self.call(word, Some(key)).await).await;
        };
        with_database!(
            self,
            Db,
            Own,
            {
                let write = async |tx: &mut Own| {
                    sqlx::query(INSERT).execute(&mut **tx).await.unwrap();
                    self.call(name, None).await
                };
                steps.commit(name, write).await
            },
            steps.run(name, async |_| self.call(name, None).await).await
        )
    }

    /// Says whether the step got its item. In a database, that is a matter of a unique index.
    async fn take(&self, steps: &mut Steps, name: &str) -> Result<bool, StatusCode> {
        let taken: Result<Result<(), ()>, StatusCode> = with_database!(
            self,
            Db,
            Own,
            {
                let write = async |tx: &mut Own| {
                    sqlx::query(INSERT).execute(&mut **tx).await.unwrap();
                    let take = sqlx::query("INSERT INTO taken VALUES (1)");
                    Ok(take.execute(&mut **tx).await.map(drop).map_err(drop))
                };
                steps.try_commit(name, write).await
            },
            steps
                .run(name, async |_| Ok(self.call(name, None).await.map(drop).map_err(drop)))
                .await
        );
        Ok(taken?.is_ok())
    }

    pub fn follow(&self, mut steps: Steps, plan: &str) -> BoxFuture<'static, Response> {
        let (app, plan) = (self.clone(), plan.to_owned());
        Box::pin(async move {
            match app.starts_sagas {
                true => sagas::start(steps, &plan).await.into_response(),
                false => app.each_word(&mut steps, &plan).await.into_response(),
            }
        })
    }

    pub async fn each_word(&self, steps: &mut Steps, plan: &str) -> Result<Planned, StatusCode> {
        let mut keeps = None;
        for word in plan.split_whitespace().filter(|word| !["stumble", "pause"].contains(word)) {
            if let Ok(status) = word.parse::<u16>() {
                return Ok(Planned { status, keeps });
            } else if word == "continue" {
                return Ok(Planned { status: 202, keeps });
            } else if let "always" | "never" = word {
                keeps = Some(word == "always");
            } else if let Some(name) = word.strip_prefix('~') {
                let _ = self.step(steps, name).await;
            } else if let Some(name) = word.strip_prefix('=') {
                steps.recorded::<f64>(name).await.ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
            } else if let Some(name) = word.strip_prefix('"') {
                steps.recorded::<String>(name).await;
            } else if let Some((former, name)) = word.split_once('>') {
                steps.renamed(former, name);
            } else if let Some((first, fallback)) = word.split_once('/') {
                if self.step(steps, first).await.is_err() {
                    self.step(steps, fallback).await?;
                    return Err(StatusCode::BAD_GATEWAY);
                }
            } else if let Some((first, fallback)) = word.split_once('!') {
                if !self.take(steps, &first[1..]).await? {
                    self.step(steps, fallback).await?;
                    return Ok(Planned { status: 409, keeps });
                }
            } else if let Some((call, remedy)) = word.split_once('?') {
                if self.books.lock().unwrap().knows(steps.key(call)) {
                    self.step(steps, remedy).await?;
                }
            } else {
                self.step(steps, word).await?;
            }
        }
        Ok(Planned { status: 200, keeps })
    }

    /// Starts to set up an instance, whose handler calls its steps itself unless it gets a saga.
    pub fn instance(&self, idempotency: Idempotency) -> Setup {
        Setup { app: self.clone(), idempotency, route: "/orders", plans: None }
    }
}

#[must_use]
pub struct Setup {
    app: App,
    idempotency: Idempotency,
    route: &'static str,
    plans: Option<Plans>,
}

impl Setup {
    /// The route that [`Instance::send`] uses.
    pub fn route(self, route: &'static str) -> Self {
        Self { route, ..self }
    }

    /// Its handler starts a saga, whose `run` follows the plan of the first request.
    pub fn saga(self) -> Self {
        self.with_plans(|_| {})
    }

    /// As after a deploy, `run` follows this plan whatever the request's was.
    pub fn run(self, plan: &'static str) -> Self {
        self.with_plans(|plans| plans.run = Some(plan))
    }

    pub fn then(self, plan: &'static str) -> Self {
        self.with_plans(|plans| plans.then = plan)
    }

    pub fn undo(self, plan: &'static str) -> Self {
        self.with_plans(|plans| plans.undo = plan)
    }

    fn with_plans(mut self, change: impl FnOnce(&mut Plans)) -> Self {
        change(self.plans.get_or_insert(Plans { app: self.app.clone(), ..Plans::default() }));
        self
    }

    /// Its `on_parked` acts as the step `alert` does.
    pub fn start(self) -> Instance {
        let Self { mut app, mut idempotency, route, plans } = self;
        if let Some(plans) = plans {
            app = app.with_sagas();
            idempotency = idempotency.saga::<Order>(plans.clone()).saga::<Booking>(plans);
        }
        let router = routes().with_state(app.clone());
        let idempotency = idempotency.on_parked(move |operation| {
            let app = app.clone();
            app.books.lock().unwrap().alerts.push(operation);
            async move { app.call("alert", None).await }
        });
        Instance { router: router.layer(idempotency.clone()), idempotency, route }
    }
}

/// Dropping it stops its recovery, as when the app is down.
pub struct Instance {
    pub idempotency: Idempotency,
    pub router: Router,
    route: &'static str,
}

impl Instance {
    /// Sends the request of `ada` to its route. It is the same request whatever the plan is.
    pub fn send(&self, plan: &str) -> BoxFuture<'static, Reply> {
        self.send_as("ada", self.route, plan)
    }

    pub fn send_as(&self, user: &str, path: &str, plan: &str) -> BoxFuture<'static, Reply> {
        send(&self.router, request(user, path, plan))
    }

    pub fn operation(&self) -> Operation {
        Operation::request(Scope::user("ada"), Method::POST, self.route, "K")
    }

    /// The stage of the operation of `ada`, unless that has ended.
    pub async fn stage(&self) -> Option<Stage> {
        Some(self.idempotency.examine(&self.operation()).await.unwrap()?.summary.stage)
    }

    /// An operator undoes the operation of `ada`, between two of its tries.
    pub async fn undo(&self) {
        let undo = async || {
            let seen =
                self.idempotency.examine(&self.operation()).await.unwrap().unwrap().summary.seen;
            let undone = self.idempotency.operator("eve", "asked to").undo(seen).await;
            Some(undone).filter(|it| !matches!(it, Err(MendError::Changed | MendError::Running)))
        };
        eventually("the key is free", undo).await.unwrap();
    }

    /// Waits until every operation has ended.
    pub async fn settles(&self) {
        let is_done = async || self.idempotency.unfinished().await.ok().filter(Vec::is_empty);
        eventually("nothing is unfinished", is_done).await;
    }
}

pub fn request(user: &str, path: &str, plan: &str) -> Request<Body> {
    let request = Request::post(path).header("x-user", user).header("x-plan", plan);
    request.header("idempotency-key", "K").body(Body::empty()).unwrap()
}

/// It uses no socket, so that a test can pause the clock.
pub fn send(router: &Router, request: Request<Body>) -> BoxFuture<'static, Reply> {
    let response = router.clone().oneshot(request);
    Box::pin(async {
        let (head, body) = response.await.unwrap().into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    })
}

macro_rules! routes {
    ($($name:ident($($options:tt)*);)+) => {
        $(
            #[idempotent($($options)*)]
            async fn $name(app: State<App>, _: User, steps: Steps, headers: HeaderMap) -> Response {
                app.follow(steps, headers["x-plan"].to_str().unwrap()).await
            }
        )+

        fn routes() -> Router<App> {
            Router::new()$(.route(concat!("/", stringify!($name)), post($name)))+
        }
    };
}

routes! {
    orders();
    moved(path = "/orders");
    brief(ttl = "1s");
    hasty(deadline = "1s");
    timely(deadline = "5s");
    patient(deadline = "45s");
    success(keep = "success");
    only_2xx(keep = "2xx");
    all(keep = "all");
    form(preset = "form", key = String::from("K"));
    hook(preset = "webhook", scope = "user");
}
