//! Runs operations through several servers while it injects faults, then audits the ledger.
//!
//! The seed fixes the operations and the faults. How they interleave is up to the machine.

mod audit;
mod checkouts;
mod clients;
mod endings;
mod faults;
mod ledger;
mod observed;
mod operator;
mod pair;
mod provider;
mod sagas;
mod server;
mod sql;
mod steps;
mod stores;

use std::{path::PathBuf, process::ExitCode, rc::Rc, time::Duration};

use clap::{Parser, Subcommand, ValueEnum};
use futures_util::{StreamExt, stream};
use idem_tests::unless_stopped;
use rand::{SeedableRng, rngs::StdRng};
use tokio::{
    task::{JoinSet, LocalSet},
    time::{Instant, sleep_until},
};

use crate::{
    checkouts::customers::{self, Customers},
    clients::Clients,
    faults::{Fault, Fleet},
    stores::Kind,
};

const LEASE: Duration = Duration::from_secs(1);
/// Only a hang takes this long, however starved the machine is.
const PATIENCE: Duration = Duration::from_secs(120);
/// One turn in this many is a flood.
const FLOOD_EVERY: usize = 20;
/// A flood has the operations of this many turns, and starts them all at once.
const FLOOD: usize = 8;
/// Beside each so many operations, a customer checks an order out.
const CHECKOUT_EVERY: u32 = 16;

#[derive(Parser)]
struct Arguments {
    /// There is one round for each seed and store.
    #[arg(long, alias = "seed", value_delimiter = ',', default_value = "1")]
    seeds: Vec<u64>,
    #[arg(long, value_delimiter = ',', ignore_case = true, default_values_t = Kind::value_variants().to_vec())]
    stores: Vec<Kind>,
    /// How many operations, split between the rounds.
    #[arg(long, default_value_t = 9000)]
    operations: u32,
    /// How many faults, split between the rounds.
    #[arg(long, default_value_t = 300)]
    faults: u32,
    /// The most faults in a second. They slow down when the operations cannot keep up.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// One fault in this many hits the store itself, as a restart or a failover does.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..))]
    store_fault_every: u32,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Be one of the servers.
    #[command(hide = true)]
    Serve {
        port: u16,
        store: String,
        runs: PathBuf,
        events: Option<PathBuf>,
        provider: Option<u16>,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(Role::Serve { port, store, runs, events, provider }) = &arguments.role {
        server::serve(store, ledger::Writer::open(*port, runs, events.as_deref()), *provider).await;
    }
    let violations = LocalSet::new().run_until(unless_stopped(torture(&arguments))).await;
    if violations == Some(0) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A round's last payments mostly wait for their deadlines, so the next store starts meanwhile.
async fn torture(arguments: &Arguments) -> usize {
    let rounds = |seed| arguments.stores.iter().map(move |kind| (seed, *kind));
    let mut rounds = arguments.seeds.iter().copied().flat_map(rounds);
    let mut start_next = async || {
        let (seed, kind) = rounds.next()?;
        Some((seed, kind, Fleet::start(kind).await))
    };
    let (mut total, mut next) = (audit::Report::default(), start_next().await);
    while let Some((seed, kind, fleet)) = next {
        let (started, report) = (Instant::now(), round(arguments, seed, kind, fleet).await);
        let timed = async { (report.await, started.elapsed().as_secs()) };
        let (report, seconds);
        ((report, seconds), next) = tokio::join!(timed, start_next());
        println!("{kind}, seed {seed}, {seconds} s\n{report}");
        total.absorb(report);
    }
    println!("In all\n{total}");
    total.violations.len()
}

/// Each turn starts one fault and its share of the operations, so neither can outrun the other. Once
/// the faults are over, this returns what waits for the operations and audits them.
async fn round(
    arguments: &Arguments,
    seed: u64,
    kind: Kind,
    fleet: Fleet,
) -> impl Future<Output = audit::Report> {
    let mut random = StdRng::seed_from_u64(seed ^ (kind as u64) << 32);
    let rounds = (arguments.seeds.len() * arguments.stores.len()) as u32;
    let every = arguments.store_fault_every;
    let faults = faults::plan(&mut random, kind, arguments.faults.div_ceil(rounds), every);
    let mut operations = clients::plan(&mut random, kind, arguments.operations.div_ceil(rounds));
    let (count, turns) = (operations.len(), faults.len().max(1));
    let floods_before = |turn: usize| (turn + FLOOD_EVERY / 2) / FLOOD_EVERY;
    let weight_before = |turn| turn + floods_before(turn) * (FLOOD - 1);
    let first_of = |turn| count * weight_before(turn) / weight_before(turns);
    let turn_time = Duration::from_secs(1) / arguments.rate;

    let fleet = Rc::new(fleet);
    let mut clients = Clients::new(&fleet.ports);
    let (customers, mut orders) = (Customers::new(&fleet.ports, fleet.bank()), JoinSet::new());
    let (mut on_servers, mut on_store) = (JoinSet::new(), JoinSet::new());
    let (mut injected, mut due) = (Vec::new(), Instant::now());
    for turn in 0..turns {
        let share = &mut operations[first_of(turn)..first_of(turn + 1)];
        sleep_until(due).await;
        // The store is whole for half of the turns, however long its last fault took.
        if (turn as u32).is_multiple_of(every) {
            injected.extend(on_store.join_next().await.map(Result::unwrap));
        }
        if let Some(&planned) = faults.get(turn) {
            if planned.fault == Fault::Burst {
                clients::enlarge(share);
            }
            let fleet = Rc::clone(&fleet);
            let running = if planned.server.is_some() { &mut on_servers } else { &mut on_store };
            running.spawn_local(async move { fleet.inject(planned).await });
        }
        let (start, is_flood) =
            (due.max(Instant::now()), floods_before(turn + 1) > floods_before(turn));
        let step = if is_flood { Duration::ZERO } else { turn_time / share.len().max(1) as u32 };
        for (earlier, operation) in (0..).zip(share) {
            sleep_until(start + step * earlier).await;
            clients.start(*operation).await;
            if operation.number.is_multiple_of(CHECKOUT_EVERY) {
                let tabs = customers::plan(&mut random, operation.number);
                orders.spawn_local(customers.clone().pay(tabs));
            }
        }
        due = start + turn_time;
    }
    injected.extend(on_servers.join_all().await.into_iter().chain(on_store.join_all().await));

    async move {
        let (mut histories, mut orders) = (clients.finish().await, orders.join_all().await);
        let listed = clients::until_settled(&fleet.ports).await;
        clients::ask_again(&fleet.ports, &mut histories).await;
        stream::iter(&mut orders).for_each_concurrent(32, |it| customers.wind_up(it)).await;
        let ledger = fleet.ledger().await;
        let mut report = audit::audit(kind, &histories, &ledger, &injected, listed);
        report.absorb(checkouts::audit::audit(kind, &orders, &fleet.bank(), &ledger.committed));
        report
    }
}

/// The time on a clock that all the processes share.
fn now() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap()
}
