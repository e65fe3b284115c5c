//! Runs `app.rs` and `saga.rs` on the release 5ecb7d0, and prints all that they stored: the text of
//! `5ecb7d0.json`.
//!
//! `scripts/check-release --write` builds this inside that release's `tests` package.

mod app;
mod every_store;
#[expect(dead_code, reason = "its shop is for another release")]
mod payments;
mod saga;
#[expect(dead_code, reason = "some of its fates are for another release")]
mod sales;
mod writing;

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::join_all};
use idem_runtime::{Idempotency, Store, Unfinished, operations::Stage, testing::pass_deadline};
use idem_tests::eventually;
use serde_json::{Value, json};

use crate::{
    payments::{Kind, RELEASE, Setup},
    saga::{FATES, STARTS_THE_SAGA, Sale, Till},
    sales::{Done, Fate, Fate::*, Shop},
};

#[tokio::main]
async fn main() {
    println!("{:#}", every_store::written().await);
}

/// Takes one sale to its fate, and returns what its client, its provider and an operator saw.
async fn sell(shop: &Shop, till: &Till, fate: Fate) -> Value {
    let (idempotency, operation) = (&shop.idempotency, fate.operation());
    let examine = async || idempotency.examine(&operation).await.unwrap();
    let has_called = async |step: &str| {
        let has = async || shop.provider.calls(fate).iter().any(|it| it.0 == step).then_some(());
        eventually(step, has).await;
    };

    // A handler that has started goes on when its request is dropped.
    let mut reply = tokio::select! {
        sent = AssertUnwindSafe(shop.clone().send(fate)).catch_unwind() => sent.ok(),
        () = has_called("ship"), if fate == Running => None,
    };
    if matches!(fate, Undone | Expired) {
        pass_deadline(idempotency, &operation).await;
    }
    for step in fate.failing_steps() {
        has_called(step).await;
    }
    if matches!(fate, Finished | Refunded | Undone | Released | OnceFinished) {
        eventually("it has ended", async || examine().await.is_none().then_some(())).await;
    }
    match fate {
        Undone => reply = Some(shop.clone().send(fate).await),
        ParkedForward | ParkedContinuing | ParkedUndoing | OnceParked => {
            let is_parked = async || examine().await.filter(|it| it.stage == Stage::Parked);
            eventually("it is parked", is_parked).await;
        }
        Resolved => {
            let value = Done { fate, by: "an operator".into() };
            let operator = idempotency.operator("grace", "The provider has it.");
            operator.resolve(examine().await.unwrap().seen, "charge", &value).await.unwrap();
        }
        _ => {}
    }

    let keys = till.keys.lock().unwrap()[&fate.name()].clone();
    for (name, key) in shop.provider.calls(fate) {
        let step = if name == "lookup" { "charge" } else { &name };
        assert!(key.is_none_or(|key| key == keys[step]), "{fate:?} {name}");
    }
    let unfinished = examine().await.map(|it| {
        let steps: Vec<_> = it.steps.iter().map(|step| &step.name).collect();
        json!({ "stage": it.stage.as_str(), "phase": it.resumes_as.as_str(), "steps": steps })
    });
    let is_final = |(status, _): &(u16, Value)| *status < 500 && *status != 424;
    json!({ "keys": keys, "answer": reply.filter(is_final), "unfinished": unfinished })
}

async fn open_shop(kind: Kind, setup: Setup, idempotency: Idempotency, _: &impl Store) -> Value {
    let till = Till::new(kind, RELEASE);
    // Only the alerts for the sales that are parked after their answers succeed.
    let alert = |sale: Unfinished| async move { sale.is_answered.then_some(()).ok_or("no pager") };
    let idempotency = setup.apply(idempotency).settle_time(Duration::ZERO).on_parked(alert);
    let idempotency = idempotency.saga::<Sale>(till.clone());
    let shop = Shop { idempotency, provider: till.provider.clone(), code: STARTS_THE_SAGA };
    let seen = FATES.map(async |fate| (fate.name(), sell(&shop, &till, fate).await));
    let seen = join_all(seen).await.into_iter().collect();
    // The alerts are made in the background.
    tokio::time::sleep(Duration::from_secs(2)).await;
    seen
}
