//! `preset = "form"`, at the level of HTTP. The `forms` example is driven in a browser.

use axum::{Json, Router, response::Html, routing::post};
use idem_runtime::{Idempotency, Preset, Scope, form_key_field};

use crate::harness::{Backend, Call, Logs, Server, Shop};

const BROWSER: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

fn filled_in(quantity: u32) -> String {
    format!(r#"{{"sku":"tea","quantity":{quantity},"id":"token"}}"#)
}

on_every_store! {
    it_can_be_corrected_until_it_succeeds_and_the_second_click_waits,
    a_change_that_comes_while_the_first_version_runs_waits_for_its_end,
}

async fn it_can_be_corrected_until_it_succeeds_and_the_second_click_waits(backend: Backend) {
    let server = backend.serve().await;
    let send =
        |quantity| server.post("/form").keyless().with("accept", BROWSER).body(filled_in(quantity));
    send(0).status(422).await.ran(422);
    let first = send(1).act("hold").status(303).spawn();
    backend.shop.started(2).await;
    let mut second = send(1).spawn();
    let moment = std::time::Duration::from_millis(200);
    tokio::time::timeout(moment, &mut second).await.expect_err("it must wait");
    backend.shop.open_gate();
    second.await.unwrap().replays(&first.await.unwrap().ran(303));

    let changed = send(2).await;
    assert_eq!(changed.status, 422);
    assert_eq!(changed.headers["content-type"], "text/html; charset=utf-8");
    assert!(str::from_utf8(&changed.body).unwrap().contains("<h1>This form was already sent</h1>"));
}

async fn a_change_that_comes_while_the_first_version_runs_waits_for_its_end(backend: Backend) {
    let server = backend.serve().await;
    let send = |user, quantity| {
        server.post("/form").user(user).keyless().with("accept", BROWSER).body(filled_in(quantity))
    };
    let firsts = [("ada", 422), ("bob", 303)]
        .map(|(user, status)| send(user, 1).act("hold").status(status).spawn());
    backend.shop.started(2).await;
    let [mut adas, mut bobs] = ["ada", "bob"].map(|user| send(user, 2).spawn());
    let either = futures_util::future::select(&mut adas, &mut bobs);
    let moment = std::time::Duration::from_millis(200);
    assert!(tokio::time::timeout(moment, either).await.is_err(), "both must wait");
    backend.shop.open_gate();
    futures_util::future::join_all(firsts).await;
    adas.await.unwrap().ran(201);
    assert_eq!((bobs.await.unwrap().status, backend.shop.runs()), (422, 3));
}

async fn page(call: Call) -> String {
    String::from_utf8(call.await.body.into()).unwrap()
}

fn form(server: &Server, quantity: u32) -> Call {
    server.post("/form").keyless().with("accept", BROWSER).body(filled_in(quantity))
}

#[tokio::test]
async fn a_changed_form_is_told_that_the_first_went_through_only_if_it_did() {
    let server = Shop::default().serve(Idempotency::default()).await;
    form(&server, 1).act("panic").send().await.unwrap_err();
    assert!(page(form(&server, 2)).await.contains("first version may have gone through"));
    form(&server, 1).await.ran(201);
    assert!(page(form(&server, 2)).await.contains("first version went through"));
}

#[tokio::test]
async fn the_page_links_to_a_new_form_and_never_off_the_site() {
    let server = Shop::default().serve(Idempotency::default()).await;
    form(&server, 1).await.ran(201);
    for (referer, links) in [
        ("https://shop.test/join?plan=a&b", &["/join?plan=a&amp;b&amp;", "/"][..]),
        ("https://shop.test/join?new_form=1&send", &["/join?send&amp;", "/"]),
        (r#"https://shop.test/a"b"#, &["/a&quot;b?", "/"]),
        ("https://shop.test//elsewhere.test/", &["/"]),
        (r"https://shop.test/\elsewhere.test/", &["/"]),
        ("javascript:alert(1)", &["/"]),
        ("", &["/"]),
    ] {
        let page = page(form(&server, 2).with("referer", referer)).await;
        let found = page.split(r#"href=""#).skip(1).map(|rest| rest.split('"').next().unwrap());
        let found =
            found.map(|link| link.rsplit_once("new_form=").map_or(link, |(start, _)| start));
        assert_eq!(Vec::from_iter(found), links, "{referer}");
    }
}

#[tokio::test]
async fn each_link_to_a_new_form_is_another_url_and_the_app_says_where_home_is() {
    let server = Shop::default().serve(Idempotency::default().form_home("/club?a&b")).await;
    form(&server, 1).await.ran(201);
    let refused = || page(form(&server, 2).with("referer", "https://shop.test/form"));
    let (first, second) = (refused().await, refused().await);
    assert_ne!(first, second);
    assert!(first.contains(r#"<a href="/club?a&amp;b">Go to the home page"#), "{first}");
}

#[tokio::test]
async fn with_the_store_down_the_page_allows_that_the_form_went_through() {
    let mut redis = idem_tests::Redis::start().await;
    let server = Shop::default().serve(Idempotency::connect(&redis.url()).await.unwrap()).await;
    form(&server, 1).await.ran(201);
    redis.kill();
    let page = page(form(&server, 1).with("referer", "https://shop.test/join")).await;
    assert!(page.contains("It may have gone through") && !page.contains("href"), "{page}");
}

#[tokio::test]
async fn only_a_request_for_html_on_a_form_route_gets_a_page() {
    let idempotency = Idempotency::default().render_refusals(|refusal| Json(refusal.code()));
    let own =
        idempotency.clone().render_form_refusals(|refusal| (refusal.status(), Html("Hoppla")));
    let server = Shop::default().serve(idempotency).await;
    for (path, accept, is_page) in [
        ("/form", BROWSER, true),
        ("/form", "application/xml , Text/HTML ; q=0.5", true),
        ("/form", "text/html;q=0.0, application/json", false),
        ("/form", "*/*", false),
        ("/event", BROWSER, false),
    ] {
        let reply = server.post(path).with("accept", accept).await;
        assert_eq!(reply.body.starts_with(b"<!doctype html>"), is_page, "{accept}: {reply:?}");
    }
    let reply = Shop::default().serve(own).await.post("/form").with("accept", BROWSER).await;
    assert_eq!((reply.status, &*reply.body), (400, &b"Hoppla"[..]));
}

#[tokio::test]
async fn the_router_layer_has_the_preset_and_needs_a_key() {
    let logs = Logs::capture();
    let layer = Idempotency::default().router_layer(|_| Scope::global()).preset(Preset::Form);
    let handler = || post(async || [("set-cookie", "flash=saved")]);
    let router = Router::new()
        .route("/keyless", handler().route_layer(layer.clone()))
        .route("/form", handler().route_layer(layer.key_from(|_| "token")));
    let server = Server::start(router).await;
    let first = server.post("/form").await.ran(200);
    assert_eq!(server.post("/form").await.replays(&first).headers["set-cookie"], "flash=saved");
    server.post("/keyless").await.refused(500, "misconfigured");
    logs.have(&["ERROR", "a form cannot send a header"]);
}

#[test]
fn each_hidden_field_has_a_new_key_and_its_name_stays_text() {
    assert_ne!(form_key_field("token"), form_key_field("token"));
    assert!(form_key_field(r#"a"><b&"#).contains(r#" name="a&quot;>&lt;b&amp;" "#));
}
