//! Runs `app.rs` and `sales.rs` on the release 87d5b05, and prints all that they stored: the text of
//! `87d5b05.json`.
//!
//! `scripts/check-release --write` builds this inside that release's `tests` package.

mod app;
mod every_store;
#[expect(dead_code, reason = "its shop is for another release")]
mod payments;
mod sales;
mod writing;

use std::{
    collections::BTreeMap,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use idem_runtime::{
    Continue, Idempotency, KeyState, Steps, Store,
    store::{Condition, Put, RecordId, Source, Write},
    testing::pass_deadline,
};
use idem_tests::eventually;
use serde_json::{Value, json};

use crate::{
    payments::{Kind, RELEASE, Setup},
    sales::{AFTERWARDS, Code, Done, FORWARD, Fate, Fate::*, Provider, Shop, UNDO},
};

const HOUR: Duration = Duration::from_secs(3600);

/// The provider's key for each step of the latest sale, whether or not that step starts.
static KEYS: Mutex<BTreeMap<&str, String>> = Mutex::new(BTreeMap::new());

#[tokio::main]
async fn main() {
    println!("{:#}", every_store::written().await);
}

async fn go_forward(
    provider: &Provider,
    fate: Fate,
    steps: &mut Steps,
) -> Result<Vec<Done>, StatusCode> {
    let names = [&FORWARD[..], &AFTERWARDS, &UNDO].concat();
    *KEYS.lock().unwrap() = names.iter().map(|name| (*name, steps.key(name).to_string())).collect();
    let count = match fate {
        Acknowledged => 0,
        Recovering => 1,
        Released | Refunded | Refused | ParkedUndoing | OnceRefused => 2,
        _ => 3,
    };
    provider.take(steps, fate, &FORWARD[..count]).await
}

async fn handle(provider: Provider, fate: Fate, mut steps: Steps) -> Result<Response, StatusCode> {
    let values = Json(go_forward(&provider, fate, &mut steps).await?);
    Ok(match fate {
        Released | Recovering => StatusCode::BAD_GATEWAY.into_response(),
        Refunded | Refused | ParkedUndoing => {
            (StatusCode::PAYMENT_REQUIRED, values).into_response()
        }
        Continuing | ParkedContinuing | Acknowledged => {
            (StatusCode::ACCEPTED, Continue, values).into_response()
        }
        _ => values.into_response(),
    })
}

async fn consume(provider: Provider, fate: Fate, mut steps: Steps) -> Result<Value, String> {
    let values = go_forward(&provider, fate, &mut steps).await.map_err(|it| it.to_string())?;
    if fate == OnceRefused {
        steps.refuse();
    }
    Ok(json!(values))
}

async fn recover(
    provider: Provider,
    fate: Fate,
    mut steps: Steps,
) -> Result<Json<Vec<Done>>, StatusCode> {
    let names: &[_] = if steps.is_continuing() { &AFTERWARDS } else { &FORWARD };
    provider.take(&mut steps, fate, names).await.map(Json)
}

async fn undo(provider: Provider, fate: Fate, mut steps: Steps) -> Result<Response, StatusCode> {
    provider.undo(&mut steps, fate).await?;
    Ok((StatusCode::GONE, Json("The release has undone it.")).into_response())
}

/// The pause between tries is an hour, so each function is called once at most.
fn register(idempotency: Idempotency, provider: &Provider, fate: Fate) -> Idempotency {
    let after = if fate == Recovering { Duration::from_millis(200) } else { HOUR };
    let (one, other) = (provider.clone(), provider.clone());
    let (recover, undo) = (
        move |steps| recover(one.clone(), fate, steps),
        move |steps| undo(other.clone(), fate, steps),
    );
    let has_undo = !matches!(fate, ParkedForward | OnceParked);
    let Some(name) = fate.once_name() else {
        let idempotency = idempotency.recover(Method::POST, &fate.path(), after, recover);
        return if has_undo {
            idempotency.undo(Method::POST, &fate.path(), undo)
        } else {
            idempotency
        };
    };
    let idempotency = idempotency.recover_once(name, after, move |steps| {
        let recovered = recover(steps);
        async { recovered.await.map(|values| values.0) }
    });
    let undo = move |steps| {
        let undone = undo(steps);
        async { undone.await.map(drop) }
    };
    if has_undo { idempotency.undo_once(name, undo) } else { idempotency }
}

/// An operation's age is read off its record's remaining lifetime.
async fn make_a_day_older(store: &impl Store, id: RecordId) {
    let entry = store.read(id, Source::Primary).await.unwrap().unwrap();
    let record = Arc::from(&*entry.record);
    let put =
        Put::new(id, &record, entry.remaining - 24 * HOUR).condition(Condition::Prefix(&record));
    assert_eq!(store.write(put).await.unwrap(), Write::Done);
}

/// Takes one sale to its fate, and returns what its client, its provider and an operator saw.
async fn sell(shop: &Shop, store: &impl Store, fate: Fate) -> Value {
    let (idempotency, operation) = (&shop.idempotency, fate.operation());
    let examine = async || idempotency.examine(&operation).await.unwrap();
    let has_called = async |step: &str| {
        let has = async || shop.provider.calls(fate).iter().any(|it| it.0 == step).then_some(());
        eventually(step, has).await;
    };
    let stops = async || {
        let has =
            async || examine().await.is_none_or(|it| it.state != KeyState::Running).then_some(());
        eventually("it has stopped", has).await;
    };

    // A handler that has started goes on when its request is dropped.
    let mut reply = tokio::select! {
        sent = AssertUnwindSafe(shop.clone().send(fate)).catch_unwind() => sent.ok(),
        () = has_called("ship"), if fate == Running => None,
    };
    if matches!(fate, Undone | Expired | OnceExpired | ParkedForward | OnceParked) {
        pass_deadline(idempotency, &operation).await;
    }
    for step in fate.failing_steps() {
        has_called(step).await;
    }
    if matches!(fate, Refunded | Undone) {
        eventually("it is undone", async || examine().await.is_none().then_some(())).await;
        reply = Some(shop.clone().send(fate).await);
    }
    if !matches!(fate, Running | Recovering) {
        stops().await;
    }
    if fate == ParkedUndoing {
        make_a_day_older(store, idempotency.record_id(&operation).unwrap()).await;
    }
    if matches!(fate, ParkedContinuing | ParkedUndoing) {
        pass_deadline(idempotency, &operation).await;
        let is_parked = async || examine().await.filter(|it| it.state == KeyState::Parked);
        eventually("it is parked", is_parked).await;
    }
    if fate == Resolved {
        let (seen, value) =
            (examine().await.unwrap().seen, Done { fate, by: "an operator".into() });
        let operator = idempotency.operator("grace", "The provider has it.");
        operator.resolve(seen, "charge", &value).await.unwrap();
    }

    let keys = KEYS.lock().unwrap().clone();
    for (name, key) in shop.provider.calls(fate) {
        let step = if name == "lookup" { "charge" } else { &name };
        assert!(key.is_none_or(|key| key == keys[step]), "{fate:?} {name}");
    }
    let unfinished = examine().await.map(|it| {
        let steps: Vec<_> = it.steps.iter().map(|step| &step.name).collect();
        json!({ "stage": it.stage.as_str(), "phase": it.resumes_as.as_str(), "steps": steps })
    });
    let is_final = |(status, _): &(u16, Value)| *status < 500 && *status != 429;
    json!({ "keys": keys, "answer": reply.filter(is_final), "unfinished": unfinished })
}

async fn open_shop(
    kind: Kind,
    setup: Setup,
    idempotency: Idempotency,
    store: &impl Store,
) -> Value {
    let provider = Provider::new(kind, RELEASE);
    let with_functions = |idempotency, fate: &Fate| register(idempotency, &provider, *fate);
    let idempotency = Fate::ALL.iter().fold(setup.apply(idempotency), with_functions);
    let code = Code {
        handler: |provider, fate, steps| {
            Box::pin(async move { handle(provider, fate, steps).await.into_response() })
        },
        consumer: |provider, fate, steps| Box::pin(consume(provider, fate, steps)),
    };
    let (shop, mut seen) = (Shop { idempotency, provider, code }, json!({}));
    for fate in Fate::ALL {
        seen[fate.name()] = sell(&shop, store, *fate).await;
    }
    seen
}
