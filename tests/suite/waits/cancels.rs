//! A cancel stops a saga that goes forward, and no other.

use idem_runtime::{
    Failure, Idempotency, Outcome, Refusal, SagaState, Tx,
    operations::{Cause, Ending, Filter},
};
use idem_tests::{Link, eventually};
use tokio::time::sleep;

use super::{
    MINUTE, SECOND, SOON,
    shop::{Bank, Checkout, PROMISES, Run, STRAYS, Shop},
};
use crate::{
    engine::scripted::{Fault, Scripted},
    harness::{Backend, Kind, Logs, pool},
    redis::replicas::Pair,
};

on_every_store!(a_cancel_during_any_step_lets_no_further_one_go_forward);

async fn a_cancel_during_any_step_lets_no_further_one_go_forward(backend: Backend) {
    for (step, effects) in
        [("intent", "intent refund"), ("paid", "intent refund"), ("ship", "intent ship refund")]
    {
        let (bank, idempotency) =
            (Bank::default(), async || backend.idempotency().await.namespace(step));
        let shop = Shop::open(idempotency().await, &bank);
        bank.set(|rules| rules.held.insert(step));
        let paying = tokio::spawn(shop.pay("K"));
        bank.has_had(step, 1).await;
        let elsewhere = idempotency().await.subject::<super::shop::Sale>(7);
        for _ in 0..2 {
            assert_eq!(elsewhere.cancel().await.unwrap().unwrap().state, SagaState::Undoing);
        }
        bank.set(|rules| rules.held.remove(step));
        paying.await.unwrap().refused(409, "in_progress");
        shop.settles().await;
        shop.pay("K").await.refused(410, "undone");
        assert_eq!(bank.effects(), effects);
        let undone =
            shop.idempotency.list(&Filter::default().ending(Ending::Undone)).await.unwrap();
        assert_eq!(undone.operations[0].cause, Some(Cause::Cancelled));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancel_between_two_steps_is_seen_before_the_second() {
    let dawdles: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            sleep(2 * SECOND).await;
            bank.call(steps, "ship").await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let bank = Bank::default();
    let shop = Shop::with(Idempotency::default(), &bank, dawdles);
    let paying = tokio::spawn(shop.pay("K"));
    sleep(SECOND).await;
    let cancelled = shop.order().wait(MINUTE).cancel().await.unwrap().unwrap();
    paying.await.unwrap().refused(409, "in_progress");
    assert_eq!((cancelled.state, &*bank.effects()), (SagaState::Undone, "intent refund"));
}

#[tokio::test]
async fn a_cancel_rolls_back_a_commit_step_that_is_under_way() {
    let books: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            let book = async move |tx: &mut Tx| {
                sqlx::query("INSERT INTO sales VALUES (1)").execute(&mut **tx).await?;
                Ok::<_, Failure>(bank.ask("book").await.map(drop)?)
            };
            steps.commit("book", book).await?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (backend, bank) = (Backend::start(Kind::Postgres).await, Bank::default());
    let pool = pool(&backend.url);
    sqlx::query("CREATE TABLE sales (n INT)").execute(&pool).await.unwrap();
    let shop = Shop::with(backend.idempotency().await, &bank, books);
    bank.set(|rules| rules.held.insert("book"));
    let paying = tokio::spawn(shop.pay("K"));
    bank.has_had("book", 1).await;
    shop.order().cancel().await.unwrap();
    bank.set(|rules| rules.held.remove("book"));
    assert!(!paying.await.unwrap().status.to_string().starts_with('2'));
    shop.settles().await;
    assert_eq!(shop.state().await, SagaState::Undone);
    assert!(sqlx::query("SELECT n FROM sales").fetch_all(&pool).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_repeated_cancel_or_wake_is_not_confirmed_before_the_replica_has_it() {
    let (pair, bank) = (Pair::start().await, Bank::pending());
    let shop = Shop::open(Idempotency::connect(&pair.url).await.unwrap(), &bank);
    bank.set(|rules| rules.held.insert("refund"));
    eventually("it waits", async || (shop.pay("K").await.status == 202).then_some(())).await;
    pair.replication.set(Link::Stalled);
    eventually("only the primary has the cancel", async || {
        assert_eq!(shop.order().cancel().await, Err(Refusal::StoreUnavailable));
        (shop.state().await == SagaState::Undoing).then_some(())
    })
    .await;
    assert_eq!(shop.order().cancel().await, Err(Refusal::StoreUnavailable));
    for _ in 0..2 {
        assert_eq!(shop.order().wake().await, Err(Refusal::StoreUnavailable));
    }

    pair.replication.set(Link::Open);
    let told = eventually("it is confirmed", async || shop.order().cancel().await.ok()?).await;
    let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
    let promoted = Idempotency::connect(&pair.replica.url()).await.unwrap();
    let kept = promoted.subject::<super::shop::Sale>(7).status().await.unwrap().unwrap();
    assert_eq!([told.state, kept.state], [SagaState::Undoing; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_never_undoes_a_saga_whose_run_has_finished() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.held.insert("receipt"));
    let paid = shop.pay("K").await.ran(201);
    for _ in 0..2 {
        let status = shop.order().cancel().await.unwrap().unwrap();
        assert_eq!((status.state, status.answer), (SagaState::Finished, Some(Checkout::Paid)));
        bank.set(|rules| rules.held.remove("receipt"));
        sleep(SOON).await;
    }
    shop.pay("K").await.replays(&paid);
    assert_eq!(bank.effects(), "intent ship receipt");
}

#[tokio::test(start_paused = true)]
async fn a_wake_tells_a_webhook_of_a_payment_that_came_after_the_undo() {
    let bank = Bank::pending();
    let shop = Shop::open(Idempotency::default(), &bank);
    shop.pay("K").await.ran(202);
    shop.order().wait(MINUTE).cancel().await.unwrap();
    bank.approve();
    assert_eq!(shop.order().wake().await.unwrap().unwrap().state, SagaState::Undone);
    sleep(MINUTE).await;
    assert_eq!(bank.effects(), "intent refund");
}

#[tokio::test(start_paused = true)]
async fn a_cancel_stands_if_the_write_that_obeys_it_loses_its_reply() {
    let dawdles: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await?;
            sleep(2 * SECOND).await;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let (bank, (store, idempotency)) = (Bank::default(), Scripted::new());
    let shop = Shop::with(idempotency, &bank, dawdles);
    let paying = tokio::spawn(shop.pay("K"));
    sleep(SECOND).await;
    shop.order().cancel().await.unwrap();
    // The first write meets the cancel, and the second obeys it.
    let mut writes = 0;
    store.on_writes(move |sent| {
        writes += 1;
        if writes > 1 && sent.is_running() { Fault::LoseReply } else { Fault::None }
    });
    paying.await.unwrap().refused(409, "in_progress");
    store.heal();
    sleep(MINUTE).await;
    assert_eq!((shop.state().await, &*bank.effects()), (SagaState::Undone, "intent refund"));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_of_a_parked_saga_does_not_undo_it_once_it_is_resumed() {
    let parks: Run = |bank, steps| {
        Box::pin(async move {
            bank.call(steps, "intent").await.map_err(|_| Failure::park("disputed"))?;
            Ok(Outcome::Finished(Checkout::Paid))
        })
    };
    let bank = Bank::default();
    let shop = Shop::with(Idempotency::default(), &bank, parks);
    bank.set(|rules| rules.failing.insert("intent"));
    shop.pay("K").await.refused(424, "parked");
    assert_eq!(shop.order().cancel().await.unwrap().unwrap().state, SagaState::Parked);
    bank.set(|rules| rules.failing.remove("intent"));
    shop.operator().resume(shop.seen().await).await.unwrap();
    sleep(SOON).await;
    assert_eq!(
        (shop.state().await, &*bank.effects()),
        (SagaState::Finished, "intent intent receipt")
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancel_never_undoes_a_saga_whose_client_was_told_of_success() {
    let bank = Bank::default();
    let shop = Shop::with(Idempotency::default(), &bank, PROMISES);
    bank.set(|rules| rules.failing.insert("intent"));
    shop.pay("K").await.ran(201);
    assert_eq!(shop.order().cancel().await.unwrap().unwrap().state, SagaState::Running);
    bank.set(|rules| rules.failing.remove("intent"));
    sleep(MINUTE).await;
    assert_eq!((shop.state().await, bank.count("refund")), (SagaState::Finished, 0));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_leaves_an_operators_undo_as_it_is() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.held.insert("ship") && rules.held.insert("refund"));
    let paying = tokio::spawn(shop.pay("K"));
    bank.has_had("ship", 1).await;
    shop.operator().undo(shop.seen().await).await.unwrap();
    shop.order().cancel().await.unwrap();
    bank.set(|rules| rules.held.remove("ship"));
    paying.await.unwrap().refused(409, "in_progress");
    bank.has_had("refund", 1).await;
    shop.order().cancel().await.unwrap();
    let undoing = shop.unfinished().await.summary;
    assert_eq!((undoing.cause, undoing.is_undo_requested), (Some(Cause::Operator), false));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_parks_a_saga_whose_code_does_not_fit_what_is_recorded() {
    let (logs, bank) = (Logs::capture(), Bank::default());
    let shop = Shop::with(Idempotency::default(), &bank, STRAYS);
    shop.pay("K").await.refused(503, "try_again");
    assert_eq!(shop.order().cancel().await.unwrap().unwrap().state, SagaState::Parked);
    sleep(MINUTE).await;
    assert_eq!(bank.effects(), "intent");
    logs.have(&["ERROR", "parked", "it was cancelled"]);
}
