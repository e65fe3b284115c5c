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
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Time, customer,
    database::Database,
    handler::{Answer, CLOSED, Handled, Job},
    history::{End, History, Reply, Request},
    link::{Fate, Link},
    operator,
    plan::{
        Client, DETACHED_TIMEOUT, Dice, LARGE, LEASE, MAX_RESPONSE_BYTES, NEVER, Plan, QUIET_FROM,
        STORE_TIMEOUT,
    },
    sabotage::Sabotage,
    sagas::Shop,
};
use crate::{
    engine::{self, Engine, Outcome, Task, jobs::Jobs, policy::Policy},
    identity::{Caller, Fingerprint, Identity, KeySecret, RecordId},
    record::{self, Record, envelope::Codec},
    store::Admission,
    telemetry::Observer,
};

/// How long a new request waits in a queue.
const PATIENCE: Duration = Duration::from_millis(1_500);
/// Calls meet faults of their own until this time.
const NOISY_UNTIL: Time = 12_000;

pub(super) struct World {
    pub(super) plan: Plan,
    pub(super) codec: Codec,
    /// Each process keeps these when its engine is stopped and started.
    pub(super) jobs: Vec<Jobs>,
    pub(super) admissions: Vec<Option<Admission>>,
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
    engines: Vec<Option<Arc<Engine>>>,
    /// The large answers that engines have sent, each with the request that it belongs to.
    answers: Vec<(Weak<[u8]>, usize)>,
}

fn id_of(key: usize) -> RecordId {
    RecordId::from_bytes([key as u8; 16])
}

pub(super) fn identity_of(key: usize) -> Identity {
    Identity { id: id_of(key), caller: Caller([1 + key as u8; 8]), secret: KeySecret([0; 16]) }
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
        engines: vec![None; plan.processes.len()],
        answers: Vec::new(),
    };
    let codec = Codec {
        #[cfg(feature = "encryption")]
        keyring: plan.encrypts.then(|| record::seal::Keyring::new([7; 32])),
    };
    let admission = |_| plan.places.map(|places| Admission::new(places, places, PATIENCE));
    let world = Arc::new(World {
        codec,
        jobs: plan.processes.iter().map(|_| Jobs::new(plan.caps)).collect(),
        admissions: plan.processes.iter().map(admission).collect(),
        plan,
        epoch: Instant::now(),
        state: Mutex::new(state),
        closed: Mutex::default(),
    });
    if let Some(route) = world.plan.route() {
        world.with(|state| {
            state.database.short_lived = world.plan.stepped_keys().map(id_of).collect()
        });
        tokio::spawn(Arc::clone(&world).watch_while_there_is_work());
        for key in world.plan.stepped_keys().filter(|_| route.has_operator) {
            tokio::spawn(operator::work_a_shift(Arc::clone(&world), key));
        }
        if route.is_cancelled {
            tokio::spawn(customer::change_their_mind(Arc::clone(&world)));
        }
        // A webhook may come before its payment has begun, or for one that never waits.
        if route.has_subject {
            let after = world.with(|state| state.dice.below(LEASE * 2));
            tokio::spawn(Arc::clone(&world).send_webhook(after));
        }
    }
    for client in &world.plan.clients {
        tokio::spawn(Arc::clone(&world).act_as(*client));
    }
    world.inspect().await;
    world.with(|state| state.history.clone())
}

impl World {
    /// The process's engine, which is started if need be.
    pub(super) fn engine(self: &Arc<Self>, process: usize) -> Arc<Engine> {
        let sabotage = self.with(|state| state.database.sabotage);
        let start = || {
            let mut engine = Engine::new(Link { world: Arc::clone(self), process });
            engine.max_response_bytes = MAX_RESPONSE_BYTES;
            engine.store_timeout = Duration::from_millis(STORE_TIMEOUT);
            engine.detached_timeout = Duration::from_millis(DETACHED_TIMEOUT);
            (engine.jobs, engine.codec) = (self.jobs[process].clone(), self.codec.clone());
            if let Some(route) = self.plan.route() {
                engine.setup =
                    Shop { world: Arc::clone(self), process, route }.into_functions(sabotage);
            }
            Arc::new(engine)
        };
        self.with(|state| Arc::clone(state.engines[process].get_or_insert_with(start)))
    }

    /// Work that is under way goes on. The watchers end, and the engines let go of the world.
    pub(super) fn stop_engines(&self) {
        drop(self.with(|state| state.engines.iter_mut().map(Option::take).collect::<Vec<_>>()));
    }

    /// Watching empty queues would take up most of the simulation's time.
    async fn watch_while_there_is_work(self: Arc<Self>) {
        while self.now() < QUIET_FROM {
            match self.has_work_before(QUIET_FROM) {
                true => (0..2).for_each(|process| self.engine(process).watch()),
                false => self.stop_engines(),
            }
            self.sleep(LEASE).await;
        }
    }

    pub(super) fn any_live_process(&self) -> usize {
        self.with(|State { now, dice, .. }| {
            let alive =
                (0..self.plan.inspector()).filter(|it| self.plan.processes[*it].life.contains(now));
            dice.pick(&alive.collect::<Vec<_>>())
        })
    }

    pub(super) fn meets(&self, sabotage: Sabotage) -> bool {
        self.with(|state| state.database.has(sabotage))
    }

