//! The work that the engines protect. It takes its time, and answers, fails or panics.

use std::{panic::resume_unwind, sync::Arc};

use http::{HeaderMap, StatusCode};

use super::{
    Time,
    history::{Effect, End, Run},
    link::Effects,
    payment::{self, ROUTE},
    plan::{CALM_FROM, DETACHED_TIMEOUT, Handler, LARGE, LEASE, MAX_RESPONSE_BYTES, NEVER},
    world::{State, World},
};
use crate::{
    engine::{
        Output, Work,
        attempt::{Attempt, Start},
        decide::Ending,
        policy::KeepRule,
        steps::{conclusion::Remarks, functions::Returned, handle::Steps, slot::StepsSlot},
        transaction::slot::{TransactionSlot, TxOf},
    },
    record::{self, Writer},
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
            End::Answered(_) | End::Continued => StatusCode::OK,
            End::Declined(status) => StatusCode::from_u16(status).unwrap(),
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    pub(super) fn into_returned(mut self) -> Returned {
        let (status, body) = (self.status(), self.body().into());
        let answer = record::Answer { status, headers: HeaderMap::new(), body };
        let (ending, remarks) = (self.ending(KeepRule::Final), self.remarks());
        Returned { answer, is_whole: true, ending, remarks }
    }
}

impl Output for Handled {
    fn ending(&mut self, keep: KeepRule) -> Ending {
        Ending::of(self.status(), keep, None)
    }

    fn may_have_effects(&self) -> bool {
        self.end != End::Failed { cleanly: true }
    }

    fn remarks(&mut self) -> Remarks {
        Remarks { continues: self.end == End::Continued, ..Remarks::of(self.status()) }
    }

    async fn capture(&mut self, writer: Writer<'_>) -> Arc<[u8]> {
        writer.finished(self.status(), std::iter::empty(), Some(&self.body()))
    }
}

/// A run that is under way. It notes its end, also if it is dropped.
pub(super) struct Running {
    pub(super) world: Arc<World>,
    pub(super) process: usize,
    pub(super) number: usize,
}

impl Running {
    pub(super) fn start(world: Arc<World>, request: usize, start: Start) -> Self {
        let attempt = Attempt::pending();
        attempt.begin(start);
        let (process, number) = world.with(|State { history, now, .. }| {
            history.runs.push(Run {
                request,
                started: *now,
                ended: NEVER,
                end: End::Unfinished,
                is_retry: attempt.is_retry(),
                downstream_key: attempt.downstream_key("charge"),
            });
            (history.requests[request].process, history.runs.len() - 1)
        });
        Self { world, process, number }
    }

    /// Takes one of these times, until things calm down.
    pub(super) async fn work(&self, times: &[Time]) {
        let time = self.world.with(|it| if it.now < CALM_FROM { it.dice.pick(times) } else { 0 });
        self.world.sleep(time).await;
        self.world.awake(self.process).await;
    }

    /// Ends as the dice say, unless its steps have ended it early.
    pub(super) fn finish(self, early_end: Option<End>) -> Handled {
        let end = self.world.with(|State { history, dice, now, .. }| {
            let failed = End::Failed { cleanly: dice.percent(70) };
            let request = &history.requests[history.runs[self.number].request];
            let may_continue = request.has_client()
                && matches!(self.world.plan.keys[request.key].handler, Handler::Steps(it) if it.recovers);
            let by_chance = match dice.below(100) {
                _ if *now >= CALM_FROM => End::Answered(0),
                0..25 if may_continue => End::Continued,
                0..45 => End::Answered(0),
                45..70 => End::Answered(LARGE),
                70..74 => End::Answered(MAX_RESPONSE_BYTES),
                74..94 => failed,
                _ => End::Panicked,
            };
            history.runs[self.number].end = early_end.unwrap_or(by_chance);
            history.runs[self.number].end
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
        let slot = matches!(handler, Handler::Steps(_)).then(|| StepsSlot::new(ROUTE.into(), None));
        let steps = slot.clone().zip(slot.and_then(|slot| slot.lend()));
        Self { world: Arc::clone(world), request, process, handler, transaction, steps }
    }
}

impl Work for Job {
    type Output = Handled;

    async fn run(mut self, start: Start) -> Handled {
        self.world.awake(self.process).await;
        let running = Running::start(self.world, self.request, start);
        if let (Handler::Steps(route), Some((_, steps))) = (self.handler, &mut self.steps) {
            let paid = payment::pay(&running, steps, route).await;
            return running.finish(paid.err());
        }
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
