//! How a PaymentIntent moves from one status to the next.

use serde_json::{Value, json};
use sqlx::SqliteConnection;

use super::{
    Kind, Mood,
    ledger::{Reply, entries_with, entry, error, insert, now, reply, update},
};

const NEEDS_APPROVAL: &str = "pm_card_threeDSecure2Required";
const DECLINED: &str = "pm_card_chargeDeclined";
const DEBIT: &str = "pm_sepa_debit";
const WORKS: &str = "pm_card_visa";

pub(super) async fn create(db: &mut SqliteConnection, mut intent: Value) -> sqlx::Result<Reply> {
    if ![NEEDS_APPROVAL, DECLINED, DEBIT, WORKS].iter().any(|it| intent["payment_method"] == *it) {
        return Ok(error(400, "resource_missing"));
    }
    let amount = intent["amount"].as_str().and_then(|it| it.parse::<u32>().ok());
    let Some(amount) = amount else { return Ok(error(400, "parameter_invalid_integer")) };
    (intent["amount"], intent["created"]) = (json!(amount), json!(now()));
    intent["status"] = json!("requires_confirmation");
    Ok(reply(200, insert(db, Kind::Intents, intent).await?))
}

/// `call` has the intent's `id`, and the `bank_page` that it would get.
pub(super) async fn confirm(db: &mut SqliteConnection, call: Value) -> sqlx::Result<Reply> {
    let mut intent = match in_status(db, &call["id"], &["requires_confirmation"]).await? {
        Ok(intent) => intent,
        Err(refusal) => return Ok(refusal),
    };
    let status = match intent["payment_method"].as_str() {
        Some(NEEDS_APPROVAL) => "requires_action",
        Some(DECLINED) => "requires_payment_method",
        Some(DEBIT) => "processing",
        _ => "succeeded",
    };
    intent["status"] = json!(status);
    if status == "requires_action" {
        let redirect = json!({ "url": call["bank_page"], "return_url": call["return_url"] });
        intent["next_action"] = json!({ "type": "redirect_to_url", "redirect_to_url": redirect });
    }
    intent["return_url"] = call["return_url"].clone();
    update(db, &intent).await?;
    let is_declined = status == "requires_payment_method";
    Ok(if is_declined { error(402, "card_declined") } else { reply(200, intent) })
}

pub(super) async fn cancel(db: &mut SqliteConnection, call: Value) -> sqlx::Result<Reply> {
    let open = ["requires_payment_method", "requires_confirmation", "requires_action"];
    change(db, &call["id"], &open, "canceled").await
}

/// The customer or the bank says yes or no.
pub(super) async fn decide(
    db: &mut SqliteConnection,
    id: &Value,
    approves: bool,
) -> sqlx::Result<Reply> {
    let status = if approves { "succeeded" } else { "requires_payment_method" };
    change(db, id, &["requires_action", "processing"], status).await
}

pub(super) async fn refund(
    db: &mut SqliteConnection,
    mood: Mood,
    mut refund: Value,
) -> sqlx::Result<Reply> {
    let id = refund["payment_intent"].clone();
    let intent = match in_status(db, &id, &["succeeded"]).await? {
        Ok(intent) => intent,
        Err(refusal) => return Ok(refusal),
    };
    if !entries_with(db, Kind::Refunds, "payment_intent", &id).await?.is_empty() {
        return Ok(error(400, "charge_already_refunded"));
    }
    refund["amount"] = intent["amount"].clone();
    refund["status"] = json!(if mood == Mood::Defer { "pending" } else { "succeeded" });
    Ok(reply(200, insert(db, Kind::Refunds, refund).await?))
}

async fn change(
    db: &mut SqliteConnection,
    id: &Value,
    from: &[&str],
    to: &str,
) -> sqlx::Result<Reply> {
    let mut intent = match in_status(db, id, from).await? {
        Ok(intent) => intent,
        Err(refusal) => return Ok(refusal),
    };
    (intent["status"], intent["next_action"]) = (json!(to), Value::Null);
    update(db, &intent).await?;
    Ok(reply(200, intent))
}

/// The intent, if it has one of these statuses.
async fn in_status(
    db: &mut SqliteConnection,
    id: &Value,
    statuses: &[&str],
) -> sqlx::Result<Result<Value, Reply>> {
    Ok(match entry(db, Kind::Intents, id).await? {
        Some(intent) if statuses.iter().any(|status| intent["status"] == *status) => Ok(intent),
        Some(_) => Err(error(400, "payment_intent_unexpected_state")),
        None => Err(error(404, "resource_missing")),
    })
}
