//! What is left of an operation that has ended, and how the app hears of that.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    time::Duration,
};

use axum::http::Response;
use idem_runtime::{
    Idempotency, Keyring, Refusal, Scope,
    operations::{Cause, Ending, Event, Filter, History},
};
use idem_tests::{Link, eventually};

use super::desk::{Desk, key};
use crate::{harness::Backend, redis::replicas::Pair};

async fn history_has_steps_and_verbs_in_order_and_outlasts_the_key(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await.default_ttl(Duration::from_millis(100)));
    let seen = desk.parked("7").await;
    desk.is_up.store(true, SeqCst);
    desk.idempotency.operator("grace", "It is back.").resume(seen).await.unwrap();
    desk.history("7").await;
    let has_expired =
        async || desk.idempotency.inspect(&key("7")).await.unwrap().is_none().then_some(());
    eventually("the key has expired", has_expired).await;

    let History { summary, events, .. } = desk.history("7").await;
    assert_eq!((summary.ending, summary.cause), (Some(Ending::Finished), Some(Cause::Failure)));
    let told = events.iter().map(|event| match event {
        Event::Step { name, at, .. } => (*at, name.clone()),
        Event::Intervention(it) => (it.age, format!("{} by {}", it.verb, it.operator)),
        _ => unreachable!(),
    });
    let (times, told): (Vec<_>, Vec<_>) = told.unzip();
    assert_eq!(told, ["order", "resume by grace", "charge"]);
    assert!(
        times.iter().all(|at| Some(*at) <= summary.ended_at.map(|it| it + Duration::from_secs(1)))
    );
    for text in ["7", "order=7", "#7", "CART-7"] {
        assert_eq!(desk.search(text).await[0].seen, summary.seen);
    }
    assert_eq!(desk.idempotency.list(&Filter::default()).await.unwrap().operations, []);
    assert_eq!(desk.idempotency.list(&Filter::default().label("7")).await.unwrap().operations, []);
}

async fn history_goes_at_its_time(backend: Backend) {
    let idempotency = backend.idempotency().await.default_ttl(Duration::from_millis(100));
    let desk = Desk::with(idempotency.keep_history_for(Duration::from_millis(100)));
    desk.is_up.store(true, SeqCst);
    assert_eq!(desk.send("7", &[]).await, 200);
    let is_gone =
        async || desk.idempotency.history(&key("7")).await.unwrap().is_none().then_some(());
    eventually("the history is gone", is_gone).await;
    assert_eq!(desk.search("7").await, []);
}

async fn erase_removes_history(backend: Backend) {
    let desk = Desk::with(backend.idempotency().await);
    desk.is_up.store(true, SeqCst);
    assert_eq!(desk.send("7", &[]).await, 200);
    desk.idempotency.erase(Scope::user("bob")).await.unwrap();
    assert_eq!(desk.search("7").await.len(), 1);
    desk.idempotency.erase(Scope::user("ada")).await.unwrap();
    assert_eq!(desk.idempotency.history(&key("7")).await.unwrap(), None);
    assert_eq!([desk.search("7").await, desk.search("cart-7").await], [[], []]);
    assert_eq!(desk.send("7", &[]).await, 410);
}

#[tokio::test]
async fn a_repeated_erasure_of_a_history_without_its_key_waits_for_the_replica() {
    let pair = Pair::start().await;
    let idempotency = Idempotency::connect(&pair.url).await.unwrap();
    let desk = Desk::with(idempotency.default_ttl(Duration::from_millis(100)));
    desk.is_up.store(true, SeqCst);
    eventually("it is sold", async || (desk.send("7", &[]).await == 200).then_some(())).await;
    let has_expired =
        async || desk.idempotency.inspect(&key("7")).await.unwrap().is_none().then_some(());
    eventually("the key has expired", has_expired).await;
    let erase = async || desk.idempotency.erase(Scope::user("ada")).await;

    pair.replication.set(Link::Stalled);
    eventually("only the primary has the erasure", async || {
        assert_eq!(erase().await, Err(Refusal::StoreUnavailable));
        desk.search("cart-7").await.is_empty().then_some(())
    })
    .await;
    assert_eq!(erase().await, Err(Refusal::StoreUnavailable));

    pair.replication.set(Link::Open);
    eventually("it is erased", async || erase().await.ok()).await;
    let () = pair.replica.run("REPLICAOF NO ONE").await.unwrap();
    let promoted = Idempotency::connect(&pair.replica.url()).await.unwrap();
    assert_eq!(promoted.history(&key("7")).await.unwrap(), None);
}

async fn sealed_history_is_found_while_its_key_is_in_the_keyring(backend: Backend) {
    let with = async |keyring| Desk::with(backend.idempotency().await.encryption(keyring));
    let old = with(Keyring::new([1; 32])).await;
    let rotated = with(Keyring::new([2; 32]).also_open([1; 32])).await;
    let retired = with(Keyring::new([2; 32])).await;
    for (desk, order) in [(&old, "7"), (&rotated, "8")] {
        desk.is_up.store(true, SeqCst);
        assert_eq!(desk.send(order, &[]).await, 200);
    }
    for text in ["7", "cart-7"] {
        assert_eq!(old.search(text).await.len(), 1);
        assert_eq!(rotated.search(text).await.len(), 1);
        assert_eq!(retired.search(text).await, []);
    }
    assert_eq!([rotated.search("north").await.len(), retired.search("north").await.len()], [2, 1]);
    assert_eq!(Desk::with(backend.idempotency().await).search("north").await, []);
}

async fn the_hook_hears_of_every_ending(backend: Backend) {
    let heard = Arc::new(Mutex::new(std::collections::BTreeMap::new()));
    let hook = {
        let heard = Arc::clone(&heard);
        move |History { summary, .. }: History| {
            heard.lock().unwrap().insert(summary.subject.unwrap(), summary.ending.unwrap());
        }
    };
    let desk = Desk::with(backend.idempotency().await.on_ended(hook));
    let (undone, closed) = (desk.parked("2").await, desk.parked("3").await);
    // The operator's own process has no hook.
    let operator = backend.idempotency().await.operator("grace", "Ticket 7");
    operator.undo(undone).await.unwrap();
    operator.close(closed, Response::new("")).await.unwrap();
    desk.is_up.store(true, SeqCst);
    assert_eq!(desk.send("1", &[]).await, 200);
    eventually("all are heard of", async || (heard.lock().unwrap().len() == 3).then_some(())).await;
    let endings: Vec<_> = heard.lock().unwrap().values().copied().collect();
    assert_eq!(endings, [Ending::Finished, Ending::Undone, Ending::Closed]);
}

on_every_store!(
    history_has_steps_and_verbs_in_order_and_outlasts_the_key,
    history_goes_at_its_time,
    erase_removes_history,
    sealed_history_is_found_while_its_key_is_in_the_keyring,
    the_hook_hears_of_every_ending,
);

#[tokio::test(start_paused = true)]
async fn the_hook_is_called_again_until_it_succeeds() {
    let calls = Arc::new(std::sync::atomic::AtomicU32::new(0));
    let counted = Arc::clone(&calls);
    let desk = Desk::with(Idempotency::default().on_ended(move |_| {
        std::future::ready(match counted.fetch_add(1, SeqCst) {
            0 => panic!("the hook panics"),
            1 => Err("the app's database is down"),
            _ => Ok(()),
        })
    }));
    desk.is_up.store(true, SeqCst);
    assert_eq!(desk.send("7", &[]).await, 200);
    tokio::time::sleep(Duration::from_mins(10)).await;
    assert_eq!(calls.load(SeqCst), 3);
}
