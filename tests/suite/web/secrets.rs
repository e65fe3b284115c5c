//! Fingerprints that are keyed with a secret.

use axum::http::Method;
use idem_runtime::{Idempotency, Operation, Scope};

use crate::{harness::Backend, transactions::bank::Bank};

const OLD: [u8; 32] = [1; 32];
const NEW: [u8; 32] = [2; 32];
const OTHER_ORDER: &str = r#"{"sku":"jam","quantity":1}"#;

on_every_store! {
    a_stored_fingerprint_depends_on_the_key_and_on_the_secret,
    records_match_while_a_secret_is_introduced_and_rotated,
}

async fn a_stored_fingerprint_depends_on_the_key_and_on_the_secret(backend: Backend) {
    let plain = backend.idempotency().await;
    let keyed = plain.clone().fingerprint_secret(NEW);
    let stored = async |idempotency: &Idempotency, key| {
        backend.shop.serve(idempotency.clone()).await.post("/orders").key(key).await.ran(201);
        let operation = Operation::request(Scope::user("ada"), Method::POST, "/orders", key);
        let record = backend.raw(idempotency.record_id(&operation).unwrap(), None).await.unwrap();
        let state = idempotency.inspect(&operation).await.unwrap().unwrap().state;
        assert_eq!(idempotency.forget(&operation, state).await, Ok(true));
        record[11..27].to_vec()
    };
    let first = stored(&plain, "a").await;
    assert_eq!(stored(&plain, "a").await, first);
    assert_ne!(stored(&plain, "b").await, first);
    assert_ne!(stored(&keyed, "a").await, first);
}

async fn records_match_while_a_secret_is_introduced_and_rotated(backend: Backend) {
    let plain = backend.idempotency().await;
    let deploys = [
        plain.clone(),
        plain.clone().also_match_fingerprint_secret(OLD),
        plain.clone().fingerprint_secret(OLD),
        plain.clone().fingerprint_secret(OLD).also_match_fingerprint_secret(NEW),
        plain.clone().fingerprint_secret(NEW).also_match_fingerprint_secret(OLD),
    ];
    for (at, pair) in deploys.windows(2).enumerate() {
        let before = backend.shop.serve(pair[0].clone()).await;
        let after = backend.shop.serve(pair[1].clone()).await;
        for (user, one, other) in [("ada", &before, &after), ("bob", &after, &before)] {
            let failed = one.post("/orders").user(user).key(at).status(500).await.ran(500);
            let retry = other.post("/orders").user(user).key(at);
            retry.clone().body(OTHER_ORDER).await.refused(422, "key_reused");
            let first = retry.await.ran(201);
            assert_eq!(first.json()["charge"], failed.json()["charge"]);
            one.post("/orders").user(user).key(at).await.replays(&first);
        }
    }
}

#[tokio::test]
async fn a_tx_commits_once_across_the_introduction_of_a_secret() {
    let bank = Bank::open(None).await;
    bank.serve().await.post("/orders").status(500).await.ran(500);
    let keyed = bank.serve_on(bank.instance(&bank.url).fingerprint_secret(NEW)).await;
    keyed.post("/orders").body(OTHER_ORDER).await.refused(422, "key_reused");
    let first = keyed.post("/orders").await.ran(201);
    keyed.post("/orders").await.replays(&first);
    assert_eq!(bank.entries().await, 1);
}
