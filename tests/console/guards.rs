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
    let seen = stuck.summary.seen.to_string();
    let form = format!("seen={seen}&reason=why&step=charge&value=1&status=200");
    let body =
        json!({ "seen": seen, "reason": "why", "step": "charge", "value": 1, "status": 200 });
    let both = |verb| {
        [
            shop.post(&format!("{}/{verb}", page_of(stuck)), FORM, &form),
            shop.post_json(&format!("{}/{verb}", json_of(stuck)), &body),
        ]
    };
    let for_many = |verb| {
        [
            shop.post(&format!("/console/many/{verb}"), FORM, &form),
            shop.post_json(
                &format!("/console/api/many/{verb}"),
                json!({ "seen": [seen], "reason": "why" }),
            ),
        ]
    };
    let calls = ["resume", "undo", "resolve", "withdraw", "close"].into_iter().flat_map(both);
    let go_on = shop.post("/console/jobs/7", FORM, "");
    calls.chain(["resume", "undo"].into_iter().flat_map(for_many)).chain([go_on]).collect()
}

async fn assert_untouched(shop: &Shop, stuck: &Unfinished) {
    assert_eq!(shop.examine("/pay", "1042").await.unwrap().summary.seen, stuck.summary.seen);
}

async fn a_visitor_who_is_not_signed_in_gets_nothing(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    for call in reads(&shop, &stuck).into_iter().chain(actions(&shop, &stuck)) {
        call.by_nobody().send().await.shows(401, &["You are not signed in"]).lacks("1042");
    }
    assert_untouched(&shop, &stuck).await;
}

async fn nothing_is_allowed_without_the_right_to_read(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    for staff in ["bob", "bob values act"] {
        for call in reads(&shop, &stuck).into_iter().chain(actions(&shop, &stuck)) {
            call.by(staff).send().await.shows(403, &["bob, who may not use"]).lacks("1042");
        }
    }
    assert_untouched(&shop, &stuck).await;
}

async fn a_reader_is_offered_no_verb_and_can_use_none(shop: Shop) {
    let stuck = shop.stuck("1042").await;
    let page = shop.get(&page_of(&stuck)).by("bob read values").send().await;
    page.shows(200, &["read only", CARD]).lacks("/resume");
    shop.get("/console").by("bob read").send().await.lacks("Resume all");
    let form = shop.get(&format!("{}/close", page_of(&stuck)));
    let for_all = shop.get("/console/many/resume");
    let next_step = shop.get(&format!("{}/next_step", json_of(&stuck)));
    for call in actions(&shop, &stuck).into_iter().chain([form, for_all, next_step]) {
        call.by("bob read values").send().await.shows(403, &["bob, who may not act"]);
    }
    assert_untouched(&shop, &stuck).await;
}

async fn values_are_hidden_from_whoever_lacks_that_right(shop: Shop) {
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

async fn a_post_from_another_site_does_nothing(shop: Shop) {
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

async fn no_response_may_be_framed_or_cached(shop: Shop) {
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

async fn an_authorizers_own_response_is_sent(mut shop: Shop) {
    let redirect = async |_| Err::<Access, _>(Redirect::to("/sign-in"));
    let challenge = async |_| Err::<Access, _>(([("www-authenticate", "Basic")], NotSignedIn));
    shop.router = Router::new()
        .nest("/a", idem_console::router(shop.idempotency.clone(), redirect))
        .nest("/b", idem_console::router(shop.idempotency.clone(), challenge));
    assert_eq!(shop.get("/a").send().await.shows(303, &[]).headers["location"], "/sign-in");
    let reply = shop.get("/b").send().await.shows(401, &["<h1>You are not signed in"]);
    assert_eq!(reply.headers["www-authenticate"], "Basic");
}

async fn what_an_app_or_an_operator_wrote_stays_text(shop: Shop) {
    let markup = r#""></title></textarea><u>&"#;
    let stuck = shop.parked(&format!("1{markup}")).await;
    let (value, staff) = (json!(markup).to_string(), format!("{markup} read values act"));
    let fields = [("step", markup), ("value", &value), ("reason", markup)];
    let form = shop.get(&format!("{}/resolve", page_of(&stuck))).send().await;
    shop.submit(&form, &fields).by(&staff).send().await.shows(303, &[]);

    let find = shop.get("/console/find").send().await;
    let query = serde_urlencoded::to_string([("q", markup), ("route", markup)]).unwrap();
    let for_all = shop.get("/console/many/resume").send().await;
    let job = shop.submit(&for_all, &[("reason", markup)]).send().await;
    let job = shop.follow(job).await.path;
    let calls = [
        shop.get(&job),
        shop.get("/console/many/resume"),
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

on_every_store!(
    a_visitor_who_is_not_signed_in_gets_nothing,
    nothing_is_allowed_without_the_right_to_read,
    a_reader_is_offered_no_verb_and_can_use_none,
    values_are_hidden_from_whoever_lacks_that_right,
    a_post_from_another_site_does_nothing,
    no_response_may_be_framed_or_cached,
    an_authorizers_own_response_is_sent,
    what_an_app_or_an_operator_wrote_stays_text,
);
