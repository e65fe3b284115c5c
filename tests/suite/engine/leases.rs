//! Renewals that fail.

use std::time::Duration;

use idem_runtime::Refusal;
use tokio::time::sleep;

use super::scripted::{DENIED, Scripted, answer};

#[tokio::test(start_paused = true)]
async fn failed_renewals_back_off_but_save_the_lease_if_the_store_returns_in_time() {
    let (store, idempotency) = Scripted::new();
    tokio::spawn(idempotency.once("work", 1).run(std::future::pending::<Result<String, ()>>()));
    sleep(Duration::from_secs(1)).await;
    store.on_claims(DENIED);
    sleep(Duration::from_secs(24)).await;
    assert!(store.writes_of(0) < 20, "{}", store.writes_of(0));
    store.heal();
    // The claim's own lease has ended by now.
    sleep(Duration::from_secs(6)).await;
    assert_eq!(answer(idempotency.once("work", 1), "again").await, Err(Refusal::InProgress));
}
