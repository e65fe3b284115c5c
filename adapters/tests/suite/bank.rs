//! A database with a ledger, and an app whose handlers do what each request's plan says.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Extension, Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{Attempt, Idempotency, Keep, idempotent, store::sql::SqlStore};
use idem_tests::{MySql, Postgres, Proxy, eventually};
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, IsolationLevel, Statement,
    TransactionTrait,
};
use tempfile::TempDir;
use tokio::{sync::Semaphore, task::JoinHandle};
use tower::ServiceExt;

use crate::drivers::{Pool, Step};

pub const INSERT: &str = "INSERT INTO ledger VALUES (NULL)";

#[derive(Clone, Copy, PartialEq)]
pub enum Database {
    MySql,
    Postgres,
    Sqlite,
}

pub struct Bank {
    pub url: String,
    /// A pool apart from the app's, which sees only what is committed.
    observer: DatabaseConnection,
    _files: TempDir,
}

impl Bank {
    pub async fn open<P: Pool>(database: Database) -> Self {
        let files = TempDir::new().unwrap();
        let url = match database {
            Database::Postgres => Postgres::shared_database().await,
            Database::MySql => MySql::shared_database().await,
            Database::Sqlite => format!("sqlite://{}/bank.db?mode=rwc", files.path().display()),
        };
        let mut options = sea_orm::ConnectOptions::new(&url);
        options.max_connections(1);
        let observer = sea_orm::Database::connect(options).await.unwrap();
        let bank = Self { url, observer, _files: files };
        bank.execute("CREATE TABLE ledger (entry int)").await;
        P::open(&bank.url, 1, None).store().migrate().await.unwrap();
        bank
    }

    /// A new instance, with a pool of three.
    pub fn app<P: Pool>(&self) -> App {
        App::on(P::open(&self.url, 3, None), |store| store)
    }

    /// A new instance whose link to the database the test can break.
    pub async fn app_behind_proxy<P: Pool>(&self) -> (App, Proxy) {
        let port = self.url.split([':', '/']).find_map(|part| part.parse().ok());
        let link = Proxy::to(port.unwrap()).await;
        (App::on(P::open(&link.reroute(&self.url), 3, None), |store| store), link)
    }

    pub async fn execute(&self, sql: &str) {
        self.observer.execute_unprepared(sql).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        let query = Statement::from_string(self.observer.get_database_backend(), sql);
        self.observer.query_one_raw(query).await.unwrap().unwrap().try_get_by_index(0).unwrap()
    }

    /// Locks every row of the store's table, and no gap between them.
    pub async fn lock_records(&self) -> DatabaseTransaction {
        let mut options = sea_orm::ConnectOptions::new(&self.url);
        options.max_connections(1);
        let db = sea_orm::Database::connect(options).await.unwrap();
        let locker = db.begin_with_config(Some(IsolationLevel::ReadCommitted), None).await.unwrap();
        locker
            .execute_unprepared("SELECT record FROM idempotency_records FOR UPDATE")
            .await
            .unwrap();
        locker
    }

    /// How many writes have been committed.
    pub async fn entries(&self) -> i64 {
        self.number("SELECT count(*) FROM ledger").await
    }
}

