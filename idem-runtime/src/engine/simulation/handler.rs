//! The work that the engines protect. It takes its time, and answers, fails or panics.

use std::{panic::resume_unwind, sync::Arc};

use http::StatusCode;

use super::{
    Time,
    history::{Effect, End, Run},
    link::Effects,
    payment::Payment,
    plan::{
        CALM_FROM, DETACHED_TIMEOUT, Form, Handler, LARGE, LEASE, MAX_RESPONSE_BYTES, NEVER, PATH,
    },
    sabotage::Sabotage,
    sagas::Shop,
    world::{State, World},
};
use crate::{
    engine::{
        Output, Work,
        attempt::{Attempt, Start},
        decide::Ending,
        policy::KeepRule,
        steps::{conclusion::ResponseInfo, handle::Steps, slot::StepsSlot},
        transaction::slot::{TransactionSlot, TxOf},
    },
    record::{Writer, status::Phase},
};

/// The number of the run that gave it, and padding.
pub(super) type Answer = (usize, String);

/// In place of a run's number, in the response that an operator gave.
pub(super) const CLOSED: usize = usize::MAX;

pub(super) struct Handled {
    pub(super) run: usize,
    pub(super) end: End,
}

impl Handled {
    fn body(&self) -> Vec<u8> {
        let padding = if let End::Answered(padding) = self.end { padding } else { 0 };
        serde_json::to_vec(&(self.run, "x".repeat(padding))).unwrap()
    }

    fn status(&self) -> StatusCode {
        match self.end {
            End::Answered(_) | End::Swallowed => StatusCode::OK,
            End::Waiting => StatusCode::ACCEPTED,
            End::Declined(status) | End::Refused(status) => StatusCode::from_u16(status).unwrap(),
            _ => StatusCode::BAD_GATEWAY,
        }
    }
}

impl Output for Handled {
    fn ending(&mut self, keep: KeepRule) -> Ending {
        Ending::of(self.status(), keep, None)
    }

    fn may_have_effects(&self) -> bool {
        self.end != End::Failed { cleanly: true }
    }

    fn info(&mut self) -> ResponseInfo {
        ResponseInfo::of(self.status())
    }

    async fn capture(&mut self, writer: Writer<'_>) -> Arc<[u8]> {
        writer.finished(self.status(), std::iter::empty(), Some(&self.body()))
    }
}

/// A run that is under way. It notes its end, also if it is dropped.
pub(super) struct Running {
    pub(super) world: Arc<World>,
    pub(super) process: usize,
    pub(super) key: usize,
    pub(super) number: usize,
}

impl Running {
    pub(super) fn start(world: Arc<World>, request: usize, start: Start) -> Self {
        let attempt = Attempt::pending();
        attempt.begin(start);
        let (process, key, number) = world.with(|State { history, now, .. }| {
            history.runs.push(Run {
                request,
                started: *now,
                ended: NEVER,
                end: End::Unfinished,
                method: Phase::Forward,
                saga_value: None,
                is_retry: attempt.is_retry(),
                downstream_key: attempt.downstream_key("charge"),
            });
            (
                history.requests[request].process,
                history.requests[request].key,
                history.runs.len() - 1,
            )
        });
        Self { world, process, key, number }
    }

    /// Takes one of these times, until things calm down.
    pub(super) async fn work(&self, times: &[Time]) {
        let time = self.world.with(|it| if it.now < CALM_FROM { it.dice.pick(times) } else { 0 });
        self.world.sleep(time).await;
        self.world.awake(self.process).await;
    }

    /// True so many times in a hundred, until things calm down.
    pub(super) fn chance(&self, percent: u64) -> bool {
        self.world.with(|state| state.now < CALM_FROM && state.dice.percent(percent))
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        self.world.with(|state| state.dice.pick(choices))
    }

    pub(super) fn meets(&self, sabotage: Sabotage) -> bool {
        self.world.meets(sabotage)
    }

