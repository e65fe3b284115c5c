//! A person who looks at the unfinished operation, thinks for a while, and uses any verb.
//! Now and then they resume or undo all that they can see.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::{
    handler::CLOSED,
    ledger::Mend,
    payment::RESOLVED,
    plan::NEVER,
    world::{World, identity_of},
};
use crate::{
    engine::operations::{
        many::apply_to_many,
        state::OperationState,
        verbs::{self, MendError, Verb, apply},
    },
    identity::Caller,
    record::{Answer, checkpoint::Note, status::Phase},
    store::{Priority, Source, operations::Which},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Resume,
    Undo,
    Resolve,
    /// Gives a value to a name that no step has.
    Mistype,
    /// Takes that value back.
    Withdraw,
    Close,
    /// No operator's verb: the customer cancels the subject.
    Cancel,
}

pub(super) async fn work_a_shift(world: Arc<World>, key: usize) {
    for _ in 0..5 {
        world.sleep(world.with(|state| state.dice.pick(&[500, 2_000, 5_000, 8_000]))).await;
        let process = world.any_live_process();
        if world.with(|state| state.dice.percent(20)) {
            world.on(process, Box::pin(mend_all(&world, process))).await;
        }
        let process = world.any_live_process();
        world.on(process, Box::pin(intervene(&world, process, key))).await;
    }
}

async fn look(world: &Arc<World>, process: usize, key: usize) -> Option<OperationState> {
    let (engine, which) = (world.engine(process), Which::Key(identity_of(key).id));
    let found =
        OperationState::load(engine.calls(Priority::New, Caller::NOBODY), which, Source::Any);
    found.await.ok()?.filter(|seen| seen.status.history().is_none())
}

async fn mend_all(world: &Arc<World>, process: usize) -> Option<()> {
    let (engine, mut list) = (world.engine(process), Vec::new());
    for key in world.plan.stepped_keys().collect::<Vec<_>>() {
        list.extend(look(world, process, key).await.map(|seen| (key, seen)));
    }
    world.sleep(world.with(|state| state.dice.pick(&[0, 0, 1_000]))).await;
    let (choice, includes_stale_calls) = world
        .with(|state| (state.dice.pick(&[Choice::Resume, Choice::Undo]), state.dice.percent(50)));
    let verb = if choice == Choice::Resume { Verb::Resume } else { Verb::Undo };
    let (mut places, mut mends) = (Vec::new(), Vec::new());
    for (key, seen) in list {
        let number = world.with(|state| {
            let (method, began) = (seen.status.phase, state.now);
            let mends = &mut state.history.ledgers[key].mends;
            mends.push(Mend { choice, method, process, began, ended: NEVER, is_done: None });
            mends.len() - 1
        });
        places.push((key, number));
        mends.push(verbs::Mend::new((seen.id, seen.status.revision), verb.clone(), note(number)));
    }
    let outcomes = apply_to_many(&engine, mends, includes_stale_calls).await;
    for ((key, number), outcome) in places.into_iter().zip(outcomes) {
        conclude(world, key, number, outcome);
    }
    Some(())
}

async fn intervene(world: &Arc<World>, process: usize, key: usize) -> Option<()> {
    let (engine, seen) = (world.engine(process), look(world, process, key).await?);
    let (version, method) = ((seen.id, seen.status.revision), seen.status.phase);
    world.sleep(world.with(|state| state.dice.pick(&[0, 0, 1_000]))).await;
    let (choice, number) = world.with(|state| {
        use Choice::*;
        let last = state.history.ledgers[key]
            .mends
            .iter()
            .rfind(|it| it.is_done != Some(false) && it.choice != Cancel);
        // They resolve only a charge that the provider's dashboard shows, and that `run` waits for.
        let may_resolve = method == Phase::Forward
            && !state.history.ledgers[key].charges.is_empty()
            && state.has_no_charge_on_its_way(key);
        let choices: &[_] = match last.map(|mend| mend.choice) {
            Some(Mistype) => &[Withdraw, Withdraw, Withdraw, Resume],
            _ => &[Resume, Resume, Undo, Undo, Resolve, Resolve, Mistype, Close],
        };
        let choice = match state.dice.pick(choices) {
            Resolve if !may_resolve => Resume,
            choice => choice,
        };
        let mend = Mend { choice, method, process, began: state.now, ended: NEVER, is_done: None };
        state.history.ledgers[key].mends.push(mend);
        (choice, state.history.ledgers[key].mends.len() - 1)
    });
    let value = Some(RESOLVED.to_string().into());
    let verb = match choice {
        Choice::Resume => Verb::Resume,
        Choice::Undo | Choice::Cancel => Verb::Undo,
        Choice::Resolve => Verb::Resolve { step: "charge".into(), value },
        Choice::Mistype => Verb::Resolve { step: "Charge".into(), value },
        Choice::Withdraw => Verb::Resolve { step: "Charge".into(), value: None },
        Choice::Close => Verb::Close(Answer {
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            body: Bytes::from(format!(r#"[{CLOSED},""]"#)),
        }),
    };
    conclude(world, key, number, apply(&engine, version, verb, note(number)).await);
    Some(())
}

/// Notes what the person was told.
fn conclude(world: &World, key: usize, number: usize, outcome: Result<(), MendError>) {
    let is_done = match outcome {
        Ok(()) => Some(true),
        Err(MendError::Store(_)) => None,
        Err(_) => Some(false),
    };
    world.with(|state| {
        let mend = &mut state.history.ledgers[key].mends[number];
        (mend.ended, mend.is_done) = (state.now, is_done);
    });
}

/// No two notes of an operation are alike.
pub(super) fn note(number: usize) -> Note {
    let (operator, verb, reason) = ("on call".into(), String::new(), number.to_string());
    Note { id: None, at: 0, age: std::time::Duration::ZERO, operator, verb, reason }
}
