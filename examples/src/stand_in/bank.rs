//! The bank's pages, on which one approves a payment, declines it or walks away.

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    response::{Html, Redirect},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Broken, Kind, StandIn, broken};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Your bank</title>
<link rel="icon" href="data:,">
<style>
  body { max-width: 34rem; margin: 2rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
  form { margin-block: 1rem; padding: 0.25rem 1.25rem; border: 2px solid #2a7; border-radius: 0.5rem; }
  button { margin-right: 0.5rem; padding: 0.4rem 0.9rem; font: inherit; }
</style>
<h1>Your bank</h1>"#;

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Choice {
    Approve,
    Decline,
}

pub(super) fn routes() -> Router<StandIn> {
    Router::new()
        .route("/", get(all))
        .route("/{id}", get(one))
        .route("/{id}/{choice}", post(choose))
}

async fn all(State(stand_in): State<StandIn>) -> Result<Html<String>, Broken> {
    let intents = stand_in.ledger.entries(Kind::Intents).await.map_err(broken)?;
    page(&stand_in, &intents).await
}

async fn one(State(stand_in): State<StandIn>, id: Path<String>) -> Result<Html<String>, Broken> {
    page(&stand_in, &[find(&stand_in, &id).await?]).await
}

/// A choice that comes too late changes nothing.
async fn choose(
    State(stand_in): State<StandIn>,
    Path((id, choice)): Path<(String, Choice)>,
) -> Result<Redirect, Broken> {
    let intent = find(&stand_in, &id).await?;
    stand_in.decide(&id, choice == Choice::Approve).await.map_err(broken)?;
    Ok(Redirect::to(intent["return_url"].as_str().unwrap_or("/")))
}

async fn find(stand_in: &StandIn, id: &str) -> Result<Value, Broken> {
    let found = stand_in.ledger.entry(Kind::Intents, &json!(id)).await.map_err(broken)?;
    found.ok_or((StatusCode::NOT_FOUND, "There is no such payment.".into()))
}

/// It shows only what the stand-in has made itself, so nothing needs escaping.
async fn page(stand_in: &StandIn, intents: &[Value]) -> Result<Html<String>, Broken> {
    let refunds = stand_in.ledger.entries(Kind::Refunds).await.map_err(broken)?;
    let mut page = HEAD.to_owned();
    for intent in intents.iter().rev() {
        let (id, cents) = (intent["id"].as_str().unwrap_or_default(), intent["amount"].as_u64());
        let refund = refunds.iter().find(|refund| refund["payment_intent"] == id);
        let action = format!("{}/bank/{id}", stand_in.site);
        let state: &str = match (intent["status"].as_str().unwrap_or_default(), refund) {
            ("requires_action" | "processing", _) => &format!(
                r#"<button formaction="{action}/approve">Approve</button>
                <button formaction="{action}/decline">Decline</button>"#
            ),
            (_, Some(refund)) if refund["status"] == "succeeded" => "It was paid and refunded.",
            ("succeeded", _) => "It is paid.",
            _ => "No money was taken.",
        };
        let cents = cents.unwrap_or_default();
        page += &format!(
            r#"<form method="post"><p>Payment {id}, of €{}.{:02}<p>{state}</form>"#,
            cents / 100,
            cents % 100
        );
    }
    Ok(Html(page + r#"<p><a href="/">Walk away</a>"#))
}
