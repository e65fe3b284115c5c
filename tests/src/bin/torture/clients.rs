//! Clients that send duplicates, hang up, and retry until they have an answer.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, sleep_until},
};

use crate::{faults::Kind, server::Run};

/// This many users send each key, with the same body.
const USERS: u32 = 4;
/// The clients share their cores with the servers and the store, and must not starve those.
const MOST_OPEN: usize = 256;
/// A key that gives no answer for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Retry,
    Refuse,
    Tx,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub number: u32,
    pub route: Route,
    pub work: Duration,
    copies: u64,
    seed: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Fresh(Run),
    Replayed(Run),
    OutcomeUnknown,
    Stuck,
    Unexpected(String),
}

pub struct History {
    pub operation: Operation,
    /// One for each copy, then one from after the last fault.
    pub answers: Vec<Answer>,
    pub requests: u32,
    pub hang_ups: u32,
}

pub fn plan(random: &mut StdRng, kind: Kind, count: u32) -> Vec<Operation> {
    let routes = match kind {
        Kind::Redis => &[Route::Retry, Route::Refuse][..],
        Kind::Postgres => &[Route::Retry, Route::Refuse, Route::Tx],
    };
    let operation = |number| {
        let route = routes[(number / USERS) as usize % routes.len()];
        let work = Duration::from_millis(match random.random_range(0..100) {
            // A plain handler may outlast its lease. A transaction may not idle for so long.
            0..2 if route != Route::Tx => 1500,
            0..10 => random.random_range(20..300),
            _ => random.random_range(0..5),
        });
        let copies = if random.random_bool(0.2) { 3 } else { 1 };
        Operation { number, route, work, copies, seed: random.random() }
    };
    (0..count).map(operation).collect()
}

/// Starts the operations evenly over `period`, unless [`MOST_OPEN`] are waiting for an answer.
pub async fn run(ports: &[u16], plan: Vec<Operation>, period: Duration) -> Vec<History> {
    let (client, start, step) = (client(), Instant::now(), period / plan.len().max(1) as u32);
    let (mut running, open) = (Vec::new(), Arc::new(Semaphore::new(MOST_OPEN)));
    for operation in plan {
        sleep_until(start + step * operation.number).await;
        let (client, ports) = (client.clone(), ports.to_vec());
        let place = Arc::clone(&open).acquire_owned().await;
        running.push(tokio::spawn(async move {
            let _place = place;
            let copies = (0..operation.copies).map(|copy| ask(&client, &ports, operation, copy));
            let merge = |mut all: History, one: History| {
                all.absorb(one);
                all
            };
            join_all(copies).await.into_iter().reduce(merge).unwrap()
        }));
    }
    join_all(running).await.into_iter().map(Result::unwrap).collect()
}

pub async fn ask_again(ports: &[u16], histories: &mut [History]) {
    let client = client();
    let again = async |history: &mut History| {
        let operation = history.operation;
        history.absorb(ask(&client, ports, operation, operation.copies).await);
    };
    stream::iter(histories).for_each_concurrent(32, again).await;
}

impl History {
    fn absorb(&mut self, other: Self) {
        self.answers.extend(other.answers);
        self.requests += other.requests;
        self.hang_ups += other.hang_ups;
    }
}

fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

async fn ask(client: &reqwest::Client, ports: &[u16], operation: Operation, copy: u64) -> History {
    let mut random = StdRng::seed_from_u64(operation.seed ^ copy);
    let mut history = History { operation, answers: vec![Answer::Stuck], requests: 0, hang_ups: 0 };
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let hangs_up = copy < operation.copies && random.random_bool(0.1);
        let timeout = if hangs_up { operation.work / 2 } else { Duration::from_secs(1) };
        let sent = send(client, *ports.choose(&mut random).unwrap(), operation);
        let answered = tokio::time::timeout(timeout, sent).await;
        history.requests += 1;
        history.hang_ups += u32::from(answered.is_err());
        if let Ok(Some(answer)) = answered {
            history.answers = vec![answer];
            break;
        }
        // Without a back-off, the clients of one outage would starve the servers of CPU time.
        let longest = 200 << (history.requests / 3).min(3);
        sleep(Duration::from_millis(random.random_range(0..longest))).await;
    }
    history
}

/// `None` if a client should try again.
async fn send(client: &reqwest::Client, port: u16, operation: Operation) -> Option<Answer> {
    let path = format!("{:?}", operation.route).to_lowercase();
    let request = client
        .post(format!("http://127.0.0.1:{port}/{path}"))
        .header("x-user", operation.number % USERS)
        .header("idempotency-key", operation.number / USERS)
        .header("x-operation", operation.number)
        .header("x-work-ms", operation.work.as_millis().to_string());
    let response = request.send().await.ok()?;
    let replayed = response.headers().contains_key("idempotent-replayed");
    Some(match response.status().as_u16() {
        201 if replayed => Answer::Replayed(response.json().await.ok()?),
        201 => Answer::Fresh(response.json().await.ok()?),
        409 | 503 => return None,
        424 if operation.route == Route::Refuse => Answer::OutcomeUnknown,
        status => Answer::Unexpected(format!("{status} {}", response.text().await.ok()?)),
    })
}
