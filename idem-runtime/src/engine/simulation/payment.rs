//! The steps of a payment, and what its code makes of their errors.
//!
//! An error here is how the run ends early. The history has each step under its stored name.

use std::{future::pending, time::Duration};

use uuid::Uuid;

use super::{
    handler::Running,
    history::{Effect, End},
    ledger::{Check, Read, Step},
    link::Effects,
    plan::{CALM_FROM, DEPLOYED, LEASE, NEVER, Route},
    sabotage::Sabotage,
    world::State,
};
use crate::engine::{steps::handle::Steps, transaction::slot::TxOf};

/// The value that an operator gives a step. Any other value is the number of a step's start.
pub(super) const RESOLVED: usize = usize::MAX;
/// The value of a step that has failed, under [`Sabotage::HidesErrors`].
const HIDDEN: usize = usize::MAX - 1;
const FAILED: End = End::Failed { cleanly: false };
/// The calls of `run` and `then`.
const CALLS: [&str; 3] = ["screen", "charge", "then/receipt"];

/// One try of a handler in the simple form, or of a saga's method.
pub(super) struct Payment<'a> {
    pub(super) run: &'a Running,
    pub(super) steps: &'a mut Steps,
    pub(super) route: Route,
}

impl Payment<'_> {
    pub(super) async fn pay(&mut self) -> Result<(), End> {
        let (run, route) = (self.run, self.route);
        if run.meets(Sabotage::ExcusesUnreadSteps) {
            for name in CALLS {
                self.steps.recorded::<usize>(name).await;
            }
        }
        // Before any effect, a 403 is not kept, and so is no final refusal.
        self.may_refuse(if route.is_careless { 5 } else { 0 }, 409)?;
        if !route.starts_with_call {
            self.order().await?;
            run.work(&[0, 0, 300]).await;
            self.may_refuse(5, 403)?;
        }
        if route.drifts && run.process == DEPLOYED {
            self.call("screen", |_, _| Some(true)).await?;
        }
        let charge = |state: &mut State, key| state.charge(route, run.key, key).then_some(true);
        if let Err(end) = self.call("charge", charge).await {
            if route.branches {
                self.call("fallback", |_, _| Some(true)).await?;
            }
            return Err(end);
        }
        self.wait("approved").await?;
        run.work(&[0, 0, 300]).await;
        self.may_refuse(25, 403)?;
        self.commit("paid").await
    }

    pub(super) async fn send_receipt(&mut self) -> Result<(), End> {
        // Few schedules get so far, so this call loses its reply more often than the others.
        let reply = (!(self.route.is_careless && self.run.chance(70))).then_some(true);
        self.call("then/receipt", |_, _| reply).await?;
        self.wait("then/delivered").await
    }

    /// Its refund and its cancellation have the names of the steps that they reverse.
    pub(super) async fn undo(&mut self) -> Result<(), End> {
        let (charge, mut is_charged) = (self.steps.key("charge"), false);
        for name in CALLS {
            // An undo must ask for the key of each call that it finds no value for.
            self.steps.key(name);
            if let Some(value) = self.steps.recorded(in_code(name)).await {
                is_charged |= name == "charge";
                self.note(name, value).ok();
            }
        }
        let of = self.run.key;
        let find = |state: &mut State, _| Some(state.search_shows(of, charge));
        if is_charged || self.call("undo/find", find).await? {
            let refund = |state: &mut State, _| {
                state.refund(of, charge);
                Some(true)
            };
            self.call("undo/charge", refund).await?;
        }
        self.wait("undo/released").await?;
        self.commit("undo/order").await
    }

    /// Code outside a step may decide otherwise on each try.
    fn may_refuse(&self, chance: u64, status: u16) -> Result<(), End> {
        match self.run.chance(chance) {
            true => Err(End::Declined(self.run.pick(&[status, 409, 409, 408, 425, 429]))),
            false => Ok(()),
        }
    }

    /// `send` gives the provider's reply, unless that is lost.
    async fn call(
        &mut self,
        name: &'static str,
        send: impl Fn(&mut State, Uuid) -> Option<bool> + Sync,
    ) -> Result<bool, End> {
        let (run, route, send) = (self.run, self.route, &send);
        let is_careless = |chance| route.is_careless && run.chance(chance);
        loop {
            let has_timer = is_careless(15);
            let timer = async { if has_timer { run.work(&[500]).await } else { pending().await } };
            let call = async |key| step(run, route, name, Some(key), |it| send(it, key)).await;
            let value = tokio::select! {
                biased;
                value = self.steps.run(in_code(name), call) => value,
                () = timer => Err(()),
            };
            match value.and_then(|value| self.note(name, value)) {
                Err(()) if is_careless(15) => {}
                reply => return reply.map_err(|()| self.mishandle()),
            }
        }
    }

    async fn commit(&mut self, name: &'static str) -> Result<(), End> {
        let (run, route) = (self.run, self.route);
        let write = async |tx: &mut TxOf<Effects>| {
            let written = step(run, route, name, None, |_| Some(true)).await;
            written.inspect(|number| tx.push(Effect::Step(run.key, *number)))
        };
        let value = self.steps.commit(in_code(name), write).await;
        value.and_then(|value| self.note(name, value)).map(drop).map_err(|()| self.mishandle())
    }

    /// Waits for the bank, if the route does.
    async fn wait(&mut self, name: &'static str) -> Result<(), End> {
        let (run, route) = (self.run, self.route);
        let Some(limit) = route.wait_limit else { return Ok(()) };
        let limit =
            Duration::from_millis(limit / if run.meets(Sabotage::HalvesWaits) { 2 } else { 1 });
        match self.steps.wait(in_code(name), limit, async || check(run, route, name).await).await {
            Ok(Some(())) => Ok(()),
            Ok(None) if route.is_careless && run.chance(10) => run.world.with(|state| {
                let checks = &mut state.history.ledgers[run.key].checks;
                checks
                    .iter_mut()
                    .filter(|it| it.run == run.number)
                    .for_each(|it| it.is_ignored = true);
                Ok(())
            }),
            Ok(None) => Err(End::Waiting),
            Err(()) => Err(self.mishandle()),
        }
    }

    /// It is refused if another buyer has the goods.
    async fn order(&mut self) -> Result<(), End> {
        let (run, route) = (self.run, self.route);
        let write = async |tx: &mut TxOf<Effects>| {
            let is_free = !run.chance(12);
            let number = step(run, route, "order", None, |_| Some(is_free)).await?;
            tx.push(Effect::Step(run.key, number));
            Ok(if is_free { Ok(number) } else { Err(number) })
        };
        let value = self.steps.try_commit("order", write).await;
        match value.and_then(|(Ok(value) | Err(value))| self.note("order", value)) {
            Ok(is_free) => is_free.then_some(()).ok_or(End::Declined(409)),
            Err(()) => Err(self.mishandle()),
        }
    }

    /// Notes that this run has got a step's value, and gives the reply that it stands for.
    fn note(&self, name: &'static str, value: usize) -> Result<bool, ()> {
        if value == HIDDEN {
            return Err(());
        }
        self.run.world.with(|State { history, now, .. }| {
            let ledger = &mut history.ledgers[self.run.key];
            let step = (value != RESOLVED).then_some(value);
            let name = step.map_or(name, |step| ledger.steps[step].name);
            ledger.reads.push(Read { at: *now, run: self.run.number, name, step });
            Ok(step.is_none_or(|step| ledger.steps[step].says_yes))
        })
    }

    /// How the run ends after a step that has no value.
    fn mishandle(&self) -> End {
        if !(self.route.is_careless && self.run.chance(80)) {
            return FAILED;
        }
        let pause = End::Paused(self.run.pick(&[1_500, 6_000]));
        let swallowed = End::Swallowed;
        self.run.pick(&[
            pause,
            End::Parked,
            End::Panicked,
            swallowed,
            swallowed,
            End::Declined(409),
        ])
    }
}

