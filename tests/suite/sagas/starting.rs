//! A saga is known by its type, and a mistake in its set-up has no effect.

use axum::{Router, routing::post};
use idem_runtime::{
    Failure, Idempotency, MemoryStore, OnceError, Outcome, Refusal, Saga, Steps, idempotent,
    operations::{Ending, Stage},
};
use idem_tests::AllUnfinished;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tower::ServiceExt;

use super::{
    HOUR, MINUTE,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::{Backend, Logs};

on_every_store!(
    a_saga_that_is_not_registered_has_no_effect,
    its_value_is_sealed_and_goes_at_the_end
);

async fn a_saga_that_is_not_registered_has_no_effect(backend: Backend) {
    let (bank, logs) = (Bank::default(), Logs::capture());
    let shop = Shop::without_saga(backend.idempotency().await, &bank, CAREFUL.handler);
    shop.pay().await.refused(500, "misconfigured");
    logs.have(&["ERROR", ".saga::<", "Sale>(state)"]);
    assert_eq!((bank.effects(), shop.unfinished().await), (String::new(), None));

    // The router has an earlier clone than the one that gets the saga.
    let _later = shop.idempotency.clone().saga::<Sale>((bank.clone(), SELLS_OUT));
    shop.pay().await.ran(409);
    assert_eq!(shop.ending().await.0, Ending::Undone);
    assert_eq!(bank.effects(), "charge refund");
}

async fn its_value_is_sealed_and_goes_at_the_end(backend: Backend) {
    let handler: Handler = handler!(|_, steps| -> Result<Checkout, Refusal> {
        steps.start(Sale { card: "tok_visa".into() }).await
    });
    for is_sealed in [true, false] {
        let (bank, plain) = (Bank::default(), backend.idempotency().await);
        let idempotency = match is_sealed {
            true => plain.namespace("sealed").encryption(idem_runtime::Keyring::new([7; 32])),
            false => plain,
        };
        let shop = Shop::open(idempotency, &bank, Code { handler, ..CAREFUL });
        bank.set("ship", Act::Gives(500));
        shop.pay().await.refused(503, "try_again");
        assert_eq!(shop.unfinished().await.unwrap().value.unwrap(), r#"{"card":"tok_visa"}"#);
        assert_eq!(backend.holds("tok_visa").await, !is_sealed);

        bank.set("ship", Act::Works);
        shop.ending().await;
        let is_gone = async || (!backend.holds("tok_visa").await).then_some(());
        idem_tests::eventually("the value has gone", is_gone).await;
    }
}

/// It has no `then`.
#[derive(Serialize, Deserialize)]
struct Tip(u32);

impl Saga for Tip {
    const NAME: &'static str = "tip";
    type State = Bank;
    type Answer = u32;

    async fn run(&self, bank: &Bank, steps: &mut Steps) -> Result<Outcome<u32>, Failure> {
        step(bank, steps, "charge").await?;
        Ok(if self.0 > 0 { Outcome::Finished(self.0) } else { Outcome::Refused(0) })
    }

    async fn undo(&self, bank: &Bank, steps: &mut Steps) -> Result<(), Failure> {
        Ok(step(bank, steps, "refund").await.map(drop)?)
    }
}

async fn tip(idempotency: &Idempotency, key: &str, cents: u32) -> Result<u32, OnceError<Refusal>> {
    idempotency.once("tip", key).run_with_steps(move |steps| steps.start(Tip(cents))).await
}

#[tokio::test(start_paused = true)]
async fn every_try_gets_the_first_value_and_every_call_its_answer() {
    let bank = Bank::default();
    let idempotency = Idempotency::default().saga::<Tip>(bank.clone());
    bank.set("charge", Act::LosesReply);
    for key in ["retried", "recovered", "undone"] {
        let failed = tip(&idempotency, key, 5).await;
        assert!(matches!(failed, Err(OnceError::Refused(Refusal::TryAgain { .. }))), "{failed:?}");
    }
    let undone = idem_runtime::Operation::once(idem_runtime::Scope::global(), "tip", "undone");
    idem_runtime::testing::pass_deadline(&idempotency, &undone).await;
    bank.set("charge", Act::Works);
    assert_eq!(tip(&idempotency, "retried", 9).await, Ok(5));
    sleep(MINUTE).await;
    assert_eq!(idempotency.unfinished().await.unwrap(), []);
    for _ in 0..2 {
        assert_eq!(tip(&idempotency, "recovered", 9).await, Ok(5));
        assert_eq!(tip(&idempotency, "undone", 9).await, Err(Refusal::Undone.into()));
        assert_eq!(tip(&idempotency, "refused", 0).await, Ok(0));
        sleep(MINUTE).await;
    }
    assert_eq!(bank.effects(), "charge charge charge refund charge refund");
}

#[tokio::test(start_paused = true)]
async fn a_saga_without_then_has_ended_when_it_answers() {
    let idempotency = Idempotency::default().saga::<Tip>(Bank::default());
    assert_eq!(tip(&idempotency, "K", 5).await, Ok(5));
    let operation = idem_runtime::Operation::once(idem_runtime::Scope::global(), "tip", "K");
    let inspection = idempotency.inspect(&operation).await.unwrap().unwrap();
    assert_eq!(inspection.ending, Some(Ending::Finished));
}

#[tokio::test(start_paused = true)]
async fn a_saga_is_recovered_by_an_instance_that_has_no_such_route() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    bank.set("ship", Act::Gives(500));
    Shop::open(Idempotency::new(store.clone()), &bank, CAREFUL)
        .pay()
        .await
        .refused(503, "try_again");
    bank.set("ship", Act::Works);
    let _worker = Idempotency::new(store).saga::<Sale>((bank.clone(), CAREFUL));
    sleep(MINUTE).await;
    assert_eq!(bank.effects(), "charge ship receipt");
}

#[tokio::test(start_paused = true)]
async fn a_saga_that_no_instance_has_any_more_is_parked() {
    let (bank, store) = (Bank::default(), MemoryStore::new());
    bank.set("ship", Act::Gives(500));
    Shop::open(Idempotency::new(store.clone()), &bank, CAREFUL)
        .pay()
        .await
        .refused(503, "try_again");
    let shop = Shop::without_saga(Idempotency::new(store), &bank, CAREFUL.handler);
    sleep(7 * HOUR).await;
    assert_eq!(shop.parked().await.summary.resumes_as, Stage::Undoing);
}

#[tokio::test(start_paused = true)]
async fn a_step_before_the_start_stops_the_handler() {
    let handler: Handler = handler!(|bank, mut steps| -> Result<Checkout, Refusal> {
        step(&bank, &mut steps, "order").await.unwrap();
        steps.start(Sale::default()).await
    });
    let (bank, logs) = (Bank::default(), Logs::capture());
    let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..CAREFUL });
    shop.pay().await.refused(500, "misconfigured");
    logs.have(&["ERROR", "move that into the saga's `run`"]);
    sleep(4 * HOUR).await;
    shop.parked().await;
    assert_eq!(bank.effects(), "order");
}

