//! `preset = "webhook"`: no event is lost, whatever statuses its sender retries.

use axum::{
    Router,
    http::{Method, StatusCode},
    routing::post,
};
use idem_runtime::{Idempotency, KeepRule, Operation, Preset, Scope, idempotent};

use crate::{
    harness::{Backend, Reply, Server, Shop},
    steps::app::call,
    transactions::bank::Bank,
};

const CHANGED: &str = r#"{"sku":"tea","quantity":2}"#;

on_every_store! {
    a_delivery_that_failed_runs_again_even_with_another_body,
    a_copy_that_overlaps_a_failing_one_gets_a_5xx,
}

#[track_caller]
fn assert_try_again(reply: &Reply, code: &str) {
    let problem = reply.json();
    assert_eq!((reply.status, problem["status"].as_u64()), (503, Some(503)), "{reply:?}");
    assert_eq!(problem["error"], format!("idempotency_{code}"));
    assert!(!reply.headers.contains_key("retry-after"));
}

async fn a_delivery_that_failed_runs_again_even_with_another_body(backend: Backend) {
    let server = backend.serve().await;
    for status in [302, 304, 404, 500] {
        let deliver = || server.post("/hook").with("webhook-id", status);
        deliver().status(status).await.ran(status);
        let handled = deliver().body(CHANGED).await.ran(201);
        deliver().await.replays(&handled);
    }
}

async fn a_copy_that_overlaps_a_failing_one_gets_a_5xx(backend: Backend) {
    let server = backend.serve().await;
    let deliver = || server.post("/hook").with("webhook-id", "msg_1");
    let first = deliver().act("hold").status(500).spawn();
    backend.shop.started(1).await;
    assert_try_again(&deliver().await, "in_progress");
    backend.shop.open_gate();
    first.await.unwrap().ran(500);
    deliver().act("panic").send().await.unwrap_err();
    deliver().await.ran(201);
}

#[tokio::test(start_paused = true)]
async fn an_event_that_is_sent_again_on_its_thirtieth_day_is_a_replay() {
    #[idempotent(preset = "webhook", scope = "global")]
    async fn hook() -> String {
        rand::random::<u64>().to_string()
    }

    let router = Router::new().route("/", post(hook)).layer(Idempotency::default());
    let first = call(&router, "/", &[]).await;
    tokio::time::advance(std::time::Duration::from_secs(30 * 24 * 3600)).await;
    assert_eq!(call(&router, "/", &[]).await, first);
}

#[tokio::test]
async fn with_tx_an_event_commits_once_although_its_sender_hung_up() {
    let bank = Bank::open(None).await;
    let server = bank.serve().await;
    server.post("/hook").status(404).await.ran(404);
    server.post("/hook").status(302).await.ran(302);
    let second = server.post("/hook").body(CHANGED).act("hold").spawn();
    bank.shop.started(3).await;
    second.abort();
    assert_try_again(&server.post("/hook").await, "in_progress");
    bank.shop.open_gate();
    assert!(server.post("/hook").until_answered().await.is_replay());
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn no_refusal_is_a_4xx_and_written_options_override_the_preset() {
    let idempotency = Idempotency::default().max_response_bytes(5);
    let idempotency = idempotency.default_ttl(std::time::Duration::from_secs(60));
    let server = Shop::default().serve(idempotency.clone()).await;
    let deliver = |key| server.post("/strict_hook").user("acme/ada").key(key);
    assert_try_again(&deliver("a").keyless().await, "key_missing");
    assert_try_again(&deliver("\"").await, "key_invalid");
    assert_try_again(&deliver("a").user("ada").await, "scope_missing");
    deliver("crashed").act("panic").send().await.unwrap_err();
    assert_try_again(&deliver("crashed").await, "outcome_unknown");

    deliver("large").status(404).body(CHANGED).await.ran(404);
    deliver("large").status(202).await.ran(202);
    let again = deliver("large").await;
    assert!(again.status == 202 && again.is_replay() && again.body.is_empty(), "{again:?}");
    assert_try_again(&deliver("large").body(CHANGED).await, "key_reused");

    server.post("/hook").with("webhook-id", "large").await.ran(201);
    for (scope, path, hours) in
        [(Scope::global(), "/hook", 31 * 24), (Scope::tenant("acme"), "/strict_hook", 1)]
    {
        let operation = Operation::request(scope, Method::POST, path, "large");
        let left = idempotency.inspect(&operation).await.unwrap().unwrap().expires_in;
        assert_eq!(left.as_secs().div_ceil(3600), hours);
    }
}

#[tokio::test]
async fn the_router_layer_has_the_preset_and_the_apps_own_format_keeps_the_5xx() {
    let idempotency = Idempotency::default().render_refusals(|refusal| (refusal.status(), "ours"));
    let layer = || idempotency.router_layer(|_| Scope::global());
    let early = || post(async || StatusCode::NOT_FOUND);
    let router =
        Router::new().route("/preset", early().route_layer(layer().preset(Preset::Webhook))).route(
            "/final",
            early().route_layer(layer().keep(KeepRule::Final).preset(Preset::Webhook)),
        );
    let server = Server::start(router).await;
    for (path, is_stored) in [("/preset", false), ("/final", true)] {
        server.post(path).await.ran(404);
        assert_eq!(server.post(path).body(CHANGED).await.is_replay(), is_stored);
    }
    let refused = server.post("/preset").keyless().await;
    assert_eq!((refused.status, &*refused.body), (503, &b"ours"[..]));
}
