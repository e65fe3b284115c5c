//! What is known of an operation whose owner has died within a call.

use axum::http::StatusCode;
use idem_runtime::{Failure, Idempotency, MemoryStore, Outcome, operations::Ending};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, MINUTE, SECOND,
    bank::{Act, Bank},
    shop::*,
};

/// Pays, and dies within the charge. The payment must be kept: a future that is never polled again
/// stands for a process that has died.
async fn die_in_charge<'a>(shop: &'a Shop, bank: &Bank) -> impl Sized + use<'a> {
    bank.set("charge", Act::Hangs);
    let mut paying = Box::pin(shop.pay());
    assert!(timeout(SECOND, &mut paying).await.is_err());
    // It recovers nothing either, once it has been told to drain.
    let _ = timeout(SECOND, shop.idempotency.drain()).await;
    bank.set("charge", Act::Works);
    sleep(MINUTE).await;
    paying
}

fn desk(store: &MemoryStore) -> Shop {
    Shop::without_saga(Idempotency::new(store.clone()), &Bank::default(), CAREFUL.handler)
}

/// An operator undoes a payment that has died in its charge, before `run` has had another try.
async fn undo_after_crash(bank: &Bank, code: Code) -> Shop {
    let store = MemoryStore::new();
    let dead = Shop::open(Idempotency::new(store.clone()), bank, code);
    let _paying = die_in_charge(&dead, bank).await;
    desk(&store).mend(async |operator, seen| operator.undo(seen).await).await;
    let shop = Shop::open(Idempotency::new(store), bank, code);
    sleep(3 * MINUTE).await;
    shop
}

/// Only an operation's first call is stored before it starts, and this charge is the second.
const RESERVES: Code = Code {
    run: method!(|bank, steps| {
        step(bank, steps, "reserve").await?;
        step(bank, steps, "charge").await?;
        Ok(PAID)
    }),
    ..CAREFUL
};

#[tokio::test(start_paused = true)]
async fn an_undo_may_not_take_no_value_for_no_charge() {
    let undo: Work<()> = method!(|bank, steps| {
        if steps.recorded::<String>("charge").await.is_some() {
            step(bank, steps, "refund").await?;
        }
        Ok(())
    });
    let shop = undo_after_crash(&Bank::default(), Code { undo, ..RESERVES }).await;
    shop.failure("no value for a step of the try that crashed").await;
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_asks_for_no_value_needs_no_key() {
    let undo: Work<()> = method!(|bank, steps| Ok(step(bank, steps, "cancel").await.map(drop)?));
    let bank = Bank::default();
    let shop = undo_after_crash(&bank, Code { undo, ..RESERVES }).await;
    assert_eq!((shop.unfinished().await, &*bank.effects()), (None, "reserve charge cancel"));
}

#[tokio::test(start_paused = true)]
async fn an_undo_knows_of_a_rename_that_was_declared_just_before_the_call() {
    let code = Code {
        run: method!(|bank, steps| {
            step(bank, steps, "reserve").await?;
            steps.renamed("charge", "capture");
            steps.run("capture", async move |key| bank.call("charge", key).await).await?;
            Ok(PAID)
        }),
        undo: method!(|bank, steps| {
            if bank.finds(steps.key("capture"))? {
                step(bank, steps, "refund").await?;
            }
            Ok(())
        }),
        ..CAREFUL
    };
    let bank = Bank::default();
    undo_after_crash(&bank, code).await;
    assert_eq!(bank.effects(), "reserve charge refund");
}

#[tokio::test(start_paused = true)]
async fn a_label_that_was_put_just_before_the_call_is_there() {
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "reserve").await?;
        steps.label("order", 7);
        step(bank, steps, "charge").await?;
        Ok(PAID)
    });
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let dead = Shop::open(Idempotency::new(store.clone()), &bank, Code { run, ..CAREFUL });
    let _paying = die_in_charge(&dead, &bank).await;
    let labels = desk(&store).unfinished().await.unwrap().summary.labels;
    assert_eq!(labels, [("order".into(), "7".into())].into());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_follows_a_renamed_wait_is_in_doubt() {
    let before: Work<_> = method!(|bank, steps| {
        step(bank, steps, "reserve").await?;
        steps.wait("approval", HOUR, async || Ok::<_, Failure>(None::<bool>)).await?;
        Ok(Outcome::Waiting(Checkout::Paid))
    });
    let after: Work<_> = method!(|bank, steps| {
        step(bank, steps, "reserve").await?;
        steps.wait("consent", HOUR, async || Ok::<_, Failure>(Some(true))).await?;
        step(bank, steps, "charge").await?;
        Ok(PAID)
    });
    // The rename is known already, so that only the wait's new name is left to store.
    let declares: Handler = handler!(|_, mut steps| -> Result<Checkout, idem_runtime::Refusal> {
        steps.renamed("approval", "consent");
        steps.start(Sale::default()).await
    });
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let deploy = |run| {
        let code = Code { handler: declares, run, ..CAREFUL };
        Shop::open(Idempotency::new(store.clone()), &bank, code)
    };
    deploy(before).pay().await.ran(201);
    let dead = deploy(after);
    let _paying = die_in_charge(&dead, &bank).await;
    assert!(desk(&store).unfinished().await.unwrap().summary.has_call_in_doubt);
}

#[tokio::test(start_paused = true)]
async fn a_handlers_refusal_ends_its_operation_once_the_call_has_its_value() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<StatusCode, StatusCode> {
        step(&bank, &mut steps, "reserve").await?;
        step(&bank, &mut steps, "charge").await.map(|_| StatusCode::PAYMENT_REQUIRED)
    });
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let open = || Shop::without_saga(Idempotency::new(store.clone()), &bank, handler);
    let dead = open();
    let _paying = die_in_charge(&dead, &bank).await;
    let shop = open();
    shop.pay().await.ran(402);
    assert_eq!(shop.inspect().await.ending, Some(Ending::Finished));
}

#[tokio::test(start_paused = true)]
async fn a_handlers_success_before_its_steps_does_not_end_its_operation() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        if bank.effects().contains("charge") {
            return Ok("paid already".into());
        }
        step(&bank, &mut steps, "reserve").await?;
        step(&bank, &mut steps, "charge").await
    });
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let open = || Shop::without_saga(Idempotency::new(store.clone()), &bank, handler);
    let dead = open();
    let _paying = die_in_charge(&dead, &bank).await;
    let shop = open();
    shop.pay().await.ran(200);
    assert!(shop.unfinished().await.unwrap().summary.has_call_in_doubt);
}