type Execute = Arc<dyn Fn(&'static str) -> BoxFuture<'static, bool> + Send + Sync>;

pub struct App {
    pub store: SqlStore,
    pub idempotency: Idempotency,
    routes: Router,
    execute: Execute,
}

impl App {
    pub fn on<P: Pool>(pool: P, configure: impl FnOnce(SqlStore) -> SqlStore) -> Self {
        let (store, pool) = (configure(pool.store()), Arc::new(pool));
        // How fast a busy machine answers is not the point of these tests.
        let idempotency = Idempotency::new(store.clone()).store_timeout(Duration::from_secs(30));
        let routes = Router::new()
            .route("/orders", post(orders::<P>))
            .route("/leased", post(leased::<P>))
            .route("/long-leased", post(long_leased::<P>))
            .route("/charges", post(charges::<P>))
            .route("/plain", post(plain))
            .route("/brief", post(brief))
            .route("/available", post(available));
        let execute: Execute = Arc::new(move |sql| {
            let pool = Arc::clone(&pool);
            Box::pin(async move { pool.execute(sql).await })
        });
        Self { store, idempotency, routes, execute }
    }

    /// Runs a statement on the app's pool.
    pub async fn execute(&self, sql: &'static str) -> bool {
        (self.execute)(sql).await
    }

    /// A request with the key `K`, whose handler inserts one row and answers 201.
    pub fn post(&self, path: &'static str) -> Call {
        let plan = Plan {
            steps: vec![Step::Sql(INSERT)],
            last_step: None,
            pool: None,
            gate: None,
            status: Some(StatusCode::CREATED),
            keep: None,
        };
        let router = self.routes.clone().layer(self.idempotency.clone());
        Call { router, path, key: Some("K".into()), body: "", plan }
    }
}

/// What a handler does, in this order. It is no part of the fingerprint.
#[derive(Clone)]
struct Plan {
    steps: Vec<Step>,
    /// The only step whose error the handler heeds, by answering 500.
    last_step: Option<Step>,
    pool: Option<Execute>,
    gate: Option<Gate>,
    /// Without one, it panics.
    status: Option<StatusCode>,
    keep: Option<Keep>,
}

impl Plan {
    async fn run<P: Pool>(self, mut tx: P::Tx) -> Response {
        for step in &self.steps {
            P::perform(&mut tx, step).await;
        }
        if let Some(step) = &self.last_step
            && !P::perform(&mut tx, step).await
        {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        }
        self.answer().await
    }

    async fn answer(self) -> Response {
        if let Some(execute) = self.pool {
            assert!(execute("SELECT 1").await);
        }
        if let Some(gate) = self.gate {
            gate.arrivals.add_permits(1);
            let _ = gate.closed.acquire().await;
        }
        let status = self.status.expect("the plan is to panic");
        (status, self.keep, format!("{:?}", Instant::now())).into_response()
    }
}

#[idempotent(scope = "global", key = "optional")]
async fn orders<P: Pool>(Extension(plan): Extension<Plan>, tx: P::Tx) -> Response {
    plan.run::<P>(tx).await
}

#[idempotent(scope = "global", lease = "1s")]
async fn leased<P: Pool>(Extension(plan): Extension<Plan>, tx: P::Tx) -> Response {
    plan.run::<P>(tx).await
}

/// Its lease outlasts a stall of the machine.
#[idempotent(scope = "global", lease = "8s")]
async fn long_leased<P: Pool>(Extension(plan): Extension<Plan>, tx: P::Tx) -> Response {
    plan.run::<P>(tx).await
}

#[idempotent(scope = "global")]
async fn charges<P: Pool>(Extension(plan): Extension<Plan>, tx: P::Tx, _: Attempt) -> Response {
    plan.run::<P>(tx).await
}

/// A renewal can be six seconds late before this lease ends.
#[idempotent(scope = "global", lease = "9s")]
async fn plain(Extension(plan): Extension<Plan>) -> Response {
    plan.answer().await
}

/// Its lease is renewed each second.
#[idempotent(scope = "global", lease = "3s")]
async fn brief(Extension(plan): Extension<Plan>) -> Response {
    plan.answer().await
}

#[idempotent(scope = "global", on_store_error = "run")]
async fn available(Extension(plan): Extension<Plan>) -> Response {
    plan.answer().await
}

/// Holds handlers, after their writes, until it is opened.
#[derive(Clone)]
pub struct Gate {
    arrivals: Arc<Semaphore>,
    closed: Arc<Semaphore>,
}

impl Gate {
    pub fn new() -> Self {
        Self { arrivals: Semaphore::new(0).into(), closed: Semaphore::new(0).into() }
    }

    pub async fn holds(&self, handlers: usize) {
        let arrived = async || (self.arrivals.available_permits() >= handlers).then_some(());
        eventually("the handlers reach the gate", arrived).await;
    }

    pub fn open(&self) {
        self.closed.close();
    }
}

/// A request, which is sent when it is awaited.
#[derive(Clone)]
pub struct Call {
    router: Router,
    path: &'static str,
    key: Option<String>,
    body: &'static str,
    plan: Plan,
}

impl Call {
    /// Sends it to other routes than the app's.
    pub fn to(self, router: Router) -> Self {
        Self { router, ..self }
    }

    pub fn key(self, key: impl ToString) -> Self {
        Self { key: Some(key.to_string()), ..self }
    }

    pub fn keyless(self) -> Self {
        Self { key: None, ..self }
    }

    pub fn body(self, body: &'static str) -> Self {
        Self { body, ..self }
    }

    /// Adds steps after the first insert.
    pub fn then(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.plan.steps.extend(steps);
        self
    }

    pub fn finally(mut self, step: Step) -> Self {
        self.plan.last_step = Some(step);
        self
    }

    pub fn querying(mut self, app: &App) -> Self {
        self.plan.pool = Some(Arc::clone(&app.execute));
        self
    }

    pub fn held_by(mut self, gate: &Gate) -> Self {
        self.plan.gate = Some(gate.clone());
        self
    }

    pub fn answering(mut self, status: u16, keep: Option<Keep>) -> Self {
        (self.plan.status, self.plan.keep) = (Some(status.try_into().unwrap()), keep);
        self
    }

    pub async fn panics(mut self) {
        self.plan.status = None;
        assert!(tokio::spawn(self.into_future()).await.unwrap_err().is_panic());
    }

    /// Retries 409 and 503, as a client would.
    pub async fn until_answered(self) -> Reply {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let reply = self.clone().await;
            if ![409, 503].contains(&reply.status) {
                return reply;
            }
            assert!(Instant::now() < deadline, "gave up on {reply:?}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn spawn(self) -> JoinHandle<Reply> {
        tokio::spawn(self.into_future())
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        let mut request = Request::post(self.path).extension(self.plan);
        if let Some(key) = self.key {
            request = request.header("idempotency-key", key);
        }
        let response = self.router.oneshot(request.body(Body::from(self.body)).unwrap());
        Box::pin(async {
            let (head, body) = response.await.unwrap().into_parts();
            let body = String::from_utf8(to_bytes(body, 10_000).await.unwrap().into()).unwrap();
            let is_replay = head.headers.contains_key("idempotent-replayed");
            Reply { status: head.status.as_u16(), is_replay, body }
        })
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub is_replay: bool,
    pub body: String,
}

impl Reply {
    /// Asserts that the handler gave this response just now.
    #[track_caller]
    pub fn ran(self, status: u16) -> Self {
        assert_eq!((self.status, self.is_replay), (status, false), "{self:?}");
        assert!(self.body.starts_with("Instant"), "{self:?}");
        self
    }

    #[track_caller]
    pub fn replays(self, first: &Self) {
        assert_eq!((self.is_replay, self.status, &self.body), (true, first.status, &first.body));
    }

    /// Asserts a refusal whose code is `idempotency_` and `code`.
    #[track_caller]
    pub fn refused(self, status: u16, code: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert!(self.body.contains(&format!("\"idempotency_{code}\"")), "{self:?}");
    }
}
