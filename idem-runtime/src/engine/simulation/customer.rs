//! A customer who cancels the order, whatever has become of its payment.

use std::sync::Arc;

use super::{
    ledger::Mend,
    operator::{Choice, note},
    plan::NEVER,
    sabotage::Sabotage,
    sagas::{ORDER, Sale},
    world::{World, key_of},
};
use crate::{
    admin::subject::{SagaState, Subject},
    engine::{
        operations::{
            state::OperationState,
            verbs::{Verb, apply},
        },
        steps::saga::Saga,
    },
    identity::{Caller, RecordId},
    record::status::Phase,
    store::{Priority, Source, operations::Which},
    web::idempotency::Idempotency,
};

pub(super) async fn change_their_mind(world: Arc<World>) {
    for _ in 0..2 {
        world
            .sleep(
                world.with(|state| {
                    state.dice.below(5) * 1_000 + state.dice.pick(&[3, 40, 350, 700])
                }),
            )
            .await;
        let process = world.any_live_process();
        world.on(process, Box::pin(cancel(&world, process))).await;
    }
}

impl World {
    pub(super) fn subject(self: &Arc<Self>, process: usize) -> Subject<Sale> {
        Idempotency::of_engine(self.engine(process)).subject(ORDER)
    }
}

async fn cancel(world: &Arc<World>, process: usize) {
    // Until the customer is told, it may reach the payment of either key.
    let numbers: Vec<_> = world.with(|state| {
        let (choice, method, began) = (Choice::Cancel, Phase::Forward, state.now);
        let note = |key: usize| {
            let mends = &mut state.history.ledgers[key].mends;
            mends.push(Mend { choice, method, process, began, ended: NEVER, is_done: None });
            (key, mends.len() - 1)
        };
        world.plan.stepped_keys().map(note).collect()
    });
    let is_dropped = world.meets(Sabotage::DropsCancelsDuringTries) && world.has_a_running_try();
    let told = if is_dropped {
        world
            .subject(process)
            .status()
            .await
            .map(|it| it.map(|it| (it.id, SagaState::Undoing)))
            .ok()
    } else if world.meets(Sabotage::CancelsAsAnOperator) {
        undo(world, process).await.map(|key| Some((key, SagaState::Undoing)))
    } else {
        world.subject(process).cancel().await.map(|it| it.map(|it| (it.id, it.state))).ok()
    };
    world.with(|state| {
        for (key, number) in numbers {
            let mend = &mut state.history.ledgers[key].mends[number];
            mend.ended = state.now;
            mend.is_done =
                told.and_then(|told| match told.filter(|(id, _)| key_of(*id) == Some(key)) {
                    Some((_, SagaState::Undoing | SagaState::Undone)) => Some(true),
                    // The cancel itself may have led to that.
                    Some((_, SagaState::Parked | SagaState::Closed)) => None,
                    _ => Some(false),
                });
        }
    });
}

/// Undoes the subject's saga as an operator would, and gives its key.
async fn undo(world: &Arc<World>, process: usize) -> Option<RecordId> {
    let engine = world.engine(process);
    let (calls, subject) =
        (engine.calls(Priority::New, Caller::NOBODY), engine.subject_id(Sale::NAME, ORDER));
    let seen =
        OperationState::load(calls, Which::Subject(subject), Source::Primary).await.ok()??;
    apply(&engine, (seen.id, seen.status.revision), Verb::Undo, note(0)).await.ok()?;
    Some(seen.id.key)
}
