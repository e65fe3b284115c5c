//! An operator on each server, who uses verbs at random and races the others.

use std::time::Duration;

use axum::{http::StatusCode, response::Response};
use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, Operation, Unfinished,
    operations::{Filter, MendError, Stage, Summary},
};
use tokio::time::sleep;

use crate::{
    ledger::{PaymentEvent, Verb},
    now,
    provider::{Call, Effect},
    steps::{Outcome, Shop, Value, number_of},
};

/// What a retry gets once its payment has been closed.
pub const CLOSED: StatusCode = StatusCode::ACCEPTED;

/// Settles the parked payments that are attended, and meddles with some that are under way.
pub async fn attend(idempotency: Idempotency, shop: Shop) {
    let filter = Filter::default().label("attended=true");
    loop {
        sleep(Duration::from_millis(rand::random_range(200..800))).await;
        let Ok(page) = idempotency.list(&filter).await else { continue };
        let is_chosen = |it: &&Summary| it.stage == Stage::Parked || rand::random_bool(0.1);
        join_all(page.operations.iter().filter(is_chosen).map(|it| act(&idempotency, &shop, it)))
            .await;
    }
}

async fn act(idempotency: &Idempotency, shop: &Shop, listed: &Summary) -> Option<()> {
    let payment = idempotency.examine(&Operation::with_id(listed.id)).await.ok()??;
    let (number, seen) = (number_of(&payment), payment.summary.seen);
    let (verb, unrecorded) = match rand::random_range(0..10) {
        0..2 => (Verb::Close, None),
        // Only its client can go on with the simple form, and that has mostly gone.
        2..8 if !payment.summary.has_saga && rand::random_bool(0.7) => (Verb::Close, None),
        2..5 => (Verb::Undo, None),
        // The provider may have forgotten its key, so an effect without a value gets one first.
        _ => match unrecorded_effect(shop, &payment).await.ok()? {
            None => (Verb::Resume, None),
            found => (Verb::Resolve, found),
        },
    };
    let (operator, id) = (idempotency.operator("ada", "A toss of a coin."), rand::random());
    shop.note(number, PaymentEvent::VerbTried { verb, id });
    let result = match (verb, unrecorded) {
        (_, Some((step, _, value))) => operator.resolve(seen, step, &Outcome::Ok(value)).await,
        (Verb::Undo, _) => operator.undo(seen).await,
        (Verb::Close, _) => {
            operator.close(seen, Response::builder().status(CLOSED).body("").unwrap()).await
        }
        _ => operator.resume(seen).await,
    };
    match result {
        Ok(()) => {
            shop.note(number, PaymentEvent::VerbDone { verb, at: now(), seen: seen.to_string() })
        }
        Err(MendError::Store(_)) => return None,
        Err(_) => shop.note(number, PaymentEvent::VerbRefused { id }),
    }
    let (_, effect, _) = unrecorded.filter(|_| result.is_ok())?;
    shop.provider.call(number, Call::Forget { effect }).await.ok().map(drop)
}

/// A forward step that the provider's dashboard shows and the payment does not, with a value for it.
async fn unrecorded_effect(
    shop: &Shop,
    payment: &Unfinished,
) -> Result<Option<(&'static str, Effect, Value)>, StatusCode> {
    let recorded = |name| payment.steps.iter().find(|step| step.name == name);
    let (step, effect) = match payment.summary.resumes_as {
        Stage::Forward => ("charge", Effect::Charge),
        Stage::Continuing => ("then/receipt", Effect::Receipt),
        _ => return Ok(None),
    };
    if recorded("order").is_none() || recorded(step).is_some() {
        return Ok(None);
    }
    let value = Value { execution: rand::random() };
    let has_happened = shop.provider.call(number_of(payment), Call::Find { effect, key: None });
    Ok(has_happened.await?.then_some((step, effect, value)))
}
