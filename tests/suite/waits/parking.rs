//! What the log and the hook tell a person of a saga that is parked, or undone at its deadline.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use idem_runtime::{Failure, Idempotency, MemoryStore, Outcome, SagaState};
use tokio::time::sleep;

use super::{
    DAY, MINUTE, SECOND,
    shop::{Bank, CAREFUL, Checkout, PROMISES, Run, STRAYS, Shop},
};
use crate::harness::Logs;

const UNDONE: &str = "the deadline has passed, so the operation is undone";

const PARKS: Run = |_, _| Box::pin(async { Err(Failure::park("disputed")) });

const IMPATIENT: Run = |bank, steps| {
    Box::pin(async move {
        steps.wait("paid", SECOND, async move || bank.ask("paid").await).await?;
        Ok(Outcome::Refused(Checkout::Declined))
    })
};

#[tokio::test(start_paused = true)]
async fn the_log_says_once_why_a_saga_was_parked() {
    let cases: [(Run, &[&str], &str); 6] = [
        (PARKS, &[], "no further try can help"),
        (IMPATIENT, &["paid"], "its checks have failed"),
        (CAREFUL, &["ship", "refund"], "its undo has not succeeded in time"),
        (PROMISES, &["intent"], "its client was told of success"),
        (STRAYS, &[], "its last try did not fit what is recorded"),
        (CAREFUL, &["receipt"], "its deadline has passed"),
    ];
    for (run, failing, reason) in cases {
        let (logs, bank) = (Logs::capture(), Bank::default());
        for step in failing {
            bank.set(|rules| rules.failing.insert(step));
        }
        let shop = Shop::with(Idempotency::default().on_parked(async |_| ()), &bank, run);
        shop.pay_briefly("7", "K").await;
        sleep(6 * MINUTE).await;
        assert_eq!(shop.state().await, SagaState::Parked, "{reason}");
        let text = logs.text();
        let counts = [reason, UNDONE].map(|words| text.matches(words).count());
        assert_eq!(counts, [1, failing.contains(&"refund").into()], "{reason}:\n{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_a_deploy_has_added_hears_of_a_saga_that_began_without_it() {
    let (logs, bank, store) = (Logs::capture(), Bank::default(), MemoryStore::new());
    bank.set(|rules| rules.not_yet.insert("settled"));
    Shop::open(Idempotency::new(store.clone()), &bank).pay("K").await.ran(201);
    sleep(6 * DAY).await;
    let alerts = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&alerts);
    let hooked = Idempotency::new(store).on_parked(move |_| {
        counted.fetch_add(1, SeqCst);
        async {}
    });
    let shop = Shop::open(hooked, &bank);
    sleep(MINUTE).await;
    assert_eq!((shop.state().await, alerts.load(SeqCst)), (SagaState::Parked, 1));
    logs.have(&["ERROR", "parked", "a wait has reached its limit"]);
}
