//! What operations cost one server, and how they fare when it is full, lags or refuses.

use futures_util::future::join_all;
use idem_runtime::{
    RedisStore, Store,
    store::{
        Operations, Source,
        operations::{Among, Changed, Next, OperationId, Which},
    },
    testing::probe::{Known, record},
};
use idem_tests::{Link, Proxy, Redis, eventually, free_port};
use redis::cluster_routing::Slot;

use super::{
    HOUR, NOW, begin_all, beginning, delete_all, due, id_in, middle_of, new_key, saving, state,
};
use crate::redis::replicas::Pair;

/// Makes twelve calls, with every verb among them.
async fn live_a_life(store: &RedisStore) -> OperationId {
    let (place, subject) = (rand::random(), new_key());
    let begin = beginning(due(place, HOUR), Some(subject));
    let (id, first, second) = (begin.id, begin.state.version, due(place, NOW));
    let finish = saving(id, second.version, state(Next::Deleted { after: HOUR }));
    assert_eq!(store.begin(begin).await.unwrap(), Changed::Done);
    let append = store.append(first, Known { id, version: first }.checkpoint(0, b"one"));
    assert_eq!(append.await.unwrap(), Changed::Done);
    assert_eq!(store.renew(id, first, HOUR / 2).await.unwrap(), Changed::Done);
    assert_eq!(store.save(saving(id, first, second)).await.unwrap(), Changed::Done);
    assert!(store.next_due(place).await.unwrap().is_some());
    assert_eq!(store.claim(place, 9, HOUR).await.unwrap(), [id]);
    assert_eq!(store.find(Among::List(place), None, 9).await.unwrap().len(), 1);
    assert_eq!(store.count(place).await.unwrap(), 1);
    for which in [Which::Id(id), Which::Key(id.key), Which::Subject(subject)] {
        assert_eq!(store.load(which, Source::Any).await.unwrap().unwrap().checkpoints, ["one"]);
    }
    assert_eq!(store.finish(finish, record(b"answer")).await.unwrap(), Changed::Done);
    id
}

#[tokio::test]
async fn each_verb_is_one_round_trip() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let store = RedisStore::connect(&(proxy.reroute(&redis.url()) + "?replicas=0")).await.unwrap();
    // The first life loads the scripts, and a sweep may fall into any other.
    let mut counts = Vec::new();
    while counts.last() != Some(&12) {
        assert!(counts.len() < 30, "twelve calls took {counts:?} round trips");
        let before = proxy.requests();
        live_a_life(&store).await;
        counts.push(proxy.requests() - before);
    }
}

#[tokio::test]
async fn each_part_of_the_index_is_in_the_middle_of_the_slots_that_it_serves() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    for part in 0..16 {
        begin_all(&store, &[id_in(part)], &due(1, HOUR)).await;
        let keys: Vec<Vec<u8>> = redis.run("KEYS idempotency:index:*").await.unwrap();
        assert!(!keys.is_empty());
        assert!(keys.iter().all(|key| Slot::for_key(key) == middle_of(part)), "{part}");
        let () = redis.run("FLUSHALL SYNC").await.unwrap();
    }
}

#[tokio::test]
async fn only_renewals_use_their_connection_on_a_server_with_slots() {
    let slots = format!("cluster-enabled yes\ncluster-port {}", free_port());
    let redis = Redis::configured(&format!("rename-command INFO \"\"\n{slots}")).await;
    let () = redis.run("CLUSTER ADDSLOTSRANGE 0 16383").await.unwrap();
    redis.until_it_says("CLUSTER INFO", "cluster_state:ok").await;
    let store = RedisStore::connect(&(redis.url() + "?replicas=0")).await.unwrap();
    let writers = async || {
        let clients: String = redis.run("CLIENT LIST").await.unwrap();
        clients.matches(" cmd=eval").count()
    };
    let begin = beginning(due(1, HOUR), None);
    let (id, version) = (begin.id, begin.state.version);
    assert_eq!(store.begin(begin).await.unwrap(), Changed::Done);
    assert_eq!(writers().await, 1);
    assert_eq!(store.renew(id, version, HOUR).await.unwrap(), Changed::Done);
    assert_eq!(writers().await, 2);
}