    /// Ends as the dice say, unless its steps have ended it early.
    pub(super) fn finish(self, early_end: Option<End>) -> Handled {
        let end = self.world.with(|State { history, dice, now, .. }| {
            let failed = End::Failed { cleanly: dice.percent(70) };
            let by_chance = match dice.below(100) {
                _ if *now >= CALM_FROM => End::Answered(0),
                0..45 => End::Answered(0),
                45..70 => End::Answered(LARGE),
                70..74 => End::Answered(MAX_RESPONSE_BYTES),
                74..94 => failed,
                _ => End::Panicked,
            };
            let run = &mut history.runs[self.number];
            let is_saga = run.saga_value.is_some();
            let is_last = run.method == Phase::Forward
                && self.world.plan.route().is_none_or(|it| it.form != Form::SagaWithThen);
            run.end = match early_end.unwrap_or(by_chance) {
                End::Paused(_) | End::Parked if !is_saga => End::Failed { cleanly: false },
                End::Declined(_) if run.method != Phase::Forward => End::Swallowed,
                // The status that a handler gives a saga's refusal decides nothing.
                End::Declined(_) if is_saga => End::Refused(dice.pick(&[200, 402, 402, 429, 503])),
                End::Answered(_) if run.method != Phase::Forward => End::Answered(0),
                // The caps count a large answer as waiting for the store once its client has it.
                End::Answered(LARGE) if is_saga && !is_last => End::Answered(0),
                end => end,
            };
            run.end
        });
        if end == End::Panicked {
            resume_unwind(Box::new(()));
        }
        Handled { run: self.number, end }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.world.with(|state| state.history.runs[self.number].ended = state.now);
    }
}

pub(super) struct Job {
    world: Arc<World>,
    request: usize,
    process: usize,
    handler: Handler,
    transaction: Option<(Arc<TransactionSlot>, TxOf<Effects>)>,
    steps: Option<(Arc<StepsSlot>, Steps)>,
}

impl Job {
    pub(super) fn new(world: &Arc<World>, request: usize, process: usize, key: usize) -> Self {
        let handler = world.plan.keys[key].handler;
        let transaction = matches!(handler, Handler::Tx { .. }).then(TransactionSlot::with_tx);
        let slot = matches!(handler, Handler::Steps(_)).then(|| StepsSlot::new(PATH.into(), None));
        let steps = slot.clone().zip(slot.and_then(|slot| slot.lend()));
        Self { world: Arc::clone(world), request, process, handler, transaction, steps }
    }
}

impl Work for Job {
    type Output = Handled;

    async fn run(mut self, start: Start) -> Handled {
        self.world.awake(self.process).await;
        let Self { world, request, process, .. } = self;
        if let (Handler::Steps(route), Some((_, mut steps))) = (self.handler, self.steps) {
            if route.form != Form::Simple {
                return Shop { world, process, route }.handle(request, steps).await;
            }
            let run = Running::start(world, request, start);
            let paid = Payment { run: &run, steps: &mut steps, route }.pay().await;
            return run.finish(paid.err());
        }
        let running = Running::start(world, request, start);
        if let Some((_, tx)) = &mut self.transaction {
            tx.push(Effect::Run(running.number));
        }
        running.work(&[0, 0, 30, 300, 1_200, 1_200, LEASE + 500, DETACHED_TIMEOUT + 1_500]).await;
        running.finish(None)
    }

    fn transaction(&self) -> Option<Arc<TransactionSlot>> {
        self.transaction.as_ref().map(|(slot, _)| Arc::clone(slot))
    }

    fn steps(&self) -> Option<Arc<StepsSlot>> {
        self.steps.as_ref().map(|(slot, _)| Arc::clone(slot))
    }

    fn takes_attempt(&self) -> bool {
        self.handler != Handler::Tx { binds: false }
    }
}
