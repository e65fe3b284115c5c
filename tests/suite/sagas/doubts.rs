//! A call that has no value may still have landed.

use idem_runtime::{
    Idempotency, MemoryStore, Refusal,
    operations::{Cause, Ending, Stage},
    testing::pass_deadline,
};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, MINUTE, SECOND,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::{Backend, Kind};

on_every_store!(a_charge_that_lands_late_is_finished, an_undo_waits_until_a_charge_can_be_found);

async fn a_charge_that_lands_late_is_finished(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, CAREFUL);
    bank.set("charge", Act::LandsAfter(SECOND * 5 / 2));
    shop.pay().await.refused(503, "try_again");
    assert_eq!(shop.ending().await, (Ending::Finished, None));
    assert_eq!(bank.effects(), "charge ship receipt");
}

async fn an_undo_waits_until_a_charge_can_be_found(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await.settle_time(2 * SECOND), &bank, CAREFUL);
    bank.lag_search_by(SECOND * 3 / 2);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.refused(503, "try_again");
    shop.mend(async |operator, seen| operator.undo(seen).await).await;
    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Operator)));
    assert_eq!(bank.effects(), "charge refund");
}

/// It takes any error for a refusal.
const GIVES_UP: Code = Code {
    run: method!(|bank, steps| Ok(step(bank, steps, "charge").await.map_or(SOLD_OUT, |_| PAID))),
    ..CAREFUL
};

#[tokio::test(start_paused = true)]
async fn by_default_an_undo_waits_two_minutes_even_if_it_is_resumed() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, GIVES_UP);
    bank.lag_search_by(MINUTE);
    bank.set("charge", Act::LandsAfter(50 * SECOND));
    let first = shop.pay().await.ran(409);
    shop.mend(async |operator, seen| operator.resume(seen).await).await;
    sleep(2 * MINUTE - SECOND).await;
    assert_eq!(shop.unfinished().await.unwrap().steps, []);
    shop.pay().await.replays(&first);
    sleep(2 * SECOND).await;
    assert_eq!((shop.unfinished().await, &*bank.effects()), (None, "charge refund"));
}

#[tokio::test(start_paused = true)]
async fn a_test_can_skip_that_wait() {
    let (bank, start) = (Bank::default(), tokio::time::Instant::now());
    let shop = Shop::open(Idempotency::default(), &bank, GIVES_UP);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.ran(409);
    pass_deadline(&shop.idempotency, &payment()).await;
    assert_eq!(bank.effects(), "charge refund");
    assert!(start.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn no_charge_is_repeated_after_the_provider_has_forgotten_its_key() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, CAREFUL);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.refused(503, "try_again");
    bank.set("charge", Act::Gives(500));
    sleep(7 * HOUR).await;
    bank.set("charge", Act::Works);
    shop.pay().await.refused(410, "undone");
    assert_eq!(bank.effects(), "charge refund");
}

/// Each races the charge against a timer, and reports success.
const RACES: [Code; 2] = [
    Code {
        run: method!(|bank, steps| {
            let Ok(charge) = timeout(SECOND, step(bank, steps, "charge")).await else {
                return Ok(PAID);
            };
            if charge.is_err() {
                return Ok(SOLD_OUT);
            }
            step(bank, steps, "ship").await?;
            Ok(PAID)
        }),
        ..CAREFUL
    },
    Code {
        handler: handler!(|_, steps| -> Result<Checkout, Refusal> {
            timeout(SECOND, steps.start(Sale::default())).await.unwrap_or(Ok(Checkout::Paid))
        }),
        ..CAREFUL
    },
];

#[tokio::test(start_paused = true)]
async fn a_success_that_outruns_its_charge_is_not_stored() {
    for code in RACES {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, code);
        bank.set("charge", Act::Hangs);
        shop.pay().await.ran(201);
        assert_eq!(shop.unfinished().await.unwrap().summary.stage, Stage::Forward);
        bank.set("charge", Act::Works);
        assert_eq!(shop.ending().await, (Ending::Finished, None));
        assert_eq!(bank.effects(), "charge ship receipt");
    }
}