/// A stored name without its method's prefix.
fn in_code(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, own)| own)
}

/// Has its `effect` at once, and may still fail or hang. Its value is its own number, so that each
/// start of a step has another.
async fn step(
    run: &Running,
    route: Route,
    name: &'static str,
    provider_key: Option<Uuid>,
    effect: impl FnOnce(&mut State) -> Option<bool>,
) -> Result<usize, ()> {
    run.world.awake(run.process).await;
    let (number, reply) = run.world.with(|state| {
        let reply = effect(state);
        state.history.ledgers[run.key].steps.push(Step {
            run: run.number,
            name,
            started: state.now,
            succeeded: None,
            failed: None,
            says_yes: reply == Some(true),
            provider_key,
        });
        (state.history.ledgers[run.key].steps.len() - 1, reply)
    });
    if route.is_careless && run.chance(4) {
        pending::<()>().await;
    }
    run.work(&[0, 0, 0, 30, 300, 300, 1_200, 1_200, LEASE + 500]).await;
    let hides_errors = provider_key.is_some() && run.meets(Sabotage::HidesErrors);
    run.world.with(|State { history, dice, now, .. }| {
        let is_unlucky = *now < CALM_FROM && dice.percent(if route.is_careless { 25 } else { 12 });
        if reply.is_none() || is_unlucky {
            history.ledgers[run.key].steps[number].failed = Some(*now);
            return hides_errors.then_some(HIDDEN).ok_or(());
        }
        history.ledgers[run.key].steps[number].succeeded = Some(*now);
        Ok(number)
    })
}

/// Asks the bank at once, and takes its time over the reply.
async fn check(run: &Running, route: Route, name: &'static str) -> Result<Option<()>, ()> {
    run.world.awake(run.process).await;
    let says_yes = run.world.ask_bank(run.key, name, route);
    let number = run.world.with(|State { history, now, .. }| {
        let checks = &mut history.ledgers[run.key].checks;
        let (run, started) = (run.number, *now);
        checks.push(Check { run, name, started, ended: NEVER, says_yes: None, is_ignored: false });
        checks.len() - 1
    });
    run.work(&[0, 30, 300, 300, 300, 1_200]).await;
    let fails = run.chance(if route.is_careless { 40 } else { 10 });
    run.world.with(|State { history, now, .. }| {
        let check = &mut history.ledgers[run.key].checks[number];
        (check.ended, check.says_yes) = (*now, (!fails).then_some(says_yes));
    });
    match fails {
        true => run.meets(Sabotage::TakesFailuresForNo).then_some(None).ok_or(()),
        false => Ok(says_yes.then_some(())),
    }
}
