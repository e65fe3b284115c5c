//! What the router layer decides from a request's head, before it reads any body.

use std::{io, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, Request},
    http::{HeaderMap, Method, StatusCode, request::Parts},
    routing::{any, post},
};
use futures_util::stream;
use idem_runtime::{Attempt, Idempotency, KeyMode, OnMissingKey, RouterLayer, Scope, idempotent};
use tokio::time::timeout;
use tower::ServiceExt;

use crate::harness::{Server, Shop, User};

fn header(head: &Parts, name: &str) -> Option<String> {
    Some(head.headers.get(name)?.to_str().ok()?.to_owned())
}

fn by_user() -> RouterLayer {
    Idempotency::default().router_layer(|head| Scope::user(header(head, "x-user")))
}

/// Its handler reads no body.
fn app(shop: &Shop, layer: RouterLayer) -> Router {
    let shop = shop.clone();
    let handler = async move |user: User, headers: HeaderMap| {
        shop.handle(&user, &Attempt::for_test("", false), &headers).await
    };
    Router::new().route("/orders", any(handler)).route_layer(layer)
}

#[tokio::test(start_paused = true)]
async fn no_body_is_buffered_that_nothing_reads() {
    let keyed = || by_user().key_from(|head| header(head, "idempotency-key"));
    let lenient = || keyed().on_missing_key(OnMissingKey::Run);
    let (user, key) = (("x-user", "ada"), ("idempotency-key", "K"));
    for (case, layer, headers, status) in [
        (1, keyed().no_fingerprint(), &[user, key][..], 201),
        (2, keyed().fingerprint_from(|head| header(head, "digest")), &[user, key], 201),
        (3, lenient().no_fingerprint(), &[user], 201),
        (4, lenient().no_fingerprint(), &[key], 401),
        (5, lenient(), &[user], 201),
        (6, keyed(), &[user], 400),
        (7, by_user(), &[key], 401),
    ] {
        let stalled = Body::from_stream(stream::pending::<io::Result<Bytes>>());
        for body in [stalled, vec![b'x'; 3_000_000].into()] {
            let request =
                headers.iter().fold(Request::post("/orders"), |request, (name, value)| {
                    request.header(*name, *value)
                });
            let response =
                app(&Shop::default(), layer.clone()).oneshot(request.body(body).unwrap());
            let response = timeout(Duration::from_secs(10), response).await;
            assert_eq!(
                response.ok().map(|it| it.unwrap().status().as_u16()),
                Some(status),
                "{case}"
            );
        }
    }
}

#[tokio::test]
async fn a_request_with_part_of_its_key_never_runs_unprotected() {
    #[idempotent(
        key = (headers.get("idempotency-key").map(|key| key.as_bytes()), uri.query()),
        on_missing_key = "run"
    )]
    async fn annotated(_: User, headers: HeaderMap, uri: axum::http::Uri) -> StatusCode {
        StatusCode::CREATED
    }
    let layer = by_user()
        .on_missing_key(OnMissingKey::Run)
        .key_from(|head| (header(head, "idempotency-key"), head.uri.query().map(str::to_owned)));
    let annotated = Router::new().route("/orders", post(annotated)).layer(Idempotency::default());
    for app in [app(&Shop::default(), layer), annotated] {
        let server = Server::start(app).await;
        server.post("/orders").await.refused(400, "key_missing");
        server.post("/orders?a").keyless().await.refused(400, "key_missing");
        let first = server.post("/orders?a").await.ran(201);
        server.post("/orders?a").await.replays(&first);
        for _ in 0..2 {
            server.post("/orders").keyless().await.ran(201);
        }
    }
}

#[tokio::test]
async fn a_predicate_chooses_what_is_protected() {
    let shop = Shop::default();
    let layer = by_user().no_fingerprint().only_if(|head| head.method == Method::POST);
    let server = Server::start(app(&shop, layer)).await;
    let first = server.post("/orders").await.ran(201);
    server.post("/orders").await.replays(&first);
    let put = || server.post("/orders").method(Method::PUT);
    for request in [put(), put().body("changed"), put().keyless()] {
        request.await.ran(201);
    }
    assert_eq!(shop.runs(), 4);
}

#[tokio::test]
async fn the_apps_extractor_authenticates_a_replay_too() {
    let shop = Shop::default();
    let layer = Idempotency::default().router_layer_for((), |user: User| Scope::user(user.0));
    let server = Server::start(app(&shop, layer)).await;
    let first = server.post("/orders").await.ran(201);
    for expired in [server.post("/orders"), server.post("/orders").keyless()] {
        let reply = expired.with("x-revoked", 1).await;
        assert_eq!((reply.status, &*reply.body), (401, &b"sign in"[..]));
    }
    server.post("/orders").await.replays(&first);
    server.post("/orders").user("bob").await.ran(201);
    assert_eq!(shop.runs(), 2);
}

#[tokio::test]
async fn the_extractor_takes_nothing_from_the_handler_and_rejects_no_unprotected_request() {
    /// Takes the header away, and checks it against the state.
    struct Token;

    impl FromRequestParts<&'static str> for Token {
        type Rejection = StatusCode;

        async fn from_request_parts(head: &mut Parts, valid: &&str) -> Result<Self, StatusCode> {
            let token = head.headers.remove("x-user").filter(|token| token == valid);
            token.map(|_| Self).ok_or(StatusCode::FORBIDDEN)
        }
    }

    let layer = || Idempotency::default().router_layer_for("ada", |_: Token| Scope::global());
    let computed = layer().key_from(|head| header(head, "idempotency-key"));
    for layer in [layer().key(KeyMode::Optional), computed.on_missing_key(OnMissingKey::Run)] {
        let server = Server::start(app(&Shop::default(), layer)).await;
        assert_eq!(server.post("/orders").await.ran(201).json()["user"], "ada");
        assert_eq!(server.post("/orders").user("bob").await.status, 403);
        server.post("/orders").user("bob").keyless().await.ran(201);
        server.post("/orders").user("bob").method(Method::GET).await.ran(201);
    }
}
