//! The console among 100,000 parked operations, and then a million sagas that wait.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use idem_runtime::{
    Failure, Idempotency, MemoryStore, MySqlStore, Outcome, PostgresStore, RedisStore, Saga,
    SagaState, Scope, SqliteStore, Steps, Store, operations::Filter, store::operations::Begin,
};
use idem_tests::{MySql, Postgres, Redis};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, MySqlPool, PgPool, SqlitePool};
use tokio::{sync::oneshot, time::sleep};

use crate::{
    Kind,
    copies::{self, Sql},
    sample::{Sample, heading},
    server::{cpu_time_of_tree, field},
    shop::ORDER,
    spy::Spy,
    trials::{park, time_page},
};

const PARKED: u32 = 100_000;
const WAITING: u32 = 1_000_000;
/// How many real sagas are searched for and woken.
const PROBES: u32 = 50;
/// How many responses the user has who is erased.
const RESPONSES: u32 = 100;
const IDLE: Duration = Duration::from_secs(10);

pub async fn run(kinds: &[Kind], rounds: u32) {
    heading(&[
        "Store",
        "First page at 100,000, ms",
        "List, ms",
        "Bytes a waiting saga",
        "Checks a second",
        "Calls a second",
        "Polls a second",
        "CPU ms a second",
        "Wake when empty, ms",
        "Wake, ms",
        "Search by label, ms",
        "By subject, ms",
        "First page at 1,100,000, ms",
        "Erasure, s",
    ]);
    for kind in kinds {
        print!("| {kind:?} |");
        match kind {
            Kind::Memory => in_memory(rounds).await,
            Kind::Redis => on_redis(rounds).await,
            Kind::Postgres => on_postgres(rounds).await,
            Kind::Mariadb => on_mariadb(rounds).await,
            Kind::Sqlite => on_sqlite(rounds).await,
        }
    }
}

async fn in_memory(rounds: u32) {
    let store = MemoryStore::with_capacity(8 << 30);
    let copy = async |original, count| copies::one_by_one(&store, original, count).await;
    let size = async || field(&fs::read_to_string("/proc/self/status").unwrap(), "VmRSS:") * 1024.0;
    measure(store.clone(), copy, size, rounds).await;
}

async fn on_redis(rounds: u32) {
    let server = Redis::start().await;
    let store = RedisStore::connect(&server.url()).await.unwrap();
    let copy = async |original, count| copies::one_by_one(&store, original, count).await;
    let size = async || field(&server.run::<String>("INFO memory").await.unwrap(), "used_memory:");
    measure(store.clone(), copy, size, rounds).await;
}

async fn on_postgres(rounds: u32) {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let copy = async |original: Begin, count| {
        // Autovacuum would come to the second within minutes.
        for sql in [Sql::Postgres.script(original.id.key, count), "VACUUM ANALYZE".into()] {
            sqlx::raw_sql(AssertSqlSafe(sql)).execute(&pool).await.unwrap();
        }
    };
    let size = "SELECT pg_database_size(current_database())::float8";
    let size = async || sqlx::query_scalar(size).fetch_one(&pool).await.unwrap();
    measure(store, copy, size, rounds).await;
}

async fn on_mariadb(rounds: u32) {
    let server = MySql::start().await;
    let pool = MySqlPool::connect(&server.url()).await.unwrap();
    let store = MySqlStore::new(pool.clone());
    store.migrate().await.unwrap();
    let copy = async |original: Begin, count| {
        let script = Sql::MariaDb.script(original.id.key, count);
        sqlx::raw_sql(AssertSqlSafe(script)).execute(&pool).await.unwrap();
    };
    let size =
        "SELECT CAST(SUM(file_size) AS DOUBLE) FROM information_schema.innodb_sys_tablespaces
                WHERE name LIKE 'idem/%'";
    let size = async || sqlx::query_scalar(size).fetch_one(&pool).await.unwrap();
    measure(store, copy, size, rounds).await;
}

async fn on_sqlite(rounds: u32) {
    let files = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shop.db?mode=rwc", files.path().display());
    let pool = SqlitePool::connect(&url).await.unwrap();
    let store = SqliteStore::new(pool.clone());
    store.migrate().await.unwrap();
    let copy = async |original: Begin, count| {
        let script = Sql::Sqlite.script(original.id.key, count);
        sqlx::raw_sql(AssertSqlSafe(script)).execute(&pool).await.unwrap();
    };
    let size = "SELECT 1.0 * page_count * page_size FROM pragma_page_count, pragma_page_size";
    let size = async || sqlx::query_scalar(size).fetch_one(&pool).await.unwrap();
    measure(store, copy, size, rounds).await;
}

#[derive(Default)]
struct Bank {
    checks: AtomicU32,
    /// The orders that are paid, each with where to say that it is being shipped.
    paid: Mutex<HashMap<u32, oneshot::Sender<Instant>>>,
}

#[derive(Deserialize, Serialize)]
struct Checkout {
    order: u32,
    cart: String,
}

impl Saga for Checkout {
    const NAME: &'static str = "checkout";
    type State = Arc<Bank>;
    type Answer = ();

    fn subject(&self) -> Option<String> {
        Some(format!("order-{}", self.order))
    }