#[tokio::test]
async fn clones_that_register_one_saga_keep_their_own_states() {
    #[idempotent(scope = "global")]
    async fn pay(steps: Steps) -> Result<(), Refusal> {
        steps.start(Tip(5)).await.map(drop)
    }
    let (base, banks) = (Idempotency::default(), [Bank::default(), Bank::default()]);
    let tenants =
        [0, 1].map(|n| base.clone().namespace(n.to_string()).saga::<Tip>(banks[n].clone()));
    let router = Router::new().route("/pay", post(pay)).layer(tenants[0].clone());
    assert_eq!(router.oneshot(request("/pay")).await.unwrap().status(), 200);
    assert_eq!(banks.map(|bank| bank.effects()), ["charge", ""]);
}

#[test]
#[should_panic = "both claim \"saga tip\""]
fn two_types_cannot_have_one_name() {
    #[derive(Serialize, Deserialize)]
    struct Gratuity;

    impl Saga for Gratuity {
        const NAME: &'static str = "tip";
        type State = ();
        type Answer = ();

        async fn run(&self, (): &(), _: &mut Steps) -> Result<Outcome<()>, Failure> {
            Ok(Outcome::Finished(()))
        }

        async fn undo(&self, (): &(), _: &mut Steps) -> Result<(), Failure> {
            Ok(())
        }
    }
    let _ = Idempotency::default().saga::<Tip>(Bank::default()).saga::<Gratuity>(());
}

#[tokio::test(start_paused = true)]
async fn a_saga_that_is_made_of_one_without_then_keeps_its_own() {
    let run: Work<_> = method!(|bank, steps| {
        Tip(5).run(bank, steps).await?;
        Tip(5).then(bank, steps).await.map(|()| PAID)
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { run, ..CAREFUL });
    shop.pay().await.ran(201);
    shop.ending().await;
    assert_eq!(bank.effects(), "charge receipt");
}

#[test]
#[should_panic = "`TAKES_OVER` has \"POST pay\""]
fn a_saga_cannot_take_over_what_is_no_route() {
    #[derive(Serialize, Deserialize)]
    struct Heir;

    impl Saga for Heir {
        const NAME: &'static str = "heir";
        const TAKES_OVER: &'static [&'static str] = &["POST pay"];
        type State = ();
        type Answer = ();

        async fn run(&self, (): &(), _: &mut Steps) -> Result<Outcome<()>, Failure> {
            Ok(Outcome::Finished(()))
        }

        async fn undo(&self, (): &(), _: &mut Steps) -> Result<(), Failure> {
            Ok(())
        }
    }
    let _ = Idempotency::default().saga::<Heir>(());
}
