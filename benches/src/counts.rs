//! Allocations and instructions for each request, counted by callgrind. Unlike times, these do not
//! depend on what else the machine is doing.

use std::{fs, path::Path, process::Command, sync::atomic::Ordering::Relaxed};

use axum::{
    body::{Body, to_bytes},
    http::Request,
};
use clap::ValueEnum;
use tempfile::NamedTempFile;
use tower::Service;

use crate::{
    mounts::Mount::{self, *},
    sample::heading,
    server::USER,
    shop::{BODY_BYTES, ORDER, RUNS},
    wrk::Traffic,
};

/// A figure is the difference between two runs of these lengths, which leaves out the start-up.
const REQUESTS: [u32; 2] = [8_000, 16_000];

/// Sends requests straight to the router, with no socket or HTTP parser in between.
pub async fn send(mount: Mount, traffic: Traffic, requests: u32) {
    let mut router = mount.router("").await.with_state::<()>(());
    for number in 0..requests {
        let key = if traffic == Traffic::First { number } else { 0 };
        let request = Request::post("/orders").header("x-user", USER);
        let request = request.header("content-type", "application/json");
        let request =
            request.header("idempotency-key", format!("00000000-0000-4000-8000-{key:012}"));
        let response = router.call(request.body(Body::from(ORDER)).unwrap()).await.unwrap();
        assert_eq!(response.status(), 201);
        assert_eq!(to_bytes(response.into_body(), usize::MAX).await.unwrap().len(), BODY_BYTES);
    }
    let runs = if traffic == Traffic::Replay && mount.is_protected() { 1 } else { requests };
    assert_eq!(RUNS.load(Relaxed), u64::from(runs));
}

pub fn run(against: Option<&Path>) {
    let own = &std::env::current_exe().unwrap();
    let bare = per_request(own, Bare, Traffic::First);
    println!(
        "The bare handler takes {:.1} allocations and {:.0} instructions.\n",
        bare[0], bare[1]
    );
    heading(&["Added by", "Traffic", "Allocations", "Instructions, SHA-256 apart"]);
    for (traffic, mounts) in [
        (Traffic::First, &[EmptyLayer, HashAndKeep, Idem, Idempotent, IdempotencyKit][..]),
        (Traffic::Replay, &[Idem, Idempotent, IdempotencyKit]),
    ] {
        let ours = mounts.iter().map(|mount| (own.as_path(), *mount, ""));
        for (program, mount, build) in ours.chain(against.map(|it| (it, Idem, ", the other build")))
        {
            let [allocations, instructions] = per_request(program, mount, traffic);
            let (allocations, instructions) = (allocations - bare[0], instructions - bare[1]);
            println!("| {mount:?}{build} | {traffic:?} | {allocations:.1} | {instructions:.0} |");
        }
    }
}

fn per_request(program: &Path, mount: Mount, traffic: Traffic) -> [f64; 2] {
    let [short, long] =
        REQUESTS.map(|requests| totals(&profile(program, mount, traffic, requests)));
    [0, 1].map(|at| (long[at] - short[at]) as f64 / f64::from(REQUESTS[1] - REQUESTS[0]))
}

fn profile(program: &Path, mount: Mount, traffic: Traffic, requests: u32) -> String {
    let output = NamedTempFile::new().unwrap();
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--tool=callgrind", "--compress-strings=no"]);
    command.arg(format!("--callgrind-out-file={}", output.path().display()));
    command.arg(program);
    command.args(["--serve", mount.to_possible_value().unwrap().get_name()]);
    command.args(["--traffic", traffic.to_possible_value().unwrap().get_name()]);
    assert!(command.args(["--send", &requests.to_string()]).status().unwrap().success());
    fs::read_to_string(output).unwrap()
}

/// The allocations and instructions in a profile. SHA-256 is left out, because valgrind lacks the
/// processor's instructions for it and would count a far longer routine.
fn totals(profile: &str) -> [u64; 2] {
    let number = |text: &str, at| text.split(' ').nth(at).map_or(0, |it| it.parse().unwrap());
    let (mut allocations, mut instructions) = (0, 0);
    let (mut function, mut callee) = ("", "");
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("fn", name)) => function = name,
            Some(("cfn", name)) => callee = name,
            Some(("calls", calls)) => {
                let allocates =
                    |name| matches!(name, "malloc" | "calloc" | "realloc" | "posix_memalign");
                if allocates(callee) && !allocates(function) {
                    allocations += number(calls, 0);
                }
                // The call's inclusive cost, which is counted where it is spent.
                lines.next();
            }
            None if line
                .starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first))
                && !function.starts_with("sha2::sha256::") =>
            {
                instructions += number(line, 1);
            }
            _ => {}
        }
    }
    [allocations, instructions]
}
