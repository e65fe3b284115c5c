//! A try retraces the last one before it does anything new.

use idem_runtime::{
    Idempotency, MemoryStore,
    operations::{Ending, MendError, Stage},
    testing::pass_deadline,
};
use tokio::time::sleep;

use super::{
    HOUR, MINUTE,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::{Backend, Logs};

on_every_store!(a_slip_in_a_steps_name_charges_nothing);

/// A payment that has stopped at the step `failing`, after a deploy of `run`.
async fn after_deploy(
    bank: &Bank,
    failing: &'static str,
    run: Work<idem_runtime::Outcome<Checkout>>,
) -> Shop {
    let store = MemoryStore::new();
    bank.set(failing, Act::LosesReply);
    Shop::open(Idempotency::new(store.clone()), bank, CAREFUL)
        .pay()
        .await
        .refused(503, "try_again");
    bank.set(failing, Act::Works);
    Shop::open(Idempotency::new(store), bank, Code { run, ..CAREFUL })
}

#[tokio::test(start_paused = true)]
async fn a_rename_that_is_not_declared_stops_before_any_effect_and_calls_a_person() {
    // The charge is recorded, or it is in doubt.
    for (failing, effects) in [("ship", "charge ship"), ("charge", "charge")] {
        let (bank, logs) = (Bank::default(), Logs::capture());
        let shop = after_deploy(
            &bank,
            failing,
            method!(|bank, steps| {
                steps.run("capture", async move |key| bank.call("charge", key).await).await?;
                Ok(PAID)
            }),
        )
        .await;
        shop.pay().await.refused(500, "misconfigured");
        logs.have(&["ERROR", "\"capture\"", "\"charge\"", "Steps::renamed", "Steps::recorded"]);
        // Its undo would look for the charge under the new name.
        sleep(4 * HOUR).await;
        assert_eq!(shop.parked().await.summary.resumes_as, Stage::Forward);
        assert_eq!(bank.effects(), effects);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deploy_that_says_what_it_has_changed_goes_on() {
    let renames: Work<_> = method!(|bank, steps| {
        steps.renamed("charge", "capture");
        steps.run("capture", async move |key| bank.call("charge", key).await).await?;
        step(bank, steps, "ship").await?;
        Ok(PAID)
    });
    let adds: Work<_> = method!(|bank, steps| {
        if steps.recorded::<String>("charge").await.is_none() {
            step(bank, steps, "screen").await?;
        }
        (CAREFUL.run)(bank, steps).await
    });
    let removes: Work<_> = method!(|bank, steps| {
        steps.recorded::<String>("charge").await;
        step(bank, steps, "ship").await?;
        Ok(PAID)
    });
    let cases = [
        (renames, "ship", "charge ship receipt"),
        (renames, "charge", "charge ship receipt"),
        (adds, "ship", "charge ship receipt"),
        (adds, "charge", "charge screen ship receipt"),
        (removes, "ship", "charge ship receipt"),
    ];
    for (run, failing, effects) in cases {
        let bank = Bank::default();
        let shop = after_deploy(&bank, failing, run).await;
        shop.pay().await.ran(201);
        sleep(MINUTE).await;
        assert_eq!(bank.effects(), effects);
    }
}

#[tokio::test(start_paused = true)]
async fn a_try_cannot_finish_by_skipping_a_call_in_doubt() {
    let skips: [Work<_>; 2] = [
        method!(|_, _| Ok(PAID)),
        method!(|_, steps| Ok(steps.recorded::<String>("charge").await.map_or(PAID, |_| SOLD_OUT))),
    ];
    for run in skips {
        let bank = Bank::default();
        let shop = after_deploy(&bank, "charge", run).await;
        sleep(4 * HOUR).await;
        shop.failure("\"charge\" had no value").await;
        assert_eq!(
            (shop.parked().await.summary.resumes_as, &*bank.effects()),
            (Stage::Forward, "charge")
        );
    }
}

async fn a_slip_in_a_steps_name_charges_nothing(backend: Backend) {
    // It parks, so that no try comes between the verbs.
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "charge").await.map_err(idem_runtime::Failure::park)?;
        step(bank, steps, "ship").await?;
        Ok(PAID)
    });
    for slip in ["Charge", "charge "] {
        let bank = Bank::default();
        let shop =
            Shop::open(backend.idempotency().await.namespace(slip), &bank, Code { run, ..CAREFUL });
        // An instance without the saga makes no dry run, so it cannot refuse the slip.
        let desk = backend.idempotency().await.namespace(slip);
        let desk = Shop::without_saga(desk, &bank, CAREFUL.handler);
        bank.set("charge", Act::LosesReply);
        shop.pay().await.refused(424, "parked");
        desk.mend(async |operator, seen| operator.resolve(seen, slip, "ch_1").await).await;
        shop.mend(async |operator, seen| operator.resume(seen).await).await;
        shop.failure(&format!("gave to {slip:?} lies unread")).await;
        assert_eq!(bank.calls("charge").len(), 1);

        shop.mend(async |operator, seen| operator.resolve(seen, "charge", "ch_1").await).await;
        shop.mend(async |operator, seen| operator.withdraw(seen, slip).await).await;
        assert_eq!(shop.ending().await.0, Ending::Finished);
        assert_eq!((bank.calls("charge").len(), &*bank.effects()), (1, "charge ship receipt"));
        assert_eq!(shop.inspect().await.steps, ["charge", "ship", "then/receipt"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_for_an_undos_step_needs_no_prefix_and_a_slip_refunds_nothing() {
    for name in ["refund", "undo/refund"] {
        let (bank, store) = (Bank::default(), MemoryStore::new());
        let shop = Shop::open(Idempotency::new(store.clone()), &bank, SELLS_OUT);
        let desk = Shop::without_saga(Idempotency::new(store), &bank, SELLS_OUT.handler);
        bank.set("refund", Act::LosesReply);
        shop.pay().await.ran(409);
        bank.called("refund", 1).await;
        pass_deadline(&shop.idempotency, &payment()).await;
        let calls = bank.calls("refund").len();
        desk.mend(async |operator, seen| operator.resolve(seen, "refnud", "re_1").await).await;
        shop.mend(async |operator, seen| operator.resume(seen).await).await;
        let seen = shop.failure("lies unread").await.summary.seen;
        let never_given =
            shop.idempotency.operator("grace", "A slip.").withdraw(seen, "charge").await;
        assert!(matches!(never_given, Err(MendError::Invalid(_))), "{never_given:?}");

        shop.mend(async |operator, seen| operator.withdraw(seen, "refnud").await).await;
        shop.mend(async |operator, seen| operator.resolve(seen, name, "re_1").await).await;
        assert_eq!(shop.ending().await.0, Ending::Undone);
        assert_eq!(bank.calls("refund").len(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_knows_of_a_rename_that_only_run_declares() {
    let code = Code {
        run: method!(|bank, steps| {
            steps.renamed("charge", "capture");
            steps.run("capture", async move |key| bank.call("charge", key).await).await?;
            Ok(SOLD_OUT)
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
    let shop = Shop::open(Idempotency::default(), &bank, code);
    shop.pay().await.ran(409);
    shop.ending().await;
    assert_eq!(bank.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn a_first_call_that_a_crash_has_cut_off_is_not_repeated_under_a_new_name() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    bank.set("charge", Act::Hangs);
    // A future that is never polled again stands for a process that has died.
    let dead = Shop::open(Idempotency::new(store.clone()), &bank, CAREFUL);
    let mut paying = Box::pin(dead.pay());
    assert!(tokio::time::timeout(super::SECOND, &mut paying).await.is_err());
    // It recovers nothing either, once it has been told to drain.
    assert!(tokio::time::timeout(super::SECOND, dead.idempotency.drain()).await.is_err());
    let run: Work<_> = method!(|bank, steps| {
        steps.run("capture", async move |key| bank.call("charge", key).await).await?;
        Ok(PAID)
    });
    let shop = Shop::open(Idempotency::new(store), &bank, Code { run, ..CAREFUL });
    sleep(4 * HOUR).await;
    assert_eq!(
        (shop.parked().await.summary.resumes_as, bank.calls("charge").len()),
        (Stage::Forward, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_rename_that_the_handler_declares_holds_in_run() {
    let code = Code {
        handler: handler!(|_, mut steps| -> Result<Checkout, idem_runtime::Refusal> {
            steps.renamed("charge", "capture");
            steps.start(Sale::default()).await
        }),
        run: method!(|bank, steps| {
            steps.run("capture", async move |key| bank.call("charge", key).await).await?;
            Ok(PAID)
        }),
        ..CAREFUL
    };
    let (bank, store) = (Bank::default(), MemoryStore::new());
    let deploy = |code| Shop::open(Idempotency::new(store.clone()), &bank, code);
    bank.set("ship", Act::Gives(500));
    deploy(CAREFUL).pay().await.refused(503, "try_again");
    deploy(code).pay().await.ran(201);
    assert_eq!(bank.calls("charge").len(), 1);
}
