//! With default settings and a pool of ten, a burst that the app could serve unprotected is served.

use std::{
    convert::identity,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{Request, StatusCode},
    routing::post,
};
use futures_util::future::join_all;
use idem_runtime::{Idempotency, Steps, idempotent};
use sqlx::sqlite::SqliteConnectOptions;
use tokio::{
    sync::RwLock,
    time::{Instant, sleep},
};
use tower::ServiceExt;

use crate::harness::{Backend, Kind, User, pool_of};

const INSERT: &str = "INSERT INTO ledger VALUES (NULL)";
const TRANSACTION: Duration = Duration::from_millis(100);
const FLOOD: Duration = Duration::from_secs(15);

/// A thousand clients keep both cores busy, so those tests run apart from the others here.
static PROCESSOR: RwLock<()> = RwLock::const_new(());

struct App {
    router: Router,
    /// How many times a handler has done what must happen only once.
    effects: Arc<AtomicUsize>,
    _backend: Backend,
}

impl App {
    async fn is_served(&self, path: &str, user: &str, key: impl ToString) -> bool {
        let request = Request::post(path).header("x-user", user);
        let request = request.header("idempotency-key", key.to_string()).body(Body::empty());
        let response = tokio::spawn(self.router.clone().oneshot(request.unwrap()));
        response.await.unwrap().unwrap().status().is_success()
    }

    /// How many of so many `clients` are served, if all come at once with their own keys.
    async fn burst(&self, path: &str, clients: usize) -> usize {
        let replies = join_all((0..clients).map(|key| self.is_served(path, "ada", key))).await;
        replies.into_iter().filter(|is_served| *is_served).count()
    }

    /// Keeps `clients` busy until `end`, and counts the requests that were served and refused.
    async fn flood(&self, path: &str, user: &str, clients: usize, end: Instant) -> (usize, usize) {
        let client = async |number| {
            let mut replies = Vec::new();
            while replies.is_empty() || Instant::now() < end {
                replies
                    .push(self.is_served(path, user, format!("{number}-{}", replies.len())).await);
            }
            replies
        };
        let replies = join_all((0..clients).map(client)).await.concat();
        let served = replies.iter().filter(|is_served| **is_served).count();
        (served, replies.len() - served)
    }
}

async fn a_burst_of_transactions_is_served(app: App, clients: usize) {
    let _shared = PROCESSOR.read().await;
    assert_eq!(app.burst("/bare/transaction", clients).await, clients, "the control");
    assert_eq!(app.burst("/transaction", clients).await, clients);
}

async fn a_thousand_clients_at_once_are_served(app: App, _: usize) {
    let _alone = PROCESSOR.write().await;
    assert_eq!(app.burst("/bare/nothing", 1000).await, 1000, "the control");
    assert_eq!(app.burst("/nothing", 1000).await, 1000);
}

async fn a_deep_queue_at_the_apps_pool_refuses_nobody(app: App, _: usize) {
    let _shared = PROCESSOR.read().await;
    let protected = async {
        sleep(TRANSACTION).await;
        tokio::join!(app.burst("/nothing", 20), app.burst("/transaction", 5))
    };
    let end = Instant::now() + Duration::from_secs(3);
    let (control, protected) = tokio::join!(app.flood("/bare/hold", "ada", 260, end), protected);
    assert_eq!((control.1, protected), (0, (20, 5)));
}

async fn a_flood_of_payments_refuses_neither_a_payer_nor_a_quiet_user(app: App, clients: usize) {
    let _shared = PROCESSOR.read().await;
    let end = Instant::now() + FLOOD;
    let (noisy, quiet) =
        tokio::join!(app.flood("/pay", "noisy", clients, end), app.flood("/pay", "quiet", 1, end));
    assert_eq!((noisy.1, quiet.1), (0, 0));
    assert_eq!(app.effects.load(SeqCst), noisy.0 + quiet.0);
}

async fn a_thousand_waiting_duplicates_get_the_replay(app: App, _: usize) {
    let _alone = PROCESSOR.write().await;
    let replies = join_all((0..1000).map(|_| app.is_served("/patient", "ada", "K"))).await;
    let served = replies.into_iter().filter(|is_served| *is_served).count();
    assert_eq!((served, app.effects.load(SeqCst)), (1000, 1));
}

#[idempotent]
async fn nothing(_: User) {}

