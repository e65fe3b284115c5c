//! The payments that 4a2913d left, finished and unfinished.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    KeyState, Operation,
    operations::{Filter, MendError, Seen, Summary},
};
use idem_tests::{AllUnfinished, eventually};
use serde_json::{Value, json};

use super::{
    SECOND,
    payments::{Build, Fate, Kind, RECOVERYS_STEPS, RELEASE, Setup, Shop, TODAY},
    sagas::{WITH_SAGAS, WITHOUT_SAGAS, steps_of},
    site::Site,
};

/// Past the lease of ten minutes.
const LATER: Duration = Duration::from_secs(15 * 60);

/// A shop of each setup on the release's data, with what that shop's clients and provider saw.
async fn shops(kind: Kind, age: Duration, build: Build) -> (Site, Vec<(Setup, Shop, Value)>) {
    let site = Site::new(SECOND, kind).await;
    site.plant(age).await;
    let idempotency = site.connect().await;
    let shops = Setup::ALL.map(|setup| {
        let shop = Shop::new(idempotency.clone(), kind, setup, build);
        (setup, shop, site.written["shops"][setup.name()].clone())
    });
    (site, shops.into())
}

fn recorded_steps(fate: Fate) -> Vec<&'static str> {
    RECOVERYS_STEPS.into_iter().take_while(|step| Some(*step) != fate.unfinished_step()).collect()
}

/// Checks that only the steps without a record ran, that the one in doubt got its old key, and
/// that the receipt has the release's values for the others.
#[track_caller]
fn assert_resumed(shop: &Shop, seen: &Value, fate: Fate, receipt: &Value) {
    let (keys, recorded, calls) =
        (&seen["keys"][fate.name()], recorded_steps(fate), shop.calls(fate));
    let names: Vec<_> = calls.iter().map(|call| call.0).collect();
    assert_eq!(names, steps_of(fate)[recorded.len()..], "{fate:?}");
    assert_eq!(calls[0].1, keys[calls[0].0], "{fate:?}: the provider must get the same key");
    let old = recorded.iter().map(|step| json!([RELEASE, keys[step]]));
    let new = calls.iter().map(|call| json!([TODAY, call.1]));
    assert_eq!(*receipt, old.chain(new).collect::<Value>(), "{fate:?}");
}

pub async fn answers_replay_and_open_keys_take_a_correction(kind: Kind) {
    let (_site, shops) = shops(kind, LATER, WITHOUT_SAGAS).await;
    for (setup, shop, seen) in shops {
        let receipt = seen["receipt"].clone();
        assert_eq!(shop.send(Fate::Finished).await, (200, true, receipt), "{setup:?}");
        assert_eq!(shop.calls(Fate::Finished), []);
        assert_eq!(shop.correct("right").await, (200, false, Value::Null), "{setup:?}");
        assert_eq!(shop.correct("right").await, (200, true, Value::Null), "{setup:?}");
    }
}

pub async fn unfinished_payments_are_listed_and_keep_their_keys(kind: Kind) {
    let mut seen_running = Vec::new();
    for (age, held) in [(Duration::ZERO, KeyState::Running), (LATER, KeyState::Crashed)] {
        let (_site, shops) = shops(kind, age, WITHOUT_SAGAS).await;
        for (setup, shop, _) in shops {
            // Recovery would hold each key for a moment, to bring it into today's format.
            shop.idempotency.drain().await;
            let listed = shop.idempotency.unfinished().await.unwrap();
            assert_eq!(listed.len(), Fate::UNFINISHED.len(), "{setup:?}: {listed:?}");
            let (mut filter, mut paged) = (Some(Filter::default().limit(2)), Vec::new());
            while let Some(this_page) = filter {
                let page = shop.idempotency.list(&this_page).await.unwrap();
                paged.extend(page.operations.iter().map(|it| it.id));
                filter = page.next.map(|next| this_page.after(next));
            }
            assert_eq!(
                paged,
                listed.iter().map(|it| it.summary.id).collect::<Vec<_>>(),
                "{setup:?}"
            );
            for fate in Fate::UNFINISHED {
                let route = format!("POST {}", fate.path());
                let entry = listed.iter().find(|entry| entry.summary.route == route).unwrap();
                let state = match fate {
                    Fate::Released => KeyState::Released,
                    Fate::Crashed => KeyState::Crashed,
                    _ => held,
                };
                assert_eq!(entry.summary.state, state, "{setup:?} {fate:?}");
                assert_eq!(entry.summary.recoveries, u32::from(fate == Fate::Recovering));
                assert!((age..age + LATER).contains(&entry.summary.age), "{entry:?}");
                let found = shop.idempotency.inspect(&Operation::with_id(entry.summary.id)).await;
                assert_eq!(found.unwrap().unwrap().steps, recorded_steps(fate), "{setup:?}");

                let Summary { id, seen, .. } = entry.summary;
                if let Some(earlier) = seen_running.iter().find(|it: &&Seen| it.id() == id) {
                    let resumed = shop
                        .idempotency
                        .operator("grace", "It looks stuck.")
                        .resume(*earlier)
                        .await;
                    assert_eq!(resumed, Err(MendError::Changed), "{setup:?} {fate:?}");
                }
                if state == KeyState::Running {
                    seen_running.push(seen);
                    assert_eq!(shop.send(fate).await.0, 409, "{setup:?} {fate:?}");
                }
                let other_request = shop.post(&fate.path(), "{}".into(), true);
                if setup != Setup::DerivedKey {
                    assert_eq!(other_request.await.0, 422, "{setup:?} {fate:?}");
                }
                assert_eq!(shop.calls(fate), []);
            }
        }
    }
}

