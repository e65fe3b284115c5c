//! Each verb is stopped before each of its steps. It then dies, or goes on after another instance
//! has acted, and all its steps arrive twice.

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    RedisStore,
    store::{
        Operations, Source,
        operations::{Among, Changed, Next, OperationId, State, Which},
    },
    testing::probe::record,
};
use idem_tests::{Deployment, Redis, eventually};
use redis::aio::ConnectionLike;

use super::{
    HOUR, NOW, beginning, beginning_of, delete_all, due, gate::Gate, new_id, new_key, saving,
    version_of,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Begin,
    /// It makes the operation due at once, in another queue and list.
    Move,
    /// It makes the operation due later, in the same queue.
    PutOff,
    Finish,
    /// It ends the lease at once.
    Renew,
    Claim,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Meanwhile {
    /// The call is dropped.
    Crash,
    /// Another instance reads the queues, and so corrects their hints.
    Claim,
    /// Another instance makes the operation due at once.
    Save,
}

/// An operation, which only ever is in the two places that are its own.
struct Case {
    name: String,
    id: OperationId,
    places: [u64; 2],
    states: Vec<State>,
}

impl Case {
    async fn state(&self, store: &RedisStore) -> Option<&State> {
        let version = version_of(store, self.id).await?;
        Some(self.states.iter().find(|state| state.version == version).unwrap())
    }

    /// Checks what must hold at every moment.
    async fn check(&self, store: &RedisStore) {
        let (state, name) = (self.state(store).await, &self.name);
        for place in self.places {
            let expected = usize::from(state.is_some_and(|state| state.list == Some(place)));
            for among in [Among::List(place), Among::Tag(place)] {
                assert_eq!(store.find(among, None, 9).await.unwrap().len(), expected, "{name}");
            }
            assert!(store.count(place).await.unwrap() >= expected as u64, "{name}");
        }
        if let Some(Next::Due { queue, after }) = state.map(|state| state.next) {
            let due = store.next_due(queue).await.unwrap();
            assert!(due.is_some_and(|due| due.after <= after), "{name}: {due:?}");
        }
    }

    async fn has_healed(&self, store: &RedisStore) -> Option<()> {
        let state = self.state(store).await;
        for place in self.places {
            let is_listed = state.is_some_and(|state| state.list == Some(place));
            let is_queued = is_listed && !matches!(state?.next, Next::Deleted { .. });
            let found = (store.count(place).await.ok()?, store.next_due(place).await.ok()?);
            ((found.0, found.1.is_some()) == (is_listed.into(), is_queued)).then_some(())?;
        }
        Some(())
    }
}

/// Also says whether the verb had more than `steps` steps.
async fn cut<C: ConnectionLike + Clone + Send + Sync + 'static>(
    (store, connection): (&RedisStore, &C),
    (verb, meanwhile, steps): (Verb, Meanwhile, usize),
) -> (Case, bool) {
    let (id, places @ [here, there]) = (new_id(), rand::random::<[u64; 2]>());
    let first = due(here, if matches!(verb, Verb::Move | Verb::Renew) { HOUR } else { NOW });
    let mut second = if verb == Verb::PutOff { due(here, HOUR) } else { due(there, NOW) };
    if verb == Verb::Finish {
        second.next = Next::Deleted { after: HOUR };
    }
    let third = due(here, NOW);
    let name = format!("{verb:?} after {steps} steps, with {meanwhile:?}");
    let case =
        Case { name, id, places, states: vec![first.clone(), second.clone(), third.clone()] };
    let mut begin = beginning_of(id, first.clone());
    begin.subject = Some(new_key());
    if verb != Verb::Begin {
        assert_eq!(store.begin(begin.clone()).await.unwrap(), Changed::Done);
    }

    let (gate, stalled) = Gate::after(steps, connection).await;
    let save = saving(id, first.version, second);
    let mut call = Box::pin(async {
        match verb {
            Verb::Begin => stalled.begin(begin).await,
            Verb::Move | Verb::PutOff => stalled.save(save).await,
            Verb::Finish => stalled.finish(save, record(b"answer")).await,
            Verb::Renew => stalled.renew(id, first.version, NOW).await,
            Verb::Claim => stalled.claim(here, 1, NOW).await.map(|_| Changed::Done),
        }
    });
    if !gate.stalls(&mut call).await {
        return (case, false);
    }
    case.check(store).await;
    match (meanwhile, version_of(store, id).await) {
        (Meanwhile::Crash, _) => return (case, true),
        (Meanwhile::Save, Some(version)) => {
            let saved = store.save(saving(id, version, third)).await;
            assert_eq!(saved.unwrap(), Changed::Done, "{}", case.name);
        }
        _ => {
            let state = case.state(store).await;
            for place in places {
                let claimed = store.claim(place, 9, NOW).await.unwrap();
                let is_due =
                    state.is_some_and(|it| it.next == Next::Due { queue: place, after: NOW });
                assert!(
                    verb == Verb::Renew || claimed.len() == usize::from(is_due),
                    "{}",
                    case.name
                );
            }
        }
    }
    gate.open();
    let changed = call.await.unwrap();
    assert!(changed == Changed::Done || meanwhile == Meanwhile::Save, "{}", case.name);
    case.check(store).await;
    if verb == Verb::Renew {
        assert_eq!(store.claim(here, 9, NOW).await.unwrap(), [id], "{}", case.name);
    }
    gate.repeat().await;
    case.check(store).await;
    (case, true)
}

