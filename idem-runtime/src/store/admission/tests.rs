use futures_util::{FutureExt, future::BoxFuture};

use super::*;

const PATIENCE: Duration = Duration::from_secs(30);

type Waiter<'a> = BoxFuture<'a, Result<Place, TurnedAway>>;

fn up_to(waiters: usize) -> Load {
    Load { jobs: waiters, bytes: 100 }
}

fn line_up<'a>(queue: &'a Queue, waiters: &[(Priority, u8)]) -> Vec<Waiter<'a>> {
    let join = |&(priority, caller): &(Priority, u8)| {
        let mut waiter = queue.enter(priority, Caller([caller; 8]), 0).boxed();
        assert!((&mut waiter).now_or_never().is_none());
        waiter
    };
    waiters.iter().map(join).collect()
}

/// The places in `waiters` in the order in which a free place serves them.
fn served(waiters: Vec<Waiter<'_>>) -> Vec<usize> {
    let mut waiting: Vec<_> = waiters.into_iter().enumerate().collect();
    let mut served = Vec::new();
    while let Some(at) = waiting.iter_mut().position(|(_, it)| it.now_or_never().is_some()) {
        served.push(waiting.remove(at).0);
    }
    served
}

async fn order(waiters: &[(Priority, u8)]) -> Vec<usize> {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let first = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let waiters = line_up(&queue, waiters);
    drop(first);
    served(waiters)
}

#[tokio::test]
async fn outcomes_go_first_and_new_keys_last() {
    let waiters = [(Priority::New, 1), (Priority::Begun, 1), (Priority::Outcome, 1)];
    assert_eq!(order(&waiters).await, [2, 1, 0]);
}

#[tokio::test]
async fn callers_take_turns() {
    let waiters = [1, 1, 1, 2, 2, 3].map(|caller| (Priority::New, caller));
    assert_eq!(order(&waiters).await, [0, 3, 5, 1, 4, 2]);
}

#[tokio::test]
async fn a_caller_who_comes_late_gets_no_turns_for_the_rounds_that_it_missed() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let mut held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = line_up(&queue, &[(Priority::New, 1); 4]);
    for _ in 0..2 {
        drop(held);
        held = waiters.remove(0).await;
    }
    waiters.extend(line_up(&queue, &[(Priority::New, 2); 2]));
    drop(held);
    assert_eq!(served(waiters), [0, 2, 1, 3]);
}

#[tokio::test]
async fn a_waiter_that_leaves_costs_its_caller_no_turn() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = line_up(&queue, &[(Priority::New, 1); 2]);
    drop(waiters.pop());
    waiters.extend(line_up(&queue, &[1, 2, 2].map(|caller| (Priority::New, caller))));
    drop(held);
    assert_eq!(served(waiters), [0, 2, 1, 3]);
}

/// Lines up two waiters of one caller. Each then times out and comes again, five times over.
fn retrying(queue: &Queue, caller: u8) -> Vec<Waiter<'_>> {
    let mut waiters = line_up(queue, &[(Priority::New, caller); 2]);
    for _ in 0..10 {
        drop(waiters.remove(0));
        waiters.extend(line_up(queue, &[(Priority::New, caller)]));
    }
    waiters
}

#[tokio::test]
async fn a_caller_whose_clients_time_out_and_retry_keeps_its_turns() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = retrying(&queue, 1);
    waiters.extend(line_up(&queue, &[(Priority::New, 2); 3]));
    drop(held);
    assert_eq!(served(waiters), [0, 2, 1, 3, 4]);
}

#[tokio::test]
async fn a_full_queue_does_not_count_the_waiters_that_have_left() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(5));
    let _held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let _waiters = (retrying(&queue, 1), line_up(&queue, &[(Priority::New, 2); 3]));
    let more = queue.enter(Priority::New, Caller([2; 8]), 0).now_or_never();
    assert_eq!(more.map(Result::err), Some(Some(TurnedAway::QueueFull)));
}

#[tokio::test]
async fn it_is_behind_once_more_begun_work_waits_than_it_has_places() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let _held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = line_up(&queue, &[(Priority::New, 1); 2]);
    let behind = [(); 3].map(|()| {
        waiters.extend(line_up(&queue, &[(Priority::Begun, 1)]));
        queue.is_behind_on_begun_work()
    });
    assert_eq!(behind, [false, true, true]);
}

#[tokio::test]
async fn a_duplicate_is_known_only_while_its_key_holds_a_place_and_none_is_free() {
    let (queue, id) =
        (Queue::new("test", Places::Fixed(2), PATIENCE, up_to(100)), RecordId::random());
    let enter = async || queue.enter(Priority::New, Caller::NOBODY, 0).await.unwrap();
    let holder = enter().await.holding(id);
    assert!(!queue.is_full_and_holds(id));
    let _other = enter().await;
    assert!(queue.is_full_and_holds(id) && !queue.is_full_and_holds(RecordId::random()));
    drop(holder);
    let _next = enter().await;
    assert!(!queue.is_full_and_holds(id));
}

#[tokio::test]
async fn recovery_gets_one_place_in_four() {
    let mut waiters = vec![(Priority::Recovery, 0); 2];
    waiters.extend([(Priority::Outcome, 1); 7]);
    assert_eq!(order(&waiters).await, [2, 3, 4, 0, 5, 6, 7, 1, 8]);
}

