//! A handler with steps, its recovery and undo functions, and the provider that they call.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use super::{
    Time,
    handler::{Handled, Running},
    history::{Charge, Effect, End, Reply, Request, Step},
    link::Effects,
    plan::{CALM_FROM, LEASE, PROVIDER_BACK, Route, STEPPED_KEY},
    world::{State, World, identity_of},
};
use crate::{
    engine::{
        Task,
        attempt::Start,
        policy::Policy,
        steps::{
            functions::{Function, Functions, RouteFunctions},
            handle::Steps,
        },
        transaction::slot::TxOf,
    },
    identity::Fingerprint,
};

pub(super) const ROUTE: &str = "POST /pay";
/// The value that an operator gives a step. Any other value is the number of a step's start.
pub(super) const RESOLVED: usize = usize::MAX;
const RECOVER_AFTER: Duration = Duration::from_secs(4);
const FAILED: End = End::Failed { cleanly: false };

/// An error is how the run ends early.
pub(super) async fn pay(run: &Running, steps: &mut Steps, route: Route) -> Result<(), End> {
    if !route.starts_with_call {
        commit(run, steps, "order").await?;
        run.work(&[0, 0, 300]).await;
    }
    if let Err(failed) = call(run, steps, "charge").await {
        if route.branches {
            call(run, steps, "fallback").await?;
        }
        return Err(failed);
    }
    run.work(&[0, 0, 300]).await;
    let refuse = |State { dice, now, .. }: &mut State| {
        let status = dice.pick(&[403, 409, 409, 408, 425, 429]);
        (*now < CALM_FROM && dice.percent(25)).then_some(status)
    };
    if let Some(status) = run.world.with(refuse) {
        return Err(End::Declined(status));
    }
    commit(run, steps, "paid").await
}

async fn finish(run: &Running, steps: &mut Steps, route: Route) -> Result<(), End> {
    if steps.recorded::<usize>("paid").await.is_none() {
        pay(run, steps, route).await?;
    }
    call(run, steps, "receipt").await
}

async fn undo(run: &Running, steps: &mut Steps) -> Result<(), End> {
    let charge = steps.key("charge");
    // The charge may have landed without a checkpoint, so the provider is asked by its key.
    let refund = async |key| {
        let refund = |state: &mut State| {
            let charges = state.history.charges.iter_mut();
            charges.filter(|it| it.key == charge).for_each(|it| it.is_refunded = true);
        };
        step(run, "refund", Some(key), refund).await
    };
    note_value(run, "refund", steps.run("refund", refund).await?);
    commit(run, steps, "cancelled").await
}

async fn call(run: &Running, steps: &mut Steps, name: &'static str) -> Result<(), End> {
    let memory = run.world.plan.route().map_or(0, Route::provider_memory);
    let send = async |key| {
        let charge = |State { history, now, .. }: &mut State| {
            let is_known = |it: &Charge| it.key == key && *now < it.at + memory;
            if name == "charge" && !history.charges.iter().any(is_known) {
                history.charges.push(Charge { key, at: *now, is_refunded: false });
            }
        };
        step(run, name, Some(key), charge).await
    };
    note_value(run, name, steps.run(name, send).await?);
    Ok(())
}

async fn commit(run: &Running, steps: &mut Steps, name: &'static str) -> Result<(), End> {
    let write = async |tx: &mut TxOf<Effects>| {
        step(run, name, None, |_| ()).await.inspect(|number| tx.push(Effect::Step(*number)))
    };
    note_value(run, name, steps.commit(name, write).await?);
    Ok(())
}

fn note_value(run: &Running, name: &'static str, value: usize) {
    run.world.with(|State { history, now, .. }| match value {
        RESOLVED => history.resolved_values.push((*now, name)),
        _ => history.step_values.push((*now, value)),
    });
}

/// Has its `effect` at once, and may still fail. Its value is its own number, so that each start of
/// a step has another.
async fn step(
    run: &Running,
    name: &'static str,
    provider_key: Option<Uuid>,
    effect: impl FnOnce(&mut State),
) -> Result<usize, End> {
    run.world.awake(run.process).await;
    let number = run.world.with(|state| {
        effect(state);
        let step =
            Step { run: run.number, name, started: state.now, succeeded: None, provider_key };
        state.history.steps.push(step);
        state.history.steps.len() - 1
    });
    run.work(&[0, 0, 0, 30, 300, 300, 1_200, 1_200, LEASE + 500]).await;
    let hangs = name == "charge" && run.world.plan.route().is_some_and(|it| it.provider_hangs);
    let works_from: Time = if hangs { PROVIDER_BACK } else { CALM_FROM };
    run.world.with(|State { history, dice, now, .. }| {
        let succeeded = (*now >= works_from || !hangs && dice.percent(88)).then_some(*now);
        history.steps[number].succeeded = succeeded;
        succeeded.map(|_| number).ok_or(FAILED)
    })
}

pub(super) fn functions(world: &Arc<World>, process: usize, route: Route) -> Functions {
    let function = |role: Reply| -> Function {
        let world = Arc::clone(world);
        Arc::new(move |steps, _| {
            let running = run_function(Arc::clone(&world), process, route, role.clone(), steps);
            Box::pin(async { running.await.into_returned() })
        })
    };
    let own = RouteFunctions {
        recover: route.recovers.then(|| (RECOVER_AFTER, function(Reply::Recovery))),
        undo: route.undoes.then(|| function(Reply::Undo)),
    };
    let world = Arc::clone(world);
    Functions {
        routes: [(ROUTE.into(), own)].into(),
        on_parked: Some(Arc::new(move |_, _| {
            world.with(|state| state.history.alerts += 1);
            Box::pin(async { true })
        })),
        ..Functions::default()
    }
}

async fn run_function(
    world: Arc<World>,
    process: usize,
    route: Route,
    role: Reply,
    mut steps: Steps,
) -> Handled {
    world.awake(process).await;
    let request = world.with(|State { history, now, .. }| {
        history.requests.push(Request {
            key: STEPPED_KEY,
            content: 0,
            process,
            // Its claim was made at some time before.
            sent: 0,
            ended: *now,
            reply: Some(role.clone()),
            met_cap: false,
        });
        history.requests.len() - 1
    });
    // A start without a key would give the history a random downstream key.
    let (secrets, identity) = (Default::default(), identity_of(STEPPED_KEY));
    let task = Task::new(&secrets, identity, Fingerprint::NONE, Policy::DEFAULT);
    let running = Running::start(world, request, Start::keyed(&task, true));
    let early_end = match role {
        Reply::Undo => undo(&running, &mut steps).await,
        _ => finish(&running, &mut steps, route).await,
    };
    running.finish(early_end.err())
}
