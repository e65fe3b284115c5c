//! What a subject's status says in each state, as the table in `docs/waiting.md` has it.

use idem_runtime::{Failure, Idempotency, Outcome, SagaState::*};
use tokio::time::sleep;

use super::{
    HOUR, MINUTE, SECOND, SOON,
    shop::{Bank, Checkout, Run, Sale, Shop},
};

const DECLINES: Run = |bank, steps| {
    Box::pin(async move {
        bank.call(steps, "intent").await?;
        Ok(Outcome::Refused(Checkout::Declined))
    })
};

#[tokio::test(start_paused = true)]
async fn a_saga_has_an_answer_only_while_it_waits_and_once_it_has_finished() {
    let bank = Bank::pending();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| {
        rules.failing.extend(["intent", "paid", "ship", "receipt"]);
        true
    });
    shop.pay("K").await.refused(503, "try_again");
    assert_eq!(shop.status().await, Some((Running, None)));
    for (mended, status) in [
        ("intent", (Waiting, None)),
        ("paid", (Waiting, Some(Checkout::Authenticate))),
        ("approval", (Running, None)),
        ("ship", (Finished, Some(Checkout::Paid))),
        ("receipt", (Finished, Some(Checkout::Paid))),
    ] {
        match mended {
            "approval" => bank.approve(),
            step => bank.set(|rules| rules.failing.remove(step)),
        }
        shop.order().wake().await.unwrap();
        sleep(SOON).await;
        assert_eq!(shop.status().await, Some(status), "after {mended}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_the_answer_from_the_start_of_the_undo_to_its_end() {
    let bank = Bank::default();
    let shop = Shop::with(Idempotency::default(), &bank, DECLINES);
    bank.set(|rules| rules.failing.insert("refund"));
    shop.pay_briefly("7", "K").await.ran(402);
    assert_eq!(shop.status().await, Some((Undoing, Some(Checkout::Declined))));
    sleep(5 * MINUTE).await;
    assert_eq!(shop.status().await, Some((Parked, Some(Checkout::Declined))));
    bank.set(|rules| rules.failing.remove("refund"));
    shop.operator().resume(shop.seen().await).await.unwrap();
    sleep(SOON).await;
    assert_eq!(shop.status().await, Some((Undone, Some(Checkout::Declined))));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_saga_has_no_answer_even_when_its_undo_is_parked() {
    let bank = Bank::pending();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.failing.insert("refund"));
    shop.pay_briefly("7", "K").await.ran(202);
    shop.order().cancel().await.unwrap();
    assert_eq!(shop.status().await, Some((Undoing, None)));
    sleep(5 * MINUTE).await;
    assert_eq!(shop.status().await, Some((Parked, None)));
}

#[tokio::test(start_paused = true)]
async fn an_operators_undo_takes_the_answer_back_at_once() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.held.insert("receipt") && rules.held.insert("refund"));
    shop.pay("K").await.ran(201);
    bank.has_had("receipt", 1).await;
    shop.operator().undo(shop.seen().await).await.unwrap();
    for step in ["receipt", "refund"] {
        assert_eq!(shop.status().await, Some((Undoing, None)), "during {step}");
        bank.set(|rules| rules.held.remove(step));
        sleep(SOON).await;
    }
    assert_eq!(shop.status().await, Some((Undone, None)));
}

#[tokio::test(start_paused = true)]
async fn a_parked_then_keeps_its_answer_until_it_is_closed() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank);
    bank.set(|rules| rules.failing.insert("receipt"));
    shop.pay_briefly("7", "K").await.ran(201);
    sleep(2 * MINUTE).await;
    assert_eq!(shop.status().await, Some((Parked, Some(Checkout::Paid))));
    shop.operator().close(shop.seen().await, axum::http::Response::new("")).await.unwrap();
    assert_eq!(shop.status().await, Some((Closed, None)));
}

#[tokio::test(start_paused = true)]
async fn a_parked_saga_that_is_dropped_counts_as_closed() {
    let parks: Run = |_, _| Box::pin(async { Err(Failure::park("disputed")) });
    let shop = Shop::with(Idempotency::default().keep_parked_for(MINUTE), &Bank::default(), parks);
    shop.pay("K").await.refused(424, "parked");
    assert_eq!(shop.status().await, Some((Parked, None)));
    sleep(2 * MINUTE).await;
    assert_eq!(shop.status().await, Some((Closed, None)));
}

#[tokio::test(start_paused = true)]
async fn a_saga_never_shows_the_answer_of_a_later_one_with_its_key() {
    let shop = Shop::open(Idempotency::default(), &Bank::default());
    shop.pay_briefly("7", "K").await.ran(201);
    sleep(HOUR + SECOND).await;
    shop.pay_briefly("8", "K").await.ran(201);
    sleep(SOON).await;
    assert_eq!(shop.status().await, Some((Finished, None)));
}

#[test]
fn a_subject_is_logged_by_its_saga_alone() {
    let shown = format!("{:?}", Idempotency::default().subject::<Sale>("order-of-ada"));
    assert!(shown.contains("sale") && !shown.contains("ada"), "{shown}");
}
