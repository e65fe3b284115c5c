//! When a wait asks again, and what its limit does.

use idem_runtime::{
    Idempotency, KeyState, Keyring, MemoryStore, Operation, SagaState,
    operations::{Cause, Ending, Stage},
};
use idem_tests::AllUnfinished;
use metrics_util::debugging::DebuggingRecorder;
use tokio::time::sleep;

use super::{
    DAY, HOUR, MINUTE, SECOND, SOON,
    shop::{Bank, Checkout, Shop},
};
use crate::{
    endings::spy::Spy,
    engine::operations::Metrics,
    harness::{Backend, Logs},
};

on_every_store! {
    a_wake_from_another_instance_takes_a_waiting_payment_to_its_end,
    a_retry_asks_again_and_learns_the_end,
}

async fn a_wake_from_another_instance_takes_a_waiting_payment_to_its_end(backend: Backend) {
    let (bank, sealed) =
        (Bank::pending(), async || backend.idempotency().await.encryption(Keyring::new([1; 32])));
    let shop = Shop::open(sealed().await, &bank);
    let webhooks = sealed().await;
    let order = || webhooks.subject::<super::shop::Sale>(7);
    assert_eq!(order().wake().await, Ok(None), "an early wake finds nothing");
    shop.pay("K").await.ran(202);
    assert_eq!(shop.status().await, Some((SagaState::Waiting, Some(Checkout::Authenticate))));
    bank.approve();
    let woken = order().wait(MINUTE).wake().await.unwrap().unwrap();
    assert_eq!((woken.state, woken.answer), (SagaState::Finished, Some(Checkout::Paid)));
    shop.settles().await;
    assert_eq!(order().wake().await, Ok(Some(woken)), "a late wake changes nothing");
    assert_eq!((shop.pay("K").await.status, &*bank.effects()), (201, "intent ship receipt"));
    assert_eq!(shop.status().await, Some((SagaState::Finished, Some(Checkout::Paid))));
}

async fn a_retry_asks_again_and_learns_the_end(backend: Backend) {
    let bank = Bank::pending();
    let shop = Shop::open(backend.idempotency().await, &bank);
    let retry = async || Some(shop.pay("K").await).filter(|it| it.status != 409);
    for _ in 0..2 {
        assert_eq!(
            idem_tests::eventually("no check runs", retry).await.ran(202).body,
            "Authenticate"
        );
    }
    assert!(bank.count("paid") >= 2);
    bank.approve();
    assert_eq!(idem_tests::eventually("no check runs", retry).await.status, 201);
    shop.settles().await;
    assert_eq!(bank.effects(), "intent ship receipt");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_saga_holds_nothing_and_is_no_failure() {
    let (recorder, logs) = (DebuggingRecorder::new(), Logs::capture());
    let (mut metrics, _installed) =
        (Metrics::of(&recorder), metrics::set_default_local_recorder(&recorder));
    let (bank, store) = (Bank::pending(), Spy::default());
    let shop = Shop::open(store.idempotency(), &bank);
    shop.pay("K").await.ran(202);
    sleep(HOUR).await;
    let waiting = shop.unfinished().await;
    assert_eq!(
        (waiting.summary.stage, waiting.summary.state, &waiting.summary.last_failure),
        (Stage::Waiting, KeyState::Waiting, &None)
    );
    let wait = waiting.summary.wait.as_ref().unwrap();
    assert_eq!((&*wait.step, wait.gives_up_at), ("paid", 5 * DAY));
    assert!((12..24).contains(&bank.count("paid")), "the pauses grow: {}", bank.count("paid"));

    store.take_calls();
    sleep(waiting.summary.next_try_in.unwrap() - SOON).await;
    assert_eq!(
        (&*store.take_calls(), metrics.get("idempotency_background_jobs recovery")),
        ("", 0.0)
    );
    assert_eq!(metrics.get("idempotency_recoveries_total sale failed"), 0.0);
    assert_eq!(
        metrics.get("idempotency_recoveries_total sale waiting") as usize,
        bank.count("paid") - 1
    );
    assert!(!logs.text().contains("WARN") && !logs.text().contains("ERROR"), "{}", logs.text());
    assert_eq!(shop.idempotency.overview().await.unwrap().oldest, None);
}

#[tokio::test(start_paused = true)]
async fn without_any_wake_the_payment_still_ends() {
    let bank = Bank::pending();
    let shop = Shop::open(Idempotency::default(), &bank);
    shop.pay("K").await.ran(202);
    sleep(20 * MINUTE).await;
    bank.approve();
    sleep(15 * MINUTE).await;
    assert_eq!(
        (shop.state().await, &*bank.effects()),
        (SagaState::Finished, "intent ship receipt")
    );
}

#[tokio::test(start_paused = true)]
async fn wakes_during_a_check_cause_one_more() {
    let bank = Bank::pending();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.held.insert("paid"));
    let paying = tokio::spawn(shop.pay("K"));
    bank.has_had("paid", 1).await;
    bank.approve();
    for _ in 0..3 {
        assert_eq!(shop.order().wake().await.unwrap().unwrap().state, SagaState::Running);
    }
    bank.set(|rules| rules.held.remove("paid"));
    paying.await.unwrap().ran(202);
    sleep(SOON).await;
    assert_eq!((shop.state().await, bank.count("paid")), (SagaState::Finished, 2));
}

