//! A store with a queue in front of it.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Refusal, StoreError,
    store::{Admission, Priority},
};
use tokio::time::Instant;

use super::scripted::{Fault, Scripted, answer, release};
use crate::harness::Logs;

const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::test(start_paused = true)]
async fn a_request_waits_past_store_timeout_while_the_store_answers_those_in_front() {
    let ((store, idempotency), start) = (Scripted::new(), Instant::now());
    store.queue_with(Admission::new(1, 1, PATIENCE));
    store.on_claims(Fault::DelayReply(1000));
    let answers = join_all((0..5).map(|key| answer(idempotency.once("work", key), "done"))).await;
    assert_eq!(answers, vec![Ok("done".into()); 5]);
    assert!(start.elapsed() >= Duration::from_secs(5));
}

#[tokio::test(start_paused = true)]
async fn a_busy_store_is_asked_until_patience_runs_out_and_its_cause_is_logged() {
    let ((store, idempotency), logs, start) = (Scripted::new(), Logs::capture(), Instant::now());
    store.queue_with(Admission::new(1, 1, PATIENCE));
    store.on_claims(Fault::Fail(|| StoreError::Busy("the file is locked".into())));
    assert_eq!(answer(idempotency.once("work", 1), "first").await, Err(Refusal::Overloaded));
    assert_eq!(start.elapsed().as_secs(), PATIENCE.as_secs());
    logs.have(&["WARN", "refused new work", "the file is locked"]);
}

#[tokio::test(start_paused = true)]
async fn a_takeover_does_not_queue_as_a_new_request_twice() {
    let (store, idempotency) = Scripted::new();
    release(&store.healthy()).await;
    answer(idempotency.once("work", 1), "again").await.unwrap();
    let priorities: Vec<_> = store.sent(b'r').iter().map(|sent| sent.priority).collect();
    assert_eq!(priorities, [Priority::New, Priority::Begun]);
}
