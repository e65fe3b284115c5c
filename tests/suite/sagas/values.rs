//! Values that do not read back, and those that an operator gives.

use idem_runtime::{
    Failure, Idempotency, Refusal, Steps, operations::MendError, testing::TestSteps,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    MINUTE,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::Logs;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Either<A, B> {
    First(A),
    Second(B),
}

async fn is_refused<T: Serialize + DeserializeOwned + Send + 'static>(value: T) -> bool {
    let record = async move |mut steps: Steps| {
        steps.run("reply", async move |_| Ok::<_, ()>(value)).await.is_ok()
    };
    TestSteps::on(&Idempotency::default()).call(record).await == Err(Refusal::Misconfigured)
}

#[tokio::test]
async fn a_variant_that_would_read_back_as_its_twin_is_never_given_out() {
    #[derive(Serialize, Deserialize)]
    struct Paid;
    #[derive(Serialize, Deserialize)]
    struct Declined;
    assert!(!is_refused(Either::<Paid, Declined>::First(Paid)).await);
    assert!(is_refused(Either::<Paid, Declined>::Second(Declined)).await);

    #[derive(Serialize, Deserialize)]
    struct Credit(u32);
    #[derive(Serialize, Deserialize)]
    struct Debit(u32);
    assert!(is_refused(Either::<Credit, Debit>::Second(Debit(5))).await);

    #[derive(Serialize, Deserialize)]
    enum Charge {
        Done,
    }
    #[derive(Serialize, Deserialize)]
    enum Refund {
        Done,
    }
    assert!(is_refused(Either::<Charge, Refund>::Second(Refund::Done)).await);
}

async fn fails_to_read<T: DeserializeOwned + Send>(value: Value) {
    let steps = TestSteps::on(&Idempotency::default()).with("charge", value);
    let read = steps.call(async |steps| steps.recorded::<T>("charge").await.is_some()).await;
    assert_eq!(read, Err(Refusal::Misconfigured));
}

#[tokio::test]
async fn the_log_names_a_missing_field_and_quotes_no_value_that_looks_like_a_message() {
    #[derive(Deserialize)]
    enum Nothing {}

    let logs = Logs::capture();
    fails_to_read::<Sale>(json!({})).await;
    logs.have(&["ERROR", "missing field `card`"]);
    fails_to_read::<Nothing>(json!("declined, expected tok_visa")).await;
    logs.have(&["ERROR", "its type refuses it"]);
    assert!(!logs.text().contains("tok_visa"));
}

/// It parks at whichever step fails.
const PARKS: Code = Code {
    run: method!(|bank, steps| {
        step(bank, steps, "charge").await.map_err(Failure::park)?;
        step(bank, steps, "ship").await.map_err(Failure::park)?;
        Ok(PAID)
    }),
    ..CAREFUL
};

#[tokio::test(start_paused = true)]
async fn a_saga_stands_at_a_given_value_until_its_code_reads_that() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, PARKS);
    bank.set("charge", Act::LosesReply);
    bank.set("ship", Act::Gives(500));
    shop.pay().await.refused(424, "parked");
    shop.mend(async |operator, seen| operator.resolve(seen, "charge", "ch_1").await).await;
    let seen = shop.unfinished().await.unwrap().summary.seen;
    assert_eq!(shop.idempotency.next_step(seen).await.unwrap().unwrap().name, "charge");

    sleep(2 * MINUTE).await;
    shop.mend(async |operator, seen| operator.resume(seen).await).await;
    let read = shop.failure("500").await;
    assert_eq!(shop.idempotency.next_step(read.summary.seen).await.unwrap().unwrap().name, "ship");
    assert!(read.steps[0].at > MINUTE, "{read:?}");
}

#[tokio::test(start_paused = true)]
async fn a_saga_that_needs_no_value_is_given_none() {
    // The bank's last call stands for a query outside the steps.
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "charge").await?;
        bank.call("query", uuid::Uuid::nil()).await.map_err(Failure::park)?;
        Ok(PAID)
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { run, ..CAREFUL });
    bank.set("query", Act::Gives(500));
    shop.pay().await.refused(424, "parked");
    bank.set("query", Act::Works);
    let seen = shop.parked().await.summary.seen;
    let given = shop.idempotency.operator("grace", "A slip.").resolve(seen, "ship", "sh_1").await;
    assert!(matches!(&given, Err(MendError::DoesNotFit(it)) if it.contains("Resume")), "{given:?}");
}

/// The sketch that an operator gets of a step whose value is a `T`.
async fn shape_of<T: Serialize + DeserializeOwned + Send + 'static>() -> String {
    let run: Work<_> = method!(|_, steps| {
        steps.run("find", async |_| Err::<T, _>(Failure::park("It is gone."))).await?;
        Ok(PAID)
    });
    let shop = Shop::open(Idempotency::default(), &Bank::default(), Code { run, ..CAREFUL });
    shop.pay().await.refused(424, "parked");
    let seen = shop.parked().await.summary.seen;
    shop.idempotency.next_step(seen).await.unwrap().unwrap().shape
}

#[tokio::test(start_paused = true)]
async fn the_sketch_of_a_type_that_contains_itself_is_short_enough_to_read() {
    #[derive(Serialize, Deserialize)]
    struct Chain {
        next: Option<Box<Chain>>,
    }
    #[derive(Serialize, Deserialize)]
    enum Rule {
        Not(Box<Rule>),
        Before(Box<Rule>),
        After(Box<Rule>),
        Once(Box<Rule>),
    }

    let (deep, wide) = (shape_of::<Chain>().await, shape_of::<Rule>().await);
    assert!(deep.starts_with(r#"{"next": {"next": "#) && deep.len() < 500, "{deep}");
    assert!(wide.starts_with(r#"{"Not": {"Not": "#) && wide.len() < 10_000, "{}", wide.len());
}