/// Leaves a payment that has just begun to wait, and is down until `before` its limit.
async fn near_its_limit(bank: &Bank, before: std::time::Duration) -> Shop {
    let store = MemoryStore::new();
    Shop::open(Idempotency::new(store.clone()), bank).pay("K").await.ran(202);
    sleep(5 * DAY - before).await;
    Shop::open(Idempotency::new(store), bank)
}

#[tokio::test(start_paused = true)]
async fn at_its_stored_limit_it_asks_once_more_and_then_undoes() {
    for is_approved in [false, true] {
        let bank = Bank::pending();
        let shop = near_its_limit(&bank, MINUTE).await;
        sleep(MINUTE - SECOND).await;
        assert_eq!((shop.state().await, bank.count("paid")), (SagaState::Waiting, 2));
        if is_approved {
            bank.approve();
        }
        sleep(2 * SECOND).await;
        let expected = match is_approved {
            true => (SagaState::Finished, "intent ship receipt", 201),
            false => (SagaState::Undone, "intent refund", 410),
        };
        assert_eq!((shop.state().await, &*bank.effects(), shop.pay("K").await.status), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn it_asks_once_more_even_after_a_month_of_downtime() {
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    Shop::open(Idempotency::new(store.clone()), &bank).pay("K").await.ran(202);
    bank.approve();
    sleep(30 * DAY).await;
    let shop = Shop::open(Idempotency::new(store), &bank);
    sleep(SECOND).await;
    assert_eq!(
        (shop.state().await, &*bank.effects()),
        (SagaState::Finished, "intent ship receipt")
    );
}

#[tokio::test(start_paused = true)]
async fn an_approval_during_the_last_check_is_not_undone() {
    let bank = Bank::pending();
    let shop = near_its_limit(&bank, MINUTE).await;
    sleep(SECOND).await;
    bank.set(|rules| rules.held.insert("paid"));
    sleep(MINUTE).await;
    assert_eq!(bank.count("paid"), 3);
    bank.approve();
    shop.order().wake().await.unwrap();
    bank.set(|rules| rules.held.remove("paid"));
    sleep(SOON).await;
    assert_eq!(
        (shop.state().await, &*bank.effects()),
        (SagaState::Finished, "intent ship receipt")
    );
}

#[tokio::test(start_paused = true)]
async fn a_check_that_fails_is_not_a_no_and_a_person_hears_of_it() {
    let bank = Bank::pending();
    let shop = near_its_limit(&bank, 4 * HOUR).await;
    bank.set(|rules| rules.failing.insert("paid"));
    sleep(4 * HOUR + 2 * HOUR).await;
    assert_eq!(shop.state().await, SagaState::Waiting);
    // It was overdue when this instance came up, and that time does not count.
    let left = shop.unfinished().await;
    assert!(left.summary.last_failure.is_some() && left.summary.deadline >= 5 * DAY + 3 * HOUR);
    sleep(left.summary.deadline - left.summary.age + HOUR).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Parked, "intent"));

    // The limit has passed, so the first "not yet" after a resume is the last.
    bank.set(|rules| rules.failing.remove("paid"));
    shop.operator().resume(shop.seen().await).await.unwrap();
    sleep(SECOND).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Undone, "intent refund"));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_starts_anew_after_a_wait_and_is_no_longer_than_before() {
    let bank = Bank::pending();
    let shop = near_its_limit(&bank, 2 * DAY).await;
    bank.approve();
    bank.set(|rules| rules.failing.insert("ship"));
    sleep(3 * HOUR - MINUTE).await;
    assert_eq!(shop.state().await, SagaState::Running);
    sleep(2 * MINUTE).await;
    let id = shop.order().wait(HOUR).status().await.unwrap().unwrap().id;
    let undone = shop.idempotency.history(&Operation::with_id(id)).await.unwrap().unwrap().summary;
    assert_eq!((undone.ending, undone.cause), (Some(Ending::Undone), Some(Cause::Deadline)));
    assert!(undone.ended_at < Some(3 * DAY + 3 * HOUR + 3 * MINUTE));
}

