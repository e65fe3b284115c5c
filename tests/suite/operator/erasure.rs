//! Erasing what is stored of one user.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use idem_runtime::{Idempotency, KeyState, Keyring, MemoryStore, OnceError, Refusal, Scope};
use idem_tests::eventually;
use tokio::sync::oneshot;

use super::app::{App, Mood, PAY, RENT, operation};
use crate::{
    harness::{Backend, Call, Kind},
    transactions::bank::Bank,
};

on_every_store!(
    an_erased_key_loses_its_data_and_never_runs_again,
    running_and_unfinished_operations_are_left_and_returned,
    what_was_left_is_erased_by_another_instance_once_it_ends,
    erasure_goes_through_every_page_of_the_store,
);

async fn erase_ada(idempotency: &Idempotency) -> Result<u64, Refusal> {
    let erasure = idempotency.erase(Scope::user("ada")).await?;
    for id in erasure.left {
        tracing::info!(%id, "this operation will be erased once it has ended");
    }
    Ok(erasure.erased)
}

async fn an_erased_key_loses_its_data_and_never_runs_again(backend: Backend) {
    let (app, shop) = (App::on(&backend).await, backend.serve().await);
    let stuck = app.stuck(PAY, "1").await;
    let operator = app.idempotency.operator("grace", "reason-of-ada");
    operator.resolve(stuck.summary.seen, "charge", "charge-of-ada").await.unwrap();
    for text in ["label-of-ada", "value-of-ada", "reason-of-ada", "charge-of-ada"] {
        assert!(backend.holds(text).await, "{text}");
    }
    app.provider.set(Mood::Up);
    app.order(PAY, "1").await.ran(200);
    let bobs = app.order(PAY, "1").user("bob").await.ran(200);
    shop.post("/orders").await.ran(201);
    let done = app.provider.done();

    assert_eq!(erase_ada(&app.idempotency).await, Ok(2));
    assert!(!backend.holds("of-ada").await);
    let gone = app.order(PAY, "1").await.refused(410, "response_not_stored");
    assert!(gone.json()["detail"].as_str().unwrap().contains("status 200"));
    let gone = shop.post("/orders").await.refused(410, "response_not_stored");
    assert!(!gone.json()["detail"].as_str().unwrap().contains("Location"));
    app.order(PAY, "1").user("bob").await.replays(&bobs);
    assert_eq!((app.provider.done(), backend.shop.runs()), (done, 1));

    let erased = app.idempotency.inspect(&operation(PAY, "1")).await.unwrap().unwrap();
    assert!((23..=24).contains(&(erased.expires_in.as_secs() / 3600)), "{erased:?}");
    assert_eq!(erase_ada(&app.idempotency).await, Ok(0));
    let is_empty =
        async || app.idempotency.overview().await.unwrap().counts.is_empty().then_some(());
    eventually("the index has no entry, and so no label", is_empty).await;
    assert!(!backend.holds("of-ada").await);
}

async fn running_and_unfinished_operations_are_left_and_returned(backend: Backend) {
    let app = App::on(&backend).await;
    let (stuck, parked) = (app.stuck(PAY, "1").await, app.parked("2").await);
    app.order(PAY, "1").user("bob").await.refused(503, "try_again");
    app.provider.set(Mood::Hangs);
    let reply = app.order(PAY, "3").spawn();
    let running = app.until(PAY, "3", |it| it.summary.state == KeyState::Running).await;

    let erasure = app.idempotency.erase(Scope::user("ada")).await.unwrap();
    assert_eq!((erasure.erased, erasure.left.len()), (0, 3));
    assert!(
        [stuck.summary.id, parked.summary.id, running.summary.id]
            .iter()
            .all(|id| erasure.left.contains(id))
    );
    assert_eq!(app.examine(RENT, "2").await.unwrap().steps, parked.steps);

    app.provider.set(Mood::Up);
    assert_eq!(reply.await.unwrap().ran(200).body, "charge-1 for response-of-ada");
    assert_eq!(app.order(PAY, "1").await.ran(200).body, "charge-1 for response-of-ada");
    let erasure = app.idempotency.erase(Scope::user("ada")).await.unwrap();
    assert_eq!(erasure.left, [parked.summary.id]);
    for order in ["1", "3"] {
        app.order(PAY, order).await.refused(410, "response_not_stored");
    }
}

async fn until_erased(retry: Call) {
    let is_gone = async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        Some(retry.clone().await).filter(|reply| !reply.is_replay())
    };
    eventually("the response is erased", is_gone).await.refused(410, "response_not_stored");
}