#[tokio::test]
async fn renewals_and_large_writes_have_connections_of_their_own() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let begin = beginning(due(1, HOUR), None);
    let (id, version) = (begin.id, begin.state.version);
    // One of the clients is the one that asks.
    assert_eq!(store.begin(begin).await.unwrap(), Changed::Done);
    redis.until_it_says("INFO clients", "connected_clients:2\r").await;
    assert_eq!(store.renew(id, version, HOUR).await.unwrap(), Changed::Done);
    redis.until_it_says("INFO clients", "connected_clients:3\r").await;
    let append = store.append(version, Known { id, version }.checkpoint(0, &[7; 9000]));
    assert_eq!(append.await.unwrap(), Changed::Done);
    redis.until_it_says("INFO clients", "connected_clients:4\r").await;
}

#[tokio::test]
async fn a_full_server_takes_every_write_and_is_swept() {
    let redis = Redis::start().await;
    let at_once = RedisStore::connect(&redis.url()).await.unwrap();
    let in_steps = RedisStore::from_connection(redis.connection().await.unwrap()).await.unwrap();
    let () = redis.run("CONFIG SET maxmemory 1").await.unwrap();
    let ids = [live_a_life(&at_once).await, live_a_life(&in_steps).await];
    delete_all(&at_once, &ids, &[&redis]).await;
}

#[tokio::test]
async fn a_sweep_deletes_only_what_is_due_and_leaves_only_the_records() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let mut ids = join_all((0..600).map(|_| live_a_life(&store))).await;
    let (kept, subject) = (ids[0], new_key());
    let mut again = beginning(state(Next::Deleted { after: NOW }), Some(subject));
    (again.id, again.replaces) = (OperationId { number: 2, ..kept }, Some("answer".into()));
    again.checkpoints.bodies = vec![[1].into(), [].into()];
    assert_eq!(store.begin(again).await.unwrap(), Changed::Done);
    let latest = async || {
        let loaded = store.load(Which::Key(kept.key), Source::Primary).await.unwrap();
        (loaded.unwrap().stored.position.id == kept).then_some(())
    };
    eventually("the later operation is deleted", latest).await;
    assert_eq!(store.load(Which::Subject(subject), Source::Primary).await.unwrap(), None);

    let (mut records, mut cursor) = (Vec::new(), None);
    loop {
        let page = store.index().unwrap().records(cursor).await.unwrap();
        records.extend(page.heads.into_iter().map(|(key, _)| key));
        let Some(next) = page.next else { break };
        cursor = Some(next);
    }
    ids.sort();
    records.sort();
    records.dedup();
    assert!(records.iter().eq(ids.iter().map(|id| &id.key)));

    delete_all(&store, &ids, &[&redis]).await;
    assert_eq!(redis.run("DBSIZE").await, Ok(ids.len()));
}

#[tokio::test]
async fn a_resend_is_done_only_once_the_replicas_have_its_first_send() {
    let pair = Pair::start().await;
    let url = pair.url.replace("?replicas=1", "?replicas=0");
    let (hasty, store) = (RedisStore::connect(&url).await, RedisStore::connect(&pair.url).await);
    let (hasty, store) = (hasty.unwrap(), store.unwrap());
    let begin = beginning(due(1, NOW), None);
    let (id, version) = (begin.id, begin.state.version);
    let save = saving(id, version, due(1, NOW));
    let finish = saving(id, save.state.version, due(1, NOW));
    let send = async |store: &RedisStore, verb| match verb {
        "begin" => store.begin(begin.clone()).await,
        "append" => store.append(version, Known { id, version }.checkpoint(0, b"one")).await,
        "renew" => store.renew(id, version, HOUR).await,
        "save" => store.save(save.clone()).await,
        _ => store.finish(finish.clone(), record(b"answer")).await,
    };
    for verb in ["begin", "append", "renew", "save", "finish"] {
        pair.replication.set(Link::Stalled);
        assert_eq!(send(&hasty, verb).await.unwrap(), Changed::Done);
        assert!(send(&store, verb).await.is_err(), "{verb}");
        pair.replication.set(Link::Open);
        let resend = async || send(&store, verb).await.ok();
        assert_eq!(eventually("the resend is confirmed", resend).await, Changed::Done);
    }
}