    pub(super) fn now(&self) -> Time {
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

    pub(super) async fn sleep_until(&self, time: Time) {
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
    pub(super) async fn on<F: Future>(&self, process: usize, future: F) -> Option<F::Output> {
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
    pub(super) fn watch_answer(&self, id: RecordId, record: &Arc<[u8]>) {
        let watched = Arc::downgrade(record);
        self.with(|state| {
            if record.len() >= LARGE
                && !state.answers.iter().any(|(known, _)| known.ptr_eq(&watched))
                && record::is_finished(record)
                && let Some(identity) = key_of(id).map(identity_of)
                && let Ok(opened) =
                    Record::open(&self.codec, identity, Bytes::copy_from_slice(record))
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
        let withdrawals = self.jobs[process].withdrawals.used().jobs;
        if bytes > self.plan.caps.pending_writes.bytes || withdrawals > self.plan.caps.withdrawals {
            let excess = format!("process {process} has {bytes} bytes, {withdrawals} withdrawals");
            state.history.excesses.push(excess);
        }
    }

    /// Sends a request, and again while it has no final answer, for a few tries.
    async fn act_as(self: Arc<Self>, client: Client) {
        self.sleep(client.starts).await;
        let mut pinned = client.process;
        for _ in 0..client.tries {
            let process = pinned.take().unwrap_or_else(|| self.any_live_process());
            let (patience, pause) = self.with(|State { dice, .. }| {
                let patience = dice.percent(25).then(|| dice.pick(&[1, 3, 200, 1_000]));
                (patience, dice.pick(&[0, 100, 1_000, LEASE + 200]))
            });
            match self.send(client, process, patience).await {
                // A client may also send a request again that was refused for good, or got a promise.
                Some(Reply::Ran(run)) if self.is_unsatisfying(run) => self.sleep(pause).await,
                Some(Reply::Ran(_) | Reply::Replayed(_) | Reply::Closed) => return,
                Some(Reply::Refused(refusal)) if !refusal.is_temporary() => return,
                _ => self.sleep(pause).await,
            }
        }
    }

    fn is_unsatisfying(&self, run: usize) -> bool {
        self.with(|state| {
            matches!(
                state.history.runs[run].end,
                End::Declined(_) | End::Refused(_) | End::Swallowed | End::Waiting
            )
        })
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        Client { key, content, .. }: Client,
        process: usize,
        patience: Option<Time>,
    ) -> Option<Reply> {
        let serve = async {
            let engine = self.engine(process);
            let request = self.with(|state| {
                let met_cap = self.is_at_cap(state, process, key);
                let (sent, ended, reply) = (state.now, NEVER, None);
                let requests = &mut state.history.requests;
                requests.push(Request { key, content, process, sent, ended, reply, met_cap });
                requests.len() - 1
            });
            let mut policy = self.plan.policy(key, process);
            match self.with(|state| state.database.sabotage) {
                Some(Sabotage::IgnoresDeadlines) => policy.deadline = Policy::DEFAULT.deadline,
                Some(Sabotage::HalvesDeadlines) => policy.deadline /= 2,
                _ => {}
            }
            let fingerprint = Fingerprint([content; 16]);
            let task = Task::new(&engine.secrets, identity_of(key), fingerprint, policy);
            let (job, observer) = (Job::new(self, request, process, key), Observer::new(|| ""));
            let outcome = AssertUnwindSafe(engine::execute(&engine, &task, job, &observer));
            let hang_up = self.sleep_until(patience.map_or(NEVER, |time| self.now() + time));
            let reply = tokio::select! {
                biased;
                outcome = outcome.catch_unwind() => match outcome {
                    Ok(outcome) => reply_to(self.as_rendered(request, outcome)),
                    Err(_) => Reply::Panicked,
                },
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

    /// The engine marks a response to a saga's stored answer as a replay only if it is final.
    fn as_rendered(&self, request: usize, outcome: Outcome<Handled>) -> Outcome<Handled> {
        let is_anothers = |run: usize| {
            self.with(|State { history, .. }| {
                history.runs[run].saga_value.is_some() && history.runs[run].request != request
            })
        };
        match outcome {
            Outcome::Ran(handled) if is_anothers(handled.run) => Outcome::Rendered(handled),
            outcome => outcome,
        }
    }

    /// Whether the key's caller holds all of a cap. Handlers without a client are counted here, and
    /// not taken from the engine's own account.
    fn is_at_cap(&self, State { history, .. }: &State, process: usize, key: usize) -> bool {
        let running = history.runs.iter().filter(|run| run.ended == NEVER);
        let detached = running.map(|run| &history.requests[run.request]).filter(|request| {
            (request.process, request.key) == (process, key) && request.reply == Some(Reply::HungUp)
        });
        let (caps, caller) = (self.plan.caps, identity_of(key).caller);
        detached.count() >= caps.detached_handlers
            || self.jobs[process].pending_writes.is_spent_for(caller.0, caps.pending_writes.jobs)
    }
}

fn reply_to(outcome: Outcome<Handled>) -> Reply {
    let run = |answer: &record::Answer| serde_json::from_slice::<Answer>(&answer.body).unwrap().0;
    match outcome {
        Outcome::Ran(handled) | Outcome::Unprotected(handled) => match handled.end {
            End::Failed { .. } => Reply::Failed,
            _ => Reply::Ran(handled.run),
        },
        Outcome::Rendered(Handled { end: End::Failed { .. }, .. }) => Reply::NotRendered,
        Outcome::Rendered(handled) => Reply::Replayed(handled.run),
        Outcome::Replayed(answer) if run(&answer) == CLOSED => Reply::Closed,
        Outcome::Replayed(answer) => Reply::Replayed(run(&answer)),
        Outcome::Refused(refusal) => Reply::Refused(refusal),
    }
}
