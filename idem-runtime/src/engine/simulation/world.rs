//! Plays out a plan: its processes, their clients and the passing of time.
//!
//! All processes share one runtime. One that is frozen or dead gets no reply from the store, and its
//! handlers and requests are not polled. So it can do nothing that another could notice.

use std::{
    future::pending,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::poll_immediate};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Time,
    database::{Database, Sabotage},
    handler::{Answer, Handled, Job},
    history::{History, Reply, Request},
    link::{Fate, Link},
    payment,
    plan::{
        Client, DETACHED_TIMEOUT, Dice, Handler, LARGE, LEASE, MAX_RESPONSE_BYTES, NEVER, Plan,
        QUIET_FROM, STEPPED_KEY, STORE_TIMEOUT, TTL,
    },
};
use crate::{
    background::Load,
    engine::{self, Engine, Outcome, Task, jobs::Jobs},
    identity::{Fingerprint, RecordId},
    record,
    telemetry::Observer,
};

/// Calls meet faults of their own until this time.
const NOISY_UNTIL: Time = 12_000;

pub(super) struct World {
    pub(super) plan: Plan,
    epoch: Instant,
    state: Mutex<State>,
    /// Transactions whose connections have closed. One may close while `state` is locked.
    closed: Mutex<Vec<usize>>,
}

pub(super) struct State {
    pub(super) now: Time,
    pub(super) dice: Dice,
    pub(super) database: Database,
    pub(super) history: History,
    engines: Vec<Arc<Engine>>,
    /// The large answers that engines have sent, each with the request that it belongs to.
    answers: Vec<(Weak<[u8]>, usize)>,
}

fn id_of(key: usize) -> RecordId {
    RecordId::from_bytes([key as u8; 16])
}

/// `None` for an id that the engine made up.
pub(super) fn key_of(id: RecordId) -> Option<usize> {
    Some(id.as_bytes()[0].into()).filter(|key| id == id_of(*key))
}

pub(super) async fn play(plan: Plan, sabotage: Option<Sabotage>) -> History {
    let state = State {
        now: 0,
        dice: Dice::new(plan.dice_seed),
        database: Database::new(sabotage),
        history: History::default(),
        engines: Vec::new(),
        answers: Vec::new(),
    };
    let (epoch, closed) = (Instant::now(), Mutex::default());
    let world = Arc::new(World { plan, epoch, state: Mutex::new(state), closed });
    let engines: Vec<_> = (0..world.plan.processes.len()).map(|it| world.engine(it)).collect();
    if let Handler::Steps { .. } = world.plan.keys[STEPPED_KEY].handler {
        world.with(|state| state.database.short_lived = Some(id_of(STEPPED_KEY)));
        tokio::spawn(payment::watch(Arc::clone(&world), engines.clone()));
    }
    world.with(|state| state.engines = engines);
    for client in &world.plan.clients {
        tokio::spawn(Arc::clone(&world).act_as(*client));
    }
    world.inspect().await;
    // The engines hold the world, so it must let go of them. Tasks that are left still use it.
    let (engines, history) =
        world.with(|state| (std::mem::take(&mut state.engines), state.history.clone()));
    drop(engines);
    history
}

impl World {
    fn engine(self: &Arc<Self>, process: usize) -> Arc<Engine> {
        let mut engine = Engine::new(Link { world: Arc::clone(self), process });
        engine.max_response_bytes = MAX_RESPONSE_BYTES;
        engine.store_timeout = Duration::from_millis(STORE_TIMEOUT);
        engine.detached_timeout = Duration::from_millis(DETACHED_TIMEOUT);
        engine.jobs = Jobs::new(self.plan.caps);
        #[cfg(feature = "encryption")]
        if self.plan.encrypts {
            engine.keyring = Some(record::seal::Keyring::new([7; 32]));
        }
        Arc::new(engine)
    }

    fn now(&self) -> Time {
        self.epoch.elapsed().as_millis() as Time
    }