/// `store` is the other instance. The stalled one takes its steps on `connection`.
async fn cut_every_verb<C: ConnectionLike + Clone + Send + Sync + 'static>(
    store: &RedisStore,
    connection: &C,
    primaries: &[&Redis],
) {
    let mut cases = Vec::new();
    for verb in [Verb::Begin, Verb::Move, Verb::PutOff, Verb::Finish, Verb::Renew, Verb::Claim] {
        for meanwhile in [Meanwhile::Crash, Meanwhile::Claim, Meanwhile::Save] {
            // A claim starts by reading each part of the index.
            let first = if verb == Verb::Claim { 16 } else { 0 };
            for steps in first.. {
                let (case, was_cut) = cut((store, connection), (verb, meanwhile, steps)).await;
                cases.push(case);
                if !was_cut {
                    assert!(steps >= first + 3, "{verb:?} has only {steps} steps");
                    break;
                }
            }
        }
    }
    for case in &cases {
        eventually(&format!("{} heals", case.name), async || case.has_healed(store).await).await;
    }
    delete_all(store, &Vec::from_iter(cases.iter().map(|case| case.id)), primaries).await;
}

/// A rival begins while the first `begin` is stalled, or after it has died.
async fn cut_a_begin_with_a_subject<C: ConnectionLike + Clone + Send + Sync + 'static>(
    store: &RedisStore,
    connection: &C,
    primaries: &[&Redis],
) {
    let race = async |(steps, dies, was_held): (usize, bool, bool)| {
        let subject = new_key();
        let [mut earlier, first, rival] = [(); 3].map(|()| beginning(due(1, HOUR), Some(subject)));
        earlier.state.holds_subject = false;
        if was_held {
            assert_eq!(store.begin(earlier.clone()).await.unwrap(), Changed::Done);
        }
        let last = async || {
            let loaded = store.load(Which::Subject(subject), Source::Primary).await.unwrap();
            loaded.map(|loaded| loaded.stored.position.id)
        };
        let (gate, stalled) = Gate::after(steps, connection).await;
        let mut call = pin!(stalled.begin(first.clone()));
        let is_stalled = gate.stalls(&mut call).await;
        let has_begun = version_of(store, first.id).await.is_some();
        let expected = if has_begun { Some(first.id) } else { was_held.then_some(earlier.id) };
        assert_eq!(last().await, expected, "{steps}");

        let outcome = |wins| if wins { Changed::Done } else { Changed::SubjectTaken };
        assert_eq!(store.begin(rival.clone()).await.unwrap(), outcome(!has_begun), "{steps}");
        if is_stalled && !dies {
            gate.open();
            assert_eq!(call.await.unwrap(), outcome(has_begun), "{steps}");
            gate.repeat().await;
        }
        let (winner, loser) = if has_begun { (first.id, rival.id) } else { (rival.id, first.id) };
        assert_eq!((last().await, version_of(store, loser).await), (Some(winner), None), "{steps}");
        ([earlier.id, winner], is_stalled)
    };
    let kinds = [(false, false), (false, true), (true, false), (true, true)];
    let mut ids = Vec::new();
    for steps in 0.. {
        let raced = join_all(kinds.map(|(dies, was_held)| race((steps, dies, was_held)))).await;
        ids.extend(raced.iter().flat_map(|(ids, _)| *ids));
        if raced.iter().all(|(_, is_stalled)| !is_stalled) {
            assert!(steps >= 7, "`begin` has only {steps} steps");
            break;
        }
    }
    delete_all(store, &ids, primaries).await;
}

#[tokio::test]
async fn a_cluster_keeps_the_contract_wherever_a_call_is_cut() {
    let cluster = Deployment::cluster().await;
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let client = redis::cluster::ClusterClient::new([cluster.shards[0].primary.url()]).unwrap();
    let connection = client.get_async_connection().await.unwrap();
    let primaries = Vec::from_iter(cluster.shards.iter().map(|shard| &shard.primary));
    cut_every_verb(&store, &connection, &primaries).await;
    cut_a_begin_with_a_subject(&store, &connection, &primaries).await;
}

#[tokio::test]
async fn an_instance_that_writes_at_once_shares_a_server_with_one_that_is_cut() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let connection = redis.connection().await.unwrap();
    cut_every_verb(&store, &connection, &[&redis]).await;
    cut_a_begin_with_a_subject(&store, &connection, &[&redis]).await;
}

/// The server keeps a cancelled ticket for a minute, by its own clock.
#[tokio::test]
async fn a_begin_that_outlasts_the_record_of_its_cancellation_is_still_queued() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    // This loads the script, which would otherwise take a command of its own.
    assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), []);
    let (gate, stalled) = Gate::after(1, &redis.connection().await.unwrap()).await;
    let begin = beginning(due(1, NOW), None);
    let mut call = pin!(stalled.begin(begin.clone()));
    assert!(gate.stalls(&mut call).await);
    assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), []);
    assert_eq!(redis.run("DBSIZE").await, Ok(1));

    tokio::time::sleep(Duration::from_secs(45)).await;
    let is_empty = async || (redis.run("DBSIZE").await == Ok(0)).then_some(());
    eventually("the cancellation has expired", is_empty).await;
    gate.open();
    assert_eq!(call.await.unwrap(), Changed::Done);
    assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), [begin.id]);
}
