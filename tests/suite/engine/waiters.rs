//! Duplicates that stand in line for a response.

use std::{pin::pin, time::Duration};

use futures_util::future::poll_immediate;
use idem_runtime::{Idempotency, Once, Refusal};
use tokio::time::{Instant, sleep, timeout};

use super::scripted::{Scripted, answer};

const SECOND: Duration = Duration::from_secs(1);

/// Leaves work running without its caller. It ends within a second.
async fn start(once: Once, text: &'static str) {
    let work = once.run(async move {
        sleep(SECOND).await;
        Ok::<_, ()>(text.to_owned())
    });
    timeout(SECOND / 10, work).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_waiter_never_gets_the_answer_of_an_earlier_use_of_its_key() {
    let idempotency = Idempotency::default();
    let once = || idempotency.once("work", 1).ttl(SECOND).wait(60 * SECOND);
    start(once(), "first").await;
    let (mut front, mut slow) = (pin!(answer(once(), "front")), pin!(answer(once(), "slow")));
    assert_eq!(poll_immediate(&mut front).await, None);
    assert_eq!(poll_immediate(&mut slow).await, None);
    assert_eq!(front.await.unwrap(), "first");

    // The slow waiter is still in line when the key has expired and is used again.
    sleep(2 * SECOND).await;
    start(once(), "second").await;
    let mut late = pin!(answer(once(), "late"));
    assert_eq!(poll_immediate(&mut late).await, None);
    assert_eq!(slow.await.unwrap(), "first");
    assert_eq!(late.await.unwrap(), "second");
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_still_waits_at_the_cap_on_detached_handlers() {
    let idempotency = Idempotency::default().max_detached_handlers(1);
    let once = |key| idempotency.once("work", key).wait(60 * SECOND);
    start(once(1), "first").await;
    assert_eq!(answer(once(2), "new").await, Err(Refusal::Overloaded));
    assert_eq!(answer(once(1), "again").await.unwrap(), "first");
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_that_does_not_wait_costs_one_write_and_one_read() {
    let (store, idempotency) = Scripted::new();
    start(store.healthy().once("work", 1), "first").await;
    assert_eq!(answer(idempotency.once("work", 1), "again").await, Err(Refusal::InProgress));
    assert_eq!((store.writes_of(0), store.reads()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_refused_as_soon_as_its_time_is_up() {
    let idempotency = Idempotency::default();
    start(idempotency.once("work", 1), "first").await;
    let (waiter, since) = (idempotency.once("work", 1).wait(SECOND / 2), Instant::now());
    assert_eq!(answer(waiter, "again").await, Err(Refusal::InProgress));
    assert_eq!(since.elapsed(), SECOND / 2);
}
