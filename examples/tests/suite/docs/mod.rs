//! Runs the samples of `docs/clients.md`, and checks the keys that it derives in both languages.

mod clients;
mod cors;

use std::time::{Duration, UNIX_EPOCH};

use axum::{
    Router,
    response::Html,
    routing::{get, post},
};
use idem_runtime::{Idempotency, Refusal, client::Key, idempotent};
use serde_json::{Value, json};

use crate::support::{Running, node, serve};

const PAGE: &str = include_str!("../../../../docs/clients.md");

#[test]
fn the_page_shows_the_code_that_is_tested() {
    assert!(PAGE.contains(include_str!("../../../checkout/page/retry.js")));
    assert!(PAGE.contains(include_str!("cors.rs")));
}

#[tokio::test]
async fn the_javascript_retry_loop_follows_the_table_of_statuses() {
    let shop = Running::start("checkout", &[]).await;
    node("retry.test.js", &[("SERVER_URL", &shop.url)]).await;
}

#[test]
fn a_key_is_derived_from_the_time_of_its_operation() {
    let invoice = serde_json::json!({ "currency": "EUR", "amount": 1200 });
    let window = Duration::from_secs(5 * 60);
    let queued = UNIX_EPOCH + Duration::from_secs(1_798_214_400);
    let key = Key::derived_at("acme", &invoice, window, queued).unwrap();
    assert_eq!(key.as_str(), "a77e2d9fc03cf1618934d98e53ece23905b558a388b00acf2e30141d643a6a9e");
}

#[tokio::test]
async fn javascript_derives_the_keys_that_rust_does() {
    let case = |payload: Value| {
        let time = UNIX_EPOCH + Duration::from_millis(1_798_214_699_999);
        let key = Key::derived_at("açme|eu", &payload, Duration::from_secs(300), time).unwrap();
        json!({ "tenant": "açme|eu", "payload": payload, "now": 1_798_214_699_999_u64, "key": key.as_str() })
    };
    let cases = [
        json!({ "lines": [{ "sku": "a", "tax": { "rate": 0.19, "code": null } }], "draft": true }),
        json!({ "10": 1, "9": 2, "": 3, "\u{fb33}": 4, "😀": 5, "__proto__": { "a": 6 } }),
        json!([1.0, -0.0, 1e21, 1e-7, 0.000001, 123456.789, 9_007_199_254_740_991_u64]),
        json!("a \"quote\", a \\, a line\n, \u{1}, \u{7f} and \u{2028}"),
    ];
    node("derived.test.js", &[("CASES", &json!(cases.map(case)).to_string())]).await;
}

#[tokio::test]
async fn the_cors_settings_let_another_origin_send_a_key_and_read_the_answer() {
    #[idempotent(scope = "global")]
    async fn create() {}

    let page = serve(Router::new().route("/", get(Html("<!doctype html>")))).await;
    let page = format!("http://127.0.0.1:{page}");
    let api = Router::new()
        .route("/orders", post(create))
        .route("/busy", post(async || Refusal::InProgress))
        .layer(Idempotency::default())
        .layer(cors::cors(page.parse().unwrap()));
    let api = format!("http://127.0.0.1:{}", serve(api).await);
    node("cors.test.js", &[("PAGE_URL", &page), ("SERVER_URL", &api)]).await;
}
