//! Waits as someone in a hurry writes them.

use std::convert::Infallible;

use idem_runtime::{Idempotency, MemoryStore, OnceError, Outcome, Refusal, SagaState};
use tokio::time::sleep;

use super::{
    DAY, HOUR, MINUTE,
    shop::{Bank, Checkout, Run, Shop},
};
use crate::harness::Logs;

#[tokio::test(start_paused = true)]
async fn a_run_that_ignores_not_yet_ships_nothing_until_it_is_paid() {
    let ignores: Run = |bank, steps| {
        Box::pin(async move {
            bank.wait(steps, "paid").await?;
            bank.call(steps, "ship").await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (bank, logs) = (Bank::pending(), Logs::capture());
    let shop = Shop::with(Idempotency::default(), &bank, ignores);
    shop.pay("K").await.refused(500, "misconfigured");
    logs.have(&["ERROR", r#""ship""#, r#""paid""#, "`wait`"]);
    sleep(MINUTE).await;
    assert_eq!(bank.effects(), "");
    bank.approve();
    shop.order().wait(MINUTE).wake().await.unwrap();
    assert_eq!(bank.count("ship"), 1);
}

#[tokio::test(start_paused = true)]
async fn no_client_is_told_of_a_success_while_the_bank_says_not_yet() {
    let hasty: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            bank.wait(steps, "paid").await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    let open = || Shop::with(Idempotency::new(store.clone()), &bank, hasty);
    open().pay("K").await.refused(503, "try_again");
    sleep(5 * DAY).await;
    let shop = open();
    sleep(MINUTE).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Undone, "intent refund"));
}

#[tokio::test(start_paused = true)]
async fn no_client_is_told_of_a_success_after_a_check_that_has_failed() {
    let swallows: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            Ok(match bank.wait(steps, "paid").await {
                Ok(false) => Outcome::Waiting(Checkout::Authenticate),
                _ => Outcome::Finished(Checkout::Paid),
            })
        })
    };
    let bank = Bank::pending();
    bank.set(|rules| rules.failing.insert("paid"));
    let shop = Shop::with(Idempotency::default(), &bank, swallows);
    shop.pay("K").await.refused(503, "try_again");
    bank.set(|rules| rules.failing.remove("paid"));
    sleep(6 * DAY).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Undone, "intent refund"));
}

#[tokio::test(start_paused = true)]
async fn waiting_without_a_wait_is_a_failure_that_ends_with_a_person() {
    let forgets: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            Ok(Outcome::Waiting(Checkout::Authenticate))
        })
    };
    let (bank, logs) = (Bank::default(), Logs::capture());
    let shop = Shop::with(Idempotency::default(), &bank, forgets);
    shop.pay("K").await.refused(503, "try_again");
    logs.have(&["ERROR", "`Waiting`"]);
    sleep(4 * HOUR).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Parked, "intent"));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_a_deploy_has_made_a_call_no_longer_counts_as_waiting() {
    let calls: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            bank.call(steps, "paid").await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    Shop::open(Idempotency::new(store.clone()), &bank).pay("K").await.ran(202);
    bank.set(|rules| rules.held.insert("paid"));
    let shop = Shop::with(Idempotency::new(store), &bank, calls);
    tokio::spawn(shop.pay("K"));
    bank.has_had("paid", 2).await;
    // After a crash now, an open wait would say that no call can be in doubt.
    assert_eq!(shop.unfinished().await.summary.wait, None);
}

#[tokio::test(start_paused = true)]
async fn a_deploy_that_skips_a_pending_wait_starts_no_step() {
    let skips: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            bank.call(steps, "ship").await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    Shop::open(Idempotency::new(store.clone()), &bank).pay("K").await.ran(202);
    Shop::with(Idempotency::new(store), &bank, skips).pay("K").await.refused(500, "misconfigured");
    assert_eq!(bank.effects(), "intent");
}

#[tokio::test]
async fn a_wait_outside_a_saga_is_refused_before_it_asks() {
    let logs = Logs::capture();
    let waited = Idempotency::default().once("payout", 1).run_with_steps(async |mut steps| {
        steps.wait::<(), Infallible>("paid", HOUR, async || panic!("it has asked")).await
    });
    assert!(matches!(waited.await, Err(OnceError::Refused(Refusal::Misconfigured))));
    logs.have(&["ERROR", "outside a saga"]);
}
