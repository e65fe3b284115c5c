//! Real servers for the tests, each on a free loopback port and stopped when it is dropped.

mod galera;
mod mysql;
mod pgbouncer;
mod polling;
mod ports;
mod postgres;
mod process;
mod proxy;
mod redis;
mod unfinished;

pub use crate::{
    galera::Galera,
    mysql::MySql,
    pgbouncer::PgBouncer,
    polling::eventually,
    ports::free_port,
    postgres::Postgres,
    process::{Process, unless_stopped},
    proxy::{Link, Proxy},
    redis::{Deployment, Failover, Redis, Shard},
    unfinished::AllUnfinished,
};

/// Compiles the README's app. Every other sample in the manual is quoted from a file with tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
