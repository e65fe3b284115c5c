//! Clients that send duplicates, hang up, and retry until they have an answer.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use axum::http::Method;
use futures_util::{StreamExt, future::join_all, stream};
use idem_runtime::{Idempotency, Scope};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::{
    sync::Semaphore,
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    PATIENCE,
    ledger::{RecordKey, Run},
    server::Receipt,
    stores::Kind,
};

/// This many users send each key, with the same body.
const USERS: u32 = 4;
/// The clients share their cores with the servers and the store, and must not starve those.
const MOST_OPEN: usize = 256;
/// No operation starts while one has waited this long. A store that is overloaded then catches up,
/// so a client runs out of patience only if its key is stuck.
const OVERDUE: Duration = Duration::from_secs(10);
/// How many responses a burst has, and how many bytes are in each.
const BURST: (usize, u32) = (16, 500_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Retry,
    Refuse,
    Tx,
    Steps,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub number: u32,
    pub route: Route,
    pub work: Duration,
    /// Its handler fails before the last step and its client gives up, so only recovery can end it.
    pub is_abandoned: bool,
    padding: u32,
    copies: u64,
    seed: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Fresh(Run),
    Replayed(Run),
    OutcomeUnknown,
    /// Recovery found that no step had finished.
    Cancelled,
    GaveUp,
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
    let routes = match kind.is_sql() {
        true => &[Route::Retry, Route::Refuse, Route::Steps, Route::Tx][..],
        false => &[Route::Retry, Route::Refuse, Route::Steps],
    };
    let operation = |number| {
        let route = routes[(number / USERS) as usize % routes.len()];
        let work = Duration::from_millis(match random.random_range(0..100) {
            // A transaction holds the only write lock.
            _ if (kind, route) == (Kind::Sqlite, Route::Tx) => random.random_range(0..2),
            // A plain handler may outlast its lease. A transaction may not idle for so long.
            0..2 if route != Route::Tx => 1500,
            0..10 => random.random_range(20..300),
            _ => random.random_range(0..5),
        });
        let copies = if random.random_bool(0.2) { 3 } else { 1 };
        let is_abandoned = route == Route::Steps && random.random_bool(0.1);
        Operation { number, route, work, is_abandoned, padding: 0, copies, seed: random.random() }
    };
    (0..count).map(operation).collect()
}

/// Gives some of `operations` large responses, which are ready at the same moment.
pub fn enlarge(operations: &mut [Operation]) {
    let (count, padding) = BURST;
    let plain =
        |operation: &&mut Operation| matches!(operation.route, Route::Retry | Route::Refuse);
    for (earlier, operation) in (0..).zip(operations.iter_mut().rev().filter(plain).take(count)) {
        (operation.padding, operation.work) = (padding, Duration::from_millis(5 * earlier));
    }
}

impl Operation {
    fn path(&self) -> String {
        format!("/{:?}", self.route).to_lowercase()
    }

    fn user_and_key(&self) -> (String, String) {
        ((self.number % USERS).to_string(), (self.number / USERS).to_string())
    }

    pub fn record(&self, idempotency: &Idempotency) -> RecordKey {
        let (user, key) = self.user_and_key();
        let scope = Scope::custom(user.as_bytes());
        let request = idem_runtime::Operation::request(scope, Method::POST, &self.path(), key);
        *idempotency.record_id(&request).unwrap().as_bytes()
    }
}

pub struct Clients {
    client: reqwest::Client,
    ports: Arc<[u16]>,
    open: Arc<Semaphore>,
    /// The operations from the oldest that may be open, each with its start.
    running: VecDeque<(Instant, JoinHandle<History>)>,
    ended: Vec<History>,
}

impl Clients {
    pub fn new(ports: &[u16]) -> Self {
        let open = Arc::new(Semaphore::new(MOST_OPEN));
        Self {
            client: client(),
            ports: ports.into(),
            open,
            running: VecDeque::new(),
            ended: Vec::new(),
        }
    }

    /// Waits while [`MOST_OPEN`] operations have no answer, or one is [`OVERDUE`].
    pub async fn start(&mut self, operation: Operation) {
        while let Some((_, oldest)) =
            self.running.pop_front_if(|(at, task)| task.is_finished() || at.elapsed() > OVERDUE)
        {
            self.ended.push(oldest.await.unwrap());
        }
        let (client, ports) = (self.client.clone(), Arc::clone(&self.ports));
        let place = Arc::clone(&self.open).acquire_owned().await;
        let task = tokio::spawn(async move {
            let _place = place;
            let copies = (0..operation.copies).map(|copy| ask(&client, &ports, operation, copy));
            let merge = |mut all: History, one: History| {
                all.absorb(one);
                all
            };
            join_all(copies).await.into_iter().reduce(merge).unwrap()
        });
        self.running.push_back((Instant::now(), task));
    }

    pub async fn finish(mut self) -> Vec<History> {
        for (_, task) in self.running {
            self.ended.push(task.await.unwrap());
        }
        self.ended
    }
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
    let gives_up = operation.is_abandoned && copy < operation.copies;
    while Instant::now() < deadline {
        let hangs_up = copy < operation.copies && random.random_bool(0.1);
        // It grows, so that a starved server gets to answer in the end.
        let patience = Duration::from_secs(1) + Duration::from_millis(200) * history.requests;
        let timeout = if hangs_up { operation.work / 2 } else { patience };
        let sent = send(client, *ports.choose(&mut random).unwrap(), operation, gives_up);
        let answered = tokio::time::timeout(timeout, sent).await;
        history.requests += 1;
        history.hang_ups += u32::from(answered.is_err());
        if let Some(answer) = answered.ok().flatten().or(gives_up.then_some(Answer::GaveUp)) {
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
async fn send(
    client: &reqwest::Client,
    port: u16,
    operation: Operation,
    fails: bool,
) -> Option<Answer> {
    let (user, key) = operation.user_and_key();
    let request = client
        .post(format!("http://127.0.0.1:{port}{}", operation.path()))
        .header("x-user", user)
        .header("idempotency-key", key)
        .header("x-operation", operation.number)
        .header("x-padding", operation.padding)
        .header("x-fails", u32::from(fails))
        .header("x-work-ms", operation.work.as_millis().to_string());
    let response = request.send().await.ok()?;
    let replayed = response.headers().contains_key("idempotent-replayed");
    let (status, body) = (response.status().as_u16(), response.bytes().await.ok()?);
    let receipt = serde_json::from_slice::<Receipt>(&body).ok();
    let run = receipt.filter(|it| it.padding.len() == operation.padding as usize).map(|it| it.run);
    Some(match (status, run) {
        (201, Some(run)) if replayed => Answer::Replayed(run),
        (201, Some(run)) => Answer::Fresh(run),
        (409 | 503, _) => return None,
        (410, _) if operation.route == Route::Steps && body.is_empty() => Answer::Cancelled,
        (424, _) if operation.route == Route::Refuse => Answer::OutcomeUnknown,
        _ => Answer::Unexpected(format!("{status} {:.300}", String::from_utf8_lossy(&body))),
    })
}
