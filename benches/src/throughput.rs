//! Requests a second, as ratios within a round. Every turn gets a new process and an empty store.

use std::{path::Path, time::Duration};

use idem_tests::{MySql, Postgres, Redis};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, SqliteConnection};

use crate::{
    delay::delayed,
    mounts::Mount,
    sample::{Sample, heading},
    server::Server,
    shop::{ORDERS_TABLE, SMALL_ORDERS_TABLE},
    wrk::{Score, Traffic, Until, drive},
};

use Mount::*;

pub const EMPTY_POSTGRES: &str = "DROP SCHEMA IF EXISTS public, dbos CASCADE; CREATE SCHEMA public";
const TABLES: [&str; 5] = [
    "orders",
    "idempotency_records",
    "idempotency_operations",
    "idempotency_checkpoints",
    "idempotency_tags",
];

const WARM_UP: Until = Until::Elapsed(Duration::from_millis(300));

#[derive(Clone, Copy)]
pub struct Pace {
    pub rounds: u32,
    pub turn: Duration,
    /// Whether each request to the store takes a millisecond longer.
    pub delays: bool,
    /// Another build of the benchmarks, whose Idem takes its turns too.
    pub against: Option<&'static Path>,
}

pub async fn memory(pace: Pace) {
    for (traffic, mounts, bases) in [
        (
            Traffic::First,
            &[Bare, HashAndKeep, Idem, Idempotent, IdempotencyKit][..],
            &[Bare, HashAndKeep],
        ),
        (Traffic::Replay, &[Bare, Idem, Idempotent, IdempotencyKit], &[Bare, Idem]),
    ] {
        Race { mounts, bases, traffic, pace }.run("", async || {}).await;
    }
}

pub async fn redis(pace: Pace) {
    let redis = Redis::start().await;
    let empty = async || redis.run("FLUSHALL").await.unwrap();
    let mounts = [Bare, TwoTrips, Idem, Idempotent, IdempotencyKit];
    let race = Race {
        mounts: &mounts,
        bases: &[Bare, TwoTrips, IdempotencyKit],
        traffic: Traffic::First,
        pace,
    };
    race.run(&redis.url(), empty).await;
    let mounts = [OneTrip, Idem, Idempotent, IdempotencyKit];
    let race = Race { mounts: &mounts, bases: &[OneTrip], traffic: Traffic::Replay, pace };
    race.run(&redis.url(), empty).await;
}

/// Both contenders have a replica, and only one waits for it.
pub async fn replicas(pace: Pace) {
    let primary = Redis::configured("repl-diskless-sync-delay 0").await;
    let _replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    primary.until_it_says("INFO replication", "state=online").await;
    let (mounts, bases) = (&[Idem, IdemReplicated], &[Idem]);
    let race = Race { mounts, bases, traffic: Traffic::First, pace };
    let url = primary.url() + "?replicas=0";
    race.run(&url, async || primary.run("FLUSHALL").await.unwrap()).await;
}

/// Leaves MariaDB or SQLite with only an empty table of orders.
fn new_tables() -> AssertSqlSafe<String> {
    let drop_all = TABLES.map(|table| format!("DROP TABLE IF EXISTS {table};")).concat();
    AssertSqlSafe(drop_all + SMALL_ORDERS_TABLE)
}

pub async fn mysql(pace: Pace) {
    let mysql = durable_mysql().await;
    let url = mysql.url();
    let empty = async || {
        let mut connection = MySqlConnection::connect(&url).await.unwrap();
        sqlx::raw_sql(new_tables()).execute(&mut connection).await.unwrap();
    };
    Race::of_transactions(pace).run(&url, empty).await;
}

pub async fn sqlite(pace: Pace) {
    let files = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shop.db?mode=rwc", files.path().display());
    let empty = async || {
        let mut connection = SqliteConnection::connect(&url).await.unwrap();
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&mut connection).await.unwrap();
        sqlx::raw_sql(new_tables()).execute(&mut connection).await.unwrap();
    };
    Race::of_transactions(pace).run(&url, empty).await;
}

pub async fn steps(pace: Pace) {
    let postgres = durable_postgres().await;
    let url = postgres.url();
    let empty = async || {
        let mut connection = PgConnection::connect(&url).await.unwrap();
        for statement in [EMPTY_POSTGRES, "CHECKPOINT"] {
            sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
        }
    };
    let race = Race { mounts: &[Dbos, IdemSteps], bases: &[Dbos], traffic: Traffic::First, pace };
    race.run(&url, empty).await;
}

