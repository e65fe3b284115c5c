//! Drives a server with wrk, and refuses to score a wrong answer.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use idem_tests::Process;
use serde::Deserialize;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::{
    server::{Server, USER},
    shop::ORDER,
};

const CONNECTIONS: u64 = 32;
const REPLAYED_KEYS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Traffic {
    First,
    Replay,
}

#[derive(Clone, Copy)]
pub enum Until {
    Elapsed(Duration),
    /// The handler has run at least this often in all.
    Runs(u64),
}

#[derive(Deserialize)]
struct Report {
    requests: u64,
    micros: f64,
    p99_micros: f64,
    errors: u64,
}

#[derive(Clone, Copy)]
pub struct Score {
    pub per_second: f64,
    pub p99_millis: f64,
    /// The server's CPU time for each request.
    pub cpu_micros: f64,
    pub store_cpu_micros: f64,
}

/// Handlers go on after an earlier wrk has left, and must not count for the next.
async fn settled_runs(server: &Server) -> u64 {
    loop {
        let runs = server.runs().await;
        sleep(Duration::from_millis(100)).await;
        if server.runs().await == runs {
            return runs;
        }
    }
}

pub async fn drive(server: &Server, traffic: Traffic, until: Until) -> Score {
    static SERIES: AtomicU32 = AtomicU32::new(0);
    let series = SERIES.fetch_add(1, Relaxed);
    let keys = if traffic == Traffic::Replay { REPLAYED_KEYS } else { 0 };
    for key in 0..keys {
        server.order(&format!("{series:08}-0000-4000-8000-{key:012}")).await;
    }

    let output = NamedTempFile::new().unwrap();
    let mut command = Command::new("wrk");
    command.args(["-t1", &format!("-c{CONNECTIONS}"), "-d15m", "--timeout=10s"]);
    command.args(["-s", concat!(env!("CARGO_MANIFEST_DIR"), "/src/request.lua")]);
    command.args([&format!("{}/orders", server.url), "--", USER, ORDER]);
    command.args([series, keys].map(|number| number.to_string()));
    let (runs, cpu_time) = (settled_runs(server).await, server.cpu_time());
    let store_cpu_time = server.cpu_time_of_store();
    let wrk = Process::spawn(command.stdout(output.reopen().unwrap()));
    match until {
        Until::Elapsed(time) => sleep(time).await,
        Until::Runs(goal) => {
            let mut last = None;
            while let now = server.runs().await
                && now < goal
            {
                assert_ne!(last.replace(now), Some(now), "{:?} has stopped", server.mount);
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
    assert!(wrk.interrupt().await.success());
    let (cpu_time, runs) = (server.cpu_time() - cpu_time, server.runs().await - runs);
    let store_cpu_time = server.cpu_time_of_store().saturating_sub(store_cpu_time);

    let output = std::fs::read_to_string(output).unwrap();
    let report: Report = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    let expected = match traffic {
        Traffic::Replay if server.mount.is_protected() => 0..=0,
        // wrk leaves with one request open on each connection.
        _ => report.requests..=report.requests + CONNECTIONS,
    };
    assert!(
        report.errors == 0 && report.requests > 0 && expected.contains(&runs),
        "{:?} ran its handler {runs} times\n{output}",
        server.mount
    );
    Score {
        per_second: report.requests as f64 / report.micros * 1e6,
        p99_millis: report.p99_micros / 1e3,
        store_cpu_micros: store_cpu_time.as_secs_f64() * 1e6 / report.requests as f64,
        cpu_micros: cpu_time.as_secs_f64() * 1e6 / report.requests as f64,
    }
}
