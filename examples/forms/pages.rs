//! The HTML. `base` is `/cookies` or `/sessions`.

use axum::{
    extract::RawQuery,
    http::StatusCode,
    response::{Html, IntoResponse, Redirect, Response},
};
use idem_runtime::form_key_field;
use uuid::Uuid;

use crate::club::{Application, Club};

pub fn home(base: &str, club: &Club, secret: Option<&str>, has_just_joined: bool) -> Html<String> {
    let flash = if has_just_joined { r#"<p role="status">Welcome to the club!</p>"# } else { "" };
    let visitor = match secret.and_then(|secret| club.name_of(secret)) {
        Some(name) => format!("Signed in as {}.", escape(&name)),
        None => "Not signed in.".to_owned(),
    };
    let members = club.names().into_iter().map(|name| format!("<li>{}</li>", escape(&name)));
    let members: String = members.collect();
    page(&format!(
        r#"{flash}<p id="visitor">{visitor}</p><p><a href="{base}/join">Join the club</a></p>
        <h2>Members</h2><ul>{members}</ul>"#
    ))
}

/// Back must find the page, and so its key, in the browser's cache. That holds one page for each
/// address, and drops a page that it has posted to. So each copy of the form gets an address of its
/// own, which is neither its `action` nor its redirect.
pub async fn blank_form(RawQuery(query): RawQuery) -> Response {
    if query.is_none() {
        return Redirect::to(&format!("?copy={}", Uuid::new_v4())).into_response();
    }
    form(&form_key_field("token"), "", "").into_response()
}

/// Shows the form again with the same key. The status tells Idem that nothing happened.
pub fn rejected(sent: &Application, fault: &str) -> Response {
    let token = format!(r#"<input type="hidden" name="token" value="{}">"#, escape(&sent.token));
    (StatusCode::UNPROCESSABLE_ENTITY, form(&token, &sent.name, fault)).into_response()
}

/// If the cache has lost a page, Back fetches one with a new key. Without `autocomplete="off"`, the
/// browser would fill the old entries into it.
fn form(token: &str, name: &str, fault: &str) -> Html<String> {
    let name = escape(name);
    page(&format!(
        r#"<p role="alert">{fault}</p>
        <form method="post" action="?send" autocomplete="off">{token}
        <label>Name <input name="name" value="{name}"></label> <button>Join</button>
        </form>"#
    ))
}

fn page(body: &str) -> Html<String> {
    Html(format!(
        r#"<!doctype html><html lang="en"><meta charset="utf-8">
        <meta name="viewport" content="width=device-width, initial-scale=1">
        <title>The club</title>
        <body style="font-family: system-ui; max-width: 30rem; margin: 2rem auto; padding: 0 1rem">
        <h1>The club</h1>{body}</body></html>"#
    ))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;")
}
