//! The calls for operations, which meet the same faults as those for records.

use std::{sync::Arc, time::Duration};

use super::{Call, Link};
use crate::{
    engine::simulation::{
        plan::LARGE,
        world::{State, key_of},
    },
    store::{
        Source,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Operations,
            Position, Reply, Save, Stored, Which,
        },
    },
};

fn writing<'a>(bodies: impl IntoIterator<Item = &'a Arc<[u8]>>) -> Call {
    Call::Write { is_new: false, is_large: bodies.into_iter().any(|body| body.len() >= LARGE) }
}

impl Link {
    /// With a `record`, this is `finish`.
    fn send_save(&self, save: Save, record: Option<KeyRecord>) -> Reply<'_, Changed> {
        let (id, world) = (save.id, Arc::clone(&self.world));
        let call =
            writing(save.checkpoints.bodies.iter().chain(record.iter().map(|it| &it.record)));
        let apply = move |state: &mut State| {
            Ok(world.noting(state, id, |database, now| database.save(now, &save, record.as_ref())))
        };
        Box::pin(self.call(key_of(id.key), call, apply))
    }
}

impl Operations for Link {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        let (id, world, call) =
            (begin.id, Arc::clone(&self.world), writing(&begin.checkpoints.bodies));
        Box::pin(self.call(key_of(id.key), call, move |state| {
            Ok(world.noting(state, id, |database, now| database.begin_operation(now, &begin)))
        }))
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        let (id, world, call) =
            (checkpoint.id, Arc::clone(&self.world), writing([&checkpoint.body]));
        Box::pin(self.call(key_of(id.key), call, move |state| {
            Ok(world.noting(state, id, |database, now| database.append(now, version, &checkpoint)))
        }))
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        let renew =
            move |state: &mut State| Ok(state.database.renew(state.now, id, version, lease));
        Box::pin(self.call(key_of(id.key), writing([]), renew))
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        self.send_save(save, None)
    }

    fn finish(&self, save: Save, KeyRecord { record, lifetime }: KeyRecord) -> Reply<'_, Changed> {
        self.world.watch_answer(save.id.key, &record);
        // A copy, so that only the engine keeps the original alive.
        self.send_save(save, Some(KeyRecord { record: Arc::from(&*record), lifetime }))
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        let (Which::Id(OperationId { key: id, .. }) | Which::Key(id) | Which::Subject(id)) = which;
        let load = move |state: &mut State| Ok(state.database.load(state.now, which));
        Box::pin(self.call(key_of(id), Call::reading(source), load))
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        let next_due = move |state: &mut State| state.database.next_due(state.now, queue);
        Box::pin(self.look(next_due, |due| due.is_some_and(|due| due.after.is_zero())))
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        let claim =
            move |state: &mut State| Ok(state.database.claim(state.now, queue, limit, hold));
        Box::pin(self.call(None, writing([]), claim))
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        let find = move |state: &mut State| state.database.find(state.now, among, after, limit);
        Box::pin(self.look(find, |found| !found.is_empty()))
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        Box::pin(self.look(move |state| state.database.count(state.now, list), |count| *count > 0))
    }
}
