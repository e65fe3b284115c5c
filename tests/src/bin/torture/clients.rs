//! Clients that send duplicates, hang up, and retry until they have an answer.

use std::{sync::Arc, time::Duration};

use axum::http::{Method, StatusCode};
use futures_util::{StreamExt, future::join_all, stream};
use idem_runtime::{Idempotency, Scope};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::Semaphore,
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    LEASE, PATIENCE,
    ledger::{RecordKey, Run},
    operator::CLOSED,
    server::{Listed, Receipt},
    steps::{ABORTED, CANCELLED, DECLINED, Fate, Habit, NEVER_BEGAN, PROMISED, SOLD_OUT, Script},
    stores::Kind,
};

/// This many users send each key, with the same body.
pub const USERS: u32 = 4;
/// Each open operation may hold three sockets, of the 1,024 that a process often gets.
const MOST_OPEN: usize = 256;
/// Operators attend to every payment from this number on, so that few stay parked in a long run.
const ALL_ATTENDED: u32 = 3000;
/// How many responses a burst has, and how many bytes are in each.
const BURST: (usize, u32) = (16, 500_000);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Route {
    Retry,
    Refuse,
    Tx,
    /// A saga with the default deadline.
    Steps,
    /// The same, with a short deadline.
    Brief,
    /// A payment in the simple form, with a short deadline.
    Bare,
}

impl Route {
    pub fn path(self) -> String {
        format!("/{self:?}").to_lowercase()
    }

    pub fn is_payment(self) -> bool {
        matches!(self, Self::Steps | Self::Brief | Self::Bare)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub number: u32,
    pub route: Route,
    pub work: Duration,
    /// Only a payment has a use for it.
    pub script: Script,
    /// Its handler fails before the sale and its client gives up, so only the servers can end it.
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
    /// A payment was refused, promised or closed, or never began.
    Other {
        status: StatusCode,
        is_replay: bool,
    },
    Undone,
    Parked,
    GaveUp,
    Stuck,
    Unexpected(String),
}

impl Answer {
    /// The status of a payment's answer, if it got one.
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Fresh(_) | Self::Replayed(_) => Some(StatusCode::CREATED),
            Self::Other { status, .. } => Some(*status),
            Self::Undone => Some(CANCELLED),
            Self::Parked => Some(StatusCode::FAILED_DEPENDENCY),
            _ => None,
        }
    }

    pub fn is_fresh(&self) -> bool {
        matches!(self, Self::Fresh(_) | Self::Other { is_replay: false, .. })
    }
}

pub struct History {
    pub operation: Operation,
    /// One for each copy, then one from after the last fault.
    pub answers: Vec<Answer>,
    pub requests: u32,
    pub hang_ups: u32,
    /// The longest time that one of its clients went on asking.
    pub longest_wait: Duration,
}

pub fn plan(random: &mut StdRng, kind: Kind, count: u32) -> Vec<Operation> {
    let routes = match kind.is_sql() {
        true => &[Route::Retry, Route::Refuse, Route::Steps, Route::Tx][..],
        false => &[Route::Retry, Route::Refuse, Route::Steps],
    };
    let operation = |number| {
        let key = (number / USERS) as usize;
        let route = match routes[key % routes.len()] {
            Route::Steps => [Route::Steps, Route::Brief, Route::Bare][key / routes.len() % 3],
            route => route,
        };
        let work = Duration::from_millis(match random.random_range(0..100) {
            // A transaction holds the only write lock.
            _ if (kind, route) == (Kind::Sqlite, Route::Tx) => random.random_range(0..2),
            // A plain handler may outlast its lease. A transaction may not idle for so long.
            0..2 if route != Route::Tx => 1500,
            0..10 => random.random_range(20..300),
            _ => random.random_range(0..5),
        });
        let copies = if random.random_bool(0.2) { 3 } else { 1 };
        let is_abandoned = route.is_payment() && random.random_bool(0.1);
        let is_attended = number >= ALL_ATTENDED || random.random_bool(0.6);
        let script = Script { route, fate: fate(random, route), habit: habit(random), is_attended };
        let seed = random.random();
        Operation { number, route, work, script, is_abandoned, padding: 0, copies, seed }
    };
    (0..count).map(operation).collect()
}

fn fate(random: &mut StdRng, route: Route) -> Fate {
    match random.random_range(0..10) {
        // Only a deadline ends these.
        0 if route != Route::Steps => Fate::ChargeHangs,
        1 if route == Route::Brief => Fate::ReceiptHangs,
        2 => Fate::Declined,
        // Without an undo, nothing would give the charge back.
        3..6 if route != Route::Bare => Fate::Scarce,
        6..8 if route != Route::Bare => Fate::Continued,
        _ => Fate::Sold,
    }
}

fn habit(random: &mut StdRng) -> Option<Habit> {
    use Habit::*;
    let habit = [PassesOn, Pauses, Parks, Panics, Hangs, Swallows, Refuses].choose(random).copied();
    habit.filter(|_| random.random_bool(0.4))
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
    fn user_and_key(&self) -> (String, String) {
        ((self.number % USERS).to_string(), (self.number / USERS).to_string())
    }

    pub fn record(&self, idempotency: &Idempotency) -> RecordKey {
        let (user, key) = self.user_and_key();
        let scope = Scope::custom(user.as_bytes());
        let request =
            idem_runtime::Operation::request(scope, Method::POST, &self.route.path(), key);
        *idempotency.record_id(&request).unwrap().as_bytes()
    }
}

