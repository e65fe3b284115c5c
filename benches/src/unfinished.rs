//! Recovery, the console and erasure, among 100,000 parked operations and a million records.
//!
//! The engine makes those once, in memory, and each store gets a copy of them.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{Router, body::Body, http::Request};
use futures_util::{StreamExt, stream};
use idem_console::{Access, NotSignedIn};
use idem_runtime::{
    Failure, Idempotency, MemoryStore, MySqlStore, Outcome, PostgresStore, RedisStore, Saga, Scope,
    SqliteStore, Steps, Store,
    operations::Stage,
    store::{Entry, Put, RecordId, Source, Write},
};
use idem_tests::{MySql, Postgres, Redis};
use serde::{Deserialize, Serialize};
use sqlx::{MySqlPool, Pool, QueryBuilder};
use tokio::time::sleep;
use tower::ServiceExt;

use crate::{
    sample::{Sample, heading},
    shop::ORDER,
    spy::{Notes, Spy},
};

const PARKED: u32 = 100_000;
const DUE: u32 = 10;
const RECORDS: usize = 1_000_000;
/// How many responses each user has.
const RESPONSES: usize = 100;
const SECOND: Duration = Duration::from_secs(1);

struct Stock {
    records: Vec<(RecordId, Entry)>,
    notes: Notes,
}

pub async fn run(rounds: u32) {
    let stock = &Stock::make().await;
    heading(&[
        "Store",
        "A look for what is due, µs",
        "The same among the parked",
        "First page, ms",
        "List, ms",
        "Search, ms",
        "Erasure, s",
    ]);
    let memory = MemoryStore::with_capacity(4 << 30);
    measure("Memory", &memory, stock, stock.write_to(&memory), rounds).await;
    drop(memory);

    let server = Redis::start().await;
    let redis = RedisStore::connect(&server.url()).await.unwrap();
    measure("Redis", &redis, stock, stock.write_to(&redis), rounds).await;
    drop(server);

    let server = Postgres::start().await;
    let pool = Pool::connect(&server.url()).await.unwrap();
    let postgres = PostgresStore::new(pool);
    postgres.migrate().await.unwrap();
    measure("PostgreSQL", &postgres, stock, stock.write_to(&postgres), rounds).await;
    drop(server);

    let server = MySql::start().await;
    let pool = MySqlPool::connect(&server.url()).await.unwrap();
    let mysql = MySqlStore::new(pool.clone());
    mysql.migrate().await.unwrap();
    measure("MariaDB", &mysql, stock, stock.insert_into(&pool), rounds).await;
    drop(server);

    let files = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shop.db?mode=rwc", files.path().display());
    let sqlite = SqliteStore::new(Pool::connect(&url).await.unwrap());
    sqlite.migrate().await.unwrap();
    measure("SQLite", &sqlite, stock, stock.write_to(&sqlite), rounds).await;
}

/// Starts a payment whose charge fails.
async fn fail(idempotency: &Idempotency, order: u32, deadline: Duration) {
    let payment = idempotency.once("pay", order).scope(Scope::user(order)).deadline(deadline);
    let failed = payment.run_with_steps(async move |mut steps| {
        steps.label("order", order);
        steps.run("order", async |_| Ok::<_, &str>(ORDER.to_owned())).await?;
        steps.run("charge", async |_| Err::<(), _>("The provider is down.")).await
    });
    failed.await.unwrap_err();
}

/// Finishes the payments that have failed, which are in the same lists as the parked ones.
#[derive(Serialize, Deserialize)]
struct Payment(String);

impl Saga for Payment {
    const NAME: &'static str = "payment";
    const TAKES_OVER: &'static [&'static str] = &["once pay"];
    /// How many it has finished.
    type State = Arc<AtomicU32>;
    type Answer = ();

    async fn run(&self, finished: &Self::State, steps: &mut Steps) -> Result<Outcome<()>, Failure> {
        steps.run("charge", async |_| Ok::<_, Failure>(())).await?;
        finished.fetch_add(1, Relaxed);
        Ok(Outcome::Finished(()))
    }

    async fn undo(&self, _: &Self::State, _: &mut Steps) -> Result<(), Failure> {
        Ok(())
    }
}

impl Stock {
    async fn make() -> Self {
        let (memory, notes) = (MemoryStore::with_capacity(4 << 30), Arc::<Mutex<Notes>>::default());
        let idempotency = Idempotency::new(Spy { store: memory.clone(), notes: notes.clone() });
        for order in 0..PARKED {
            fail(&idempotency, order, SECOND).await;
        }
        let is_parked = async || {
            let counts = idempotency.overview().await.unwrap().counts;
            counts.iter().map(|it| (it.stage, it.count)).eq([(Stage::Parked, PARKED.into())])
        };
        while !is_parked().await {
            sleep(SECOND).await;
        }
        for number in 0..RECORDS - records_of(&memory).await.len() {
            let scope = Scope::user(format!("user-{}", number / RESPONSES));
            let order = idempotency.once("order", number).scope(scope);
            order.run(async { Ok::<_, ()>(ORDER.to_owned()) }).await.unwrap();
        }
        let notes = std::mem::take(&mut *notes.lock().unwrap());
        Self { records: records_of(&memory).await, notes }
    }

