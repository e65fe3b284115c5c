//! What records take in memory, and how a store fares as they pile up and expire.

use std::time::Duration;

use futures_util::future::join_all;
use idem_tests::{Postgres, Redis};
use sqlx::{Connection, PgConnection};
use tokio::time::sleep;

use crate::{
    mounts::Mount,
    sample::{Sample, heading},
    server::{Server, field},
    wrk::{Traffic, Until, drive},
};

const MIB: f64 = (1 << 20) as f64;

async fn redis_bytes(redis: &Redis) -> f64 {
    field(&redis.run::<String>("INFO memory").await.unwrap(), "used_memory:")
}

async fn table_bytes(postgres: &Postgres) -> f64 {
    let mut connection = PgConnection::connect(&postgres.url()).await.unwrap();
    let size = sqlx::query_scalar("SELECT pg_total_relation_size('idempotency_records')::float8");
    size.fetch_one(&mut connection).await.unwrap()
}

pub async fn records() {
    heading(&["Store", "Library", "Records", "Bytes a record"]);
    for (mount, goals) in [
        (Mount::Idem, &[100_000, 1_000_000][..]),
        (Mount::Idempotent, &[100_000]),
        (Mount::IdempotencyKit, &[100_000]),
    ] {
        let server = Server::start(mount, "").await;
        fill("Memory", &server, goals, async || server.resident_bytes()).await;
        let redis = Redis::start().await;
        let server = Server::start(mount, &redis.url()).await;
        fill("Redis", &server, goals, async || redis_bytes(&redis).await).await;
    }
    let postgres = Postgres::start().await;
    let server = Server::start(Mount::Idem, &postgres.url()).await;
    fill("PostgreSQL", &server, &[100_000], async || table_bytes(&postgres).await).await;
}

async fn fill(store: &str, server: &Server, goals: &[u64], size: impl AsyncFn() -> f64) {
    // Connections and their buffers are there before the first reading.
    drive(server, Traffic::Replay, Until::Elapsed(Duration::from_millis(300))).await;
    let (runs, bytes) = (server.runs().await, size().await);
    for goal in goals {
        drive(server, Traffic::First, Until::Runs(*goal)).await;
        let (records, bytes) = (server.runs().await - runs, size().await - bytes);
        println!("| {store} | {:?} | {records} | {:.0} |", server.mount, bytes / records as f64);
    }
}

pub async fn million(rounds: u32) {
    let mut all = Vec::new();
    for _ in 0..rounds {
        let grow = async |mount| {
            let server = Server::start(mount, "").await;
            let to = async |goal| drive(&server, Traffic::First, Until::Runs(goal)).await;
            [to(100_000).await, to(1_000_000).await]
        };
        all.push((grow(Mount::Bare).await, grow(Mount::Idem).await));
    }
    heading(&["Records", "Bare p99 ms", "Idem p99 ms", "p99 ÷ bare", "Idem CPU µs"]);
    for (at, stretch) in ["0 to 100,000", "100,000 to a million"].into_iter().enumerate() {
        let scores = || all.iter().map(|(bare, idem)| (bare[at], idem[at]));
        let bare: Sample = scores().map(|(bare, _)| bare.p99_millis).collect();
        let idem: Sample = scores().map(|(_, idem)| idem.p99_millis).collect();
        let ratio: Sample =
            scores().map(|(bare, idem)| idem.p99_millis / bare.p99_millis).collect();
        let cpu: Sample = scores().map(|(_, idem)| idem.cpu_micros).collect();
        println!("| {stretch} | {bare:#} | {idem:#} | {ratio} | {cpu:#.1} |");
    }
}

/// Loads a server on each store at once, with new keys that last ten seconds.
pub async fn soak() {
    const MINUTES: u32 = 10;
    const MINUTE: Duration = Duration::from_secs(60);
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let urls = [String::new(), redis.url(), postgres.url()];
    let servers = join_all(urls.iter().map(|url| Server::start(Mount::IdemBrief, url))).await;
    let load = |server| drive(server, Traffic::First, Until::Elapsed(MINUTE * MINUTES));
    let watch = async {
        heading(&[
            "MiB at minute",
            "Server with the memory store",
            "Server on Redis",
            "Server on PostgreSQL",
            "Redis",
            "PostgreSQL's table",
        ]);
        for minute in 1..=MINUTES {
            sleep(MINUTE).await;
            let stores = [redis_bytes(&redis).await, table_bytes(&postgres).await];
            let sizes = servers.iter().map(Server::resident_bytes).chain(stores);
            let sizes: Vec<_> = sizes.map(|bytes| format!("{:.0}", bytes / MIB)).collect();
            println!("| {minute} | {} |", sizes.join(" | "));
        }
    };
    tokio::join!(join_all(servers.iter().map(load)), watch);
    let keys = join_all(servers.iter().map(Server::runs)).await;
    println!("\nKeys in memory, on Redis and on PostgreSQL: {keys:?}");
}