pub struct Clients {
    client: reqwest::Client,
    ports: Arc<[u16]>,
    open: Arc<Semaphore>,
    running: Vec<JoinHandle<History>>,
}

impl Clients {
    pub fn new(ports: &[u16]) -> Self {
        let open = Arc::new(Semaphore::new(MOST_OPEN));
        Self { client: client(), ports: ports.into(), open, running: Vec::new() }
    }

    /// Waits while [`MOST_OPEN`] operations have no answer.
    pub async fn start(&mut self, operation: Operation) {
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
        self.running.push(task);
    }

    pub async fn finish(self) -> Vec<History> {
        stream::iter(self.running).then(async |running| running.await.unwrap()).collect().await
    }
}

/// Waits until no request is open, and the store lists only parked payments that nobody attends to.
/// The error is what it listed last, if that time never came.
pub async fn until_settled(ports: &[u16]) -> Result<Vec<Listed>, Vec<Listed>> {
    async fn get<T: DeserializeOwned>(
        client: &reqwest::Client,
        port: u16,
        path: &str,
    ) -> Option<T> {
        let request = client.get(format!("http://127.0.0.1:{port}{path}")).timeout(PATIENCE);
        request.send().await.ok()?.json().await.ok()
    }

    let (client, deadline, mut listed) = (client(), Instant::now() + PATIENCE, Vec::new());
    while Instant::now() < deadline {
        let open = join_all(ports.iter().map(|port| get(&client, *port, "/open"))).await;
        if let Some(now) = get::<Vec<Listed>>(&client, ports[0], "/unfinished").await {
            let is_settled = now.iter().all(|it| it.is_parked && !it.is_attended);
            // A payment that moves between two lists as they are read is missed once.
            if is_settled && now == listed && open.iter().all(|open| *open == Some(0)) {
                return Ok(now);
            }
            listed = now;
        }
        sleep(LEASE / 4).await;
    }
    Err(listed)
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
        self.longest_wait = self.longest_wait.max(other.longest_wait);
    }
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

async fn ask(client: &reqwest::Client, ports: &[u16], operation: Operation, copy: u64) -> History {
    let mut random = StdRng::seed_from_u64(operation.seed ^ copy);
    let (answers, longest_wait) = (vec![Answer::Stuck], Duration::ZERO);
    let mut history = History { operation, answers, requests: 0, hang_ups: 0, longest_wait };
    let started = Instant::now();
    let gives_up = operation.is_abandoned && copy < operation.copies;
    while started.elapsed() < PATIENCE {
        let hangs_up = copy < operation.copies && random.random_bool(0.1);
        // It grows, so that a starved server gets to answer in the end.
        let patience = Duration::from_secs(1) + Duration::from_millis(200) * history.requests;
        let timeout = if hangs_up { operation.work / 2 } else { patience };
        let sent = send(client, *ports.choose(&mut random).unwrap(), operation, copy);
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
    History { longest_wait: started.elapsed(), ..history }
}

/// `None` if a client should try again.
async fn send(
    client: &reqwest::Client,
    port: u16,
    operation: Operation,
    copy: u64,
) -> Option<Answer> {
    let (user, key) = operation.user_and_key();
    let request = client
        .post(format!("http://127.0.0.1:{port}{}", operation.route.path()))
        .header("x-user", user)
        .header("idempotency-key", key)
        .header("x-operation", operation.number)
        .header("x-padding", operation.padding)
        .header("x-script", serde_json::to_string(&operation.script).unwrap())
        .header("x-fails", u32::from(operation.is_abandoned))
        .header("x-only-asks", u32::from(copy == operation.copies))
        .header("x-work-ms", operation.work.as_millis().to_string());
    let response = request.send().await.ok()?;
    let replayed = response.headers().contains_key("idempotent-replayed");
    let (status, body) = (response.status(), response.bytes().await.ok()?);
    let receipt = serde_json::from_slice::<Receipt>(&body).ok();
    let run = receipt.filter(|it| it.padding.len() == operation.padding as usize).map(|it| it.run);
    let is_other = [DECLINED, SOLD_OUT, ABORTED, PROMISED, CLOSED, NEVER_BEGAN].contains(&status);
    let is_undone = String::from_utf8_lossy(&body).contains("idempotency_undone");
    Some(match (status.as_u16(), run) {
        (201, Some(run)) if replayed => Answer::Replayed(run),
        (201, Some(run)) => Answer::Fresh(run),
        (409 | 503, _) => return None,
        _ if operation.route.is_payment() && is_other && body.is_empty() => {
            Answer::Other { status, is_replay: replayed }
        }
        (410, _) if operation.route.is_payment() && is_undone => Answer::Undone,
        (424, _) if operation.route.is_payment() => Answer::Parked,
        (424, _) if operation.route == Route::Refuse => Answer::OutcomeUnknown,
        _ => Answer::Unexpected(format!("{status} {:.300}", String::from_utf8_lossy(&body))),
    })
}
