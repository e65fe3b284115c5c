//! Claims and listings, where the index says too much or a shard does not answer.

use std::time::Duration;

use idem_runtime::{
    RedisStore,
    store::{
        Operations,
        operations::{Among, Changed, OperationId, State},
    },
};
use idem_tests::{Redis, eventually};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, NOW, begin_all, beginning_of, due,
    faults::{Command, Counter, Fault, faulty, refusing},
    id_in, new_id, saving, unswept, version_of,
};

/// Longer than a call waits for a shard that it can do without.
const SLOW: Duration = Duration::from_millis(700);

/// Begins an operation in each of these parts. They fall due in queue 1 in that order.
async fn queue_up<const N: usize>(redis: &Redis, parts: [u16; N]) -> [OperationId; N] {
    let (store, ids) = (RedisStore::connect(&redis.url()).await.unwrap(), parts.map(id_in));
    for id in ids {
        begin_all(&store, &[id], &due(1, NOW)).await;
        sleep(Duration::from_millis(2)).await;
    }
    ids
}

/// Saves a state, and leaves the hints of the old one in the index.
async fn save_unsettled(redis: &Redis, id: OperationId, state: State) {
    let store = refusing(redis, |command| command.is("settle")).await;
    let save = saving(id, version_of(&store, id).await.unwrap(), state);
    assert_eq!(store.save(save).await.unwrap(), Changed::Done);
}

/// The operations of list 1, read in pages of `size`.
async fn pages(store: &RedisStore, size: usize) -> Vec<OperationId> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = store.find(Among::List(1), after, size).await.unwrap();
        assert!(page.iter().all(|stored| Some(stored.position) > after), "a page goes back");
        ids.extend(page.iter().map(|stored| stored.position.id));
        if page.len() < size {
            return ids;
        }
        after = page.last().map(|stored| stored.position);
    }
}

#[tokio::test]
async fn what_is_due_in_one_part_is_not_hidden_by_what_is_due_later_in_another() {
    let redis = Redis::start().await;
    let store = refusing(&redis, |_| false).await;
    begin_all(&store, &[id_in(0)], &due(1, HOUR)).await;
    queue_up(&redis, [1]).await;
    assert_eq!(store.next_due(1).await.unwrap().unwrap().after, NOW);
}

#[tokio::test]
async fn a_claim_looks_past_stale_hints_and_takes_exactly_its_limit() {
    for can_settle in [true, false] {
        let redis = unswept().await;
        let [stale, first, second, _, _] = queue_up(&redis, [3; 5]).await;
        save_unsettled(&redis, stale, due(1, HOUR)).await;
        let store = refusing(&redis, move |command| !can_settle && command.is("settle")).await;
        assert_eq!(store.claim(1, 2, HOUR).await.unwrap(), [first, second], "{can_settle}");
    }
}

/// A hint that a rival has just taken looks the same as a stale one.
#[tokio::test]
async fn a_claim_that_keeps_meeting_stale_hints_hands_over_what_it_has() {
    let redis = unswept().await;
    let [first, stale @ .., last] = queue_up(&redis, [3; 8]).await;
    for id in stale {
        save_unsettled(&redis, id, due(1, HOUR)).await;
    }
    let store = refusing(&redis, |_| false).await;
    assert_eq!(store.claim(1, 2, HOUR).await.unwrap(), [first]);
    assert_eq!(store.claim(1, 2, HOUR).await.unwrap(), [last]);
}

#[tokio::test]
async fn a_claim_fails_only_if_it_can_take_nothing() {
    let redis = Redis::start().await;
    let [stuck, free] = queue_up(&redis, [0, 1]).await;
    let store = refusing(&redis, move |it| it.is("change") && it.is_about(stuck)).await;
    assert_eq!(store.claim(1, 1, HOUR).await.unwrap(), [free]);
    assert!(store.claim(1, 1, HOUR).await.is_err());
}

#[tokio::test]
async fn a_silent_part_does_not_hold_up_the_work_of_the_others() {
    let redis = Redis::start().await;
    let ids = queue_up(&redis, [1]).await;
    let store = faulty(&redis, 0, |it| it.goes_to(0).then_some(Fault::Delay(HOUR))).await;
    let work = async {
        assert_eq!(store.next_due(1).await.unwrap().unwrap().after, NOW);
        assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), ids);
    };
    timeout(Duration::from_secs(8), work).await.expect("it waits for the silent part");
}

