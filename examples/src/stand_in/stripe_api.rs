//! The part of Stripe's API that the `shop` example calls, in Stripe's own format.

use std::collections::HashMap;

use axum::{
    Form, Json, Router,
    extract::{Path, Query, State},
    http::HeaderMap,
    response::Response,
    routing::{get, post},
};
use serde_json::{Value, json};

use super::{
    Broken, Kind, SETTLE_TIME, StandIn, broken,
    ledger::{Reply, error, now, reply},
};

type Fields = Form<Vec<(String, String)>>;

pub(super) fn routes() -> Router<StandIn> {
    let retrieve = |kind| get(move |state, id| retrieve(state, kind, id));
    let create = |kind| post(move |state, headers, fields| create(state, kind, headers, fields));
    let change = |kind| post(move |state, id, head, fields| change(state, kind, id, head, fields));
    Router::new()
        .route("/payment_intents", create(Kind::Intents))
        .route("/payment_intents/search", get(search))
        .route("/payment_intents/{id}", retrieve(Kind::Intents))
        .route("/payment_intents/{id}/confirm", change(Kind::Confirmations))
        .route("/payment_intents/{id}/cancel", change(Kind::Cancellations))
        .route("/refunds", create(Kind::Refunds).get(list_refunds))
        .route("/refunds/{id}", retrieve(Kind::Refunds))
}

fn parameters(Form(fields): Fields) -> Value {
    let mut parameters = json!({ "metadata": {} });
    for (name, value) in fields.into_iter().filter(|(name, _)| name != "metadata") {
        match name.strip_prefix("metadata[").and_then(|it| it.strip_suffix(']')) {
            Some(name) => parameters["metadata"][name] = json!(value),
            None => parameters[name] = json!(value),
        }
    }
    parameters
}

async fn create(
    State(stand_in): State<StandIn>,
    kind: Kind,
    headers: HeaderMap,
    fields: Fields,
) -> Result<Response, Broken> {
    stand_in.call(kind, &headers, parameters(fields)).await
}

async fn change(
    State(stand_in): State<StandIn>,
    kind: Kind,
    Path(id): Path<String>,
    headers: HeaderMap,
    fields: Fields,
) -> Result<Response, Broken> {
    let mut call = parameters(fields);
    (call["bank_page"], call["id"]) = (json!(format!("{}/bank/{id}", stand_in.site)), json!(id));
    stand_in.call(kind, &headers, call).await
}

async fn retrieve(
    State(stand_in): State<StandIn>,
    kind: Kind,
    Path(id): Path<String>,
) -> Result<Reply, Broken> {
    let found = stand_in.ledger.entry(kind, &json!(id)).await.map_err(broken)?;
    Ok(found.map_or_else(|| error(404, "resource_missing"), |entry| reply(200, entry)))
}

/// It knows only `metadata['name']:'value'`, and does not show an intent at once.
async fn search(
    State(stand_in): State<StandIn>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Reply, Broken> {
    let parts: Vec<_> = query.get("query").into_iter().flat_map(|it| it.split('\'')).collect();
    let ["metadata[", name, "]:", value, ""] = parts[..] else {
        return Ok(error(400, "parameter_invalid"));
    };
    let indexed_until = now() - SETTLE_TIME.as_secs_f64();
    let mut found = stand_in.ledger.entries(Kind::Intents).await.map_err(broken)?;
    found
        .retain(|it| it["metadata"][name] == value && it["created"].as_f64() < Some(indexed_until));
    Ok(reply(200, json!({ "object": "search_result", "data": found })))
}

async fn list_refunds(
    State(stand_in): State<StandIn>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, Broken> {
    let mut found = stand_in.ledger.entries(Kind::Refunds).await.map_err(broken)?;
    found.retain(|it| query.get("payment_intent").is_none_or(|id| it["payment_intent"] == *id));
    found.reverse();
    Ok(Json(json!({ "object": "list", "data": found })))
}
