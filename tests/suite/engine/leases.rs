//! Renewals that fail, and claims that are slow.

use std::time::Duration;

use idem_runtime::{Refusal, Steps, store::Priority};
use tokio::time::sleep;

use super::scripted::{DENIED, Fault, Scripted, answer};

#[tokio::test(start_paused = true)]
async fn failed_renewals_back_off_but_save_the_lease_if_the_store_returns_in_time() {
    let (store, idempotency) = Scripted::new();
    tokio::spawn(idempotency.once("work", 1).run(std::future::pending::<Result<String, ()>>()));
    sleep(Duration::from_secs(1)).await;
    store.on_claims(DENIED);
    sleep(Duration::from_secs(24)).await;
    assert!(store.writes_of(0) < 20, "{}", store.writes_of(0));
    store.heal();
    // The claim's own lease has ended by now.
    sleep(Duration::from_secs(6)).await;
    assert_eq!(answer(idempotency.once("work", 1), "again").await, Err(Refusal::InProgress));
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_never_renewed_ends_on_time() {
    let (store, idempotency) = Scripted::new();
    let mut claim = Some(Fault::None);
    store.on_writes(move |_| claim.take().unwrap_or(DENIED));
    tokio::spawn(idempotency.once("work", 1).run(std::future::pending::<Result<String, ()>>()));
    let retry = || answer(store.healthy().once("work", 1), "again");
    sleep(Duration::from_millis(29_999)).await;
    assert_eq!(retry().await, Err(Refusal::InProgress));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(retry().await.unwrap(), "again");
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_outlasts_its_lease_starts_no_work_beside_its_successor() {
    let (store, idempotency) = Scripted::new();
    store.on_next(b'r', [Fault::DelayReply(1500)]);
    let slow = idempotency.once("work", 1).lease(Duration::from_secs(1));
    let slow = tokio::spawn(answer(slow, "slow"));
    sleep(Duration::from_millis(1200)).await;
    assert_eq!(answer(store.healthy().once("work", 1), "next").await.unwrap(), "next");
    assert_eq!(slow.await.unwrap(), Err(Refusal::InProgress));
}

#[tokio::test(start_paused = true)]
async fn a_key_is_renewed_while_its_operations_first_write_has_no_reply() {
    let (store, idempotency) = Scripted::new();
    store.on_next(b'O', [Fault::Hold]);
    let once = idempotency.once("work", 1).lease(Duration::from_secs(1));
    let work = async |mut steps: Steps| steps.run("charge", async |_| Ok::<_, String>(())).await;
    once.run_with_steps(work).await.unwrap_err();
    let [claim, renewal, ..] = &store.sent(b'r')[..] else { panic!("it did not renew") };
    assert_eq!((renewal.priority, renewal.lifetime), (Priority::Renewal, claim.lifetime));
}