#[tokio::test(start_paused = true)]
async fn such_a_success_is_never_undone_by_itself() {
    for (code, later) in
        [(RACES[0], Act::Hangs), (RACES[0], Act::Gives(402)), (RACES[1], Act::Gives(500))]
    {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, code);
        bank.set("charge", Act::Hangs);
        shop.pay().await.ran(201);
        bank.set("charge", later);
        sleep(4 * HOUR).await;
        assert_eq!(shop.parked().await.summary.resumes_as, Stage::Forward);
        assert_eq!(bank.effects(), "charge");
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_that_outruns_the_first_step_still_leads_to_it() {
    let run: Work<_> = method!(|bank, steps| {
        sleep(2 * SECOND).await;
        (CAREFUL.run)(bank, steps).await
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { run, ..RACES[1] });
    shop.pay().await.ran(201);
    assert_eq!(shop.ending().await, (Ending::Finished, None));
    assert_eq!(bank.effects(), "charge ship receipt");
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_takes_no_value_for_no_charge_is_parked() {
    let undo: Work<()> = method!(|bank, steps| {
        if steps.recorded::<String>("charge").await.is_some() {
            step(bank, steps, "refund").await?;
        }
        Ok(())
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { undo, ..GIVES_UP });
    bank.set("charge", Act::LosesReply);
    shop.pay().await.ran(409);
    sleep(4 * HOUR).await;
    shop.parked().await;
    shop.failure("no value for the call \"charge\", which may have landed").await;

    shop.mend(async |operator, seen| operator.resolve(seen, "charge", "ch_1").await).await;
    shop.mend(async |operator, seen| operator.resume(seen).await).await;
    assert_eq!((shop.ending().await.0, &*bank.effects()), (Ending::Undone, "charge refund"));
}

#[tokio::test]
async fn a_later_try_cannot_end_by_skipping_a_transaction_that_failed() {
    let undo: Work<()> = method!(|bank, steps| {
        if !bank.effects().contains("refund") {
            step(bank, steps, "refund").await?;
            let book = async |_: &mut idem_runtime::sqlite::Tx| Err::<(), _>("The disk is full.");
            steps.commit("ledger", book).await?;
        }
        Ok(())
    });
    let (backend, bank) = (Backend::start(Kind::Sqlite).await, Bank::default());
    let shop = Shop::open(backend.idempotency().await, &bank, Code { undo, ..SELLS_OUT });
    shop.pay().await.ran(409);
    shop.failure("\"undo/ledger\" had no value").await;
}

#[tokio::test(start_paused = true)]
async fn a_value_for_the_call_in_doubt_does_not_skip_the_undos_step_of_that_name() {
    let undo: Work<()> = method!(|bank, steps| {
        steps.run("charge", async move |key| bank.call("refund", key).await).await?;
        Ok(())
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { undo, ..GIVES_UP });
    bank.set("charge", Act::LosesReply);
    shop.pay().await.ran(409);
    shop.mend(async |operator, seen| operator.resolve(seen, "charge", "ch_1").await).await;
    sleep(3 * MINUTE).await;
    assert_eq!((shop.ending().await.0, &*bank.effects()), (Ending::Undone, "charge refund"));
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_given_and_withdrawn_leaves_its_call_in_doubt() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let shop = Shop::open(Idempotency::new(store.clone()), &bank, CAREFUL);
    // An instance without the saga cannot see that a value has the wrong type.
    let desk = Shop::without_saga(Idempotency::new(store), &bank, CAREFUL.handler);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.refused(503, "try_again");
    desk.mend(async |operator, seen| operator.resolve(seen, "charge", &7).await).await;
    shop.failure("does not read as").await;
    desk.mend(async |operator, seen| operator.withdraw(seen, "charge").await).await;
    assert!(shop.unfinished().await.unwrap().summary.has_call_in_doubt);
    shop.mend(async |operator, seen| operator.undo(seen).await).await;
    sleep(3 * MINUTE).await;
    assert_eq!(bank.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_outruns_the_first_step_leads_to_no_charge() {
    let code = Code {
        handler: handler!(|_, steps| -> Result<Checkout, Refusal> {
            timeout(SECOND, steps.start(Sale::default())).await.unwrap_or(Ok(Checkout::SoldOut))
        }),
        run: method!(|bank, steps| {
            sleep(2 * SECOND).await;
            (CAREFUL.run)(bank, steps).await
        }),
        ..CAREFUL
    };
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, code);
    shop.pay().await.ran(409);
    sleep(MINUTE).await;
    assert_eq!((shop.unfinished().await, &*bank.effects()), (None, ""));
}

#[tokio::test(start_paused = true)]
async fn a_success_that_outruns_its_charge_names_that_step_and_cannot_become_a_refusal() {
    let bank = Bank::default();
    bank.set("charge", Act::Hangs);
    let shop = Shop::open(Idempotency::default(), &bank, RACES[0]);
    shop.pay().await.ran(201);
    let failure = shop.unfinished().await.unwrap().summary.last_failure.unwrap();
    assert!(failure.message.unwrap().contains("\"charge\" had no value"));

    let handler: Handler = handler!(|_, steps| -> Result<Checkout, Refusal> {
        steps.start(Sale::default()).await.map(|_| Checkout::SoldOut)
    });
    let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..RACES[0] });
    shop.pay().await.refused(503, "try_again");
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_stopped_just_before_its_call_leaves_the_first_call_in_doubt() {
    let run: Work<_> = method!(|bank, steps| {
        sleep(SECOND).await;
        (CAREFUL.run)(bank, steps).await
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { run, ..CAREFUL });
    bank.set("charge", Act::LosesReply);
    shop.pay().await.refused(503, "try_again");
    let undo = async {
        sleep(SECOND / 2).await;
        shop.mend(async |operator, seen| operator.undo(seen).await).await;
    };
    tokio::join!(shop.pay(), undo).0.refused(409, "in_progress");
    sleep(3 * MINUTE).await;
    assert_eq!((bank.calls("charge").len(), &*bank.effects()), (1, "charge refund"));
}

#[tokio::test]
async fn a_transaction_that_a_deploy_puts_in_a_calls_place_does_not_end_its_doubt() {
    let run: Work<_> = method!(|_, steps| {
        let debit = async |_: &mut idem_runtime::sqlite::Tx| Ok::<_, String>(Err::<(), _>(0));
        Ok(steps.try_commit("charge", debit).await?.map_or(SOLD_OUT, |()| PAID))
    });
    let (backend, bank) = (Backend::start(Kind::Sqlite).await, Bank::default());
    let deploy =
        async |code| Shop::open(backend.idempotency().await.settle_time(SECOND / 10), &bank, code);
    bank.set("charge", Act::LosesReply);
    deploy(CAREFUL).await.pay().await.refused(503, "try_again");
    let shop = deploy(Code { run, ..CAREFUL }).await;
    assert_eq!(shop.retry().await.body, "sold out");
    assert_eq!((shop.ending().await.0, &*bank.effects()), (Ending::Undone, "charge refund"));
}
