//! Who gets in, and what a browser is told.

use axum::{Router, response::Redirect};
use idem_console::{Access, NotSignedIn};
use idem_runtime::Unfinished;
use serde_json::json;

use crate::shop::{CARD, Call, FORM, Shop, json_of, page_of};

fn reads(shop: &Shop, stuck: &Unfinished) -> Vec<Call> {
    let paths = ["", "/overview", "/operations", "/find", "/api/overview", "/api/operations"];
    let paths = paths.map(|path| format!("/console{path}")).into_iter();
    let key = json!({ "scope": "global", "route": "POST /pay", "key": "1042" });
    let calls = paths.chain([page_of(stuck), json_of(stuck)]).map(|path| shop.get(&path));
    calls.chain([shop.post_json("/console/api/find", key)]).collect()
}

/// Each of these would take effect, if it were let through.
fn actions(shop: &Shop, stuck: &Unfinished) -> Vec<Call> {
    let seen = stuck.seen.to_string();
    let form = format!("seen={seen}&reason=why&step=charge&value=1&status=200");
    let body =
        json!({ "seen": seen, "reason": "why", "step": "charge", "value": 1, "status": 200 });
    let both = |verb| {
        [
            shop.post(&format!("{}/{verb}", page_of(stuck)), FORM, &form),
            shop.post_json(&format!("{}/{verb}", json_of(stuck)), &body),
        ]
    };
    ["resume", "undo", "resolve", "withdraw", "close"].into_iter().flat_map(both).collect()
}

async fn assert_untouched(shop: &Shop, stuck: &Unfinished) {
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().seen, stuck.seen);
}

#[tokio::test(start_paused = true)]
async fn a_visitor_who_is_not_signed_in_gets_nothing() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    for call in reads(&shop, &stuck).into_iter().chain(actions(&shop, &stuck)) {
        call.by_nobody().send().await.shows(401, &["You are not signed in"]).lacks("1042");
    }
    assert_untouched(&shop, &stuck).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_allowed_without_the_right_to_read() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    for staff in ["bob", "bob values act"] {
        for call in reads(&shop, &stuck).into_iter().chain(actions(&shop, &stuck)) {
            call.by(staff).send().await.shows(403, &["bob, who may not use"]).lacks("1042");
        }
    }
    assert_untouched(&shop, &stuck).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_is_offered_no_verb_and_can_use_none() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let page = shop.get(&page_of(&stuck)).by("bob read values").send().await;
    page.shows(200, &["read only", CARD]).lacks("/resume");
    let form = shop.get(&format!("{}/close", page_of(&stuck)));
    for call in actions(&shop, &stuck).into_iter().chain([form]) {
        call.by("bob read values").send().await.shows(403, &["bob, who may not act"]);
    }
    assert_untouched(&shop, &stuck).await;
}

#[tokio::test(start_paused = true)]
async fn values_are_hidden_from_whoever_lacks_that_right() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let form = format!("{}/close", page_of(&stuck));
    for call in reads(&shop, &stuck).into_iter().chain([shop.get(&form)]) {
        call.by("bob read act").send().await.shows(200, &[]).lacks(CARD);
    }
    let refused = shop.post(&form, FORM, "reason=why").by("bob read act").send().await;
    refused.shows(400, &["You may not see its value"]).lacks(CARD);
    for path in [page_of(&stuck), json_of(&stuck), form] {
        shop.get(&path).send().await.shows(200, &[CARD]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_from_another_site_does_nothing() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let marks = [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "https://elsewhere.example"),
        ("origin", "null"),
    ];
    for (name, value) in marks {
        for call in actions(&shop, &stuck) {
            let reply = call.with("host", "shop.example").with(name, value).send().await;
            reply.shows(403, &["came from another site"]);
        }
    }
    assert_untouched(&shop, &stuck).await;

    let own = actions(&shop, &stuck).remove(0).with("host", "shop.example");
    own.with("origin", "https://shop.example").send().await.shows(303, &[]);
}

#[tokio::test(start_paused = true)]
async fn no_response_may_be_framed_or_cached() {
    let shop = Shop::new();
    let stuck = shop.stuck("1042").await;
    let refused = [
        shop.get("/console").by_nobody(),
        shop.get("/console").by("bob"),
        shop.get("/console/operations/7"),
        shop.post("/console/find", FORM, "").with("sec-fetch-site", "cross-site"),
    ];
    for call in reads(&shop, &stuck).into_iter().chain(refused).chain(actions(&shop, &stuck)) {
        let reply = call.send().await;
        assert_eq!(reply.headers["cache-control"], "no-store");
        assert_eq!(reply.headers["x-frame-options"], "DENY");
        assert_eq!(reply.headers["x-content-type-options"], "nosniff");
        let policy = reply.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        let content_type = match (reply.status, reply.path.contains("/api/")) {
            (204 | 303, _) => continue,
            (_, false) => "text/html; charset=utf-8",
            (200, true) => "application/json",
            (_, true) => "application/problem+json",
        };
        assert_eq!(reply.headers["content-type"], content_type, "{}", reply.path);
    }
}

#[tokio::test(start_paused = true)]
async fn an_authorizers_own_response_is_sent() {
    let mut shop = Shop::new();
    let redirect = async |_| Err::<Access, _>(Redirect::to("/sign-in"));
    let challenge = async |_| Err::<Access, _>(([("www-authenticate", "Basic")], NotSignedIn));
    shop.router = Router::new()
        .nest("/a", idem_console::router(shop.idempotency.clone(), redirect))
        .nest("/b", idem_console::router(shop.idempotency.clone(), challenge));
    assert_eq!(shop.get("/a").send().await.shows(303, &[]).headers["location"], "/sign-in");
    let reply = shop.get("/b").send().await.shows(401, &["<h1>You are not signed in"]);
    assert_eq!(reply.headers["www-authenticate"], "Basic");
}

#[tokio::test(start_paused = true)]
async fn what_an_app_or_an_operator_wrote_stays_text() {
    let (shop, markup) = (Shop::new(), r#""></title></textarea><u>&"#);
    let stuck = shop.stuck(&format!("1{markup}")).await;
    let (value, staff) = (json!(markup).to_string(), format!("{markup} read values act"));
    let fields = [("step", markup), ("value", &value), ("reason", markup)];
    let form = shop.get(&format!("{}/resolve", page_of(&stuck))).send().await;
    shop.submit(&form, &fields).by(&staff).send().await.shows(303, &[]);

    let find = shop.get("/console/find").send().await;
    let query = serde_urlencoded::to_string([("q", markup), ("route", markup)]).unwrap();
    let calls = [
        shop.get("/console"),
        shop.get("/console").by(markup),
        shop.get("/console/operations"),
        shop.get(&format!("/console/operations?{query}")),
        shop.get(&format!("{}?after=acted", page_of(&stuck))).by(&staff),
        shop.get(&format!("{}/withdraw", page_of(&stuck))),
        shop.submit(&form, &fields),
        shop.submit(&find, &[("key", markup), ("route", markup), ("caller", markup)]),
    ];
    for call in calls {
        let reply = call.send().await.lacks("<u>");
        assert!(reply.text.contains("&lt;u&gt;&amp;"), "{}", reply.main());
    }
}
