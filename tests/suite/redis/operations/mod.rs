//! Operations, where Redis differs from other stores.

mod cuts;
mod faults;
mod gate;
mod hints;
mod overload;
mod servers;
mod shards;
mod subjects;
mod sweeps;

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    RedisStore,
    store::{
        Operations, RecordId, Source,
        operations::{Begin, Changed, Next, OperationId, Save, State, Which},
    },
    testing::probe::{self, HOUR, Known, new_key},
};
use idem_tests::{Redis, eventually};
use redis::cluster_routing::Slot;

const NOW: Duration = Duration::ZERO;

fn new_id() -> OperationId {
    OperationId { key: new_key(), number: 1 }
}

/// The slot that has this part of the index.
fn middle_of(part: u16) -> Slot {
    Slot::new(part * 1024 + 512).unwrap()
}

/// An id that this part of the index serves.
fn id_in(part: u16) -> OperationId {
    let slots = Vec::from_iter((part * 1024..(part + 1) * 1024).filter_map(Slot::new));
    let slot = |id: &OperationId| Slot::for_key([&b"idempotency:"[..], id.key.as_bytes()].concat());
    std::iter::repeat_with(new_id).find(|id| slots.contains(&slot(id))).unwrap()
}

/// A server on which no sweep can repair what a test has left half done.
async fn unswept() -> Redis {
    Redis::configured("user default on nopass ~* +@all -hscan").await
}

fn state(next: Next) -> State {
    let mut state = probe::state();
    state.next = next;
    state
}

/// A state whose queue, list and tag all have the number `place`.
fn due(place: u64, after: Duration) -> State {
    let mut state = state(Next::Due { queue: place, after });
    (state.list, state.tags) = (Some(place), Some(vec![place]));
    state
}

fn beginning(state: State, subject: Option<RecordId>) -> Begin {
    let mut begin = probe::beginning(state);
    begin.subject = subject;
    begin
}

fn beginning_of(id: OperationId, state: State) -> Begin {
    let mut begin = probe::beginning(state);
    begin.id = id;
    begin
}

fn saving(id: OperationId, version: u64, state: State) -> Save {
    Known { id, version }.saving(state)
}

async fn begin_all(store: &RedisStore, ids: &[OperationId], state: &State) {
    for ids in ids.chunks(50) {
        let begins = ids.iter().map(|id| store.begin(beginning_of(*id, state.clone())));
        assert!(join_all(begins).await.into_iter().all(|it| it.unwrap() == Changed::Done));
    }
}

async fn version_of(store: &RedisStore, id: OperationId) -> Option<u64> {
    let load = async || store.load(Which::Id(id), Source::Primary).await.ok();
    eventually("the operation is loaded", load).await.map(|loaded| loaded.stored.version)
}

/// Has the operations deleted, and waits until each key that is left will expire.
async fn delete_all(store: &RedisStore, ids: &[OperationId], primaries: &[&Redis]) {
    for id in ids {
        if let Some(version) = version_of(store, *id).await {
            let state = state(Next::Deleted { after: NOW });
            let _ = store.save(saving(*id, version, state)).await.unwrap();
        }
    }
    for primary in primaries {
        let is_swept = async || {
            let report: String = primary.run("INFO keyspace").await.unwrap();
            let count = |name| report.split(name).nth(1).and_then(|rest| rest.split(',').next());
            (count("keys=") == count("expires=")).then_some(())
        };
        eventually("nothing is left for good", is_swept).await;
    }
}