    async fn write_to(&self, store: &impl Store) {
        let write = async |(id, entry): &(RecordId, Entry)| {
            let record = Arc::from(&*entry.record);
            assert_eq!(
                store.write(Put::new(*id, &record, entry.remaining)).await.unwrap(),
                Write::Done
            );
        };
        stream::iter(&self.records).for_each_concurrent(256, write).await;
    }

    /// MySQL's store would commit each record by itself.
    async fn insert_into(&self, pool: &MySqlPool) {
        for records in self.records.chunks(1000) {
            let mut insert = QueryBuilder::new("INSERT INTO idempotency_records ");
            insert.push_values(records, |mut row, (id, entry)| {
                row.push_bind(&id.as_bytes()[..]);
                row.push(format_args!(
                    "UTC_TIMESTAMP() + INTERVAL {} SECOND",
                    entry.remaining.as_secs()
                ));
                row.push_bind(&*entry.record);
            });
            insert.build().execute(pool).await.unwrap();
        }
    }
}

/// In the order of their ids, in which a table takes them fastest.
async fn records_of(memory: &MemoryStore) -> Vec<(RecordId, Entry)> {
    let (mut records, mut cursor) = (Vec::new(), None);
    loop {
        let page = memory.index().unwrap().records(cursor).await.unwrap();
        for (id, _) in page.heads {
            records.extend(memory.read(id, Source::Any).await.unwrap().map(|entry| (id, entry)));
        }
        cursor = page.next;
        if cursor.is_none() {
            records.sort_by_key(|(id, _)| *id.as_bytes());
            return records;
        }
    }
}

async fn measure(
    name: &str,
    store: &(impl Store + Clone),
    stock: &Stock,
    copy_records: impl Future<Output = ()>,
    rounds: u32,
) {
    let alone = looks_until_recovered(store, PARKED).await;
    let copy_entry = async |((list, key), (entry, due_in)): (&(u64, u64), &(Arc<[u8]>, _))| {
        store.index().unwrap().put(*list, *key, Arc::clone(entry), *due_in).await.unwrap();
    };
    copy_records.await;
    stream::iter(&stock.notes.entries).for_each_concurrent(256, copy_entry).await;
    let among_parked = looks_until_recovered(store, PARKED + DUE).await;
    print!("| {name} | {alone:.0} | {among_parked:.0} |");

    let idempotency = Idempotency::new(store.clone());
    let anyone = async |_| Ok::<_, NotSignedIn>(Access::named("on call").read(true));
    let console: Router = idem_console::router(idempotency.clone(), anyone);
    for (path, shown) in
        [("/", "100,000"), ("/operations", "Next page"), ("/operations?q=54321", "order 54321")]
    {
        let mut times = Vec::new();
        for _ in 0..rounds {
            let (request, start) =
                (Request::get(path).body(Body::empty()).unwrap(), Instant::now());
            let page = console.clone().oneshot(request).await.unwrap().into_body();
            let page = axum::body::to_bytes(page, usize::MAX).await.unwrap();
            times.push(start.elapsed().as_secs_f64() * 1e3);
            assert!(str::from_utf8(&page).unwrap().contains(shown), "{page:?}");
        }
        print!(" {:.0} |", Sample::from_iter(times));
    }

    let start = Instant::now();
    let erasure = idempotency.erase(Scope::user("user-7")).await.unwrap();
    assert_eq!(erasure.erased, RESPONSES as u64);
    println!(" {:.1} |", start.elapsed().as_secs_f64());
}

/// The microseconds of each look at a list, from the failure of ten payments to their recovery.
async fn looks_until_recovered(store: &(impl Store + Clone), first_order: u32) -> Sample {
    let (notes, recovered) = (Arc::<Mutex<Notes>>::default(), Arc::<AtomicU32>::default());
    let spy = Spy { store: store.clone(), notes: notes.clone() };
    let idempotency = Idempotency::new(spy).saga::<Payment>(Arc::clone(&recovered));
    for order in first_order..first_order + DUE {
        fail(&idempotency, order, 3600 * SECOND).await;
    }
    while recovered.load(Relaxed) < DUE {
        sleep(SECOND / 10).await;
    }
    idempotency.drain().await;
    notes.lock().unwrap().looks.iter().map(|look| look.as_secs_f64() * 1e6).collect()
}
