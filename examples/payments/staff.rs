//! Who may use the console. This sign-in believes anyone: a real shop checks a session here.

use axum::{
    Router,
    extract::Path,
    http::{
        header::{COOKIE, SET_COOKIE},
        request::Parts,
    },
    response::{Html, IntoResponse, Redirect},
    routing::{get, post},
};
use idem_console::Access;
use serde::Deserialize;
use tower_sessions::cookie::Cookie;

const SIGN_IN: &str = r#"<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Sign in</title>
<body style="font-family: system-ui; max-width: 30rem; margin: 4rem auto; padding: 1rem">
<h1>Sign in to the console</h1>
<form method="post">
  <p><button formaction="/staff/on-call">On call</button> may see and mend everything.
  <p><button formaction="/staff/support">Support</button> may only read.
</form>"#;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Role {
    OnCall,
    Support,
}

struct Staff {
    name: &'static str,
    is_on_call: bool,
}

const ON_CALL: Staff = Staff { name: "on-call", is_on_call: true };
const SUPPORT: Staff = Staff { name: "support", is_on_call: false };

pub fn sign_in() -> Router {
    Router::new().route("/", get(Html(SIGN_IN))).route("/{role}", post(set_cookie))
}

async fn set_cookie(Path(role): Path<Role>) -> impl IntoResponse {
    let staff = match role {
        Role::OnCall => ON_CALL,
        Role::Support => SUPPORT,
    };
    let cookie = format!("staff={}; Path=/; HttpOnly; SameSite=Lax", staff.name);
    ([(SET_COOKIE, cookie)], Redirect::to("/console"))
}

fn signed_in(request: &Parts) -> Option<Staff> {
    let mut cookies = Cookie::split_parse(request.headers.get(COOKIE)?.to_str().ok()?).flatten();
    let cookie = cookies.find(|cookie| cookie.name() == "staff")?;
    [ON_CALL, SUPPORT].into_iter().find(|staff| staff.name == cookie.value())
}

pub async fn authorize(request: Parts) -> Result<Access, Redirect> {
    let staff = signed_in(&request).ok_or_else(|| Redirect::to("/staff"))?;
    Ok(Access::named(staff.name).read(true).see_values(staff.is_on_call).act(staff.is_on_call))
}
