//! Answers that the store is slow to take, or does not take at all.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{Idempotency, Keyring, OnceError, Refusal, StoreError};
use tokio::time::sleep;

use super::scripted::{DOWN, Fault, REJECTED, Scripted, answer};
use crate::harness::{Logs, Shop};

const MEGABYTE: usize = 1_000_000;

fn large() -> String {
    "x".repeat(MEGABYTE)
}

async fn is_noted(idempotency: &Idempotency, key: usize) -> bool {
    let retry = answer(idempotency.once("work", key), "again").await;
    assert!(retry.as_deref() != Ok("again"), "it ran twice");
    matches!(retry, Err(Refusal::ResponseNotStored { .. }))
}

#[tokio::test(start_paused = true)]
async fn answers_on_a_slow_link_are_sent_once_and_keep_their_leases() {
    let (logs, (store, idempotency)) = (Logs::capture(), Scripted::new());
    // 40 Mbit/s, so the last answer takes nine seconds, or three leases.
    store.on_outcomes(Fault::Queue(5_000_000));
    let once = |key| idempotency.once("work", key).lease(Duration::from_secs(3));
    for first in join_all((0..45).map(|key| answer(once(key), large()))).await {
        assert_eq!(first.unwrap().len(), MEGABYTE);
    }
    sleep(Duration::from_secs(6)).await;
    assert_eq!(answer(once(44), "again").await, Err(Refusal::InProgress));
    idempotency.drain().await;
    assert_eq!(store.writes_of(MEGABYTE), 45);
    assert_eq!(answer(once(44), "again").await.unwrap().len(), MEGABYTE);
    assert!(!logs.text().contains("ERROR"), "{}", logs.text());
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_outlasts_its_deadline_gets_a_longer_one() {
    let (store, idempotency) = Scripted::new();
    // It takes 25 seconds, and its first send is given 18.
    store.on_outcomes(Fault::Queue(40_000));
    answer(idempotency.once("work", 1), large()).await.unwrap();
    idempotency.drain().await;
    assert_eq!(store.writes_of(MEGABYTE), 2);
    assert!(!is_noted(&idempotency, 1).await);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_answer_leaves_a_note_before_its_response_does() {
    for keyring in [None, Some(Keyring::new([7; 32]))] {
        let (store, idempotency) = Scripted::new();
        let idempotency = keyring.into_iter().fold(idempotency, Idempotency::encryption);
        store.on_writes(|sent| match sent.record.len() {
            MEGABYTE.. => Fault::Fail(|| StoreError::Rejected("too large".into())),
            _ => Fault::None,
        });
        assert_eq!(answer(idempotency.once("work", 1), large()).await.unwrap().len(), MEGABYTE);
        assert!(is_noted(&idempotency, 1).await);
        idempotency.drain().await;
        assert_eq!(store.writes_of(MEGABYTE), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_keeps_failing_backs_off_and_ends_as_a_note() {
    let (store, idempotency) = Scripted::new();
    store.on_writes(|sent| if sent.record.len() >= MEGABYTE { DOWN } else { Fault::None });
    answer(idempotency.once("work", 1), large()).await.unwrap();
    sleep(Duration::from_secs(290)).await;
    assert_eq!(answer(idempotency.once("work", 1), "again").await, Err(Refusal::InProgress));
    idempotency.drain().await;
    assert!(is_noted(&idempotency, 1).await);
    assert!(store.writes_of(MEGABYTE) < 40, "{}", store.writes_of(MEGABYTE));
}

#[tokio::test(start_paused = true)]
async fn answers_past_the_cap_on_pending_bytes_become_notes() {
    #[idem_runtime::idempotent(scope = "global")]
    async fn export() -> Vec<u8> {
        vec![7; 15 << 20]
    }
    let (store, idempotency) = Scripted::new();
    let idempotency = idempotency.max_response_bytes(16 << 20);
    let app = axum::Router::new().route("/", axum::routing::post(export));
    let app = app.layer(idempotency.clone());
    let statuses = async || {
        let mut statuses = Vec::new();
        for key in 0..6 {
            let request = axum::http::Request::post("/").header("idempotency-key", key);
            let request = request.body(axum::body::Body::empty()).unwrap();
            let response = tower::ServiceExt::oneshot(app.clone(), request).await.unwrap();
            statuses.push(response.status().as_u16());
        }
        statuses
    };
    store.on_outcomes(DOWN);
    assert_eq!(statuses().await, [200; 6]);
    store.heal();
    idempotency.drain().await;
    assert_eq!(statuses().await, [200, 200, 200, 200, 410, 410]);
}

#[tokio::test(start_paused = true)]
async fn past_the_cap_on_pending_writes_new_keys_are_refused_and_replays_go_on() {
    let (store, idempotency) = Scripted::new();
    let run = |key: usize, text| answer(idempotency.once("work", key), text);
    run(10_000, "first").await.unwrap();
    store.on_outcomes(Fault::Fail(|| StoreError::Full));
    for key in 0..10_000 {
        // Without a turn for the other tasks, no time passes and nothing is retried.
        tokio::task::unconstrained(run(key, "first")).await.unwrap();
    }
    assert_eq!(run(10_001, "first").await, Err(Refusal::Overloaded));
    assert_eq!(run(10_000, "again").await.unwrap(), "first");
    store.heal();
    idempotency.drain().await;
    assert_eq!(run(9_999, "again").await.unwrap(), "first");
    assert_eq!(run(10_001, "first").await.unwrap(), "first");
}

#[tokio::test]
async fn a_store_can_withhold_a_response_until_it_has_it() {
    let (shop, (store, idempotency)) = (Shop::default(), Scripted::new());
    store.withhold_responses();
    let server = shop.serve(idempotency.clone().store_timeout(Duration::from_millis(50))).await;
    server.post("/orders").key("healthy").await.ran(201);
    store.on_outcomes(DOWN);
    server.post("/orders").await.refused(503, "store_unavailable");
    // A response that is not kept has nothing to wait for.
    server.post("/orders").key("failing").status(502).await.ran(502);
    store.heal();
    idempotency.drain().await;
    assert!(server.post("/orders").await.is_replay());
    assert_eq!(shop.runs(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_store_can_withhold_the_value_of_once() {
    let (store, idempotency) = Scripted::new();
    store.withhold_responses();
    store.on_outcomes(DOWN);
    assert_eq!(answer(idempotency.once("work", 1), "first").await, Err(Refusal::StoreUnavailable));
    store.heal();
    idempotency.drain().await;
    assert_eq!(answer(idempotency.once("work", 1), "again").await.unwrap(), "first");
}

#[tokio::test(start_paused = true)]
async fn the_value_of_an_owner_that_lost_its_key_is_withheld_too() {
    let (store, idempotency) = Scripted::new();
    store.withhold_responses();
    let late = idempotency.once("work", 1).run(async move {
        store.on_claims(DOWN);
        sleep(Duration::from_secs(31)).await;
        answer(store.healthy().once("work", 1), "successor").await.unwrap();
        Ok::<_, ()>("late".to_owned())
    });
    assert_eq!(late.await, Err(OnceError::Refused(Refusal::StoreUnavailable)));
}

#[tokio::test]
async fn the_note_of_a_rejected_answer_has_its_status_and_location() {
    let (store, idempotency) = Scripted::new();
    let server = Shop::default().serve(idempotency).await;
    store.on_next(b'a', [REJECTED]);
    server.post("/orders").await.ran(201);
    let gone = server.post("/orders").await.refused(410, "response_not_stored").json();
    assert_eq!(gone["original_status"], 201);
    assert_eq!(gone["location"], "/orders/1");
}

#[tokio::test(start_paused = true)]
async fn a_note_that_meets_its_own_answer_reports_no_loss() {
    let (logs, (store, idempotency)) = (Logs::capture(), Scripted::new());
    store.withhold_responses();
    store.on_next(b'a', [Fault::LoseReply, REJECTED]);
    for text in ["first", "again"] {
        assert_eq!(answer(idempotency.once("work", 1), text).await.unwrap(), "first");
    }
    assert_eq!(store.sent(b'u').len(), 1);
    assert!(!logs.text().contains("ERROR"), "{}", logs.text());
}

#[tokio::test(start_paused = true)]
async fn a_note_that_meets_a_successors_answer_reports_the_loss() {
    let (logs, (store, idempotency)) = (Logs::capture(), Scripted::new());
    store.withhold_responses();
    let late = idempotency.once("work", 1).run(async move {
        store.on_claims(DOWN);
        sleep(Duration::from_secs(31)).await;
        answer(store.healthy().once("work", 1), "successor").await.unwrap();
        store.on_next(b'a', [REJECTED]);
        Ok::<_, ()>("late".to_owned())
    });
    assert_eq!(late.await, Err(OnceError::Refused(Refusal::StoreUnavailable)));
    logs.have(&["ERROR", "lease was lost"]);
}
