//! The trials, as a second program in this release's benchmarks. `scripts/bench` adds `trials.rs`.

mod sale;
mod spy;
mod trials;

use clap::Parser;

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    trial: trials::Trial,
    #[arg(long)]
    store: String,
}

#[tokio::main]
async fn main() {
    let Arguments { trial, store } = Arguments::parse();
    trials::run(trial, &store).await;
}
