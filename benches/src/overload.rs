//! Finished payments a second, when more arrive than the app's pool can serve.
//!
//! A payment commits for 100 ms, charges for 200 ms and commits for 100 ms. The protected app and
//! the unprotected one each get a process, and take the same load at the same time.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use axum::{Router, body::Body, http::Request};
use serde::{Deserialize, Serialize};
use tokio::{
    process::Command,
    time::{interval, sleep},
};
use tower::ServiceExt;

use crate::{
    mounts::Mount,
    sample::heading,
    server::field,
    throughput::{durable_mysql, durable_postgres},
};

const COMMIT: Duration = Duration::from_millis(100);
const CHARGE: Duration = Duration::from_millis(200);
const POOL: u32 = 10;
const USERS: u32 = 100;

const WARM_UP: Duration = Duration::from_secs(2);
/// By the end of this, each queue has reached its bound or the pool's limit of 30 seconds on a wait.
const FIRST_PART: Duration = Duration::from_secs(48);
const SECOND_PART: Duration = Duration::from_secs(20);

static FINISHED: AtomicU32 = AtomicU32::new(0);
static CHARGED_AND_REFUSED: AtomicU32 = AtomicU32::new(0);

#[derive(Deserialize, Serialize)]
struct Report {
    per_second: f64,
    charged_and_refused: u32,
    /// After each of the two parts.
    megabytes: [f64; 2],
}

pub async fn run() {
    let (postgres, mysql, files) =
        (durable_postgres().await, durable_mysql().await, tempfile::tempdir().unwrap());
    heading(&[
        "Database",
        "Load",
        "Unprotected a second",
        "Charged and refused",
        "Idem a second",
        "Charged and refused",
        "Idem ÷ unprotected",
        "Idem's MB at 50 s and 70 s",
    ]);
    for (database, writers) in [("PostgreSQL", POOL), ("MariaDB", POOL), ("SQLite", 1)] {
        for load in [1, 3, 10] {
            let rate = load * writers * 1000 / (2 * COMMIT.as_millis() as u32);
            let flood = async |mount: &str| {
                let url = match database {
                    "PostgreSQL" => postgres.url(),
                    "MariaDB" => mysql.url(),
                    _ => format!("sqlite://{}/{mount}{load}?mode=rwc", files.path().display()),
                };
                let mut command = Command::new(std::env::current_exe().unwrap());
                command.args(["--serve", mount, "--store", &url, "--pay", &rate.to_string()]);
                let output = command.kill_on_drop(true).output().await.unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                serde_json::from_slice::<Report>(&output.stdout).unwrap()
            };
            let (bare, idem) = tokio::join!(flood("bare"), flood("idem"));
            println!(
                "| {database} | {load}× | {:.1} | {} | {:.1} | {} | {:.2} | {:.1?} |",
                bare.per_second,
                bare.charged_and_refused,
                idem.per_second,
                idem.charged_and_refused,
                idem.per_second / bare.per_second,
                idem.megabytes,
            );
        }
    }
}

/// Sends `rate` payments a second in process, whatever becomes of them, and prints a [`Report`].
pub async fn pay(mount: Mount, url: &str, rate: u32) -> ! {
    let router = match url.split_once(':').unwrap().0 {
        "mysql" => mysql::router(mount, url, POOL).await,
        // With more connections, the writers would starve each other in SQLite's busy handler.
        "sqlite" => sqlite::router(mount, url, if mount.is_protected() { POOL } else { 1 }).await,
        _ => postgres::router(mount, url, POOL).await,
    };
    tokio::spawn(keep_paying(router, rate));
    sleep(WARM_UP).await;
    let (before, mut megabytes) = (FINISHED.load(Relaxed), [0.0; 2]);
    for (part, megabytes) in [FIRST_PART, SECOND_PART].into_iter().zip(&mut megabytes) {
        sleep(part).await;
        *megabytes = field(&fs::read_to_string("/proc/self/status").unwrap(), "VmRSS:") / 1024.0;
    }
    let finished = f64::from(FINISHED.load(Relaxed) - before);
    let report = Report {
        per_second: finished / (FIRST_PART + SECOND_PART).as_secs_f64(),
        charged_and_refused: CHARGED_AND_REFUSED.load(Relaxed),
        megabytes,
    };
    println!("{}", serde_json::to_string(&report).unwrap());
    std::process::exit(0)
}

