//! Runs operations through several servers while it injects faults, then audits the ledger.
//!
//! The seed fixes the operations and the faults. How they interleave is up to the machine.

mod audit;
mod clients;
mod faults;
mod server;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, Subcommand};
use idem_tests::unless_stopped;
use rand::{SeedableRng, rngs::StdRng};

use crate::faults::{Fleet, Kind};

const LEASE: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "redis,postgres")]
    stores: Vec<Kind>,
    /// How many operations, split between the stores.
    #[arg(long, default_value_t = 4000)]
    operations: u32,
    /// How many faults, at four a second.
    #[arg(long, default_value_t = 100)]
    faults: u32,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Be one of the servers.
    #[command(hide = true)]
    Serve { port: u16, store: String, ledger: PathBuf },
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(Role::Serve { port, store, ledger }) = &arguments.role {
        server::serve(*port, store, ledger).await;
    }
    unless_stopped(torture(arguments)).await.unwrap_or(ExitCode::FAILURE)
}

async fn torture(Arguments { seed, stores, operations, faults, .. }: Arguments) -> ExitCode {
    let mut random = StdRng::seed_from_u64(seed);
    let mut violations = 0;
    let shares = stores.len() as u32;
    for kind in stores {
        let fleet = Fleet::start(kind).await;
        let plan = clients::plan(&mut random, kind, operations.div_ceil(shares));
        let faults = faults.div_ceil(shares);
        let (mut histories, injected) = tokio::join!(
            clients::run(&fleet.ports, plan, faults::INTERVAL * faults),
            fleet.torment(&mut random, faults),
        );
        clients::ask_again(&fleet.ports, &mut histories).await;
        let report = audit::audit(&histories, &fleet.ledger().await, &injected);
        println!("{kind:?}, seed {seed}\n{report}");
        violations += report.violations.len();
    }
    if violations == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The time on a clock that all the processes share.
fn now() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap()
}