/// The client's retry goes on with the payment, and ends it.
async fn retry_resumes(shop: &Shop, seen: &Value, fate: Fate) {
    // Recovery may hold the key for a moment.
    let retry = async || Some(shop.send(fate).await).filter(|reply| reply.0 != 409);
    let (status, is_replay, receipt) = eventually("the key is free", retry).await;
    assert_eq!((status, is_replay), (200, false), "{fate:?}: {receipt}");
    assert_resumed(shop, seen, fate, &receipt);
    assert_eq!(shop.send(fate).await, (200, true, receipt), "{fate:?}");
}

pub async fn a_retry_resumes_an_unfinished_payment(kind: Kind) {
    let (_site, shops) = shops(kind, LATER, WITH_SAGAS).await;
    // The sagas would otherwise not wait for their clients.
    join_all(shops.iter().map(|(_, shop, _)| shop.idempotency.drain())).await;
    for (setup, shop, seen) in shops {
        for fate in Fate::UNFINISHED {
            retry_resumes(&shop, &seen, fate).await;
        }
        assert_eq!(shop.idempotency.unfinished().await.unwrap(), [], "{setup:?}");
    }
}

pub async fn without_a_saga_a_retry_resumes_all_that_recovery_has_not_begun(kind: Kind) {
    let (site, shops) = shops(kind, LATER, WITHOUT_SAGAS).await;
    for (setup, shop, seen) in shops {
        for fate in Fate::UNFINISHED.into_iter().filter(|fate| *fate != Fate::Recovering) {
            retry_resumes(&shop, &seen, fate).await;
        }
        // Recovery has refunded this one, so the handler must not go on with it.
        let retry = async || Some(shop.send(Fate::Recovering).await.0).filter(|it| *it != 409);
        assert_eq!(eventually("the key is free", retry).await, 500, "{setup:?}");
        assert_eq!(shop.calls(Fate::Recovering), []);
        assert_eq!(shop.idempotency.unfinished().await.unwrap().len(), 1, "{setup:?}");

        let shop = Shop::new(site.connect().await, kind, setup, WITH_SAGAS);
        shop.idempotency.drain().await;
        retry_resumes(&shop, &seen, Fate::Recovering).await;
    }
}

pub async fn recovery_resumes_an_unfinished_payment(kind: Kind) {
    let (_site, shops) = shops(kind, LATER, WITH_SAGAS).await;
    for (setup, shop, seen) in shops {
        let is_done =
            async || (shop.idempotency.unfinished().await.unwrap().len() == 1).then_some(());
        eventually("every payment that has a value is recovered", is_done).await;
        for fate in Fate::UNFINISHED.into_iter().filter(|fate| *fate != Fate::Begun) {
            let retry = async || Some(shop.send(fate).await).filter(|reply| reply.0 != 409);
            let (status, is_replay, receipt) = eventually("the key is free", retry).await;
            assert_eq!((status, is_replay), (200, true), "{setup:?} {fate:?}: {receipt}");
            assert_resumed(&shop, &seen, fate, &receipt);
        }
        // Its first step has no value, so only its client can give the saga one.
        assert_eq!(shop.calls(Fate::Begun), [], "{setup:?}");
        retry_resumes(&shop, &seen, Fate::Begun).await;
    }
}
