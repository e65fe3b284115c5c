//! `cookies = "replay"`, and the layer for cookies that middleware sets.

use axum::{
    Router,
    extract::Request,
    http::header::SET_COOKIE,
    middleware::{Next, from_fn},
    response::Response,
    routing::post,
};
use idem_runtime::{Cookies, Idempotency, Keyring, Scope};
use idem_tests::eventually;

use crate::{
    harness::{Backend, Logs, Reply, Server, Shop},
    transactions::bank::{self, Bank},
};

on_every_store! {
    the_handlers_cookie_is_replayed,
    middlewares_cookie_outlives_the_first_click,
}

/// Sets the cookie `by=N` after the handler, where `N` is the request's `x-click`.
async fn sessions(request: Request, next: Next) -> Response {
    let click = request.headers()["x-click"].to_str().unwrap().to_owned();
    let mut response = next.run(request).await;
    tokio::task::yield_now().await;
    response.headers_mut().append(SET_COOKIE, format!("by={click}").parse().unwrap());
    response
}

async fn with_sessions(routes: Router, idempotency: &Idempotency) -> Server {
    Server::start(routes.layer(from_fn(sessions)).layer(idempotency.cookie_layer())).await
}

fn cookies(reply: &Reply) -> Vec<&str> {
    reply.headers.get_all(SET_COOKIE).iter().map(|cookie| cookie.to_str().unwrap()).collect()
}

async fn the_handlers_cookie_is_replayed(backend: Backend) {
    let idempotency = backend.idempotency().await.encryption(Keyring::new([1; 32]));
    let server = backend.shop.serve(idempotency).await;
    let first = server.post("/baked").act("rich").await.ran(201);
    assert_eq!(cookies(&server.post("/baked").await.replays(&first)), ["session=1"]);
}

async fn double_click(server: &Server, shop: &Shop) {
    let logs = Logs::capture();
    let first = server.post("/baked").with("x-click", 1).act("hold").spawn();
    shop.started(1).await;
    first.abort();
    let has_left = async || logs.text().contains("the caller left").then_some(());
    eventually("the server notices the hang-up", has_left).await;
    let second = server.post("/baked").with("x-click", 2).spawn();
    shop.open_gate();
    let second = second.await.unwrap();
    assert!(second.is_replay(), "{second:?}");
    // In a browser the last one wins.
    assert_eq!(cookies(&second), ["by=2", "by=1"]);
}

async fn middlewares_cookie_outlives_the_first_click(backend: Backend) {
    let server = with_sessions(backend.shop.routes(), &backend.idempotency().await).await;
    double_click(&server, &backend.shop).await;
}

#[tokio::test]
async fn with_tx_the_cookie_leaves_only_if_the_commit_succeeds() {
    let bank = Bank::open(None).await;
    let routes = bank::routes().with_state(bank.shop.clone());
    let server = with_sessions(routes, &bank.instance(&bank.url)).await;
    double_click(&server, &bank.shop).await;

    let doomed = server.post("/baked").key("L").with("x-click", 3);
    let doomed = doomed.with("x-sql", "INSERT INTO ledger VALUES (1), (1)");
    assert!(cookies(&doomed.await.refused(500, "writes_rejected")).is_empty());
    assert_eq!(bank.entries().await, 1);
}

#[tokio::test]
async fn each_cookie_is_stored_once_and_other_responses_are_left_alone() {
    let server = with_sessions(Shop::default().routes(), &Idempotency::default()).await;
    let click = |path, click: u8| server.post(path).with("x-click", click);
    for (path, replayed) in [("/baked", &["by=2", "session=1", "by=1"][..]), ("/orders", &["by=2"])]
    {
        click(path, 0).act("panic").send().await.unwrap_err();
        assert_eq!(cookies(&click(path, 0).status(500).await.ran(500)), ["by=0"]);
        let first = click(path, 1).act("rich").await.ran(201);
        assert_eq!(cookies(&first), ["session=1", "by=1"]);
        assert_eq!(cookies(&click(path, 2).await.replays(&first)), replayed);
    }
}

#[tokio::test]
async fn a_replay_does_not_overwrite_a_cookie_that_has_changed_since() {
    let idempotency = Idempotency::default();
    let layered = with_sessions(Shop::default().routes(), &idempotency).await;
    let plain = Shop::default().serve(Idempotency::default()).await;
    let send = |server: &Server, click: u8, held: &str| {
        server.post("/baked").with("x-click", click).with("cookie", held).act("rich")
    };
    for server in [&layered, &plain] {
        send(server, 1, "session=0; by=0").await.ran(201);
    }
    for (held, replayed) in [
        // The second click, even though another cookie has come.
        ("by=0;theme=dark; session=0", &["session=1", "by=1"][..]),
        ("theme=dark", &["session=1", "by=1"]),
        ("session=1; by=1", &["session=1", "by=1"]),
        ("session=7; by=0", &["by=1"]),
        ("session=0; by=7", &["session=1"]),
        ("session=7; by=7", &[]),
    ] {
        assert_eq!(cookies(&send(&layered, 2, held).await)[1..], *replayed, "{held}");
        let own = replayed.iter().copied().filter(|cookie| *cookie == "session=1");
        assert_eq!(cookies(&send(&plain, 2, held).await), Vec::from_iter(own), "{held}");
    }
}

#[tokio::test]
async fn the_router_layer_replays_the_cookies_of_a_stream() {
    let idempotency = Idempotency::default();
    let layer = idempotency.router_layer(|_| Scope::global()).cookies(Cookies::Replay);
    let layer = layer.stream(std::time::Duration::from_secs(60));
    let handler = async || {
        let chunks = ["one ", "two"].map(std::io::Result::Ok);
        axum::body::Body::from_stream(futures_util::stream::iter(chunks))
    };
    let routes = Router::new().route("/", post(handler)).route_layer(layer);
    let server = with_sessions(routes, &idempotency).await;
    let first = server.post("/").with("x-click", 1).await.ran(200);
    assert_eq!(first.body, "one two");
    assert_eq!(
        cookies(&server.post("/").with("x-click", 2).await.replays(&first)),
        ["by=2", "by=1"]
    );
}