    pub(super) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.try_lock().expect("the state is not locked twice");
        state.now = self.now();
        while let Some(transaction) = self.closed.lock().pop() {
            state.database.roll_back(transaction);
        }
        change(&mut state)
    }

    pub(super) async fn sleep(&self, time: Time) {
        if time > 0 {
            sleep(Duration::from_millis(time)).await;
        }
    }

    async fn sleep_until(&self, time: Time) {
        match time {
            NEVER => pending().await,
            _ => self.sleep(time.saturating_sub(self.now())).await,
        }
    }

    /// Returns once the process is not frozen, and never if it is dead.
    pub(super) async fn awake(&self, process: usize) {
        let process = &self.plan.processes[process];
        let mut now = self.now();
        if process.freeze.contains(&now) {
            self.sleep_until(process.freeze.end).await;
            now = self.now();
        }
        if now >= process.life.end {
            pending().await
        }
    }

    /// Polls `future` while the process is awake, and drops it when the process dies.
    async fn on<F: Future>(&self, process: usize, future: F) -> Option<F::Output> {
        let super::plan::Process { life, freeze, .. } = &self.plan.processes[process];
        let mut future = pin!(future);
        for awake in [0..freeze.start.min(life.end), freeze.end.min(life.end)..life.end] {
            self.sleep_until(awake.start).await;
            if self.now() < awake.end {
                tokio::select! {
                    biased;
                    () = self.sleep_until(awake.end) => {}
                    output = &mut future => return Some(output),
                }
            }
        }
        None
    }

    pub(super) fn close(&self, process: usize, transaction: usize) {
        let process = &self.plan.processes[process];
        if process.closes_connections || process.life.contains(&self.now()) {
            self.closed.lock().push(transaction);
        }
    }

    /// What becomes of a call that the process sends now. Caps are checked at every call, too.
    pub(super) fn fate(&self, state: &mut State, process: usize) -> Option<Fate> {
        self.check_caps(state, process);
        let outage = self.plan.outages.iter().find(|outage| {
            outage.during.contains(&state.now) && outage.process.is_none_or(|it| it == process)
        });
        let is_noisy = state.now < NOISY_UNTIL && state.dice.percent(self.plan.noise);
        outage.map(|it| it.fate).or_else(|| is_noisy.then(|| Fate::random(&mut state.dice)))
    }

    /// Keeps an eye on how long the engine holds a large answer in memory.
    pub(super) fn watch_answer(&self, process: usize, id: RecordId, record: &Arc<[u8]>) {
        let watched = Arc::downgrade(record);
        self.with(|state| {
            if record.len() >= LARGE
                && !state.answers.iter().any(|(known, _)| known.ptr_eq(&watched))
                && let Ok(opened) = state.engines[process].open(id, Bytes::copy_from_slice(record))
                && let record::State::Answered(answer) = opened.state
            {
                let (run, _): Answer = serde_json::from_slice(&answer.body).unwrap();
                state.answers.push((watched, state.history.runs[run].request));
            }
        });
    }

    fn check_caps(&self, state: &mut State, process: usize) {
        let is_in_background = |request: &Request| {
            request.process == process && matches!(request.reply, Some(Reply::Ran(_)))
        };
        let held =
            state.answers.iter().filter(|(_, of)| is_in_background(&state.history.requests[*of]));
        let bytes: usize = held.filter_map(|(record, _)| Some(record.upgrade()?.len())).sum();
        let withdrawals = state.engines[process].jobs.withdrawals.used().jobs;
        if bytes > self.plan.caps.pending_writes.bytes || withdrawals > self.plan.caps.withdrawals {
            let excess = format!("process {process} has {bytes} bytes, {withdrawals} withdrawals");
            state.history.excesses.push(excess);
        }
    }

    /// Sends a request, and again while it has no final answer, for a few tries.
    async fn act_as(self: Arc<Self>, client: Client) {
        self.sleep(client.starts).await;
        for _ in 0..client.tries {
            let (process, patience, pause) = self.with(|State { now, dice, .. }| {
                let processes = &self.plan.processes;
                let alive =
                    (0..self.plan.inspector()).filter(|it| processes[*it].life.contains(now));
                let process = dice.pick(&alive.collect::<Vec<_>>());
                let patience = dice.percent(25).then(|| dice.pick(&[1, 3, 200, 1_000]));
                (process, patience, dice.pick(&[0, 100, 1_000, LEASE + 200]))
            });
            match self.send(client, process, patience).await {
                Some(Reply::Ran(_) | Reply::Replayed(_)) => return,
                Some(Reply::Refused(refusal)) if !refusal.is_temporary() => return,
                _ => self.sleep(pause).await,
            }
        }
    }

    async fn send(
        self: &Arc<Self>,
        Client { key, content, .. }: Client,
        process: usize,
        patience: Option<Time>,
    ) -> Option<Reply> {
        let serve = async {
            let (engine, request) = self.with(|state| {
                let engine = Arc::clone(&state.engines[process]);
                let met_cap = self.is_at_cap(state, process);
                let (sent, ended, reply) = (state.now, NEVER, None);
                let requests = &mut state.history.requests;
                requests.push(Request { key, content, process, sent, ended, reply, met_cap });
                (engine, requests.len() - 1)
            });
            let (fingerprint, policy) =
                (Fingerprint([content; 16]), self.plan.policy(key, process));
            let task = Task::new(&engine.secrets, id_of(key), fingerprint, policy);
            let (job, observer) = (Job::new(self, request, process, key), Observer::new(|| ""));
            let outcome = AssertUnwindSafe(engine::execute(&engine, &task, job, &observer));
            let hang_up = self.sleep_until(patience.map_or(NEVER, |time| self.now() + time));
            let reply = tokio::select! {
                biased;
                outcome = outcome.catch_unwind() => outcome.map_or(Reply::Panicked, reply_to),
                () = hang_up => Reply::HungUp,
            };
            self.with(|state| {
                let request = &mut state.history.requests[request];
                (request.ended, request.reply) = (state.now, Some(reply.clone()));
            });
            reply
        };
        self.on(process, Box::pin(serve)).await
    }

    /// Handlers without a client are counted here, and not taken from the engine's own account.
    fn is_at_cap(&self, State { history, engines, .. }: &State, process: usize) -> bool {
        let running = history.runs.iter().filter(|run| run.ended == NEVER);
        let detached = running
            .map(|run| &history.requests[run.request])
            .filter(|request| request.process == process && request.reply == Some(Reply::HungUp));
        detached.count() >= self.plan.caps.detached_handlers
            || engines[process].jobs.pending_writes.used().jobs
                >= self.plan.caps.pending_writes.jobs
    }

    /// Once all is quiet, asks for each key, and again just before its `ttl` ends.
    async fn inspect(self: &Arc<Self>) {
        for time in [QUIET_FROM, TTL - 1_000] {
            self.sleep_until(time).await;
            for key in 0..self.plan.keys.len() {
                self.send(
                    Client { key, content: 1, starts: time, tries: 1 },
                    self.plan.inspector(),
                    None,
                )
                .await;
            }
        }
        // An unfinished key that has a recovery function is kept for a day.
        let recovers =
            matches!(self.plan.keys[STEPPED_KEY].handler, Handler::Steps { recovers: true, .. });
        self.sleep_until(QUIET_FROM + 3 * TTL + if recovers { 86_400_000 } else { 0 }).await;
        let mut excesses = Vec::new();
        for (process, engine) in self.with(|state| state.engines.clone()).iter().enumerate() {
            let Jobs {
                detached_handlers, pending_writes, withdrawals, unlistings, recoveries, ..
            } = &engine.jobs;
            let left = [detached_handlers, pending_writes, withdrawals, unlistings, recoveries];
            let left = left.map(|jobs| jobs.used());
            if left != [Load::default(); 5] || poll_immediate(engine.drain()).await.is_none() {
                excesses.push(format!("process {process} still has work: {left:?}"));
            }
        }
        self.with(|state| {
            let records = state.database.live_records(state.now);
            excesses.extend((records > 0).then(|| format!("{records} records outlive their ttl")));
            let is_listed = recovers && !state.database.listed().is_empty();
            excesses.extend(is_listed.then(|| "an entry is left in the index".to_owned()));
            state.history.excesses.extend(excesses);
        });
    }
}

fn reply_to(outcome: Outcome<Handled>) -> Reply {
    match outcome {
        Outcome::Ran(Handled { result, .. }) | Outcome::Unprotected(Handled { result, .. }) => {
            result.map_or(Reply::Failed, |(run, _)| Reply::Ran(run))
        }
        Outcome::Replayed(answer) => {
            Reply::Replayed(serde_json::from_slice::<Answer>(&answer.body).unwrap().0)
        }
        Outcome::Refused(refusal) => Reply::Refused(refusal),
    }
}
