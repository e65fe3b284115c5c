//! One saga holds a subject at a time.

use futures_util::future::join_all;
use idem_runtime::{Idempotency, Keyring, MemoryStore, Outcome, SagaState, Scope};
use tokio::time::sleep;

use super::{
    DAY, HOUR, MINUTE, SOON,
    shop::{Bank, Checkout, Run, Shop},
};
use crate::{endings::spy::Spy, harness::Backend};

on_every_store! {
    twenty_tabs_on_two_instances_make_one_charge,
    a_refused_key_works_once_the_holder_is_undone,
}

async fn twenty_tabs_on_two_instances_make_one_charge(backend: Backend) {
    let bank = Bank::default();
    let shops = [
        Shop::open(backend.idempotency().await, &bank),
        Shop::open(backend.idempotency().await, &bank),
    ];
    let tabs = (0..20).map(|tab| tokio::spawn(shops[tab % 2].pay(&tab.to_string())));
    let mut paid = 0;
    for reply in join_all(tabs).await {
        match reply.unwrap() {
            reply if reply.status == 201 => paid += 1,
            reply => drop(reply.refused(409, "subject_taken")),
        }
    }
    shops[0].settles().await;
    shops[1].pay("late").await.refused(409, "subject_taken");
    assert_eq!((paid, &*bank.effects()), (1, "intent ship receipt"));
    shops[1].pay_for("8", "another order").await.ran(201);
}

async fn a_refused_key_works_once_the_holder_is_undone(backend: Backend) {
    let bank = Bank::pending();
    let shop = Shop::open(backend.idempotency().await, &bank);
    shop.pay("first").await.ran(202);
    let holder = shop.order().status().await.unwrap().unwrap().id;
    let refusal = shop.pay("second").await.refused(409, "subject_taken");
    assert!(!String::from_utf8_lossy(&refusal.body).contains(&holder.to_string()));

    bank.set(|rules| rules.held.insert("refund"));
    assert_eq!(shop.order().cancel().await.unwrap().unwrap().state, SagaState::Undoing);
    shop.pay("second").await.refused(409, "subject_taken");
    bank.set(|rules| rules.held.remove("refund"));
    assert_eq!(shop.order().wait(MINUTE).status().await.unwrap().unwrap().state, SagaState::Undone);
    shop.pay("second").await.ran(202);
    shop.pay("first").await.refused(410, "undone");
    assert_ne!(shop.order().status().await.unwrap().unwrap().id, holder);
    assert_eq!(bank.effects(), "intent refund intent");
}

#[tokio::test(start_paused = true)]
async fn a_finished_saga_holds_its_subject_for_its_history_and_its_answer_for_its_ttl() {
    for history in [7 * DAY, HOUR] {
        let (bank, store) = (Bank::default(), MemoryStore::new());
        let open = || Shop::open(Idempotency::new(store.clone()).keep_history_for(history), &bank);
        open().pay("K").await.ran(201);
        sleep(DAY + history - MINUTE).await;
        let shop = open();
        assert_eq!(shop.status().await, Some((SagaState::Finished, None)));
        for key in ["K", "other"] {
            shop.pay(key).await.refused(409, "subject_taken");
        }
        sleep(2 * MINUTE).await;
        assert_eq!(shop.status().await, None);
        shop.pay("other").await.ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_parked_saga_holds_its_subject_until_it_is_closed_as_a_failure() {
    let parks: Run = |_, _| Box::pin(async { Err(idem_runtime::Failure::park("disputed")) });
    for (status, is_freed) in [(200, false), (410, true)] {
        let shop = Shop::with(Idempotency::default(), &Bank::default(), parks);
        shop.pay("K").await.refused(424, "parked");
        shop.pay("other").await.refused(409, "subject_taken");
        assert_eq!(shop.order().cancel().await.unwrap().unwrap().state, SagaState::Parked);
        let response = axum::http::Response::builder().status(status).body("").unwrap();
        let operator = shop.idempotency.operator("grace", "Settled by hand.");
        operator.close(shop.unfinished().await.summary.seen, response).await.unwrap();
        assert_eq!(shop.state().await, SagaState::Closed);
        assert_eq!(shop.pay("other").await.status, if is_freed { 424 } else { 409 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_frees_the_subject_and_is_its_status() {
    let declines: Run = |_, _| Box::pin(async { Ok(Outcome::Refused(Checkout::Declined)) });
    let shop = Shop::with(Idempotency::default(), &Bank::default(), declines);
    for key in ["first card", "second card"] {
        shop.pay(key).await.ran(402);
        assert_eq!(shop.status().await, Some((SagaState::Undone, Some(Checkout::Declined))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_subject_is_held_across_a_change_of_keys_and_an_erasure_and_is_never_in_the_clear() {
    let (bank, store, order) = (Bank::default(), Spy::default(), "order-of-ada");
    let open = |keys| Shop::open(store.idempotency().encryption(keys), &bank);
    open(Keyring::new([1; 32])).pay_for(order, "K").await.ran(201);
    sleep(SOON).await;
    let shop = open(Keyring::new([2; 32]).also_open([1; 32]));
    shop.pay_for(order, "other").await.refused(409, "subject_taken");
    shop.idempotency.erase(Scope::global()).await.unwrap();
    shop.pay_for(order, "other").await.refused(409, "subject_taken");
    let status =
        shop.idempotency.subject::<super::shop::Sale>(order).status().await.unwrap().unwrap();
    assert_eq!(
        (status.state, status.answer, store.has_seen(order)),
        (SagaState::Finished, None, false)
    );
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_a_deploy_has_removed_does_not_keep_a_history_for_ever() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let hooked = Idempotency::new(store.clone()).on_ended(async |_| Err::<(), _>("down"));
    let shop = Shop::open(hooked, &bank);
    shop.pay("K").await.ran(201);
    sleep(SOON).await;
    drop(shop);
    let shop = Shop::open(Idempotency::new(store), &bank);
    sleep(7 * DAY).await;
    assert_eq!(shop.state().await, SagaState::Finished);
    sleep(DAY + 3 * HOUR).await;
    assert_eq!(shop.status().await, None);
}
