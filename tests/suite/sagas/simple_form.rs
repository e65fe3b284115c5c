//! A handler that calls its steps itself does not end on one that has no value.

use axum::http::StatusCode;
use idem_runtime::{
    Failure, Idempotency, Outcome, Saga, Steps,
    operations::{Cause, Ending, Stage},
    testing::pass_deadline,
};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    HOUR, MINUTE, SECOND,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::{Backend, Logs};

on_every_store!(
    a_success_that_outruns_its_charge_is_sent_but_not_stored,
    a_refusal_that_outruns_its_charge_is_final_and_parked,
    an_error_that_is_sent_as_a_success_is_not_replayed,
    a_webhook_goes_on_after_a_refusal,
    a_value_that_would_read_back_as_another_is_never_given_out,
);

/// Races the charge against a timer, and answers `STATUS` if that wins.
fn races<const STATUS: u16>() -> Handler {
    handler!(|bank, mut steps| -> Result<&'static str, StatusCode> {
        let charge = async |key| timeout(SECOND / 10, bank.call("charge", key)).await;
        let charge = steps.run("charge", async move |key| charge(key).await.map(Result::unwrap));
        charge.await.or(Err(StatusCode::from_u16(STATUS).unwrap()))?;
        step(&bank, &mut steps, "ship").await.map(|_| "shipped")
    })
}

async fn a_success_that_outruns_its_charge_is_sent_but_not_stored(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::without_saga(backend.idempotency().await, &bank, races::<202>());
    bank.set("charge", Act::Hangs);
    shop.pay().await.ran(202);
    assert!(shop.unfinished().await.unwrap().summary.has_call_in_doubt);
    bank.set("charge", Act::Works);
    shop.pay().await.ran(200);
    assert_eq!((shop.ending().await, &*bank.effects()), ((Ending::Finished, None), "charge ship"));
}

async fn a_refusal_that_outruns_its_charge_is_final_and_parked(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::without_saga(backend.idempotency().await, &bank, races::<409>());
    bank.set("charge", Act::Hangs);
    let first = shop.pay().await.ran(409);
    let parked = shop.parked().await.summary;
    assert_eq!(
        (parked.cause, parked.last_failure.unwrap().step),
        (Some(Cause::Refused), Some("charge".into()))
    );
    bank.set("charge", Act::Works);
    shop.pay().await.replays(&first);
    assert_eq!(bank.effects(), "charge");
}

async fn an_error_that_is_sent_as_a_success_is_not_replayed(backend: Backend) {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, String> {
        step(&bank, &mut steps, "charge").await.map_err(|status| status.to_string())
    });
    let bank = Bank::default();
    let shop = Shop::without_saga(backend.idempotency().await, &bank, handler);
    bank.set("charge", Act::Gives(500));
    shop.pay().await.ran(200);
    bank.set("charge", Act::Works);
    assert_eq!(shop.pay().await.ran(200).body, "charge");
}

async fn a_webhook_goes_on_after_a_refusal(backend: Backend) {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        step(&bank, &mut steps, "log").await?;
        bank.call("find order", uuid::Uuid::nil()).await?;
        step(&bank, &mut steps, "ship").await
    });
    let bank = Bank::default();
    let shop = Shop::without_saga(backend.idempotency().await, &bank, handler);
    for failing in ["find order", "ship"] {
        bank.set(failing, Act::Gives(404));
        shop.post("/hook").await.ran(404);
        bank.set(failing, Act::Works);
    }
    shop.post("/hook").await.ran(200);
    assert_eq!(bank.effects(), "log find order ship");
}