    async fn run(&self, bank: &Self::State, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        let order = self.order;
        steps.label("customer", format!("customer-{order}"));
        steps.run("intent", async move |_| Ok::<_, Failure>(format!("pi_{order:024}"))).await?;
        let check = async move || {
            bank.checks.fetch_add(1, Relaxed);
            Ok::<_, Failure>(bank.paid.lock().unwrap().contains_key(&order).then_some(true))
        };
        if steps.wait("paid", Duration::from_hours(14 * 24), check).await?.is_none() {
            return Ok(Outcome::Waiting(()));
        }
        let ship = async move |_| {
            bank.paid.lock().unwrap().remove(&order).unwrap().send(Instant::now()).unwrap();
            Ok::<_, Failure>(())
        };
        steps.run("ship", ship).await?;
        Ok(Outcome::Finished(()))
    }

    async fn undo(&self, _: &Self::State, _: &mut Steps) -> Result<(), Failure> {
        panic!("no checkout is undone")
    }
}

async fn check_out(idempotency: &Idempotency, order: u32) {
    let checkout = Checkout { order, cart: ORDER.into() };
    let once = idempotency.once("checkout", order);
    // Its status says how this went.
    let _ = once.run_with_steps(async move |steps| steps.start(checkout).await).await;
    let status = idempotency.subject::<Checkout>(format!("order-{order}")).status().await;
    assert_eq!(status.unwrap().unwrap().state, SagaState::Waiting);
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// From the call of `wake` to the start of the step after the wait.
async fn wakes(idempotency: &Idempotency, bank: &Bank, first_order: u32) -> Sample {
    let mut times = Vec::new();
    for order in first_order..first_order + PROBES {
        check_out(idempotency, order).await;
        // Wakes that follow each other closely would find the queue's loop awake.
        sleep(Duration::from_millis(30)).await;
        let (ship, shipped) = oneshot::channel();
        bank.paid.lock().unwrap().insert(order, ship);
        let start = Instant::now();
        idempotency.subject::<Checkout>(format!("order-{order}")).wake().await.unwrap();
        times.push(millis(shipped.await.unwrap() - start));
    }
    times.into_iter().collect()
}

/// Each search is for another operation, which has ended.
async fn searches(idempotency: &Idempotency, prefix: &str, first_order: u32) -> Sample {
    let mut times = Vec::new();
    for order in first_order..first_order + PROBES {
        let filter = Filter::default().including_ended().label(&format!("{prefix}-{order}"));
        let start = Instant::now();
        assert_eq!(idempotency.list(&filter).await.unwrap().operations.len(), 1);
        times.push(millis(start.elapsed()));
    }
    times.into_iter().collect()
}

async fn measure(
    store: impl Store + Clone,
    copy: impl AsyncFn(Begin, u32),
    size: impl AsyncFn() -> f64,
    rounds: u32,
) {
    let (spy, bank) = (Spy::on(store), Arc::<Bank>::default());
    let instance = || Idempotency::new(spy.clone()).saga::<Checkout>(Arc::clone(&bank));
    let last_begun = || spy.last_begun.lock().unwrap().clone().unwrap();
    let page = async |idempotency: &Idempotency, path, shown| {
        print!(" {:.0} |", Sample::from_iter(time_page(idempotency, path, shown, rounds).await));
    };

    let idempotency = instance();
    let wake_when_empty = wakes(&idempotency, &bank, 1).await;
    park(&idempotency, 1).await;
    copy(last_begun(), PARKED - 1).await;
    page(&idempotency, "/", "100,000").await;
    page(&idempotency, "/operations", "Next page").await;

    check_out(&idempotency, 0).await;
    idempotency.drain().await;
    drop(idempotency);
    let before = size().await;
    copy(last_begun(), WAITING - 1).await;
    print!(" {:.0} |", (size().await - before) / f64::from(WAITING));

    // The instance catches up with what fell due during the copying, before its load is measured.
    let idempotency = instance();
    let wake = wakes(&idempotency, &bank, 1000).await;
    let counts = || [&bank.checks, &*spy.calls, &*spy.polls].map(|it| f64::from(it.load(Relaxed)));
    let (before, cpu_time) = (counts(), cpu_time_of_tree(std::process::id()));
    sleep(IDLE).await;
    let cpu_time = cpu_time_of_tree(std::process::id()).saturating_sub(cpu_time);
    for (after, before) in counts().into_iter().zip(before) {
        print!(" {:.0} |", (after - before) / IDLE.as_secs_f64());
    }
    print!(" {:.0} | {wake_when_empty:.1} | {wake:.1} |", millis(cpu_time) / IDLE.as_secs_f64());
    for prefix in ["customer", "order"] {
        print!(" {:.1} |", searches(&idempotency, prefix, 1).await);
    }
    page(&idempotency, "/", "100,000").await;

    for number in 0..RESPONSES {
        let order = idempotency.once("order", number).scope(Scope::user("ada"));
        order.run(async { Ok::<_, ()>(ORDER.to_owned()) }).await.unwrap();
    }
    let start = Instant::now();
    let erasure = idempotency.erase(Scope::user("ada")).await.unwrap();
    assert_eq!(erasure.erased, u64::from(RESPONSES));
    println!(" {:.1} |", start.elapsed().as_secs_f64());
    idempotency.drain().await;
}