#[tokio::test]
async fn a_slow_shard_is_waited_for_if_no_other_has_work() {
    let (redis, loads) = (Redis::start().await, Counter::default());
    let ids = queue_up(&redis, [0]).await;
    let counter = loads.clone();
    let store = faulty(&redis, 0, move |it| {
        let is_slow = counter.count(it.is("load")) || it.is("hints") && it.goes_to(0);
        is_slow.then_some(Fault::Delay(SLOW))
    })
    .await;
    assert_eq!(store.next_due(1).await.unwrap().unwrap().after, NOW);
    assert_eq!(store.claim(1, 9, HOUR).await.unwrap(), ids);
    assert_eq!(loads.get(), 1, "it gave up on the shard and asked again");
}

#[tokio::test]
async fn a_claim_gets_past_the_long_backlog_of_a_dead_shard_in_a_few_strides() {
    let (redis, refusals) = (Redis::start().await, Counter::default());
    let backlog = Vec::from_iter((0..1100).map(|_| new_id()));
    begin_all(&RedisStore::connect(&redis.url()).await.unwrap(), &backlog, &due(1, NOW)).await;
    sleep(Duration::from_millis(2)).await;
    let [alive] = queue_up(&redis, [0]).await;
    let counter = refusals.clone();
    let store = refusing(&redis, move |it| counter.count(it.is("load") && !it.is_about(alive)));
    assert_eq!(store.await.claim(1, 2, HOUR).await.unwrap(), [alive]);
    assert!(refusals.get() < 5 * backlog.len(), "{}", refusals.get());
}

/// Each look would wait for a shard that is silent, and a third could use up the store's timeout.
#[tokio::test]
async fn a_small_claim_gets_past_a_short_backlog_of_a_dead_shard_in_two_looks() {
    let (redis, looks) = (Redis::start().await, Counter::default());
    let [.., alive] = queue_up(&redis, [0; 100]).await;
    let counter = looks.clone();
    let store = refusing(&redis, move |it| {
        counter.count(it.is("hints") && it.goes_to(0));
        it.is("load") && !it.is_about(alive)
    })
    .await;
    // This loads the script, which would otherwise make the first look count twice.
    assert!(version_of(&store, alive).await.is_some());
    assert_eq!(store.claim(1, 4, HOUR).await.unwrap(), [alive]);
    assert_eq!(looks.get(), 2);
}

#[tokio::test]
async fn pages_have_each_operation_once_and_in_order_after_writes_were_cut_short() {
    let redis = unswept().await;
    let at_once = RedisStore::connect(&redis.url()).await.unwrap();
    let in_steps = refusing(&redis, |_| false).await;
    let ids = [(); 9].map(|()| new_id());
    for (id, hours) in ids.into_iter().zip((1..=9).rev()) {
        let mut begin = beginning_of(id, due(1, HOUR));
        begin.age = HOUR * hours;
        assert_eq!(at_once.begin(begin).await.unwrap(), Changed::Done);
    }
    // Three leave the list but keep their hints. Two stay, and their hints lose their place.
    for (index, list) in [(1, 2), (2, 2), (5, 2), (0, 1), (7, 1)] {
        save_unsettled(&redis, ids[index], due(list, HOUR)).await;
    }
    for store in [&at_once, &in_steps] {
        for size in 1..=7 {
            assert_eq!(pages(store, size).await, [0, 3, 4, 6, 7, 8].map(|it| ids[it]), "{size}");
        }
    }
}

#[tokio::test]
async fn a_page_can_be_longer_than_one_script_reads() {
    let redis = Redis::start().await;
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let mut ids = Vec::from_iter((0..1010).map(|_| new_id()));
    begin_all(&store, &ids, &due(1, HOUR)).await;
    let mut found = pages(&store, 1005).await;
    found.sort();
    ids.sort();
    assert!(found == ids, "{} were found", found.len());
}

#[tokio::test]
async fn listings_send_few_reads_at_a_time_and_hold_up_no_write() {
    let (redis, loads) = (Redis::start().await, Counter::default());
    let ids = Vec::from_iter((0..100).map(|_| new_id()));
    begin_all(&RedisStore::connect(&redis.url()).await.unwrap(), &ids, &due(1, HOUR)).await;
    let counter = loads.clone();
    let stall = move |it: &Command| counter.count(it.is("load")).then_some(Fault::Delay(HOUR));
    let store = faulty(&redis, 0, stall).await;
    let write = async {
        eventually("the loads have started", async || (loads.get() >= 32).then_some(())).await;
        begin_all(&store, &[new_id()], &due(2, HOUR)).await;
    };
    tokio::select! {
        _ = store.find(Among::List(1), None, 100) => panic!("a listing has done without its loads"),
        _ = store.find(Among::Tag(1), None, 100) => panic!("a search has done without its loads"),
        () = write => assert_eq!(loads.get(), 32),
    }
}