async fn what_was_left_is_erased_by_another_instance_once_it_ends(backend: Backend) {
    let (app, shop) = (App::on(&backend).await, backend.serve().await);
    app.stuck(PAY, "1").await;
    let plain = shop.post("/orders").act("hold").spawn();
    backend.shop.started(1).await;
    let erasure = backend.idempotency().await.erase(Scope::user("ada")).await.unwrap();
    assert_eq!((erasure.erased, erasure.left.len()), (0, 2));

    let later = shop.post("/refunds").await.ran(201);
    backend.shop.open_gate();
    plain.await.unwrap().ran(201);
    app.provider.set(Mood::Up);
    app.order(PAY, "1").await.ran(200);
    until_erased(shop.post("/orders")).await;
    until_erased(app.order(PAY, "1")).await;
    // The history has the labels, and is erased after the response.
    let is_gone = async || (!backend.holds("of-ada").await).then_some(());
    eventually("the history is erased", is_gone).await;
    shop.post("/refunds").await.replays(&later);
}

#[tokio::test]
async fn a_transaction_that_has_bound_its_key_is_erased_once_it_commits() {
    let bank = Bank::open(None).await;
    let server = bank.serve().await;
    let first = server.post("/orders").act("hold").spawn();
    bank.shop.started(1).await;
    assert_eq!(erase_ada(&bank.instance(&bank.url)).await, Ok(0));
    bank.shop.open_gate();
    first.await.unwrap().ran(201);
    until_erased(server.post("/orders")).await;
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_starts_later_erases_what_was_left_and_has_served_no_request() {
    let store = MemoryStore::new();
    let (first, (finish, finished)) = (Idempotency::new(store.clone()), oneshot::channel());
    let running = tokio::spawn(first.once("note", 1).scope(Scope::user("ada")).run(finished));
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(first.erase(Scope::user("ada")).await.unwrap().left.len(), 1);
    tokio::time::sleep(Duration::from_secs(60)).await;
    finish.send(1_u32).unwrap();
    running.await.unwrap().unwrap();
    drop(first);

    let second = Idempotency::new(store);
    tokio::time::sleep(Duration::from_secs(11)).await;
    let erased = note(&second, Scope::user("ada"), 1).await;
    assert!(matches!(erased, Err(OnceError::Refused(Refusal::ResponseNotStored { .. }))));

    // The key's next operation is none of that erasure's business.
    tokio::time::sleep(Duration::from_hours(25)).await;
    for _ in 0..2 {
        assert_eq!(note(&second, Scope::user("ada"), 1).await, Ok(1));
        tokio::time::sleep(Duration::from_secs(60)).await;
    }
}

async fn note(idempotency: &Idempotency, scope: Scope, key: u32) -> Result<u32, OnceError<()>> {
    idempotency.once("note", key).scope(scope).run(async move { Ok(key) }).await
}

async fn erasure_goes_through_every_page_of_the_store(backend: Backend) {
    let idempotency = backend.idempotency().await;
    // A page has 1,024 records.
    let scope = |key| Scope::user(if key % 4 == 0 { "ada" } else { "bob" });
    let write = async |key| assert_eq!(note(&idempotency, scope(key), key).await.unwrap(), key);
    stream::iter(0..1200).for_each_concurrent(32, write).await;
    assert_eq!(erase_ada(&idempotency).await, Ok(300));
}

#[tokio::test]
async fn only_that_scope_in_that_namespace_is_erased() {
    let shop = Idempotency::default();
    let other = shop.clone().namespace("other");
    let kept =
        [(&shop, Scope::tenant("ada")), (&shop, Scope::global()), (&other, Scope::user("ada"))];
    for (idempotency, scope) in kept.iter().cloned().chain([(&shop, Scope::user("ada"))]) {
        note(idempotency, scope, 1).await.unwrap();
    }
    assert_eq!(erase_ada(&shop).await, Ok(1));
    let erased = note(&shop, Scope::user("ada"), 1).await;
    assert!(matches!(erased, Err(OnceError::Refused(Refusal::ResponseNotStored { .. }))));
    for (idempotency, scope) in kept {
        assert_eq!(note(idempotency, scope, 1).await.unwrap(), 1);
    }
    assert_eq!(shop.erase(Scope::user("")).await, Err(Refusal::ScopeMissing));
}

#[tokio::test]
async fn a_record_that_does_not_open_is_returned_and_holds_up_no_other() {
    let backend = Backend::start(Kind::Memory).await;
    let sealed_with = async |key| backend.idempotency().await.encryption(Keyring::new([key; 32]));
    let (retired, current) = (sealed_with(1).await, sealed_with(2).await);
    note(&retired, Scope::user("ada"), 1).await.unwrap();
    note(&current, Scope::user("ada"), 2).await.unwrap();
    let erasure = current.erase(Scope::user("ada")).await.unwrap();
    assert_eq!((erasure.erased, erasure.left.len()), (1, 1));
}

#[tokio::test]
async fn two_erasures_of_a_sealed_record_that_is_erased_already_leave_nothing() {
    let backend = Backend::start(Kind::Redis).await;
    let idempotency = backend.idempotency().await.encryption(Keyring::new([1; 32]));
    note(&idempotency, Scope::user("ada"), 1).await.unwrap();
    let erase = async || idempotency.erase(Scope::user("ada")).await.unwrap();
    assert_eq!(erase().await.erased, 1);
    for _ in 0..20 {
        assert_eq!(tokio::join!(erase(), erase()), Default::default());
    }
}