#[tokio::test]
async fn operations_go_on_when_their_server_is_split_into_slots() {
    let mut redis = Redis::configured("rename-command INFO \"\"").await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let before = beginning(due(1, NOW), Some(new_key()));
    assert_eq!(store.begin(before.clone()).await.unwrap(), Changed::Done);
    let () = redis.run("SAVE").await.unwrap();
    redis.configure(&format!("cluster-enabled yes\ncluster-port {}", free_port()));
    redis.restart().await;
    // It has given itself the slots in which it found keys.
    let owned: Vec<Vec<redis::Value>> = redis.run("CLUSTER SLOTS").await.unwrap();
    let end = |value| redis::from_redis_value_ref::<u16>(value).unwrap();
    let is_free = |slot: &u16| !owned.iter().any(|it| (end(&it[0])..=end(&it[1])).contains(slot));
    let free = Vec::from_iter((0..16384).filter(is_free));
    let () = redis.query(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(free)).await.unwrap();
    redis.until_it_says("CLUSTER INFO", "cluster_state:ok").await;

    let rival = beginning(due(1, NOW), before.subject);
    let send = async || store.begin(rival.clone()).await.ok();
    assert_eq!(eventually("it has reconnected", send).await, Changed::SubjectTaken);
    assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), [before.id]);
    live_a_life(&store).await;
}

#[tokio::test]
async fn no_operation_begins_without_the_rights_that_it_will_need() {
    let redis = Redis::configured("user app on >hunter2 ~idempotency:* +@all -persist").await;
    let store = RedisStore::connect(&redis.url().replace("://", "://app:hunter2@")).await.unwrap();
    let refusal = store.begin(beginning(due(1, NOW), None)).await.unwrap_err().to_string();
    assert!(refusal.contains("may not run PERSIST") && refusal.contains("PEXPIREAT"), "{refusal}");
    assert_eq!(redis.run("DBSIZE").await, Ok(0));
}

/// Run it with `--nocapture` for the figures in docs/stores.md.
#[tokio::test]
async fn an_operation_takes_little_memory() {
    const COUNT: usize = 10_000;
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let used = async || {
        let report: String = redis.run("INFO memory").await.unwrap();
        let bytes = report.lines().find_map(|line| line.strip_prefix("used_memory:"));
        bytes.unwrap().parse::<usize>().unwrap()
    };
    for (has_names, most) in [(false, 1500), (true, 2000)] {
        let end = async |_| {
            let mut begin = beginning(due(1, HOUR), has_names.then(new_key));
            begin.checkpoints.bodies = vec![[1; 100].into(); 3];
            begin.state.tags = has_names.then(|| vec![rand::random()]);
            let mut ended = state(Next::Deleted { after: HOUR });
            (ended.body, ended.list) = ([7; 400].into(), Some(2));
            let (id, save) = (begin.id, saving(begin.id, begin.state.version, ended));
            assert_eq!(store.begin(begin).await.unwrap(), Changed::Done);
            assert_eq!(store.finish(save, record(b"a")).await.unwrap(), Changed::Done);
            assert!(store.remove(id.key, b"").await.unwrap());
        };
        let () = redis.run("FLUSHALL SYNC").await.unwrap();
        let before = used().await;
        for _ in 0..COUNT / 50 {
            join_all((0..50).map(end)).await;
        }
        let each = (used().await - before) / COUNT;
        println!("{each} bytes for an ended operation; with a tag and a subject: {has_names}");
        assert!(each < most, "{each}");
    }
}