#[idempotent(wait = "60s")]
async fn patient(State(effects): State<Arc<AtomicUsize>>, _: User) {
    effects.fetch_add(1, SeqCst);
    sleep(Duration::from_secs(1)).await;
}

/// The control waits inside SQLite, which by default gives up about when the burst ends.
fn unhurried(options: SqliteConnectOptions) -> SqliteConnectOptions {
    options.busy_timeout(Duration::from_secs(30))
}

macro_rules! on_database {
    ($name:ident: $kind:ident, $store:ident, $tx:ty, $options:expr) => {
        mod $name {
            use super::*;

            type Pool = sqlx::Pool<sqlx::$kind>;

            async fn work(connection: &mut <sqlx::$kind as sqlx::Database>::Connection) {
                sqlx::query(INSERT).execute(connection).await.unwrap();
                sleep(TRANSACTION).await;
            }

            async fn bare_transaction(State(pool): State<Pool>) -> Result<(), StatusCode> {
                let failed = |_| StatusCode::SERVICE_UNAVAILABLE;
                let mut tx = pool.begin().await.map_err(failed)?;
                work(&mut tx).await;
                tx.commit().await.map_err(failed)
            }

            async fn hold(State(pool): State<Pool>) {
                let _held = pool.acquire().await.unwrap();
                sleep(TRANSACTION).await;
            }

            #[idempotent]
            async fn transaction(_: User, mut tx: $tx) {
                work(&mut tx).await;
            }

            #[idempotent]
            async fn pay(
                charges: State<Arc<AtomicUsize>>,
                _: User,
                mut steps: Steps,
            ) -> Result<(), ()> {
                let commit = async |tx: &mut $tx| {
                    work(tx).await;
                    Ok::<_, ()>(())
                };
                steps.commit("order", commit).await?;
                let charge = async |_| {
                    charges.fetch_add(1, SeqCst);
                    sleep(2 * TRANSACTION).await;
                    Ok::<_, ()>(())
                };
                steps.run("charge", charge).await?;
                steps.commit("paid", commit).await
            }

            pub(super) async fn app() -> App {
                let (backend, effects) = (Backend::start(Kind::$kind).await, Arc::default());
                let pool: Pool = pool_of(10, &backend.url);
                pool.set_connect_options($options(pool.connect_options().as_ref().clone()));
                let store = idem_runtime::$store::new(pool.clone());
                store.migrate().await.unwrap();
                sqlx::query("CREATE TABLE ledger (entry int)").execute(&pool).await.unwrap();
                let router = Router::new()
                    .route("/nothing", post(nothing))
                    .route("/patient", post(patient))
                    .route("/transaction", post(transaction))
                    .route("/pay", post(pay))
                    .with_state(Arc::clone(&effects))
                    .layer(Idempotency::new(store))
                    .route("/bare/nothing", post(async || {}))
                    .route("/bare/transaction", post(bare_transaction))
                    .route("/bare/hold", post(hold))
                    .with_state(pool);
                App { router, effects, _backend: backend }
            }
        }
    };
}

on_database!(postgres: Postgres, PostgresStore, idem_runtime::Tx, identity);
on_database!(mysql: MySql, MySqlStore, idem_runtime::mysql::Tx, identity);
on_database!(sqlite: Sqlite, SqliteStore, idem_runtime::sqlite::Tx, unhurried);

/// Tests start in the order of their names, so those that can share the processor start together.
macro_rules! on_each_database {
    ($($test:ident,)+) => {$(
        mod $test {
            on_each_database!(@one $test, postgres, clients = 300);
            on_each_database!(@one $test, mysql, clients = 300);
            // Its transactions run one at a time.
            on_each_database!(@one $test, sqlite, clients = 40);
        }
    )+};
    (@one $test:ident, $database:ident, clients = $clients:literal) => {
        #[tokio::test(flavor = "multi_thread")]
        async fn $database() {
            super::$test(super::$database::app().await, $clients).await;
        }
    };
}

on_each_database! {
    a_burst_of_transactions_is_served,
    a_thousand_clients_at_once_are_served,
    a_deep_queue_at_the_apps_pool_refuses_nobody,
    a_flood_of_payments_refuses_neither_a_payer_nor_a_quiet_user,
    a_thousand_waiting_duplicates_get_the_replay,
}
