//! Real servers for the tests, each on a free loopback port and stopped when it is dropped.

mod galera;
mod mysql;
mod pgbouncer;
mod postgres;
mod process;
mod proxy;
mod redis;
mod unfinished;

use std::time::Duration;

pub use crate::{
    galera::Galera,
    mysql::MySql,
    pgbouncer::PgBouncer,
    postgres::Postgres,
    process::{Process, free_port, unless_stopped},
    proxy::{Link, Proxy},
    redis::{Deployment, Failover, Redis, Shard},
    unfinished::AllUnfinished,
};

/// Polls `check` until it gives a value. Panics after a time that only a hang would take.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(60), poll).await;
    waited.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}

/// Compiles the README's app. Every other sample in the manual is quoted from a file with tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