pub async fn postgres(pace: Pace) {
    let postgres = durable_postgres().await;
    let url = postgres.url();
    let empty = async || {
        let mut connection = PgConnection::connect(&url).await.unwrap();
        for statement in [EMPTY_POSTGRES, ORDERS_TABLE, "CHECKPOINT"] {
            sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
        }
    };
    let all = &[BareTransaction, ReadAndInsert, IdemTx, Idem][..];
    for (traffic, mounts, bases) in [
        (Traffic::First, all, &all[..2]),
        (Traffic::Replay, &[BareTransaction, IdemTx, Idem], &all[..1]),
    ] {
        Race { mounts, bases, traffic, pace }.run(&url, empty).await;
    }
}

pub async fn durable_mysql() -> MySql {
    let mysql = MySql::start().await;
    let mut connection = MySqlConnection::connect(&mysql.url()).await.unwrap();
    let durable = sqlx::raw_sql("SET GLOBAL innodb_flush_log_at_trx_commit = 1");
    durable.execute(&mut connection).await.map(|_| mysql).unwrap()
}

pub async fn durable_postgres() -> Postgres {
    let mut postgres = Postgres::start().await;
    postgres.write_file("postgresql.auto.conf", "fsync = on");
    postgres.restart().await;
    postgres
}

struct Race<'a> {
    mounts: &'a [Mount],
    /// The mounts that the others are divided by.
    bases: &'a [Mount],
    traffic: Traffic,
    pace: Pace,
}

impl Race<'_> {
    fn of_transactions(pace: Pace) -> Self {
        let (mounts, bases) = (&[BareTransaction, IdemTx, Idem], &[BareTransaction]);
        Self { mounts, bases, traffic: Traffic::First, pace }
    }

    async fn run(self, store: &str, empty_store: impl AsyncFn()) {
        let Self { mounts, bases, traffic, pace: Pace { rounds, turn, delays, against } } = self;
        let store = &if delays { delayed(store) } else { store.to_owned() };
        let mut contenders: Vec<_> = mounts.iter().map(|mount| (*mount, None)).collect();
        if against.is_some() {
            let ours = mounts.iter().filter(|mount| matches!(mount, Idem | IdemTx | IdemSteps));
            contenders.extend(ours.map(|mount| (*mount, against)));
        }
        let mut scores: Vec<Vec<Score>> = vec![Vec::new(); contenders.len()];
        for round in 0..rounds as usize {
            // The order rotates, so that no mount always follows the same one.
            for at in (0..contenders.len()).map(|at| (at + round) % contenders.len()) {
                empty_store().await;
                let server = match contenders[at] {
                    (mount, Some(program)) => Server::of_program(program, mount, store).await,
                    (mount, None) => Server::start(mount, store).await,
                };
                drive(&server, Traffic::First, WARM_UP).await;
                scores[at].push(drive(&server, traffic, Until::Elapsed(turn)).await);
            }
        }

        let ratios: Vec<_> = bases.iter().map(|base| format!("÷ {base:?}")).collect();
        let mut columns = vec![
            format!("{traffic:?}"),
            "Requests/s".into(),
            "CPU µs".into(),
            "Store's CPU µs".into(),
        ];
        columns.extend(ratios);
        columns.extend(against.map(|_| "÷ the other build".into()));
        heading(&columns.iter().map(String::as_str).collect::<Vec<_>>());
        let of = |contender| Some(&scores[contenders.iter().position(|it| *it == contender)?]);
        for (&(mount, program), own) in contenders.iter().zip(&scores) {
            let per_second: Sample = own.iter().map(|score| score.per_second).collect();
            let cpu: Sample = own.iter().map(|score| score.cpu_micros).collect();
            let store_cpu: Sample = own.iter().map(|score| score.store_cpu_micros).collect();
            let build = if program.is_some() { ", the other build" } else { "" };
            print!("| {mount:?}{build} | {per_second:#.0} | {cpu:#.1} | {store_cpu:#.1} |");
            let other_build = against.and_then(|_| of((mount, against)));
            for base in bases.iter().filter_map(|base| of((*base, None))).chain(other_build) {
                let ratios = own.iter().zip(base).map(|(a, b)| a.per_second / b.per_second);
                print!(" {} |", Sample::from_iter(ratios));
            }
            println!();
        }
        println!();
    }
}
