//! The benchmarks. `docs/benchmarks.md` has their method and their results.

mod bodies;
mod copies;
mod counts;
mod delay;
mod floors;
mod footprint;
mod mounts;
mod other_sql;
mod overload;
mod payments;
mod rebuild;
mod sale;
mod sample;
mod server;
mod shop;
mod spy;
mod steps;
mod throughput;
mod trials;
mod unfinished;
mod waiters;
mod wrk;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use idem_tests::unless_stopped;
use tokio::runtime::Builder;

use crate::{mounts::Mount, throughput::Pace, trials::Trial, wrk::Traffic};

#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// What to measure. The default is everything.
    benchmarks: Vec<Benchmark>,
    /// How many times each contender takes its turn.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of one turn under wrk.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Delay each request to the store by a millisecond, in the benchmarks of throughput.
    #[arg(long)]
    delay: bool,
    /// Let another build of this program, as from an earlier commit, join `counts` and the benchmarks of throughput.
    #[arg(long, value_name = "PROGRAM")]
    against: Option<PathBuf>,
    /// Build release 87d5b05, and let it join in as that other build, and in the trials of payments.
    #[arg(long, conflicts_with = "against")]
    beside_release: bool,
    /// The stores for `background` and `unfinished`. The default is all.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Kind>,
    /// Only run this trial, on `--store`.
    #[arg(long, conflicts_with = "serve")]
    trial: Option<Trial>,
    /// Only serve this mount, on `--port` and with `--store`, as for a profiler.
    #[arg(long)]
    serve: Option<Mount>,
    #[arg(long, default_value_t = 3000, requires = "serve")]
    port: u16,
    #[arg(long, default_value = "")]
    store: String,
    /// With `--serve`: send the mount this many requests in process, on a memory store, and exit.
    #[arg(long, requires = "serve")]
    send: Option<u32>,
    #[arg(long, default_value = "first", requires = "send")]
    traffic: Traffic,
    /// With `--serve`: send `bare` or `idem` this many payments a second in process, and report.
    #[arg(long, requires = "serve", conflicts_with = "send")]
    pay: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Kind {
    Memory,
    Redis,
    Postgres,
    Mariadb,
    Sqlite,
}

/// Where `scripts/bench` leaves the release's programs.
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/87d5b05/bin");

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Benchmark {
    /// Allocations and instructions for each request, on the memory stores.
    Counts,
    /// Throughput on the memory stores.
    Memory,
    /// Throughput on Redis.
    Redis,
    /// Throughput on PostgreSQL.
    Postgres,
    /// Throughput on Redis, when each write waits for a replica.
    Replicas,
    /// Throughput on MariaDB.
    Mysql,
    /// Throughput on SQLite.
    Sqlite,
    /// Three steps on PostgreSQL, and the cost of a step in a long handler.
    Steps,
    /// The store calls and the rows of a payment, and the calls of a takeover.
    Calls,
    /// Receipts, refunds and recoveries on one instance, on Redis and on PostgreSQL.
    Background,
    /// The console's first page on MariaDB, at 100,000 parked operations.
    FirstPage,
    /// Finished payments a second, at up to ten times what a SQL database can serve.
    Overload,
    /// The console, wakes, searches and erasure, among a million sagas that wait.
    Unfinished,
    /// Bytes for each record.
    Records,
    /// Latency and CPU time on the way to a million records.
    Million,
    /// Fingerprints of large bodies.
    Bodies,
    /// Many duplicates that wait on one key.
    Waiters,
    /// The attribute's share of a rebuild.
    Rebuild,
    /// Ten minutes of keys that expire.
    Soak,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // One thread makes counts repeat.
    let mut runtime = match arguments.send {
        Some(_) => Builder::new_current_thread(),
        None => Builder::new_multi_thread(),
    };
    let ended = runtime.enable_all().build().unwrap().block_on(async {
        match (arguments.serve, arguments.send) {
            (Some(mount), Some(requests)) => counts::send(mount, arguments.traffic, requests).await,
            (Some(mount), None) if let Some(rate) = arguments.pay => {
                overload::pay(mount, &arguments.store, rate).await
            }
            (Some(mount), None) => server::serve(mount, arguments.port, &arguments.store).await,
            (None, _) if let Some(trial) = arguments.trial => {
                trials::run(trial, &arguments.store).await
            }
            (None, _) => unless_stopped(run(arguments)).await?,
        }
        Some(())
    });
    ended.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(arguments: Arguments) {
    let Arguments { benchmarks, rounds, seconds, delay, against, beside_release, only, .. } =
        arguments;
    let released = |program| beside_release.then(|| PathBuf::from(RELEASED).join(program));
    let kinds = if only.is_empty() { Kind::value_variants() } else { &only };
    let chosen = if benchmarks.is_empty() { Benchmark::value_variants() } else { &benchmarks };
    let against =
        against.or(released("idem-benches")).map(|program| &*Box::leak(program.into_boxed_path()));
    let pace = Pace { rounds, turn: Duration::from_secs(seconds), delays: delay, against };
    for benchmark in chosen {
        println!("\n## {benchmark:?}\n");
        match benchmark {
            Benchmark::Counts => counts::run(against),
            Benchmark::Memory => throughput::memory(pace).await,
            Benchmark::Redis => throughput::redis(pace).await,
            Benchmark::Postgres => throughput::postgres(pace).await,
            Benchmark::Replicas => throughput::replicas(pace).await,
            Benchmark::Mysql => throughput::mysql(pace).await,
            Benchmark::Sqlite => throughput::sqlite(pace).await,
            Benchmark::Steps => {
                throughput::steps(pace).await;
                steps::growth(rounds).await;
            }
            Benchmark::Calls => payments::calls(released("trials")).await,
            Benchmark::Background => payments::background(kinds, released("trials")).await,
            Benchmark::FirstPage => payments::first_page(released("trials")).await,
            Benchmark::Overload => overload::run().await,
            Benchmark::Unfinished => unfinished::run(kinds, rounds).await,
            Benchmark::Records => footprint::records().await,
            Benchmark::Million => footprint::million(rounds).await,
            Benchmark::Bodies => bodies::run(rounds).await,
            Benchmark::Waiters => waiters::run().await,
            Benchmark::Rebuild => rebuild::run(rounds).await,
            Benchmark::Soak => footprint::soak().await,
        }
    }
}
