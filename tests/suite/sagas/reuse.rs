//! A key that is used again after it has expired gets new downstream keys.

use std::collections::HashSet;

use axum::http::StatusCode;
use idem_runtime::{Idempotency, Keyring, MemoryStore};
use tokio::time::sleep;

use super::{DAY, HOUR, bank::Bank, shop::*};

#[tokio::test(start_paused = true)]
async fn a_key_that_is_taken_before_the_first_step_is_the_one_that_the_step_gets() {
    let handler: Handler = handler!(|_, mut steps| -> Result<String, StatusCode> {
        let early = steps.key("charge").to_string();
        let key = steps.run("charge", async |key| Ok::<_, StatusCode>(key.to_string())).await?;
        assert_eq!(early, key);
        Ok(key)
    });
    let store = MemoryStore::new();
    let open = || Shop::without_saga(Idempotency::new(store.clone()), &Bank::default(), handler);
    let first = open().pay().await.ran(200);
    sleep(DAY + HOUR).await;
    let shop = open();
    shop.pay().await.refused(503, "try_again");
    assert_ne!(shop.pay().await.ran(200).body, first.body);
}

#[tokio::test(start_paused = true)]
async fn a_history_whose_encryption_key_is_retired_neither_blocks_its_key_nor_repeats_a_charge() {
    let handler: Handler = handler!(|_, mut steps| -> Result<String, StatusCode> {
        steps.run("charge", async |key| Ok(key.to_string())).await
    });
    let (store, mut keys) = (MemoryStore::new(), HashSet::new());
    for day in 1..=16 {
        let sealed = Idempotency::new(store.clone()).encryption(Keyring::new([day; 32]));
        let reply = Shop::without_saga(sealed, &Bank::default(), handler).pay().await.ran(200);
        assert!(keys.insert(reply.body.to_vec()), "{day}");
        sleep(DAY + HOUR).await;
    }
}
