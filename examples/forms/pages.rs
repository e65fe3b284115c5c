//! The HTML. `base` is `/cookies` or `/sessions`.

use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use idem_runtime::form_key_field;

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

/// Neither the form's `action` nor its redirect is this address. The browser would then drop the page
/// from its cache, and Back would fetch one with a new key.
pub async fn blank_form() -> Html<String> {
    form(&form_key_field("token"), "", "")
}

/// Shows the form again with the same key. The status tells Idem that nothing happened.
pub fn rejected(sent: &Application, fault: &str) -> Response {
    let token = format!(r#"<input type="hidden" name="token" value="{}">"#, escape(&sent.token));
    (StatusCode::UNPROCESSABLE_ENTITY, form(&token, &sent.name, fault)).into_response()
}

/// The cache has only the latest copy of a page. Without `autocomplete="off"`, Back would fill an
/// earlier visit's entries into that copy, and they would be sent again under its key.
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