#[tokio::test(start_paused = true)]
async fn then_and_undo_wait_too_and_are_parked_at_their_limit() {
    for (waits_for, phase, stands) in [
        ("settled", Stage::Continuing, SagaState::Finished),
        ("refunded", Stage::Undoing, SagaState::Undoing),
    ] {
        let (bank, store) = (Bank::pending(), MemoryStore::new());
        let open = || Shop::open(Idempotency::new(store.clone()), &bank);
        bank.set(|rules| rules.not_yet.insert(waits_for));
        let shop = open();
        shop.pay("K").await.ran(202);
        bank.approve();
        match phase {
            Stage::Undoing => shop.order().cancel().await.unwrap(),
            _ => shop.order().wake().await.unwrap(),
        };
        sleep(MINUTE).await;
        let waiting = shop.unfinished().await;
        assert_eq!(
            (waiting.summary.stage, waiting.summary.resumes_as, shop.state().await),
            (Stage::Waiting, phase, stands)
        );
        drop(shop);

        sleep(5 * DAY).await;
        let shop = open();
        sleep(SECOND).await;
        let parked = shop.unfinished().await;
        assert_eq!(parked.summary.stage, Stage::Parked);
        shop.idempotency
            .operator("grace", "The bank needs longer.")
            .resume(parked.summary.seen)
            .await
            .unwrap();
        sleep(MINUTE).await;
        assert_eq!(shop.unfinished().await.summary.stage, Stage::Waiting);
        bank.set(|rules| rules.not_yet.remove(waits_for));
        shop.order().wake().await.unwrap();
        sleep(SOON).await;
        assert_eq!(shop.idempotency.unfinished().await.unwrap(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn checks_that_fail_from_the_first_one_are_not_a_no_either() {
    let bank = Bank::default();
    bank.set(|rules| rules.failing.insert("paid"));
    let shop = Shop::open(Idempotency::default(), &bank);
    shop.pay("K").await.refused(503, "try_again");
    sleep(DAY).await;
    bank.set(|rules| rules.failing.remove("paid"));
    sleep(HOUR).await;
    assert_eq!(
        (shop.state().await, &*bank.effects()),
        (SagaState::Finished, "intent ship receipt")
    );
}

#[tokio::test(start_paused = true)]
async fn a_wake_during_a_month_of_downtime_does_not_cost_the_last_check() {
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    Shop::open(Idempotency::new(store.clone()), &bank).pay("K").await.ran(202);
    bank.approve();
    sleep(30 * DAY).await;
    Idempotency::new(store.clone()).subject::<super::shop::Sale>(7).wake().await.unwrap();
    let shop = Shop::open(Idempotency::new(store), &bank);
    sleep(SECOND).await;
    assert_eq!(shop.state().await, SagaState::Finished);
}

#[tokio::test(start_paused = true)]
async fn a_try_without_a_client_keeps_its_routes_short_lease_through_a_slow_step() {
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    let shops = [(); 2].map(|()| Shop::open(Idempotency::new(store.clone()), &bank));
    shops[0].pay_briefly("7", "K").await.ran(202);
    bank.approve();
    bank.set(|rules| rules.held.insert("ship"));
    shops[0].order().wake().await.unwrap();
    sleep(30 * SECOND).await;
    bank.set(|rules| rules.held.remove("ship"));
    shops[1].settles().await;
    assert_eq!(bank.effects(), "intent ship receipt");
}
