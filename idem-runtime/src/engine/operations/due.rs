//! Does what is due to one operation, without its client.

use std::sync::Arc;

use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{
    exit::{Exit, hold_and_leave},
    hold::Hold,
    schedule::{HOOK_PAUSE, Line, NextAction},
    scheduler::Route,
    state::{OperationState, load_unopened},
    write::Change,
};
use crate::{
    engine::{Engine, calls::refusal, owner::Owner, steps},
    identity::Caller,
    record::{ending::Cause, status::Hook},
    refusal::Refusal,
    store::{
        Source,
        operations::{OperationId, Which},
    },
    telemetry::Observer,
};

/// Acts on an operation that has been claimed from `line`. An error has been logged, and the operation
/// falls due again when the claim runs out.
pub(super) async fn run_due(
    engine: &Arc<Engine>,
    route: &Route,
    line: Line,
    id: OperationId,
) -> Result<(), Refusal> {
    let (setup, calls) = (&engine.setup, engine.calls(line.priority(), Caller::NOBODY));
    let sent = Instant::now();
    let loaded = load_unopened(calls, Which::Id(id), Source::Primary).await?;
    let Some(loaded) = loaded.filter(|loaded| !loaded.stored.is_leased) else { return Ok(()) };
    // One that does not open is left to an instance that has its key.
    let Ok(mut state) = OperationState::open(engine, loaded) else {
        route.report_unreadable();
        return Ok(());
    };
    state.age_lag = sent.elapsed();
    state.adopt(engine);
    let (now, status) = (state.age(), &mut state.status);
    let is_orphan = status.is_saga() && setup.sagas.of_route(&status.route).is_none();
    let action = match status.next_action(setup) {
        Some((NextAction::Try, _)) if is_orphan && now < status.in_phase.deadline => {
            route.warn_of_no_saga();
            return Ok(());
        }
        Some((NextAction::Try, _)) if is_orphan => Some(NextAction::GiveUp),
        Some((NextAction::CallHook, _)) if setup.hook_for(status).is_none() => {
            if status.expires_at(setup).is_none_or(|at| now < at) {
                return Ok(());
            }
            tracing::warn!(id = %id.key, "no instance has made the call of its hook, so that is given up");
            status.set_hook(Hook::Done);
            None
        }
        Some((action, at)) if at <= now && status.line(setup) == line => Some(action),
        _ => None,
    };
    match action {
        Some(NextAction::Try) => status.in_phase.tries = status.in_phase.tries.saturating_add(1),
        Some(NextAction::CallHook) => status.set_hook(Hook::DueAt(now + HOOK_PAUSE)),
        Some(NextAction::ForgetHistory) => {
            status.erase_history();
            status.free_subject();
        }
        Some(NextAction::GiveUp | NextAction::Drop) | None => {}
    }
    // An operation that has had no effect is left to its client's retry, at once.
    let is_empty = !state.has_begun();
    if !is_empty && matches!(action, None | Some(NextAction::ForgetHistory)) {
        let saved = state.write(calls, Change::to(&state.status)).await;
        return saved.map(drop).map_err(|error| refusal(id.key, error));
    }
    let name = state.status.route.clone();
    let observer = Observer::new(|| name.split_once(' ').map_or("", |(_, name)| name));
    observer.identified(id.key);
    if let Some(traceparent) = &state.status.origin.traceparent {
        observer.follows(traceparent, setup.link_traces.as_ref());
    }
    let own = async {
        if let Some(owner) = Hold::take(engine, state.task(), state, line.priority()).await? {
            act(owner, action.filter(|_| !is_empty)).await;
        }
        Ok(())
    };
    own.instrument(observer.span()).await
}

async fn act(owner: Owner<Hold>, action: Option<NextAction>) {
    let hold = Arc::clone(&owner.holder);
    let turn = async {
        let exit = match action {
            Some(NextAction::Try) => Box::pin(steps::try_alone(&hold, None)).await,
            Some(NextAction::GiveUp) => {
                hold.change(|status, now| status.give_up(Cause::Deadline, now));
                Exit::RELEASE
            }
            Some(NextAction::CallHook) => call_hook(&hold).await,
            Some(NextAction::Drop) => Exit::Drop,
            Some(NextAction::ForgetHistory) | None => Exit::RELEASE,
        };
        (exit, ())
    };
    let (id, limit) = (hold.task.id(), hold.engine.detached_timeout);
    if timeout(limit, hold_and_leave(owner, Box::pin(turn))).await.is_err() {
        tracing::error!(%id, ?limit, "dropped a try of a saga that ran too long");
    }
}

async fn call_hook(hold: &Hold) -> Exit {
    let calling = {
        let state = hold.state.lock();
        hold.engine.setup.hook_for(&state.status).map(|hook| hook(&hold.engine, &state))
    };
    if let Some(calling) = calling
        && calling.await
    {
        hold.change(|status, _| status.set_hook(Hook::Done));
    }
    Exit::RELEASE
}

/// Makes the first try of `then` or `undo` under the lease that `run` had, if that is due and a turn is
/// free. Otherwise the operation waits in the store, and not in this process.
pub(super) fn go_on(owner: Owner<Hold>) {
    let hold = Arc::clone(&owner.holder);
    let engine = &hold.engine;
    let turn = hold.change(|status, now| {
        let line = status.line(&engine.setup);
        status
            .next_action(&engine.setup)
            .filter(|(it, at)| *it == NextAction::Try && *at <= now)?;
        let turn = engine.scheduler.route(engine, &status.route).try_turn(line)?;
        let in_flight = engine.jobs.admit_recovery()?;
        status.in_phase.tries = 1;
        hold.set_priority(line.priority());
        Some((turn, in_flight))
    });
    match turn {
        Some(turn) => {
            let acting: futures_util::future::BoxFuture<'static, ()> =
                Box::pin(act(owner, Some(NextAction::Try)).in_current_span());
            engine.jobs.spawn_recovery(turn, acting);
        }
        None => owner.settle_in_background(Exit::RELEASE.last_record(&hold)),
    }
}
