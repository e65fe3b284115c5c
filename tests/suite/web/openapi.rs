//! What the attribute adds to an OpenAPI document, and what it leaves as it was.

use aide::axum::{ApiRouter, routing::post};
use axum::{
    Json,
    extract::{Path, Query},
};
use idem_runtime::{Attempt, idempotent};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi, ToSchema};

use crate::harness::User;

impl aide::OperationInput for User {}

#[derive(Serialize, Deserialize, ToSchema, JsonSchema)]
struct Order {
    sku: String,
}

#[derive(Deserialize, IntoParams, JsonSchema)]
struct Options {
    coupon: Option<String>,
}

/// Places an order.
#[idempotent(ttl = "7d", on_crash = "refuse")]
#[utoipa::path(
    post,
    path = "/required",
    params(Options),
    responses((status = 200, body = Order), (status = 422, description = "Out of stock.")),
)]
async fn required(_: User, _: Attempt, options: Query<Options>, order: Json<Order>) -> Json<Order> {
    drop(options.0.coupon);
    order
}

#[idempotent(key = "derived", window = "90s", header = "Request-Id")]
#[utoipa::path(post, path = "/derived")]
async fn derived(_: User) {}

#[idempotent(key = "optional", fingerprint = "none")]
#[utoipa::path(post, path = "/optional")]
async fn optional(_: User) {}

#[idempotent(key = order.sku)]
#[utoipa::path(post, path = "/computed")]
async fn computed(_: User, order: Json<Order>) {}

const WEEK: std::time::Duration = std::time::Duration::from_secs(7 * 24 * 3600);

#[idempotent(ttl = WEEK, key = "derived", window = WEEK)]
#[utoipa::path(post, path = "/configured", responses((status = 200)))]
async fn configured(_: User) {}

#[idempotent(preset = "webhook", scope = "global", header = "webhook-id")]
#[utoipa::path(post, path = "/webhook")]
async fn webhook() {}

#[utoipa::path(post, path = "/above/{id}")]
#[idempotent]
async fn above(_: User, Path(id): Path<u32>, Json(order): Json<Order>) -> String {
    format!("{id} {}", order.sku)
}

fn parameter<'a>(operation: &'a Value, name: &str) -> &'a Value {
    let found = operation["parameters"].as_array().into_iter().flatten();
    found.into_iter().find(|parameter| parameter["name"] == name).unwrap_or(&Value::Null)
}

#[track_caller]
fn says(described: &Value, words: &str) {
    assert!(described["description"].to_string().contains(words), "{words}: {described}");
}

fn check(document: &Value) {
    let operation = |path: &str| &document["paths"][path]["post"];
    let order = operation("/required");
    let key = parameter(order, "Idempotency-Key");
    assert_eq!((&key["in"], &key["required"]), (&json!("header"), &json!(true)));
    says(key, "7 days");
    says(key, "refused with 400");
    assert_eq!(parameter(order, "coupon")["in"], "query");
    for own in [&order["requestBody"], &order["responses"]["200"]] {
        assert_eq!(
            own["content"]["application/json"]["schema"]["$ref"],
            "#/components/schemas/Order"
        );
    }
    assert!(document["components"]["schemas"]["Order"].is_object());
    says(&order["responses"]["200"]["headers"]["Idempotent-Replayed"], "7 days");
    says(&order["responses"]["409"]["headers"]["Retry-After"], "seconds");
    for (status, code) in [
        ("400", "key_missing"),
        ("401", "scope_missing"),
        ("409", "in_progress"),
        ("410", "response_not_stored"),
        ("422", "key_reused"),
        ("424", "outcome_unknown"),
        ("503", "store_unavailable"),
    ] {
        let schema = &order["responses"][status]["content"]["application/problem+json"]["schema"];
        assert_eq!(schema["properties"]["error"]["enum"][0], format!("idempotency_{code}"));
    }

    let key = parameter(operation("/derived"), "Request-Id");
    assert_ne!(key["required"], true);
    says(key, "within 90 seconds");
    says(parameter(operation("/optional"), "Idempotency-Key"), "every copy of the request runs");
    let responses = &operation("/optional")["responses"];
    assert!(responses["422"].is_null() && responses["424"].is_null());
    assert!(parameter(operation("/computed"), "Idempotency-Key").is_null());

    let webhook = operation("/webhook");
    says(parameter(webhook, "webhook-id"), "31 days");
    says(parameter(webhook, "webhook-id"), "refused with 503");
    says(&webhook["responses"]["503"], "idempotency_in_progress");
    assert!(
        !webhook["responses"].as_object().unwrap().keys().any(|status| status.starts_with('4'))
    );

    // An expression, and a default that the app can change, are no figures to print.
    for path in ["/configured", "/optional"] {
        says(parameter(operation(path), "Idempotency-Key"), "a time that the server sets");
        let text = operation(path).to_string();
        assert!(!["hours", "days", "minutes"].iter().any(|unit| text.contains(unit)), "{text}");
    }
}

#[test]
fn utoipa_documents_the_options() {
    #[derive(OpenApi)]
    #[openapi(paths(required, derived, optional, computed, configured, webhook, above))]
    struct Api;

    let document = serde_json::to_value(Api::openapi()).unwrap();
    check(&document);
    let order = &document["paths"]["/required"]["post"];
    assert_eq!(order["summary"], "Places an order.");
    says(&order["responses"]["422"], "Out of stock.");

    let _ = axum::routing::post::<_, _, ()>(above);
    let above = &document["paths"]["/above/{id}"]["post"];
    assert_eq!(parameter(above, "id")["in"], "path");
    assert!(above["requestBody"].is_object());
}

#[test]
fn aide_documents_the_options() {
    let mut api = aide::openapi::OpenApi::default();
    let _: axum::Router = ApiRouter::new()
        .api_route("/required", post(required))
        .api_route("/derived", post(derived))
        .api_route("/optional", post(optional))
        .api_route("/computed", post(computed))
        .api_route("/configured", post(configured))
        .api_route("/webhook", post(webhook))
        .finish_api(&mut api);
    check(&serde_json::to_value(api).unwrap());
}