async fn a_value_that_would_read_back_as_another_is_never_given_out(backend: Backend) {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        let find = async move |key| bank.call("find", key).await.map(|_| Some(()));
        Ok(format!("{:?}", steps.run("find", find).await?))
    });
    let (bank, logs) = (Bank::default(), Logs::capture());
    let shop = Shop::without_saga(backend.idempotency().await, &bank, handler);
    for _ in 0..2 {
        shop.pay().await.refused(500, "misconfigured");
    }
    logs.have(&["ERROR", "\"find\"", "use a `bool`"]);
    assert_eq!(bank.calls("find").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_returns_early_does_not_end_a_call_in_doubt() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        if !bank.effects().is_empty() {
            return Err(StatusCode::CONFLICT);
        }
        step(&bank, &mut steps, "charge").await
    });
    let bank = Bank::default();
    let shop = Shop::without_saga(Idempotency::default(), &bank, handler);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.ran(504);
    shop.pay().await.ran(409);
    shop.parked().await;
}

/// Its value is that of the step `order`.
#[derive(Serialize, Deserialize)]
struct Successor(String);

impl Saga for Successor {
    const NAME: &'static str = "successor";
    const TAKES_OVER: &'static [&'static str] = &[" post  /pay"];
    type State = Bank;
    type Answer = String;

    async fn run(&self, bank: &Bank, steps: &mut Steps) -> Result<Outcome<String>, Failure> {
        step(bank, steps, "charge").await?;
        Ok(Outcome::Finished(self.0.clone()))
    }

    async fn undo(&self, bank: &Bank, steps: &mut Steps) -> Result<(), Failure> {
        (CAREFUL.undo)(bank, steps).await
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_parked_at_its_deadline_and_a_saga_can_take_it_over() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        step(&bank, &mut steps, "order").await?;
        step(&bank, &mut steps, "charge").await
    });
    let (bank, idempotency) = (Bank::default(), Idempotency::default());
    let shop = Shop::without_saga(idempotency.clone(), &bank, handler);
    bank.set("charge", Act::LosesReply);
    shop.pay().await.ran(504);
    sleep(HOUR).await;
    assert_eq!(
        (shop.unfinished().await.unwrap().summary.stage, bank.calls("charge").len()),
        (Stage::Forward, 1)
    );
    pass_deadline(&shop.idempotency, &payment()).await;
    assert!(!shop.parked().await.summary.has_saga);

    bank.set("charge", Act::Works);
    let starts: Handler = handler!(|_, steps| -> Result<String, idem_runtime::Refusal> {
        steps.start(Successor("a later value".into())).await
    });
    let shop = Shop::without_saga(idempotency.saga::<Successor>(bank.clone()), &bank, starts);
    shop.mend(async |operator, seen| operator.resume(seen).await).await;
    sleep(MINUTE).await;
    assert_eq!(shop.ending().await, (Ending::Finished, Some(Cause::Deadline)));
    assert_eq!((&shop.pay().await.body[..], &*bank.effects()), (&b"order"[..], "order charge"));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_after_a_crash_within_a_call_is_parked() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<String, StatusCode> {
        step(&bank, &mut steps, "reserve").await?;
        if bank.effects().contains("charge") {
            return Err(StatusCode::CONFLICT);
        }
        step(&bank, &mut steps, "charge").await
    });
    let (bank, store) = (Bank::default(), idem_runtime::MemoryStore::new());
    bank.set("charge", Act::Hangs);
    // A future that is never polled again stands for a process that has died.
    let dead = Shop::without_saga(Idempotency::new(store.clone()), &bank, handler);
    let mut paying = Box::pin(dead.pay());
    assert!(timeout(SECOND, &mut paying).await.is_err());
    sleep(MINUTE).await;
    let shop = Shop::without_saga(Idempotency::new(store), &bank, handler);
    shop.pay().await.ran(409);
    shop.parked().await;
}

#[tokio::test(start_paused = true)]
async fn a_response_before_any_step_is_replayed_and_shows_no_ending() {
    let handler: Handler = handler!(|_, _| -> StatusCode { StatusCode::BAD_REQUEST });
    let shop = Shop::without_saga(Idempotency::default(), &Bank::default(), handler);
    let first = shop.pay().await.ran(400);
    shop.pay().await.replays(&first);
    assert_eq!(shop.inspect().await.ending, None);
}
