//! Any error is tried again, unless the code says otherwise.

use std::time::Duration;

use idem_runtime::{
    Failure, Idempotency, Outcome,
    operations::{Cause, Ending, Stage},
    testing::{TestSteps, fail_each_step, pass_deadline},
};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, MINUTE, SECOND,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::Backend;

on_every_store!(
    a_swallowed_error_ends_neither_an_undo_nor_the_work_after_the_answer,
    the_code_can_park_a_refund_that_will_never_succeed,
    no_try_starts_before_the_pause_that_the_code_asks_for,
);

#[tokio::test(start_paused = true)]
async fn no_status_of_a_provider_ends_an_undo_or_the_work_after_the_answer() {
    for (code, failing, stage) in
        [(SELLS_OUT, "refund", Stage::Undoing), (CAREFUL, "receipt", Stage::Continuing)]
    {
        for status in [400, 401, 404, 409, 429, 500] {
            let bank = Bank::default();
            let shop = Shop::open(Idempotency::default(), &bank, code);
            bank.set(failing, Act::Gives(status));
            let first = shop.pay().await;
            sleep(4 * HOUR).await;
            assert!(bank.calls(failing).len() > 10, "{failing} {status}");
            assert_eq!(shop.parked().await.summary.resumes_as, stage);

            bank.set(failing, Act::Works);
            shop.mend(async |operator, seen| operator.resume(seen).await).await;
            let expected = match stage {
                Stage::Undoing => (Ending::Undone, Some(Cause::Refused)),
                _ => (Ending::Finished, Some(Cause::Deadline)),
            };
            assert_eq!(shop.ending().await, expected);
            assert!(bank.effects().ends_with(failing));
            shop.pay().await.replays(&first);
        }
    }
}

