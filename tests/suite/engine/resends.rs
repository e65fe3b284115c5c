//! When a call that failed is sent again, within `store_timeout`.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use idem_runtime::{Refusal, StoreError};
use tokio::time::Instant;

use super::scripted::{DOWN, Fault, REJECTED, Scripted, answer, release};

#[tokio::test(start_paused = true)]
async fn a_claim_that_the_store_rejects_is_refused_at_once() {
    let ((store, idempotency), start) = (Scripted::new(), Instant::now());
    store.on_claims(REJECTED);
    assert_eq!(answer(idempotency.once("work", 1), "first").await, Err(Refusal::StoreUnavailable));
    assert_eq!((store.writes_of(0), start.elapsed()), (1, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_not_sent_again_if_the_deadline_might_cut_it_short() {
    let (store, idempotency) = Scripted::new();
    // Another 800 ms would leave less than a quarter of the two seconds to spare.
    store.on_claims(Fault::FailAfter(800, || StoreError::Unreachable("down".into())));
    assert_eq!(answer(idempotency.once("work", 1), "first").await, Err(Refusal::StoreUnavailable));
    assert_eq!(store.writes_of(0), 1);
}

#[tokio::test(start_paused = true)]
async fn the_refusal_follows_the_last_resend_without_a_pause() {
    let ((store, idempotency), last) = (Scripted::new(), Arc::new(Mutex::new(None)));
    let noted = Arc::clone(&last);
    store.on_writes(move |_| {
        *noted.lock().unwrap() = Some(Instant::now());
        DOWN
    });
    assert_eq!(answer(idempotency.once("work", 1), "first").await, Err(Refusal::StoreUnavailable));
    assert!(store.writes_of(0) > 1);
    assert_eq!(*last.lock().unwrap(), Some(Instant::now()));
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_sent_again_before_its_response_leaves() {
    let (store, idempotency) = Scripted::new();
    store.on_next(b'a', [DOWN, DOWN]);
    answer(idempotency.once("work", 1), "first").await.unwrap();
    assert_eq!(answer(idempotency.once("work", 1), "again").await.unwrap(), "first");
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_was_lost_is_recognized_by_its_resend() {
    let (store, idempotency) = Scripted::new();
    store.on_next(b'r', [Fault::LoseReply]);
    assert_eq!(answer(idempotency.once("work", 1), "first").await.unwrap(), "first");
}

#[tokio::test(start_paused = true)]
async fn a_resend_that_takes_a_key_over_leaves_nothing_to_withdraw() {
    let (store, idempotency) = Scripted::new();
    release(&idempotency).await;
    store.on_next(b'r', [Fault::LoseReply]);
    assert_eq!(answer(idempotency.once("work", 1), "again").await.unwrap(), "again");
    idempotency.drain().await;
    assert_eq!(store.removals(), 0);
}
