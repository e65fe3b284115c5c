//! What is stored, and what a replay looks like.

use axum::{Json, Router, body::Bytes, routing::post};
use idem_runtime::{Idempotency, idempotent};
use serde_json::json;

use crate::harness::{Backend, Server, Shop};

on_every_store! {
    a_status_that_a_resend_can_overcome_releases_the_key,
    keep_decides_what_is_stored,
    a_replay_has_the_status_headers_and_bytes_but_no_cookie,
    a_stream_is_replayed_whole,
    a_stream_that_breaks_or_never_ends_is_passed_on_and_gone,
    an_echo_of_the_largest_request_is_replayed,
    a_response_past_the_limit_is_delivered_once,
}

async fn a_status_that_a_resend_can_overcome_releases_the_key(backend: Backend) {
    let server = backend.serve().await;
    for status in [401, 403, 408, 425, 429, 500, 503] {
        let call = || server.post("/orders").key(status);
        call().status(status).await.ran(status);
        let done = call().await.ran(201);
        call().await.replays(&done);
    }
}

async fn keep_decides_what_is_stored(backend: Backend) {
    let server = backend.serve().await;
    for (key, (path, act, status, stored)) in [
        ("/orders", "", 402, true),
        ("/orders", "", 409, true),
        ("/orders", "always", 502, true),
        ("/orders", "never", 201, false),
        ("/success", "", 304, true),
        ("/only_2xx", "", 299, true),
        ("/only_2xx", "", 304, false),
        ("/success", "", 400, false),
        ("/success", "", 402, false),
        ("/all", "", 500, true),
        ("/all", "never", 500, false),
    ]
    .into_iter()
    .enumerate()
    {
        let first = server.post(path).key(key).act(act).status(status).await.ran(status);
        let retry = server.post(path).key(key).await;
        match stored {
            true => retry.replays(&first),
            false => retry.ran(201),
        };
    }
}

async fn a_replay_has_the_status_headers_and_bytes_but_no_cookie(backend: Backend) {
    let server = backend.serve().await;
    let mut first = server.post("/orders").act("rich").await.ran(201);
    let mut replay = server.post("/orders").await.replays(&first);
    assert_eq!(replay.body, &b"\x00\xff"[..]);
    assert_eq!(Vec::from_iter(replay.headers.get_all("link")), ["</a>", "</b>"]);
    for name in ["set-cookie", "connection", "x-hop", "date"] {
        assert!(first.headers.remove(name).is_some());
    }
    replay.headers.remove("date");
    replay.headers.remove("idempotent-replayed");
    assert_eq!(replay.headers, first.headers);
}

async fn a_stream_is_replayed_whole(backend: Backend) {
    let server = backend.serve().await;
    let first = server.post("/orders").act("stream").await.ran(201);
    assert_eq!(server.post("/orders").await.replays(&first).body, "one two three");
}

async fn a_stream_that_breaks_or_never_ends_is_passed_on_and_gone(backend: Backend) {
    let server = backend.serve().await;
    for (act, expected) in
        [("broken", "one two "), ("endless", "one two three"), ("restless", "one two three")]
    {
        let mut first = server.post("/orders").key(act).act(act).send().await.unwrap();
        let mut received = Vec::new();
        while received.len() < expected.len() {
            received.extend(first.chunk().await.unwrap().unwrap());
        }
        assert_eq!((first.status().as_u16(), &*received), (201, expected.as_bytes()));
        if act == "broken" {
            first.chunk().await.unwrap_err();
        }
        let gone = server.post("/orders").key(act).await.refused(410, "response_not_stored").json();
        assert_eq!(gone["original_status"], 201);
        assert_eq!(gone["location"], format!("/orders/{}", backend.shop.runs()));
    }
    assert_eq!(backend.shop.runs(), 3);
}

async fn an_echo_of_the_largest_request_is_replayed(backend: Backend) {
    #[idempotent(scope = "global")]
    async fn echo(body: Bytes) -> Bytes {
        body
    }
    let router = Router::new().route("/", post(echo));
    let server = Server::start(router.layer(backend.idempotency().await)).await;
    let send = || server.post("/").body(vec![b'x'; 2 << 20]);
    let (first, retry) = (send().await, send().until_answered().await);
    assert_eq!((first.status, retry.status, retry.is_replay()), (200, 200, true));
    assert!(retry.body == first.body && first.body.len() == 2 << 20);
}

async fn a_response_past_the_limit_is_delivered_once(backend: Backend) {
    let server = backend.serve().await;
    let sized = |size: usize| server.post("/orders").key(size).act("sized").with("x-size", size);
    // The headers count too.
    let largest = sized((3 << 20) - 100).await.ran(201);
    sized((3 << 20) - 100).await.replays(&largest);
    assert_eq!(sized(3 << 20).await.ran(201).body.len(), 3 << 20);
    sized(3 << 20).await.refused(410, "response_not_stored");

    let strict = backend.shop.serve(backend.idempotency().await.max_response_bytes(5)).await;
    assert_eq!(strict.post("/orders").act("stream").await.ran(201).body, "one two three");
    strict.post("/orders").await.refused(410, "response_not_stored");
}

#[tokio::test]
async fn an_app_renders_refusals_its_own_way() {
    let idempotency = Idempotency::default()
        .render_refusals(|refusal| (refusal.status(), Json(json!({ "fault": refusal.code() }))));
    let shop = Shop::default();
    let server = shop.serve(idempotency).await;
    let missing = server.post("/orders").keyless().await;
    assert_eq!(missing.json(), json!({ "fault": "idempotency_key_missing" }));

    server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    let busy = server.post("/orders").await;
    assert_eq!((busy.status, busy.json()), (409, json!({ "fault": "idempotency_in_progress" })));
    assert_eq!(busy.headers["retry-after"], "1");
}

#[tokio::test]
async fn a_refusal_links_to_the_apps_documentation() {
    let docs = "https://example.com/keys";
    let link = |url: &str| format!(r#"<{url}>; rel="describedby"; type="text/html""#);
    let refuse = async |idempotency| {
        Shop::default().serve(idempotency).await.post("/orders").keyless().await
    };
    for (named, linked) in [("", "#idempotency_key_missing"), ("#retries", "#retries")] {
        let idempotency = Idempotency::default().problem_docs(&format!("{docs}{named}"));
        let (reply, linked) = (refuse(idempotency.clone()).await, format!("{docs}{linked}"));
        assert_eq!(reply.json()["type"], linked);
        assert_eq!(reply.headers["link"], link(&linked));
        let own = refuse(idempotency.render_refusals(|refusal| refusal.status())).await;
        assert_eq!(own.headers["link"], link(&linked));
    }
    let plain = refuse(Idempotency::default()).await;
    assert!(plain.json()["type"] == "about:blank" && !plain.headers.contains_key("link"));
}

#[test]
#[should_panic = "is not a URL"]
fn a_link_that_would_break_its_header_fails_at_start_up() {
    let _ = Idempotency::default().problem_docs("https://example.com/a>; rel=b");
}
