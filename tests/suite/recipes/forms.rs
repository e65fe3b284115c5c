use axum::{
    Form, Router,
    extract::RawQuery,
    http::{StatusCode, header::SET_COOKIE},
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use idem_runtime::{Idempotency, form_key_field, idempotent};
use serde::Deserialize;
use uuid::Uuid;

#[derive(Deserialize)]
struct Message {
    token: String,
    text: String,
}

async fn show(RawQuery(query): RawQuery) -> Response {
    // The browser's cache holds one page for each URL, so each copy of the form gets its own.
    if query.is_none() {
        return Redirect::to(&format!("?copy={}", Uuid::new_v4())).into_response();
    }
    let token = form_key_field("token");
    let fields = r#"<input name="text"><button>Send</button>"#;
    // With an `action` of its own, Back finds this page and its key in the browser's cache.
    // With `autocomplete` off, old entries never come back beside a newer key.
    Html(format!(r#"<form method="post" action="?send" autocomplete="off">{token}{fields}</form>"#))
        .into_response()
}

// Anyone may send this form. Behind a login, take your auth extractor and leave `scope` out.
#[idempotent(preset = "form", scope = "global", key = message.token)]
async fn send(Form(message): Form<Message>) -> Response {
    if message.text.trim().is_empty() {
        return (StatusCode::UNPROCESSABLE_ENTITY, "Go back and write a message.").into_response();
    }
    println!("forwarding {:?}", message.text);
    ([(SET_COOKIE, "flash=sent; Path=/")], Redirect::to("/")).into_response()
}

fn routes(idempotency: Idempotency) -> Router {
    Router::new().route("/contact", get(show).post(send)).layer(idempotency)
}

mod tests {
    use super::*;
    use crate::harness::Server;

    #[tokio::test]
    async fn the_form_is_corrected_and_then_sent_once() {
        let server = Server::start(routes(Idempotency::default())).await;
        let get = |query| server.post(&format!("/contact{query}")).method(axum::http::Method::GET);
        let own_url = get("").await.ran(303).headers["location"].clone();
        assert_ne!(get("").await.headers["location"], own_url);
        let page = get(own_url.to_str().unwrap()).await.ran(200).body;
        let token = &str::from_utf8(&page).unwrap().split_once("value=\"").unwrap().1[..36];
        let submit = |text: &str| {
            let form =
                server.post("/contact").with("content-type", "application/x-www-form-urlencoded");
            form.keyless().body(format!("token={token}&text={text}"))
        };
        submit("").await.ran(422);
        let sent = submit("hello").await.ran(303);
        assert_eq!(submit("hello").await.replays(&sent).headers[SET_COOKIE], "flash=sent; Path=/");
        submit("goodbye").await.refused(422, "key_reused");
    }
}