async fn a_swallowed_error_ends_neither_an_undo_nor_the_work_after_the_answer(backend: Backend) {
    for (code, name) in [(SELLS_OUT, "undo/payout"), (CAREFUL, "then/payout")] {
        let careless: Work<()> = method!(|bank, steps| {
            let _ = step(bank, steps, "payout").await;
            Ok(())
        });
        let (bank, code) = (Bank::default(), Code { undo: careless, then: careless, ..code });
        let shop = Shop::open(backend.idempotency().await.namespace(name), &bank, code);
        bank.set("payout", Act::Gives(400));
        shop.pay().await;
        bank.called("payout", 2).await;
        pass_deadline(&shop.idempotency, &payment()).await;
        let failure = shop.parked().await.summary.last_failure.unwrap();
        assert_eq!(failure.step.as_deref(), Some(name));
        assert!(failure.message.unwrap().contains("had no value"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_cannot_end_by_skipping_the_step_that_failed_before() {
    let undo: Work<()> = method!(|bank, steps| {
        if bank.calls("refund").is_empty() {
            step(bank, steps, "refund").await?;
        }
        Ok(())
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { undo, ..SELLS_OUT });
    bank.set("refund", Act::Gives(429));
    shop.pay().await.ran(409);
    sleep(4 * HOUR).await;
    assert_eq!(shop.parked().await.summary.resumes_as, Stage::Undoing);
}

async fn the_code_can_park_a_refund_that_will_never_succeed(backend: Backend) {
    let undo: Work<()> = method!(|bank, steps| {
        step(bank, steps, "refund").await.or(Err(Failure::park("The charge is disputed.")))?;
        Ok(())
    });
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, Code { undo, ..SELLS_OUT });
    bank.set("refund", Act::Gives(400));
    shop.pay().await.ran(409);
    let parked = shop.parked().await.summary;
    assert_eq!(parked.last_failure.unwrap().message.unwrap(), "The charge is disputed.");
    assert_eq!((parked.cause, bank.calls("refund").len()), (Some(Cause::Refused), 1));

    shop.mend(async |operator, seen| operator.close(seen, axum::http::Response::new("")).await)
        .await;
    assert_eq!(shop.ending().await, (Ending::Closed, Some(Cause::Refused)));
}

#[tokio::test(start_paused = true)]
async fn a_client_is_told_when_run_parks() {
    let bank = Bank::default();
    let code = Code { run: method!(|_, _| Err(Failure::park("It looks like fraud."))), ..CAREFUL };
    let shop = Shop::open(Idempotency::default(), &bank, code);
    shop.pay().await.refused(424, "parked");
    assert_eq!(shop.parked().await.summary.cause, Some(Cause::Failure));
    shop.pay().await.refused(424, "parked");
}

async fn no_try_starts_before_the_pause_that_the_code_asks_for(backend: Backend) {
    let run: Work<_> = method!(|bank, steps| {
        let charge = step(bank, steps, "charge").await;
        charge.map_err(|status| Failure::retry_after(4 * SECOND, status))?;
        Ok(PAID)
    });
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, Code { run, ..CAREFUL });
    bank.set("charge", Act::Gives(429));
    assert_eq!(shop.pay().await.refused(503, "try_again").headers["retry-after"], "4");
    bank.set("charge", Act::Works);
    while shop.pay().await.status != 201 {
        sleep(SECOND / 4).await;
    }
    let calls = bank.calls("charge");
    assert_eq!(calls.len(), 2);
    // A store counts a lifetime from when its write lands, and in milliseconds.
    assert!(calls[1] - calls[0] >= 4 * SECOND - Duration::from_millis(20), "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn pauses_start_near_a_second_and_double() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, CAREFUL);
    bank.set("charge", Act::Gives(402));
    shop.pay().await.refused(503, "try_again");
    sleep(2 * MINUTE).await;
    let calls = bank.calls("charge");
    assert!(calls.len() >= 7);
    for (doublings, pair) in calls.windows(2).enumerate() {
        let ratio = (pair[1] - pair[0]).as_secs_f64() / f64::from(1 << doublings);
        assert!((0.75..1.4).contains(&ratio), "{doublings}: {ratio}");
    }
    let failure = shop.unfinished().await.unwrap().summary.last_failure.unwrap();
    assert_eq!(
        (failure.step.unwrap(), failure.message.unwrap()),
        ("charge".into(), "402 Payment Required".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_step_that_hangs_is_named() {
    // It hangs after its client has left, in recovery, and after the answer.
    for (name, first) in [("ship", Act::Hangs), ("ship", Act::Gives(500)), ("receipt", Act::Hangs)]
    {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, CAREFUL);
        bank.set(name, first);
        let _ = timeout(SECOND / 2, shop.pay()).await;
        bank.set(name, Act::Hangs);
        sleep(7 * MINUTE).await;
        let failure = shop.unfinished().await.unwrap().summary.last_failure.unwrap();
        assert!(failure.step.as_ref().unwrap().ends_with(name), "{failure:?}");
        assert!(failure.message.unwrap().contains("hung"), "{name} {first:?}");
    }
}

#[tokio::test]
async fn each_method_can_be_tested_alone() {
    let (idempotency, bank) = (Idempotency::default(), Bank::default());
    let (steps, state) =
        (|| TestSteps::on(&idempotency).with("charge", "ch_1"), || (bank.clone(), CAREFUL));
    assert_eq!(steps().run(Sale::default(), state()).await, Ok(PAID));
    assert_eq!(steps().then(Sale::default(), state()).await, Ok(()));
    assert_eq!(steps().with("undo/find", true).undo(Sale::default(), state()).await, Ok(()));
    assert_eq!(bank.effects(), "ship receipt refund");
    bank.set("receipt", Act::Gives(404));
    assert_eq!(
        steps().then(Sale::default(), state()).await.unwrap_err().message(),
        "404 Not Found"
    );
}

#[tokio::test]
async fn a_method_that_is_tested_alone_can_wait_and_cannot_swallow_an_error() {
    let then: Work<()> = method!(|bank, steps| {
        steps.wait("settled", HOUR, async || Ok::<_, Failure>(Some(true))).await?;
        let _ = step(bank, steps, "receipt").await;
        Ok(())
    });
    let bank = Bank::default();
    bank.set("receipt", Act::Gives(500));
    let steps = TestSteps::on(&Idempotency::default());
    let failure = steps.then(Sale::default(), (bank, Code { then, ..CAREFUL })).await.unwrap_err();
    assert_eq!(failure.message(), r#"the step "then/receipt" has no value"#);
}

#[tokio::test(start_paused = true)]
async fn failing_each_step_leaves_a_saga_that_waits_waiting() {
    let waits: Work<()> = method!(|bank, steps| {
        let check = async move || bank.call("check", uuid::Uuid::nil()).await.map(|_| None::<bool>);
        Ok(steps.wait("settled", HOUR, check).await.map(drop)?)
    });
    let run: Work<_> = method!(|bank, steps| {
        let check = async move || bank.call("check", uuid::Uuid::nil()).await.map(|_| None::<bool>);
        steps.wait("settled", HOUR, check).await?;
        Ok(Outcome::Waiting(Checkout::Paid))
    });
    // The client's retry makes one more check of a wait in `run`.
    for (code, checks) in [(Code { run, ..CAREFUL }, 2), (Code { then: waits, ..CAREFUL }, 1)] {
        let mut last_round = None;
        fail_each_step(async |failing| {
            let bank = Bank::default();
            let shop = Shop::open(Idempotency::default(), &bank, code);
            let status = failing.send(&shop.router, request("/pay")).await.status().as_u16();
            let is_waiting = shop.unfinished().await.is_some_and(|it| it.summary.wait.is_some());
            last_round = Some((status, is_waiting, bank.calls("check").len()));
        })
        .await;
        assert_eq!(last_round, Some((201, true, checks)));
    }
}

#[tokio::test(start_paused = true)]
async fn failing_each_step_leaves_a_saga_that_parks_parked() {
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "payout").await.map(|_| PAID).map_err(Failure::park)
    });
    let then: Work<()> = method!(|bank, steps| {
        step(bank, steps, "payout").await.map(drop).map_err(Failure::park)
    });
    for code in [Code { run, ..CAREFUL }, Code { then, ..CAREFUL }] {
        let mut last_round = None;
        fail_each_step(async |failing| {
            let bank = Bank::default();
            bank.set("payout", Act::Gives(400));
            let shop = Shop::open(Idempotency::default(), &bank, code);
            failing.send(&shop.router, request("/pay")).await;
            let stage = shop.unfinished().await.map(|it| it.summary.stage);
            last_round = Some((stage, bank.calls("payout").len()));
        })
        .await;
        assert_eq!(last_round, Some((Some(Stage::Parked), 1)));
    }
}
