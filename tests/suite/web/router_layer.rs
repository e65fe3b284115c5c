//! The layer for whole routers.

use std::time::Duration;

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    http::{HeaderMap, Method, request::Parts},
    routing::any,
};
use hyper::{client::conn::http2, ext::Protocol, upgrade};
use hyper_util::rt::{TokioExecutor, TokioIo};
use idem_runtime::{Attempt, Idempotency, KeepRule, KeyMode, OnCrash, RouterLayer, Scope};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::{Backend, Logs, Server, Shop, User};

const OTHER_ORDER: &str = r#"{"sku":"jam","quantity":1}"#;

on_every_store!(it_protects_every_route_beneath_it, its_options_mean_what_the_attributes_do);

fn by_user(request: &Parts) -> Scope {
    Scope::user(request.headers.get("x-user").and_then(|user| user.to_str().ok()))
}

async fn serve(shop: &Shop, layer: RouterLayer) -> Server {
    let shop = shop.clone();
    let handler = async move |user: User, attempt: Attempt, headers: HeaderMap, body: Bytes| {
        assert!(body.starts_with(b"{"), "the body must reach the handler");
        shop.handle(&user, &attempt, &headers).await
    };
    Server::start(Router::new().route("/{any}", any(handler)).route_layer(layer)).await
}

async fn it_protects_every_route_beneath_it(backend: Backend) {
    let server = serve(&backend.shop, backend.idempotency().await.router_layer(by_user)).await;
    let first = server.post("/orders").await.ran(201);
    server.post("/orders").await.replays(&first);
    server.post("/orders").body(OTHER_ORDER).await.refused(422, "key_reused");
    server.post("/orders").keyless().await.refused(400, "key_missing");
    server.post("/orders").without("x-user").await.refused(401, "scope_missing");
    server.post("/orders").user("bob").await.ran(201);
    server.post("/orders").method(Method::GET).await.ran(201);
    server.post("/refunds").await.ran(201);

    // A route can move between the layer and the attribute, and keep its records.
    backend.serve().await.post("/orders").await.replays(&first);
    assert_eq!(backend.shop.runs(), 4);
}

async fn its_options_mean_what_the_attributes_do(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let layer = || idempotency.router_layer(by_user);
    let field = |name| {
        move |_: &Parts, body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()[name].clone()
    };

    let server = serve(&backend.shop, layer().key(KeyMode::Derived)).await;
    let first = server.post("/derived").keyless().await.ran(201);
    server.post("/derived").keyless().await.replays(&first);

    let computed = layer().key_from_body(field("sku")).fingerprint_from_body(field("quantity"));
    let server = serve(&backend.shop, computed).await;
    let first = server.post("/computed").keyless().await.ran(201);
    server.post("/computed").body(r#"{"sku":"tea","quantity":1,"at":5}"#).await.replays(&first);
    server.post("/computed").body(r#"{"sku":"tea","quantity":2}"#).await.refused(422, "key_reused");
    server.post("/computed").body("{}").await.refused(400, "key_missing");

    let strict = layer().header("Webhook-Id").no_fingerprint().keep(KeepRule::All);
    let strict = strict.on_crash(OnCrash::Refuse).ttl(Duration::from_secs(60));
    let server = serve(&backend.shop, strict).await;
    let hook = |id| server.post("/hook").with("webhook-id", id);
    let first = hook(1).status(500).await.ran(500);
    hook(1).body(OTHER_ORDER).await.replays(&first);
    hook(2).act("panic").send().await.unwrap_err();
    hook(2).await.refused(424, "outcome_unknown");
}

#[tokio::test]
async fn what_the_attribute_would_not_compile_is_misconfigured() {
    let (logs, shop, idempotency) = (Logs::capture(), Shop::default(), Idempotency::default());
    let global = idempotency.router_layer(|_| Scope::global()).key(KeyMode::Derived);
    let server = serve(&shop, global).await;
    server.post("/orders").keyless().await.refused(500, "misconfigured");
    server.post("/orders").await.refused(500, "misconfigured");
    logs.have(&["ERROR", "not global"]);

    let twice = shop.routes().layer(idempotency.clone()).layer(idempotency.router_layer(by_user));
    Server::start(twice).await.post("/orders").await.refused(500, "misconfigured");
    logs.have(&["ERROR", "protected twice"]);
    assert_eq!(shop.runs(), 0);
}

#[tokio::test]
async fn a_websocket_over_http2_passes_through() {
    let echo = async |request: Request| {
        tokio::spawn(async {
            let mut tunnel = TokioIo::new(upgrade::on(request).await.unwrap());
            let byte = tunnel.read_u8().await.unwrap();
            tunnel.write_u8(byte).await.unwrap();
        });
    };
    let layer = Idempotency::default().router_layer(by_user);
    let server = Server::start(Router::new().route("/chat", any(echo)).route_layer(layer)).await;

    let socket = TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
    let (mut client, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let request = Request::connect(format!("{}/chat", server.url));
    let request = request.extension(Protocol::from_static("websocket")).body(Body::empty());
    let response = client.send_request(request.unwrap()).await.unwrap();
    assert_eq!(response.status(), 200);

    let mut tunnel = TokioIo::new(upgrade::on(response).await.unwrap());
    tunnel.write_u8(7).await.unwrap();
    assert_eq!(tunnel.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn each_conflict_is_logged_and_refuses_requests_with_a_key_too() {
    let layer = || Idempotency::default().router_layer(by_user);
    let minute = Duration::from_secs(60);
    let conflicts = [
        (layer().key(KeyMode::Derived).no_fingerprint(), "all requests would share one"),
        (layer().window(minute), "`window` applies to derived keys only"),
        (layer().header("Webhook-Id").key_from(|_| "K"), "no header is read"),
    ];
    for (layer, advice) in conflicts {
        let logs = Logs::capture();
        let server = serve(&Shop::default(), layer).await;
        server.post("/orders").await.refused(500, "misconfigured");
        logs.have(&["ERROR", advice]);
    }

    let (logs, shop) = (Logs::capture(), Shop::default());
    let sound = layer().window(minute).key(KeyMode::Derived);
    serve(&shop, sound.clone()).await.post("/orders").keyless().await.ran(201);
    assert!(!logs.text().contains("ERROR"), "{}", logs.text());
    let server = serve(&shop, sound.no_fingerprint()).await;
    server.post("/orders").keyless().await.refused(500, "misconfigured");
    logs.have(&["ERROR", "options conflict", "all requests would share one"]);
}