#[tokio::test]
async fn a_full_queue_turns_away_the_caller_with_the_most_waiting() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(3));
    let _held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut noisy = line_up(&queue, &[(Priority::New, 1); 3]);
    let more = queue.enter(Priority::New, Caller([1; 8]), 0).await;
    assert_eq!(more.err(), Some(TurnedAway::QueueFull));
    let _others = line_up(&queue, &[(Priority::New, 2), (Priority::Begun, 1)]);
    let ended = noisy.iter_mut().map(|it| it.now_or_never().map(Result::err));
    assert_eq!(ended.collect::<Vec<_>>(), [None, None, Some(Some(TurnedAway::QueueFull))]);
}

#[tokio::test]
async fn too_many_bytes_cost_the_heaviest_caller_its_largest_waiter_but_never_a_lone_one() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(100));
    let _held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let turned_away = |arrivals: &[(u8, usize)]| {
        let enter = |&(caller, bytes): &(u8, usize)| {
            let entering = queue.enter(Priority::New, Caller([caller; 8]), bytes);
            let waiter = entering.map(Result::err).shared();
            waiter.clone().now_or_never();
            waiter
        };
        let waiters: Vec<_> = arrivals.iter().map(enter).collect();
        waiters.iter().map(|it| it.clone().now_or_never().is_some()).collect::<Vec<_>>()
    };
    assert_eq!(turned_away(&[(1, 30), (1, 20), (2, 40), (3, 11)]), [true, false, false, false]);
    assert_eq!(turned_away(&[(1, 50), (2, 50), (3, 50)]), [false, false, true]);
    assert_eq!(turned_away(&[(1, 500)]), [false]);
    assert!(queue.0.state.lock().classes[&Priority::New].is_clear());
}

#[tokio::test(start_paused = true)]
async fn only_a_new_request_runs_out_of_patience() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(3));
    let held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = line_up(&queue, &[(Priority::Begun, 1), (Priority::New, 1)]);
    assert_eq!(waiters.remove(1).await.err(), Some(TurnedAway::WaitedTooLong));
    drop(held);
    assert!(waiters.remove(0).await.is_ok());
}

#[tokio::test]
async fn a_waiter_that_leaves_passes_its_place_on() {
    let queue = Queue::new("test", Places::Fixed(1), PATIENCE, up_to(3));
    let held = queue.enter(Priority::New, Caller::NOBODY, 0).await;
    let mut waiters = line_up(&queue, &[(Priority::New, 1); 3]);
    drop(waiters.remove(0));
    drop(held);
    drop(waiters.remove(0));
    drop(waiters.remove(0).await.unwrap());
    let state = queue.0.state.lock();
    assert_eq!((state.free, state.classes[&Priority::New].is_clear()), (1, true));
}

const TIMEOUT: Duration = Duration::from_secs(2);

fn take_all(queue: &Queue) -> Vec<Place> {
    std::iter::from_fn(|| queue.enter(Priority::New, Caller::NOBODY, 0).now_or_never()?.ok())
        .collect()
}

fn elastic() -> Queue {
    Queue::new("test", Places::AtLeast(8), PATIENCE, up_to(9))
}

fn answer(queue: &Queue, place: Place, millis: u64) {
    queue.note_answer(Some((place, Duration::from_millis(millis))), TIMEOUT);
}

/// How many places it has, after all were taken and each was answered in this time.
fn places_after(queue: &Queue, millis: u64) -> usize {
    take_all(queue).into_iter().for_each(|place| answer(queue, place, millis));
    queue.0.state.lock().free
}

#[tokio::test]
async fn only_an_elastic_queue_grows_and_only_while_answers_are_quick() {
    assert_eq!(places_after(&Queue::new("test", Places::Fixed(8), PATIENCE, up_to(9)), 1), 8);
    let queue = elastic();
    assert_eq!([1, 100, 101, 1].map(|millis| places_after(&queue, millis)), [14, 20, 8, 14]);
    drop(take_all(&queue));
    assert_eq!(take_all(&queue).len(), 8);
}

#[tokio::test]
async fn a_distant_store_is_quick_for_eight_round_trips_within_a_quarter_of_the_timeout() {
    for times in [[40, 320, 321], [200, 500, 501]] {
        let queue = elastic();
        assert_eq!(times.map(|millis| places_after(&queue, millis)), [14, 20, 8]);
    }
}

#[tokio::test]
async fn an_elastic_queue_grows_no_further_than_its_load_needs() {
    let queue = elastic();
    for _ in 0..100 {
        answer(&queue, queue.enter(Priority::New, Caller::NOBODY, 0).await.unwrap(), 1);
    }
    assert_eq!(take_all(&queue).len(), 8);
}

#[tokio::test(start_paused = true)]
async fn an_answer_without_a_place_makes_room_and_does_not_end_the_silence() {
    let queue = elastic();
    let (_hanging, silent_since) = (take_all(&queue), queue.last_answer());
    tokio::time::sleep(TIMEOUT).await;
    queue.note_answer(None, TIMEOUT);
    answer(&queue, Place::UNLIMITED, 1);
    assert_eq!((take_all(&queue).len(), queue.last_answer()), (GROWTH, silent_since));
}