/// Set once its payment has been charged.
type Charged = std::sync::Arc<std::sync::OnceLock<()>>;

async fn keep_paying(router: Router, rate: u32) {
    let mut arrivals = interval(Duration::from_secs(1) / rate);
    for number in 0_u32.. {
        arrivals.tick().await;
        let (charged, key) = (Charged::default(), format!("{}-{number}", std::process::id()));
        let request = Request::post("/").header("x-user", number % USERS);
        let request = request.header("idempotency-key", key).extension(Charged::clone(&charged));
        let response = router.clone().oneshot(request.body(Body::empty()).unwrap());
        tokio::spawn(async move {
            if response.await.unwrap().status().is_success() {
                FINISHED.fetch_add(1, Relaxed);
            } else if charged.get().is_some() {
                CHARGED_AND_REFUSED.fetch_add(1, Relaxed);
            }
        });
    }
}

async fn charge(charged: &Charged) {
    charged.set(()).expect("no payment is charged twice");
    sleep(CHARGE).await;
}

macro_rules! app {
    ($name:ident, $database:ident, $store:ident, $tx:ty) => {
        mod $name {
            use axum::{Extension, extract::State, http::StatusCode, routing::post};
            use idem_runtime::{Idempotency, Steps, idempotent};
            use sqlx::{AssertSqlSafe, pool::PoolOptions};

            use super::*;
            use crate::shop::User;

            type Pool = sqlx::Pool<sqlx::$database>;
            type Connection = <sqlx::$database as sqlx::Database>::Connection;

            /// The two processes share a server, and must not race to create one table.
            fn with_table(sql: &str) -> AssertSqlSafe<String> {
                AssertSqlSafe(sql.replace("{}", &format!("ledger_{}", std::process::id())))
            }

            fn failed(_: sqlx::Error) -> StatusCode {
                StatusCode::SERVICE_UNAVAILABLE
            }

            async fn write(connection: &mut Connection) -> Result<(), StatusCode> {
                let insert = sqlx::query(with_table("INSERT INTO {} VALUES (NULL)"));
                insert.execute(connection).await.map_err(failed)?;
                sleep(COMMIT).await;
                Ok(())
            }

            async fn commit(pool: &Pool) -> Result<(), StatusCode> {
                let mut transaction = pool.begin().await.map_err(failed)?;
                write(&mut transaction).await?;
                transaction.commit().await.map_err(failed)
            }

            async fn bare(
                pool: State<Pool>,
                charged: Extension<Charged>,
            ) -> Result<(), StatusCode> {
                commit(&pool).await?;
                charge(&charged).await;
                commit(&pool).await
            }

            #[idempotent]
            async fn protected(
                _: User,
                Extension(charged): Extension<Charged>,
                mut steps: Steps,
            ) -> Result<(), StatusCode> {
                steps.commit("order", async |tx: &mut $tx| write(tx).await).await?;
                let call = async move |_| {
                    charge(&charged).await;
                    Ok::<_, StatusCode>(())
                };
                steps.run("charge", call).await?;
                steps.commit("paid", async |tx: &mut $tx| write(tx).await).await
            }

            pub async fn router(mount: Mount, url: &str, size: u32) -> Router {
                let pool: Pool =
                    PoolOptions::new().max_connections(size).connect(url).await.unwrap();
                let create = sqlx::query(with_table("CREATE TABLE {} (entry int)"));
                create.execute(&pool).await.unwrap();
                if !mount.is_protected() {
                    return Router::new().route("/", post(bare)).with_state(pool);
                }
                let store = idem_runtime::$store::new(pool);
                store.migrate().await.unwrap();
                Router::new().route("/", post(protected)).layer(Idempotency::new(store))
            }
        }
    };
}

app!(postgres, Postgres, PostgresStore, idem_runtime::Tx);
app!(mysql, MySql, MySqlStore, idem_runtime::mysql::Tx);
app!(sqlite, Sqlite, SqliteStore, idem_runtime::sqlite::Tx);
