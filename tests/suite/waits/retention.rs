//! What the memory store keeps of a saga, and for how long.

use std::sync::Arc;

use idem_runtime::{
    Failure, Idempotency, MemoryStore, Outcome, SagaState, Store,
    store::{Put, RecordId, Source, Write, operations::Which},
};
use tokio::time::sleep;

use super::{
    DAY, MINUTE, SECOND, SOON,
    shop::{Bank, CAREFUL, Checkout, Run, Shop},
};
use crate::engine::scripted::{DENIED, Scripted};

#[tokio::test(start_paused = true)]
async fn the_end_of_an_undone_sagas_history_does_not_free_the_subject_of_the_next() {
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    let open = || Shop::open(Idempotency::new(store.clone()), &bank);
    open().pay("first").await.ran(202);
    let undone = open().order().wait(MINUTE).cancel().await.unwrap().unwrap();
    assert_eq!(undone.state, SagaState::Undone);
    sleep(2 * DAY).await;
    bank.approve();
    open().pay("second").await.ran(201);
    sleep(7 * DAY).await;
    open().pay("third").await.refused(409, "subject_taken");
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_subject_does_not_lead_to_the_next_saga_with_its_key() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let open = || Shop::open(Idempotency::new(store.clone()), &bank);
    open().pay_briefly("7", "K").await.ran(201);
    sleep(8 * DAY).await;
    let shop = open();
    shop.pay_briefly("8", "K").await.ran(201);
    assert_eq!(shop.status().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_steps_value_counts_against_the_capacity_until_its_saga_ends() {
    const BYTES: usize = 100_000;
    let hoards: Run = |bank, steps| {
        Box::pin(async move {
            steps.run("invoice", async |_| Ok::<_, Failure>("x".repeat(BYTES))).await?;
            CAREFUL(bank, steps).await
        })
    };
    let (bank, store) = (Bank::pending(), MemoryStore::new());
    let shop = Shop::with(Idempotency::new(store.clone()), &bank, hoards);
    let values_held = || store.used_bytes() / BYTES;
    for order in ["7", "8", "9"] {
        shop.pay_for(order, "K").await.ran(202);
    }
    assert_eq!(values_held(), 3);
    bank.approve();
    shop.order().wake().await.unwrap();
    sleep(SOON).await;
    assert_eq!(values_held(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_full_of_expired_histories_takes_a_key() {
    let free: Run = |_, _| Box::pin(async { Ok(Outcome::Finished(Checkout::Paid)) });
    let store = MemoryStore::with_capacity(10_000);
    let shop = Shop::with(Idempotency::new(store.clone()), &Bank::default(), free);
    for order in ["1", "2", "3"] {
        shop.pay_for(order, "K").await.ran(201);
        shop.settles().await;
    }
    drop(shop);
    sleep(9 * DAY).await;
    let record = Arc::from([0; 9500]);
    let written = store.write(Put::new(RecordId::from_bytes([1; 16]), &record, SECOND)).await;
    assert_eq!(written.unwrap(), Write::Done);
}

#[tokio::test(start_paused = true)]
async fn a_fence_is_kept_past_a_short_history_while_the_owner_that_it_stops_may_be_alive() {
    let (bank, (store, cut_off)) = (Bank::default(), Scripted::new());
    let open = |it: Idempotency| Shop::open(it.keep_history_for(SECOND), &bank);
    bank.set(|rules| rules.held.insert("ship"));
    let paying = tokio::spawn(open(cut_off).pay_without_key());
    bank.has_had("ship", 1).await;
    store.on_writes(|_| DENIED);
    let shop = open(store.healthy());
    let id = shop.order().status().await.unwrap().unwrap().id;
    bank.has_had("ship", 2).await;
    bank.set(|rules| rules.held.remove("ship"));
    sleep(SOON).await;
    assert_eq!(shop.state().await, SagaState::Finished);
    paying.abort();

    let memory = store.inner();
    let load = async || memory.operations().unwrap().load(Which::Key(id), Source::Primary).await;
    sleep(5 * MINUTE).await;
    assert!(load().await.unwrap().unwrap().checkpoints.iter().any(|it| it.is_empty()));
    sleep(10 * MINUTE).await;
    assert!(load().await.unwrap().is_none());
}
